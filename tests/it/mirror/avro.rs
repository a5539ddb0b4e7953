//! Tests how Avro types and schema changes map to columns, with the schemas in a real registry.

use apache_avro::{Decimal, Schema, to_avro_datum, types::Value as Avro};
use serde_json::{Value, json};

use super::{
    apicurio::{register, register_avro, url, with_schema_id},
    fixture::MirrorFixture,
};
use crate::support::{expect::assert_mentions, kafka::log::Log};

fn record<const N: usize>(fields: [(&str, Avro); N]) -> Avro {
    Avro::Record(fields.map(|(name, value)| (name.into(), value)).into())
}

pub fn order_schema(fields: &[(&str, Value)]) -> String {
    let fields: Vec<Value> = fields.iter().map(|(name, kind)| json!({ "name": name, "type": kind })).collect();
    json!({ "type": "record", "name": "Order", "namespace": "shop", "fields": fields }).to_string()
}

/// Registers the schema, and encodes the value in Confluent's wire format.
async fn avro(schema: &str, value: Avro) -> Vec<u8> {
    with_schema_id(register_avro(schema).await, &to_avro_datum(&Schema::parse_str(schema).unwrap(), value).unwrap())
}

#[tokio::test]
#[ignore = "needs a schema registry: run make test"]
async fn avro_types_are_preserved_and_columns_widen_with_the_schema() {
    let decimal = |precision| json!({ "type": "bytes", "logicalType": "decimal", "precision": precision, "scale": 2 });
    let old = order_schema(&[
        ("id", json!("int")),
        ("weight", json!("float")),
        ("price", decimal(5)),
        ("at", json!({ "type": "long", "logicalType": "timestamp-millis" })),
        ("ref", json!({ "type": "string", "logicalType": "uuid" })),
        ("state", json!({ "type": "enum", "name": "State", "symbols": ["NEW", "PAID"] })),
        ("counts", json!({ "type": "map", "values": { "type": "array", "items": "long" } })),
        ("either", json!(["null", "string", "long"])),
        ("parent", json!(["null", "Order"])),
    ]);
    let new = order_schema(&[
        ("id", json!("long")),
        ("weight", json!("double")),
        ("price", decimal(20)),
        ("note", json!(["null", "string"])),
    ]);
    let order = |parent| {
        record([
            ("id", Avro::Int(-1)),
            ("weight", Avro::Float(0.5)),
            ("price", Avro::Decimal(Decimal::from((-150i16).to_be_bytes()))),
            ("at", Avro::TimestampMillis(1500)),
            ("ref", Avro::Uuid(uuid::Uuid::max())),
            ("state", Avro::Enum(1, "PAID".into())),
            ("counts", Avro::Map([("a".into(), Avro::Array(vec![Avro::Long(1), Avro::Long(2)]))].into())),
            ("either", Avro::Union(2, Avro::Long(7).into())),
            ("parent", parent),
        ])
    };
    let none = || Avro::Union(0, Avro::Null.into());
    let first = avro(&old, order(Avro::Union(1, order(none()).into()))).await;
    let second = avro(
        &new,
        record([
            ("id", Avro::Long(1 << 40)),
            ("weight", Avro::Double(0.1)),
            ("price", Avro::Decimal(Decimal::from([1]))),
            ("note", none()),
        ]),
    )
    .await;
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    let args = ["orders", "--format", "avro", "--registry", &url(), "--skip-bad-schemas"];
    let truncated = (0..first.len()).map(|length| first[..length].to_vec());
    fixture
        .add_values(
            &mut log,
            [first.clone(), second, with_schema_id(999_999, b""), [&first[..], b"!"].concat()]
                .into_iter()
                .chain(truncated),
        )
        .await;
    assert_eq!(fixture.mirror("", &args).await["bad_records"], first.len() + 2);

    let table = fixture.table("orders");
    let columns = "at:timestamptz counts.key:string counts.value.element:long either.long:long either.string:string id:long \
                   note:string parent:string price:decimal(20,2) ref:uuid state:string weight:double";
    assert_eq!(table.columns(), columns);
    let rows = [
        format!(
            "-1|0.5|-1.50|1970-01-01T00:00:01.500Z|{}|PAID|{{a: [1, 2]}}|{{string: null, long: 7}}",
            "f".repeat(32)
        ),
        "1099511627776|0.1|0.01|null|null|null|null|null".into(),
    ];
    assert_eq!(table.rows("id weight price at ref state counts either").await, rows);
    let parent: Value = serde_json::from_str(&table.rows("parent").await[0]).unwrap();
    assert_eq!(
        (&parent["price"], &parent["at"], &parent["parent"]),
        (&json!(-1.5), &json!("1970-01-01T00:00:01.5Z"), &Value::Null)
    );
    assert_mentions(
        &fixture.table("orders_errors").rows("error_cause").await[0],
        &["schema 999999", "does not have it"],
    );
}

