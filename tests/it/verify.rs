//! Tests `coldlog verify`, its `--repair` flag, and the background scrub.

use serde_json::{Value, json};

use crate::support::{
    MIB,
    archive::Archive,
    expect::assert_mentions,
    kafka::{log::Log, segment::Segment},
    node::Node,
    stores::{ENCRYPTED_RULE, Stores},
    wait::until,
};

/// Returns the kind and the start offset of each problem.
fn problems(report: &Value) -> Value {
    report["problems"]
        .as_array()
        .unwrap()
        .iter()
        .map(|problem| json!([problem["kind"], problem["start_offset"]]))
        .collect()
}

async fn object(archive: &Archive, segment: &Segment, suffix: &str) -> String {
    archive.keys(&segment.hex_id()).await.into_iter().find(|key| key.ends_with(suffix)).unwrap()
}

async fn flip_a_byte(archive: &Archive, key: &str) {
    let mut bytes = archive.get(key).await.to_vec();
    bytes[20] ^= 1;
    archive.put(key, bytes.into()).await;
}

async fn assert_each_fault_is_named(archive: Archive) {
    let mut log = Log::new("orders");
    let segments = [(); 8].map(|()| log.append(10).roll());
    archive.seed(segments.iter().filter(|segment| segment.offsets.start != 60)).await;
    let short = object(&archive, &segments[2], ".log").await;
    archive.remove(&object(&archive, &segments[0], ".log").await).await;
    archive.remove(&object(&archive, &segments[1], ".meta").await).await;
    archive.put(&short, segments[2].bytes.slice(1..)).await;
    flip_a_byte(&archive, &object(&archive, &segments[3], ".meta").await).await;
    flip_a_byte(&archive, &object(&archive, &segments[4], ".log").await).await;
    let node = archive.node();
    let before = archive.keys("").await;

    let quick = node.run(&["verify", "--json"]).await.exited(1, &[]).json();
    assert_eq!(problems(&quick), json!([["missing", 0], ["missing", 10], ["short", 20], ["corrupt", 30], ["gap", 60]]));
    let deep = node.run(&["verify", "orders", "--deep", "--json"]).await.exited(1, &[]).json();
    assert_eq!((&problems(&deep)[4], &deep["segments"]), (&json!(["corrupt", 40]), &json!(7)));
    assert_mentions(node.run(&["verify"]).await.text(), &[&short, "offsets 60 to 69"]);
    assert_eq!(archive.keys("").await, before);
    node.run(&["verify", "odrers"]).await.exited(1, &["odrers"]);
}

