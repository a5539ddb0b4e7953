//! Writes archived offsets as a partition directory. The broker builds the indexes and snapshots when it starts.
//!
//! A broker holds committed readers at a transaction that is open, so the log has to end with none. Under the old topic
//! id it is a prefix of the original, byte for byte, and is cut back to such a point. Under a new id it is rewritten to
//! fit a new cluster, and closes with a marker for each open transaction, with the outcome that the archive has.

mod draft;

use std::{collections::BTreeMap, ops::Range, path::Path, sync::Arc};

use coldlog_common::{error::Result, runtime::blocking};
use coldlog_format::kafka::{PartitionId, batch::Header, records, records::Marker, rewrite};

use self::draft::{Draft, Mark};
use crate::read::{Batch, Reader, Selection, Walk};

/// A new cluster gives out producer ids from 0 again, and would take its producers' batches for repeats of old ones.
const RETIRED_PRODUCER: i64 = 1 << 62;

pub struct Restored {
    /// Without the markers that were added.
    pub offsets: Range<i64>,
    pub bytes: u64,
    pub is_cut_short: bool,
}

struct Restoration {
    draft: Draft,
    is_for_new_topic: bool,
    /// The last batch of each open transaction, and whether it was aborted.
    open: BTreeMap<i64, (Header, bool)>,
    /// Where the log stood before the first of them.
    settled: Option<Mark>,
}

/// `progress` is told of each number of offsets that is done.
pub async fn restore(
    reader: &Arc<Reader>,
    selection: &Selection,
    log_dir: &Path,
    target: &PartitionId,
    progress: &dyn Fn(u64),
) -> Result<Restored> {
    let is_for_new_topic = target.topic_id != selection.partition.id.topic_id;
    let log_dir = log_dir.to_owned();
    let target = target.clone();
    let start = selection.offsets.start;
    let draft = blocking(move || Draft::begin(&log_dir, target, start)).await?;
    let mut work = Restoration { draft, is_for_new_topic, open: BTreeMap::new(), settled: None };
    let mut walk = Walk::new(reader, selection, true);
    while let Some(stretch) = walk.next().await? {
        // Retention then works in the steps that it did before.
        let spans = &selection.lineage.spans;
        let rolls = spans.binary_search_by_key(&stretch.offsets.start, |span| span.offsets.start).is_ok();
        let span = selection.lineage.run_from(stretch.offsets.start).next();
        let span_start = span.map_or(0, |span| span.offsets.start);
        let length = stretch.offsets.end - stretch.offsets.start;
        let append = move || {
            let mut batches = stretch.batches;
            // A broker serves all that its first segment holds, so the records below the log start must not be in it.
            if let Some((first, _)) = batches.first_mut()
                && records::first_offset(&first.header, &first.bytes)? < span_start
            {
                first.bytes = rewrite::from_offset(&first.header, &first.bytes, span_start)?.into();
                first.header = Header::parse(&first.bytes)?;
            }
            work.append(batches, rolls).map(|()| work)
        };
        work = blocking(append).await?;
        progress(length.unsigned_abs());
    }
    let is_undecided = walk.undecided_at.is_some();
    blocking(move || work.finish(is_undecided)).await
}

impl Restoration {
    fn append(&mut self, batches: Vec<(Batch, bool)>, mut rolls: bool) -> Result<()> {
        for (Batch { mut header, mut bytes }, aborted) in batches {
            if self.is_for_new_topic && header.magic == 2 {
                let producer_id = if header.producer_id < 0 { -1 } else { header.producer_id | RETIRED_PRODUCER };
                bytes = rewrite::with_origin(&bytes, 0, producer_id).into();
                header = Header::parse(&bytes)?;
            }
            if header.is_control() {
                self.open.remove(&header.producer_id);
            } else if header.is_transactional() {
                self.settled.get_or_insert_with(|| self.draft.mark());
                self.open.insert(header.producer_id, (header, aborted));
            }
            self.settled.take_if(|_| self.open.is_empty());
            if std::mem::take(&mut rolls) || !self.draft.has_room_for(&header) {
                self.draft.roll(records::first_offset(&header, &bytes)?)?;
            }
            self.draft.append(&header, &bytes)?;
        }
        Ok(())
    }

    fn finish(mut self, is_undecided: bool) -> Result<Restored> {
        let cut = self.settled.filter(|_| !self.is_for_new_topic);
        if let Some(settled) = cut {
            self.draft.cut_back(settled)?;
            self.open.clear();
        }
        let offsets = self.draft.offsets();
        for (offset, (last, aborted)) in (offsets.end..).zip(self.open.into_values()) {
            let marker = rewrite::marker_after(&last, offset, if aborted { Marker::Abort } else { Marker::Commit });
            let header = Header::parse(&marker)?;
            if !self.draft.has_room_for(&header) {
                self.draft.roll(offset)?;
            }
            self.draft.append(&header, &marker)?;
        }
        Ok(Restored { offsets, bytes: self.draft.publish()?, is_cut_short: is_undecided || cut.is_some() })
    }
}
