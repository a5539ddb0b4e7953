//! Tests `coldlog gc`, the sidecar's own garbage collection, and the `keep_deleted` setting.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::support::{
    MIB,
    archive::Archive,
    expect::assert_mentions,
    kafka::{
        log::{Log, random_id},
        log_dir::topic_id_text,
        segment::Segment,
    },
    node::Node,
    proxy::{Fault, Op, on},
    wait::until,
};

const NO_GRACE: [&str; 4] = ["gc", "--json", "--grace", "0s"];

fn reasons(report: &Value) -> BTreeSet<&str> {
    report["garbage"].as_array().unwrap().iter().map(|item| item["reason"].as_str().unwrap()).collect()
}

async fn collect(node: &Node) -> Value {
    node.run(&[&NO_GRACE[..], &["--apply"]].concat()).await.succeeded().json()
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn gc_lists_garbage_before_deleting_it_and_keeps_a_running_upload() {
    let (archive, proxy) = Archive::behind_proxy().await;
    let mut log = Log::new("orders");
    let deleted = Log::with_records("scratch", 20);
    let mut sidecar = archive.sidecar().await;
    sidecar.roll_at(&deleted, &[0, 10, 20]).await;
    sidecar.delete_partition(&deleted).await.unwrap();
    let first_try = log.fill(10 * MIB).roll();
    let next_try = || Segment { id: random_id(), ..first_try.clone() };
    for hang in [on(Op::CompleteUpload, ".log"), on(Op::Put, ".meta"), on(Op::Put, ".live")] {
        let hang = proxy.always(hang, Fault::Hang);
        sidecar = sidecar.kill_at(hang, async |client| client.copy(&next_try()).await).await.serve().await;
    }
    let node = archive.node();
    let before = archive.keys("").await;
    let segment = next_try();

    let meanwhile = async {
        let report = node.run(&["gc", "--apply", "--json"]).await.succeeded().json();
        assert_eq!(reasons(&report), BTreeSet::new());
        assert_eq!(archive.keys("").await, before);
    };
    proxy.once(on(Op::CompleteUpload, ".log"), Fault::Hold).interpose(sidecar.copy(&segment), meanwhile).await.unwrap();

    node.run(&["verify"]).await.succeeded();
    assert_eq!(reasons(&collect(&node).await), ["abandoned upload"].into());
    let archive = archive.aged_copy().await;
    let node = archive.node();
    let before = archive.keys("").await;
    let listed = node.run(&NO_GRACE).await.succeeded().json();
    assert_eq!(reasons(&listed), ["old tombstone", "replaced", "unfinished upload"].into());
    assert_eq!(archive.keys("").await, before);
    assert_eq!(collect(&node).await["garbage"], listed["garbage"]);
    assert_eq!(reasons(&collect(&node).await), BTreeSet::new());

    assert_eq!((archive.keys(&segment.hex_id()).await.len(), archive.keys("data/_orders_").await.len()), (3, 2));
    // Only the empty marker objects that keep the topic deleted remain.
    let left = archive.keys("_scratch_").await;
    assert!(
        left.iter().all(|key| ["/since-", "/start-", "/leader-", "/deleted"].iter().any(|name| key.contains(name))),
        "{left:?}"
    );
    archive.sidecar().await.assert_reads(&segment).await;
}

#[tokio::test]
async fn data_whose_index_entry_is_lost_is_not_collected() {
    let archive = Archive::directory().await;
    let segment = Log::with_records("orders", 10).roll();
    archive.seed([&segment]).await;
    let node = archive.node();
    let data = archive.keys("data/").await;
    for lost in [".live", "index/"] {
        archive.remove(lost).await;
        let gc = node.run(&["gc", "--grace", "0s", "--apply"]).await.exited(1, &[]);
        assert_mentions(&format!("{}{}", gc.text(), gc.stderr), &["verify --repair"]);
        assert_eq!(archive.keys("data/").await, data);
    }
    node.run(&["verify", "--repair"]).await.succeeded();
    archive.sidecar().await.assert_reads(&segment).await;
}

#[tokio::test]
async fn a_topic_that_looks_deleted_is_purged_only_by_its_id() {
    let archive = Archive::directory().await;
    let [old, new] = [(); 2].map(|()| Log::with_records("orders", 10).roll());
    archive.seed([&old]).await;
    archive.seed([&new]).await;
    archive.remove("control/sidecars/").await;
    let node = archive.node();
    let id = topic_id_text(&old.partition);

    assert_eq!(collect(&node).await["suspects"][0]["topic_id"], id);
    node.run(&["gc", "--topic-id", &id, "--apply"]).await.exited(1, &["may be in use", "--grace"]);
    let purge = ["gc", "--topic-id", &id, "--grace", "0s", "--apply"];
    assert_mentions(node.run(&purge[..5]).await.succeeded().text(), &["would delete", &old.hex_id()]);
    assert_eq!(archive.keys(".log").await.len(), 2);
    node.run(&purge).await.succeeded();
    assert!(archive.key(".log").await.contains(&new.hex_id()));
}

#[tokio::test]
async fn unindexed_data_of_a_purged_topic_is_collected_and_not_repaired() {
    let archive = Archive::directory().await;
    let mut log = Log::new("orders");
    let segments = [(); 2].map(|()| log.append(10).roll());
    archive.seed(&segments).await;
    archive.remove(&format!("{}-000001-", segments[0].hex_id())).await;
    archive.remove("control/sidecars/").await;
    let node = archive.node();
    node.run(&["gc", "--topic-id", &topic_id_text(&log.partition), "--grace", "0s", "--apply"]).await.succeeded();

    assert_eq!(node.run(&["verify", "--repair", "--json"]).await.succeeded().json()["repaired"], 0);
    collect(&node).await;
    archive.assert_no(".log").await;
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn a_tombstone_outlasts_the_data_of_an_unfinished_delete() {
    let (archive, proxy) = Archive::behind_proxy().await;
    let mut log = Log::new("orders");
    let [segment, next] = [(); 2].map(|()| log.append(10).roll());
    archive.seed([&segment, &next]).await;
    let hang = proxy.always(on(Op::Delete, ".meta"), Fault::Hang);
    let node = archive.sidecar().await.kill_at(hang, async |client| client.delete(&segment).await).await;

    let refusal = proxy.always(on(Op::Delete, ".log"), Fault::Reply(403, ""));
    node.run(&["gc", "--grace", "0s", "--apply"]).await.exited(1, &[".log"]);
    refusal.lift();
    assert_eq!(reasons(&collect(&node).await), ["unfinished delete"].into());
    assert!(archive.keys(&segment.hex_id()).await.iter().all(|key| key.ends_with(".gone")));
    assert_eq!(reasons(&collect(&node).await), BTreeSet::new());
    let archive = archive.aged_copy().await;
    assert_eq!(reasons(&collect(&archive.node()).await), ["old tombstone"].into());
    archive.assert_no(&segment.hex_id()).await;
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn the_sidecar_retries_a_delete_that_failed_and_logs_why() {
    let (archive, proxy) = Archive::behind_proxy().await;
    let sidecar = archive.node().set("upkeep", "interval", "100ms").serve().await;
    let segment = Segment::of_size("orders", 1000);
    sidecar.copy(&segment).await.unwrap();
    let refusal = proxy.always(on(Op::Delete, ".log"), Fault::Reply(403, ""));
    sidecar.delete(&segment).await.unwrap_err();
    refusal.lift();

    until("the retry", async || sidecar.stderr.text().contains("removed a deleted segment")).await;
    assert_mentions(&sidecar.stderr.text(), &["reason=\"kafka\""]);
    archive.assert_no(".log").await;
}

#[tokio::test]
async fn a_failed_upload_that_gc_removes_is_not_indexed_by_a_concurrent_repair() {
    let archive = Archive::directory().await;
    let log = Log::with_records("orders", 10);
    let sidecar = archive.sidecar().await;
    sidecar.copy(&log.segment(0..10)).await.unwrap();
    sidecar.stop().await;
    let entry = archive.keys(".live").await.remove(0);
    archive.remove(".live").await;
    archive.sidecar().await.copy(&log.segment(0..10)).await.unwrap();

    let aged = archive.aged_copy().await;
    let node = aged.node();
    node.run(&["gc", "--apply"]).await.succeeded();
    assert_eq!(aged.keys(".log").await.len(), 1);
    aged.put(&entry, Default::default()).await;
    assert_eq!(node.ls("orders").await["segments"].as_array().unwrap().len(), 1);
    node.run(&["verify"]).await.succeeded();
}

#[tokio::test]
async fn deleted_data_is_kept_for_as_long_as_the_policy_says() {
    let archive = Archive::directory().await;
    let segment = Log::with_records("orders", 10).roll();
    let keeping = |time: &str| {
        archive.node().with(&format!("[upkeep]\ninterval = '100ms'\n[[topics]]\nmatch = '*'\nkeep_deleted = '{time}'"))
    };
    let sidecar = keeping("3d").serve().await;
    sidecar.copy(&segment).await.unwrap();
    sidecar.delete(&segment).await.unwrap();
    let node = sidecar.stop().await;

    for with_or_without_the_setting in [&node, &archive.node().with("[[topics]]\nmatch = '*'")] {
        assert_eq!(reasons(&collect(with_or_without_the_setting).await), BTreeSet::new());
    }
    node.run(&["cat", "orders"]).await.exited(1, &["no segments", "--include-deleted"]);
    assert_eq!(node.run(&["ls", "--include-deleted", "--json"]).await.json()[0]["segments"], 1);
    assert_eq!(node.run(&["cat", "orders", "--include-deleted"]).await.offsets(), (0..10).collect::<Vec<_>>());
    node.run(&["restore", "orders", "--include-deleted", "--into", "out"]).await.succeeded();
    assert_eq!(std::fs::read(node.root().join("out/orders-0/00000000000000000000.log")).unwrap(), segment.bytes);

    let _sidecar = keeping("0s").serve().await;
    until("the data to go", async || archive.keys(".log").await.is_empty()).await;
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn gc_with_no_grace_period_does_not_break_a_running_upload() {
    let (archive, proxy) = Archive::behind_proxy().await;
    let log = Log::with_records("orders", 20);
    let sidecar = archive.sidecar().await;
    for (held, offsets) in [(".meta", 0..10), (".live", 10..20)] {
        let gc = async { drop(archive.node().run(&["gc", "--grace", "0s", "--apply"]).await) };
        assert!(proxy.once(on(Op::Put, held), Fault::Hold).interpose(sidecar.roll(&log, offsets), gc).await.unwrap());
    }
    archive.sidecar().await.assert_fetches(&log, 0..20).await;
}

#[tokio::test]
async fn a_sidecar_sweeps_what_is_certainly_garbage_and_nothing_else() {
    let archive = Archive::directory().await;
    let log = Log::with_records("orders", 50);
    let sidecar = archive.sidecar().await;
    sidecar.roll_at(&log, &[0, 10, 20, 30]).await;
    for log_start in [10, 20] {
        sidecar.trim(&log, log_start).await.unwrap();
    }
    let [abandoned, last_trace, whole] = [20..30, 30..40, 40..50].map(|offsets| log.segment(offsets));
    for segment in [&abandoned, &last_trace, &whole] {
        sidecar.copy(segment).await.unwrap();
        archive.remove(&format!("{}-000001-", segment.hex_id())).await;
    }
    for segment in [&abandoned, &last_trace] {
        archive.remove(archive.keys(&segment.hex_id()).await.iter().find(|key| key.ends_with(".meta")).unwrap()).await;
    }
    sidecar.stop().await;

    let archive = archive.aged_copy().await;
    let sidecar = archive.node().set("upkeep", "interval", "100ms").serve().await;
    until("the sweep", async || sidecar.stderr.text().contains("swept the archive")).await;
    for garbage in [".gone", &abandoned.hex_id()] {
        archive.assert_no(garbage).await;
    }
    assert!(!archive.keys("start-00000000000000000010").await.iter().any(|key| key.ends_with("10")));
    assert_eq!([archive.keys(&last_trace.hex_id()).await.len(), archive.keys(&whole.hex_id()).await.len()], [1, 2]);
    sidecar.assert_fetches(&log, 20..30).await;
}

/// Without this, a paginated listing could see the log start but miss its epoch limit, and would then apply the log
/// start to later leaders' records.
#[tokio::test]
async fn the_epoch_limit_of_a_replaced_log_start_outlasts_every_listing() {
    let archive = Archive::directory().await;
    let log = Log::with_records("orders", 30);
    let sidecar = archive.sidecar().await;
    sidecar.roll_at(&log, &[0, 10, 20, 30]).await;
    for log_start in [10, 20] {
        sidecar.trim(&log, log_start).await.unwrap();
    }
    sidecar.stop().await;

    let archive = archive.aged_copy().await;
    let replaced = "/start-00000000000000000010";
    for _ in 0..2 {
        collect(&archive.node()).await;
    }
    let limits = archive.keys(&format!("{replaced}-")).await;
    assert_eq!((limits.len(), archive.keys(replaced).await), (2, limits));

    let archive = archive.aged_copy().await;
    collect(&archive.node()).await;
    archive.assert_no(replaced).await;
}

#[tokio::test]
async fn an_index_entry_that_arrives_after_its_trimmed_data_was_collected_stays_deleted() {
    let archive = Archive::directory().await;
    let log = Log::with_records("orders", 20);
    let node = archive.node();
    let sidecar = archive.sidecar().await;
    sidecar.roll_at(&log, &[0, 10, 20]).await;
    sidecar.stop().await;
    let entry = archive.key("-00000000000000000009-00000000000000000000-").await;
    archive.remove(&entry).await;
    node.run(&["trim", "orders", "--before", "10", "--yes"]).await.succeeded();
    assert_eq!(reasons(&collect(&node).await), ["below the log start"].into());
    archive.put(&entry, Default::default()).await;

    node.run(&["verify"]).await.succeeded();
    assert_eq!(reasons(&collect(&node).await), ["unfinished delete"].into());
    archive.assert_no(&entry).await;
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn one_failed_delete_does_not_hide_the_other_segments_below_the_log_start() {
    let (archive, proxy) = Archive::behind_proxy().await;
    let sidecar = archive.sidecar().await;
    sidecar.roll_at(&Log::with_records("orders", 40), &[0, 10, 20, 30, 40]).await;
    sidecar.stop().await;
    // The trim does not see these entries, so their segments are still live below the log start.
    let mut entries = archive.keys(".live").await;
    entries.retain(|key| !key.contains("-00000000000000000039-00000000000000000030-"));
    for entry in &entries {
        archive.remove(entry).await;
    }
    let node = archive.node();
    node.run(&["trim", "orders", "--before", "30", "--yes"]).await.succeeded();
    for entry in &entries {
        archive.put(entry, Default::default()).await;
    }

    let listed = node.run(&NO_GRACE).await.succeeded().json();
    let refusal = proxy.always(on(Op::Delete, listed["garbage"][1]["key"].as_str().unwrap()), Fault::Reply(403, ""));
    let report = node.run(&[&NO_GRACE[..], &["--apply"]].concat()).await.exited(1, &[]).json();
    refusal.lift();
    assert_eq!(reasons(&report), ["below the log start"].into());
    assert_eq!((report["garbage"].as_array().unwrap().len(), report["failed"].as_u64()), (2, Some(1)));
    assert_eq!(archive.keys(".log").await.len(), 2);
}
