//! Tests `coldlog move` and `coldlog rekey`, including with concurrent readers, when killed, and when they run
//! together.

use serde_json::json;
use tonic::Code;

use crate::support::{
    MIB,
    archive::Archive,
    expect::assert_fails,
    kafka::{log::Log, segment::Segment},
    proxy::{Fault, Op, on},
    stores::{ENCRYPTED_RULE, Stores},
    wait::abandon,
};

const TOPIC: &str = "payments.eu";

async fn seed(stores: &Stores, rules: &str, sizes: &[usize]) -> Vec<Segment> {
    let sidecar = stores.node(rules).serve().await;
    let mut log = Log::new(TOPIC);
    let segments: Vec<_> = sizes.iter().map(|size| log.fill(*size).roll()).collect();
    for segment in &segments {
        sidecar.copy(segment).await.unwrap();
    }
    segments
}

async fn assert_only_in(store: &Archive, other: &Archive, stores: &Stores, segments: &[Segment]) {
    other.assert_no("data/").await;
    assert_eq!(store.keys("data/").await.len(), 2 * segments.len());
    assert_eq!(stores.default.keys(".live").await.len(), segments.len());
    let sidecar = stores.node("").serve().await;
    for segment in segments {
        sidecar.assert_reads(segment).await;
    }
}

#[tokio::test]
async fn a_topic_moves_between_stores_during_a_read_and_without_its_key() {
    let stores = Stores::directories().await;
    let segments = seed(&stores, ENCRYPTED_RULE, &[20 * MIB, 1000]).await;
    let first_names = stores.vault.keys("data/").await;
    let reader = stores.node("").cache("4MiB", "0").serve().await;
    let mut halfway = reader.open(&segments[0], 0, None).await.unwrap();
    let mut read = halfway.next().await.unwrap().unwrap().to_vec();

    let mover = stores.node("").without("keys");
    let moved = mover.run(&["move", TOPIC, "--to", "default", "--json"]).await.succeeded();
    assert_eq!(moved.json(), json!({ "changed": 2, "skipped": 0, "failed": 0 }));
    read.extend(halfway.rest().await.unwrap());
    assert!(read == segments[0].bytes);
    assert_only_in(&stores.default, &stores.vault, &stores, &segments).await;

    mover.run(&["move", TOPIC, "--to", "vault"]).await.exited(0, &["still sends new segments to `default`"]);
    // The objects have new names, so a late delete from the first move cannot remove them.
    assert!(stores.vault.keys("data/").await.iter().all(|name| !first_names.contains(name)));
    assert_only_in(&stores.vault, &stores.default, &stores, &segments).await;
    reader.assert_reads(&segments[1]).await;
    assert_eq!(mover.run(&["move", TOPIC, "--to", "vault", "--json"]).await.succeeded().json()["skipped"], 2);
    mover.run(&["move", TOPIC, "--to", "attic"]).await.exited(2, &["`attic`", "`vault`"]);
}

