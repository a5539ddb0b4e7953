//! Applies a table's rule to the records of one commit cycle, and writes each to the table or the dead-letter table
//! unless it is filtered out.

use std::{collections::HashSet, ops::Range};

use coldlog_common::{
    error::{Error, Kind, Result},
    memory_budget::OverBudget,
};
use coldlog_format::kafka::{Offset, PartitionId, records::Record};

use crate::{
    commit_cycle::RecordInput,
    dead_letter::{DeadLetterWriter, REPLACED_STAGE},
    decode::{Decoder, Decoding},
    iceberg::{
        appender::Appender,
        layout,
        progress::{Position, Progress},
        replace,
        table::{SnapshotChange, Table, WrittenFiles},
    },
    plan::rule_checks,
    rows::{RESCUED, Value, evolve, paths, retype::NewTypes, transform, transform::Row},
    settings::{Format, OnError, TableRule},
    source::{record_size, records::header_memory},
    status::{AtStage, BadRecordCauses, Failure, RecordCounts, SkipCause, Stage},
};

/// The writer of one commit cycle's rows and bad records.
pub struct Sink<'a> {
    input: RecordInput<'a>,
    rule: &'a TableRule,
    decoder: Decoder<'a>,
    appender: Appender,
    dead_letters: DeadLetterWriter,
    summary: SinkSummary,
    /// Whether the table has delete files. None until it is first checked.
    has_delete_files: Option<bool>,
    /// A schema id, and the ids of that schema's columns whose type a record cannot change.
    fixed_columns: Option<(i32, HashSet<i32>)>,
    /// If false, a bad record is only counted.
    pub writes_bad_records: bool,
    /// The columns that must be replaced before the next record can be written.
    pub new_types: NewTypes,
    /// The size of the batch that is in memory while its records are written.
    pub batch_bytes: usize,
}

/// The outcome of a commit cycle's records.
pub struct SinkSummary {
    pub counts: RecordCounts,
    pub causes: BadRecordCauses,
    /// One flag for each of the rule's drops, which is true if the drop matched a field.
    pub matched_drops: Vec<bool>,
}

enum AppendOutcome {
    Row {
        is_rescued: bool,
    },
    Filtered,
    /// The record has to wait until the columns in `Sink::new_types` are replaced.
    NeedsNewTypes,
}

/// A partition's position before and after a commit cycle.
pub struct PositionChange<'a> {
    pub id: &'a PartitionId,
    pub from: &'a Option<Position>,
    pub to: &'a Position,
}

/// Creates the decoder for a table's records.
pub fn decoder<'a>(input: RecordInput<'a>, table: &Table, rule: &'a TableRule) -> Decoder<'a> {
    Decoder::new(Decoding {
        format: rule.format,
        registry: input.registry,
        unwraps_envelopes: layout::unwraps_envelopes(table),
        path_through_payload: rule_checks::path_through_payload(rule),
        has_drops: !rule.drops.is_empty(),
        skips_bad_schemas: input.options.skips_bad_schemas,
    })
}

/// Returns the only columns in which text stands for a number or a time, or `None` if it does so in all of them.
pub fn paths_that_parse_text(rule: &TableRule) -> Option<Vec<String>> {
    // In these formats, text meets a column of numbers or times only if a schema has changed the field's type.
    matches!(rule.format, Format::Avro | Format::Protobuf)
        .then(|| rule.declared.iter().map(|declared| declared.path.clone()).collect())
}

