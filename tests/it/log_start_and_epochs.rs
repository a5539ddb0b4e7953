//! Tests that readers of the archive follow the broker's log start offset and leader epochs.

use std::fs;

use tonic::Code;

use crate::support::{
    archive::Archive,
    client::committed,
    expect::{assert_fails, assert_same_bytes},
    kafka::{
        batch::Format,
        log::{Log, time_of},
        log_dir::{segment_file, write_checkpoint, write_log_start, write_partition},
    },
    node::Node,
    proxy::{Fault, Op, on},
    replay::{EARLIEST, LATEST},
    wait::until,
};

/// Restores the topic, and returns the records in the restored directory.
async fn restored_records(node: &Node, topic: &str) -> Vec<serde_json::Value> {
    let reader = Archive::uninitialized();
    let other = reader.node();
    node.run(&["restore", topic, "--into", other.log_dir().to_str().unwrap()]).await.succeeded();
    other.tier(&["--include-active"]).await.succeeded();
    other.run(&["cat", topic]).await.succeeded().json_lines()
}

#[tokio::test]
async fn every_reader_starts_at_the_log_start_that_delete_records_set() {
    let archive = Archive::directory().await;
    let log = Log::with_records("orders", 200);
    let sidecar = archive.node().fast_polling("one").serve().await;
    let reader = archive.node();
    write_partition(&sidecar.node.log_dir(), &log, &[200]);
    for offsets in [0..100, 100..200] {
        sidecar.copy(&log.segment(offsets)).await.unwrap();
    }
    let all = reader.run(&["cat", "orders"]).await.json_lines();

    // A log dir does not show which replica leads, so a later log start in it may be a follower's.
    write_log_start(&sidecar.node.log_dir(), &log, 180);
    sidecar.report(&[&log.starting_at(155)]).await;
    reader.await_offsets("orders", 155..200).await;
    assert_fails(archive.sidecar().await.fetch(committed(&log, 154)).await, Code::OutOfRange, &["155"]);
    assert_eq!(restored_records(&reader, "orders").await, all[155..]);
    let by_time = archive.sidecar().await.offset_for_time(&log, time_of(0)).await.unwrap();
    assert_eq!(by_time.unwrap().offset, 155);
    let endpoint = archive.node().replay(&[]).await;
    assert_eq!(endpoint.connect().await.offset("orders", EARLIEST).await, Ok(155));

    sidecar.stop().await;
    archive.remove("index/").await;
    reader.run(&["verify", "--repair"]).await.succeeded();
    assert_eq!(reader.run(&["cat", "orders"]).await.json_lines(), all[155..]);
}

#[tokio::test]
async fn the_epoch_file_of_a_copied_segment_sets_the_log_start() {
    let archive = Archive::directory().await;
    let log = Log::with_records("orders", 100);
    archive.seed([&log.starting_at(55).segment(0..100)]).await;
    assert_eq!(archive.node().run(&["cat", "orders"]).await.succeeded().offsets(), Vec::from_iter(55..100));
}

#[tokio::test]
async fn an_epoch_file_that_begins_after_old_messages_hides_nothing() {
    let archive = Archive::directory().await;
    let mut log = Log::new("orders");
    log.push(Format { magic: 1, ..Format::PLAIN }, &log.next_records(10)).append(10);
    let log = log.starting_at(10);
    archive.seed([&log.segment(0..20)]).await;
    let other = Archive::uninitialized();
    let tiered = other.node();
    write_partition(&tiered.log_dir(), &log, &[0, 20]);
    tiered.tier(&[]).await.succeeded();
    for reader in [&archive.node(), &tiered] {
        assert_eq!(reader.run(&["cat", "orders"]).await.succeeded().offsets(), Vec::from_iter(0..20));
    }
}

