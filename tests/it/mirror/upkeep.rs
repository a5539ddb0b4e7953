//! Merging, expiry and orphans.

use std::{
    fs::{self, File},
    time::{Duration, SystemTime},
};

use iceberg::spec::{FormatVersion, ManifestList, Operation, SnapshotReference, SnapshotRetention};
use serde_json::json;

use super::lake::{Lake, Table};
use crate::support::kafka::{batch::Format, log::Log};

const SHORT_HISTORY: &str = "[[tables]]\ntopics = 'orders'\nproperties.history.expire.max-snapshot-age-ms = 0";

pub fn age(table: &Table) {
    let long_ago = SystemTime::now() - Duration::from_secs(25 * 3600);
    table.files("").iter().for_each(|file| File::open(file).unwrap().set_modified(long_ago).unwrap());
}

fn manifests(table: &Table) -> usize {
    let list = fs::read(table.0.current_snapshot().unwrap().manifest_list().trim_start_matches("file://")).unwrap();
    ManifestList::parse_with_version(&list, FormatVersion::V2).unwrap().entries().len()
}

async fn orphans(lake: &Lake, flags: &[&str]) -> Vec<String> {
    let found = lake.node("").run(&[&["orphans", "kafka.orders", "--json"], flags].concat()).await.succeeded().json();
    let name = |orphan: &serde_json::Value| orphan["path"].as_str().unwrap().rsplit('/').next().unwrap().to_owned();
    found["orphans"].as_array().unwrap().iter().map(name).collect()
}

#[tokio::test]
async fn small_files_of_older_schemas_are_merged_with_every_value_in_its_place() {
    let lake = Lake::new().await;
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
        lake.add_values(&mut log, [value.to_string()]).await;
        lake.mirror(&rules(rule), &[]).await;
        assert_eq!(lake.table("orders").total("data-files"), if at < 4 { at as u64 + 1 } else { 1 });
    }
    let rows = [
        "null|1|[{x: 1, y: null}]|{k: 1}",
        "null|null|[{x: null, y: y}, null]|null",
        "null|3|null|{k: 1099511627776}",
        "4|null|null|null",
        "null|null|null|null",
    ];
    assert_eq!(lake.table("orders").rows("a b items m").await, rows);
    assert_eq!(lake.mirror(&rules(""), &[]).await["rows"], 0);
}

#[tokio::test]
async fn manifests_are_merged_where_files_cannot_be() {
    let lake = Lake::new().await;
    let mut log = Log::new("orders");
    for day in 0..5 {
        let mut records = log.next_records(1);
        records[0].timestamp = day * 86_400_000;
        lake.sidecar.roll(log.push(Format::PLAIN, &records), day..day + 1).await.unwrap();
        lake.mirror("", &["orders"]).await;
    }
    let table = lake.table("orders");
    assert_eq!((manifests(&table), table.total("data-files"), table.0.snapshots().len()), (1, 5, 6));
    table.assert_offsets(0..5).await;
}

#[tokio::test]
async fn a_truncated_manifest_list_is_named_as_damaged_and_a_rollback_gets_past_it() {
    let lake = Lake::new().await;
    let mut log = Log::new("orders");
    for _ in 0..2 {
        lake.add(&mut log, 1).await;
        lake.mirror("", &["orders"]).await;
    }
    let snapshot = lake.table("orders").0.current_snapshot().unwrap().clone();
    std::fs::write(snapshot.manifest_list().trim_start_matches("file://"), "Obj").unwrap();
    lake.add(&mut log, 1).await;
    lake.try_mirror("", &["orders"]).await.exited(1, &[snapshot.manifest_list(), "is damaged", "roll the table back"]);
    lake.roll_back("orders", snapshot.parent_snapshot_id().unwrap());
    lake.mirror("", &["orders"]).await;
    lake.table("orders").assert_offsets(0..3).await;
}

