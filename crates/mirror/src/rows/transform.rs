//! Turns a record and its decoded value into a row: renames fields, adds Kafka's columns, parses times, applies the
//! filter and drops fields.

use std::borrow::Cow;

use bytes::Bytes;
use coldlog_common::error::Result;
use coldlog_format::kafka::{PartitionId, records::Record};

use super::{Fields, NULLS, RESCUED, Rescued, TIMESTAMPS, Value, nulls, paths, unknown_fields};
use crate::settings::{Format, TableRule, TimeUnit};

pub const TIMESTAMP: &str = "kafka_timestamp";
pub const VALUE: &str = "kafka_value";
pub const TOMBSTONE: &str = "kafka_tombstone";
const KAFKA_NAMES: [&str; 6] =
    ["kafka_topic", "kafka_partition", "kafka_offset", TIMESTAMP, "kafka_key", "kafka_headers"];
/// Kafka's timestamp of a record that has none.
const NO_TIMESTAMP: i64 = -1;
/// The smallest time without a configured unit that is read as milliseconds, which is in March 1973. A time in seconds
/// stays below this number until the year 5138.
const MIN_UNAMBIGUOUS_MILLISECONDS: u64 = 100_000_000_000;

/// The row of one record.
pub struct Row<'a> {
    /// The row's fields, as a struct.
    pub fields: Value<'a>,
    /// The values that belong in the rescue column regardless of the table's schema.
    pub rescued: Fields<'a>,
}

impl Row<'_> {
    /// Adds this row's `rescued` values to the rescue column's entries.
    pub fn rescue_into<'v>(&'v self, rescued: &mut Rescued<'v>) {
        if !self.rescued.is_empty() {
            // An entry with the same pointer is only an approximation of the value, so it is replaced.
            rescued.remove(&self.rescued.iter().map(|(pointer, _)| &**pointer).collect());
        }
        self.rescued.iter().for_each(|(pointer, value)| rescued.add(pointer, value));
    }
}

/// Converts a Kafka timestamp to microseconds, or returns None if `kafka_timestamp` cannot hold it.
pub fn timestamp_micros(time_ms: i64) -> Option<i64> {
    time_ms.checked_mul(1000).filter(|micros| (0..TIMESTAMPS.end).contains(micros))
}

/// Returns the rescue column's entry for a timestamp that `kafka_timestamp` cannot hold.
pub fn rescued_timestamp(record: &Record) -> Option<(Cow<'static, str>, Value<'static>)> {
    // The key has no slash, so it is not a JSON Pointer and cannot be mistaken for a field of the record.
    let is_lost = record.timestamp != NO_TIMESTAMP && timestamp_micros(record.timestamp).is_none();
    is_lost.then(|| (TIMESTAMP.into(), Value::Long(record.timestamp)))
}

/// Returns the record's `kafka_*` fields, with capacity for `extra_capacity` more.
pub fn kafka_fields<'a>(id: &'a PartitionId, record: &'a Record, extra_capacity: usize) -> Fields<'a> {
    let owned = |bytes: Bytes| Value::Bytes(bytes.to_vec().into());
    let header = |(key, value): (Bytes, Option<Bytes>)| {
        let key = match String::from_utf8_lossy(&key) {
            Cow::Borrowed(text) => Value::Text(text.to_owned().into()),
            Cow::Owned(changed) => Value::inexact(Value::Text(changed.into()), owned(key)),
        };
        Value::Struct(vec![("key".into(), key), ("value".into(), value.map_or(Value::Null, owned))])
    };
    let time = timestamp_micros(record.timestamp).map_or(Value::Null, Value::Timestamptz);
    let values = [
        Value::text(id.topic.as_str()),
        Value::Int(id.number),
        Value::Long(record.offset.0),
        time,
        Value::bytes(record.key.as_deref()),
        Value::List(record.headers.clone().map(header).collect()),
    ];
    with_kafka_names(values, extra_capacity)
}

/// Returns a sample of the fields that `kafka_fields` returns.
pub fn kafka_sample() -> Fields<'static> {
    let bytes = || Value::bytes(Some(&[]));
    let header = Value::Struct(vec![("key".into(), Value::text("")), ("value".into(), bytes())]);
    with_kafka_names(
        [Value::text(""), Value::Int(0), Value::Long(0), Value::Timestamptz(0), bytes(), Value::List(vec![header])],
        0,
    )
}

/// Returns a sample of the columns that every table of this format has.
pub fn built_in_columns(format: Format) -> Fields<'static> {
    let more = match format {
        Format::Raw => vec![(VALUE.into(), Value::bytes(Some(&[])))],
        _ => vec![(TOMBSTONE.into(), Value::Boolean(false)), (RESCUED.into(), Value::text(""))],
    };
    let nulls_column = (format == Format::Json).then(|| (NULLS.into(), nulls::sample()));
    kafka_sample().into_iter().chain(more).chain(nulls_column).collect()
}

