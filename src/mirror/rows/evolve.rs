//! Grows a schema to hold a value: new fields add columns, and types widen where Iceberg allows it.

use std::sync::Arc;

use iceberg::spec::{ListType, MapType, NestedField, NestedFieldRef, PrimitiveType, Schema, StructType, Type};

use super::{Columns, Value};
use crate::error::{Result, bail};

/// An object whose keys are data would otherwise add columns without end.
const MAX_COLUMNS: usize = 1000;
/// What lies deeper is kept as JSON text. Readers limit the depth of the table's metadata.
const MAX_DEPTH: usize = 16;
const MAX_PRECISION: u32 = 38;

/// A schema that is being changed.
pub struct Draft<'a> {
    pub schema: Schema,
    /// The table's last column id. No row has been written to a column above it.
    last_id: i32,
    check: Check<'a>,
}

type Check<'a> = Box<dyn Fn(&Schema) -> Result<()> + 'a>;

struct Growth {
    last_id: i32,
    next_id: i32,
}

impl<'a> Draft<'a> {
    /// Each schema that it grows to has to pass `check`.
    pub fn new(schema: &Schema, last_id: i32, check: impl Fn(&Schema) -> Result<()> + 'a) -> Self {
        Self { schema: schema.clone(), last_id, check: Box::new(check) }
    }

    /// For a value that stands for a type. Fields that clash with their columns are left for each row to find.
    pub fn absorb_sample(&mut self, sample: &Value) -> Result<()> {
        self.grown(sample).map(|grown| grown.into_iter().for_each(|schema| self.schema = schema))
    }

    /// Only if the row then fits, so that a bad record leaves no column behind. Gives whether anything changed.
    pub fn absorb_row(&mut self, row: &Value) -> Result<bool> {
        let Some(schema) = self.grown(row)? else { return Ok(false) };
        Columns::new(&schema)?.push(row)?;
        self.schema = schema;
        Ok(true)
    }

    fn grown(&self, row: &Value) -> Result<Option<Schema>> {
        let mut growth =
            Growth { last_id: self.last_id, next_id: self.last_id.max(self.schema.highest_field_id()) + 1 };
        let Value::Struct(fields) = row else { return Ok(None) };
        let Some(fields) = growth.fields(self.schema.as_struct().fields(), fields, 0)? else { return Ok(None) };
        let schema = self.with_fields(fields)?;
        if schema.field_id_to_fields().len() > MAX_COLUMNS {
            return too_many();
        }
        (self.check)(&schema).map(|()| Some(schema))
    }

    fn with_fields(&self, fields: Vec<NestedFieldRef>) -> Result<Schema> {
        Ok(Schema::builder()
            .with_fields(fields)
            .with_identifier_field_ids(self.schema.identifier_field_ids())
            .build()?)
    }

    /// The column keeps its id, and so its rows.
    pub fn rename(&mut self, path: &str, name: &str) -> Result<()> {
        fn renamed(field: &NestedFieldRef, id: i32, name: &str) -> NestedFieldRef {
            let inner = |field| renamed(field, id, name);
            let kind = match &*field.field_type {
                Type::Struct(inside) => Type::Struct(StructType::new(inside.fields().iter().map(inner).collect())),
                Type::List(list) => Type::List(ListType::new(inner(&list.element_field))),
                Type::Map(map) => Type::Map(MapType::new(map.key_field.clone(), inner(&map.value_field))),
                other => other.clone(),
            };
            Arc::new(NestedField {
                name: if field.id == id { name } else { &field.name }.into(),
                ..retyped(field, kind)
            })
        }
        if let Some(id) = self.schema.field_by_name_case_insensitive(path).map(|field| field.id) {
            self.schema = self
                .with_fields(self.schema.as_struct().fields().iter().map(|field| renamed(field, id, name)).collect())?;
        }
        Ok(())
    }
}

fn too_many<T>() -> Result<T> {
    bail!(
        Invalid,
        "its new fields would take the table past {MAX_COLUMNS} columns; declare their parent as a map or a string"
    )
}

fn retyped(field: &NestedField, kind: Type) -> NestedField {
    NestedField { field_type: Box::new(kind), ..field.clone() }
}

