//! Builds Arrow arrays row by row. Arrow's own builders cannot take back half of a row that does not fit.

use std::{borrow::Cow, collections::HashMap, mem::take, sync::Arc};

use arrow_array::{
    ArrayRef, ArrowPrimitiveType, BooleanArray, FixedSizeBinaryArray, LargeBinaryArray, ListArray, MapArray,
    PrimitiveArray, RecordBatch, StringArray, StructArray, types::*,
};
use arrow_buffer::{NullBuffer, OffsetBuffer};
use arrow_schema::{DataType, Fields, SchemaRef};
use iceberg::{
    arrow::schema_to_arrow_schema,
    spec::{NestedField, NestedFieldRef, PrimitiveType, Schema, Type},
};

use super::Value;
use crate::error::{Kind, Result, bail};

/// With a batch's own limit, this keeps offsets within 32 bits.
const MAX_ROW_BYTES: usize = 256 << 20;
const CELL_BYTES: usize = 16;
const MILLISECONDS: i32 = 3;

pub struct Columns {
    schema: SchemaRef,
    group: Group,
    rows: usize,
    bytes: usize,
}

struct Group {
    columns: Vec<Column>,
    /// In lower case, since engines cannot tell names apart by case alone.
    places: HashMap<String, usize>,
}

struct Column {
    field: NestedFieldRef,
    is_valid: Vec<bool>,
    data: Data,
}

enum Data {
    Boolean(Vec<bool>),
    Int(Vec<i32>),
    Long(Vec<i64>),
    Float(Vec<f32>),
    Double(Vec<f64>),
    Decimal(Vec<i128>),
    Fixed(usize, Vec<u8>),
    /// With each value's length.
    Bytes(Vec<usize>, Vec<u8>),
    Struct(Group),
    /// Of a list, its element; of a map, its key and its value.
    Repeated(Vec<usize>, Vec<Column>),
}

impl Columns {
    pub fn new(schema: &Schema) -> Result<Self> {
        Ok(Self {
            schema: Arc::new(schema_to_arrow_schema(schema)?),
            group: Group::new(schema.as_struct().fields())?,
            rows: 0,
            bytes: 0,
        })
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// All of the row, or none of it.
    pub fn push(&mut self, row: &Value) -> Result<()> {
        let (Value::Struct(fields), mut bytes) = (row, 0) else { bail!(Invalid, "a row is not a struct") };
        let pushed = self.group.push(fields, self.rows, &mut bytes);
        match pushed {
            Ok(()) => (self.rows, self.bytes) = (self.rows + 1, self.bytes + bytes),
            Err(_) => self.group.truncate(self.rows),
        }
        pushed
    }

    /// None if it is empty.
    pub fn take(&mut self) -> Result<Option<RecordBatch>> {
        if take(&mut self.rows) == 0 {
            return Ok(None);
        }
        self.bytes = 0;
        Ok(Some(RecordBatch::try_new(self.schema.clone(), take_all(&mut self.group.columns, self.schema.fields())?)?))
    }
}

impl Group {
    fn new(fields: &[NestedFieldRef]) -> Result<Self> {
        let places = fields.iter().enumerate().map(|(at, field)| (field.name.to_lowercase(), at)).collect();
        Ok(Self { columns: fields.iter().map(Column::new).collect::<Result<_>>()?, places })
    }

    fn push(&mut self, fields: &[(Cow<str>, Value)], row: usize, bytes: &mut usize) -> Result<()> {
        let (mut next, mut found) = (0, 0);
        for (name, value) in fields {
            // Fields nearly always come in the columns' order.
            let guess = self.columns.get(next).filter(|column| column.field.name == *name).map(|_| next);
            let Some(at) = guess.or_else(|| self.places.get(&name.to_lowercase()).copied()) else {
                if value.is_blank() {
                    continue;
                }
                bail!(Invalid, "{name}: there is no such column");
            };
            if self.columns[at].is_valid.len() > row {
                bail!(Invalid, "{name}: two fields have this name; rename one");
            }
            self.columns[at].push(value, bytes).map_err(|error| error.about(name))?;
            (next, found) = (at + 1, found + 1);
        }
        if found == self.columns.len() {
            return Ok(());
        }
        let mut absent = self.columns.iter_mut().filter(|column| column.is_valid.len() == row);
        absent.try_for_each(|column| column.push(&Value::Null, bytes).map_err(|error| error.about(&column.field.name)))
    }

