//! Tests rate limits. The tests assert only minimum durations, so that a slow machine cannot fail them.

use std::time::Instant;

use coldlog::v1::Partition;
use futures::{StreamExt, future::join_all, stream::FuturesUnordered};
use tonic::Code;

use crate::support::{
    KIB, MIB,
    archive::Archive,
    expect::{assert_fails, has_not_indexed_trailer},
    kafka::{
        log::{Log, random_id},
        segment::Segment,
    },
    pair::SidecarPair,
    sidecar::Sidecar,
    wait::until,
};

/// Returns one segment for each of `count` partitions, all with the same bytes.
fn partitions(topic: &str, count: i32, size: usize) -> Vec<Segment> {
    let model = Segment::of_size(topic, size);
    let in_partition = |partition| Segment {
        partition: Partition { partition, ..model.partition.clone() },
        id: random_id(),
        ..model.clone()
    };
    (0..count).map(in_partition).collect()
}

async fn seconds<T>(work: impl Future<Output = T>) -> f64 {
    let start = Instant::now();
    work.await;
    start.elapsed().as_secs_f64()
}

async fn copy_all(sidecar: &Sidecar, segments: &[Segment]) {
    join_all(segments.iter().map(async |segment| sidecar.copy(segment).await.unwrap())).await;
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn a_300_mib_backlog_keeps_to_the_rate_limit_and_does_not_count_as_stalled() {
    let archive = Archive::minio().await;
    let sidecar = archive.node().set("upload", "rate", "10MiB/s").set("upload", "timeout", "20s").serve().await;
    let segments = partitions("orders", 8, 300 * MIB / 8);
    let files: Vec<_> = segments.iter().map(|segment| sidecar.on_disk(segment)).collect();

    let start = Instant::now();
    let mut moved = 0;
    let mut copies: FuturesUnordered<_> =
        segments.iter().zip(files).map(|(segment, file)| sidecar.copy_file(segment, file)).collect();
    while let Some(copied) = copies.next().await {
        copied.unwrap();
        moved += segments[0].bytes.len();
        // One part may be sent before the rate limiter has accounted for it.
        assert!((moved - 8 * MIB) as f64 <= start.elapsed().as_secs_f64() * (10 * MIB) as f64);
        assert!(sidecar.metric("coldlog_oldest_upload_age_seconds").await < 20.0);
    }
    let labels = "{direction=\"upload\",scope=\"sidecar\",topic=\"*\"}";
    assert_eq!(sidecar.metric(&format!("coldlog_limit_bytes_per_second{labels}")).await, (10 * MIB) as f64);
    assert!((0.1..1.1).contains(&sidecar.metric(&format!("coldlog_limit_used_ratio{labels}")).await));
}

#[tokio::test]
async fn rate_limits_set_at_run_time_apply_to_both_sidecars_across_a_restart() {
    let archive = Archive::directory().await;
    let mut pair = SidecarPair::on(&archive).await;
    pair.operator.run_until_applied(&["policy", "set", "orders", "upload_rate=1MiB/s"]).await;
    let status = pair.operator.run_until_applied(&["policy", "set", "--sidecars", "*", "download_rate=1MiB/s"]).await;
    assert!(status.sidecars.iter().all(|sidecar| (sidecar.upload_rate, sidecar.download_rate) == (0, MIB as u64)));
    for _ in 0..2 {
        join_all(pair.sidecars.iter().map(async |sidecar| {
            let small = partitions("orders", 3, MIB);
            let large = Segment::of_size("other", 3 * MIB);
            assert!(seconds(copy_all(sidecar, &small)).await > 1.8);
            sidecar.copy(&large).await.unwrap();
            assert!(seconds(sidecar.assert_reads(&large)).await > 1.8);
        }))
        .await;
        pair = pair.restart().await;
    }
}

#[tokio::test]
async fn partition_rate_limits_apply_to_uploads_and_downloads() {
    let archive = Archive::directory().await;
    let rule = "[[topics]]\nmatch = '*'\npartition_upload_rate = '1MiB/s'\npartition_download_rate = '1MiB/s'";
    let sidecar = archive.node().with(rule).serve().await;
    let mut log = Log::new("orders");
    let segments = [(); 3].map(|()| log.fill(MIB).roll());
    assert!(seconds(copy_all(&sidecar, &segments)).await > 1.8);
    assert!(seconds(join_all(segments.iter().map(|segment| sidecar.assert_reads(segment)))).await > 1.8);
}

#[tokio::test]
async fn rate_limited_partitions_leave_upload_slots_free_and_resume_when_the_limit_is_unset() {
    let archive = Archive::directory().await;
    let sidecar = archive.node().fast_polling("a").serve().await;
    let operator = archive.node();
    operator.run_until_applied(&["policy", "set", "busy", "upload_rate=100KB/s"]).await;
    // This upload uses 80 s of the rate limit, and each of the others uses 10 s.
    sidecar.copy(&Segment::of_size("busy", 8 * MIB)).await.unwrap();

    let busy = partitions("busy", 20, MIB);
    let mut copies: FuturesUnordered<_> = busy.iter().map(|segment| sidecar.copy(segment)).collect();
    for _ in 0..12 {
        assert!(has_not_indexed_trailer(&assert_fails(copies.next().await.unwrap(), Code::Unavailable, &["limit"])));
    }
    let meanwhile = async {
        sidecar.copy(&Segment::of_size("quiet", KIB)).await.unwrap();
        assert_eq!(sidecar.status().await.uploads.len(), 8);
        operator.run(&["policy", "unset", "busy"]).await.succeeded();
    };
    let (rest, ()) = tokio::join!(copies.collect::<Vec<_>>(), meanwhile);
    assert_eq!(rest.iter().filter(|copied| copied.is_ok()).count(), 8);
    assert_eq!(sidecar.metric("coldlog_deferred_uploads_total").await, 12.0);
}

#[tokio::test]
async fn under_a_rate_limit_a_seek_has_priority_over_read_ahead() {
    let archive = Archive::directory().await;
    let scanned = Segment::of_size("orders", 64 * MIB);
    let sought = Segment::of_size("orders", MIB);
    archive.seed([&scanned, &sought]).await;
    let sidecar = archive.node().set("download", "rate", "2MiB/s").serve().await;
    for block in 0..8 {
        sidecar.assert_reads_range(&scanned, block * MIB..(block + 1) * MIB).await;
    }
    sidecar.assert_reads_range(&scanned, 50 * MIB..51 * MIB).await;
    sidecar.assert_reads(&sought).await;
    // The read-ahead that was queued before those two reads is still downloading.
    let downloaded = async || sidecar.metric("coldlog_downloaded_bytes_total").await;
    let by_then = downloaded().await;
    until("the read-ahead", async || downloaded().await > by_then).await;
}
