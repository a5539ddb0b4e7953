//! Tests `coldlog pause` and `coldlog resume`.

use coldlog::v1::{GetClusterRequest, PauseRequest, ResumeRequest};
use tonic::Code;

use crate::support::{
    KIB,
    archive::Archive,
    client::reply,
    expect::{assert_fails, assert_mentions, has_not_indexed_trailer},
    kafka::{log::Log, log_dir::write_partition, segment::Segment},
    pair::SidecarPair,
    wait::until,
};

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn a_pause_stops_uploads_on_both_sidecars_survives_a_restart_and_allows_reads() {
    let archive = Archive::minio().await;
    let mut pair = SidecarPair::on(&archive).await;
    let log = Log::with_records("orders", 300);
    let old = log.segment(0..100);
    let new = log.segment(100..200);
    pair.sidecars[0].copy(&old).await.unwrap();

    let status =
        pair.operator.run_until_applied(&["pause", "orders", "--reason", "MOVING", "--comment", "new bucket"]).await;
    let [pause] = &status.pauses[..] else { panic!("{status:?}") };
    assert_eq!(
        (&*pause.reason, &*pause.comment, &pause.taken_up_by[..]),
        ("MOVING", "new bucket", &["a", "b"].map(String::from)[..])
    );
    assert!(pause.by.starts_with("ops@") && pause.since_ms <= status.at_ms && status.topics[0].state == "paused");
    for _ in 0..2 {
        for sidecar in &pair.sidecars {
            assert!(has_not_indexed_trailer(&assert_fails(
                sidecar.copy(&new).await,
                Code::Unavailable,
                &["MOVING", "new bucket"]
            )));
            assert_fails(sidecar.roll(&log, 100..200).await, Code::Unavailable, &["paused"]);
            sidecar.assert_reads(&old).await;
            sidecar.copy(&Segment::of_size("other", KIB)).await.unwrap();
            assert_eq!(sidecar.metric("coldlog_paused{topic=\"orders\",reason=\"MOVING\"}").await, 1.0);
            assert_eq!(sidecar.metric("coldlog_errors_total{stage=\"upload\"}").await, 0.0);
            assert_eq!(sidecar.status().await.failing, []);
        }
        pair = pair.restart().await;
    }
    write_partition(&pair.operator.log_dir(), &log, &[0, 100, 200]);
    pair.operator.tier(&[]).await.exited(1, &["paused"]);

    assert_eq!(pair.operator.run_until_applied(&["resume", "orders"]).await.pauses, []);
    pair.sidecars[0].copy(&new).await.unwrap();
    pair.sidecars[1].copy(&log.segment(200..300)).await.unwrap();
}

#[tokio::test]
async fn status_names_the_sidecar_that_has_not_applied_a_pause() {
    let archive = Archive::directory().await;
    let operator = archive.node();
    let _slow = archive.node().env("COLDLOG_NAME", "slow").serve().await;
    let _quick = archive.node().fast_polling("quick").serve().await;
    operator.run(&["pause"]).await.succeeded();
    let status = operator.status_when("one to pause", |status| !status.pauses[0].taken_up_by.is_empty()).await;
    assert_eq!(
        (&status.pauses[0].taken_up_by, &status.pauses[0].waiting_for),
        (&vec!["quick".into()], &vec!["slow".into()])
    );
    assert_mentions(
        operator.run(&["status"]).await.text(),
        &["every topic is paused (ADMINISTRATIVE)", "not yet applied by slow"],
    );
}

#[tokio::test]
async fn the_api_resumes_one_topic_from_a_global_pause_and_a_timed_pause_expires() {
    let archive = Archive::directory().await;
    let sidecar = archive.sidecar().await;
    let canary = Segment::of_size("canary", KIB);
    let other = Segment::of_size("other", KIB);
    reply(sidecar.admin().pause(PauseRequest::default())).await.unwrap();
    reply(sidecar.admin().resume(ResumeRequest { topic: Some("canary".into()), ..Default::default() })).await.unwrap();
    sidecar.copy(&canary).await.unwrap();
    assert_fails(sidecar.copy(&other).await, Code::Unavailable, &["paused"]);
    assert_eq!(reply(sidecar.admin().get_cluster(GetClusterRequest {})).await.unwrap().pauses[0].except, ["canary"]);

    let timed = PauseRequest { duration_ms: Some(300), ..Default::default() };
    let until_ms = reply(sidecar.admin().pause(timed)).await.unwrap().until_ms.unwrap();
    until("the pause to end", async || sidecar.copy(&other).await.is_ok()).await;
    assert!(std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64 >= until_ms);
}

#[tokio::test]
async fn an_invalid_pause_is_refused_and_stores_nothing() {
    let archive = Archive::directory().await;
    for (args, word) in [
        (["pause", "--reason", "two words"], "comment"),
        (["pause", "--reason", "STORAGE_QUOTA_EXCEEDED"], "only a quota"),
        (["pause", "--comment", "\u{1b}[2J"], "control characters"),
        (["pause", "--for", "0"], "longer than zero"),
        (["pause", "--json", "orders*"], "'*'"),
    ] {
        archive.node().run(&args).await.exited(2, &[word]);
    }
    let wrong = PauseRequest { reason: "lower".into(), ..Default::default() };
    assert_fails(reply(archive.sidecar().await.admin().pause(wrong)).await, Code::InvalidArgument, &["reason"]);
    archive.assert_no("control/changes").await;
}