#[tokio::test]
#[ignore = "needs a schema registry: run make test"]
async fn a_column_keeps_its_values_when_its_union_gains_a_type() {
    let schemas = [json!(["null", "int"]), json!(["null", "int", "string"])].map(|kind| order_schema(&[("id", kind)]));
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    let order = |version: usize, branch, value: Avro| {
        avro(&schemas[version], record([("id", Avro::Union(branch, value.into()))]))
    };
    fixture
        .add_values(
            &mut log,
            [order(0, 1, Avro::Int(1)).await, order(1, 1, Avro::Int(2)).await, order(1, 2, "x".into()).await],
        )
        .await;
    fixture.mirror("", &["orders", "--format", "avro", "--registry", &url()]).await;
    let rows = ["1|null", "2|null", r#"null|{"/id":{"string":"x"}}"#];
    assert_eq!(fixture.table("orders").rows("id kafka_rescued").await, rows);
}

#[tokio::test]
#[ignore = "needs a schema registry: run make test"]
async fn union_branches_with_the_same_short_name_get_separate_fields_and_drop_applies_to_each() {
    let created = |name| {
        let fields = json!([{ "name": "id", "type": "int" }, { "name": "card", "type": "string" }, { "name": "note", "type": "int" }]);
        json!({ "type": "record", "name": name, "fields": fields })
    };
    let schema = order_schema(&[
        ("event", json!([created("orders.Created"), created("refunds.Created"), created("orders.gift_note")])),
        ("attrs", json!({ "type": "map", "values": "int" })),
    ]);
    let order = |branch| {
        let event = record([("id", Avro::Int(1)), ("card", "4111".into()), ("note", Avro::Int(2))]);
        let attrs = Avro::Map([("pin".into(), Avro::Int(1)), ("n".into(), Avro::Int(2))].into());
        avro(&schema, record([("event", Avro::Union(branch, event.into())), ("attrs", attrs)]))
    };
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    fixture.add_values(&mut log, [order(0).await, order(1).await]).await;
    let rules =
        "[[tables]]\ntopics = 'orders'\nformat = 'avro'\ndrop = ['event.Created.card', 'event.note', 'attrs.pin']";
    fixture.mirror(rules, &["--registry", &url()]).await;
    let rows = [
        "{orders__Created: {id: 1}, refunds__Created: null, gift_note: null}|{n: 2}",
        "{orders__Created: null, refunds__Created: {id: 1}, gift_note: null}|{n: 2}",
    ];
    assert_eq!(fixture.table("orders").rows("event attrs").await, rows);
}

#[tokio::test]
#[ignore = "needs a schema registry: run make test"]
async fn avro_values_that_their_columns_cannot_hold_are_rescued_and_a_long_becomes_a_double() {
    let schemas = ["long", "double"].map(|price| {
        order_schema(&[
            ("price", json!(price)),
            ("at", json!({ "type": "long", "logicalType": "timestamp-nanos" })),
            ("ref", json!({ "type": "string", "logicalType": "uuid" })),
        ])
    });
    let ids = [register_avro(&schemas[0]).await, register_avro(&schemas[1]).await];
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    let second = [&0.5f64.to_le_bytes()[..], &[0, 0]].concat();
    fixture.add_values(&mut log, [with_schema_id(ids[0], &[20, 14, 2, b'x']), with_schema_id(ids[1], &second)]).await;
    fixture.mirror("", &["orders", "--format", "avro", "--registry", &url()]).await;
    let rows =
        [r#"10.0|1970-01-01T00:00:00Z|null|{"/at":7,"/ref":"x"}"#, r#"0.5|1970-01-01T00:00:00Z|null|{"/ref":""}"#];
    assert_eq!(fixture.table("orders").rows("price at ref kafka_rescued").await, rows);
}

#[tokio::test]
#[ignore = "needs a schema registry: run make test"]
async fn union_branches_stay_distinguishable_in_a_column_that_predates_the_union() {
    let state = json!({ "type": "enum", "name": "State", "symbols": ["NEW"] });
    let kinds = [[json!("string"), json!("long")], [json!(["string", "bytes", state]), json!(["long", "int"])]];
    let [old, new] = kinds.map(|[note, id]| order_schema(&[("note", note), ("id", id)]));
    let old = register_avro(&old).await;
    let new = register_avro(&new).await;
    let fixture = MirrorFixture::new().await;
    let records = [
        with_schema_id(old, b"\x06NEW\x02"),
        with_schema_id(new, b"\x00\x06NEW\x00\x02"),
        with_schema_id(new, b"\x02\x06NEW\x02\x02"),
        with_schema_id(new, b"\x04\x00\x00\x02"),
    ];
    fixture.add_values(&mut Log::new("orders"), records).await;
    fixture.mirror("", &["orders", "--format", "avro", "--registry", &url()]).await;
    let rows = [
        "NEW|1|null",
        "NEW|1|null",
        r#"NEW|1|{"/note":{"bytes":"TkVX"},"/id":{"int":1}}"#,
        r#"NEW|1|{"/note":{"State":"NEW"}}"#,
    ];
    assert_eq!(fixture.table("orders").rows("note id kafka_rescued").await, rows);
}

#[tokio::test]
#[ignore = "needs a schema registry: run make test"]
async fn a_null_record_differs_from_a_record_of_nulls() {
    let id = register_avro(&format!(r#"["null", {}]"#, order_schema(&[("id", json!(["null", "int"]))]))).await;
    let fixture = MirrorFixture::new().await;
    fixture.add_values(&mut Log::new("orders"), [with_schema_id(id, &[0]), with_schema_id(id, &[2, 0])]).await;
    fixture.mirror("", &["orders", "--format", "avro", "--registry", &url()]).await;
    assert_eq!(fixture.table("orders").rows("id kafka_rescued").await, [r#"null|{"":null}"#, "null|null"]);
}

/// Mirrors one record for each pair of an Avro type and an encoded value. Each record has the single field `x`. Returns
/// the columns `x` and `kafka_rescued` of each row.
async fn rows_of_one_field(records: &[(Value, &[u8])]) -> Vec<String> {
    let fixture = MirrorFixture::new().await;
    let mut values = Vec::new();
    for (kind, body) in records {
        values.push(with_schema_id(register_avro(&order_schema(&[("x", kind.clone())])).await, body));
    }
    fixture.add_values(&mut Log::new("orders"), values).await;
    assert_eq!(fixture.mirror("", &["orders", "--format", "avro", "--registry", &url()]).await["bad_records"], 0);
    fixture.table("orders").rows("x kafka_rescued").await
}

fn long(number: i64) -> Vec<u8> {
    to_avro_datum(&Schema::Long, number).unwrap()
}

#[tokio::test]
#[ignore = "needs a schema registry: run make test"]
async fn a_number_is_rescued_if_the_existing_column_type_would_change_its_value() {
    let in_float = rows_of_one_field(&[(json!("float"), &[0; 4]), (json!("long"), &long(123_456_790))]).await;
    assert_eq!(in_float, ["0.0|null", r#"123456790.0|{"/x":123456790}"#]);
    let in_long = rows_of_one_field(&[(json!("long"), &[0]), (json!("double"), &(-0f64).to_le_bytes())]).await;
    assert_eq!(in_long, ["0|null", r#"0|{"/x":-0.0}"#]);
}

#[tokio::test]
#[ignore = "needs a schema registry: run make test"]
async fn an_out_of_range_time_is_rescued_as_the_original_number() {
    for (name, counts) in
        [("timestamp-millis", [10i64.pow(15), 10i64.pow(18)]), ("time-micros", [86_400_000_000, 172_800_000_000])]
    {
        let kind = json!({ "type": "long", "logicalType": name });
        let rows = rows_of_one_field(&[(kind.clone(), &long(counts[0])), (kind, &long(counts[1]))]).await;
        assert_eq!(rows, counts.map(|count| format!(r#"null|{{"/x":{count}}}"#)));
    }
}

#[tokio::test]
#[ignore = "needs a schema registry: run make test"]
async fn a_uuid_in_a_nonstandard_form_is_rescued_as_written() {
    let uuid = json!({ "type": "string", "logicalType": "uuid" });
    let capitals = "F".repeat(32);
    let [usual, unusual] =
        [&uuid::Uuid::max().to_string(), &capitals].map(|text| to_avro_datum(&Schema::String, &**text).unwrap());
    let rows = rows_of_one_field(&[(uuid.clone(), &usual), (uuid, &unusual), (json!("string"), &unusual)]).await;
    let rescued = format!(r#"{{"/x":"{capitals}"}}"#);
    assert_eq!(rows, ["null", &rescued, &rescued].map(|rescued| format!("{}|{rescued}", "f".repeat(32))));
}

#[tokio::test]
#[ignore = "needs a schema registry: run make test"]
async fn a_recursive_type_stays_distinguishable_from_a_string() {
    let list = json!({ "type": "array", "items": "Order" });
    assert_eq!(rows_of_one_field(&[(list, &[2, 0, 0])]).await, [r#"[{"x":[]}]|null"#]);
    let after_text = rows_of_one_field(&[(json!("string"), b"\x02a"), (json!(["null", "Order"]), &[2, 0])]).await;
    assert_eq!(after_text, ["a|null", r#"{"x":null}|{"/x":{"x":null}}"#]);
}

#[tokio::test]
#[ignore = "needs a schema registry: run make test"]
async fn a_schema_can_refer_to_another() {
    register("cents", json!({ "schema": r#"{"type": "fixed", "name": "shop.Cents", "size": 2}"# })).await;
    let references = json!([{ "name": "shop.Cents", "subject": "cents", "version": 1 }]);
    let schema = order_schema(&[("total", json!("Cents"))]);
    let id = register("totals-value", json!({ "schema": schema, "references": references })).await;
    let fixture = MirrorFixture::new().await;
    fixture.add_values(&mut Log::new("orders"), [with_schema_id(id, &[0xab, 0xcd])]).await;
    fixture.mirror("", &["orders", "--format", "avro", "--registry", &url()]).await;
    assert_eq!(fixture.table("orders").rows("total").await, ["abcd"]);
}

#[tokio::test]
#[ignore = "needs a schema registry: run make test"]
async fn a_string_in_a_decimal_column_is_also_rescued_unless_the_column_is_declared_as_decimal() {
    let decimal = json!({ "type": "bytes", "logicalType": "decimal", "precision": 5, "scale": 2 });
    let old = order_schema(&[("price", decimal)]);
    let new = order_schema(&[("price", json!("string"))]);
    let mut records = vec![avro(&old, record([("price", Avro::Decimal(Decimal::from([1])))])).await];
    for text in ["1.5", "1.50"] {
        records.push(avro(&new, record([("price", Avro::String(text.into()))])).await);
    }
    let with_rescued_text = ["0.01|null", r#"1.50|{"/price":"1.5"}"#, r#"1.50|{"/price":"1.50"}"#];
    for (rule, rows) in
        [("", with_rescued_text), ("schema.price = 'decimal(5,2)'", ["0.01|null", "1.50|null", "1.50|null"])]
    {
        let fixture = MirrorFixture::new().await;
        fixture.add_values(&mut Log::new("orders"), records.clone()).await;
        fixture
            .mirror(&format!("[[tables]]\ntopics = 'orders'\nformat = 'avro'\n{rule}"), &["--registry", &url()])
            .await;
        assert_eq!(fixture.table("orders").rows("price kafka_rescued").await, rows);
    }
}

#[tokio::test]
#[ignore = "needs a schema registry: run make test"]
async fn a_null_differs_from_an_absent_field_in_a_record_with_a_json_schema() {
    let id = register(
        "json-value",
        json!({ "schemaType": "JSON", "schema": r##"{"$schema": "http://json-schema.org/draft-07/schema#"}"## }),
    )
    .await;
    let fixture = MirrorFixture::new().await;
    fixture
        .add_values(&mut Log::new("orders"), [&b"{}"[..], br#"{"a": null}"#].map(|json| with_schema_id(id, json)))
        .await;
    fixture.mirror("", &["orders", "--format", "avro", "--registry", &url()]).await;
    assert_eq!(fixture.table("orders").rows("kafka_nulls kafka_rescued").await, ["null|null", "[/a]|null"]);
}

#[tokio::test]
#[ignore = "needs a schema registry: run make test"]
async fn a_rebuild_reports_a_dropped_field_inside_a_union_of_a_kept_row_until_drop_names_the_branch() {
    let card = json!({ "type": "record", "name": "Card", "fields": [{ "name": "number", "type": "string" }] });
    let schema = order_schema(&[("pay", json!([card, "long"]))]);
    let order = record([("pay", Avro::Union(0, record([("number", Avro::String("4111".into()))]).into()))]);
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    fixture.add_values(&mut log, [avro(&schema, order).await]).await;
    let rules = |drops: &str| format!("[[tables]]\ntopics = 'orders'\nformat = 'avro'\ndrop = [{drops}]");
    fixture.mirror(&rules(""), &["--registry", &url()]).await;
    fixture.sidecar.trim(&log, 1).await.unwrap();
    let rebuild = async |drops: &str| fixture.node(&rules(drops)).run(&["rebuild", "--registry", &url()]).await;
    rebuild("'pay.number'").await.exited(1, &["pay.number", "inside a union"]);
    assert_mentions(&fixture.table("orders").rows("pay").await[0], &["4111"]);
    rebuild("'pay.number', 'pay.Card.number'").await.succeeded();
    assert!(!fixture.table("orders").rows("pay kafka_rescued").await[0].contains("4111"));
}

#[tokio::test]
#[ignore = "needs a schema registry: run make test"]
async fn numeric_union_branches_stay_distinguishable_in_a_column_that_predates_the_union() {
    let old = order_schema(&[("n", json!("int"))]);
    let new = order_schema(&[("n", json!(["int", "long"]))]);
    let mut records = vec![avro(&old, record([("n", Avro::Int(1))])).await];
    for (branch, number) in [(0, Avro::Int(5)), (1, Avro::Long(1 << 40)), (1, Avro::Long(5))] {
        records.push(avro(&new, record([("n", Avro::Union(branch, number.into()))])).await);
    }
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    for record in records {
        fixture.add_values(&mut log, [record]).await;
        fixture.mirror("", &["orders", "--format", "avro", "--registry", &url()]).await;
    }
    let rows = ["1|null", "5|null", r#"null|{"/n":{"long":1099511627776}}"#, r#"5|{"/n":{"long":5}}"#];
    assert_eq!(fixture.table("orders").rows("n kafka_rescued").await, rows);
}
