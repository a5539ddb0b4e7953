//! Tests that each topic is stored as its policy specifies, and that segments stay readable when the policy changes.

use std::{fs, os::unix::fs::PermissionsExt};

use coldlog::v1::IndexKind;
use serde_json::json;
use tonic::Code;

use crate::support::{
    MIB,
    archive::{Archive, files_under},
    client::committed,
    expect::{assert_fails, assert_mentions, assert_same_bytes, has_not_indexed_trailer},
    kafka::{
        batch::Format,
        log::{Log, time_of},
        log_dir::write_partition,
        segment::Segment,
    },
    node::Node,
    proxy::{Fault, any},
    sidecar::Sidecar,
    stores::{ENCRYPTED_RULE, Stores, contains},
    wait::until,
};

#[tokio::test]
async fn each_topic_is_stored_where_and_how_its_rule_says() {
    let stores = Stores::directories().await;
    let rules = format!("{ENCRYPTED_RULE}\n[[topics]]\nmatch = 'logs-*'\ncompression = 'ZSTD'");
    let sidecar = stores.node(&rules).serve().await;
    let logs = ["payments.eu", "logs-web", "orders"].map(|topic| Log::with_records(topic, 40_000));
    for log in &logs {
        sidecar.roll_at(log, &[0, 40_000]).await;
        stores.node(&rules).serve().await.assert_fetches(log, 0..40_000).await;
    }

    stores.default.assert_no("data/_payments").await;
    let stored = async |topic| {
        let keys = stores.default.keys(&format!("data/_{topic}_")).await;
        stores.default.get(keys.iter().find(|key| key.ends_with(".log")).unwrap()).await
    };
    assert_same_bytes(&stored("orders").await, &logs[2].bytes(0..40_000));
    assert!(stored("logs-web").await.len() < logs[1].bytes(0..40_000).len() / 2);
    let segment = &sidecar.node.ls("payments.eu").await["segments"][0];
    let sealed = stores.vault.get(&stores.vault.key(".log").await).await;
    assert_eq!((&segment["store"], &segment["stored_size"]), (&json!("vault"), &json!(sealed.len())));
}

#[tokio::test]
async fn neither_the_store_nor_the_disk_cache_holds_plaintext() {
    const SNAPSHOT: &[u8] = b"a producer snapshot";
    let stores = Stores::directories().await;
    let mut segment = Segment::of_size("payments.eu", 10 * MIB);
    segment.indexes.producer_snapshot = Some(SNAPSHOT.into());
    let sidecar = stores.node(ENCRYPTED_RULE).serve().await;
    sidecar.copy(&segment).await.unwrap();
    sidecar.assert_reads(&segment).await;
    assert_eq!(sidecar.read_index(&segment, IndexKind::ProducerSnapshot).await.unwrap().unwrap(), SNAPSHOT);

    let cache = || files_under(&sidecar.node.data_dir().join("cache"));
    until("the disk cache to fill", async || cache().len() > 5).await;
    let mut objects: Vec<Vec<u8>> = cache().iter().map(|file| fs::read(file).unwrap()).collect();
    for key in stores.vault.keys("data/").await {
        objects.push(stores.vault.get(&key).await.into());
    }
    for secret in [SNAPSHOT, &segment.bytes[MIB + 500..][..16]] {
        assert!(objects.iter().all(|object| !contains(object, secret)));
    }
    sidecar.stop().await.serve().await.assert_reads(&segment).await;
}

#[tokio::test]
async fn batches_that_the_producer_compressed_are_not_compressed_again() {
    let stores = Stores::directories().await;
    let mut log = Log::new("logs");
    let compressed = Format::all().filter(|format| format.magic == 2).last().unwrap();
    for _ in 0..200 {
        log.push(compressed, &log.next_records(10));
    }
    stores.node("[[topics]]\nmatch = '*'\ncompression = 'zstd'").serve().await.roll_at(&log, &[0, 2000]).await;
    assert_same_bytes(&stores.default.get(&stores.default.key(".log").await).await, &log.bytes(0..2000));
}

#[tokio::test]
async fn a_missing_or_wrong_key_is_named_and_a_listing_needs_none() {
    let stores = Stores::directories().await;
    let mut log = Log::with_records("payments.eu", 50);
    log.elect().append(50);
    stores.node(ENCRYPTED_RULE).serve().await.roll_at(&log, &[0, 100]).await;

    let keyless = stores.node("").without("keys");
    keyless.run(&["cat", "payments.eu"]).await.exited(1, &["key `main`", "not configured"]);
    assert_eq!(keyless.ls("payments.eu").await["end_offset"], 100);
    let wrong = stores.node("").without("keys").key("main", 9).serve().await;
    assert_fails(wrong.fetch(committed(&log, 0)).await, Code::FailedPrecondition, &["key `main` is wrong"]);
}

