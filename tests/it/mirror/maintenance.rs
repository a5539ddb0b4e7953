//! Tests table maintenance: merging small files and manifests, expiring snapshots, and deleting orphan files.

use std::{
    fs::{self, File},
    time::{Duration, SystemTime},
};

use iceberg::spec::{FormatVersion, ManifestList, Operation, SnapshotReference, SnapshotRetention};
use serde_json::json;

use super::fixture::{MirrorFixture, Table};
use crate::support::kafka::{batch::Format, log::Log};

const SHORT_HISTORY: &str = "[[tables]]\ntopics = 'orders'\nproperties.history.expire.max-snapshot-age-ms = 0";

/// Makes every file of the table 25 hours old, which is past the minimum grace period for orphans.
pub fn backdate_files(table: &Table) {
    let long_ago = SystemTime::now() - Duration::from_secs(25 * 3600);
    table.files("").iter().for_each(|file| File::open(file).unwrap().set_modified(long_ago).unwrap());
}

fn manifest_count(table: &Table) -> usize {
    let list = fs::read(table.0.current_snapshot().unwrap().manifest_list().trim_start_matches("file://")).unwrap();
    ManifestList::parse_with_version(&list, FormatVersion::V2).unwrap().entries().len()
}

async fn orphans(fixture: &MirrorFixture, flags: &[&str]) -> Vec<String> {
    let found =
        fixture.node("").run(&[&["orphans", "kafka.orders", "--json"], flags].concat()).await.succeeded().json();
    let name = |orphan: &serde_json::Value| orphan["path"].as_str().unwrap().rsplit('/').next().unwrap().to_owned();
    found["orphans"].as_array().unwrap().iter().map(name).collect()
}

#[tokio::test]
async fn small_files_with_older_schemas_are_merged_and_keep_every_value() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    let rules =
        |more: &str| format!("[[tables]]\ntopics = 'orders'\nformat = 'json'\nschema.m = 'map<string,int>'\n{more}");
    let steps = [
        (json!({ "a": 1, "items": [{ "x": 1 }], "m": { "k": 1 } }), ""),
        (json!({ "items": [{ "y": "y" }, null] }), ""),
        (json!({ "a": 3, "m": { "k": 1u64 << 40 } }), "rename.a = 'b'"),
        (json!({ "a": 4 }), ""),
        (json!({}), ""),
    ];
    for (at, (value, rule)) in steps.into_iter().enumerate() {
        fixture.add_values(&mut log, [value.to_string()]).await;
        fixture.mirror(&rules(rule), &[]).await;
        assert_eq!(fixture.table("orders").total("data-files"), if at < 4 { at as u64 + 1 } else { 1 });
    }
    let rows = [
        "null|1|[{x: 1, y: null}]|{k: 1}",
        "null|null|[{x: null, y: y}, null]|null",
        "null|3|null|{k: 1099511627776}",
        "4|null|null|null",
        "null|null|null|null",
    ];
    assert_eq!(fixture.table("orders").rows("a b items m").await, rows);
    assert_eq!(fixture.mirror(&rules(""), &[]).await["rows"], 0);
}

#[tokio::test]
async fn manifests_are_merged_where_files_cannot_be() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    for day in 0..5 {
        let mut records = log.next_records(1);
        records[0].timestamp = day * 86_400_000;
        fixture.sidecar.roll(log.push(Format::PLAIN, &records), day..day + 1).await.unwrap();
        fixture.mirror("", &["orders"]).await;
    }
    let table = fixture.table("orders");
    assert_eq!((manifest_count(&table), table.total("data-files"), table.0.snapshots().len()), (1, 5, 6));
    table.assert_offsets(0..5).await;
}

#[tokio::test]
async fn a_truncated_manifest_list_is_reported_as_damaged_and_a_rollback_recovers() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    for _ in 0..2 {
        fixture.add(&mut log, 1).await;
        fixture.mirror("", &["orders"]).await;
    }
    let snapshot = fixture.table("orders").0.current_snapshot().unwrap().clone();
    std::fs::write(snapshot.manifest_list().trim_start_matches("file://"), "Obj").unwrap();
    fixture.add(&mut log, 1).await;
    fixture
        .try_mirror("", &["orders"])
        .await
        .exited(1, &[snapshot.manifest_list(), "is damaged", "roll the table back"]);
    fixture.roll_back("orders", snapshot.parent_snapshot_id().unwrap());
    fixture.mirror("", &["orders"]).await;
    fixture.table("orders").assert_offsets(0..3).await;
}

