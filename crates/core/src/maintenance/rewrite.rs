//! Moves all segments of a topic to another store, or changes their encryption key.
//!
//! Segments can be added or changed by other processes during a run, so the topic is listed again until a pass finds
//! nothing new. A segment that fails is reported and not retried, and the other segments continue. A run that is
//! interrupted can simply be repeated.

use std::{collections::HashSet, sync::Arc};

use coldlog_common::error::{Context, Error, Kind, Result, bail};
use coldlog_format::{
    kafka::{PartitionId, Topic, Uuid},
    segment::{Entry, SegmentKey, StoreId},
};
use coldlog_store::BufferPool;
use futures::{StreamExt, stream};
use serde::Serialize;

use super::{
    rekey::rekey_segment,
    relocate::{RewriteOutcome, move_segment},
};
use crate::index::{Index, NamedStore, Partition};

const MAX_PASSES: usize = 5;
const PARALLEL_MOVES: usize = 3;
const PARALLEL_REKEYS: usize = 16;

/// Runs `coldlog move` or `coldlog rekey` on a topic.
pub struct TopicRewriter<'a> {
    /// The archive's index.
    pub index: &'a Index,
    /// The topic's name.
    pub topic: &'a Topic,
    /// The topic's id. `None` selects every topic that has had the name.
    pub topic_id: Option<Uuid>,
    /// Receives progress and failures during the run.
    pub on_event: &'a (dyn Fn(RewriteEvent) + Sync),
}

/// The progress of a move or a rekey. Work is measured in stored bytes for a move, and in segments for a rekey.
pub enum RewriteEvent {
    /// A pass found this much more work.
    WorkFound(u64),
    /// This much more work is done.
    WorkDone(u64),
    /// One segment failed.
    Failed(Error),
    /// The last pass has ended.
    Finished {
        /// False if the last pass still found new segments, so that later ones may have been missed.
        is_complete: bool,
    },
}

/// The segment counts of a move or a rekey. The field names are part of the commands' JSON output.
#[derive(Default, Serialize)]
pub struct RewriteSummary {
    /// The segments that were moved or rekeyed.
    pub changed: u64,
    /// The segments that needed no change.
    pub skipped: u64,
    /// The segments that failed.
    pub failed: u64,
    /// The segments that could not be rekeyed because they are not encrypted.
    #[serde(skip_serializing_if = "is_zero")]
    pub not_encrypted: u64,
    /// The deleted segments that `keep_deleted` retains in another store or under another key.
    #[serde(skip_serializing_if = "is_zero")]
    pub kept: u64,
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

/// A copy that a pass has listed.
struct ListedCopy {
    partition: Arc<Partition>,
    entry: Entry,
}

/// The identity of a copy, which changes whenever its segment is moved or rekeyed.
#[derive(PartialEq, Eq, Hash)]
struct CopyId {
    key: SegmentKey,
    attempt: u64,
    revision: u32,
}

impl CopyId {
    fn of(entry: &Entry) -> Self {
        Self { key: entry.key, attempt: entry.attempt, revision: entry.revision }
    }
}

impl TopicRewriter<'_> {
    /// Moves the topic's segments to `target`. The caller gets `target_id` by checking that store.
    pub async fn move_to(&self, target: &NamedStore, target_id: StoreId) -> Result<RewriteSummary> {
        let archive = &self.index.archive;
        archive.stores.check_distinct(&archive.setup.current()).await?;
        let buffers = Arc::new(BufferPool::default());
        let on_event = self.on_event;
        let progress = |bytes| on_event(RewriteEvent::WorkDone(bytes));
        let bytes_to_move = |entry: &Entry| if entry.store == target_id { 0 } else { entry.stored_size };
        let move_one = async |partition: &Arc<Partition>, key: &SegmentKey| {
            move_segment(archive, partition, key, target, &buffers.for_upload(), &progress).await
        };
        let mut summary = self.rewrite_all(PARALLEL_MOVES, bytes_to_move, move_one).await?;
        summary.kept = self.count_deleted(async |_, copy| Ok(copy.store != target_id)).await?;
        Ok(summary)
    }

