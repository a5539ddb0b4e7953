//! Tests `coldlog trim`.

use crate::support::{
    archive::Archive,
    expect::assert_mentions,
    kafka::{log::Log, log_dir::write_partition},
    wait::until,
};

#[tokio::test]
async fn trim_erases_up_to_the_exact_offset_and_tier_does_not_upload_it_again() {
    let archive = Archive::uninitialized();
    let log = Log::with_records("orders", 300);
    let node = archive.node();
    write_partition(&node.log_dir(), &log, &[0, 100, 200, 300]);
    node.tier(&[]).await.succeeded();
    let before = archive.contents().await;
    let plan = node.run(&["trim", "orders", "--before", "155"]).await.succeeded();
    assert_mentions(plan.text(), &["would erase the records before offset 155", "segments: 1", "--yes"]);
    node.run(&["trim", "orders", "--before", "301", "--yes"]).await.exited(1, &["up to 300"]);
    node.run(&["trim", "orders", "--before", "1700000155000", "--yes"]).await.exited(1, &["2023-11-14T22:15:55Z"]);
    node.run(&["trim", "orders", "--before", "5", "--partition", "1", "--yes"]).await.exited(1, &["no partition 1"]);
    node.run(&["trim", "orders", "--yes"]).await.exited(2, &["--before"]);
    assert_eq!(archive.contents().await, before);

    let trimmed = node.run(&["trim", "orders", "--before", "2023-11-14T22:15:55Z", "--yes", "--json"]).await;
    assert_eq!(trimmed.succeeded().json()["partitions"][0]["start_offset"], 155);
    assert_eq!(node.tier(&[]).await.succeeded().json()["uploaded"], 0);
    assert_eq!(node.run(&["cat", "orders"]).await.succeeded().offsets(), Vec::from_iter(155..300));
    assert_eq!(archive.keys(".log").await.len(), 2);
    let restored = node.run(&["restore", "orders", "--into", "out", "--json"]).await.succeeded().json();
    assert_eq!(restored["partitions"][0]["start_offset"], 155);
}

#[tokio::test]
async fn trim_refuses_to_erase_records_that_kafka_still_serves() {
    let archive = Archive::directory().await;
    let mut log = Log::with_records("orders", 200);
    let node = archive.node();
    let sidecar = archive.sidecar().await;
    write_partition(&node.log_dir(), &log, &[0, 100, 200]);
    node.tier(&[]).await.succeeded();
    sidecar.copy(&log.segment(100..200)).await.unwrap();
    let trim = ["trim", "orders", "--before", "155", "--yes"];
    node.run(&trim).await.exited(1, &["from offset 100", "kafka-delete-records"]);

    log.epochs[0].start_offset = 155;
    sidecar.report(&[&log]).await;
    until("the log start", async || node.run(&trim).await.code == Some(0)).await;
    assert_eq!(node.run(&["cat", "orders"]).await.succeeded().offsets(), Vec::from_iter(155..200));
}
