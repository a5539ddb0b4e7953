//! Decides whether the archive already has a segment, and catches a directory that only looks like the archived one.

use std::{ops::Range, os::unix::fs::FileExt, sync::Arc};

use coldlog_common::{
    error::{Result, bail},
    runtime::blocking,
};
use coldlog_format::{
    kafka::{Uuid, epochs::Epochs},
    segment::{Entry, LogVersion, SegmentKey},
};

use super::{Target, Tier, survey, survey::Survey};
use crate::{index::Partition, log_dir::PartitionDir, read::FetchQuery};

const COMPARE_BYTES: usize = 4 << 20;

impl Tier<'_> {
    /// False leaves a segment with the same key for the upload to compare or mend.
    pub(super) async fn is_there(
        &self,
        found: &PartitionDir,
        target: &Target,
        key: &SegmentKey,
        survey: &Survey,
    ) -> Result<bool> {
        let Target { view, shown, lasting, .. } = target;
        let partition = &self.index.partition(&found.id);
        // With both, Kafka itself guarantees that an offset holds the same record on every replica.
        let is_identified = found.id.topic_id != Uuid::ZERO && found.history.first().is_some();
        if let Some(stored) = view.get(key) {
            let has_same_size = stored.size == survey.size || key.start > survey.base_offset;
            let is_unchanged = is_identified && has_same_size && survey.changed_ms < stored.stored_at_ms;
            let may_be_cleaned = found.compacted
                || target.version != LogVersion::FIRST
                || is_identified && !is_unchanged && is_cleaned_form_of(stored, survey).await?;
            let was_cleaned = may_be_cleaned && (is_identified || survey.size < stored.size);
            if !is_unchanged && !was_cleaned {
                return Ok(false);
            }
            // A move or a rekey may have replaced the copy since the listing.
            let is_sound = self.index.archive.is_intact(&partition.id, stored).await?
                || partition.view_of_segment(key).await?.get(key) != Some(stored);
            if !is_sound && was_cleaned && size_from(survey, key.start).await? != stored.size {
                bail!(
                    Conflict,
                    "its archived copy is missing or cut short, and cannot be made again because the log cleaner has \
                     left other records in this file. Run `tier --new-log-version`"
                );
            }
            return Ok(is_sound);
        }
        if view.is_gone(key) || view.facts().is_trimmed(key) {
            return Ok(true);
        }
        let own_epoch = found.history.last().map_or(key.last_epoch, |last| last.epoch);
        let earlier = &shown.spans[..shown.spans.partition_point(|span| span.entry.key.end <= key.end)];
        if let Some(newer) = earlier.last().map(|span| span.entry.key.last_epoch).filter(|epoch| *epoch > own_epoch)
            && lasting.complete_until(key.start) < key.end
        {
            bail!(
                Conflict,
                "the archive has gone on under leader epoch {newer}, so readers would never see these records of epoch {}",
                key.last_epoch
            );
        }
        if target.is_new_version() {
            return Ok(false);
        }
        if !is_identified && !found.compacted {
            let overlapping = shown.spans[shown.spans.partition_point(|span| span.offsets.end <= key.start)..].iter();
            for span in overlapping.take_while(|span| span.offsets.start < key.end) {
                let offsets = span.offsets.start.max(key.start)..span.offsets.end.min(key.end);
                self.compare(partition, survey, offsets).await?;
            }
        }
        Ok(lasting.complete_until(key.start) >= key.end)
    }

    /// A topic that was deleted and made again has other bytes at the same offsets, and here no id to show it.
    async fn compare(&self, partition: &Arc<Partition>, survey: &Survey, offsets: Range<i64>) -> Result<()> {
        let file = Arc::new(survey.file.try_clone()?);
        // A batch that holds the log start may be stored whole or cut, so it is not compared.
        let walked = file.clone();
        let base_offset = survey.base_offset;
        let start = offsets.start;
        let cut = blocking(move || survey::cut_at(&walked, base_offset, start)).await?;
        let mut position = cut.position;
        let mut offset = cut.next_offset;
        while offset < offsets.end {
            let query = FetchQuery { offset, max_bytes: COMPARE_BYTES, committed: false, history: &Epochs::default() };
            let fetched = self.reader.fetch(partition, &query).await?;
            let inside =
                fetched.batches.iter().map(|(batch, _)| batch).filter(|batch| batch.header.base_offset < offsets.end);
            let archived = inside.map(|batch| &batch.bytes[..]).collect::<Vec<_>>().concat();
            let file = file.clone();
            let length = archived.len();
            let is_same = position + length as u64 <= survey.size
                && blocking(move || {
                    let mut local = vec![0; length];
                    file.read_exact_at(&mut local, position)?;
                    Ok(local == archived)
                })
                .await?;
            if !is_same || fetched.next_offset == offset {
                bail!(Conflict, "offsets from {offset} of {} are already stored with other bytes", partition.id);
            }
            (position, offset) = (position + length as u64, fetched.next_offset);
        }
        Ok(())
    }
}

/// A replica that copied a cleaned log lacks records, and has no cleaner checkpoint that says so.
async fn is_cleaned_form_of(stored: &Entry, survey: &Survey) -> Result<bool> {
    let file = survey.file.try_clone()?;
    let base_offset = survey.base_offset;
    let offsets = stored.key.offsets();
    Ok(size_from(survey, offsets.start).await? < stored.size
        && blocking(move || survey::lacks_records(&file, base_offset, offsets)).await?)
}

/// The size of the segment's copy, if that begins at `offset`.
async fn size_from(survey: &Survey, offset: i64) -> Result<u64> {
    let file = survey.file.try_clone()?;
    let base_offset = survey.base_offset;
    let size = survey.size;
    let cut = blocking(move || survey::cut_at(&file, base_offset, offset)).await?;
    Ok(cut.head.len() as u64 + size.saturating_sub(cut.position))
}