/// Returns true if the path starts with a column that the mirror adds. Query engines ignore the case of names.
pub fn is_built_in(path: &str) -> bool {
    let path = path.to_lowercase();
    KAFKA_NAMES.into_iter().chain([VALUE, TOMBSTONE, RESCUED, NULLS]).any(|name| paths::below(&path, name).is_some())
}

fn with_kafka_names(values: [Value; 6], extra_capacity: usize) -> Fields {
    let mut fields = Vec::with_capacity(KAFKA_NAMES.len() + extra_capacity);
    fields.extend(KAFKA_NAMES.map(Cow::Borrowed).into_iter().zip(values));
    fields
}

/// Builds a record's row, or returns None if the filter excludes it. Calls `on_drop` with the index of each drop that
/// matched.
pub fn row<'a>(
    rule: &'a TableRule,
    id: &'a PartitionId,
    record: &'a Record,
    decoded: Value<'a>,
    is_json: bool,
    on_drop: &mut impl FnMut(usize),
) -> Result<Option<Row<'a>>> {
    let (decoded, mut rescued) = match renamed(rule, decoded) {
        Value::Struct(fields) => (fields, Vec::new()),
        not_an_object => (Vec::new(), vec![("".into(), not_an_object)]),
    };
    let mut fields = kafka_fields(id, record, decoded.len() + 3);
    if rule.format != Format::Raw {
        // These come first, so that a record's field of the same name is rescued instead of replacing them.
        fields.extend([(TOMBSTONE.into(), Value::Boolean(record.value.is_none())), (RESCUED.into(), Value::Null)]);
        fields.extend(is_json.then(|| (NULLS.into(), Value::Null)));
    }
    fields.extend(decoded);
    let mut fields = Value::Struct(fields);
    read_times(rule, &mut fields);
    if let Some(filter) = &rule.filter
        && !filter.admits(&fields)?
    {
        return Ok(None);
    }
    drop_fields(rule, &mut fields, on_drop);
    if !is_json {
        unknown_fields::check(&fields, &rule.drops)?;
    }
    rescued.iter_mut().for_each(|(_, value)| drop_fields(rule, value, on_drop));
    rescued.extend(rescued_timestamp(record));
    if is_json {
        nulls::fill(&mut fields)?;
    }
    Ok(Some(Row { fields, rescued }))
}

/// Returns true if a JSON record has a `schema` like that of Kafka Connect's envelope.
pub fn has_envelope_schema(decoded: &Value) -> bool {
    paths::find(decoded, "schema").is_some_and(|schema| *schema == Value::Null || paths::find(schema, "type").is_some())
}

/// Applies the rule's renames and drops to a sample, which then describes the columns that its rows need.
pub fn sample<'a>(rule: &'a TableRule, decoded: Fields<'a>, on_drop: &mut impl FnMut(usize)) -> Value<'a> {
    let mut sample = renamed(rule, Value::Struct(decoded));
    drop_fields(rule, &mut sample, on_drop);
    sample
}

/// Applies the rule's renames.
pub fn renamed<'a>(rule: &'a TableRule, mut decoded: Value<'a>) -> Value<'a> {
    for rename in &rule.renames {
        paths::visit(&mut decoded, &rename.path, &mut |(name, _)| *name = rename.name.as_str().into());
    }
    decoded
}

/// Removes the rule's drops from the row, and calls `on_drop` with the index of each one that matched.
pub fn drop_fields(rule: &TableRule, row: &mut Value, on_drop: &mut impl FnMut(usize)) {
    for (at, path) in rule.drops.iter().enumerate() {
        if paths::remove(row, path) {
            on_drop(at);
        }
    }
}

/// Converts the event time, and each column that is declared with a unit, to a timestamp. Other values are unchanged.
pub fn read_times(rule: &TableRule, row: &mut Value) {
    let declared = rule.declared.iter().filter(|it| it.unit.is_some()).map(|it| (&it.path, it.unit));
    for (path, unit) in declared.chain(rule.event_time.iter().map(|path| (path, rule.event_time_unit))) {
        paths::visit(row, path, &mut |(_, value)| {
            let bare = value.unbranched(false);
            let is_unambiguous = |micros: i64| micros.unsigned_abs() / 1000 >= MIN_UNAMBIGUOUS_MILLISECONDS;
            let read = bare.read_timestamp(unit.unwrap_or(TimeUnit::Milliseconds) as i32);
            match read.filter(|(micros, _)| unit.is_some() || !bare.is_count() || is_unambiguous(*micros)) {
                Some((micros, true)) => *value = Value::Timestamptz(micros),
                Some((micros, false)) => *value = Value::inexact(Value::Timestamptz(micros), std::mem::take(value)),
                None => {}
            }
        });
    }
}