/// Decodes a record and applies the rule to it. Returns `None` if the filter leaves it out.
pub fn row<'r>(
    rule: &'r TableRule,
    decoder: &'r Decoder,
    id: &'r PartitionId,
    record: &'r Record,
    spare_bytes: usize,
    dropped: &mut impl FnMut(usize),
) -> Result<Option<Row<'r>>, Failure> {
    let mut decoded = decoder.decode(record, spare_bytes).at(Stage::Decode)?;
    // A Kafka Connect envelope whose keys were reordered is not unwrapped, so apply the drops inside its payload too.
    if !rule.drops.is_empty() && decoder.unwraps_envelopes() && transform::has_envelope_schema(&decoded) {
        paths::visit(&mut decoded, "payload", &mut |(_, payload)| transform::drop_fields(rule, payload, dropped));
    }
    transform::row(rule, id, record, decoded, decoder.is_json(record), dropped).at(Stage::Transform)
}

fn fixed_columns(table: &Table, rule: &TableRule) -> HashSet<i32> {
    let schema = table.metadata().current_schema();
    let declared = rule.declared.iter().filter_map(|declared| schema.field_by_name_case_insensitive(&declared.path));
    let position_columns =
        schema.as_struct().fields().iter().filter(|field| ["kafka_partition", "kafka_offset"].contains(&&*field.name));
    declared.chain(position_columns).map(|field| field.id).chain(replace::structural_columns(table)).collect()
}

impl<'a> Sink<'a> {
    pub fn new(input: RecordInput<'a>, table: Table, rule: &'a TableRule) -> Result<Self> {
        let decoder = decoder(input, &table, rule);
        let dead_letters = DeadLetterWriter::new(&table, rule);
        let mut appender = Appender::new(table)?;
        paths_that_parse_text(rule).into_iter().for_each(|paths| appender.parse_text_only_in(paths));
        Ok(Self {
            input,
            batch_bytes: 0,
            rule,
            decoder,
            dead_letters,
            appender,
            summary: SinkSummary {
                counts: RecordCounts::default(),
                causes: BadRecordCauses::default(),
                matched_drops: vec![false; rule.drops.len()],
            },
            has_delete_files: None,
            fixed_columns: None,
            writes_bad_records: true,
            new_types: NewTypes::default(),
        })
    }

    pub fn table(&self) -> &Table {
        &self.appender.table
    }

    pub fn file_count(&self) -> usize {
        self.appender.file_count()
    }

    /// Continues with this later version of the table and its schema.
    pub fn switch_table(&mut self, table: Table) -> Result<()> {
        self.appender.table = table;
        self.appender.follow_schema()
    }

    /// Writes the records, and calls `on_record` with each one and whether it is bad. If a record needs a column to be
    /// replaced, it sets `new_types` and stops before that record.
    pub fn write_records(
        &mut self,
        id: &PartitionId,
        records: &[Record],
        mut on_record: impl FnMut(&Record, bool) -> Result<()>,
    ) -> Result<(), Failure> {
        self.decoder.begin(&id.topic);
        for (at, record) in records.iter().enumerate() {
            if let Some(fields) = self.decoder.prepare(record).at(Stage::Decode)? {
                let sample = transform::sample(self.rule, fields, &mut |at| self.summary.matched_drops[at] = true);
                self.appender.evolve(self.rule, |draft| _ = draft.absorb_fields(&sample)).at(Stage::Commit)?;
                self.appender.follow_schema().at(Stage::Write)?;
            }
            let mut is_bad = false;
            match self.append(id, record, &records[at + 1..]) {
                Ok(AppendOutcome::Row { is_rescued }) => {
                    self.summary.counts.rows += 1;
                    self.summary.counts.rescued += u64::from(is_rescued);
                }
                Ok(AppendOutcome::Filtered) => self.summary.counts.filtered += 1,
                Ok(AppendOutcome::NeedsNewTypes) => return Ok(()),
                Err(Failure { stage: stage @ (Stage::Decode | Stage::Transform), error })
                    if error.kind == Kind::Invalid && !self.input.must_run_alone_for(&error) =>
                {
                    is_bad = true;
                    self.reject(id, record, stage, error)?
                }
                Err(failure) => return Err(failure),
            }
            self.summary.counts.bytes += record_size(record);
            on_record(record, is_bad).at(Stage::Write)?;
            self.appender.write_if_due().at(Stage::Write)?;
        }
        Ok(())
    }

