//! Tests the archiving of compacted topics. Readers must never see older segment copies joined to a range that the log
//! cleaner has changed, because a deleted record could then reappear without its tombstone.

use std::fs;

use crate::support::{
    archive::Archive,
    kafka::{
        batch::Format,
        log::Log,
        log_dir::{segment_file, write_checkpoint, write_high_watermark, write_log_start, write_partition},
    },
    node::Node,
    sidecar::Sidecar,
    wait::until,
};

/// Returns a log with one record in each batch.
fn log_of(count: i64) -> Log {
    let mut log = Log::new("users");
    for _ in 0..count {
        log.push(Format::PLAIN, &log.next_records(1));
    }
    log
}

/// Rewrites the partition's directory as the log cleaner would leave it.
fn write_cleaned(node: &Node, log: &Log, base_offsets: &[i64]) -> std::path::PathBuf {
    let _absent_at_first = fs::remove_dir_all(node.log_dir().join("users-0"));
    write_checkpoint(
        &node.log_dir(),
        "cleaner-offset-checkpoint",
        &log.partition,
        base_offsets[base_offsets.len() - 1],
    );
    write_partition(&node.log_dir(), log, base_offsets)
}

async fn offsets(node: &Node, flags: &[&str]) -> Vec<i64> {
    node.run(&[&["cat", "users"], flags].concat()).await.succeeded().offsets()
}

#[tokio::test]
async fn a_record_whose_tombstone_was_never_archived_does_not_come_back() {
    let archive = Archive::uninitialized();
    let log = log_of(6);
    let node = archive.node();
    write_partition(&node.log_dir(), &log, &[0, 3]);
    node.tier(&[]).await.succeeded();

    write_cleaned(&node, &log.without(&[1, 4]), &[0, 3, 6]);
    node.tier(&[]).await.exited(0, &["log version 1", "--log-version 0"]);
    assert_eq!(offsets(&node, &[]).await, [0, 2, 3, 5]);
    assert_eq!(offsets(&node, &["--log-version", "0"]).await, [0, 1, 2]);
    assert_eq!(node.ls("users").await["log_version"], 1);
    assert_eq!(node.tier(&[]).await.succeeded().json()["uploaded"], 0);
    node.run(&["restore", "users", "--into", "out"]).await.succeeded();
    assert_eq!(
        fs::read(segment_file(&node.root().join("out/users-0"), 0, "log")).unwrap(),
        log.without(&[1]).bytes(0..3)
    );

    archive.remove("index/").await;
    node.run(&["verify", "--repair", "--deep"]).await.succeeded();
    assert_eq!(offsets(&node, &[]).await, [0, 2, 3, 5]);

    node.run(&["trim", "users", "--before-log-version", "9", "--yes"]).await.succeeded();
    assert_eq!((archive.keys(".log").await.len(), offsets(&node, &[]).await), (2, vec![0, 2, 3, 5]));
}

#[tokio::test]
async fn an_aborted_record_is_not_committed_by_its_producers_next_marker() {
    let archive = Archive::uninitialized();
    let mut log = log_of(1);
    let node = archive.node();
    log.transact(7, 1).abort(7).transact(7, 1).commit(7);
    write_partition(&node.log_dir(), &log, &[0, 2]);
    node.tier(&[]).await.succeeded();
    write_cleaned(&node, &log.without(&[1, 2]), &[0, 2, 5]);
    node.tier(&[]).await.succeeded();
    assert_eq!(offsets(&node, &[]).await, [0, 3]);
}

#[tokio::test]
async fn the_whole_history_stays_while_the_cleaner_removes_only_what_is_archived() {
    let archive = Archive::uninitialized();
    let log = log_of(6);
    let node = archive.node();
    write_partition(&node.log_dir(), &log, &[0, 3]);
    node.tier(&[]).await.succeeded();
    write_cleaned(&node, &log.without(&[1]), &[0, 6]);
    node.tier(&[]).await.succeeded();
    assert_eq!(offsets(&node, &[]).await, [0, 1, 2, 3, 4, 5]);
    assert_eq!(node.ls("users").await["log_version"], 0);
}

