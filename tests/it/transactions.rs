//! Tests that read-committed consumers never see aborted records or records of open transactions, whichever segments
//! hold the transaction markers.

use coldlog::v1::{FetchRequest, FetchResponse, IndexFiles};

use crate::support::{
    archive::Archive,
    client::{committed, uncommitted},
    expect::assert_same_bytes,
    kafka::{log::Log, segment::Segment},
    sidecar::Sidecar,
};

/// Returns a log in which two producers' transactions interleave. A read-committed consumer sees the offsets in
/// `VISIBLE`.
fn interleaved() -> Log {
    let mut log = Log::new("orders");
    log.transact(1, 4).commit(1); // 0..5
    log.transact(1, 5).transact(2, 5).append(5); // 5..20
    log.transact(1, 4).abort(1); // 20..25
    log.transact(1, 4).commit(2); // 25..30
    log.commit(1).transact(2, 3).abort(2); // 30..35
    log
}

const VISIBLE: [std::ops::Range<i64>; 3] = [0..4, 10..20, 25..29];

/// Fetches the one batch at `offset`, and returns the producers that the response lists as aborted.
async fn aborted_at(sidecar: &Sidecar, log: &Log, offset: i64) -> Vec<i64> {
    let response = sidecar.fetch(FetchRequest { max_bytes: 1, ..committed(log, offset) }).await.unwrap();
    assert!(response.next_offset > offset && response.aborted.iter().all(|aborted| aborted.first_offset <= offset));
    response.aborted.iter().map(|aborted| aborted.producer_id).collect()
}

async fn assert_outcomes_are_known(archive: &Archive, log: &Log) {
    let sidecar = archive.sidecar().await;
    for (offset, producers) in [(0, &[][..]), (5, &[1]), (10, &[]), (15, &[]), (20, &[1]), (25, &[]), (31, &[2])] {
        assert_eq!(aborted_at(&sidecar, log, offset).await, producers, "offset {offset}");
    }
    sidecar.assert_fetches(log, 0..35).await;
    let shown = archive.node().run(&["cat", "orders"]).await.succeeded().offsets();
    assert_eq!(shown, Vec::from_iter(VISIBLE.into_iter().flatten()));
}

#[tokio::test]
async fn an_abort_is_found_however_the_segments_are_cut() {
    let log = interleaved();
    let cuts: [&[&[i64]]; 3] = [
        &[&[0, 35]],
        &[&[0, 10, 15, 20, 24, 25, 30, 34, 35]],
        // The segments of these two replicas overlap.
        &[&[0, 10, 25], &[5, 24, 31, 35]],
    ];
    for replicas in cuts {
        let archive = Archive::directory().await;
        let sidecar = archive.sidecar().await;
        for boundaries in replicas {
            sidecar.roll_at(&log, boundaries).await;
        }
        assert_outcomes_are_known(&archive, &log).await;
    }
}

#[tokio::test]
async fn aborts_are_found_with_no_transaction_index() {
    let archive = Archive::directory().await;
    let log = interleaved();
    archive
        .seed(&[0..20, 20..35].map(|offsets| Segment { indexes: IndexFiles::default(), ..log.segment(offsets) }))
        .await;
    assert_outcomes_are_known(&archive, &log).await;
}

#[tokio::test]
async fn an_abort_does_not_reach_back_to_the_producers_earlier_commit() {
    let archive = Archive::directory().await;
    let log = interleaved();
    let sidecar = archive.sidecar().await;
    sidecar.roll_at(&log, &[0, 35]).await;

    for request in [committed(&log, 0), uncommitted(&log, 0)] {
        let aborted = sidecar.fetch(request).await.unwrap().aborted;
        let mut aborted: Vec<_> = aborted.iter().map(|aborted| (aborted.producer_id, aborted.first_offset)).collect();
        aborted.sort();
        // Producer 2's marker at offset 29 separates its two transactions, so either offset after it is correct.
        assert!(matches!(aborted[..], [(1, 5), (2, 30 | 31)]), "{aborted:?}");
    }
}

async fn assert_stops_undecided(sidecar: &Sidecar, log: &Log, offset: i64) {
    let FetchResponse { batches, next_offset, undecided, .. } = sidecar.fetch_all(committed(log, 0)).await.unwrap();
    assert_eq!((next_offset, undecided), (offset, true));
    assert_same_bytes(&batches, &log.bytes(0..offset));
}

#[tokio::test]
async fn a_committed_read_waits_for_an_outcome_beyond_the_tail() {
    let archive = Archive::directory().await;
    let log = interleaved();
    let sidecar = archive.sidecar().await;
    sidecar.roll_at(&log, &[0, 20]).await;
    assert_stops_undecided(&sidecar, &log, 5).await;
    assert_same_bytes(&sidecar.fetch_all(uncommitted(&log, 0)).await.unwrap().batches, &log.bytes(0..20));
    assert_eq!(archive.node().run(&["cat", "orders"]).await.exited(0, &["transaction"]).offsets(), [0, 1, 2, 3]);

    sidecar.roll_at(&log, &[20, 25]).await;
    assert_stops_undecided(&sidecar, &log, 10).await;
    sidecar.roll_at(&log, &[25, 35]).await;
    sidecar.assert_fetches(&log, 0..35).await;
}

#[tokio::test]
async fn a_commit_marker_beyond_a_gap_leaves_the_transaction_undecided() {
    let archive = Archive::directory().await;
    let log = interleaved();
    let sidecar = archive.sidecar().await;
    // The gap hides producer 1's abort, and its next marker is a commit.
    sidecar.roll_at(&log, &[0, 20]).await;
    sidecar.roll_at(&log, &[25, 35]).await;
    assert_stops_undecided(&sidecar, &log, 5).await;
}

#[tokio::test]
async fn a_commit_marker_lost_in_an_unclean_election_leaves_the_transaction_undecided() {
    let archive = Archive::directory().await;
    let mut old = Log::with_records("orders", 10);
    old.transact(1, 10);
    let mut new = old.clone();
    old.commit(1);
    new.elect().append(10).abort(1);
    let sidecar = archive.sidecar().await;
    sidecar.roll_at(&old, &[0, 21]).await;

    assert_stops_undecided(&sidecar, &new, 10).await;
    sidecar.roll_at(&new, &[20, 31]).await;
    assert_eq!(aborted_at(&sidecar, &new, 10).await, [1]);
}
