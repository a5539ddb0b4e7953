//! The second pass, which reads one table's partitions up to a cut and writes them to its change log in stream order.

use std::collections::VecDeque;

use coldlog_common::error::{Error, Kind, Result};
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
    settings::TableRule,
    source::{
        cursor::{CursorItem, RecordCursor},
        record_size,
    },
    status::{RecordCounts, SkipCause},
};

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
}

/// Returns the table's drop messages within the cut, in stream order.
pub fn drops<'a>(partitions: &'a [PartitionScan], cut: &Cut, table: usize) -> VecDeque<DropMessage<'a>> {
    let of_messages =
        partitions.iter().zip(&cut.taken).filter(|(partition, _)| partition.origin == EventOrigin::Messages);
    let runs =
        of_messages.flat_map(|(partition, taken)| partition.runs.range(..taken).map(move |run| (partition, run)));
    let mut drops: Vec<DropMessage> = runs
        .filter(|(_, run)| matches!(run.kind, RunKind::Message(Some(dropped)) if dropped == table))
        .map(|(partition, run)| (run.event, &partition.extent.id, run.offset))
        .collect();
    drops.sort_by_key(|(event, ..)| event.position());
    drops.into()
}

/// Returns the position of the table's last scanned drop message, even if it is beyond the cut.
pub fn last_drop(partitions: &[PartitionScan], table: usize) -> Option<StreamPosition> {
    let runs = partitions
        .iter()
        .filter(|partition| partition.origin == EventOrigin::Messages)
        .flat_map(|partition| &partition.runs);
    runs.filter(|run| matches!(run.kind, RunKind::Message(Some(dropped)) if dropped == table))
        .map(|run| run.event.position())
        .max()
}

/// Writes the files for one table's part of a cut, without committing them.
pub fn run(
    input: RecordInput,
    partitions: &[PartitionScan],
    cut: &Cut,
    table: usize,
    rule: &TableRule,
    source: Option<(&Postgres, &SourceTable)>,
    log_writer: ChangeLogWriter,
) -> Result<IngestOutput, IngestError> {
    let first = log_writer.logged.sequence;
    let mut drops = drops(partitions, cut, table);
    let has_siblings = partitions
        .iter()
        .any(|partition| partition.origin == EventOrigin::Table(table) && partition.extent.id.number > 0);
    let stream = StreamProperties {
        is_in_order: !input.options.per_table || !has_siblings,
        dropped_at: last_drop(partitions, table),
        may_lack_events: input.options.skip_gaps || input.options.accepts_divergence,
        nullable_defaults: source.map(|(_, source)| {
            source.mirrored_columns(rule).filter(|it| it.has_nullable_default).map(|it| it.name.clone()).collect()
        }),
    };
    let converter = EventConverter::new(log_writer, rule, stream, NestedArrayCheck::new(source));
    let envelopes = Envelopes::new(input.registry);
    let mut ingest = Ingest { input, partitions, converter, envelopes, counts: RecordCounts::default() };
    let cursor = |partition: &PartitionScan, offset: Offset| {
        RecordCursor::new(input.source, partition.extent.clone(), offset, rule.allows_plaintext)
    };
    let table_partitions =
        partitions.iter().enumerate().filter(|(_, partition)| partition.origin == EventOrigin::Table(table));
    let mut readers: Vec<PartitionReader> = table_partitions
        .map(|(at, partition)| PartitionReader {
            at,
            cursor: cursor(partition, partition.start.position.next),
            dedup: partition.start.dedup.clone(),
            end: Offset::ZERO,
            head: None,
        })
        .collect();
    if let Some((reload, is_whole)) = cut.reload.as_ref().and_then(|reload| Some((reload, *reload.tables.get(&table)?)))
    {
        for reader in &mut readers {
            let partition = &partitions[reader.at];
            reader.end = partition.offset_of(
                partition.runs.range(..reload.runs_before_snapshot[reader.at]).take_while(|run| !run.blocks()).count(),
            );
        }
        let earlier = drops.iter().take_while(|(event, ..)| event.sent_ms < reload.snapshot.sent_ms).count();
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
            ConversionError::Other(error) => IngestError::Failed(error),
        };
        readers.iter_mut().try_for_each(|reader| self.advance(reader))?;
        loop {
            if self.input.stopping.is_cancelled() {
                return Err(IngestError::Stopping);
            }
            let heads = readers.iter_mut().filter_map(|reader| Some((merge_key(&reader.head.as_ref()?.0), reader)));
            let next = heads.min_by_key(|(merge_key, _)| *merge_key);
            // A drop message has the LSN at which it ends. The next change can have that same LSN, so the message goes
            // first on a tie.
            if let Some((event, id, offset)) = drops
                .pop_front_if(|(drop, ..)| next.as_ref().is_none_or(|((position, ..), _)| drop.position() <= *position))
            {
                self.converter.truncate(&event).map_err(|refusal| to_ingest_error(id, offset, refusal))?;
                continue;
            }
            let Some((_, reader)) = next else { return Ok(()) };
            if let Some((event, record)) = reader.head.take() {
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
        }
    }

    /// Advances the reader to its next event that is not a duplicate.
    fn advance(&mut self, reader: &mut PartitionReader) -> Result<()> {
        let changed_error = |cursor: &RecordCursor| {
            Error::new(Kind::Unavailable, format!("{} has changed since it was scanned", cursor.extent.id))
        };
        while reader.head.is_none() && reader.cursor.next < reader.end {
            let from = reader.cursor.next;
            match reader.cursor.take(reader.end)? {
                Some(CursorItem::Record(record)) => {
                    self.counts.bytes += record_size(&record);
                    reader.head = self.decode_if_new(reader, &record)?.map(|event| (event, record));
                }
                Some(CursorItem::Missing(cause)) if self.input.options.skip_gaps => {
                    self.skip(&reader.cursor.extent.id, from, reader.cursor.next, cause)
                }
                None if reader.cursor.next >= reader.end => {}
                _ => return Err(changed_error(&reader.cursor)),
            }
        }
        Ok(())
    }

    /// Returns the record's event, or `None` for a tombstone, a logical decoding message or a duplicate. An invalid
    /// record also gives `None` if it was sent before the last loaded Debezium snapshot.
    fn decode_if_new(&mut self, reader: &mut PartitionReader, record: &Record) -> Result<Option<EventMetadata>> {
        let Some(value) = &record.value else { return Ok(None) };
        let mut decode_if_new = || {
            let envelope = self.envelopes.of(&reader.cursor.extent.id.topic, record, Part::Value)?;
            let event = EventMetadata::from_change(&envelope.decode(value)?, record)?;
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
