//! Tests that the replay endpoint's fetches, store requests and memory do not grow faster than the records it serves.

use std::{
    fs,
    time::{Duration, Instant},
};

use coldlog::v1::Partition;
use futures::{StreamExt, stream};
use kafka_protocol::ResponseError::OffsetOutOfRange;

use crate::support::{
    MIB,
    archive::Archive,
    expect::assert_mentions,
    kafka::{batch::Format, log::Log, log_dir::write_partition},
    proxy::{Fault, Op, Request, on},
    replay::{batches, fetch_request, frame},
    sidecar::Sidecar,
    wait::until,
};

/// Returns the logs of a topic's partitions, each with 20 records.
fn logs(partitions: usize) -> Vec<Log> {
    let first = Log::new("orders").partition;
    let log = |number| Log::of(Partition { partition: number, ..first.clone() }).append(20).clone();
    (0..partitions as i32).map(log).collect()
}

/// Archives the first 10 records of each log, and returns the sidecar that did it.
async fn archive_first_halves(archive: &Archive, logs: &[Log]) -> Sidecar {
    let sidecar = archive.sidecar().await;
    stream::iter(logs).for_each_concurrent(8, async |log| sidecar.roll_at(log, &[0, 10]).await).await;
    sidecar
}

/// Returns the most store requests that the endpoint's timers can have caused since `start`.
fn periodic_requests(start: Instant) -> usize {
    2 * start.elapsed().as_secs() as usize
}

/// Copies the new segments and facts of `archive` to `copy`, as a writer that sends no notifications would add them.
async fn copy_without_notifications(archive: &Archive, copy: &Archive) {
    let Archive::Directory(root) = copy else { unreachable!() };
    let old_keys = copy.keys("").await;
    let markers = archive.keys("/since-").await;
    for key in markers.into_iter().chain(archive.contents().await).filter(|key| !old_keys.contains(key)) {
        fs::create_dir_all(root.path().join(&key).parent().unwrap()).unwrap();
        copy.put(&key, archive.get(&key).await).await;
    }
}

#[tokio::test]
async fn one_fetch_serves_all_the_small_partitions_that_fit() {
    let archive = Archive::directory().await;
    archive_first_halves(&archive, &logs(100)).await.stop().await;
    let endpoint = archive.node().replay(&[]).await;
    let mut client = endpoint.connect().await;

    client.poll_until("orders", &mut [0; 100], &[10; 100]).await;
    until("one reply with every partition", async || client.poll("orders", &mut [0; 100]).await == 100).await;
}

#[tokio::test]
async fn an_idle_consumer_lists_only_what_has_changed() {
    const PARTITIONS: usize = 100;
    let archive = Archive::directory().await;
    let mut logs = logs(PARTITIONS);
    let sidecar = archive_first_halves(&archive, &logs).await;
    // Half of the partitions end in an open transaction, at which the consumer waits.
    for log in &mut logs[..PARTITIONS / 2] {
        sidecar.roll_at(log.transact(1, 5), &[10, 25]).await;
    }
    let sidecar = sidecar.stop().await.serve().await;
    let endpoint = archive.node().replay(&[]).await;
    let mut client = endpoint.connect().await.committed();
    let mut offsets = [0; PARTITIONS];
    let mut ends = [10; PARTITIONS];
    ends[..PARTITIONS / 2].fill(20);
    client.poll_until("orders", &mut offsets, &ends).await;
    client.poll("orders", &mut offsets).await;

    // Each fetch waits half a second, so these outlast the age at which a read lists its partition again.
    let start = Instant::now();
    let before = endpoint.store_requests().await;
    for _ in 0..12 {
        assert_eq!(client.poll("orders", &mut offsets).await, 0);
    }
    let idle = endpoint.store_requests().await - before;
    assert!(idle < PARTITIONS / 3 + periodic_requests(start), "{idle} requests");

    // The rotation would take over a minute to reach these partitions.
    let start = Instant::now();
    sidecar.roll_at(&logs[99], &[10, 20]).await;
    let node = archive.node();
    write_partition(&node.log_dir(), &logs[98], &[0, 10, 20]);
    node.tier(&[]).await.succeeded();
    ends[98..].fill(20);
    client.poll_until("orders", &mut offsets, &ends).await;
    sidecar.trim(&logs[97], 5).await.unwrap();
    sidecar.delete_partition(&logs[96]).await.unwrap();
    let mut elected = Log::of(logs[95].partition.clone());
    sidecar.progress_as_leader(elected.append(5).elect().append(5), 0).await.unwrap();
    until("the trim, the deletion and the election", async || {
        let reply = client.fetch_with(fetch_request("orders", &offsets, MIB)).await;
        (reply[97].log_start_offset, reply[96].log_start_offset, reply[95].error_code)
            == (5, 10, OffsetOutOfRange.code())
    })
    .await;
    let requests = endpoint.store_requests().await - before - idle;
    assert!(requests < PARTITIONS + periodic_requests(start), "{requests} requests");
    assert!(!endpoint.stderr.text().contains("without a change notification"));
}

