//! Deduplicates a restored topic against the original topic, which the table also mirrors.
//!
//! A restore keeps offsets and gives the topic a new id. Each record is compared separately, because matching
//! records do not prove a restore. A topic that was produced again with a few corrections also matches in most records.

mod originals;
mod rows;

use std::ops::Range;

use coldlog_common::error::{Result, bail};
use coldlog_format::kafka::{Offset, PartitionId, records::Record};

use self::{
    originals::{Comparison, Originals},
    rows::EarlierRows,
};
use crate::{
    commit_cycle::RecordInput,
    iceberg::{progress::Progress, table::Table},
    settings::TableRule,
    source::{
        PartitionExtent,
        cursor::{CursorItem, RecordCursor},
    },
};

/// The result of checking whether a record repeats a record of an earlier topic.
#[derive(Clone, Copy, PartialEq)]
pub enum DuplicateStatus {
    Unique,
    /// An earlier topic has the same record at the same offset.
    Duplicate,
    /// The earlier record is no longer archived, but the table has or had a row that matches this one.
    ProbableDuplicate,
}

/// A detector of duplicates in one partition. Records must be passed in ascending order of offset.
pub struct DuplicateDetector<'a> {
    originals: Originals<'a>,
    rows: EarlierRows<'a>,
    skips_gaps: bool,
    id: PartitionId,
    /// The offsets that were mirrored from earlier topics. They are dropped once a warning has named them.
    unreported: Vec<Range<Offset>>,
}

impl<'a> DuplicateDetector<'a> {
    /// Creates a detector for the partition, or returns None if the table has mirrored no other topic of this name.
    /// `namesakes` are the followed partitions with its topic name and number, with older topics first.
    pub fn of(
        input: RecordInput<'a>,
        table: &Table,
        rule: &'a TableRule,
        namesakes: &[&PartitionExtent],
        progress: &Progress,
        current: &PartitionExtent,
    ) -> Option<Self> {
        let mirrored = progress.mirrored_from_other_topics(&current.id)?;
        Some(Self {
            originals: Originals::of(
                input.source,
                namesakes.iter().copied(),
                current,
                rule.allows_plaintext,
                input.read_limits(),
            ),
            id: current.id.clone(),
            unreported: mirrored.clone(),
            rows: EarlierRows::new(input, table, rule, current, mirrored),
            skips_gaps: input.options.skip_gaps,
        })
    }

    /// Fails if nothing is left to show whether the record is new or repeats a row that another engine deleted.
    /// `spare_bytes` is the memory that the record's batch leaves.
    pub fn classify(&mut self, table: &Table, record: &Record, spare_bytes: usize) -> Result<DuplicateStatus> {
        self.rows.spare_bytes = spare_bytes;
        Ok(match self.originals.compare(record)? {
            Comparison::Same => DuplicateStatus::Duplicate,
            Comparison::Gone if self.rows.may_have_been_deleted(table, record)? => {
                if !self.skips_gaps {
                    bail!(
                        Refused,
                        "the record at offset {} may be new, or may repeat a row that another engine deleted. The \
                         earlier topic's archive no longer has that offset, and no snapshot has a row for it. To \
                         add such records, run `coldlog rebuild --discard-edits`, and repeat your deletes once the \
                         mirror has caught up. To skip them, pass --skip-gaps.",
                        record.offset
                    );
                }
                DuplicateStatus::ProbableDuplicate
            }
            Comparison::Gone | Comparison::NotArchived if self.rows.has(table, record)? => {
                DuplicateStatus::ProbableDuplicate
            }
            _ => {
                self.report_reused_offset(table, record.offset);
                DuplicateStatus::Unique
            }
        })
    }

    fn report_reused_offset(&mut self, table: &Table, offset: Offset) {
        if let Some(mirrored) = self.unreported.extract_if(.., |mirrored| mirrored.contains(&offset)).next() {
            tracing::warn!(
                "{} keeps its rows for offsets {offset} to {} of an earlier topic, and also gets rows for the new \
                 records that {} has at those offsets",
                table.name,
                mirrored.end - 1,
                self.id
            );
        }
    }

    /// Frees the data that has been read, because a commit cycle can have any number of partitions.
    pub fn release(&mut self) {
        self.originals.release();
        self.rows.release();
    }
}

/// Returns the offset, at or after `next`, at which a Debezium partition stops repeating an earlier topic.
///
/// A Debezium record's timestamp is the time when it was sent. A record whose original is no longer archived therefore
/// counts as a duplicate if it is no newer than the earlier topic's newest record.
pub fn end_of_duplicates<'e>(
    input: RecordInput,
    followed: impl Iterator<Item = &'e PartitionExtent>,
    current: &PartitionExtent,
    mut next: Offset,
    allows_plaintext: bool,
) -> Result<Offset> {
    let mut originals = Originals::of(input.source, followed, current, allows_plaintext, input.read_limits());
    let end = originals.end();
    let mut copies =
        RecordCursor::new(input.source, current.clone(), next, allows_plaintext, input.read_limits().shared_by(2));
    while let Some(item) = copies.take(end)? {
        match item {
            _ if input.stopping.is_cancelled() => bail!(Deferred, "it was stopped"),
            CursorItem::Record(copy) if matches!(originals.compare(&copy)?, Comparison::Same | Comparison::Gone) => {
                next = copy.offset + 1
            }
            // A restored topic may start at any offset. `next` moves past the gap only if a duplicate follows it.
            CursorItem::Missing(_) => {}
            _ => break,
        }
    }
    Ok(next)
}