#[tokio::test]
async fn readers_switch_only_once_the_new_log_version_is_complete() {
    let archive = Archive::uninitialized();
    let log = log_of(9);
    let node = archive.node();
    let cleaned = log.without(&[1, 4]);
    write_partition(&node.log_dir(), &log, &[0, 3]);
    node.tier(&[]).await.succeeded();

    let last = segment_file(&write_cleaned(&node, &cleaned, &[0, 3, 6, 9]), 6, "log");
    let mut damaged = cleaned.bytes(6..9).to_vec();
    damaged[70] ^= 1;
    fs::write(&last, damaged).unwrap();
    node.tier(&[]).await.exited(1, &["CRC"]);
    assert_eq!(offsets(&node, &[]).await, [0, 1, 2]);

    fs::write(&last, cleaned.bytes(6..9)).unwrap();
    assert_eq!(node.tier(&[]).await.succeeded().json()["uploaded"], 1);
    assert_eq!(offsets(&node, &[]).await, [0, 2, 3, 5, 6, 7, 8]);
}

#[tokio::test]
async fn tier_refuses_a_directory_in_which_the_cleaner_is_swapping_files() {
    let archive = Archive::directory().await;
    let log = log_of(9);
    let node = archive.node();
    let dir = write_cleaned(&node, &log, &[0, 3, 6, 9]);
    fs::rename(segment_file(&dir, 3, "log"), segment_file(&dir, 3, "log.swap")).unwrap();
    node.tier(&[]).await.exited(1, &["log cleaner", "3.log.swap", "try again"]);
    archive.assert_no(".log").await;

    fs::rename(segment_file(&dir, 3, "log.swap"), segment_file(&dir, 3, "log")).unwrap();
    node.tier(&[]).await.succeeded();
    assert_eq!(offsets(&node, &[]).await, Vec::from_iter(0..9));
}

#[tokio::test]
async fn an_emptied_segment_is_not_a_gap_even_without_an_epoch_checkpoint() {
    let mut log = Log::new("users");
    log.elect().append(10).append(10).elect().append(10).append(10);
    for emptied in [0, 20] {
        let expected = (0..40).filter(|offset| !(emptied..emptied + 10).contains(offset));
        let archive = Archive::uninitialized();
        let node = archive.node();
        let dir = write_cleaned(&node, &log.without(&[emptied]), &[0, 10, 20, 30, 40]);
        fs::remove_file(dir.join("leader-epoch-checkpoint")).unwrap();
        node.tier(&[]).await.succeeded();
        assert_eq!(offsets(&node, &[]).await, expected.collect::<Vec<_>>());
        node.run(&["verify"]).await.succeeded();
    }
}

#[tokio::test]
async fn a_replica_rebuilt_from_a_cleaned_log_is_not_mistaken_for_an_election() {
    let archive = Archive::uninitialized();
    let mut log = log_of(10);
    log.elect().append(10).elect().append(5).append(5);
    let node = archive.node();
    write_partition(&node.log_dir(), &log, &[0, 10, 20, 30]);
    node.tier(&[]).await.succeeded();

    let mut rebuilt = log.without(&[10, 20]);
    rebuilt.epochs.remove(1);
    rebuilt.epochs[1].start_offset = 25;
    // `tier` records the directory's epochs as a sidecar does, but synchronously, so the test need not wait.
    write_cleaned(&node, &rebuilt, &[0, 30]);
    node.tier(&[]).await.succeeded();
    archive.assert_no("/epoch-").await;

    // This replica's log cleaner has not run yet, and all of its records are in the active segment.
    let other = archive.node();
    write_partition(&other.log_dir(), &rebuilt, &[0]);
    other.tier(&["--include-active"]).await.succeeded();
    archive.assert_no("/epoch-").await;
    assert_eq!(offsets(&node, &["--log-version", "0"]).await, Vec::from_iter(0..30));
}

#[tokio::test]
async fn an_old_copy_of_a_cleaned_log_does_not_replace_a_newer_archive() {
    let archive = Archive::uninitialized();
    let log = log_of(9);
    let node = archive.node();
    write_partition(&node.log_dir(), &log, &[3, 6, 9]);
    node.tier(&[]).await.succeeded();

    let mut old = log_of(4).without(&[1]);
    old.partition = log.partition.clone();
    write_cleaned(&node, &old, &[0, 3]);
    node.tier(&[]).await.exited(1, &["would end before offset 3", "another archive"]);

    // The replica is now in sync. It first has a stale high watermark, and then a long active segment.
    write_cleaned(&node, &log.without(&[1]), &[0, 3, 9]);
    write_high_watermark(&node.log_dir(), &log.partition, 3);
    node.tier(&[]).await.exited(1, &["would end before offset 3"]);
    write_cleaned(&node, &log.without(&[1]), &[0, 6]);
    write_high_watermark(&node.log_dir(), &log.partition, 9);
    node.tier(&[]).await.exited(1, &["would end before offset 6", "--include-active"]);
    assert_eq!(offsets(&node, &[]).await, Vec::from_iter(3..9));

    node.tier(&["--include-active"]).await.succeeded();
    assert_eq!(offsets(&node, &[]).await, [0, 2, 3, 4, 5, 6, 7, 8]);
}

