//! Where a table begins: at the log start exactly, and never after a prefix that is only late.

use super::lake::Lake;
use crate::support::kafka::{
    log::Log,
    log_dir::{segment_file, write_high_watermark, write_partition},
};

#[tokio::test]
async fn no_row_lies_below_a_log_start_inside_a_batch() {
    let lake = Lake::new().await;
    let mut log = Log::new("orders");
    lake.add(&mut log, 40).await;
    lake.sidecar.trim(&log, 25).await.unwrap();
    lake.mirror("", &["orders"]).await;
    lake.table("orders").assert_offsets(25..40).await;
    assert_eq!(lake.table("orders_errors").rows("kafka_offset skipped_until").await, ["0|25"]);
}

#[tokio::test]
async fn a_table_begins_where_delete_records_left_the_broker() {
    let lake = Lake::new().await;
    let log = Log::with_records("orders", 40);
    let sidecar = lake.archive.node().lively("broker-1").serve().await;
    sidecar.copy(&log.segment(0..40)).await.unwrap();
    sidecar.report(&[&log.starting_at(25)]).await;
    lake.archive.node().await_offsets("orders", 25..40).await;

    lake.mirror("", &["orders"]).await;
    lake.table("orders").assert_offsets(25..40).await;
}

#[tokio::test]
async fn a_late_first_segment_is_a_gap_that_the_mirror_waits_for() {
    let lake = Lake::new().await;
    let log = Log::with_records("orders", 70);
    let broker = lake.archive.node();
    let dir = write_partition(&broker.log_dir(), &log, &[0, 20, 40, 60]);
    write_high_watermark(&broker.log_dir(), &log.partition, 70);
    let mut damaged = log.bytes(0..20).to_vec();
    damaged[100] ^= 1;
    std::fs::write(segment_file(&dir, 0, "log"), damaged).unwrap();
    broker.tier(&[]).await.exited(1, &[]);

    let held = lake.try_mirror("", &["orders"]).await.exited(1, &["gap", "offsets 0 to 19"]);
    assert!(!held.stderr.contains("retention"), "{}", held.stderr);

    std::fs::write(segment_file(&dir, 0, "log"), log.bytes(0..20)).unwrap();
    broker.tier(&[]).await.succeeded();
    assert_eq!(lake.mirror("", &["orders"]).await["skipped_offsets"], 0);
    lake.table("orders").assert_offsets(0..60).await;
}
