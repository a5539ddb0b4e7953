//! Removes dropped fields from a row that was stored before they were dropped.
//!
//! The row is first turned back into its record, since a path's meaning depends on the names beside it.

use std::mem::take;

use super::stored_row::{place_of, remove_field};
use crate::{
    error::Result,
    mirror::{
        decode::stored_json,
        rows::{
            Fields, NULLS, Value, nulls, paths, pointer_steps,
            transform::{self, Row},
        },
        settings::{Format, TableRule},
    },
};

/// Returns the row as it is if it has no dropped field.
pub fn apply<'a>(rule: &'a TableRule, unwraps_envelopes: bool, row: Row<'a>) -> Result<Row<'a>> {
    let Value::Struct(fields) = &row.fields else { return Ok(row) };
    let own_columns = transform::own_columns(rule.format);
    let is_own = |name: &str| own_columns.iter().any(|(own, _)| own == name) || name == NULLS;
    let (mut own, decoded): (Fields, Fields) = fields.iter().cloned().partition(|(name, _)| is_own(name));
    let mut record = Value::Struct(decoded);
    let mut rescued = row.rescued.clone();
    rescued.retain_mut(|(pointer, value)| {
        pointer_steps(pointer).next().is_none_or(|name| is_own(&name)) || !restore(rule, &mut record, pointer, value)
    });
    let null_fields = own.extract_if(.., |(name, _)| name == NULLS).next();
    if let Some((_, Value::List(pointers))) = &null_fields {
        pointers.iter().for_each(|pointer| _ = place_of(&mut record, &pointer.plain()));
    }

    let mut record = transform::renamed(rule, record);
    let mut has_dropped = false;
    if unwraps_envelopes && transform::has_envelope_schema(&record) {
        paths::visit(&mut record, "payload", &mut |(_, payload)| has_dropped |= drop_fields(rule, payload));
    }
    own.extend(null_fields.map(|(name, _)| (name, Value::Null)));
    if let Value::Struct(decoded) = record {
        own.extend(decoded);
    }
    let mut fields = Value::Struct(own);
    has_dropped |= drop_fields(rule, &mut fields);
    rescued.retain_mut(|(pointer, value)| drop_from_rescued(rule, pointer, value, &mut has_dropped));
    if !has_dropped {
        return Ok(row);
    }
    transform::read_times(rule, &mut fields);
    nulls::fill(&mut fields)?;
    Ok(Row { fields, rescued })
}

/// Moves a rescued value to its place in the record. Returns false if there is no such place.
fn restore<'a>(rule: &TableRule, record: &mut Value<'a>, pointer: &str, value: &mut Value<'a>) -> bool {
    if *value == Value::Null && remove_field(record, pointer) {
        return true;
    }
    let Some(place) = place_of(record, pointer) else { return false };
    // Other formats' values lost their types as JSON, so their cells stay as they are, unless they repeat the JSON.
    let is_whole = rule.format == Format::Json || value.is_nested() && matches!(place, Value::Text(_));
    *place = if is_whole { take(value) } else { Value::inexact(take(place), take(value)) };
    true
}

/// Returns true if it dropped anything. It also looks inside text that is JSON, as release 0.1.0 stored some objects.
fn drop_fields(rule: &TableRule, value: &mut Value) -> bool {
    let mut has_dropped = false;
    for path in &rule.drops {
        has_dropped |= paths::remove(value, path) | drop_from_text(value, path);
        for (at, _) in path.match_indices('.') {
            paths::visit(value, &path[..at], &mut |(_, inner)| has_dropped |= drop_from_text(inner, &path[at + 1..]));
        }
    }
    has_dropped
}

fn drop_from_text(value: &mut Value, path: &str) -> bool {
    let text = match value {
        Value::List(items) => return items.iter_mut().fold(false, |found, item| found | drop_from_text(item, path)),
        Value::Text(text) if text.trim_start().starts_with(['{', '[']) => text,
        _ => return false,
    };
    let Ok(mut json) = stored_json(text.as_bytes()) else { return false };
    let has_dropped = paths::remove(&mut json, path);
    if has_dropped {
        *text = json.to_string().into();
    }
    has_dropped
}

/// For a rescued value that has no place in the record. Returns false if all of it is dropped.
fn drop_from_rescued<'a>(rule: &'a TableRule, pointer: &str, value: &mut Value<'a>, has_dropped: &mut bool) -> bool {
    let steps: Vec<String> = pointer_steps(pointer).collect();
    // A number may be a list's index, which a path leaves out, or a key. A map is searched in both ways.
    let nested = steps.iter().rfold(value.clone(), |inner, step| match step.parse::<usize>() {
        Ok(_) => Value::Map(vec![(Value::Text(step.clone().into()), inner)]),
        Err(_) => Value::Struct(vec![(step.clone().into(), inner)]),
    });
    let mut nested = transform::renamed(rule, nested);
    if !drop_fields(rule, &mut nested) {
        return true;
    }
    *has_dropped = true;
    let left = steps.iter().try_fold(nested, |outer, _| match outer {
        Value::Map(mut pairs) => pairs.pop().map(|(_, inner)| inner),
        Value::Struct(mut fields) => fields.pop().map(|(_, inner)| inner),
        _ => None,
    });
    left.map(|left| *value = left).is_some()
}