#[tokio::test]
async fn segments_of_a_writer_that_sends_no_notifications_are_delivered() {
    const PARTITIONS: usize = 200;
    let archive = Archive::directory().await;
    let logs = logs(PARTITIONS);
    archive_first_halves(&archive, &logs[PARTITIONS - 1..]).await.stop().await;
    let copy = archive.aged_copy().await;
    let endpoint = copy.node().replay(&[]).await;
    let mut client = endpoint.connect().await;
    let mut offsets = [0; PARTITIONS];
    let mut ends = [0; PARTITIONS];
    ends[PARTITIONS - 1] = 10;
    client.poll_until("orders", &mut offsets, &ends).await;

    // The rotation finds one of the first segments. It would take minutes to reach the last partition.
    let sidecar = archive_first_halves(&archive, &logs[..20]).await;
    sidecar.roll_at(&logs[PARTITIONS - 1], &[10, 20]).await;
    copy_without_notifications(&archive, &copy).await;
    ends[..20].fill(10);
    ends[PARTITIONS - 1] = 20;
    client.poll_until("orders", &mut offsets, &ends).await;
    assert_mentions(&endpoint.stderr.text(), &["without a change notification"]);
}

#[tokio::test]
async fn partitions_are_listed_while_a_sidecar_of_the_released_version_is_running() {
    const PARTITIONS: usize = 200;
    let archive = Archive::directory().await;
    let logs = logs(PARTITIONS);
    let sidecar = archive_first_halves(&archive, &logs[PARTITIONS - 1..]).await;
    until("a heartbeat", async || !archive.keys("control/sidecars/").await.is_empty()).await;
    let copy = archive.aged_copy().await;
    let heartbeat = archive.get(&archive.key("control/sidecars/").await).await;
    let mut heartbeat: serde_json::Value = serde_json::from_slice(&zstd::decode_all(&heartbeat[..]).unwrap()).unwrap();
    heartbeat.as_object_mut().unwrap().remove("changes_in_effect").unwrap();
    heartbeat["name"] = "released".into();
    let heartbeat = zstd::encode_all(heartbeat.to_string().as_bytes(), 1).unwrap();
    copy.put("control/sidecars/released.json.zst", heartbeat.into()).await;

    let endpoint = copy.node().replay(&[]).await;
    let mut client = endpoint.connect().await;
    let mut offsets = [0; PARTITIONS];
    let mut ends = [0; PARTITIONS];
    ends[PARTITIONS - 1] = 10;
    client.poll_until("orders", &mut offsets, &ends).await;
    until("the heartbeat to be read", async || endpoint.stderr.text().contains("released does not announce")).await;

    // The rotation would take minutes to reach the last partition.
    sidecar.roll_at(&logs[PARTITIONS - 1], &[10, 20]).await;
    copy_without_notifications(&archive, &copy).await;
    ends[PARTITIONS - 1] = 20;
    client.poll_until("orders", &mut offsets, &ends).await;
}