#[tokio::test]
async fn segments_written_under_every_earlier_policy_stay_readable() {
    let stores = Stores::directories().await;
    let log = Log::with_records("payments.eu", 400);
    for (rules, start) in [("", 0), (ENCRYPTED_RULE, 100), ("[[topics]]\nmatch = '*'\ncompression = 'zstd'", 200)] {
        stores.node(rules).serve().await.roll_at(&log, &[start, start + 100]).await;
    }
    let renamed =
        stores.vault.add_to(stores.node("[[topics]]\nmatch = '*'\nenabled = false").without("stores.vault"), "old");
    write_partition(&renamed.log_dir(), &log, &[0, 100, 200, 300]);
    assert_eq!(renamed.tier(&["--include-active"]).await.exited(0, &["enabled = false"]).json()["uploaded"], 0);
    let sidecar = renamed.serve().await;
    sidecar.assert_fetches(&log, 0..300).await;
    let refused =
        assert_fails(sidecar.copy(&log.segment(300..400)).await, Code::FailedPrecondition, &["enabled = false"]);
    assert!(has_not_indexed_trailer(&refused));

    stores
        .node("")
        .without("stores.vault")
        .run(&["cat", "payments.eu"])
        .await
        .exited(1, &["`vault`", "not configured"]);
}

#[tokio::test]
async fn a_secondary_store_that_lost_its_marker_refuses_uploads_and_init() {
    let stores = Stores::directories().await;
    let log = Log::with_records("payments.eu", 100);
    let sidecar = stores.node(ENCRYPTED_RULE).serve().await;
    stores.vault.remove("archive").await;
    assert_fails(sidecar.roll(&log, 0..100).await, Code::FailedPrecondition, &["no archive marker"]);
    sidecar.roll_at(&Log::with_records("orders", 10), &[0, 10]).await;
    sidecar.node.run(&["init"]).await.exited(2, &["`vault`", "made before"]);
    stores.vault.assert_no("").await;
}

#[tokio::test]
async fn a_secondary_store_cannot_be_used_as_the_default_store() {
    let stores = Stores::directories().await;
    stores.vault.add_to(stores.node(""), "default").run(&["ls"]).await.exited(2, &["holds data only"]);
}

#[tokio::test]
async fn a_store_and_its_copy_cannot_both_be_configured() {
    let stores = Stores::directories().await;
    let copy = Archive::directory().await;
    copy.put("archive", stores.vault.get("archive").await).await;
    let node = copy.add_to(stores.node(""), "west");
    write_partition(&node.log_dir(), &Log::with_records("orders", 20), &[0, 10]);
    for command in [&["init"][..], &["serve"], &["tier", "logs"], &["move", "orders", "--to", "west"]] {
        node.run(command).await.exited(2, &["`vault` and `west`"]);
    }
}

#[tokio::test]
async fn an_encrypted_topic_refuses_uploads_from_a_sidecar_with_no_policy() {
    let archive = Archive::directory().await;
    let log = Log::with_records("orders", 20);
    let encrypting = archive.node().key("main", 1).with("[[topics]]\nmatch = '*'\nencryption_key = 'main'");
    encrypting.serve().await.roll_at(&log, &[0, 10]).await;
    // An archive from the first release has no fact that says that it needs a policy.
    archive.remove("control/facts/").await;
    assert_fails(archive.sidecar().await.copy(&log.segment(10..20)).await, Code::FailedPrecondition, &["--config"]);
}

#[tokio::test]
async fn policy_warns_of_a_rule_that_matches_nothing() {
    let stores = Stores::directories().await;
    stores.node("").serve().await.copy(&Segment::of_size("payments_eu", 1000)).await.unwrap();
    stores.node(ENCRYPTED_RULE).run(&["policy"]).await.exited(0, &["\"payments.*\"", "matches no archived topic"]);
}

