//! Reads records again, and writes their rows to uncommitted files.

use std::{collections::HashMap, ops::Range};

use coldlog_common::{
    error::{Kind, Result, bail},
    memory_budget::OverBudget,
};
use coldlog_core::read::Batch;
use coldlog_format::kafka::{Offset, PartitionId, Topic, Uuid, records::Record};
use iceberg::spec::ManifestContentType;
use roaring::RoaringTreemap;

use super::record_index::RecordIndex;
use crate::{
    blocking_pool::block_on,
    commit_cycle::RecordInput,
    dead_letter::{bad_records, bad_records::OffsetRanges},
    fingerprint::Fingerprinter,
    iceberg::{
        edits::Edits,
        identity,
        identity::{IDENTITY_COLUMNS, Identities, Identity},
        progress::{Position, Progress},
        replace,
        table::{StoredFile, Table, WrittenFiles},
    },
    settings::TableRule,
    source::{
        PartitionExtent, ReadResult, fetch_size, record_size,
        records::{Chunk, Chunker},
        throttle,
    },
    topic::sink::{Sink, SinkSummary},
};

/// Reads one table's records again, and indexes each record that it reads.
pub struct RecordReader<'a> {
    input: RecordInput<'a>,
    rule: &'a TableRule,
    sink: Sink<'a>,
    index: RecordIndex,
    /// The id of the first topic that was read, for each name and partition.
    first_ids: HashMap<(Topic, i32), Uuid>,
    /// The mirrored offsets. An offset is in one range for each record that the mirror may have read there.
    mirrored_offsets: OffsetRanges,
    /// The offsets that may also have a row of a record which an earlier command recovered from the dead-letter table.
    recovered_offsets: Option<[Offset; 2]>,
    fingerprinter: Fingerprinter<'a>,
}

/// The files and the index that reading the records produced.
pub struct ReprocessedFiles {
    pub table: Table,
    pub index: RecordIndex,
    pub rows: Vec<WrittenFiles>,
    /// The rows for the dead-letter table.
    pub bad_records: Vec<WrittenFiles>,
    pub summary: SinkSummary,
}

/// Returns the first wanted offset at or after `offset`. Without a set, every offset is wanted.
fn next_wanted(wanted: Option<&RoaringTreemap>, offset: Offset) -> Option<Offset> {
    let Some(mut later) = wanted.map(RoaringTreemap::iter) else { return Some(offset) };
    later.advance_to(offset.0 as u64);
    later.next().and_then(|offset| offset.try_into().ok()).map(Offset)
}

impl<'a> RecordReader<'a> {
    pub fn new(
        input: RecordInput<'a>,
        table: Table,
        rule: &'a TableRule,
        mirrored_offsets: OffsetRanges,
    ) -> Result<Self> {
        let fingerprinter = Fingerprinter::new(input, &table, rule)?;
        let index = RecordIndex::new(&table.lakehouse)?;
        Ok(Self {
            input,
            rule,
            recovered_offsets: Edits::of(&table).recovered_offsets,
            sink: Sink::new(input, table, rule)?,
            index,
            first_ids: HashMap::new(),
            mirrored_offsets,
            fingerprinter,
        })
    }

    /// Reads the `wanted` records that are already mirrored, as far as the archive or the brokers still have them.
    pub fn read_source(
        &mut self,
        extent: &PartitionExtent,
        position: &Position,
        wanted: Option<&RoaringTreemap>,
    ) -> Result<()> {
        let source = self.input.source;
        source.check_plaintext(&extent.id.topic, self.rule.allows_plaintext)?;
        let mut reading = extent.clone();
        for range in position.mirrored_ranges() {
            let mut from = range.start;
            while let Some(offset) = next_wanted(wanted, from).filter(|offset| *offset < range.end) {
                from = match block_on(source.read(
                    &mut reading,
                    offset,
                    fetch_size(self.input.read_limits()),
                    self.rule.allows_plaintext,
                ))? {
                    ReadResult::Batches { batches, next } => {
                        self.take_batches(&extent.id, batches, offset..next.min(range.end), wanted)?;
                        next
                    }
                    ReadResult::Missing { until, .. } => until,
                    ReadResult::Nothing => break,
                };
            }
        }
        // If the log has diverged from the table, the rows just written may be of the replacement records. The mirror
        // would later add those records a second time.
        match block_on(source.divergence(&reading.resuming_at(position)))? {
            Some(offset) if offset < position.next => bail!(
                Refused,
                "an unclean leader election replaced the table's records from offset {offset} on; run `coldlog mirror` \
                 first, and follow its advice"
            ),
            _ => Ok(()),
        }
    }

    fn take_batches(
        &mut self,
        id: &PartitionId,
        batches: Vec<Batch>,
        offsets: Range<Offset>,
        wanted: Option<&RoaringTreemap>,
    ) -> Result<()> {
        let policy = self.input.source.mirror_policy(&id.topic);
        let input = self.input;
        let has_earlier_topic =
            *self.first_ids.entry((id.topic.clone(), id.number)).or_insert(id.topic_id) != id.topic_id;
        let mut take = |Chunk { records: mut chunk, amount, batch_bytes }| {
            self.input.throttle.admit(id, &policy, amount, &|| self.input.stopping.is_cancelled());
            // A restored topic repeats the records of the earlier topic of its name. Each such record gets only one
            // row.
            if has_earlier_topic {
                for record in std::mem::take(&mut chunk) {
                    if !self.index.add_if_copy(id, &record)? {
                        chunk.push(record);
                    }
                }
            }
            self.sink.batch_bytes = batch_bytes;
            self.take(id, &chunk, true)
        };
        let is_wanted = |offset: Offset| wanted.is_none_or(|wanted| wanted.contains(offset.0 as u64));
        let mut chunker = Chunker::new(offsets, throttle::chunk_limit(&policy), input.record_memory());
        for batch in batches {
            let offset = batch.header.base_offset;
            match chunker.add_batch(&mut input.source.unpack(batch, input.read_limits()), is_wanted, &mut take)? {
                // Going on would delete the batch's dead-letter row, although some of its records were not read.
                Some(error) if OverBudget::caused(&error) => {
                    let error = error.context(format_args!("{id}: the batch at offset {offset}"));
                    return Err(error.with_advice("raise --max-record-memory"));
                }
                Some(error) if error.kind != Kind::Invalid => return Err(error),
                // The records of a corrupt batch are not read again, so their rows stay as they are in both tables.
                _ => {}
            }
        }
        take(chunker.take_chunk())
    }

