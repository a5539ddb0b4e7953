//! Tests records that Confluent's serializers produce, with their schemas in a real registry.

use serde_json::{Value, json};

use super::{
    apicurio::{self, add_serialized},
    fixture::{MirrorFixture, Table},
};
use crate::support::kafka::log::Log;

/// Serializes each request's records, and mirrors them in a separate run.
async fn mirrored(format: &str, requests: impl IntoIterator<Item = Value>) -> (MirrorFixture, Table) {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    let url = apicurio::url();
    for request in requests {
        add_serialized(&fixture, &mut log, &url, request).await;
        assert_eq!(fixture.mirror("", &["orders", "--format", format, "--registry", &url]).await["bad_records"], 0);
    }
    let table = fixture.table("orders");
    (fixture, table)
}

fn record(name: &str, fields: &[(&str, Value)]) -> Value {
    let fields: Vec<Value> = fields.iter().map(|(name, kind)| json!({ "name": name, "type": kind })).collect();
    json!({ "type": "record", "name": name, "fields": fields })
}

#[tokio::test]
#[ignore = "needs a schema registry: run make test"]
async fn two_versions_of_an_avro_schema_share_one_table() {
    let old = record(
        "shop.Sale",
        &[
            ("id", json!("int")),
            ("price", json!({ "type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2 })),
            ("at", json!({ "type": "long", "logicalType": "timestamp-micros" })),
            ("day", json!({ "type": "int", "logicalType": "date" })),
            ("tags", json!({ "type": "array", "items": "string" })),
        ],
    );
    let new = record("shop.Sale", &[("id", json!("long")), ("note", json!(["null", "string"]))]);
    let sale = json!({ "id": 1, "price": -12.34, "at": 1_790_000_000_000_001i64, "day": 1, "tags": ["Zoë"] });
    let requests = [
        json!([{ "avro": old, "records": [sale] }]),
        json!([{ "avro": new, "records": [{ "id": i64::MAX, "note": "x" }, { "id": 0, "note": null }] }]),
    ];
    let (_lake, table) = mirrored("avro", requests).await;
    let rows = [
        "1|-12.34|2026-09-21T14:13:20.000001Z|1970-01-02|null|null",
        "9223372036854775807|null|null|null|x|null",
        "0|null|null|null|null|null",
    ];
    assert_eq!(table.rows("id price at day note kafka_rescued").await, rows);
    assert_eq!(table.rows("tags").await, ["[Zoë]", "null", "null"]);
}

#[tokio::test]
#[ignore = "needs a schema registry: run make test"]
async fn avro_events_with_the_same_short_name_get_separate_columns() {
    let names = ["orders.Created", "refunds.Created"];
    let schema = names.map(|name| record(name, &[("id", json!("int"))]));
    let records = names.map(|name| json!({ "-type": name, "id": 1 }));
    let (_lake, table) = mirrored("avro", [json!([{ "avro": schema, "records": records }])]).await;
    assert_eq!(table.rows("orders__Created refunds__Created").await, ["{id: 1}|null", "null|{id: 1}"]);
}

#[tokio::test]
#[ignore = "needs a schema registry: run make test"]
async fn protobuf_decodes_with_registered_and_built_in_imports() {
    let files = json!({
        "buyer.proto": "syntax = 'proto2'; package shop; message Buyer { optional string name = 1 [default = 'x']; }",
        "sale.proto": r#"syntax = "proto3"; package shop;
            import "buyer.proto"; import "confluent/meta.proto"; import "confluent/type/decimal.proto";
            import "google/protobuf/timestamp.proto"; import "google/protobuf/wrappers.proto";
            import "google/type/date.proto"; import "google/type/money.proto";
            message Sale {
              option (confluent.message_meta) = { doc: "A sale" };
              enum State { NEW = 0; PAID = 1; }
              uint64 id = 1; Buyer buyer = 2; google.protobuf.Timestamp at = 3; google.protobuf.Int32Value tip = 4;
              google.type.Date day = 5; google.type.Money total = 6; map<int32, State> states = 7;
              confluent.type.Decimal price = 8 [(confluent.field_meta) = { params: [{ key: "scale", value: "2" }] }];
              oneof payment { string card = 9; bool cash = 10; }
              optional int32 coupon = 11;
            }"#,
    });
    let sale = json!({
        "id": u64::MAX.to_string(), "buyer": {}, "at": "2026-09-21T14:13:20.5Z", "tip": 0,
        "day": { "year": 2026, "month": 9, "day": 21 }, "total": { "currencyCode": "EUR", "units": 3 },
        "states": { "-1": "PAID" }, "price": { "value": "BNI=", "precision": 4, "scale": 2 }, "cash": false, "coupon": 0,
    });
    let request = json!([{ "files": files, "message": "shop.Sale", "records": [sale, {}] }]);
    let (_lake, table) = mirrored("protobuf", [request]).await;
    let rows = [
        "18446744073709551615|{name: null}|2026-09-21T14:13:20.500Z|0|{year: 2026, month: 9, day: 21}|\
         {currency_code: EUR, units: 3, nanos: 0}|{-1: PAID}|12.34|null|false|0|null",
        "0|null|null|null|null|null|{}|null|null|null|null|null",
    ];
    assert_eq!(table.rows("id buyer at tip day total states price card cash coupon kafka_rescued").await, rows);
}

#[tokio::test]
#[ignore = "needs a schema registry: run make test"]
async fn protobuf_of_each_edition_decodes() {
    let item = |edition: &str| {
        let schema = format!(
            r#"edition = "{edition}"; import "google/protobuf/cpp_features.proto";
            option features.message_encoding = DELIMITED;
            enum State {{ option features.enum_type = CLOSED; PAID = 1; }}
            message Order {{
              message Line {{ int32 count = 1 [features.field_presence = IMPLICIT]; }}
              int32 explicit = 1 [default = 5];
              int32 implicit = 2 [features.field_presence = IMPLICIT];
              Line delimited = 3;
              Line prefixed = 4 [features.message_encoding = LENGTH_PREFIXED];
              State state = 5;
              map<string, Line> lines = 6;
              string note = 7 [features.(pb.cpp).string_type = VIEW];
            }}"#
        );
        let order = json!({
            "explicit": 0, "delimited": {}, "prefixed": { "count": 2 }, "state": "PAID", "lines": { "a": { "count": 3 } },
        });
        json!({ "files": { "order.proto": schema }, "message": "Order", "records": [order, {}] })
    };
    let (_lake, table) = mirrored("protobuf", [json!(["2023", "2024"].map(item))]).await;
    let rows = ["0|0|{count: 0}|{count: 2}|PAID|{a: {count: 3}}", "null|0|null|null|null|{}"];
    assert_eq!(table.rows("explicit implicit delimited prefixed state lines").await, rows.repeat(2));
}

#[tokio::test]
#[ignore = "needs a schema registry: run make test"]
async fn a_protobuf_type_that_is_nested_after_a_map_is_found() {
    let schema = "syntax = 'proto3';
        message Ping {}
        message Outer {
          map<string, string> labels = 1;
          message First { int32 first = 1; }
          map<string, int32> counts = 2;
          message Second { int32 second = 1; }
        }";
    let item = |message, record| json!({ "files": { "outer.proto": schema }, "message": message, "records": [record] });
    let request = json!([
        item("Outer.First", json!({ "first": 1 })),
        item("Outer.Second", json!({ "second": 2 })),
        item("Outer", json!({ "labels": { "a": "b" } })),
    ]);
    let (_lake, table) = mirrored("protobuf", [request]).await;
    assert_eq!(table.rows("first second labels").await, ["1|null|null", "null|2|null", "null|null|{a: b}"]);
}

#[tokio::test]
#[ignore = "needs a schema registry: run make test"]
async fn protobuf_fields_whose_names_differ_only_in_case_or_underscores_are_kept() {
    let schema =
        "syntax = 'proto3'; message Trade { string e = 1; int64 E = 2; int32 trade_id = 3; int32 tradeid = 4; }";
    let trade = json!({ "e": "trade", "E": 1, "trade_id": 2, "tradeid": 3 });
    let request = json!([{ "files": { "trade.proto": schema }, "message": "Trade", "records": [trade] }]);
    let (_lake, table) = mirrored("protobuf", [request]).await;
    assert_eq!(table.rows("e trade_id tradeid kafka_rescued").await, [r#"trade|2|3|{"/E":1}"#]);
}

#[tokio::test]
#[ignore = "needs a schema registry: run make test"]
async fn a_schema_id_can_be_in_a_header() {
    let files = json!({ "id.proto": "syntax = 'proto3'; message Ping {} message Order { int32 id = 1; }" });
    let request = json!([
        { "files": files, "message": "Order", "records": [{ "id": 7 }, {}], "id_in_header": "number" },
        { "avro": record("Order", &[("id", json!("int"))]), "records": [{ "id": 8 }], "id_in_header": "number" },
    ]);
    let (_lake, table) = mirrored("protobuf", [request]).await;
    assert_eq!(table.rows("id").await, ["7", "0", "8"]);
}
