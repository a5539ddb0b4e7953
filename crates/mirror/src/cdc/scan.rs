//! The first of two passes over a partition: it learns what lies ahead, and keeps no row.

use std::collections::HashMap;

use coldlog_common::error::{Error, Kind, Result};
use coldlog_format::kafka::records::Record;

use super::{
    Bars,
    event::{self, Mark, Op},
    feed::{Feed, Item},
    lane::{Lane, Origin, What},
    marks::Loaded,
    names::Database,
};
use crate::{
    Mirror,
    board::Cause,
    decode::{Envelopes, Part},
    rows::Fields,
    sink, throttle,
};

const TURN_BYTES: u64 = 64 << 20;
/// Debezium counts a transaction's messages under the name of a Java class.
const MESSAGES_COUNTED_AS: &str = "LogicalDecodingMessage";

pub struct Scanner<'a> {
    mirror: &'a Mirror,
    database: &'a Database,
    bars: &'a Bars,
    envelopes: Envelopes<'a>,
    /// By the name that a transaction counts it under. None for a table that is not mirrored.
    origins: HashMap<String, Option<Origin>>,
}

/// Of one lane.
pub struct Setting {
    /// The last snapshot of its table, or of its database.
    pub loaded: Option<Loaded>,
    pub room: usize,
    /// Whether to go on when it is full.
    pub is_far: bool,
}

impl<'a> Scanner<'a> {
    pub fn new(mirror: &'a Mirror, database: &'a Database, bars: &'a Bars) -> Self {
        Self { mirror, database, bars, envelopes: Envelopes::new(mirror.registry.as_ref()), origins: HashMap::new() }
    }

    /// Gives whether the lane wants another.
    pub fn take_turn(&mut self, lane: &mut Lane, setting: &Setting, is_over: &dyn Fn() -> bool) -> Result<bool> {
        let source = &self.mirror.source;
        let id = lane.extent.id.clone();
        let end = lane.extent.end();
        let policy = source.node.archive.policy(&id.topic);
        let is_table = matches!(lane.origin, Origin::Table(_));
        let allows_plaintext = match lane.origin {
            Origin::Table(at) => self.database.tables[at].rule.allows_plaintext,
            _ => true,
        };
        source.check_plaintext(&id.topic, allows_plaintext)?;
        lane.extent.check_reaches(lane.next)?;
        let mut feed = Feed::new(source, lane.extent.clone(), lane.next, allows_plaintext);
        let most = throttle::portion(&policy.mirror);
        let mut due = [0, 0];
        let mut bytes = 0;
        while setting.is_far || !lane.is_full(setting.room) {
            let Some(item) = feed.take(end)? else {
                if feed.next > lane.next && lane.origin != Origin::Transactions {
                    lane.pass(feed.next);
                }
                (lane.next, lane.is_at_end) = (feed.next, true);
                break;
            };
            match item {
                Item::Record(record) => {
                    due = [due[0] + sink::size(&record), due[1] + 1];
                    self.take(lane, setting, &record)?;
                }
                Item::Missing(_) if !is_table => {
                    lane.doubt_gap();
                    lane.pass(feed.next);
                }
                Item::Missing(_) if self.mirror.options.skip_gaps => lane.pass(feed.next),
                Item::Missing(cause) => {
                    lane.doubt_gap();
                    lane.add(
                        What::Barred(Some(missing(lane.next, feed.next, cause))),
                        lane.last,
                        feed.next,
                        setting.room,
                    );
                }
                Item::Corrupt(error) => {
                    lane.doubt_gap();
                    lane.add(What::Barred(Some(stopped(lane.next, error))), lane.last, feed.next, setting.room);
                }
            }
            lane.next = feed.next;
            if due[0] >= most[0] || due[1] >= most[1] {
                bytes += due[0];
                let is_admitted = self.mirror.admit(&id, &policy.mirror, std::mem::take(&mut due), is_over);
                if !is_admitted || is_over() || bytes >= TURN_BYTES {
                    lane.extent.read_epochs = feed.extent.read_epochs;
                    return Ok(true);
                }
            }
        }
        lane.extent.read_epochs = feed.extent.read_epochs;
        self.mirror.admit(&id, &policy.mirror, due, is_over);
        Ok(false)
    }