#[tokio::test]
async fn the_new_log_version_flag_starts_a_log_version() {
    let archive = Archive::uninitialized();
    let log = log_of(6);
    let node = archive.node();
    write_partition(&node.log_dir(), &log, &[0, 3, 6]);
    node.tier(&[]).await.succeeded();
    write_cleaned(&node, &log.without(&[1]), &[0, 6]);
    fs::remove_file(node.log_dir().join("cleaner-offset-checkpoint")).unwrap();
    node.tier(&["--new-log-version"]).await.exited(0, &["log version 1"]);
    assert_eq!(offsets(&node, &[]).await, [0, 2, 3, 4, 5]);
    node.run(&["cat", "users", "--log-version", "9"]).await.exited(0, &["no log version 9"]);
}

#[tokio::test]
async fn a_lost_copy_is_not_repaired_from_a_segment_that_was_cleaned_since() {
    let archive = Archive::uninitialized();
    let log = log_of(6);
    let node = archive.node();
    write_partition(&node.log_dir(), &log, &[0, 3, 6]);
    node.tier(&[]).await.succeeded();
    archive.remove("/00000000000000000003-").await;

    write_cleaned(&node, &log.without(&[1, 4]), &[0, 3, 6]);
    node.tier(&[]).await.exited(1, &["missing", "--new-log-version"]);
    node.tier(&["--new-log-version"]).await.succeeded();
    assert_eq!(offsets(&node, &[]).await, [0, 2, 3, 5]);
}

#[tokio::test]
async fn an_uncleaned_replica_does_not_fill_the_log_version_of_a_cleaned_one() {
    let archive = Archive::uninitialized();
    let log = log_of(6);
    let cleaned = archive.node();
    let uncleaned = archive.node();
    write_cleaned(&cleaned, &log.without(&[1, 4]), &[0, 3, 6]);
    cleaned.tier(&[]).await.succeeded();
    // Removing these objects simulates a first run whose uploads have not finished.
    archive.remove(".live").await;
    archive.remove(".meta").await;

    write_partition(&uncleaned.log_dir(), &log, &[0, 3, 6]);
    uncleaned.tier(&[]).await.succeeded();
    assert_eq!(uncleaned.ls("users").await["log_version"], 2);
}

#[tokio::test]
async fn a_lost_copy_that_began_at_the_log_start_is_not_repaired_from_a_cleaned_segment() {
    let archive = Archive::uninitialized();
    let log = log_of(6);
    let node = archive.node();
    write_partition(&node.log_dir(), &log, &[0, 6]);
    write_log_start(&node.log_dir(), &log, 2);
    node.tier(&[]).await.succeeded();
    archive.remove(".log").await;

    write_cleaned(&node, &log.without(&[4]), &[0, 6]);
    write_log_start(&node.log_dir(), &log, 2);
    node.tier(&[]).await.exited(1, &["missing", "--new-log-version"]);
    node.tier(&["--new-log-version"]).await.succeeded();
    assert_eq!(offsets(&node, &[]).await, [2, 3, 5]);
}

#[tokio::test]
async fn a_lost_copy_of_a_cleaned_log_is_replaced_from_an_uncleaned_replica_on_request() {
    let archive = Archive::uninitialized();
    let log = log_of(6);
    let cleaned = archive.node();
    let uncleaned = archive.node();
    write_cleaned(&cleaned, &log.without(&[1, 4]), &[0, 3, 6]);
    cleaned.tier(&[]).await.succeeded();
    archive.remove(".log").await;

    write_partition(&uncleaned.log_dir(), &log, &[0, 3, 6]);
    uncleaned.tier(&[]).await.exited(1, &["missing", "--new-log-version"]);
    uncleaned.tier(&["--new-log-version"]).await.succeeded();
    assert_eq!(offsets(&uncleaned, &[]).await, Vec::from_iter(0..6));
}

#[tokio::test]
async fn a_replica_that_copied_a_cleaned_log_is_not_joined_to_an_uncleaned_one() {
    let archive = Archive::uninitialized();
    let log = log_of(6);
    let rebuilt = archive.node();
    let uncleaned = archive.node();
    write_partition(&rebuilt.log_dir(), &log.without(&[2, 4]), &[0, 3, 6]);
    rebuilt.tier(&[]).await.succeeded();
    write_partition(&uncleaned.log_dir(), &log, &[0, 3, 6]);
    uncleaned.tier(&[]).await.succeeded();
    assert_eq!(offsets(&uncleaned, &[]).await, Vec::from_iter(0..6));
}

