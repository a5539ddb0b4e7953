//! Builds Arrow arrays row by row. Arrow's own builders cannot roll back a partly written row that does not fit.

use std::{borrow::Cow, collections::HashMap, fmt::Display, io::Write, mem::take, sync::Arc};

use arrow_array::{
    ArrayRef, ArrowPrimitiveType, BooleanArray, FixedSizeBinaryArray, LargeBinaryArray, ListArray, MapArray,
    PrimitiveArray, RecordBatch, StringArray, StructArray, types::*,
};
use arrow_buffer::{NullBuffer, OffsetBuffer};
use arrow_schema::{DataType, Fields, SchemaRef};
use coldlog_common::{
    error::{Error, Kind, Result, bail},
    memory_budget::OverBudget,
};
use iceberg::{
    arrow::schema_to_arrow_schema,
    spec::{NestedField, NestedFieldRef, PrimitiveType, Schema, Type},
};

use super::{
    RESCUED, Rescued, Value,
    evolve::{inferred_type, is_json},
    paths::below,
    rescue::Fidelity,
    spill::{LimitedWriter, Spill},
    transform::Row,
};
use crate::library_errors::{arrow_error, iceberg_error};

/// The limit on a row's size in memory. Together with the limit of a batch, it keeps offsets within 32 bits.
pub const MAX_ROW_BYTES: usize = 256 << 20;
/// The estimated memory of one value, not counting the contents of a string or a byte string.
const CELL_BYTES: usize = 16;
/// The power of ten that converts milliseconds to microseconds.
const MILLISECONDS: i32 = 3;

/// A builder of Arrow record batches for one Iceberg schema.
pub struct Columns {
    schema: SchemaRef,
    group: ColumnGroup,
    rows: usize,
    bytes: usize,
    /// The memory that one row may take, up to `MAX_ROW_BYTES`. A row that needs more fails with [`OverBudget`].
    pub max_row_bytes: usize,
    /// The file that receives the strings and byte strings. If it is set, only one row may be added.
    pub spill: Option<Spill>,
}

struct ColumnGroup {
    columns: Vec<Column>,
    /// The index of each column by its lowercase name, since query engines ignore case.
    index_by_name: HashMap<String, usize>,
}

struct Column {
    field: NestedFieldRef,
    is_json: bool,
    /// True if text such as `1.50` counts as exact once it is parsed as a number or a time. If false, the column stores
    /// the parsed value, and the original text is also rescued.
    parses_text: bool,
    is_valid: Vec<bool>,
    data: ColumnData,
}

enum ColumnData {
    Boolean(Vec<bool>),
    Int(Vec<i32>),
    Long(Vec<i64>),
    Float(Vec<f32>),
    Double(Vec<f64>),
    Decimal(Vec<i128>),
    Fixed(usize, Vec<u8>),
    /// The length of each value, and the concatenated values.
    Bytes(Vec<usize>, Vec<u8>),
    Struct(ColumnGroup),
    /// The length of each value, and the columns of a list's element or of a map's key and value.
    Repeated(Vec<usize>, Vec<Column>),
}

/// The size and the rescued values of the row that is being added.
struct RowContext<'v, 's> {
    bytes: usize,
    max_bytes: usize,
    /// The rescued values, or None if a value that does not fit is an error.
    rescued: Option<Rescued<'v>>,
    spill: Option<&'s mut Spill>,
}

