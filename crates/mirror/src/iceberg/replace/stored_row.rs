//! Reads a stored row back as values, so that it can be written under other column types.

use std::collections::HashSet;

use arrow_array::{Array, ArrayRef, RecordBatch, cast::AsArray, types::*};
use coldlog_common::error::{Result, bail};
use iceberg::spec::{NestedField, NestedFieldRef, PrimitiveType, Schema, Type};

use crate::{
    decode::stored_json,
    rows::{
        Fields, NULLS, RESCUED, Value,
        evolve::{MAX_COLUMNS, is_json},
        pointer_steps, transform,
        transform::Row,
    },
    settings::{Format, TableRule},
};

/// Reads the row at `at` of a batch that has the old schema. `changed` names the top-level columns that change.
pub fn read<'a>(
    rule: &TableRule,
    [old, new]: [&'a Schema; 2],
    changed: &HashSet<String>,
    rows: &'a RecordBatch,
    at: usize,
) -> Result<Row<'a>> {
    let reader = RowReader { old, new };
    let mut fields = reader.fields(old.as_struct().fields(), rows.columns(), at)?;
    let rescued = fields.extract_if(.., |(name, _)| name == RESCUED).next();
    let rescued = match rescued {
        None => Vec::new(),
        Some((_, Value::Text(std::borrow::Cow::Borrowed(json))))
            if let Ok(Value::Struct(rescued)) = stored_json(json.as_bytes()) =>
        {
            rescued
        }
        Some(_) => bail!(Refused, "another engine has put something other than a JSON object in {RESCUED}"),
    };
    let nulls = match fields.iter().find(|(name, _)| name == NULLS) {
        Some((_, Value::List(pointers))) => pointers.clone(),
        _ => Vec::new(),
    };
    // A rescued value may fit its column's new type, so put it back into the row. Only a JSON table allows that: in
    // other formats, the value lost its type when it was rescued as JSON.
    let is_changed = |pointer: &str| {
        rule.format == Format::Json
            && pointer_steps(pointer).next().is_some_and(|name| changed.contains(&name.to_lowercase()))
    };
    let mut row = Row { fields: Value::Struct(fields), rescued: Vec::new() };
    for (pointer, value) in rescued {
        if !is_changed(&pointer) {
            row.rescued.push((pointer, value));
        } else if value == Value::Null && remove_field(&mut row.fields, &pointer) {
            // The record had spelled the field's name in another case.
        } else if let Some(place) = find_or_insert(&mut row.fields, &pointer) {
            *place = value;
        } else {
            row.rescued.push((pointer, value));
        }
    }
    // Put back the fields that were explicitly null, because a column that becomes a map or JSON text can store them.
    for pointer in nulls.iter().map(Value::plain).filter(|pointer| is_changed(pointer)) {
        find_or_insert(&mut row.fields, &pointer);
    }
    transform::read_times(rule, &mut row.fields);
    Ok(row)
}

/// Removes the field that a JSON Pointer names. Returns false if the pointer's parent is not an object.
pub fn remove_field(row: &mut Value, pointer: &str) -> bool {
    let Some((parent, _)) = pointer.rsplit_once('/') else { return false };
    let Some(Value::Struct(fields)) = find_or_insert(row, parent) else { return false };
    let name = pointer_steps(pointer).last().unwrap_or_default();
    if let Some(at) = fields.iter().take(MAX_COLUMNS).position(|(own, _)| *own == name) {
        fields.remove(at);
    }
    true
}

/// Finds the value that a JSON Pointer names, and adds it as null if it is an object's missing field.
fn find_or_insert<'v, 'a>(row: &'v mut Value<'a>, pointer: &str) -> Option<&'v mut Value<'a>> {
    pointer_steps(pointer).try_fold(row, |parent, step| match parent {
        Value::List(items) => items.get_mut(step.parse::<usize>().ok()?),
        Value::Map(pairs) => pairs.iter_mut().find(|(key, _)| key.plain() == step).map(|(_, value)| value),
        Value::Struct(fields) => {
            // Limit the search, because a row may have any number of rescued fields. Only a stored field can have this
            // name, and those come first.
            let at = fields.iter().take(MAX_COLUMNS).position(|(name, _)| *name == step).unwrap_or_else(|| {
                fields.push((step.into(), Value::Null));
                fields.len() - 1
            });
            Some(&mut fields[at].1)
        }
        _ => None,
    })
}

