//! Decodes Avro's binary encoding. A union of several types becomes a struct with a field for each.

use coldlog_common::{
    error::{Context, Error, Kind, Result, bail},
    memory_budget::OverBudget,
};

use super::{
    avro_schema::{Logical, Node, Schema},
    connect::is_same_time,
    limits::{Budget, MAX_SAMPLE_VALUES, MAX_VALUES},
};
use crate::rows::{TIMESTAMPS, Value};

struct Reader<'a> {
    schema: &'a Schema,
    rest: &'a [u8],
    budget: Budget,
}

/// Decodes one value, which must use all the bytes.
pub fn decode<'a>(schema: &'a Schema, bytes: &'a [u8]) -> Result<Value<'a>> {
    decode_within(schema, bytes, MAX_VALUES)
}

/// Decodes like `decode`, but fails with [`OverBudget`] if the value holds more than `max_values` values.
pub fn decode_within<'a>(schema: &'a Schema, bytes: &'a [u8], max_values: usize) -> Result<Value<'a>> {
    let mut reader = Reader { schema, rest: bytes, budget: Budget(max_values.min(MAX_VALUES)) };
    let value = match schema.root {
        // If the whole schema is `bytes`, a schema registry's serializer writes the value without a length.
        Node::Bytes => return Ok(Value::bytes(Some(bytes))),
        _ => reader.value(&schema.root, 0),
    };
    let value = match value {
        Err(_) if reader.budget.0 == 0 && max_values < MAX_VALUES => return Err(OverBudget::error("decoding it")),
        value => value?,
    };
    if !reader.rest.is_empty() {
        bail!(Invalid, "it has {} more bytes than its schema accounts for", reader.rest.len());
    }
    Ok(value)
}

fn malformed() -> Error {
    Error::new(Kind::Invalid, "it is cut short, or does not match its schema")
}

fn non_null_branches(branches: &[(String, Node)]) -> impl Iterator<Item = &(String, Node)> {
    branches.iter().filter(|(_, node)| !matches!(node, Node::Null))
}

impl<'a> Reader<'a> {
    fn long(&mut self) -> Result<i64> {
        let zigzag = prost::encoding::decode_varint(&mut self.rest).map_err(|_| malformed())?;
        Ok((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
    }

    fn size(&mut self) -> Result<usize> {
        self.long()?.try_into().map_err(|_| malformed())
    }

    fn bytes(&mut self, length: usize) -> Result<&'a [u8]> {
        self.rest.split_off(..length).ok_or_else(malformed)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.bytes(N)?.try_into().map_err(|_| malformed())
    }

    fn text(&mut self) -> Result<Value<'a>> {
        let length = self.size()?;
        str::from_utf8(self.bytes(length)?).map(Value::text).map_err(|_| Error::new(Kind::Invalid, "it is not UTF-8"))
    }

    /// Reads the items of an array or a map, which Avro writes in blocks that each start with a count.
    fn blocks<T>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = Vec::new();
        loop {
            let count = match self.long()? {
                0 => return Ok(items),
                // A negative count is followed by the block's size in bytes.
                count @ ..0 => self.long().map(|_| count.unsigned_abs())?,
                count => count.unsigned_abs(),
            };
            for _ in 0..count {
                items.push(item(self)?);
            }
        }
    }

    fn value(&mut self, node: &'a Node, depth: usize) -> Result<Value<'a>> {
        self.budget.spend(depth)?;
        Ok(match node {
            Node::Null => Value::Null,
            Node::Boolean => {
                Value::Boolean(Some(self.array::<1>()?[0]).filter(|byte| *byte < 2).ok_or_else(malformed)? == 1)
            }
            Node::Int => Value::Int(self.long()?.try_into().map_err(|_| malformed())?),
            Node::Long => Value::Long(self.long()?),
            Node::Float => Value::Float(f32::from_le_bytes(self.array()?)),
            Node::Double => Value::Double(f64::from_le_bytes(self.array()?)),
            Node::Bytes => Value::Bytes(self.size().and_then(|length| self.bytes(length))?.into()),
            Node::String => self.text()?,
            Node::Fixed(length) => Value::Bytes(self.bytes(*length)?.into()),
            Node::Enum(symbols) => Value::text(symbols.get(self.size()?).ok_or_else(malformed)?),
            Node::Record(fields) => {
                let field = |(name, node): &'a (String, Node)| {
                    Ok((name.as_str().into(), self.value(node, depth + 1).context(name)?))
                };
                Value::Struct(fields.iter().map(field).collect::<Result<_>>()?)
            }
            Node::Array(item) => Value::List(self.blocks(|reader| reader.value(item, depth + 1))?),
            Node::Map(item) => Value::Map(self.blocks(|reader| Ok((reader.text()?, reader.value(item, depth + 1)?)))?),
            Node::Union(branches) => {
                let (name, node) = branches.get(self.size()?).ok_or_else(malformed)?;
                match self.value(node, depth)? {
                    value if value == Value::Null || non_null_branches(branches).count() == 1 => value,
                    value => Value::Branch(Value::Struct(vec![(name.as_str().into(), value)]).into()),
                }
            }
            Node::Named(at) => self.value(&self.schema.named[*at].1, depth)?,
            Node::Connect(connect_type, node) => connect_type.read(self.value(node, depth)?),
            Node::Logical(logical, node) => read_logical(*logical, self.value(node, depth)?),
        })
    }
}

