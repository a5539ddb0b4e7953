//! Compares a record with the archive of the earlier topics of its name.

use coldlog_common::error::{Context, Kind, Result};
use coldlog_format::kafka::{Offset, records::Record};

use crate::source::{
    PartitionExtent, ReadLimits, RecordSource,
    cursor::{CursorItem, RecordCursor},
};

/// The result of comparing a record with the earlier topics' records at its offset.
pub enum Comparison {
    Same,
    Different,
    /// An earlier topic covers this offset and timestamp, but no longer has a record there.
    Gone,
    /// No earlier topic covers this offset and timestamp.
    NotArchived,
}

/// The same partition in the earlier topics of the same name.
pub struct Originals<'a> {
    source: &'a RecordSource,
    allows_plaintext: bool,
    /// The limits for reading each earlier topic.
    limits: ReadLimits,
    topics: Vec<Original<'a>>,
}

struct Original<'a> {
    extent: PartitionExtent,
    newest_ms: i64,
    cursor: Option<RecordCursor<'a>>,
}

impl<'a> Originals<'a> {
    /// Selects the same partition as `current` in the earlier topics of its name. `followed` must include
    /// those partitions, with older topics first. They get half of `limits`, and the other half is for the copy.
    pub fn of<'e>(
        source: &'a RecordSource,
        followed: impl Iterator<Item = &'e PartitionExtent>,
        current: &PartitionExtent,
        allows_plaintext: bool,
        limits: ReadLimits,
    ) -> Self {
        let earlier = followed.take_while(|extent| extent.id != current.id);
        let earlier =
            earlier.filter(|extent| extent.id.topic == current.id.topic && extent.id.number == current.id.number);
        let original = |extent: &PartitionExtent| {
            Some(Original { newest_ms: extent.newest_archived_ms()?, extent: extent.clone(), cursor: None })
        };
        let topics: Vec<Original> = earlier.filter_map(original).collect();
        Self { source, allows_plaintext, limits: limits.shared_by(2 * topics.len()), topics }
    }

    pub fn end(&self) -> Offset {
        self.topics.iter().map(|original| original.extent.end()).max().unwrap_or(Offset::ZERO)
    }

    pub fn compare(&mut self, record: &Record) -> Result<Comparison> {
        let mut comparison = Comparison::NotArchived;
        // If the topic was recreated and not restored, its records are newer than the earlier topic's, so nothing is
        // read.
        let could_have = |it: &&mut Original| record.offset < it.extent.end() && record.timestamp <= it.newest_ms;
        for Original { extent, cursor, .. } in self.topics.iter_mut().filter(could_have) {
            // After an unclean election the mirror goes back to an earlier offset, so a cursor that is past it is
            // discarded.
            cursor.take_if(|cursor| cursor.next > record.offset);
            let source = self.source;
            let cursor = cursor.get_or_insert_with(|| {
                RecordCursor::new(source, extent.clone(), record.offset, self.allows_plaintext, self.limits)
            });
            let found = record_at(cursor, record.offset).map_err(|error| match error.kind {
                Kind::DataLoss => {
                    error.with_advice("restore that object, or purge that topic with `coldlog gc --topic-id`")
                }
                _ => error,
            });
            match found.context("cannot compare it with the earlier topic of its name")? {
                Some(original) if is_same(&original, record) => return Ok(Comparison::Same),
                Some(_) if matches!(comparison, Comparison::NotArchived) => comparison = Comparison::Different,
                Some(_) => {}
                None => comparison = Comparison::Gone,
            }
        }
        Ok(comparison)
    }

    /// Frees the records that have been read.
    pub fn release(&mut self) {
        self.topics.iter_mut().for_each(|original| original.cursor = None);
    }
}

/// Returns the record at `offset`. Skips earlier records, which compaction may have removed from the restored topic.
fn record_at(cursor: &mut RecordCursor, offset: Offset) -> Result<Option<Record>> {
    while let Some(item) = cursor.take(offset + 1)? {
        if let CursorItem::Record(record) = item
            && record.offset == offset
        {
            return Ok(Some(record));
        }
    }
    Ok(None)
}

fn is_same(a: &Record, b: &Record) -> bool {
    (a.timestamp, &a.key, &a.value) == (b.timestamp, &b.key, &b.value) && a.headers.clone().eq(b.headers.clone())
}