#[tokio::test]
async fn directories_that_coldlog_creates_are_closed_to_other_users() {
    let node = Node::new();
    let sidecar = Sidecar::start(node.set("stores.default", "url", "store"), &["--create"]).await;
    for dir in [sidecar.node.data_dir(), sidecar.node.root().join("store")] {
        assert_eq!(fs::metadata(dir).unwrap().permissions().mode() & 0o007, 0);
    }
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn a_secondary_store_that_denies_access_stops_only_its_own_topics() {
    let archive = Archive::directory().await;
    let (vault, proxy) = Archive::behind_proxy().await;
    vault.remove("archive").await;
    let node = vault.add_to(archive.node(), "vault");
    node.run(&["init"]).await.succeeded();
    let _expired = proxy.always(any(""), Fault::Reply(403, ""));
    node.serve().await.copy(&Segment::of_size("orders", 1000)).await.unwrap();
}

#[tokio::test]
async fn a_lost_index_is_not_an_empty_partition_whichever_store_has_the_data() {
    let stores = Stores::directories().await;
    let log = Log::with_records("payments.eu", 100);
    stores.node(ENCRYPTED_RULE).serve().await.roll_at(&log, &[0, 100]).await;
    stores.default.remove("index/").await;
    assert_fails(stores.node("").serve().await.progress(&log, 0).await, Code::FailedPrecondition, &["not ready"]);
}

/// Returns a topic rule that sets `key` to an age that the records before `offset` exceed.
fn older_than(key: &str, offset: i64) -> String {
    let age = jiff::Timestamp::now().as_millisecond() - time_of(offset);
    format!("[upkeep]\ninterval = '50ms'\n[[topics]]\nmatch = 'orders'\n{key} = '{age}ms'")
}

#[tokio::test]
async fn retention_deletes_by_age_and_by_size_and_nothing_brings_it_back() {
    let log = Log::with_records("orders", 4000);
    let by_size = format!(
        "[upkeep]\ninterval = '50ms'\n[[topics]]\nmatch = 'orders'\nretention_size = '{}B'",
        log.bytes(2000..4000).len()
    );
    for rules in [older_than("retention", 2001), by_size] {
        let stores = Stores::directories().await;
        let other = Log::with_records("other", 100);
        let writer = stores.node("").serve().await;
        writer.roll_at(&log, &[0, 1000, 2000, 3000, 4000]).await;
        writer.roll_at(&other, &[0, 100]).await;

        let sidecar = stores.node(&rules).serve().await;
        until("two segments to go", async || stores.default.keys(".live").await.len() == 3).await;
        assert!(!sidecar.roll(&log, 500..1500).await.unwrap());
        assert_fails(sidecar.fetch(committed(&log, 1999)).await, Code::OutOfRange, &[]);
        sidecar.assert_fetches(&log, 2000..4000).await;
        sidecar.assert_fetches(&other, 0..100).await;
    }
}

#[tokio::test]
async fn retention_stops_at_the_plugins_segments_and_policy_warns_of_it() {
    let stores = Stores::directories().await;
    let log = Log::with_records("orders", 300);
    let writer = stores.node("").serve().await;
    writer.copy(&log.segment(100..200)).await.unwrap();
    writer.roll_at(&log, &[0, 100]).await;
    writer.roll_at(&log, &[200, 300]).await;

    let sidecar = stores.node(&older_than("retention", 9000)).serve().await;
    until("a segment to go", async || stores.default.keys(".live").await.len() == 2).await;
    sidecar.assert_fetches(&log, 100..300).await;
    let policy = sidecar.node.run(&["policy", "--json"]).await.succeeded().json();
    assert_eq!(policy["topics"][0]["retention_owner"], "both");
    assert_mentions(policy["topics"][0]["warnings"][0].as_str().unwrap(), &["no effect", "retention.ms"]);
}

#[tokio::test]
async fn keep_local_limits_what_a_broker_may_delete() {
    let stores = Stores::directories().await;
    let log = Log::with_records("orders", 3000);
    stores.node("").serve().await.roll_at(&log, &[0, 1000, 2000, 3000]).await;
    for (rules, deletable) in [
        (older_than("keep_local", 1001), 1000),
        ("[[topics]]\nmatch = '*'\nkeep_local_size = '1KiB'".into(), 2000),
        ("[[topics]]\nmatch = '*'\nkeep_local = '100 years'".into(), 0),
    ] {
        let progress = stores.node(&rules).serve().await.progress(&log, 0).await.unwrap();
        assert_eq!((progress.tiered_until, progress.deletable_until), (3000, deletable));
    }
}

#[tokio::test]
async fn policy_explains_a_topic_that_does_not_exist_yet() {
    let stores = Stores::directories().await;
    let node = stores
        .node(&format!("{ENCRYPTED_RULE}\nretention = '7 days'\n[[topics]]\nmatch = 'payments.eu'\nenabled = false"));
    let shown =
        node.run(&["policy", "payments.eu"]).await.exited(0, &["\"payments.eu\"", "no effect", "matches first"]);
    assert_mentions(shown.text(), &["\"payments.*\" on line", "before \"payments.eu\"", "vault", "zstd", "main", "7d"]);
    let topic = node.run(&["policy", "orders", "--json"]).await.succeeded().json()["topics"][0].take();
    assert_eq!(
        [&topic["rule"], &topic["retention_owner"], &topic["store"]],
        [&json!(null), &json!(null), &json!("default")]
    );
}