#[tokio::test]
async fn a_rebuilt_replicas_segment_does_not_conflict_with_the_uncleaned_copy() {
    let archive = Archive::uninitialized();
    let log = log_of(6);
    let uncleaned = archive.node();
    let rebuilt = archive.node();
    write_partition(&uncleaned.log_dir(), &log, &[0, 3, 6]);
    uncleaned.tier(&[]).await.succeeded();
    write_partition(&rebuilt.log_dir(), &log.without(&[1]), &[0, 3, 6]);
    assert_eq!(rebuilt.tier(&[]).await.succeeded().json()["uploaded"], 0);
    assert_eq!(offsets(&rebuilt, &[]).await, Vec::from_iter(0..6));
}

#[tokio::test]
async fn a_segment_with_different_bytes_conflicts_unless_it_is_smaller_and_lacks_records() {
    let many_batches = log_of(20);
    let mut one_batch = Log::new("users");
    one_batch.partition = many_batches.partition.clone();
    one_batch.push(Format::PLAIN, &one_batch.next_records(20));
    let cleaned = many_batches.without(&[1]);
    for (stored, other, was_cleaned) in [(&many_batches, &one_batch, false), (&one_batch, &cleaned, true)] {
        let archive = Archive::uninitialized();
        let first = archive.node();
        let second = archive.node();
        write_partition(&first.log_dir(), stored, &[0, 20]);
        first.tier(&[]).await.succeeded();
        write_partition(&second.log_dir(), other, &[0, 20]);
        second.tier(&[]).await.exited(1, &["other bytes"]);
        if was_cleaned {
            // The conflict ends once the log cleaner has written its checkpoint.
            write_cleaned(&second, other, &[0, 20]);
            second.tier(&[]).await.succeeded();
            assert_eq!(offsets(&second, &[]).await, Vec::from_iter(0..20));
        }
    }
}

#[tokio::test]
async fn a_gap_between_a_rebuilt_replicas_segments_closes_once_its_log_cleaner_has_run() {
    let archive = Archive::uninitialized();
    let log = log_of(6).without(&[2]);
    let node = archive.node();
    write_partition(&node.log_dir(), &log, &[0, 3, 6]);
    node.tier(&[]).await.succeeded();
    assert_eq!(node.ls("users").await["gaps"].as_array().unwrap().len(), 1);

    write_cleaned(&node, &log, &[0, 3, 6]);
    node.tier(&[]).await.succeeded();
    assert_eq!(offsets(&node, &[]).await, [0, 1, 3, 4, 5]);
}

#[tokio::test]
async fn a_rebuilt_replica_with_a_stale_high_watermark_is_not_mistaken_for_an_election() {
    let archive = Archive::uninitialized();
    let mut log = log_of(10);
    log.elect().append(10).elect().append(5).append(5);
    let whole = archive.node();
    let catching_up = archive.node();
    write_partition(&whole.log_dir(), &log, &[0, 10, 20, 30]);
    whole.tier(&[]).await.succeeded();

    let mut rebuilt = log.without(&[10, 20]);
    rebuilt.epochs.remove(1);
    rebuilt.epochs[1].start_offset = 25;
    write_partition(&catching_up.log_dir(), &rebuilt, &[0, 5]);
    write_high_watermark(&catching_up.log_dir(), &log.partition, 10);
    catching_up.tier(&[]).await.succeeded();
    archive.assert_no("/epoch-").await;
    assert_eq!(offsets(&whole, &[]).await, Vec::from_iter(0..30));
}

#[tokio::test]
async fn an_active_segment_that_lacks_records_is_not_joined_to_another_replicas_copies() {
    let archive = Archive::uninitialized();
    let log = log_of(10);
    let rebuilt = archive.node();
    let uncleaned = archive.node();
    write_partition(&rebuilt.log_dir(), &log.without(&[1, 6]), &[0, 3]);
    rebuilt.tier(&[]).await.succeeded();
    write_partition(&uncleaned.log_dir(), &log, &[0, 5]);
    uncleaned.tier(&[]).await.succeeded();

    rebuilt.tier(&["--include-active"]).await.exited(0, &["log version 2"]);
    assert_eq!(offsets(&rebuilt, &[]).await, [0, 2, 3, 4, 5, 7, 8, 9]);
    assert_eq!(rebuilt.tier(&["--include-active"]).await.succeeded().json()["uploaded"], 0);
}

