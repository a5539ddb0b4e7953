//! Tests `coldlog policy set`, `coldlog policy unset` and `coldlog policy history`.

use coldlog::v1::{Change, GetHistoryRequest, SetPolicyRequest, UnsetPolicyRequest};
use futures::{TryStreamExt, future::join_all};
use tonic::Code;

use crate::support::{
    KIB,
    archive::Archive,
    client::reply,
    expect::{assert_fails, assert_mentions},
    kafka::{log::Log, log_dir::write_partition, segment::Segment},
    pair::SidecarPair,
    proxy::{Fault, Op, any, on},
    stores::Stores,
    wait::until,
};

#[tokio::test]
async fn an_override_takes_precedence_over_the_file_until_it_is_unset() {
    let stores = Stores::directories().await;
    let pair = SidecarPair::of(|| stores.node("[[topics]]\nmatch = '*'\ncompression = 'zstd'")).await;
    pair.operator
        .run_until_applied(&["policy", "set", "pay*", "store=vault", "encryption_key=main", "--comment", "audit"])
        .await;
    for sidecar in &pair.sidecars {
        sidecar.copy(&Segment::of_size("payments", KIB)).await.unwrap();
    }
    write_partition(&pair.operator.log_dir(), &Log::with_records("payslips", 20), &[0, 10]);
    pair.operator.tier(&[]).await.succeeded();
    assert_eq!(stores.vault.keys(".log").await.len(), 3);
    let explained = pair.operator.run(&["policy", "payments", "--json"]).await.json()["topics"][0].take();
    assert_eq!(
        [&explained["compression"], &explained["encryption_key"], &explained["overridden"]["store"]],
        ["zstd", "main", "pay*"]
    );

    let [a, _] = &pair.sidecars;
    std::fs::write(
        a.node.root().join("coldlog.toml"),
        stores.node("").without("keys.main").fast_polling("a").config_text(),
    )
    .unwrap();
    until("a refusal", async || a.status().await.config_error.is_some_and(|error| error.contains("policy unset")))
        .await;

    pair.operator.run_until_applied(&["policy", "unset", "pay*", "store"]).await;
    a.copy(&Segment::of_size("payments", KIB)).await.unwrap();
    assert_eq!(stores.default.keys(".log").await.len(), 1);
    let history = pair.operator.run(&["policy", "history"]).await;
    assert_mentions(history.text(), &["ops@", "set pay* encryption_key=main store=vault", "audit", "unset pay* store"]);
}