/// The contents of a string or a byte string.
enum Content<'a> {
    Bytes(&'a [u8]),
    /// Text that is formatted straight into its column.
    Formatted(&'a dyn Display),
}

impl<'v> RowContext<'v, '_> {
    fn check_size(&self) -> Result<()> {
        if self.bytes > self.max_bytes { Err(self.too_large()) } else { Ok(()) }
    }

    fn too_large(&self) -> Error {
        if self.max_bytes < MAX_ROW_BYTES {
            return OverBudget::error("the row");
        }
        Error::new(Kind::Invalid, format!("as columns the record takes over {} MiB", MAX_ROW_BYTES >> 20))
    }

    /// Appends a value to the column's data or to the spill file. It never copies more than the row may take.
    fn store(&mut self, field_id: i32, data: &mut ColumnData, content: Content) -> Result<()> {
        let ColumnData::Bytes(lengths, bytes) = data else { bail!(Invalid, "its column cannot hold text") };
        let write = |output: &mut dyn Write| match content {
            Content::Bytes(bytes) => output.write_all(bytes),
            Content::Formatted(text) => write!(output, "{text}"),
        };
        let before = bytes.len();
        if let Some(spill) = self.spill.as_mut().filter(|spill| spill.accepts(field_id)) {
            spill.add(field_id, write)?;
        } else if write(&mut LimitedWriter { inner: &mut *bytes, remaining: self.max_bytes.saturating_sub(self.bytes) })
            .is_err()
        {
            bytes.truncate(before);
            return Err(self.too_large());
        }
        lengths.push(bytes.len() - before);
        self.bytes += bytes.len() - before;
        Ok(())
    }

    fn rescued_count(&self) -> usize {
        self.rescued.as_ref().map_or(0, Rescued::len)
    }

    /// Rescues the value, or else fails with this cause.
    fn rescue(&mut self, value: &'v Value<'v>, cause: impl FnOnce() -> String) -> Result<()> {
        self.rescued.as_mut().ok_or_else(|| Error::new(Kind::Invalid, cause()))?.add("", value);
        Ok(())
    }

    /// Runs `work`, and prefixes the JSON Pointers of the values that it rescues with a field name, list index or map
    /// key.
    fn under<'n>(
        &mut self,
        name: impl FnOnce() -> Cow<'n, str>,
        work: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let before = self.rescued_count();
        work(self)?;
        if let Some(rescued) = self.rescued.as_mut().filter(|rescued| rescued.len() > before) {
            // Each rescued value has a full JSON Pointer, so the pointers can be much larger than the record.
            let name = name();
            self.bytes += (rescued.len() - before) * name.len();
            if self.bytes > self.max_bytes {
                return Err(self.too_large());
            }
            rescued.nest(before, &name);
        }
        Ok(())
    }
}

impl Columns {
    pub fn new(schema: &Schema) -> Result<Self> {
        Ok(Self {
            schema: Arc::new(schema_to_arrow_schema(schema).map_err(iceberg_error)?),
            group: ColumnGroup::new(schema.as_struct().fields())?,
            rows: 0,
            bytes: 0,
            max_row_bytes: MAX_ROW_BYTES,
            spill: None,
        })
    }

    /// Limits `parses_text` to the columns at these paths and those nested in them.
    pub fn parse_text_only_in(&mut self, schema: &Schema, paths: &[String]) {
        let mut columns: Vec<&mut Column> = self.group.columns.iter_mut().collect();
        while let Some(column) = columns.pop() {
            let name = schema.name_by_field_id(column.field.id).unwrap_or_default();
            column.parses_text = paths.iter().any(|path| below(name, path).is_some());
            if let ColumnData::Struct(ColumnGroup { columns: inner, .. }) | ColumnData::Repeated(_, inner) =
                &mut column.data
            {
                columns.extend(inner);
            }
        }
    }

    /// Returns the estimated memory that the buffered rows use.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Adds the whole row, or nothing if it fails. Each column stores the closest value that it can hold.
    pub fn push(&mut self, row: &Value) -> Result<()> {
        let mut push =
            RowContext { bytes: 0, max_bytes: self.max_row_bytes, rescued: None, spill: self.spill.as_mut() };
        let pushed = self.group.push_row(row, self.rows, &mut push).map(|()| push.bytes);
        self.finish_row(pushed)
    }

