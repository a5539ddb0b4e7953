//! The second pass: reads one table's partitions up to a cut, in the stream's order, into its change log.

use std::collections::VecDeque;

use coldlog_common::error::{Error, Kind, Result};
use coldlog_format::kafka::{PartitionId, records::Record};

use super::{
    checks::{Postgres, SourceTable},
    cut::Cut,
    event::{Mark, Op, Place},
    feed::{Feed, Item},
    journal::Journal,
    lane::{Lane, Origin, What},
    marks::Logged,
    nested_arrays::NestedArrayCheck,
    scribe::{Refusal, Scribe, Stream},
    sieve::Sieve,
};
use crate::{
    Mirror,
    board::{Cause, Counts},
    decode::{Envelopes, Part},
    progress::Position,
    settings::TableRule,
    sink,
    table::Change,
};

pub struct Ingested {
    pub change: Change,
    pub logged: Logged,
    /// By the lane's place.
    pub positions: Vec<(usize, Position)>,
    pub counts: Counts,
}

pub enum Halt {
    /// At a record that cannot be logged.
    Barred(PartitionId, i64, Error),
    Failed(Error),
    Stopping,
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

struct Reader<'a> {
    /// Its lane's place.
    at: usize,
    feed: Feed<'a>,
    sieve: Sieve,
    end: i64,
    head: Option<(Mark, Record)>,
}

/// A message that drops the table, with where it is.
type Drop<'a> = (Mark, &'a PartitionId, i64);

struct Ingest<'a> {
    mirror: &'a Mirror,
    lanes: &'a [Lane],
    scribe: Scribe<'a>,
    envelopes: Envelopes<'a>,
    counts: Counts,
}

pub fn drops<'a>(lanes: &'a [Lane], cut: &Cut, table: usize) -> VecDeque<Drop<'a>> {
    let of_messages = lanes.iter().zip(&cut.taken).filter(|(lane, _)| lane.origin == Origin::Messages);
    let runs = of_messages.flat_map(|(lane, taken)| lane.runs.range(..taken).map(move |run| (lane, run)));
    let mut drops: Vec<Drop> = runs
        .filter(|(_, run)| matches!(run.what, What::Message(Some(dropped)) if dropped == table))
        .map(|(lane, run)| (run.mark, &lane.extent.id, run.offset))
        .collect();
    drops.sort_by_key(|(mark, ..)| mark.place());
    drops.into()
}

/// The last in sight, whether or not a cut takes it.
pub fn last_drop(lanes: &[Lane], table: usize) -> Option<Place> {
    let runs = lanes.iter().filter(|lane| lane.origin == Origin::Messages).flat_map(|lane| &lane.runs);
    runs.filter(|run| matches!(run.what, What::Message(Some(dropped)) if dropped == table))
        .map(|run| run.mark.place())
        .max()
}

pub fn run(
    mirror: &Mirror,
    lanes: &[Lane],
    cut: &Cut,
    table: usize,
    rule: &TableRule,
    source: Option<(&Postgres, &SourceTable)>,
    journal: Journal,
) -> Result<Ingested, Halt> {
    let first = journal.logged.sequence;
    let mut drops = drops(lanes, cut, table);
    let has_siblings = lanes.iter().any(|lane| lane.origin == Origin::Table(table) && lane.extent.id.number > 0);
    let stream = Stream {
        is_in_order: !mirror.options.per_table || !has_siblings,
        dropped_at: last_drop(lanes, table),
        may_lack_events: mirror.options.skip_gaps || mirror.options.accepts_divergence,
        nullable_defaults: source.map(|(_, source)| {
            source.mirrored_columns(rule).filter(|it| it.has_nullable_default).map(|it| it.name.clone()).collect()
        }),
    };
    let scribe = Scribe::new(journal, rule, stream, NestedArrayCheck::new(source));
    let envelopes = Envelopes::new(mirror.registry.as_ref());
    let mut ingest = Ingest { mirror, lanes, scribe, envelopes, counts: Counts::default() };
    let feed = |lane: &Lane, offset: i64| Feed::new(&mirror.source, lane.extent.clone(), offset, rule.allows_plaintext);
    let own = lanes.iter().enumerate().filter(|(_, lane)| lane.origin == Origin::Table(table));
    let mut readers: Vec<Reader> = own
        .map(|(at, lane)| Reader {
            at,
            feed: feed(lane, lane.start.next),
            sieve: lane.start.sieve.clone().unwrap_or_default(),
            end: 0,
            head: None,
        })
        .collect();
    if let Some((reload, is_whole)) = cut.reload.as_ref().and_then(|reload| Some((reload, *reload.tables.get(&table)?)))
    {
        for reader in &mut readers {
            let lane = &lanes[reader.at];
            reader.end =
                lane.offset_of(lane.runs.range(..reload.splits[reader.at]).take_while(|run| !run.blocks()).count());
        }
        let earlier = drops.iter().take_while(|(mark, ..)| mark.sent_ms < reload.snapshot.sent_ms).count();
        ingest.merge(&mut readers, drops.drain(..earlier).collect())?;
        for reader in &mut readers {
            let lane = &lanes[reader.at];
            let split = lanes[reader.at].offset_of(reload.splits[reader.at]);
            if split > reader.end {
                ingest.skip(&lane.extent.id, reader.end, split, Cause::Snapshot);
                reader.feed = feed(lane, split);
            }
            if !reload.snapshot.is_ahead {
                reader.sieve.begin_again(&reload.snapshot);
            }
        }
        let topic = readers.first().map_or("a table", |reader| lanes[reader.at].extent.id.topic.as_str());
        if !is_whole {
            tracing::warn!("a snapshot of {} is cut short, or late, so it removes no row", topic);
        }
        let has_rows = |reader: &Reader| cut.taken[reader.at] > reload.splits[reader.at];
        if !readers.iter().any(has_rows) && !ingest.scribe.journal.logged.is_empty() {
            tracing::warn!("a snapshot has no row of {}, so its table is emptied", topic);
        }
        ingest.scribe.load(reload.snapshot, is_whole)?;
    }
    readers.iter_mut().for_each(|reader| reader.end = lanes[reader.at].offset_of(cut.taken[reader.at]));
    ingest.merge(&mut readers, drops)?;
    let (change, logged) = ingest.scribe.journal.finish()?;
    let positions = readers.into_iter().map(|reader| (reader.at, Position::sifted(reader.end, reader.sieve))).collect();
    let counts = Counts { rows: logged.sequence.abs_diff(first), ..ingest.counts };
    Ok(Ingested { change, logged, positions, counts })
}