#[tokio::test]
async fn tier_stores_no_record_below_the_log_start_in_any_format() {
    for format in Format::all() {
        let whole = Archive::uninitialized();
        let cut = Archive::uninitialized();
        let mut log = Log::with_records("orders", 10);
        let mut records = log.next_records(10);
        if format.magic == 2 {
            records[7].headers = vec![("trace", Some("abc".into())), ("empty", None)];
        }
        records[8].value = None;
        log.push(format, &records).append(10);
        let whole = whole.node();
        let node = cut.node();
        for node in [&whole, &node] {
            write_partition(&node.log_dir(), &log, &[0, 10, 30]);
        }
        write_checkpoint(&node.log_dir(), "log-start-offset-checkpoint", &log.partition, 15);
        whole.tier(&[]).await.succeeded();
        assert_eq!(node.tier(&[]).await.succeeded().json()["uploaded"], 1);
        assert_eq!(node.tier(&[]).await.succeeded().json()["uploaded"], 0);

        let expected = whole.run(&["cat", "orders", "--from", "15"]).await.json_lines();
        assert_eq!(expected.len(), 15);
        assert_eq!(node.run(&["cat", "orders"]).await.succeeded().json_lines(), expected);
        let stored = cut.get(&cut.key(".log").await).await;
        assert!(!String::from_utf8_lossy(&stored).contains("record 14"));
        node.run(&["verify", "--deep"]).await.succeeded();
    }
}

#[tokio::test]
async fn tier_prefers_the_epoch_file_to_a_stale_log_start_checkpoint() {
    let archive = Archive::uninitialized();
    let log = Log::with_records("orders", 100);
    let node = archive.node();
    write_partition(&node.log_dir(), &log.starting_at(55), &[0, 100]);
    write_checkpoint(&node.log_dir(), "log-start-offset-checkpoint", &log.partition, 5000);
    node.tier(&[]).await.succeeded();
    assert_eq!(node.run(&["cat", "orders"]).await.succeeded().offsets(), Vec::from_iter(55..100));
}

#[tokio::test]
async fn later_deletions_by_the_broker_do_not_affect_segments_from_tier() {
    let archive = Archive::directory().await;
    let log = Log::with_records("orders", 200);
    let node = archive.node();
    let sidecar = archive.sidecar().await;
    write_partition(&node.log_dir(), &log, &[0, 100, 200]);
    node.tier(&[]).await.succeeded();

    write_log_start(&node.log_dir(), &log, 155);
    node.tier(&[]).await.succeeded();
    sidecar.copy(&log.starting_at(155).segment(100..200)).await.unwrap();
    assert_eq!(archive.keys("/kafka-start-").await.len(), 2);
    assert_eq!(node.run(&["cat", "orders"]).await.succeeded().offsets(), Vec::from_iter(0..200));
    sidecar.delete_all(&log, true, 0).await.unwrap();
    assert_eq!(node.run(&["cat", "orders"]).await.succeeded().offsets(), Vec::from_iter(0..200));
}

#[tokio::test]
async fn an_emptied_partition_keeps_its_end_after_its_tombstones_are_collected() {
    let archive = Archive::directory().await;
    let log = Log::with_records("orders", 70);
    let sidecar = archive.sidecar().await;
    for segment in [log.segment(0..30), log.segment(30..70)] {
        sidecar.copy(&segment).await.unwrap();
        sidecar.delete(&segment).await.unwrap();
    }
    archive.remove("control/sidecars/").await;
    let aged = archive.aged_copy().await;
    aged.node().run(&["gc", "--apply"]).await.succeeded();
    assert_eq!(aged.keys(".gone").await.len(), 1);
    for archive in [archive, aged] {
        let endpoint = archive.node().replay(&[]).await;
        let mut connection = endpoint.connect().await;
        assert_eq!(
            (connection.offset("orders", EARLIEST).await, connection.offset("orders", LATEST).await),
            (Ok(70), Ok(70))
        );
    }
}

#[tokio::test]
async fn readers_follow_an_unclean_election_before_its_first_segment_closes() {
    for is_reported in [true, false] {
        let archive = Archive::directory().await;
        let mut winner = Log::with_records("orders", 150);
        let mut loser = winner.clone();
        archive.seed([&loser.append(50).segment(0..200)]).await;
        let sidecar = archive.node().fast_polling("one").serve().await;
        winner.elect().append(10);
        if is_reported {
            sidecar.report(&[&winner]).await;
        } else {
            write_partition(&sidecar.node.log_dir(), &winner, &[150]);
        }
        archive.node().await_offsets("orders", 0..150).await;
    }
}

