//! Moves a segment to another store.
//!
//! # Write order
//!
//! 1. Copy the `.log`, and read it back to verify it.
//! 2. Copy the partition's log starts, so that a rebuilt index does not bring erased records back.
//! 3. Write the `.meta`, and read it back.
//! 4. Write the new index entry, which switches readers to the new copy.
//! 5. Delete the old copy. The caller does this, for many segments at once.
//!
//! The stored bytes are copied unchanged, so no encryption key is needed.
//!
//! # Retries and crashes
//!
//! The new object names are derived from the old ones. A move that is repeated after a failure, a cancellation or a
//! crash, or that runs twice at once, therefore writes the same objects and leaves no orphans. The objects of an
//! interrupted move stay in the target store until the move is repeated. A move back to the original store does not
//! reuse the original names, so a delayed delete from the first move cannot remove its objects.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use coldlog_common::{
    error::{Context, Result, bail},
    runtime::with_timeout,
};
use coldlog_format::segment::{Entry, IndexName, SegmentKey, StoredMeta, layout, layout::Tree};
use coldlog_store::{Chunks, Store, UploadBuffers, put_stream, split_into_parts};
use futures::{StreamExt, TryStreamExt, stream};

use crate::index::{Archive, NamedStore, Partition};

/// The maximum age of the index listing from which a move or a rekey starts.
pub(super) const MAX_VIEW_AGE: Duration = Duration::from_secs(60);
const BLOCKS_PER_REQUEST: u32 = 8;
const PARALLEL_REQUESTS: usize = 3;

/// The deadline for moving one segment. It is far below the age at which `gc` treats objects as abandoned.
const MOVE_TIMEOUT: Duration = Duration::from_secs(3 * 3600);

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

/// Moves one segment to `target`. `progress` is called with the size of each chunk that is copied.
pub(super) async fn move_segment(
    archive: &Archive,
    partition: &Arc<Partition>,
    key: &SegmentKey,
    target: &NamedStore,
    buffers: &UploadBuffers,
    progress: &(dyn Fn(u64) + Sync),
) -> Result<RewriteOutcome> {
    with_timeout(MOVE_TIMEOUT, copy_and_switch(archive, partition, key, target, buffers, progress)).await
}

async fn copy_and_switch(
    archive: &Archive,
    partition: &Arc<Partition>,
    key: &SegmentKey,
    target: &NamedStore,
    buffers: &UploadBuffers,
    progress: &(dyn Fn(u64) + Sync),
) -> Result<RewriteOutcome> {
    let id = &partition.id;
    let target_id = archive.stores.identify(target).await?;
    let view = partition.view_within(MAX_VIEW_AGE).await?;
    let old = view.get(key).copied();
    // The default store has every fact. Another store needs only those that keep erased records from reappearing.
    let log_starts: Vec<IndexName> = view.facts().effective_trim_names().collect();
    drop(view);
    let Some(old) = old.filter(|old| old.store != target_id) else {
        return Ok(RewriteOutcome::NoChangeNeeded);
    };
    let new = old.moved_to(target_id);
    let source = archive.stores.get(old.store).await?;
    let mut envelope = archive.objects.envelope(id, &old).await?;
    envelope.entry = new;
    let old_log = layout::log(id, key, old.attempt);
    let new_log = layout::log(id, key, new.attempt);

    let chunks = checked_chunks(&*source, &old_log, &envelope).inspect_ok(|chunk| progress(chunk.len() as u64));
    put_stream(&*target.store, &new_log, split_into_parts(chunks.boxed(), new.stored_size, buffers), new.stored_size)
        .await?;
    checked_chunks(&*target.store, &new_log, &envelope).try_for_each(async |_| Ok(())).await?;
    for name in &log_starts {
        target.store.put(&Tree::Data.name(id, name), Bytes::new()).await?;
    }
    // After a concurrent rekey, the moved copy would take precedence and bring the retired key back into use.
    if envelope.is_encrypted() && is_rekeyed(archive, partition, &old).await? {
        return Ok(RewriteOutcome::ChangedConcurrently);
    }
    switch_to(archive, partition, &*target.store, &envelope).await
}

/// Returns true if the index now has another revision of this copy.
async fn is_rekeyed(archive: &Archive, partition: &Arc<Partition>, copy: &Entry) -> Result<bool> {
    // A rekey adds the next revision's entry, and entries are removed oldest first. These two checks, in this order,
    // therefore rule out a rekey without a listing, for which a directory or HDFS store reads the whole index.
    let next_revision = Entry { revision: copy.revision + 1, ..*copy };
    let objects = &archive.objects;
    if !objects.has_entry(&partition.id, &next_revision).await? && objects.has_entry(&partition.id, copy).await? {
        return Ok(false);
    }
    let view = partition.view_of_segment(&copy.key).await?;
    Ok(view.get(&copy.key).is_some_and(|current| current.attempt == copy.attempt && current.revision != copy.revision))
}

/// Writes the `.meta` of a copy whose `.log` is stored, and switches readers to that copy.
pub(super) async fn switch_to(
    archive: &Archive,
    partition: &Arc<Partition>,
    store: &dyn Store,
    envelope: &StoredMeta,
) -> Result<RewriteOutcome> {
    let entry = envelope.entry;
    let key = layout::meta(&partition.id, &envelope.entry);
    store.put(&key, envelope.encode()).await?;
    if archive.objects.envelope(&partition.id, &entry).await? != *envelope {
        bail!(Unavailable, "{store}/{key} does not read back as it was written");
    }
    archive.stores.get_checked(entry.store).await?;
    partition.record(IndexName::Live(entry)).await?;
    archive.stores.check_marker().await?;
    Ok(RewriteOutcome::Rewritten(entry))
}

/// Streams a whole `.log` object, and checks each block against the checksums in the envelope.
pub(super) fn checked_chunks<'a>(store: &'a dyn Store, key: &'a str, envelope: &'a StoredMeta) -> Chunks<'a> {
    let count = envelope.entry.blocks();
    let read = move |first: u32| async move {
        let blocks = first..count.min(first + BLOCKS_PER_REQUEST);
        let bytes = store.read_range(key, envelope.stored_range(blocks.clone())).await?;
        let mut rest = &bytes[..];
        for block in blocks {
            let (stored, after) = rest.split_at(rest.len().min(envelope.stored_length(block)));
            envelope.check_block(block, stored).context(format_args!("{store}/{key}"))?;
            rest = after;
        }
        Ok(bytes)
    };
    stream::iter((0..count).step_by(BLOCKS_PER_REQUEST as usize)).map(read).buffered(PARALLEL_REQUESTS).boxed()
}
