//! Tracks the running uploads and the failing partitions, for `status`, the heartbeat and the metrics.

use std::{
    collections::{BTreeMap, btree_map},
    sync::Arc,
    time::Duration,
};

use coldlog_common::{
    error::{Error, Result, bail},
    runtime,
};
use coldlog_format::kafka::{Offset, PartitionId};
use parking_lot::Mutex;

use super::timer::UploadTimer;

const MAX_UPLOADS: usize = 512;
/// The most failing partitions that are tracked. Failures of further partitions are not recorded here.
const MAX_FAILING: usize = 10_000;

/// The running uploads and the failing partitions of one process.
#[derive(Default)]
pub struct UploadActivity(Mutex<ActivityState>);

#[derive(Default)]
struct ActivityState {
    next_number: u64,
    /// The running uploads by sequence number.
    running: BTreeMap<u64, TrackedUpload>,
    failing: BTreeMap<PartitionId, FailingPartition>,
}

struct TrackedUpload {
    partition: PartitionId,
    start_offset: Offset,
    timer: Arc<UploadTimer>,
}

/// An upload that is waiting or running.
pub struct RunningUpload {
    /// The segment's partition.
    pub partition: PartitionId,
    /// The segment's first offset.
    pub start_offset: Offset,
    /// The time since the upload started, without the time spent waiting for a rate limit.
    pub age: Duration,
}

/// A partition whose most recent upload failed.
#[derive(Clone)]
pub struct FailingPartition {
    /// The error of the most recent upload.
    pub last_error: Error,
    /// The time of the first failure since the last success, in milliseconds since the Unix epoch.
    pub since_ms: i64,
    /// The time of the most recent failure, in milliseconds since the Unix epoch.
    pub last_ms: i64,
}

/// Keeps an upload in the list of running uploads until it is dropped.
pub struct RunningGuard<'a> {
    activity: &'a UploadActivity,
    number: u64,
}

impl UploadActivity {
    /// Adds an upload to the running ones, or fails with `Kind::Busy` if there are too many.
    pub(super) fn begin(
        &self,
        partition: &PartitionId,
        start_offset: Offset,
        timer: Arc<UploadTimer>,
    ) -> Result<RunningGuard<'_>> {
        let mut state = self.0.lock();
        if state.running.len() >= MAX_UPLOADS {
            bail!(Busy, "{MAX_UPLOADS} uploads are already waiting or running");
        }
        state.next_number += 1;
        let number = state.next_number;
        state.running.insert(number, TrackedUpload { partition: partition.clone(), start_offset, timer });
        Ok(RunningGuard { activity: self, number })
    }

    /// Records a failed upload, or clears the partition's failure if `error` is `None`.
    pub(super) fn record_result(&self, partition: &PartitionId, error: Option<&Error>) {
        let mut state = self.0.lock();
        let now_ms = runtime::now_ms();
        let is_below_limit = state.failing.len() < MAX_FAILING;
        match (state.failing.entry(partition.clone()), error.cloned()) {
            (btree_map::Entry::Occupied(failing), None) => drop(failing.remove()),
            (btree_map::Entry::Occupied(mut failing), Some(last_error)) => {
                *failing.get_mut() = FailingPartition { last_error, last_ms: now_ms, since_ms: failing.get().since_ms };
            }
            (btree_map::Entry::Vacant(vacant), Some(last_error)) if is_below_limit => {
                vacant.insert(FailingPartition { last_error, since_ms: now_ms, last_ms: now_ms });
            }
            _ => {}
        }
    }

    /// Returns the uploads that are waiting or running, oldest first.
    pub fn running(&self) -> Vec<RunningUpload> {
        let describe = |TrackedUpload { partition, start_offset, timer }: &TrackedUpload| RunningUpload {
            partition: partition.clone(),
            start_offset: *start_offset,
            age: timer.age(),
        };
        let mut running: Vec<RunningUpload> = self.0.lock().running.values().map(describe).collect();
        running.sort_by_key(|upload| std::cmp::Reverse(upload.age));
        running
    }

    /// Returns the partitions whose most recent upload failed.
    pub fn failing(&self) -> BTreeMap<PartitionId, FailingPartition> {
        self.0.lock().failing.clone()
    }
}

impl Drop for RunningGuard<'_> {
    fn drop(&mut self) {
        self.activity.0.lock().running.remove(&self.number);
    }
}
