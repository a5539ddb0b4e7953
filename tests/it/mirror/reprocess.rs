//! Tests `coldlog retry` and `coldlog rebuild`. A kept row is one that a command carries over without reading its
//! record again.

use std::ops::Range;

use coldlog::v1::Partition;
use iceberg::spec::Operation;
use serde_json::Value;

use super::fixture::{MirrorFixture, append_values, hex};
use crate::support::{
    kafka::{batch::Format, log::Log},
    node::Outcome,
};

/// A filter that fails on a `qty` that is text, which makes that record bad.
const STRICT: &str = "filter = 'qty > 0'";

fn rules(more: &str) -> String {
    format!("[[tables]]\ntopics = 'orders'\nformat = 'json'\n{more}")
}

async fn run(fixture: &MirrorFixture, command: &str, rule: &str) -> Outcome {
    fixture.node(&rules(rule)).run(&[command, "--json"]).await
}

fn counts(outcome: &Outcome) -> [Value; 4] {
    ["rows", "kept_rows", "bad_records", "missing_records"].map(|name| outcome.json()["tables"][0][name].clone())
}

async fn assert_offsets(fixture: &MirrorFixture, rows: &[i64], errors: &[i64]) {
    assert_eq!(fixture.table("orders").offsets().await, rows);
    assert_eq!(fixture.table("orders_errors").offsets().await, errors);
}

