//! Plans the type changes that Iceberg cannot make in place. Such a column is replaced by one with a new id.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use coldlog_common::error::Result;
use iceberg::spec::{ListType, MapType, NestedField, NestedFieldRef, PrimitiveType, Schema, StructType, Type};

use super::{
    Value,
    evolve::{ColumnLimits, MAX_PRECISION, column_for, inferred_type, is_json},
};
use crate::library_errors::iceberg_error;

/// The planned type changes. The id of a field, list element or map value maps to a field with its new type and doc.
#[derive(Clone, Default)]
pub struct NewTypes(pub BTreeMap<i32, NestedFieldRef>);

/// A schema in which some columns are replaced.
pub struct Retyped {
    pub schema: Schema,
    /// The old id and the new id of each replaced column.
    pub ids: Vec<[i32; 2]>,
}

impl NewTypes {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Adds the wider types that this row needs. The fields in `fixed` keep their types.
    pub fn widen_for(&mut self, fields: &StructType, row: &Value, fixed: &HashSet<i32>, limits: ColumnLimits) {
        let Value::Struct(values) = row else { return };
        for (name, value) in values {
            if let Some(field) = fields.field_by_name(name) {
                self.widen_field(field, value, fixed, limits);
            }
        }
    }

    fn widen_field(&mut self, field: &NestedFieldRef, value: &Value, fixed: &HashSet<i32>, limits: ColumnLimits) {
        let kind = self.0.get(&field.id).unwrap_or(field).clone();
        match (&*kind.field_type, value.unbranched(kind.field_type.is_struct())) {
            _ if fixed.contains(&field.id) => {}
            (Type::Primitive(_), _) if matches!(value, Value::Branch(_)) => {}
            // A struct that is exactly at the limit becomes JSON text when it needs another field. One that is over the
            // limit was written by release 0.1.0, and stays a struct because queries rely on its fields.
            (Type::Struct(fields), Value::Struct(values))
                if fields.fields().len() == limits.struct_fields
                    && values.iter().any(|(name, value)| !value.is_blank() && fields.field_by_name(name).is_none())
                    && !has_any(&kind, fixed) =>
            {
                self.0.extend(column_for(&Value::JsonText).map(|json| (field.id, json)));
            }
            (Type::Struct(fields), value) => self.widen_for(fields, value, fixed, limits),
            (Type::List(list), Value::List(items)) => {
                items.iter().for_each(|item| self.widen_field(&list.element_field, item, fixed, limits))
            }
            (Type::Map(map), Value::Map(pairs)) => {
                pairs.iter().for_each(|(_, item)| self.widen_field(&map.value_field, item, fixed, limits))
            }
            (Type::Primitive(old), value) if let Some(wider) = wider(old, value) => {
                self.0.insert(field.id, NestedField::optional(0, "", wider.into()).into());
            }
            _ => {}
        }
    }

    /// Returns the schema with the columns replaced. `last_id` is the highest column id that the table has assigned.
    pub fn apply(&self, schema: &Schema, last_id: i32) -> Result<Retyped> {
        let mut last_id = last_id;
        let mut ids = Vec::new();
        let fields = replace_fields(schema.as_struct(), &mut |field| {
            let new = renumbered(&self.retyped(field)?, &mut last_id);
            ids.push([field.id, new.id]);
            Some(new)
        });
        let schema = Schema::builder().with_fields(fields).with_identifier_field_ids(schema.identifier_field_ids());
        Ok(Retyped { schema: schema.build().map_err(iceberg_error)?, ids })
    }

    /// Returns the field with its planned type, or None if it has none. Query engines cannot replace a list's element
    /// or a map's value alone, so the whole list or map changes with it.
    fn retyped(&self, field: &NestedFieldRef) -> Option<NestedFieldRef> {
        let (kind, doc) = match (self.0.get(&field.id), &*field.field_type) {
            (Some(new), _) if is_json(new) || is_json(field) => (*new.field_type.clone(), new.doc.clone()),
            (Some(new), _) => (*new.field_type.clone(), field.doc.clone()),
            (_, Type::List(list)) => (Type::List(ListType::new(self.retyped(&list.element_field)?)), field.doc.clone()),
            (_, Type::Map(map)) => {
                (Type::Map(MapType::new(map.key_field.clone(), self.retyped(&map.value_field)?)), field.doc.clone())
            }
            _ => return None,
        };
        // Iceberg stores no doc for a list's element or a map's value, so only a whole list or map can be JSON text.
        let inner = match &kind {
            Type::List(list) => Some(&list.element_field),
            Type::Map(map) => Some(&map.value_field),
            _ => None,
        };
        let whole = inner.filter(|inner| is_json(inner)).map(|json| (*json.field_type.clone(), json.doc.clone()));
        let (kind, doc) = whole.unwrap_or((kind, doc));
        Some(NestedField { doc, ..NestedField::optional(field.id, &field.name, kind) }.into())
    }
}

