//! The first of two passes over a partition: it learns what lies ahead, and keeps no row.

use std::collections::{BTreeMap, HashMap};

use coldlog_common::error::{Error, Kind, Result};
use coldlog_format::kafka::{PartitionId, records::Record};

use super::partition_scan::{EventOrigin, PartitionScan, RunKind};
use crate::{
    cdc::{
        checkpoint::SourceSnapshot,
        event,
        event::{EventMetadata, Op},
        names::Database,
    },
    commit_cycle::RecordInput,
    decode::{Envelopes, Part},
    plan::planner::Planner,
    rows::Fields,
    source::{
        cursor::{CursorItem, RecordCursor},
        record_size, throttle,
        throttle::Amount,
    },
    status::SkipCause,
};

const TURN_BYTES: u64 = 64 << 20;
/// Debezium counts a transaction's messages under the name of a Java class.
const MESSAGES_COUNTED_AS: &str = "LogicalDecodingMessage";

/// The errors of the records that could not be logged, by partition and offset.
pub type BlockedOffsets = HashMap<PartitionId, BTreeMap<i64, Error>>;

pub struct Scanner<'a> {
    planner: &'a Planner,
    input: RecordInput<'a>,
    database: &'a Database,
    blocked: &'a BlockedOffsets,
    envelopes: Envelopes<'a>,
    /// By the name that a transaction counts it under. None for a table that is not mirrored.
    origins: HashMap<String, Option<EventOrigin>>,
}

/// Of one lane.
pub struct ScanSettings {
    /// The last snapshot of its table, or of its database.
    pub loaded: Option<SourceSnapshot>,
    pub room: usize,
    /// Whether to go on when it is full.
    pub is_far: bool,
}

impl<'a> Scanner<'a> {
    pub fn new(
        input: RecordInput<'a>,
        planner: &'a Planner,
        database: &'a Database,
        blocked: &'a BlockedOffsets,
    ) -> Self {
        Self { planner, input, database, blocked, envelopes: Envelopes::new(input.registry), origins: HashMap::new() }
    }

    /// Gives whether the lane wants another.
    pub fn take_turn(
        &mut self,
        partition: &mut PartitionScan,
        setting: &ScanSettings,
        is_over: &dyn Fn() -> bool,
    ) -> Result<bool> {
        let source = self.input.source;
        let id = partition.extent.id.clone();
        let end = partition.extent.end();
        let policy = source.mirror_policy(&id.topic);
        let is_table = matches!(partition.origin, EventOrigin::Table(_));
        let allows_plaintext = match partition.origin {
            EventOrigin::Table(at) => self.database.tables[at].rule.allows_plaintext,
            _ => true,
        };
        source.check_plaintext(&id.topic, allows_plaintext)?;
        partition.extent.check_reaches(partition.next)?;
        let mut cursor = RecordCursor::new(source, partition.extent.clone(), partition.next, allows_plaintext);
        let limit = throttle::chunk_limit(&policy);
        let mut due = Amount::default();
        let mut bytes = 0;
        while setting.is_far || !partition.is_full(setting.room) {
            let Some(item) = cursor.take(end)? else {
                if cursor.next > partition.next && partition.origin != EventOrigin::Transactions {
                    partition.pass(cursor.next);
                }
                (partition.next, partition.is_at_end) = (cursor.next, true);
                break;
            };
            match item {
                CursorItem::Record(record) => {
                    due.add_record(record_size(&record));
                    self.take(partition, setting, &record)?;
                }
                CursorItem::Missing(_) if !is_table => {
                    partition.doubt_gap();
                    partition.pass(cursor.next);
                }
                CursorItem::Missing(_) if self.input.options.skip_gaps => partition.pass(cursor.next),
                CursorItem::Missing(cause) => {
                    partition.doubt_gap();
                    partition.add(
                        RunKind::Blocked(Some(missing(partition.next, cursor.next, cause))),
                        partition.last,
                        cursor.next,
                        setting.room,
                    );
                }
                CursorItem::Corrupt(error) => {
                    partition.doubt_gap();
                    partition.add(
                        RunKind::Blocked(Some(stopped(partition.next, error))),
                        partition.last,
                        cursor.next,
                        setting.room,
                    );
                }
            }
            partition.next = cursor.next;
            if due.reaches(limit) {
                bytes += due.bytes;
                let is_admitted = self.input.throttle.admit(&id, &policy, std::mem::take(&mut due), is_over);
                if !is_admitted || is_over() || bytes >= TURN_BYTES {
                    partition.extent.read_epochs = cursor.extent.read_epochs;
                    return Ok(true);
                }
            }
        }
        partition.extent.read_epochs = cursor.extent.read_epochs;
        self.input.throttle.admit(&id, &policy, due, is_over);
        Ok(false)
    }

