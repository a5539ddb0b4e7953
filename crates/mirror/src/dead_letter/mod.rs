//! Writes the dead-letter table, which holds bad records with their bytes, and the offsets that were skipped or
//! replaced.
//!
//! Not every catalog can commit two tables at once, so dead-letter rows are added in three steps. First their files are
//! written. Then the main table's commit lists their manifest, which *stages* them. Finally they are appended to the
//! dead-letter table. If this process dies before that step, the next writer does it. Each row is appended exactly
//! once.

pub mod bad_records;
mod rollback;

use std::{ops::Range, sync::Arc};

use coldlog_common::{
    error::{Kind, Result},
    runtime,
};
use coldlog_format::kafka::{Offset, PartitionId, records::Record};

pub use self::rollback::oldest_needed;
use crate::{
    iceberg::{
        appender::Appender,
        catalog::{TableName, files::UncommittedFiles},
        lakehouse::Lakehouse,
        layout::{FORMAT, TableLayout},
        progress::{MainTableCommit, Progress},
        table::{SnapshotChange, Table, WrittenFiles},
    },
    rows::{Fields, RESCUED, Value, transform, transform::Row},
    settings::TableRule,
};

/// The value of the format property that marks a table as a dead-letter table.
const DEAD_LETTER_FORMAT: &str = "errors";
/// The column that names the stage at which a record failed.
pub const STAGE: &str = "error_stage";
/// The column that explains why a record failed.
pub const CAUSE: &str = "error_cause";
/// The stage of a row that covers offsets whose records an unclean leader election replaced.
pub const REPLACED_STAGE: &str = "replaced";
/// The prefix of the cause in a row that represents a whole batch. The batch's last offset follows it.
pub const BATCH_CAUSE: &str = "its batch, up to offset ";

/// Writes dead-letter rows, and opens the dead-letter table when the first one arrives.
pub struct DeadLetterWriter {
    lakehouse: Arc<Lakehouse>,
    main: TableName,
    appender: Option<Appender>,
    /// False if the rule drops fields, since the bytes of an undecodable record may hold a dropped field anywhere.
    keeps_bytes: bool,
}

fn columns<'a>(value: Option<&'a [u8]>, stage: &'a str, cause: &'a str, until: Option<Offset>) -> Fields<'a> {
    vec![
        (transform::VALUE.into(), Value::bytes(value)),
        (STAGE.into(), Value::text(stage)),
        (CAUSE.into(), Value::text(cause)),
        ("error_time".into(), Value::Timestamptz(runtime::now_ms().saturating_mul(1000))),
        ("skipped_until".into(), until.map_or(Value::Null, |until| Value::Long(until.0))),
    ]
}

/// Returns the batch's last offset, if this is the cause of a row that represents a whole batch.
pub fn last_offset_of_batch(cause: &str) -> Option<Offset> {
    cause.strip_prefix(BATCH_CAUSE)?.split(':').next()?.parse().ok()
}

/// Removes a record's key, headers and value from its stored row. The cause is replaced too, since it may quote them.
pub fn erase_bytes(row: &mut Row) {
    const ERASED: &str = "the cause and the record's bytes were erased, because the table drops fields";
    let Value::Struct(fields) = &mut row.fields else { return };
    let field_count = fields.len();
    fields.retain(|(name, value)| {
        !["kafka_key", "kafka_headers", transform::VALUE].contains(&&**name) || value.is_blank()
    });
    if fields.len() == field_count {
        return;
    }
    row.rescued.retain(|(pointer, _)| pointer == transform::TIMESTAMP);
    if let Some((_, cause)) = fields.iter_mut().find(|(name, _)| name == CAUSE) {
        let batch = last_offset_of_batch(&cause.plain()).map(|last| format!("{BATCH_CAUSE}{last}: "));
        *cause = Value::Text((batch.unwrap_or_default() + ERASED).into());
    }
}

/// Loads or creates the dead-letter table of `main`.
pub fn open(lakehouse: &Arc<Lakehouse>, main: &TableName) -> Result<Table> {
    let rule = TableRule { partition_by: Some(Vec::new()), ..TableRule::default() };
    let columns = [
        transform::kafka_sample(),
        columns(Some(&[]), "", "", Some(Offset::ZERO)),
        vec![(RESCUED.into(), Value::text(""))],
    ]
    .concat();
    TableLayout { name: main.dead_letter_table(), rule: &rule, format: DEAD_LETTER_FORMAT, named_for: None, columns }
        .open(lakehouse)
}

