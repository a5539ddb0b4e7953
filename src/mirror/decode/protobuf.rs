//! Protobuf messages, by a `.proto` file from the registry.

use std::collections::HashMap;

use prost_reflect::{
    DynamicMessage, FieldDescriptor, FileDescriptor, Kind as Type, MessageDescriptor, ReflectMessage, Value as Proto,
};
use protox::file::{ChainFileResolver, File, FileResolver, GoogleFileResolver};

use super::{Budget, MAX_SAMPLE_VALUES, MAX_VALUES};
use crate::{
    error::{Kind, Result, bail},
    mirror::rows::Value,
};

const MAX_INDEXES: u64 = 100;
const TIMESTAMP: &str = "google.protobuf.Timestamp";

struct Sources(HashMap<String, String>);

impl FileResolver for Sources {
    fn open_file(&self, name: &str) -> Result<File, protox::Error> {
        File::from_source(name, self.0.get(name).ok_or_else(|| protox::Error::file_not_found(name))?)
    }
}

pub fn compile(name: &str, sources: HashMap<String, String>) -> Result<FileDescriptor> {
    let mut resolver = ChainFileResolver::new();
    resolver.add(GoogleFileResolver::new());
    resolver.add(Sources(sources));
    let mut compiler = protox::Compiler::with_file_resolver(resolver);
    compiler.open_file(name).map_err(|error| Kind::Invalid.because(format!("it does not compile: {error}")))?;
    compiler.descriptor_pool().get_file_by_name(name).ok_or_else(|| Kind::Invalid.because("it does not compile"))
}

/// Takes from a record's start the path to its message among those of the file.
pub fn indexes(bytes: &mut &[u8]) -> Result<Vec<usize>> {
    let mut next = || {
        let zigzag = prost::encoding::decode_varint(bytes).ok().filter(|zigzag| zigzag % 2 == 0);
        zigzag.map(|zigzag| zigzag / 2).ok_or_else(|| Kind::Invalid.because("its message indexes are malformed"))
    };
    match next()? {
        0 => Ok(vec![0]),
        count => (0..count.min(MAX_INDEXES)).map(|_| next().map(|index| index as usize)).collect(),
    }
}

pub fn message(file: &FileDescriptor, mut path: &[u8]) -> Result<MessageDescriptor> {
    let path = indexes(&mut path)?;
    // The compiler makes up a message for each map, which the serializer does not count.
    let child =
        |parent: MessageDescriptor, at: &usize| parent.child_messages().filter(|child| !child.is_map_entry()).nth(*at);
    match path.split_first().and_then(|(first, rest)| rest.iter().try_fold(file.messages().nth(*first)?, child)) {
        Some(message) => Ok(message),
        None => bail!(Invalid, "its schema has no message at {path:?}"),
    }
}

pub fn decode(message: &MessageDescriptor, bytes: &[u8]) -> Result<Value<'static>> {
    let decoded = DynamicMessage::decode(message.clone(), bytes).map_err(|error| Kind::Invalid.because(error))?;
    of_message(&decoded, &mut Budget(MAX_VALUES), 0)
}

/// The field of `StringValue` and its kin, which stand for a scalar that may be null.
fn wrapped(message: &MessageDescriptor) -> Option<FieldDescriptor> {
    let is_wrapper = message.parent_file().name() == "google/protobuf/wrappers.proto";
    is_wrapper.then(|| message.get_field(1)).flatten()
}

fn of_message(message: &DynamicMessage, budget: &mut Budget, depth: usize) -> Result<Value<'static>> {
    let descriptor = message.descriptor();
    if let Some(field) = wrapped(&descriptor) {
        return of_value(&message.get_field(&field), &field.kind(), budget, depth);
    }
    if descriptor.full_name() == TIMESTAMP {
        let micros = || {
            let (seconds, nanos) =
                (message.get_field_by_number(1)?.as_i64()?, message.get_field_by_number(2)?.as_i32()?);
            seconds.checked_mul(1_000_000)?.checked_add((nanos / 1000).into())
        };
        return micros().map(Value::Timestamptz).ok_or_else(|| Kind::Invalid.because("a timestamp is out of range"));
    }
    let fields = descriptor.fields().filter(|field| !field.supports_presence() || message.has_field(field));
    let field = |field: FieldDescriptor| {
        Ok((field.name().to_owned().into(), of_value(&message.get_field(&field), &field.kind(), budget, depth + 1)?))
    };
    fields.map(field).collect::<Result<_>>().map(Value::Struct)
}

fn of_value(value: &Proto, kind: &Type, budget: &mut Budget, depth: usize) -> Result<Value<'static>> {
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
        Proto::Message(message) => of_message(message, budget, depth)?,
        Proto::List(items) => {
            Value::List(items.iter().map(|item| of_value(item, kind, budget, depth)).collect::<Result<_>>()?)
        }
        Proto::Map(map) => {
            let (mut pairs, inner) =
                (map.iter().collect::<Vec<_>>(), kind.as_message().map(|entry| entry.map_entry_value_field().kind()));
            pairs.sort_by_key(|(key, _)| *key);
            let mut convert = |value: &Proto| of_value(value, inner.as_ref().unwrap_or(kind), budget, depth);
            Value::Map(
                pairs
                    .into_iter()
                    .map(|(key, value)| Ok((convert(&key.clone().into())?, convert(value)?)))
                    .collect::<Result<_>>()?,
            )
        }
    })
}

pub fn sample(message: &MessageDescriptor) -> Result<Value<'static>> {
    sample_of(&Type::Message(message.clone()), &[], &mut Budget(MAX_SAMPLE_VALUES))
}

/// A message inside itself is kept as JSON text.
fn sample_of(kind: &Type, within: &[&MessageDescriptor], budget: &mut Budget) -> Result<Value<'static>> {
    let Some(message) =
        kind.as_message().filter(|message| message.full_name() != TIMESTAMP && wrapped(message).is_none())
    else {
        return of_value(&Proto::default_value(kind), kind, budget, within.len());
    };
    budget.spend(within.len())?;
    if within.contains(&message) {
        return Ok(Value::text(""));
    }
    let within = [within, &[message]].concat();
    let mut inner = |field: FieldDescriptor| sample_of(&field.kind(), &within, budget);
    if message.is_map_entry() {
        return Ok(Value::Map(vec![(inner(message.map_entry_key_field())?, inner(message.map_entry_value_field())?)]));
    }
    let field = |field: FieldDescriptor| {
        let (name, is_list, sample) = (field.name().to_owned(), field.is_list(), inner(field)?);
        Ok((name.into(), if is_list { Value::List(vec![sample]) } else { sample }))
    };
    message.fields().map(field).collect::<Result<_>>().map(Value::Struct)
}
