//! What is refused before any table is made, and events that show a table to be wrong.

use super::Bank;

const MYSQL_EVENT: &str = r#"{"before":null,"after":{"id":1},"op":"c","ts_ms":1700000000000,
    "source":{"version":"3.7.1.Final","connector":"mysql","name":"bank","ts_ms":1700000000000,"snapshot":"false",
        "db":"shop","table":"t","server_id":1,"file":"binlog.000001","pos":157,"row":0}}"#;

#[tokio::test]
async fn another_connectors_events_leave_no_table_and_can_be_mirrored_as_json() {
    let mut bank = Bank::new(1, &[]).await;
    bank.source.send_raw("bank.shop.t", MYSQL_EVENT);
    let outcome = bank.try_mirror().await;
    assert!(!outcome.stderr.contains("snapshot"), "{}", outcome.stderr);
    outcome.exited(1, &["mysql connector", "--format json"]);
    assert!(["shop_t", "shop_t_changes", "meta_log"].iter().all(|name| bank.lake.table_if_any(name).is_none()));
    bank.node.run(&["mirror", "bank.*", "--format", "json", "--once"]).await.succeeded();
    assert_eq!(bank.rows("bank_shop_t", "op").await, ["c"]);
}

#[tokio::test]
async fn a_database_needs_its_source_or_the_flag() {
    let mut bank = Bank::new(1, &["t id:int32"]).await;
    bank.source.commit("put t 1").archive_some(&bank.lake, |_, waiting| waiting).await;
    let checked = ["mirror", "bank.*", "--format", "debezium", "--once"];
    bank.node.run(&checked).await.exited(2, &["[[sources]]", "--unchecked-source"]);
    assert!(bank.lake.table_if_any("t").is_none());
    bank.mirror().await;
    bank.node.run(&["compare", "bank.t"]).await.exited(2, &["[[sources]]", "\"bank\""]);
    bank.node.run(&["compare", "bank.t_changes"]).await.exited(1, &["not the current state"]);
}

#[tokio::test]
async fn a_create_of_a_live_key_stops_it_wherever_the_row_is() {
    for is_applied in [true, false] {
        let mut bank = Bank::new(2, &["t id:int32 v:string"]).await;
        bank.source.commit("put t 1 a; put t 2 b; delete t 2; put t 2 c");
        if is_applied {
            bank.mirror().await;
        }
        bank.source.unseen("truncate t").commit("put t 3 d; put t 2 e");
        bank.try_mirror().await.exited(1, &["key (id) the table already has", "skipped.operations=none"]);
        assert_eq!(bank.rows("t", "id v").await, ["1|a", "2|c"]);
        bank.source.snapshot_ahead("t", &[]);
        bank.mirror().await;
    }
}

#[tokio::test]
async fn an_unchanged_value_is_needed_only_of_a_row_that_a_snapshot_should_have() {
    let mut bank = Bank::new(1, &["t id:int32 v:string big:string"]).await;
    bank.source.commit("put t 9 x L").unseen("put t 1 x L1; put t 2 x L2").commit("put t 1 y ~");
    bank.try_mirror().await.exited(1, &["unchanged value of column big", "snapshot of the table"]);
    assert_eq!(bank.changes("t", "id").await, ["9"]);
    let ahead = "put t 1 z ~; delete t 1; put t 2 z ~; move t 2 3 z ~";
    bank.source.snapshot_ahead("t", &[ahead]).commit(ahead);
    bank.mirror().await;
}
