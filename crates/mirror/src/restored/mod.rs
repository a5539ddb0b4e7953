//! Finds the records of a restored topic that a table already takes from the topic which it was restored from.
//!
//! `coldlog restore` keeps offsets and gives the topic a new id. Each record is compared on its own, since a topic that
//! was produced again with corrections can have most of the same records too.

mod originals;
mod rows;

use coldlog_common::error::{Result, bail};
use coldlog_format::kafka::records::Record;
use tokio_util::sync::CancellationToken;

use self::{
    originals::{Comparison, Originals},
    rows::EarlierRows,
};
use crate::{
    iceberg::{progress::Progress, table::Table},
    source::{
        PartitionExtent, PartitionSurvey, RecordSource,
        cursor::{CursorItem, RecordCursor},
    },
};

#[derive(Clone, Copy, PartialEq)]
pub enum DuplicateStatus {
    Unique,
    /// An earlier topic has the same record at the same offset.
    Duplicate,
    /// The earlier record is no longer archived, but the table has a row with this offset, timestamp and key.
    ProbableDuplicate,
}

/// Judges the records of one partition, which have to come by ascending offset.
pub struct DuplicateDetector<'a> {
    originals: Originals<'a>,
    rows: EarlierRows,
}

impl<'a> DuplicateDetector<'a> {
    /// None if the table has no other topic of this name.
    pub fn of(
        source: &'a RecordSource,
        table: &Table,
        survey: &PartitionSurvey,
        progress: &Progress,
        own: &PartitionExtent,
        allows_plaintext: bool,
    ) -> Option<Self> {
        let taken = progress.taken_from_other_topics(&own.id)?;
        Some(Self {
            originals: Originals::of(source, survey.followed(progress), own, allows_plaintext),
            rows: EarlierRows::new(table, own, taken),
        })
    }

    pub fn classify(&mut self, table: &Table, record: &Record) -> Result<DuplicateStatus> {
        Ok(match self.originals.compare(record)? {
            Comparison::Same => DuplicateStatus::Duplicate,
            Comparison::Gone | Comparison::NotArchived if self.rows.has(table, record)? => {
                DuplicateStatus::ProbableDuplicate
            }
            _ => DuplicateStatus::Unique,
        })
    }

    /// Frees what it has read, since a round has any number of partitions.
    pub fn release(&mut self) {
        self.originals.release();
        self.rows.release();
    }
}

/// Returns the offset, from `next` on, at which a partition of Debezium's stops repeating an earlier topic.
///
/// Debezium's records have the time at which they were sent, so one that is as old as the earlier topic's is a copy.
pub fn end_of_duplicates<'e>(
    source: &RecordSource,
    stopping: &CancellationToken,
    followed: impl Iterator<Item = &'e PartitionExtent>,
    own: &PartitionExtent,
    mut next: i64,
    allows_plaintext: bool,
) -> Result<i64> {
    let mut originals = Originals::of(source, followed, own, allows_plaintext);
    let end = originals.end();
    let mut copies = RecordCursor::new(source, own.clone(), next, allows_plaintext);
    while let Some(item) = copies.take(end)? {
        match item {
            _ if stopping.is_cancelled() => bail!(Deferred, "it was stopped"),
            CursorItem::Record(copy) if matches!(originals.compare(&copy)?, Comparison::Same | Comparison::Gone) => {
                next = copy.offset + 1
            }
            // A restore may begin at any offset. The gap is passed only if a copy follows it.
            CursorItem::Missing(_) => {}
            _ => break,
        }
    }
    Ok(next)
}
