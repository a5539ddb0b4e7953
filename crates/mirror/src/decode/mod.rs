//! Decodes a record's bytes into its fields.
//!
//! An error of the kind `Invalid` means that the record is bad. After any other error, the record is retried later.

mod avro;
mod avro_schema;
mod connect;
mod cost;
mod envelope;
pub mod extreme_times;
mod frame;
mod json;
mod limits;
mod protobuf;
mod registry;
mod to_json;

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::Arc,
};

use coldlog_common::{
    error::{Context, Error, Kind, Result, bail},
    memory_budget::OverBudget,
};
use coldlog_format::kafka::{Topic, records::Record};
use prost_reflect::MessageDescriptor;

pub use self::{
    connect::as_declared,
    envelope::{Envelope, Envelopes},
    frame::Part,
    json::stored_json,
    registry::Registry,
    to_json::JsonConverter,
};
use self::{
    envelope::InlineSchemas,
    frame::{Frame, SchemaId},
    registry::RegisteredSchema,
};
use crate::{
    rows::{Fields, Value, transform},
    settings::Format,
};

/// The most schemas or layouts that a decoder caches. Bad input can contain any number of schema ids.
const MAX_LAYOUTS: usize = 10_000;

/// The options for decoding one table's records.
#[derive(Clone, Copy)]
pub struct Decoding<'a> {
    pub format: Format,
    pub registry: Option<&'a Registry>,
    /// True if a JSON record of the form `{"schema": …, "payload": …}` is replaced by its payload.
    pub unwraps_envelopes: bool,
    /// A path in the table's rule that begins with `payload.`, if there is one. The user may have written it for the
    /// record with its envelope, in which case it matches nothing after unwrapping.
    pub path_through_payload: Option<&'a str>,
    /// True if the rule drops fields. JSON inside a JSON string is then rejected, because it could hide such a field.
    pub has_drops: bool,
    /// True if a record whose schema is missing or invalid is a bad record. If false, it stops its partition.
    pub skips_bad_schemas: bool,
}

/// A decoder for one topic at a time. Each commit cycle has a new decoder, which requests missing schemas again.
pub struct Decoder<'a> {
    decoding: Decoding<'a>,
    topic: Option<Topic>,
    schemas: HashMap<SchemaId, Result<Arc<RegisteredSchema>>>,
    layouts: HashMap<LayoutId, Result<Layout>>,
    inline: InlineSchemas,
}

/// A schema id, with the message indexes if the schema is Protobuf.
type LayoutId = (SchemaId, Vec<usize>);

/// The type that a payload is decoded as: an Avro schema, one message of a Protobuf file, or JSON.
enum Layout {
    Avro(Arc<avro_schema::Schema>),
    Protobuf(MessageDescriptor),
    Json,
}

impl<'a> Decoder<'a> {
    pub fn new(decoding: Decoding<'a>) -> Self {
        Self {
            decoding,
            topic: None,
            schemas: HashMap::new(),
            layouts: HashMap::new(),
            inline: InlineSchemas::default(),
        }
    }

    /// Selects the topic of the following records. The same schema id can mean another schema in another topic.
    pub fn begin(&mut self, topic: &Topic) {
        if self.topic.as_ref() != Some(topic) || self.layouts.len().max(self.schemas.len()) > MAX_LAYOUTS {
            *self = Self { topic: Some(topic.clone()), ..Self::new(self.decoding) };
        }
    }

