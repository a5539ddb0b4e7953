//! Debezium's snapshots, and how one leads past what cannot be taken.

use super::Bank;

const TABLES: [&str; 3] = ["a id:int32 v:string", "b id:int32 v:string", "c id:int32 v:string"];

async fn begun(partitions: i32) -> Bank {
    let mut bank = Bank::new(partitions, &TABLES).await;
    bank.source
        .unseen("put a 1 x; put a 2 x; put a 3 x; put b 1 x; put c 1 x; put c 2 x")
        .snapshot()
        .commit("put a 1 y; put c 3 y");
    bank.mirror().await;
    bank
}

#[tokio::test]
async fn a_fresh_snapshot_removes_what_was_deleted_meanwhile() {
    let mut bank = begun(3).await;
    bank.source.commit("put a 4 x; put b 2 x").unseen("delete a 1; delete a 4; truncate b; put c 1 z");
    // The first two are killed: inside a table, and between two.
    bank.source.snapshot_until(1).snapshot_until(2);
    bank.try_mirror().await.succeeded();
    assert_eq!(bank.rows("a", "id").await, ["1", "2", "3", "4"]);
    bank.source.snapshot().commit("put a 7 x");
    // The archive alone cannot tell an empty table from one whose rows are yet to come.
    bank.try_mirror().await.exited(0, &["waits for the rest of the snapshot", "--brokers"]);
    bank.flags.push("--skip-gaps");
    bank.mirror().await;
    assert_eq!(bank.changes("b", "cdc_op id").await, ["r|1", "c|2", "t|null"]);
    bank.check_history().await;
}

#[tokio::test]
async fn a_snapshot_that_is_ahead_of_the_stream_goes_in_once_that_has_caught_up() {
    let mut bank = begun(2).await;
    let ahead = ["put a 1 p; put c 1 p", "delete a 2; put a 5 p; put c 2 p"];
    bank.source.unseen("delete a 3").snapshot_ahead("a", &ahead).commit(ahead[0]).commit(ahead[1]);
    bank.source.archive_some(&bank.lake, |topic, waiting| if topic == "bank.transaction" { 2 } else { waiting }).await;
    bank.run().await.succeeded();
    assert_eq!(bank.rows("a", "id v").await, ["1|y", "2|x", "3|x"]);
    bank.mirror().await;
    bank.check_history().await;
}

#[tokio::test]
async fn a_snapshot_of_one_table_in_the_first_transaction_empties_no_other() {
    let mut bank = Bank::new(1, &TABLES).await;
    bank.source.unseen("put a 1 x; put b 1 x").snapshot();
    bank.mirror().await;
    bank.source.commit("put c 1 signal").forget_last_commit().snapshot_ahead("a", &[]);
    bank.mirror().await;
}

#[tokio::test]
async fn an_incremental_snapshot_holds_at_its_place_in_the_stream() {
    let mut bank = begun(2).await;
    bank.source.define("a id:int32 v:string filled:string");
    bank.source
        .unseen("put a 1 y d; put a 2 x d; put a 3 x d")
        .snapshot_incrementally("a")
        .commit("put a 2 z e; delete a 3");
    bank.mirror().await;
}

#[tokio::test]
async fn after_a_restore_of_the_database_it_stops_until_a_snapshot() {
    let mut bank = begun(2).await;
    bank.source.lsn -= 5000;
    bank.source.forget_last_commit().commit("put a 8 x").commit("put a 1 z");
    bank.try_mirror().await.exited(1, &["has gone back", "new snapshot"]);
    bank.source.snapshot().commit("put a 1 w; delete c 1");
    bank.mirror().await;
    bank.source.commit("put a 2 w; put c 2 w").resend(9);
    bank.mirror().await;
}

#[tokio::test]
async fn a_bad_record_stops_every_table_until_a_snapshot_of_its_own() {
    let mut bank = begun(1).await;
    bank.source.commit("put a 4 x; put b 4 x").send_raw("bank.public.a", "junk");
    bank.source.commit("put a 5 x; put b 5 x").commit("put b 6 x");
    bank.try_mirror().await.exited(1, &["bank.public.a", "stopped at offset 5", "not JSON"]);
    assert_eq!(bank.rows("b", "id").await, ["1", "4"]);
    bank.source.snapshot_ahead("a", &[]).commit("delete a 1");
    bank.mirror().await;
    bank.check_history().await;
}

