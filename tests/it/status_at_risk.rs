//! Tests what `coldlog status` says would be lost with the brokers, and the states of topics that are not archived.

use std::{
    fs,
    time::{Duration, SystemTime},
};

use coldlog::v1::{Cluster, TopicStatus, TopicTiering};

use crate::support::{
    archive::Archive,
    expect::assert_mentions,
    kafka::{
        log::Log,
        log_dir::{segment_file, write_high_watermark, write_partition},
    },
    proxy::{Fault, Op, on},
    sidecar::Sidecar,
    wait::until,
};

fn topic<'a>(status: &'a Cluster, name: &str) -> Option<&'a TopicStatus> {
    status.topics.iter().find(|topic| topic.topic == name)
}

fn has_state(status: &Cluster, name: &str, state: &str) -> bool {
    topic(status, name).is_some_and(|topic| topic.state == state)
}

fn tiering(topic: &str, is_tiered: bool, copy_lag_ms: i64) -> TopicTiering {
    TopicTiering { topic: topic.into(), is_tiered, copy_lag_ms, copy_lag_bytes: -1 }
}

#[tokio::test]
async fn the_active_segment_is_at_risk_although_there_is_no_lag() {
    let archive = Archive::directory().await;
    let node = archive.node().fast_polling("a");
    let log = Log::with_records("orders", 250);
    let dir = write_partition(&node.log_dir(), &log, &[0, 200]);
    write_high_watermark(&node.log_dir(), &log.partition, 240);
    let an_hour_ago = SystemTime::now() - Duration::from_secs(3600);
    fs::File::open(segment_file(&dir, 200, "log")).unwrap().set_modified(an_hour_ago).unwrap();
    let sidecar = node.serve().await;
    sidecar.copy(&log.segment(0..200)).await.unwrap();

    let operator = archive.node().set("prices", "gib_month", 1 << 28);
    let status = operator.status_when("no lag", |status| has_state(status, "orders", "ok")).await;
    let at_risk = status.at_risk.unwrap();
    assert_eq!((at_risk.offsets, at_risk.bytes), (40, log.bytes(200..250).len() as u64));
    assert!((3_600_000..7_200_000).contains(&at_risk.age_ms.unwrap()), "{at_risk:?}");
    assert_eq!([status.topics[0].at_risk, status.at_risk_in_archived_topics], [Some(at_risk); 2]);
    assert_eq!(status.topics[0].monthly_storage_cost, Some(log.bytes(0..200).len() as f64 / 4.0));
    assert_eq!(sidecar.metric(r#"coldlog_at_risk_offsets{topic="orders",archived="true"}"#).await, 40.0);
    let text = operator.run(&["status"]).await.succeeded();
    assert_mentions(text.text().lines().next().unwrap(), &["you would lose", "40 records", "60 min ago"]);
}

#[tokio::test]
async fn a_topic_that_kafka_does_not_tier_is_no_lag_unless_tier_archives_it() {
    let archive = Archive::directory().await;
    let node = archive.node().fast_polling("a");
    let backed_up = Log::with_records("backed-up", 300);
    write_partition(&node.log_dir(), &backed_up, &[0, 100]);
    node.tier(&[]).await.succeeded();
    write_partition(&node.log_dir(), &backed_up, &[0, 100, 200]);
    let local = Log::with_records("local", 300);
    write_partition(&node.log_dir(), &local, &[0, 100, 200]);
    let sidecar = node.serve().await;
    let topics = vec![tiering("backed-up", false, 0), tiering("local", false, 0)];
    sidecar.report_with_tiering(&[&backed_up, &local], topics).await;

    let status = archive.node().status_when("the settings", |status| has_state(status, "local", "untiered")).await;
    assert!(has_state(&status, "backed-up", "behind"), "{status:?}");
    assert_eq!(status.sidecars[0].figures.as_ref().unwrap().lag.unwrap().offsets, 100);
    let offsets = [status.at_risk, status.at_risk_in_archived_topics].map(|at_risk| at_risk.unwrap().offsets);
    assert_eq!(offsets, [300, 100]);
    assert!(!sidecar.page("/metrics").await.contains(r#"coldlog_lag_bytes{topic="local"}"#));
}

#[tokio::test]
async fn a_segment_that_kafka_holds_back_becomes_lag_when_it_is_due() {
    let archive = Archive::directory().await;
    let node = archive.node().fast_polling("a");
    let log = Log::with_records("orders", 300);
    let dir = write_partition(&node.log_dir(), &log, &[0, 100, 200]);
    let set_newest_timestamp = |base_offset, ms: i64| {
        fs::write(segment_file(&dir, base_offset, "timeindex"), [&ms.to_be_bytes()[..], &[0; 4]].concat()).unwrap()
    };
    let now_ms = jiff::Timestamp::now().as_millisecond();
    set_newest_timestamp(0, now_ms);
    set_newest_timestamp(100, now_ms);
    let sidecar = node.serve().await;
    sidecar.report_with_tiering(&[&log], vec![tiering("orders", true, 3_600_000)]).await;
    archive.node().status_when("no lag", |status| has_state(status, "orders", "ok")).await;

    // Kafka goes by the records' timestamps, although the files are new. It does not wait for one in the future.
    for (base_offset, timestamp) in [(0, now_ms - 7_200_000), (100, now_ms + 7_200_000)] {
        set_newest_timestamp(base_offset, timestamp);
        let lag = |status: &Cluster| status.topics[0].partitions[0].lag.map(|lag| lag.offsets as i64);
        archive.node().status_when("lag", |status| lag(status) == Some(base_offset + 100)).await;
    }
}

#[tokio::test]
async fn outdated_settings_of_one_broker_hide_no_lag() {
    let archive = Archive::directory().await;
    let log = Log::with_records("orders", 200);
    let mut sidecars = Vec::new();
    for name in ["a", "b"] {
        let node = archive.node().fast_polling(name);
        write_partition(&node.log_dir(), &log, &[0, 100]);
        sidecars.push(node.serve().await);
    }
    for (sidecar, is_tiered, state) in [(&sidecars[0], false, "untiered"), (&sidecars[1], true, "behind")] {
        sidecar.report_with_tiering(&[&log], vec![tiering("orders", is_tiered, 0)]).await;
        archive.node().status_when(state, |status| has_state(status, "orders", state)).await;
    }
}

#[tokio::test]
async fn a_partition_on_a_broker_that_does_not_report_is_not_called_safe() {
    let archive = Archive::directory().await;
    let log = Log::with_records("orders", 100);
    let mut elsewhere = Log::with_records("orders", 100);
    elsewhere.partition = coldlog::v1::Partition { partition: 1, ..log.partition.clone() };
    let node = archive.node().fast_polling("a");
    write_partition(&node.log_dir(), &log, &[0, 100]);
    let sidecar = node.serve().await;
    for log in [&log, &elsewhere] {
        sidecar.copy(&log.segment(0..100)).await.unwrap();
    }
    let has_first = |status: &Cluster| topic(status, "orders").is_some_and(|topic| topic.partitions[0].state == "ok");
    let status = archive.node().status_when("the log dirs", has_first).await;
    assert!(has_state(&status, "orders", "unknown") && status.at_risk.is_none(), "{status:?}");
    assert_mentions(&status.unknown_reasons.concat(), &["whose sidecar has not reported"]);
}

#[tokio::test]
async fn a_broker_without_a_heartbeat_is_named_and_no_flush_is_done_without_it() {
    let archive = Archive::directory().await;
    let log = Log::with_records("orders", 100);
    let node = archive.node().fast_polling("a");
    write_partition(&node.log_dir(), &log, &[0]);
    let first = node.serve().await;
    first.report_as_broker(&[&log], 1, &[1, 2]).await;
    let operator = archive.node();
    let status = operator.status_when("broker 2", |status| status.problems.concat().contains("broker 2")).await;
    assert!(status.at_risk.is_none() && status.topics.iter().all(|topic| topic.at_risk.is_none()), "{status:?}");
    assert_mentions(&status.unknown_reasons.concat(), &["broker 2"]);
    let blind = operator.run(&["flush", "--wait"]).await.exited(1, &[]);
    assert_mentions(blind.text(), &["No report from broker 2"]);

    let unarchived = Log::with_records("payments", 200);
    let node = archive.node().fast_polling("b");
    write_partition(&node.log_dir(), &unarchived, &[0, 100]);
    let second = node.serve().await;
    second.report_as_broker(&[&unarchived], 2, &[1, 2]).await;
    operator.status_when("both brokers", |status| status.at_risk.is_some() && status.problems.is_empty()).await;
    let id = &operator.run(&["policy", "history", "--json"]).await.succeeded().json()[0]["id"];
    let job = ["job", id.as_str().unwrap(), "--json"];
    until("the flush to wait for the new sidecar", async || {
        operator.run(&job).await.json()["left"][0]["sidecar"] == "b"
    })
    .await;
}

#[tokio::test]
async fn a_first_segment_that_compaction_has_emptied_does_not_make_the_lag_unknown() {
    let archive = Archive::directory().await;
    let node = archive.node().fast_polling("a");
    let dir = write_partition(&node.log_dir(), &Log::with_records("users", 300), &[0, 100, 200]);
    fs::write(segment_file(&dir, 0, "log"), "").unwrap();
    let _sidecar = node.serve().await;
    let status = archive.node().status_when("lag", |status| has_state(status, "users", "behind")).await;
    assert_eq!(status.stores[0].figures.as_ref().unwrap().lag.unwrap().offsets, 100);
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn topics_that_no_broker_has_are_not_unknown() {
    let (archive, proxy) = Archive::behind_proxy().await;
    let node = archive.node().fast_polling("a");
    fs::write(node.log_dir().join("meta.properties"), "").unwrap();
    let sidecar = node.serve().await;
    sidecar.roll_at(&Log::with_records("old", 100), &[0, 100]).await;
    let deleted = Log::with_records("deleted", 100);
    sidecar.copy(&deleted.segment(0..100)).await.unwrap();
    let _fault = proxy.always(on(Op::Put, ".gone"), Fault::Reply(403, ""));
    sidecar.delete_all(&deleted, true, 0).await.unwrap_err();
    let status = archive.node().status_when("the log dirs", |status| has_state(status, "old", "archive-only")).await;
    assert!(has_state(&status, "deleted", "deleted"), "{status:?}");
    assert_eq!(status.at_risk.unwrap().bytes, 0);
}

#[tokio::test]
async fn a_sidecar_without_log_dirs_warns_and_explains_its_unknowns_and_streaming_is_no_error() {
    let archive = Archive::directory().await;
    let flags = ["--listen", "127.0.0.1:0", "--http", "127.0.0.1:0"];
    let sidecar = Sidecar::start(archive.node().fast_polling("a"), &flags).await;
    let segment = Log::with_records("orders", 100).segment(0..100);
    sidecar.copy_file(&segment, sidecar.on_disk(&segment)).await.unwrap_err();
    sidecar.copy(&segment).await.unwrap();
    assert_eq!(sidecar.metric(r#"coldlog_errors_total{stage="upload"}"#).await, 0.0);
    until("the warning", async || sidecar.stderr.text().contains("without --log-dir")).await;
    let status = archive.node().status_when("nothing", |_| true).await;
    assert!(status.at_risk.is_none() && status.problems.is_empty(), "{status:?}");
    assert_mentions(&status.unknown_reasons.concat(), &["Sidecar a has no --log-dir"]);
}

#[tokio::test]
async fn a_disk_cache_that_cannot_be_written_is_a_problem_until_it_can() {
    let archive = Archive::directory().await;
    let sidecar = archive.node().fast_polling("a").serve().await;
    let log = Log::with_records("orders", 200);
    let cache = sidecar.node.data_dir().join("cache");
    fs::remove_dir_all(&cache).unwrap();
    for (offsets, is_failing) in [(0..100, true), (100..200, false)] {
        let segment = log.segment(offsets);
        sidecar.copy(&segment).await.unwrap();
        sidecar.assert_reads(&segment).await;
        let shows_it = |status: &Cluster| status.problems.iter().any(|text| text.contains("disk cache")) == is_failing;
        archive.node().status_when("the cache's state", shows_it).await;
        assert_eq!(sidecar.metric("coldlog_cache_failing").await, f64::from(u8::from(is_failing)));
        fs::create_dir_all(&cache).unwrap();
    }
}

#[tokio::test]
async fn policy_warns_of_a_topic_that_nothing_has() {
    let archive = Archive::directory().await;
    archive.seed([&Log::with_records("orders", 10).segment(0..10)]).await;
    archive.node().run(&["policy", "ordres"]).await.exited(0, &["check its spelling"]);
    assert_eq!(archive.node().run(&["policy", "orders"]).await.succeeded().stderr, "");
}
