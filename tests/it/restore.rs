//! Tests `coldlog restore`. The end-to-end tests in tests/kafka start real brokers on its output.

use std::{fs, path::Path};

use coldlog::v1::Partition;
use serde_json::Value;

use crate::support::{
    archive::{Archive, files_under},
    expect::assert_same_bytes,
    kafka::{batch::Format, log::Log, log_dir::topic_id_text},
    node::Node,
};

const ALLOW_SPLIT: &str = "--allow-split-transactions";
const NEW_ID: &str = "-AAAAAAAAAAAAAAAAAAAAA";

async fn archived(log: &Log, rolls: &[&[i64]]) -> (Archive, Node) {
    let archive = Archive::directory().await;
    let sidecar = archive.sidecar().await;
    for boundaries in rolls {
        sidecar.roll_at(log, boundaries).await;
    }
    (archive, sidecar.stop().await)
}

/// Returns the base offsets of the segments in `dir`, and their concatenated bytes.
fn segments(dir: &Path) -> (Vec<i64>, Vec<u8>) {
    let mut logs = files_under(dir);
    logs.retain(|path| path.extension().is_some_and(|extension| extension == "log"));
    logs.sort();
    let bases = logs.iter().map(|path| path.file_stem().unwrap().to_str().unwrap().parse().unwrap());
    (bases.collect(), logs.iter().flat_map(|path| fs::read(path).unwrap()).collect())
}

/// Returns the records in a partition directory, by running `tier`, which validates it, and then `cat`.
async fn records(dir: &Path, topic: &str) -> Vec<Value> {
    let archive = Archive::directory().await;
    let node = archive.node();
    node.run(&["tier", dir.to_str().unwrap(), "--include-active"]).await.succeeded();
    let cat = node.run(&["cat", topic]).await.succeeded();
    assert_eq!(cat.stderr, "", "a transaction is open");
    cat.json_lines()
}

/// Returns a log in which two producers' transactions overlap from offset 10 on. The transaction at offset 54 never
/// ends.
fn overlapping_transactions() -> Log {
    let mut log = Log::with_records("orders", 10);
    log.transact(0, 10).transact(1, 10).abort(0).elect().transact(0, 10).commit(1).transact(1, 10).commit(0);
    log.transact(0, 1).transact(2, 5).abort(1).commit(0).append(10);
    log
}

#[tokio::test]
async fn a_restore_with_the_old_topic_id_equals_the_brokers_log() {
    let mut log = Log::with_records("orders", 100);
    log.elect().transact(7, 9).abort(7).append(90);
    let (_archive, node) = archived(&log, &[&[0, 100], &[50, 200]]).await;
    node.run(&["restore", "orders", "--into", "out"]).await.exited(1, &["orders-0 has transactions", ALLOW_SPLIT]);
    assert!(!node.root().join("out").exists());
    node.run(&["restore", "orders", "--into", "earlier", "--to", "50"]).await.succeeded();
    node.run(&["restore", "orders", "--into", "out", ALLOW_SPLIT]).await.exited(0, &["--new-topic-id"]);

    let dir = node.root().join("out/orders-0");
    assert_eq!(segments(&dir).0, [0, 100]);
    assert_same_bytes(&segments(&dir).1, &log.bytes(0..200));
    assert_eq!(fs::read_to_string(dir.join("leader-epoch-checkpoint")).unwrap(), "0\n2\n0 0\n1 100\n");
    assert!(fs::read_to_string(dir.join("partition.metadata")).unwrap().ends_with(&topic_id_text(&log.partition)));
}

#[tokio::test]
async fn a_restore_with_the_old_topic_id_ends_before_any_open_transaction() {
    let log = overlapping_transactions();
    let (_archive, node) = archived(&log, &[&[0, 41, log.end]]).await;
    node.run(&["restore", "orders", "--into", "out", ALLOW_SPLIT]).await.exited(1, &["stops at offset 10"]);

    let dir = node.root().join("out/orders-0");
    assert_eq!(segments(&dir), (vec![0], log.bytes(0..10).to_vec()));
    assert_eq!(fs::read_to_string(dir.join("leader-epoch-checkpoint")).unwrap(), "0\n1\n0 0\n");
    node.run(&["restore", "orders", "--into", "none", "--from", "10", ALLOW_SPLIT])
        .await
        .exited(1, &["stops at offset 10"]);
    assert_eq!(segments(&node.root().join("none/orders-0")), (vec![10], vec![]));
}