#[tokio::test]
async fn lost_changes_stop_it_until_a_snapshot() {
    let mut bank = begun(1).await;
    bank.source.commit("delete a 1; put b 2 x").lose("bank.public.a");
    bank.source.commit("put a 9 x");
    bank.try_mirror().await.exited(1, &["offsets 4 to 5 are missing", "--skip-gaps"]);
    // One that has lost its own beginning is of no use.
    bank.source.snapshot_until(1).lose("bank.public.a");
    bank.source.snapshot();
    bank.mirror().await;
    bank.check_history().await;
}

#[tokio::test]
async fn skip_gaps_goes_on_without_them() {
    let mut bank = begun(1).await;
    bank.source.commit("put a 8 x; put b 2 x").lose("bank.public.a");
    bank.source.commit("put a 8 y");
    bank.flags.push("--skip-gaps");
    bank.mirror().await;
}

#[tokio::test]
async fn rows_that_are_archived_late_are_neither_lost_nor_taken_for_none() {
    let mut bank = Bank::new(2, &TABLES).await;
    let mut partitions = 0..;
    bank.source.unseen("put a 2 x; put a 1 x; put b 1 x; put c 1 x").snapshot();
    bank.source.archive_some(&bank.lake, |_, waiting| if partitions.next() == Some(0) { 0 } else { waiting }).await;
    bank.run().await.succeeded();
    bank.mirror().await;
    bank.source.unseen("put a 3 x").snapshot();
    bank.source.archive_some(&bank.lake, |topic, waiting| if topic.ends_with(".a") { 0 } else { waiting }).await;
    bank.run().await.succeeded();
    assert_eq!(bank.rows("a", "id").await, ["1", "2"]);
    bank.mirror().await;
}

#[tokio::test]
async fn a_first_snapshot_is_not_taken_in_part() {
    let mut bank = Bank::new(1, &TABLES).await;
    bank.source.unseen("put a 1 x; put a 2 x; put b 1 x").snapshot_until(2);
    bank.try_mirror().await.exited(0, &["waits for the rest of the snapshot"]);
    assert_eq!(bank.lake.table("a_changes").total("records"), 0);
    bank.source.snapshot();
    bank.mirror().await;
}

#[tokio::test]
async fn a_first_row_that_does_not_fit_stops_its_snapshot() {
    let mut bank = Bank::new(1, &["a id:int32 v:int64"]).await;
    bank.configure("schema = { v = 'int' }");
    bank.source.unseen("put a 1 5000000000; put a 2 1; put a 3 1").snapshot();
    bank.try_mirror().await.exited(1, &["stopped at offset 0", "column v"]);
    bank.configure("");
    bank.mirror().await;
}

#[tokio::test]
async fn the_states_wait_while_a_snapshot_is_ahead_of_a_table_that_is_stopped() {
    let mut bank = begun(1).await;
    ["a", "b"].iter().for_each(|name| bank.source.send_raw(&format!("bank.public.{name}"), "junk"));
    bank.source.commit("put a 4 x; put b 4 x").snapshot_ahead("a", &[]);
    bank.try_mirror().await.exited(1, &["bank.public.b", "blocking snapshot"]);
    assert_eq!(bank.rows("a", "id").await, ["1", "2", "3"]);
    bank.source.commit("put c 9 signal").snapshot_ahead("b", &[]);
    bank.mirror().await;
    bank.check_history().await;
}

#[tokio::test]
async fn a_row_that_moves_behind_a_snapshot_keeps_its_unchanged_value() {
    let mut bank = begun(1).await;
    bank.source.snapshot_ahead("a", &["move a 1 8 ~"]).commit("move a 1 8 ~");
    bank.mirror().await;
}

#[tokio::test]
async fn a_table_with_no_key_is_not_given_a_row_twice_by_a_snapshot() {
    let mut bank = Bank::new(1, &["t - v:string"]).await;
    bank.source.commit("put t 'a'").snapshot_ahead("t", &["put t 'b'"]).commit("put t 'b'");
    bank.try_mirror().await.exited(1, &["might be there twice"]);
    bank.source.snapshot_ahead("t", &[]);
    bank.mirror().await;
}
