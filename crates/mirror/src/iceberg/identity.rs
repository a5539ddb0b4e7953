//! Identifies the Kafka record that a row came from.
//!
//! An offset alone does not identify a record: a topic can be recreated, and an unclean leader election can reuse
//! offsets. The table may hold the only copy of the earlier record, so the timestamp and the key have to match as well.

use std::{collections::HashMap, ops::RangeInclusive};

use arrow_array::{
    Array, Int32Array, Int64Array, LargeBinaryArray, RecordBatch, StringArray, TimestampMicrosecondArray,
};
use coldlog_common::error::{Error, Kind, Result};
use coldlog_format::kafka::Offset;
use iceberg::spec::{DataFile, Datum, PrimitiveLiteral};
use twox_hash::XxHash3_128;

use super::table::Table;
use crate::rows::{transform, transform::TIMESTAMP};

/// The columns that identify a row's record.
pub const IDENTITY_COLUMNS: [&str; 5] = ["kafka_topic", "kafka_partition", "kafka_offset", TIMESTAMP, "kafka_key"];

/// The values that identify a row's record.
#[derive(Clone, Copy)]
pub struct Identity<'a> {
    pub topic: &'a str,
    pub partition: i32,
    pub offset: Offset,
    pub time_ms: Option<i64>,
    /// The record's key. A row lacks it if the key is a dropped field.
    pub key: Option<&'a [u8]>,
    /// The record's value, if the row is a dead-letter row that has it.
    pub value: Option<&'a [u8]>,
    /// True if the row stands for a whole Kafka record batch that could not be read. Its timestamp is then that of the
    /// batch's newest record.
    pub is_batch: bool,
}

/// The identities of a batch of rows.
pub struct Identities<'a> {
    topics: &'a StringArray,
    partitions: &'a Int32Array,
    offsets: &'a Int64Array,
    times: &'a TimestampMicrosecondArray,
    keys: Option<&'a LargeBinaryArray>,
}

/// Returns a column as an array of type `T`.
pub fn column<'a, T: 'static>(rows: &'a RecordBatch, name: &str) -> Result<&'a T> {
    rows.column_by_name(name).and_then(|column| column.as_any().downcast_ref()).ok_or_else(|| {
        Error::new(
            Kind::Refused,
            format!("the column {name} is missing or has another type; restore it, or use a new table"),
        )
    })
}

impl<'a> Identities<'a> {
    pub fn of(rows: &'a RecordBatch) -> Result<Self> {
        let [topic, partition, offset, time, key] = IDENTITY_COLUMNS;
        Ok(Self {
            topics: column(rows, topic)?,
            partitions: column(rows, partition)?,
            offsets: column(rows, offset)?,
            times: column(rows, time)?,
            keys: column(rows, key).ok(),
        })
    }

    /// Returns the identity of each row that has one, with its row index.
    pub fn all(rows: &'a RecordBatch) -> Result<Vec<(usize, Identity<'a>)>> {
        let identities = Self::of(rows)?;
        Ok((0..rows.num_rows()).filter_map(|at| Some((at, identities.get(at)?))).collect())
    }

    /// Returns a row's identity, or `None` if another engine added the row without a topic, partition and offset.
    pub fn get(&self, at: usize) -> Option<Identity<'a>> {
        let has_position = self.topics.is_valid(at) && self.partitions.is_valid(at) && self.offsets.is_valid(at);
        has_position.then(|| Identity {
            topic: self.topics.value(at),
            partition: self.partitions.value(at),
            offset: Offset(self.offsets.value(at)),
            time_ms: self.times.is_valid(at).then(|| self.times.value(at) / 1000),
            key: self.keys.filter(|keys| keys.is_valid(at)).map(|keys| keys.value(at)),
            value: None,
            is_batch: false,
        })
    }
}

pub fn key_hash(key: &[u8]) -> i32 {
    XxHash3_128::oneshot(key) as i32
}

/// Returns the timestamp, or `None` if it is outside the range of a timestamp column.
pub fn storable_timestamp(time_ms: i64) -> Option<i64> {
    transform::timestamp_micros(time_ms).map(|_| time_ms)
}

/// Returns the range of offsets that a data file can have.
pub fn offset_bounds(table: &Table, file: &DataFile) -> RangeInclusive<Offset> {
    let (first, last) = bounds(table, file, "kafka_offset").into_inner();
    Offset(first)..=Offset(last)
}

/// Returns the range of values that a data file can have in a column of offsets or timestamps.
pub fn bounds(table: &Table, file: &DataFile, column: &str) -> RangeInclusive<i64> {
    let id = table.metadata().current_schema().field_id_by_name(column);
    let bound = |bounds: &HashMap<i32, Datum>| match bounds.get(&id?)?.literal() {
        PrimitiveLiteral::Long(value) => Some(*value),
        _ => None,
    };
    bound(file.lower_bounds()).unwrap_or(0)..=bound(file.upper_bounds()).unwrap_or(i64::MAX)
}
