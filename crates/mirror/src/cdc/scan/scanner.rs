//! The first of two passes over a partition, which groups events into runs and keeps no row data.

use std::collections::{BTreeMap, HashMap};

use coldlog_common::{
    error::{Error, Kind, Result},
    memory_budget::OverBudget,
};
use coldlog_format::kafka::{Offset, PartitionId, records::Record};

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

const CHUNK_BYTES: u64 = 64 << 20;
/// The name under which a transaction's END event counts logical decoding messages. It is part of a Java class name.
const MESSAGES_COUNTED_AS: &str = "LogicalDecodingMessage";

/// The errors of the records that could not be logged, by partition and offset.
pub type BlockedOffsets = HashMap<PartitionId, BTreeMap<Offset, Error>>;

/// Reads partitions and adds their events to each `PartitionScan`.
pub struct Scanner<'a> {
    planner: &'a Planner,
    input: RecordInput<'a>,
    database: &'a Database,
    blocked: &'a BlockedOffsets,
    envelopes: Envelopes<'a>,
    /// A cache of origins by the table name in END events. The value is `None` for a table that is not mirrored.
    origins: HashMap<String, Option<EventOrigin>>,
}

/// The options for scanning one partition.
pub struct PartitionScanOptions {
    /// The last loaded snapshot of the partition's table or database.
    pub loaded: Option<SourceSnapshot>,
    /// The limit on buffered runs.
    pub max_runs: usize,
    /// True to keep scanning for snapshots after the partition is full.
    pub scans_past_limit: bool,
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

    /// Scans up to about `CHUNK_BYTES` of a partition. Returns true if there is more to scan.
    pub fn scan_chunk(
        &mut self,
        partition: &mut PartitionScan,
        scan_options: &PartitionScanOptions,
        should_stop: &dyn Fn() -> bool,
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
        let mut cursor = RecordCursor::new(
            source,
            partition.extent.clone(),
            partition.next,
            allows_plaintext,
            self.input.read_limits(),
        );
        let limit = throttle::chunk_limit(&policy);
        let mut unthrottled = Amount::default();
        let mut bytes = 0;
        while scan_options.scans_past_limit || !partition.is_full(scan_options.max_runs) {
            let Some(item) = cursor.take(end)? else {
                if cursor.next > partition.next && partition.origin != EventOrigin::Transactions {
                    partition.skip_to(cursor.next);
                }
                partition.next = cursor.next;
                partition.is_at_end = true;
                break;
            };
            match item {
                CursorItem::Record(record) => {
                    unthrottled.add_record(record_size(&record));
                    self.scan_record(partition, scan_options, &record)?;
                }
                CursorItem::Missing(_) if !is_table => {
                    partition.mark_gap_suspect();
                    partition.skip_to(cursor.next);
                }
                CursorItem::Missing(_) if self.input.options.skip_gaps => partition.skip_to(cursor.next),
                CursorItem::Missing(cause) => {
                    partition.mark_gap_suspect();
                    partition.add(
                        RunKind::Blocked(Some(missing_offsets(partition.next, cursor.next, cause))),
                        partition.last,
                        cursor.next,
                        scan_options.max_runs,
                    );
                }
                CursorItem::Corrupt(error) => {
                    partition.mark_gap_suspect();
                    partition.add(
                        RunKind::Blocked(Some(stopped_at(partition.next, error))),
                        partition.last,
                        cursor.next,
                        scan_options.max_runs,
                    );
                }
            }
            partition.next = cursor.next;
            if unthrottled.reaches(limit) {
                bytes += unthrottled.bytes;
                let is_admitted =
                    self.input.throttle.admit(&id, &policy, std::mem::take(&mut unthrottled), should_stop);
                if !is_admitted || should_stop() || bytes >= CHUNK_BYTES {
                    partition.extent.read_epochs = cursor.extent.read_epochs;
                    return Ok(true);
                }
            }
        }
        partition.extent.read_epochs = cursor.extent.read_epochs;
        self.input.throttle.admit(&id, &policy, unthrottled, should_stop);
        Ok(false)
    }