#[tokio::test]
async fn expiry_keeps_the_last_five_snapshots_and_deletes_the_files_that_only_older_ones_used() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    for _ in 0..14 {
        fixture.add(&mut log, 1).await;
        fixture.mirror(SHORT_HISTORY, &[]).await;
    }
    let table = fixture.table("orders");
    assert!(table.0.snapshots().len() == 5 && table.files(".parquet").len() < 14 && table.files(".json").len() <= 21);
    for snapshot in table.0.snapshots() {
        let at_snapshot = table.0.clone().into_builder(None).set_ref(
            "main",
            SnapshotReference::new(snapshot.snapshot_id(), SnapshotRetention::branch(None, None, None)),
        );
        let at_snapshot = Table(at_snapshot.unwrap().build().unwrap().metadata);
        at_snapshot.assert_offsets(0..at_snapshot.total("records") as i64).await;
    }
    backdate_files(&table);
    assert_eq!(orphans(&fixture, &[]).await, [""; 0]);
}

#[tokio::test]
async fn expiry_keeps_the_progress_before_another_engines_snapshot_and_files_that_it_may_have_restored() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    let add = async |log: &mut Log, rules: &str| {
        fixture.add(log, 1).await;
        fixture.mirror(rules, &["orders"]).await;
        fixture.table("orders")
    };
    for _ in 0..4 {
        add(&mut log, "").await;
    }
    let merged = add(&mut log, "").await.0.current_snapshot_id().unwrap();
    fixture.add_foreign_snapshot("orders", 7, Operation::Overwrite, merged);
    let table = add(&mut log, &format!("{SHORT_HISTORY}\nproperties.history.expire.min-snapshots-to-keep = 2")).await;
    assert!(table.0.snapshots().len() == 3 && table.0.snapshot_by_id(merged).is_some());
    assert_eq!(table.files(".parquet").len(), 7);
}

#[tokio::test]
async fn a_tagged_snapshot_survives_expiry_and_orphan_deletion() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    fixture.add(&mut log, 1).await;
    fixture.mirror(SHORT_HISTORY, &[]).await;
    let tagged = fixture.table("orders");
    let tag = SnapshotReference::new(
        tagged.0.current_snapshot_id().unwrap(),
        SnapshotRetention::Tag { max_ref_age_ms: None },
    );
    fixture.alter("orders", |table| table.set_ref("audit", tag));
    for _ in 0..10 {
        fixture.add(&mut log, 1).await;
        fixture.mirror(SHORT_HISTORY, &[]).await;
    }
    backdate_files(&fixture.table("orders"));
    assert!(!orphans(&fixture, &["--apply"]).await.is_empty());
    assert_eq!(fixture.table("orders").0.snapshots().len(), 6);
    tagged.assert_offsets([0]).await;
    fixture.table("orders").assert_offsets(0..11).await;
}

#[tokio::test]
async fn only_old_orphans_are_deleted_and_only_with_apply() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    fixture.add(&mut log, 10).await;
    fixture.mirror("", &["orders"]).await;
    let table = fixture.table("orders");
    let create_file = |name: &str, text: &str| fs::write(table.dir().join("data").join(name), text).unwrap();
    create_file("old.parquet", "");
    create_file("notes.txt", "");
    backdate_files(&table);
    create_file("young.parquet", "");

    assert_eq!(orphans(&fixture, &["--grace", "2d", "--apply"]).await, [""; 0]);
    fixture.node("").run(&["orphans", "kafka.orders", "--grace", "1h"]).await.exited(2, &["at least 24h"]);
    for flags in [&[][..], &["--apply"]] {
        assert_eq!(orphans(&fixture, flags).await, ["old.parquet"]);
    }
    assert_eq!(["old.parquet", "young.parquet", "notes.txt"].map(|name| table.files(name).len()), [0, 1, 1]);
    table.assert_offsets(0..10).await;

    create_file("0.metadata.json", r#"{"table-uuid": "another"}"#);
    fixture.node("").run(&["orphans", "kafka.orders", "--apply"]).await.exited(1, &["belongs to another table"]);
}
