//! Whatever a Kafka Connect converter wrote: JSON with its schema or without, or Avro. Each record shows which it is.

use std::{collections::HashMap, sync::Arc};

use jiter::Jiter;

use super::{
    Registry, avro,
    avro_schema::{Node, Schema},
    connect, fields, framed, json,
    registry::Registered,
};
use crate::{
    error::{About, Kind, Result, bail},
    mirror::rows::{Fields, Value},
};

const MOST_KNOWN: usize = 1000;
const FRAME_BYTES: usize = 5;

pub struct Envelopes<'a> {
    registry: Option<&'a Registry>,
    registered: HashMap<u32, Arc<Envelope>>,
    /// By all that comes before the payload, which is most of the record. The last one used comes first.
    inline: Vec<(Vec<u8>, Arc<Envelope>)>,
    bare: Arc<Envelope>,
}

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
    Inline(Node),
    Avro(Arc<Schema>),
}

impl<'a> Envelopes<'a> {
    pub fn new(registry: Option<&'a Registry>) -> Self {
        let bare = Arc::new(Envelope { form: Form::Bare, start: 0, sample: None });
        Self { registry, registered: HashMap::new(), inline: Vec::new(), bare }
    }

    pub fn of(&mut self, bytes: &[u8]) -> Result<Arc<Envelope>> {
        if self.registered.len().max(self.inline.len()) > MOST_KNOWN {
            *self = Self::new(self.registry);
        }
        if let Ok((id, _)) = framed(bytes) {
            return self.registered(id).about(format_args!("schema {id}"));
        }
        if let Some(at) = self.inline.iter().position(|(start, _)| bytes.starts_with(start)) {
            self.inline[..=at].rotate_right(1);
            return Ok(self.inline[0].1.clone());
        }
        let Some((schema, start)) = split(bytes) else { return Ok(self.bare.clone()) };
        let schema = serde_json::from_slice(schema).map_err(|error| Kind::Invalid.because(error))?;
        let schema = Schema { root: connect::node(&schema)?, named: Vec::new() };
        let sample = Some(fields(avro::sample(&schema)?));
        let envelope = Arc::new(Envelope { form: Form::Inline(schema.root), start, sample });
        self.inline.insert(0, (bytes[..start].into(), envelope.clone()));
        Ok(envelope)
    }

    fn registered(&mut self, id: u32) -> Result<Arc<Envelope>> {
        if let Some(known) = self.registered.get(&id) {
            return Ok(known.clone());
        }
        let Some(registry) = self.registry else {
            bail!(Invalid, "it is in a schema registry; give --registry URL, or a url in [registry]")
        };
        let (form, sample) = match &*registry.schema(id)? {
            Registered::Avro(schema) => (Form::Avro(schema.clone()), Some(fields(avro::sample(schema)?))),
            Registered::Json => (Form::Bare, None),
            Registered::Protobuf(_) => bail!(Invalid, "it is Protobuf, and change events should be JSON or Avro"),
        };
        Ok(self.registered.entry(id).or_insert(Arc::new(Envelope { form, start: FRAME_BYTES, sample })).clone())
    }
}

/// The schema of `{"schema": {…}, "payload": …}`, and where its payload begins.
fn split(bytes: &[u8]) -> Option<(&[u8], usize)> {
    let mut jiter = Jiter::new(bytes);
    jiter.next_object().ok()?.filter(|name| *name == "schema")?;
    let start = jiter.current_index();
    jiter.next_skip().ok()?;
    let schema = &bytes[start..jiter.current_index()];
    jiter.next_key().ok()?.filter(|name| *name == "payload")?;
    Some((schema, jiter.current_index()))
}

impl Envelope {
    /// Numbers and text are fit to be read. All else needs `typed`.
    pub fn decode<'r>(&'r self, bytes: &'r [u8]) -> Result<Fields<'r>> {
        let payload = bytes.get(self.start..).unwrap_or_default();
        match &self.form {
            Form::Bare => json::decode(payload),
            Form::Inline(_) => json::decode(payload.trim_ascii_end().strip_suffix(b"}").unwrap_or_default()),
            Form::Avro(schema) => avro::decode(schema, payload).map(fields),
        }
    }

    /// For some or all of what `decode` gave.
    pub fn typed<'r>(&self, decoded: Fields<'r>) -> Result<Fields<'r>> {
        match &self.form {
            Form::Inline(node) => connect::typed(node, Value::Struct(decoded)).map(fields),
            _ => Ok(decoded),
        }
    }
}