#[tokio::test]
async fn records_lost_to_a_leader_with_an_empty_disk_stay_readable_by_epoch() {
    let archive = Archive::uninitialized();
    let log = Log::with_records("orders", 50);
    let node = archive.node();
    write_partition(&node.log_dir(), &log, &[0, 50]);
    node.tier(&[]).await.succeeded();

    let sidecar = archive.sidecar().await;
    let mut emptied = Log::of(log.partition.clone());
    sidecar.report(&[emptied.elect()]).await;
    until("the warning", async || sidecar.stderr.text().contains("unclean leader election")).await;
    sidecar.copy(&emptied.append(10).segment(0..10)).await.unwrap();

    assert_eq!(node.run(&["cat", "orders"]).await.exited(0, &["--leader-epoch 0"]).offsets(), Vec::from_iter(0..10));
    node.run(&["ls", "orders"]).await.exited(0, &["--leader-epoch 0"]);
    node.run(&["restore", "orders", "--leader-epoch", "0", "--into", "out"]).await.succeeded();
    let restored = fs::read(segment_file(&node.root().join("out/orders-0"), 0, "log")).unwrap();
    assert_same_bytes(&restored, &log.bytes(0..50));
}

#[tokio::test]
async fn tier_detects_the_reelection_of_a_former_leader() {
    let archive = Archive::uninitialized();
    let mut winner = Log::with_records("orders", 10);
    let node = archive.node();
    let mut loser = winner.clone();
    write_partition(&node.log_dir(), loser.elect().append(10), &[0, 10, 20]);
    node.tier(&[]).await.succeeded();

    let other = archive.node();
    winner.append(15).elect().epochs[1].epoch = 2;
    write_partition(&other.log_dir(), &winner, &[0, 10, 25]);
    other.tier(&[]).await.succeeded();
    let cat = node.run(&["cat", "orders", "--format", "raw"]).await.exited(0, &["--leader-epoch 1"]);
    assert_same_bytes(&cat.stdout, &winner.bytes(0..25));
    let cat = node.run(&["cat", "orders", "--format", "raw", "--leader-epoch", "1"]).await.succeeded();
    assert_same_bytes(&cat.stdout, &loser.bytes(0..20));
}

#[tokio::test]
async fn a_sidecar_detects_the_reelection_of_a_former_leader() {
    let archive = Archive::uninitialized();
    let mut winner = Log::with_records("orders", 10);
    let node = archive.node();
    let mut loser = winner.clone();
    write_partition(&node.log_dir(), loser.elect().append(10), &[0, 10, 20]);
    node.tier(&[]).await.succeeded();

    let sidecar = archive.node().fast_polling("one").serve().await;
    winner.append(15).elect().epochs[1].epoch = 2;
    write_partition(&sidecar.node.log_dir(), &winner, &[0]);
    node.await_offsets("orders", 0..10).await;
}

#[tokio::test]
async fn replaced_records_stay_readable_when_a_segment_spans_the_election() {
    let archive = Archive::directory().await;
    let mut winner = Log::with_records("orders", 10);
    let mut loser = winner.append(5).clone();
    archive.seed([&loser.append(5).segment(0..20), &winner.elect().append(10).segment(10..25)]).await;
    for (epoch, expected) in [("0", loser.bytes(0..20)), ("1", winner.bytes(0..25)), ("9", winner.bytes(0..25))] {
        let cat = archive.node().run(&["cat", "orders", "--format", "raw", "--leader-epoch", epoch]).await;
        assert_same_bytes(&cat.succeeded().stdout, &expected);
    }
}

#[tokio::test]
async fn a_leader_epoch_with_no_segment_yet_shows_no_replaced_record() {
    let archive = Archive::directory().await;
    let mut winner = Log::with_records("orders", 15);
    let sidecar = archive.sidecar().await;
    sidecar.copy(&winner.clone().append(5).segment(0..20)).await.unwrap();
    sidecar.report(&[winner.elect()]).await;
    until("the warning", async || sidecar.stderr.text().contains("unclean leader election")).await;
    let cat = archive.node().run(&["cat", "orders", "--leader-epoch", "1"]).await.succeeded();
    assert_eq!(cat.offsets(), Vec::from_iter(0..15));
}

#[tokio::test]
async fn a_leader_epoch_that_lies_within_one_segment_is_found() {
    let archive = Archive::directory().await;
    let mut log = Log::with_records("orders", 10);
    log.elect().append(10).append(5).elect().append(10).elect().append(5);
    archive.seed([&log.segment(0..20), &log.segment(0..40)]).await;
    let cat = archive.node().run(&["cat", "orders", "--leader-epoch", "2"]).await.succeeded();
    assert_eq!(cat.offsets(), Vec::from_iter(0..35));
}

