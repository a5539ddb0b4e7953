//! The types of Kafka Connect and Debezium. Avro names them beside its own, and JSON in the schema of each record.

use base64::{Engine, prelude::BASE64_STANDARD};
use coldlog_common::error::{Context, Error, Kind, Result, bail};
use num_bigint::{BigInt, Sign};
use serde_json::Value as Json;

use super::avro_schema::Node;
use crate::rows::{DAY_MICROS, TIMESTAMPS, Value, is_whole_micros};

const MAX_PRECISION: u8 = 38;
/// PostgreSQL has up to 131,072 digits before the point, and 16,383 after it.
const MAX_NUMERAL_BYTES: usize = 64 << 10;
const MAX_SCALE: u32 = 1 << 17;

/// A time has the digits that its unit lacks, down to a microsecond.
#[derive(Clone, Copy)]
pub enum Meaning {
    Decimal {
        precision: u8,
        scale: u8,
    },
    /// A number that Iceberg's decimal cannot hold, and so text. With no scale here, each value has its own.
    Numeral(Option<i32>),
    Uuid,
    Date,
    Time(i32),
    Timestamp(i32),
    Zoned,
}

/// It does not quote the value, which may be in a dropped field.
fn misfit() -> Error {
    Error::new(Kind::Invalid, "it is not in its schema, or not of the type that its schema names")
}

impl Meaning {
    /// A name that is unknown leaves the type beneath it.
    pub fn given(name: &str, parameters: &Json, node: Node) -> Node {
        let number = |name: &str| parameters[name].as_str().and_then(|text| text.parse::<i32>().ok());
        let short = ["io.debezium.time.", "io.debezium.data.", "org.apache.kafka.connect.data."];
        let meaning = match (short.iter().find_map(|prefix| name.strip_prefix(prefix)), &node) {
            (Some("Decimal"), Node::Bytes) if let Some(scale) = number("scale") => {
                match number("connect.decimal.precision").unwrap_or(MAX_PRECISION.into()) {
                    precision
                        if (1..=MAX_PRECISION.into()).contains(&precision) && (0..=precision).contains(&scale) =>
                    {
                        Self::Decimal { precision: precision as u8, scale: scale as u8 }
                    }
                    _ => Self::Numeral(Some(scale)),
                }
            }
            (Some("VariableScaleDecimal"), Node::Record(_)) => Self::Numeral(None),
            (Some("Uuid"), Node::String) => Self::Uuid,
            (Some("Date"), Node::Int) => Self::Date,
            (Some("Time"), Node::Int) => Self::Time(3),
            (Some("MicroTime"), Node::Long) => Self::Time(0),
            (Some("NanoTime"), Node::Long) => Self::Time(-3),
            (Some("Timestamp"), Node::Long) => Self::Timestamp(3),
            (Some("MicroTimestamp"), Node::Long) => Self::Timestamp(0),
            (Some("NanoTimestamp"), Node::Long) => Self::Timestamp(-3),
            (Some("ZonedTimestamp"), Node::String) => Self::Zoned,
            _ => return node,
        };
        Node::Connect(meaning, node.into())
    }