    fn take(&mut self, lane: &mut Lane, setting: &Setting, record: &Record) -> Result<()> {
        let end = record.offset + 1;
        let mut known = None;
        let error = match self.sort(lane, setting, record, &mut known) {
            Err(error) if error.kind != Kind::Invalid => return Err(error),
            Ok(_) if known.is_some_and(|mark| mark.op == Op::Begin) => return Ok(()),
            Ok(Some(what)) => {
                // A cut that ends with a transaction never parts the halves of a key change.
                let is_half = lane.last.is_half && self.database.meta.is_none();
                lane.add(what, Mark { is_half, ..lane.last }, end, setting.room);
                return Ok(());
            }
            Ok(None) => {
                lane.pass(end);
                return Ok(());
            }
            Err(error) => error,
        };
        let is_table = matches!(lane.origin, Origin::Table(_));
        let is_loaded = setting.loaded.zip(known).is_some_and(|(loaded, row)| loaded.has(&row));
        let is_moot = !is_loaded && setting.loaded.is_some_and(|loaded| record.timestamp < loaded.sent_ms);
        if is_moot || !is_table && self.mirror.options.skip_gaps {
            lane.pass(end);
            return Ok(());
        }
        if known.is_none_or(|mark| matches!(mark.op, Op::Snapshot(_))) {
            lane.doubt(record.timestamp..=record.timestamp);
        }
        // Its snapshot must not be taken to begin after it.
        if let Some(row) = known.filter(|row| matches!(row.op, Op::Snapshot(_)) && !is_loaded) {
            lane.add(What::Rows(Vec::new()), row, record.offset, setting.room);
        }
        let error = match known {
            _ if !is_table => Error::new(error.kind, format!("{error}; --skip-gaps leads past it")),
            None => error.with_advice("a blocking snapshot of the table leads past it"),
            Some(_) => error,
        };
        let mark = Mark { sent_ms: record.timestamp, ..lane.last };
        lane.add(What::Barred(Some(stopped(record.offset, error))), mark, end, setting.room);
        Ok(())
    }

    /// None if it holds nothing new.
    fn sort(
        &mut self,
        lane: &mut Lane,
        setting: &Setting,
        record: &Record,
        known: &mut Option<Mark>,
    ) -> Result<Option<What>> {
        let Some(value) = &record.value else { return Ok(None) };
        let envelope = self.envelopes.of(&lane.extent.id.topic, record, Part::Value)?;
        let fields = envelope.decode(value)?;
        let mark = *known.insert(match lane.origin {
            Origin::Transactions => Mark::of_boundary(&fields, record.timestamp)?,
            _ => Mark::of_change(&fields, record)?,
        });
        lane.note(mark);
        if let Some(error) = self.bars.get(&lane.extent.id).and_then(|bars| bars.get(&record.offset)) {
            return Err(error.clone());
        }
        let is_superseded = setting.loaded.is_some_and(|loaded| loaded.supersedes(&mark));
        let what = match (&lane.origin, mark.op) {
            (_, Op::Begin) => {
                lane.begun = mark.txid;
                return Ok(None);
            }
            (Origin::Transactions | Origin::Messages, _) if is_superseded => return Ok(None),
            (_, Op::End) => What::End(self.counts(&fields)),
            (Origin::Messages, Op::Message) if mark.txid.is_some() => {
                let topic = event::dropped(&fields).and_then(|name| self.database.topic(&name));
                What::Message(self.database.tables.iter().position(|table| Some(&table.topic) == topic.as_ref()))
            }
            (Origin::Messages, _) | (_, Op::Message) => return Ok(None),
            (_, Op::Snapshot(_)) if is_superseded || setting.loaded.is_some_and(|loaded| loaded.has(&mark)) => {
                What::Free
            }
            (_, Op::Snapshot(edge)) => What::Rows(Vec::from_iter((edge != event::Edge::Inside).then_some(edge))),
            (_, Op::Incremental) => What::Incremental,
            (_, Op::Create | Op::Update | Op::Delete | Op::Truncate) => What::Changes,
        };
        let is_new = lane.sieve.admit(&mark)?;
        if !is_new {
            lane.note_repeat(&mark);
        }
        Ok(is_new.then_some(what))
    }

    fn counts(&mut self, fields: &Fields) -> Vec<(Origin, u64)> {
        let mirror = self.mirror;
        let database = self.database;
        let origin = |name: &str| {
            let topic = database.topic(name)?;
            match database.tables.iter().position(|table| table.topic == topic) {
                Some(at) => Some(Origin::Table(at)),
                None => {
                    (name.matches('.').count() == 1 && mirror.captures(&topic)).then(|| Origin::Unseen(topic.into()))
                }
            }
        };
        let counts = event::counts(fields).filter_map(|(name, count)| {
            if name.contains(MESSAGES_COUNTED_AS) {
                return Some((Origin::Messages, count));
            }
            if !self.origins.contains_key(name) {
                self.origins.insert(name.into(), origin(name));
            }
            Some((self.origins.get(name)?.clone()?, count))
        });
        let mut summed: Vec<(Origin, u64)> = Vec::new();
        for (origin, count) in counts {
            match summed.iter_mut().find(|(known, _)| *known == origin) {
                Some((_, sum)) => *sum = sum.saturating_add(count),
                None => summed.push((origin, count)),
            }
        }
        summed
    }
}

fn stopped(offset: i64, error: Error) -> Error {
    error.context(format_args!("stopped at offset {offset}"))
}

fn missing(from: i64, until: i64, cause: Cause) -> Error {
    Error::new(
        Kind::Refused,
        format!(
            "offsets {from} to {} are missing, as {}; take a blocking snapshot of the table, or give --skip-gaps",
            until - 1,
            cause.explain()
        ),
    )
}