    /// Appends one record. If it needs a schema change, the change also covers the records in `lookahead`, which saves
    /// commits and rewrites.
    fn append(&mut self, id: &PartitionId, record: &Record, lookahead: &[Record]) -> Result<AppendOutcome, Failure> {
        let rule = self.rule;
        let decoder = &self.decoder;
        let appender = &mut self.appender;
        let spare_bytes = |record: &Record| {
            // A record is a part of its batch, unless it was decompressed from it.
            let held_bytes = self.batch_bytes.max(record_size(record) as usize) + header_memory(record);
            self.input.record_memory().saturating_sub(held_bytes)
        };
        let record_bytes = spare_bytes(record);
        let left_bytes = decoder.memory_left(record, record_bytes).at(Stage::Decode)?;
        appender.limit_row_memory(left_bytes);
        let new_row = row(rule, decoder, id, record, record_bytes, &mut |at| self.summary.matched_drops[at] = true)?;
        let Some(new_row) = new_row else { return Ok(AppendOutcome::Filtered) };
        if !appender.push_rescuing(&new_row).at(Stage::Transform)? {
            return Ok(AppendOutcome::Row { is_rescued: false });
        }
        let later_row = |later| {
            let spare_bytes = spare_bytes(later).min(left_bytes);
            decoder.memory_left(later, spare_bytes).ok()?;
            row(rule, decoder, id, later, spare_bytes, &mut |_| {}).ok()?
        };
        let rows = || lookahead.iter().filter_map(later_row);
        let schema = appender.table.metadata().current_schema();
        if schema.field_by_name(RESCUED).is_none()
            || evolve::would_grow(schema, layout::limits(rule.format), &new_row.fields)
                && layout::draft_for_rows(&appender.table, rule).absorb_fields(&new_row.fields)
        {
            appender.pop();
            let grow = |draft: &mut evolve::SchemaDraft| {
                draft.absorb_fields(&Value::Struct(vec![(RESCUED.into(), Value::text(""))]));
                draft.absorb_fields(&new_row.fields);
                rows().for_each(|row| _ = draft.absorb_fields(&row.fields));
            };
            appender.evolve(rule, grow).at(Stage::Commit)?;
            appender.follow_schema().at(Stage::Write)?;
            if !appender.push_rescuing(&new_row).at(Stage::Transform)? {
                return Ok(AppendOutcome::Row { is_rescued: false });
            }
        }
        let schema = appender.table.metadata().current_schema().clone();
        if schema.field_by_name(RESCUED).is_none() {
            appender.pop();
            let message = format!("the column {RESCUED} cannot be added; remove the partition field of that name");
            return Err(Error::new(Kind::Refused, message)).at(Stage::Transform);
        }
        self.fixed_columns.take_if(|(schema_id, _)| *schema_id != schema.schema_id());
        let (_, fixed) =
            self.fixed_columns.get_or_insert_with(|| (schema.schema_id(), fixed_columns(&appender.table, rule)));
        let limits = layout::limits(rule.format);
        let mut new_types = NewTypes::default();
        new_types.widen_for(schema.as_struct(), &new_row.fields, fixed, limits);
        if !new_types.is_empty() && self.has_delete_files.is_none() {
            self.has_delete_files = Some(replace::has_delete_files(&appender.table).at(Stage::Commit)?);
        }
        if new_types.is_empty() || self.has_delete_files == Some(true) {
            return Ok(AppendOutcome::Row { is_rescued: true });
        }
        appender.pop();
        rows().for_each(|row| new_types.widen_for(schema.as_struct(), &row.fields, fixed, limits));
        self.new_types = new_types;
        Ok(AppendOutcome::NeedsNewTypes)
    }