/// Returns true if the field, or one inside it, has one of these ids.
fn has_any(field: &NestedField, ids: &HashSet<i32>) -> bool {
    ids.contains(&field.id)
        || matches!(&*field.field_type, Type::Struct(inner) if inner.fields().iter().any(|field| has_any(field, ids)))
}

/// Returns a type that holds both the column's numbers and this value. Integers widen to decimals, and both to doubles.
fn wider(old: &PrimitiveType, value: &Value) -> Option<PrimitiveType> {
    use PrimitiveType::*;
    match (old, inferred_type(value)?) {
        (Int | Long, _) if value.as_long().is_some() => None,
        (Decimal { precision, scale }, _) if value.as_decimal(*precision as u8, *scale as u8).is_some() => None,
        (Int | Long | Decimal { .. }, Float | Double) if value.as_double().is_some() => Some(Double),
        (Int | Long, Decimal { scale, .. }) => Some(Decimal { precision: MAX_PRECISION, scale }),
        (Decimal { scale: smaller, .. }, Decimal { scale, .. }) if scale > *smaller => {
            Some(Decimal { precision: MAX_PRECISION, scale })
        }
        _ => None,
    }
}

/// Returns the fields after applying `replace` at every depth. A field is kept where `replace` returns None.
pub fn replace_fields(
    fields: &StructType,
    replace: &mut impl FnMut(&NestedFieldRef) -> Option<NestedFieldRef>,
) -> Vec<NestedFieldRef> {
    fn inside(
        field: &NestedFieldRef,
        replace: &mut impl FnMut(&NestedFieldRef) -> Option<NestedFieldRef>,
    ) -> NestedFieldRef {
        let kind = match &*field.field_type {
            Type::Struct(fields) => Type::Struct(StructType::new(replace_fields(fields, replace))),
            Type::List(list) => Type::List(ListType::new(inside(&list.element_field, replace))),
            Type::Map(map) => Type::Map(MapType::new(map.key_field.clone(), inside(&map.value_field, replace))),
            _ => return field.clone(),
        };
        Arc::new(NestedField { field_type: kind.into(), ..NestedField::clone(field) })
    }
    let replaced = |field: &NestedFieldRef| {
        let field = inside(field, replace);
        replace(&field).unwrap_or(field)
    };
    fields.fields().iter().map(replaced).collect()
}

/// Returns the field with new ids for itself and for every field inside it.
fn renumbered(field: &NestedFieldRef, last_id: &mut i32) -> NestedFieldRef {
    *last_id += 1;
    let id = *last_id;
    let mut inner = |field| renumbered(field, last_id);
    let kind = match &*field.field_type {
        Type::Struct(fields) => Type::Struct(StructType::new(fields.fields().iter().map(inner).collect())),
        Type::List(list) => Type::List(ListType::new(inner(&list.element_field))),
        Type::Map(map) => Type::Map(MapType::new(inner(&map.key_field), inner(&map.value_field))),
        other => other.clone(),
    };
    Arc::new(NestedField { id, field_type: kind.into(), ..NestedField::clone(field) })
}

/// Returns true if the column `actual` can represent every value of `wanted` in the same way.
pub fn can_hold(actual: &NestedField, wanted: &NestedField) -> bool {
    use PrimitiveType::*;
    match (&*actual.field_type, &*wanted.field_type) {
        (Type::Primitive(Long), Type::Primitive(Int)) | (Type::Primitive(Double), Type::Primitive(Float)) => true,
        (
            Type::Primitive(Decimal { precision, scale }),
            Type::Primitive(Decimal { precision: smaller, scale: same }),
        ) => precision >= smaller && scale == same,
        (Type::List(actual), Type::List(wanted)) => can_hold(&actual.element_field, &wanted.element_field),
        (Type::Map(actual), Type::Map(wanted)) => can_hold(&actual.value_field, &wanted.value_field),
        (Type::Struct(actual), Type::Struct(wanted)) => wanted
            .fields()
            .iter()
            .all(|wanted| actual.field_by_name(&wanted.name).is_some_and(|actual| can_hold(actual, wanted))),
        (actual_type, wanted_type) => actual_type == wanted_type && is_json(actual) == is_json(wanted),
    }
}
