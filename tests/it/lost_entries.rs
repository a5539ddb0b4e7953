//! Tests that losing index entries or tombstones does not change which segments exist.

use crate::support::{
    archive::Archive,
    kafka::log::Log,
    proxy::{Fault, Op, on},
};

#[tokio::test]
async fn losing_the_oldest_index_entries_does_not_move_kafkas_log_start() {
    for lost in [4, 6] {
        let archive = Archive::directory().await;
        let mut log = Log::new("orders");
        let segments = [(); 6].map(|()| log.append(10).roll());
        archive.seed(&segments).await;
        for segment in &segments[..lost] {
            archive.remove(&format!("{}-000001-", segment.hex_id())).await;
        }
        archive.node().run(&["cat", "orders"]).await.exited(1, &[if lost == 4 { "0 to 39" } else { "no segments" }]);

        let sidecar = archive.sidecar().await;
        let listed = sidecar.replica(&log.partition).list(None).await.unwrap();
        assert_eq!(Vec::from_iter(listed.into_iter().map(|it| it.segment.unwrap())), segments.map(|it| it.to_proto()));
        assert_eq!(archive.node().run(&["cat", "orders"]).await.succeeded().offsets(), Vec::from_iter(0..60));
    }
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn a_half_deleted_segment_stays_deleted_when_its_tombstone_is_lost() {
    let (archive, proxy) = Archive::behind_proxy().await;
    let mut log = Log::new("orders");
    let segments = [(); 2].map(|()| log.append(10).roll());
    archive.seed(&segments).await;
    let refusal = proxy.always(on(Op::Delete, ".meta"), Fault::Reply(403, ""));
    archive.sidecar().await.delete(&segments[0]).await.unwrap_err();
    refusal.lift();

    archive.remove("index/").await;
    let node = archive.node();
    node.run(&["verify", "--repair"]).await.succeeded();
    assert_eq!(archive.sidecar().await.replica(&log.partition).list(None).await.unwrap().len(), 1);
    assert_eq!(node.run(&["cat", "orders"]).await.succeeded().offsets(), Vec::from_iter(10..20));
}
