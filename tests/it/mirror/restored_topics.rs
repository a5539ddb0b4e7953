//! Tests deduplication when a topic is restored under a new topic id with its old records.

use iceberg::spec::Operation;

use super::fixture::{MirrorFixture, hex};
use crate::support::kafka::{batch::Format, log::Log};

#[tokio::test]
async fn a_restored_topic_duplicates_no_row_and_loses_none() {
    let fixture = MirrorFixture::new().await;
    let mut original = Log::new("orders");
    fixture.add(&mut original, 30).await;
    fixture.mirror("", &["orders"]).await;

    // The topic was restored up to offset 20, and its segments are archived again one at a time.
    let mut restored = Log::new("orders");
    fixture.add(&mut restored, 10).await;
    fixture.mirror("", &["orders"]).await;
    fixture.table("orders").assert_offsets(0..30).await;
    fixture.add(&mut restored, 10).await;
    fixture.add(restored.elect(), 15).await;
    fixture.mirror("", &["orders"]).await;

    let mut expected: Vec<i64> = (0..30).chain(20..35).collect();
    expected.sort();
    fixture.table("orders").assert_offsets(expected).await;
}

/// Mirrors the first `mirrored` of the original topic's 30 records, and then deletes the first 15 as retention would.
async fn with_a_trimmed_original(mirrored: i64) -> MirrorFixture {
    let fixture = MirrorFixture::new().await;
    let mut original = Log::new("orders");
    fixture.add(&mut original, mirrored).await;
    fixture.mirror("", &["orders"]).await;
    fixture.add(&mut original, 30 - mirrored).await;
    fixture.sidecar.trim(&original, 15).await.unwrap();
    fixture
}

#[tokio::test]
async fn restored_records_are_deduplicated_against_the_table_after_retention_and_in_a_rebuild() {
    let fixture = with_a_trimmed_original(10).await;
    let mut restored = Log::new("orders");
    for count in [5, 35] {
        fixture.add(&mut restored, count).await;
        fixture.mirror("", &["orders"]).await;
    }
    fixture.table("orders").assert_offsets(0..40).await;
    let skipped = fixture.table("orders_errors").rows("kafka_offset skipped_until").await;
    assert_eq!(skipped, ["0|5", "5|10", "10|15"]);

    let outcome = fixture.node("").run(&["rebuild", "orders", "--json"]).await.succeeded();
    assert_eq!(outcome.json()["tables"][0]["rows"], 40);
    fixture.table("orders").assert_offsets(0..40).await;
}

#[tokio::test]
async fn a_changed_record_gets_a_row_even_if_its_original_is_no_longer_archived() {
    let fixture = with_a_trimmed_original(20).await;
    let mut corrected = Log::new("orders");
    let mut records = corrected.next_records(30);
    records[1].value = Some("corrected".into());
    records[2].timestamp += 1;
    records[20].value = Some("corrected".into());
    fixture.sidecar.roll(corrected.push(Format::PLAIN, &records), 0..30).await.unwrap();
    fixture.try_mirror("", &["orders"]).await.exited(0, &["offsets 0 to 0", "offsets 3 to 14", "earlier topic"]);
    let with_repeats = |repeats: &[i64]| {
        let mut offsets: Vec<i64> = (0..30).chain(repeats.iter().copied()).collect();
        offsets.sort();
        offsets
    };
    fixture.table("orders").assert_offsets(with_repeats(&[1, 2, 20])).await;

    for change in [&["pause", "orders", "--mirror"][..], &["resume", "orders", "--mirror", "--from", "earliest"]] {
        fixture.node("").run(change).await.succeeded();
    }
    fixture.mirror("", &["orders"]).await;
    fixture.table("orders").assert_offsets(with_repeats(&[1, 2, 20])).await;
    fixture.node("").run(&["rebuild", "orders"]).await.succeeded();
    fixture.table("orders").assert_offsets(with_repeats(&[1, 2, 20])).await;
    let values = fixture.table("orders").rows("kafka_value").await;
    assert!(["corrected", "record 1 of epoch 0"].iter().all(|value| values[1..3].contains(&hex(value))));
}

