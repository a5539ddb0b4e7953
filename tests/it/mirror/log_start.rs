//! Tests that a table starts exactly at the log start offset, and does not skip a first segment that is archived late.

use super::fixture::MirrorFixture;
use crate::support::kafka::{
    log::Log,
    log_dir::{segment_file, write_high_watermark, write_partition},
};

#[tokio::test]
async fn records_below_a_log_start_inside_a_batch_are_not_mirrored() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    fixture.add(&mut log, 40).await;
    fixture.sidecar.trim(&log, 25).await.unwrap();
    fixture.mirror("", &["orders"]).await;
    fixture.table("orders").assert_offsets(25..40).await;
    assert_eq!(fixture.table("orders_errors").rows("kafka_offset skipped_until").await, ["0|25"]);
}

#[tokio::test]
async fn a_table_starts_at_the_log_start_that_delete_records_set_on_the_broker() {
    let fixture = MirrorFixture::new().await;
    let log = Log::with_records("orders", 40);
    let sidecar = fixture.archive.node().fast_polling("broker-1").serve().await;
    sidecar.copy(&log.segment(0..40)).await.unwrap();
    sidecar.report(&[&log.starting_at(25)]).await;
    fixture.archive.node().await_offsets("orders", 25..40).await;

    fixture.mirror("", &["orders"]).await;
    fixture.table("orders").assert_offsets(25..40).await;
}

#[tokio::test]
async fn a_late_first_segment_is_a_gap_that_the_mirror_waits_for() {
    let fixture = MirrorFixture::new().await;
    let log = Log::with_records("orders", 70);
    let broker = fixture.archive.node();
    let dir = write_partition(&broker.log_dir(), &log, &[0, 20, 40, 60]);
    write_high_watermark(&broker.log_dir(), &log.partition, 70);
    let mut damaged = log.bytes(0..20).to_vec();
    damaged[100] ^= 1;
    std::fs::write(segment_file(&dir, 0, "log"), damaged).unwrap();
    broker.tier(&[]).await.exited(1, &[]);

    let blocked = fixture.try_mirror("", &["orders"]).await.exited(1, &["gap", "offsets 0 to 19"]);
    assert!(!blocked.stderr.contains("retention"), "{}", blocked.stderr);

    std::fs::write(segment_file(&dir, 0, "log"), log.bytes(0..20)).unwrap();
    broker.tier(&[]).await.succeeded();
    assert_eq!(fixture.mirror("", &["orders"]).await["skipped_offsets"], 0);
    fixture.table("orders").assert_offsets(0..60).await;
}
