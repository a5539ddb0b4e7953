//! Evolves a schema to hold a value: new fields add columns, and types widen where Iceberg allows it.

use std::sync::Arc;

use coldlog_common::error::Result;
use iceberg::spec::{ListType, MapType, NestedField, NestedFieldRef, PrimitiveType, Schema, StructType, Type};

use super::{Columns, NULLS, RESCUED, Value, retype::replace_fields, transform::TOMBSTONE};
use crate::library_errors::iceberg_error;

/// The column limit of a table. Without it, an object whose keys are data would add columns indefinitely.
pub const MAX_COLUMNS: usize = 1000;
/// Values nested deeper than this are stored as JSON text, because readers limit the depth of table metadata.
const MAX_DEPTH: usize = 16;
pub(super) const MAX_PRECISION: u32 = 38;
/// The doc string that marks a column whose values are all JSON, so that strings in it are quoted.
const JSON_DOC: &str = "JSON text";

/// The limits on nested columns. They are lower than `MAX_COLUMNS`, so that some columns remain for top-level fields.
#[derive(Clone, Copy)]
pub struct ColumnLimits {
    /// A struct that reaches this many fields becomes JSON text.
    pub(super) struct_fields: usize,
    /// In a table with this many columns, a new struct, list or map becomes JSON text.
    columns_before_json: usize,
    /// In a table with this many columns, structs gain no more fields.
    nested_columns: usize,
}

impl ColumnLimits {
    /// The limits of a table without a rescue column, where a value that does not fit is an error.
    const NONE: Self =
        Self { struct_fields: MAX_COLUMNS, columns_before_json: MAX_COLUMNS, nested_columns: MAX_COLUMNS };
    /// The limits for records with a schema. Their field names are never data, so a struct needs no lower limit.
    pub const TYPED: Self = Self { columns_before_json: 800, nested_columns: 900, ..Self::NONE };
    /// The limits for schemaless JSON.
    pub const JSON: Self = Self { struct_fields: 200, ..Self::TYPED };
}

/// Returns true if the column holds JSON text.
pub fn is_json(field: &NestedField) -> bool {
    field.doc.as_deref() == Some(JSON_DOC) && *field.field_type == Type::Primitive(PrimitiveType::String)
}

/// Returns true if the row would add a column to the schema or widen one.
pub fn would_grow(schema: &Schema, limits: ColumnLimits, row: &Value) -> bool {
    SchemaEvolver::of(schema, schema.highest_field_id(), limits).row(schema, row).is_some()
}

/// Returns the column that the value would get in a new table, or None if no type can be inferred.
pub fn column_for(sample: &Value) -> Option<NestedFieldRef> {
    SchemaEvolver { last_id: 0, next_id: 1, columns: 0, limits: ColumnLimits::NONE }.field(None, "", [sample], 0)
}

/// A schema that is being changed.
pub struct SchemaDraft<'a> {
    pub schema: Schema,
    /// The table's last column id. No row has been written to a column above it.
    last_id: i32,
    check: SchemaCheck<'a>,
    pub limits: ColumnLimits,
}

type SchemaCheck<'a> = Box<dyn Fn(&Schema) -> Result<()> + 'a>;

struct SchemaEvolver {
    last_id: i32,
    next_id: i32,
    columns: usize,
    limits: ColumnLimits,
}

impl<'a> SchemaDraft<'a> {
    /// Starts a draft from `schema`. Every evolved schema must pass `check`.
    pub fn new(schema: &Schema, last_id: i32, check: impl Fn(&Schema) -> Result<()> + 'a) -> Self {
        Self { schema: schema.clone(), last_id, check: Box::new(check), limits: ColumnLimits::NONE }
    }

    /// Adds the columns for a sample. Type conflicts are ignored here, and are detected when a row is written.
    pub fn absorb_sample(&mut self, sample: &Value) -> Result<()> {
        self.evolved(sample).map(|evolved| evolved.into_iter().for_each(|schema| self.schema = schema))
    }

    /// Adds the row's columns only if the row then fits, so that a bad record adds none. Returns true if any changed.
    pub fn absorb_row(&mut self, row: &Value) -> Result<bool> {
        let Some(schema) = self.evolved(row)? else { return Ok(false) };
        Columns::new(&schema)?.push(row)?;
        self.schema = schema;
        Ok(true)
    }

    /// Adds the columns for each of the row's fields that passes the check. Returns true if anything changed.
    pub fn absorb_fields(&mut self, row: &Value) -> bool {
        match (self.evolved(row), row) {
            (Ok(evolved), _) => evolved.map(|schema| self.schema = schema).is_some(),
            (_, Value::Struct(fields)) if fields.len() > 1 => {
                let halves = fields.chunks(fields.len().div_ceil(2));
                halves.filter(|half| self.absorb_fields(&Value::Struct(half.to_vec()))).count() > 0
            }
            _ => false,
        }
    }

    fn evolved(&self, row: &Value) -> Result<Option<Schema>> {
        let Some(fields) = SchemaEvolver::of(&self.schema, self.last_id, self.limits).row(&self.schema, row) else {
            return Ok(None);
        };
        let schema = self.with_fields(fields)?;
        (self.check)(&schema).map(|()| Some(schema))
    }

