//! Starts a sidecar's background tasks, and decides when it applies retention, sweeps garbage, merges key
//! filters and scrubs.

use std::{sync::Arc, time::Duration};

use coldlog_common::{
    error::{Error, Result},
    runtime::{self, spawn_essential},
};
use coldlog_format::kafka::PartitionId;
use tokio::time::{Instant, sleep};
use twox_hash::XxHash32;

use super::SidecarMonitor;
use crate::{
    cluster::{Heartbeat, StatusObject, all_sidecars_support_pruning},
    key_filter::merge_indexed_topics,
    maintenance,
    metrics::{Metrics, Stage},
    node::Node,
};

const DAY: Duration = Duration::from_secs(24 * 3600);
/// How often a running scrub checks whether a reload has changed its rate.
const SCRUB_RATE_POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Starts every background task of a sidecar. The tasks run until the process exits, and a panic in one ends the
/// process.
pub fn spawn_background_tasks(monitor: &Arc<SidecarMonitor>) {
    spawn_essential("retention", run_retention(monitor.clone()));
    spawn_essential("sweep", run_sweeps(monitor.clone()));
    spawn_essential("key filter", run_filter_merges(monitor.clone()));
    spawn_essential("scrub", run_scrubs(monitor.node.clone()));
    spawn_essential("control command", monitor.clone().poll_control_commands());
    spawn_essential("heartbeat", monitor.clone().publish_heartbeats());
    spawn_essential("log start", monitor.clone().record_broker_facts());
}

/// Applies retention and finishes deletes in every maintenance interval. One pass a day is thorough: it also looks for
/// deleted data that other processes retained under `keep_deleted`.
async fn run_retention(monitor: Arc<SidecarMonitor>) {
    let node = &monitor.node;
    let mut next_thorough_pass = Instant::now();
    loop {
        let errors = match wait_for_next_pass(&monitor).await {
            Ok(()) => {
                let is_thorough = Instant::now() >= next_thorough_pass;
                next_thorough_pass += if is_thorough { DAY } else { Duration::ZERO };
                maintenance::periodic::enforce_retention(&node.index, &node.reader, is_thorough).await
            }
            Err(error) => vec![error],
        };
        log_errors(&node.metrics, errors, "cannot apply retention, or finish a delete");
    }
}

/// Returns a test for this sidecar's share of the partitions, in which `None` stands for the objects that belong to no
/// partition. The live sidecars divide the partitions among themselves, and it does no harm if they disagree.
///
/// Returns `None` if the heartbeats cannot be read, or if this sidecar has none because its access is read-only.
async fn own_share(monitor: &SidecarMonitor) -> Option<impl Fn(Option<&PartitionId>) -> bool + Copy + use<>> {
    let name = monitor.name();
    let heartbeats = Heartbeat::read_all(&monitor.node.archive).await.ok().filter(|all| all.contains_key(name))?;
    let live = heartbeats.values().flatten().filter(|heartbeat| heartbeat.is_live(runtime::now_ms()));
    let peers: Vec<&str> = live.map(|heartbeat| heartbeat.name.as_str()).filter(|peer| *peer != name).collect();
    let rank = peers.iter().filter(|peer| **peer < name).count();
    let count = peers.len() + 1;
    Some(move |id: Option<&PartitionId>| {
        id.map_or(0, |id| XxHash32::oneshot(0, id.to_string().as_bytes())) as usize % count == rank
    })
}

/// Merges key filters in every maintenance interval, if any policy asks for them.
async fn run_filter_merges(monitor: Arc<SidecarMonitor>) {
    let node = &monitor.node;
    loop {
        sleep(node.config().maintenance_interval).await;
        if node.archive.setup.has_policy(|policy| !policy.indexed.is_empty())
            && monitor.admit_writer(None).await.is_ok()
            && let Some(is_assigned_here) = own_share(&monitor).await
        {
            let errors = merge_indexed_topics(&node.index, |id| is_assigned_here(Some(id))).await;
            log_errors(&node.metrics, errors, "cannot merge key filters; retrying");
        }
    }
}

/// Deletes garbage once a day.
async fn run_sweeps(monitor: Arc<SidecarMonitor>) {
    let node = &monitor.node;
    loop {
        // If the check fails, nothing is logged here. The retention task makes the same check and logs its failures.
        let Ok(()) = wait_for_next_pass(&monitor).await else { continue };
        let Some(is_assigned_here) = own_share(&monitor).await else { continue };
        let maintenance::periodic::SweepResult { mut removed, mut errors } =
            maintenance::periodic::sweep(&node.index, is_assigned_here).await;
        if is_assigned_here(None) {
            let pruned = node.control.prune(all_sidecars_support_pruning(&node.archive)).await;
            removed += pruned.map_err(|error| errors.push(error)).unwrap_or(0);
        }
        tracing::info!(removed, "swept the archive for garbage");
        log_errors(&node.metrics, errors, "cannot sweep garbage; retrying in a day");
        sleep(DAY).await;
    }
}

/// Verifies the whole archive repeatedly, while a scrub rate is configured. A change of the rate cancels the pass.
async fn run_scrubs(node: Arc<Node>) {
    loop {
        let config = node.config();
        if config.scrub_rate > 0 {
            let rate_changed = async {
                while node.config().scrub_rate == config.scrub_rate {
                    sleep(SCRUB_RATE_POLL_INTERVAL).await;
                }
            };
            tokio::select! {
                pass = maintenance::periodic::scrub(&node.index, &node.reader, config.scrub_rate, &node.metrics) => {
                    pass.unwrap_or_else(|error| tracing::warn!(%error, "cannot scrub the archive"));
                }
                () = rate_changed => {}
            }
        }
        sleep(config.maintenance_interval).await;
    }
}

/// Waits until the next maintenance pass is due, and checks that this sidecar may delete.
async fn wait_for_next_pass(monitor: &SidecarMonitor) -> Result<()> {
    // The jitter spreads out sidecars that started at the same time.
    let jitter = 0.5 + (runtime::random() % 1000) as f64 / 2000.0;
    sleep(monitor.node.config().maintenance_interval.mul_f64(jitter)).await;
    // The control commands are refreshed before any delete, because an override may be the only setting that retains a
    // topic's data.
    monitor.node.control.refresh().await?;
    monitor.admit_writer(None).await
}

fn log_errors(metrics: &Metrics, errors: Vec<Error>, message: &str) {
    for error in errors {
        metrics.record_error(Stage::Maintenance, None, &error);
        tracing::warn!(%error, "{message}");
    }
}
