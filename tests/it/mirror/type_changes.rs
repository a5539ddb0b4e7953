//! Tests column type changes, in which the mirror replaces a column and rewrites the existing rows.

use coldlog::v1::Partition;
use iceberg::spec::{NestedField, Operation, PrimitiveType, Schema, Summary};

use super::fixture::MirrorFixture;
use crate::support::kafka::log::Log;

fn rules(more: &str) -> String {
    format!("[[tables]]\ntopics = 'orders'\nformat = 'json'\n{more}")
}

#[tokio::test]
async fn an_integer_column_becomes_a_double_column_and_keeps_its_values() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    let first = [r#"{"price": 10, "at": {"xy": [[1, 2]]}, "id": 1}"#, r#"{"price": 9007199254740993, "id": "x"}"#];
    fixture.add_values(&mut log, first).await;
    fixture.mirror(&rules(""), &[]).await;
    let before = fixture.table("orders").0.current_snapshot_id();
    let later = [r#"{"price": 11}"#, r#"{"price": 10.5, "at": {"xy": [[0.5]]}}"#, r#"{"id": 18446744073709551615}"#];
    fixture.add_values(&mut log, later).await;
    assert_eq!(fixture.mirror(&rules(""), &[]).await["rows"], 3);

    let table = fixture.table("orders");
    assert_eq!(table.columns(), "at.xy.element.element:double id:decimal(38,0) price:double");
    let rows = [
        "10.0|{xy: [[1.0, 2.0]]}|1|null",
        r#"9007199254740992.0|null|null|{"/price":9007199254740993,"/id":"x"}"#,
        "11.0|null|null|null",
        "10.5|{xy: [[0.5]]}|null|null",
        "null|null|18446744073709551615|null",
    ];
    assert_eq!(table.rows("price at id kafka_rescued").await, rows);
    assert_eq!(table.total("records"), 5);
    assert_eq!(table.cells(before, "price").await, [["10"], ["9007199254740993"]]);
}

#[tokio::test]
async fn a_declared_type_replaces_a_column_and_restores_its_rescued_values() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    let records = [
        r#"{"qty": 1, "at": 1790000000, "attrs": {"a": 1}, "note": "x", "day": "2026-01-02"}"#,
        r#"{"qty": "2.50", "attrs": {"b": 2}, "note": {"a": 1}, "day": "soon"}"#,
    ];
    fixture.add_values(&mut log, records).await;
    fixture.mirror(&rules(""), &[]).await;
    let declared = "rename.qty = 'count'\nevent_time = 'at'\nevent_time_unit = 's'\npartition_by = 'day(at)'\n\
                    schema = { count = 'decimal(9,2)', attrs = 'map<string,long>', note = 'json', day = 'date' }";
    for _ in 0..2 {
        fixture.mirror(&rules(declared), &[]).await;
    }
    let table = fixture.table("orders");
    let rows = [
        r#"1.00|2026-09-21T14:13:20Z|{a: 1}|"x"|2026-01-02|null"#,
        r#"null|null|{b: 2}|{"a":1}|null|{"/day":"soon","/qty":"2.50"}"#,
    ];
    assert_eq!(table.rows("count at attrs note day kafka_rescued").await, rows);
    assert_eq!((table.partitioning(), table.0.snapshots().len()), (vec!["day(at)".into()], 2));
}

#[tokio::test]
async fn a_column_that_is_declared_or_partitions_the_table_keeps_its_type() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    let fixed_types = "schema.qty = 'long'\npartition_by = 'shop'";
    for record in [r#"{"qty": 1, "shop": 1}"#, r#"{"qty": 1.5, "shop": 2.5}"#] {
        fixture.add_values(&mut log, [record]).await;
        fixture.mirror(&rules(fixed_types), &[]).await;
    }
    let rows = ["1|1|null", r#"null|null|{"/qty":1.5,"/shop":2.5}"#];
    assert_eq!(fixture.table("orders").rows("qty shop kafka_rescued").await, rows);

    fixture.try_mirror(&rules("schema.shop = 'double'"), &[]).await.exited(2, &["shop", "partitioned", "new table"]);
    fixture.mirror(&rules("schema.shop = 'double'\nname = 'new'"), &[]).await;
    assert_eq!(fixture.table("new").rows("shop").await, ["1.0", "2.5"]);
}

