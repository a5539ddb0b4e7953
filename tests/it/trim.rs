//! Tests `Tiering.Trim`. The log start offset only advances, and cleaning up a failed copy does not move it.

use coldlog::v1::OffsetRange;
use tonic::Code;

use crate::support::{
    archive::Archive,
    client::committed,
    expect::assert_fails,
    kafka::{
        log::{Log, time_of},
        log_dir::write_partition,
    },
    proxy::{Fault, Op, on},
    sidecar::Sidecar,
    wait::until,
};

async fn assert_starts_at(sidecar: &Sidecar, log: &Log, start: i64) {
    assert_eq!(sidecar.offset_for_time(log, time_of(5)).await.unwrap().unwrap().offset, start);
    assert_fails(sidecar.fetch(committed(log, start - 1)).await, Code::OutOfRange, &[]);
    assert_eq!(sidecar.progress(log, 0).await.unwrap().archived.unwrap().start, start);
}

#[tokio::test]
async fn a_trim_deletes_whole_segments_and_hides_the_rest_below_it() {
    let archive = Archive::directory().await;
    let leader = archive.sidecar().await;
    let follower = archive.sidecar().await;
    let log = Log::with_records("orders", 300);
    leader.roll_at(&log, &[0, 100, 200, 300]).await;
    follower.assert_fetches(&log, 0..300).await;

    leader.trim(&log, 155).await.unwrap();
    leader.trim(&log, 20).await.unwrap();
    assert_starts_at(&leader, &log, 155).await;
    assert_eq!(archive.keys(".log").await.len(), 2);
    assert_eq!(archive.node().run(&["cat", "orders"]).await.succeeded().offsets(), Vec::from_iter(155..300));
    until("the follower to see the trim", async || follower.fetch(committed(&log, 0)).await.is_err()).await;
    assert_starts_at(&follower, &log, 155).await;
}

#[tokio::test]
async fn a_log_accepts_new_segments_after_a_trim_of_everything() {
    let archive = Archive::directory().await;
    let sidecar = archive.sidecar().await;
    let log = Log::with_records("orders", 300);
    sidecar.roll_at(&log, &[0, 100]).await;
    sidecar.trim(&log, 200).await.unwrap();

    let progress = archive.sidecar().await.progress(&log, 0).await.unwrap();
    assert_eq!((progress.archived, progress.tiered_until), (Some(OffsetRange { start: 200, end: 200 }), 200));
    sidecar.roll_at(&log, &[200, 300]).await;
    sidecar.assert_fetches(&log, 200..300).await;
}

#[tokio::test]
async fn an_overlapping_roll_does_not_bring_trimmed_offsets_back() {
    let archive = Archive::directory().await;
    let first = archive.sidecar().await;
    let second = archive.sidecar().await;
    let log = Log::with_records("orders", 200);
    first.roll_at(&log, &[0, 100]).await;
    first.trim(&log, 100).await.unwrap();

    assert!(!second.roll(&log, 0..50).await.unwrap());
    second.roll_at(&log, &[50, 200]).await;
    let reader = archive.sidecar().await;
    assert_starts_at(&reader, &log, 100).await;
    reader.assert_fetches(&log, 100..200).await;
}

#[tokio::test]
async fn a_second_tier_run_does_not_bring_trimmed_offsets_back() {
    let archive = Archive::directory().await;
    let node = archive.node();
    let log = Log::with_records("orders", 300);
    write_partition(&node.log_dir(), &log, &[0, 100, 200]);
    node.tier(&[]).await.succeeded();
    archive.sidecar().await.trim(&log, 100).await.unwrap();

    assert_eq!(node.tier(&[]).await.succeeded().json()["uploaded"], 0);
    assert_eq!(archive.keys(".log").await.len(), 1);
    assert_starts_at(&archive.sidecar().await, &log, 100).await;
}

#[tokio::test]
async fn a_trim_never_deletes_the_plugins_segments() {
    let archive = Archive::directory().await;
    let sidecar = archive.sidecar().await;
    let log = Log::with_records("orders", 200);
    let segment = log.segment(0..100);
    sidecar.copy(&segment).await.unwrap();
    sidecar.roll_at(&log, &[100, 200]).await;

    sidecar.trim(&log, 200).await.unwrap();
    archive.sidecar().await.assert_reads(&segment).await;
    assert_eq!(archive.keys(".log").await.len(), 1);
}

#[tokio::test]
async fn cleaning_up_a_failed_copy_does_not_move_the_log_start() {
    let archive = Archive::directory().await;
    let sidecar = archive.sidecar().await;
    let log = Log::with_records("orders", 100);
    let attempt = log.segment(0..100);
    let retry = log.segment(0..100);
    sidecar.copy(&attempt).await.unwrap();
    sidecar.delete(&attempt).await.unwrap();
    sidecar.copy(&retry).await.unwrap();
    archive.sidecar().await.assert_fetches(&log, 0..100).await;
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn a_time_lookup_during_a_deletion_finds_the_first_readable_offset() {
    let (archive, proxy) = Archive::behind_proxy().await;
    let sidecar = archive.sidecar().await;
    let log = Log::with_records("orders", 300);
    let copied = log.segment(0..100);
    sidecar.copy(&copied).await.unwrap();
    sidecar.roll_at(&log, &[100, 200, 300]).await;
    let assert_all_start_at = async |start| {
        assert_starts_at(&sidecar, &log, start).await;
        assert_starts_at(&archive.sidecar().await, &log, start).await;
    };

    let hold_deletes = || proxy.always(on(Op::Delete, ".log"), Fault::Hold);
    hold_deletes().interpose(sidecar.delete(&copied), assert_all_start_at(100)).await.unwrap();
    hold_deletes().interpose(sidecar.trim(&log, 200), assert_all_start_at(200)).await.unwrap();
}