    fn truncate(&mut self, rows: usize) {
        self.columns.iter_mut().for_each(|column| column.truncate(rows));
    }
}

fn take_all(columns: &mut [Column], fields: &Fields) -> Result<Vec<ArrayRef>> {
    columns.iter_mut().zip(fields).map(|(column, field)| column.take(field.data_type())).collect()
}

impl Column {
    fn new(field: &NestedFieldRef) -> Result<Self> {
        use PrimitiveType::*;
        let data = match &*field.field_type {
            Type::Primitive(Boolean) => Data::Boolean(Vec::new()),
            Type::Primitive(Int | Date) => Data::Int(Vec::new()),
            Type::Primitive(Long | Time | Timestamp | Timestamptz) => Data::Long(Vec::new()),
            Type::Primitive(Float) => Data::Float(Vec::new()),
            Type::Primitive(Double) => Data::Double(Vec::new()),
            Type::Primitive(Decimal { .. }) => Data::Decimal(Vec::new()),
            Type::Primitive(Uuid) => Data::Fixed(16, Vec::new()),
            Type::Primitive(Fixed(width @ 1..=65_536)) => Data::Fixed(*width as usize, Vec::new()),
            Type::Primitive(String | Binary) => Data::Bytes(Vec::new(), Vec::new()),
            Type::Struct(inner) => Data::Struct(Group::new(inner.fields())?),
            Type::List(list) => Data::Repeated(Vec::new(), vec![Self::new(&list.element_field)?]),
            Type::Map(map) => {
                Data::Repeated(Vec::new(), vec![Self::new(&map.key_field)?, Self::new(&map.value_field)?])
            }
            other => bail!(Refused, "column {} has the type {other}, which the mirror cannot write", field.name),
        };
        Ok(Self { field: field.clone(), is_valid: Vec::new(), data })
    }

    fn push(&mut self, value: &Value, bytes: &mut usize) -> Result<()> {
        let (row, NestedField { required, field_type, .. }) = (self.is_valid.len(), &*self.field);
        match (value.unbranched(field_type.is_struct()), &mut self.data, &**field_type) {
            (Value::Null, ..) if *required => bail!(Invalid, "it is null, and its column is required"),
            (Value::Null, ..) => {
                *bytes += self.push_null();
                return check_size(*bytes);
            }
            (Value::Struct(fields), Data::Struct(group), _) => group.push(fields, row, bytes)?,
            (Value::List(items), Data::Repeated(lengths, parts), Type::List(_)) => {
                items.iter().try_for_each(|item| parts[0].push(item, bytes))?;
                lengths.push(items.len());
            }
            (Value::Map(pairs), Data::Repeated(lengths, parts), Type::Map(_)) => {
                pairs.iter().try_for_each(|(key, value)| {
                    parts[0].push(key, bytes).and_then(|()| parts[1].push(value, bytes))
                })?;
                lengths.push(pairs.len());
            }
            (Value::Struct(fields), Data::Repeated(lengths, parts), Type::Map(_)) => {
                fields.iter().try_for_each(|(key, value)| {
                    parts[0].push(&Value::text(key), bytes).and_then(|()| parts[1].push(value, bytes))
                })?;
                lengths.push(fields.len());
            }
            (value, data, kind) => {
                let pushed = kind.as_primitive_type().and_then(|kind| data.push(kind, value));
                *bytes += pushed.ok_or_else(|| {
                    Kind::Invalid.because(format!("{} does not fit a column of {kind}", value.excerpt()))
                })?;
            }
        }
        self.is_valid.push(true);
        *bytes += CELL_BYTES;
        check_size(*bytes)
    }

    /// Gives the memory that it took.
    fn push_null(&mut self) -> usize {
        self.is_valid.push(false);
        match &mut self.data {
            Data::Boolean(values) => values.push(false),
            Data::Int(values) => values.push(0),
            Data::Long(values) => values.push(0),
            Data::Float(values) => values.push(0.0),
            Data::Double(values) => values.push(0.0),
            Data::Decimal(values) => values.push(0),
            Data::Bytes(lengths, _) | Data::Repeated(lengths, _) => lengths.push(0),
            Data::Fixed(width, bytes) => {
                bytes.resize(bytes.len() + *width, 0);
                return *width;
            }
            Data::Struct(group) => return group.columns.iter_mut().map(Self::push_null).sum(),
        }
        CELL_BYTES
    }

    fn truncate(&mut self, rows: usize) {
        self.is_valid.truncate(rows);
        match &mut self.data {
            Data::Boolean(values) => values.truncate(rows),
            Data::Int(values) => values.truncate(rows),
            Data::Long(values) => values.truncate(rows),
            Data::Float(values) => values.truncate(rows),
            Data::Double(values) => values.truncate(rows),
            Data::Decimal(values) => values.truncate(rows),
            Data::Fixed(width, bytes) => bytes.truncate(rows * *width),
            Data::Bytes(lengths, bytes) => bytes.truncate(bytes.len() - lengths.drain(rows..).sum::<usize>()),
            Data::Struct(group) => group.truncate(rows),
            Data::Repeated(lengths, parts) => {
                lengths.truncate(rows);
                let items = lengths.iter().sum();
                parts.iter_mut().for_each(|part| part.truncate(items));
            }
        }
    }

