//! Tests `coldlog status`, and the metrics and health checks that report the same information.

use std::{fs, time::Duration};

use coldlog::v1::{Cluster, GetClusterRequest, OffsetRange};

use crate::support::{
    KIB,
    archive::Archive,
    client::reply,
    expect::assert_mentions,
    kafka::{
        log::Log,
        log_dir::{segment_file, write_high_watermark, write_partition},
        segment::Segment,
    },
    pair::SidecarPair,
    proxy::{Fault, any},
    sidecar::Sidecar,
    stores::{ENCRYPTED_RULE, Stores},
    wait::until,
};

fn lag_offsets(status: &Cluster) -> Option<u64> {
    Some(status.topics.first()?.figures.as_ref()?.lag?.offsets)
}

#[tokio::test]
async fn lag_follows_the_log_dir_and_clears_when_another_sidecar_uploads() {
    let archive = Archive::directory().await;
    let SidecarPair { sidecars: [leader, follower], operator } = SidecarPair::on(&archive).await;
    let log = Log::with_records("orders", 400);
    let log_dir = follower.node.log_dir();
    fs::write(leader.node.log_dir().join("meta.properties"), "").unwrap();
    write_high_watermark(&log_dir, &log.partition, 150);
    let dir = write_partition(&log_dir, &log, &[0, 100, 200, 300]);
    let an_hour_ago = std::time::SystemTime::now() - Duration::from_secs(3600);
    fs::File::open(segment_file(&dir, 0, "log")).unwrap().set_modified(an_hour_ago).unwrap();
    operator.status_when("the committed lag", |status| lag_offsets(status) == Some(100)).await;

    write_high_watermark(&log_dir, &log.partition, 400);
    let status =
        operator.status_when("more lag", |status| lag_offsets(status) == Some(300) && status.problems.is_empty()).await;
    let bytes = log.bytes(0..300).len() as u64;
    let lag = status.topics[0].partitions[0].lag.unwrap();
    assert!(lag.bytes == bytes && lag.age_ms >= 3_600_000 && status.topics[0].state == "behind", "{status:?}");
    assert_eq!(follower.metric("coldlog_lag_bytes{topic=\"orders\"}").await, bytes as f64);
    write_partition(&log_dir, log.clone().append(100), &[0, 100, 200, 300]);
    operator
        .status_when("a time until the disk is full", |status| status.sidecars[1].disks[0].full_in_ms.is_some())
        .await;

    let segments = [0..100, 100..300].map(|offsets| log.segment(offsets));
    for segment in &segments {
        leader.copy(segment).await.unwrap();
    }
    for _ in 0..4 {
        follower.assert_reads(&segments[0]).await;
    }
    let is_whole = |status: &Cluster| status.topics[0].figures.as_ref().unwrap().cache_hit_rate == Some(0.75);
    let status = operator.status_when("no lag", |status| lag_offsets(status) == Some(0) && is_whole(status)).await;
    let partition = &status.topics[0].partitions[0];
    assert_eq!([partition.archived, partition.local], [300, 400].map(|end| Some(OffsetRange { start: 0, end })));
    for figures in [&status.topics[0].figures, &status.stores[0].figures, &status.sidecars[1].figures] {
        let figures = figures.as_ref().unwrap();
        assert_eq!((figures.archived_bytes, figures.lag.map(|lag| lag.bytes)), (Some(bytes), Some(0)));
    }
    assert_mentions(operator.run(&["status", "orders"]).await.succeeded().text(), &["orders-0", "0 to 299", "75%"]);
}

#[tokio::test]
async fn unknown_figures_are_not_reported_as_zero() {
    let archive = Archive::directory().await;
    let operator = archive.node();
    let log = Log::with_records("orders", 200);
    let flags = ["--listen", "127.0.0.1:0", "--http", "127.0.0.1:0"];
    let blind = Sidecar::start(archive.node().fast_polling("blind"), &flags).await;
    blind.roll_at(&log, &[0, 100]).await;
    let status = operator.run(&["status", "--json"]).await.succeeded().json();
    for figures in ["sidecars", "stores", "topics"].map(|kind| &status[kind][0]["figures"]) {
        assert!(figures["lag"].is_null() && figures["cache_hit_rate"].is_null(), "{figures}");
    }
    assert!(!operator.run(&["status"]).await.text().contains(" 0 B"));
    assert!(!blind.page("/metrics").await.contains("coldlog_lag_bytes{"));

    let node = archive.node().fast_polling("retired");
    write_partition(&node.log_dir(), &log, &[0, 100]);
    let sidecar = node.serve().await;
    operator.status_when("a known lag", |status| lag_offsets(status) == Some(0)).await;
    sidecar.stop().await;
    let status = operator.status_when("nothing", |_| true).await;
    assert_eq!((lag_offsets(&status), &*status.topics[0].state), (None, "unknown"));
    assert_mentions(&status.problems.concat(), &["retired is stopped", "coldlog forget retired"]);
    operator.run(&["status"]).await.exited(1, &[]);
    operator.run(&["forget", "retired"]).await.succeeded();
    operator.run(&["status"]).await.succeeded();
    operator.run(&["status", "ordres"]).await.exited(1, &["ordres"]);
}

