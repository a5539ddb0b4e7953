//! Keeps rate-limited uploads from occupying every upload slot, and with them all of the broker's copier threads.
//!
//! A rate-limited upload that cannot be admitted is deferred, and its broker retries later. Kafka's copier thread
//! starts a partition's next segment immediately, so a busy partition could keep its slot forever. If a partition has
//! uploaded continuously for a long time while other uploads were deferred, its next upload is therefore deferred too,
//! which frees the slot.

use std::{collections::BTreeMap, time::Duration};

use coldlog_common::error::{Result, bail};
use coldlog_format::kafka::PartitionId;
use parking_lot::Mutex;
use tokio::time::Instant;

/// How long a partition may upload continuously before it must yield to deferred partitions.
const MAX_TURN: Duration = Duration::from_secs(120);
/// If a partition starts no upload for this long, it has released its copier thread and its turn is over.
const MAX_PAUSE_IN_TURN: Duration = Duration::from_secs(10);

/// Decides which rate-limited uploads may run.
pub struct UploadAdmission {
    slots: usize,
    state: Mutex<AdmissionState>,
}

#[derive(Default)]
struct AdmissionState {
    /// The partition of each admitted upload.
    admitted: Vec<PartitionId>,
    /// The current turn of each partition that is uploading continuously.
    turns: BTreeMap<PartitionId, Turn>,
    /// When an upload was last deferred because no slot was free.
    last_full: Option<Instant>,
}

/// A series of uploads of one partition with no long pause between them.
struct Turn {
    started: Instant,
    last_upload_ended: Instant,
}

/// An admitted upload's slot, which is released on drop.
pub struct AdmissionPermit<'a> {
    admission: &'a UploadAdmission,
    partition: PartitionId,
}

impl UploadAdmission {
    pub fn new(slots: usize) -> Self {
        Self { slots, state: Mutex::default() }
    }

    /// Admits an upload of this partition, or fails with `Kind::Deferred`.
    pub fn admit(&self, partition: &PartitionId) -> Result<AdmissionPermit<'_>> {
        let state = &mut *self.state.lock();
        let now = Instant::now();
        state.turns.retain(|id, turn| now - turn.last_upload_ended < MAX_PAUSE_IN_TURN || state.admitted.contains(id));
        // One slot is reserved for topics without a rate limit, and one for a topic with no admitted upload.
        let reserved = if state.admitted.iter().any(|other| other.topic == partition.topic) { 2 } else { 1 };
        if state.admitted.len() >= self.slots.saturating_sub(reserved).max(1) {
            state.last_full = Some(now);
            bail!(
                Deferred,
                "{} uploads are already waiting for a rate limit, so this upload must wait its turn; retry later",
                state.admitted.len()
            );
        }
        let started =
            state.turns.entry(partition.clone()).or_insert(Turn { started: now, last_upload_ended: now }).started;
        if now - started > MAX_TURN && state.last_full.is_some_and(|full| full > started) {
            state.turns.remove(partition);
            bail!(Deferred, "other partitions are waiting for a rate limit too, and it is their turn; retry later");
        }
        state.admitted.push(partition.clone());
        Ok(AdmissionPermit { admission: self, partition: partition.clone() })
    }
}

impl Drop for AdmissionPermit<'_> {
    fn drop(&mut self) {
        let mut state = self.admission.state.lock();
        if let Some(position) = state.admitted.iter().position(|other| *other == self.partition) {
            state.admitted.swap_remove(position);
        }
        state.turns.entry(self.partition.clone()).and_modify(|turn| turn.last_upload_ended = Instant::now());
    }
}

#[cfg(test)]
mod tests {
    use coldlog_format::kafka::{Topic, Uuid};

    use super::*;

    fn id(topic: &str, number: i32) -> PartitionId {
        PartitionId { topic: Topic::new(topic).unwrap(), topic_id: Uuid::ZERO, number }
    }

    #[tokio::test]
    async fn slots_are_reserved_for_other_topics_and_for_unlimited_uploads() {
        let admission = UploadAdmission::new(10);
        let busy: Vec<_> = (0..20).filter_map(|number| admission.admit(&id("busy", number)).ok()).collect();
        let others: Vec<_> = ["a", "b"].iter().filter_map(|topic| admission.admit(&id(topic, 0)).ok()).collect();
        assert_eq!((busy.len(), others.len()), (8, 1));
    }

    #[tokio::test(start_paused = true)]
    async fn a_long_turn_ends_only_if_another_partition_was_deferred() {
        let admission = UploadAdmission::new(1);
        let permit = admission.admit(&id("a", 0)).unwrap();
        tokio::time::sleep(MAX_TURN * 2).await;
        drop(permit);
        let permit = admission.admit(&id("a", 0)).unwrap();
        assert!(admission.admit(&id("a", 1)).is_err());
        drop(permit);
        assert!(admission.admit(&id("a", 0)).is_err());
        drop(admission.admit(&id("a", 1)).unwrap());
        assert!(admission.admit(&id("a", 0)).is_ok());
    }
}
