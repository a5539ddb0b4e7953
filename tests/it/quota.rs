//! Tests storage quotas.

use tonic::Code;

use crate::support::{
    KIB,
    archive::Archive,
    expect::{assert_fails, assert_mentions},
    kafka::{log::Log, segment::Segment},
    pair::SidecarPair,
    wait::until,
};

const PAUSED: &str = "coldlog_paused{topic=\"orders\",reason=\"STORAGE_QUOTA_EXCEEDED\"}";

fn segments<const N: usize>() -> [Segment; N] {
    let mut log = Log::new("orders");
    std::array::from_fn(|_| log.fill(100 * KIB).roll())
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn a_quota_pauses_both_sidecars_across_a_restart_until_usage_drops() {
    let archive = Archive::minio().await;
    let mut pair = SidecarPair::of(|| archive.node().set("control", "disk_floor", 0)).await;
    let [first, second, third] = segments();
    pair.operator.run_until_applied(&["policy", "set", "orders", "quota=150KiB", "over_quota=pause"]).await;
    pair.sidecars[0].copy(&first).await.unwrap();
    pair.sidecars[1].copy(&second).await.unwrap();

    let status = pair
        .operator
        .status_when("both to pause", |status| status.pauses.iter().any(|pause| pause.taken_up_by.len() == 2))
        .await;
    assert_eq!(status.pauses[0].reason, "STORAGE_QUOTA_EXCEEDED");
    assert_mentions(&status.problems.concat(), &["orders", "over its quota of 150.0 KiB"]);
    pair.operator.run(&["resume"]).await.exited(0, &["orders stays paused by its quota"]);
    for _ in 0..2 {
        for sidecar in &pair.sidecars {
            assert_fails(sidecar.copy(&third).await, Code::Unavailable, &["STORAGE_QUOTA_EXCEEDED"]);
            sidecar.assert_reads(&first).await;
            assert_eq!(sidecar.metric(PAUSED).await, 1.0);
        }
        pair = pair.restart().await;
    }

    let [a, b] = &pair.sidecars;
    assert!(b.copy(&third).await.is_err());
    a.delete(&first).await.unwrap();
    until("the history to have the end", async || {
        pair.operator.run(&["policy", "history"]).await.text().contains("resume orders (STORAGE_QUOTA_EXCEEDED)")
    })
    .await;
    until("the other sidecar to go on", async || b.copy(&third).await.is_ok()).await;
}

#[tokio::test]
async fn a_quota_does_not_pause_by_default_or_below_the_disk_floor() {
    for (rule, floor) in [("", "0%"), ("over_quota = 'pause'", "100%")] {
        let archive = Archive::directory().await;
        let node = archive.node().with(&format!("[[topics]]\nmatch = '*'\nquota = '50KiB'\n{rule}"));
        let sidecar = node.set("control", "disk_floor", floor).fast_polling("a").serve().await;
        let segments = segments::<2>();
        for segment in &segments {
            sidecar.copy(segment).await.unwrap();
        }
        let stored = segments.iter().map(|segment| segment.bytes.len() as f64).sum();
        sidecar.await_metric("coldlog_quota_used_bytes{topic=\"orders\"}", stored).await;
        assert_eq!(sidecar.metric("coldlog_quota_bytes{topic=\"orders\"}").await, 51_200.0);
        assert_eq!(sidecar.metric_if_any(PAUSED).await, None);
    }
}
