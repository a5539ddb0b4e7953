//! Tests the deletion of whole topics. Only a call from the broker, or an operator's purge of a topic that no broker
//! has, may delete one.

use std::fs;

use coldlog::v1::Cluster;
use tonic::Code;

use crate::support::{
    archive::Archive,
    expect::{assert_fails, assert_mentions},
    kafka::{
        log::Log,
        log_dir::{topic_id_text, write_cluster_id, write_partition},
    },
    node::{Node, Outcome},
    proxy::{Fault, Op, on},
    sidecar::Sidecar,
    wait::until,
};

async fn purge(node: &Node, log: &Log) -> Outcome {
    node.run(&["gc", "--topic-id", &topic_id_text(&log.partition), "--grace", "0s", "--apply"]).await
}

fn names_a_topic_on_no_broker(cluster: &Cluster) -> bool {
    cluster.problems.iter().any(|problem| problem.contains("no broker has topic orders"))
}

async fn assert_unlisted(archive: &Archive) {
    let node = archive.node();
    node.status_when("the topic to go", |cluster| cluster.topics.is_empty()).await;
    assert!(!node.run(&["policy"]).await.succeeded().text().contains("orders"));
    assert_eq!(node.replay(&[]).await.connect().await.topics().await, [""; 0]);
}

#[tokio::test]
async fn a_topic_that_a_broker_has_is_not_purged() {
    let archive = Archive::directory().await;
    let log = Log::with_records("orders", 10);
    let broker = archive.node().fast_polling("one");
    let node = archive.node();
    write_partition(&broker.log_dir(), &log, &[0, 10]);
    let sidecar = broker.serve().await;
    sidecar.copy(&log.segment(0..10)).await.unwrap();
    purge(&node, &log).await.exited(1, &["cannot purge orders", "sidecar one", "delete the topic in Kafka"]);

    sidecar.stop().await;
    purge(&node, &log).await.exited(1, &["coldlog forget one"]);
    archive.key(".log").await;
    node.run(&["forget", "one"]).await.succeeded();
    purge(&node, &log).await.succeeded();
    archive.assert_no(".log").await;
    assert_unlisted(&archive).await;
}

#[tokio::test]
async fn a_sidecar_with_no_log_dir_learns_its_brokers_topics_from_the_plugin() {
    let archive = Archive::directory().await;
    let log = Log::with_records("orders", 10);
    let sidecar = Sidecar::start(archive.node().fast_polling("one"), &["--listen", "127.0.0.1:0"]).await;
    let node = archive.node();
    sidecar.copy(&log.segment(0..10)).await.unwrap();
    purge(&node, &log).await.exited(1, &["cannot tell", "--log-dir"]);
    let stopped = sidecar.stop().await;
    purge(&node, &log).await.exited(1, &["never saw", "coldlog forget one"]);

    let sidecar = Sidecar::start(stopped, &["--listen", "127.0.0.1:0"]).await;
    sidecar.report(&[&log]).await;
    until("the report", async || purge(&node, &log).await.exited(1, &[]).stderr.contains("has this topic, and")).await;
    sidecar.report(&[]).await;
    node.status_when("the topic to be named", names_a_topic_on_no_broker).await;
    purge(&node, &log).await.succeeded();
}

#[tokio::test]
async fn reformatting_a_cluster_with_the_same_id_deletes_nothing() {
    let archive = Archive::directory().await;
    let log = Log::with_records("orders", 10);
    let broker = archive.node().fast_polling("one").set("upkeep", "interval", "100ms");
    write_cluster_id(&broker.log_dir(), "same-id");
    let dir = write_partition(&broker.log_dir(), &log, &[0, 10]);
    let sidecar = broker.serve().await;
    sidecar.copy(&log.segment(0..10)).await.unwrap();
    let broker = sidecar.stop().await;

    fs::remove_dir_all(dir).unwrap();
    let sidecar = broker.serve().await;
    let node = archive.node();
    until("a sweep", async || sidecar.stderr.text().contains("swept the archive")).await;
    let cluster = node.status_when("the topic to be named", names_a_topic_on_no_broker).await;
    assert_mentions(&cluster.problems.join("\n"), &[&topic_id_text(&log.partition)]);
    let gc = node.run(&["gc", "--grace", "0s", "--apply", "--json"]).await.succeeded().json();
    assert_eq!(gc["suspects"][0]["topic_id"], topic_id_text(&log.partition));
    assert_eq!(node.run(&["cat", "orders"]).await.succeeded().offsets(), Vec::from_iter(0..10));
}

