//! Keeps a dropped field out of the table when a Protobuf record holds it under a number that its schema lacks.
//!
//! The bytes of such an unknown field normally go to the rescue column, under `#` and the field's number. If a `drop`
//! path leads into the message that has the unknown field, those bytes could hold the dropped field. The record is then
//! rejected as bad.

use coldlog_common::error::{Result, bail};

use super::{Value, paths::below};

/// The `kafka_*` columns that a `drop` path may start with. They do not come from the record's value, so no unknown
/// field can hold them.
const KAFKA_COLUMNS: [&str; 3] = ["kafka_key", "kafka_headers", "kafka_timestamp"];

/// Fails if a row, from which these paths have been dropped, has an unknown field that may hold one of them.
pub fn check(row: &Value, drops: &[String]) -> Result<()> {
    for path in drops.iter().filter(|path| may_be_in_an_unknown_field(path)) {
        if let Some((rest, name)) = unknown_field_on(row, path) {
            let unknown = format!("{}{name}", &path[..path.len() - rest.len()]);
            bail!(
                Invalid,
                "it has the field {unknown}, which its schema lacks and which may hold the dropped {path}; \
                 to leave that field out, add '{unknown}' to `drop`"
            );
        }
    }
    Ok(())
}

/// Returns false for a Kafka column, and for a path that ends in a field number and so drops only that field.
fn may_be_in_an_unknown_field(path: &str) -> bool {
    let ends_in_number = path.rsplit_once('#').is_some_and(|(_, number)| number.parse::<u32>().is_ok());
    !ends_in_number && KAFKA_COLUMNS.iter().all(|column| below(path, column).is_none())
}

/// Follows the path as `paths::remove` does. Returns the rest of the path at the first unknown field, and its name.
fn unknown_field_on<'v, 'p>(value: &'v Value, path: &'p str) -> Option<(&'p str, &'v str)> {
    let inside = |name: &str, value: &'v Value| unknown_field_on(value, below(path, name)?);
    match value {
        _ if path.is_empty() => None,
        Value::List(items) => items.iter().find_map(|item| unknown_field_on(item, path)),
        Value::Map(pairs) => {
            pairs.iter().find_map(|(key, item)| unknown_field_on(item, path).or_else(|| inside(&key.plain(), item)))
        }
        Value::Inexact(pair) => unknown_field_on(&pair[1], path),
        Value::Struct(fields) => fields.iter().find_map(|(name, field)| match field {
            Value::Inexact(_) if name.starts_with('#') => Some((path, &**name)),
            _ => inside(name, field),
        }),
        _ => None,
    }
}
