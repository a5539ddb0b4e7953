//! Tests leader changes through the `Tiering` service, with two brokers that each have their own sidecar.

use coldlog::v1::{FetchRequest, GetProgressRequest, OffsetRange, RollHeader};
use tonic::Code;

use crate::support::{
    archive::Archive,
    client::{committed, progress_request},
    expect::{assert_fails, assert_same_bytes},
    kafka::log::{Log, time_of},
    sidecar::Sidecar,
};

async fn two_sidecars() -> (Archive, Sidecar, Sidecar) {
    let archive = Archive::directory().await;
    let (first, second) = tokio::join!(archive.sidecar(), archive.sidecar());
    (archive, first, second)
}

/// Returns the log of an in-sync follower after it has become leader and written `count` more records.
fn successor(log: &Log, count: i64) -> Log {
    log.clone().elect().append(count).clone()
}

#[tokio::test]
async fn a_new_leader_continues_where_the_old_one_stopped_in_a_directory() {
    assert_new_leader_continues(Archive::directory().await).await;
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn a_new_leader_continues_where_the_old_one_stopped_in_s3() {
    assert_new_leader_continues(Archive::minio().await).await;
}

async fn assert_new_leader_continues(archive: Archive) {
    let (old_sidecar, new_sidecar) = tokio::join!(archive.sidecar(), archive.sidecar());
    let old = Log::with_records("orders", 250);
    assert_eq!(old_sidecar.progress_as_leader(&old, 0).await.unwrap(), Default::default());
    old_sidecar.roll_at(&old, &[0, 100, 200]).await;
    assert_eq!(new_sidecar.progress(&old, 0).await.unwrap().deletable_until, 200);
    let old_node = old_sidecar.kill().await;

    // The new leader rolled at 150 and 300, so its first segment overlaps the archive and spans the election.
    let new = successor(&old, 150);
    assert_eq!(new_sidecar.progress_as_leader(&new, 150).await.unwrap().tiered_until, 200);
    new_sidecar.roll_at(&new, &[150, 300, 400]).await;

    for sidecar in [new_sidecar, old_node.serve().await] {
        let progress = sidecar.progress(&new, 0).await.unwrap();
        assert_eq!(progress.archived, Some(OffsetRange { start: 0, end: 400 }));
        assert_eq!((progress.gaps, progress.deletable_until), (vec![], 400));
        sidecar.assert_fetches(&new, 0..400).await;
    }
}

#[tokio::test]
async fn overlapping_rolls_give_each_offset_once() {
    let (archive, first, second) = two_sidecars().await;
    let log = Log::with_records("orders", 400);
    tokio::join!(first.roll_at(&log, &[0, 100, 120, 300]), second.roll_at(&log, &[0, 70, 250, 400]));

    for start in [0, 70, 110, 250, 390] {
        first.assert_fetches(&log, start..400).await;
    }
    assert_eq!(archive.node().run(&["cat", "orders"]).await.succeeded().offsets(), Vec::from_iter(0..400));
}

#[tokio::test]
async fn a_repeated_roll_succeeds_and_stores_nothing() {
    let (archive, first, second) = two_sidecars().await;
    let log = Log::with_records("orders", 100);
    first.roll_at(&log, &[0, 100]).await;
    let stored = archive.keys("data/").await;

    assert!(!first.roll(&log, 0..100).await.unwrap());
    assert!(!second.roll(&log, 0..100).await.unwrap());
    assert!(!second.roll(&successor(&log, 10), 0..100).await.unwrap());
    assert_eq!(archive.keys("data/").await, stored);
}

#[tokio::test]
async fn a_deposed_leader_is_refused() {
    let (archive, old_sidecar, new_sidecar) = two_sidecars().await;
    let old = Log::with_records("orders", 300);
    old_sidecar.roll_at(&old, &[0, 100, 200]).await;
    let new = successor(&old, 0);
    new_sidecar.progress_as_leader(&new, 0).await.unwrap();
    let stored = archive.keys("").await;

    // The old leader's sidecar has not been informed of the election.
    assert_fails(old_sidecar.trim(&old, 200).await, Code::FailedPrecondition, &["epoch"]);
    assert_fails(old_sidecar.delete_partition(&old).await, Code::FailedPrecondition, &["epoch"]);
    assert_fails(old_sidecar.roll(&old, 200..300).await, Code::FailedPrecondition, &["epoch"]);
    assert_fails(old_sidecar.progress_as_leader(&old, 0).await, Code::FailedPrecondition, &["epoch"]);
    assert_eq!(archive.keys("").await, stored);

    old_sidecar.assert_fetches(&old, 0..200).await;
    new_sidecar.trim(&new, 100).await.unwrap();
}

#[tokio::test]
async fn a_deposed_leaders_roll_is_refused_even_with_a_stale_listing() {
    let (_archive, old_sidecar, new_sidecar) = two_sidecars().await;
    let old = Log::with_records("orders", 200);
    old_sidecar.roll_at(&old, &[0, 100]).await;
    new_sidecar.progress_as_leader(&successor(&old, 0), 0).await.unwrap();
    assert_fails(old_sidecar.roll(&old, 100..200).await, Code::FailedPrecondition, &["epoch"]);
}

/// Returns the logs of a leader that wrote up to offset 300, and of a follower that had only 150 when it took over.
fn diverged() -> (Log, Log) {
    let mut old = Log::with_records("orders", 150);
    let new = successor(&old, 100);
    old.append(150);
    (old, new)
}

#[tokio::test]
async fn after_an_unclean_election_the_new_leader_does_not_see_the_lost_records() {
    let (_archive, old_sidecar, new_sidecar) = two_sidecars().await;
    let (old, new) = diverged();
    old_sidecar.roll_at(&old, &[0, 100, 200, 300]).await;

    let progress = new_sidecar.progress_as_leader(&new, 0).await.unwrap();
    assert_eq!((progress.tiered_until, progress.deletable_until), (150, 150));
    new_sidecar.assert_fetches(&new, 0..150).await;
    assert_eq!(new_sidecar.offset_for_time(&new, time_of(170)).await.unwrap(), None);

    new_sidecar.roll_at(&new, &[100, 200, 250]).await;
    assert_eq!(new_sidecar.progress_as_leader(&new, 0).await.unwrap().tiered_until, 250);
    old_sidecar.assert_fetches(&new, 0..250).await;
}

/// Asserts that a caller that sends no leader epochs gets the progress and the records of `log`.
async fn assert_sees_without_epochs(sidecar: &Sidecar, log: &Log) {
    let progress = GetProgressRequest { epochs: Vec::new(), ..progress_request(log, 0) };
    assert_eq!(sidecar.send_progress(progress).await.unwrap().tiered_until, log.end);
    let fetched = sidecar.fetch_all(FetchRequest { epochs: Vec::new(), ..committed(log, 0) }).await.unwrap();
    assert_same_bytes(&fetched.batches, &log.bytes(0..log.end));
}

#[tokio::test]
async fn after_an_unclean_election_a_reader_with_no_epochs_follows_the_newest_epoch() {
    let (_archive, old_sidecar, new_sidecar) = two_sidecars().await;
    let (old, new) = diverged();
    old_sidecar.roll_at(&old, &[0, 100, 300]).await;
    assert_sees_without_epochs(&old_sidecar, &old).await;

    new_sidecar.roll_at(&new, &[100, 250]).await;
    assert_sees_without_epochs(&old_sidecar, &new).await;
}

#[tokio::test]
async fn brokers_with_only_clean_elections_may_omit_epochs() {
    let (_archive, old_sidecar, new_sidecar) = two_sidecars().await;
    let old = Log::with_records("orders", 150);
    let new = successor(&old, 100);
    for (sidecar, log, offsets) in [(&old_sidecar, &old, 0..120), (&new_sidecar, &new, 100..250)] {
        let segment = log.segment(offsets);
        let header =
            RollHeader { epochs: Vec::new(), indexes: None, ..segment.roll_header(log.epoch(), segment.streamed()) };
        assert!(sidecar.send_roll(header, segment.bytes).await.unwrap());
    }
    assert_sees_without_epochs(&old_sidecar, &new).await;
    assert_fails(old_sidecar.trim(&old, 100).await, Code::FailedPrecondition, &["epoch"]);
}

#[tokio::test]
async fn a_deleted_partition_stays_deleted_and_its_name_can_be_used_again() {
    let (archive, first, second) = two_sidecars().await;
    let log = Log::with_records("orders", 300);
    first.roll_at(&log, &[0, 100, 200]).await;
    second.assert_fetches(&log, 0..200).await;

    first.delete_partition(&log).await.unwrap();
    first.delete_partition(&log).await.unwrap();
    assert_fails(first.fetch(committed(&log, 0)).await, Code::FailedPrecondition, &["deleted"]);
    assert_fails(second.roll(&log, 200..300).await, Code::FailedPrecondition, &["deleted"]);
    assert_fails(second.progress(&log, 0).await, Code::FailedPrecondition, &["deleted"]);
    for kind in [".log", ".meta", ".live"] {
        archive.assert_no(kind).await;
    }

    let again = Log::with_records("orders", 50);
    second.roll_at(&again, &[0, 50]).await;
    first.assert_fetches(&again, 0..50).await;
}
