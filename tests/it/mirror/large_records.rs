//! Tests records and batches that are too large to be copied in memory. The scaling benchmark measures the memory.

use bytes::Bytes;
use futures::TryStreamExt;
use serde_json::json;

use super::fixture::{MirrorFixture, Table};
use crate::support::{
    MIB,
    kafka::{batch::Format, codec::Codec, log::Log},
};

const ZSTD: Format = Format { codec: Codec::Zstd, ..Format::PLAIN };

/// Returns text that does not repeat at any power of two.
fn text(bytes: usize) -> String {
    let mut text = "0123456789abcdefg".repeat(bytes / 17 + 1);
    text.truncate(bytes);
    text
}

async fn add_batch(fixture: &MirrorFixture, log: &mut Log, format: Format, values: &[Bytes]) {
    let start = log.end;
    let mut records = log.next_records(values.len() as i64);
    records.iter_mut().zip(values).for_each(|(record, value)| record.value = Some(value.clone()));
    fixture.sidecar.roll(log.push(format, &records), start..start + values.len() as i64).await.unwrap();
}

/// Returns the `kafka_value` of each row, in the order of the offsets.
async fn values(table: &Table) -> Vec<Bytes> {
    use arrow_array::{cast::AsArray, types::Int64Type};

    let batches: Vec<_> = table.scan(None).await.to_arrow().await.unwrap().try_collect().await.unwrap();
    let mut rows = Vec::new();
    for batch in batches {
        let offsets = batch["kafka_offset"].as_primitive::<Int64Type>().values().iter().copied();
        let values = batch["kafka_value"].as_binary::<i64>().iter().map(|value| Bytes::copy_from_slice(value.unwrap()));
        rows.extend(offsets.zip(values));
    }
    rows.sort_by_key(|(offset, _)| *offset);
    rows.into_iter().map(|(_, value)| value).collect()
}

#[tokio::test]
async fn large_records_and_batches_that_expand_keep_every_byte() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    let batch = [1, 9 * MIB, 0, 5 * MIB, 3 * MIB, 2].map(|bytes| Bytes::from(text(bytes)));
    for format in [Format::PLAIN, ZSTD] {
        add_batch(&fixture, &mut log, format, &batch).await;
    }
    assert_eq!(fixture.mirror("", &["orders"]).await["rows"], 12);
    assert!(values(&fixture.table("orders")).await == [batch.clone(), batch].concat());
}

#[tokio::test]
async fn a_large_row_keeps_its_nested_and_rescued_values_under_each_codec() {
    for codec in ["zstd", "snappy"] {
        let fixture = MirrorFixture::new().await;
        let long = text(5 * MIB);
        let small = json!({ "n": 1, "region": "eu", "items": [{ "s": "a" }], "m": { "k": "v" } });
        let items = json!([{ "s": "b" }, null, { "s": null }, { "s": "" }, { "s": long }]);
        let large = json!({ "n": "\"é\"", "region": "us", "items": items, "m": { "x": "1", "y": null }, "new": "c" });
        fixture.add_values(&mut Log::new("orders"), [&small, &large, &small].map(ToString::to_string)).await;
        let rules = format!(
            "[[tables]]\ntopics = 'orders'\nformat = 'json'\npartition_by = ['region']\nschema.region = 'string'\n\
             schema.n = 'long'\nschema.m = 'map<string,string>'\nproperties.write.parquet.compression-codec = '{codec}'"
        );
        fixture.mirror(&rules, &[]).await;
        let rows = fixture.table("orders").rows("kafka_topic n region new m kafka_rescued items").await;
        let small = "orders|1|eu|null|{k: v}|null|[{s: a}]";
        let large = r#"orders|null|us|c|{x: 1, y: null}|{"/n":"\"é\""}|[{s: b}, null, {s: null}, {s: }, {s: LONG}]"#;
        assert_eq!(rows.iter().map(|row| row.replace(&long, "LONG")).collect::<Vec<_>>(), [small, large, small]);
    }
}

