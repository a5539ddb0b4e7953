//! A topic that comes back under a new id with its old records.

use super::lake::{Lake, hex};
use crate::support::kafka::{batch::Format, log::Log};

#[tokio::test]
async fn a_restored_topic_repeats_no_row_and_loses_none() {
    let lake = Lake::new().await;
    let mut original = Log::new("orders");
    lake.add(&mut original, 30).await;
    lake.mirror("", &["orders"]).await;

    // It was restored up to offset 20, and its segments are archived again one at a time.
    let mut restored = Log::new("orders");
    lake.add(&mut restored, 10).await;
    lake.mirror("", &["orders"]).await;
    lake.table("orders").assert_offsets(0..30).await;
    lake.add(&mut restored, 10).await;
    lake.add(restored.elect(), 15).await;
    lake.mirror("", &["orders"]).await;

    let mut expected: Vec<i64> = (0..30).chain(20..35).collect();
    expected.sort();
    lake.table("orders").assert_offsets(expected).await;
}

/// Mirrors `mirrored` of the original's 30 records, and then lets retention take the first 15.
async fn with_a_trimmed_original(mirrored: i64) -> Lake {
    let lake = Lake::new().await;
    let mut original = Log::new("orders");
    lake.add(&mut original, mirrored).await;
    lake.mirror("", &["orders"]).await;
    lake.add(&mut original, 30 - mirrored).await;
    lake.sidecar.trim(&original, 15).await.unwrap();
    lake
}

#[tokio::test]
async fn where_retention_has_taken_the_original_its_rows_show_the_copies_and_a_rebuild_repeats_none() {
    let lake = with_a_trimmed_original(10).await;
    let mut restored = Log::new("orders");
    for count in [5, 35] {
        lake.add(&mut restored, count).await;
        lake.mirror("", &["orders"]).await;
    }
    lake.table("orders").assert_offsets(0..40).await;
    let skipped = lake.table("orders_errors").rows("kafka_offset skipped_until").await;
    assert_eq!(skipped, ["0|5", "5|10", "10|15"]);

    let done = lake.node("").run(&["rebuild", "orders", "--json"]).await.succeeded();
    assert_eq!(done.json()["tables"][0]["rows"], 40);
    lake.table("orders").assert_offsets(0..40).await;
}

#[tokio::test]
async fn a_correction_gets_a_row_and_one_that_cannot_be_compared_is_recorded_as_skipped() {
    let lake = with_a_trimmed_original(20).await;
    let mut corrected = Log::new("orders");
    let mut records = corrected.next_records(30);
    records[1].value = Some("corrected".into());
    records[2].timestamp += 1;
    records[20].value = Some("corrected".into());
    lake.sidecar.roll(corrected.push(Format::PLAIN, &records), 0..30).await.unwrap();
    lake.try_mirror("", &["orders"]).await.exited(0, &["offsets 0 to 1", "offsets 3 to 14", "earlier topic"]);
    let with_repeats = |repeats: &[i64]| {
        let mut offsets: Vec<i64> = (0..30).chain(repeats.iter().copied()).collect();
        offsets.sort();
        offsets
    };
    lake.table("orders").assert_offsets(with_repeats(&[2, 20])).await;

    for change in [&["pause", "orders", "--mirror"][..], &["resume", "orders", "--mirror", "--from", "earliest"]] {
        lake.node("").run(change).await.succeeded();
    }
    lake.mirror("", &["orders"]).await;
    lake.table("orders").assert_offsets(with_repeats(&[2, 20])).await;
    lake.node("").run(&["rebuild", "orders"]).await.succeeded();
    lake.table("orders").assert_offsets(with_repeats(&[2, 20])).await;
    assert_eq!(lake.table("orders").rows("kafka_value").await[1], hex("corrected"));
}

#[tokio::test]
async fn its_rows_show_the_copies_when_the_original_is_all_gone_or_lost_its_newest_timestamps() {
    for trimmed_until in [2, 4] {
        let lake = Lake::new().await;
        let [mut original, mut restored] = [(); 2].map(|()| Log::new("orders"));
        let mut records = original.next_records(4);
        records[..2].iter_mut().for_each(|record| record.timestamp += 100_000);
        for half in records.chunks(2) {
            let offsets = original.end..original.end + 2;
            lake.sidecar.roll(original.push(Format::PLAIN, half), offsets).await.unwrap();
        }
        lake.mirror("", &["orders"]).await;
        lake.sidecar.trim(&original, trimmed_until).await.unwrap();
        lake.sidecar.roll(restored.push(Format::PLAIN, &records).append(2), 0..6).await.unwrap();
        lake.mirror("", &["orders"]).await;
        lake.table("orders").assert_offsets(0..6).await;
    }
}