    pub fn sample(self) -> Value<'static> {
        match self {
            Self::Decimal { precision, scale } => Value::Decimal { unscaled: 0, precision, scale },
            Self::Numeral(_) => Value::text(""),
            Self::Uuid => Value::Uuid([0; 16]),
            Self::Date => Value::Date(0),
            Self::Time(_) => Value::Time(0),
            Self::Timestamp(_) => Value::Timestamp(0),
            Self::Zoned => Value::Timestamptz(0),
        }
    }

    pub fn read<'a>(self, value: Value<'a>) -> Value<'a> {
        let Some(read) = self.interpret(&value) else { return Value::inexact(Value::Null, value) };
        let is_exact = match (self, &read, &value) {
            (Self::Time(digits) | Self::Timestamp(digits), ..) => is_same_time(&value, digits, &read),
            (Self::Date, Value::Date(days), _) => value.as_int() == Some(*days),
            (Self::Zoned, _, Value::Text(text)) => value.as_timestamp(0).is_some() && is_whole_micros(text),
            _ => true,
        };
        if is_exact { read } else { Value::inexact(read, value) }
    }

    /// Infinity, and any other time that readers cannot hold, becomes the nearest that they can.
    fn interpret(self, value: &Value) -> Option<Value<'static>> {
        let micros = |digits: i32| match (value.as_long()?, 10i64.pow(digits.unsigned_abs())) {
            (count, factor) if digits < 0 => Some(count.div_euclid(factor)),
            (count, factor) => Some(count.saturating_mul(factor)),
        };
        let nearest = |micros: i64| micros.clamp(TIMESTAMPS.start, TIMESTAMPS.end - 1);
        Some(match (self, value) {
            (_, Value::Null) => Value::Null,
            (Self::Decimal { precision, scale }, Value::Bytes(bytes)) => {
                Value::Decimal { unscaled: BigInt::from_signed_bytes_be(bytes).try_into().ok()?, precision, scale }
            }
            (Self::Decimal { precision, scale }, _) => {
                Value::Decimal { unscaled: value.as_unscaled(scale)?, precision, scale }
            }
            (Self::Numeral(Some(scale)), Value::Bytes(bytes)) => numeral(bytes, scale)?,
            (Self::Numeral(None), Value::Struct(fields)) if let [(_, scale), (_, unscaled)] = &fields[..] => {
                numeral(unscaled.as_bytes()?, scale.as_int()?)?
            }
            (Self::Numeral(_), Value::Number(text)) => Value::Text((*text).to_owned().into()),
            (Self::Uuid, _) => Value::Uuid(value.as_uuid()?),
            (Self::Date, _) => {
                Value::Date(nearest(value.as_long()?.saturating_mul(DAY_MICROS)).div_euclid(DAY_MICROS) as i32)
            }
            (Self::Time(digits), _) => Value::Time(micros(digits)?.min(DAY_MICROS - 1)),
            (Self::Timestamp(digits), _) => Value::Timestamp(nearest(micros(digits)?)),
            (Self::Zoned, Value::Text(text)) => Value::Timestamptz(match value.as_timestamp(0) {
                Some(micros) => micros,
                None if text.starts_with('-') || text.starts_with("0000") => nearest(i64::MIN),
                None if text.starts_with('+') || text == "infinity" => nearest(i64::MAX),
                None => return None,
            }),
            _ => return None,
        })
    }
}

/// False if reading a count, in a unit that lacks these digits of a microsecond, has cut or clamped it.
pub fn is_same_time(count: &Value, digits: i32, read: &Value) -> bool {
    let (Value::Time(micros) | Value::Timestamp(micros) | Value::Timestamptz(micros)) = read else { return true };
    let nanos = count.as_long().map(|count| i128::from(count) * 10i128.pow((digits + 3).unsigned_abs()));
    nanos == Some(i128::from(*micros) * 1000)
}

/// For a table with no rescue column. Keeps the nearest of each inexact value, and fails if one has none.
pub fn keep_nearest(value: &mut Value) -> Result<()> {
    match value {
        Value::Inexact(pair) if pair[0] == Value::Null => return Err(misfit()),
        Value::Inexact(pair) => *value = std::mem::take(&mut pair[0]),
        Value::List(items) => items.iter_mut().try_for_each(keep_nearest)?,
        Value::Map(pairs) => pairs.iter_mut().try_for_each(|(_, item)| keep_nearest(item))?,
        Value::Struct(fields) => fields.iter_mut().try_for_each(|(name, field)| keep_nearest(field).context(name))?,
        Value::Branch(inner) => keep_nearest(inner)?,
        _ => {}
    }
    Ok(())
}

/// Writes a decimal of any size as text. `unscaled` is a big-endian integer in two's complement.
pub fn numeral(unscaled: &[u8], scale: i32) -> Option<Value<'static>> {
    if unscaled.len() > MAX_NUMERAL_BYTES || scale.unsigned_abs() > MAX_SCALE {
        return None;
    }
    let number = BigInt::from_signed_bytes_be(unscaled);
    let places = scale.unsigned_abs() as usize;
    let mut text = number.magnitude().to_string();
    if scale > 0 {
        text.insert_str(0, &"0".repeat((places + 1).saturating_sub(text.len())));
        text.insert(text.len() - places, '.');
    } else if number.sign() != Sign::NoSign {
        text += &"0".repeat(places);
    }
    Some(Value::Text(if number.sign() == Sign::Minus { format!("-{text}") } else { text }.into()))
}

/// From a schema as Connect's JSON converter writes it.
pub fn node(schema: &Json) -> Result<Node> {
    let plain = match schema["type"].as_str().unwrap_or_default() {
        "boolean" => Node::Boolean,
        "int8" | "int16" | "int32" => Node::Int,
        "int64" => Node::Long,
        "float" | "float32" => Node::Float,
        "double" | "float64" => Node::Double,
        "bytes" => Node::Bytes,
        "string" => Node::String,
        "array" => Node::Array(node(&schema["items"])?.into()),
        // The converter writes such a map as a list of pairs.
        "map" if schema["keys"]["type"].as_str().is_some_and(|keys| keys != "string") => {
            let pair = vec![("key".into(), node(&schema["keys"])?), ("value".into(), node(&schema["values"])?)];
            Node::Array(Node::Record(pair).into())
        }
        "map" => Node::Map(node(&schema["values"])?.into()),
        "struct" => {
            let field = |field: &Json| Ok((field["field"].as_str().unwrap_or_default().into(), node(field)?));
            Node::Record(schema["fields"].as_array().into_iter().flatten().map(field).collect::<Result<_>>()?)
        }
        other => bail!(Invalid, "its schema has the type {other:?}, which is not one of Kafka Connect's"),
    };
    Ok(Meaning::given(schema["name"].as_str().unwrap_or_default(), &schema["parameters"], plain))
}

