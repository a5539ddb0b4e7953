//! Tests the replay endpoint's responses to individual Kafka requests. The tests with real clients are in tests/kafka.

use coldlog::v1::{IndexFiles, Partition};
use kafka_protocol::{ResponseError::*, messages::FetchResponse};

use crate::support::{
    KIB, MIB,
    archive::Archive,
    expect::{assert_mentions, assert_same_bytes},
    kafka::{
        log::{Log, time_of},
        segment::Segment,
    },
    proxy::{Fault, any},
    replay::{EARLIEST, LATEST, batches, fetch_request, frame},
    wait::until,
};

fn sibling(log: &Log, partition: i32) -> Log {
    Log::of(Partition { partition, ..log.partition.clone() })
}

#[tokio::test]
async fn overlapping_and_diverged_segments_give_each_offset_once_as_stored() {
    let archive = Archive::directory().await;
    let mut old = Log::with_records("orders", 30);
    let mut new = old.clone();
    old.append(20);
    new.elect().append(40);
    archive.seed(&[old.segment(0..20), old.segment(10..50), new.segment(20..60), new.segment(50..70)]).await;
    let endpoint = archive.node().replay(&[]).await;
    let mut client = endpoint.connect().await;

    let (bytes, end) = client.read_from("orders", 0).await;
    assert_same_bytes(&bytes, &new.bytes(0..70));
    assert_eq!(end, Ok(70));
    for (time, offset) in [(EARLIEST, 0), (LATEST, 70), (0, 0), (time_of(33) - 1, 33), (time_of(70), -1)] {
        assert_eq!(client.offset("orders", time).await, Ok(offset), "{time}");
    }
    for version in 4..=11 {
        let reply = client.call(&fetch_request("orders", &[65], MIB), version).await;
        assert_same_bytes(&batches(&reply.responses[0].partitions[0]), &new.bytes(60..70));
    }
}

#[tokio::test]
async fn a_missing_topic_partition_or_offset_gets_kafkas_error_code() {
    let archive = Archive::directory().await;
    let log = Log::with_records("orders", 40);
    let sidecar = archive.sidecar().await;
    sidecar.roll_at(&log, &[0, 20, 40]).await;
    sidecar.trim(&log, 20).await.unwrap();
    let endpoint = archive.node().replay(&[]).await;
    let mut client = endpoint.connect().await;

    assert_eq!(client.offset("orders", EARLIEST).await, Ok(20));
    for offset in [i64::MIN, -1, 19, 41, i64::MAX] {
        assert_eq!(client.fetch("orders", offset).await.err(), Some(OffsetOutOfRange), "{offset}");
    }
    for (topic, error) in [("other", UnknownTopicOrPartition), ("../orders", InvalidTopicException)] {
        assert_eq!(client.partitions(topic).await, Err(error));
        assert_eq!(client.offset(topic, LATEST).await, Err(error));
        assert_eq!(client.fetch(topic, 0).await.err(), Some(error));
    }
    let both = client.fetch_with(fetch_request("orders", &[40, 0], MIB)).await;
    assert_eq!((both[0].error_code, both[1].error_code), (0, UnknownTopicOrPartition.code()));
}

#[tokio::test]
async fn a_gap_is_an_error_unless_skip_gaps_is_given() {
    let archive = Archive::directory().await;
    let log = Log::with_records("orders", 30);
    archive.seed(&[log.segment(0..10), log.segment(20..30)]).await;
    let strict = archive.node().replay(&[]).await;
    let lenient = archive.node().replay(&["--skip-gaps"]).await;

    assert_eq!(strict.connect().await.read_from("orders", 0).await, (log.bytes(0..10).into(), Err(CorruptMessage)));
    assert_eq!(strict.connect().await.offset("orders", time_of(15)).await, Ok(10));
    assert_mentions(&strict.stderr.text(), &["--skip-gaps"]);
    let rest = [log.bytes(0..10), log.bytes(20..30)].concat();
    assert_eq!(lenient.connect().await.read_from("orders", 0).await, (rest, Ok(30)));
    assert_mentions(&lenient.stderr.text(), &["10 to 19"]);
}