#[tokio::test]
async fn reading_an_earlier_leader_epoch_stops_inside_a_segment() {
    let archive = Archive::directory().await;
    let mut log = Log::with_records("orders", 15);
    archive.seed([&log.elect().append(5).segment(0..20)]).await;
    let cat = archive.node().run(&["cat", "orders", "--leader-epoch", "0"]).await.succeeded();
    assert_eq!(cat.offsets(), Vec::from_iter(0..15));
}

#[tokio::test]
async fn retention_does_not_hide_the_records_of_a_later_leader() {
    let archive = Archive::directory().await;
    let mut winner = Log::with_records("orders", 100);
    let mut loser = winner.clone();
    let retaining = archive.node().with("[upkeep]\ninterval = '100ms'\n[[topics]]\nmatch = '*'\nretention = '1h'");
    let retaining = retaining.serve().await;
    retaining.roll_at(loser.append(100), &[0, 200]).await;
    until("retention", async || archive.keys(".log").await.is_empty()).await;
    retaining.stop().await;

    let sidecar = archive.sidecar().await;
    winner.elect().append(80);
    assert_eq!(sidecar.progress_as_leader(&winner, 100).await.unwrap().deletable_until, 100);
    assert!(sidecar.roll(&winner, 100..180).await.unwrap());
    assert_eq!(sidecar.progress_as_leader(&winner, 100).await.unwrap().deletable_until, 180);
    sidecar.assert_fetches(&winner, 100..180).await;
    archive.node().run(&["gc", "--grace", "0s", "--apply"]).await.succeeded();
    assert_eq!(archive.node().run(&["cat", "orders"]).await.succeeded().offsets(), Vec::from_iter(100..180));
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn a_trim_that_finishes_after_an_election_keeps_the_new_leaders_records() {
    let (archive, proxy) = Archive::behind_proxy().await;
    let mut winner = Log::with_records("orders", 100);
    let mut loser = winner.clone();
    let old = archive.sidecar().await;
    let new = archive.sidecar().await;
    old.roll_at(loser.append(100), &[0, 100, 200]).await;
    let elect = async { new.roll_at(winner.elect().append(80), &[100, 180]).await };
    proxy.once(on(Op::Put, "/start-"), Fault::Hold).interpose(old.trim(&loser, 190), elect).await.unwrap();

    archive.node().run(&["gc", "--grace", "0s", "--apply"]).await.succeeded();
    let cat = archive.node().run(&["cat", "orders", "--format", "raw"]).await.succeeded();
    assert_same_bytes(&cat.stdout, &winner.bytes(100..180));
}

#[tokio::test]
async fn a_late_first_segment_is_a_gap_and_not_the_start() {
    let archive = Archive::uninitialized();
    let log = Log::with_records("orders", 300);
    let node = archive.node();
    let first = segment_file(&write_partition(&node.log_dir(), &log, &[0, 100, 200, 300]), 0, "log");
    fs::write(&first, &log.bytes(0..100)[..500]).unwrap();
    assert_eq!(node.tier(&[]).await.exited(1, &["torn"]).json()["uploaded"], 2);
    node.run(&["cat", "orders"]).await.exited(1, &["gap", "0 to 99"]);
    assert_eq!(node.run(&["verify", "--json"]).await.exited(1, &[]).json()["problems"][0]["kind"], "gap");

    fs::write(&first, log.bytes(0..100)).unwrap();
    node.tier(&[]).await.succeeded();
    assert_eq!(node.run(&["cat", "orders"]).await.succeeded().offsets(), Vec::from_iter(0..300));
}

#[tokio::test]
async fn a_leaders_first_segment_is_a_gap_until_it_is_stored() {
    let archive = Archive::directory().await;
    let log = Log::with_records("orders", 200);
    let sidecar = archive.sidecar().await;
    sidecar.progress_as_leader(&log, 0).await.unwrap();
    sidecar.roll_at(&log, &[100, 200]).await;
    archive.node().run(&["cat", "orders"]).await.exited(1, &["gap", "0 to 99"]);
}

#[tokio::test]
async fn tier_uploads_nothing_for_a_partition_with_no_high_watermark_entry() {
    let archive = Archive::uninitialized();
    let log = Log::with_records("orders", 200);
    let node = archive.node();
    write_partition(&node.log_dir(), &log, &[0, 100, 200]);
    write_checkpoint(&node.log_dir(), "replication-offset-checkpoint", &Log::new("other").partition, 500);
    let summary = node.tier(&[]).await.exited(0, &["orders-0", "replication-offset-checkpoint"]).json();
    assert_eq!([&summary["uploaded"], &summary["above_high_watermark"]], [0, 2]);
}
