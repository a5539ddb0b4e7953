//! Tests Debezium's snapshots, and how a new snapshot lets the mirror recover from lost or invalid events.

use super::CdcFixture;

const TABLES: [&str; 3] = ["a id:int32 v:string", "b id:int32 v:string", "c id:int32 v:string"];

async fn after_first_snapshot(partitions: i32) -> CdcFixture {
    let mut cdc = CdcFixture::new(partitions, &TABLES).await;
    cdc.source
        .apply_without_events("put a 1 x; put a 2 x; put a 3 x; put b 1 x; put c 1 x; put c 2 x")
        .snapshot()
        .commit("put a 1 y; put c 3 y");
    cdc.mirror().await;
    cdc
}

#[tokio::test]
async fn a_new_snapshot_removes_rows_that_were_deleted_without_an_event() {
    let mut cdc = after_first_snapshot(3).await;
    cdc.source.commit("put a 4 x; put b 2 x").apply_without_events("delete a 1; delete a 4; truncate b; put c 1 z");
    // The first two snapshots are interrupted: one inside a table, and one between two tables.
    cdc.source.snapshot_until(1).snapshot_until(2);
    cdc.try_mirror().await.exited(1, &["waits for the rest of the snapshot"]);
    assert_eq!(cdc.rows("a", "id").await, ["1", "2", "3", "4"]);
    cdc.source.snapshot().commit("put a 7 x");
    // The archive alone cannot tell an empty table from one whose rows are yet to come.
    cdc.try_mirror().await.exited(1, &["waits for the rest of the snapshot", "--brokers"]);
    cdc.flags.push("--skip-gaps");
    cdc.mirror().await;
    assert_eq!(cdc.changes("b", "cdc_op id").await, ["r|1", "c|2", "t|null"]);
    cdc.assert_history().await;
}

#[tokio::test]
async fn a_snapshot_that_is_ahead_of_the_stream_is_applied_once_the_stream_catches_up() {
    let mut cdc = after_first_snapshot(2).await;
    let ahead = ["put a 1 p; put c 1 p", "delete a 2; put a 5 p; put c 2 p"];
    cdc.source.apply_without_events("delete a 3").snapshot_ahead("a", &ahead).commit(ahead[0]).commit(ahead[1]);
    cdc.source.archive_some(&cdc.fixture, |topic, pending| if topic == "bank.transaction" { 2 } else { pending }).await;
    cdc.run().await.exited(1, &["the mirror waits"]);
    assert_eq!(cdc.rows("a", "id v").await, ["1|y", "2|x", "3|x"]);
    cdc.mirror().await;
    cdc.assert_history().await;
}

#[tokio::test]
async fn a_blocking_snapshot_of_an_idle_database_is_applied_unless_an_end_event_may_not_be_archived() {
    for transaction_partitions in [1, 3] {
        let mut cdc = CdcFixture::new(1, &TABLES).await;
        cdc.source.transaction_partitions = transaction_partitions;
        cdc.source.apply_without_events("put a 1 x; put a 2 x; put b 1 x; put c 1 x").snapshot();
        cdc.mirror().await;
        cdc.source.apply_without_events("delete a 1").commit("put c 2 x").commit("put c 3 x").commit("put c 4 signal");
        cdc.source.snapshot_ahead("a", &[]);
        if transaction_partitions == 1 {
            cdc.mirror().await;
        } else {
            cdc.try_mirror().await.exited(1, &["waits for records of bank.transaction", "pass --brokers"]);
            assert_eq!(cdc.rows("a", "id").await, ["1", "2"]);
        }
    }
}

#[tokio::test]
async fn a_snapshot_of_one_table_in_the_first_transaction_empties_no_other() {
    let mut cdc = CdcFixture::new(1, &TABLES).await;
    cdc.source.apply_without_events("put a 1 x; put b 1 x").snapshot();
    cdc.mirror().await;
    cdc.source.commit("put c 1 signal").forget_last_commit().snapshot_ahead("a", &[]);
    cdc.mirror().await;
}

