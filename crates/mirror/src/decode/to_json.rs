//! Converts keys and values that were written with a schema registry to JSON, for `coldlog cat`.

use std::collections::HashMap;

use coldlog_common::error::{Context, Error, Kind, Result};
use coldlog_format::kafka::{Topic, records::Record};
use url::Url;

use super::{
    MAX_LAYOUTS, Part, Registry, avro,
    frame::{Frame, SchemaId},
    json, protobuf,
    registry::RegisteredSchema,
};
use crate::settings::RegistrySettings;

/// Decodes Avro, Protobuf and JSON Schema records of one topic.
pub struct JsonConverter {
    registry: Registry,
    /// The subjects of keys and of values.
    subjects: [String; 2],
    /// The schemas that the registry lacks or that do not compile, which its own cache does not keep.
    unusable: HashMap<(Part, SchemaId), Error>,
}

impl JsonConverter {
    /// Creates a converter without contacting the registry.
    pub fn new(url: &Url, settings: &RegistrySettings, topic: &Topic) -> Result<Self> {
        let subjects = [Part::Key, Part::Value].map(|part| part.subject(topic));
        Ok(Self { registry: Registry::new(url, settings)?, subjects, unusable: HashMap::new() })
    }

    /// Returns the record's key or value as JSON, or `None` if it has no schema id. This call blocks.
    ///
    /// Fails with `Kind::Invalid` if the schema is unusable, or the bytes do not match it.
    pub fn convert(&mut self, record: &Record, part: Part) -> Result<Option<String>> {
        let Some(mut frame) = Frame::of(record, part)? else { return Ok(None) };
        if let Some(error) = self.unusable.get(&(part, frame.id)) {
            return Err(error.clone());
        }
        let schema = self.registry.schema(frame.id, &self.subjects[part as usize]).context(frame.id);
        if let Some(error) = schema.as_ref().err().filter(|error| error.kind == Kind::Invalid) {
            if self.unusable.len() == MAX_LAYOUTS {
                self.unusable.clear();
            }
            self.unusable.insert((part, frame.id), error.clone());
        }
        Ok(Some(match &*schema? {
            RegisteredSchema::Avro(schema) => avro::decode(schema, frame.payload)?.to_string(),
            RegisteredSchema::Protobuf(file) => {
                let message = protobuf::message(file, &frame.take_message_indexes()?)?;
                protobuf::decode(&message, frame.payload)?.to_string()
            }
            RegisteredSchema::Json => json::value(frame.payload)?.to_string(),
        }))
    }
}
