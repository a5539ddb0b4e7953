//! The second pass, which reads one table's partitions up to a cut and writes them to its change log in stream order.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, HashMap, VecDeque},
};

use coldlog_common::{
    error::{Context, Error, Kind, Result},
    memory_budget::OverBudget,
};
use coldlog_format::kafka::{Offset, PartitionId, records::Record};

use super::{
    event_converter::{ConversionError, EventConverter, StreamProperties},
    nested_arrays::NestedArrayCheck,
    writer::ChangeLogWriter,
};
use crate::{
    cdc::{
        checkpoint::LogCheckpoint,
        checks::{Postgres, SourceTable},
        dedup::Deduplicator,
        event::{EventMetadata, Op},
        lsn::StreamPosition,
        partition_checkpoint::PartitionCheckpoint,
        scan::{
            cut::Cut,
            partition_scan::{EventOrigin, PartitionScan, RunKind},
        },
    },
    commit_cycle::RecordInput,
    decode::{Envelopes, Part},
    iceberg::table::SnapshotChange,
    record_memory,
    settings::TableRule,
    source::{
        cursor::{CursorItem, RecordCursor},
        record_size,
    },
    status::{RecordCounts, SkipCause},
};

/// The bytes that the readers of one table fetch together, unless each would get less than `MIN_FETCH_BYTES`.
const FETCH_BYTES: usize = 8 << 20;
const MIN_FETCH_BYTES: usize = 16 << 10;
/// The memory that the readers of one table may hold before it counts against the limit for a record.
const READ_AHEAD_BYTES: usize = 48 << 20;

/// The uncommitted result of ingesting one table.
pub struct IngestOutput {
    pub change: SnapshotChange,
    pub logged: LogCheckpoint,
    /// The new checkpoints, by partition index.
    pub positions: Vec<(usize, PartitionCheckpoint)>,
    pub counts: RecordCounts,
}

/// The reason why ingestion stopped before the cut.
pub enum IngestError {
    /// The record at this partition and offset cannot be logged.
    Blocked(PartitionId, Offset, Error),
    Failed(Error),
    /// The mirror is shutting down.
    Stopping,
}

impl From<Error> for IngestError {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

struct PartitionReader<'a> {
    /// The partition's index.
    at: usize,
    cursor: RecordCursor<'a>,
    dedup: Deduplicator,
    end: Offset,
    /// The next event to merge.
    head: Option<(EventMetadata, Record)>,
}

/// A `coldlog.drop` message, which announces that a source table was dropped, with its partition and offset.
type DropMessage<'a> = (EventMetadata, &'a PartitionId, Offset);

struct Ingest<'a> {
    input: RecordInput<'a>,
    partitions: &'a [PartitionScan],
    converter: EventConverter<'a>,
    envelopes: Envelopes<'a>,
    counts: RecordCounts,
    /// The memory that all readers hold.
    held_bytes: usize,
}

/// One table's part of a cut.
#[derive(Default)]
pub struct TableCut<'a> {
    /// The indexes of the table's partitions.
    partitions: Vec<usize>,
    /// The table's drop messages within the cut, in stream order.
    drops: Vec<DropMessage<'a>>,
    /// The position of the table's last scanned drop message, even if it is beyond the cut.
    dropped_at: Option<StreamPosition>,
    /// Whether the cut loads a snapshot of the table and, if so, whether that replaces all of its rows.
    is_whole_snapshot: Option<bool>,
    has_runs: bool,
}