#[tokio::test]
async fn a_transaction_whose_marker_is_in_a_gap_is_part_of_the_gap_and_not_the_end() {
    let archive = Archive::directory().await;
    let mut log = Log::with_records("orders", 10);
    log.transact(1, 5).append(5).commit(1).append(10);
    archive.seed(&[log.segment(0..20), log.segment(21..31)]).await;
    let strict = archive.node().replay(&[]).await;
    let lenient = archive.node().replay(&["--skip-gaps"]).await;

    let mut client = strict.connect().await.committed();
    assert_eq!(client.fetch("orders", 0).await.unwrap().last_stable_offset, 31);
    assert_eq!(client.read_from("orders", 0).await, (log.bytes(0..10).into(), Err(CorruptMessage)));
    let (bytes, end) = lenient.connect().await.committed().read_from("orders", 10).await;
    assert!(end == Ok(31) && bytes.ends_with(&[log.bytes(15..20), log.bytes(21..31)].concat()));
    assert!(!crate::support::stores::contains(&bytes, b"record 10 "));
}

#[tokio::test]
async fn a_waiting_consumer_gets_the_first_records_of_a_new_partition_or_recreated_topic() {
    let archive = Archive::directory().await;
    let log = Log::with_records("orders", 30);
    archive.seed(&[sibling(&log, 1).append(10).segment(0..10)]).await;
    let endpoint = archive.node().replay(&[]).await;
    let mut client = endpoint.connect().await;
    assert_eq!(client.read_from("orders", 0).await, (Vec::new(), Ok(0)));
    archive.seed(&[log.segment(20..30)]).await;
    until("its first records", async || batches(&client.fetch("orders", 0).await.unwrap()) == log.bytes(20..30)).await;

    let again = Log::with_records("orders", 40);
    archive.seed(&[again.segment(0..40)]).await;
    until("the old offset to be out of range", async || {
        client.fetch("orders", 30).await.inspect(|found| assert!(batches(found).is_empty())).err()
            == Some(OffsetOutOfRange)
    })
    .await;
    assert_eq!(client.read_from("orders", 0).await, (again.bytes(0..40).into(), Ok(40)));
}

#[tokio::test]
async fn a_corrupt_segment_fails_the_fetch() {
    let archive = Archive::directory().await;
    let log = Log::with_records("orders", 10);
    archive.seed(&[log.segment(0..10)]).await;
    let key = archive.key(".log").await;
    let mut bytes = archive.get(&key).await.to_vec();
    bytes[100] ^= 1;
    archive.put(&key, bytes.into()).await;
    let endpoint = archive.node().replay(&[]).await;
    assert_eq!(endpoint.connect().await.fetch("orders", 0).await.err(), Some(CorruptMessage));
}

#[tokio::test]
async fn each_loss_is_logged_however_many_other_warnings_there_are() {
    let archive = Archive::directory().await;
    let topics = ["orders", "clicks", "views"];
    let logs = topics.map(|topic| Log::with_records(topic, 30));
    archive.seed(&logs.each_ref().map(|log| log.segment(0..10))).await;
    archive.seed(&logs.each_ref().map(|log| log.segment(20..30))).await;
    let first_segments = archive.keys("/00000000000000000000-").await;
    let damaged: Vec<&String> = first_segments.iter().filter(|key| key.ends_with(".log")).collect();
    for key in &damaged {
        let mut bytes = archive.get(key).await.to_vec();
        bytes[100] ^= 1;
        archive.put(key, bytes.into()).await;
    }
    let endpoint = archive.node().replay(&[]).await;
    let mut client = endpoint.connect().await;

    for (topic, offset) in topics.into_iter().flat_map(|topic| [(topic, 0), (topic, 10)]) {
        let mut stranger = endpoint.connect().await;
        stranger.send(&[0x16, 3, 1, 0]).await;
        stranger.await_close().await;
        assert_eq!(client.fetch(topic, offset).await.err(), Some(CorruptMessage));
    }
    let log = endpoint.stderr.text();
    assert_eq!(damaged.len(), topics.len());
    damaged.iter().for_each(|key| assert_mentions(&log, &[key]));
    topics.iter().for_each(|topic| assert_mentions(&log, &[&format!("offset 10 of {topic}-0")]));
}

