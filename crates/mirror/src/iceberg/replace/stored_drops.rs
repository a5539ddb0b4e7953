//! Removes the fields that a rule's `drop` setting lists from rows that were stored before the setting listed them.
//!
//! A stored row no longer shows which fields were siblings in the record, or which structs were unions, so a path can
//! be ambiguous. The row may also be its record's only copy. Only a field that matches a path exactly is therefore
//! removed. A path that could also match another field is reported in `unresolved`.

use std::collections::BTreeSet;

use super::stored_row::remove_field;
use crate::{
    decode::stored_json,
    rows::{NULLS, Value, paths, pointer_steps, transform, transform::Row, unknown_fields},
    settings::{Format, TableRule},
};

/// Applies a rule's `drop` paths to stored rows.
pub struct StoredDrops<'a> {
    rule: &'a TableRule,
    unwraps_envelopes: bool,
    /// The paths that may match a field that a row still has.
    pub unresolved: BTreeSet<String>,
}

impl<'a> StoredDrops<'a> {
    pub fn new(rule: &'a TableRule, unwraps_envelopes: bool) -> Self {
        Self { rule, unwraps_envelopes, unresolved: BTreeSet::new() }
    }

    /// Removes the dropped fields from the row's columns, rescued values and list of null fields.
    pub fn apply<'r>(&mut self, row: &mut Row<'r>)
    where
        'a: 'r,
    {
        let rule = self.rule;
        let is_envelope = self.unwraps_envelopes && has_envelope_schema(row);
        let in_payload = rule.drops.iter().filter(|_| is_envelope).map(|path| format!("payload.{path}"));
        let all: Vec<String> = rule.drops.iter().cloned().chain(in_payload).collect();

        let mut matched = Vec::new();
        row.rescued.retain_mut(|(pointer, value)| {
            let remainder = remove_at(rule, &all, nested(pointer, value, Some(&row.fields)), pointer);
            matched.extend(remainder.is_some().then(|| pointer.to_lowercase()));
            remainder.is_none_or(|remainder| remainder.map(|remainder| *value = remainder).is_some())
        });
        remove_all(rule, &mut row.fields, &all);
        // A rescued null shows that a column's value was copied from a field whose name differs in case. If something
        // was just removed from that field, remove the copy too.
        row.rescued.retain(|(pointer, value)| {
            let is_copy = *value == Value::Null && !is_mirror_column(rule, pointer);
            !(is_copy && matched.contains(&pointer.to_lowercase()) && remove_field(&mut row.fields, pointer))
        });
        if let Value::Struct(fields) = &mut row.fields
            && let Some((_, nulls)) = fields.iter_mut().find(|(name, _)| name == NULLS)
            && let Value::List(pointers) = nulls
        {
            pointers.retain(|pointer| {
                let pointer = pointer.plain();
                let mut name = transform::renamed(rule, nested(&pointer, &Value::Null, None));
                !all.iter().any(|path| remove_exact(&mut name, path, true))
            });
            if pointers.is_empty() {
                *nulls = Value::Null;
            }
        }

        let rescued =
            row.rescued.iter().map(|(pointer, value)| nested(pointer, &as_unknown_field(pointer, value), None));
        for remainder in [row.fields.clone()].into_iter().chain(rescued) {
            let mut remainder = transform::renamed(rule, remainder);
            if rule.format == Format::Avro {
                mark_possible_unions(&mut remainder);
            }
            let is_unresolved = |path: &&String| {
                paths::remove(&mut remainder, path)
                    || unknown_fields::check(&remainder, std::slice::from_ref(path)).is_err()
            };
            self.unresolved.extend(all.iter().filter(is_unresolved).cloned());
        }
    }
}

fn is_mirror_column(rule: &TableRule, pointer: &str) -> bool {
    transform::built_in_columns(rule.format).iter().any(|(name, _)| pointer.strip_prefix('/') == Some(name))
}

fn has_envelope_schema(row: &Row) -> bool {
    let is_null =
        matches!(paths::find(&row.fields, NULLS), Some(Value::List(it)) if it.contains(&Value::text("/schema")));
    let mut rescued = row.rescued.iter().filter(|(pointer, _)| pointer.starts_with("/schema"));
    is_null
        || transform::has_envelope_schema(&row.fields)
        || rescued.any(|(pointer, value)| transform::has_envelope_schema(&nested(pointer, value, None)))
}

/// Marks the bytes of a Protobuf field that its schema lacked, as the decoder does.
fn as_unknown_field<'a>(pointer: &str, value: &Value<'a>) -> Value<'a> {
    let is_unknown = pointer.rsplit_once("/#").is_some_and(|(_, number)| number.parse::<u32>().is_ok());
    if is_unknown { Value::inexact(Value::Null, value.clone()) } else { value.clone() }
}