/// Loads the main table of a dead-letter table. Returns `None` for any other table.
pub fn main_table(dead_letter_table: &Table) -> Result<Option<Table>> {
    match dead_letter_table
        .name
        .table
        .strip_suffix("_errors")
        .filter(|_| dead_letter_table.property(FORMAT) == Some(DEAD_LETTER_FORMAT))
    {
        Some(main) => Table::load(
            &dead_letter_table.lakehouse,
            &TableName { table: main.into(), ..dead_letter_table.name.clone() },
        ),
        None => Ok(None),
    }
}

impl DeadLetterWriter {
    pub fn new(main: &Table, rule: &TableRule) -> Self {
        Self {
            lakehouse: main.lakehouse.clone(),
            main: main.name.clone(),
            appender: None,
            keeps_bytes: rule.drops.is_empty(),
        }
    }

    /// Adds a row for a bad record.
    pub fn add(&mut self, id: &PartitionId, record: &Record, stage: &str, cause: &str) -> Result<()> {
        let position = Record { key: None, value: None, headers: Default::default(), ..*record };
        let record = if self.keeps_bytes { record } else { &position };
        self.push(id, record, columns(record.value.as_deref(), stage, cause, None))
    }

    /// Adds a row for offsets that were skipped or replaced.
    pub fn add_range(&mut self, id: &PartitionId, offsets: Range<Offset>, stage: &str, cause: &str) -> Result<()> {
        let record =
            Record { offset: offsets.start, timestamp: -1, key: None, value: None, headers: Default::default() };
        self.push(id, &record, columns(None, stage, cause, Some(offsets.end)))
    }

    fn push(&mut self, id: &PartitionId, record: &Record, columns: Fields) -> Result<()> {
        let appender = match &mut self.appender {
            Some(appender) => appender,
            empty => empty.insert(Appender::new(open(&self.lakehouse, &self.main)?)?),
        };
        let fields = Value::Struct([transform::kafka_fields(id, record, 0), columns].concat());
        appender.push_rescuing(&Row { fields, rescued: transform::rescued_timestamp(record).into_iter().collect() })?;
        appender.write_if_due()
    }

    /// Returns the dead-letter table and its new files, or `None` if there are no rows.
    pub fn finish(self) -> Result<Option<(Table, Vec<WrittenFiles>)>> {
        self.appender.map(Appender::finish).transpose()
    }

    /// Writes a manifest of the rows, and returns its path for the main table's commit to list.
    pub fn stage(self) -> Result<Option<(String, UncommittedFiles)>> {
        let Some((table, mut written)) = self.finish()? else { return Ok(None) };
        let mut uncommitted = UncommittedFiles::new(table.files());
        let manifest_file =
            written.pop().map(|written| written.write_manifest(&table, None, &mut uncommitted)).transpose()?;
        Ok(manifest_file.map(|manifest_file| (manifest_file.manifest_path, uncommitted)))
    }
}

/// Appends to the dead-letter table the rows that the main table's commits have staged.
///
/// Returns the sequence number of the last such commit, or 0 if there is none. The main table's progress no longer
/// needs to list the manifests that were staged up to that commit.
pub fn append_staged(main: &Table, progress: &Progress) -> Result<i64> {
    rollback::follow(main)?;
    let Some((&last, _)) = progress.staged_dead_letters.last_key_value() else { return Ok(0) };
    let mut dead_letter_table = open(&main.lakehouse, &main.name)?;
    let uuid = main.metadata().uuid().to_string();
    let lacks = |progress: &Progress, number: i64| progress.last_appended_from(&uuid) < number;
    for (&number, path) in &progress.staged_dead_letters {
        if !lacks(&Progress::of(&dead_letter_table)?, number) {
            continue;
        }
        let staged = match dead_letter_table
            .files()
            .key(path)
            .map_err(|error| error.with_kind(Kind::NotFound))
            .and_then(|_| dead_letter_table.manifest_at(path))
        {
            Err(error) if error.kind == Kind::NotFound => {
                dead_letter_table.reload()?;
                if lacks(&Progress::of(&dead_letter_table)?, number) {
                    let name = &dead_letter_table.name;
                    tracing::warn!(%error, "{name} lacks some rows, since it was replaced or its files were deleted");
                }
                continue;
            }
            staged => staged?,
        };
        let mut change = SnapshotChange::new(&dead_letter_table);
        let files = staged.entries.into_iter().map(|entry| entry.data_file).collect();
        // The main table's commit owns the files now, so no failure here may delete them.
        change
            .add(&dead_letter_table, WrittenFiles::borrowed(&dead_letter_table, staged.schema, staged.spec, files))?;
        dead_letter_table.publish(change, None, |_, progress| {
            lacks(progress, number)
                .then(|| {
                    progress.last_appended = Some(MainTableCommit { table_uuid: uuid.clone(), sequence_number: number })
                })
                .is_some()
        })?;
        dead_letter_table.files().discard([path.clone()]);
    }
    Ok(last)
}
