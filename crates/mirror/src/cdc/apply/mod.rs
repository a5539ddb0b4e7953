//! Brings a current-state table to the end of its change log: one row for each key that changed, and a position delete
//! for the row that it had. The work is that of the changes, whatever the table's size.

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
    key_index::{KeyStore, check_whole},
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
    pub fn unapplied(&self) -> Result<u64> {
        Ok(self.logged()?.sequence.abs_diff(self.applied()?.sequence))
    }

    /// What it does to `keys` must take effect only with the change.
    pub fn apply(&mut self, keys: &KeyStore, stopping: &CancellationToken) -> Result<(SnapshotChange, Progress)> {
        let logged = self.logged()?;
        let applied = self.applied()?;
        let mut change = SnapshotChange::new(&self.state);
        self.new_state_schema()?.map_or(Ok(()), |schema| change.reshape(&self.state, schema))?;
        let Self { log, state, pending, .. } = self;
        let from = applied.sequence.max(logged.cleared);
        let until = logged.sequence;
        let log_schema = log.metadata().current_schema();
        let index =
            KeyEncoder::of(&logged.source_schema, log_schema)?.map(|key| keys.index(&state.name, key)).transpose()?;
        let mut survives = BooleanBufferBuilder::new(0);
        let mut first_place = 0;
        survives.append_n(until.abs_diff(from) as usize, index.is_none());
        if let Some(index) = &index {
            index.catch_up(pending, (log, log_schema), (from, until), |after| log_files(log, &applied, after))?;
            index.survivors(|sequence| survives.set_bit((sequence - from - 1) as usize, true))?;
        }
        if logged.cleared > applied.sequence {
            let manifests = state.current_manifests()?;
            change.replace(state, &manifests.iter().collect::<Vec<_>>(), &|_| true)?;
            change.is_overwrite = !manifests.is_empty();
            index.iter().try_for_each(|index| index.clear())?;
        } else if let Some(index) = &index {
            let (places, mut deletes);
            ((places, first_place), deletes) =
                (index.sync(state, &TableContents::of(state)?)?, DeleteWriter::new(state)?);
            index.collect_position_deletes(&places, |path, positions| deletes.write(path, positions))?;
            change.is_overwrite = deletes.finish(state, &mut change)?;
        }
        let mut writer =
            DataWriter::of_schema(state, change.schema.clone(), state.metadata().default_partition_spec())?;
        let schema = writer.arrow.clone();
        let mut place = first_place;
        let mut found = 0;
        for file in log_files(log, &applied, from)? {
            file.read(log, &schema, |_, rows| {
                if stopping.is_cancelled() {
                    bail!(Deferred, "it was stopped");
                }
                let sequences = rows.column(rows.num_columns() - 1).as_primitive::<Int64Type>().values();
                let is_due = |sequence: &i64| (from + 1..=until).contains(sequence);
                found += sequences.iter().filter(|sequence| is_due(sequence)).count() as i64;
                let kept = sequences
                    .iter()
                    .map(|sequence| is_due(sequence) && survives.get_bit((sequence - from - 1) as usize));
                let rows =
                    filter_record_batch(&rows, &BooleanArray::from(kept.collect::<Vec<_>>())).map_err(arrow_error)?;
                index.iter().try_for_each(|index| index.put(&rows, place, |_| true))?;
                place += rows.num_rows() as i64;
                if rows.num_rows() == 0 { Ok(()) } else { writer.encode(&Struct::empty(), &rows) }
            })?;
        }
        check_whole(log, found, from, until)?;
        let written = writer.finish()?;
        let mut added = RowNumbering::default();
        for file in &written.files {
            added.0.push((added.end().max(first_place), StoredFile::of(file)));
        }
        index.iter().try_for_each(|index| index.stamp(state, Some(change.snapshot_id), &added, place))?;
        change.add(state, written)?;
        let mut progress = Progress::default();
        progress.set_extension(&StateCheckpoint {
            log: log.metadata().uuid().to_string(),
            sequence: until,
            commit: log.metadata().last_sequence_number(),
            key: logged.source_schema.key,
            at_ms: runtime::now_ms(),
        });
        Ok((change, progress))
    }
}