#[tokio::test]
async fn gc_does_not_advise_purging_an_older_topic_that_a_broker_has() {
    let archive = Archive::directory().await;
    let [old, new] = [(); 2].map(|()| Log::with_records("orders", 10));
    let broker = archive.node();
    write_partition(&broker.log_dir(), &old, &[0, 10]);
    let sidecar = broker.serve().await;
    for log in [&old, &new] {
        sidecar.copy(&log.segment(0..10)).await.unwrap();
    }
    assert_eq!(archive.node().run(&["gc", "--json"]).await.succeeded().json()["suspects"], serde_json::json!([]));
}

#[tokio::test]
async fn a_topic_that_kafka_deleted_is_gone_and_refuses_late_copies() {
    let archive = Archive::directory().await;
    let log = Log::with_records("orders", 30);
    let sidecar = archive.sidecar().await;
    for offsets in [0..10, 10..20] {
        sidecar.copy(&log.segment(offsets)).await.unwrap();
    }
    for _ in 0..2 {
        sidecar.delete_all(&log, true, 0).await.unwrap();
    }
    assert_fails(sidecar.copy(&log.segment(20..30)).await, Code::FailedPrecondition, &["was deleted"]);
    archive.assert_no(".log").await;
    assert_unlisted(&archive).await;
}

#[tokio::test]
async fn a_topic_that_was_deleted_segment_by_segment_is_gone_after_gc() {
    let archive = Archive::directory().await;
    let segment = Log::with_records("orders", 10).roll();
    let sidecar = archive.node().fast_polling("one").serve().await;
    let node = archive.node();
    write_cluster_id(&sidecar.node.log_dir(), "cluster");
    sidecar.copy(&segment).await.unwrap();
    sidecar.delete(&segment).await.unwrap();
    until("gc", async || node.run(&["gc", "--apply"]).await.succeeded().text().contains("empty topic")).await;
    assert_mentions(node.run(&["gc"]).await.succeeded().text(), &["To delete: 0"]);
    assert_unlisted(&archive).await;
}

#[tokio::test]
async fn a_late_delete_keeps_a_partition_whose_tiering_is_enabled_again() {
    let archive = Archive::directory().await;
    let log = Log::with_records("orders", 20);
    let sidecar = archive.sidecar().await;
    sidecar.copy(&log.segment(0..10)).await.unwrap();
    sidecar.delete_all(&log, false, 0).await.unwrap();
    archive.key(".log").await;

    sidecar.delete_all(&log, false, i64::MAX).await.unwrap();
    archive.assert_no(".log").await;
    sidecar.copy(&log.segment(10..20)).await.unwrap();
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn disabling_tiering_leaves_no_gap_when_the_delete_is_interrupted() {
    let (archive, proxy) = Archive::behind_proxy().await;
    let log = Log::with_records("orders", 40);
    let sidecar = archive.sidecar().await;
    let segments = [0..10, 10..20, 20..30, 30..40].map(|it| log.segment(it));
    for segment in &segments {
        sidecar.copy(segment).await.unwrap();
    }
    let refusal = proxy.always(on(Op::Put, &segments[2].hex_id()), Fault::Reply(403, ""));
    sidecar.delete_all(&log, false, i64::MAX).await.unwrap_err();
    assert_eq!(archive.node().run(&["cat", "orders"]).await.succeeded().offsets(), Vec::from_iter(0..30));

    refusal.lift();
    sidecar.delete_all(&log, false, i64::MAX).await.unwrap();
    archive.assert_no(".log").await;
}
