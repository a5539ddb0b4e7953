//! Tests snapshots whose record timestamps do not show their place among the changes.

use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::{CdcFixture, source::Source};

/// The flags of the two ways to commit: by transaction, and by table.
const MODES: [&[&str]; 2] = [&[], &["--per-table"]];

/// Mirrors two tables with one row each. Their rows 1, 2 and 3 belong to different partitions.
async fn after_first_snapshot(flags: &[&'static str]) -> CdcFixture {
    let mut cdc = CdcFixture::new(3, &["a id:int32 v:string", "b id:int32 v:string"]).await;
    cdc.flags.extend(flags);
    cdc.source.apply_without_events("put a 1 x; put b 1 x").snapshot().commit("put b 1 signal");
    cdc.mirror().await;
    cdc
}

#[tokio::test]
async fn a_snapshot_does_not_remove_a_row_that_is_inserted_after_it() {
    for flags in MODES {
        let mut cdc = after_first_snapshot(flags).await;
        cdc.source.in_one_millisecond(|source| _ = source.snapshot_ahead("a", &[]).commit("put a 2 x"));
        cdc.mirror().await;
        cdc.source.in_one_millisecond(|source| _ = source.snapshot().commit("put a 3 x"));
        cdc.mirror().await;
    }
}

#[tokio::test]
async fn a_snapshot_does_not_remove_a_later_row_that_has_an_earlier_timestamp() {
    for flags in MODES {
        let mut cdc = after_first_snapshot(flags).await;
        cdc.source.snapshot_ahead("a", &[]).with_timestamp_offset(-5, |source| _ = source.commit("put a 2 x"));
        cdc.mirror().await;
    }
}

#[tokio::test]
async fn a_snapshot_that_is_archived_late_does_not_remove_a_row_that_is_inserted_after_it() {
    for flags in MODES {
        let mut cdc = after_first_snapshot(flags).await;
        cdc.source.in_one_millisecond(|source| _ = source.snapshot_ahead("a", &[]).commit("put a 2 x"));
        let mut is_first = true;
        let mut is_late = |topic: &str| topic.ends_with(".a") && std::mem::take(&mut is_first);
        cdc.source.archive_some(&cdc.fixture, |topic, pending| if is_late(topic) { 0 } else { pending }).await;
        cdc.run().await.succeeded();
        assert_eq!(cdc.changes("a", "cdc_op id").await, ["r|1", "c|2"]);
        cdc.mirror().await;
    }
}

#[tokio::test]
async fn a_snapshot_replaces_the_changes_before_it() {
    for flags in MODES {
        let mut cdc = after_first_snapshot(flags).await;
        cdc.source.in_one_millisecond(|source| {
            source.commit("put a 2 x; truncate a; put a 1 y; put a 3 y").apply_without_events("delete a 3");
            source.snapshot_ahead("a", &[]);
        });
        cdc.mirror().await;
    }
}

#[tokio::test]
async fn a_snapshot_of_a_table_that_was_dropped_and_created_again_is_kept() {
    let mut cdc = after_first_snapshot(&[]).await;
    cdc.source.in_one_millisecond(|source| {
        source.commit("drop a").apply_without_events("put a 2 y").snapshot_ahead("a", &[]);
    });
    cdc.mirror().await;
}

#[tokio::test]
async fn the_later_of_two_snapshots_wins() {
    for flags in MODES {
        let mut cdc = after_first_snapshot(flags).await;
        cdc.source.in_one_millisecond(|source| {
            source.apply_without_events("truncate a; put a 2 x").snapshot_ahead("a", &[]).commit("put b 2 signal");
            source.apply_without_events("delete a 2; put a 1 y").snapshot_ahead("a", &[]);
        });
        cdc.mirror().await;
    }
}

#[tokio::test]
async fn a_drop_before_a_snapshot_does_not_empty_the_table_although_it_has_a_later_timestamp() {
    let mut cdc = after_first_snapshot(&[]).await;
    cdc.source.with_timestamp_offset(1000, |source| _ = source.commit("drop a"));
    cdc.source.apply_without_events("put a 2 y").snapshot_ahead("a", &[]);
    cdc.mirror().await;
}

#[tokio::test]
async fn the_later_of_two_snapshots_wins_although_it_has_an_earlier_timestamp() {
    let mut cdc = after_first_snapshot(&[]).await;
    cdc.source.apply_without_events("truncate a; put a 2 x").snapshot_ahead("a", &[]);
    cdc.source.with_timestamp_offset(-5, |source| {
        source.commit("put b 2 signal").apply_without_events("delete a 2; put a 1 y").snapshot_ahead("a", &[]);
    });
    cdc.mirror().await;
}

#[tokio::test]
async fn a_truncation_that_is_archived_late_does_not_empty_the_snapshot_after_it() {
    let mut cdc = after_first_snapshot(&["--per-table"]).await;
    cdc.source.in_one_millisecond(|source| {
        source.commit("truncate a").apply_without_events("put a 2 y").snapshot_ahead("a", &[]);
    });
    let mut is_first = true;
    let mut is_late = |topic: &str| topic.ends_with(".a") && std::mem::take(&mut is_first);
    cdc.source.archive_some(&cdc.fixture, |topic, pending| if is_late(topic) { 0 } else { pending }).await;
    cdc.run().await.succeeded();
    assert_eq!(cdc.rows("a", "id").await, ["2"]);
    cdc.mirror().await;
}

fn send_random_events(source: &mut Source, rng: &mut StdRng, round: usize) {
    for step in 0..4 {
        let table = ["a", "b"][rng.random_range(0..2)];
        let id = rng.random_range(2..6);
        let statement = match rng.random_range(0..8) {
            0 => format!("truncate {table}; put {table} 1 x"),
            1..3 => format!("put {table} {id} x; delete {table} {id}"),
            _ => format!("put {table} {id} v{round}_{step}"),
        };
        source.commit_started_earlier(&statement, rng.random_range(0..500));
        if rng.random_bool(0.4) {
            source.apply_without_events(&format!("delete {table} {}", rng.random_range(2..6)));
            source.snapshot_ahead(table, &[]);
        }
    }
}

#[tokio::test]
async fn the_tables_equal_the_source_after_any_mix_of_changes_and_snapshots() {
    for (seed, flags) in (0..).zip(MODES) {
        let mut cdc = after_first_snapshot(flags).await;
        let mut rng = StdRng::seed_from_u64(seed);
        for round in 0..10 {
            cdc.source.in_one_millisecond(|source| send_random_events(source, &mut rng, round));
            cdc.mirror().await;
        }
    }
}