    /// Adds the row, and returns true if any value had to be rescued. If the schema has no rescue column, the caller
    /// must then remove the row with `pop`.
    pub fn push_rescuing(&mut self, row: &Row) -> Result<bool> {
        let rescued = Some(Rescued::default());
        let mut push = RowContext { bytes: 0, max_bytes: self.max_row_bytes, rescued, spill: self.spill.as_mut() };
        let pushed = self.group.push_row(&row.fields, self.rows, &mut push);
        let mut rescued = push.rescued.take().unwrap_or_default();
        row.rescue_into(&mut rescued);
        let pushed = pushed.and_then(|()| {
            let index = (!rescued.is_empty()).then(|| self.group.index_by_name.get(RESCUED)).flatten();
            let Some(column) = index.map(|at| &mut self.group.columns[*at]) else { return Ok(()) };
            column.truncate(self.rows);
            push.spill.iter_mut().for_each(|spill| spill.clear_column(column.field.id));
            push.store(column.field.id, &mut column.data, Content::Formatted(&rescued))
                .map_err(|error| error.context(RESCUED))?;
            column.is_valid.push(true);
            Ok(())
        });
        let pushed = pushed.map(|()| push.bytes);
        self.finish_row(pushed).map(|()| !rescued.is_empty())
    }

    /// Counts a row that took this many bytes, or removes the parts of a row that failed.
    fn finish_row(&mut self, pushed: Result<usize>) -> Result<()> {
        self.bytes += pushed.inspect_err(|_| self.group.truncate(self.rows))?;
        self.rows += 1;
        Ok(())
    }

    /// Removes the last row.
    pub fn pop(&mut self) {
        self.rows = self.rows.saturating_sub(1);
        self.group.truncate(self.rows);
    }

    /// Removes the buffered rows and returns them as a batch, or None if there are none.
    pub fn take(&mut self) -> Result<Option<RecordBatch>> {
        self.bytes = 0;
        if take(&mut self.rows) == 0 {
            return Ok(None);
        }
        Ok(Some(
            RecordBatch::try_new(self.schema.clone(), take_all(&mut self.group.columns, self.schema.fields())?)
                .map_err(arrow_error)?,
        ))
    }
}

impl ColumnGroup {
    fn new(fields: &[NestedFieldRef]) -> Result<Self> {
        let index_by_name = fields.iter().enumerate().map(|(at, field)| (field.name.to_lowercase(), at)).collect();
        Ok(Self { columns: fields.iter().map(Column::new).collect::<Result<_>>()?, index_by_name })
    }

