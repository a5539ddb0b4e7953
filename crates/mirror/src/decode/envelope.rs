//! Whatever a Kafka Connect converter wrote: JSON with its schema or without, or Avro. Each record shows which it is.

use std::{collections::HashMap, sync::Arc};

use coldlog_common::error::{Context, Error, Kind, Result, bail};
use coldlog_format::kafka::{Topic, records::Record};
use jiter::{Jiter, Peek};

use super::{
    Registry, avro,
    avro_schema::{Node, Schema},
    connect, fields,
    frame::{Frame, Part, SchemaId},
    json,
    registry::Registered,
    unprepared,
};
use crate::rows::{Fields, Value};

const MOST_KNOWN: usize = 1000;

/// Finds out how change events are laid out.
pub struct Envelopes<'a> {
    registry: Option<&'a Registry>,
    /// The last item of the key is the number of bytes before the payload.
    registered: HashMap<(Topic, Part, SchemaId, usize), Arc<Envelope>>,
    inline: InlineSchemas,
    bare: Arc<Envelope>,
}

/// The schemas that JSON records have carried with them, with an error for each one that is not Kafka Connect's.
///
/// They are found by all that comes before the payload, which is most of the record. The last one used comes first.
#[derive(Default)]
pub struct InlineSchemas(Vec<(Vec<u8>, Result<Arc<Envelope>>)>);

/// How some records are laid out.
pub struct Envelope {
    form: Form,
    /// The bytes before the payload.
    start: usize,
    /// Of the payload's type. None with no schema.
    pub sample: Option<Fields<'static>>,
}

enum Form {
    Bare,
    /// The converter writes a null schema for data that has none.
    Inline(Option<Node>),
    Avro(Arc<Schema>),
}

impl<'a> Envelopes<'a> {
    pub fn new(registry: Option<&'a Registry>) -> Self {
        let bare = Arc::new(Envelope { form: Form::Bare, start: 0, sample: None });
        Self { registry, registered: HashMap::new(), inline: InlineSchemas::default(), bare }
    }

    pub fn of(&mut self, topic: &Topic, record: &Record, part: Part) -> Result<Arc<Envelope>> {
        let bytes = part.of(record).unwrap_or_default();
        let Some(Frame { id, payload, .. }) = Frame::of(record, part)? else {
            return self.inline.learn(bytes).map_or_else(|| Ok(self.bare.clone()), |(envelope, _)| envelope.clone());
        };
        let start = bytes.len() - payload.len();
        let key = (topic.clone(), part, id, start);
        if let Some(known) = self.registered.get(&key) {
            return Ok(known.clone());
        }
        if self.registered.len() > MOST_KNOWN {
            self.registered.clear();
        }
        let envelope = self.fetch(id, &part.subject(topic), start).context(id)?;
        Ok(self.registered.entry(key).or_insert(envelope.into()).clone())
    }

    fn fetch(&self, id: SchemaId, subject: &str, start: usize) -> Result<Envelope> {
        let Some(registry) = self.registry else {
            bail!(Invalid, "it is in a schema registry; give --registry URL, or a url in [registry]")
        };
        let (form, sample) = match &*registry.schema(id, subject)? {
            Registered::Avro(schema) => (Form::Avro(schema.clone()), Some(fields(avro::sample(schema)?))),
            Registered::Json => (Form::Bare, None),
            Registered::Protobuf(_) => bail!(Invalid, "it is Protobuf, and change events should be JSON or Avro"),
        };
        Ok(Envelope { form, start, sample })
    }
}

impl InlineSchemas {
    /// Returns the record's envelope, and whether its schema is new. None means that the record has no schema in it.
    fn learn(&mut self, bytes: &[u8]) -> Option<(&Result<Arc<Envelope>>, bool)> {
        if let Some(at) = self.position(bytes) {
            self.0[..=at].rotate_right(1);
            return Some((&self.0[0].1, false));
        }
        let (schema, start) = split(bytes)?;
        self.0.truncate(MOST_KNOWN);
        self.0.insert(0, (bytes[..start].into(), Envelope::inline(schema, start).map(Arc::new)));
        Some((&self.0[0].1, true))
    }

    fn position(&self, bytes: &[u8]) -> Option<usize> {
        self.0.iter().position(|(start, _)| bytes.starts_with(start))
    }

    /// Reads the record's schema, and returns a sample of its type if the schema is new.
    pub(super) fn prepare(&mut self, bytes: &[u8]) -> Option<Fields<'static>> {
        match self.learn(bytes)? {
            (Ok(envelope), true) => envelope.sample.clone(),
            _ => None,
        }
    }

    /// Returns the typed payload. None means that the record is no envelope, though it may have fields of those names.
    pub(super) fn unwrap<'r>(&'r self, bytes: &'r [u8]) -> Option<Result<Value<'r>>> {
        let Some(at) = self.position(bytes) else { return split(bytes).map(|_| Err(unprepared())) };
        let envelope = self.0[at].1.as_ref().ok()?;
        let payload = json::value(envelope.inline_payload(bytes)).ok()?;
        Some(match (&envelope.form, payload) {
            (_, Value::Null) => Ok(Value::Struct(Vec::new())),
            (Form::Inline(Some(node)), payload) => match connect::typed(node, payload) {
                // It would land under another name, out of the reach of the table's drops.
                Value::Inexact(pair) if pair[0] == Value::Null => {
                    Err(Error::new(Kind::Invalid, "its payload is not of the type that its schema names"))
                }
                typed => Ok(typed),
            },
            (_, payload) => Ok(payload),
        })
    }
}

fn nearest_fields(mut value: Value) -> Result<Fields> {
    connect::keep_nearest(&mut value).map(|()| fields(value))
}

/// The schema of `{"schema": {…}, "payload": …}`, and where its payload begins.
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
            return Ok(Self { form: Form::Inline(None), start, sample: None });
        }
        let schema = Schema { root: connect::node(&schema)?, named: Vec::new() };
        let sample = Some(fields(avro::sample(&schema)?));
        Ok(Self { form: Form::Inline(Some(schema.root)), start, sample })
    }

    fn inline_payload<'r>(&self, bytes: &'r [u8]) -> &'r [u8] {
        bytes.get(self.start..).and_then(|rest| rest.trim_ascii_end().strip_suffix(b"}")).unwrap_or_default()
    }

    /// Numbers and text are fit to be read. All else needs `typed`.
    pub fn decode<'r>(&'r self, bytes: &'r [u8]) -> Result<Fields<'r>> {
        let payload = bytes.get(self.start..).unwrap_or_default();
        match &self.form {
            Form::Bare => json::decode(payload),
            Form::Inline(_) => json::decode(self.inline_payload(bytes)),
            Form::Avro(schema) => nearest_fields(avro::decode(schema, payload)?),
        }
    }

    /// For some or all of what `decode` gave.
    pub fn typed<'r>(&self, decoded: Fields<'r>) -> Result<Fields<'r>> {
        match &self.form {
            Form::Inline(Some(node)) => nearest_fields(connect::typed(node, Value::Struct(decoded))),
            _ => Ok(decoded),
        }
    }
}
