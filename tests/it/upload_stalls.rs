//! Tests that a stalled upload is retried or reported, and that a failing partition does not hold up the others.

use std::fs;

use futures::future::join_all;
use tonic::Code;

use crate::support::{
    KIB, MIB,
    archive::Archive,
    expect::{assert_fails, assert_mentions},
    kafka::{
        log::Log,
        log_dir::write_segment,
        segment::{Segment, file_source},
    },
    proxy::{Fault, Op, any, on},
    wait::until,
};

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn a_request_that_hangs_is_sent_again() {
    let (archive, proxy) = Archive::behind_proxy().await;
    let sidecar = archive.node().request_timeout("4s").serve().await;
    let cases = [
        ("unanswered-part", Op::UploadPart, Fault::Hang),
        ("half-taken-part", Op::UploadPart, Fault::HangInRequest),
        ("unanswered-completion", Op::CompleteUpload, Fault::Hang),
    ];
    join_all(cases.map(async |(topic, op, fault)| {
        let segment = Segment::of_size(topic, 9 * MIB);
        let hang = proxy.once(on(op, topic), fault);
        sidecar.copy(&segment).await.unwrap();
        hang.lift();
        archive.sidecar().await.assert_reads(&segment).await;
    }))
    .await;
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn a_stalled_upload_is_visible_and_holds_up_no_other() {
    const AGE: &str = "coldlog_oldest_upload_age_seconds";
    let (archive, proxy) = Archive::behind_proxy().await;
    let sidecar = archive.sidecar().await;
    let stalled = Segment::of_size("stalled", 9 * MIB);
    let other = Segment::of_size("other", 9 * MIB);

    let hold = proxy.always(on(Op::UploadPart, "stalled"), Fault::Hold);
    let meanwhile = async {
        sidecar.copy(&other).await.unwrap();
        until("the oldest upload to age", async || sidecar.metric(AGE).await > 0.0).await;
        let uploads = sidecar.status().await.uploads;
        let partitions: Vec<_> = uploads.into_iter().flat_map(|upload| upload.partition).collect();
        assert_eq!(partitions, std::slice::from_ref(&stalled.partition));
    };
    hold.interpose(sidecar.copy(&stalled), meanwhile).await.unwrap();
    assert_eq!(sidecar.metric(AGE).await, 0.0);
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn a_copy_past_its_deadline_fails_and_is_never_indexed() {
    let (archive, proxy) = Archive::behind_proxy().await;
    let sidecar = archive.node().request_timeout("1h").set("upload", "timeout", "3s").serve().await;
    let segment = Segment::of_size("orders", 100 * KIB);

    let hold = proxy.always(on(Op::Put, ".log"), Fault::Hold);
    assert_fails(sidecar.copy(&segment).await, Code::DeadlineExceeded, &[]);
    hold.lift();
    assert_eq!(proxy.settled_traffic().await.count(on(Op::Put, ".live")), 0);
    assert_fails(sidecar.read_all(&segment).await, Code::NotFound, &[]);
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn a_failing_partition_is_named_starves_no_other_and_catches_up() {
    let (archive, proxy) = Archive::behind_proxy().await;
    let sidecar = archive.node().set("upload", "slots", 2).serve().await;
    let segments: Vec<_> = (0..14).map(|number| Segment::of_size(&format!("topic-{number:02}"), 100 * KIB)).collect();
    let unlucky = &segments[0];

    let outage = proxy.always(any("topic-00"), Fault::ERROR);
    let mut results = join_all(segments.iter().map(|segment| sidecar.copy(segment))).await;
    assert_fails(results.remove(0), Code::Unavailable, &[]);
    results.into_iter().for_each(Result::unwrap);
    assert!(proxy.traffic().max_concurrent(on(Op::Put, ".log")) <= 2);
    let failing = sidecar.status().await.failing;
    assert_eq!(failing.len(), 1, "{failing:?}");
    assert_eq!(failing[0].partition.as_ref(), Some(&unlucky.partition));
    assert_mentions(&failing[0].last_error, &["the proxy made this fail"]);

    outage.lift();
    sidecar.copy(unlucky).await.unwrap();
    assert_eq!(sidecar.status().await.failing, []);
    assert_eq!(archive.keys(".live").await.len(), 14);
}

#[tokio::test]
async fn a_missing_source_file_is_named_and_leaves_a_reported_gap() {
    let archive = Archive::directory().await;
    let sidecar = archive.sidecar().await;
    let log = Log::with_records("orders", 300);
    let [a, b, c] = [0..100, 100..200, 200..300].map(|offsets| log.segment(offsets));
    let paths = [&a, &b, &c].map(|segment| write_segment(&sidecar.node.log_dir(), segment));
    let [file_a, file_b, file_c] = paths.each_ref().map(|path| file_source(path));
    fs::remove_file(&paths[1]).unwrap();

    sidecar.copy_file(&a, file_a).await.unwrap();
    assert_fails(sidecar.copy_file(&b, file_b).await, Code::NotFound, &["00000000000000000100.log"]);
    sidecar.copy_file(&c, file_c).await.unwrap();

    sidecar.assert_reads(&c).await;
    assert_eq!(archive.node().ls("orders").await["gaps"], serde_json::json!([{"start": 100, "end": 200}]));
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn a_source_may_be_deleted_while_its_upload_waits_for_a_slot() {
    let (archive, proxy) = Archive::behind_proxy().await;
    let sidecar = archive.node().set("upload", "slots", 1).serve().await;
    let running = Segment::of_size("running", KIB);
    let waiting = Segment::of_size("waiting", KIB);
    let path = write_segment(&sidecar.node.log_dir(), &waiting);

    let hold = proxy.always(on(Op::Put, ".log"), Fault::Hold);
    let (first, second, ()) = tokio::join!(
        sidecar.copy(&running),
        async {
            until("the first upload", async || proxy.traffic().count(on(Op::Put, ".log")) > 0).await;
            sidecar.copy_file(&waiting, file_source(&path)).await
        },
        async {
            until("the second upload to queue", async || sidecar.status().await.uploads.len() == 2).await;
            fs::remove_file(&path).unwrap();
            hold.lift();
        }
    );
    first.and(second).unwrap();
    sidecar.assert_reads(&waiting).await;
}