/// Splits a cut by the index of each table that it changes.
pub fn by_table<'a>(partitions: &'a [PartitionScan], cut: &Cut) -> HashMap<usize, TableCut<'a>> {
    let mut tables = HashMap::<usize, TableCut>::new();
    for (at, (partition, taken)) in partitions.iter().zip(&cut.taken).enumerate() {
        match partition.origin {
            EventOrigin::Table(table) => {
                let table = tables.entry(table).or_default();
                table.partitions.push(at);
                table.has_runs |= *taken > 0;
            }
            EventOrigin::Messages => {
                for run in partition.runs.range(..taken) {
                    if let RunKind::Message(Some(table)) = run.kind {
                        tables.entry(table).or_default().drops.push((run.event, &partition.extent.id, run.offset));
                    }
                }
            }
            _ => {}
        }
    }
    for (table, is_whole) in cut.reload.iter().flat_map(|reload| &reload.tables) {
        tables.entry(*table).or_default().is_whole_snapshot = Some(*is_whole);
    }
    let last_drops = last_drops(partitions);
    tables.retain(|_, table| table.has_runs || table.is_whole_snapshot.is_some() || !table.drops.is_empty());
    for (at, table) in &mut tables {
        table.drops.sort_by_key(|(event, ..)| event.position());
        table.dropped_at = last_drops.get(at).copied();
    }
    tables
}

/// Returns the position of the last scanned drop message for the index of each table that has one.
pub fn last_drops(partitions: &[PartitionScan]) -> HashMap<usize, StreamPosition> {
    let mut last = HashMap::<usize, StreamPosition>::new();
    let of_messages = partitions.iter().filter(|partition| partition.origin == EventOrigin::Messages);
    for run in of_messages.flat_map(|partition| &partition.runs) {
        if let RunKind::Message(Some(table)) = run.kind {
            let position = last.entry(table).or_insert(run.event.position());
            *position = run.event.position().max(*position);
        }
    }
    last
}

/// Writes the files for one table's part of a cut, without committing them.
pub fn run(
    input: RecordInput,
    partitions: &[PartitionScan],
    cut: &Cut,
    table: TableCut,
    rule: &TableRule,
    source: Option<(&Postgres, &SourceTable)>,
    log_writer: ChangeLogWriter,
) -> Result<IngestOutput, IngestError> {
    let first = log_writer.logged.sequence;
    let mut drops = VecDeque::from(table.drops);
    let has_siblings = table.partitions.iter().any(|at| partitions[*at].extent.id.number > 0);
    let stream = StreamProperties {
        is_in_order: !input.options.per_table || !has_siblings,
        dropped_at: table.dropped_at,
        may_lack_events: input.options.skip_gaps || input.options.accepts_divergence,
        nullable_defaults: source.map(|(_, source)| {
            source.mirrored_columns(rule).filter(|it| it.has_nullable_default).map(|it| it.name.clone()).collect()
        }),
    };
    let converter = EventConverter::new(log_writer, rule, stream, NestedArrayCheck::new(source));
    let envelopes = Envelopes::new(input.registry);
    let mut ingest = Ingest { input, partitions, converter, envelopes, counts: RecordCounts::default(), held_bytes: 0 };
    let fetch_bytes = (FETCH_BYTES / table.partitions.len().max(1)).max(MIN_FETCH_BYTES);
    let cursor = |partition: &PartitionScan, offset: Offset| {
        let mut cursor = RecordCursor::new(
            input.source,
            partition.extent.clone(),
            offset,
            rule.allows_plaintext,
            input.read_limits(),
        );
        cursor.fetch_bytes = cursor.fetch_bytes.min(fetch_bytes);
        cursor
    };
    let table_partitions = table.partitions.iter().map(|at| (*at, &partitions[*at]));
    let mut readers: Vec<PartitionReader> = table_partitions
        .map(|(at, partition)| PartitionReader {
            at,
            cursor: cursor(partition, partition.start.position.next),
            dedup: partition.start.dedup.clone(),
            end: Offset::ZERO,
            head: None,
        })
        .collect();
    if let Some((reload, is_whole)) = cut.reload.as_ref().zip(table.is_whole_snapshot) {
        for reader in &mut readers {
            let partition = &partitions[reader.at];
            reader.end = partition.offset_of(
                partition.runs.range(..reload.runs_before_snapshot[reader.at]).take_while(|run| !run.blocks()).count(),
            );
        }
        let earlier = drops.iter().take_while(|(event, ..)| reload.start.is_after(event)).count();
        ingest.merge(&mut readers, drops.drain(..earlier).collect())?;
        for reader in &mut readers {
            let partition = &partitions[reader.at];
            let split = partitions[reader.at].offset_of(reload.runs_before_snapshot[reader.at]);
            if split > reader.end {
                ingest.skip(&partition.extent.id, reader.end, split, SkipCause::Snapshot);
                reader.cursor = cursor(partition, split);
            }
            if !reload.snapshot.is_ahead_of_stream {
                reader.dedup.reset_if_lsn_went_back(&reload.snapshot);
            }
        }
        let topic = readers.first().map_or("a table", |reader| partitions[reader.at].extent.id.topic.as_str());
        if !is_whole {
            tracing::warn!("a snapshot of {} is incomplete or late, so it removes no rows", topic);
        }
        let has_rows = |reader: &PartitionReader| cut.taken[reader.at] > reload.runs_before_snapshot[reader.at];
        if !readers.iter().any(has_rows) && !ingest.converter.log_writer.logged.is_empty() {
            tracing::warn!("a snapshot has no rows for {}, so its table is emptied", topic);
        }
        ingest.converter.load(reload.snapshot, is_whole)?;
    }
    readers.iter_mut().for_each(|reader| reader.end = partitions[reader.at].offset_of(cut.taken[reader.at]));
    ingest.merge(&mut readers, drops)?;
    let (change, logged) = ingest.converter.log_writer.finish()?;
    let positions =
        readers.into_iter().map(|reader| (reader.at, PartitionCheckpoint::new(reader.end, reader.dedup))).collect();
    let counts = RecordCounts { rows: logged.sequence.abs_diff(first), ..ingest.counts };
    Ok(IngestOutput { change, logged, positions, counts })
}

