//! Decodes the output of Kafka Connect's converters: Avro, or JSON with or without a schema. The encoding is detected
//! for each record.

use std::{collections::HashMap, sync::Arc};

use coldlog_common::error::{Context, Error, Kind, Result, bail};
use coldlog_format::kafka::{Topic, records::Record};
use jiter::{Jiter, Peek};

use super::{
    Registry, avro,
    avro_schema::{Node, Schema},
    connect, cost, fields,
    frame::{Frame, Part, SchemaId},
    json,
    registry::RegisteredSchema,
    unprepared,
};
use crate::{
    record_memory,
    rows::{Fields, Value},
};

const MAX_CACHED: usize = 1000;

/// Detects and caches the encodings of change events.
pub struct Envelopes<'a> {
    registry: Option<&'a Registry>,
    /// The envelopes of registered schemas. The last item of the key is the number of bytes before the payload.
    registered: HashMap<(Topic, Part, SchemaId, usize), Arc<Envelope>>,
    inline: InlineSchemas,
    schemaless: Arc<Envelope>,
}

/// A cache of the inline schemas of JSON records. A schema that is not a Kafka Connect schema is cached as an error.
///
/// Each entry is keyed by all the bytes before the payload, which are most of a record. The most recently used entry
/// comes first.
#[derive(Default)]
pub struct InlineSchemas(Vec<(Vec<u8>, Result<Arc<Envelope>>)>);

/// The encoding and schema that a group of records shares.
pub struct Envelope {
    encoding: Encoding,
    /// The number of bytes before the payload.
    start: usize,
    /// A sample of the payload's type, or None if there is no schema.
    pub sample: Option<Fields<'static>>,
}

enum Encoding {
    Schemaless,
    /// JSON with an inline schema. The node is None if the schema is null, which the converter writes for untyped data.
    Inline(Option<Node>),
    Avro(Arc<Schema>),
}

impl<'a> Envelopes<'a> {
    pub fn new(registry: Option<&'a Registry>) -> Self {
        let schemaless = Arc::new(Envelope { encoding: Encoding::Schemaless, start: 0, sample: None });
        Self { registry, registered: HashMap::new(), inline: InlineSchemas::default(), schemaless }
    }

    /// Returns the envelope of a record's key or value.
    pub fn of(&mut self, topic: &Topic, record: &Record, part: Part) -> Result<Arc<Envelope>> {
        let bytes = part.of(record).unwrap_or_default();
        let Some(Frame { id, payload, .. }) = Frame::of(record, part)? else {
            return self
                .inline
                .get_or_insert(bytes)
                .map_or_else(|| Ok(self.schemaless.clone()), |(envelope, _)| envelope.clone());
        };
        let start = bytes.len() - payload.len();
        let key = (topic.clone(), part, id, start);
        if let Some(known) = self.registered.get(&key) {
            return Ok(known.clone());
        }
        if self.registered.len() > MAX_CACHED {
            self.registered.clear();
        }
        let envelope = self.fetch(id, &part.subject(topic), start).context(id)?;
        Ok(self.registered.entry(key).or_insert(envelope.into()).clone())
    }

    fn fetch(&self, id: SchemaId, subject: &str, start: usize) -> Result<Envelope> {
        let Some(registry) = self.registry else {
            bail!(Invalid, "it is in a schema registry. Pass --registry URL, or set url in [registry].")
        };
        let (encoding, sample) = match &*registry.schema(id, subject)? {
            RegisteredSchema::Avro(schema) => (Encoding::Avro(schema.clone()), Some(fields(avro::sample(schema)?))),
            RegisteredSchema::Json => (Encoding::Schemaless, None),
            RegisteredSchema::Protobuf(_) => bail!(Invalid, "it is Protobuf, and change events should be JSON or Avro"),
        };
        Ok(Envelope { encoding, start, sample })
    }
}

impl InlineSchemas {
    /// Returns the record's envelope, and whether its schema is new. None means that the record has no schema in it.
    fn get_or_insert(&mut self, bytes: &[u8]) -> Option<(&Result<Arc<Envelope>>, bool)> {
        if let Some(at) = self.position(bytes) {
            self.0[..=at].rotate_right(1);
            return Some((&self.0[0].1, false));
        }
        let (schema, start) = split(bytes)?;
        self.0.truncate(MAX_CACHED);
        self.0.insert(0, (bytes[..start].into(), Envelope::inline(schema, start).map(Arc::new)));
        Some((&self.0[0].1, true))
    }

    fn position(&self, bytes: &[u8]) -> Option<usize> {
        self.0.iter().position(|(start, _)| bytes.starts_with(start))
    }