#[tokio::test]
async fn expiry_keeps_the_last_five_and_deletes_what_only_the_others_used() {
    let lake = Lake::new().await;
    let mut log = Log::new("orders");
    for _ in 0..14 {
        lake.add(&mut log, 1).await;
        lake.mirror(SHORT_HISTORY, &[]).await;
    }
    let table = lake.table("orders");
    assert!(table.0.snapshots().len() == 5 && table.files(".parquet").len() < 14 && table.files(".json").len() <= 21);
    for snapshot in table.0.snapshots() {
        let then = table.0.clone().into_builder(None).set_ref(
            "main",
            SnapshotReference::new(snapshot.snapshot_id(), SnapshotRetention::branch(None, None, None)),
        );
        let then = Table(then.unwrap().build().unwrap().metadata);
        then.assert_offsets(0..then.total("records") as i64).await;
    }
    age(&table);
    assert_eq!(orphans(&lake, &[]).await, [""; 0]);
}

#[tokio::test]
async fn expiry_keeps_the_progress_behind_another_engines_snapshot_and_the_files_that_it_may_have_added_back() {
    let lake = Lake::new().await;
    let mut log = Log::new("orders");
    let add = async |log: &mut Log, rules: &str| {
        lake.add(log, 1).await;
        lake.mirror(rules, &["orders"]).await;
        lake.table("orders")
    };
    for _ in 0..4 {
        add(&mut log, "").await;
    }
    let merged = add(&mut log, "").await.0.current_snapshot_id().unwrap();
    lake.add_foreign_snapshot("orders", 7, Operation::Overwrite, merged);
    let table = add(&mut log, &format!("{SHORT_HISTORY}\nproperties.history.expire.min-snapshots-to-keep = 2")).await;
    assert!(table.0.snapshots().len() == 3 && table.0.snapshot_by_id(merged).is_some());
    assert_eq!(table.files(".parquet").len(), 7);
}

#[tokio::test]
async fn a_tagged_snapshot_stays_whole_through_expiry_and_the_removal_of_orphans() {
    let lake = Lake::new().await;
    let mut log = Log::new("orders");
    lake.add(&mut log, 1).await;
    lake.mirror(SHORT_HISTORY, &[]).await;
    let tagged = lake.table("orders");
    let tag = SnapshotReference::new(
        tagged.0.current_snapshot_id().unwrap(),
        SnapshotRetention::Tag { max_ref_age_ms: None },
    );
    lake.alter("orders", |table| table.set_ref("audit", tag));
    for _ in 0..10 {
        lake.add(&mut log, 1).await;
        lake.mirror(SHORT_HISTORY, &[]).await;
    }
    age(&lake.table("orders"));
    assert!(!orphans(&lake, &["--apply"]).await.is_empty());
    assert_eq!(lake.table("orders").0.snapshots().len(), 6);
    tagged.assert_offsets([0]).await;
    lake.table("orders").assert_offsets(0..11).await;
}

#[tokio::test]
async fn only_old_orphans_go_and_only_when_asked() {
    let lake = Lake::new().await;
    let mut log = Log::new("orders");
    lake.add(&mut log, 10).await;
    lake.mirror("", &["orders"]).await;
    let table = lake.table("orders");
    let plant = |name: &str, text: &str| fs::write(table.folder().join("data").join(name), text).unwrap();
    plant("old.parquet", "");
    plant("notes.txt", "");
    age(&table);
    plant("young.parquet", "");

    assert_eq!(orphans(&lake, &["--grace", "2d", "--apply"]).await, [""; 0]);
    lake.node("").run(&["orphans", "kafka.orders", "--grace", "1h"]).await.exited(2, &["at least 24h"]);
    for flags in [&[][..], &["--apply"]] {
        assert_eq!(orphans(&lake, flags).await, ["old.parquet"]);
    }
    assert_eq!(["old.parquet", "young.parquet", "notes.txt"].map(|name| table.files(name).len()), [0, 1, 1]);
    table.assert_offsets(0..10).await;

    plant("0.metadata.json", r#"{"table-uuid": "another"}"#);
    lake.node("").run(&["orphans", "kafka.orders", "--apply"]).await.exited(1, &["another table's"]);
}
