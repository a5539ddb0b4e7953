//! Finds values in an event that could stand for two different values of the source.

use coldlog_common::error::{Result, bail};
use serde::Deserialize;

use crate::rows::{Declared, TIMESTAMPS, Value};

#[derive(Deserialize)]
struct InlineRecord {
    schema: InlineField,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct InlineField {
    field: String,
    optional: bool,
    default: Option<serde::de::IgnoredAny>,
    fields: Vec<InlineField>,
}

/// Returns the nullable columns that have a default, or `None` unless the record is JSON with an inline schema.
pub fn nullable_defaults(record: &[u8]) -> Option<Vec<String>> {
    let envelope = serde_json::from_slice::<InlineRecord>(record).ok()?.schema;
    let columns = envelope.fields.into_iter().find(|part| part.field == "after")?.fields;
    Some(columns.into_iter().filter(|it| it.optional && it.default.is_some()).map(|it| it.field).collect())
}

/// Fails if a schemaless timestamp has an ambiguous unit.
///
/// Debezium sends milliseconds or microseconds depending on the column's precision. Unless the rule declares the unit,
/// a value is accepted only if it is zero or too large to be milliseconds.
pub fn check_unit(declared: &Declared, value: &Value) -> Result<()> {
    let counts = if let Value::List(items) = value { &items[..] } else { std::slice::from_ref(value) };
    let sample = if let Value::List(items) = &declared.sample { items.first() } else { Some(&declared.sample) };
    let could_be_millis = |count: i64| count != 0 && TIMESTAMPS.contains(&count.saturating_mul(1000));
    if declared.unit.is_none()
        && matches!(sample, Some(Value::Timestamp(_)))
        && counts.iter().filter_map(Value::as_long).any(could_be_millis)
    {
        bail!(
            Invalid,
            "column {} has a count that could be milliseconds or microseconds; declare it in `schema` as \
             \"timestamp(ms)\" if its precision is 3 or less and Debezium has the default time.precision.mode, and \
             otherwise as \"timestamp(us)\"",
            declared.path
        );
    }
    Ok(())
}
