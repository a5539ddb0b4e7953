//! Tests JSON records in the envelope of Kafka Connect's converter, which has a `schema` and a `payload`.

use serde_json::{Value, json};

use super::fixture::MirrorFixture;
use crate::support::kafka::log::Log;

fn rules(more: &str) -> String {
    format!("[[tables]]\ntopics = 'orders'\nformat = 'json'\n{more}")
}

/// Wraps a payload in an envelope. The schema comes first, as the converter writes it.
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
async fn an_envelope_is_unwrapped_and_typed_but_a_record_that_only_resembles_one_is_not() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    let records = [
        envelope(json!({ "price": "BNI=", "at": 1500, "stock": [[7, "a"]], "card": 1, "more": 2 })),
        r#"{"schema":null,"payload":{"note":"x"}}"#.into(),
        r#"{"schema":{"version":2},"payload":{"a":1}}"#.into(),
        r#"{"schema":null,"payload":{"a":2},"note":"y"}"#.into(),
    ];
    fixture.add_values(&mut log, records).await;
    fixture.mirror(&rules(""), &[]).await;
    let rows = [
        r#"12.34|1970-01-01T00:00:00.000001|[{key: 7, value: a}]|null|null|{"/at":1500,"/card":1,"/more":2}"#,
        "null|null|null|x|null|null",
        "null|null|null|null|{a: 1}|null",
        "null|null|null|y|{a: 2}|null",
    ];
    assert_eq!(fixture.table("orders").rows("price at stock note payload kafka_rescued").await, rows);
}

#[tokio::test]
async fn a_drop_path_that_starts_with_payload_is_refused_before_the_field_is_written() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    fixture.add_values(&mut log, [envelope(json!({ "price": "BNI=", "card": "1" }))]).await;
    fixture.try_mirror(&rules("drop = 'payload.card'"), &[]).await.exited(2, &["payload.card", "leave out `payload.`"]);
    fixture.mirror(&rules("drop = 'card'"), &[]).await;
    assert_eq!(fixture.table("orders").rows("price card").await, ["12.34|null"]);
}

#[tokio::test]
async fn a_table_from_the_first_release_keeps_storing_whole_envelopes() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    fixture.add_values(&mut log, [r#"{"payload":{"price":"AQ=="}}"#]).await;
    fixture.mirror(&rules(""), &[]).await;
    fixture.alter("orders", |table| table.remove_properties(&["coldlog.connect-envelope".into()]));
    fixture.add_values(&mut log, [envelope(json!({ "price": "BNI=", "card": "1" }))]).await;
    fixture.mirror(&rules("drop = ['payload.card', 'schema']"), &[]).await;
    assert_eq!(fixture.table("orders").rows("payload").await, ["{price: AQ==}", "{price: BNI=}"]);
}
