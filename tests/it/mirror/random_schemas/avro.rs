//! Converts a generated type to an Avro schema, and a generated value to Avro's binary encoding.

use num_bigint::BigInt;
use prost::encoding::encode_varint;
use serde_json::{Value, json};

use super::model::{Datum, Kind, SYMBOLS};

pub fn schema(root: &Kind) -> String {
    declaration(root).to_string()
}

fn declaration(kind: &Kind) -> Value {
    let logical = |name: &str| json!({ "type": kind.branch_name(), "logicalType": name });
    let unit = |digits: &u32| ["millis", "micros", "nanos"][*digits as usize / 3 - 1];
    match kind {
        Kind::Decimal { precision, scale } => {
            json!({ "type": "bytes", "logicalType": "decimal", "precision": precision, "scale": scale })
        }
        Kind::Date => logical("date"),
        Kind::Time(digits) => logical(&format!("time-{}", unit(digits))),
        Kind::Timestamp { digits, is_local: false } => logical(&format!("timestamp-{}", unit(digits))),
        Kind::Timestamp { digits, is_local: true } => logical(&format!("local-timestamp-{}", unit(digits))),
        Kind::Uuid => logical("uuid"),
        Kind::Enum(name) => json!({ "type": "enum", "name": name, "symbols": SYMBOLS }),
        Kind::Fixed(name) => json!({ "type": "fixed", "name": name, "size": 3 }),
        Kind::Optional(inner) => match declaration(inner) {
            Value::Array(branches) => [vec![json!("null")], branches].concat().into(),
            only => json!(["null", only]),
        },
        Kind::Union(branches) => branches.iter().map(declaration).collect(),
        Kind::List(item) => json!({ "type": "array", "items": declaration(item) }),
        Kind::Map(_, item) => json!({ "type": "map", "values": declaration(item) }),
        Kind::Record(name, fields) => {
            let fields: Value =
                fields.iter().map(|(name, kind)| json!({ "name": name, "type": declaration(kind) })).collect();
            json!({ "type": "record", "name": name, "fields": fields })
        }
        _ => json!(kind.branch_name()),
    }
}

pub fn encode(root: &Kind, datum: &Datum) -> Vec<u8> {
    let mut writer = Writer { root, bytes: Vec::new() };
    writer.value(root, datum);
    writer.bytes
}

struct Writer<'a> {
    root: &'a Kind,
    bytes: Vec<u8>,
}

impl Writer<'_> {
    fn long(&mut self, number: i64) {
        encode_varint(((number << 1) ^ (number >> 63)) as u64, &mut self.bytes);
    }

    fn length_prefixed(&mut self, bytes: &[u8]) {
        self.long(bytes.len() as i64);
        self.bytes.extend(bytes);
    }

    fn value(&mut self, kind: &Kind, datum: &Datum) {
        match (kind, datum) {
            (Kind::Root, _) => self.value(self.root, datum),
            (_, Datum::Null) => self.long(0),
            (Kind::Optional(inner), Datum::Branch(at, datum)) if let Kind::Union(branches) = &**inner => {
                self.long(*at as i64 + 1);
                self.value(&branches[*at], datum);
            }
            (Kind::Optional(inner), _) => {
                self.long(1);
                self.value(inner, datum);
            }
            (Kind::Union(branches), Datum::Branch(at, datum)) => {
                self.long(*at as i64);
                self.value(&branches[*at], datum);
            }
            (_, Datum::Boolean(flag)) => self.bytes.push((*flag).into()),
            (Kind::Decimal { .. }, Datum::Integer(number)) => {
                self.length_prefixed(&BigInt::from(*number).to_signed_bytes_be())
            }
            (_, Datum::Integer(number)) => self.long(*number as i64),
            (Kind::Float, Datum::Real(bits)) => self.bytes.extend((f64::from_bits(*bits) as f32).to_le_bytes()),
            (_, Datum::Real(bits)) => self.bytes.extend(bits.to_le_bytes()),
            (Kind::Enum(_), Datum::Text(symbol)) => self.long((symbol != SYMBOLS[0]).into()),
            (_, Datum::Text(text)) => self.length_prefixed(text.as_bytes()),
            (Kind::Fixed(_), Datum::Bytes(bytes)) => self.bytes.extend(bytes),
            (_, Datum::Bytes(bytes)) => self.length_prefixed(bytes),
            // Each item is written as a separate block.
            (Kind::List(kind), Datum::List(items)) => {
                for item in items {
                    self.long(1);
                    self.value(kind, item);
                }
                self.long(0);
            }
            (Kind::Map(_, kind), Datum::Fields(entries)) => {
                for (key, item) in entries {
                    self.long(1);
                    self.length_prefixed(key.as_bytes());
                    self.value(kind, item);
                }
                self.long(0);
            }
            (Kind::Record(_, fields), Datum::Fields(values)) => {
                fields.iter().for_each(|(name, kind)| self.value(kind, &values[*name]))
            }
            _ => panic!("{datum:?} is not of the type {kind:?}"),
        }
    }
}