#[tokio::test]
async fn an_incremental_snapshot_is_applied_at_its_position_in_the_stream() {
    let mut cdc = after_first_snapshot(2).await;
    cdc.source.define("a id:int32 v:string filled:string");
    cdc.source
        .apply_without_events("put a 1 y d; put a 2 x d; put a 3 x d")
        .snapshot_incrementally("a")
        .commit("put a 2 z e; delete a 3");
    cdc.mirror().await;
}

#[tokio::test]
async fn a_restore_of_the_database_stops_the_mirror_until_a_snapshot() {
    let mut cdc = after_first_snapshot(2).await;
    cdc.source.lsn -= 5000;
    cdc.source.forget_last_commit().commit("put a 8 x").commit("put a 1 z");
    cdc.try_mirror().await.exited(1, &["has gone back", "new snapshot"]);
    cdc.source.snapshot().commit("put a 1 w; delete c 1");
    cdc.mirror().await;
    cdc.source.commit("put a 2 w; put c 2 w").resend(9);
    cdc.mirror().await;
}

#[tokio::test]
async fn a_bad_record_stops_every_table_until_a_snapshot_of_the_affected_table() {
    let mut cdc = after_first_snapshot(1).await;
    cdc.source.commit("put a 4 x; put b 4 x").send_raw("bank.public.a", "junk");
    cdc.source.commit("put a 5 x; put b 5 x").commit("put b 6 x");
    cdc.try_mirror().await.exited(1, &["bank.public.a", "stopped at offset 5", "not JSON"]);
    assert_eq!(cdc.rows("b", "id").await, ["1", "4"]);
    cdc.source.snapshot_ahead("a", &[]).commit("delete a 1");
    cdc.mirror().await;
    cdc.assert_history().await;
}

#[tokio::test]
async fn a_transaction_that_a_snapshot_interrupts_is_not_applied_while_it_may_lack_events() {
    let mut cdc = after_first_snapshot(1).await;
    cdc.source.send_raw("bank.public.a", "junk");
    let end = cdc.source.commit("put a 5 x; put b 5 x").unsend();
    cdc.source.snapshot_ahead("a", &[]).send(end);
    // The archive alone cannot show that none of the transaction's events follows the snapshot.
    cdc.try_mirror().await.exited(1, &["waits for records of bank.public.a", "pass --brokers"]);
    assert_eq!(cdc.rows("b", "id").await, ["1"]);
}

#[tokio::test]
async fn a_transaction_is_not_complete_because_its_first_events_were_logged_with_a_snapshot() {
    let mut cdc = after_first_snapshot(1).await;
    cdc.source.commit("put a 5 x; put b 5 x; delete a 5");
    // The transaction's last event for the table is not sent, and a second snapshot makes the mirror load the first.
    let end = cdc.source.unsend();
    let [_tombstone, _delete] = [cdc.source.unsend(), cdc.source.unsend()];
    cdc.source.snapshot_ahead("a", &[]).apply_without_events("put c 4 x").snapshot_ahead("c", &[]);
    cdc.try_mirror().await.exited(1, &["the mirror waits"]);
    cdc.source.send(end);
    cdc.source.commit("put b 6 x");
    cdc.try_mirror().await.exited(1, &["the mirror waits", "pass --brokers"]);
    assert_eq!(cdc.changes("b", "id").await, ["1"]);
}

#[tokio::test]
async fn lost_changes_stop_the_mirror_until_a_snapshot() {
    let mut cdc = after_first_snapshot(1).await;
    cdc.source.commit("delete a 1; put b 2 x").lose("bank.public.a");
    cdc.source.commit("put a 9 x");
    cdc.try_mirror().await.exited(1, &["offsets 4 to 5 are missing", "--skip-gaps"]);
    // A snapshot whose first records are lost cannot be used.
    cdc.source.snapshot_until(1).lose("bank.public.a");
    cdc.source.snapshot();
    cdc.mirror().await;
    cdc.assert_history().await;
}