/// Returns the sort key for merging partitions. Snapshot rows come first, and a key change's delete precedes its
/// create.
fn merge_key(event: &EventMetadata) -> (StreamPosition, Option<i64>, bool) {
    (
        if matches!(event.op, Op::Snapshot(_)) { StreamPosition::MIN } else { event.position() },
        event.order,
        event.op != Op::Delete,
    )
}

impl Ingest<'_> {
    /// Merges the partitions into the change log, and flushes the last batch so that every row is validated.
    fn merge(&mut self, readers: &mut [PartitionReader], drops: VecDeque<DropMessage>) -> Result<(), IngestError> {
        let merged = self.take_in_order(readers, drops).and_then(|()| Ok(self.converter.log_writer.write()?));
        match (merged, self.converter.log_writer.refused) {
            (Err(IngestError::Failed(error)), Some(record)) => {
                Err(IngestError::Blocked(self.partitions[record.partition].extent.id.clone(), record.offset, error))
            }
            (merged, _) => merged,
        }
    }

    fn take_in_order(
        &mut self,
        readers: &mut [PartitionReader],
        mut drops: VecDeque<DropMessage>,
    ) -> Result<(), IngestError> {
        let to_ingest_error = |id: &PartitionId, offset: Offset, refusal| match refusal {
            ConversionError::Event(error) => IngestError::Blocked(id.clone(), offset, error),
            ConversionError::Other(error) if OverBudget::caused(&error) => {
                IngestError::Failed(error.context(format_args!("{id}: stopped at offset {offset}")))
            }
            ConversionError::Other(error) => IngestError::Failed(error),
        };
        readers.iter_mut().try_for_each(|reader| self.advance(reader))?;
        let head_of =
            |(at, reader): (usize, &PartitionReader)| Some(Reverse((merge_key(&reader.head.as_ref()?.0), at)));
        let mut heads: BinaryHeap<_> = readers.iter().enumerate().filter_map(head_of).collect();
        loop {
            if self.input.stopping.is_cancelled() {
                return Err(IngestError::Stopping);
            }
            let next = heads.peek();
            // A drop message has the LSN at which it ends. The next change can have that same LSN, so the message goes
            // first on a tie.
            if let Some((event, id, offset)) = drops
                .pop_front_if(|(drop, ..)| next.is_none_or(|Reverse(((position, ..), _))| drop.position() <= *position))
            {
                self.converter.truncate(&event).map_err(|refusal| to_ingest_error(id, offset, refusal))?;
                continue;
            }
            let Some(Reverse((_, at))) = heads.pop() else { return Ok(()) };
            let reader = &mut readers[at];
            if let Some((event, record)) = reader.head.take() {
                self.converter.log_writer.spare_bytes = self.spare_bytes(&record);
                let taken = self.converter.convert(
                    &event,
                    reader.at,
                    &reader.cursor.extent.id.topic,
                    &record,
                    &mut self.envelopes,
                );
                taken.map_err(|refusal| to_ingest_error(&reader.cursor.extent.id, record.offset, refusal))?;
            }
            self.advance(reader)?;
            heads.extend(head_of((at, reader)));
        }
    }

    /// Returns the memory that the readers leave for decoding and writing one of their records.
    fn spare_bytes(&self, record: &Record) -> usize {
        let held_bytes = self.held_bytes.saturating_sub(READ_AHEAD_BYTES).max(record_size(record) as usize);
        self.input.record_memory().saturating_sub(held_bytes)
    }

    /// Advances the reader to its next event that is not a duplicate.
    fn advance(&mut self, reader: &mut PartitionReader) -> Result<()> {
        let changed_error = |cursor: &RecordCursor| {
            Error::new(Kind::Unavailable, format!("{} has changed since it was scanned", cursor.extent.id))
        };
        while reader.head.is_none() && reader.cursor.next < reader.end {
            let from = reader.cursor.next;
            let other_bytes = self.held_bytes - reader.cursor.held_bytes();
            let limit = self.input.record_memory().checked_sub(other_bytes.saturating_sub(READ_AHEAD_BYTES));
            reader.cursor.limits.record_bytes = limit
                .ok_or_else(|| record_memory::exceeded("merging its topic's partitions"))
                .context(&reader.cursor.extent.id)?;
            let item = reader.cursor.take(reader.end).context(&reader.cursor.extent.id)?;
            self.held_bytes = other_bytes + reader.cursor.held_bytes();
            match item {
                Some(CursorItem::Record(record)) => {
                    self.counts.bytes += record_size(&record);
                    reader.head = self
                        .decode_if_new(reader, &record)
                        .context(&reader.cursor.extent.id)?
                        .map(|event| (event, record));
                }
                Some(CursorItem::Missing(cause)) if self.input.options.skip_gaps => {
                    self.skip(&reader.cursor.extent.id, from, reader.cursor.next, cause)
                }
                None if reader.cursor.next >= reader.end => {}
                _ => return Err(changed_error(&reader.cursor)),
            }
        }
        if reader.head.is_none() {
            self.held_bytes -= reader.cursor.held_bytes();
            reader.cursor.release();
        }
        Ok(())
    }

    /// Returns the record's event, or `None` for a tombstone, a logical decoding message or a duplicate. An invalid
    /// record also gives `None` if it was sent before the last loaded Debezium snapshot.
    fn decode_if_new(&mut self, reader: &mut PartitionReader, record: &Record) -> Result<Option<EventMetadata>> {
        let Some(value) = &record.value else { return Ok(None) };
        let spare_bytes = self.spare_bytes(record);
        let mut decode_if_new = || {
            let envelope = self.envelopes.of(&reader.cursor.extent.id.topic, record, Part::Value)?;
            let event = EventMetadata::from_change(&envelope.decode_within(value, spare_bytes)?, record)?;
            Ok((event.op != Op::Message && reader.dedup.admit(&event)?).then_some(event))
        };
        let is_obsolete =
            self.converter.log_writer.logged.snapshot.is_some_and(|snapshot| record.timestamp < snapshot.sent_ms);
        decode_if_new()
            .or_else(|error: Error| if error.kind == Kind::Invalid && is_obsolete { Ok(None) } else { Err(error) })
    }

    fn skip(&mut self, id: &PartitionId, from: Offset, until: Offset, cause: SkipCause) {
        tracing::warn!("the change log leaves out offsets {from} to {} of {id}: {}", until - 1, cause.explain());
        self.counts.add_skipped(cause, until.abs_diff(from));
    }
}
