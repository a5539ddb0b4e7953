//! Tests events and rows that need much memory. The scaling benchmark measures the memory.

use iceberg::spec::Operation;

use super::{CdcFixture, MIRROR};
use crate::support::{MIB, wait::until};

const RAISE: &[&str] = &["more memory than is allowed", "raise --max-record-memory"];

/// Mirrors the pending events, and asserts that the tables equal the source's without printing them.
async fn mirror_with(cdc: &mut CdcFixture, memory: &'static str) {
    cdc.flags = vec!["--max-record-memory", memory];
    cdc.try_mirror().await.succeeded();
    assert!(cdc.current_states(None).await == cdc.source.dump());
}

#[tokio::test]
async fn a_large_event_waits_for_enough_memory_and_is_never_skipped() {
    let mut cdc = CdcFixture::new(2, &["t id:int32 v:string"]).await;
    cdc.source.commit("put t 1 a");
    cdc.mirror().await;
    cdc.source.commit(&format!("put t 2 {}; put t 3 c", "b".repeat(9 * MIB)));
    // These limits are too low to read the event, to decode it and to write its row.
    for memory in ["8MiB", "16MiB", "64MiB"] {
        cdc.flags = vec!["--max-record-memory", memory, "--skip-gaps"];
        cdc.try_mirror().await.exited(1, RAISE).exited(1, &["bank.public.t"]);
        assert_eq!(cdc.changes("t", "id").await, ["1"]);
    }
    mirror_with(&mut cdc, "96MiB").await;
    assert_eq!(cdc.changes("t", "id").await, ["1", "2", "3"]);

    // A small event needs the same memory if its row keeps the large value.
    cdc.source.commit("put t 2 ~");
    cdc.flags = vec!["--max-record-memory", "64MiB"];
    cdc.try_mirror().await.exited(1, RAISE);
    mirror_with(&mut cdc, "96MiB").await;
    assert_eq!(cdc.changes("t", "id").await, ["1", "2", "3", "2"]);
}

#[tokio::test]
async fn many_small_events_that_keep_a_large_value_all_get_it() {
    let mut cdc = CdcFixture::new(2, &["t id:int32 n:int32 v:string"]).await;
    let long = "b".repeat(3 * MIB);
    cdc.source.commit(&format!("put t 0 0 {long}; put t 100 0 a"));
    mirror_with(&mut cdc, "32MiB").await;
    let changes = (1..=8).map(|id| format!("move t {} {id} 0 ~; put t {id} 1 ~; put t 100 {id} ~", id - 1));
    cdc.source.commit(&changes.collect::<Vec<_>>().join(";"));
    mirror_with(&mut cdc, "32MiB").await;
    let changes = cdc.changes("t", "v").await;
    let count = |value: &str| changes.iter().filter(|found| *found == value).count();
    assert_eq!([count(&long), count("a"), count("null")], [17, 9, 8]);
}

#[tokio::test]
async fn the_batches_of_all_partitions_count_together_in_a_merge() {
    let mut cdc = CdcFixture::new(10, &["t id:int32 v:string"]).await;
    cdc.configure("drop = ['v']");
    // Each partition gets one batch of 7 MiB.
    let puts = (0..10).map(|id| format!("put t {id} {}", "b".repeat(7 * MIB)));
    cdc.source.commit(&puts.collect::<Vec<_>>().join(";"));
    cdc.flags = vec!["--max-record-memory", "16MiB"];
    cdc.try_mirror().await.exited(1, RAISE);
    assert!(cdc.changes("t", "id").await.is_empty());

    cdc.flags = vec!["--max-record-memory", "40MiB"];
    cdc.try_mirror().await.succeeded();
    assert_eq!(cdc.changes("t", "id").await, (0..10).map(|id| id.to_string()).collect::<Vec<_>>());
}

#[tokio::test]
async fn maintenance_runs_although_every_commit_has_a_large_row() {
    let mut cdc = CdcFixture::new(1, &["large id:int32 v:string", "small id:int32 v:string"]).await;
    cdc.source.commit("put large 0 a; put small 0 a");
    cdc.mirror().await;
    let _mirror = cdc.fixture.start_mirror("", &MIRROR[1..5]).await;
    let mut count = 1;
    until("a compaction", async || {
        cdc.source.commit(&format!("put large 0 {}; put small {count} a", "b".repeat(5 * MIB)));
        cdc.source.archive_some(&cdc.fixture, |_, pending| pending).await;
        count += 1;
        cdc.fixture.await_rows("small_changes", count).await;
        let table = cdc.fixture.table("small_changes").0;
        table.snapshots().any(|snapshot| snapshot.summary().operation == Operation::Replace)
    })
    .await;
}
