//! Applies a change log to its current-state table.
//!
//! Each changed key gets one new row, and a position delete for its old row. The cost depends on the number of changes,
//! not on the table's size.

pub mod key_encoder;
pub mod key_index;
pub mod row_numbering;

use arrow_array::{BooleanArray, cast::AsArray, types::Int64Type};
use arrow_buffer::BooleanBufferBuilder;
use arrow_select::filter::filter_record_batch;
use coldlog_common::{
    error::{Result, bail},
    runtime,
};
use iceberg::spec::Struct;
use tokio_util::sync::CancellationToken;

use self::{
    key_encoder::KeyEncoder,
    key_index::{KeyStore, check_row_count},
    row_numbering::RowNumbering,
};
use super::{
    checkpoint::StateCheckpoint,
    table_pair::{TablePair, log_files},
};
use crate::{
    iceberg::{
        progress::Progress,
        table::{DataWriter, DeleteWriter, SnapshotChange, StoredFile, TableContents},
    },
    library_errors::arrow_error,
};

impl TablePair {
    /// Returns the number of changes that are logged but not applied.
    pub fn unapplied(&self) -> Result<u64> {
        Ok(self.logged()?.sequence.abs_diff(self.applied()?.sequence))
    }

    /// Writes the files that apply the pending changes, and updates the key index in the open transaction of `keys`.
    /// The caller must commit that SQLite transaction only if the returned change is committed to Iceberg.
    pub fn apply(&mut self, keys: &KeyStore, stopping: &CancellationToken) -> Result<(SnapshotChange, Progress)> {
        let logged = self.logged()?;
        let applied = self.applied()?;
        let mut change = SnapshotChange::new(&self.state);
        self.new_state_schema()?.map_or(Ok(()), |schema| change.set_schema(&self.state, schema))?;
        let Self { log, state, pending, .. } = self;
        let from = applied.sequence.max(logged.truncated_sequence);
        let until = logged.sequence;
        let log_schema = log.metadata().current_schema();
        let index =
            KeyEncoder::of(&logged.source_schema, log_schema)?.map(|key| keys.index(&state.name, key)).transpose()?;
        let mut survives = BooleanBufferBuilder::new(0);
        let mut first_row_number = 0;
        survives.append_n(until.abs_diff(from) as usize, index.is_none());
        if let Some(index) = &index {
            index.catch_up(pending, (log, log_schema), (from, until), |after| log_files(log, &applied, after))?;
            index.each_surviving_sequence(|sequence| survives.set_bit((sequence - from - 1) as usize, true))?;
        }
        if logged.truncated_sequence > applied.sequence {
            let manifests = state.current_manifests()?;
            change.replace(state, &manifests.iter().collect::<Vec<_>>(), &|_| true)?;
            change.is_overwrite = !manifests.is_empty();
            index.iter().try_for_each(|index| index.clear())?;
        } else if let Some(index) = &index {
            let (numbering, next_row_number) = index.sync(state, &TableContents::of(state)?)?;
            first_row_number = next_row_number;
            let mut deletes = DeleteWriter::new(state)?;
            index.collect_position_deletes(&numbering, |path, positions| deletes.write(path, positions))?;
            change.is_overwrite = deletes.finish(state, &mut change)?;
        }
        let mut writer =
            DataWriter::of_schema(state, change.schema.clone(), state.metadata().default_partition_spec())?;
        let schema = writer.arrow.clone();
        let mut row_number = first_row_number;
        let mut found = 0;
        for file in log_files(log, &applied, from)? {
            file.read_to_copy(log, &schema, |_, rows| {
                if stopping.is_cancelled() {
                    bail!(Deferred, "the apply was interrupted because the mirror is stopping");
                }
                let sequences = rows.column(rows.num_columns() - 1).as_primitive::<Int64Type>().values();
                let is_due = |sequence: &i64| (from + 1..=until).contains(sequence);
                found += sequences.iter().filter(|sequence| is_due(sequence)).count() as i64;
                let kept = sequences
                    .iter()
                    .map(|sequence| is_due(sequence) && survives.get_bit((sequence - from - 1) as usize));
                let rows =
                    filter_record_batch(&rows, &BooleanArray::from(kept.collect::<Vec<_>>())).map_err(arrow_error)?;
                index.iter().try_for_each(|index| index.put(&rows, row_number, |_| true))?;
                row_number += rows.num_rows() as i64;
                if rows.num_rows() == 0 { Ok(()) } else { writer.encode(&Struct::empty(), &rows) }
            })?;
        }
        check_row_count(log, found, from, until)?;
        let written = writer.finish()?;
        let mut added = RowNumbering::default();
        for file in &written.files {
            added.0.push((added.end().max(first_row_number), StoredFile::of(file)));
        }
        index.iter().try_for_each(|index| index.stamp(state, Some(change.snapshot_id), &added, row_number))?;
        change.add(state, written)?;
        let mut progress = Progress::default();
        progress.set_extension(&StateCheckpoint {
            log: log.metadata().uuid().to_string(),
            sequence: until,
            log_sequence_number: log.metadata().last_sequence_number(),
            key: logged.source_schema.key,
            at_ms: runtime::now_ms(),
        });
        Ok((change, progress))
    }
}
