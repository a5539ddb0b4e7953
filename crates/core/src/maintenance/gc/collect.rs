//! Runs a full garbage collection, and reports each result to the caller.

use std::collections::BTreeSet;

use coldlog_common::error::{Context, Error, Result};
use coldlog_format::{kafka::PartitionId, segment::StoreId};
use futures::future::join_all;

use super::scan::{Garbage, GarbageCollector, UnindexedObject};
use crate::index::ArchivedTopic;

const PARALLEL_PARTITIONS: usize = 8;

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

impl GarbageCollector<'_> {
    /// Finds the garbage in these partitions and the abandoned uploads in every store, and reports the topics that
    /// appear to be unused. Deletes the garbage only if `apply` is true.
    pub async fn collect(&self, partitions: &BTreeSet<PartitionId>, apply: bool, on_event: OnEvent<'_>) -> Result<()> {
        let scan = async |partition: &PartitionId| self.scan(partition).await.context(partition);
        for group in partitions.iter().collect::<Vec<_>>().chunks(PARALLEL_PARTITIONS) {
            for scanned in join_all(group.iter().map(|partition| scan(partition))).await {
                on_event(GcEvent::PartitionScanned)?;
                match scanned {
                    Ok(scanned) => {
                        self.remove_all(scanned.garbage, apply, on_event).await?;
                        for UnindexedObject { store, key } in scanned.unindexed {
                            on_event(GcEvent::Unindexed { store, key })?;
                        }
                    }
                    Err(error) => on_event(GcEvent::Failed(error))?,
                }
            }
        }
        match self.scan_abandoned_writes().await {
            Ok(garbage) => self.remove_all(garbage, apply, on_event).await?,
            Err(error) => on_event(GcEvent::Failed(error))?,
        }
        self.review_topics(partitions, apply, on_event).await
    }

    async fn remove_all(&self, all: Vec<Garbage>, apply: bool, on_event: OnEvent<'_>) -> Result<()> {
        for garbage in all {
            let removed = if apply { self.remove(&garbage).await } else { Ok(()) };
            on_event(match removed {
                Ok(()) => GcEvent::Garbage { store: garbage.store, key: garbage.key, reason: garbage.reason },
                Err(error) => GcEvent::Failed(error),
            })?;
        }
        Ok(())
    }
}
