//! Runs a full garbage collection, and reports each result to the caller.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
};

use coldlog_common::error::{Context, Error, Kind, Result};
use coldlog_format::{kafka::PartitionId, segment::StoreId};
use futures::{StreamExt, TryStreamExt, stream};

use super::scan::{Garbage, GarbageCollector, PartitionScan, UnindexedObject};
use crate::index::ArchivedTopic;

/// The number of partitions that are processed at the same time.
pub(super) const PARALLEL_PARTITIONS: usize = 16;
/// The number of segments in a row whose removal may fail before the rest of their group is left to the next run.
const MAX_CONSECUTIVE_FAILURES: usize = 5;

/// A result of a garbage collection or a purge, reported as soon as it is known.
pub enum GcEvent<'a> {
    /// The scan of one more partition has ended, successfully or not.
    PartitionScanned,
    /// An object was deleted, or would have been deleted if this were not a dry run.
    Garbage {
        /// The store that holds the object.
        store: StoreId,
        /// The object's key.
        key: String,
        /// A short phrase that explains why the object is not needed.
        reason: &'static str,
    },
    /// An object is missing from the index, and was kept because it may be the only copy of its records.
    Unindexed {
        /// The store that holds the object.
        store: StoreId,
        /// The object's key.
        key: String,
    },
    /// A topic appears to have been deleted in Kafka. Its segments were kept.
    UnusedTopic {
        /// The topic, with its partitions.
        topic: &'a ArchivedTopic,
        /// A short phrase that explains why the topic appears to be unused.
        reason: &'static str,
    },
    /// One step failed. The run continues with the next step.
    Failed(Error),
}

/// The receiver of a run's events. If it returns an error, the run stops with that error.
pub(super) type OnEvent<'a> = &'a mut dyn FnMut(GcEvent<'_>) -> Result<()>;

/// A receiver of events that may keep them, since they borrow nothing.
type Report<'a> = &'a mut dyn FnMut(GcEvent<'static>) -> Result<()>;

impl GarbageCollector<'_> {
    /// Finds the garbage in these partitions and the abandoned uploads in every store, and reports the topics that
    /// appear to be unused. Deletes the garbage only if `apply` is true.
    pub async fn collect(&self, partitions: &BTreeSet<PartitionId>, apply: bool, on_event: OnEvent<'_>) -> Result<()> {
        let shared = RefCell::new(&mut *on_event);
        let report = |event: GcEvent<'_>| (shared.borrow_mut())(event);
        // Partitions are cleaned concurrently but reported in order, so each holds its events until it is its turn.
        let turn = Cell::new(0);
        let clean = async |(position, id): (usize, &PartitionId)| {
            let mut held = Vec::new();
            let mut report_in_turn = |event| {
                held.push(event);
                if turn.get() == position { held.drain(..).try_for_each(&report) } else { Ok(()) }
            };
            self.clean_partition(id, apply, &mut report_in_turn).await.map(|()| held)
        };
        let mut cleaned = stream::iter(partitions.iter().enumerate()).map(clean).buffered(PARALLEL_PARTITIONS);
        while let Some(held) = cleaned.try_next().await? {
            held.into_iter().try_for_each(&report)?;
            turn.set(turn.get() + 1);
        }
        drop(cleaned);
        match self.scan_abandoned_writes().await {
            Ok(garbage) => self.remove_all(&garbage, apply, &mut |event| report(event)).await?,
            Err(error) => report(GcEvent::Failed(error))?,
        }
        self.review_topics(partitions, apply, on_event).await
    }

    async fn clean_partition(&self, id: &PartitionId, apply: bool, report: Report<'_>) -> Result<()> {
        let scanned = self.scan(id).await.context(id);
        report(GcEvent::PartitionScanned)?;
        let PartitionScan { garbage, unindexed } = match scanned {
            Ok(scanned) => scanned,
            Err(error) => return report(GcEvent::Failed(error)),
        };
        self.remove_all(&garbage, apply, report).await?;
        unindexed.into_iter().try_for_each(|UnindexedObject { store, key }| report(GcEvent::Unindexed { store, key }))
    }

    async fn remove_all(&self, all: &[Garbage], apply: bool, report: Report<'_>) -> Result<()> {
        // A move relies on a segment's replaced entries being removed oldest first, so one failure keeps the later ones.
        let mut failed_segments = BTreeSet::new();
        for group in Garbage::groups(all) {
            let replaced = group.first().and_then(Garbage::replaced_segment);
            if replaced.is_some_and(|key| failed_segments.contains(&key)) {
                continue;
            }
            match if apply { self.remove(group).await } else { Ok(()) } {
                Ok(()) => group.iter().map(removed).try_for_each(&mut *report)?,
                Err(_) if group.len() > 1 => self.remove_each(group).await.into_iter().try_for_each(&mut *report)?,
                Err(error) => {
                    failed_segments.extend(replaced);
                    report(GcEvent::Failed(error))?;
                }
            }
        }
        Ok(())
    }

    /// Removes the segments of a group that failed one at a time. Returns their results, oldest first.
    async fn remove_each(&self, group: &[Garbage]) -> Vec<GcEvent<'static>> {
        let mut events = Vec::new();
        let mut failures = 0;
        // A group is removed newest first, so this order reaches the segments that are gone before those that failed.
        for (position, garbage) in group.iter().enumerate().rev() {
            if failures == MAX_CONSECUTIVE_FAILURES {
                let message = format!(
                    "gave up on the segments up to {}, {} in all, after {failures} deletes in a row failed; fix their \
                     cause, and run `coldlog gc` again",
                    garbage.key,
                    position + 1
                );
                events.push(GcEvent::Failed(Error::new(Kind::Unavailable, message)));
                break;
            }
            let result = self.remove(std::slice::from_ref(garbage)).await;
            failures = if result.is_ok() { 0 } else { failures + 1 };
            events.push(result.map_or_else(GcEvent::Failed, |()| removed(garbage)));
        }
        events.reverse();
        events
    }
}

fn removed(garbage: &Garbage) -> GcEvent<'static> {
    GcEvent::Garbage { store: garbage.store, key: garbage.key.clone(), reason: garbage.reason }
}
