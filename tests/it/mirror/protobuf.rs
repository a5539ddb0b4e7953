//! Tests Protobuf schemas that a real registry serves as text, which is the form that Confluent's registry always uses.

use std::collections::HashMap;

use prost::Message;
use serde_json::json;

use super::{
    apicurio::{register, register_protobuf, url, with_schema_id},
    fixture::MirrorFixture,
    registry::registry,
};
use crate::support::{expect::assert_mentions, kafka::log::Log};

/// Mirrors records that each begin with their message indexes, and returns these columns of each row.
async fn rows(schema: &str, bodies: &[&[u8]], columns: &str) -> Vec<String> {
    rows_by_id(&url(), register_protobuf(schema).await, bodies, columns).await
}

async fn rows_by_id(url: &str, id: u32, bodies: &[&[u8]], columns: &str) -> Vec<String> {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    fixture.add_values(&mut log, bodies.iter().map(|body| with_schema_id(id, body))).await;
    fixture.try_mirror("", &["orders", "--format", "protobuf", "--registry", url]).await.succeeded();
    fixture.table("orders").rows(columns).await
}

#[tokio::test]
#[ignore = "needs a schema registry: run make test"]
async fn the_imports_that_serializers_never_register_are_built_in() {
    let types = "calendar_period color date datetime dayofweek decimal expr fraction interval latlng localized_text \
                 money month phone_number postal_address quaternion timeofday";
    let imports: String = types.split(' ').map(|name| format!("import 'google/type/{name}.proto';")).collect();
    let schema = format!(
        r#"syntax = "proto3"; {imports}
        import "confluent/meta.proto"; import "confluent/types/decimal.proto"; import "confluent/type/variant.proto";
        message Order {{
          option (confluent.message_meta) = {{ doc: "An order" }};
          google.type.Date day = 1;
          confluent.type.Decimal price = 2 [(confluent.field_meta) = {{ params: [{{ key: "scale", value: "2" }}] }}];
          google.type.Month month = 3 [(unregistered.option) = true];
        }}"#
    );
    let body = [0, 0x0a, 7, 8, 0xea, 0x0f, 0x10, 9, 0x18, 21, 0x12, 6, 0x0a, 2, 4, 0xd2, 0x18, 2, 0x18, 12];
    assert_eq!(rows(&schema, &[&body], "day price month").await, ["{year: 2026, month: 9, day: 21}|12.34|DECEMBER"]);
}

#[tokio::test]
async fn field_presence_and_message_encoding_follow_the_editions_features() {
    let schema = r#"// edition = "2099";
        edition = "2023";
        package shop;
        option features.message_encoding = DELIMITED;
        enum State { option features.enum_type = CLOSED; PAID = 1; }
        message Line { int32 count = 1; }
        message Order {
          reserved old, older;
          extensions 100 to 200;
          int32 explicit = 1 [default = 5];
          int32 implicit = 2 [features.field_presence = IMPLICIT];
          Line delimited = 3;
          Line prefixed = 4 [features = { message_encoding: LENGTH_PREFIXED }];
          State state = 5;
          map<string, Line> lines = 6;
        }
        extend Order { int32 extra = 100; }"#;
    let full =
        [2, 2, 8, 0, 0x1b, 8, 1, 0x1c, 0x22, 2, 8, 2, 0x28, 1, 0x32, 7, 0x0a, 1, b'a', 0x12, 2, 8, 3, 0xa0, 6, 4];
    let expected = ["0|0|{count: 1}|{count: 2}|PAID|{a: {count: 3}}|4", "null|0|null|null|null|{}|null"];
    // Apicurio cannot parse the text of an edition.
    let registry = registry([("/schemas/ids/1", json!({ "schemaType": "PROTOBUF", "schema": schema }))]).await;
    assert_eq!(
        rows_by_id(&registry.url, 1, &[&full, &[2, 2]], "explicit implicit delimited prefixed state lines shop_extra")
            .await,
        expected
    );
}

