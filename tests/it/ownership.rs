//! Tests that the archive refuses writes from a second cluster, from a process with no policy, and with a changed key.

use tonic::{Code, Request};

use crate::support::{
    archive::Archive,
    client::reply,
    expect::{assert_fails, assert_mentions, has_not_indexed_trailer},
    kafka::{
        log::Log,
        log_dir::{topic_id_text, write_cluster_id, write_partition},
    },
    node::Node,
};

fn in_cluster(archive: &Archive, id: &str) -> Node {
    let node = archive.node();
    write_cluster_id(&node.log_dir(), id);
    node
}

fn encrypting(archive: &Archive, key_byte: u8) -> Node {
    archive.node().key("main", key_byte).with("[[topics]]\nmatch = 'secret*'\nencryption_key = 'main'")
}

async fn assert_serve_is_refused(node: &Node, words: &[&str]) {
    node.run(&["serve", "--listen", "127.0.0.1:0", "--log-dir", node.log_dir().to_str().unwrap()])
        .await
        .exited(2, words);
}

#[tokio::test]
async fn a_second_cluster_is_refused_until_it_takes_over_and_the_archive_stays_whole() {
    let archive = Archive::directory().await;
    let [first, second] = [20, 10].map(|count| Log::with_records("orders", count));
    let owner = in_cluster(&archive, "first-cluster").serve().await;
    owner.copy(&first.segment(0..10)).await.unwrap();
    let intruder = in_cluster(&archive, "second-cluster");
    let before = archive.contents().await;
    let words = ["first-cluster", "second-cluster", "init --take-over"];
    write_partition(&intruder.log_dir(), &second, &[0, 10]);
    assert_serve_is_refused(&intruder, &words).await;
    intruder.tier(&[]).await.exited(2, &words);
    let doctor = intruder.run(&["doctor", "--log-dir", intruder.log_dir().to_str().unwrap()]).await.exited(1, &[]);
    assert_mentions(doctor.text(), &words);
    assert_eq!(archive.contents().await, before);

    intruder.run(&["init", "--take-over"]).await.exited(0, &["first-cluster"]);
    intruder.serve().await.copy(&second.segment(0..10)).await.unwrap();
    // A sidecar whose broker has no topics keeps running, because `restore-cluster` may need it.
    let third = in_cluster(&archive, "third-cluster").serve().await;
    assert_fails(
        third.copy(&second.segment(0..10)).await,
        Code::FailedPrecondition,
        &["second-cluster", "third-cluster"],
    );
    let former = owner.stop().await;
    write_partition(&former.log_dir(), &first, &[0, 10]);
    assert_serve_is_refused(&former, &["second-cluster has taken the archive over", "another archive"]).await;
    former.run(&["gc", "--grace", "0s", "--apply"]).await.succeeded();
    let old = former.run(&["cat", "orders", "--topic-id", &topic_id_text(&first.partition)]).await.succeeded();
    assert_eq!(old.offsets(), Vec::from_iter(0..10));

    former.run(&["init", "--take-over", "--cluster-id", "first-cluster "]).await.exited(0, &["second-cluster"]);
    former.serve().await.copy(&first.segment(10..20)).await.unwrap();
}

#[tokio::test]
async fn every_write_of_a_broker_in_another_cluster_is_refused() {
    let archive = Archive::directory().await;
    let log = Log::with_records("orders", 20);
    let sidecar = in_cluster(&archive, "first-cluster").serve().await;
    let segment = log.segment(0..10);
    sidecar.copy(&segment).await.unwrap();
    let before = archive.contents().await;

    let mut delete = Request::new(coldlog::v1::DeleteRequest { segment: Some(segment.to_proto()) });
    delete.metadata_mut().insert("coldlog-cluster-id", "named-cluster".parse().unwrap());
    assert_fails(reply(sidecar.segments().delete(delete)).await, Code::FailedPrecondition, &["named-cluster"]);

    // The broker is formatted again while its sidecar runs.
    write_cluster_id(&sidecar.node.log_dir(), "second-cluster");
    let refused = |result| assert_fails(result, Code::FailedPrecondition, &["first-cluster", "second-cluster"]);
    assert!(has_not_indexed_trailer(&refused(sidecar.copy(&log.segment(10..20)).await)));
    refused(sidecar.delete(&segment).await);
    refused(sidecar.delete_all(&log, true, 0).await);
    refused(sidecar.roll(&log, 10..20).await.map(drop));
    refused(sidecar.progress_as_leader(&log, 0).await.map(drop));
    refused(sidecar.trim(&log, 10).await);
    refused(sidecar.delete_partition(&log).await);
    assert_eq!(archive.contents().await, before);
}

#[tokio::test]
async fn take_over_does_not_create_an_archive() {
    let archive = Archive::uninitialized();
    archive.node().run(&["init", "--take-over"]).await.exited(2, &["no archive marker"]);
    archive.assert_no("").await;
}

#[tokio::test]
async fn a_process_with_no_policy_cannot_write_a_new_topic_unencrypted() {
    let archive = Archive::directory().await;
    let log = Log::with_records("secrets", 10);
    encrypting(&archive, 1).serve().await.stop().await;
    let sidecar = archive.sidecar().await;
    assert_fails(sidecar.copy(&log.segment(0..10)).await, Code::FailedPrecondition, &["--config"]);
    assert_mentions(&sidecar.stderr.text(), &["cannot upload or delete", "--config"]);
    assert_mentions(
        sidecar.node.run(&["status"]).await.exited(1, &[]).text(),
        &["cannot upload or delete", "--config"],
    );
    let bare = sidecar.stop().await;
    write_partition(&bare.log_dir(), &log, &[0, 10]);
    bare.tier(&[]).await.exited(2, &["--config", "match = \"*\""]);
    bare.run(&["gc", "--apply"]).await.exited(2, &["--config"]);
    archive.assert_no("_secrets_").await;

    bare.with("[[topics]]\nmatch = '*'").tier(&[]).await.succeeded();
    let node = encrypting(&archive, 1);
    let problems = node.run(&["verify", "--json"]).await.exited(1, &[]).json()["problems"].take();
    assert_eq!((problems[0]["kind"].as_str(), problems.as_array().unwrap().len()), (Some("plaintext"), 1));
    assert_mentions(node.run(&["doctor"]).await.exited(1, &[]).text(), &["secrets-0", "in the clear"]);
    node.run(&["trim", "secrets", "--before", "10", "--yes"]).await.succeeded();
    node.run(&["verify"]).await.succeeded();
}

#[tokio::test]
async fn a_key_whose_bytes_changed_is_refused_and_named() {
    let archive = Archive::directory().await;
    let log = Log::with_records("secrets", 20);
    encrypting(&archive, 1).serve().await.copy(&log.segment(0..10)).await.unwrap();
    for has_fingerprint in [true, false] {
        // An archive from the first release has no key fingerprints, so the key is checked against its segments.
        if !has_fingerprint {
            archive.remove("control/facts/").await;
        }
        let refused = encrypting(&archive, 2).serve().await.copy(&log.segment(10..20)).await;
        assert_fails(refused, Code::FailedPrecondition, &["`main`", "original bytes"]);
    }

    let sidecar = encrypting(&archive, 1).serve().await;
    sidecar.copy(&log.segment(10..20)).await.unwrap();
    assert_eq!(sidecar.node.run(&["cat", "secrets"]).await.succeeded().offsets(), Vec::from_iter(0..20));
}
