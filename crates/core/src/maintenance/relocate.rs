//! Carries a segment to another store: copy, verify, switch, then delete.
//!
//! The stored bytes go as they are, so no key is needed. The new names follow from the old ones, so a move that was
//! killed, or runs twice at once, writes the same objects again and leaves no orphan. A move back gets new names still,
//! which a late delete cannot hit.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use coldlog_common::{
    error::{Context, Result, bail},
    runtime::within,
};
use coldlog_format::segment::{Entry, Envelope, IndexName, PartitionFact, SegmentKey, layout, layout::Tree};
use coldlog_store::{Chunks, Share, Store, cut_into_parts, put_all};
use futures::{StreamExt, TryStreamExt, stream};

use super::delete::remove_unused_copies;
use crate::index::{Archive, Partition, Site};

pub(super) const STALE_AFTER: Duration = Duration::from_secs(60);
const BLOCKS_A_REQUEST: u32 = 8;
const PARALLEL_REQUESTS: usize = 3;

/// Far below the age at which `gc` takes work for abandoned.
const LONGEST_MOVE: Duration = Duration::from_secs(3 * 3600);

/// The result of moving or rekeying one segment.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum RewriteOutcome {
    /// The segment now has this copy.
    Rewritten(Entry),
    /// The segment is already in the target store or under the target key, or has been deleted.
    NoChangeNeeded,
    /// The segment cannot be rekeyed, because it is not encrypted.
    NotEncrypted,
    /// Another process changed or deleted the segment during the operation.
    ChangedConcurrently,
}

/// `progress` is told of each stretch of stored bytes that is copied.
pub(super) async fn move_segment(
    archive: &Archive,
    partition: &Arc<Partition>,
    key: &SegmentKey,
    target: &Site,
    buffers: &Share,
    progress: &(dyn Fn(u64) + Sync),
) -> Result<RewriteOutcome> {
    within(LONGEST_MOVE, carry(archive, partition, key, target, buffers, progress)).await
}

async fn carry(
    archive: &Archive,
    partition: &Arc<Partition>,
    key: &SegmentKey,
    target: &Site,
    buffers: &Share,
    progress: &(dyn Fn(u64) + Sync),
) -> Result<RewriteOutcome> {
    let id = &partition.id;
    let target_id = archive.identify(target).await?;
    let view = partition.view_within(STALE_AFTER).await?;
    let old = view.get(key).copied();
    let copies = view.copies_of(key).len();
    // The default store has every fact, so a further one needs only those that keep erased records from coming back.
    let is_trim = |name: &IndexName| matches!(name, IndexName::Start(_) | IndexName::Fact(PartitionFact::Trim(_)));
    let log_starts: Vec<IndexName> = view.facts().names_in_force().filter(is_trim).collect();
    drop(view);
    let Some(old) = old.filter(|old| old.store != target_id) else {
        if copies > 1 {
            remove_unused_copies(archive, partition, key).await?;
        }
        return Ok(RewriteOutcome::NoChangeNeeded);
    };
    let new = old.moved_to(target_id);
    let source = archive.store(old.store).await?;
    let mut envelope = archive.envelope(id, &old).await?;
    envelope.entry = new;
    let old_log = layout::log(id, key, old.attempt);
    let new_log = layout::log(id, key, new.attempt);

    let chunks = checked_chunks(&*source, &old_log, &envelope).inspect_ok(|chunk| progress(chunk.len() as u64));
    put_all(&*target.store, &new_log, cut_into_parts(chunks.boxed(), new.stored_size, buffers), new.stored_size)
        .await?;
    checked_chunks(&*target.store, &new_log, &envelope).try_for_each(async |_| Ok(())).await?;
    for name in &log_starts {
        target.store.put(&Tree::Data.name(id, name), Bytes::new()).await?;
    }
    // The new generation would win, and bring the retired key back.
    let is_rekeyed = |now: &Entry| now.attempt == old.attempt && now.revision != old.revision;
    if partition.view_of_segment(key).await?.get(key).is_some_and(is_rekeyed) {
        return Ok(RewriteOutcome::ChangedConcurrently);
    }
    switch_to(archive, partition, &*target.store, &envelope).await
}

/// Stores a `.meta` whose `.log` is in place, makes it the copy in use, and removes the one that it replaces.
pub(super) async fn switch_to(
    archive: &Archive,
    partition: &Arc<Partition>,
    store: &dyn Store,
    envelope: &Envelope,
) -> Result<RewriteOutcome> {
    let entry = envelope.entry;
    let key = layout::meta(&partition.id, &envelope.entry);
    store.put(&key, envelope.encode()).await?;
    if archive.envelope(&partition.id, &entry).await? != *envelope {
        bail!(Unavailable, "{store}/{key} does not read back as it was written");
    }
    archive.checked_store(entry.store).await?;
    partition.record(IndexName::Live(entry)).await?;
    archive.check().await?;
    remove_unused_copies(archive, partition, &entry.key).await?;
    Ok(RewriteOutcome::Rewritten(entry))
}

/// All of a `.log` object, each block checked against the envelope.
pub(super) fn checked_chunks<'a>(store: &'a dyn Store, key: &'a str, envelope: &'a Envelope) -> Chunks<'a> {
    let count = envelope.entry.blocks();
    let read = move |first: u32| async move {
        let blocks = first..count.min(first + BLOCKS_A_REQUEST);
        let bytes = store.read_range(key, envelope.stored_range(blocks.clone())).await?;
        let mut rest = &bytes[..];
        for block in blocks {
            let (stored, after) = rest.split_at(rest.len().min(envelope.stored_length(block)));
            envelope.check_block(block, stored).context(format_args!("{store}/{key}"))?;
            rest = after;
        }
        Ok(bytes)
    };
    stream::iter((0..count).step_by(BLOCKS_A_REQUEST as usize)).map(read).buffered(PARALLEL_REQUESTS).boxed()
}