#[tokio::test]
#[ignore = "needs a schema registry: run make test"]
async fn message_indexes_count_explicitly_declared_map_entries() {
    let schema = r#"syntax = "proto3";
        message Outer {
          repeated LabelsEntry labels = 1;
          map<string, int32> counts = 2;
          message LabelsEntry { option map_entry = true; string key = 1; string value = 2; }
          message First { int32 first = 1; }
          message Second { int32 second = 1; }
        }"#;
    let outer = [0, 0x0a, 6, 0x0a, 1, b'a', 0x12, 1, b'b'];
    let found = rows(schema, &[&[4, 0, 2, 8, 1], &[4, 0, 4, 8, 2], &outer], "first second labels").await;
    assert_eq!(found, ["1|null|null", "null|2|null", "null|null|{a: b}"]);
}

#[tokio::test]
#[ignore = "needs a schema registry: run make test"]
async fn nanoseconds_an_empty_message_and_an_unknown_field_are_rescued() {
    let schema = r#"syntax = "proto3"; import "google/protobuf/timestamp.proto"; import "google/protobuf/empty.proto";
        message Order { google.protobuf.Timestamp at = 1; google.protobuf.Empty cancelled = 2; }"#;
    let found = rows(schema, &[&[0, 0x0a, 4, 8, 1, 0x10, 7], &[0, 0x12, 0], &[0, 0x18, 1]], "at kafka_rescued").await;
    assert_eq!(
        found,
        [
            r#"1970-01-01T00:00:01Z|{"/at":{"seconds":1,"nanos":7}}"#,
            r#"null|{"/cancelled":{}}"#,
            r##"null|{"/#3":"GAE="}"##
        ]
    );
}

#[derive(Clone, PartialEq, Message)]
struct Order {
    #[prost(uint64, tag = 1)]
    id: u64,
    #[prost(message, tag = 2)]
    at: Option<Pair>,
    #[prost(message, repeated, tag = 3)]
    totals: Vec<Pair>,
    #[prost(map = "string, int32", tag = 4)]
    current_states: HashMap<String, i32>,
    #[prost(message, tag = 7)]
    tip: Option<Pair>,
}

#[derive(Clone, PartialEq, Message)]
struct Pair {
    #[prost(int64, tag = 1)]
    first: i64,
    #[prost(int32, tag = 2)]
    second: i32,
}

#[tokio::test]
#[ignore = "needs a schema registry: run make test"]
async fn protobuf_follows_imports_and_message_indexes() {
    let schema = r#"syntax = "proto3";
        import "money.proto"; import "google/protobuf/timestamp.proto"; import "google/protobuf/wrappers.proto";
        enum State { NEW = 0; PAID = 1; }
        message Ping { int64 pings = 1; }
        message Outer {
          map<string, string> labels = 1;
          message Order {
            uint64 id = 1; google.protobuf.Timestamp at = 2; repeated Money totals = 3; map<string, State> states = 4;
            string note = 5; optional string coupon = 6; google.protobuf.Int64Value tip = 7; Order parent = 8;
          }
        }"#;
    let reference = json!([{ "name": "money.proto", "subject": "money", "version": 1 }]);
    let money = "syntax = 'proto3'; message Money { int64 units = 1; int32 cents = 2; }";
    register("money", json!({ "schemaType": "PROTOBUF", "schema": money })).await;
    let id = register("outer", json!({ "schemaType": "PROTOBUF", "schema": schema, "references": reference })).await;
    let pair = |first, second| Pair { first, second };
    let order = Order {
        id: u64::MAX,
        at: Some(pair(1, 5000)),
        totals: vec![pair(2, 0)],
        current_states: [("a".into(), 1), ("b".into(), 9)].into(),
        tip: Some(pair(3, 0)),
    };
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    let bodies = [[&[4, 2, 0], &order.encode_to_vec()[..]].concat(), vec![0, 8, 7], vec![2, 8], vec![0, 8]];
    fixture.add_values(&mut log, bodies.map(|body| with_schema_id(id, &body))).await;
    fixture.mirror("", &["orders", "--format", "protobuf", "--registry", &url()]).await;

    let rows = [
        "18446744073709551615|1970-01-01T00:00:01.000005Z|[{units: 2, cents: 0}]|{a: PAID, b: 9}||null|3|null|null",
        "null|null|null|null|null|null|null|null|7",
    ];
    assert_eq!(fixture.table("orders").rows("id at totals states note coupon tip parent pings").await, rows);
    fixture.table("orders_errors").assert_offsets([2, 3]).await;
}

