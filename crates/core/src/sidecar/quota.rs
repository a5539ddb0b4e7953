//! Enforces the topics' storage quotas.
//!
//! Each sidecar adds up a topic's size from the index by itself. A quota's pause therefore needs no coordinator, and
//! ends when the topic is back under its quota.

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
    control::{Action, Control, ControlCommand, ControlState, QUOTA_EXCEEDED},
    index::{Archive, Index, Partition},
    metrics::{Metrics, Stage},
};

const PARALLEL_LISTINGS: usize = 16;
/// The maximum age of a topic's listing, in control intervals, while the topic uploads or is over its quota.
const ACTIVE_MAX_AGE_INTERVALS: u32 = 12;
/// The maximum age of any other topic's listing, in control intervals.
const IDLE_MAX_AGE_INTERVALS: u32 = 120;

/// Tracks how much of its quota each topic uses.
pub struct Quotas {
    archive: Arc<Archive>,
    control: Arc<Control>,
    metrics: Arc<Metrics>,
    log_dirs: Vec<PathBuf>,
    usage: Mutex<BTreeMap<Topic, QuotaUsage>>,
}

#[derive(Clone, Copy, Default)]
pub struct QuotaUsage {
    /// The topic's stored bytes. They are known if every partition was listed, or if the partitions that were listed
    /// already exceed the quota.
    pub used: Option<u64>,
    pub paused_since_ms: Option<i64>,
    listing: Option<TopicListing>,
    /// Whether the topic was over a quota with `over_quota = "pause"` at this sidecar's last `update`.
    was_over_at_last_check: Option<bool>,
}

#[derive(Clone, Copy)]
struct TopicListing {
    began: Instant,
    is_complete: bool,
}

impl Quotas {
    pub fn new(archive: Arc<Archive>, control: Arc<Control>, metrics: Arc<Metrics>, log_dirs: Vec<PathBuf>) -> Self {
        Self { archive, control, metrics, log_dirs, usage: Mutex::default() }
    }

    /// Returns the latest measurement of a topic.
    pub fn usage(&self, topic: &Topic) -> QuotaUsage {
        self.usage.lock().get(topic).copied().unwrap_or_default()
    }

    /// Fails with `Deferred` if the topic's quota pauses its uploads.
    pub async fn admit_upload(&self, index: &Index, topic: &Topic) -> Result<()> {
        let policy = self.archive.setup.policy(topic);
        if let Some(quota) = policy.quota.filter(|_| policy.pauses_over_quota) {
            let usage = self.measure(index, topic, ACTIVE_MAX_AGE_INTERVALS).await;
            if let Some(used) = usage.used.filter(|_| usage.paused_since_ms.is_some()) {
                let used = ByteSize(used);
                let quota = ByteSize(quota);
                bail!(Deferred, "uploads are paused ({QUOTA_EXCEEDED}: {topic} has {used}, and its quota is {quota})");
            }
        }
        Ok(())
    }

    /// Measures these topics, and adds a control command when one goes over or back under a quota that pauses uploads.
    /// The command only records the change, even if a nearly full disk lets the uploads continue. `admit_upload` does
    /// not read it.
    ///
    /// If a deadline cancels the call, the next call continues with the listings that are still missing.
    pub async fn update(&self, index: &Index, topics: BTreeSet<Topic>) -> Result<()> {
        for topic in &topics {
            let policy = self.archive.setup.policy(topic);
            let before = self.usage(topic);
            let is_over_pausing_quota = match policy.quota {
                Some(quota) => {
                    let max_age =
                        if before.used > Some(quota) { ACTIVE_MAX_AGE_INTERVALS } else { IDLE_MAX_AGE_INTERVALS };
                    let Some(used) = self.measure(index, topic, max_age).await.used else { continue };
                    used > quota && policy.pauses_over_quota
                }
                None => {
                    self.usage.lock().remove(topic);
                    false
                }
            };
            // A sidecar appends a command only if its own result has changed since its last check. Otherwise two
            // sidecars whose listings differ in age would keep reverting each other's commands.
            let last_entry_disagrees =
                |state: Arc<ControlState>| state.paused_by_quota.contains(topic.as_str()) != is_over_pausing_quota;
            if before.was_over_at_last_check != Some(is_over_pausing_quota)
                && last_entry_disagrees(self.control.cached_state())
                && last_entry_disagrees(self.control.refresh().await?)
            {
                let action = Action::Quota { topic: topic.to_string(), paused: is_over_pausing_quota };
                let author = format!("sidecar {}", self.control.server_name.as_deref().unwrap_or_default());
                self.control.append(ControlCommand::new(&author, "", action)?).await?;
            }
            self.usage.lock().entry(topic.clone()).or_default().was_over_at_last_check = Some(is_over_pausing_quota);
        }
        self.usage.lock().retain(|topic, _| topics.contains(topic));
        Ok(())
    }

    /// Adds up a topic's stored bytes, and starts or ends its pause.
    ///
    /// A partition that cannot be listed counts with its last known size, so that one failure does not stop the quota
    /// from being enforced.
    async fn measure(&self, index: &Index, topic: &Topic, max_age_intervals: u32) -> QuotaUsage {
        let settings = self.control.settings();
        let policy = self.archive.setup.policy(topic);
        let oldest_allowed = Instant::now().checked_sub(settings.interval * max_age_intervals);
        let listing = match self.usage(topic).listing.filter(|listing| Some(listing.began) > oldest_allowed) {
            Some(listing) => listing,
            None => {
                let began = Instant::now();
                let listed = list_topic(index, topic, oldest_allowed).await;
                let listed = listed.inspect_err(|error| self.metrics.record_error(Stage::Control, Some(topic), error));
                TopicListing { began, is_complete: listed.is_ok() }
            }
        };
        let stored =
            |partition: &Arc<Partition>| partition.cached_view().live().map(|entry| entry.stored_size).sum::<u64>();
        let used: u64 = index.cached_partitions_of(topic).iter().map(stored).sum();
        let is_over = policy.quota.is_some_and(|quota| used > quota);
        let is_paused = is_over && policy.pauses_over_quota && !self.is_any_disk_below(settings.disk_floor).await;

        let mut all = self.usage.lock();
        let usage = all.entry(topic.clone()).or_default();
        if is_paused != usage.paused_since_ms.is_some() {
            let change = match (is_paused, is_over && policy.pauses_over_quota) {
                (true, _) => "now pauses its uploads",
                (false, true) => {
                    "no longer pauses its uploads, because a log dir's free space is below control.disk_floor"
                }
                (false, false) => "no longer pauses its uploads",
            };
            tracing::warn!(%topic, used, is_over, "the topic's quota {change}");
        }
        usage.paused_since_ms = is_paused.then(|| usage.paused_since_ms.unwrap_or_else(runtime::now_ms));
        usage.listing = Some(listing);
        usage.used = (listing.is_complete || is_over).then_some(used);
        *usage
    }

    async fn is_any_disk_below(&self, free_percent: f64) -> bool {
        disks::file_systems(&self.log_dirs).await.iter().any(|file_system| file_system.free_percent() < free_percent)
    }
}

/// Lists each partition of the topic that has had no full listing since the given time. A failure does not stop the
/// rest.
async fn list_topic(index: &Index, topic: &Topic, since: Option<Instant>) -> Result<()> {
    let list = |partition: Arc<Partition>| async move { partition.full_view_since(since).await.map(drop) };
    let listings = stream::iter(index.partitions_named(topic).await?).map(list).buffer_unordered(PARALLEL_LISTINGS);
    listings.fold(Ok(()), |all, one| ready(all.and(one))).await
}
