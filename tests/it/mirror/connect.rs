//! JSON as Kafka Connect's converter writes it, with its schema.

use serde_json::{Value, json};

use super::lake::Lake;
use crate::support::kafka::log::Log;

fn rules(more: &str) -> String {
    format!("[[tables]]\ntopics = 'orders'\nformat = 'json'\n{more}")
}

/// The converter writes the schema first.
fn envelope(payload: Value) -> String {
    let decimal = "org.apache.kafka.connect.data.Decimal";
    let fields = json!([
        { "field": "price", "type": "bytes", "name": decimal, "parameters": { "scale": "2" } },
        { "field": "at", "type": "int64", "name": "io.debezium.time.NanoTimestamp" },
        { "field": "stock", "type": "map", "keys": { "type": "int32" }, "values": { "type": "string" } },
        { "field": "card", "type": "string" },
    ]);
    format!(r#"{{"schema":{},"payload":{payload}}}"#, json!({ "type": "struct", "fields": fields }))
}

#[tokio::test]
async fn an_envelope_is_unwrapped_and_typed_and_other_records_with_its_names_are_not() {
    let lake = Lake::new().await;
    let mut log = Log::new("orders");
    let records = [
        envelope(json!({ "price": "BNI=", "at": 1500, "stock": [[7, "a"]], "card": 1, "more": 2 })),
        r#"{"schema":null,"payload":{"note":"x"}}"#.into(),
        r#"{"schema":{"version":2},"payload":{"a":1}}"#.into(),
        r#"{"schema":null,"payload":{"a":2},"note":"y"}"#.into(),
    ];
    lake.add_values(&mut log, records).await;
    lake.mirror(&rules(""), &[]).await;
    let rows = [
        r#"12.34|1970-01-01T00:00:00.000001|[{key: 7, value: a}]|null|null|{"/at":1500,"/card":1,"/more":2}"#,
        "null|null|null|x|null|null",
        "null|null|null|null|{a: 1}|null",
        "null|null|null|y|{a: 2}|null",
    ];
    assert_eq!(lake.table("orders").rows("price at stock note payload kafka_rescued").await, rows);
}

#[tokio::test]
async fn a_path_through_the_envelope_is_refused_before_a_dropped_field_is_written() {
    let lake = Lake::new().await;
    let mut log = Log::new("orders");
    lake.add_values(&mut log, [envelope(json!({ "price": "BNI=", "card": "1" }))]).await;
    lake.try_mirror(&rules("drop = 'payload.card'"), &[]).await.exited(2, &["payload.card", "leave out `payload.`"]);
    lake.mirror(&rules("drop = 'card'"), &[]).await;
    assert_eq!(lake.table("orders").rows("price card").await, ["12.34|null"]);
}

#[tokio::test]
async fn a_table_that_has_whole_envelopes_from_the_first_release_goes_on_that_way() {
    let lake = Lake::new().await;
    let mut log = Log::new("orders");
    lake.add_values(&mut log, [r#"{"payload":{"price":"AQ=="}}"#]).await;
    lake.mirror(&rules(""), &[]).await;
    lake.alter("orders", |table| table.remove_properties(&["coldlog.connect-envelope".into()]));
    lake.add_values(&mut log, [envelope(json!({ "price": "BNI=", "card": "1" }))]).await;
    lake.mirror(&rules("drop = ['payload.card', 'schema']"), &[]).await;
    assert_eq!(lake.table("orders").rows("payload").await, ["{price: AQ==}", "{price: BNI=}"]);
}