#[tokio::test]
async fn another_replica_does_not_join_a_log_version_whose_active_segment_lacks_records_and_is_not_stored_yet() {
    let archive = Archive::uninitialized();
    let log = log_of(10);
    let rebuilt = archive.node();
    let uncleaned = archive.node();
    write_partition(&rebuilt.log_dir(), &log.without(&[1, 6]), &[0, 3]);
    rebuilt.tier(&["--include-active"]).await.succeeded();
    // This simulates a run that was killed before it stored the active segment.
    archive.remove("00000000000000000003-").await;
    write_partition(&uncleaned.log_dir(), &log, &[0, 5]);
    uncleaned.tier(&[]).await.succeeded();

    rebuilt.tier(&["--include-active"]).await.succeeded();
    assert_eq!(offsets(&rebuilt, &[]).await, [0, 2, 3, 4, 5, 7, 8, 9]);
}

#[tokio::test]
async fn a_damaged_active_segment_does_not_stop_the_closed_ones() {
    let archive = Archive::uninitialized();
    let log = log_of(10);
    let node = archive.node();
    let active = segment_file(&write_cleaned(&node, &log.without(&[1, 4]), &[0, 3, 6]), 6, "log");
    let bytes = fs::read(&active).unwrap();
    fs::write(&active, &bytes[..bytes.len() - 1]).unwrap();

    node.tier(&["--include-active"]).await.exited(1, &["00000000000000000006.log", "torn batch"]);
    assert_eq!(offsets(&node, &[]).await, [0, 2, 3, 5]);
}

#[tokio::test]
async fn a_log_version_is_recorded_even_if_all_its_segments_are_stored_already() {
    let archive = Archive::uninitialized();
    let log = log_of(6);
    let node = archive.node();
    write_cleaned(&node, &log.without(&[1, 4]), &[0, 3, 6]);
    node.tier(&[]).await.succeeded();
    // This simulates a run that was killed before it recorded the log version.
    archive.remove("/version-").await;

    assert_eq!(node.tier(&[]).await.succeeded().json()["uploaded"], 0);
    assert_eq!(offsets(&node, &[]).await, [0, 2, 3, 5]);
}

#[tokio::test]
async fn a_run_that_crashed_does_not_hide_the_log_version_that_another_finished() {
    for is_cleaned in [true, false] {
        let archive = Archive::uninitialized();
        let log = log_of(6);
        let node = archive.node();
        match is_cleaned {
            true => write_cleaned(&node, &log.without(&[1, 4]), &[0, 3, 6]),
            false => write_partition(&node.log_dir(), &log, &[0, 3, 6]),
        };
        node.tier(&[]).await.succeeded();
        let expected = offsets(&node, &[]).await;

        // The crashed run listed the partition while it was still empty, and stored only its log version.
        let other = Archive::uninitialized();
        let crashed = other.node();
        write_cleaned(&crashed, &log.without(&[1]), &[0, 3, 6]);
        crashed.tier(&[]).await.succeeded();
        for name in other.keys("-partial").await {
            archive.put(&name.replace("version-0000000001", "version-0000000002"), Default::default()).await;
        }
        assert_eq!(archive.keys("version-0000000002").await.len(), 2);
        assert_eq!(offsets(&node, &[]).await, expected);
    }
}

#[tokio::test]
async fn a_first_log_version_is_readable_while_it_is_partial_and_a_second_run_finishes_it() {
    let archive = Archive::uninitialized();
    let cleaned = log_of(6).without(&[1, 4]);
    let node = archive.node();
    let last = segment_file(&write_cleaned(&node, &cleaned, &[0, 3, 6]), 3, "log");
    let mut damaged = cleaned.bytes(3..6).to_vec();
    damaged[70] ^= 1;
    fs::write(&last, damaged).unwrap();
    node.tier(&[]).await.exited(1, &["CRC"]);
    assert_eq!(offsets(&node, &[]).await, [0, 2]);

    fs::write(&last, cleaned.bytes(3..6)).unwrap();
    assert_eq!(node.tier(&[]).await.succeeded().json()["uploaded"], 1);
    let versions = archive.keys("version-0000000001").await;
    assert_eq!(versions.iter().filter(|name| !name.ends_with("-partial")).count(), 2, "{versions:?}");
}