#[tokio::test]
async fn a_trim_without_a_notification_is_detected() {
    let archive = Archive::directory().await;
    let logs = logs(1);
    let sidecar = archive_first_halves(&archive, &logs).await.stop().await;
    let copy = archive.aged_copy().await;
    let endpoint = copy.node().replay(&[]).await;
    let mut client = endpoint.connect().await;
    client.poll_until("orders", &mut [0], &[10]).await;

    let sidecar = sidecar.serve().await;
    sidecar.trim(&logs[0], 5).await.unwrap();
    sidecar.stop().await;
    copy_without_notifications(&archive, &copy).await;
    until("the warning", async || {
        client.poll("orders", &mut [10]).await;
        endpoint.stderr.text().contains("without a change notification")
    })
    .await;
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn slow_listings_do_not_starve_the_last_partitions_of_a_request() {
    const PARTITIONS: usize = 100;
    let (archive, proxy) = Archive::behind_proxy().await;
    let logs = logs(PARTITIONS);
    let sidecar = archive_first_halves(&archive, &logs[PARTITIONS - 1..]).await;
    let endpoint = archive.node().replay(&[]).await;
    let mut client = endpoint.connect().await;
    assert_eq!(client.partitions("orders").await, Ok(PARTITIONS));

    // More partitions are slow than a fetch looks up at once, and they never get a listing to reuse.
    let is_slow = |request: &Request| {
        let number = request.key.trim_end_matches('/').rsplit('/').next().filter(|name| name.len() == 10);
        request.op == Op::List && number.and_then(|number| number.parse::<usize>().ok()).is_some_and(|n| n < 70)
    };
    let slow = proxy.always(is_slow, Fault::Delay(Duration::from_secs(600)));
    let mut offsets = [0; PARTITIONS];
    let mut ends = [0; PARTITIONS];
    ends[PARTITIONS - 1] = 10;
    assert!(client.poll_until("orders", &mut offsets, &ends).await < 10);

    // A consumer that cannot read the notifications goes back to listing its partitions.
    let denial = proxy.always(on(Op::List, "control/hints/"), Fault::Reply(403, ""));
    sidecar.roll_at(&logs[PARTITIONS - 1], &[10, 20]).await;
    ends[PARTITIONS - 1] = 20;
    assert!(client.poll_until("orders", &mut offsets, &ends).await < 20);
    denial.lift();
    slow.lift();
}

#[tokio::test]
async fn a_large_batch_is_loaded_only_for_the_reply_that_has_reserved_its_memory() {
    const BATCH_BYTES: usize = 20 * MIB;
    let archive = Archive::directory().await;
    let mut logs = logs(3);
    for log in &mut logs {
        let mut records = log.next_records(1);
        records[0].value = Some(vec![7; BATCH_BYTES].into());
        log.push(Format::PLAIN, &records);
    }
    archive.seed(&logs.iter().map(|log| log.segment(0..21)).collect::<Vec<_>>()).await;
    let endpoint = archive.node().replay(&[]).await;
    let mut client = endpoint.connect().await;
    let blocks_read = async || {
        let page = endpoint.page("/metrics").await;
        let counts = page.lines().filter(|line| {
            line.starts_with("coldlog_cache_hits_total") || line.starts_with("coldlog_cache_misses_total")
        });
        counts.map(|line| line.rsplit(' ').next().unwrap().parse::<usize>().unwrap()).sum::<usize>()
    };

    let mut offsets = [0; 3];
    while offsets.iter().all(|offset| *offset == 0) {
        client.poll("orders", &mut offsets).await;
    }
    assert!((1..=6).contains(&blocks_read().await));

    let mut stalled = endpoint.connect().await;
    stalled.send(&frame(&fetch_request("orders", &[20; 3], MIB), 11).repeat(10)).await;
    let reserved = async || endpoint.metric("coldlog_replay_buffered_bytes{kind=\"replies\"}").await as usize;
    until("the batch to be charged", async || reserved().await > BATCH_BYTES).await;
    assert!(blocks_read().await < 2 * BATCH_BYTES / MIB);

    client.poll_until("orders", &mut offsets, &[21; 3]).await;
    assert!(batches(&client.fetch("orders", 20).await.unwrap()) == logs[0].bytes(20..21));
}
