//! Decodes Protobuf messages with a `.proto` file from the schema registry.

mod built_in;
mod descriptor;
mod editions;
mod schema;

use std::collections::BTreeMap;

use coldlog_common::error::{Error, Kind, Result};
use prost_reflect::{DynamicMessage, FieldDescriptor, Kind as Type, MessageDescriptor, ReflectMessage, Value as Proto};

use self::schema::field_name;
pub use self::schema::{compile, message};
use super::{
    connect,
    limits::{Budget, MAX_SAMPLE_VALUES, MAX_VALUES},
};
use crate::rows::{TIMESTAMPS, Value};

const TIMESTAMP: &str = "google.protobuf.Timestamp";
/// Confluent's decimal type. It becomes text, because each value has its own scale.
const DECIMAL: &str = "confluent.type.Decimal";

/// Decodes a message. A field that the schema lacks is rescued as its encoded bytes, under its number.
pub fn decode(message: &MessageDescriptor, bytes: &[u8]) -> Result<Value<'static>> {
    let decoded = DynamicMessage::decode(message.clone(), bytes).map_err(|error| Error::new(Kind::Invalid, error))?;
    convert_message(&decoded, &mut Budget(MAX_VALUES), 0)
}

/// Returns the only field of a wrapper type such as `StringValue`, which represents a nullable scalar.
fn wrapped_field(message: &MessageDescriptor) -> Option<FieldDescriptor> {
    let is_wrapper = message.parent_file().name() == "google/protobuf/wrappers.proto";
    is_wrapper.then(|| message.get_field(1)).flatten()
}

fn convert_message(message: &DynamicMessage, budget: &mut Budget, depth: usize) -> Result<Value<'static>> {
    let descriptor = message.descriptor();
    if let Some(field) = wrapped_field(&descriptor).filter(|_| message.unknown_fields().next().is_none()) {
        return convert_value(&message.get_field(&field), &field.kind(), budget, depth);
    }
    let fields = descriptor.fields().filter(|field| !field.supports_presence() || message.has_field(field));
    let field = |field: FieldDescriptor| {
        Ok((
            field_name(&field).to_owned().into(),
            convert_value(&message.get_field(&field), &field.kind(), budget, depth + 1)?,
        ))
    };
    let mut fields: Vec<_> = fields.map(field).collect::<Result<_>>()?;
    for (extension, value) in message.extensions() {
        let name = extension.full_name().replace('.', "_");
        fields.push((name.into(), convert_value(value, &extension.kind(), budget, depth + 1)?));
    }
    let mut unknown = BTreeMap::<u32, Vec<u8>>::new();
    message.unknown_fields().for_each(|field| field.encode(unknown.entry(field.number()).or_default()));
    for (number, encoded) in unknown {
        fields.push((format!("#{number}").into(), Value::inexact(Value::Null, Value::Bytes(encoded.into()))));
    }
    Ok(match (descriptor.full_name(), &fields[..]) {
        (TIMESTAMP, [(_, Value::Long(seconds)), (_, Value::Int(nanos))]) => {
            let micros = seconds.checked_mul(1_000_000).and_then(|micros| micros.checked_add((nanos / 1000).into()));
            match micros.filter(|micros| TIMESTAMPS.contains(micros)) {
                Some(micros) if (0..1_000_000_000).contains(nanos) && nanos % 1000 == 0 => Value::Timestamptz(micros),
                nearest => Value::inexact(nearest.map_or(Value::Null, Value::Timestamptz), Value::Struct(fields)),
            }
        }
        (DECIMAL, [(_, Value::Bytes(unscaled)), (_, Value::Long(precision)), (_, Value::Int(scale))]) => {
            match connect::numeral(unscaled, *scale) {
                Some(numeral) if *scale >= 0 && !is_rounded(&numeral.plain(), *precision) => numeral,
                nearest => Value::inexact(nearest.unwrap_or_default(), Value::Struct(fields)),
            }
        }
        _ => Value::Struct(fields),
    })
}

/// Returns true if Confluent's deserializers would round the decimal to its precision. A precision of 0 never rounds.
fn is_rounded(numeral: &str, precision: i64) -> bool {
    let digits = numeral.trim_start_matches(['-', '0', '.']).bytes().filter(u8::is_ascii_digit).count();
    precision != 0 && precision < digits as i64
}

fn convert_value(value: &Proto, kind: &Type, budget: &mut Budget, depth: usize) -> Result<Value<'static>> {
    budget.spend(depth)?;
    Ok(match value {
        Proto::Bool(truth) => Value::Boolean(*truth),
        Proto::I32(number) => Value::Int(*number),
        Proto::I64(number) => Value::Long(*number),
        Proto::U32(number) => Value::Long((*number).into()),
        Proto::U64(number) => Value::Decimal { unscaled: (*number).into(), precision: 20, scale: 0 },
        Proto::F32(number) => Value::Float(*number),
        Proto::F64(number) => Value::Double(*number),
        Proto::String(text) => Value::Text(text.clone().into()),
        Proto::Bytes(bytes) => Value::Bytes(bytes.to_vec().into()),
        Proto::EnumNumber(number) => {
            let symbol = kind.as_enum().and_then(|symbols| symbols.get_value(*number));
            Value::Text(symbol.map_or_else(|| number.to_string(), |symbol| symbol.name().into()).into())
        }
        Proto::Message(message) => convert_message(message, budget, depth)?,
        Proto::List(items) => {
            Value::List(items.iter().map(|item| convert_value(item, kind, budget, depth)).collect::<Result<_>>()?)
        }
        Proto::Map(map) => {
            let mut pairs = map.iter().collect::<Vec<_>>();
            let inner = kind.as_message().map(|entry| entry.map_entry_value_field().kind());
            pairs.sort_by_key(|(key, _)| *key);
            let mut convert = |value: &Proto| convert_value(value, inner.as_ref().unwrap_or(kind), budget, depth);
            Value::Map(
                pairs
                    .into_iter()
                    .map(|(key, value)| Ok((convert(&key.clone().into())?, convert(value)?)))
                    .collect::<Result<_>>()?,
            )
        }
    })
}

/// Returns a sample value of the message's type.
pub fn sample(message: &MessageDescriptor) -> Result<Value<'static>> {
    sample_of(&Type::Message(message.clone()), &[], &mut Budget(MAX_SAMPLE_VALUES))
}

/// Returns a sample of the type. A recursive message becomes JSON text where it recurs.
fn sample_of(kind: &Type, ancestors: &[&MessageDescriptor], budget: &mut Budget) -> Result<Value<'static>> {
    let Some(message) = kind
        .as_message()
        .filter(|message| ![TIMESTAMP, DECIMAL].contains(&message.full_name()) && wrapped_field(message).is_none())
    else {
        return convert_value(&Proto::default_value(kind), kind, budget, ancestors.len());
    };
    budget.spend(ancestors.len())?;
    if ancestors.contains(&message) {
        return Ok(Value::JsonText);
    }
    let ancestors = [ancestors, &[message]].concat();
    let mut inner = |field: FieldDescriptor| sample_of(&field.kind(), &ancestors, budget);
    if message.is_map_entry() {
        return Ok(Value::Map(vec![(inner(message.map_entry_key_field())?, inner(message.map_entry_value_field())?)]));
    }
    let field = |field: FieldDescriptor| {
        let name = field_name(&field).to_owned();
        let is_list = field.is_list();
        let sample = inner(field)?;
        Ok((name.into(), if is_list { Value::List(vec![sample]) } else { sample }))
    };
    message.fields().map(field).collect::<Result<_>>().map(Value::Struct)
}