    /// Reprocesses the bad records that the source no longer has, from their dead-letter rows. Returns the number that
    /// could not be reprocessed.
    pub fn read_dead_letters(
        &mut self,
        dead_letter_table: &Table,
        topics: &[Topic],
        progress: &Progress,
    ) -> Result<u64> {
        let mut missing = 0;
        // Such a row is its record's only copy, so it stays while the record is bad.
        self.sink.writes_bad_records = false;

        self.index.is_recovering = true;
        bad_records::for_each(dead_letter_table, true, |bad| {
            if !self.index.find(&bad.identity)?.is_empty() {
                return Ok(());
            }
            // A dead-letter table outlives a dropped table, and the new table's mirror may not have read this record
            // yet.
            let Identity { topic, partition, offset, .. } = bad.identity;
            let topic =
                topics.iter().find(|it| it.as_str() == topic && progress.has_mirrored(topic, partition, offset));
            let Some((topic, record)) = topic.cloned().zip(bad.record()?) else {
                missing += 1;
                return Ok(());
            };
            // The row's page and its Arrow array stay in memory beside the record.
            self.sink.batch_bytes = 3 * record_size(&record) as usize;
            self.take(&PartitionId { topic, topic_id: Uuid::ZERO, number: partition }, &[record], false)
        })?;
        Ok(missing)
    }

    /// Indexes the rows whose timestamp and key show that their records were not read again, as in a recreated topic.
    /// Pass the table as it was when its progress was read, since `mirrored_offsets` does not cover later rows.
    pub fn index_unread_records(&mut self, table: &Table) -> Result<()> {
        // Another engine may have changed a row's timestamp or key.
        if !self.index.has_fingerprints || Edits::of(table).require_none().is_err() {
            return Ok(());
        }
        let columns = table.arrow_schema_of(IDENTITY_COLUMNS.into_iter())?;
        for manifest_file in table.current_manifests()?.iter().filter(|it| it.content == ManifestContentType::Data) {
            for file in table.live_files(manifest_file)? {
                if self.index.has_any(identity::offset_bounds(table, &file)) {
                    StoredFile::of(&file).read(table, &columns, |_, rows| {
                        Identities::all(&rows)?.iter().try_for_each(|(_, row)| self.index.add_if_unread(row))
                    })?;
                }
            }
        }
        Ok(())
    }

    /// Writes the records' rows, and replaces columns whenever a record needs another type.
    fn take(&mut self, id: &PartitionId, mut records: &[Record], indexes_bad_records: bool) -> Result<()> {
        let spare_bytes = self.input.record_memory().saturating_sub(self.sink.batch_bytes);
        loop {
            if self.input.stopping.is_cancelled() {
                bail!(Deferred, "the command was stopped before the new rows were committed");
            }
            let mut taken = 0;
            let mirrored = self.mirrored_offsets.get(&(id.topic.clone(), id.number));
            let index = |record: &Record, is_bad: bool| {
                taken += 1;
                if is_bad && !indexes_bad_records {
                    return Ok(());
                }
                let offset_uses = mirrored.into_iter().flatten().filter(|range| range.contains(&record.offset)).count();
                let may_be_recovered =
                    self.recovered_offsets.is_some_and(|[low, high]| (low..=high).contains(&record.offset));
                let offset_uses = offset_uses + usize::from(may_be_recovered);
                let fingerprint =
                    if offset_uses > 1 { self.fingerprinter.of_record(id, record, spare_bytes)? } else { None };
                self.index.add(id, record, is_bad, fingerprint, offset_uses as i64)
            };
            self.sink.write_records(id, records, index).map_err(|failure| failure.error)?;
            records = &records[taken..];
            let new_types = std::mem::take(&mut self.sink.new_types);
            if new_types.is_empty() {
                return Ok(());
            }
            let mut table = self.sink.table().clone().with_row_memory(spare_bytes);
            match replace::replace_columns(&mut table, self.rule, &new_types) {
                // Another writer has changed the table, and may have made the same change.
                Err(error) if error.kind == Kind::Conflict && has_changed(&mut table, self.sink.table())? => {}
                replaced => replaced?,
            }
            self.sink.switch_table(table.with_row_memory(self.input.record_memory()))?;
        }
    }

    pub fn finish(self) -> Result<ReprocessedFiles> {
        let (table, rows, dead_letters, summary) = self.sink.finish()?;
        let bad_records = dead_letters.finish()?.map(|(_, written)| written).unwrap_or_default();
        Ok(ReprocessedFiles { table, index: self.index, rows, bad_records, summary })
    }
}

fn has_changed(table: &mut Table, before: &Table) -> Result<bool> {
    table.reload()?;
    Ok(table.metadata().current_schema_id() != before.metadata().current_schema_id())
}
