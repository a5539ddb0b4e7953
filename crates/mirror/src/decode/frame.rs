//! Finds a record's schema id, which serializers put before the payload or in a header.

use std::fmt;

use bytes::{Buf, Bytes};
use coldlog_common::error::{Error, Kind, Result, bail};
use coldlog_format::kafka::{Topic, records::Record};
use uuid::Uuid;

/// The most message indexes that a record may have. There is one index for each level of nested Protobuf messages.
const MAX_INDEXES: u64 = 100;

/// The key or the value of a record. Each has its own schema.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Part {
    /// The record's key.
    Key,
    /// The record's value.
    Value,
}

/// The id of a schema. A number is unique within one context of a registry, and a GUID is globally unique.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum SchemaId {
    Number(u32),
    Guid(Uuid),
}

/// A schema id, and the bytes that were written with that schema.
pub struct Frame<'r> {
    pub id: SchemaId,
    pub payload: &'r [u8],
    /// The bytes after the id in its header, or None if the id came before the payload.
    header_rest: Option<Bytes>,
}

impl Part {
    /// Returns the record's key or value, or None if that is null.
    pub fn of(self, record: &Record) -> Option<&[u8]> {
        match self {
            Self::Key => record.key.as_deref(),
            Self::Value => record.value.as_deref(),
        }
    }

    /// Returns the subject under which serializers register a topic's schemas by default.
    pub fn subject(self, topic: &Topic) -> String {
        match self {
            Self::Key => format!("{topic}-key"),
            Self::Value => format!("{topic}-value"),
        }
    }

    fn header(self) -> &'static str {
        match self {
            Self::Key => "__key_schema_id",
            Self::Value => "__value_schema_id",
        }
    }
}

impl fmt::Display for SchemaId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => write!(f, "schema {number}"),
            Self::Guid(guid) => write!(f, "schema {guid}"),
        }
    }
}

/// Splits a schema id off the start of the bytes, if they start with one. JSON text never does.
pub fn split_id(bytes: &[u8]) -> Option<(SchemaId, &[u8])> {
    match bytes.split_first()? {
        // A numeric id is a signed 32-bit integer that is never negative, so its first byte is below 0x80.
        (0, rest @ [..0x80, ..]) => {
            rest.split_first_chunk().map(|(id, rest)| (SchemaId::Number(u32::from_be_bytes(*id)), rest))
        }
        (1, rest) => rest.split_first_chunk().map(|(id, rest)| (SchemaId::Guid(Uuid::from_bytes(*id)), rest)),
        _ => None,
    }
}

impl<'r> Frame<'r> {
    /// Finds the schema id of the record's key or value, or returns None if there is none. An id in a header takes
    /// precedence over one before the payload, as in Confluent's deserializers.
    pub fn of(record: &'r Record, part: Part) -> Result<Option<Self>> {
        let Some(bytes) = part.of(record) else { return Ok(None) };
        let header = record.headers.clone().filter(|(name, _)| name == part.header()).last();
        let Some((_, Some(header))) = header else {
            return Ok(split_id(bytes).map(|(id, payload)| Self { id, payload, header_rest: None }));
        };
        let Some((id, rest)) = split_id(&header) else {
            bail!(Invalid, "its header {} holds no schema id", part.header())
        };
        Ok(Some(Self { id, payload: bytes, header_rest: Some(header.slice_ref(rest)) }))
    }

    /// Consumes the message indexes that follow the id. They locate a Protobuf message within its file.
    pub fn take_message_indexes(&mut self) -> Result<Vec<usize>> {
        match &mut self.header_rest {
            Some(rest) => message_indexes(rest),
            None => message_indexes(&mut self.payload),
        }
        .ok_or_else(|| Error::new(Kind::Invalid, "its Protobuf message indexes are malformed"))
    }
}

/// Reads a count and that many indexes, all as zigzag varints. A count of 0 is short for the single index 0.
fn message_indexes(bytes: &mut impl Buf) -> Option<Vec<usize>> {
    let mut next = || prost::encoding::decode_varint(bytes).ok().filter(|zigzag| zigzag % 2 == 0).map(|it| it / 2);
    match next()? {
        0 => Some(vec![0]),
        count @ ..=MAX_INDEXES => (0..count).map(|_| next()?.try_into().ok()).collect(),
        _ => None,
    }
}