    fn push_row<'v>(&mut self, value: &'v Value<'v>, row: usize, push: &mut RowContext<'v, '_>) -> Result<()> {
        let Value::Struct(fields) = value else { bail!(Invalid, "a row is not a struct") };
        self.push(fields, row, push)
    }

    fn push<'v>(
        &mut self,
        fields: &'v [(Cow<'v, str>, Value<'v>)],
        row: usize,
        push: &mut RowContext<'v, '_>,
    ) -> Result<()> {
        let mut next = 0;
        let mut found = 0;
        let mut case_mismatches = Vec::new();
        for (name, value) in fields {
            // Fields nearly always come in the columns' order.
            let guess = self.columns.get(next).filter(|column| column.field.name == *name).map(|_| next);
            match guess.or_else(|| self.index_by_name.get(&name.to_lowercase()).copied()) {
                None if *value == Value::Null || push.rescued.is_none() && value.is_blank() => {}
                None => push
                    .under(|| name.clone(), |push| push.rescue(value, || format!("{name}: there is no such column")))?,
                Some(at) if guess.is_none() && push.rescued.is_some() && self.columns[at].field.name != *name => {
                    case_mismatches.push((at, name, value));
                }
                Some(at) if self.columns[at].is_valid.len() > row => {
                    let cause = || format!("{name}: two fields have this name; rename one");
                    push.under(|| name.clone(), |push| push.rescue(value, cause))?;
                }
                Some(at) => {
                    let column = &mut self.columns[at];
                    push.under(|| name.clone(), |push| column.push(value, push))
                        .map_err(|error| error.context(name))?;
                    next = at + 1;
                    found += 1;
                }
            }
        }
        // A name that differs in case fills its column if that is still empty. The rescue column keeps the spelling.
        for (at, name, value) in case_mismatches.into_iter().filter(|(.., value)| **value != Value::Null) {
            let column = &mut self.columns[at];
            if column.is_valid.len() == row {
                column.push_inexact(value, &Value::Null, push)?;
                push.rescued.iter_mut().for_each(|rescued| rescued.nest(rescued.len() - 1, &column.field.name));
                found += 1;
            }
            push.under(|| name.clone(), |push| push.rescue(value, String::new))?;
        }
        if found == self.columns.len() {
            return Ok(());
        }
        let mut absent = self.columns.iter_mut().filter(|column| column.is_valid.len() == row);
        absent.try_for_each(|column| column.push(&Value::Null, push).map_err(|error| error.context(&column.field.name)))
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
            Type::Primitive(Boolean) => ColumnData::Boolean(Vec::new()),
            Type::Primitive(Int | Date) => ColumnData::Int(Vec::new()),
            Type::Primitive(Long | Time | Timestamp | Timestamptz) => ColumnData::Long(Vec::new()),
            Type::Primitive(Float) => ColumnData::Float(Vec::new()),
            Type::Primitive(Double) => ColumnData::Double(Vec::new()),
            Type::Primitive(Decimal { .. }) => ColumnData::Decimal(Vec::new()),
            Type::Primitive(Uuid) => ColumnData::Fixed(16, Vec::new()),
            Type::Primitive(Fixed(width @ 1..=65_536)) => ColumnData::Fixed(*width as usize, Vec::new()),
            Type::Primitive(String | Binary) => ColumnData::Bytes(Vec::new(), Vec::new()),
            Type::Struct(inner) => ColumnData::Struct(ColumnGroup::new(inner.fields())?),
            Type::List(list) => ColumnData::Repeated(Vec::new(), vec![Self::new(&list.element_field)?]),
            Type::Map(map) => {
                ColumnData::Repeated(Vec::new(), vec![Self::new(&map.key_field)?, Self::new(&map.value_field)?])
            }
            other => bail!(Refused, "column {} has the type {other}, which the mirror cannot write", field.name),
        };
        Ok(Self { field: field.clone(), is_json: is_json(field), parses_text: true, is_valid: Vec::new(), data })
    }

    fn push<'v>(&mut self, value: &'v Value<'v>, push: &mut RowContext<'v, '_>) -> Result<()> {
        let row = self.is_valid.len();
        let NestedField { id, required, field_type, .. } = &*self.field;
        let bare = if self.is_json { value } else { value.unbranched(field_type.is_struct()) };
        match (bare, &mut self.data, &**field_type) {
            (Value::Null, ..) if *required => bail!(Invalid, "it is null, and its column is required"),
            (Value::Null, ..) => {
                push.bytes += self.push_null();
                return push.check_size();
            }
            (_, data @ ColumnData::Bytes(..), _) if self.is_json => push.store(*id, data, Content::Formatted(bare))?,
            _ if push.rescued.is_some() && hides_branch(field_type, value) => {
                return self.push_inexact(bare, value, push);
            }
            (Value::Inexact(pair), ..) => return self.push_inexact(&pair[0], &pair[1], push),
            (Value::Struct(fields), ColumnData::Struct(group), _) => group.push(fields, row, push)?,
            (Value::List(items), ColumnData::Repeated(lengths, parts), Type::List(_)) => {
                for (at, item) in items.iter().enumerate() {
                    push.under(|| at.to_string().into(), |push| parts[0].push(item, push))?;
                }
                lengths.push(items.len());
            }
            (Value::Map(pairs), ColumnData::Repeated(lengths, parts), Type::Map(_))
                if accepts_keys(&parts[0], pairs) =>
            {
                pairs.iter().try_for_each(|(key, value)| push_pair(parts, key, value, push))?;
                lengths.push(pairs.len());
            }
            (Value::Struct(fields), ColumnData::Repeated(lengths, parts), Type::Map(_)) if parts[0].is_string() => {
                fields.iter().try_for_each(|(key, value)| push_pair(parts, &Value::text(key), value, push))?;
                lengths.push(fields.len());
            }
            // Without a rescue column, a date or timestamp outside the years 1 to 9999 has nowhere else to go.
            (Value::Date(days), ColumnData::Int(values), Type::Primitive(PrimitiveType::Date))
                if push.rescued.is_none() =>
            {
                values.push(*days)
            }
            (
                Value::Timestamp(micros) | Value::Timestamptz(micros),
                ColumnData::Long(values),
                Type::Primitive(PrimitiveType::Timestamp | PrimitiveType::Timestamptz),
            ) if push.rescued.is_none() => values.push(*micros),
            (_, data, kind) => {
                let primitive = kind.as_primitive_type();
                let fidelity = match primitive {
                    Some(kind) if push.rescued.is_some() => match Fidelity::of(kind, bare) {
                        Fidelity::Exact if !self.parses_text && is_parsed(kind, bare) => Fidelity::Nearest,
                        fidelity => fidelity,
                    },
                    _ => Fidelity::Exact,
                };
                let pushed = match primitive.filter(|_| fidelity != Fidelity::Guess) {
                    Some(kind) if matches!(data, ColumnData::Bytes(..)) => push_string(*id, data, kind, bare, push)?,
                    kind => kind.and_then(|kind| data.push(kind, bare)),
                };
                if pushed.is_none() || fidelity == Fidelity::Nearest {
                    push.rescue(value, || format!("{} does not fit a column of {kind}", bare.excerpt()))?;
                }
                if pushed.is_none() {
                    return self.push(&Value::Null, push);
                }
            }
        }
        self.is_valid.push(true);
        push.bytes += CELL_BYTES;
        push.check_size()
    }

    /// Stores `nearest` in the column as far as it fits, and rescues only `exact`.
    fn push_inexact<'v>(
        &mut self,
        nearest: &'v Value<'v>,
        exact: &'v Value<'v>,
        push: &mut RowContext<'v, '_>,
    ) -> Result<()> {
        let before = push.rescued_count();
        self.push(nearest, push)?;
        if let Some(rescued) = &mut push.rescued {
            rescued.truncate(before);
            rescued.add("", exact);
        }
        Ok(())
    }

    fn is_string(&self) -> bool {
        *self.field.field_type == Type::Primitive(PrimitiveType::String)
    }

    /// Appends a null, and returns the bytes of memory that it uses.
    fn push_null(&mut self) -> usize {
        self.is_valid.push(false);
        match &mut self.data {
            ColumnData::Boolean(values) => values.push(false),
            ColumnData::Int(values) => values.push(0),
            ColumnData::Long(values) => values.push(0),
            ColumnData::Float(values) => values.push(0.0),
            ColumnData::Double(values) => values.push(0.0),
            ColumnData::Decimal(values) => values.push(0),
            ColumnData::Bytes(lengths, _) | ColumnData::Repeated(lengths, _) => lengths.push(0),
            ColumnData::Fixed(width, bytes) => {
                bytes.resize(bytes.len() + *width, 0);
                return *width;
            }
            ColumnData::Struct(group) => return group.columns.iter_mut().map(Self::push_null).sum(),
        }
        CELL_BYTES
    }

    fn truncate(&mut self, rows: usize) {
        self.is_valid.truncate(rows);
        match &mut self.data {
            ColumnData::Boolean(values) => values.truncate(rows),
            ColumnData::Int(values) => values.truncate(rows),
            ColumnData::Long(values) => values.truncate(rows),
            ColumnData::Float(values) => values.truncate(rows),
            ColumnData::Double(values) => values.truncate(rows),
            ColumnData::Decimal(values) => values.truncate(rows),
            ColumnData::Fixed(width, bytes) => bytes.truncate(rows * *width),
            ColumnData::Bytes(lengths, bytes) => bytes.truncate(bytes.len() - lengths.drain(rows..).sum::<usize>()),
            ColumnData::Struct(group) => group.truncate(rows),
            ColumnData::Repeated(lengths, parts) => {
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
            Ok(Arc::new(
                PrimitiveArray::<T>::try_new(take_and_reserve(values).into(), nulls)
                    .map_err(arrow_error)?
                    .with_data_type(kind.clone()),
            ))
        }
        let nulls = Some(take_and_reserve(&mut self.is_valid))
            .filter(|is_valid| is_valid.contains(&false))
            .map(NullBuffer::from);
        Ok(match (&mut self.data, kind) {
            (ColumnData::Boolean(values), _) => Arc::new(BooleanArray::new(take_and_reserve(values).into(), nulls)),
            (ColumnData::Int(values), DataType::Date32) => array::<Date32Type>(values, nulls, kind)?,
            (ColumnData::Int(values), _) => array::<Int32Type>(values, nulls, kind)?,
            (ColumnData::Long(values), DataType::Time64(_)) => array::<Time64MicrosecondType>(values, nulls, kind)?,
            (ColumnData::Long(values), DataType::Timestamp(..)) => {
                array::<TimestampMicrosecondType>(values, nulls, kind)?
            }
            (ColumnData::Long(values), _) => array::<Int64Type>(values, nulls, kind)?,
            (ColumnData::Float(values), _) => array::<Float32Type>(values, nulls, kind)?,
            (ColumnData::Double(values), _) => array::<Float64Type>(values, nulls, kind)?,
            (ColumnData::Decimal(values), _) => array::<Decimal128Type>(values, nulls, kind)?,
            (ColumnData::Fixed(width, bytes), _) => Arc::new(
                FixedSizeBinaryArray::try_new(*width as i32, take_and_reserve(bytes).into(), nulls)
                    .map_err(arrow_error)?,
            ),
            (ColumnData::Bytes(lengths, bytes), DataType::Utf8) => Arc::new(
                StringArray::try_new(
                    OffsetBuffer::from_lengths(lengths.drain(..)),
                    take_and_reserve(bytes).into(),
                    nulls,
                )
                .map_err(arrow_error)?,
            ),
            (ColumnData::Bytes(lengths, bytes), _) => Arc::new(
                LargeBinaryArray::try_new(
                    OffsetBuffer::from_lengths(lengths.drain(..)),
                    take_and_reserve(bytes).into(),
                    nulls,
                )
                .map_err(arrow_error)?,
            ),
            (ColumnData::Struct(group), DataType::Struct(fields)) => Arc::new(
                StructArray::try_new(fields.clone(), take_all(&mut group.columns, fields)?, nulls)
                    .map_err(arrow_error)?,
            ),
            (ColumnData::Repeated(lengths, parts), DataType::List(element)) => {
                let values = parts[0].take(element.data_type())?;
                Arc::new(
                    ListArray::try_new(element.clone(), OffsetBuffer::from_lengths(lengths.drain(..)), values, nulls)
                        .map_err(arrow_error)?,
                )
            }
            (ColumnData::Repeated(lengths, parts), DataType::Map(entry, _))
                if let DataType::Struct(fields) = entry.data_type() =>
            {
                let entries =
                    StructArray::try_new(fields.clone(), take_all(parts, fields)?, None).map_err(arrow_error)?;
                Arc::new(
                    MapArray::try_new(
                        entry.clone(),
                        OffsetBuffer::from_lengths(lengths.drain(..)),
                        entries,
                        nulls,
                        false,
                    )
                    .map_err(arrow_error)?,
                )
            }
            _ => bail!(Invalid, "column {} cannot be written as {kind}", self.field.name),
        })
    }
}