#[tokio::test]
async fn a_committed_read_ends_before_a_transaction_with_no_archived_outcome() {
    let archive = Archive::directory().await;
    let mut log = Log::with_records("orders", 10);
    log.transact(1, 4).commit(1).transact(2, 5).append(10).transact(2, 4).abort(2);
    let bare = |offsets| Segment { indexes: IndexFiles::default(), ..log.segment(offsets) };
    archive.seed(&[bare(0..20), bare(20..30)]).await;
    let endpoint = archive.node().replay(&[]).await;
    let mut committed = endpoint.connect().await.committed();
    let mut all = endpoint.connect().await;

    assert_eq!(committed.read_from("orders", 0).await, (log.bytes(0..15).into(), Ok(15)));
    assert_eq!(all.read_from("orders", 0).await, (log.bytes(0..30).into(), Ok(30)));
    assert_eq!((committed.offset("orders", LATEST).await, all.offset("orders", LATEST).await), (Ok(15), Ok(30)));
    assert_eq!(committed.offset("orders", time_of(22)).await, Ok(-1));

    archive.seed(&[bare(30..35)]).await;
    until("the abort to be seen", async || committed.offset("orders", LATEST).await == Ok(35)).await;
    let aborted = committed.fetch("orders", 15).await.unwrap().aborted_transactions.unwrap();
    assert!(matches!(&aborted[..], [one] if *one.producer_id == 2 && one.first_offset <= 15), "{aborted:?}");
}

#[tokio::test]
async fn fetch_size_limits_allow_at_least_one_batch_and_no_partition_starves() {
    let archive = Archive::directory().await;
    let first = Log::new("orders");
    let mut logs = [0, 1, 2].map(|number| sibling(&first, number));
    archive.seed(&logs.each_mut().map(|log| log.fill(MIB).segment(0..100))).await;
    let endpoint = archive.node().replay(&[]).await;
    let mut client = endpoint.connect().await;

    // A batch is a little over 50 KiB.
    for (partition_max, max, batches_a_reply) in [(1, MIB, 1), (MIB, 1, 1), (120 * KIB, MIB, 6), (MIB, 120 * KIB, 2)] {
        let mut served = [false; 3];
        let mut most = 0;
        until("each partition to be served, and a full reply", async || {
            let request = fetch_request("orders", &[0; 3], partition_max).with_max_bytes(max as i32);
            let reply = client.fetch_with(request).await;
            let counts: Vec<_> = reply.iter().map(|partition| batches(partition).len() / (50 * KIB)).collect();
            counts.iter().zip(&mut served).for_each(|(count, served)| *served |= *count > 0);
            most = most.max(counts.iter().sum());
            assert!(most <= batches_a_reply, "{counts:?} for {partition_max} and {max}");
            served == [true; 3] && most == batches_a_reply
        })
        .await;
    }
}

#[tokio::test]
async fn a_waiting_fetch_returns_when_a_segment_or_partition_is_added() {
    let archive = Archive::directory().await;
    let log = Log::with_records("orders", 20);
    archive.seed(&[log.segment(0..10)]).await;
    let endpoint = archive.node().replay(&[]).await;
    let mut client = endpoint.connect().await;
    assert_eq!(client.partitions("orders").await, Ok(1));

    let waiting = |offset| frame(&fetch_request("orders", &[offset], MIB).with_max_wait_ms(i32::MAX), 11);
    client.send(&waiting(10)).await;
    endpoint.await_metric("coldlog_replay_requests_total{api=\"Fetch\"}", 1.0).await;
    archive.seed(&[log.segment(10..20)]).await;
    let reply: FetchResponse = client.receive(11).await;
    assert_same_bytes(&batches(&reply.responses[0].partitions[0]), &log.bytes(10..20));

    client.send(&waiting(20)).await;
    archive.seed(&[sibling(&log, 2).append(10).segment(0..10)]).await;
    let reply: FetchResponse = client.receive(11).await;
    assert_eq!(reply.responses[0].partitions[0].error_code, NotLeaderOrFollower.code());
    assert_eq!(client.partitions("orders").await, Ok(3));
    let empty = client.fetch_with(fetch_request("orders", &[20, 0], MIB)).await.remove(1);
    assert_eq!((empty.error_code, empty.high_watermark), (0, 0));
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn a_failing_store_is_not_reported_as_empty() {
    let (archive, proxy) = Archive::behind_proxy().await;
    let log = Log::with_records("orders", 10);
    archive.seed(&[log.segment(0..10)]).await;
    let endpoint = archive.node().replay(&[]).await;
    let mut client = endpoint.connect().await;

    let outage = proxy.always(any(""), Fault::ERROR);
    assert_eq!(client.partitions("orders").await, Err(LeaderNotAvailable));
    assert_eq!(client.offset("orders", LATEST).await, Err(NotLeaderOrFollower));
    assert_eq!(client.committed_offset("backfill", "orders").await, Err(CoordinatorLoadInProgress));
    outage.lift();
    assert_eq!(client.read_from("orders", 0).await, (log.bytes(0..10).into(), Ok(10)));
}