struct RowReader<'a> {
    old: &'a Schema,
    new: &'a Schema,
}

impl<'a> RowReader<'a> {
    /// Reads a struct's fields. Null fields are left out, as in a record that lacks them.
    fn fields(&self, fields: &'a [NestedFieldRef], arrays: &'a [ArrayRef], at: usize) -> Result<Fields<'a>> {
        let present = fields.iter().zip(arrays).filter(|(_, array)| array.is_valid(at));
        present.map(|(field, array)| Ok((field.name.as_str().into(), self.value(field, array, at)?))).collect()
    }

    /// Reads one value. The arrays have the old schema's types, since `StoredFile::read` casts them.
    fn value(&self, field: &'a NestedField, array: &'a ArrayRef, at: usize) -> Result<Value<'a>> {
        let items = |offsets: &[i32]| offsets[at] as usize..offsets[at + 1] as usize;
        Ok(match &*field.field_type {
            _ if array.is_null(at) => Value::Null,
            Type::Struct(inner) => Value::Struct(self.fields(inner.fields(), array.as_struct().columns(), at)?),
            Type::List(list) => {
                let array = array.as_list::<i32>();
                let item = |at| self.value(&list.element_field, array.values(), at);
                Value::List(items(array.value_offsets()).map(item).collect::<Result<_>>()?)
            }
            Type::Map(map) => {
                let array = array.as_map();
                let pair = |at| {
                    Ok((
                        self.value(&map.key_field, array.keys(), at)?,
                        self.value(&map.value_field, array.values(), at)?,
                    ))
                };
                Value::Map(items(array.value_offsets()).map(pair).collect::<Result<_>>()?)
            }
            Type::Primitive(PrimitiveType::String) => self.text(field, array.as_string::<i32>().value(at)),
            Type::Primitive(kind) if let Some(value) = scalar(kind, array, at) => value,
            other => bail!(Refused, "column {} has the type {other}, which the mirror cannot read", field.name),
        })
    }

    /// Reads a string. Release 0.1.0 stored objects and lists in string columns as JSON text, which is parsed when the
    /// column is declared `json`.
    fn text(&self, field: &NestedField, text: &'a str) -> Value<'a> {
        let becomes_json = || {
            let successor = self.old.name_by_field_id(field.id).and_then(|name| self.new.field_by_name(name));
            successor.is_some_and(|new| is_json(new))
        };
        let is_json = is_json(field) || text.starts_with(['{', '[']) && becomes_json();
        is_json.then(|| stored_json(text.as_bytes()).ok()).flatten().unwrap_or(Value::text(text))
    }
}

fn scalar<'a>(kind: &PrimitiveType, array: &'a ArrayRef, at: usize) -> Option<Value<'a>> {
    use PrimitiveType::*;
    Some(match kind {
        Boolean => Value::Boolean(array.as_boolean_opt()?.value(at)),
        Int => Value::Int(array.as_primitive_opt::<Int32Type>()?.value(at)),
        Long => Value::Long(array.as_primitive_opt::<Int64Type>()?.value(at)),
        Float => Value::Float(array.as_primitive_opt::<Float32Type>()?.value(at)),
        Double => Value::Double(array.as_primitive_opt::<Float64Type>()?.value(at)),
        Decimal { precision, scale } => Value::Decimal {
            unscaled: array.as_primitive_opt::<Decimal128Type>()?.value(at),
            precision: *precision as u8,
            scale: *scale as u8,
        },
        Date => Value::Date(array.as_primitive_opt::<Date32Type>()?.value(at)),
        Time => Value::Time(array.as_primitive_opt::<Time64MicrosecondType>()?.value(at)),
        Timestamp => Value::Timestamp(array.as_primitive_opt::<TimestampMicrosecondType>()?.value(at)),
        Timestamptz => Value::Timestamptz(array.as_primitive_opt::<TimestampMicrosecondType>()?.value(at)),
        Uuid => Value::Uuid(array.as_fixed_size_binary_opt()?.value(at).try_into().ok()?),
        Fixed(_) => Value::bytes(Some(array.as_fixed_size_binary_opt()?.value(at))),
        Binary => Value::bytes(Some(array.as_binary_opt::<i64>()?.value(at))),
        _ => return None,
    })
}