#[tokio::test]
async fn a_table_that_is_rolled_back_past_a_type_change_keeps_its_values() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    let mut snapshots = Vec::new();
    for record in [r#"{"price": 10}"#, r#"{"price": 10.5}"#] {
        fixture.add_values(&mut log, [record]).await;
        fixture.mirror(&rules(""), &[]).await;
        snapshots.extend(fixture.table("orders").0.current_snapshot_id());
    }
    fixture.add_values(&mut log, [r#"{"price": 11}"#]).await;
    for snapshot in snapshots {
        fixture.roll_back("orders", snapshot);
        // A commit that names the new schema must not hide the rollback.
        fixture.add_foreign_snapshot("orders", snapshot / 2, Operation::Append, snapshot);
        fixture.mirror(&rules("rename.price = 'cost'"), &[]).await;
        assert_eq!(fixture.table("orders").rows("cost").await, ["10.0", "10.5", "11.0"]);
    }
}

#[tokio::test]
async fn a_compaction_between_a_rollback_and_the_next_run_stops_the_table_until_it_is_undone() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    fixture.add_values(&mut log, [r#"{"price": 10}"#]).await;
    fixture.mirror(&rules(""), &[]).await;
    let first = fixture.table("orders").0.current_snapshot_id().unwrap();
    fixture.add_values(&mut log, [r#"{"price": 10.5}"#]).await;
    fixture.mirror(&rules(""), &[]).await;

    fixture.roll_back("orders", first);
    let counts = ["added-data-files", "deleted-data-files"].map(|count| (count.into(), "1".into()));
    fixture.add_snapshot(
        "orders",
        7,
        Summary { operation: Operation::Replace, additional_properties: counts.into() },
        first,
    );
    fixture.try_mirror(&rules(""), &[]).await.exited(1, &["in snapshot 7", &format!("roll back to snapshot {first}")]);
    fixture.roll_back("orders", first);
    fixture.mirror(&rules(""), &[]).await;
    assert_eq!(fixture.table("orders").rows("price").await, ["10.0", "10.5"]);
}

#[tokio::test]
async fn no_value_is_lost_while_other_mirrors_write_to_the_columns_that_are_replaced() {
    const COLUMNS: usize = 8;
    let fixture = MirrorFixture::new().await;
    let first = Log::new("orders");
    let mut logs = [0, 1].map(|partition| Log::of(Partition { partition, ..first.partition.clone() }));
    let mut mirrors = Vec::new();
    for share in ["1/2", "2/2"] {
        mirrors.push(fixture.start_mirror(&rules(""), &["--share", share]).await);
    }
    // In each round, the first partition has a fraction in one more column.
    let values = |fractions: usize| (0..COLUMNS).map(move |at| if at < fractions { "1.5" } else { "1" });
    for round in 0..=COLUMNS {
        for (log, fractions) in logs.iter_mut().zip([round, 0]) {
            let fields: Vec<String> =
                values(fractions).enumerate().map(|(at, value)| format!(r#""c{at}":{value}"#)).collect();
            fixture.add_values(log, [format!("{{{}}}", fields.join(","))]).await;
        }
        fixture.await_rows("orders", 2 * round as u64 + 1).await;
    }
    fixture.await_rows("orders", 2 * COLUMNS as u64 + 2).await;
    for mirror in mirrors {
        mirror.stop().await;
    }
    let row = |fractions| {
        values(fractions).map(|value| if value == "1" { "1.0" } else { value }).collect::<Vec<_>>().join("|")
    };
    let rows: Vec<String> = (0..=COLUMNS).chain([0; COLUMNS + 1]).map(row).collect();
    assert_eq!(fixture.table("orders").rows("c0 c1 c2 c3 c4 c5 c6 c7").await, rows);
}

#[tokio::test]
async fn a_table_from_the_first_release_at_the_column_limit_loses_no_value_in_a_type_change() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    fixture.add_values(&mut log, [r#"{"qty": "many"}"#]).await;
    fixture.mirror(&rules(""), &[]).await;
    let schema = fixture.table("orders").0.current_schema().clone();
    let mut fields = schema.as_struct().fields().to_vec();
    fields.retain(|field| !["kafka_rescued", "kafka_tombstone", "kafka_nulls"].contains(&&*field.name));
    fields.extend((100..1100).map(|id| NestedField::optional(id, format!("k{id}"), PrimitiveType::Long.into()).into()));
    let full = Schema::builder().with_fields(fields).build().unwrap();
    fixture.alter("orders", |table| table.add_current_schema(full));

    fixture.add_values(&mut log, [r#"{"qty": 2, "more": 1}"#]).await;
    fixture.mirror(&rules("schema.qty = 'long'"), &[]).await;
    assert_eq!(
        fixture.table("orders").rows("qty kafka_rescued").await,
        [r#"null|{"/qty":"many"}"#, r#"2|{"/more":1}"#]
    );
}

#[tokio::test]
async fn a_declared_path_through_a_list_is_refused_and_a_deeply_nested_value_survives_a_type_change() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    let deep = format!("{}{}", "[".repeat(101), "]".repeat(101));
    fixture.add_values(&mut log, [r#"{"items": [{"n": 1}]}"#.into(), deep.clone()]).await;
    fixture.mirror(&rules(""), &[]).await;
    fixture.try_mirror(&rules("schema.items.n = 'double'"), &[]).await.exited(2, &["items", "that whole column"]);
    fixture.mirror(&rules("schema.items = 'json'"), &[]).await;
    let rows = [r#"[{"n":1}]|null"#.into(), format!(r#"null|{{"":{deep}}}"#)];
    assert_eq!(fixture.table("orders").rows("items kafka_rescued").await, rows);
}