    fn take(&mut self, partition: &mut PartitionScan, setting: &ScanSettings, record: &Record) -> Result<()> {
        let end = record.offset + 1;
        let mut known = None;
        let error = match self.sort(partition, setting, record, &mut known) {
            Err(error) if error.kind != Kind::Invalid => return Err(error),
            Ok(_) if known.is_some_and(|event| event.op == Op::Begin) => return Ok(()),
            Ok(Some(kind)) => {
                // A cut that ends with a transaction never parts the halves of a key change.
                let is_half = partition.last.is_half && self.database.meta.is_none();
                partition.add(kind, EventMetadata { is_half, ..partition.last }, end, setting.room);
                return Ok(());
            }
            Ok(None) => {
                partition.pass(end);
                return Ok(());
            }
            Err(error) => error,
        };
        let is_table = matches!(partition.origin, EventOrigin::Table(_));
        let is_loaded = setting.loaded.zip(known).is_some_and(|(loaded, row)| loaded.has(&row));
        let is_moot = !is_loaded && setting.loaded.is_some_and(|loaded| record.timestamp < loaded.sent_ms);
        if is_moot || !is_table && self.input.options.skip_gaps {
            partition.pass(end);
            return Ok(());
        }
        if known.is_none_or(|event| matches!(event.op, Op::Snapshot(_))) {
            partition.doubt(record.timestamp..=record.timestamp);
        }
        // Its snapshot must not be taken to begin after it.
        if let Some(row) = known.filter(|row| matches!(row.op, Op::Snapshot(_)) && !is_loaded) {
            partition.add(RunKind::Rows(Vec::new()), row, record.offset, setting.room);
        }
        let error = match known {
            _ if !is_table => Error::new(error.kind, format!("{error}; --skip-gaps leads past it")),
            None => error.with_advice("a blocking snapshot of the table leads past it"),
            Some(_) => error,
        };
        let event = EventMetadata { sent_ms: record.timestamp, ..partition.last };
        partition.add(RunKind::Blocked(Some(stopped(record.offset, error))), event, end, setting.room);
        Ok(())
    }

    /// None if it holds nothing new.
    fn sort(
        &mut self,
        partition: &mut PartitionScan,
        setting: &ScanSettings,
        record: &Record,
        known: &mut Option<EventMetadata>,
    ) -> Result<Option<RunKind>> {
        let Some(value) = &record.value else { return Ok(None) };
        let envelope = self.envelopes.of(&partition.extent.id.topic, record, Part::Value)?;
        let fields = envelope.decode(value)?;
        let event = *known.insert(match partition.origin {
            EventOrigin::Transactions => EventMetadata::of_boundary(&fields, record.timestamp)?,
            _ => EventMetadata::of_change(&fields, record)?,
        });
        partition.note(event);
        if let Some(error) = self.blocked.get(&partition.extent.id).and_then(|blocked| blocked.get(&record.offset)) {
            return Err(error.clone());
        }
        let is_superseded = setting.loaded.is_some_and(|loaded| loaded.supersedes(&event));
        let kind = match (&partition.origin, event.op) {
            (_, Op::Begin) => {
                partition.begun = event.txid;
                return Ok(None);
            }
            (EventOrigin::Transactions | EventOrigin::Messages, _) if is_superseded => return Ok(None),
            (_, Op::End) => RunKind::End(self.counts(&fields)),
            (EventOrigin::Messages, Op::Message) if event.txid.is_some() => {
                let topic = event::dropped(&fields).and_then(|name| self.database.topic(&name));
                RunKind::Message(self.database.tables.iter().position(|table| Some(&table.topic) == topic.as_ref()))
            }
            (EventOrigin::Messages, _) | (_, Op::Message) => return Ok(None),
            (_, Op::Snapshot(_)) if is_superseded || setting.loaded.is_some_and(|loaded| loaded.has(&event)) => {
                RunKind::Free
            }
            (_, Op::Snapshot(edge)) => {
                RunKind::Rows(Vec::from_iter((edge != event::SnapshotEdge::Inside).then_some(edge)))
            }
            (_, Op::Incremental) => RunKind::Incremental,
            (_, Op::Create | Op::Update | Op::Delete | Op::Truncate) => RunKind::Changes,
        };
        let is_new = partition.dedup.admit(&event)?;
        if !is_new {
            partition.note_repeat(&event);
        }
        Ok(is_new.then_some(kind))
    }

    fn counts(&mut self, fields: &Fields) -> Vec<(EventOrigin, u64)> {
        let planner = self.planner;
        let database = self.database;
        let origin = |name: &str| {
            let topic = database.topic(name)?;
            match database.tables.iter().position(|table| table.topic == topic) {
                Some(at) => Some(EventOrigin::Table(at)),
                None => (name.matches('.').count() == 1 && planner.captures(&topic))
                    .then(|| EventOrigin::Unseen(topic.into())),
            }
        };
        let counts = event::counts(fields).filter_map(|(name, count)| {
            if name.contains(MESSAGES_COUNTED_AS) {
                return Some((EventOrigin::Messages, count));
            }
            if !self.origins.contains_key(name) {
                self.origins.insert(name.into(), origin(name));
            }
            Some((self.origins.get(name)?.clone()?, count))
        });
        let mut summed: Vec<(EventOrigin, u64)> = Vec::new();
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

fn missing(from: i64, until: i64, cause: SkipCause) -> Error {
    Error::new(
        Kind::Refused,
        format!(
            "offsets {from} to {} are missing, as {}; take a blocking snapshot of the table, or give --skip-gaps",
            until - 1,
            cause.explain()
        ),
    )
}
