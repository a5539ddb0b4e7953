//! Moves all segments of a topic to another store, or changes their encryption key.
//!
//! Segments can be added or changed by other processes during a run, so the topic is listed again until a pass finds
//! nothing new. A segment that fails is reported and not retried, and the other segments continue. A run that is
//! interrupted can simply be repeated.
//!
//! A partition's segments are rewritten in a few groups. After each group, one listing of the index finds the copies
//! that have been replaced, and they are removed.

use std::{collections::HashSet, sync::Arc};

use coldlog_common::error::{Context, Error, Kind, Result, bail};
use coldlog_format::{
    kafka::{PartitionId, Topic, Uuid},
    segment::{Entry, SegmentKey, StoreId},
};
use coldlog_store::BufferPool;
use futures::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::{
    delete::SegmentCopies,
    rekey::rekey_segment,
    relocate::{RewriteOutcome, move_segment},
};
use crate::{
    index::{Index, NamedStore, Partition},
    key_filter::{FilterChange, change_filters},
};

const MAX_PASSES: usize = 5;
/// The number of slots that all partitions share. Each step takes one, except for the move of a large segment.
const SLOTS: usize = 16;
/// A move takes one slot for each this many bytes, because its buffers grow with the segment.
const BYTES_PER_SLOT: u64 = 1 << 20;
/// The most slots that one move takes, so that three large segments move at a time.
const MAX_SLOTS_PER_MOVE: u64 = 5;
/// The most groups in one partition. A fixed number keeps the cost of their listings proportional to its size.
const MAX_GROUPS: usize = 8;
const MIN_GROUP_SEGMENTS: usize = 64;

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
    /// The segments in a backup's bundles that are in another store or under another key.
    #[serde(skip_serializing_if = "is_zero")]
    pub bundled: u64,
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

/// The copies of one partition that a pass has listed.
struct ListedCopies {
    partition: Arc<Partition>,
    entries: Vec<Entry>,
}

/// Limits how much work runs at the same time.
struct Slots(Semaphore);

impl Slots {
    fn new() -> Self {
        Self(Semaphore::new(SLOTS))
    }

