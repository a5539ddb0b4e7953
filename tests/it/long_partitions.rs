//! Tests partitions whose index is longer than one page of a listing. A sidecar refreshes those by listing only the
//! end.

use crate::support::{archive::Archive, client::committed, kafka::log::Log, sidecar::Sidecar};

/// Returns two sidecars on an archive that has the log's first ten offsets and a thousand old tombstones.
async fn long_partition(log: &Log) -> (Archive, Sidecar, Sidecar) {
    let archive = Archive::directory().await;
    let writer = archive.sidecar().await;
    let reader = archive.sidecar().await;
    writer.roll_at(log, &[0, 10]).await;
    let live = archive.key(".live").await;
    let prefix = live.rsplit_once('/').unwrap().0;
    for id in 0..1000 {
        archive.put(&format!("{prefix}/{:010}-{:020}-{:020}-{id:032x}-{:013}-kafka.gone", 0, 0, 0, 0), "".into()).await;
    }
    (archive, writer, reader)
}

#[tokio::test]
async fn a_retry_that_sorts_before_its_failed_attempt_is_seen() {
    let log = Log::with_records("orders", 20);
    let (_archive, writer, reader) = long_partition(&log).await;
    let mut failed = log.segment(10..20);
    failed.id = vec![0xff; 16].into();
    writer.delete(&failed).await.unwrap();
    assert_eq!(reader.progress(&log, 0).await.unwrap().tiered_until, 10);

    writer.roll_at(&log, &[10, 20]).await;
    assert_eq!(reader.progress(&log, 0).await.unwrap().tiered_until, 20);
}

#[tokio::test]
async fn a_transaction_marker_in_a_gap_is_found_once_the_gap_is_filled() {
    let mut log = Log::with_records("orders", 10);
    log.transact(7, 10).commit(7).append(9).append(10);
    let (_archive, writer, reader) = long_partition(&log).await;
    writer.roll_at(&log, &[10, 20]).await;
    writer.roll_at(&log, &[30, 40]).await;
    assert!(reader.fetch(committed(&log, 10)).await.unwrap().undecided);

    writer.roll_at(&log, &[20, 30]).await;
    reader.assert_fetches(&log, 10..40).await;
}