#[tokio::test]
async fn a_sidecar_with_another_version_or_configuration_is_flagged() {
    let stores = Stores::directories().await;
    let pair = SidecarPair::of(|| stores.node(ENCRYPTED_RULE)).await;
    let _odd = stores.node("").key("next", 9).fast_polling("odd").serve().await;
    let key = "control/sidecars/a.json.zst";
    let json = String::from_utf8(zstd::decode_all(&stores.default.get(key).await[..]).unwrap()).unwrap();
    let newer =
        json.replace(env!("CARGO_PKG_VERSION"), "9.0.0").replace("\"name\":\"a\"", "\"name\":\"new\",\"added\":1");
    stores.default.put(&key.replace("/a.", "/new."), zstd::encode_all(newer.as_bytes(), 1).unwrap().into()).await;

    let status = pair.operator.status_when("nothing", |_| true).await;
    let differences: Vec<_> = status.sidecars.iter().map(|sidecar| sidecar.differs_in.join(" ")).collect();
    assert_eq!(differences, ["", "", "version", "keys topics"]);
}

#[tokio::test]
async fn a_gap_a_failing_upload_and_a_damaged_heartbeat_are_problems() {
    let archive = Archive::directory().await;
    let sidecar = archive.node().fast_polling("a").serve().await;
    let log = Log::with_records("orders", 300);
    for offsets in [0..100, 200..300] {
        sidecar.roll(&log, offsets).await.unwrap();
    }
    let torn = Segment::of_size("torn", KIB);
    sidecar.copy(&Segment { bytes: torn.bytes.slice(..100), ..torn }).await.unwrap_err();
    archive.put("control/sidecars/b.json.zst", "rubbish".into()).await;

    let status = reply(sidecar.admin().get_cluster(GetClusterRequest {})).await.unwrap();
    assert_eq!(status.topics.iter().map(|topic| &*topic.state).collect::<Vec<_>>(), ["gap", "failing"]);
    assert_mentions(
        &status.problems.concat(),
        &["orders-0 lacks offsets 100 to 199", "uploads of torn fail", "sidecar b"],
    );
    assert_eq!(status.topics[1].figures.clone().unwrap().last_error.unwrap().stage, "upload");
    assert_eq!(sidecar.metric("coldlog_errors_total{stage=\"upload\"}").await, 1.0);
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn a_sidecar_starts_answers_probes_and_measures_lag_while_the_store_is_down() {
    const LAG: &str = "coldlog_lag_offsets{topic=\"orders\"}";
    const UP: &str = "coldlog_store_up{store=\"default\"}";
    let (archive, proxy) = Archive::behind_proxy().await;
    let node = archive.node().fast_polling("a");
    let log = Log::with_records("orders", 300);
    write_partition(&node.log_dir(), &log, &[0, 100]);

    let outage = proxy.always(any(""), Fault::ERROR);
    let sidecar = node.serve().await;
    assert_eq!([sidecar.page("/healthz").await, sidecar.page("/readyz").await], ["ok\n", "ready\n"]);
    sidecar.await_metric(UP, 0.0).await;
    assert_eq!(sidecar.metric_if_any(LAG).await, None);
    assert_mentions(&sidecar.page("/").await, &["cannot use store", "unknown"]);
    outage.lift();
    sidecar.await_metric(LAG, 100.0).await;

    let _outage = proxy.always(any(""), Fault::ERROR);
    write_partition(&sidecar.node.log_dir(), &log, &[0, 100, 200]);
    sidecar.await_metric(LAG, 200.0).await;
    until("errors", async || sidecar.metric("coldlog_errors_total{stage=\"control\"}").await > 0.0).await;
}