#[tokio::test]
async fn restored_records_are_deduplicated_when_the_original_is_deleted_or_has_lost_its_newest_timestamps() {
    for trimmed_until in [2, 4] {
        let fixture = MirrorFixture::new().await;
        let [mut original, mut restored] = [(); 2].map(|()| Log::new("orders"));
        let mut records = original.next_records(4);
        records[..2].iter_mut().for_each(|record| record.timestamp += 100_000);
        for half in records.chunks(2) {
            let offsets = original.end..original.end + 2;
            fixture.sidecar.roll(original.push(Format::PLAIN, half), offsets).await.unwrap();
        }
        fixture.mirror("", &["orders"]).await;
        fixture.sidecar.trim(&original, trimmed_until).await.unwrap();
        fixture.sidecar.roll(restored.push(Format::PLAIN, &records).append(2), 0..6).await.unwrap();
        fixture.mirror("", &["orders"]).await;
        fixture.table("orders").assert_offsets(0..6).await;
    }
}

const JSON: &str = "[[tables]]\ntopics = 'orders'\nformat = 'json'";

#[tokio::test]
async fn decoded_rows_and_dead_letter_rows_are_compared_with_a_restored_topic() {
    let fixture = MirrorFixture::new().await;
    let [mut original, mut restored] = [(); 2].map(|()| Log::new("orders"));
    let same = [r#"{"a": 1, "l": [], "u": {"x": null}}"#, r#"{"a": 1.5, "l": [1, "b"], "u": "c", "A": 2}"#, "{"];
    fixture.add_values(&mut original, same.into_iter().chain([r#"{"a": 2}"#, r#"{"a": 3}"#, "["])).await;
    fixture.mirror(JSON, &[]).await;
    fixture.sidecar.trim(&original, 6).await.unwrap();
    fixture.add_values(&mut restored, same.into_iter().chain([r#"{"a": 7}"#, r#"{"a": 3, "b": 1}"#, "]"])).await;
    fixture.mirror(JSON, &[]).await;
    for _ in 0..2 {
        fixture.table("orders").assert_offsets([0, 1, 3, 3, 4, 4]).await;
        let errors = fixture.table("orders_errors").rows("kafka_offset error_stage").await;
        assert_eq!(errors, ["0|skipped", "2|decode", "5|decode", "5|decode"]);
        fixture.node(JSON).run(&["rebuild"]).await.exited(1, &["not JSON"]);
    }
}

#[tokio::test]
async fn a_record_whose_time_differs_by_a_factor_of_1000_gets_a_row() {
    for setting in ["schema.at = 'timestamptz(ms)'", "event_time = 'at'"] {
        let rule = format!("{JSON}\n{setting}");
        let fixture = MirrorFixture::new().await;
        let mut original = Log::new("orders");
        fixture.add_values(&mut original, [r#"{"at": 1790000000}"#; 2]).await;
        fixture.mirror(&rule, &[]).await;
        fixture.sidecar.trim(&original, 2).await.unwrap();
        fixture.add_values(&mut Log::new("orders"), [r#"{"at": 1790000000}"#, r#"{"at": 1790000000000}"#]).await;
        fixture.mirror(&rule, &[]).await;
        fixture.table("orders").assert_offsets([0, 1, 1]).await;
    }
}

/// Mirrors six records, deletes the rows at offsets 2 and 3 as another engine would, and trims the first four records.
async fn with_deleted_rows() -> (MirrorFixture, Log) {
    let fixture = MirrorFixture::new().await;
    let mut original = Log::new("orders");
    for _ in 0..2 {
        fixture.add(&mut original, 2).await;
        fixture.mirror("", &["orders"]).await;
    }
    let first = fixture.table("orders").0.current_snapshot().unwrap().parent_snapshot_id().unwrap();
    fixture.add_foreign_snapshot("orders", 7, Operation::Delete, first);
    fixture.add(&mut original, 2).await;
    fixture.mirror("", &["orders"]).await;
    fixture.sidecar.trim(&original, 4).await.unwrap();
    (fixture, original)
}

/// Archives seven records under a new topic id. Those at offsets 3 and 6 are new, and the others are restored.
async fn restore_with_a_new_record(fixture: &MirrorFixture) {
    let mut restored = Log::new("orders");
    let mut records = restored.next_records(7);
    records[3].key = Some("new".into());
    fixture.sidecar.roll(restored.push(Format::PLAIN, &records), 0..7).await.unwrap();
}

fn expire_old_snapshots(fixture: &MirrorFixture) {
    let table = fixture.table("orders").0;
    let ids = table.snapshots().map(|snapshot| snapshot.snapshot_id());
    let old: Vec<i64> = ids.filter(|id| Some(*id) != table.current_snapshot_id()).collect();
    fixture.alter("orders", |table| Ok(table.remove_snapshots(&old)));
}

#[tokio::test]
async fn a_restored_topic_brings_back_no_deleted_row_but_a_new_record_at_its_offset_gets_one() {
    let (fixture, _) = with_deleted_rows().await;
    restore_with_a_new_record(&fixture).await;
    fixture.mirror("", &["orders"]).await;
    fixture.table("orders").assert_offsets([0, 1, 3, 4, 5, 6]).await;
    assert_eq!(fixture.table("orders").rows("kafka_key").await[2], hex("new"));
}

#[tokio::test]
async fn a_record_at_a_deleted_rows_offset_stops_its_partition_if_that_rows_snapshots_have_expired() {
    for adds_them in [true, false] {
        let (fixture, _) = with_deleted_rows().await;
        expire_old_snapshots(&fixture);
        restore_with_a_new_record(&fixture).await;
        fixture.try_mirror("", &["orders"]).await.exited(1, &["offset 2", "--discard-edits", "--skip-gaps"]);
        fixture.table("orders").assert_offsets([0, 1, 4, 5]).await;
        if adds_them {
            fixture.node("").run(&["rebuild", "orders", "--discard-edits"]).await.succeeded();
            fixture.mirror("", &["orders"]).await;
            fixture.table("orders").assert_offsets(0..7).await;
        } else {
            fixture.mirror("", &["orders", "--skip-gaps"]).await;
            fixture.table("orders").assert_offsets([0, 1, 4, 5, 6]).await;
        }
    }
}

#[tokio::test]
async fn a_record_that_the_filter_leaves_out_is_not_mistaken_for_a_deleted_row() {
    let rule = format!("{JSON}\nfilter = 'a > 0'");
    let values = [r#"{"a": 1}"#, r#"{"a": 0}"#, r#"{"a": 2}"#];
    let fixture = MirrorFixture::new().await;
    let mut original = Log::new("orders");
    fixture.add_values(&mut original, values[..2].iter().copied()).await;
    fixture.add_values(&mut original, [values[2]]).await;
    fixture.mirror(&rule, &[]).await;
    let current = fixture.table("orders").0.current_snapshot_id().unwrap();
    fixture.add_foreign_snapshot("orders", 7, Operation::Delete, current);
    fixture.sidecar.trim(&original, 2).await.unwrap();
    fixture.add_values(&mut Log::new("orders"), values).await;
    fixture.mirror(&rule, &[]).await;
    fixture.table("orders").assert_offsets([0, 2]).await;
}

#[tokio::test]
async fn without_any_earlier_archive_or_snapshot_the_mirror_warns_that_deleted_rows_may_come_back() {
    let (fixture, original) = with_deleted_rows().await;
    expire_old_snapshots(&fixture);
    fixture.sidecar.trim(&original, original.end).await.unwrap();
    fixture.add(&mut Log::new("orders"), 3).await;
    fixture.try_mirror("", &["orders"]).await.exited(0, &["from offset 2", "repeat those deletes"]);
}

#[tokio::test]
async fn an_unrelated_delete_does_not_make_the_mirror_skip_the_records_of_a_recreated_topic() {
    for (key, earlier_ms) in [(Some("other"), 0), (None, 1_000_000)] {
        let fixture = MirrorFixture::new().await;
        let [mut original, mut recreated] = [(); 2].map(|()| Log::new("orders"));
        for _ in 0..2 {
            fixture.add(&mut original, 2).await;
            fixture.mirror("", &["orders"]).await;
        }
        let first = fixture.table("orders").0.current_snapshot().unwrap().parent_snapshot_id().unwrap();
        fixture.add_foreign_snapshot("orders", 7, Operation::Delete, first);
        fixture.sidecar.trim(&original, 2).await.unwrap();
        let mut records = recreated.next_records(2);
        for record in &mut records {
            record.key = key.map(Into::into).or(record.key.take());
            record.timestamp -= earlier_ms;
        }
        fixture.sidecar.roll(recreated.push(Format::PLAIN, &records), 0..2).await.unwrap();
        fixture.mirror("", &["orders"]).await;
        assert_eq!(fixture.table("orders").offsets().await[..4], [0, 0, 1, 1]);
    }
}

const VALUES: [&str; 2] = [r#"{"f": 0.1, "t": "2026-01-01T09:00:00+09:00", "day": "2026-01-01", "a": 1, "b": 2}"#; 2];

/// Changes of a rule after which a row of `VALUES` differs from its own record.
const RULE_CHANGES: [[&str; 2]; 3] = [
    ["schema.f = 'float'", "schema.f = 'double'"],
    ["schema = { t = 'timestamptz', day = 'date' }", "schema = { t = 'string', day = 'string' }"],
    ["rename.a = 'c'", "rename.b = 'c'"],
];

#[tokio::test]
async fn a_rebuild_with_another_rule_replaces_the_rows_of_a_restored_topic() {
    for change in RULE_CHANGES {
        let [before, after] = change.map(|rule| format!("{JSON}\n{rule}"));
        let fixture = MirrorFixture::new().await;
        for _ in 0..2 {
            fixture.add_values(&mut Log::new("orders"), VALUES).await;
            fixture.mirror(&before, &[]).await;
        }
        fixture.node(&after).run(&["rebuild"]).await.succeeded();
        fixture.table("orders").assert_offsets(0..2).await;
    }
}

#[tokio::test]
async fn a_rebuild_refuses_rows_that_may_be_of_a_restored_record_or_of_a_lost_one_until_they_are_deleted() {
    for change in RULE_CHANGES {
        let [before, after] = change.map(|rule| format!("{JSON}\n{rule}"));
        let fixture = MirrorFixture::new().await;
        let [mut original, mut restored] = [(); 2].map(|()| Log::new("orders"));
        for values in [["{}"; 2], VALUES] {
            fixture.add_values(&mut original, values).await;
            fixture.mirror(&before, &[]).await;
        }
        let first = fixture.table("orders").0.current_snapshot().unwrap().parent_snapshot_id().unwrap();
        fixture.sidecar.trim(&original, 4).await.unwrap();
        fixture.add_values(&mut restored, ["{}"; 2].into_iter().chain(VALUES)).await;
        fixture.mirror(&before, &[]).await;
        let rebuild = ["rebuild", "--discard-edits"];
        fixture.node(&after).run(&rebuild).await.exited(1, &["rows at offsets 2 to 3 of orders-0", "delete them"]);
        fixture.table("orders").assert_offsets(0..4).await;

        // The first snapshot's files have the columns from before the change, so only a rename can use them.
        if change[0].starts_with("rename") {
            fixture.add_foreign_snapshot("orders", 7, Operation::Delete, first);
            fixture.node(&after).run(&rebuild).await.succeeded();
            assert_eq!(fixture.table("orders").rows("c").await, ["null", "null", "2", "2"]);
        }
    }
}

/// Mirrors the original topic with a `float` column, trims it, and mirrors a restored copy. Returns the table's rule.
async fn mirror_trim_and_restore(fixture: &MirrorFixture, original: &Log) -> String {
    let rule = format!("{JSON}\nschema.f = 'float'");
    fixture.mirror(&rule, &[]).await;
    fixture.sidecar.trim(original, 2).await.unwrap();
    fixture.add_values(&mut Log::new("orders"), VALUES).await;
    fixture.mirror(&rule, &[]).await;
    rule
}

async fn assert_rebuild_as_double_is_refused(fixture: &MirrorFixture) {
    let outcome = fixture.node(&format!("{JSON}\nschema.f = 'double'")).run(&["rebuild"]).await;
    fixture.table("orders").assert_offsets(0..2).await;
    outcome.exited(1, &["rows at offsets 0 to 1 of orders-0"]);
}

#[tokio::test]
async fn the_dead_letter_rows_of_a_dropped_table_do_not_make_a_rebuild_duplicate_rows() {
    let fixture = MirrorFixture::new().await;
    let mut original = Log::new("orders");
    fixture.add_values(&mut original, VALUES).await;
    assert_eq!(fixture.mirror(&format!("{JSON}\nfilter = 'day > 0'"), &[]).await["bad_records"], 2);
    fixture.rename_table("orders", "dropped");
    mirror_trim_and_restore(&fixture, &original).await;
    assert_rebuild_as_double_is_refused(&fixture).await;
}

#[tokio::test]
async fn the_bad_records_of_a_third_topic_do_not_make_a_rebuild_duplicate_rows() {
    let fixture = MirrorFixture::new().await;
    let mut original = Log::new("orders");
    fixture.add_values(&mut original, VALUES).await;
    let rule = mirror_trim_and_restore(&fixture, &original).await;
    fixture.add_values(&mut Log::new("orders"), ["{"; 2]).await;
    assert_eq!(fixture.mirror(&rule, &[]).await["bad_records"], 2);
    assert_rebuild_as_double_is_refused(&fixture).await;
}

#[tokio::test]
async fn a_rebuild_with_another_rule_replaces_the_rows_of_a_recreated_topic_and_keeps_the_older_ones() {
    let fixture = MirrorFixture::new().await;
    let [before, after] = RULE_CHANGES[0].map(|rule| format!("{JSON}\n{rule}"));
    let [mut original, mut recreated] = [(); 2].map(|()| Log::new("orders"));
    fixture.add_values(&mut original, VALUES).await;
    fixture.mirror(&before, &[]).await;
    fixture.sidecar.trim(&original, 2).await.unwrap();
    let mut records = recreated.next_records(2);
    records.iter_mut().for_each(|record| record.value = Some(VALUES[0].into()));
    records[0].timestamp += 1;
    records[1].key = Some("other".into());
    fixture.sidecar.roll(recreated.push(Format::PLAIN, &records), 0..2).await.unwrap();
    fixture.mirror(&before, &[]).await;
    for _ in 0..2 {
        fixture.node(&after).run(&["rebuild"]).await.succeeded();
        let mut rows = fixture.table("orders").rows("kafka_offset f").await;
        rows.sort();
        assert_eq!(rows, ["0|0.1", "0|0.10000000149011612", "1|0.1", "1|0.10000000149011612"]);
    }
}

#[tokio::test]
async fn a_topic_restored_after_a_change_of_rule_gets_no_second_rows_without_a_warning() {
    for change in RULE_CHANGES {
        let [before, after] = change.map(|rule| format!("{JSON}\n{rule}"));
        let fixture = MirrorFixture::new().await;
        let mut original = Log::new("orders");
        fixture.add_values(&mut original, VALUES).await;
        fixture.mirror(&before, &[]).await;
        fixture.sidecar.trim(&original, 2).await.unwrap();
        fixture.add_values(&mut Log::new("orders"), VALUES).await;
        let outcome = fixture.try_mirror(&after, &[]).await;
        if change[0].starts_with("rename") {
            outcome.exited(0, &["from offset 0", "differ only in contents"]);
        } else {
            outcome.exited(0, &["offsets 0 to 1"]);
            fixture.table("orders").assert_offsets(0..2).await;
        }
    }
}