#[tokio::test]
async fn each_fault_is_named_in_a_directory() {
    assert_each_fault_is_named(Archive::directory().await).await;
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn each_fault_is_named_in_minio() {
    assert_each_fault_is_named(Archive::minio().await).await;
}

#[tokio::test]
async fn a_deep_verify_decrypts_and_decompresses_and_any_verify_names_a_missing_key() {
    let stores = Stores::directories().await;
    stores.node(ENCRYPTED_RULE).serve().await.copy(&Segment::of_size("payments.eu", 3 * MIB)).await.unwrap();
    stores.node("").run(&["verify", "--deep"]).await.succeeded();

    let report = stores.node("").without("keys.main").run(&["verify", "--json"]).await.exited(1, &[]).json();
    assert_eq!(problems(&report), json!([["unchecked", 0]]));
    assert_mentions(&report.to_string(), &["key `main`"]);
}

#[tokio::test]
async fn repair_rebuilds_a_lost_index_without_restoring_deleted_segments() {
    let stores = Stores::directories().await;
    let node = || stores.node(&format!("{ENCRYPTED_RULE}\nkeep_deleted = '1d'"));
    let sidecar = node().serve().await;
    let trimmed = Log::with_records("payments.a", 200);
    let mut from_plugin = Log::new("payments.b");
    sidecar.roll_at(&trimmed, &[0, 100]).await;
    sidecar.roll_at(&trimmed, &[50, 200]).await;
    sidecar.trim(&trimmed, 100).await.unwrap();
    let deleted = from_plugin.append(10).roll();
    let kept = from_plugin.append(10).roll();
    for segment in [&deleted, &kept] {
        sidecar.copy(segment).await.unwrap();
    }
    sidecar.delete(&deleted).await.unwrap();
    let node = sidecar.stop().await;
    node.run(&["rekey", "payments.b", "--to", "next"]).await.exited(1, &["1 deleted segments"]);
    let offsets = async |node: &Node, topic| node.run(&["cat", topic]).await.succeeded().offsets();

    stores.default.remove("index/").await;
    let report = node.run(&["verify", "--json"]).await.exited(1, &[]).json();
    assert_eq!(problems(&report), json!([["index_lost", null], ["index_lost", null]]));
    assert_eq!(node.run(&["verify", "--repair", "--deep", "--json"]).await.succeeded().json()["repaired"], 2);
    assert_eq!(offsets(&node, "payments.a").await, (100..200).collect::<Vec<_>>());
    assert_eq!(offsets(&node, "payments.b").await, (10..20).collect::<Vec<_>>());
    // The segments that `keep_deleted` retains survive the loss of the index.
    assert_eq!(node.run(&["cat", "payments.b", "--include-deleted"]).await.offsets(), (0..20).collect::<Vec<_>>());
}

#[tokio::test]
async fn a_lost_index_is_named_by_every_reader_and_not_rebuilt_without_every_store() {
    let stores = Stores::directories().await;
    stores.node(ENCRYPTED_RULE).serve().await.copy(&Segment::of_size("payments.eu", 1000)).await.unwrap();
    stores.node(ENCRYPTED_RULE).serve().await.copy(&Segment::of_size("orders", 1000)).await.unwrap();
    stores.default.remove("index/").await;

    for command in [&["ls"][..], &["cat", "payments.eu"], &["restore", "orders", "--into", "out"]] {
        stores.node("").run(command).await.exited(1, &["not ready", "verify --repair"]);
    }
    stores.default.node().run(&["verify", "--repair"]).await.exited(1, &["`vault` is not configured"]);
    stores.default.assert_no("index/").await;
}

#[tokio::test]
async fn repair_reports_the_segments_that_it_could_not_index() {
    let archive = Archive::directory().await;
    let mut log = Log::new("orders");
    let segments = [(); 4].map(|()| log.append(10).roll());
    archive.seed(&segments).await;
    archive.remove("index/").await;
    archive.remove(&object(&archive, &segments[0], ".meta").await).await;
    flip_a_byte(&archive, &object(&archive, &segments[1], ".meta").await).await;
    archive.put(&object(&archive, &segments[3], ".log").await, segments[3].bytes.slice(1..)).await;

    let report = archive.node().run(&["verify", "--repair", "--json"]).await.exited(1, &[]).json();
    assert_eq!(problems(&report), json!([["corrupt", null], ["short", null], ["missing", null]]));
    assert_mentions(&report.to_string(), &[&segments[0].hex_id(), &segments[1].hex_id(), &segments[3].hex_id()]);
}

#[tokio::test]
async fn the_scrub_finds_corruption_and_clears_it_once_repaired() {
    let archive = Archive::directory().await;
    let segment = Log::with_records("orders", 10).roll();
    archive.seed([&segment]).await;
    let key = archive.key(".log").await;
    flip_a_byte(&archive, &key).await;
    let sidecar = archive.node().with("[upkeep]\ninterval = '100ms'\nscrub_rate = '100MiB/s'").serve().await;

    until("the scrub to find it", async || sidecar.stderr.text().contains("the scrub found")).await;
    let corrupt = async || sidecar.metric("coldlog_scrub_problems{kind=\"corrupt\"}").await;
    until("the scrub to count it", async || corrupt().await == 1.0).await;
    assert_mentions(&sidecar.stderr.text(), &["corrupt", &key]);
    flip_a_byte(&archive, &key).await;
    until("a clean scrub", async || corrupt().await == 0.0).await;
}