#[tokio::test]
async fn a_record_that_needs_too_much_memory_keeps_its_bytes_until_a_retry_allows_more() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    let record = |text: String| Bytes::from(json!({ "text": text }).to_string());
    let escaped = record("\n".to_owned() + &text(5 * MIB));
    add_batch(&fixture, &mut log, Format::PLAIN, &[record("a".into()), escaped.clone()]).await;
    add_batch(&fixture, &mut log, ZSTD, &[record("b".into()), record(text(9 * MIB)), record("c".into())]).await;
    let flags = ["orders", "--format", "json", "--max-record-memory", "8MiB"];
    fixture.try_mirror("", &[&flags[..], &["--on-error", "stop"]].concat()).await.exited(1, &["--max-record-memory"]);
    fixture.try_mirror("", &flags).await.exited(1, &["more memory than is allowed", "raise --max-record-memory"]);
    fixture.table("orders").assert_offsets([0, 2]).await;
    assert!(values(&fixture.table("orders_errors")).await == [escaped, log.bytes(2..5)]);

    fixture.node("").run(&["retry", "orders", "--format", "json", "--max-record-memory", "32MiB"]).await.succeeded();
    let lengths: Vec<usize> = fixture.table("orders").rows("text").await.iter().map(String::len).collect();
    assert_eq!(lengths, [1, 5 * MIB + 1, 1, 9 * MIB, 1]);
    fixture.table("orders_errors").assert_offsets([]).await;
}

#[tokio::test]
async fn a_retry_or_rebuild_that_can_read_only_part_of_a_batch_changes_nothing() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    let batch = [1, 9 * MIB, 1, 17 * MIB, 1].map(|bytes| Bytes::from(json!({ "text": text(bytes) }).to_string()));
    add_batch(&fixture, &mut log, ZSTD, &batch).await;
    let args = |command, memory| [command, "orders", "--format", "json", "--max-record-memory", memory];
    fixture.try_mirror("", &args("mirror", "8MiB")[1..]).await.exited(1, &["raise --max-record-memory"]);
    for command in ["retry", "rebuild"] {
        let output = fixture.node("").run(&args(command, "16MiB")).await;
        output.exited(1, &["the batch at offset 0", "raise --max-record-memory"]);
        fixture.table("orders").assert_offsets([0]).await;
        assert!(values(&fixture.table("orders_errors")).await == [log.bytes(0..5)]);
    }

    fixture.node("").run(&args("retry", "64MiB")).await.succeeded();
    fixture.table("orders").assert_offsets([0, 1, 2, 3, 4]).await;
    fixture.table("orders_errors").assert_offsets([]).await;
}

#[tokio::test]
async fn a_large_batch_that_is_corrupt_is_written_whole_to_the_dead_letter_table() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    let mut records = log.next_records(4);
    records.swap(1, 2);
    records[1].value = Some(text(9 * MIB).into());
    fixture.sidecar.roll(log.push(ZSTD, &records), 0..4).await.unwrap();
    fixture.mirror("", &["orders"]).await;
    fixture.table("orders").assert_offsets([0, 2]).await;
    assert!(values(&fixture.table("orders_errors")).await == [log.bytes(0..4)]);
}

#[tokio::test]
async fn a_small_file_with_a_large_row_is_left_out_of_a_merge() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    add_batch(&fixture, &mut log, ZSTD, &[vec![0; 9 * MIB].into()]).await;
    fixture.mirror("", &["orders"]).await;
    let large_file = fixture.table("orders").files(".parquet").remove(0);
    for _ in 0..4 {
        fixture.add(&mut log, 1).await;
        fixture.mirror("", &["orders"]).await;
    }
    let table = fixture.table("orders");
    let tasks: Vec<_> = table.scan(None).await.plan_files().await.unwrap().try_collect().await.unwrap();
    let name = large_file.file_name().unwrap().to_str().unwrap();
    assert!(tasks.len() == 2 && tasks.iter().any(|task| task.data_file_path().ends_with(name)), "{}", tasks.len());
    assert_eq!(values(&table).await.len(), 5);
}