#[tokio::test]
async fn the_plugins_copy_of_a_cleaned_log_is_not_joined_to_older_copies() {
    for removed in [&[1, 4][..], &[1, 3], &[1, 5]] {
        let archive = Archive::directory().await;
        let log = log_of(9);
        let node = archive.node();
        let sidecar = archive.sidecar().await;
        let cleaned = log.without(removed);
        write_partition(&node.log_dir(), &log, &[0, 3]);
        node.tier(&[]).await.succeeded();
        sidecar.copy(&cleaned.segment(0..3)).await.unwrap();
        assert_eq!(offsets(&node, &[]).await, [0, 1, 2]);

        for offsets in [3..6, 6..9] {
            sidecar.copy(&cleaned.segment(offsets)).await.unwrap();
        }
        let cat = node.run(&["cat", "users"]).await.exited(0, &["--log-version 0"]);
        assert_eq!(cat.offsets(), Vec::from_iter((0..9).filter(|offset| !removed.contains(offset))));
        let earlier = node.run(&["cat", "users", "--log-version", "0"]).await.succeeded();
        assert_eq!(earlier.offsets(), [0, 1, 2]);
        node.run(&["verify", "--deep"]).await.succeeded();
    }
}

#[tokio::test]
async fn the_whole_history_stays_if_the_plugins_copies_lack_only_archived_records() {
    let archive = Archive::directory().await;
    let log = log_of(9);
    let node = archive.node();
    let cleaned = log.without(&[1, 4]);
    write_partition(&node.log_dir(), &log, &[0, 3, 6]);
    node.tier(&[]).await.succeeded();
    let sidecar = archive.sidecar().await;
    for offsets in [0..1, 1..9] {
        sidecar.copy(&cleaned.segment(offsets)).await.unwrap();
    }
    assert_eq!(offsets(&node, &[]).await, Vec::from_iter(0..9));
}

#[tokio::test]
async fn the_plugins_copy_of_an_uncleaned_replica_is_not_joined_to_a_cleaned_log() {
    let archive = Archive::directory().await;
    let log = log_of(6);
    let node = archive.node();
    write_cleaned(&node, &log.without(&[1, 4]), &[0, 3, 6]);
    node.tier(&[]).await.succeeded();
    archive.sidecar().await.copy(&log.segment(0..4)).await.unwrap();
    assert_eq!(offsets(&node, &[]).await, [0, 2, 3, 5]);
}

/// Returns an archive in which `tier` stored offsets 0 to 2, and the plugin then stored 0 to 8. The plugin's copies
/// lack the record at offset 1 and its tombstone at offset 4.
async fn switched_to_the_plugin() -> (Archive, Sidecar, Log) {
    let archive = Archive::directory().await;
    let log = log_of(9);
    let node = archive.node();
    let sidecar = archive.sidecar().await;
    let cleaned = log.without(&[1, 4]);
    write_partition(&node.log_dir(), &log, &[0, 3]);
    node.tier(&[]).await.succeeded();
    for offsets in [0..3, 3..6, 6..9] {
        sidecar.copy(&cleaned.segment(offsets)).await.unwrap();
    }
    (archive, sidecar, cleaned)
}

#[tokio::test]
async fn older_copies_stay_hidden_after_kafkas_log_start_passes_the_cleaned_offsets() {
    let (archive, sidecar, log) = switched_to_the_plugin().await;
    let node = archive.node();
    for start in [5, 6, 9] {
        sidecar.report(&[&log.starting_at(start)]).await;
        node.await_offsets("users", start..9).await;
    }
    sidecar.stop().await;

    let aged = archive.aged_copy().await;
    let node = aged.node();
    node.run(&["gc", "--apply"]).await.succeeded();
    assert_eq!(aged.keys("kafka-cleaned-").await.len(), 2, "one fact stays, in the index and beside the data");
    assert_eq!(node.ls("users").await["start_offset"], 9);
    assert_eq!(offsets(&node, &["--log-version", "0"]).await, [0, 1, 2]);
    node.run(&["verify", "--deep"]).await.succeeded();
}

#[tokio::test]
async fn copies_that_the_plugin_has_superseded_can_be_erased() {
    let (archive, _sidecar, _) = switched_to_the_plugin().await;
    let node = archive.node();
    assert_eq!(node.ls("users").await["segments"].as_array().unwrap().len(), 3);
    for (before, left) in [("0", 4), ("1", 3), ("9", 3)] {
        node.run(&["trim", "users", "--before-log-version", before, "--yes"]).await.succeeded();
        assert_eq!(archive.keys(".log").await.len(), left);
        assert_eq!(offsets(&node, &[]).await, [0, 2, 3, 5, 6, 7, 8]);
    }
}