/// Mirrors five records with the strict filter. Offsets 1 and 3 are bad under that filter, and offset 4 is bad under
/// any rule.
async fn mirrored_with_bad_records(rule: &str) -> (MirrorFixture, Log) {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    let values = [r#"{"qty": 1}"#, r#"{"qty": "a", "card": 7}"#, r#"{"qty": 2}"#, r#"{"qty": "b", "n": 1}"#, "{"];
    let mut records = log.next_records(5);
    for (record, value) in records.iter_mut().zip(values) {
        record.value = Some(value.into());
        record.headers = vec![("h", Some("v".into())), ("none", None)];
    }
    fixture.sidecar.roll(log.push(Format::PLAIN, &records), 0..5).await.unwrap();
    fixture.try_mirror(&rules(&format!("{STRICT}\n{rule}")), &[]).await.exited(1, &["coldlog retry"]);
    assert_offsets(&fixture, &[0, 2], &[1, 3, 4]).await;
    (fixture, log)
}

#[tokio::test]
async fn a_retry_moves_the_records_that_now_succeed_once_and_the_mirror_continues() {
    let (fixture, mut log) = mirrored_with_bad_records("").await;
    assert_eq!(counts(&run(&fixture, "retry", STRICT).await.exited(1, &["most frequent causes"])), [0, 2, 3, 0]);
    assert_offsets(&fixture, &[0, 2], &[1, 3, 4]).await;

    for expected in [[2, 2, 1, 0], [0, 4, 1, 0]] {
        assert_eq!(counts(&run(&fixture, "retry", "").await.exited(1, &["not JSON"])), expected);
        assert_offsets(&fixture, &[0, 1, 2, 3], &[4]).await;
    }
    fixture.add_values(&mut log, [r#"{"qty": 5}"#]).await;
    fixture.mirror(&rules(""), &[]).await;
    let rows = ["1|null|null", r#"null|7|{"/qty":"a"}"#, "2|null|null", r#"null|null|{"/qty":"b"}"#, "5|null|null"];
    assert_eq!(fixture.table("orders").rows("qty card kafka_rescued").await, rows);
}

#[tokio::test]
async fn a_retry_that_crashed_between_its_two_commits_duplicates_no_row() {
    let (fixture, _) = mirrored_with_bad_records("").await;
    let before = fixture.table("orders_errors").0.current_snapshot_id().unwrap();
    run(&fixture, "retry", "").await.exited(1, &[]);
    fixture.roll_back("orders_errors", before);
    assert_eq!(counts(&run(&fixture, "retry", "").await), [2, 2, 1, 0]);
    assert_offsets(&fixture, &[0, 1, 2, 3], &[4]).await;
}

#[tokio::test]
async fn concurrent_retries_duplicate_no_row() {
    let (fixture, _) = mirrored_with_bad_records("").await;
    futures::future::join_all((0..4).map(|_| run(&fixture, "retry", ""))).await;
    assert_offsets(&fixture, &[0, 1, 2, 3], &[4]).await;
}

#[tokio::test]
async fn a_retry_reads_from_the_dead_letter_table_when_the_archive_no_longer_has_the_record() {
    let (fixture, log) = mirrored_with_bad_records("").await;
    fixture.sidecar.trim(&log, 5).await.unwrap();
    assert_eq!(counts(&run(&fixture, "retry", "").await.exited(1, &[])), [2, 2, 1, 0]);
    assert_offsets(&fixture, &[0, 1, 2, 3], &[4]).await;
    let row = format!("{}|2023-11-14T22:13:21Z|[{{key: h, value: 76}}, {{key: none, value: null}}]|7", hex("key 1"));
    assert_eq!(fixture.table("orders").rows("kafka_key kafka_timestamp kafka_headers card").await[1], row);

    run(&fixture, "retry", "drop = 'card'").await.exited(1, &["not JSON"]);
    assert_eq!(fixture.table("orders_errors").rows("kafka_value").await, [hex("{")]);
}

#[tokio::test]
async fn a_rebuild_with_a_drop_erases_the_bytes_of_dead_letter_rows_whose_records_it_cannot_read() {
    let (fixture, mut log) = mirrored_with_bad_records("").await;
    let mut corrupt = log.next_records(3);
    corrupt.swap(0, 1);
    fixture.sidecar.roll(log.push(Format::PLAIN, &corrupt), 5..8).await.unwrap();
    fixture.mirror(&rules(STRICT), &[]).await;
    fixture.sidecar.trim(&log, 5).await.unwrap();
    let before = fixture.table("orders").0.current_snapshot_id().unwrap();
    let columns = "kafka_key kafka_value";
    let with_bytes = fixture.table("orders_errors").rows(columns).await;
    for _ in 0..2 {
        run(&fixture, "rebuild", &format!("{STRICT}\ndrop = 'card'")).await.exited(1, &[]);
        let errors = fixture.table("orders_errors");
        assert_eq!(errors.rows(columns).await, vec!["null|null"; with_bytes.len()]);
        assert!(!errors.rows("kafka_headers").await.concat().contains("76"));
        let causes = errors.rows("error_cause").await;
        assert!(causes[..3].iter().all(|cause| cause.contains("erased")), "{causes:?}");
        assert!(causes.last().unwrap().starts_with("its batch, up to offset 7: the cause"), "{causes:?}");
    }
    fixture.roll_back("orders", before);
    fixture.mirror(&rules(STRICT), &[]).await;
    assert_eq!(fixture.table("orders_errors").rows(columns).await, with_bytes);
}

/// Expires all of the table's snapshots except the current one, as another engine would.
fn expire_history(fixture: &MirrorFixture, table: &str) {
    let metadata = fixture.table(table).0;
    let mut old: Vec<i64> = metadata.snapshots().map(|snapshot| snapshot.snapshot_id()).collect();
    old.retain(|id| Some(*id) != metadata.current_snapshot_id());
    fixture.alter(table, |table| Ok(table.remove_snapshots(&old)));
}

/// Mirrors two records in two commits. Returns the first snapshot, whose files lack the second record.
async fn mirror_two_commits(fixture: &MirrorFixture, log: &mut Log, values: [&'static str; 2]) -> i64 {
    for value in values {
        fixture.add_values(log, [value]).await;
        fixture.mirror(&rules(""), &[]).await;
    }
    fixture.table("orders").0.current_snapshot().unwrap().parent_snapshot_id().unwrap()
}

#[tokio::test]
async fn a_rebuild_undoes_another_engines_edit_only_on_request_even_after_its_snapshot_has_expired() {
    for operation in [Operation::Delete, Operation::Overwrite] {
        let fixture = MirrorFixture::new().await;
        let mut log = Log::new("orders");
        let first = mirror_two_commits(&fixture, &mut log, ["{}", "{}"]).await;
        fixture.add_foreign_snapshot("orders", 7, operation, first);
        run(&fixture, "rebuild", "").await.exited(1, &["in snapshot 7", "--discard-edits"]);

        fixture.add_values(&mut log, ["{}"]).await;
        fixture.mirror(&rules(""), &[]).await;
        fixture.add_foreign_snapshot(
            "orders",
            8,
            Operation::Replace,
            fixture.table("orders").0.current_snapshot_id().unwrap(),
        );
        expire_history(&fixture, "orders");
        run(&fixture, "retry", "").await.succeeded();
        run(&fixture, "rebuild", "").await.exited(1, &["in snapshot 7"]);
        assert_offsets(&fixture, &[0, 2], &[]).await;

        fixture.node(&rules("")).run(&["rebuild", "--discard-edits"]).await.succeeded();
        run(&fixture, "rebuild", "").await.succeeded();
        assert_offsets(&fixture, &[0, 1, 2], &[]).await;
    }
}

#[tokio::test]
async fn a_rebuild_accepts_a_compaction_but_not_snapshots_that_expired_unchecked() {
    let fixture = MirrorFixture::new().await;
    mirror_two_commits(&fixture, &mut Log::new("orders"), ["{}", "{}"]).await;
    let current = || fixture.table("orders").0.current_snapshot_id().unwrap();
    fixture.add_foreign_snapshot("orders", 6, Operation::Replace, current());
    expire_history(&fixture, "orders");
    run(&fixture, "rebuild", "").await.succeeded();

    fixture.add_foreign_snapshot("orders", 7, Operation::Delete, current());
    fixture.add_foreign_snapshot("orders", 8, Operation::Replace, 7);
    expire_history(&fixture, "orders");
    run(&fixture, "rebuild", "").await.exited(1, &["expired before the mirror could check", "--discard-edits"]);
}

#[tokio::test]
async fn a_rebuild_does_not_bring_back_a_deleted_dead_letter_row() {
    let fixture = MirrorFixture::new().await;
    mirror_two_commits(&fixture, &mut Log::new("orders"), ["{", "{"]).await;
    let first = fixture.table("orders_errors").0.current_snapshot().unwrap().parent_snapshot_id().unwrap();
    fixture.add_foreign_snapshot("orders_errors", 7, Operation::Delete, first);
    run(&fixture, "rebuild", "").await.exited(1, &["kafka.orders_errors", "in snapshot 7"]);
    assert_offsets(&fixture, &[], &[0]).await;
}

#[tokio::test]
async fn a_retry_does_not_bring_back_the_deleted_row_of_a_bad_record() {
    let fixture = MirrorFixture::new().await;
    let first = mirror_two_commits(&fixture, &mut Log::new("orders"), [r#"{"qty": 1}"#, r#"{"qty": "a"}"#]).await;
    run(&fixture, "rebuild", STRICT).await.exited(1, &["coldlog retry"]);
    fixture.add_foreign_snapshot("orders", 7, Operation::Delete, first);
    run(&fixture, "retry", "").await.exited(1, &["in snapshot 7"]);
    assert_offsets(&fixture, &[0], &[1]).await;
}

#[tokio::test]
async fn a_retry_does_not_bring_back_a_row_that_was_deleted_after_a_crash_between_its_two_commits() {
    for has_crashed in [true, false] {
        let (fixture, _) = mirrored_with_bad_records("").await;
        let before = ["orders", "orders_errors"].map(|table| fixture.table(table).0.current_snapshot_id().unwrap());
        run(&fixture, "retry", "").await.exited(1, &["not JSON"]);
        if has_crashed {
            fixture.roll_back("orders_errors", before[1]);
        }
        fixture.add_foreign_snapshot("orders", 7, Operation::Delete, before[0]);
        run(&fixture, "retry", "").await.exited(1, &[if has_crashed { "in snapshot 7" } else { "not JSON" }]);
        assert_eq!(fixture.table("orders").offsets().await, [0, 2]);
    }
}

#[tokio::test]
async fn a_retry_from_the_dead_letter_table_keeps_an_out_of_range_timestamp() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    let mut records = log.next_records(1);
    records[0].timestamp = -5;
    records[0].value = Some(r#"{"qty": "a"}"#.into());
    fixture.sidecar.roll(log.push(Format::PLAIN, &records), 0..1).await.unwrap();
    fixture.mirror(&rules(STRICT), &[]).await;
    fixture.sidecar.trim(&log, 1).await.unwrap();
    run(&fixture, "retry", "").await.succeeded();
    assert_eq!(fixture.table("orders").rows("kafka_rescued").await, [r#"{"kafka_timestamp":-5}"#]);
}

#[tokio::test]
async fn a_retry_with_a_drop_reads_the_archive_and_reports_missing_records() {
    let (fixture, log) = mirrored_with_bad_records("drop = 'card'").await;
    fixture.sidecar.trim(&log, 1).await.unwrap();
    assert_eq!(counts(&run(&fixture, "retry", "drop = 'card'").await.exited(1, &[])), [2, 2, 1, 0]);
    assert_eq!(fixture.table("orders").columns(), "n:long qty:long");
    assert_eq!(fixture.table("orders_errors").rows("kafka_offset kafka_value").await, ["4|null"]);

    fixture.sidecar.trim(&log, 5).await.unwrap();
    assert_eq!(counts(&run(&fixture, "retry", "drop = 'card'").await.exited(1, &["--brokers"])), [0, 4, 0, 1]);
    assert_offsets(&fixture, &[0, 1, 2, 3], &[4]).await;
}

#[tokio::test]
async fn the_dead_letter_table_follows_a_rollback_of_the_main_table() {
    let (fixture, mut log) = mirrored_with_bad_records("").await;
    let before_the_retry = fixture.table("orders").0.current_snapshot_id().unwrap();
    run(&fixture, "retry", "").await.exited(1, &[]);
    fixture.add_values(&mut log, ["}"]).await;
    fixture.mirror(&rules(""), &[]).await;
    assert_offsets(&fixture, &[0, 1, 2, 3], &[4, 5]).await;

    let newest = fixture.table("orders").0.current_snapshot_id().unwrap();
    fixture.roll_back("orders", before_the_retry);
    fixture.mirror(&rules(""), &[]).await;
    assert_offsets(&fixture, &[0, 2], &[1, 3, 4, 5]).await;

    fixture.roll_back("orders", newest);
    fixture.mirror(&rules(""), &[]).await;
    assert_offsets(&fixture, &[0, 1, 2, 3], &[4, 5]).await;
}

#[tokio::test]
async fn a_retry_that_only_filters_can_be_undone_and_done_again() {
    let (fixture, _) = mirrored_with_bad_records("").await;
    let previous =
        run(&fixture, "retry", "filter = 'qty is null'").await.json()["tables"][0]["previous_snapshot"].clone();
    let newest = fixture.table("orders").0.current_snapshot_id().unwrap();
    for (snapshot, errors) in [(newest, &[4][..]), (previous.as_i64().unwrap(), &[1, 3, 4]), (newest, &[4])] {
        fixture.roll_back("orders", snapshot);
        fixture.mirror(&rules(""), &[]).await;
        assert_offsets(&fixture, &[0, 2], errors).await;
    }
}

#[tokio::test]
async fn a_retry_leaves_the_records_that_a_recreated_table_has_not_reached() {
    let (fixture, log) = mirrored_with_bad_records("").await;
    fixture.rename_table("orders", "old");
    fixture.add_values(&mut Log::of(Partition { partition: 1, ..log.partition.clone() }), ["{}"]).await;
    fixture.mirror(&rules(""), &["--share", "2/2"]).await;
    assert_eq!(counts(&run(&fixture, "retry", "").await.exited(1, &["run it first"])), [0, 1, 0, 3]);
    fixture.mirror(&rules(""), &[]).await;
    run(&fixture, "retry", "").await.exited(1, &["not JSON"]);
    assert_offsets(&fixture, &[0, 1, 2, 3, 0], &[4]).await;
}

#[tokio::test]
async fn a_rebuild_restores_a_dropped_field_only_after_the_mirror_has_stopped_dropping_it() {
    let fixture = MirrorFixture::new().await;
    fixture.add_values(&mut Log::new("orders"), [r#"{"card": 7}"#]).await;
    fixture.mirror(&rules("drop = 'card'"), &[]).await;
    run(&fixture, "rebuild", "").await.exited(2, &["without card", "--config"]);
    assert_eq!(fixture.table("orders").columns(), "");
    fixture.try_mirror(&rules(""), &[]).await.exited(0, &["no longer names card"]);
    run(&fixture, "rebuild", "").await.succeeded();
    assert_eq!(fixture.table("orders").rows("card").await, ["7"]);
}

#[tokio::test]
async fn a_kept_row_loses_the_same_fields_as_one_that_is_read_again() {
    let records = [
        r#"{"u": "text", "cc": "SECRET", "n": 1, "w": {"x": 1, "y": "a"}}"#,
        r#"{"u": {"card": "SECRET", "n": 1}, "cc": null, "other": null, "w": {"x": "many", "y": "b"}}"#,
        r#"{"payload": {"card": "SECRET", "n": 1}, "schema": null, "kafka_offset": 9}"#,
        r#"[{"card": "SECRET"}, 1]"#,
    ];
    let mut tables = Vec::new();
    for archived_from in [0, 4] {
        let fixture = MirrorFixture::new().await;
        let mut log = Log::new("orders");
        fixture.add_values(&mut log, records).await;
        fixture.mirror(&rules(""), &[]).await;
        fixture.sidecar.trim(&log, archived_from).await.unwrap();
        for _ in 0..2 {
            let outcome =
                run(&fixture, "rebuild", "rename = { cc = 'card', w = 'v' }\ndrop = ['card', 'u.card']").await;
            assert_eq!(counts(&outcome.succeeded())[1], archived_from);
        }
        // A kept row's pointers have the old names.
        let rows = fixture.table("orders").rows("u card n v payload kafka_nulls kafka_rescued").await;
        tables.push(rows.join("\n").replace("/w/", "/v/"));
    }
    assert_eq!(tables[0], tables[1]);
    assert!(tables[1].contains("many") && !tables[1].contains("SECRET"), "{tables:?}");
}

#[tokio::test]
async fn dropping_a_rescued_value_from_a_kept_row_leaves_its_other_values() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    let records = [
        r#"{"card": 1, "name": "a", "schema": "v1", "m": {"7": {"card": 1}}}"#,
        r#"{"card": "SECRET", "kafka_key": null, "kafka_offset": null, "Name": "b", "m": {"7": {"card": "c"}}}"#,
        r#"{"payload": {"card": "SECRET", "n": 1}, "schema": {"type": "struct"}}"#,
    ];
    fixture.add_values(&mut log, records).await;
    fixture.mirror(&rules(""), &[]).await;
    fixture.sidecar.trim(&log, 3).await.unwrap();
    let columns = "kafka_offset kafka_key name m kafka_nulls";
    let before = fixture.table("orders").rows(columns).await;
    run(&fixture, "rebuild", "drop = ['card', 'm.card']").await.exited(1, &["the dropped path m.card may match"]);
    assert_eq!(fixture.table("orders").rows(columns).await, before);
    let remaining = fixture.table("orders").rows("payload kafka_rescued").await.concat();
    assert!(remaining.contains(r#""/m/7/card":"c""#) && !remaining.contains("SECRET"), "{remaining}");
}

#[tokio::test]
async fn a_kept_rows_field_that_differs_only_in_case_is_reported_and_dropped_only_when_named() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    fixture.add_values(&mut log, [r#"{"e": "trade", "E": 5}"#, r#"{"E": 6}"#]).await;
    fixture.mirror(&rules(""), &[]).await;
    fixture.sidecar.trim(&log, 2).await.unwrap();
    for _ in 0..2 {
        run(&fixture, "rebuild", "drop = 'E'").await.exited(1, &["the dropped path E may match"]);
        assert_eq!(fixture.table("orders").rows("e kafka_rescued").await, ["trade|null", "null|null"]);
    }
    run(&fixture, "rebuild", "drop = ['E', 'e']").await.succeeded();
    assert_eq!(fixture.table("orders").rows("e").await, ["null", "null"]);
}

#[tokio::test]
async fn a_kept_row_loses_a_dropped_field_that_is_inside_json_text() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    let text = r#""{\"card\": 7, \"n\": 1}""#;
    fixture.add_values(&mut log, [format!(r#"{{"u": {text}}}"#), text.into()]).await;
    fixture.mirror(&rules(""), &[]).await;
    fixture.sidecar.trim(&log, 1).await.unwrap();
    run(&fixture, "rebuild", "drop = ['card', 'u.card']").await.exited(1, &["inside a JSON string"]);
    assert_eq!(fixture.table("orders").rows("u kafka_rescued").await, [r#"{"n":1}|null"#, r#"null|{"":"{\"n\":1}"}"#]);
}

#[tokio::test]
async fn a_rollback_to_before_the_first_bad_record_does_not_repeat_it() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    let mut snapshots = Vec::new();
    for value in ["{}", "{", "{"] {
        fixture.add_values(&mut log, [value]).await;
        fixture.mirror(&rules(""), &[]).await;
        snapshots.extend(fixture.table("orders").0.current_snapshot_id());
    }
    fixture.roll_back("orders", snapshots[0]);
    fixture.mirror(&rules(""), &[]).await;
    assert_offsets(&fixture, &[0], &[1, 2]).await;

    // Another engine expires the history of the dead-letter table.
    expire_history(&fixture, "orders_errors");
    fixture.roll_back("orders", snapshots[1]);
    fixture
        .try_mirror(&rules(""), &[])
        .await
        .exited(1, &["rolled back", "rename kafka.orders_errors", "coldlog rebuild"]);
    fixture.rename_table("orders_errors", "old_errors");
    run(&fixture, "rebuild", "").await.exited(1, &["not JSON"]);
    fixture.mirror(&rules(""), &[]).await;
    assert_offsets(&fixture, &[0], &[1, 2]).await;
}

#[tokio::test]
async fn the_dead_letter_table_keeps_the_snapshots_that_a_rollback_of_the_main_table_needs() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    let mut snapshots = Vec::new();
    for _ in 0..3 {
        fixture.add_values(&mut log, ["{"]).await;
        fixture.mirror(&rules(""), &[]).await;
        snapshots.extend(fixture.table("orders").0.current_snapshot_id());
        let short =
            ["max-snapshot-age-ms", "min-snapshots-to-keep"].map(|name| (format!("history.expire.{name}"), "1".into()));
        fixture.alter("orders_errors", |table| table.set_properties(short.into()));
    }
    fixture.roll_back("orders", snapshots[0]);
    fixture.mirror(&rules(""), &[]).await;
    assert_offsets(&fixture, &[], &[0, 1, 2]).await;
}

#[tokio::test]
async fn a_corrupt_batch_stays_in_the_dead_letter_table_and_is_never_decoded_as_a_record() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    let mut swapped = log.next_records(4);
    swapped.swap(1, 2);
    fixture.sidecar.roll(log.push(Format::PLAIN, &swapped), 0..4).await.unwrap();
    fixture.mirror("", &["orders"]).await;
    for command in ["retry", "rebuild"] {
        fixture.node("").run(&[command, "orders"]).await.exited(1, &["kafka.orders_errors (1) could not"]);
        assert_offsets(&fixture, &[0, 2], &[3]).await;
    }
}

#[tokio::test]
async fn a_rebuild_applies_the_new_rule_in_one_snapshot_and_keeps_the_rows_that_the_archive_lacks() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    let record = |qty: i32| format!(r#"{{"qty": {qty}, "at": 1790000000, "card": 7, "items": [{{"card": []}}, 1]}}"#);
    fixture.add_values(&mut log, [1, 2, 3, 4, 5].map(record)).await;
    fixture.mirror(&rules("schema.at = 'timestamptz(ms)'\nfilter = 'qty != 4'"), &[]).await;
    fixture.sidecar.trim(&log, 2).await.unwrap();
    let before = fixture.table("orders").0.current_snapshot_id();

    let rule = "schema.at = 'timestamptz(s)'\nfilter = 'qty not in (1, 3)'\ndrop = ['card', 'items.card']";
    let outcome = run(&fixture, "rebuild", rule).await.succeeded();
    assert_eq!(counts(&outcome), [2, 2, 0, 0]);
    let table = fixture.table("orders");
    assert_eq!(outcome.json()["tables"][0]["previous_snapshot"].as_i64(), before);
    assert_eq!(table.0.current_snapshot().unwrap().parent_snapshot_id(), before);
    let row = |qty: i32, at: &str| format!(r#"{qty}|{at}|null|{{"/items/0":{{}}}}"#);
    let wrong = "1970-01-21T17:13:20Z";
    let right = "2026-09-21T14:13:20Z";
    assert_eq!(
        table.rows("qty at card kafka_rescued").await,
        [row(1, wrong), row(2, wrong), row(4, right), row(5, right)]
    );
    assert_eq!(table.total("records"), 4);
}

#[tokio::test]
async fn a_rebuild_reads_neither_skipped_offsets_nor_new_ones() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    fixture.add(&mut log, 10).await;
    fixture.mirror("", &["orders"]).await;
    fixture.add(&mut log, 10).await;
    for change in [&["pause", "orders", "--mirror"][..], &["resume", "orders", "--mirror", "--from", "latest"]] {
        fixture.node("").run(change).await.succeeded();
    }
    fixture.mirror("", &["orders"]).await;
    fixture.add(&mut log, 10).await;
    fixture.mirror("", &["orders"]).await;
    fixture.add(&mut log, 10).await;
    assert_eq!(counts(&fixture.node("").run(&["rebuild", "orders", "--json"]).await.succeeded()), [20, 0, 0, 0]);
    fixture.table("orders").assert_offsets((0..10).chain(20..30)).await;
    assert_eq!(fixture.table("orders_errors").rows("error_stage kafka_offset").await, ["skipped|10"]);
}

#[tokio::test]
async fn a_rebuild_keeps_the_rows_of_records_that_the_log_cleaner_has_removed() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    (0..6).for_each(|_| _ = log.append(1));
    fixture.sidecar.roll(&log, 0..6).await.unwrap();
    fixture.mirror("", &["orders"]).await;
    let cleaned = MirrorFixture { dir: fixture.dir, ..MirrorFixture::new().await };
    cleaned.sidecar.roll(&log.without(&[1, 3]), 0..6).await.unwrap();
    assert_eq!(counts(&cleaned.node("").run(&["rebuild", "orders", "--json"]).await.succeeded()), [4, 2, 0, 0]);
    cleaned.table("orders").assert_offsets(0..6).await;
}

#[tokio::test]
async fn a_record_that_is_bad_under_the_new_rule_keeps_its_row() {
    let fixture = MirrorFixture::new().await;
    fixture.add_values(&mut Log::new("orders"), [r#"{"qty": 1}"#, r#"{"qty": "a"}"#]).await;
    fixture.mirror(&rules(""), &[]).await;
    assert_eq!(counts(&run(&fixture, "rebuild", STRICT).await.exited(1, &["most frequent causes"])), [1, 1, 1, 0]);
    assert_offsets(&fixture, &[0, 1], &[1]).await;
    run(&fixture, "retry", "").await.succeeded();
    assert_offsets(&fixture, &[0, 1], &[]).await;
}

#[tokio::test]
async fn a_rebuild_changes_the_types_that_its_new_rows_need() {
    let fixture = MirrorFixture::new().await;
    let records = [r#"{"a": 1, "b": 1}"#, r#"{"a": 2, "c": 1}"#, r#"{"a": 3.5}"#, r#"{"a": 4, "b": 0.5}"#];
    let mut log = Log::new("orders");
    for record in records {
        fixture.add_values(&mut log, [record]).await;
    }
    fixture.mirror(&rules("filter = 'a = 1'"), &[]).await;
    run(&fixture, "rebuild", "").await.succeeded();
    assert_eq!(
        fixture.table("orders").rows("a b c").await,
        ["1.0|1.0|null", "2.0|null|1", "3.5|null|null", "4.0|0.5|null"]
    );
}

/// Mirrors offsets 0 to 3, and then the records that replace offsets 2 and 3 after an unclean election. Their
/// timestamps are `later_ms` later.
async fn mirrored_through_an_election(later_ms: i64) -> MirrorFixture {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    let mut replica = log.append(2).clone();
    fixture.sidecar.roll(log.append(2), 0..4).await.unwrap();
    fixture.mirror("", &["orders"]).await;
    let mut records = replica.elect().next_records(2);
    records.iter_mut().for_each(|record| record.timestamp += later_ms);
    fixture.sidecar.roll(replica.push(Format::PLAIN, &records), 2..4).await.unwrap();
    fixture.node("").run(&["rebuild", "orders"]).await.exited(1, &["unclean leader election", "coldlog mirror"]);
    fixture.mirror("", &["orders", "--accept-divergence"]).await;
    fixture
}

#[tokio::test]
async fn a_rebuild_never_removes_the_rows_of_records_that_an_election_lost() {
    let values = |offsets: Range<i64>, epoch| offsets.map(move |at| hex(format!("record {at} of epoch {epoch}")));
    let mut expected: Vec<String> = values(0..4, 0).chain(values(2..4, 1)).collect();
    expected.sort();
    for later_ms in [1, 0] {
        let fixture = mirrored_through_an_election(later_ms).await;
        let outcome = fixture.node("").run(&["rebuild", "orders", "--json"]).await;
        assert_eq!(counts(&outcome.succeeded()), [4, 2, 0, 0]);
        let mut found = fixture.table("orders").rows("kafka_value").await;
        found.sort();
        assert_eq!(found, expected);
    }
}

/// Mirrors the `lost` values with the strict filter, and then the values that replace them after an unclean election.
/// The records have no keys, and each replacement has the timestamp of the lost record.
async fn mirrored_with_replacements(lost: &[&'static str], replacements: &[&'static str]) -> MirrorFixture {
    let fixture = MirrorFixture::new().await;
    mirror_replacements(&fixture, lost, replacements).await;
    fixture
}

async fn mirror_replacements(fixture: &MirrorFixture, lost: &[&'static str], replacements: &[&'static str]) {
    let mut log = Log::new("orders");
    fixture.add_values(&mut log, [r#"{"qty": 1, "at": 1790000000}"#]).await;
    let mut replica = log.clone();
    for (log, values) in [(&mut log, lost), (replica.elect(), replacements)] {
        let mut records = log.next_records(values.len() as i64);
        for (record, value) in records.iter_mut().zip(values) {
            record.key = None;
            record.value = Some((*value).into());
        }
        fixture.sidecar.roll(log.push(Format::PLAIN, &records), 1..1 + values.len() as i64).await.unwrap();
        fixture.mirror(&rules(&format!("{STRICT}\nschema.at = 'timestamptz(ms)'")), &["--accept-divergence"]).await;
    }
}

#[tokio::test]
async fn a_lost_record_keeps_its_row_when_its_replacement_has_the_same_timestamp() {
    let lost = [r#"{"qty": "c", "n": 4}"#, r#"{"qty": 5}"#];
    let replacements = [r#"{"qty": "c", "n": 7}"#, r#"{"qty": 5, "at": 1790000000}"#];
    let fixture = mirrored_with_replacements(&lost, &replacements).await;
    // With another unit, the replacement's row cannot be told from that of a lost record with another time.
    run(&fixture, "rebuild", "schema.at = 'timestamptz(s)'").await.exited(1, &["rows at offsets", "of orders-0"]);
    for command in ["retry", "rebuild", "rebuild"] {
        run(&fixture, command, "schema.at = 'timestamptz(ms)'").await.succeeded();
        let mut rows = fixture.table("orders").rows("kafka_offset qty n").await;
        rows.sort();
        assert_eq!(rows.join(" ").replace("|null", ""), "0|1 1|4 1|7 2|5 2|5");
    }
}

#[tokio::test]
async fn reprocessing_refuses_a_lost_row_whose_replacement_has_the_same_timestamp_and_no_row() {
    let lost = [r#"{"qty": 2}"#, r#"{"qty": 3}"#];
    let bad_and_filtered = [r#"{"qty": "a"}"#, r#"{"qty": -3}"#];
    let fixture = mirrored_with_replacements(&lost, &bad_and_filtered).await;
    run(&fixture, "retry", "").await.exited(1, &["rows at offsets 1 to 1 of orders-0", "only copies"]);
    run(&fixture, "rebuild", "").await.exited(1, &["rows at offsets 1 to 2 of orders-0", "only copies"]);
    assert_eq!(fixture.table("orders").rows("kafka_offset qty").await, ["0|1", "1|2", "2|3"]);

    // A record that is still bad gets no row, so it cannot be duplicated.
    let fixture = mirrored_with_replacements(&lost[..1], &bad_and_filtered[..1]).await;
    run(&fixture, "rebuild", STRICT).await.exited(1, &["coldlog retry"]);
    assert_eq!(fixture.table("orders").rows("kafka_offset qty").await, ["0|1", "1|2"]);
}

#[tokio::test]
async fn a_lost_record_keeps_its_row_when_its_replacements_time_differs_by_a_power_of_ten() {
    let lost = [r#"{"qty": 2, "at": 1790000000000}"#];
    for replacement in [r#"{"qty": 2, "at": 179000000000}"#, r#"{"qty": 2, "at": 1790000000}"#] {
        let fixture = mirrored_with_replacements(&lost, &[replacement]).await;
        assert_eq!(counts(&run(&fixture, "rebuild", "schema.at = 'timestamptz(ms)'").await.succeeded()), [2, 1, 0, 0]);
        fixture.table("orders").assert_offsets([0, 1, 1]).await;
    }
}

#[tokio::test]
async fn a_bad_record_of_a_dropped_table_does_not_stand_in_for_a_lost_record() {
    for is_recovered_first in [false, true] {
        let mut fixture = MirrorFixture::new().await;
        let mut earlier = Log::new("orders");
        let mut records = earlier.next_records(2);
        for (record, value) in records.iter_mut().zip([r#"{"qty": 1}"#, r#"{"qty": "a", "n": 1}"#]) {
            record.value = Some(value.into());
            record.timestamp += 1;
        }
        fixture.sidecar.roll(earlier.push(Format::PLAIN, &records), 0..2).await.unwrap();
        fixture.mirror(&rules(STRICT), &[]).await;
        fixture.rename_table("orders", "dropped");
        fixture = MirrorFixture { dir: fixture.dir, ..MirrorFixture::new().await };
        // The replacement of the lost record is bad, so the lost record has the only row at its offset.
        mirror_replacements(&fixture, &[r#"{"qty": 2}"#], &[r#"{"qty": "b", "n": "c"}"#]).await;
        if is_recovered_first {
            run(&fixture, "retry", "filter = 'n > 0'").await.exited(1, &["most frequent causes"]);
            fixture.table("orders").assert_offsets([0, 1, 1]).await;
        }
        run(&fixture, "rebuild", "").await.exited(1, &["rows at offsets 1 to 1 of orders-0", "only copies"]);
        assert!(fixture.table("orders").rows("qty").await.contains(&"2".into()));
    }
}

#[tokio::test]
async fn a_rebuild_stops_at_identical_rows_for_one_offset() {
    let fixture = mirrored_with_replacements(&[r#"{"qty": 2}"#], &[r#"{"qty": 2}"#]).await;
    run(&fixture, "rebuild", "").await.exited(1, &["several rows for offset 1"]);
    fixture.table("orders").assert_offsets([0, 1, 1]).await;
}

#[tokio::test]
async fn a_rebuild_during_mirroring_loses_and_duplicates_no_row() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    let mirror = fixture.start_mirror(&rules(""), &[]).await;
    fixture.add_values(&mut log, ["{}"]).await;
    fixture.await_rows("orders", 1).await;
    let writing = async {
        for round in 0..30 {
            let offsets =
                append_values(&mut log, [format!(r#"{{"c{}": {}}}"#, round / 6, f64::from(round % 6 + 2) / 2.0)]);
            fixture.sidecar.roll(&log, offsets).await.unwrap();
            fixture.await_rows("orders", round as u64 + 2).await;
        }
    };
    let rebuilding = async {
        while fixture.table("orders").total("records") < 31 {
            run(&fixture, "rebuild", "").await.succeeded();
        }
    };
    tokio::join!(writing, rebuilding);
    mirror.stop().await;
    let cells = fixture.table("orders").rows("c0 c1 c2 c3 c4").await;
    let values: Vec<String> = cells.iter().map(|row| row.replace("null", "").replace('|', "")).collect();
    let expected = (0..30).map(|round| format!("{:?}", f64::from(round % 6 + 2) / 2.0));
    assert_eq!(values, [String::new()].into_iter().chain(expected).collect::<Vec<_>>());
}

#[tokio::test]
async fn a_rebuild_of_a_missing_table_or_with_the_wrong_format_is_refused() {
    let fixture = MirrorFixture::new().await;
    fixture.add_values(&mut Log::new("orders"), ["{}"]).await;
    run(&fixture, "rebuild", "").await.exited(1, &["no such table", "coldlog mirror"]);
    assert!(fixture.table_if_any("orders").is_none());
    fixture.mirror(&rules(""), &[]).await;
    fixture.node("").run(&["rebuild", "orders"]).await.exited(2, &["--format json"]);
}