#[tokio::test]
async fn a_damaged_segment_is_not_moved_and_the_rest_are() {
    let stores = Stores::directories().await;
    seed(&stores, "", &[5000, 5000]).await;
    let damaged = stores.default.keys(".log").await.remove(0);
    let mut bytes = stores.default.get(&damaged).await.to_vec();
    bytes[100] ^= 1;
    stores.default.put(&damaged, bytes.into()).await;
    let moved = stores.node("").run(&["move", TOPIC, "--to", "vault", "--json"]).await.exited(1, &["checksum"]);
    assert_eq!(moved.json(), json!({ "changed": 1, "skipped": 0, "failed": 1 }));
    assert_eq!((stores.default.key(".log").await, stores.vault.keys(".log").await.len()), (damaged, 1));
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn a_move_that_is_killed_at_any_step_resumes_and_leaves_no_orphan() {
    let steps = [(Op::Get, ".log"), (Op::Put, ".meta"), (Op::Put, ".live"), (Op::Delete, ".live")];
    for (op, part) in steps {
        let (default, proxy) = Archive::behind_proxy().await;
        let stores = Stores::with_default_store(default).await;
        let segments = seed(&stores, ENCRYPTED_RULE, &[9 * MIB, 5000]).await;
        let node = stores.node("");
        let hang = proxy.always(on(op, part), Fault::Hold);
        abandon(node.run(&["move", TOPIC, "--to", "default"]), hang.await_hits(1)).await;
        hang.lift();
        stores.node("").serve().await.assert_reads(&segments[0]).await;

        node.run(&["move", TOPIC, "--to", "default"]).await.succeeded();
        assert_only_in(&stores.default, &stores.vault, &stores, &segments).await;
    }
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn a_copy_that_arrives_damaged_never_replaces_the_good_one() {
    let (default, proxy) = Archive::behind_proxy().await;
    let stores = Stores::with_default_store(default).await;
    let segments = seed(&stores, ENCRYPTED_RULE, &[5000]).await;
    let node = stores.node("");
    let damage = async { stores.default.put(&stores.default.key(".log").await, vec![0; 9000].into()).await };
    let moving = node.run(&["move", TOPIC, "--to", "default"]);
    proxy.once(on(Op::Get, ".log"), Fault::Hold).interpose(moving, damage).await.exited(1, &["checksum"]);
    node.serve().await.assert_reads(&segments[0]).await;
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn a_rekey_that_finishes_after_a_move_loses_nothing_and_still_retires_the_key() {
    let (default, proxy) = Archive::behind_proxy().await;
    let stores = Stores::with_default_store(default).await;
    let segments = seed(&stores, ENCRYPTED_RULE, &[5000]).await;
    let node = stores.node("");
    let moving = async { drop(stores.node("").run(&["move", TOPIC, "--to", "default"]).await.succeeded()) };
    let rekeying = node.run(&["rekey", TOPIC, "--to", "next"]);
    proxy.once(on(Op::Put, ".live"), Fault::Hold).interpose(rekeying, moving).await.succeeded();
    assert_only_in(&stores.default, &stores.vault, &stores, &segments).await;
    stores.node("").without("keys.main").serve().await.assert_reads(&segments[0]).await;
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn a_running_move_does_not_undo_a_rekey() {
    let (default, proxy) = Archive::behind_proxy().await;
    let stores = Stores::with_default_store(default).await;
    let segments = seed(&stores, ENCRYPTED_RULE, &[5000]).await;
    let node = stores.node("");
    let rekeying = async { drop(stores.node("").run(&["rekey", TOPIC, "--to", "next"]).await.succeeded()) };
    let moving = node.run(&["move", TOPIC, "--to", "default"]);
    proxy.once(on(Op::Put, ".log"), Fault::Hold).interpose(moving, rekeying).await.succeeded();
    stores.vault.assert_no("data/").await;
    stores.node("").without("keys.main").serve().await.assert_reads(&segments[0]).await;
}

#[tokio::test]
async fn deleted_segments_that_are_kept_still_need_their_store_and_key() {
    let stores = Stores::directories().await;
    let segments = seed(&stores, ENCRYPTED_RULE, &[5000, 5000]).await;
    stores.node(&format!("{ENCRYPTED_RULE}\nkeep_deleted = '1d'")).serve().await.delete(&segments[0]).await.unwrap();
    for [command, to] in [["rekey", "next"], ["move", "default"]] {
        let report = stores.node("").run(&[command, TOPIC, "--to", to, "--json"]).await.exited(1, &["keep_deleted"]);
        assert_eq!(report.json(), json!({ "changed": 1, "skipped": 0, "failed": 0, "kept": 1 }));
    }
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn a_segment_deleted_during_its_move_does_not_come_back() {
    let (default, proxy) = Archive::behind_proxy().await;
    let stores = Stores::with_default_store(default).await;
    let segments = seed(&stores, "", &[5000]).await;
    let node = stores.node("");
    let sidecar = stores.node("").serve().await;
    let moving = node.run(&["move", TOPIC, "--to", "vault"]);
    let delete = async { sidecar.delete(&segments[0]).await.unwrap() };
    proxy.once(on(Op::Put, ".live"), Fault::Hold).interpose(moving, delete).await.succeeded();
    assert_only_in(&stores.vault, &stores.default, &stores, &[]).await;
    assert_fails(sidecar.read_all(&segments[0]).await, Code::NotFound, &[]);
}

#[tokio::test]
async fn a_rekey_retires_the_old_key_without_rewriting_any_log() {
    let stores = Stores::directories().await;
    let segments = seed(&stores, ENCRYPTED_RULE, &[2 * MIB, 5000]).await;
    let logs = stores.vault.keys(".log").await;
    let before = stores.vault.get(&logs[0]).await;
    // This reader lists the partition before the rekey, so it has the old index entries cached.
    let reader = stores.node("").without("keys.main").serve().await;
    assert_fails(reader.read_all(&segments[0]).await, Code::FailedPrecondition, &["key `main`"]);

    let rekeyed = stores
        .node(ENCRYPTED_RULE)
        .run(&["rekey", TOPIC, "--to", "next", "--json"])
        .await
        .exited(0, &["still encrypts"]);
    assert_eq!(rekeyed.json(), json!({ "changed": 2, "skipped": 0, "failed": 0 }));
    assert_eq!((&stores.vault.keys(".log").await, stores.vault.get(&logs[0]).await), (&logs, before));
    assert_only_in(&stores.vault, &stores.default, &stores, &segments).await;
    for segment in &segments {
        reader.assert_reads(segment).await;
    }
    stores.node("").without("keys.next").run(&["cat", TOPIC]).await.exited(1, &["key `next`"]);
}

#[tokio::test]
async fn rekey_reports_the_segments_that_it_could_not_rekey() {
    let stores = Stores::directories().await;
    seed(&stores, "", &[5000]).await;
    seed(&stores, ENCRYPTED_RULE, &[5000]).await;
    let node = stores.node("").without("keys.main");
    let rekeyed =
        node.run(&["rekey", TOPIC, "--to", "next", "--json"]).await.exited(1, &["without encryption", "key `main`"]);
    assert_eq!(rekeyed.json(), json!({ "changed": 0, "skipped": 0, "failed": 1, "not_encrypted": 1 }));
    node.run(&["rekey", TOPIC, "--to", "nope"]).await.exited(2, &["[keys.nope]"]);
}