/// Returns an archive like that of `switched_to_the_plugin`, in which Kafka's retention has deleted the plugin's copy.
async fn expired_by_kafka() -> (Archive, Sidecar, Log) {
    let archive = Archive::directory().await;
    let log = log_of(9);
    let node = archive.node();
    let sidecar = archive.sidecar().await;
    let cleaned = log.without(&[1, 4]);
    write_partition(&node.log_dir(), &log, &[0, 3]);
    node.tier(&[]).await.succeeded();
    let segment = cleaned.segment(0..9);
    sidecar.copy(&segment).await.unwrap();
    sidecar.delete(&segment).await.unwrap();
    (archive, sidecar, cleaned)
}

#[tokio::test]
async fn older_copies_stay_hidden_after_kafka_deletes_all_of_the_plugins_copies() {
    let (archive, sidecar, log) = expired_by_kafka().await;
    let node = archive.node();
    assert_eq!(offsets(&node, &[]).await, [0; 0]);
    let before_the_report = archive.aged_copy().await;
    sidecar.report(&[&log.starting_at(9)]).await;
    until("Kafka's log start", async || archive.keys("kafka-start-").await.len() == 2).await;
    sidecar.stop().await;

    for (aged, tombstones) in [(before_the_report, 1), (archive.aged_copy().await, 0)] {
        let node = aged.node();
        node.run(&["gc", "--apply"]).await.succeeded();
        assert_eq!(aged.keys(".gone").await.len(), tombstones);
        assert_eq!(offsets(&node, &[]).await, [0; 0]);
        assert_eq!(offsets(&node, &["--log-version", "0"]).await, [0, 1, 2]);
    }
}

#[tokio::test]
async fn a_copy_that_failed_does_not_switch_readers_to_the_plugin() {
    let archive = Archive::directory().await;
    let log = log_of(9).without(&[1, 4]);
    let node = archive.node();
    let sidecar = archive.sidecar().await;
    write_cleaned(&node, &log, &[3, 6, 9]);
    node.tier(&[]).await.succeeded();
    sidecar.copy(&log.segment(0..3)).await.unwrap();
    sidecar.delete(&log.segment(3..9)).await.unwrap();
    assert_eq!(offsets(&node, &[]).await, [3, 5, 6, 7, 8]);
}

#[tokio::test]
async fn erasing_the_older_copies_by_offset_leaves_no_gap() {
    let (archive, sidecar, mut log) = switched_to_the_plugin().await;
    let node = archive.node();
    write_partition(&node.log_dir(), log.append(3), &[9, 12]);
    node.tier(&[]).await.succeeded();
    sidecar.report(&[&log.starting_at(6)]).await;
    node.await_offsets("users", 6..12).await;
    node.run(&["trim", "users", "--before", "3", "--yes"]).await.succeeded();
    assert_eq!(offsets(&node, &[]).await, Vec::from_iter(6..12));
}

#[tokio::test]
async fn older_copies_are_readable_again_after_kafka_deletes_the_topic() {
    let (archive, sidecar, log) = switched_to_the_plugin().await;
    let node = archive.node();
    assert_eq!(offsets(&node, &["--log-version", "1"]).await, [0, 2, 3, 5, 6, 7, 8]);
    sidecar.delete_all(&log, true, i64::MAX).await.unwrap();
    assert_eq!(offsets(&node, &[]).await, [0, 1, 2]);
}

#[tokio::test]
async fn retention_erases_older_copies_after_kafka_deletes_the_plugins_copies() {
    let (archive, sidecar, _) = expired_by_kafka().await;
    sidecar.stop().await;
    assert_eq!(archive.keys(".log").await.len(), 1);
    let node = archive.node().with("[upkeep]\ninterval = '100ms'\n[[topics]]\nmatch = '*'\nretention = '1h'");
    let _retaining = node.serve().await;
    until("retention", async || archive.keys(".log").await.is_empty()).await;
}

#[tokio::test]
async fn erasing_an_old_log_version_hides_none_of_the_plugins_copies() {
    let archive = Archive::directory().await;
    let log = log_of(12).without(&[1, 4]);
    let node = archive.node();
    let sidecar = archive.sidecar().await;
    write_cleaned(&node, &log, &[0, 3]);
    node.tier(&[]).await.succeeded();
    for offsets in [0..3, 3..6, 6..9] {
        sidecar.copy(&log.segment(offsets)).await.unwrap();
    }
    write_cleaned(&node, &log, &[9, 12]);
    write_log_start(&node.log_dir(), &log, 0);
    node.tier(&[]).await.succeeded();

    node.run(&["trim", "users", "--before-log-version", "2", "--yes"]).await.succeeded();
    assert_eq!(archive.keys(".log").await.len(), 4);
    assert_eq!(offsets(&node, &[]).await, [0, 2, 3, 5, 6, 7, 8, 9, 10, 11]);
}