    /// Wraps the data key of each of the topic's segments with the named key.
    pub async fn rekey_to(&self, key_name: &str) -> Result<RewriteSummary> {
        let archive = &self.index.archive;
        let rekey_one = async |partition: &Arc<Partition>, key: &SegmentKey| {
            let outcome = rekey_segment(archive, partition, key, key_name).await?;
            (self.on_event)(RewriteEvent::WorkDone(1));
            Ok(outcome)
        };
        let mut summary = self.rewrite_all(PARALLEL_REKEYS, |_| 1, rekey_one).await?;
        let setup = archive.setup.current();
        let has_other_key = async |id: &PartitionId, copy: &Entry| {
            let envelope = archive.objects.valid_envelope(id, copy).await?;
            Ok(envelope.is_some_and(|envelope| !matches!(envelope.rekeyed(&setup.keys, key_name), Ok(None))))
        };
        summary.kept = self.count_deleted(has_other_key).await?;
        Ok(summary)
    }

    /// Calls `rewrite` on each segment, and lists the topic again until no new copy appears or `MAX_PASSES` is reached.
    /// `work_of` returns a segment's share of the reported progress.
    async fn rewrite_all(
        &self,
        concurrency: usize,
        work_of: impl Fn(&Entry) -> u64,
        rewrite: impl AsyncFn(&Arc<Partition>, &SegmentKey) -> Result<RewriteOutcome>,
    ) -> Result<RewriteSummary> {
        let mut summary = RewriteSummary::default();
        let mut seen = HashSet::new();
        for _ in 0..MAX_PASSES {
            let mut copies = self.list_copies().await?;
            copies.retain(|copy| seen.insert(CopyId::of(&copy.entry)));
            if copies.is_empty() {
                (self.on_event)(RewriteEvent::Finished { is_complete: true });
                return Ok(summary);
            }
            (self.on_event)(RewriteEvent::WorkFound(copies.iter().map(|copy| work_of(&copy.entry)).sum()));
            let rewrite = &rewrite;
            let rewrite_copy = |ListedCopy { partition, entry }| async move {
                let outcome = match rewrite(&partition, &entry.key).await {
                    // A missing object is an error only if the index still refers to it.
                    Err(error) if error.kind == Kind::NotFound => match partition.confirmed_view().await {
                        Ok(view) if view.get(&entry.key) != Some(&entry) => Ok(RewriteOutcome::ChangedConcurrently),
                        _ => Err(error),
                    },
                    outcome => outcome,
                };
                outcome.context(format_args!("{} from offset {}", partition.id, entry.key.start))
            };
            let mut outcomes = stream::iter(copies).map(&rewrite_copy).buffer_unordered(concurrency);
            while let Some(outcome) = outcomes.next().await {
                match outcome {
                    Ok(RewriteOutcome::Rewritten(new)) => {
                        seen.insert(CopyId::of(&new));
                        summary.changed += 1;
                    }
                    Ok(RewriteOutcome::NoChangeNeeded) => summary.skipped += 1,
                    Ok(RewriteOutcome::NotEncrypted) => summary.not_encrypted += 1,
                    // The next pass lists the new copy, if there is one.
                    Ok(RewriteOutcome::ChangedConcurrently) => {}
                    Err(error) => {
                        summary.failed += 1;
                        (self.on_event)(RewriteEvent::Failed(error));
                    }
                }
            }
        }
        (self.on_event)(RewriteEvent::Finished { is_complete: false });
        Ok(summary)
    }

    async fn list_copies(&self) -> Result<Vec<ListedCopy>> {
        let mut copies = Vec::new();
        for partition in self.partitions().await? {
            let view = partition.confirmed_view().await?;
            copies.extend(view.live().map(|entry| ListedCopy { partition: partition.clone(), entry: *entry }));
        }
        Ok(copies)
    }

    /// Counts the remaining copies of deleted segments for which `is_counted` returns true.
    async fn count_deleted(&self, is_counted: impl AsyncFn(&PartitionId, &Entry) -> Result<bool>) -> Result<u64> {
        let mut count = 0;
        for partition in self.partitions().await? {
            let view = partition.view().await?;
            for copy in view.copies().iter().filter(|copy| view.has_tombstone(&copy.key)) {
                count += u64::from(is_counted(&partition.id, copy).await?);
            }
        }
        Ok(count)
    }

    async fn partitions(&self) -> Result<Vec<Arc<Partition>>> {
        let mut partitions = self.index.partitions_named(self.topic).await?;
        partitions.retain(|partition| self.topic_id.is_none_or(|id| id == partition.id.topic_id));
        if partitions.is_empty() {
            bail!(NotFound, "the archive has no such topic as {}; run `coldlog ls` to list the topics", self.topic);
        }
        Ok(partitions)
    }
}
