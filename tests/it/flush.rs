//! Tests `coldlog flush` and `coldlog job`.

use std::fs;

use coldlog::v1::{FlushRequest, GetJobRequest, Job};

use crate::support::{
    MIB,
    archive::Archive,
    client::reply,
    expect::assert_mentions,
    kafka::{
        log::Log,
        log_dir::{segment_file, write_high_watermark, write_partition},
        segment::Segment,
    },
    node::Node,
    pair::SidecarPair,
    sidecar::Sidecar,
    wait::{abandon, until, with_timeout},
};

async fn flush(operator: &Node) -> String {
    operator.run(&["flush"]).await.succeeded().text().trim().into()
}

/// Polls `coldlog job` until `condition` holds. It also checks that the exit code is 0 exactly when the job is done.
async fn job_when(operator: &Node, id: &str, condition: impl Fn(&Job) -> bool) -> Job {
    with_timeout("the job", async {
        loop {
            let outcome = operator.run(&["job", id, "--json"]).await;
            let job: Job = serde_json::from_value(outcome.json()).unwrap();
            assert_eq!(outcome.code, Some((job.state != "done").into()));
            if condition(&job) {
                return job;
            }
        }
    })
    .await
}

fn remaining_ranges(job: &Job) -> Vec<(&str, i64, i64)> {
    job.left.iter().map(|left| (&*left.sidecar, left.start_offset, left.end_offset.unwrap())).collect()
}

#[tokio::test]
async fn a_job_is_done_only_when_every_brokers_closed_segments_are_archived() {
    let archive = Archive::directory().await;
    let pair = SidecarPair::on(&archive).await;
    let log = Log::with_records("orders", 400);
    for (sidecar, bases) in pair.sidecars.iter().zip([&[0, 100, 200][..], &[0, 250]]) {
        write_partition(&sidecar.node.log_dir(), &log, bases);
        write_high_watermark(&sidecar.node.log_dir(), &log.partition, 400);
    }
    let id = flush(&pair.operator).await;
    let job = job_when(&pair.operator, &id, |job| job.unreported.is_empty()).await;
    assert_eq!((&*job.state, remaining_ranges(&job)), ("running", vec![("a", 0, 200), ("b", 0, 250)]));

    pair.sidecars[0].roll_at(&log, &[0, 100, 200]).await;
    let job = job_when(&pair.operator, &id, |job| remaining_ranges(job) == [("b", 200, 250)]).await;
    assert_mentions(&job.left[0].note, &["active segment on a"]);

    // The job does not wait for segments that close after the flush, even if a sidecar restarts.
    write_partition(&pair.sidecars[0].node.log_dir(), &log, &[0, 100, 200, 260, 300]);
    let pair = pair.restart().await;
    let follow = ["job", &id, "--wait"];
    let (followed, ()) = tokio::join!(pair.operator.run(&follow), pair.sidecars[0].roll_at(&log, &[200, 260]));
    assert_mentions(followed.succeeded().text(), &["is done", "the tail", "260 to 399"]);
}

#[tokio::test]
async fn a_job_is_not_done_while_a_sidecar_cannot_report_or_a_segment_is_missing() {
    let archive = Archive::directory().await;
    let operator = archive.node().fast_polling("unused");
    let log = Log::with_records("orders", 200);
    operator.run(&["flush"]).await.exited(1, &["no sidecar"]);
    operator.run(&["job", "7"]).await.exited(1, &["no job"]);

    let blind = Sidecar::start(archive.node().fast_polling("blind"), &["--listen", "127.0.0.1:0"]).await;
    assert_mentions(
        operator.run(&["flush", "--wait"]).await.exited(1, &[]).text(),
        &["cannot be finished", "no --log-dir"],
    );
    operator.run(&["forget", "blind"]).await.exited(1, &["is live"]);
    blind.stop().await;
    operator.run(&["forget", "blind"]).await.succeeded();

    let node = archive.node().fast_polling("a").serve().await.stop().await;
    let id = flush(&operator).await;
    assert_eq!(job_when(&operator, &id, |_| true).await.unreported["a"], "it is stopped");
    // An empty log dir may be a disk that is not mounted.
    let sidecar = node.serve().await;
    job_when(&operator, &id, |job| job.unreported["a"].contains("neither a partition directory nor a log dir")).await;

    let elsewhere = write_partition(&operator.log_dir(), &log, &[0, 100]);
    let dir = sidecar.node.log_dir().join("orders-0");
    fs::rename(elsewhere, &dir).unwrap();
    job_when(&operator, &id, |job| remaining_ranges(job) == [("a", 0, 100)]).await;
    fs::remove_file(segment_file(&dir, 0, "log")).unwrap();
    let job = job_when(&operator, &id, |job| job.left[0].note.contains("has left this disk")).await;
    assert_eq!(job.state, "running");
    operator.run(&["job", &id, "--wait", "--timeout", "300ms"]).await.exited(1, &[]);
    operator.run(&["flush", "ordres"]).await.exited(1, &["ordres"]);
    operator.run(&["policy", "set", "orders", "enabled=false"]).await.succeeded();
    assert_mentions(&job_when(&operator, &id, |job| job.state == "done").await.tail[0].note, &["enabled = false"]);
}

#[tokio::test]
async fn a_job_is_not_done_if_the_index_is_emptied_or_two_sidecars_share_a_name() {
    let archive = Archive::directory().await;
    let operator = archive.node();
    let log = Log::with_records("orders", 200);
    let sidecar = archive.node().fast_polling("a").serve().await;
    write_partition(&sidecar.node.log_dir(), &log, &[0, 100]);
    sidecar.copy(&log.segment(0..100)).await.unwrap();
    operator.status_when("no lag", |status| status.topics[0].state == "ok").await;
    archive.remove(".live").await;
    assert_ne!(operator.status_when("nothing", |_| true).await.topics[0].state, "ok");
    let id = flush(&operator).await;
    assert_eq!(remaining_ranges(&job_when(&operator, &id, |job| job.unreported.is_empty()).await), [("a", 0, 100)]);

    let _same_name = archive.node().fast_polling("a").serve().await;
    operator.status_when("a clash", |status| status.problems.concat().contains("name of two sidecars")).await;
    job_when(&operator, &id, |job| job.unreported.get("a").is_some_and(|why| why.contains("--name"))).await;
}

#[tokio::test]
async fn a_flush_lifts_rate_limits_only_for_segments_that_were_already_closed() {
    let archive = Archive::directory().await;
    let sidecar = archive.node().set("upload", "rate", "100KB/s").fast_polling("a").serve().await;
    let mut log = Log::new("orders");
    let closed_until = log.fill(32 * MIB).end;
    write_partition(&sidecar.node.log_dir(), log.append(20), &[0, closed_until]);
    let pending = log.segment(0..closed_until);
    let later = Segment::of_size("later", 32 * MIB);

    // At this rate limit, either upload would take longer than the test's timeout.
    let flush = async {
        until("both to be held back", async || sidecar.status().await.uploads.len() == 2).await;
        reply(sidecar.admin().flush(FlushRequest::default())).await.unwrap().id
    };
    let flushed = async {
        let (copied, id) = tokio::join!(sidecar.copy(&pending), flush);
        copied.unwrap();
        let job = async || reply(sidecar.admin().get_job(GetJobRequest { id: id.clone() })).await.unwrap();
        until("the job", async || job().await.state == "done").await;
        assert_eq!(job().await.tail[0].start_offset, closed_until);
    };
    abandon(sidecar.copy(&later), flushed).await;
}