#[tokio::test]
async fn tier_does_not_hide_records_that_only_the_plugin_has() {
    let archive = Archive::directory().await;
    let log = log_of(9);
    let node = archive.node();
    let sidecar = archive.sidecar().await;
    let cleaned = log.without(&[1, 4]);
    write_partition(&node.log_dir(), &log, &[0, 3]);
    node.tier(&[]).await.succeeded();
    sidecar.copy(&cleaned.segment(0..3)).await.unwrap();
    let other = Archive::uninitialized();
    let elsewhere = other.node();
    for node in [&node, &elsewhere] {
        write_cleaned(node, &cleaned, &[3, 6, 9]);
        write_log_start(&node.log_dir(), &cleaned, 0);
    }
    node.tier(&[]).await.exited(1, &["before offset 3", "before offset 9", "another archive"]);
    assert_eq!(offsets(&node, &[]).await, [0, 1, 2]);

    elsewhere.tier(&[]).await.succeeded();
    assert_eq!(offsets(&elsewhere, &[]).await, [3, 5, 6, 7, 8]);
    sidecar.copy(&cleaned.segment(3..9)).await.unwrap();
    node.tier(&[]).await.succeeded();
    assert_eq!(offsets(&node, &[]).await, [0, 2, 3, 5, 6, 7, 8]);
}

#[tokio::test]
async fn offsets_before_a_new_log_version_are_read_from_the_plugins_copies() {
    let archive = Archive::directory().await;
    let log = log_of(9);
    let node = archive.node();
    let sidecar = archive.sidecar().await;
    let cleaned = log.without(&[1, 4]);
    write_partition(&node.log_dir(), &log, &[0, 3, 6]);
    node.tier(&[]).await.succeeded();
    sidecar.copy(&cleaned.segment(0..9)).await.unwrap();

    fs::remove_dir_all(node.log_dir().join("users-0")).unwrap();
    write_partition(&node.log_dir(), &cleaned, &[6, 9]);
    write_log_start(&node.log_dir(), &cleaned, 0);
    node.tier(&["--new-log-version"]).await.succeeded();
    assert_eq!(offsets(&node, &[]).await, [0, 2, 3, 5, 6, 7, 8]);
}

#[tokio::test]
async fn the_plugins_copies_from_before_compaction_are_not_joined_to_a_cleaned_log() {
    let archive = Archive::directory().await;
    let log = log_of(9);
    let node = archive.node();
    archive.sidecar().await.copy(&log.segment(0..3)).await.unwrap();
    write_cleaned(&node, &log.without(&[1, 4]), &[0, 3, 6, 9]);
    node.tier(&[]).await.succeeded();
    assert_eq!(offsets(&node, &[]).await, [0, 2, 3, 5, 6, 7, 8]);
}

#[tokio::test]
async fn a_cleaned_copy_that_the_first_release_stored_is_reported_and_repaired() {
    let (archive, sidecar, _) = switched_to_the_plugin().await;
    sidecar.stop().await;
    archive.remove("kafka-cleaned-").await;
    let node = archive.node();
    let found = node.run(&["verify", "--deep", "--json"]).await.exited(1, &[]).json();
    assert_eq!(found["problems"][0]["kind"], "outdated");
    node.run(&["verify", "--deep", "--repair"]).await.succeeded();
    assert_eq!(offsets(&node, &[]).await, [0, 2, 3, 5, 6, 7, 8]);
}

#[tokio::test]
async fn a_partial_log_version_is_not_hidden_by_a_complete_one_that_has_no_segments_left() {
    let archive = Archive::uninitialized();
    let log = log_of(9);
    let node = archive.node();
    let cleaned = log.without(&[4]);
    write_partition(&node.log_dir(), &log, &[0, 3]);
    node.tier(&[]).await.succeeded();
    node.run(&["trim", "users", "--before", "3", "--yes"]).await.succeeded();

    let mut damaged = cleaned.bytes(6..9).to_vec();
    damaged[70] ^= 1;
    fs::write(segment_file(&write_cleaned(&node, &cleaned, &[3, 6, 9]), 6, "log"), damaged).unwrap();
    node.tier(&[]).await.exited(1, &["CRC"]);
    assert_eq!(offsets(&node, &[]).await, [3, 5]);
}
