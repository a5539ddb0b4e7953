//! Tests `coldlog tier` on log dirs in the states in which brokers leave them.

use std::{fs, path::Path};

use coldlog::v1::Partition;
use serde_json::json;

use crate::support::{
    archive::{Archive, files_under},
    expect::assert_same_bytes,
    kafka::{
        log::Log,
        log_dir::{segment_file, write_high_watermark, write_partition},
    },
    node::Node,
};

async fn assert_archived(node: &Node, log: &Log, end: i64) {
    let topic = &log.partition.topic;
    let partition = log.partition.partition.to_string();
    let cat = node.run(&["cat", topic, "--partition", &partition, "--format", "raw"]).await.succeeded();
    assert_same_bytes(&cat.stdout, &log.bytes(0..end));
}

fn resize(path: &Path, size: u64) {
    fs::File::options().write(true).open(path).unwrap().set_len(size).unwrap();
}

#[tokio::test]
async fn tier_uploads_closed_segments_once_and_the_active_one_on_request() {
    let archive = Archive::uninitialized();
    let mut log = Log::with_records("orders", 150);
    log.elect().append(100);
    let node = archive.node();
    write_partition(&node.log_dir(), &log, &[0, 100, 200]);
    let snapshot = || files_under(&node.log_dir()).into_iter().map(|file| (fs::read(&file).unwrap(), file)).collect();
    let before: Vec<_> = snapshot();

    for (uploaded, bytes, skipped) in [(2, log.bytes(0..200).len(), 0), (0, 0, 2)] {
        assert_eq!(
            node.tier(&[]).await.succeeded().json(),
            json!({
                "uploaded": uploaded, "uploaded_bytes": bytes, "skipped": skipped,
                "failed": 0, "above_high_watermark": 0,
            })
        );
        assert_archived(&node, &log, 200).await;
    }

    assert_eq!(node.tier(&["--include-active"]).await.succeeded().json()["uploaded"], 1);
    archive.sidecar().await.assert_fetches(&log, 0..250).await;
    assert!(snapshot() == before, "the log dir changed");
}

#[tokio::test]
async fn an_active_segment_that_has_grown_is_uploaded_again() {
    let archive = Archive::directory().await;
    let node = archive.node();
    let mut log = Log::new("orders");
    for end in [50, 100] {
        write_partition(&node.log_dir(), log.append(50), &[0]);
        node.tier(&["--include-active"]).await.succeeded();
        assert_archived(&node, &log, end).await;
    }
}

#[tokio::test]
async fn tier_stops_at_the_high_watermark() {
    let archive = Archive::directory().await;
    let node = archive.node();
    let log = Log::with_records("orders", 350);
    let dir = write_partition(&node.log_dir(), &log, &[0, 100, 200, 300]);

    write_high_watermark(&node.log_dir(), &log.partition, 199);
    assert_eq!(node.tier(&[]).await.succeeded().json()["above_high_watermark"], 2);
    assert_archived(&node, &log, 100).await;

    write_high_watermark(&node.log_dir(), &log.partition, 200);
    node.run(&["tier", dir.to_str().unwrap()]).await.succeeded();
    assert_archived(&node, &log, 200).await;

    write_high_watermark(&node.log_dir(), &log.partition, 320);
    node.tier(&["--include-active"]).await.succeeded();
    let end = node.ls("orders").await["end_offset"].as_i64().unwrap();
    assert!((300..=320).contains(&end), "{end}");
}

