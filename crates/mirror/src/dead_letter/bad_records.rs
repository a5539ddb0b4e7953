//! Reads the bad records of a dead-letter table.

use std::{collections::HashMap, ops::Range};

use arrow_array::{Array, Int64Array, LargeBinaryArray, ListArray, RecordBatch, StringArray, cast::AsArray};
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use coldlog_common::error::Result;
use coldlog_format::kafka::{Offset, Topic, batch::NO_TIMESTAMP, records::Record};
use roaring::RoaringTreemap;

use crate::{
    dead_letter,
    dead_letter::{CAUSE, REPLACED_STAGE, STAGE},
    iceberg::{
        identity::{IDENTITY_COLUMNS, Identities, Identity, column},
        table::{StoredFile, Table},
    },
    rows::{
        RESCUED,
        transform::{TIMESTAMP, VALUE},
    },
    status::Stage,
};

/// A row of a dead-letter table that represents a record or a batch, rather than skipped offsets.
pub struct BadRecord<'a> {
    pub identity: Identity<'a>,
    pub last_offset: Offset,
    rows: &'a RecordBatch,
    at: usize,
}

/// Returns the bad records among these dead-letter rows, each with its row index.
fn in_batch(rows: &RecordBatch) -> Result<impl Iterator<Item = (usize, BadRecord<'_>)>> {
    let identities = Identities::of(rows)?;
    let stages: &StringArray = column(rows, STAGE)?;
    let causes: &StringArray = column(rows, CAUSE)?;
    let values: Option<&LargeBinaryArray> = column(rows, VALUE).ok();
    let is_record = |at: &usize| [Stage::Decode, Stage::Transform].map(Stage::name).contains(&stages.value(*at));
    Ok((0..rows.num_rows()).filter(is_record).filter_map(move |at| {
        let batch_end = dead_letter::last_offset_of_batch(causes.value(at));
        let value = values.filter(|values| values.is_valid(at) && batch_end.is_none()).map(|values| values.value(at));
        let identity = Identity { is_batch: batch_end.is_some(), value, ..identities.get(at)? };
        Some((at, BadRecord { identity, last_offset: batch_end.unwrap_or(identity.offset), rows, at }))
    }))
}

/// Returns the identities of the bad records among these dead-letter rows, each with its row index.
pub fn identities(rows: &RecordBatch) -> Result<Vec<(usize, Identity<'_>)>> {
    Ok(in_batch(rows)?.map(|(at, record)| (at, record.identity)).collect())
}

/// Visits each of the table's bad records. Their values and headers are read only if `with_bytes` is set.
pub fn for_each(
    dead_letter_table: &Table,
    with_bytes: bool,
    mut visit: impl FnMut(BadRecord) -> Result<()>,
) -> Result<()> {
    let bytes = [VALUE, "kafka_headers", RESCUED].into_iter().filter(|_| with_bytes);
    let schema = dead_letter_table.arrow_schema_of(IDENTITY_COLUMNS.into_iter().chain([STAGE, CAUSE]).chain(bytes))?;
    for manifest_file in dead_letter_table.current_manifests()? {
        for file in dead_letter_table.live_files(&manifest_file)? {
            let visit_batch = |_, rows| in_batch(&rows)?.try_for_each(|(_, record)| visit(record));
            StoredFile::of(&file).read(dead_letter_table, &schema, visit_batch)?;
        }
    }
    Ok(())
}

/// Returns the offsets of the table's bad records, by topic and partition.
pub fn offsets(dead_letter_table: &Table) -> Result<HashMap<(Topic, i32), RoaringTreemap>> {
    let mut all = HashMap::<_, RoaringTreemap>::new();
    for_each(dead_letter_table, false, |BadRecord { identity, last_offset, .. }| {
        let first = identity.offset.0.max(0) as u64;
        // Limit the range to the most offsets that a Kafka batch can span, since offset deltas have 32 bits.
        let last = (last_offset.0.max(0) as u64).min(first + i32::MAX as u64);
        all.entry((Topic::new(identity.topic)?, identity.partition)).or_default().insert_range(first..=last);
        Ok(())
    })?;
    Ok(all)
}

/// Ranges of offsets, by topic and partition.
pub type OffsetRanges = HashMap<(Topic, i32), Vec<Range<Offset>>>;

/// Returns the offsets whose mirrored records an unclean leader election replaced.
pub fn replaced_offsets(dead_letter_table: &Table) -> Result<OffsetRanges> {
    let mut all = OffsetRanges::new();
    let schema = dead_letter_table.arrow_schema_of(IDENTITY_COLUMNS.into_iter().chain([STAGE, "skipped_until"]))?;
    let mut add_ranges = |_, rows: RecordBatch| {
        let identities = Identities::of(&rows)?;
        let stages: &StringArray = column(&rows, STAGE)?;
        let ends: &Int64Array = column(&rows, "skipped_until")?;
        for at in (0..rows.num_rows()).filter(|at| stages.value(*at) == REPLACED_STAGE) {
            let Some(row) = identities.get(at) else { continue };
            all.entry((Topic::new(row.topic)?, row.partition)).or_default().push(row.offset..Offset(ends.value(at)));
        }
        Ok(())
    };
    for manifest_file in dead_letter_table.current_manifests()? {
        for file in dead_letter_table.live_files(&manifest_file)? {
            StoredFile::of(&file).read(dead_letter_table, &schema, &mut add_ranges)?;
        }
    }
    Ok(all)
}

impl BadRecord<'_> {
    /// Rebuilds the Kafka record, or returns `None` if the row does not hold a single record's bytes.
    pub fn record(&self) -> Result<Option<Record>> {
        let values: &LargeBinaryArray = column(self.rows, VALUE)?;
        if self.identity.is_batch || values.is_null(self.at) {
            return Ok(None);
        }
        let headers = column::<ListArray>(self.rows, "kafka_headers")?.value(self.at);
        let headers = headers.as_struct_opt().map(RecordBatch::from);
        let headers = headers.as_ref().unwrap_or(self.rows);
        let rescued: serde_json::Value =
            serde_json::from_str(column::<StringArray>(self.rows, RESCUED)?.value(self.at)).unwrap_or_default();
        let key = |(at, key): (usize, Option<&str>)| {
            let exact =
                rescued[format!("/kafka_headers/{at}/key")].as_str().and_then(|it| BASE64_STANDARD.decode(it).ok());
            exact.unwrap_or_else(|| key.unwrap_or_default().into())
        };
        let keys: Vec<Vec<u8>> = column::<StringArray>(headers, "key")?.iter().enumerate().map(key).collect();
        Ok(Some(Record {
            offset: self.identity.offset,
            timestamp: self.identity.time_ms.or(rescued[TIMESTAMP].as_i64()).unwrap_or(NO_TIMESTAMP),
            key: self.identity.key.map(Bytes::copy_from_slice),
            value: Some(Bytes::copy_from_slice(values.value(self.at))),
            headers: keys.iter().map(Vec::as_slice).zip(column::<LargeBinaryArray>(headers, "value")?).collect(),
        }))
    }
}
