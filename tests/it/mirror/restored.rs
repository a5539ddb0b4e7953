//! A topic that comes back under a new id with its old records.

use super::lake::Lake;
use crate::support::kafka::log::Log;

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

#[tokio::test]
async fn it_is_known_when_retention_has_taken_the_originals_first_records_and_a_rebuild_repeats_none() {
    let lake = Lake::new().await;
    let mut original = Log::new("orders");
    lake.add(&mut original, 30).await;
    lake.mirror("", &["orders"]).await;
    lake.sidecar.trim(&original, 15).await.unwrap();
    lake.add(&mut Log::new("orders"), 40).await;
    lake.mirror("", &["orders"]).await;
    lake.table("orders").assert_offsets(0..40).await;

    let done = lake.node("").run(&["rebuild", "orders", "--json"]).await.succeeded();
    assert_eq!(done.json()["tables"][0]["rows"], 40);
    lake.table("orders").assert_offsets(0..40).await;
}