    fn take(&mut self, kind: &DataType) -> Result<ArrayRef> {
        fn array<T: ArrowPrimitiveType>(
            values: &mut Vec<T::Native>,
            nulls: Option<NullBuffer>,
            kind: &DataType,
        ) -> Result<ArrayRef> {
            Ok(Arc::new(PrimitiveArray::<T>::try_new(renew(values).into(), nulls)?.with_data_type(kind.clone())))
        }
        let nulls = Some(renew(&mut self.is_valid)).filter(|is_valid| is_valid.contains(&false)).map(NullBuffer::from);
        Ok(match (&mut self.data, kind) {
            (Data::Boolean(values), _) => Arc::new(BooleanArray::new(renew(values).into(), nulls)),
            (Data::Int(values), DataType::Date32) => array::<Date32Type>(values, nulls, kind)?,
            (Data::Int(values), _) => array::<Int32Type>(values, nulls, kind)?,
            (Data::Long(values), DataType::Time64(_)) => array::<Time64MicrosecondType>(values, nulls, kind)?,
            (Data::Long(values), DataType::Timestamp(..)) => array::<TimestampMicrosecondType>(values, nulls, kind)?,
            (Data::Long(values), _) => array::<Int64Type>(values, nulls, kind)?,
            (Data::Float(values), _) => array::<Float32Type>(values, nulls, kind)?,
            (Data::Double(values), _) => array::<Float64Type>(values, nulls, kind)?,
            (Data::Decimal(values), _) => array::<Decimal128Type>(values, nulls, kind)?,
            (Data::Fixed(width, bytes), _) => {
                Arc::new(FixedSizeBinaryArray::try_new(*width as i32, renew(bytes).into(), nulls)?)
            }
            (Data::Bytes(lengths, bytes), DataType::Utf8) => Arc::new(StringArray::try_new(
                OffsetBuffer::from_lengths(lengths.drain(..)),
                renew(bytes).into(),
                nulls,
            )?),
            (Data::Bytes(lengths, bytes), _) => Arc::new(LargeBinaryArray::try_new(
                OffsetBuffer::from_lengths(lengths.drain(..)),
                renew(bytes).into(),
                nulls,
            )?),
            (Data::Struct(group), DataType::Struct(fields)) => {
                Arc::new(StructArray::try_new(fields.clone(), take_all(&mut group.columns, fields)?, nulls)?)
            }
            (Data::Repeated(lengths, parts), DataType::List(element)) => {
                let values = parts[0].take(element.data_type())?;
                Arc::new(ListArray::try_new(
                    element.clone(),
                    OffsetBuffer::from_lengths(lengths.drain(..)),
                    values,
                    nulls,
                )?)
            }
            (Data::Repeated(lengths, parts), DataType::Map(entry, _))
                if let DataType::Struct(fields) = entry.data_type() =>
            {
                let entries = StructArray::try_new(fields.clone(), take_all(parts, fields)?, None)?;
                Arc::new(MapArray::try_new(
                    entry.clone(),
                    OffsetBuffer::from_lengths(lengths.drain(..)),
                    entries,
                    nulls,
                    false,
                )?)
            }
            _ => bail!(Invalid, "column {} cannot be written as {kind}", self.field.name),
        })
    }
}

impl Data {
    /// Gives the bytes that it took beyond a cell's.
    fn push(&mut self, kind: &PrimitiveType, value: &Value) -> Option<usize> {
        match (self, kind, value) {
            (Self::Boolean(values), _, Value::Boolean(truth)) => values.push(*truth),
            (Self::Int(values), PrimitiveType::Date, _) => values.push(value.as_date()?),
            (Self::Int(values), ..) => values.push(value.as_int()?),
            (Self::Long(values), PrimitiveType::Long, _) => values.push(value.as_long()?),
            (Self::Long(values), PrimitiveType::Time, _) => values.push(value.as_time()?),
            (Self::Long(values), ..) => values.push(value.as_timestamp(MILLISECONDS)?),
            (Self::Float(values), ..) => values.push(value.as_float()?),
            (Self::Double(values), ..) => values.push(value.as_double()?),
            (Self::Decimal(values), PrimitiveType::Decimal { precision, scale }, _) => {
                values.push(value.as_decimal(*precision as u8, *scale as u8)?)
            }
            (Self::Fixed(_, bytes), PrimitiveType::Uuid, _) => bytes.extend(value.as_uuid()?),
            (Self::Fixed(width, bytes), ..) => bytes.extend(value.as_bytes().filter(|bytes| bytes.len() == *width)?),
            (Self::Bytes(lengths, bytes), ..) => {
                let before = bytes.len();
                match (kind, value) {
                    (_, Value::Text(text)) => bytes.extend_from_slice(text.as_bytes()),
                    (PrimitiveType::String, Value::Bytes(text)) => {
                        bytes.extend_from_slice(str::from_utf8(text).ok()?.as_bytes())
                    }
                    (PrimitiveType::String, _) => bytes.extend_from_slice(value.plain().as_bytes()),
                    _ => bytes.extend_from_slice(value.as_bytes()?),
                }
                lengths.push(bytes.len() - before);
                return Some(bytes.len() - before);
            }
            _ => return None,
        }
        Some(0)
    }
}

/// Leaves room for a batch like the last, which then grows with no copying.
fn renew<T>(values: &mut Vec<T>) -> Vec<T> {
    std::mem::replace(values, Vec::with_capacity(values.len() + values.len() / 8))
}

fn check_size(bytes: usize) -> Result<()> {
    if bytes > MAX_ROW_BYTES {
        bail!(Invalid, "as columns the record takes over {} MiB", MAX_ROW_BYTES >> 20);
    }
    Ok(())
}
