//! Tests Azure and GCS under injected faults. The other fault tests use S3.

use crate::support::{
    KIB, MIB,
    clouds::{Cloud, CloudArchive},
    expect::assert_mentions,
    kafka::segment::Segment,
    node::Outcome,
    proxy::{Fault, Request, any},
};

fn is_part(request: &Request) -> bool {
    let length = request.headers.get("content-length").and_then(|length| length.to_str().ok()?.parse().ok());
    length.is_some_and(|length: usize| length >= MIB / 2)
}

fn is_completion(request: &Request) -> bool {
    request.query.get("comp").is_some_and(|comp| comp == "blocklist") || request.key.ends_with("/compose")
}

async fn on_both(test: impl AsyncFn(CloudArchive)) {
    futures::future::join_all([Cloud::Azure, Cloud::Gcs].map(async |cloud| test(CloudArchive::new(cloud).await).await))
        .await;
}

#[tokio::test]
#[ignore = "needs Azurite and fake-gcs-server: run make test"]
async fn parts_upload_in_parallel_and_survive_a_lost_reply() {
    on_both(async |remote| {
        let sidecar = remote.node().await.serve().await;
        let segment = Segment::of_size("orders", 17 * MIB);
        let loss = remote.proxy.once(is_completion, Fault::DropReply);
        let hold = remote.proxy.always(is_part, Fault::Hold);
        let (copied, ()) = tokio::join!(sidecar.copy(&segment), async {
            hold.await_hits(3).await;
            hold.lift();
        });
        copied.unwrap();
        loss.lift();
        assert_eq!(remote.proxy.traffic().count(is_part), 3);
        remote.node().await.serve().await.assert_reads(&segment).await;
    })
    .await;
}

#[tokio::test]
#[ignore = "needs Azurite and fake-gcs-server: run make test"]
async fn a_copy_repeated_while_the_first_runs_leaves_the_right_bytes() {
    on_both(async |remote| {
        let first = remote.node().await.serve().await;
        let second = remote.node().await.serve().await;
        let segment = Segment::of_size("orders", 9 * MIB);
        let repeat = async { second.copy(&segment).await.unwrap() };
        remote.proxy.once(is_completion, Fault::Hold).interpose(first.copy(&segment), repeat).await.unwrap();
        remote.node().await.serve().await.assert_reads(&segment).await;
    })
    .await;
}

#[tokio::test]
#[ignore = "needs Azurite and fake-gcs-server: run make test"]
async fn a_reply_from_an_intermediary_is_not_mistaken_for_success_or_absence() {
    on_both(async |remote| {
        let sidecar = remote.node().await.serve().await;
        sidecar.copy(&Segment::of_size("orders", KIB)).await.unwrap();
        let is_listing = |request: &Request| request.query.contains_key("delimiter");
        for reply in [Fault::Reply(200, ""), Fault::Reply(200, "{}"), Fault::Reply(404, "")] {
            let fake_reply = remote.proxy.always(is_listing, reply);
            sidecar.node.run(&["ls"]).await.exited(1, &[]);
            fake_reply.lift();
        }

        let fake_reply = remote.proxy.always(any("archive"), Fault::Reply(404, ""));
        let Outcome { code, stderr, .. } = sidecar.node.run(&["ls"]).await;
        assert!(code != Some(0) && stderr.contains("HTTP 404") && !stderr.contains("no archive marker"), "{stderr}");
        fake_reply.lift();

        let _fake_reply = remote.proxy.always(is_completion, Fault::Reply(200, "{}"));
        let refused = sidecar.copy(&Segment::of_size("orders", 9 * MIB)).await.unwrap_err();
        assert_mentions(refused.message(), &["completing the upload"]);
    })
    .await;
}
