//! Removes dropped fields from a row that was stored before they were dropped.
//!
//! The row may be its record's only copy, and it no longer shows which names stood beside each other, or which structs
//! are unions. So only a path's exact spelling is removed. A field that a path could also mean is reported.

use std::collections::BTreeSet;

use super::stored_row::remove_field;
use crate::mirror::{
    decode::stored_json,
    rows::{
        NULLS, Value, paths, pointer_steps,
        transform::{self, Row},
    },
    settings::{Format, TableRule},
};

pub struct StoredDrops<'a> {
    rule: &'a TableRule,
    unwraps_envelopes: bool,
    /// The paths that may mean a field which a row still has.
    pub unresolved: BTreeSet<String>,
}

impl<'a> StoredDrops<'a> {
    pub fn new(rule: &'a TableRule, unwraps_envelopes: bool) -> Self {
        Self { rule, unwraps_envelopes, unresolved: BTreeSet::new() }
    }

    pub fn apply<'r>(&mut self, row: &mut Row<'r>)
    where
        'a: 'r,
    {
        let rule = self.rule;
        let has_null_schema =
            matches!(paths::find(&row.fields, NULLS), Some(Value::List(it)) if it.contains(&Value::text("/schema")));
        let is_envelope = self.unwraps_envelopes && (has_null_schema || transform::has_envelope_schema(&row.fields));
        let in_payload = rule.drops.iter().filter(|_| is_envelope).map(|path| format!("payload.{path}"));
        let all: Vec<String> = rule.drops.iter().cloned().chain(in_payload).collect();

        remove_all(&mut row.fields, &all);
        let mut has_lost_rescued = false;
        row.rescued.retain_mut(|(pointer, value)| {
            let left = remove_at(rule, &all, pointer, value);
            has_lost_rescued |= left.is_some();
            left.is_none_or(|left| left.map(|left| *value = left).is_some())
        });
        if has_lost_rescued {
            // A rescued null says that its cell is a copy of a value with another spelling, which may be the dropped one.
            row.rescued.retain(|(pointer, value)| *value != Value::Null || !remove_field(&mut row.fields, pointer));
        }
        if let Value::Struct(fields) = &mut row.fields
            && let Some((_, nulls)) = fields.iter_mut().find(|(name, _)| name == NULLS)
            && let Value::List(pointers) = nulls
        {
            pointers.retain(|pointer| remove_at(rule, &all, &pointer.plain(), &Value::Null).is_none());
            if pointers.is_empty() {
                *nulls = Value::Null;
            }
        }

        let rescued = row.rescued.iter().map(|(pointer, value)| nested(pointer, value));
        for left in [row.fields.clone()].into_iter().chain(rescued) {
            let mut left = transform::renamed(rule, left);
            if rule.format == Format::Avro {
                as_unions(&mut left);
            }
            let is_unresolved = |path: &&String| paths::remove(&mut left, path);
            self.unresolved.extend(all.iter().filter(is_unresolved).cloned());
        }
    }
}

/// The value inside the fields that its JSON Pointer goes through.
fn nested<'a>(pointer: &str, value: &Value<'a>) -> Value<'a> {
    let steps: Vec<String> = pointer_steps(pointer).collect();
    // A number may be a list's index, which a path leaves out, or a key. A map is searched in both ways.
    steps.into_iter().rfold(value.clone(), |inner, step| match step.parse::<usize>() {
        Ok(_) => Value::Map(vec![(Value::Text(step.into()), inner)]),
        Err(_) => Value::Struct(vec![(step.into(), inner)]),
    })
}

/// None if no path reaches the value at this JSON Pointer. Otherwise, what is left of the value, if anything.
fn remove_at<'a>(rule: &'a TableRule, all: &[String], pointer: &str, value: &Value<'a>) -> Option<Option<Value<'a>>> {
    let mut outer = nested(pointer, value);
    if !remove_all(&mut outer, all) {
        // A pointer keeps the names from before a rename.
        outer = transform::renamed(rule, outer);
        remove_all(&mut outer, all).then_some(())?;
    }
    Some(pointer_steps(pointer).try_fold(outer, |outer, _| match outer {
        Value::Map(mut pairs) => pairs.pop().map(|(_, inner)| inner),
        Value::Struct(mut fields) => fields.pop().map(|(_, inner)| inner),
        _ => None,
    }))
}

fn remove_all(value: &mut Value, all: &[String]) -> bool {
    all.iter().filter(|path| remove_exact(value, path)).count() > 0
}

/// Returns true if it removed anything.
fn remove_exact(value: &mut Value, path: &str) -> bool {
    let mut is_found = false;
    let mut stays = |name: &str, inner: &mut Value, is_map: bool| {
        let rest = paths::below(path, name).filter(|_| path.starts_with(name));
        is_found |= rest == Some("")
            || rest.is_some_and(|rest| remove_exact(inner, rest)) | (is_map && remove_exact(inner, path));
        rest != Some("")
    };
    match value {
        Value::Struct(fields) => fields.retain_mut(|(name, inner)| stays(name, inner, false)),
        Value::Map(pairs) => pairs.retain_mut(|(key, inner)| stays(&key.plain(), inner, true)),
        Value::List(items) => items.iter_mut().for_each(|item| is_found |= remove_exact(item, path)),
        // An object in a string column is stored as JSON text.
        Value::Text(text) if text.trim_start().starts_with(['{', '[']) => {
            let left = stored_json(text.as_bytes()).ok();
            if let Some(left) = left.and_then(|mut json| remove_exact(&mut json, path).then(|| json.to_string())) {
                *text = left.into();
                is_found = true;
            }
        }
        _ => {}
    }
    is_found
}

/// Marks each struct inside the value that could be a union, since it has one field.
fn as_unions(value: &mut Value) {
    let inside: Vec<&mut Value> = match value {
        Value::Struct(fields) => fields.iter_mut().map(|(_, inner)| inner).collect(),
        Value::Map(pairs) => pairs.iter_mut().map(|(_, inner)| inner).collect(),
        Value::List(items) => items.iter_mut().collect(),
        _ => return,
    };
    for inner in inside {
        as_unions(inner);
        if matches!(inner, Value::Struct(fields) if fields.len() == 1) {
            *inner = Value::Branch(std::mem::take(inner).into());
        }
    }
}