#[tokio::test]
async fn skip_gaps_continues_past_lost_changes() {
    let mut cdc = after_first_snapshot(1).await;
    cdc.source.commit("put a 8 x; put b 2 x").lose("bank.public.a");
    cdc.source.commit("put a 8 y");
    cdc.flags.push("--skip-gaps");
    cdc.mirror().await;
}

#[tokio::test]
async fn snapshot_rows_that_are_archived_late_are_not_lost_or_mistaken_for_an_empty_table() {
    let mut cdc = CdcFixture::new(2, &TABLES).await;
    let mut partitions = 0..;
    cdc.source.apply_without_events("put a 2 x; put a 1 x; put b 1 x; put c 1 x").snapshot();
    cdc.source.archive_some(&cdc.fixture, |_, pending| if partitions.next() == Some(0) { 0 } else { pending }).await;
    cdc.run().await.succeeded();
    cdc.mirror().await;
    cdc.source.apply_without_events("put a 3 x").snapshot();
    cdc.source.archive_some(&cdc.fixture, |topic, pending| if topic.ends_with(".a") { 0 } else { pending }).await;
    cdc.run().await.exited(1, &["waits for the rest of the snapshot"]);
    assert_eq!(cdc.rows("a", "id").await, ["1", "2"]);
    cdc.mirror().await;
}

#[tokio::test]
async fn an_incomplete_first_snapshot_is_not_committed() {
    let mut cdc = CdcFixture::new(1, &TABLES).await;
    cdc.source.apply_without_events("put a 1 x; put a 2 x; put b 1 x").snapshot_until(2);
    cdc.try_mirror().await.exited(1, &["waits for the rest of the snapshot"]);
    assert_eq!(cdc.fixture.table("a_changes").total("records"), 0);
    cdc.source.snapshot();
    cdc.mirror().await;
}

#[tokio::test]
async fn a_first_row_that_does_not_fit_stops_its_snapshot() {
    let mut cdc = CdcFixture::new(1, &["a id:int32 v:int64"]).await;
    cdc.configure("schema = { v = 'int' }");
    cdc.source.apply_without_events("put a 1 5000000000; put a 2 1; put a 3 1").snapshot();
    cdc.try_mirror().await.exited(1, &["stopped at offset 0", "column v"]);
    cdc.configure("");
    cdc.mirror().await;
}

#[tokio::test]
async fn current_state_tables_wait_while_a_snapshot_is_ahead_of_a_stopped_table() {
    let mut cdc = after_first_snapshot(1).await;
    ["a", "b"].iter().for_each(|name| cdc.source.send_raw(&format!("bank.public.{name}"), "junk"));
    cdc.source.commit("put a 4 x; put b 4 x").snapshot_ahead("a", &[]);
    cdc.try_mirror().await.exited(1, &["bank.public.b", "blocking snapshot"]);
    assert_eq!(cdc.rows("a", "id").await, ["1", "2", "3"]);
    cdc.source.commit("put c 9 signal").snapshot_ahead("b", &[]);
    cdc.mirror().await;
    cdc.assert_history().await;
}

#[tokio::test]
async fn a_key_change_that_a_snapshot_already_includes_keeps_its_unchanged_value() {
    let mut cdc = after_first_snapshot(1).await;
    cdc.source.snapshot_ahead("a", &["move a 1 8 ~"]).commit("move a 1 8 ~");
    cdc.mirror().await;
}

#[tokio::test]
async fn a_snapshot_does_not_duplicate_a_row_in_a_table_without_a_key() {
    let mut cdc = CdcFixture::new(1, &["t - v:string"]).await;
    cdc.source.commit("put t 'a'").snapshot_ahead("t", &["put t 'b'"]).commit("put t 'b'");
    cdc.try_mirror().await.exited(1, &["might be there twice"]);
    cdc.source.snapshot_ahead("t", &[]);
    cdc.mirror().await;
}