#[tokio::test]
#[ignore = "needs a schema registry: run make test"]
async fn a_wrapper_or_decimal_with_data_that_its_column_cannot_hold_is_rescued() {
    let schema = r#"syntax = "proto3"; import "google/protobuf/wrappers.proto"; import "confluent/type/decimal.proto";
        message Order { google.protobuf.Int32Value tip = 1; confluent.type.Decimal price = 2; }"#;
    let bodies: [&[u8]; 3] = [
        &[0, 0x0a, 4, 8, 1, 0x10, 2],
        &[0, 0x12, 5, 0x0a, 1, 12, 0x10, 1],
        &[&[0, 0x12, 14, 0x0a, 1, 12, 0x18][..], &[0xff; 9], &[1]].concat(),
    ];
    let rescued = [
        r##"null|{"/tip":{"value":1,"#2":"EAI="}}"##,
        r#"12|{"/price":{"value":"DA==","precision":1,"scale":0}}"#,
        r#"120|{"/price":{"value":"DA==","precision":0,"scale":-1}}"#,
    ];
    assert_eq!(rows(schema, &bodies, "price kafka_rescued").await, rescued);
}

#[tokio::test]
#[ignore = "needs a schema registry: run make test"]
async fn an_unknown_field_that_may_contain_a_dropped_field_makes_the_record_bad_until_it_is_dropped_too() {
    let schema = "syntax = 'proto3';
        message Order { repeated User users = 1; }
        message User { string card = 1; Address address = 2; }
        message Address { string city = 1; }";
    let id = register_protobuf(schema).await;
    let records = [
        &b"\x00\x0a\x0c\x0a\x044111\x4a\x044111"[..],
        b"\x00\x0a\x0a\x0a\x044111\x12\x02\x18\x01",
        b"\x00\x42\x044111",
    ];
    let rules = |drops: &str| {
        format!("[[tables]]\ntopics = 'orders'\nformat = 'protobuf'\nrename.users = 'buyers'\ndrop = [{drops}]")
    };
    let mirrored = async |drops: &str| {
        let fixture = MirrorFixture::new().await;
        fixture.add_values(&mut Log::new("orders"), records.map(|record| with_schema_id(id, record))).await;
        fixture.mirror(&rules(drops), &["--registry", &url()]).await;
        fixture
    };
    let unaffected_field = r##"{"/buyers/0/address/#3":"GAE="}"##;

    let fixture = mirrored("'buyers.card'").await;
    assert_eq!(fixture.table("orders").rows("kafka_offset kafka_rescued").await, [format!("1|{unaffected_field}")]);
    let errors = fixture.table("orders_errors");
    assert_eq!(errors.rows("kafka_offset kafka_value").await, ["0|null", "2|null"]);
    let causes = errors.rows("error_cause").await;
    assert_mentions(&causes[0], &["buyers.card", "add 'buyers.#9' to `drop`"]);
    assert_mentions(&causes[1], &["add '#8' to `drop`"]);

    fixture.node(&rules("'buyers.card', 'buyers.#9', '#8'")).run(&["retry", "--registry", &url()]).await.succeeded();
    assert_eq!(fixture.table("orders").rows("kafka_rescued").await, ["null", unaffected_field, "null"]);
    // The `kafka_` columns are not message fields, so dropping one does not make a record with unknown fields bad.
    let fixture = mirrored("'kafka_headers'").await;
    assert_eq!(fixture.table("orders").total("records"), 3);

    let with_empty_archive = MirrorFixture { dir: fixture.dir, ..MirrorFixture::new().await };
    let rebuild = async |drops: &str| {
        let node = with_empty_archive.node(&rules(&format!("'kafka_headers', 'buyers.card'{drops}")));
        node.run(&["rebuild", "--registry", &url()]).await
    };
    rebuild("").await.exited(1, &["the dropped path buyers.card may match"]);
    rebuild(", 'buyers.#9', '#8'").await.succeeded();
    assert_eq!(with_empty_archive.table("orders").rows("kafka_rescued").await, ["null", unaffected_field, "null"]);
}