#[tokio::test]
async fn tier_skips_internal_topics_and_leftover_files() {
    let archive = Archive::directory().await;
    let node = archive.node();
    let log_dir = node.log_dir();
    for suffix in ["delete", "future", "stray"] {
        let dir = write_partition(&log_dir, &Log::with_records("moved", 20), &[0, 10]);
        fs::rename(dir, log_dir.join(format!("moved-0.{:032x}-{suffix}", 7))).unwrap();
    }
    let internal = write_partition(&log_dir, &Log::with_records("__consumer_offsets", 20), &[0, 10]);
    for file in ["meta.properties", ".lock", "recovery-point-offset-checkpoint", "cleaner-offset-checkpoint"] {
        fs::write(log_dir.join(file), "").unwrap();
    }
    for dir in ["lost+found", "remote-log-index-cache", "empty-0"] {
        fs::create_dir(log_dir.join(dir)).unwrap();
    }
    let mut log = Log::of(Partition { partition: 12, ..Log::new("my-orders.v2").partition });
    let dir = write_partition(&log_dir, log.append(200), &[0, 100]);
    for extension in ["log.deleted", "index.deleted", "log.cleaned", "log.swap"] {
        fs::write(segment_file(&dir, 0, extension), "not a segment").unwrap();
    }

    assert_eq!(node.tier(&[]).await.succeeded().json()["uploaded"], 1);
    assert_archived(&node, &log, 100).await;
    assert_eq!(node.run(&["tier", internal.to_str().unwrap(), "--json"]).await.succeeded().json()["uploaded"], 1);
}

#[tokio::test]
async fn tier_handles_preallocated_and_missing_files() {
    let archive = Archive::directory().await;
    let node = archive.node();
    let mut log = Log::of(Partition { topic: "orders".into(), topic_id: vec![0; 16].into(), partition: 0 });
    log.append(100).transact(1, 9).abort(1).append(40);
    let dir = write_partition(&node.log_dir(), &log, &[0, 100, 110]);
    // Kafka pads the active segment's files to these sizes when `preallocate=true`.
    for (extension, size) in [("log", 1 << 20), ("index", 10_485_760), ("timeindex", 10_485_756)] {
        resize(&segment_file(&dir, 110, extension), size);
    }
    let missing = ["index", "timeindex", "txnindex", "snapshot"].map(|extension| segment_file(&dir, 100, extension));
    for file in missing.into_iter().chain([dir.join("partition.metadata"), dir.join("leader-epoch-checkpoint")]) {
        fs::remove_file(file).unwrap();
    }

    assert_eq!(node.tier(&["--include-active"]).await.succeeded().json()["uploaded"], 3);
    archive.sidecar().await.assert_fetches(&log, 0..150).await;
    assert_eq!(node.run(&["cat", "orders"]).await.succeeded().offsets(), Vec::from_iter((0..100).chain(110..150)));
    for key in archive.keys(".meta").await {
        assert!(archive.get(&key).await.len() < 10_000, "the padding was stored in {key}");
    }
}

#[tokio::test]
async fn an_empty_active_segment_is_not_an_error() {
    let archive = Archive::directory().await;
    let node = archive.node();
    let log = Log::with_records("orders", 100);
    write_partition(&node.log_dir(), &log, &[0, 100]);
    assert_eq!(node.tier(&["--include-active"]).await.succeeded().json()["uploaded"], 1);
    assert_archived(&node, &log, 100).await;
}

#[tokio::test]
async fn a_torn_segment_is_reported_and_the_others_are_uploaded() {
    let archive = Archive::directory().await;
    let node = archive.node();
    let torn = Log::with_records("orders", 400);
    let intact = Log::with_records("payments", 200);
    let path = segment_file(&write_partition(&node.log_dir(), &torn, &[0, 100, 200, 300]), 100, "log");
    write_partition(&node.log_dir(), &intact, &[0, 100]);
    resize(&path, 1000);

    let report = node.tier(&[]).await.exited(1, &[path.to_str().unwrap(), "torn"]).json();
    assert_eq!((&report["uploaded"], &report["failed"]), (&json!(3), &json!(1)));
    assert_eq!(node.ls("orders").await["gaps"], json!([{"start": 100, "end": 200}]));
    assert_archived(&node, &intact, 100).await;
}

#[tokio::test]
async fn a_path_with_no_partition_in_it_is_an_error() {
    let archive = Archive::directory().await;
    let node = archive.node();
    for path in ["absent", "logs"] {
        let outcome = node.run(&["tier", path]).await;
        assert!(matches!(outcome.code, Some(1 | 2)) && outcome.stderr.contains(path), "{path}: {}", outcome.stderr);
    }
}
