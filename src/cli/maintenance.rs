//! When a sidecar applies retention, sweeps garbage and scrubs.

use std::{sync::Arc, time::Duration};

use coldlog_common::{
    error::{Error, Result},
    runtime,
};
use coldlog_core::{
    cluster::{Watch, heartbeat::Heartbeat},
    maintenance,
    metrics::Stage,
    node::Node,
};
use coldlog_format::kafka::PartitionId;
use tokio::time::{Instant, sleep};
use twox_hash::XxHash32;

const DAY: Duration = Duration::from_secs(24 * 3600);

pub async fn apply_retention(watch: Arc<Watch>) {
    let node = &watch.node;
    let mut next_thorough = Instant::now();
    loop {
        let errors = match next_turn(&watch).await {
            Ok(()) => {
                let is_thorough = Instant::now() >= next_thorough;
                next_thorough += if is_thorough { DAY } else { Duration::ZERO };
                maintenance::rounds::round(&node.index, &node.reader, is_thorough).await
            }
            Err(error) => vec![error],
        };
        report(node, errors, "cannot apply retention, or finish a delete");
    }
}

/// Sweeps once a day. The live sidecars share the partitions, and it does no harm if they disagree on the shares.
pub async fn sweep(watch: Arc<Watch>) {
    let node = &watch.node;
    loop {
        // The retention task reports a turn that fails.
        let Ok(()) = next_turn(&watch).await else { continue };
        let Ok(beats) = Heartbeat::read_all(&node.archive).await else { continue };
        // A sidecar that may only read has no heartbeat, and no share.
        if !beats.contains_key(watch.name()) {
            continue;
        }
        let is_other = |beat: &&Heartbeat| beat.is_live(runtime::now_ms()) && beat.name != watch.name();
        let others: Vec<&str> = beats.values().flatten().filter(is_other).map(|beat| beat.name.as_str()).collect();
        let place = others.iter().filter(|other| **other < watch.name()).count();
        let is_own = |id: Option<&PartitionId>| {
            let hash = id.map_or(0, |id| XxHash32::oneshot(0, id.to_string().as_bytes()));
            hash as usize % (others.len() + 1) == place
        };
        let (mut removed, mut errors) = maintenance::rounds::sweep(&node.index, is_own).await;
        if is_own(None) {
            removed += node.control.prune().await.map_err(|error| errors.push(error)).unwrap_or(0);
        }
        tracing::info!(removed, "swept the archive for garbage");
        report(node, errors, "cannot sweep garbage; the next try is in a day");
        sleep(DAY).await;
    }
}

/// Waits for the next round, and checks that this sidecar may delete.
async fn next_turn(watch: &Watch) -> Result<()> {
    // Sidecars that start together then spread out.
    let share = 0.5 + (runtime::random() % 1000) as f64 / 2000.0;
    sleep(watch.node.config().upkeep_interval.mul_f64(share)).await;
    // An override may be all that keeps a topic's data.
    watch.node.control.refresh().await?;
    watch.admit_writer(None).await
}

fn report(node: &Node, errors: Vec<Error>, what: &str) {
    for error in errors {
        node.metrics.note_error(Stage::Upkeep, None, &error);
        tracing::warn!(%error, "{what}");
    }
}

pub async fn scrub(node: Arc<Node>) {
    loop {
        let config = node.config();
        if config.scrub_rate > 0 {
            let is_changed = async {
                while node.config().scrub_rate == config.scrub_rate {
                    sleep(Duration::from_secs(1)).await;
                }
            };
            tokio::select! {
                pass = maintenance::rounds::scrub(&node.index, &node.reader, config.scrub_rate, &node.metrics) => {
                    pass.unwrap_or_else(|error| tracing::warn!(%error, "cannot scrub"));
                }
                () = is_changed => {}
            }
        }
        sleep(config.upkeep_interval).await;
    }
}
