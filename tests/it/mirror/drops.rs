//! A dropped field reaches no table.

use super::lake::Lake;
use crate::support::{expect::assert_mentions, kafka::log::Log};

const CARD: &str = "4111111111111111";

fn rules(more: &str) -> String {
    format!("[[tables]]\ntopics = 'orders'\n{more}")
}

#[tokio::test]
async fn a_dropped_field_is_in_no_column_no_rescued_value_and_no_bad_record() {
    let lake = Lake::new().await;
    let mut log = Log::new("orders");
    let records = [
        r#"{"card": "CARD", "e": "trade", "E": "CARD"}"#,
        r#"{"Card": "CARD"}"#,
        r#"{"card": "CARD", "card": "CARD"}"#,
        r#"[{"card": "CARD", "n": 1}]"#,
        r#"{"card": "CARD""#,
        r#"{"card": ["CARD"]}"#,
        r#""{\"card\": CARD}""#,
        r#"{"payload": {"card": "CARD"}, "schema": null}"#,
        r#"{"schema": {"type": "struct"}, "payload": {"card": "CARD"}}"#,
    ];
    lake.add_values(&mut log, records.map(|record| record.replace("CARD", CARD))).await;
    let rules = rules("format = 'json'\ndrop = ['card', 'E']\nfilter = \"card != '' or card is null\"");
    let done = lake.try_mirror(&rules, &[]).await.exited(1, &["kafka.orders_errors", "not JSON"]);
    assert!(!done.stderr.contains(CARD));

    let table = lake.table("orders");
    let errors = lake.table("orders_errors");
    assert_eq!(table.columns(), "e:string");
    assert_eq!(
        table.rows("e kafka_rescued").await,
        ["trade|null", "null|null", "null|null", r#"null|{"":[{"n":1}]}"#, r#"null|{"/payload":{}}"#, "null|null"]
    );
    assert_eq!(
        errors.rows("kafka_offset kafka_key kafka_value kafka_headers").await,
        ["4|null|null|[]", "5|null|null|[]", "6|null|null|[]"]
    );
    assert!(!errors.rows("error_cause").await.concat().contains(CARD));
}

#[tokio::test]
async fn a_drop_that_cannot_apply_is_refused_and_its_remedy_works() {
    let lake = Lake::new().await;
    let mut log = Log::new("orders");
    lake.add_values(&mut log, [format!(r#"{{"id": 1, "user": {{"card": "{CARD}"}}}}"#)]).await;
    let renames = "format = 'json'\nrename = { user = 'buyer', 'user.card' = 'pan' }";
    lake.try_mirror(&rules("drop = 'user.card'"), &[]).await.exited(2, &["user.card", "format raw"]);
    for stale in ["user.card", "buyer.card", "user.pan"] {
        lake.try_mirror(&rules(&format!("{renames}\ndrop = '{stale}'")), &[]).await.exited(2, &["drop buyer.pan"]);
    }
    assert!(lake.table_if_any("orders").is_none());
    lake.mirror(&rules(&format!("{renames}\ndrop = 'buyer.pan'")), &[]).await;
    assert_eq!(lake.table("orders").rows("id kafka_rescued").await, [r#"1|{"/buyer":{}}"#]);
}

#[tokio::test]
async fn a_drop_that_has_matched_nothing_is_reported() {
    let lake = Lake::new().await;
    let mut log = Log::new("orders");
    lake.add_values(&mut log, [r#"{"card": 1, "pin": 2}"#]).await;
    let done = lake.try_mirror(&rules("format = 'json'\ndrop = ['crad', 'pin']"), &[]).await.succeeded();
    assert_mentions(&done.stderr, &["drop has not matched crad"]);
    assert_eq!(done.json()["tables"][0]["unmatched_drops"], serde_json::json!(["crad"]));
}

#[tokio::test]
async fn a_drop_reaches_into_a_payload_only_if_that_is_kafka_connect_s() {
    let lake = Lake::new().await;
    let mut log = Log::new("orders");
    let records =
        [r#"{"id": 1, "schema": "v1", "payload": {"id": 2}}"#, r#"{"schema": null, "payload": "{\"id\": 3}"}"#];
    lake.add_values(&mut log, records).await;
    lake.mirror(&rules("format = 'json'\ndrop = 'id'"), &[]).await;
    assert_eq!(lake.table("orders").rows("payload").await, ["{id: 2}"]);
    lake.table("orders_errors").assert_offsets([1]).await;
}
