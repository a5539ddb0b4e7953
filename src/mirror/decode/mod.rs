//! From a record's bytes to its fields. `Invalid` means that the record is bad, and any other error that it must wait.

mod avro;
mod avro_schema;
mod connect;
mod envelope;
mod json;
mod protobuf;
mod registry;

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::Arc,
};

use prost_reflect::MessageDescriptor;

pub use connect::as_declared;
pub use envelope::{Envelope, Envelopes};
pub use registry::Registry;

use self::registry::Registered;
use super::{
    rows::{Fields, Value, transform},
    settings::Format,
};
use crate::error::{About, Kind, Result, bail};

const MAX_DEPTH: usize = 100;
/// In one record, and in the sample of one schema.
const MAX_VALUES: usize = 2_000_000;
const MAX_SAMPLE_VALUES: usize = 10_000;
/// Junk can name any number of them.
const MAX_LAYOUTS: usize = 10_000;

/// For one round, so that a schema which was missing is asked for again.
pub struct Decoder<'a> {
    format: Format,
    registry: Option<&'a Registry>,
    /// By the bytes that name them at the start of a record.
    layouts: HashMap<Vec<u8>, Result<Layout>>,
    schemas: HashMap<u32, Result<Arc<Registered>>>,
}

enum Layout {
    Avro(Arc<avro_schema::Schema>),
    Protobuf(MessageDescriptor),
    Json,
}

/// Keeps a small record or schema from unfolding into all of memory.
struct Budget(usize);

impl Budget {
    fn spend(&mut self, depth: usize) -> Result<()> {
        if depth > MAX_DEPTH {
            bail!(Invalid, "it is nested over {MAX_DEPTH} deep");
        }
        self.0 = self.0.checked_sub(1).ok_or_else(|| Kind::Invalid.because("it holds too many values"))?;
        Ok(())
    }
}

impl<'a> Decoder<'a> {
    pub fn new(format: Format, registry: Option<&'a Registry>) -> Self {
        Self {
            format,
            registry: registry.filter(|_| matches!(format, Format::Avro | Format::Protobuf)),
            layouts: HashMap::new(),
            schemas: HashMap::new(),
        }
    }

    /// Between one run of `prepare` and `decode` and the next.
    pub fn tidy(&mut self) {
        if self.layouts.len().max(self.schemas.len()) > MAX_LAYOUTS {
            *self = Self::new(self.format, self.registry);
        }
    }

    /// Fetches the record's schema. Gives a sample of its type, the first time.
    pub fn prepare(&mut self, value: Option<&[u8]>) -> Result<Option<Fields<'static>>> {
        let (Some(registry), Some(Ok((id, _)))) = (self.registry, value.map(framed)) else { return Ok(None) };
        if let Entry::Vacant(place) = self.schemas.entry(id) {
            match registry.schema(id).about(format_args!("schema {id}")) {
                Err(error) if error.kind != Kind::Invalid => return Err(error),
                schema => _ = place.insert(schema),
            }
        }
        let Ok((name, schema, _)) = self.split(value.unwrap_or_default()) else { return Ok(None) };
        if self.layouts.contains_key(name) {
            return Ok(None);
        }
        let layout = match &**schema {
            Registered::Avro(schema) => Ok(Layout::Avro(schema.clone())),
            Registered::Protobuf(file) => protobuf::message(file, &name[5..]).map(Layout::Protobuf),
            Registered::Json => Ok(Layout::Json),
        };
        let sample = match &layout {
            Ok(Layout::Avro(schema)) => avro::sample(schema).ok(),
            Ok(Layout::Protobuf(message)) => protobuf::sample(message).ok(),
            _ => None,
        };
        self.layouts.insert(name.into(), layout);
        Ok(sample.map(fields))
    }

    /// The bytes that name a record's layout, its schema, and the rest.
    fn split<'r>(&self, value: &'r [u8]) -> Result<(&'r [u8], &Arc<Registered>, &'r [u8])> {
        let (id, mut rest) = framed(value)?;
        let schema = prepared(self.schemas.get(&id))?;
        if let Registered::Protobuf(_) = **schema {
            protobuf::indexes(&mut rest)?;
        }
        Ok((&value[..value.len() - rest.len()], schema, rest))
    }

    pub fn decode<'r>(&'r self, value: Option<&'r [u8]>) -> Result<Fields<'r>> {
        match (self.format, value) {
            (Format::Raw, value) => Ok(vec![(transform::VALUE.into(), Value::bytes(value))]),
            (_, None) => Ok(Vec::new()),
            // A registry's JSON serializer frames it, and no JSON begins with a zero.
            (Format::Json, Some(value)) => json::decode(framed(value).map_or(value, |(_, rest)| rest)),
            (_, Some(value)) => {
                let (name, _, rest) = self.split(value)?;
                match prepared(self.layouts.get(name))? {
                    Layout::Avro(schema) => avro::decode(schema, rest).map(fields),
                    Layout::Protobuf(message) => protobuf::decode(message, rest).map(fields),
                    Layout::Json => json::decode(rest),
                }
            }
        }
    }
}

fn prepared<T>(found: Option<&Result<T>>) -> Result<&T> {
    found.ok_or_else(|| Kind::Unavailable.because("its schema has not been fetched"))?.as_ref().map_err(Clone::clone)
}

fn framed(value: &[u8]) -> Result<(u32, &[u8])> {
    match value {
        [0, a, b, c, d, rest @ ..] => Ok((u32::from_be_bytes([*a, *b, *c, *d]), rest)),
        _ => bail!(Invalid, "it does not begin with a zero byte and a schema id, as a registry's serializers write"),
    }
}

/// What is no struct becomes the column `value`.
fn fields(value: Value) -> Fields {
    match value {
        Value::Struct(fields) => fields,
        Value::Branch(inner) => fields(*inner),
        other => vec![("value".into(), other)],
    }
}