    async fn take(&self, count: u32) -> Result<SemaphorePermit<'_>> {
        self.0.acquire_many(count).await.map_err(|error| Error::new(Kind::Unavailable, error))
    }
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
        let slots = Slots::new();
        let move_one = async |partition: &Arc<Partition>, entry: &Entry| {
            let needed = bytes_to_move(entry).div_ceil(BYTES_PER_SLOT).clamp(1, MAX_SLOTS_PER_MOVE);
            let _slots = slots.take(needed as u32).await?;
            move_segment(archive, partition, &entry.key, target, &buffers.for_upload(), &progress).await
        };
        let mut summary = self.rewrite_all(&slots, bytes_to_move, move_one).await?;
        summary.failed += self.change_filters(FilterChange::Move(target_id)).await?;
        (summary.kept, summary.bundled) = self.count_left(async |_, copy| Ok(copy.store != target_id)).await?;
        Ok(summary)
    }

    /// Wraps the data key of each of the topic's segments with the named key.
    pub async fn rekey_to(&self, key_name: &str) -> Result<RewriteSummary> {
        let archive = &self.index.archive;
        let slots = Slots::new();
        let rekey_one = async |partition: &Arc<Partition>, entry: &Entry| {
            let _slot = slots.take(1).await?;
            let outcome = rekey_segment(archive, partition, &entry.key, key_name).await?;
            (self.on_event)(RewriteEvent::WorkDone(1));
            Ok(outcome)
        };
        let mut summary = self.rewrite_all(&slots, |_| 1, rekey_one).await?;
        summary.failed += self.change_filters(FilterChange::Rekey(key_name)).await?;
        let setup = archive.setup.current();
        let has_other_key = async |id: &PartitionId, copy: &Entry| {
            let envelope = archive.objects.valid_envelope(id, copy).await?;
            Ok(envelope.is_some_and(|envelope| !matches!(envelope.rekeyed(&setup.keys, key_name), Ok(None))))
        };
        (summary.kept, summary.bundled) = self.count_left(has_other_key).await?;
        Ok(summary)
    }

    /// Makes the key filters follow their segments. Returns the number of partitions for which that failed.
    async fn change_filters(&self, change: FilterChange<'_>) -> Result<u64> {
        let change_one = |partition: Arc<Partition>| async move {
            let changed = change_filters(&partition, change).await;
            let changed = changed.context(format_args!("the key filters of {}", partition.id));
            changed.map_err(|error| (self.on_event)(RewriteEvent::Failed(error))).is_err()
        };
        let failures = stream::iter(self.partitions().await?).map(change_one).buffer_unordered(SLOTS);
        Ok(failures.fold(0, |count, has_failed| async move { count + u64::from(has_failed) }).await)
    }

    /// Calls `rewrite` on each segment, and lists the topic again until no new copy appears or `MAX_PASSES` is reached.
    /// `work_of` returns a segment's share of the reported progress.
    async fn rewrite_all(
        &self,
        slots: &Slots,
        work_of: impl Fn(&Entry) -> u64,
        rewrite: impl AsyncFn(&Arc<Partition>, &Entry) -> Result<RewriteOutcome>,
    ) -> Result<RewriteSummary> {
        let mut summary = RewriteSummary::default();
        let mut seen = HashSet::new();
        for _ in 0..MAX_PASSES {
            let mut listed = self.list_copies().await?;
            listed.iter_mut().for_each(|copies| copies.entries.retain(|entry| seen.insert(CopyId::of(entry))));
            if listed.iter().all(|copies| copies.entries.is_empty()) {
                (self.on_event)(RewriteEvent::Finished { is_complete: true });
                return Ok(summary);
            }
            let work = listed.iter().flat_map(|copies| &copies.entries).map(&work_of).sum();
            (self.on_event)(RewriteEvent::WorkFound(work));
            let rewrite_partition = |copies| self.rewrite_partition(copies, slots, &rewrite);
            let mut outcomes =
                stream::iter(listed).map(rewrite_partition).buffer_unordered(SLOTS).flat_map(stream::iter);
            while let Some(outcome) = outcomes.next().await {
                match outcome {
                    Some(RewriteOutcome::Rewritten(new)) => {
                        seen.insert(CopyId::of(&new));
                        summary.changed += 1;
                    }
                    Some(RewriteOutcome::NoChangeNeeded) => summary.skipped += 1,
                    Some(RewriteOutcome::NotEncrypted) => summary.not_encrypted += 1,
                    // The next pass lists the new copy, if there is one.
                    Some(RewriteOutcome::ChangedConcurrently) => {}
                    None => summary.failed += 1,
                }
            }
        }
        (self.on_event)(RewriteEvent::Finished { is_complete: false });
        Ok(summary)
    }

    /// Rewrites the copies of one partition. Returns an outcome for each, which is `None` if it failed.
    async fn rewrite_partition(
        &self,
        ListedCopies { partition, entries }: ListedCopies,
        slots: &Slots,
        rewrite: &impl AsyncFn(&Arc<Partition>, &Entry) -> Result<RewriteOutcome>,
    ) -> Vec<Option<RewriteOutcome>> {
        let partition = &partition;
        let rewrite_copy = |entry: Entry| async move {
            let outcome = match rewrite(partition, &entry).await {
                // A missing object is an error only if the index still refers to it.
                Err(error) if error.kind == Kind::NotFound => match partition.confirmed_view().await {
                    Ok(view) if view.get(&entry.key) != Some(&entry) => Ok(RewriteOutcome::ChangedConcurrently),
                    _ => Err(error),
                },
                outcome => outcome,
            };
            (entry.key, self.report_failure(partition, &entry.key, outcome))
        };
        let mut outcomes = Vec::with_capacity(entries.len());
        for group in entries.chunks(entries.len().div_ceil(MAX_GROUPS).max(MIN_GROUP_SEGMENTS)) {
            let rewritten: Vec<_> =
                stream::iter(group.to_vec()).map(rewrite_copy).buffer_unordered(SLOTS).collect().await;
            let mut replaced = Vec::new();
            for (key, outcome) in rewritten {
                // An interrupted run may have left the old copy of a segment that needs no change.
                let has_old_copy = || partition.cached_view().copies_of(&key).len() > 1;
                match outcome {
                    None | Some(RewriteOutcome::ChangedConcurrently) => outcomes.push(outcome),
                    Some(outcome @ RewriteOutcome::Rewritten(_)) => replaced.push((key, outcome)),
                    Some(outcome) if has_old_copy() => replaced.push((key, outcome)),
                    Some(_) => outcomes.push(outcome),
                }
            }
            outcomes.extend(self.remove_old_copies(partition, replaced, slots).await);
        }
        outcomes
    }

    /// Removes the unused copies of these segments. Returns each segment's outcome, or `None` if its removal failed.
    async fn remove_old_copies(
        &self,
        partition: &Arc<Partition>,
        segments: Vec<(SegmentKey, RewriteOutcome)>,
        slots: &Slots,
    ) -> Vec<Option<RewriteOutcome>> {
        let archive = &self.index.archive;
        let keys: Vec<SegmentKey> = segments.iter().map(|(key, _)| *key).collect();
        let listed = &SegmentCopies::list(partition, &keys).await;
        let remove = |(position, (key, outcome)): (usize, (SegmentKey, RewriteOutcome))| async move {
            let removal = async {
                let copies = &listed.as_ref().map_err(Error::clone)?[position];
                let _slot = slots.take(1).await?;
                if copies.remove_unused(archive, partition).await.is_err() {
                    // Another process may have changed or deleted the segment since the group was listed.
                    let copies = SegmentCopies::in_view(&*partition.view_of_segment(&key).await?, &key);
                    copies.remove_unused(archive, partition).await?;
                }
                Ok(outcome)
            };
            self.report_failure(partition, &key, removal.await)
        };
        stream::iter(segments.into_iter().enumerate()).map(remove).buffer_unordered(SLOTS).collect().await
    }

    /// Returns a segment's outcome, or reports its error and returns `None`.
    fn report_failure(
        &self,
        partition: &Partition,
        key: &SegmentKey,
        outcome: Result<RewriteOutcome>,
    ) -> Option<RewriteOutcome> {
        let outcome = outcome.context(format_args!("{} from offset {}", partition.id, key.start));
        outcome.map_err(|error| (self.on_event)(RewriteEvent::Failed(error))).ok()
    }

    async fn list_copies(&self) -> Result<Vec<ListedCopies>> {
        let list = |partition: Arc<Partition>| async move {
            let entries = partition.confirmed_view().await?.own_segments().copied().collect();
            Ok(ListedCopies { partition, entries })
        };
        stream::iter(self.partitions().await?).map(list).buffered(SLOTS).try_collect().await
    }

    /// Counts the copies that cannot be rewritten and for which `is_counted` returns true: first those of deleted
    /// segments, and then those in bundles.
    async fn count_left(&self, is_counted: impl AsyncFn(&PartitionId, &Entry) -> Result<bool>) -> Result<(u64, u64)> {
        let bundles = self.index.archive.objects.bundles.list().await?;
        let mut left = Vec::new();
        for partition in self.partitions().await? {
            let view = partition.view().await?;
            let copies = view.copies().iter().filter(|copy| view.has_tombstone(&copy.key) && !copy.key.is_attached());
            left.extend(copies.copied().chain(bundles.entries_of(&partition.id)).map(|copy| (partition.clone(), copy)));
        }
        let is_counted = &is_counted;
        let check = |(partition, copy): (Arc<Partition>, Entry)| async move {
            let count = u64::from(is_counted(&partition.id, &copy).await?);
            Ok(if copy.is_bundled() { (0, count) } else { (count, 0) })
        };
        let add = |sum: (u64, u64), counts: (u64, u64)| async move { Ok((sum.0 + counts.0, sum.1 + counts.1)) };
        stream::iter(left).map(check).buffer_unordered(SLOTS).try_fold((0, 0), add).await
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