/// Gives a JSON value the type that its schema names. What is not of that type is left to be rescued.
pub fn typed<'a>(node: &Node, value: Value<'a>) -> Value<'a> {
    let scalar = match (node, value) {
        (_, Value::Null) => return Value::Null,
        // With decimal.format = NUMERIC, a decimal is no bytes.
        (Node::Connect(meaning, _), value @ Value::Number(_)) => return meaning.read(value),
        (Node::Connect(meaning, node), value) => return meaning.read(typed(node, value)),
        (Node::Array(item), Value::List(items)) => {
            return Value::List(items.into_iter().map(|value| typed(item, value)).collect());
        }
        (Node::Map(item), Value::Struct(fields)) => {
            let pairs = fields.into_iter().map(|(key, value)| (Value::Text(key), typed(item, value)));
            return Value::Map(pairs.collect());
        }
        (Node::Record(nodes), Value::List(pair)) if nodes.len() == 2 && pair.len() == 2 => {
            let fields = nodes.iter().zip(pair).map(|((name, node), value)| (name.clone().into(), typed(node, value)));
            return Value::Struct(fields.collect());
        }
        (Node::Record(nodes), Value::Struct(mut fields)) => {
            for (at, (name, value)) in fields.iter_mut().enumerate() {
                let mut candidates = nodes.get(at).into_iter().chain(nodes);
                *value = match candidates.find(|(known, _)| known == name) {
                    Some((_, node)) => typed(node, std::mem::take(value)),
                    None => Value::inexact(Value::Null, std::mem::take(value)),
                };
            }
            return Value::Struct(fields);
        }
        (Node::String, value @ Value::Text(_)) | (Node::Boolean, value @ Value::Boolean(_)) => return value,
        (_, scalar) => scalar,
    };
    let read = match (node, &scalar) {
        (Node::Int, _) => scalar.as_int().map(Value::Int),
        (Node::Long, _) => scalar.as_long().map(Value::Long),
        // NaN and the infinities come as text.
        (Node::Float, _) => scalar.plain().parse().ok().map(Value::Float),
        (Node::Double, _) => scalar.plain().parse().ok().map(Value::Double),
        (Node::Bytes, Value::Text(text)) => {
            BASE64_STANDARD.decode(&**text).ok().map(|bytes| Value::Bytes(bytes.into()))
        }
        _ => None,
    };
    read.unwrap_or_else(|| Value::inexact(Value::Null, scalar))
}

/// For JSON with no schema. What is not as Debezium writes that type is left for its column to take or refuse.
/// A timestamp counts a unit that lacks these digits of a microsecond.
pub fn as_declared<'a>(sample: &Value, digits: i32, value: Value<'a>) -> Value<'a> {
    let node = match (sample, value) {
        (Value::List(item), Value::List(items)) if let [item] = &item[..] => {
            return Value::List(items.into_iter().map(|value| as_declared(item, digits, value)).collect());
        }
        (Value::Float(_), value) => (Node::Float, value),
        (Value::Double(_), value) => (Node::Double, value),
        (Value::Bytes(_), value) => (Node::Bytes, value),
        (Value::Date(_), value) => (Node::Connect(Meaning::Date, Node::Int.into()), value),
        (Value::Time(_), value) => (Node::Connect(Meaning::Time(0), Node::Long.into()), value),
        (Value::Timestamp(_), value) => (Node::Connect(Meaning::Timestamp(digits), Node::Long.into()), value),
        (Value::Timestamptz(_), value) => (Node::Connect(Meaning::Zoned, Node::String.into()), value),
        (_, value) => return value,
    };
    let (node, value) = node;
    let mut read = typed(&node, value.clone());
    if keep_nearest(&mut read).is_ok() { read } else { value }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_of_any_size_keeps_its_digits() {
        let text = |number: &str, scale| {
            numeral(&number.parse::<BigInt>().unwrap().to_signed_bytes_be(), scale).unwrap().plain().into_owned()
        };
        assert_eq!([text("-5", 3), text("0", -2), text("12", -2), text("1200", 2)], ["-0.005", "0", "1200", "12.00"]);
        assert_eq!(text(&"9".repeat(50), 1), format!("{}.9", "9".repeat(49)));
        assert_eq!(numeral(&[1], i32::MIN), None);
    }
}
