//! Tests the JSON format: inferred and declared columns, the settings in `[[tables]]`, and bad records.

use super::fixture::{MirrorFixture, hex};
use crate::support::{expect::assert_mentions, kafka::log::Log};

const JSON: &[&str] = &["orders", "--format", "json"];

#[tokio::test]
async fn new_fields_add_columns_and_a_bad_record_adds_none() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    let first = [
        r#"{"id": 1, "price": 10, "tags": [], "note": null, "user": {"name": "Zo\u00eb"}}"#,
        r#"{"ID": 2, "price": 10.5, "tags": ["a", null], "items": [{"n": 1}, {"sku": "x"}]}"#,
        "tombstone",
    ];
    fixture.add_values(&mut log, first).await;
    fixture.mirror("", JSON).await;
    assert_eq!(fixture.table("orders_errors").total("records"), 0);
    let bad = [r#"{"ghost": 1"#, r#"{"ghost": 100"#, "junk"].map(String::from);
    let deep = format!("{}1{}", r#"{"ghost":"#.repeat(100_000), "}".repeat(100_000));
    let good = r#"{"id": 3, "user": {"name": {"first": 7}}, "big": 123456789012345678901234567890}"#;
    fixture.add_values(&mut log, bad.clone().into_iter().chain([deep, good.into()])).await;
    let outcome =
        fixture.try_mirror("", JSON).await.exited(1, &["kafka.orders_errors", "2  it is not JSON", "1  it is nested"]);
    let totals = outcome.json()["tables"][0].take();
    assert_eq!([&totals["bad_records"], &totals["bad_record_causes"][0]["records"]], [4, 2]);

    let table = fixture.table("orders");
    let columns = "big:decimal(38,0) id:long items.element.n:long items.element.sku:string price:double \
                   tags.element:string user.name:string";
    assert_eq!(table.columns(), columns);
    let rows = [
        "1|10.0|[]|null|null",
        "2|10.5|[a, null]|[{n: 1, sku: null}, {n: null, sku: x}]|null",
        "null|null|null|null|null",
        "3|null|null|null|123456789012345678901234567890",
    ];
    assert_eq!(table.rows("id price tags items big").await, rows);
    assert_eq!(table.rows("user").await, ["{name: Zoë}", "null", "null", r#"{name: {"first":7}}"#]);
    let expected: Vec<String> = (0..3).map(|at| format!("{}|decode|{}", at + 3, hex(&bad[at]))).collect();
    assert_eq!(fixture.table("orders_errors").rows("kafka_offset error_stage kafka_value").await[..3], expected);
}

#[tokio::test]
async fn schema_rename_drop_filter_and_event_time_apply_together() {
    let rules = r#"
        [[tables]]
        name = "판매.주문"
        topics = ["orders.*"]
        format = "json"
        schema = { count = "int", price = "decimal(5, 2)", attrs = "map<string,long>", blob = "json", day = "date" }
        rename = { qty = "count", ts = "at" }
        drop = ["items.card", "kafka_headers", "internal"]
        filter = "internal is null and count > 0"
        event_time = "at"
        event_time_unit = "s"
        partition_by = ["month(at)", "bucket(4, 고객)"]"#;
    let fixture = MirrorFixture::new().await;
    let mut eu = Log::new("orders.eu");
    let mut us = Log::new("orders.us");
    let values = [
        r#"{"qty": 1, "ts": 86400.5, "price": 1.5, "attrs": {"a": 1}, "blob": {"a": [1.0]}, "day": "2026-01-02"}"#,
        r#"{"qty": 0, "ts": 0}"#,
        r#"{"qty": 1, "internal": true}"#,
        r#"{"qty": "many"}"#,
        r#"{"qty": 1, "price": 1.505}"#,
    ];
    fixture.add_values(&mut eu, values).await;
    let totals = fixture.mirror(rules, &[]).await;
    assert_eq!(["rows", "filtered_rows", "bad_records"].map(|count| totals[count].as_u64().unwrap()), [2, 2, 1]);
    assert_eq!(fixture.table("주문").partitioning(), ["month(at)"]);
    let wider =
        r#"{"qty": 5000000000, "ts": "2026-01-01T09:00:00+09:00", "고객": "k", "items": [{"card": 1, "n": 2}]}"#;
    fixture.add_values(&mut us, [wider]).await;
    fixture.mirror(rules, &[]).await;

    let table = fixture.table("주문");
    let columns = "at:timestamptz attrs.key:string attrs.value:long blob:string count:long day:date \
                   items.element.n:long price:decimal(5,2) 고객:string";
    assert_eq!(
        (table.columns(), table.partitioning()),
        (columns.into(), vec!["month(at)".into(), "bucket[4](고객)".into()])
    );
    let rows = [
        r#"orders.eu|1|1970-01-02T00:00:00.500Z|1.50|{a: 1}|{"a":[1.0]}|2026-01-02"#,
        "orders.eu|1|null|null|null|null|null",
        "orders.us|5000000000|2026-01-01T00:00:00Z|null|null|null|null",
    ];
    assert_eq!(table.rows("kafka_topic count at price attrs blob day").await, rows);
    assert!(table.0.current_schema().field_by_name("kafka_headers").is_none());
}

#[tokio::test]
async fn renaming_an_existing_column_keeps_its_values() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    let rules = |more: &str| format!("[[tables]]\ntopics = 'orders'\nformat = 'json'\n{more}");
    fixture.add_values(&mut log, [r#"{"qty": 1}"#]).await;
    fixture.mirror(&rules(""), &[]).await;
    fixture.add_values(&mut log, [r#"{"qty": 2}"#]).await;
    fixture.mirror(&rules("rename.qty = 'count'"), &[]).await;
    assert_eq!(
        (fixture.table("orders").columns(), fixture.table("orders").rows("count").await.join(" ")),
        ("count:long".into(), "1 2".into())
    );
}

#[tokio::test]
async fn a_field_that_conflicts_with_the_partitioning_is_rescued() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    let rules = |more: &str| format!("[[tables]]\ntopics = 'orders'\nformat = 'json'\n{more}");
    let good = r#"{"country": "DE", "at": "2026-01-01T00:00:00Z", "at_day": 1}"#;
    fixture.add_values(&mut log, [r#"{"country": {"a": 1}}"#, r#"{"at_by_day": 1}"#, good]).await;
    for (rule, words) in
        [("schema.id = 'uuid'\npartition_by = 'id'", "bucket"), ("partition_by = 'truncate(2, kafka_key)'", "binary")]
    {
        fixture.try_mirror(&rules(rule), &[]).await.exited(2, &["partition_by cannot use", words]);
    }
    let outcome =
        fixture.try_mirror(&rules("partition_by = ['day(at)', 'Country', 'bucket(2, kafka_key)', 'twon']"), &[]).await;
    assert_mentions(&outcome.succeeded().stderr, &["no record has had twon"]);
    assert_eq!(fixture.table("orders").partitioning(), ["day(at)", "identity(country)", "bucket[2](kafka_key)"]);
    let rescued = [r#"{"/country":{"a":1}}"#, r#"{"/at_by_day":1}"#, "null"];
    assert_eq!(fixture.table("orders").rows("kafka_rescued").await, rescued);
    let misspelt = fixture.try_mirror(&rules("name = 'none'\nfilter = 'prise > 0'"), &[]).await;
    assert_mentions(&misspelt.succeeded().stderr, &["left out every record"]);
}

#[tokio::test]
async fn column_bounds_cover_long_strings_and_decimals_and_are_omitted_for_doubles() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    let long = "é".repeat(40);
    fixture
        .add_values(&mut log, [format!(r#"{{"s": "{long}", "d": -1.5, "f": 0.5}}"#), r#"{"s": "a", "d": 300}"#.into()])
        .await;
    fixture.mirror("[[tables]]\ntopics = 'orders'\nformat = 'json'\nschema.d = 'decimal(9,2)'", &[]).await;
    let table = fixture.table("orders");
    let manifest = iceberg::spec::Manifest::parse_avro(&std::fs::read(&table.files("-m0.avro")[0]).unwrap()).unwrap();
    let file = manifest.entries()[0].data_file();
    let bounds = |name| {
        let id = table.0.current_schema().field_id_by_name(name).unwrap();
        [file.lower_bounds(), file.upper_bounds()].map(|bounds| bounds.get(&id).map(|bound| bound.to_human_string()))
    };
    assert_eq!([bounds("d"), bounds("f")], [[Some("-1.50".into()), Some("300.00".into())], [None, None]]);
    assert!(bounds("s")[0] == Some("a".into()) && bounds("s")[1] > Some(long));
}

#[tokio::test]
async fn on_error_stop_halts_at_the_bad_record_and_keeps_the_earlier_rows() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    fixture.add_values(&mut log, ["{}", "{}", "junk", "{}"]).await;
    let stop = [JSON, &["--on-error", "stop"]].concat();
    fixture.try_mirror("", &stop).await.exited(1, &["orders-0", "stopped at offset 2", "not JSON"]);
    let mirror = fixture.start_mirror("", &stop).await;
    mirror.await_metric(r#"coldlog_mirror_failing{table="kafka.orders"}"#, 1.0).await;
    assert_eq!(mirror.metric(r#"coldlog_mirror_errors_total{table="kafka.orders",stage="decode"}"#).await, 1.0);
    mirror
        .node
        .status_when("the problem", |cluster| cluster.problems.iter().any(|problem| problem.contains("offset 2")))
        .await;
    mirror.stop().await;
    fixture.table("orders").assert_offsets(0..2).await;

    fixture.mirror("", JSON).await;
    fixture.table("orders").assert_offsets([0, 1, 3]).await;
    fixture.table("orders_errors").assert_offsets([2]).await;
}

#[tokio::test]
async fn an_invalid_rule_is_reported_with_its_line() {
    let fixture = MirrorFixture::new().await;
    for (rule, words) in [
        ("schema.a = 'integer'", "did you mean `int`"),
        ("filter = 'a = b'", "single quotes"),
        ("partition_by = 'bucket(0, a)'", "bucket or truncate"),
        ("drop = 'kafka_offset'", "so it cannot be dropped"),
        ("rename = { a = 'b', b = 'a' }", "both as an old name"),
        ("properties = { write.target-file-size-bytes = '1GB' }", "whole number"),
        ("schema.a = 'timestamptz(min)'", "ms"),
        ("drop = 'kafka_rescued'", "so it cannot be dropped"),
        ("name = 'a/b'", "NAMESPACE.TABLE"),
    ] {
        fixture.try_mirror(&format!("[[tables]]\ntopics = 'a'\n{rule}"), &[]).await.exited(2, &["line", words]);
    }
}
