//! JSON: inferred and declared columns, a table's own rules, and bad records.

use super::lake::{Lake, hex};
use crate::support::{expect::assert_mentions, kafka::log::Log};

const JSON: &[&str] = &["orders", "--format", "json"];

#[tokio::test]
async fn new_fields_add_columns_and_a_bad_record_adds_none() {
    let lake = Lake::new().await;
    let mut log = Log::new("orders");
    let first = [
        r#"{"id": 1, "price": 10, "tags": [], "note": null, "user": {"name": "Zo\u00eb"}}"#,
        r#"{"ID": 2, "price": 10.5, "tags": ["a", null], "items": [{"n": 1}, {"sku": "x"}]}"#,
        "tombstone",
    ];
    lake.add_values(&mut log, first).await;
    lake.mirror("", JSON).await;
    assert_eq!(lake.table("orders_errors").total("records"), 0);
    let bad = [r#"{"ghost": 1"#, r#"{"ghost": 100"#, "junk"].map(String::from);
    let deep = format!("{}1{}", r#"{"ghost":"#.repeat(100_000), "}".repeat(100_000));
    let good = r#"{"id": 3, "user": {"name": {"first": 7}}, "big": 123456789012345678901234567890}"#;
    lake.add_values(&mut log, bad.clone().into_iter().chain([deep, good.into()])).await;
    let done =
        lake.try_mirror("", JSON).await.exited(1, &["kafka.orders_errors", "2  it is not JSON", "1  it is nested"]);
    let totals = done.json()["tables"][0].take();
    assert_eq!([&totals["bad_records"], &totals["bad_record_causes"][0]["records"]], [4, 2]);

    let table = lake.table("orders");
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
    assert_eq!(lake.table("orders_errors").rows("kafka_offset error_stage kafka_value").await[..3], expected);
}

#[tokio::test]
async fn a_table_declares_renames_drops_filters_and_takes_its_time_from_a_field() {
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
    let lake = Lake::new().await;
    let mut eu = Log::new("orders.eu");
    let mut us = Log::new("orders.us");
    let values = [
        r#"{"qty": 1, "ts": 86400.5, "price": 1.5, "attrs": {"a": 1}, "blob": {"a": [1.0]}, "day": "2026-01-02"}"#,
        r#"{"qty": 0, "ts": 0}"#,
        r#"{"qty": 1, "internal": true}"#,
        r#"{"qty": "many"}"#,
        r#"{"qty": 1, "price": 1.505}"#,
    ];
    lake.add_values(&mut eu, values).await;
    let totals = lake.mirror(rules, &[]).await;
    assert_eq!(["rows", "filtered_rows", "bad_records"].map(|count| totals[count].as_u64().unwrap()), [2, 2, 1]);
    assert_eq!(lake.table("주문").partitioning(), ["month(at)"]);
    let wider =
        r#"{"qty": 5000000000, "ts": "2026-01-01T09:00:00+09:00", "고객": "k", "items": [{"card": 1, "n": 2}]}"#;
    lake.add_values(&mut us, [wider]).await;
    lake.mirror(rules, &[]).await;

    let table = lake.table("주문");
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
async fn a_later_rename_keeps_the_columns_rows() {
    let lake = Lake::new().await;
    let mut log = Log::new("orders");
    let rules = |more: &str| format!("[[tables]]\ntopics = 'orders'\nformat = 'json'\n{more}");
    lake.add_values(&mut log, [r#"{"qty": 1}"#]).await;
    lake.mirror(&rules(""), &[]).await;
    lake.add_values(&mut log, [r#"{"qty": 2}"#]).await;
    lake.mirror(&rules("rename.qty = 'count'"), &[]).await;
    assert_eq!(
        (lake.table("orders").columns(), lake.table("orders").rows("count").await.join(" ")),
        ("count:long".into(), "1 2".into())
    );
}

#[tokio::test]
async fn a_field_that_the_partitioning_cannot_live_with_is_rescued() {
    let lake = Lake::new().await;
    let mut log = Log::new("orders");
    let rules = |more: &str| format!("[[tables]]\ntopics = 'orders'\nformat = 'json'\n{more}");
    let good = r#"{"country": "DE", "at": "2026-01-01T00:00:00Z", "at_day": 1}"#;
    lake.add_values(&mut log, [r#"{"country": {"a": 1}}"#, r#"{"at_by_day": 1}"#, good]).await;
    for (rule, words) in
        [("schema.id = 'uuid'\npartition_by = 'id'", "bucket"), ("partition_by = 'truncate(2, kafka_key)'", "binary")]
    {
        lake.try_mirror(&rules(rule), &[]).await.exited(2, &["partition_by cannot use", words]);
    }
    let done =
        lake.try_mirror(&rules("partition_by = ['day(at)', 'Country', 'bucket(2, kafka_key)', 'twon']"), &[]).await;
    assert_mentions(&done.succeeded().stderr, &["no record has had twon"]);
    assert_eq!(lake.table("orders").partitioning(), ["day(at)", "identity(country)", "bucket[2](kafka_key)"]);
    let rescued = [r#"{"/country":{"a":1}}"#, r#"{"/at_by_day":1}"#, "null"];
    assert_eq!(lake.table("orders").rows("kafka_rescued").await, rescued);
    let misspelt = lake.try_mirror(&rules("name = 'none'\nfilter = 'prise > 0'"), &[]).await;
    assert_mentions(&misspelt.succeeded().stderr, &["left out every record"]);
}

#[tokio::test]
async fn bounds_hold_over_long_strings_and_decimals_and_are_absent_where_nan_could_hide() {
    let lake = Lake::new().await;
    let mut log = Log::new("orders");
    let long = "é".repeat(40);
    lake.add_values(&mut log, [format!(r#"{{"s": "{long}", "d": -1.5, "f": 0.5}}"#), r#"{"s": "a", "d": 300}"#.into()])
        .await;
    lake.mirror("[[tables]]\ntopics = 'orders'\nformat = 'json'\nschema.d = 'decimal(9,2)'", &[]).await;
    let table = lake.table("orders");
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
async fn stop_halts_at_the_bad_record_and_keeps_what_came_before() {
    let lake = Lake::new().await;
    let mut log = Log::new("orders");
    lake.add_values(&mut log, ["{}", "{}", "junk", "{}"]).await;
    let stop = [JSON, &["--on-error", "stop"]].concat();
    lake.try_mirror("", &stop).await.exited(1, &["orders-0", "stopped at offset 2", "not JSON"]);
    let mirror = lake.follow("", &stop).await;
    mirror.await_metric(r#"coldlog_mirror_failing{table="kafka.orders"}"#, 1.0).await;
    assert_eq!(mirror.metric(r#"coldlog_mirror_errors_total{table="kafka.orders",stage="decode"}"#).await, 1.0);
    mirror
        .node
        .status_when("the problem", |cluster| cluster.problems.iter().any(|problem| problem.contains("offset 2")))
        .await;
    mirror.stop().await;
    lake.table("orders").assert_offsets(0..2).await;

    lake.mirror("", JSON).await;
    lake.table("orders").assert_offsets([0, 1, 3]).await;
    lake.table("orders_errors").assert_offsets([2]).await;
}

#[tokio::test]
async fn a_mistake_in_a_rule_is_named_with_its_line() {
    let lake = Lake::new().await;
    for (rule, words) in [
        ("schema.a = 'integer'", "did you mean `int`"),
        ("filter = 'a = b'", "single quotes"),
        ("partition_by = 'bucket(0, a)'", "bucket or truncate"),
        ("drop = 'kafka_offset'", "so it stays"),
        ("rename = { a = 'b', b = 'a' }", "both as an old name"),
        ("properties = { write.target-file-size-bytes = '1GB' }", "whole number"),
        ("schema.a = 'timestamptz(min)'", "ms"),
        ("drop = 'kafka_rescued'", "so it stays"),
        ("name = 'a/b'", "NAMESPACE.TABLE"),
    ] {
        lake.try_mirror(&format!("[[tables]]\ntopics = 'a'\n{rule}"), &[]).await.exited(2, &["line", words]);
    }
}
