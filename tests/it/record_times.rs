//! Tests lookups by time in batches whose header has -1 as its maximum timestamp.

use crate::support::{
    archive::Archive,
    kafka::{
        batch::Format,
        log::{Log, time_of},
        segment::Segment,
    },
};

/// Builds a segment with one batch of ten records for each codec. The batches that `is_untimed` selects have no maximum
/// timestamp in their header.
fn segment(is_untimed: impl Fn(usize) -> bool) -> (Log, Segment) {
    let mut log = Log::new("orders");
    let mut bytes = Vec::new();
    for (at, format) in Format::all().filter(|format| format.magic == 2).enumerate() {
        let records = log.next_records(10);
        let mut batch = format.encode(0, &records);
        if is_untimed(at) {
            batch[35..43].copy_from_slice(&(-1i64).to_be_bytes());
            let checksum = crc_fast::crc32_iscsi(&batch[21..]);
            batch[17..21].copy_from_slice(&checksum.to_be_bytes());
        }
        log.push(format, &records);
        bytes.extend(batch);
    }
    let segment =
        Segment { bytes: bytes.into(), max_timestamp: -1, indexes: Default::default(), ..log.segment(0..log.end) };
    (log, segment)
}

async fn assert_lookups(archive: &Archive, log: &Log) {
    let sidecar = archive.sidecar().await;
    // The first and last lookups find nothing, which also tests what the reader has cached about the segment.
    for offset in [log.end].into_iter().chain((3..log.end).step_by(10)).chain([log.end - 1, log.end]) {
        let found = sidecar.offset_for_time(log, time_of(offset)).await.unwrap();
        assert_eq!(found.map(|found| found.offset), Some(offset).filter(|offset| *offset < log.end));
    }
}

#[tokio::test]
async fn an_upload_takes_the_max_timestamp_from_the_records() {
    let patterns: [fn(usize) -> bool; 2] = [|_| true, |at| at != 1];
    for is_untimed in patterns {
        let archive = Archive::directory().await;
        let (log, segment) = segment(is_untimed);
        archive.seed([&segment]).await;
        assert_eq!(archive.node().ls("orders").await["segments"][0]["max_timestamp"], time_of(log.end - 1));
        assert_lookups(&archive, &log).await;
    }
}

/// Rewrites the maximum timestamp of the archive's only segment to the value that the first release took from the batch
/// headers.
async fn set_time(archive: &Archive, log: &Log, from_headers: i64) {
    // The index entry's name holds the timestamp plus one, and the `.meta` object repeats that name.
    let [time, none] = [time_of(log.end - 1) + 1, from_headers + 1].map(|field| format!("{field:020}"));
    let entry = archive.key(".live").await;
    let meta = archive.key(".meta").await;
    archive.remove(".live").await;
    archive.put(&entry.replace(&time, &none), Default::default()).await;
    let mut bytes = archive.get(&meta).await.to_vec();
    let at = bytes.windows(time.len()).position(|window| window == time.as_bytes()).unwrap();
    bytes[at..at + none.len()].copy_from_slice(none.as_bytes());
    bytes.truncate(bytes.len() - 4);
    bytes.extend(crc_fast::crc32_iscsi(&bytes).to_be_bytes());
    archive.put(&meta, bytes.into()).await;
    assert_eq!(archive.node().ls("orders").await["segments"][0]["max_timestamp"], from_headers);
}

#[tokio::test]
async fn a_segment_that_was_archived_with_no_time_is_searched() {
    let archive = Archive::directory().await;
    let (log, segment) = segment(|_| true);
    archive.seed([&segment]).await;
    set_time(&archive, &log, -1).await;
    assert_lookups(&archive, &log).await;
    archive.node().run(&["verify", "--deep"]).await.succeeded();
}

#[tokio::test]
async fn a_segment_that_was_archived_with_too_low_a_max_timestamp_is_reported_and_repaired() {
    let archive = Archive::directory().await;
    let (log, segment) = segment(|at| at != 1);
    archive.seed([&segment]).await;
    set_time(&archive, &log, time_of(19)).await;
    let node = archive.node();
    let found = node.run(&["verify", "--deep", "--json"]).await.exited(1, &[]).json();
    assert_eq!(found["problems"][0]["kind"], "outdated");

    assert_eq!(node.run(&["verify", "--deep", "--repair", "--json"]).await.succeeded().json()["repaired"], 1);
    assert_lookups(&archive, &log).await;
    node.run(&["verify", "--deep"]).await.succeeded();
}

#[cfg(feature = "mirror")]
#[tokio::test]
async fn a_mirror_measures_the_age_of_a_backlog_by_record_timestamps() {
    let archive = Archive::directory().await;
    let (log, segment) = segment(|_| true);
    archive.seed([&segment]).await;
    let node = archive.node().with("[[topics]]\nmatch = '*'\nmirror_skip_after_time = '1d'");
    let outcome = node.run(&["mirror", "orders", "--once", "--json"]).await.succeeded();
    assert_eq!(outcome.json()["tables"][0]["skipped_offsets"], log.end);
}
