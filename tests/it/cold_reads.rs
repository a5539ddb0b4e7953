//! Tests the store requests and bytes that a read of uncached data causes, as counted by the proxy.

use std::time::Duration;

use coldlog::v1::IndexKind;
use futures::future::join_all;

use crate::support::{
    KIB, MIB,
    archive::Archive,
    expect::assert_same_bytes,
    kafka::{log::Log, segment::Segment},
    proxy::{Fault, Matcher, Op, Proxy, any, on},
    wait::{abandon, until},
};

fn log_reads() -> impl Matcher {
    on(Op::Get, ".log")
}

/// Returns an archive with one segment that no sidecar has read.
async fn cold_segment(size: usize) -> (Archive, Proxy, Segment) {
    let (archive, proxy) = Archive::behind_proxy().await;
    let segment = Segment::of_size("orders", size);
    archive.seed([&segment]).await;
    (archive, proxy, segment)
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn a_sequential_read_uses_large_concurrent_requests() {
    let (archive, proxy, segment) = cold_segment(128 * MIB).await;
    let sidecar = archive.sidecar().await;
    let _latency = proxy.always(log_reads(), Fault::Delay(Duration::from_millis(100)));
    proxy.cap_bandwidth(90e6);

    sidecar.assert_reads_in_steps(&segment, MIB).await;
    let traffic = proxy.settled_traffic().await;
    assert!(traffic.max_concurrent(log_reads()) > 1);
    assert!(traffic.count(log_reads()) <= 32, "{} requests for 128 blocks", traffic.count(log_reads()));
    assert_eq!(traffic.downloaded(log_reads()), segment.bytes.len());
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn a_short_read_downloads_no_more_than_the_read_ahead_window() {
    let (archive, proxy, segment) = cold_segment(32 * MIB).await;
    // The read-ahead window is five eighths of the memory cache.
    let sidecar = archive.node().cache("16MiB", "0").serve().await;

    let mut reader = sidecar.open(&segment, 0, None).await.unwrap();
    reader.next().await.unwrap();
    drop(reader);
    // HTTP/2 buffering lets the sidecar send a few blocks that the client never reads.
    let downloaded = proxy.settled_traffic().await.downloaded(log_reads());
    assert!(downloaded <= (10 + 4) * MIB, "{downloaded} bytes");
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn a_seek_in_a_loaded_partition_costs_two_requests() {
    let (archive, proxy) = Archive::behind_proxy().await;
    let mut log = Log::new("orders");
    let first = log.fill(KIB).roll();
    let second = log.fill(6 * MIB).roll();
    archive.seed([&first, &second]).await;
    let sidecar = archive.sidecar().await;
    sidecar.assert_reads(&first).await;
    proxy.settled_traffic().await;
    proxy.reset_traffic();

    // Like Kafka, the test reads three indexes and then the log.
    for kind in [IndexKind::Offset, IndexKind::Time, IndexKind::Transaction] {
        sidecar.read_index(&second, kind).await.unwrap();
    }
    sidecar.assert_reads_range(&second, 3 * MIB..4 * MIB).await;
    let traffic = proxy.settled_traffic().await;
    assert_eq!((traffic.count(any("")), traffic.downloaded(log_reads())), (2, MIB));
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn a_seek_requests_its_blocks_without_waiting_for_the_meta() {
    let (archive, proxy, segment) = cold_segment(9 * MIB).await;
    let middle = segment.bytes.len() / 2..segment.bytes.len() / 2 + MIB;
    let offset = (segment.offsets.start + segment.offsets.end) / 2;
    for fault in [None, Some(Fault::ERROR), Some(Fault::CutReply)] {
        let sidecar = archive.sidecar().await;
        let replica = sidecar.replica(&segment.to_proto().partition.unwrap());
        proxy.reset_traffic();
        let failure = fault.map(|fault| proxy.once(log_reads(), fault));
        let hold = proxy.always(on(Op::Get, ".meta"), Fault::Hold);
        replica.find_to_read(0, offset).await;
        hold.await_hits(1).await;
        until("the requests for the blocks", async || proxy.traffic().count(log_reads()) == 2).await;
        hold.lift();

        sidecar.assert_reads_range(&segment, middle.clone()).await;
        assert_eq!(proxy.settled_traffic().await.count(log_reads()), 2 + usize::from(failure.is_some()));
    }
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn read_ahead_crosses_into_the_next_segment() {
    let (archive, proxy) = Archive::behind_proxy().await;
    let mut log = Log::new("orders");
    let first = log.fill(6 * MIB).roll();
    let second = log.fill(2 * MIB).roll();
    archive.seed([&first, &second]).await;
    let sidecar = archive.sidecar().await;

    sidecar.assert_reads_in_steps(&first, MIB).await;
    until("the next segment", async || proxy.traffic().downloaded(log_reads()) > first.bytes.len()).await;
    proxy.settled_traffic().await;
    let _outage = proxy.always(any(""), Fault::ERROR);
    sidecar.assert_reads_range(&second, 0..MIB).await;
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn a_download_continues_after_its_callers_cancel() {
    let (archive, proxy, segment) = cold_segment(MIB).await;
    let sidecar = archive.sidecar().await;

    let hold = proxy.always(log_reads(), Fault::Hold);
    abandon(sidecar.read_all(&segment), hold.await_hits(1)).await;
    // The health checks share the read's connection, so the sidecar has seen the cancellation once it answers them.
    abandon(sidecar.read_all(&segment), sidecar.assert_healthy()).await;
    sidecar.assert_healthy().await;
    hold.lift();

    let cached = async || sidecar.metric("coldlog_cache_bytes{tier=\"memory\"}").await >= segment.bytes.len() as f64;
    until("the cache to fill", cached).await;
    sidecar.assert_reads(&segment).await;
    assert_eq!(proxy.traffic().count(log_reads()), 1);
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn readers_of_one_cold_segment_share_each_download() {
    let (archive, proxy, segment) = cold_segment(3 * MIB).await;
    let sidecar = archive.sidecar().await;
    proxy.reset_traffic();

    join_all((0..32).map(|_| sidecar.assert_reads_in_steps(&segment, 64 * KIB))).await;
    let traffic = proxy.settled_traffic().await;
    assert_eq!(traffic.downloaded(log_reads()), segment.bytes.len());
    assert!(traffic.count(log_reads()) <= 3);
    assert_eq!(traffic.count(on(Op::Get, ".meta")), 1);
    assert!(traffic.count(on(Op::List, "")) <= 2);
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn cached_reads_and_health_do_not_wait_for_cold_reads() {
    let (archive, proxy) = Archive::behind_proxy().await;
    let mut log = Log::new("cold");
    let cold: Vec<_> = (0..64).map(|_| log.append(10).roll()).collect();
    let warm = Segment::of_size("warm", 100 * KIB);
    archive.seed(cold.iter().chain([&warm])).await;
    let sidecar = archive.node().request_timeout("1h").serve().await;
    sidecar.assert_reads(&warm).await;

    let hold = proxy.always(log_reads(), Fault::Hold);
    tokio::join!(join_all(cold.iter().rev().map(|segment| sidecar.assert_reads(segment))), async {
        hold.await_hits(cold.len()).await;
        sidecar.assert_reads(&warm).await;
        sidecar.assert_healthy().await;
        hold.lift();
    });
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn a_reader_that_pauses_does_not_cause_a_store_timeout() {
    const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
    let (archive, proxy, segment) = cold_segment(32 * MIB).await;
    let sidecar = archive.node().cache("16MiB", "0").request_timeout(&format!("{REQUEST_TIMEOUT:?}")).serve().await;

    let mut reader = sidecar.open(&segment, 0, None).await.unwrap();
    let first = reader.next().await.unwrap().unwrap();
    // The pause under test lasts longer than the store's request timeout.
    tokio::time::sleep(2 * REQUEST_TIMEOUT).await;
    assert!(proxy.traffic().downloaded(log_reads()) <= 16 * MIB, "the download ran on ahead of its reader");
    assert_same_bytes(&[&first[..], &reader.rest().await.unwrap()].concat(), &segment.bytes);
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn a_download_that_breaks_or_hangs_is_retried() {
    let (archive, proxy, segment) = cold_segment(2 * MIB).await;
    for fault in [Fault::CutReply, Fault::HangInReply, Fault::Hang, Fault::ERROR] {
        let sidecar = archive.node().request_timeout("1s").serve().await;
        let fault = proxy.once(log_reads(), fault);
        sidecar.assert_reads(&segment).await;
        fault.lift();
    }
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn a_download_that_hangs_is_hedged() {
    let (archive, proxy, segment) = cold_segment(24 * MIB).await;
    let sidecar = archive.node().request_timeout("1h").cache("4MiB", "0").serve().await;
    // Ordinary requests build up the budget for hedged ones. Reading backwards takes one request for each block.
    for block in (1..24).rev() {
        sidecar.assert_reads_range(&segment, block * MIB..block * MIB + 1).await;
    }
    let hung = proxy.once(log_reads(), Fault::Hang);
    sidecar.assert_reads_range(&segment, 0..1).await;
    assert_eq!(hung.hits(), 1);
}