/// Returns true if storing a union's value in this column would lose which branch the value has.
///
/// A column that was created before its field became a union represents only the branch of its own type. The branch's
/// name is checked too, because a decoded enum looks like a string, and a decoded fixed type like bytes.
fn hides_branch(kind: &Type, value: &Value) -> bool {
    let Value::Branch(inner) = value else { return false };
    let Value::Struct(fields) = &**inner else { return false };
    let [(name, bare)] = &fields[..] else { return false };
    match (kind, &**name) {
        (Type::Struct(_), _) | (Type::List(_), "array") | (Type::Map(_), "map") => false,
        (Type::Primitive(kind), "boolean" | "int" | "long" | "float" | "double" | "bytes" | "string") => {
            inferred_type(bare).as_ref() != Some(kind)
        }
        _ => true,
    }
}

/// Returns true for text in a column that holds neither text nor bytes.
fn is_parsed(kind: &PrimitiveType, value: &Value) -> bool {
    use PrimitiveType::*;
    matches!(value, Value::Text(_)) && !matches!(kind, String | Binary | Fixed(_) | Uuid)
}

/// Returns true if the key column can hold every key. A string column accepts any key, as text.
fn accepts_keys(keys: &Column, pairs: &[(Value, Value)]) -> bool {
    let fits = |(key, _): &(Value, Value)| match keys.data {
        ColumnData::Boolean(_) => matches!(key, Value::Boolean(_)),
        ColumnData::Int(_) => key.as_int().is_some(),
        ColumnData::Long(_) => key.as_long().is_some(),
        _ => key.is_number(),
    };
    keys.is_string() || pairs.iter().all(fits)
}