    fn with_fields(&self, fields: Vec<NestedFieldRef>) -> Result<Schema> {
        Schema::builder()
            .with_fields(fields)
            .with_identifier_field_ids(self.schema.identifier_field_ids())
            .build()
            .map_err(iceberg_error)
    }

    /// Renames a column. It keeps its id, and therefore its data.
    pub fn rename(&mut self, path: &str, name: &str) -> Result<()> {
        if let Some(id) = self.schema.field_by_name_case_insensitive(path).map(|field| field.id) {
            self.schema = self.with_fields(replace_fields(self.schema.as_struct(), &mut |field| {
                (field.id == id).then(|| NestedField { name: name.into(), ..NestedField::clone(field) }.into())
            }))?;
        }
        Ok(())
    }
}

fn retyped(field: &NestedField, kind: Type) -> NestedField {
    NestedField { field_type: Box::new(kind), ..field.clone() }
}

impl SchemaEvolver {
    fn of(schema: &Schema, last_id: i32, limits: ColumnLimits) -> Self {
        let next_id = last_id.max(schema.highest_field_id()) + 1;
        Self { last_id, next_id, columns: schema.field_id_to_fields().len(), limits }
    }

    /// Returns the schema's new fields. Here and in the methods below, None means that nothing changes.
    fn row(&mut self, schema: &Schema, row: &Value) -> Option<Vec<NestedFieldRef>> {
        let Value::Struct(fields) = row else { return None };
        self.fields(schema.as_struct().fields(), fields, 0)
    }

    fn fields(&mut self, old: &[NestedFieldRef], values: &super::Fields, depth: usize) -> Option<Vec<NestedFieldRef>> {
        let mut new: Option<Vec<NestedFieldRef>> = None;
        for (name, value) in values.iter().filter(|(name, value)| !name.is_empty() && !value.is_blank()) {
            let fields = new.as_deref().unwrap_or(old);
            let can_add = match depth {
                // These built-in columns may exceed the limit, because release 0.1.0 could fill a table without them.
                0 => self.columns < MAX_COLUMNS || [RESCUED, TOMBSTONE, NULLS].contains(&&**name),
                _ => self.columns < self.limits.nested_columns && fields.len() < self.limits.struct_fields,
            };
            let mut at = fields.iter().position(|field| field.name == *name);
            if at.is_none() && can_add {
                let lower = name.to_lowercase();
                at = fields.iter().position(|field| field.name.to_lowercase() == lower);
            } else if at.is_none() {
                continue;
            }
            let Some(field) = self.field(at.map(|at| &fields[at]), name, [value], depth) else { continue };
            let fields = new.get_or_insert_with(|| old.to_vec());
            match at {
                Some(at) => fields[at] = field,
                None => fields.push(field),
            }
        }
        new
    }

