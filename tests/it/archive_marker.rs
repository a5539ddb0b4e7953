//! Tests that a missing, replaced or failing store is reported as an error. It must never look like an empty archive,
//! because a broker would act on that.

use tonic::Code;

use crate::support::{
    archive::Archive,
    client::committed,
    expect::{assert_fails, assert_mentions},
    kafka::log::Log,
    proxy::{Fault, Op, any, on},
    sidecar::Sidecar,
};

const SERVE: [&str; 3] = ["serve", "--listen", "127.0.0.1:0"];

/// Asserts that every kind of lookup of the archived offsets 0..100 fails with `code`.
async fn assert_all_lookups_fail(sidecar: &Sidecar, log: &Log, code: Code) {
    let segment = log.segment(0..100);
    let (progress, fetch, time, read) = tokio::join!(
        sidecar.progress(log, 0),
        sidecar.fetch(committed(log, 0)),
        sidecar.offset_for_time(log, 0),
        sidecar.read_all(&segment)
    );
    for result in [progress.map(drop), fetch.map(drop), time.map(drop), read.map(drop)] {
        assert_fails(result, code, &[]);
    }
}

async fn archive_some(archive: &Archive) -> Log {
    let log = Log::with_records("orders", 200);
    archive.sidecar().await.roll_at(&log, &[0, 100]).await;
    log
}

#[tokio::test]
async fn init_makes_the_archive_once_and_prints_the_brokers_properties() {
    let archive = Archive::uninitialized();
    let properties = ["ColdlogStorageManager", "rsm.config.address=", "ColdlogMetadataManager", "rlmm.config.address="];
    let output = archive.node().run(&["init"]).await.succeeded();
    assert_mentions(output.text(), &properties);
    let buffers: Vec<_> = output.text().lines().filter(|line| line.contains(".buffer.bytes=-1")).collect();
    assert!(buffers[0].starts_with('#') && buffers[0].contains("receive.buffer.bytes"), "{buffers:?}");
    assert_eq!(buffers[1..], ["socket.send.buffer.bytes=-1"]);
    let marker = archive.get("archive").await;

    archive.node().run(&["init"]).await.succeeded();
    assert_eq!(archive.get("archive").await, marker);
}

#[tokio::test]
async fn a_store_with_no_archive_is_refused_unless_create_is_given() {
    let archive = Archive::uninitialized();
    for command in [&SERVE[..], &["ls"], &["cat", "orders"]] {
        archive.node().run(command).await.exited(2, &["archive", "init"]);
    }
    archive.assert_no("").await;

    Sidecar::start(archive.node(), &["--listen", "127.0.0.1:0", "--create"]).await.assert_healthy().await;
    assert_eq!(archive.contents().await, ["archive"]);
}

#[tokio::test]
async fn a_data_dir_cannot_be_reused_for_a_different_archive() {
    let archive = Archive::directory().await;
    let other = Archive::directory().await;
    let node = archive.sidecar().await.stop().await;
    archive.put("archive", other.get("archive").await).await;
    node.run(&SERVE).await.exited(2, &["archive"]);
}

#[tokio::test]
async fn a_store_that_empties_or_changes_under_a_sidecar_is_an_error() {
    let archive = Archive::directory().await;
    let other = Archive::directory().await;
    let log = archive_some(&archive).await;
    let sidecar = archive.sidecar().await;

    // This simulates a volume that is unmounted, and then replaced by another.
    archive.remove("").await;
    assert_all_lookups_fail(&sidecar, &log, Code::FailedPrecondition).await;
    archive.put("archive", other.get("archive").await).await;
    assert_all_lookups_fail(&sidecar, &log, Code::FailedPrecondition).await;
    assert_fails(sidecar.roll(&log, 100..200).await, Code::FailedPrecondition, &["archive"]);
    assert_eq!(archive.contents().await, ["archive"]);
}

#[tokio::test]
async fn a_partition_with_a_lost_index_is_reported_as_not_ready() {
    let archive = Archive::directory().await;
    let log = archive_some(&archive).await;
    archive.remove("index/").await;

    let sidecar = archive.sidecar().await;
    // A new upload must not make the index look whole again.
    assert_fails(sidecar.roll(&log, 100..200).await, Code::FailedPrecondition, &[]);
    assert_all_lookups_fail(&sidecar, &log, Code::FailedPrecondition).await;
    archive.node().run(&["cat", "orders"]).await.exited(1, &[]);
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn a_failed_listing_is_not_an_empty_archive() {
    let (archive, proxy) = Archive::behind_proxy().await;
    let log = archive_some(&archive).await;
    let sidecar = archive.sidecar().await;

    for fault in [Fault::ERROR, Fault::Reply(200, "")] {
        let outage = proxy.always(on(Op::List, ""), fault);
        let node = archive.node();
        let ((), ls) = tokio::join!(assert_all_lookups_fail(&sidecar, &log, Code::Unavailable), node.run(&["ls"]));
        ls.exited(1, &[]);
        outage.lift();
    }
    sidecar.assert_fetches(&log, 0..100).await;
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn a_sidecar_starts_while_the_store_is_down_and_recovers() {
    let (archive, proxy) = Archive::behind_proxy().await;
    let log = archive_some(&archive).await;

    let outage = proxy.always(any(""), Fault::ERROR);
    let sidecar = archive.sidecar().await;
    assert_eq!(sidecar.status().await.version, env!("CARGO_PKG_VERSION"));
    assert_fails(sidecar.progress(&log, 0).await, Code::Unavailable, &[]);
    outage.lift();
    sidecar.assert_fetches(&log, 0..100).await;
}