/// Appends one map entry. `parts` holds the key column and the value column.
fn push_pair<'v>(parts: &mut [Column], key: &Value, value: &'v Value<'v>, push: &mut RowContext<'v, '_>) -> Result<()> {
    // A key is never rescued.
    let mut key_push =
        RowContext { bytes: push.bytes, max_bytes: push.max_bytes, rescued: None, spill: push.spill.as_deref_mut() };
    parts[0].push(key, &mut key_push)?;
    push.bytes = key_push.bytes;
    push.under(|| key.plain(), |push| parts[1].push(value, push))
}

/// Appends a value to a column of strings or byte strings. Returns None if it does not fit.
fn push_string(
    field_id: i32,
    data: &mut ColumnData,
    kind: &PrimitiveType,
    value: &Value,
    push: &mut RowContext,
) -> Result<Option<()>> {
    let plain;
    let content = match (kind, value) {
        (_, Value::Text(text)) => Some(Content::Bytes(text.as_bytes())),
        (PrimitiveType::String, Value::Bytes(text)) => str::from_utf8(text).ok().map(|_| Content::Bytes(text)),
        (PrimitiveType::String, _) if value.is_nested() => Some(Content::Formatted(value)),
        (PrimitiveType::String, _) => {
            plain = value.plain();
            Some(Content::Bytes(plain.as_bytes()))
        }
        _ => value.as_bytes().map(Content::Bytes),
    };
    content.map(|content| push.store(field_id, data, content)).transpose()
}

impl ColumnData {
    /// Appends a scalar of a fixed size. Returns None if it does not fit.
    fn push(&mut self, kind: &PrimitiveType, value: &Value) -> Option<()> {
        match (self, kind, value) {
            (Self::Boolean(values), _, Value::Boolean(flag)) => values.push(*flag),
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
            _ => return None,
        }
        Some(())
    }
}

/// Takes the values, and reserves capacity for a similar batch so that the vector does not have to grow.
fn take_and_reserve<T>(values: &mut Vec<T>) -> Vec<T> {
    std::mem::replace(values, Vec::with_capacity(values.len() + values.len() / 8))
}