    fn field<'a>(
        &mut self,
        old: Option<&NestedFieldRef>,
        name: &str,
        values: impl IntoIterator<Item = &'a Value<'a>>,
        depth: usize,
    ) -> Option<NestedFieldRef> {
        let mut new = None;
        let columns_before = self.columns;
        let is_empty = old.is_none_or(|old| old.id > self.last_id);
        let is_at_limit = depth + 1 >= MAX_DEPTH || self.columns >= self.limits.columns_before_json && name != NULLS;
        for value in values.into_iter().filter(|_| old.is_none_or(|old| !is_json(old))) {
            let kind = new.as_ref().or(old.map(|old| &*old.field_type));
            let mut becomes_json = match (kind, value.unbranched(true)) {
                // Only a column without rows can become JSON, because existing text would be misread as JSON.
                (None | Some(Type::Primitive(PrimitiveType::String)), Value::JsonText) => is_empty,
                (None, value) => is_at_limit && value.is_nested() && !value.is_blank(),
                _ => false,
            };
            if !becomes_json {
                new = self.kind(kind, is_empty, value, depth + 1).or(new);
                let is_wide = |fields: &StructType| fields.fields().len() >= self.limits.struct_fields;
                becomes_json = is_empty
                    && match &new {
                        Some(Type::Struct(fields)) => is_wide(fields),
                        // Iceberg stores no doc for a list's element or a map's value, so nothing would mark them as
                        // JSON.
                        Some(Type::List(list)) => is_json(&list.element_field),
                        Some(Type::Map(map)) => is_json(&map.value_field),
                        _ => false,
                    };
            }
            if becomes_json {
                self.columns = columns_before;
                let field = self.with_type(old, name, PrimitiveType::String.into());
                return Some(field.with_doc(JSON_DOC).into());
            }
        }
        new.map(|kind| self.with_type(old, name, kind).into())
    }

    fn with_type(&mut self, old: Option<&NestedFieldRef>, name: &str, kind: Type) -> NestedField {
        match old {
            Some(old) => retyped(old, kind),
            None => NestedField::optional(self.id(), name, kind),
        }
    }

    fn id(&mut self) -> i32 {
        self.columns += 1;
        self.next_id += 1;
        self.next_id - 1
    }

    fn kind(&mut self, old: Option<&Type>, is_empty: bool, value: &Value, depth: usize) -> Option<Type> {
        let struct_type = |fields: Vec<NestedFieldRef>| Type::Struct(StructType::new(fields));
        let list_type = |element: NestedFieldRef| Type::List(ListType::new(element));
        let map_type = |key: NestedFieldRef, value: NestedFieldRef| Type::Map(MapType::new(key, value));
        match (old, value.unbranched(old.is_none_or(Type::is_struct)).nearest()) {
            // A column that was created before its field became a union represents one branch. It must not be widened
            // to the type of another branch.
            (Some(Type::Primitive(_)), _) if matches!(value, Value::Branch(_)) => None,
            (None, Value::Struct(fields)) => self.fields(&[], fields, depth).map(struct_type),
            (Some(Type::Struct(old)), Value::Struct(fields)) => {
                self.fields(old.fields(), fields, depth).map(struct_type)
            }
            (None, Value::List(items)) => self.field(None, "element", items, depth).map(list_type),
            (Some(Type::List(old)), Value::List(items)) => {
                self.field(Some(&old.element_field), "element", items, depth).map(list_type)
            }
            (None, Value::Map(pairs)) => {
                let key = inferred_type(&pairs.first()?.0)?;
                let value = self.field(None, "value", pairs.iter().map(|(_, value)| value), depth)?;
                Some(map_type(Arc::new(NestedField::map_key_element(self.id(), key.into())), value))
            }
            (Some(Type::Map(old)), Value::Map(pairs)) => {
                let value = self.field(Some(&old.value_field), "value", pairs.iter().map(|(_, value)| value), depth)?;
                Some(map_type(old.key_field.clone(), value))
            }
            (Some(Type::Map(old)), Value::Struct(fields)) => {
                let value =
                    self.field(Some(&old.value_field), "value", fields.iter().map(|(_, value)| value), depth)?;
                Some(map_type(old.key_field.clone(), value))
            }
            (None, value) => inferred_type(value).map(Into::into),
            (Some(Type::Primitive(old)), value) => widened(old, is_empty, value).map(Into::into),
            _ => None,
        }
    }
}

/// Returns the type of a new column for a scalar.
pub(super) fn inferred_type(value: &Value) -> Option<PrimitiveType> {
    Some(match value {
        Value::Boolean(_) => PrimitiveType::Boolean,
        Value::Int(_) => PrimitiveType::Int,
        Value::Long(_) => PrimitiveType::Long,
        Value::Float(_) => PrimitiveType::Float,
        Value::Double(_) => PrimitiveType::Double,
        Value::Decimal { precision, scale, .. } => {
            PrimitiveType::Decimal { precision: (*precision).into(), scale: (*scale).into() }
        }
        Value::Number(text) if text.contains(['.', 'e', 'E']) => PrimitiveType::Double,
        Value::Number(_) if value.as_long().is_some() => PrimitiveType::Long,
        Value::Number(_) if value.as_decimal(MAX_PRECISION as u8, 0).is_some() => {
            PrimitiveType::Decimal { precision: MAX_PRECISION, scale: 0 }
        }
        Value::Number(_) | Value::Text(_) => PrimitiveType::String,
        Value::Date(_) => PrimitiveType::Date,
        Value::Time(_) => PrimitiveType::Time,
        Value::Timestamp(_) => PrimitiveType::Timestamp,
        Value::Timestamptz(_) => PrimitiveType::Timestamptz,
        Value::Bytes(_) => PrimitiveType::Binary,
        Value::Uuid(_) => PrimitiveType::Uuid,
        Value::Inexact(_)
        | Value::JsonText
        | Value::Null
        | Value::List(_)
        | Value::Map(_)
        | Value::Struct(_)
        | Value::Branch(_) => return None,
    })
}

/// Returns the wider type that the value needs, if any. A column without rows may also change in ways that Iceberg
/// forbids once it has rows.
fn widened(old: &PrimitiveType, is_empty: bool, value: &Value) -> Option<PrimitiveType> {
    use PrimitiveType::*;
    let new = inferred_type(value)?;
    let is_untyped = matches!(value, Value::Number(_));
    match (old, &new) {
        (Int, Long) if !is_untyped || value.as_int().is_none() => Some(Long),
        (Float, Double) if !is_untyped || value.as_float().is_none() => Some(Double),
        (Decimal { precision, scale }, _) if is_untyped => {
            let needs_more = value.as_decimal(*precision as u8, *scale as u8).is_none()
                && value.as_decimal(MAX_PRECISION as u8, *scale as u8).is_some();
            needs_more.then_some(Decimal { precision: MAX_PRECISION, scale: *scale })
        }
        (Decimal { precision, scale }, Decimal { precision: wider, scale: same })
            if wider > precision && same == scale =>
        {
            Some(new)
        }
        (Long, Double | Decimal { .. }) if is_empty && is_untyped => Some(new),
        _ => None,
    }
}
