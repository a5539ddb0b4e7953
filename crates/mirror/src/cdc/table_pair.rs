//! The two Iceberg tables that mirror one source table: its change log and its current-state table.

use std::sync::Arc;

use coldlog_common::error::{Result, bail};
use iceberg::spec::{Datum, ManifestContentType, Schema};

use super::{
    apply::key_index::PendingChanges,
    checkpoint::{LogCheckpoint, StateCheckpoint},
    lsn::Lsn,
    names::{CapturedTable, log_of, view_of},
    source_schema,
    source_schema::{LSN, OP, SEQUENCE, TIME, TXID},
    view,
};
use crate::{
    iceberg::{
        lakehouse::Lakehouse,
        layout::TableLayout,
        progress::Progress,
        table::{StoredFile, Table},
    },
    maintenance::SmallFiles,
    rows::{Fields, Value},
    settings::TableRule,
};

pub const STATE_FORMAT: &str = "debezium";
const LOG_FORMAT: &str = "debezium-changes";

/// A source table's change log and current-state table.
pub struct TablePair {
    pub log: Table,
    pub state: Table,
    pub pending: PendingChanges,
    /// The compaction state of the change log and of the current-state table, in that order.
    pub small_files: [SmallFiles; 2],
    /// The schema ID and key for which the live view was last registered.
    registered_view: Option<(i32, Vec<String>)>,
}

/// Returns the `cdc_*` columns of a change log row, with capacity for `extra_capacity` source columns.
pub fn log_columns<'a>(
    sequence: i64,
    op: &'a str,
    lsn: Option<Lsn>,
    txid: Option<i64>,
    time_us: i64,
    extra_capacity: usize,
) -> Fields<'a> {
    let mut fields = Vec::with_capacity(5 + extra_capacity);
    fields.extend([
        (SEQUENCE.into(), Value::Long(sequence)),
        (OP.into(), Value::text(op)),
        (LSN.into(), lsn.map_or(Value::Null, |lsn| Value::Long(lsn.0))),
        (TXID.into(), txid.map_or(Value::Null, Value::Long)),
        (TIME.into(), Value::Timestamptz(time_us)),
    ]);
    fields
}

impl TablePair {
    /// Opens both tables, and creates them if needed.
    pub fn open(lakehouse: &Arc<Lakehouse>, CapturedTable { topic, name, rule }: &CapturedTable) -> Result<Self> {
        let base_rule = TableRule { properties: rule.properties.clone(), ..TableRule::default() };
        let named_for = Some(topic.as_str());
        let columns = log_columns(0, "", Some(Lsn(0)), Some(0), 0, 0);
        let unpartitioned = TableRule { partition_by: Some(Vec::new()), ..base_rule.clone() };
        let state = TableLayout {
            name: name.clone(),
            rule: &unpartitioned,
            format: STATE_FORMAT,
            named_for,
            columns: columns[..1].into(),
        };
        let by_day = TableRule { event_time: Some(TIME.into()), ..base_rule };
        let log = TableLayout { name: log_of(name), rule: &by_day, format: LOG_FORMAT, named_for, columns };
        let state = state.open(lakehouse)?;
        let log = log.open(lakehouse)?;
        let pair = Self {
            log,
            state,
            pending: PendingChanges::default(),
            small_files: Default::default(),
            registered_view: None,
        };
        pair.check().map(|()| pair)
    }

    /// Fails if the current-state table was not built from this change log, or is ahead of it.
    pub fn check(&self) -> Result<()> {
        let applied = self.applied()?;
        let log = &self.log;
        let state = &self.state;
        let id =
            |table: &Table| source_schema::required(table.metadata().current_schema(), SEQUENCE).map(|field| field.id);
        let is_replaced = !applied.log.is_empty() && applied.log != log.metadata().uuid().to_string();
        if is_replaced || applied.sequence > self.logged()?.sequence || id(log)? != id(state)? {
            bail!(
                Refused,
                "{} was rolled back or replaced, so {} is ahead of it; drop the current-state table too",
                log.name,
                state.name
            );
        }
        Ok(())
    }

    /// Returns the change log's checkpoint.
    pub fn logged(&self) -> Result<LogCheckpoint> {
        let progress = Progress::of(&self.log)?;
        let logged = progress.extension(&self.log.name)?.unwrap_or_default();
        Ok(LogCheckpoint { has_exact_times: progress.has_exact_times, ..logged })
    }

    /// Returns the current-state table's checkpoint.
    pub fn applied(&self) -> Result<StateCheckpoint> {
        Ok(Progress::extension_of(&self.state)?.unwrap_or_default())
    }

    /// Resets the index of pending changes if the change log's Iceberg snapshot from the last apply has expired.
    ///
    /// That index may refer to files that compaction has since replaced, and snapshot expiry deletes those files.
    pub fn reset_pending_if_expired(&mut self) -> Result<()> {
        let applied = self.applied()?;
        if self.log.ancestry().all(|snapshot| snapshot.sequence_number() > applied.log_sequence_number) {
            self.pending = PendingChanges::default();
        }
        Ok(())
    }

    /// Returns the schema that the current-state table needs, or `None` if it already has it.
    pub fn new_state_schema(&self) -> Result<Option<Schema>> {
        let schema = self.logged()?.source_schema.state_schema(self.log.metadata().current_schema())?;
        Ok(Some(schema).filter(|schema| schema.as_struct() != self.state.metadata().current_schema().as_struct()))
    }

    /// Creates or updates the live view in the catalog. A failure is only logged, because the tables do not need the
    /// view.
    pub fn register_view(&mut self) -> Result<()> {
        let applied = self.applied()?;
        let metadata = self.state.metadata();
        let wanted = Some((metadata.current_schema_id(), applied.key.clone()));
        if self.registered_view != wanted && !applied.log.is_empty() {
            let name = view_of(&self.state.name);
            match view::definition(&self.state, &applied.key)
                .and_then(|view| self.state.lakehouse.catalog.put_view(&name, &view))
            {
                Err(error) => {
                    tracing::warn!("cannot register the view {name}: {error}");
                    self.registered_view = wanted.filter(|_| !error.is_transient());
                }
                Ok(()) => self.registered_view = wanted,
            }
        }
        Ok(())
    }
}

/// Returns the change log's files that may hold changes after `sequence`, which must be at least `applied.sequence`.
pub fn log_files(log: &Table, applied: &StateCheckpoint, sequence: i64) -> Result<Vec<StoredFile>> {
    let id = source_schema::required(log.metadata().current_schema(), SEQUENCE)?.id;
    let mut files = Vec::new();
    for listed in log.current_manifests()? {
        if listed.content == ManifestContentType::Data && listed.sequence_number > applied.log_sequence_number {
            let entries = log.manifest(&listed)?.entries;
            let alive = entries.iter().filter(|entry| entry.is_alive()).map(|entry| entry.data_file());
            files.extend(
                alive
                    .filter(|file| file.upper_bounds().get(&id).is_none_or(|last| *last > Datum::long(sequence)))
                    .map(StoredFile::of),
            );
        }
    }
    files.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(files)
}
