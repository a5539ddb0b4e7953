//! Tests that a copy is acknowledged only when it is complete and indexed, however the store fails.

use tonic::Code;

use crate::support::{
    KIB, MIB,
    archive::Archive,
    expect::{assert_fails, has_not_indexed_trailer},
    kafka::{log::Log, segment::Segment},
    proxy::{ERROR_DOCUMENT, Fault, Op, Proxy, Request, any, on},
};

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn a_false_200_for_a_multipart_completion_is_not_a_success() {
    let (archive, proxy) = Archive::behind_proxy().await;
    let sidecar = archive.sidecar().await;
    let success = "<CompleteMultipartUploadResult><ETag>\"0-2\"</ETag></CompleteMultipartUploadResult>";
    let cases = [("error-document", ERROR_DOCUMENT), ("empty-body", ""), ("false-success", success)];
    futures::future::join_all(cases.map(async |(topic, body)| {
        let segment = Segment::of_size(topic, 9 * MIB);
        let fake_reply = proxy.always(on(Op::CompleteUpload, topic), Fault::Reply(200, body));
        assert_fails(sidecar.copy(&segment).await, Code::Unavailable, &[]);
        fake_reply.lift();
        assert_fails(sidecar.read_all(&segment).await, Code::NotFound, &[]);

        let fake_reply = proxy.once(on(Op::CompleteUpload, topic), Fault::Reply(200, body));
        sidecar.copy(&segment).await.unwrap();
        fake_reply.lift();
        archive.sidecar().await.assert_reads(&segment).await;
    }))
    .await;
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn a_completion_whose_reply_is_lost_still_succeeds() {
    let (archive, proxy) = Archive::behind_proxy().await;
    let segment = Segment::of_size("orders", 9 * MIB);
    let loss = proxy.once(on(Op::CompleteUpload, ""), Fault::DropReply);
    archive.seed([&segment]).await;
    loss.lift();
    archive.sidecar().await.assert_reads(&segment).await;
}

/// Aborts the multipart upload in the store while the call is sending its second part.
async fn lose_upload<T>(archive: &Archive, proxy: &Proxy, call: impl Future<Output = T>) -> T {
    let is_second_part = |request: &Request| request.query.get("partNumber").is_some_and(|number| number == "2");
    let abort = async {
        let traffic = proxy.traffic();
        let bucket = archive.bucket();
        let part = &traffic.matching(is_second_part).last().unwrap().request;
        let abort = bucket.client.abort_multipart_upload().bucket(&bucket.name).key(&part.key);
        abort.upload_id(&part.query["uploadId"]).send().await.unwrap();
    };
    proxy.once(is_second_part, Fault::Hold).interpose(call, abort).await
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn an_upload_that_the_store_drops_starts_again_from_its_file() {
    let (archive, proxy) = Archive::behind_proxy().await;
    let sidecar = archive.sidecar().await;
    let segment = Segment::of_size("orders", 9 * MIB);

    lose_upload(&archive, &proxy, sidecar.copy_file(&segment, sidecar.on_disk(&segment))).await.unwrap();
    assert_eq!(proxy.traffic().count(on(Op::CreateUpload, "")), 2);
    archive.sidecar().await.assert_reads(&segment).await;
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn a_streamed_upload_that_the_store_drops_can_be_repeated() {
    let (archive, proxy) = Archive::behind_proxy().await;
    let sidecar = archive.sidecar().await;
    let segment = Segment::of_size("orders", 9 * MIB);

    assert_fails(lose_upload(&archive, &proxy, sidecar.copy(&segment)).await, Code::Unavailable, &[]);
    sidecar.copy(&segment).await.unwrap();
    archive.sidecar().await.assert_reads(&segment).await;
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn parts_upload_in_parallel_and_each_byte_is_sent_once() {
    let (archive, proxy) = Archive::behind_proxy().await;
    let sidecar = archive.sidecar().await;
    let segment = Segment::of_size("orders", 20 * MIB);

    let hold = proxy.always(on(Op::UploadPart, ""), Fault::Hold);
    let (result, ()) = tokio::join!(sidecar.copy_file(&segment, sidecar.on_disk(&segment)), async {
        hold.await_hits(3).await;
        hold.lift();
    });
    result.unwrap();
    assert_eq!(proxy.traffic().uploaded(on(Op::UploadPart, "")), segment.bytes.len());
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn a_copy_whose_index_write_fails_is_an_error_and_stays_absent() {
    let (archive, proxy) = Archive::behind_proxy().await;
    let log = Log::with_records("orders", 100);
    let sidecar = archive.sidecar().await;
    let segment = log.segment(0..100);

    let outage = proxy.always(on(Op::Put, ".live"), Fault::ERROR);
    assert_fails(sidecar.copy(&segment).await, Code::Unavailable, &[]);
    outage.lift();

    assert_fails(sidecar.read_all(&segment).await, Code::NotFound, &[]);
    let sidecar = sidecar.stop().await.serve().await;
    assert_fails(sidecar.read_all(&segment).await, Code::NotFound, &[]);
    assert_eq!(sidecar.progress(&log, 0).await.unwrap().deletable_until, 0);
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn a_copy_that_fails_before_the_index_says_that_it_may_be_cleaned_up() {
    let (archive, proxy) = Archive::behind_proxy().await;
    let sidecar = archive.sidecar().await;
    let segment = Segment::of_size("orders", KIB);

    // Once the `.meta` object may exist, another sidecar may find the complete segment and index it.
    for (object, is_certain) in [(".log", true), (".meta", false)] {
        let outage = proxy.always(on(Op::Put, object), Fault::ERROR);
        assert_eq!(
            has_not_indexed_trailer(&assert_fails(sidecar.copy(&segment).await, Code::Unavailable, &[])),
            is_certain
        );
        outage.lift();
    }
    archive.assert_no(".live").await;
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn a_copy_that_may_be_live_never_says_that_it_may_be_cleaned_up() {
    let (archive, proxy) = Archive::behind_proxy().await;
    let sidecar = archive.sidecar().await;
    let segment = Segment::of_size("orders", KIB);

    let loss = proxy.always(on(Op::Put, ".live"), Fault::DropReply);
    assert!(!has_not_indexed_trailer(&assert_fails(sidecar.copy(&segment).await, Code::Unavailable, &[])));
    loss.lift();

    // The retry fails too, before it has written anything, but the first attempt is live.
    let outage = proxy.always(any(""), Fault::ERROR);
    assert!(!has_not_indexed_trailer(&assert_fails(sidecar.copy(&segment).await, Code::Unavailable, &[])));
    outage.lift();
    archive.sidecar().await.assert_reads(&segment).await;
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn a_late_index_write_never_moves_progress_back() {
    let (archive, proxy) = Archive::behind_proxy().await;
    let log = Log::with_records("orders", 200);
    let slow = archive.sidecar().await;
    let quick = archive.sidecar().await;

    let overtake = async {
        quick.roll_at(&log, &[100, 200]).await;
        assert_eq!(quick.progress(&log, 0).await.unwrap().tiered_until, 0);
        assert_eq!(quick.progress(&log, 100).await.unwrap().tiered_until, 200);
    };
    proxy.once(on(Op::Put, ".live"), Fault::Hold).interpose(slow.roll_at(&log, &[0, 100]), overtake).await;

    for sidecar in [slow, quick, archive.sidecar().await] {
        assert_eq!(sidecar.progress(&log, 0).await.unwrap().tiered_until, 200);
        sidecar.assert_fetches(&log, 0..200).await;
    }
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn two_attempts_at_one_id_never_share_an_object() {
    let (archive, proxy) = Archive::behind_proxy().await;
    let segment = Segment::of_size("orders", 100 * KIB);
    let slow = archive.sidecar().await;
    let quick = archive.sidecar().await;

    let overtake = async { quick.copy(&segment).await.unwrap() };
    proxy.once(on(Op::Put, ".meta"), Fault::Hold).interpose(slow.copy(&segment), overtake).await.unwrap();

    let traffic = proxy.traffic();
    for kind in [".log", ".meta"] {
        let keys: Vec<_> = traffic.matching(on(Op::Put, kind)).map(|put| &put.request.key).collect();
        assert!(matches!(keys[..], [first, second] if first != second), "{keys:?}");
    }
    let reader = archive.sidecar().await;
    reader.assert_reads(&segment).await;
    quick.delete(&segment).await.unwrap();
    assert!(archive.key(&segment.hex_id()).await.ends_with(".gone"));
}
