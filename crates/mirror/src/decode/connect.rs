//! Interprets the logical types of Kafka Connect and Debezium.
//!
//! An Avro schema names them in extra properties, and a JSON record names them in its inline schema.

use base64::{Engine, prelude::BASE64_STANDARD};
use coldlog_common::error::{Context, Error, Kind, Result, bail};
use num_bigint::{BigInt, Sign};
use serde_json::Value as Json;

use super::{avro_schema::Node, extreme_times};
use crate::rows::{DAY_MICROS, TIMESTAMPS, Value, is_whole_micros};

const MAX_PRECISION: u8 = 38;
/// The size limit of a decimal's unscaled integer. It fits PostgreSQL's largest number, which has 131,072 digits before
/// the point and 16,383 after it.
const MAX_NUMERAL_BYTES: usize = 64 << 10;
const MAX_SCALE: u32 = 1 << 17;

/// A logical type of Kafka Connect or Debezium. A time carries the power of ten that converts its unit to microseconds.
#[derive(Clone, Copy)]
pub enum ConnectType {
    Decimal {
        precision: u8,
        scale: u8,
    },
    /// A number that Iceberg's decimal cannot hold, and that is stored as text. The field is the scale, or None if each
    /// value has its own scale.
    Numeral(Option<i32>),
    Uuid,
    Date,
    Time(i32),
    Timestamp(i32),
    Zoned,
}

/// Returns the error for a value of the wrong type. It does not quote the value, which may be in a dropped field.
fn type_mismatch() -> Error {
    Error::new(Kind::Invalid, "it is not in its schema, or not of the type that its schema names")
}

impl ConnectType {
    /// Wraps `node` in the logical type of this name. Returns it unchanged if the name is unknown.
    pub fn annotate(name: &str, parameters: &Json, node: Node) -> Node {
        let number = |name: &str| parameters[name].as_str().and_then(|text| text.parse::<i32>().ok());
        let short = ["io.debezium.time.", "io.debezium.data.", "org.apache.kafka.connect.data."];
        let connect_type = match (short.iter().find_map(|prefix| name.strip_prefix(prefix)), &node) {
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
        Node::Connect(connect_type, node.into())
    }

    /// Returns a sample value of the type.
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

    /// Converts a value of the underlying type. The result is `Value::Inexact` if the conversion loses information.
    pub fn read<'a>(self, value: Value<'a>) -> Value<'a> {
        let Some(read) = self.interpret(&value) else { return Value::inexact(Value::Null, value) };
        let is_exact = match (self, &read, &value) {
            // As nanoseconds, these would pass for times in 1677 and 2262.
            (Self::Timestamp(_), ..)
                if value.as_long().is_some_and(|it| extreme_times::INFINITE_COUNTS.contains(&it)) =>
            {
                false
            }
            (Self::Time(unit_exponent) | Self::Timestamp(unit_exponent), ..) => {
                is_same_time(&value, unit_exponent, &read)
            }
            (Self::Date, Value::Date(days), _) => value.as_int() == Some(*days),
            (Self::Zoned, _, Value::Text(text)) => value.as_timestamp(0).is_some() && is_whole_micros(text),
            _ => true,
        };
        if is_exact { read } else { Value::inexact(read, value) }
    }

    /// Converts a value. Infinity and other times outside the years 1 to 9999 are clamped to the nearest valid time.
    fn interpret(self, value: &Value) -> Option<Value<'static>> {
        let micros = |unit_exponent: i32| match (value.as_long()?, 10i64.pow(unit_exponent.unsigned_abs())) {
            (count, factor) if unit_exponent < 0 => Some(count.div_euclid(factor)),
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
            (Self::Time(unit_exponent), _) => Value::Time(micros(unit_exponent)?.min(DAY_MICROS - 1)),
            (Self::Timestamp(unit_exponent), _) => Value::Timestamp(nearest(micros(unit_exponent)?)),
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

/// Returns false if converting `count` to the time `read` has truncated or clamped it.
pub fn is_same_time(count: &Value, unit_exponent: i32, read: &Value) -> bool {
    let (Value::Time(micros) | Value::Timestamp(micros) | Value::Timestamptz(micros)) = read else { return true };
    let nanos = count.as_long().map(|count| i128::from(count) * 10i128.pow((unit_exponent + 3).unsigned_abs()));
    nanos == Some(i128::from(*micros) * 1000)
}

/// Resolves each inexact value for a Debezium table, which has no rescue column. Fails at a value of the wrong type.
///
/// A time that has overflowed stays inexact, because its column may yet be dropped.
pub fn resolve_inexact(value: &mut Value) -> Result<()> {
    match value {
        Value::Inexact(pair) if pair[0] == Value::Null => return Err(type_mismatch()),
        Value::Inexact(pair) => {
            if let Some(exact) = extreme_times::exact(&pair[0], &pair[1]) {
                *value = exact;
            }
        }
        Value::List(items) => items.iter_mut().try_for_each(resolve_inexact)?,
        Value::Map(pairs) => pairs.iter_mut().try_for_each(|(_, item)| resolve_inexact(item))?,
        Value::Struct(fields) => {
            fields.iter_mut().try_for_each(|(name, field)| resolve_inexact(field).context(name))?
        }
        Value::Branch(inner) => resolve_inexact(inner)?,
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

/// Converts a schema that Connect's JSON converter wrote.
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
        // The converter writes a map whose keys are not strings as a list of pairs.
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
    Ok(ConnectType::annotate(schema["name"].as_str().unwrap_or_default(), &schema["parameters"], plain))
}

/// Converts a JSON value to the type in its schema. A value of another type is marked to be rescued.
pub fn typed<'a>(node: &Node, value: Value<'a>) -> Value<'a> {
    let scalar = match (node, value) {
        (_, Value::Null) => return Value::Null,
        // A decimal is a JSON number instead of bytes if decimal.format is NUMERIC.
        (Node::Connect(connect_type, _), value @ Value::Number(_)) => return connect_type.read(value),
        (Node::Connect(connect_type, node), value) => return connect_type.read(typed(node, value)),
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

/// Converts a value from schemaless JSON to the declared type of `sample`.
///
/// A value that is not in Debezium's encoding of that type is returned unchanged, for its column to accept or reject.
/// `unit_exponent` is the power of ten that converts a timestamp's unit to microseconds.
pub fn as_declared<'a>(sample: &Value, unit_exponent: i32, value: Value<'a>) -> Value<'a> {
    let node = match (sample, value) {
        (Value::List(item), Value::List(items)) if let [item] = &item[..] => {
            return Value::List(items.into_iter().map(|value| as_declared(item, unit_exponent, value)).collect());
        }
        (Value::Float(_), value) => (Node::Float, value),
        (Value::Double(_), value) => (Node::Double, value),
        (Value::Bytes(_), value) => (Node::Bytes, value),
        (Value::Date(_), value) => (Node::Connect(ConnectType::Date, Node::Int.into()), value),
        (Value::Time(_), value) => (Node::Connect(ConnectType::Time(0), Node::Long.into()), value),
        (Value::Timestamp(_), value) => {
            (Node::Connect(ConnectType::Timestamp(unit_exponent), Node::Long.into()), value)
        }
        (Value::Timestamptz(_), value) => (Node::Connect(ConnectType::Zoned, Node::String.into()), value),
        (_, value) => return value,
    };
    let (node, value) = node;
    let mut read = typed(&node, value.clone());
    if resolve_inexact(&mut read).is_ok() { read } else { value }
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
