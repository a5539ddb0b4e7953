//! Tests that coldlog never reports records as safely archived, or as deleted, when they are not.

use std::fs;

use coldlog::v1::RollHeader;
use tonic::Code;

use crate::support::{
    archive::Archive,
    expect::{assert_fails, assert_same_bytes},
    kafka::{
        log::{Log, time_of},
        log_dir::{segment_file, write_partition},
    },
    node::Node,
};

/// Writes a partition directory with no topic id, as brokers before Kafka 2.8 do.
fn write_without_topic_id(node: &Node, log: &Log, base_offsets: &[i64]) {
    fs::remove_file(write_partition(&node.log_dir(), log, base_offsets).join("partition.metadata")).unwrap();
}

#[tokio::test]
async fn the_plugins_segments_do_not_count_as_archived_for_roll_or_tier() {
    let archive = Archive::directory().await;
    let log = Log::with_records("orders", 200);
    let sidecar = archive.sidecar().await;
    let from_plugin = log.segment(0..100);
    sidecar.copy(&from_plugin).await.unwrap();
    assert_eq!(sidecar.progress(&log, 0).await.unwrap().deletable_until, 0);

    write_partition(&sidecar.node.log_dir(), &log, &[0, 100]);
    assert_eq!(sidecar.node.tier(&[]).await.succeeded().json()["uploaded"], 1);
    sidecar.delete(&from_plugin).await.unwrap();
    sidecar.assert_fetches(&log, 0..100).await;
}

#[tokio::test]
async fn a_roll_that_no_reader_would_find_is_refused() {
    let archive = Archive::directory().await;
    let mut log = Log::new("orders");
    let sidecar = archive.sidecar().await;
    log.elect().append(200);
    sidecar.roll_at(&log, &[0, 100]).await;
    let segment = log.segment(100..200);
    let header = RollHeader { epochs: Vec::new(), ..segment.roll_header(9, segment.streamed()) };
    assert_fails(sidecar.send_roll(header, segment.bytes).await, Code::InvalidArgument, &["epochs is empty"]);
}

#[tokio::test]
async fn a_log_that_stops_short_of_its_offsets_is_refused_unless_it_is_compacted() {
    let archive = Archive::directory().await;
    let log = Log::with_records("orders", 100);
    let sidecar = archive.sidecar().await;
    let mut segment = log.segment(0..100);
    segment.bytes = log.bytes(0..30);
    let header = segment.roll_header(0, segment.streamed());
    let refused = sidecar.send_roll(header.clone(), segment.bytes.clone()).await;
    assert_fails(refused, Code::InvalidArgument, &["offset 30", "offsets.end is 100"]);
    assert!(sidecar.send_roll(RollHeader { compacted: true, ..header }, segment.bytes).await.unwrap());
}

#[tokio::test]
async fn tier_refuses_a_different_topic_with_the_same_name_and_no_id() {
    let archive = Archive::directory().await;
    let mut shared_start = Log::with_records("orders", 50);
    let mut original = shared_start.clone();
    let mut later_epoch = Log::new("orders");
    let node = archive.node();
    write_without_topic_id(&node, original.append(50).elect().append(110), &[0, 100, 200]);
    node.tier(&[]).await.succeeded();

    later_epoch.elect().elect().append(110);
    shared_start.transact(7, 10).append(40).elect().append(10);
    for (other, base_offsets) in [(&later_epoch, [0, 100]), (&shared_start, [0, 90])] {
        let node = archive.node();
        write_without_topic_id(&node, other, &base_offsets);
        node.tier(&[]).await.exited(1, &["other bytes"]);
    }
    let node = archive.node();
    write_without_topic_id(&node, &Log::with_records("orders", 310), &[200, 300]);
    node.tier(&[]).await.exited(1, &["leader epoch 1", "never see"]);
    assert_same_bytes(&node.run(&["cat", "orders", "--format", "raw"]).await.stdout, &original.bytes(0..200));
}

#[tokio::test]
async fn tier_replaces_a_damaged_copy_while_it_has_the_source() {
    for damaged in [".log", ".meta"] {
        let archive = Archive::directory().await;
        let log = Log::with_records("orders", 110);
        let node = archive.node();
        write_partition(&node.log_dir(), &log, &[0, 100]);
        node.tier(&[]).await.succeeded();
        archive.put(&archive.key(damaged).await, "x".into()).await;
        assert_eq!(node.tier(&[]).await.succeeded().json()["uploaded"], 1);
        archive.sidecar().await.assert_fetches(&log, 0..100).await;
    }
}

#[tokio::test]
async fn tier_reports_a_closed_segment_that_is_all_zeros() {
    let archive = Archive::directory().await;
    let node = archive.node();
    let dir = write_partition(&node.log_dir(), &Log::with_records("orders", 110), &[0, 100]);
    fs::write(segment_file(&dir, 0, "log"), [0; 4096]).unwrap();
    node.tier(&[]).await.exited(1, &["00000000000000000000.log", "zeros"]);
}

#[tokio::test]
async fn a_time_inside_a_gap_is_reported() {
    let archive = Archive::directory().await;
    let log = Log::with_records("orders", 300);
    let sidecar = archive.sidecar().await;
    sidecar.roll_at(&log, &[0, 100]).await;
    sidecar.roll_at(&log, &[200, 300]).await;
    let from = jiff::Timestamp::from_millisecond(time_of(150)).unwrap().to_string();
    let cat = sidecar.node.run(&["cat", "orders", "--from", &from]).await.exited(1, &["gap", "100 to 199"]);
    assert_eq!(cat.offsets(), Vec::from_iter(200..300));
}

#[tokio::test]
async fn a_delete_fails_when_the_store_is_unmounted() {
    let archive = Archive::directory().await;
    let log = Log::with_records("orders", 100);
    let sidecar = archive.sidecar().await;
    let segment = log.segment(0..100);
    sidecar.copy(&segment).await.unwrap();
    archive.remove("").await;
    assert_fails(sidecar.delete(&segment).await, Code::FailedPrecondition, &["marker"]);
}

#[tokio::test]
async fn the_cache_does_not_delete_foreign_files() {
    let archive = Archive::directory().await;
    let node = archive.node();
    let notes = node.data_dir().join("cache/notes.txt");
    fs::create_dir_all(notes.parent().unwrap()).unwrap();
    fs::write(&notes, "mine").unwrap();
    let _sidecar = node.serve().await;
    assert_eq!(fs::read_to_string(notes).unwrap(), "mine");
}