#[tokio::test]
async fn a_restore_with_a_new_topic_id_has_every_record_whose_outcome_is_known() {
    let log = overlapping_transactions();
    let (_archive, node) = archived(&log, &[&[0, 41, log.end]]).await;
    for (into, range, status) in [("all", &[][..], 1), ("part", &["--from", "20", "--to", "41"], 0)] {
        let restore = [&["restore", "orders", "--into", into, "--new-topic-id", NEW_ID, ALLOW_SPLIT], range].concat();
        node.run(&restore).await.exited(status, &[]);
        let dir = node.root().join(into).join("orders-0");
        let expected = node.run(&[&["cat", "orders"], range].concat()).await.json_lines();
        assert_eq!(records(&dir, "orders").await, expected);
        assert!(expected.len() >= 20);
        assert_eq!(fs::read_to_string(dir.join("leader-epoch-checkpoint")).unwrap().lines().nth(1), Some("1"));
    }
}

#[tokio::test]
async fn a_range_takes_whole_batches_of_any_format() {
    let mut log = Log::new("orders");
    for format in Format::all().filter(|format| format.magic == 2 || format.codec.id() > 0) {
        log.push(format, &log.next_records(10));
    }
    let (_archive, node) = archived(&log, &[&[0, 50, log.end]]).await;
    let range = ["--from", "15", "--to", "95", "--new-topic-id", NEW_ID, "--new-name", "copy", "--json"];
    let report = node.run(&[&["restore", "orders", "--into", "out"][..], &range].concat()).await.succeeded().json();

    let dir = node.root().join("out/copy-0");
    let partition = &report["partitions"][0];
    assert_eq!((partition["start_offset"].as_i64(), partition["end_offset"].as_i64()), (Some(10), Some(100)));
    assert_eq!(segments(&dir).0, [10, 50]);
    let offsets: Vec<_> = records(&dir, "copy").await.iter().map(|record| record["offset"].as_i64().unwrap()).collect();
    assert_eq!(offsets, (10..100).collect::<Vec<_>>());
}

#[tokio::test]
async fn a_partition_with_nothing_in_the_range_keeps_its_offset() {
    let long = Log::with_records("orders", 30);
    let mut short = Log::with_records("orders", 10);
    short.partition = Partition { partition: 1, ..long.partition.clone() };
    let (_archive, node) = archived(&long, &[&[0, 30]]).await;
    let sidecar = node.serve().await;
    sidecar.roll_at(&short, &[0, 10]).await;
    let node = sidecar.stop().await;

    node.run(&["restore", "orders", "--into", "out", "--from", "20"]).await.succeeded();
    assert_eq!(segments(&node.root().join("out/orders-1")), (vec![10], vec![]));
}

#[tokio::test]
async fn nothing_is_overwritten_and_a_failure_leaves_nothing() {
    let log = Log::with_records("orders", 30);
    let (archive, node) = archived(&log, &[&[0, 10], &[20, 30]]).await;
    let restore = async |into| node.run(&["restore", "orders", "--into", into]).await;
    restore("out").await.exited(1, &["gap", "10 to 19"]);
    let restored = segments(&node.root().join("out/orders-0"));
    assert_eq!(restored.0, [0, 20]);

    restore("out").await.exited(1, &["orders-0 exists"]);
    assert_eq!(segments(&node.root().join("out/orders-0")), restored);
    let same = topic_id_text(&log.partition);
    node.run(&["restore", "orders", "--into", "same", "--new-topic-id", &same]).await.exited(2, &[&same]);

    archive.remove(&archive.keys(".log").await[1]).await;
    restore("broken").await.exited(1, &["missing"]);
    assert_eq!(fs::read_dir(node.root().join("broken")).unwrap().count(), 0);
}
