//! Tests the earliest and latest offsets that the replay endpoint reports, and that its fetches agree with them.

use coldlog::v1::{IndexFiles, Partition};
use kafka_protocol::ResponseError::*;

use crate::support::{
    archive::Archive,
    kafka::{
        log::{Log, time_of},
        log_dir::{segment_file, write_high_watermark, write_partition},
        segment::Segment,
    },
    replay::{Connection, EARLIEST, LATEST, batches},
    stores::contains,
    wait::until,
};

fn without_indexes(log: &Log, boundaries: &[i64]) -> Vec<Segment> {
    let segment = |pair: &[i64]| Segment { indexes: IndexFiles::default(), ..log.segment(pair[0]..pair[1]) };
    boundaries.windows(2).map(segment).collect()
}

/// Waits for the latest committed offset, and checks that a committed read from `start` stops there.
async fn assert_stable_end(client: &mut Connection, start: i64, end: i64) {
    until(&format!("the latest offset to be {end}"), async || client.offset("orders", LATEST).await == Ok(end)).await;
    assert_eq!(client.read_from("orders", start).await.1, Ok(end));
}

#[tokio::test]
async fn the_earliest_offset_is_a_log_start_inside_a_batch() {
    let archive = Archive::directory().await;
    let log = Log::with_records("orders", 40);
    let sidecar = archive.sidecar().await;
    sidecar.roll_at(&log, &[0, 40]).await;
    sidecar.trim(&log, 25).await.unwrap();
    let endpoint = archive.node().replay(&[]).await;
    let mut client = endpoint.connect().await;

    assert_eq!(client.offset("orders", EARLIEST).await, Ok(25));
    assert_eq!(client.offset("orders", time_of(21)).await, Ok(25));
    for offset in [0, 20, 24] {
        assert_eq!(client.fetch("orders", offset).await.err(), Some(OffsetOutOfRange), "{offset}");
    }
    let first = client.fetch("orders", 25).await.unwrap();
    assert_eq!((first.log_start_offset, batches(&first)), (25, log.bytes(20..40)));
}

#[tokio::test]
async fn a_consumer_that_waited_at_zero_is_moved_to_the_log_start_before_it_gets_a_batch() {
    let archive = Archive::directory().await;
    let log = Log::with_records("orders", 40);
    archive.seed(&[Log::of(Partition { partition: 1, ..log.partition.clone() }).append(10).segment(0..10)]).await;
    let endpoint = archive.node().replay(&[]).await;
    let mut client = endpoint.connect().await;
    assert_eq!(client.read_from("orders", 0).await, (Vec::new(), Ok(0)));

    let sidecar = archive.sidecar().await;
    sidecar.roll_at(&log, &[0, 40]).await;
    sidecar.trim(&log, 25).await.unwrap();
    until("the log start", async || client.offset("orders", EARLIEST).await == Ok(25)).await;
    let moved = batches(&client.fetch("orders", 0).await.unwrap());
    assert!(moved[..8] == 24i64.to_be_bytes() && !contains(&moved, b"record"), "{moved:?}");
    assert_eq!(client.read_from("orders", 25).await, (log.bytes(20..40).into(), Ok(40)));
}

#[tokio::test]
async fn a_partition_that_kafkas_retention_emptied_begins_and_ends_at_its_end() {
    let archive = Archive::directory().await;
    let log = Log::with_records("orders", 7000);
    let sidecar = archive.sidecar().await;
    let segments = [log.segment(0..4000), log.segment(4000..7000)];
    for segment in &segments {
        sidecar.copy(segment).await.unwrap();
    }
    for segment in &segments {
        sidecar.delete(segment).await.unwrap();
    }
    let endpoint = archive.node().replay(&[]).await;

    for mut client in [endpoint.connect().await, endpoint.connect().await.committed()] {
        assert_eq!(
            (client.offset("orders", EARLIEST).await, client.offset("orders", LATEST).await),
            (Ok(7000), Ok(7000))
        );
        assert_eq!(client.read_from("orders", 7000).await, (Vec::new(), Ok(7000)));
        for offset in [0, 4000, 6999] {
            assert_eq!(client.fetch("orders", offset).await.err(), Some(OffsetOutOfRange), "{offset}");
        }
    }
}

#[tokio::test]
async fn a_late_first_segment_is_a_gap_and_not_the_log_start() {
    let archive = Archive::directory().await;
    let log = Log::with_records("orders", 50);
    let broker = archive.node();
    let dir = write_partition(&broker.log_dir(), &log, &[0, 20, 40]);
    write_high_watermark(&broker.log_dir(), &log.partition, 50);
    let mut damaged = log.bytes(0..20).to_vec();
    damaged[100] ^= 1;
    std::fs::write(segment_file(&dir, 0, "log"), damaged).unwrap();
    broker.tier(&[]).await.exited(1, &[]);
    let endpoint = archive.node().replay(&[]).await;
    let mut client = endpoint.connect().await;

    assert_eq!((client.offset("orders", EARLIEST).await, client.offset("orders", time_of(5)).await), (Ok(0), Ok(0)));
    assert_eq!(client.fetch("orders", 0).await.err(), Some(CorruptMessage));
    std::fs::write(segment_file(&dir, 0, "log"), log.bytes(0..20)).unwrap();
    broker.tier(&[]).await.succeeded();
    until("the first segment", async || client.read_from("orders", 0).await == (log.bytes(0..40).into(), Ok(40))).await;
}

#[tokio::test]
async fn the_latest_committed_offset_is_where_a_fetch_stops_however_far_back_the_transaction_began() {
    let archive = Archive::directory().await;
    let mut log = Log::with_records("orders", 5);
    log.transact(1, 5).append(195).transact(2, 5).append(190).commit(1).append(9).abort(2).append(9);
    let segments = without_indexes(&log, &(0..=420).step_by(10).collect::<Vec<_>>());
    archive.seed(&segments[..40]).await;
    let endpoint = archive.node().replay(&[]).await;
    let mut client = endpoint.connect().await.committed();

    assert_stable_end(&mut client, 0, 5).await;
    archive.seed(&segments[40..41]).await;
    assert_stable_end(&mut client, 0, 205).await;
    archive.seed(&segments[41..]).await;
    assert_stable_end(&mut client, 0, 420).await;
}

#[tokio::test]
async fn an_open_transaction_counts_from_its_first_record_after_the_log_start() {
    let archive = Archive::directory().await;
    let mut log = Log::new("orders");
    log.transact(1, 5).transact(2, 5).append(10).transact(2, 5).append(15);
    let sidecar = archive.sidecar().await;
    sidecar.roll_at(&log, &[0, 40]).await;
    let endpoint = archive.node().replay(&[]).await;
    let mut client = endpoint.connect().await.committed();
    assert_stable_end(&mut client, 0, 0).await;

    for (start, end) in [(7, 7), (12, 20), (30, 40)] {
        sidecar.trim(&log, start).await.unwrap();
        assert_stable_end(&mut client, start, end).await;
    }
}

#[tokio::test]
async fn a_transaction_is_open_again_when_an_election_loses_its_marker() {
    let archive = Archive::directory().await;
    let mut old = Log::with_records("orders", 10);
    let mut new = old.transact(1, 5).clone();
    archive.seed(&without_indexes(old.commit(1).append(4), &[0, 20])).await;
    let endpoint = archive.node().replay(&[]).await;
    let mut client = endpoint.connect().await.committed();
    assert_stable_end(&mut client, 0, 20).await;

    archive.seed(&without_indexes(new.elect().append(10), &[15, 25])).await;
    assert_stable_end(&mut client, 0, 10).await;
}