    /// Fetches the record's schema, and returns a sample of its type if the schema is new. An error halts the
    /// partition.
    pub fn prepare(&mut self, record: &Record) -> Result<Option<Fields<'static>>> {
        match (self.decoding.format, &record.value) {
            (Format::Avro | Format::Protobuf, Some(_)) => self.prepare_registered(record),
            (Format::Json, Some(value)) if self.decoding.unwraps_envelopes => Ok(self.inline.prepare(value)),
            _ => Ok(None),
        }
    }

    fn prepare_registered(&mut self, record: &Record) -> Result<Option<Fields<'static>>> {
        let (Some(registry), Some(topic)) = (self.decoding.registry, &self.topic) else { return Ok(None) };
        let Ok(Some(Frame { id, .. })) = Frame::of(record, Part::Value) else { return Ok(None) };
        if let Entry::Vacant(entry) = self.schemas.entry(id) {
            match registry.schema(id, &Part::Value.subject(topic)).context(id) {
                Err(error) if error.kind != Kind::Invalid => return Err(error),
                Err(error) if !self.decoding.skips_bad_schemas => return Err(halt_at(record, error)),
                schema => _ = entry.insert(schema),
            }
        }
        let Ok((layout_id, schema, _)) = self.split(record) else { return Ok(None) };
        if self.layouts.contains_key(&layout_id) {
            return Ok(None);
        }
        let layout = match &**schema {
            RegisteredSchema::Avro(schema) => Ok(Layout::Avro(schema.clone())),
            RegisteredSchema::Protobuf(file) => protobuf::message(file, &layout_id.1).map(Layout::Protobuf),
            RegisteredSchema::Json => Ok(Layout::Json),
        };
        let sample = match &layout {
            Ok(Layout::Avro(schema)) => avro::sample(schema).ok(),
            Ok(Layout::Protobuf(message)) => protobuf::sample(message).ok(),
            _ => None,
        };
        self.layouts.insert(layout_id, layout);
        Ok(sample.map(fields))
    }

    /// Returns the record's layout id, its schema and its payload.
    fn split<'r>(&self, record: &'r Record) -> Result<(LayoutId, &Arc<RegisteredSchema>, &'r [u8])> {
        let Some(mut frame) = Frame::of(record, Part::Value)? else {
            bail!(Invalid, "it has no schema id, neither before its value nor in the header __value_schema_id")
        };
        let schema = prepared(self.schemas.get(&frame.id))?;
        let indexes =
            if let RegisteredSchema::Protobuf(_) = **schema { frame.take_message_indexes()? } else { Vec::new() };
        Ok(((frame.id, indexes), schema, frame.payload))
    }

    /// Returns how much of `spare_bytes` is left after decoding the record, or fails with [`OverBudget`].
    pub fn memory_left(&self, record: &Record, spare_bytes: usize) -> Result<usize> {
        let cost = match (self.decoding.format, record.value.as_deref()) {
            (Format::Raw, _) | (_, None) => 0,
            (Format::Json, Some(value)) => cost::json(frame::split_id(value).map_or(value, |(_, payload)| payload)),
            _ => {
                let (layout_id, _, payload) = self.split(record)?;
                match prepared(self.layouts.get(&layout_id))? {
                    // The number of values is not known before decoding, so `decode` limits them to this share.
                    Layout::Avro(_) => spare_bytes / 2,
                    Layout::Protobuf(message) => cost::protobuf(message, payload),
                    Layout::Json => cost::json(payload),
                }
            }
        };
        spare_bytes.checked_sub(cost).ok_or_else(|| OverBudget::error("decoding it"))
    }

    /// Decodes the record's value. Returns a struct, unless the value is an Avro null or JSON that is not an object.
    ///
    /// Fails as `Unavailable` if `prepare` has not loaded the record's schema. It stays within `spare_bytes` of memory
    /// if `memory_left` accepts that amount.
    pub fn decode<'r>(&'r self, record: &'r Record, spare_bytes: usize) -> Result<Value<'r>> {
        let fields = match (self.decoding.format, record.value.as_deref()) {
            (Format::Raw, value) => vec![(transform::VALUE.into(), Value::bytes(value))],
            (_, None) => Vec::new(),
            (Format::Json, Some(value)) => {
                match self.decoding.unwraps_envelopes.then(|| self.inline.unwrap(value)).flatten() {
                    Some(unwrapped) => self.check_payload_path(fields(self.check_encoded_once(unwrapped?)?))?,
                    None => return self.json(frame::split_id(value).map_or(value, |(_, payload)| payload)),
                }
            }
            (_, Some(_)) => {
                let (layout_id, _, payload) = self.split(record)?;
                match prepared(self.layouts.get(&layout_id))? {
                    Layout::Avro(schema) => {
                        match avro::decode_within(schema, payload, spare_bytes / 2 / cost::VALUE_BYTES)? {
                            // Keep the null. Wrapped in a struct, it would look like a record whose fields are all null.
                            Value::Null => return Ok(Value::Null),
                            decoded => fields(decoded),
                        }
                    }
                    Layout::Protobuf(message) => fields(protobuf::decode(message, payload)?),
                    Layout::Json => return self.json(payload),
                }
            }
        };
        Ok(Value::Struct(fields))
    }

    fn json<'r>(&self, bytes: &'r [u8]) -> Result<Value<'r>> {
        self.check_encoded_once(json::value(bytes)?)
    }

    /// Rejects double-encoded JSON if the rule has drops, since the text would still contain the fields to drop.
    fn check_encoded_once<'r>(&self, decoded: Value<'r>) -> Result<Value<'r>> {
        match &decoded {
            Value::Text(text) if self.decoding.has_drops && text.trim_start().starts_with(['{', '[']) => {
                bail!(Invalid, "it is JSON inside a JSON string, where `drop` cannot reach")
            }
            _ => Ok(decoded),
        }
    }

    /// Returns true if the record is JSON, either by the table's format or by its schema in the registry.
    pub fn is_json(&self, record: &Record) -> bool {
        match self.decoding.format {
            Format::Avro | Format::Protobuf => {
                self.split(record).is_ok_and(|(_, it, _)| matches!(**it, RegisteredSchema::Json))
            }
            format => format == Format::Json,
        }
    }

    pub fn unwraps_envelopes(&self) -> bool {
        self.decoding.unwraps_envelopes
    }

    /// Fails if a path of the rule starts with `payload.` and the unwrapped record has no `payload` field. The path
    /// would match nothing, so a field that should be dropped would reach the table.
    fn check_payload_path<'r>(&self, unwrapped: Fields<'r>) -> Result<Fields<'r>> {
        match self.decoding.path_through_payload {
            Some(path) if !unwrapped.is_empty() && unwrapped.iter().all(|(name, _)| name != "payload") => bail!(
                Config,
                "[[tables]] names {path}, but the mirror unwraps Kafka Connect's envelope; leave out `payload.` there"
            ),
            _ => Ok(unwrapped),
        }
    }
}

/// Returns the error that stops a partition at a schema problem. The record may be valid, so it is not skipped as bad.
fn halt_at(record: &Record, schema_error: Error) -> Error {
    schema_error.context(format_args!("stopped at offset {}", record.offset)).with_advice(
        "check that --registry is the producers' registry, and restore or fix the schema there. \
         To put such records in the dead-letter table instead, pass --skip-bad-schemas",
    )
}

fn unprepared() -> Error {
    Error::new(Kind::Unavailable, "its schema has not been read yet")
}

fn prepared<T>(found: Option<&Result<T>>) -> Result<&T> {
    found.ok_or_else(unprepared)?.as_ref().map_err(Clone::clone)
}

/// Returns a struct's fields. Any other value becomes the column `value`.
fn fields(value: Value) -> Fields {
    match value {
        Value::Struct(fields) => fields,
        Value::Branch(inner) => fields(*inner),
        other => vec![("value".into(), other)],
    }
}
