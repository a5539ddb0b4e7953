//! Tests that the format 1 archive in `tests/format-1` can still be read.

use std::{fs, path::Path};

use coldlog::v1::{IndexKind, Partition};

use crate::support::{
    MIB,
    archive::files_under,
    expect::assert_same_bytes,
    kafka::{batch::Format, log::Log, segment::Segment},
    node::Node,
};

const ABORTED: std::ops::Range<i64> = 160..169;
const MARKERS: [i64; 2] = [169, 179];

/// Returns a node with a copy of the fixture, because a sidecar writes its heartbeat into the archive.
fn node() -> Node {
    let node = Node::new();
    let committed = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/format-1");
    for file in files_under(&committed) {
        let copy = node.root().join(file.strip_prefix(&committed).unwrap());
        fs::create_dir_all(copy.parent().unwrap()).unwrap();
        fs::copy(file, copy).unwrap();
    }
    node.set("stores.default", "url", "archive").set("stores.vault", "url", "vault").key("main", 1).key("next", 2)
}

/// Rebuilds the log that the fixture holds. The compressed batches may differ, because their bytes depend on the
/// version of each compression library.
fn log(topic: &str) -> Log {
    let mut log = Log::of(Partition { topic: topic.into(), topic_id: vec![7; 16].into(), partition: 0 });
    for format in Format::all() {
        log.push(format, &log.next_records(10));
    }
    log.elect().transact(1, 9).abort(1).transact(2, 9).commit(2).append(20);
    log.fill_with(MIB + 1000, |offset, length| vec![b'a' + offset as u8 % 26; length].into());
    log
}

#[tokio::test]
async fn plain_compressed_and_encrypted_topics_verify_and_return_their_records() {
    let node = node();
    assert_eq!(node.run(&["verify", "--deep", "--json"]).await.succeeded().json()["segments"], 11);
    for topic in ["plain", "zstd", "sealed", "both"] {
        let records = node.run(&["cat", topic, "--to", "200"]).await.succeeded().json_lines();
        let values: Vec<_> = records.iter().map(|record| record["value"].as_str().unwrap()).collect();
        let offsets = (0..200).filter(|offset| !ABORTED.contains(offset) && !MARKERS.contains(offset));
        let expected: Vec<_> = offsets.map(|offset| format!("record {offset} of epoch {}", offset / 160)).collect();
        assert_eq!(values, expected, "{topic}");
    }
    for (topic, log) in ["zstd", "both"].map(|topic| (topic, log(topic))) {
        let raw = node.run(&["cat", topic, "--from", "160", "--format", "raw"]).await.succeeded();
        assert_same_bytes(&raw.stdout, &log.bytes(160..log.end));
    }
    assert_eq!(node.run(&["cat", "trimmed"]).await.offsets(), (20..40).collect::<Vec<_>>());
    assert_eq!(node.run(&["cat", "trimmed", "--include-deleted"]).await.offsets(), (0..40).collect::<Vec<_>>());
}

#[tokio::test]
async fn kafka_gets_its_metadata_and_its_index_files_back() {
    let sidecar = node().serve().await;
    for log in ["plain", "both"].map(log) {
        let segment = Segment { id: vec![2; 16].into(), ..log.segment(150..200) };
        assert_eq!(sidecar.replica(&log.partition).search(1, 160, true).await.unwrap(), Some(segment.to_proto()));
        for (kind, file) in [
            (IndexKind::Time, &segment.indexes.time),
            (IndexKind::Transaction, &segment.indexes.transaction),
            (IndexKind::ProducerSnapshot, &segment.indexes.producer_snapshot),
            (IndexKind::LeaderEpochs, &segment.indexes.leader_epochs),
        ] {
            assert_eq!(sidecar.read_index(&segment, kind).await.unwrap(), *file);
        }
    }
}