/// A snapshot's rows come before all that follows it, and the old half of a key change before the new.
fn rank(mark: &Mark) -> (Place, Option<i64>, bool) {
    (if matches!(mark.op, Op::Snapshot(_)) { (i64::MIN, 0) } else { mark.place() }, mark.order, mark.op != Op::Delete)
}

impl Ingest<'_> {
    /// Leaves no row unwritten, so that each has been checked.
    fn merge(&mut self, readers: &mut [Reader], drops: VecDeque<Drop>) -> Result<(), Halt> {
        let merged = self.take_in_order(readers, drops).and_then(|()| Ok(self.scribe.journal.write()?));
        match (merged, self.scribe.journal.refused) {
            (Err(Halt::Failed(error)), Some(record)) => {
                Err(Halt::Barred(self.lanes[record.lane].extent.id.clone(), record.offset, error))
            }
            (merged, _) => merged,
        }
    }

    fn take_in_order(&mut self, readers: &mut [Reader], mut drops: VecDeque<Drop>) -> Result<(), Halt> {
        let halt = |id: &PartitionId, offset: i64, refusal| match refusal {
            Refusal::Event(error) => Halt::Barred(id.clone(), offset, error),
            Refusal::Other(error) => Halt::Failed(error),
        };
        readers.iter_mut().try_for_each(|reader| self.advance(reader))?;
        loop {
            if self.mirror.stopping.is_cancelled() {
                return Err(Halt::Stopping);
            }
            let heads = readers.iter_mut().filter_map(|reader| Some((rank(&reader.head.as_ref()?.0), reader)));
            let next = heads.min_by_key(|(rank, _)| *rank);
            // A message has the LSN of its own end, which the next change may share.
            if let Some((mark, id, offset)) =
                drops.pop_front_if(|(drop, ..)| next.as_ref().is_none_or(|((place, ..), _)| drop.place() <= *place))
            {
                self.scribe.truncate(&mark).map_err(|refusal| halt(id, offset, refusal))?;
                continue;
            }
            let Some((_, reader)) = next else { return Ok(()) };
            if let Some((mark, record)) = reader.head.take() {
                let taken =
                    self.scribe.take(&mark, reader.at, &reader.feed.extent.id.topic, &record, &mut self.envelopes);
                taken.map_err(|refusal| halt(&reader.feed.extent.id, record.offset, refusal))?;
            }
            self.advance(reader)?;
        }
    }

    /// To its next new event.
    fn advance(&mut self, reader: &mut Reader) -> Result<()> {
        let vanished =
            |feed: &Feed| Error::new(Kind::Unavailable, format!("{} has changed since it was scanned", feed.extent.id));
        while reader.head.is_none() && reader.feed.next < reader.end {
            let from = reader.feed.next;
            match reader.feed.take(reader.end)? {
                Some(Item::Record(record)) => {
                    self.counts.bytes += sink::size(&record);
                    reader.head = self.sift(reader, &record)?.map(|mark| (mark, record));
                }
                Some(Item::Missing(cause)) if self.mirror.options.skip_gaps => {
                    self.skip(&reader.feed.extent.id, from, reader.feed.next, cause)
                }
                None if reader.feed.next >= reader.end => {}
                _ => return Err(vanished(&reader.feed)),
            }
        }
        Ok(())
    }

    fn sift(&mut self, reader: &mut Reader, record: &Record) -> Result<Option<Mark>> {
        let Some(value) = &record.value else { return Ok(None) };
        let mut sift = || {
            let envelope = self.envelopes.of(&reader.feed.extent.id.topic, record, Part::Value)?;
            let mark = Mark::of_change(&envelope.decode(value)?, record)?;
            Ok((mark.op != Op::Message && reader.sieve.admit(&mark)?).then_some(mark))
        };
        let is_moot = self.scribe.journal.logged.snapshot.is_some_and(|snapshot| record.timestamp < snapshot.sent_ms);
        sift().or_else(|error: Error| if error.kind == Kind::Invalid && is_moot { Ok(None) } else { Err(error) })
    }

    fn skip(&mut self, id: &PartitionId, from: i64, until: i64, cause: Cause) {
        tracing::warn!("the change log leaves out offsets {from} to {} of {id}: {}", until - 1, cause.explain());
        self.counts.skipped[cause as usize] += until.abs_diff(from);
    }
}
