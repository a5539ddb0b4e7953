//! Tests `coldlog doctor --conformance`, the review of a bucket's rules, and the stores that may hold only data.

use aws_sdk_s3::types::{
    BucketLifecycleConfiguration, BucketVersioningStatus, ExpirationStatus, LifecycleExpiration, LifecycleRule,
    LifecycleRuleFilter, NoncurrentVersionExpiration, VersioningConfiguration,
};
use serde_json::Value;

use crate::support::{
    archive::{Archive, Bucket, minio_endpoint, required_env, s3_client},
    kafka::{log::Log, log_dir::write_partition},
    node::Node,
    proxy::{Fault, Op, on},
};

/// Returns the status and the detail of each finding of one check.
fn findings(report: &Value, check: &str) -> Vec<String> {
    let found = report["checks"].as_array().unwrap().iter().filter(|finding| finding["check"] == check);
    found
        .map(|finding| format!("{}: {}", finding["status"].as_str().unwrap(), finding["detail"].as_str().unwrap()))
        .collect()
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn the_conformance_suite_passes_and_leaves_the_archive_as_it_was() {
    for archive in [Archive::directory().await, Archive::minio().await] {
        archive.seed([&Log::with_records("orders", 10).segment(0..10)]).await;
        let before = archive.keys("").await;
        let report = archive.node().run(&["doctor", "--conformance", "--json"]).await.succeeded().json();
        assert_eq!(findings(&report, "paged listing"), ["ok: as coldlog requires"]);
        assert_eq!(archive.keys("").await, before);
    }
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn the_conformance_suite_finds_a_store_that_does_not_delete() {
    let (archive, proxy) = Archive::behind_proxy().await;
    let _fault = proxy.always(on(Op::Delete, "conformance-"), Fault::Reply(204, ""));
    let report = archive.node().run(&["doctor", "--conformance", "--json"]).await.exited(1, &[]).json();
    assert_eq!(
        findings(&report, "round trip"),
        ["failed: round/empty can be read, but it was deleted or never written"]
    );
    assert_eq!(findings(&report, "ranges"), ["ok: as coldlog requires"]);
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn rules_that_delete_or_bill_for_the_archive_are_reported_until_they_are_corrected() {
    let client = s3_client(&minio_endpoint());
    let name = format!("rules-{:x}", rand::random::<u64>());
    client.create_bucket().bucket(&name).send().await.unwrap();
    let bucket =
        Bucket { client: client.clone(), name: name.clone(), prefix: "prod/".into(), endpoint: minio_endpoint() };
    let node = Archive::S3(bucket).node();
    node.run(&["init"]).await.succeeded();
    let review = async |code| findings(&node.run(&["doctor", "--json"]).await.exited(code, &[]).json(), "bucket rules");
    let healthy = ["ok: nothing in its lifecycle rules or versioning affects the archive"];
    assert_eq!(review(0).await, healthy);

    let rule = |id: &str, prefix: &str| {
        let filter = LifecycleRuleFilter::builder().prefix(prefix).build();
        LifecycleRule::builder().id(id).status(ExpirationStatus::Enabled).filter(filter)
    };
    let expiry =
        |prefix| rule("monthly", prefix).expiration(LifecycleExpiration::builder().days(30).build()).build().unwrap();
    let set_rules = async |rules| {
        let rules = BucketLifecycleConfiguration::builder().set_rules(Some(rules)).build().unwrap();
        client.put_bucket_lifecycle_configuration().bucket(&name).lifecycle_configuration(rules).send().await.unwrap();
    };
    set_rules(vec![expiry("")]).await;
    let versioning = VersioningConfiguration::builder().status(BucketVersioningStatus::Enabled).build();
    client.put_bucket_versioning().bucket(&name).versioning_configuration(versioning).send().await.unwrap();
    let found = review(1).await;
    assert_eq!(found[0], "failed: the lifecycle rule monthly deletes objects of the archive");
    assert!(found[1].starts_with("warning: versioning keeps and bills"), "{found:?}");

    let old_versions = NoncurrentVersionExpiration::builder().noncurrent_days(1).build();
    set_rules(vec![
        expiry("scratch/"),
        rule("versions", "").noncurrent_version_expiration(old_versions).build().unwrap(),
    ])
    .await;
    assert_eq!(review(0).await, healthy);
}

#[tokio::test]
async fn swift_cannot_hold_the_index() {
    let node = Node::new().set("stores.default", "url", "swift://logs/prod");
    node.set("stores.default", "endpoint", "http://127.0.0.1:1").run(&["init"]).await.exited(2, &["its listings lag"]);
}

#[tokio::test]
#[ignore = "needs HDFS: run make test"]
async fn webhdfs_holds_a_whole_archive() {
    let url = format!("{}/archives/{:x}", required_env("COLDLOG_TEST_WEBHDFS_URL"), rand::random::<u64>());
    let node = Node::new().set("stores.default", "url", url).set("stores.default", "user", "coldlog");
    let mut log = Log::with_records("orders", 10);
    let end = log.fill(20 << 20).end;
    write_partition(&node.log_dir(), log.append(1), &[0, 10, end]);
    node.tier(&[]).await.succeeded();
    node.await_offsets("orders", 0..end).await;
    node.run(&["verify", "--deep"]).await.succeeded();
}