impl Growth {
    /// Throughout, none means no change.
    fn fields(
        &mut self,
        old: &[NestedFieldRef],
        values: &super::Fields,
        depth: usize,
    ) -> Result<Option<Vec<NestedFieldRef>>> {
        let mut new: Option<Vec<NestedFieldRef>> = None;
        for (name, value) in values.iter().filter(|(_, value)| !value.is_blank()) {
            let (fields, lower) = (new.as_deref().unwrap_or(old), name.to_lowercase());
            let at = fields.iter().position(|field| field.name == *name);
            let at = at.or_else(|| fields.iter().position(|field| field.name.to_lowercase() == lower));
            if at.is_none() && name.is_empty() {
                bail!(Invalid, "a field has no name");
            }
            let Some(field) = self.field(at.map(|at| &fields[at]), name, [value], depth)? else { continue };
            let fields = new.get_or_insert_with(|| old.to_vec());
            match at {
                Some(at) => fields[at] = field,
                None if fields.len() < MAX_COLUMNS => fields.push(field),
                None => return too_many(),
            }
        }
        Ok(new)
    }

    fn field<'a>(
        &mut self,
        old: Option<&NestedFieldRef>,
        name: &str,
        values: impl IntoIterator<Item = &'a Value<'a>>,
        depth: usize,
    ) -> Result<Option<NestedFieldRef>> {
        let (mut new, is_empty) = (None, old.is_none_or(|old| old.id > self.last_id));
        for value in values {
            new = self.kind(new.as_ref().or(old.map(|old| &*old.field_type)), is_empty, value, depth + 1)?.or(new);
        }
        Ok(new.map(|kind| {
            Arc::new(
                old.map_or_else(
                    || NestedField::optional(self.id(), name, kind.clone()),
                    |old| retyped(old, kind.clone()),
                ),
            )
        }))
    }

    fn id(&mut self) -> i32 {
        self.next_id += 1;
        self.next_id - 1
    }

    fn kind(&mut self, old: Option<&Type>, is_empty: bool, value: &Value, depth: usize) -> Result<Option<Type>> {
        let of_struct =
            |fields: Option<Vec<NestedFieldRef>>| fields.map(|fields| Type::Struct(StructType::new(fields)));
        let of_list = |element: Option<NestedFieldRef>| element.map(|element| Type::List(ListType::new(element)));
        let of_map = |old: &MapType, value: Option<NestedFieldRef>| {
            value.map(|value| Type::Map(MapType::new(old.key_field.clone(), value)))
        };
        Ok(match (old, value.unbranched(old.is_none_or(Type::is_struct))) {
            (None, value) if value.is_nested() && depth >= MAX_DEPTH => {
                (!value.is_blank()).then_some(PrimitiveType::String.into())
            }
            (None, Value::Struct(fields)) => of_struct(self.fields(&[], fields, depth)?),
            (Some(Type::Struct(old)), Value::Struct(fields)) => of_struct(self.fields(old.fields(), fields, depth)?),
            (None, Value::List(items)) => of_list(self.field(None, "element", items, depth)?),
            (Some(Type::List(old)), Value::List(items)) => {
                of_list(self.field(Some(&old.element_field), "element", items, depth)?)
            }
            (None, Value::Map(pairs)) => {
                let key = pairs.first().and_then(|(key, _)| natural(key));
                let parts = key.zip(self.field(None, "value", pairs.iter().map(|(_, value)| value), depth)?);
                parts.map(|(key, value)| {
                    Type::Map(MapType::new(Arc::new(NestedField::map_key_element(self.id(), key.into())), value))
                })
            }
            (Some(Type::Map(old)), Value::Map(pairs)) => {
                of_map(old, self.field(Some(&old.value_field), "value", pairs.iter().map(|(_, value)| value), depth)?)
            }
            (Some(Type::Map(old)), Value::Struct(fields)) => {
                of_map(old, self.field(Some(&old.value_field), "value", fields.iter().map(|(_, value)| value), depth)?)
            }
            (None, value) => natural(value).map(Into::into),
            (Some(Type::Primitive(old)), value) => widened(old, is_empty, value).map(Into::into),
            _ => None,
        })
    }
}

fn natural(value: &Value) -> Option<PrimitiveType> {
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
        Value::Null | Value::List(_) | Value::Map(_) | Value::Struct(_) | Value::Branch(_) => return None,
    })
}

/// A column with no rows yet can change in ways that Iceberg would not allow later.
fn widened(old: &PrimitiveType, is_empty: bool, value: &Value) -> Option<PrimitiveType> {
    use PrimitiveType::*;
    let (new, is_untyped) = (natural(value)?, matches!(value, Value::Number(_)));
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
