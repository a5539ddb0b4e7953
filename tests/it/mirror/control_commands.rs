//! Tests how a running mirror responds to `pause`, `resume`, `flush`, rate limits and configuration changes.

use coldlog::v1::{Cluster, MirroredTable, Partition};

use super::fixture::MirrorFixture;
use crate::support::{
    archive::Archive,
    expect::assert_mentions,
    kafka::log::Log,
    process::Running,
    proxy::{Fault, Op, on},
    wait::until,
};

async fn await_table(mirror: &Running, condition: impl Fn(&MirroredTable) -> bool) -> Cluster {
    let is_met = |cluster: &Cluster| cluster.mirrors.iter().flat_map(|mirror| &mirror.tables).any(&condition);
    mirror.node.status_when("the mirror's report", is_met).await
}

async fn pause(mirror: &Running) {
    mirror.node.run(&["pause", "orders", "--mirror"]).await.succeeded();
    await_table(mirror, |table| table.state == "paused").await;
}

#[tokio::test]
async fn a_paused_mirror_reports_its_lag_and_resumes_from_the_requested_position() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    fixture.add(&mut log, 10).await;
    let mirror = fixture.start_mirror("", &["orders", "--name", "lake-1"]).await;
    let resume = async |from: &[&str]| mirror.node.run(&[&["resume", "--mirror"], from].concat()).await.succeeded();
    fixture.await_rows("orders", 10).await;

    pause(&mirror).await;
    fixture.add(&mut log, 10).await;
    let cluster = await_table(&mirror, |table| table.lag_offsets == Some(10)).await;
    assert!(cluster.pauses.is_empty() && cluster.mirror_pauses[0].taken_up_by == ["lake-1"]);
    assert!(mirror.metric(r#"coldlog_mirror_lag_seconds{table="kafka.orders",topic="orders"}"#).await > 86_400.0);
    assert_mentions(
        mirror.node.run(&["status"]).await.text(),
        &["lake-1", "kafka.orders", "Mirrors: orders is paused"],
    );
    fixture.try_mirror("", &["orders"]).await.exited(1, &["paused"]);
    resume(&[]).await;
    fixture.await_rows("orders", 20).await;

    pause(&mirror).await;
    fixture.add(&mut log, 10).await;
    resume(&["--from", "latest"]).await;
    mirror.await_metric(r#"coldlog_mirror_skipped_offsets_total{table="kafka.orders",cause="resume"}"#, 10.0).await;
    fixture.add(&mut log, 10).await;
    fixture.add(&mut Log::of(Partition { partition: 1, ..log.partition.clone() }), 2).await;
    fixture.await_rows("orders", 32).await;
    fixture.table("orders").assert_offsets((0..20).chain(30..40).chain(0..2)).await;

    resume(&["--from", "earliest"]).await;
    fixture.await_rows("orders", 42).await;
    await_table(&mirror, |table| table.state == "ok" && table.lag_offsets == Some(0)).await;
    let node = mirror.stop().await;
    fixture.table("orders").assert_offsets((0..40).chain(0..2)).await;
    assert_mentions(node.run(&["policy", "history"]).await.text(), &["resume --mirror * --from latest"]);
    assert!(node.status_when("any status", |_| true).await.mirrors.is_empty());
    node.run(&["verify"]).await.succeeded();
}

#[tokio::test]
async fn a_table_is_not_shown_as_paused_until_the_mirror_has_applied_the_current_pause() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    fixture.add(&mut log, 10).await;
    let mirror = fixture.start_mirror("", &["orders", "--name", "lake-1"]).await;
    pause(&mirror).await;
    // The killed mirror's last report stays in the archive, just as it does between two reports of a running mirror.
    let node = mirror.kill().await;
    node.run(&["resume", "--mirror"]).await.succeeded();
    node.run(&["pause", "orders", "--mirror"]).await.succeeded();

    let cluster = node.status_when("any status", |_| true).await;
    assert_eq!(cluster.mirrors[0].tables[0].state, "behind");
    assert_eq!(cluster.mirror_pauses[0].waiting_for, ["lake-1"]);
}

#[tokio::test]
async fn a_flush_commits_immediately_and_its_job_reports_a_stopped_mirror() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    fixture.node("").run(&["flush", "--mirror"]).await.exited(1, &["no mirror"]);
    fixture.add(&mut log, 10).await;
    let mirror = Running::spawn(fixture.node(""), "mirror", &["orders", "--interval", "6h", "--name", "slow"]).await;
    await_table(&mirror, |table| table.state == "ok").await;
    fixture.add(&mut log, 10).await;
    mirror.node.run(&["flush", "orders", "--mirror", "--wait"]).await.succeeded();
    fixture.table("orders").assert_offsets(0..20).await;

    let node = mirror.kill().await;
    let job = node.run(&["flush", "--mirror"]).await.succeeded();
    node.status_when("the stopped mirror to be reported", |cluster| {
        cluster.problems.iter().any(|problem| problem.contains("mirror slow"))
    })
    .await;
    assert_mentions(node.run(&["job", job.text().trim()]).await.exited(1, &[]).text(), &["slow: it is not running"]);
    node.run(&["forget", "slow"]).await.succeeded();
    fixture.archive.assert_no("control/mirrors/").await;
}

