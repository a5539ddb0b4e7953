//! Restores archived offsets into a partition directory. The broker builds the indexes and snapshots when it starts.
//!
//! An open transaction blocks `read_committed` consumers, so the restored log must not end with one:
//!
//! - Under the original topic id, the log is a byte-for-byte prefix of the original. It is truncated to the last point
//!   at which no transaction was open.
//! - Under a new topic id, the batches are rewritten for a new cluster. Each open transaction gets a commit or abort
//!   marker at the end, according to its outcome in the archive.
//!
//! The directory gets its final name only when it is complete. A restore that fails or is cancelled removes its
//! temporary directory, and a broker deletes one that a crash leaves behind.

mod staged_dir;

use std::{collections::BTreeMap, ops::Range, path::Path, sync::Arc};

use coldlog_common::{error::Result, runtime::blocking};
use coldlog_format::kafka::{Offset, PartitionId, batch::Header, records, records::TransactionMarker, rewrite};
use futures::Stream;

use self::staged_dir::{Savepoint, StagedDir};
use crate::read::{Batch, Cursor, FetchedBatch, Reader, Selection};

/// The result of restoring one partition.
pub struct Restored {
    /// The restored offsets, without any transaction markers that were added.
    pub offsets: Range<Offset>,
    /// The size of the restored log.
    pub bytes: u64,
    /// True if the log ends early, because a transaction does not end in the archive or in the selected range.
    pub is_cut_short: bool,
}

/// The state of a restore in progress.
struct PartitionWriter {
    staged: StagedDir,
    is_for_new_topic: bool,
    /// The open transactions by producer id.
    open_transactions: BTreeMap<i64, OpenTransaction>,
    /// Where to truncate the log if it ends with open transactions: the last point at which none was open. It is `None`
    /// if none is open now.
    last_stable: Option<Savepoint>,
}

struct OpenTransaction {
    last_batch: Header,
    is_aborted: bool,
}

/// Returns the cursors from which to [`restore`] these selections, in order.
pub fn cursors<'a>(reader: &'a Arc<Reader>, selections: &'a [Selection]) -> impl Stream<Item = Cursor<'a>> {
    let committed_only = true;
    Cursor::for_each_of(reader, selections, committed_only)
}

/// Restores the offsets of one of the [`cursors`] into `log_dir`, as the partition `target`. `progress` is called with
/// the number of offsets that were restored since its previous call.
pub async fn restore(
    mut cursor: Cursor<'_>,
    log_dir: &Path,
    target: &PartitionId,
    progress: &dyn Fn(u64),
) -> Result<Restored> {
    let selection = cursor.selection();
    let is_for_new_topic = target.topic_id != selection.partition.id.topic_id;
    let log_dir = log_dir.to_owned();
    let target = target.clone();
    let start = selection.offsets.start;
    let staged = blocking(move || StagedDir::begin(&log_dir, target, start)).await?;
    let mut writer =
        PartitionWriter { staged, is_for_new_topic, open_transactions: BTreeMap::new(), last_stable: None };
    while let Some(chunk) = cursor.next().await? {
        // Segments roll at the archived boundaries, so that retention deletes in the same steps as before.
        let spans = &selection.lineage.spans;
        let starts_segment = spans.binary_search_by_key(&chunk.offsets.start, |span| span.offsets.start).is_ok();
        let span = selection.lineage.contiguous_from(chunk.offsets.start).next();
        let span_start = span.map_or(Offset::ZERO, |span| span.offsets.start);
        let length = chunk.offsets.end - chunk.offsets.start;
        let append = move || {
            let mut batches = chunk.batches;
            // A broker serves every record in its first segment, so records below the log start must be removed.
            if let Some(FetchedBatch { batch: first, .. }) = batches.first_mut()
                && records::first_offset(&first.header, &first.bytes)? < span_start
            {
                first.bytes = rewrite::from_offset(&first.header, &first.bytes, span_start)?.into();
                first.header = Header::parse(&first.bytes)?;
            }
            writer.append(batches, starts_segment).map(|()| writer)
        };
        writer = blocking(append).await?;
        progress(length.unsigned_abs());
    }
    let stopped_at_unknown_outcome = cursor.undecided_at.is_some();
    blocking(move || writer.finish(stopped_at_unknown_outcome)).await
}

impl PartitionWriter {
    fn append(&mut self, batches: Vec<FetchedBatch>, mut starts_segment: bool) -> Result<()> {
        for FetchedBatch { batch: Batch { mut header, mut bytes }, is_aborted: aborted, .. } in batches {
            if self.is_for_new_topic {
                (header, bytes) = rewrite::for_new_cluster(header, bytes)?;
            }
            if header.is_control() {
                self.open_transactions.remove(&header.producer_id);
            } else if header.is_transactional() {
                self.last_stable.get_or_insert_with(|| self.staged.savepoint());
                self.open_transactions
                    .insert(header.producer_id, OpenTransaction { last_batch: header, is_aborted: aborted });
            }
            self.last_stable.take_if(|_| self.open_transactions.is_empty());
            if std::mem::take(&mut starts_segment) || !self.staged.can_append(&header) {
                self.staged.roll(records::first_offset(&header, &bytes)?)?;
            }
            self.staged.append(&header, &bytes)?;
        }
        Ok(())
    }

    fn finish(mut self, stopped_at_unknown_outcome: bool) -> Result<Restored> {
        let truncate_at = self.last_stable.filter(|_| !self.is_for_new_topic);
        if let Some(last_stable) = truncate_at {
            self.staged.truncate_to(last_stable)?;
            self.open_transactions.clear();
        }
        let offsets = self.staged.offsets();
        for (offset, OpenTransaction { last_batch, is_aborted }) in
            (0..).map(|index| offsets.end + index).zip(self.open_transactions.into_values())
        {
            let marker = rewrite::marker_after(
                &last_batch,
                offset,
                if is_aborted { TransactionMarker::Abort } else { TransactionMarker::Commit },
            );
            let header = Header::parse(&marker)?;
            if !self.staged.can_append(&header) {
                self.staged.roll(offset)?;
            }
            self.staged.append(&header, &marker)?;
        }
        Ok(Restored {
            offsets,
            bytes: self.staged.publish()?,
            is_cut_short: stopped_at_unknown_outcome || truncate_at.is_some(),
        })
    }
}
