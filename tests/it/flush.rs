//! `flush` and `job`.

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
    pair::Pair,
    sidecar::Sidecar,
    wait::{abandon, bounded, until},
};

async fn flush(operator: &Node) -> String {
    operator.run(&["flush"]).await.succeeded().text().trim().into()
}

/// Its exit code says whether it is done.
async fn job_when(operator: &Node, id: &str, condition: impl Fn(&Job) -> bool) -> Job {
    bounded("the job", async {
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

fn left(job: &Job) -> Vec<(&str, i64, i64)> {
    job.left.iter().map(|left| (&*left.sidecar, left.start_offset, left.end_offset.unwrap())).collect()
}

#[tokio::test]
async fn a_job_is_done_only_when_every_broker_s_closed_segments_are_archived() {
    let archive = Archive::directory().await;
    let (pair, log) = (Pair::on(&archive).await, Log::with_records("orders", 400));
    for (sidecar, bases) in pair.sidecars.iter().zip([&[0, 100, 200][..], &[0, 250]]) {
        write_partition(&sidecar.node.log_dir(), &log, bases);
        write_high_watermark(&sidecar.node.log_dir(), &log.partition, 400);
    }
    let id = flush(&pair.operator).await;
    let job = job_when(&pair.operator, &id, |job| job.unreported.is_empty()).await;
    assert_eq!((&*job.state, left(&job)), ("running", vec![("a", 0, 200), ("b", 0, 250)]));

    pair.sidecars[0].roll_at(&log, &[0, 100, 200]).await;
    let job = job_when(&pair.operator, &id, |job| left(job) == [("b", 200, 250)]).await;
    assert_mentions(&job.left[0].note, &["active segment on a"]);

    // What closes after the call is not waited for, even by a sidecar that starts again.
    write_partition(&pair.sidecars[0].node.log_dir(), &log, &[0, 100, 200, 260, 300]);
    let pair = pair.restart().await;
    let follow = ["job", &id, "--wait"];
    let (followed, ()) = tokio::join!(pair.operator.run(&follow), pair.sidecars[0].roll_at(&log, &[200, 260]));
    assert_mentions(followed.succeeded().text(), &["is done", "the tail", "260 to 399"]);
}

#[tokio::test]
async fn a_sidecar_that_is_down_or_blind_or_a_segment_that_vanishes_is_never_done() {
    let archive = Archive::directory().await;
    let (operator, log) = (archive.node().lively("unused"), Log::with_records("orders", 200));
    operator.run(&["flush"]).await.exited(1, &["no sidecar"]);
    operator.run(&["job", "7"]).await.exited(1, &["no job"]);

    let blind = Sidecar::start(archive.node().lively("blind"), &["--listen", "127.0.0.1:0"]).await;
    assert_mentions(
        operator.run(&["flush", "--wait"]).await.exited(1, &[]).text(),
        &["cannot be finished", "no --log-dir"],
    );
    operator.run(&["forget", "blind"]).await.exited(1, &["is live"]);
    blind.stop().await;
    operator.run(&["forget", "blind"]).await.succeeded();

    let node = archive.node().lively("a").serve().await.stop().await;
    let id = flush(&operator).await;
    assert_eq!(job_when(&operator, &id, |_| true).await.unreported["a"], "it is stopped");
    // An empty folder may be a disk that is not mounted.
    let sidecar = node.serve().await;
    job_when(&operator, &id, |job| job.unreported["a"].contains("neither a partition directory nor a log dir")).await;

    let elsewhere = write_partition(&operator.log_dir(), &log, &[0, 100]);
    let dir = sidecar.node.log_dir().join("orders-0");
    fs::rename(elsewhere, &dir).unwrap();
    job_when(&operator, &id, |job| left(job) == [("a", 0, 100)]).await;
    fs::remove_file(segment_file(&dir, 0, "log")).unwrap();
    let job = job_when(&operator, &id, |job| job.left[0].note.contains("has left this disk")).await;
    assert_eq!(job.state, "running");
    operator.run(&["job", &id, "--wait", "--timeout", "300ms"]).await.exited(1, &[]);
    operator.run(&["flush", "ordres"]).await.exited(1, &["ordres"]);
    operator.run(&["policy", "set", "orders", "enabled=false"]).await.succeeded();
    assert_mentions(&job_when(&operator, &id, |job| job.state == "done").await.tail[0].note, &["enabled = false"]);
}

#[tokio::test]
async fn neither_an_index_that_was_emptied_nor_a_namesake_passes_for_done() {
    let archive = Archive::directory().await;
    let (operator, log) = (archive.node(), Log::with_records("orders", 200));
    let sidecar = archive.node().lively("a").serve().await;
    write_partition(&sidecar.node.log_dir(), &log, &[0, 100]);
    sidecar.copy(&log.segment(0..100)).await.unwrap();
    operator.status_when("no lag", |status| status.topics[0].state == "ok").await;
    archive.remove(".live").await;
    assert_ne!(operator.status_when("nothing", |_| true).await.topics[0].state, "ok");
    let id = flush(&operator).await;
    assert_eq!(left(&job_when(&operator, &id, |job| job.unreported.is_empty()).await), [("a", 0, 100)]);

    let _namesake = archive.node().lively("a").serve().await;
    operator.status_when("a clash", |status| status.problems.concat().contains("name of two sidecars")).await;
    job_when(&operator, &id, |job| job.unreported.get("a").is_some_and(|why| why.contains("--name"))).await;
}

#[tokio::test]
async fn a_flush_lifts_the_limits_from_what_was_pending_and_from_nothing_else() {
    let archive = Archive::directory().await;
    let sidecar = archive.node().set("upload", "rate", "100KB/s").lively("a").serve().await;
    let mut log = Log::new("orders");
    let closed_until = log.fill(32 * MIB).end;
    write_partition(&sidecar.node.log_dir(), log.append(20), &[0, closed_until]);
    let (pending, later) = (log.segment(0..closed_until), Segment::of_size("later", 32 * MIB));

    // At this rate, either takes longer than a test may wait.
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
