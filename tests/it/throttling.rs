//! Tests that the sidecar backs off and retries when a store throttles it, up to the copy's deadline.

use futures::future::join_all;
use tonic::Code;

use crate::support::{
    KIB, MIB,
    archive::Archive,
    clouds::{Cloud, CloudArchive},
    expect::assert_fails,
    kafka::segment::Segment,
    proxy::{Fault, Injection, Op, Request, any, on},
};

const SLOW_DOWN: Fault = Fault::Reply(503, "<Error><Code>SlowDown</Code><Message>Slow down</Message></Error>");
const KMS_THROTTLING: Fault =
    Fault::Reply(400, "<Error><Code>ThrottlingException</Code><Message>Rate exceeded</Message></Error>");
const SERVER_BUSY: Fault = Fault::Reply(503, "<Error><Code>ServerBusy</Code><Message>Over the limit</Message></Error>");
const RATE_LIMIT: Fault =
    Fault::Reply(429, r#"{"error":{"message":"Slow","errors":[{"reason":"rateLimitExceeded"}]}}"#);

/// Runs a call until it has been throttled more times than a failed request is retried, and then lifts the throttling.
async fn run_through_throttling<T>(throttling: Injection, call: impl Future<Output = T>) -> T {
    let mut call = std::pin::pin!(call);
    crate::support::wait::abandon(&mut call, throttling.await_hits(6)).await;
    throttling.lift();
    call.await
}

fn length(request: &Request) -> usize {
    request.headers.get("content-length").and_then(|length| length.to_str().ok()?.parse().ok()).unwrap_or(0)
}

#[tokio::test]
#[ignore = "needs MinIO, Azurite and fake-gcs-server: run make test"]
async fn one_throttled_part_is_sent_again_and_the_others_are_kept() {
    let cases =
        [(Cloud::S3, SLOW_DOWN), (Cloud::S3, KMS_THROTTLING), (Cloud::Azure, SERVER_BUSY), (Cloud::Gcs, RATE_LIMIT)];
    join_all(cases.map(async |(cloud, reply)| {
        let remote = CloudArchive::new(cloud).await;
        let sidecar = remote.node().await.serve().await;
        let segment = Segment::of_size("orders", 9 * MIB);
        let is_last_part = |request: &Request| (MIB / 2..4 * MIB).contains(&length(request));
        run_through_throttling(remote.proxy.always(is_last_part, reply), sidecar.copy(&segment)).await.unwrap();
        assert_eq!(remote.proxy.traffic().count(|request| length(request) >= 4 * MIB), 1, "{cloud:?}");
        remote.node().await.serve().await.assert_reads(&segment).await;
    }))
    .await;
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn every_request_of_a_copy_and_a_read_is_retried_when_throttled() {
    let steps = [
        (Op::List, "index/"),
        (Op::CreateUpload, ".log"),
        (Op::CompleteUpload, ".log"),
        (Op::Put, ".meta"),
        (Op::Put, ".live"),
        (Op::Get, ".log"),
    ];
    join_all(steps.map(async |(op, key)| {
        let (archive, proxy) = Archive::behind_proxy().await;
        let sidecar = archive.sidecar().await;
        let segment = Segment::of_size("orders", 9 * MIB);
        let copy_and_read = async {
            sidecar.copy(&segment).await.unwrap();
            archive.sidecar().await.assert_reads_range(&segment, 0..KIB).await;
        };
        run_through_throttling(proxy.always(on(op, key), KMS_THROTTLING), copy_and_read).await;
        assert_eq!(proxy.traffic().count(on(Op::UploadPart, "")), 2, "{op:?}");
    }))
    .await;
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn lasting_throttling_fails_a_copy_at_its_deadline_and_is_named() {
    let (archive, proxy) = Archive::behind_proxy().await;
    let sidecar = archive.node().set("upload", "timeout", "12s").request_timeout("2s").serve().await;
    let segment = Segment::of_size("orders", KIB);
    let throttling = proxy.always(any(".log"), SLOW_DOWN);
    let words = ["timed out after 12s", "waiting for the store s3://", "SlowDown", "throttling"];
    assert_fails(sidecar.copy(&segment).await, Code::DeadlineExceeded, &words);
    archive.assert_no(".live").await;

    throttling.lift();
    sidecar.copy(&segment).await.unwrap();
}
