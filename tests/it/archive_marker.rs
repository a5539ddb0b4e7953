//! A store that cannot be trusted is an error. It never passes for an empty archive, which a broker would act on.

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

/// Asserts that no way of asking about the archived offsets 0..100 says "empty" or "not found".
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
    let archive = Archive::absent();
    let properties = ["ColdlogStorageManager", "rsm.config.address=", "ColdlogMetadataManager", "rlmm.config.address="];
    assert_mentions(archive.node().run(&["init"]).await.succeeded().text(), &properties);
    let marker = archive.get("archive").await;

    archive.node().run(&["init"]).await.succeeded();
    assert_eq!(archive.get("archive").await, marker);
}

#[tokio::test]
async fn a_store_with_no_archive_is_refused_unless_one_is_asked_for() {
    let archive = Archive::absent();
    for command in [&SERVE[..], &["ls"], &["cat", "orders"]] {
        archive.node().run(command).await.exited(2, &["archive", "init"]);
    }
    archive.assert_no("").await;

    Sidecar::start(archive.node(), &["--listen", "127.0.0.1:0", "--create"]).await.assert_healthy().await;
    assert_eq!(archive.contents().await, ["archive"]);
}

#[tokio::test]
async fn a_data_dir_refuses_another_archive_than_it_last_served() {
    let (archive, other) = (Archive::directory().await, Archive::directory().await);
    let node = archive.sidecar().await.stop().await;
    archive.put("archive", other.get("archive").await).await;
    node.run(&SERVE).await.exited(2, &["archive"]);
}

#[tokio::test]
async fn a_store_that_empties_or_changes_under_a_sidecar_is_an_error() {
    let (archive, other) = (Archive::directory().await, Archive::directory().await);
    let log = archive_some(&archive).await;
    let sidecar = archive.sidecar().await;

    // As when a volume is unmounted, and then another is mounted in its place.
    archive.remove("").await;
    assert_all_lookups_fail(&sidecar, &log, Code::FailedPrecondition).await;
    archive.put("archive", other.get("archive").await).await;
    assert_all_lookups_fail(&sidecar, &log, Code::FailedPrecondition).await;
    assert_fails(sidecar.roll(&log, 100..200).await, Code::FailedPrecondition, &["archive"]);
    assert_eq!(archive.contents().await, ["archive"]);
}

#[tokio::test]
async fn data_whose_index_is_lost_is_not_ready_rather_than_empty() {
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
