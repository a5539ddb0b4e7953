//! Decides whether the archive already has a segment, and detects a directory whose records differ from the archived
//! ones at the same offsets.

use std::{ops::Range, os::unix::fs::FileExt, sync::Arc};

use coldlog_common::{
    error::{Result, bail},
    runtime::blocking,
};
use coldlog_format::{
    kafka::{Offset, Uuid, epochs::Epochs},
    segment::{Entry, LogVersion, SegmentKey},
};

use super::{Tier, VersionPlan, inspect, inspect::SegmentInfo};
use crate::{index::Partition, log_dir::PartitionDir, read::FetchQuery};

const COMPARE_BYTES: usize = 4 << 20;

impl Tier<'_> {
    /// Returns true if the segment needs no upload.
    ///
    /// It may return false although a copy with the same key exists. The upload then compares that copy, or replaces it
    /// if it is damaged.
    pub(super) async fn is_archived(
        &self,
        listing: &PartitionDir,
        version_plan: &VersionPlan,
        key: &SegmentKey,
        segment_info: &SegmentInfo,
    ) -> Result<bool> {
        let VersionPlan { view, visible, lasting, .. } = version_plan;
        let partition = &self.index.partition(&listing.id);
        // Given a topic id and leader epochs, Kafka guarantees that an offset holds the same record on every replica.
        let has_id_and_epochs = listing.id.topic_id != Uuid::ZERO && listing.history.first().is_some();
        if let Some(stored) = view.get(key) {
            let has_same_size = stored.size == segment_info.size || key.start > segment_info.base_offset;
            let is_unchanged = has_id_and_epochs && has_same_size && segment_info.changed_ms < stored.stored_at_ms;
            let may_be_cleaned = listing.compacted
                || version_plan.version != LogVersion::FIRST
                || has_id_and_epochs && !is_unchanged && is_cleaned_form_of(stored, segment_info).await?;
            let was_cleaned = may_be_cleaned && (has_id_and_epochs || segment_info.size < stored.size);
            if !is_unchanged && !was_cleaned {
                return Ok(false);
            }
            // A move or a rekey may have replaced the copy since the listing.
            let is_usable = self.index.archive.objects.is_intact(&partition.id, stored).await?
                || partition.view_of_segment(key).await?.get(key) != Some(stored);
            if !is_usable && was_cleaned && size_from(segment_info, key.start).await? != stored.size {
                bail!(
                    Conflict,
                    "the segment's archived copy is missing or truncated, and cannot be uploaded again because the log \
                     cleaner has changed this file. Run `tier --new-log-version`"
                );
            }
            return Ok(is_usable);
        }
        if view.has_tombstone(key) || view.facts().is_trimmed(key) {
            return Ok(true);
        }
        let replica_epoch = listing.history.last().map_or(key.last_epoch, |last| last.epoch);
        let earlier = &visible.spans[..visible.spans.partition_point(|span| span.entry.key.end <= key.end)];
        if let Some(newer) = earlier.last().map(|span| span.entry.key.last_epoch).filter(|epoch| *epoch > replica_epoch)
            && lasting.complete_until(key.start) < key.end
        {
            bail!(
                Conflict,
                "the archive has continued under leader epoch {newer}, so readers would never see these records of \
                 epoch {}",
                key.last_epoch
            );
        }
        if version_plan.is_new_version() {
            return Ok(false);
        }
        if !has_id_and_epochs && !listing.compacted {
            let overlapping =
                visible.spans[visible.spans.partition_point(|span| span.offsets.end <= key.start)..].iter();
            for span in overlapping.take_while(|span| span.offsets.start < key.end) {
                let offsets = span.offsets.start.max(key.start)..span.offsets.end.min(key.end);
                self.compare(partition, segment_info, offsets).await?;
            }
        }
        Ok(lasting.complete_until(key.start) >= key.end)
    }

    /// Fails if the archived batches at these offsets differ from the file's. Without a topic id, this is the only way
    /// to detect a topic that was deleted and created again.
    async fn compare(
        &self,
        partition: &Arc<Partition>,
        segment_info: &SegmentInfo,
        offsets: Range<Offset>,
    ) -> Result<()> {
        let file = Arc::new(segment_info.file.try_clone()?);
        // The batch that contains the log start may be stored whole or split, so it is not compared.
        let file_to_scan = file.clone();
        let base_offset = segment_info.base_offset;
        let start = offsets.start;
        let split = blocking(move || inspect::find_split_point(&file_to_scan, base_offset, start)).await?;
        let mut position = split.position;
        let mut offset = split.next_offset;
        while offset < offsets.end {
            let query = FetchQuery { offset, max_bytes: COMPARE_BYTES, committed: false, history: &Epochs::default() };
            let fetched = self.reader.fetch(partition, &query).await?;
            let inside =
                fetched.batches.iter().map(|item| &item.batch).filter(|batch| batch.header.base_offset < offsets.end);
            let archived = inside.map(|batch| &batch.bytes[..]).collect::<Vec<_>>().concat();
            let file = file.clone();
            let length = archived.len();
            let is_same = position + length as u64 <= segment_info.size
                && blocking(move || {
                    let mut local = vec![0; length];
                    file.read_exact_at(&mut local, position)?;
                    Ok(local == archived)
                })
                .await?;
            if !is_same || fetched.next_offset == offset {
                bail!(Conflict, "offsets from {offset} of {} are already stored with other bytes", partition.id);
            }
            position += length as u64;
            offset = fetched.next_offset;
        }
        Ok(())
    }
}

/// Returns true if the file is smaller than the stored copy and lacks some of its records.
///
/// This happens on a replica that copied a cleaned log. Such a replica has no cleaner checkpoint, so only its files
/// show that the log was cleaned.
async fn is_cleaned_form_of(stored: &Entry, segment_info: &SegmentInfo) -> Result<bool> {
    let file = segment_info.file.try_clone()?;
    let base_offset = segment_info.base_offset;
    let offsets = stored.key.offsets();
    Ok(size_from(segment_info, offsets.start).await? < stored.size
        && blocking(move || inspect::lacks_records(&file, base_offset, offsets)).await?)
}

/// Returns the size that a copy of the segment would have if it began at `offset`.
async fn size_from(segment_info: &SegmentInfo, offset: Offset) -> Result<u64> {
    let file = segment_info.file.try_clone()?;
    let base_offset = segment_info.base_offset;
    let size = segment_info.size;
    let split = blocking(move || inspect::find_split_point(&file, base_offset, offset)).await?;
    Ok(split.head.len() as u64 + size.saturating_sub(split.position))
}