/// Wraps a value in the fields that its JSON Pointer passes through.
///
/// A numeric step of the pointer can be a list index or a field name, and `drop` paths omit list indexes. The step is
/// an index only where `cells`, the row's column values, have a list. If `cells` is `None`, the step becomes a map key,
/// so that a path can match with or without it.
fn nested<'a>(pointer: &str, value: &Value<'a>, cells: Option<&Value>) -> Value<'a> {
    let mut cell = cells;
    let mut steps = Vec::new();
    for step in pointer_steps(pointer) {
        let index = step.parse::<usize>().ok();
        let is_index = matches!(cell, Some(Value::List(_)));
        cell = match cell {
            Some(Value::List(items)) => index.and_then(|at| items.get(at)),
            Some(Value::Struct(fields)) => fields.iter().find(|(name, _)| *name == step).map(|(_, inner)| inner),
            Some(Value::Map(pairs)) => pairs.iter().find(|(key, _)| key.plain() == step).map(|(_, inner)| inner),
            _ => None,
        };
        steps.push((step, is_index, index.is_some() && cells.is_none()));
    }
    steps.into_iter().rfold(value.clone(), |inner, step| match step {
        (_, true, _) => Value::List(vec![inner]),
        (key, _, true) => Value::Map(vec![(Value::Text(key.into()), inner)]),
        (name, ..) => Value::Struct(vec![(name.into(), inner)]),
    })
}

/// Applies the paths to the value that is nested in `outer` at `pointer`. Returns `None` if no path matches,
/// `Some(None)` if the whole value is removed, and otherwise the rest of the value.
fn remove_at<'a>(
    rule: &'a TableRule,
    all: &[String],
    mut outer: Value<'a>,
    pointer: &str,
) -> Option<Option<Value<'a>>> {
    if !remove_all(rule, &mut outer, all) {
        // A pointer keeps the names from before a rename.
        rule.renames.iter().find(|rename| remove_exact(&mut outer.clone(), &rename.path, true))?;
        outer = transform::renamed(rule, outer);
        remove_all(rule, &mut outer, all).then_some(())?;
    }
    Some(pointer_steps(pointer).try_fold(outer, |outer, _| match outer {
        Value::List(mut items) => items.pop(),
        Value::Map(mut pairs) => pairs.pop().map(|(_, inner)| inner),
        Value::Struct(mut fields) => fields.pop().map(|(_, inner)| inner),
        _ => None,
    }))
}

fn remove_all(rule: &TableRule, value: &mut Value, all: &[String]) -> bool {
    // In JSON a map was an object, so a path names its keys.
    all.iter().filter(|path| remove_exact(value, path, rule.format != Format::Json)).count() > 0
}

/// Removes the field that matches the path exactly. Returns true if it removed anything. If `skips_keys` is true, the
/// path may omit a map's keys.
fn remove_exact(value: &mut Value, path: &str, skips_keys: bool) -> bool {
    let mut is_found = false;
    let mut is_kept = |name: &str, inner: &mut Value, is_map: bool| {
        let rest = paths::below(path, name).filter(|_| path.starts_with(name));
        is_found |= rest == Some("")
            || rest.is_some_and(|rest| remove_exact(inner, rest, skips_keys))
                | (is_map && remove_exact(inner, path, skips_keys));
        rest != Some("")
    };
    match value {
        Value::Struct(fields) => fields.retain_mut(|(name, inner)| is_kept(name, inner, false)),
        Value::Map(pairs) => pairs.retain_mut(|(key, inner)| is_kept(&key.plain(), inner, skips_keys)),
        Value::List(items) => items.iter_mut().for_each(|item| is_found |= remove_exact(item, path, skips_keys)),
        // An object in a string column is stored as JSON text.
        Value::Text(text) if text.trim_start().starts_with(['{', '[']) => {
            let remainder = stored_json(text.as_bytes()).ok();
            if let Some(remainder) =
                remainder.and_then(|mut json| remove_exact(&mut json, path, skips_keys).then(|| json.to_string()))
            {
                *text = remainder.into();
                is_found = true;
            }
        }
        _ => {}
    }
    is_found
}

/// Marks each struct inside the value that could be a union, since it has one field.
fn mark_possible_unions(value: &mut Value) {
    let inside: Vec<&mut Value> = match value {
        Value::Struct(fields) => fields.iter_mut().map(|(_, inner)| inner).collect(),
        Value::Map(pairs) => pairs.iter_mut().map(|(_, inner)| inner).collect(),
        Value::List(items) => items.iter_mut().collect(),
        _ => return,
    };
    for inner in inside {
        mark_possible_unions(inner);
        if matches!(inner, Value::Struct(fields) if fields.len() == 1) {
            *inner = Value::Branch(std::mem::take(inner).into());
        }
    }
}
