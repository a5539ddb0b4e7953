//! Decides whether the archive already has a segment, and catches a directory that only looks like the archived one.

use std::{ops::Range, os::unix::fs::FileExt, sync::Arc};

use super::{Dir, Tier, survey, survey::Survey};
use crate::{
    ambient::blocking,
    error::{Result, bail},
    index::{Lineage, Partition, View},
    kafka::{Uuid, epochs::Epochs},
    read::FetchQuery,
    segment::SegmentKey,
};

const COMPARE_BYTES: usize = 4 << 20;

pub struct Before {
    view: Arc<View>,
    /// What readers are shown.
    shown: Arc<Lineage>,
    /// What the directory can count on.
    lasting: Arc<Lineage>,
}

impl Tier<'_> {
    /// False leaves a segment with the same key for the upload to compare or mend.
    pub(super) async fn is_there(
        &self,
        dir: &Dir,
        partition: &Arc<Partition>,
        key: &SegmentKey,
        survey: &Survey,
    ) -> Result<bool> {
        let found = &dir.found;
        let load = || async {
            let view = partition.view().await?;
            let shown = self.reader.lineage(partition, view.clone(), &Epochs::default()).await?;
            let lasting = self.reader.lineage(partition, view.clone().lasting(), &found.history).await?;
            Ok(Arc::new(Before { view, shown, lasting }))
        };
        let Before { view, shown, lasting } = &*dir.before.get_or_init(load).await.clone()?;
        // With both, Kafka itself guarantees that an offset holds the same record on every replica.
        let is_identified = found.id.topic_id != Uuid::ZERO && found.history.first().is_some();
        if let Some(stored) = view.get(key) {
            let is_unchanged = is_identified && stored.size == survey.size && survey.changed_ms < stored.stored_at_ms;
            let was_cleaned = found.compacted && survey.size < stored.size;
            return Ok((is_unchanged || was_cleaned) && self.index.archive.is_intact(&partition.id, stored).await?);
        }
        if view.is_gone(key) || Some(key.end) <= view.log_start() {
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
        if !is_identified && !found.compacted {
            let overlapping = shown.spans[shown.spans.partition_point(|span| span.offsets.end <= key.start)..].iter();
            for span in overlapping.take_while(|span| span.offsets.start < key.end) {
                let offsets = span.offsets.start.max(key.start)..span.offsets.end.min(key.end);
                self.compare(partition, key, survey, offsets).await?;
            }
        }
        Ok(lasting.complete_until(key.start) >= key.end)
    }

    /// A topic that was deleted and made again has other bytes at the same offsets, and here no id to show it.
    async fn compare(
        &self,
        partition: &Arc<Partition>,
        key: &SegmentKey,
        survey: &Survey,
        offsets: Range<i64>,
    ) -> Result<()> {
        let file = Arc::new(survey.file.try_clone()?);
        let (walked, base_offset, mut offset) = (file.clone(), key.start, offsets.start);
        let mut position = blocking(move || survey::position_of(&walked, base_offset, offset)).await?;
        while offset < offsets.end {
            let query = FetchQuery { offset, max_bytes: COMPARE_BYTES, committed: false, history: &Epochs::default() };
            let fetched = self.reader.fetch(partition, &query).await?;
            let inside =
                fetched.batches.iter().map(|(batch, _)| batch).filter(|batch| batch.header.base_offset < offsets.end);
            let archived = inside.map(|batch| &batch.bytes[..]).collect::<Vec<_>>().concat();
            let (file, length) = (file.clone(), archived.len());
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
