//! Tests `Tiering.Fetch` and `Tiering.OffsetForTime`, which find records by offset and by time.

use coldlog::v1::{FetchRequest, OffsetRange, TimedOffset};
use tonic::Code;

use crate::support::{
    MIB,
    archive::Archive,
    client::committed,
    expect::{assert_fails, assert_same_bytes},
    kafka::{
        batch::Format,
        log::{Log, time_of},
    },
};

#[tokio::test]
async fn a_fetch_returns_whole_batches_and_at_least_one() {
    let archive = Archive::directory().await;
    let sidecar = archive.sidecar().await;
    let log = Log::with_records("orders", 200);
    sidecar.roll_at(&log, &[0, 100, 200]).await;

    let two_batches = log.bytes(120..140).len() as u32;
    for (max_bytes, end) in [(1, 130), (two_batches - 1, 130), (two_batches, 140), (0, 200), (u32::MAX, 200)] {
        let response = sidecar.fetch(FetchRequest { max_bytes, ..committed(&log, 125) }).await.unwrap();
        assert_eq!(response.next_offset, end, "max_bytes {max_bytes}");
        assert_same_bytes(&response.batches, &log.bytes(120..end));
    }
}

#[tokio::test]
async fn every_offset_of_a_segment_of_many_blocks_is_found() {
    let archive = Archive::directory().await;
    let mut log = Log::new("orders");
    log.fill(3 * MIB);
    archive.sidecar().await.roll_at(&log, &[0, log.end]).await;

    let sidecar = archive.sidecar().await;
    for offset in (0..log.end).rev() {
        let response = sidecar.fetch(FetchRequest { max_bytes: 1, ..committed(&log, offset) }).await.unwrap();
        assert_same_bytes(&response.batches, &log.bytes(offset..offset + 1));
        let found = sidecar.offset_for_time(&log, time_of(offset) - 1).await.unwrap();
        assert_eq!(found, Some(TimedOffset { offset, timestamp_ms: time_of(offset) }));
    }
    sidecar.assert_fetches(&log, 0..log.end).await;
}

#[tokio::test]
async fn a_gap_is_reported_and_nothing_beyond_it_is_deletable() {
    let archive = Archive::directory().await;
    let sidecar = archive.sidecar().await;
    let log = Log::with_records("orders", 400);
    sidecar.roll_at(&log, &[100, 200]).await;
    sidecar.roll_at(&log, &[300, 400]).await;

    for (local_start, tiered_until) in [(0, 0), (100, 200), (250, 250), (300, 400)] {
        let progress = sidecar.progress(&log, local_start).await.unwrap();
        assert_eq!((progress.tiered_until, progress.deletable_until), (tiered_until, tiered_until));
        assert_eq!(progress.gaps, [OffsetRange { start: 200, end: 300 }]);
    }
    assert_eq!(sidecar.fetch(committed(&log, 100)).await.unwrap().next_offset, 200);
    for (offset, code) in
        [(99, Code::OutOfRange), (200, Code::NotFound), (299, Code::NotFound), (401, Code::OutOfRange)]
    {
        assert_fails(sidecar.fetch(committed(&log, offset)).await, code, &[]);
    }
    sidecar.assert_fetches(&log, 300..400).await;
}

#[tokio::test]
async fn offsets_that_compaction_removed_are_not_a_gap() {
    let archive = Archive::directory().await;
    let mut log = Log::new("orders");
    for start in [20, 60, 130] {
        log.end = start;
        log.append(10);
    }
    let sidecar = archive.sidecar().await;
    for offsets in [0..100, 100..120, 120..150] {
        let segment = log.segment(offsets);
        let header = coldlog::v1::RollHeader { compacted: true, ..segment.roll_header(0, segment.streamed()) };
        assert!(sidecar.send_roll(header, segment.bytes).await.unwrap());
    }

    assert_eq!(sidecar.progress(&log, 0).await.unwrap().tiered_until, 150);
    for start in [0, 30, 70, 110, 140] {
        sidecar.assert_fetches(&log, start..150).await;
    }
}

#[tokio::test]
async fn every_format_is_fetched_unchanged_and_searched_by_time() {
    let archive = Archive::directory().await;
    let mut log = Log::new("orders");
    for format in Format::all() {
        log.push(format, &log.next_records(10));
    }
    let sidecar = archive.sidecar().await;
    sidecar.roll_at(&log, &[0, 30, 80, log.end]).await;
    sidecar.assert_fetches(&log, 0..log.end).await;

    for (format, offset) in Format::all().zip((4..).step_by(10)).filter(|(format, _)| format.magic > 0) {
        let found = sidecar.offset_for_time(&log, time_of(offset) - 1).await.unwrap();
        assert_eq!(found, Some(TimedOffset { offset, timestamp_ms: time_of(offset) }), "{format:?}");
    }
    assert_eq!(sidecar.offset_for_time(&log, time_of(log.end)).await.unwrap(), None);
}

#[tokio::test]
async fn a_time_lookup_finds_the_first_match_when_timestamps_go_backwards() {
    let archive = Archive::directory().await;
    let mut log = Log::new("orders");
    for timestamps in [[10, 50, 20], [30, 40, 5], [45, 90, 60]] {
        let mut records = log.next_records(3);
        records.iter_mut().zip(timestamps).for_each(|(record, timestamp)| record.timestamp = timestamp);
        log.push(Format::PLAIN, &records);
    }
    let sidecar = archive.sidecar().await;
    sidecar.roll_at(&log, &[0, 3, 6, 9]).await;

    for (time, offset, timestamp_ms) in [(0, 0, 10), (20, 1, 50), (45, 1, 50), (50, 1, 50), (60, 7, 90)] {
        assert_eq!(sidecar.offset_for_time(&log, time).await.unwrap(), Some(TimedOffset { offset, timestamp_ms }));
    }
}