    /// Counts a bad record and adds it to the dead-letter table. Fails instead if `on_error` is `stop`.
    pub fn reject(&mut self, id: &PartitionId, record: &Record, stage: Stage, error: Error) -> Result<(), Failure> {
        let advice =
            "raise --max-record-memory, and run `coldlog retry` with it if the record is in the dead-letter table";
        let error = if OverBudget::caused(&error) { error.with_advice(advice) } else { error };
        if self.rule.on_error == OnError::Stop {
            return Err(error.context(format_args!("stopped at offset {}", record.offset))).at(stage);
        }
        self.summary.counts.add_error(stage);
        self.summary.counts.bad_records += 1;
        self.summary.causes.add(error.to_string(), 1);
        if !self.writes_bad_records {
            return Ok(());
        }
        self.dead_letters.add(id, record, stage.name(), &error.to_string()).at(Stage::Write)
    }

    /// Logs and counts offsets that are left out of the table, and records them in the dead-letter table.
    pub fn skip(&mut self, id: &PartitionId, offsets: Range<Offset>, cause: SkipCause) -> Result<(), Failure> {
        if offsets.is_empty() {
            return Ok(());
        }
        tracing::warn!(
            "{} leaves out offsets {} to {} of {id}: {}",
            self.appender.table.name,
            offsets.start,
            offsets.end - 1,
            cause.explain()
        );
        self.summary.counts.add_skipped(cause, offsets.end.abs_diff(offsets.start));
        self.dead_letters.add_range(id, offsets, "skipped", cause.explain()).at(Stage::Write)
    }

    /// Records in the dead-letter table that an unclean leader election replaced these offsets.
    pub fn note_replaced(&mut self, id: &PartitionId, offsets: Range<Offset>) -> Result<(), Failure> {
        let cause = "an unclean leader election replaced these records, and the table keeps the lost ones too";
        self.dead_letters.add_range(id, offsets, REPLACED_STAGE, cause).at(Stage::Write)
    }

    /// Returns the written files and the summary, for the caller to commit.
    pub fn finish(self) -> Result<(Table, Vec<WrittenFiles>, DeadLetterWriter, SinkSummary)> {
        let (table, written) = self.appender.finish()?;
        Ok((table, written, self.dead_letters, self.summary))
    }

    /// Commits the written files with the new positions. Returns no summary if another mirror has moved one of these
    /// partitions or replaced a column in the meantime.
    ///
    /// The dead-letter table must already have the files staged by commits up to the sequence number
    /// `appended_through`.
    pub fn commit(
        self,
        moves: &[PositionChange],
        appended_through: i64,
    ) -> Result<(Table, Option<SinkSummary>), Failure> {
        let (mut table, written, dead_letters, summary) = self.finish().at(Stage::Write)?;
        let mut change = SnapshotChange::new(&table);
        let schemas = written.iter().filter(|written| !written.files.is_empty()).map(|written| &written.schema);
        let columns: HashSet<i32> = schemas.flat_map(|schema| schema.field_id_to_fields().keys().copied()).collect();
        written.into_iter().try_for_each(|written| change.add(&table, written)).at(Stage::Write)?;
        let (staged, attached) = dead_letters.stage().at(Stage::Write)?.unzip();
        let advance = |table: &Table, progress: &mut Progress| {
            let is_unmoved = moves.iter().all(|moved| progress.get(moved.id) == *moved.from);
            moves.iter().for_each(|moved| progress.set(moved.id, moved.to.clone()));
            progress.staged_dead_letters.retain(|number, _| *number > appended_through);
            progress
                .staged_dead_letters
                .extend(staged.clone().map(|path| (table.metadata().next_sequence_number(), path)));
            is_unmoved && columns.iter().all(|id| table.metadata().current_schema().field_by_id(*id).is_some())
        };
        let is_published = table.publish(change, attached, advance).at(Stage::Commit)?;
        Ok((table, is_published.then_some(summary)))
    }
}