    /// Adds a record to the partition's runs. An invalid record blocks the partition unless it can be skipped.
    fn scan_record(
        &mut self,
        partition: &mut PartitionScan,
        scan_options: &PartitionScanOptions,
        record: &Record,
    ) -> Result<()> {
        let end = record.offset + 1;
        let mut decoded = None;
        let error = match self.classify(partition, scan_options, record, &mut decoded) {
            Err(error) if OverBudget::caused(&error) => return Err(stopped_at(record.offset, error)),
            Err(error) if error.kind != Kind::Invalid => return Err(error),
            Ok(_) if decoded.is_some_and(|event| event.op == Op::Begin) => return Ok(()),
            Ok(Some(kind)) => {
                // A key change needs runs of its own only with --per-table, because a cut that ends at a transaction
                // boundary never splits it.
                let is_key_change = partition.last.is_key_change && self.database.meta.is_none();
                partition.add(kind, EventMetadata { is_key_change, ..partition.last }, end, scan_options.max_runs);
                return Ok(());
            }
            Ok(None) => {
                partition.skip_to(end);
                return Ok(());
            }
            Err(error) => error,
        };
        let is_table = matches!(partition.origin, EventOrigin::Table(_));
        let is_loaded = scan_options.loaded.zip(decoded).is_some_and(|(loaded, row)| loaded.contains(&row));
        let is_obsolete = !is_loaded && scan_options.loaded.is_some_and(|loaded| record.timestamp < loaded.sent_ms);
        if is_obsolete || !is_table && self.input.options.skip_gaps {
            partition.skip_to(end);
            return Ok(());
        }
        if decoded.is_none_or(|event| matches!(event.op, Op::Snapshot(_))) {
            partition.mark_suspect(record.timestamp..=record.timestamp);
        }
        // Register the bad row's snapshot, so that the snapshot does not appear to start after that row.
        if let Some(row) = decoded.filter(|row| matches!(row.op, Op::Snapshot(_)) && !is_loaded) {
            partition.add(RunKind::Rows(Vec::new()), row, record.offset, scan_options.max_runs);
        }
        let error = match decoded {
            _ if !is_table => Error::new(error.kind, format!("{error}; pass --skip-gaps to skip the record")),
            None => error.with_advice("take a blocking snapshot of the table to get past the record"),
            Some(_) => error,
        };
        let event = EventMetadata { sent_ms: record.timestamp, ..partition.last };
        partition.add(RunKind::Blocked(Some(stopped_at(record.offset, error))), event, end, scan_options.max_runs);
        Ok(())
    }

    /// Returns the kind of run that a record belongs to, or `None` if it holds no new event. Sets `decoded` once the
    /// event is parsed, even if an error follows.
    fn classify(
        &mut self,
        partition: &mut PartitionScan,
        scan_options: &PartitionScanOptions,
        record: &Record,
        decoded: &mut Option<EventMetadata>,
    ) -> Result<Option<RunKind>> {
        let Some(value) = &record.value else { return Ok(None) };
        let envelope = self.envelopes.of(&partition.extent.id.topic, record, Part::Value)?;
        let fields = envelope.decode_within(value, self.input.record_memory().saturating_sub(value.len()))?;
        let event = *decoded.insert(match partition.origin {
            EventOrigin::Transactions => EventMetadata::from_transaction_boundary(&fields, record.timestamp)?,
            _ => EventMetadata::from_change(&fields, record)?,
        });
        partition.observe(event);
        if let Some(error) = self.blocked.get(&partition.extent.id).and_then(|blocked| blocked.get(&record.offset)) {
            return Err(error.clone());
        }
        let is_superseded = scan_options.loaded.is_some_and(|loaded| loaded.supersedes(&event));
        let kind = match (&partition.origin, event.op) {
            (_, Op::Begin) => {
                partition.last_begun_txid = event.txid;
                return Ok(None);
            }
            (EventOrigin::Transactions | EventOrigin::Messages, _) if is_superseded => return Ok(None),
            (_, Op::End) => RunKind::End(self.counts(&fields)),
            (EventOrigin::Messages, Op::Message) if event.txid.is_some() => {
                let topic = event::dropped_table(&fields).and_then(|name| self.database.topic(&name));
                RunKind::Message(self.database.tables.iter().position(|table| Some(&table.topic) == topic.as_ref()))
            }
            (EventOrigin::Messages, _) | (_, Op::Message) => return Ok(None),
            (_, Op::Snapshot(_))
                if is_superseded || scan_options.loaded.is_some_and(|loaded| loaded.contains(&event)) =>
            {
                RunKind::Skippable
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

    /// Returns the event counts of an END event by origin, without the tables that are not mirrored.
    fn counts(&mut self, fields: &Fields) -> Vec<(EventOrigin, u64)> {
        let planner = self.planner;
        let database = self.database;
        let origin = |name: &str| {
            let topic = database.topic(name)?;
            match database.tables.iter().position(|table| table.topic == topic) {
                Some(at) => Some(EventOrigin::Table(at)),
                None => (name.matches('.').count() == 1 && planner.captures(&topic))
                    .then(|| EventOrigin::Undiscovered(topic.into())),
            }
        };
        let counts = event::event_counts(fields).filter_map(|(name, count)| {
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
            match summed.iter_mut().find(|(existing, _)| *existing == origin) {
                Some((_, sum)) => *sum = sum.saturating_add(count),
                None => summed.push((origin, count)),
            }
        }
        summed
    }
}

fn stopped_at(offset: Offset, error: Error) -> Error {
    error.context(format_args!("stopped at offset {offset}"))
}

fn missing_offsets(from: Offset, until: Offset, cause: SkipCause) -> Error {
    Error::new(
        Kind::Refused,
        format!(
            "offsets {from} to {} are missing, as {}; take a blocking snapshot of the table, or pass --skip-gaps",
            until - 1,
            cause.explain()
        ),
    )
}
