//! Tests `coldlog ls`.

use serde_json::json;

use crate::support::{
    archive::Archive,
    expect::assert_mentions,
    kafka::{
        log::{Log, time_of},
        log_dir::{topic_id_text, write_partition},
    },
};

#[tokio::test]
async fn ls_shows_each_segment_with_its_origin_and_each_gap() {
    let archive = Archive::directory().await;
    let mut log = Log::with_records("orders", 150);
    log.elect().append(300);
    let sidecar = archive.sidecar().await;
    sidecar.copy(&log.segment(0..100)).await.unwrap();
    sidecar.roll_at(&log, &[100, 200]).await;
    let node = archive.node();
    write_partition(&node.log_dir(), &log, &[300, 400]);
    node.tier(&[]).await.succeeded();

    let mut partition = node.ls("orders").await;
    for segment in partition["segments"].as_array_mut().unwrap() {
        assert!(segment.as_object_mut().unwrap().remove("id").unwrap().is_string());
    }
    let segments =
        [(0, "plugin", 0, 0), (100, "api", 0, 1), (300, "tier", 1, 1)].map(|(start, origin, first, last)| {
            json!({
                "start_offset": start, "end_offset": start + 100, "size": log.bytes(start..start + 100).len(), "stored_size": log.bytes(start..start + 100).len(), "store": "default",
                "max_timestamp": time_of(start + 99), "origin": origin, "first_epoch": first, "last_epoch": last,
            })
        });
    let gaps = json!([{"start": 200, "end": 300}]);
    assert_eq!(
        partition,
        json!({"partition": 0, "start_offset": 0, "end_offset": 400, "gaps": gaps, "log_version": 0, "segments": segments})
    );

    let bytes = log.bytes(0..200).len() + log.bytes(300..400).len();
    let topic = json!({"topic": "orders", "topic_id": topic_id_text(&log.partition), "partitions": 1, "segments": 3, "bytes": bytes, "stored_bytes": bytes});
    assert_eq!(node.run(&["ls", "--json"]).await.succeeded().json(), json!([topic]));
    assert_mentions(node.run(&["ls"]).await.succeeded().text(), &["orders"]);
    assert_mentions(node.run(&["ls", "orders"]).await.succeeded().text(), &["gap", "2023-11-14"]);
}

#[tokio::test]
async fn a_topic_with_nothing_archived_is_not_shown() {
    let archive = Archive::directory().await;
    let sidecar = archive.sidecar().await;
    let segment = Log::with_records("deleted", 10).roll();
    sidecar.copy(&segment).await.unwrap();
    sidecar.delete(&segment).await.unwrap();

    assert_eq!(archive.node().run(&["ls", "--json"]).await.succeeded().json(), json!([]));
    for command in ["ls", "cat"] {
        archive.node().run(&[command, "unknown"]).await.exited(1, &["unknown"]);
    }
}

#[tokio::test]
async fn a_topic_name_selects_the_newest_topic_unless_an_id_is_given() {
    let archive = Archive::directory().await;
    // The newest topic has neither the highest nor the lowest id. The first id begins with a hyphen in base64url.
    let logs = [(0xfb, 10), (0x01, 30), (0x80, 20)].map(|(id_byte, count)| {
        let mut log = Log::with_records("orders", count);
        log.partition.topic_id = vec![id_byte; 16].into();
        log
    });
    for log in &logs {
        archive.seed([&log.segment(0..log.end)]).await;
    }

    let node = archive.node();
    assert_eq!(node.ls("orders").await["end_offset"], 20);
    assert_eq!(node.run(&["cat", "orders"]).await.succeeded().offsets().len(), 20);
    let oldest = topic_id_text(&logs[0].partition);
    assert_eq!(
        node.run(&["ls", "orders", "--topic-id", &oldest, "--json"]).await.succeeded().json()["topic_id"],
        oldest
    );
    assert_eq!(node.run(&["cat", "orders", "--topic-id", &oldest]).await.succeeded().offsets().len(), 10);
}
