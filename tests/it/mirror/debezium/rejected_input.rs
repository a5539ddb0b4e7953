//! Tests input that the mirror refuses before it creates a table, and events that show a table to be inconsistent.

use super::CdcFixture;

const MYSQL_EVENT: &str = r#"{"before":null,"after":{"id":1},"op":"c","ts_ms":1700000000000,
    "source":{"version":"3.7.1.Final","connector":"mysql","name":"bank","ts_ms":1700000000000,"snapshot":"false",
        "db":"shop","table":"t","server_id":1,"file":"binlog.000001","pos":157,"row":0}}"#;

#[tokio::test]
async fn events_from_another_connector_create_no_table_and_can_be_mirrored_as_json() {
    let mut cdc = CdcFixture::new(1, &[]).await;
    cdc.source.send_raw("bank.shop.t", MYSQL_EVENT);
    let outcome = cdc.try_mirror().await;
    assert!(!outcome.stderr.contains("snapshot"), "{}", outcome.stderr);
    outcome.exited(1, &["mysql connector", "--format json"]);
    assert!(["shop_t", "shop_t_changes", "meta_log"].iter().all(|name| cdc.fixture.table_if_any(name).is_none()));
    cdc.node.run(&["mirror", "bank.*", "--format", "json", "--once"]).await.succeeded();
    assert_eq!(cdc.rows("bank_shop_t", "op").await, ["c"]);
}

#[tokio::test]
async fn a_database_requires_a_configured_source_or_unchecked_source() {
    let mut cdc = CdcFixture::new(1, &["t id:int32"]).await;
    cdc.source.commit("put t 1").archive_some(&cdc.fixture, |_, pending| pending).await;
    let checked = ["mirror", "bank.*", "--format", "debezium", "--once"];
    cdc.node.run(&checked).await.exited(2, &["[[sources]]", "--unchecked-source"]);
    assert!(cdc.fixture.table_if_any("t").is_none());
    cdc.mirror().await;
    cdc.node.run(&["compare", "bank.t"]).await.exited(2, &["[[sources]]", "\"bank\""]);
    cdc.node.run(&["compare", "bank.t_changes"]).await.exited(1, &["not the current state"]);
}

#[tokio::test]
async fn an_insert_of_an_existing_key_stops_the_mirror_whether_or_not_the_row_is_applied_yet() {
    for is_applied in [true, false] {
        let mut cdc = CdcFixture::new(2, &["t id:int32 v:string"]).await;
        cdc.source.commit("put t 1 a; put t 2 b; delete t 2; put t 2 c");
        if is_applied {
            cdc.mirror().await;
        }
        cdc.source.apply_without_events("truncate t").commit("put t 3 d; put t 2 e");
        cdc.try_mirror().await.exited(1, &["key (id) the table already has", "skipped.operations=none"]);
        assert_eq!(cdc.rows("t", "id v").await, ["1|a", "2|c"]);
        cdc.source.snapshot_ahead("t", &[]);
        cdc.mirror().await;
    }
}

#[tokio::test]
async fn a_missing_unchanged_value_stops_the_mirror_until_a_snapshot_covers_the_row() {
    let mut cdc = CdcFixture::new(1, &["t id:int32 v:string big:string"]).await;
    cdc.source.commit("put t 9 x L").apply_without_events("put t 1 x L1; put t 2 x L2").commit("put t 1 y ~");
    cdc.try_mirror().await.exited(1, &["unchanged value of column big", "snapshot of the table"]);
    assert_eq!(cdc.changes("t", "id").await, ["9"]);
    let ahead = "put t 1 z ~; delete t 1; put t 2 z ~; move t 2 3 z ~";
    cdc.source.snapshot_ahead("t", &[ahead]).commit(ahead);
    cdc.mirror().await;
}