#[tokio::test]
async fn a_store_or_key_that_a_live_sidecar_lacks_and_a_wrong_value_are_refused() {
    let stores = Stores::directories().await;
    let operator = stores.node("");
    let _whole = stores.node("").fast_polling("whole").serve().await;
    let odd =
        stores.node("").without("stores.vault").without("keys.main").key("next", 9).fast_polling("odd").serve().await;
    for (setting, code, words) in [
        ("store=vault", 1, "not configured on odd"),
        ("encryption_key=main", 1, "not configured on odd"),
        ("encryption_key=next", 1, "not the same on odd as on whole"),
        ("encryption_key=", 2, "empty"),
        ("encryption_key=none", 1, "--yes"),
        ("retention=30d", 1, "--yes"),
        ("retention=6m", 2, "minutes or months"),
        ("upload_rte=1MB/s", 2, "did you mean `upload_rate`"),
        ("upload_rate=5", 2, "the minimum is"),
        ("upload_rate", 2, "KEY=VALUE"),
    ] {
        operator.run(&["policy", "set", "orders", "compression=zstd", setting]).await.exited(code, &[words]);
    }
    operator.run(&["policy", "set", "--sidecars", "*", "quota=1GB"]).await.exited(2, &["upload_rate"]);
    operator.run(&["policy", "unset", "orders"]).await.exited(1, &["no override"]);
    stores.default.assert_no("control/changes").await;

    let odd = odd.stop().await;
    operator
        .run(&["policy", "set", "orders", "store=vault", "retention=forever"])
        .await
        .exited(0, &["matches no name"]);
    operator.run(&["policy", "unset", "orders"]).await.exited(1, &["unsetting retention", "--yes"]);
    let _odd = odd.serve().await;
    assert_mentions(operator.run(&["status"]).await.text(), &["odd lacks `vault`"]);
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn concurrent_and_late_control_commands_are_all_applied() {
    let (archive, proxy) = Archive::behind_proxy().await;
    let sidecar = archive.node().fast_polling("a").serve().await;
    let set = async |setting| drop(archive.node().run(&["policy", "set", "orders", setting]).await.succeeded());
    let hold = proxy.once(on(Op::Put, "control/changes/"), Fault::Hold);
    let others = async {
        join_all(["compression=zstd", "upload_rate=1MB/s", "download_rate=2MB/s"].map(set)).await;
        archive.node().run_until_applied(&["pause"]).await;
    };
    hold.interpose(set("quota=1GB"), others).await;

    let status = archive.node().status_when("the late change", |status| status.sidecars[0].up_to_date).await;
    assert_eq!(status.pauses.len(), 1);
    assert_eq!(archive.node().run(&["policy", "--json"]).await.json()["overrides"].as_array().unwrap().len(), 4);
    let history = reply(sidecar.admin().get_history(GetHistoryRequest {})).await.unwrap();
    assert_eq!(history.try_collect::<Vec<Change>>().await.unwrap().len(), 5);
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn a_sidecar_that_cannot_read_the_control_commands_neither_uploads_nor_deletes() {
    let (archive, proxy) = Archive::behind_proxy().await;
    let old = Segment::of_size("orders", KIB);
    let new = Segment::of_size("orders", KIB);
    archive.seed([&old]).await;
    archive.node().run(&["policy", "set", "orders", "keep_deleted=1d", "--yes"]).await.succeeded();

    let outage = proxy.always(any("control/changes/"), Fault::ERROR);
    let sidecar = archive.sidecar().await;
    assert_fails(sidecar.copy(&new).await, Code::Unavailable, &["control commands"]);
    assert_fails(sidecar.delete(&old).await, Code::Unavailable, &["control commands"]);
    sidecar.assert_reads(&old).await;
    outage.lift();
    sidecar.delete(&old).await.unwrap();
    assert_eq!(archive.keys(".log").await.len(), 1);

    archive.put("control/changes/0000000002-00000000", "{\"action\":\"from-the-future\"}".into()).await;
    assert_fails(
        archive.sidecar().await.copy(&new).await,
        Code::FailedPrecondition,
        &["0000000002-00000000", "upgrade"],
    );
    archive.node().run(&["gc", "--apply", "--grace", "0"]).await.exited(1, &["0000000002-00000000"]);
}

#[tokio::test]
async fn retention_set_through_the_api_overrides_the_file() {
    let archive = Archive::directory().await;
    let node = archive.node().with("[[topics]]\nmatch = 'kept'\nretention = '1ms'").set("upkeep", "interval", "100ms");
    let sidecar = node.serve().await;
    for (topic, retention) in [("kept", "forever"), ("short", "1ms")] {
        let settings = [("retention".into(), retention.into())].into();
        reply(sidecar.admin().set_policy(SetPolicyRequest {
            r#match: topic.into(),
            settings,
            confirmed: true,
            ..Default::default()
        }))
        .await
        .unwrap();
        sidecar.roll_at(&Log::with_records(topic, 10), &[0, 10]).await;
    }
    until("retention", async || !archive.keys(".log").await.concat().contains("short")).await;
    assert_mentions(&archive.key(".log").await, &["kept"]);

    reply(sidecar.admin().unset_policy(UnsetPolicyRequest {
        r#match: "kept".into(),
        confirmed: true,
        ..Default::default()
    }))
    .await
    .unwrap();
    until("the file's retention", async || archive.keys(".log").await.is_empty()).await;
}
