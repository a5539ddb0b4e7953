//! A running mirror, under the commands that operate tiering.

use coldlog::v1::{Cluster, MirroredTable, Partition};

use super::lake::Lake;
use crate::support::{expect::assert_mentions, kafka::log::Log, process::Running, wait::until};

async fn await_table(mirror: &Running, condition: impl Fn(&MirroredTable) -> bool) -> Cluster {
    let holds = |cluster: &Cluster| cluster.mirrors.iter().flat_map(|mirror| &mirror.tables).any(&condition);
    mirror.node.status_when("the mirror's report", holds).await
}

async fn pause(mirror: &Running) {
    mirror.node.run(&["pause", "orders", "--mirror"]).await.succeeded();
    await_table(mirror, |table| table.state == "paused").await;
}

#[tokio::test]
async fn a_pause_shows_the_lag_and_a_resume_goes_on_from_where_it_is_told() {
    let lake = Lake::new().await;
    let mut log = Log::new("orders");
    lake.add(&mut log, 10).await;
    let mirror = lake.follow("", &["orders", "--name", "lake-1"]).await;
    let resume = async |from: &[&str]| mirror.node.run(&[&["resume", "--mirror"], from].concat()).await.succeeded();
    lake.await_rows("orders", 10).await;

    pause(&mirror).await;
    lake.add(&mut log, 10).await;
    let cluster = await_table(&mirror, |table| table.lag_offsets == Some(10)).await;
    assert!(cluster.pauses.is_empty() && cluster.mirror_pauses[0].taken_up_by == ["lake-1"]);
    assert!(mirror.metric(r#"coldlog_mirror_lag_seconds{table="kafka.orders",topic="orders"}"#).await > 86_400.0);
    assert_mentions(
        mirror.node.run(&["status"]).await.text(),
        &["lake-1", "kafka.orders", "Mirrors: orders is paused"],
    );
    lake.try_mirror("", &["orders"]).await.exited(1, &["paused"]);
    resume(&[]).await;
    lake.await_rows("orders", 20).await;

    pause(&mirror).await;
    lake.add(&mut log, 10).await;
    resume(&["--from", "latest"]).await;
    mirror.await_metric(r#"coldlog_mirror_skipped_offsets_total{table="kafka.orders",cause="resume"}"#, 10.0).await;
    lake.add(&mut log, 10).await;
    lake.add(&mut Log::of(Partition { partition: 1, ..log.partition.clone() }), 2).await;
    lake.await_rows("orders", 32).await;
    lake.table("orders").assert_offsets((0..20).chain(30..40).chain(0..2)).await;

    resume(&["--from", "earliest"]).await;
    lake.await_rows("orders", 42).await;
    await_table(&mirror, |table| table.state == "ok" && table.lag_offsets == Some(0)).await;
    let node = mirror.stop().await;
    lake.table("orders").assert_offsets((0..40).chain(0..2)).await;
    assert_mentions(node.run(&["policy", "history"]).await.text(), &["resume --mirror * --from latest"]);
    assert!(node.status_when("any", |_| true).await.mirrors.is_empty());
    node.run(&["verify"]).await.succeeded();
}

#[tokio::test]
async fn a_table_is_not_shown_as_paused_until_the_mirror_has_obeyed_the_current_pause() {
    let lake = Lake::new().await;
    let mut log = Log::new("orders");
    lake.add(&mut log, 10).await;
    let mirror = lake.follow("", &["orders", "--name", "lake-1"]).await;
    pause(&mirror).await;
    // Its last report stays in the archive, as it does between two reports of a running mirror.
    let node = mirror.kill().await;
    node.run(&["resume", "--mirror"]).await.succeeded();
    node.run(&["pause", "orders", "--mirror"]).await.succeeded();

    let cluster = node.status_when("any status", |_| true).await;
    assert_eq!(cluster.mirrors[0].tables[0].state, "behind");
    assert_eq!(cluster.mirror_pauses[0].waiting_for, ["lake-1"]);
}

#[tokio::test]
async fn a_flush_commits_now_and_its_job_says_when() {
    let lake = Lake::new().await;
    let mut log = Log::new("orders");
    lake.node("").run(&["flush", "--mirror"]).await.exited(1, &["no mirror"]);
    lake.add(&mut log, 10).await;
    let mirror = Running::spawn(lake.node(""), "mirror", &["orders", "--interval", "6h", "--name", "slow"]).await;
    await_table(&mirror, |table| table.state == "ok").await;
    lake.add(&mut log, 10).await;
    mirror.node.run(&["flush", "orders", "--mirror", "--wait"]).await.succeeded();
    lake.table("orders").assert_offsets(0..20).await;

    let node = mirror.kill().await;
    let job = node.run(&["flush", "--mirror"]).await.succeeded();
    node.status_when("its silence", |cluster| cluster.problems.iter().any(|problem| problem.contains("mirror slow")))
        .await;
    assert_mentions(node.run(&["job", job.text().trim()]).await.exited(1, &[]).text(), &["slow: it is not running"]);
    node.run(&["forget", "slow"]).await.succeeded();
    lake.archive.assert_no("control/mirrors/").await;
}

#[tokio::test]
async fn a_limit_holds_records_back_until_it_is_lifted() {
    for limit in ["mirror_record_rate=1", "mirror_rate=100KB/s"] {
        let lake = Lake::new().await;
        let mut log = Log::new("orders");
        // Each is more than two minutes' worth.
        lake.add_values(&mut log, (0..300).map(|at| if at == 0 { vec![0; 20 << 20] } else { vec![0] })).await;
        lake.node("").run(&["policy", "set", "orders", limit]).await.succeeded();
        let mirror = lake.follow("", &["orders"]).await;
        await_table(&mirror, |_| true).await;
        until("a commit", async || {
            mirror.node.run(&["flush", "--mirror"]).await.succeeded();
            lake.table_if_any("orders").is_some_and(|table| table.total("records") > 0)
        })
        .await;
        assert!(lake.table("orders").total("records") < 300, "{limit}");
        mirror.node.run(&["policy", "unset", "orders"]).await.succeeded();
        lake.await_rows("orders", 300).await;
        lake.table("orders").assert_offsets(0..300).await;
    }
}

#[tokio::test]
async fn a_backlog_past_its_threshold_is_skipped_and_recorded() {
    for (rule, kept) in [
        ("mirror_skip_after_offsets = 10", 10),
        ("mirror_skip_after_time = '1d'", 0),
        ("mirror_skip_after_time = '100y'", 30),
    ] {
        let lake = Lake::new().await;
        let mut log = Log::new("orders");
        let rules = format!("[[topics]]\nmatch = '*'\n{rule}");
        for count in [10, 20] {
            lake.add(&mut log, count).await;
            lake.mirror(&rules, &["orders"]).await;
        }
        lake.table("orders").assert_offsets(0..kept).await;
        if kept == 10 {
            let skips = lake.table("orders_errors").rows("kafka_offset skipped_until error_cause").await;
            assert_eq!(skips, ["10|30|the backlog was past its threshold"]);
        }
    }
}

#[tokio::test]
async fn new_topics_and_new_rules_are_taken_up_with_no_restart() {
    let lake = Lake::new().await;
    let mut first = Log::new("shop.a");
    let rules = |filter: &str| format!("[[tables]]\nname = 'shop'\ntopics = 'shop.*'\nfilter = '{filter}'");
    let mirror = lake.follow(&rules("kafka_offset < 2"), &[]).await;
    lake.add(&mut first, 5).await;
    lake.add(&mut Log::new("shop.b"), 1).await;
    lake.await_rows("shop", 3).await;
    mirror.await_metric(r#"coldlog_mirror_filtered_rows_total{table="kafka.shop"}"#, 3.0).await;

    let changed = lake.node(&(rules("kafka_offset > 5") + "\nproperties.owner = 'sales'")).config_text();
    std::fs::write(mirror.node.root().join("coldlog.toml"), changed).unwrap();
    until("the new rule", async || lake.table("shop").0.properties().contains_key("owner")).await;
    lake.add(&mut first, 2).await;
    lake.await_rows("shop", 4).await;
    assert_eq!(
        lake.table("shop").rows("kafka_topic kafka_offset").await,
        ["shop.a|0", "shop.a|1", "shop.a|6", "shop.b|0"]
    );
}