#[tokio::test]
async fn a_rate_limit_delays_records_until_it_is_removed() {
    for limit in ["mirror_record_rate=1", "mirror_rate=100KB/s"] {
        let fixture = MirrorFixture::new().await;
        let mut log = Log::new("orders");
        // The 300 records and their 20 MiB each take more than two minutes at the matching rate limit.
        fixture.add_values(&mut log, (0..300).map(|at| if at == 0 { vec![0; 20 << 20] } else { vec![0] })).await;
        fixture.node("").run(&["policy", "set", "orders", limit]).await.succeeded();
        let mirror = fixture.start_mirror("", &["orders"]).await;
        await_table(&mirror, |_| true).await;
        until("a commit", async || {
            mirror.node.run(&["flush", "--mirror"]).await.succeeded();
            fixture.table_if_any("orders").is_some_and(|table| table.total("records") > 0)
        })
        .await;
        assert!(fixture.table("orders").total("records") < 300, "{limit}");
        mirror.node.run(&["policy", "unset", "orders"]).await.succeeded();
        fixture.await_rows("orders", 300).await;
        fixture.table("orders").assert_offsets(0..300).await;
    }
}

#[tokio::test]
async fn a_backlog_past_its_threshold_is_skipped_and_recorded() {
    for (rule, kept) in [
        ("mirror_skip_after_offsets = 10", 10),
        ("mirror_skip_after_time = '1d'", 0),
        ("mirror_skip_after_time = '100y'", 30),
    ] {
        let fixture = MirrorFixture::new().await;
        let mut log = Log::new("orders");
        let rules = format!("[[topics]]\nmatch = '*'\n{rule}");
        for count in [10, 20] {
            fixture.add(&mut log, count).await;
            fixture.mirror(&rules, &["orders"]).await;
        }
        fixture.table("orders").assert_offsets(0..kept).await;
        if kept == 10 {
            let skips = fixture.table("orders_errors").rows("kafka_offset skipped_until error_cause").await;
            assert_eq!(skips, ["10|30|the backlog was past its threshold"]);
        }
    }
}

#[tokio::test]
async fn new_topics_and_new_rules_take_effect_without_a_restart() {
    let fixture = MirrorFixture::new().await;
    let mut first = Log::new("shop.a");
    let rules = |filter: &str| format!("[[tables]]\nname = 'shop'\ntopics = 'shop.*'\nfilter = '{filter}'");
    let mirror = fixture.start_mirror(&rules("kafka_offset < 2"), &[]).await;
    fixture.add(&mut first, 5).await;
    fixture.add(&mut Log::new("shop.b"), 1).await;
    fixture.await_rows("shop", 3).await;
    mirror.await_metric(r#"coldlog_mirror_filtered_rows_total{table="kafka.shop"}"#, 3.0).await;

    let changed = fixture.node(&(rules("kafka_offset > 5") + "\nproperties.owner = 'sales'")).config_text();
    std::fs::write(mirror.node.root().join("coldlog.toml"), changed).unwrap();
    until("the new rule", async || fixture.table("shop").0.properties().contains_key("owner")).await;
    fixture.add(&mut first, 2).await;
    fixture.await_rows("shop", 4).await;
    assert_eq!(
        fixture.table("shop").rows("kafka_topic kafka_offset").await,
        ["shop.a|0", "shop.a|1", "shop.a|6", "shop.b|0"]
    );
}

#[tokio::test]
#[ignore = "needs MinIO"]
async fn a_report_that_is_being_written_during_shutdown_is_still_deleted() {
    let (archive, proxy) = Archive::behind_proxy().await;
    let fixture = MirrorFixture { sidecar: archive.sidecar().await, archive, dir: tempfile::tempdir().unwrap() };
    let mirror = fixture.start_mirror("", &["orders"]).await;
    let slow_write = proxy.once(on(Op::Put, "control/mirrors/"), Fault::Hold);
    slow_write.await_hits(1).await;
    mirror.terminate();
    mirror.node.run(&["ls"]).await.succeeded();
    slow_write.lift();
    let node = mirror.stop().await;
    proxy.settled_traffic().await;
    assert!(node.status_when("any status", |_| true).await.mirrors.is_empty());
}