/// Converts a value to its logical type. The result is `Value::Inexact` if the conversion fails or loses information.
fn read_logical(logical: Logical, value: Value) -> Value {
    let Some(read) = interpret(logical, &value).filter(is_in_range) else { return Value::inexact(Value::Null, value) };
    let is_exact = match (logical, &value) {
        (
            Logical::Time(unit_exponent) | Logical::Timestamp(unit_exponent) | Logical::LocalTimestamp(unit_exponent),
            _,
        ) => is_same_time(&value, unit_exponent, &read),
        // The same UUID can be written in capitals, or without hyphens.
        (Logical::Uuid, Value::Text(text)) => read.plain() == *text,
        _ => true,
    };
    if is_exact { read } else { Value::inexact(read, value) }
}

/// Returns false for a time that no column can hold. The rescue column then gets the record's original number, because
/// a number converted to another unit would be ambiguous.
fn is_in_range(read: &Value) -> bool {
    match read {
        Value::Date(_) => read.as_date().is_some(),
        Value::Time(_) => read.as_time().is_some(),
        Value::Timestamp(micros) | Value::Timestamptz(micros) => TIMESTAMPS.contains(micros),
        _ => true,
    }
}

fn interpret(logical: Logical, value: &Value) -> Option<Value<'static>> {
    let micros = |unit_exponent: i32| match (value.as_long()?, 10i64.pow(unit_exponent.unsigned_abs())) {
        (count, factor) if unit_exponent < 0 => Some(count.div_euclid(factor)),
        (count, factor) => count.checked_mul(factor),
    };
    Some(match logical {
        Logical::Decimal { precision, scale } => {
            let bytes = value.as_bytes()?;
            let sign = -i128::from(bytes.first().is_some_and(|first| *first >= 0x80));
            let unscaled =
                bytes.iter().try_fold(sign, |number, byte| Some(number.checked_mul(256)? + i128::from(*byte)))?;
            Value::Decimal { unscaled, precision, scale }
        }
        Logical::Uuid if let Value::Bytes(bytes) = value => Value::Uuid((**bytes).try_into().ok()?),
        Logical::Uuid => Value::Uuid(value.as_uuid()?),
        Logical::Date => Value::Date(value.as_int()?),
        Logical::Time(unit_exponent) => Value::Time(micros(unit_exponent)?),
        Logical::Timestamp(unit_exponent) => Value::Timestamptz(micros(unit_exponent)?),
        Logical::LocalTimestamp(unit_exponent) => Value::Timestamp(micros(unit_exponent)?),
    })
}

/// Returns a sample value of the schema's type.
pub fn sample(schema: &Schema) -> Result<Value<'static>> {
    sample_of(schema, &schema.root, &mut Vec::new(), &mut Budget(MAX_SAMPLE_VALUES), 0)
}

/// Returns a sample of the node. A recursive record becomes JSON text where it recurs.
fn sample_of(
    schema: &Schema,
    node: &Node,
    ancestors: &mut Vec<usize>,
    budget: &mut Budget,
    depth: usize,
) -> Result<Value<'static>> {
    budget.spend(depth)?;
    let mut inner = |node: &Node| sample_of(schema, node, ancestors, budget, depth + 1);
    Ok(match node {
        Node::Null => Value::Null,
        Node::Boolean => Value::Boolean(false),
        Node::Int => Value::Int(0),
        Node::Long => Value::Long(0),
        Node::Float => Value::Float(0.0),
        Node::Double => Value::Double(0.0),
        Node::Bytes | Node::Fixed(_) => Value::bytes(Some(&[])),
        Node::String | Node::Enum(_) => Value::text(""),
        Node::Array(item) => Value::List(vec![inner(item)?]),
        Node::Map(item) => Value::Map(vec![(Value::text(""), inner(item)?)]),
        Node::Union(branches) if let [(_, only)] = non_null_branches(branches).collect::<Vec<_>>()[..] => inner(only)?,
        Node::Record(fields) | Node::Union(fields) => {
            let fields = fields.iter().map(|(name, node)| Ok((name.clone().into(), inner(node)?)));
            let fields = Value::Struct(fields.collect::<Result<_>>()?);
            if let Node::Union(_) = node { Value::Branch(fields.into()) } else { fields }
        }
        Node::Connect(connect_type, _) => connect_type.sample(),
        Node::Logical(Logical::Uuid, _) => Value::Uuid([0; 16]),
        Node::Logical(logical, node) => interpret(*logical, &inner(node)?).unwrap_or_default(),
        Node::Named(at) => {
            if ancestors.contains(at) {
                return Ok(Value::JsonText);
            }
            ancestors.push(*at);
            let sample = sample_of(schema, &schema.named[*at].1, ancestors, budget, depth);
            ancestors.pop();
            sample?
        }
    })
}