const RAISE: &[&str] = &["more memory than is allowed", "raise --max-record-memory"];

#[tokio::test]
async fn a_change_of_type_waits_for_the_memory_to_rewrite_a_large_row() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    let long = text(9 * MIB);
    let flags = |memory| ["orders", "--format", "json", "--max-record-memory", memory];
    fixture.add_values(&mut log, [json!({ "n": 1, "text": long }).to_string()]).await;
    fixture.mirror("", &flags("20MiB")).await;
    fixture.add_values(&mut log, [r#"{"n": 1.5, "text": "a"}"#]).await;
    fixture.try_mirror("", &flags("20MiB")).await.exited(1, RAISE).exited(1, &["change the type of n"]);
    assert_eq!(fixture.table("orders").rows("n").await, ["1"]);

    fixture.mirror("", &flags("32MiB")).await;
    assert!(fixture.table("orders").rows("n text").await == [format!("1.0|{long}"), "1.5|a".into()]);
}

#[tokio::test]
async fn a_retry_that_cannot_read_a_large_dead_letter_row_changes_nothing() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    let large = Bytes::from(json!({ "text": text(9 * MIB) }).to_string());
    add_batch(&fixture, &mut log, Format::PLAIN, std::slice::from_ref(&large)).await;
    let args = |command, memory| [command, "orders", "--format", "json", "--max-record-memory", memory];
    fixture.try_mirror("", &args("mirror", "8MiB")[1..]).await.exited(1, RAISE);
    for command in ["retry", "rebuild"] {
        fixture.node("").run(&args(command, "20MiB")).await.exited(1, RAISE).exited(1, &["a row of"]);
        fixture.table("orders").assert_offsets([]).await;
        fixture.table("orders_errors").assert_offsets([0]).await;
    }

    fixture.node("").run(&args("retry", "32MiB")).await.succeeded();
    assert!(fixture.table("orders").rows("text").await == [text(9 * MIB)]);
    fixture.table("orders_errors").assert_offsets([]).await;
    // A row that is replaced is not read.
    fixture.node("").run(&args("rebuild", "20MiB")).await.succeeded();
    fixture.table("orders").assert_offsets([0]).await;
}

#[tokio::test]
async fn a_restored_large_record_waits_for_the_memory_to_compare_it() {
    for (format, is_trimmed) in [(Format::PLAIN, false), (ZSTD, false), (Format::PLAIN, true)] {
        let fixture = MirrorFixture::new().await;
        let [mut original, mut restored] = [(); 2].map(|()| Log::new("orders"));
        let large = Bytes::from(text(9 * MIB));
        let corrected = Bytes::from(text(9 * MIB - 1) + "!");
        let flags = |memory| ["orders", "--max-record-memory", memory];
        for value in [&large, &large, &"a".into()] {
            add_batch(&fixture, &mut original, format, std::slice::from_ref(value)).await;
        }
        fixture.mirror("", &flags("16MiB")).await;
        if is_trimmed {
            fixture.sidecar.trim(&original, 2).await.unwrap();
        }
        for value in [&large, &corrected] {
            add_batch(&fixture, &mut restored, format, std::slice::from_ref(value)).await;
        }
        fixture.try_mirror("", &flags("16MiB")).await.exited(1, RAISE);
        fixture.table("orders").assert_offsets([0, 1, 2]).await;

        fixture.mirror("", &flags("40MiB")).await;
        fixture.table("orders").assert_offsets([0, 1, 1, 2]).await;
        assert!(values(&fixture.table("orders")).await.contains(&corrected));
    }
}
