//! Tests that a sidecar that is killed between two store writes leaves the segment either complete or absent.

use tonic::Code;

use crate::support::{
    KIB,
    archive::Archive,
    expect::assert_fails,
    kafka::{log::Log, segment::Segment},
    proxy::{Fault, Op, on},
};

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn a_crash_before_the_index_write_leaves_the_segment_absent() {
    let (archive, proxy) = Archive::behind_proxy().await;
    let mut log = Log::new("orders");
    let mut sidecar = archive.sidecar().await;
    for unwritten in [".log", ".meta", ".live"] {
        let acknowledged = log.append(50).roll();
        let interrupted = log.append(50).roll();
        sidecar.copy(&acknowledged).await.unwrap();
        let hang = proxy.always(on(Op::Put, unwritten), Fault::Hang);
        sidecar = sidecar.kill_at(hang, async |client| client.copy(&interrupted).await).await.serve().await;

        sidecar.assert_reads(&acknowledged).await;
        assert_fails(sidecar.read_all(&interrupted).await, Code::NotFound, &[]);
        sidecar.copy(&interrupted).await.unwrap();
        sidecar.assert_reads(&interrupted).await;
    }
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn an_index_write_that_finishes_after_a_crash_leaves_the_segment_complete() {
    let (archive, proxy) = Archive::behind_proxy().await;
    let segment = Segment::of_size("orders", 100 * KIB);
    let hold = proxy.always(on(Op::Put, ".live"), Fault::Hold);
    let node = archive.sidecar().await.kill_at(hold, async |client| client.copy(&segment).await).await;
    proxy.settled_traffic().await;

    let sidecar = node.serve().await;
    sidecar.assert_reads(&segment).await;
    sidecar.copy(&segment).await.unwrap();
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn a_crash_after_the_tombstone_keeps_the_segment_deleted() {
    let (archive, proxy) = Archive::behind_proxy().await;
    let mut log = Log::new("orders");
    let mut sidecar = archive.sidecar().await;
    for undeleted in [".meta", ".log", ".live"] {
        let segment = log.append(50).roll();
        sidecar.copy(&segment).await.unwrap();
        let hang = proxy.always(on(Op::Delete, undeleted), Fault::Hang);
        sidecar = sidecar.kill_at(hang, async |client| client.delete(&segment).await).await.serve().await;

        assert_fails(sidecar.read_all(&segment).await, Code::NotFound, &[]);
        assert_fails(sidecar.copy(&segment).await, Code::FailedPrecondition, &[]);
        sidecar.delete(&segment).await.unwrap();
        assert!(archive.key(&segment.hex_id()).await.ends_with(".gone"));
    }
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn a_copy_that_finishes_after_its_delete_stays_deleted() {
    let (archive, proxy) = Archive::behind_proxy().await;
    let segment = Segment::of_size("orders", KIB);
    let copier = archive.sidecar().await;
    let deleter = archive.sidecar().await;

    let delete = async { deleter.delete(&segment).await.unwrap() };
    // The copy may succeed or fail. The segment must end up deleted in both cases.
    let _ = proxy.once(on(Op::Put, ".live"), Fault::Hold).interpose(copier.copy(&segment), delete).await;
    assert_fails(archive.sidecar().await.read_all(&segment).await, Code::NotFound, &[]);
}
