//! Tests with segments that real brokers wrote, taken from other projects' test data.
//!
//! The segments are kept outside this repository, in `../shared/segments`. `make test` runs these tests if that
//! directory exists, and otherwise reports them as ignored.

use std::{
    fs,
    path::{Path, PathBuf},
};

use bytes::Bytes;
use coldlog::v1::{IndexFiles, IndexKind};

use crate::support::{
    archive::{Archive, files_under},
    expect::assert_same_bytes,
    kafka::{log::Log, log_dir::segment_file, segment::Segment},
};

/// Each partition's project, topic and number of records.
const PARTITIONS: [(&str, &str, i64); 8] = [
    ("pinterest", "test_topic_a", 10_995),
    ("pinterest", "timeindex_test", 30_565),
    ("pinterest", "uploader_test_topic_a", 9_100),
    ("kafka-rust", "plain", 42),
    ("kafka-rust", "gzip", 42),
    ("kafka-rust", "snappy0821", 42),
    ("kafka-rust", "snappy0822", 42),
    ("kafka-rust", "single0900", 1),
];

fn samples_dir() -> PathBuf {
    let dir = Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared/segments");
    assert!(dir.is_dir(), "{} does not exist: leave these tests out with `--skip real_segments::`", dir.display());
    dir
}

fn segments_in(dir: &Path, topic: &str, end: i64) -> Vec<Segment> {
    let base_offset = |path: &PathBuf| path.file_name()?.to_str()?.strip_suffix(".log")?.parse().ok();
    let mut boundaries: Vec<i64> = files_under(dir).iter().filter_map(base_offset).chain([end]).collect();
    boundaries.sort();
    let file = |offset, extension| fs::read(segment_file(dir, offset, extension)).ok().map(Bytes::from);
    let log = Log::new(topic);
    let segment = |pair: &[i64]| Segment {
        bytes: file(pair[0], "log").unwrap(),
        indexes: IndexFiles {
            offset: file(pair[0], "index"),
            time: file(pair[0], "timeindex"),
            producer_snapshot: file(pair[1], "snapshot"),
            ..IndexFiles::default()
        },
        ..log.segment(pair[0]..pair[1])
    };
    boundaries.windows(2).map(segment).collect()
}

#[tokio::test]
#[ignore = "needs ../shared/segments"]
async fn real_segments_round_trip_through_the_sidecar_with_their_indexes() {
    let archive = Archive::directory().await;
    let reader = archive.sidecar().await;
    for (project, topic, records) in PARTITIONS {
        let segments = segments_in(&samples_dir().join(project).join(format!("{topic}-0")), topic, records);
        archive.seed(&segments).await;
        for segment in &segments {
            reader.assert_reads(segment).await;
            let read = async |kind| reader.read_index(segment, kind).await.unwrap();
            assert_eq!(read(IndexKind::ProducerSnapshot).await, segment.indexes.producer_snapshot);
            assert_eq!(read(IndexKind::Transaction).await, None);
            if segment.indexes.offset.is_some() {
                assert_eq!(read(IndexKind::Offset).await, segment.indexes.offset);
                assert_eq!(read(IndexKind::Time).await, segment.indexes.time);
            }
        }
    }
}

#[tokio::test]
#[ignore = "needs ../shared/segments"]
async fn real_segments_round_trip_through_tier_and_cat() {
    let archive = Archive::directory().await;
    let node = archive.node();
    for (project, topic, records) in PARTITIONS {
        let dir = samples_dir().join(project).join(format!("{topic}-0"));
        node.run(&["tier", dir.to_str().unwrap(), "--include-active"]).await.succeeded();

        let logs: Vec<_> = segments_in(&dir, topic, records).into_iter().map(|segment| segment.bytes).collect();
        assert_same_bytes(&node.run(&["cat", topic, "--format", "raw"]).await.succeeded().stdout, &logs.concat());
        assert!(node.run(&["cat", topic]).await.succeeded().offsets().into_iter().eq(0..records), "{topic}");
        if project == "kafka-rust" {
            let values = dir.with_file_name(if records == 1 { "fetch2.txt" } else { "fetch1.txt" });
            let printed = node.run(&["cat", topic, "--format", "value"]).await.succeeded();
            assert!(printed.text().lines().eq(fs::read_to_string(values).unwrap().lines()), "{topic}");
        }
    }
}
