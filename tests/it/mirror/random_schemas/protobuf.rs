//! Converts a generated type to a `.proto` file, and a generated value to Protobuf's binary encoding.

use prost::encoding::{WireType, encode_key, encode_varint};

use super::model::{Datum, Kind, ROOT, SYMBOLS};

pub fn schema(root: &Kind) -> String {
    let mut declarations = Vec::new();
    type_name(root, &mut declarations);
    // The outermost message is declared last, but it must come first in the file.
    declarations.reverse();
    let imports = "import 'google/protobuf/timestamp.proto'; import 'google/protobuf/wrappers.proto';";
    format!("syntax = 'proto3'; {imports} {}", declarations.join(" "))
}

/// Returns the type's name, and adds its declaration if it needs one.
fn type_name(kind: &Kind, declarations: &mut Vec<String>) -> String {
    match kind {
        Kind::Boolean => "bool".into(),
        Kind::Instant => "google.protobuf.Timestamp".into(),
        Kind::Wrapper(inner) => match **inner {
            Kind::Text => "google.protobuf.StringValue".into(),
            Kind::Double => "google.protobuf.DoubleValue".into(),
            Kind::Boolean => "google.protobuf.BoolValue".into(),
            _ => "google.protobuf.UInt64Value".into(),
        },
        Kind::Enum(name) => {
            declarations.push(format!("message {name} {{ enum E {{ {} = 0; {} = 1; }} }}", SYMBOLS[0], SYMBOLS[1]));
            format!("{name}.E")
        }
        Kind::Optional(inner) => format!("optional {}", type_name(inner, declarations)),
        Kind::List(item) => format!("repeated {}", type_name(item, declarations)),
        Kind::Map(key, item) => format!("map<{}, {}>", type_name(key, declarations), type_name(item, declarations)),
        Kind::Record(name, fields) => {
            // The maps `a` and `A` would get entry types with the same name, so this one is declared explicitly.
            let field = |((field, kind), number): (&(&str, Kind), u32)| match kind {
                Kind::Map(key, item) if *field == "A" => {
                    let [key, item] = [key, item].map(|kind| type_name(kind, declarations));
                    let entry = format!("option map_entry = true; {key} key = 1; {item} value = 2;");
                    format!("message Entry {{ {entry} }} repeated Entry {field} = {number};")
                }
                _ => format!("{} {field} = {number};", type_name(kind, declarations)),
            };
            let fields: String = fields.iter().zip(1..).map(field).collect();
            declarations.push(format!("message {name} {{ {fields} }}"));
            name.clone()
        }
        Kind::Root => ROOT.into(),
        _ => kind.branch_name().into(),
    }
}

/// Encodes a message, preceded by the message indexes of Confluent's wire format.
pub fn encode(root: &Kind, datum: &Datum) -> Vec<u8> {
    [vec![0], message(root, root, datum)].concat()
}

fn message(root: &Kind, kind: &Kind, datum: &Datum) -> Vec<u8> {
    let mut bytes = Vec::new();
    match (kind, datum) {
        (Kind::Root, _) => return message(root, root, datum),
        (Kind::Wrapper(inner), _) => put_field(root, 1, inner, datum, &mut bytes),
        (Kind::Instant, Datum::Integer(nanos)) => {
            for (number, part) in [(1, nanos.div_euclid(1_000_000_000)), (2, nanos.rem_euclid(1_000_000_000))] {
                put_field(root, number, &Kind::Integer("int64"), &Datum::Integer(part), &mut bytes);
            }
        }
        (Kind::Record(_, fields), Datum::Fields(values)) => {
            for ((name, kind), number) in fields.iter().zip(1..) {
                put_field(root, number, kind, &values[*name], &mut bytes);
            }
        }
        _ => panic!("{datum:?} is not of the type {kind:?}"),
    }
    bytes
}

fn put_field(root: &Kind, number: u32, kind: &Kind, datum: &Datum, bytes: &mut Vec<u8>) {
    match (kind, datum) {
        (_, Datum::Null) => {}
        (Kind::Optional(inner), _) => put_value(root, number, inner, datum, bytes),
        (Kind::List(kind), Datum::List(items)) => {
            items.iter().for_each(|item| put_value(root, number, kind, item, bytes))
        }
        (Kind::Map(key_kind, kind), Datum::Fields(entries)) => {
            for (key, item) in entries {
                let key = match **key_kind {
                    Kind::Text => Datum::Text(key.clone()),
                    Kind::Boolean => Datum::Boolean(key == "true"),
                    _ => Datum::Integer(key.parse().unwrap()),
                };
                let mut entry = Vec::new();
                put_value(root, 1, key_kind, &key, &mut entry);
                put_value(root, 2, kind, item, &mut entry);
                put_length_delimited(number, &entry, bytes);
            }
        }
        // A field without presence is left out when it has its default.
        (_, Datum::Boolean(false) | Datum::Integer(0) | Datum::Real(0)) => {}
        (_, Datum::Text(text)) if text.is_empty() => {}
        _ => put_value(root, number, kind, datum, bytes),
    }
}

fn put_value(root: &Kind, number: u32, kind: &Kind, datum: &Datum, bytes: &mut Vec<u8>) {
    match (kind, datum) {
        _ if kind.is_message() => put_length_delimited(number, &message(root, kind, datum), bytes),
        (_, Datum::Boolean(flag)) => put_varint(number, (*flag).into(), bytes),
        (Kind::Integer(name), Datum::Integer(value)) => match *name {
            "sint32" | "sint64" => put_varint(number, (value << 1) ^ (value >> 127), bytes),
            "fixed32" | "sfixed32" => put_fixed(number, &value.to_le_bytes()[..4], bytes),
            "fixed64" | "sfixed64" => put_fixed(number, &value.to_le_bytes()[..8], bytes),
            _ => put_varint(number, *value, bytes),
        },
        (Kind::Float, Datum::Real(bits)) => put_fixed(number, &(f64::from_bits(*bits) as f32).to_le_bytes(), bytes),
        (_, Datum::Real(bits)) => put_fixed(number, &bits.to_le_bytes(), bytes),
        (Kind::Enum(_), Datum::Text(symbol)) => {
            put_varint(number, symbol.parse().unwrap_or((symbol != SYMBOLS[0]).into()), bytes)
        }
        (_, Datum::Text(text)) => put_length_delimited(number, text.as_bytes(), bytes),
        (_, Datum::Bytes(value)) => put_length_delimited(number, value, bytes),
        _ => panic!("{datum:?} is not of the type {kind:?}"),
    }
}

fn put_varint(number: u32, value: i128, bytes: &mut Vec<u8>) {
    encode_key(number, WireType::Varint, bytes);
    encode_varint(value as u64, bytes);
}

fn put_fixed(number: u32, value: &[u8], bytes: &mut Vec<u8>) {
    encode_key(number, if value.len() == 4 { WireType::ThirtyTwoBit } else { WireType::SixtyFourBit }, bytes);
    bytes.extend(value);
}

fn put_length_delimited(number: u32, value: &[u8], bytes: &mut Vec<u8>) {
    encode_key(number, WireType::LengthDelimited, bytes);
    encode_varint(value.len() as u64, bytes);
    bytes.extend(value);
}
