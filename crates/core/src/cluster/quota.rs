//! Quotas. Each sidecar adds up a topic's index for itself, so a pause needs no leader, and ends with its cause.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    sync::Arc,
};

use bytesize::ByteSize;
use coldlog_common::{
    error::{Result, bail},
    runtime,
};
use coldlog_format::kafka::Topic;
use futures::{StreamExt, future::ready, stream};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::disks;
use crate::{
    control::{Action, QUOTA_EXCEEDED, Record},
    index::Partition,
    metrics::Stage,
    node::Node,
};

const PARALLEL_LISTINGS: usize = 16;
/// How old a count may be while a topic uploads, or is over; and otherwise.
const BUSY_INTERVALS: u32 = 12;
const IDLE_INTERVALS: u32 = 120;

#[derive(Default)]
pub struct Quotas(Mutex<BTreeMap<Topic, Standing>>);

#[derive(Clone, Copy, Default)]
pub struct Standing {
    /// None unless the whole index was read, or a part of it is over the quota already.
    pub used: Option<u64>,
    pub paused_since_ms: Option<i64>,
    /// When, and whether all of it.
    listed: Option<(Instant, bool)>,
    /// Whether it was over a quota that pauses when the history was last seen to.
    noted: Option<bool>,
}

impl Quotas {
    pub fn standing(&self, topic: &Topic) -> Standing {
        self.0.lock().get(topic).copied().unwrap_or_default()
    }

    pub async fn admit(&self, node: &Node, log_dirs: &[PathBuf], topic: &Topic) -> Result<()> {
        let policy = node.archive.policy(topic);
        if let Some(quota) = policy.quota.filter(|_| policy.pauses_over_quota) {
            let Standing { used, paused_since_ms, .. } = self.count(node, log_dirs, topic, BUSY_INTERVALS).await;
            if let Some((used, _)) = used.zip(paused_since_ms) {
                let used = ByteSize(used);
                let quota = ByteSize(quota);
                bail!(Deferred, "uploads are paused ({QUOTA_EXCEEDED}: {topic} has {used}, and its quota is {quota})");
            }
        }
        Ok(())
    }

    /// Keeps the metrics and the history up to date. A topic that is cut short by a deadline goes on next time.
    pub async fn judge(&self, node: &Node, log_dirs: &[PathBuf], topics: BTreeSet<Topic>) -> Result<()> {
        for topic in &topics {
            let policy = node.archive.policy(topic);
            let before = self.standing(topic);
            let is_over = match policy.quota {
                Some(quota) => {
                    let intervals = if before.used > Some(quota) { BUSY_INTERVALS } else { IDLE_INTERVALS };
                    let Some(used) = self.count(node, log_dirs, topic, intervals).await.used else { continue };
                    used > quota && policy.pauses_over_quota
                }
                None => {
                    self.0.lock().remove(topic);
                    false
                }
            };
            // Only a change that it has seen itself, or two sidecars with counts of different ages would argue.
            let differs = |state: Arc<crate::control::State>| state.paused_by_quota.contains(topic.as_str()) != is_over;
            if before.noted != Some(is_over) && differs(node.control.known()) && differs(node.control.refresh().await?)
            {
                let action = Action::Quota { topic: topic.to_string(), paused: is_over };
                let by = format!("sidecar {}", node.control.sidecar.as_deref().unwrap_or_default());
                node.control.append(Record::new(&by, "", action)?).await?;
            }
            self.0.lock().entry(topic.clone()).or_default().noted = Some(is_over);
        }
        self.0.lock().retain(|topic, _| topics.contains(topic));
        Ok(())
    }

    /// What cannot be listed counts as it was last seen, since one partition's trouble must not stop the others.
    async fn count(&self, node: &Node, log_dirs: &[PathBuf], topic: &Topic, intervals: u32) -> Standing {
        let settings = node.control.settings();
        let policy = node.archive.policy(topic);
        let oldest = Instant::now().checked_sub(settings.interval * intervals);
        let listed = match self.standing(topic).listed.filter(|(at, _)| Some(*at) > oldest) {
            Some(listed) => listed,
            None => {
                let began = Instant::now();
                let listed = list(node, topic, oldest).await;
                (began, listed.inspect_err(|error| node.metrics.note_error(Stage::Control, Some(topic), error)).is_ok())
            }
        };
        let stored = |partition: &Arc<Partition>| partition.known().live().map(|entry| entry.stored_size).sum::<u64>();
        let used: u64 = node.index.known_partitions_of(topic).iter().map(stored).sum();
        let is_over = policy.quota.is_some_and(|quota| used > quota);
        let is_paused = is_over && policy.pauses_over_quota && !is_at_floor(log_dirs, settings.disk_floor).await;

        let mut all = self.0.lock();
        let standing = all.entry(topic.clone()).or_default();
        if is_paused != standing.paused_since_ms.is_some() {
            tracing::warn!(%topic, used, is_over, "a quota's pause {}", if is_paused { "begins" } else { "ends" });
        }
        standing.paused_since_ms = is_paused.then(|| standing.paused_since_ms.unwrap_or_else(runtime::now_ms));
        (standing.listed, standing.used) = (Some(listed), (listed.1 || is_over).then_some(used));
        *standing
    }
}

async fn list(node: &Node, topic: &Topic, since: Option<Instant>) -> Result<()> {
    let list = |partition: Arc<Partition>| async move { partition.complete_since(since).await.map(drop) };
    let listings =
        stream::iter(node.index.partitions_named(topic).await?).map(list).buffer_unordered(PARALLEL_LISTINGS);
    listings.fold(Ok(()), |all, one| ready(all.and(one))).await
}

async fn is_at_floor(log_dirs: &[PathBuf], floor: f64) -> bool {
    disks::spaces(log_dirs).await.iter().any(|space| space.free_percent() < floor)
}