    /// Reads the record's schema, and returns a sample of its type if the schema is new.
    pub(super) fn prepare(&mut self, bytes: &[u8]) -> Option<Fields<'static>> {
        match self.get_or_insert(bytes)? {
            (Ok(envelope), true) => envelope.sample.clone(),
            _ => None,
        }
    }

    /// Returns the payload, converted to its schema's types. Returns None if the record is not a Kafka Connect
    /// envelope, even if it has fields named `schema` and `payload`.
    pub(super) fn unwrap<'r>(&'r self, bytes: &'r [u8]) -> Option<Result<Value<'r>>> {
        let Some(at) = self.position(bytes) else { return split(bytes).map(|_| Err(unprepared())) };
        let envelope = self.0[at].1.as_ref().ok()?;
        let payload = json::value(envelope.inline_payload(bytes)).ok()?;
        Some(match (&envelope.encoding, payload) {
            (_, Value::Null) => Ok(Value::Struct(Vec::new())),
            (Encoding::Inline(Some(node)), payload) => match connect::typed(node, payload) {
                // A mismatched payload would be stored under the name `value`, where the rule's drops would not match.
                Value::Inexact(pair) if pair[0] == Value::Null => {
                    Err(Error::new(Kind::Invalid, "its payload is not of the type that its schema names"))
                }
                typed => Ok(typed),
            },
            (_, payload) => Ok(payload),
        })
    }
}

fn resolved_fields(mut value: Value) -> Result<Fields> {
    connect::resolve_inexact(&mut value).map(|()| fields(value))
}

/// Returns the schema of `{"schema": {…}, "payload": …}` and the position of its payload.
fn split(bytes: &[u8]) -> Option<(&[u8], usize)> {
    let mut jiter = Jiter::new(bytes);
    jiter.next_object().ok()?.filter(|name| *name == "schema")?;
    let start = jiter.current_index();
    let first = jiter.peek().ok().filter(|first| [Peek::Object, Peek::Null].contains(first))?;
    jiter.known_skip(first).ok()?;
    let schema = &bytes[start..jiter.current_index()];
    jiter.next_key().ok()?.filter(|name| *name == "payload")?;
    Some((schema, jiter.current_index()))
}

impl Envelope {
    fn inline(schema: &[u8], start: usize) -> Result<Self> {
        let schema: serde_json::Value =
            serde_json::from_slice(schema).map_err(|error| Error::new(Kind::Invalid, error))?;
        if schema.is_null() {
            return Ok(Self { encoding: Encoding::Inline(None), start, sample: None });
        }
        let schema = Schema { root: connect::node(&schema)?, named: Vec::new() };
        let sample = Some(fields(avro::sample(&schema)?));
        Ok(Self { encoding: Encoding::Inline(Some(schema.root)), start, sample })
    }

    fn inline_payload<'r>(&self, bytes: &'r [u8]) -> &'r [u8] {
        bytes.get(self.start..).and_then(|rest| rest.trim_ascii_end().strip_suffix(b"}")).unwrap_or_default()
    }

    /// Decodes the payload. Numbers and text can be used directly, and other values must first go through `typed`.
    pub fn decode<'r>(&'r self, bytes: &'r [u8]) -> Result<Fields<'r>> {
        let payload = bytes.get(self.start..).unwrap_or_default();
        match &self.encoding {
            Encoding::Schemaless => json::decode(payload),
            Encoding::Inline(_) => json::decode(self.inline_payload(bytes)),
            Encoding::Avro(schema) => resolved_fields(avro::decode(schema, payload)?),
        }
    }

    /// Decodes like `decode`, unless that and `typed` may take more than `spare_bytes`.
    pub fn decode_within<'r>(&'r self, bytes: &'r [u8], spare_bytes: usize) -> Result<Fields<'r>> {
        let exceeded = || record_memory::exceeded("decoding an event");
        let payload = bytes.get(self.start..).unwrap_or_default();
        // Converting a value to its Kafka Connect type may copy it.
        let spare_bytes = spare_bytes.checked_sub(payload.len()).ok_or_else(exceeded)?;
        match &self.encoding {
            Encoding::Avro(schema) => {
                let value = avro::decode_within(schema, payload, spare_bytes / cost::VALUE_BYTES);
                resolved_fields(value.map_err(record_memory::refuse_if_exceeded)?)
            }
            _ if cost::json(payload) > spare_bytes => Err(exceeded()),
            _ => self.decode(bytes),
        }
    }

    /// Applies the inline schema's types to some or all of the fields that `decode` returned.
    pub fn typed<'r>(&self, decoded: Fields<'r>) -> Result<Fields<'r>> {
        match &self.encoding {
            Encoding::Inline(Some(node)) => resolved_fields(connect::typed(node, Value::Struct(decoded))),
            _ => Ok(decoded),
        }
    }
}
