//! Finds the records of a restored topic that a table already takes from the topic which it was restored from.
//!
//! `coldlog restore` keeps offsets and gives the topic a new id. Each record is compared on its own, since a topic that
//! was produced again with corrections can have most of the same records too.

use std::{collections::HashSet, ops::Range};

use iceberg::spec::ManifestContentType;

use super::{
    Mirror,
    cdc::feed::{Feed, Item},
    identity::{self, IDENTITY_COLUMNS, Identities},
    source::Extent,
    table::{Stored, Table},
};
use crate::{
    error::{About, Result, bail},
    kafka::{PartitionId, records::Record},
};

/// How many offsets' rows are looked up at once.
const WINDOW: i64 = 500_000;

#[derive(Clone, Copy, PartialEq)]
pub enum Likeness {
    Own,
    /// An earlier topic has the same record at the same offset.
    Copy,
    /// The earlier record is no longer archived, but the table has a row with this offset, timestamp and key.
    ProbableCopy,
}

/// The earlier topics of one partition's name.
pub struct Originals<'a> {
    mirror: &'a Mirror,
    allows_plaintext: bool,
    topics: Vec<Original<'a>>,
    /// The partition's end, past which no row is looked up.
    end: i64,
    window: Range<i64>,
    /// The offset, timestamp and key hash of the partition's rows in the window.
    rows: HashSet<(i64, Option<i64>, Option<i32>)>,
}

struct Original<'a> {
    extent: Extent,
    newest_ms: i64,
    feed: Option<Feed<'a>>,
}

impl<'a> Originals<'a> {
    /// `followed` are all the partitions that the table reads, with a name's earlier topics first.
    pub fn of<'e>(
        mirror: &'a Mirror,
        followed: impl Iterator<Item = &'e Extent>,
        own: &Extent,
        allows_plaintext: bool,
    ) -> Self {
        let earlier = followed.take_while(|extent| extent.id != own.id);
        let earlier = earlier.filter(|extent| extent.id.topic == own.id.topic && extent.id.number == own.id.number);
        let original = |extent: &Extent| {
            Some(Original { newest_ms: extent.newest_archived_ms()?, extent: extent.clone(), feed: None })
        };
        let topics = earlier.filter_map(original).collect();
        Self { mirror, allows_plaintext, topics, end: own.end(), window: 0..0, rows: HashSet::new() }
    }

    /// Records have to come by ascending offset.
    pub fn likeness(&mut self, table: &Table, id: &PartitionId, record: &Record) -> Result<Likeness> {
        Ok(match self.compare(record)? {
            Likeness::ProbableCopy if !self.has_row(table, id, record)? => Likeness::Own,
            likeness => likeness,
        })
    }

    /// By the archive alone, where any record that an earlier topic may have had is a probable copy.
    fn compare(&mut self, record: &Record) -> Result<Likeness> {
        let mut may_be_gone = false;
        // A topic that was merely made again has newer records, and so costs no reads.
        let could_have = |it: &&mut Original| record.offset < it.extent.end() && record.timestamp <= it.newest_ms;
        for Original { extent, feed, .. } in self.topics.iter_mut().filter(could_have) {
            // A topic is read again from an earlier offset after an unclean election.
            feed.take_if(|feed| feed.next > record.offset);
            let source = &self.mirror.source;
            let feed =
                feed.get_or_insert_with(|| Feed::new(source, extent.clone(), record.offset, self.allows_plaintext));
            match record_at(feed, record.offset).about("cannot compare it with the earlier topic of its name")? {
                Some(original) if is_same(&original, record) => return Ok(Likeness::Copy),
                Some(_) => {}
                None => may_be_gone = true,
            }
        }
        Ok(if may_be_gone { Likeness::ProbableCopy } else { Likeness::Own })
    }

    fn has_row(&mut self, table: &Table, id: &PartitionId, record: &Record) -> Result<bool> {
        if !self.window.contains(&record.offset) {
            let window = record.offset..self.end.clamp(record.offset + 1, record.offset.saturating_add(WINDOW));
            self.rows = rows_in(table, id, &window)?;
            self.window = window;
        }
        // A row lacks its key if that is dropped.
        let keys = [record.key.as_deref().map(identity::key_hash), None];
        Ok(keys.into_iter().any(|key| self.rows.contains(&(record.offset, identity::held_time(record.timestamp), key))))
    }
}

/// Returns the offset, from `next` on, at which a partition of Debezium's stops repeating an earlier topic.
///
/// Debezium's records have the time at which they were sent, so one that is as old as the earlier topic's is a copy.
pub fn end_of_copies<'e>(
    mirror: &Mirror,
    followed: impl Iterator<Item = &'e Extent>,
    own: &Extent,
    mut next: i64,
    allows_plaintext: bool,
) -> Result<i64> {
    let mut originals = Originals::of(mirror, followed, own, allows_plaintext);
    let end = originals.topics.iter().map(|original| original.extent.end()).max().unwrap_or(0);
    let mut copies = Feed::new(&mirror.source, own.clone(), next, allows_plaintext);
    while let Some(item) = copies.take(end)? {
        match item {
            _ if mirror.stopping.is_cancelled() => bail!(Deferred, "it was stopped"),
            Item::Record(copy) if originals.compare(&copy)? != Likeness::Own => next = copy.offset + 1,
            // A restore may begin at any offset. The gap is passed only if a copy follows it.
            Item::Missing(_) => {}
            _ => break,
        }
    }
    Ok(next)
}

fn rows_in(table: &Table, id: &PartitionId, offsets: &Range<i64>) -> Result<HashSet<(i64, Option<i64>, Option<i32>)>> {
    let schema = table.arrow_schema_of(IDENTITY_COLUMNS.into_iter())?;
    let mut found = HashSet::new();
    for listed in table.current_manifests()?.iter().filter(|it| it.content == ManifestContentType::Data) {
        for file in table.live_files(listed)? {
            let bounds = identity::offset_bounds(table, &file);
            if *bounds.end() < offsets.start || *bounds.start() >= offsets.end {
                continue;
            }
            Stored::of(&file).read(table, &schema, |_, rows| {
                let identities = Identities::of(&rows)?;
                let own = (0..rows.num_rows()).filter_map(|at| identities.get(at)).filter(|row| {
                    row.topic == id.topic.as_str() && row.partition == id.number && offsets.contains(&row.offset)
                });
                found.extend(own.map(|row| (row.offset, row.time_ms, row.key.map(identity::key_hash))));
                Ok(())
            })?;
        }
    }
    Ok(found)
}

/// Passes over earlier records, which compaction may have removed from the copy.
fn record_at(feed: &mut Feed, offset: i64) -> Result<Option<Record>> {
    while let Some(item) = feed.take(offset + 1)? {
        if let Item::Record(record) = item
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
