//! Changes a segment's encryption key by wrapping its data key with another named key.
//!
//! Only the `.meta` is rewritten. The new `.meta` is stored and indexed before the old one is deleted, so an
//! interrupted rekey leaves the segment readable, and can be repeated.

use std::sync::Arc;

use coldlog_common::error::Result;
use coldlog_format::segment::SegmentKey;

use super::relocate::{MAX_VIEW_AGE, RewriteOutcome, switch_to};
use crate::index::{Archive, Partition};

/// Wraps one segment's data key with the key called `name`. The caller removes the old `.meta`.
pub(super) async fn rekey_segment(
    archive: &Arc<Archive>,
    partition: &Arc<Partition>,
    key: &SegmentKey,
    name: &str,
) -> Result<RewriteOutcome> {
    let entry = partition.view_within(MAX_VIEW_AGE).await?.get(key).copied();
    let Some(entry) = entry else { return Ok(RewriteOutcome::NoChangeNeeded) };
    let envelope = archive.objects.envelope(&partition.id, &entry).await?;
    let setup = archive.setup.current();
    if let Some(rekeyed) = envelope.rekeyed(&setup.keys, name)? {
        archive.admit_key(&setup, name).await?;
        // The old `.meta` is about to be deleted, so check first that the new one can be decrypted.
        rekeyed.clone().unpack(&partition.id, &setup.keys)?;
        return switch_to(archive, partition, &*archive.stores.get(entry.store).await?, &rekeyed).await;
    }
    Ok(if envelope.is_encrypted() { RewriteOutcome::NoChangeNeeded } else { RewriteOutcome::NotEncrypted })
}
