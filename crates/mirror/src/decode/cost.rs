//! Estimates the memory that decoding a record takes, without decoding it.

use prost::encoding::{WireType, decode_key, decode_varint};
use prost_reflect::{Kind, MessageDescriptor};

use super::limits::{MAX_DEPTH, MAX_VALUES};

/// The memory of one decoded value with its field name.
pub const VALUE_BYTES: usize = 64;
/// The memory of one Protobuf value, which is decoded first by the library and then into a row's value.
const PROTOBUF_VALUE_BYTES: usize = 3 * VALUE_BYTES;

/// Returns an upper estimate for a JSON text.
pub fn json(text: &[u8]) -> usize {
    // A small text is not worth a pass.
    if text.len() <= 16 << 10 {
        return text.len() * VALUE_BYTES;
    }
    let mut values = 1;
    let mut escaped_bytes = 0;
    let mut longest_escaped = 0;
    let mut bytes = text.iter();
    while let Some(byte) = bytes.next() {
        match byte {
            b',' | b'[' | b'{' => values += 1,
            b'"' => {
                let before = bytes.len();
                let mut has_escape = false;
                while bytes.find(|byte| matches!(byte, b'"' | b'\\')) == Some(&b'\\') {
                    has_escape = true;
                    bytes.next();
                }
                // Only a string with an escape is copied: to the parser's buffer, and from there to its value.
                if has_escape {
                    escaped_bytes += before - bytes.len();
                    longest_escaped = longest_escaped.max(before - bytes.len());
                }
            }
            _ => {}
        }
    }
    values.min(MAX_VALUES) * VALUE_BYTES + escaped_bytes + longest_escaped
}

/// Returns an upper estimate for a Protobuf message. Each of its strings is copied twice.
pub fn protobuf(message: &MessageDescriptor, bytes: &[u8]) -> usize {
    // A small message is not worth a pass.
    let values = if bytes.len() <= 16 << 10 { bytes.len() } else { protobuf_values(Some(message), &mut &*bytes, 0) };
    values * PROTOBUF_VALUE_BYTES + 2 * bytes.len()
}

/// Consumes a message or a group, and counts its values up to the first malformed one. An unknown group has no
/// descriptor.
fn protobuf_values(message: Option<&MessageDescriptor>, bytes: &mut &[u8], depth: usize) -> usize {
    // A field that is absent is decoded as its default.
    let mut count = message.map_or(0, |message| message.fields().filter(|field| !field.supports_presence()).count());
    while let Ok((number, wire_type)) = decode_key(bytes) {
        let kind = message.and_then(|message| {
            let field = message.get_field(number).map(|field| field.kind());
            field.or_else(|| Some(message.get_extension(number)?.kind()))
        });
        let length = match wire_type {
            WireType::Varint => decode_varint(bytes).map(|_| 0),
            WireType::LengthDelimited => decode_varint(bytes),
            WireType::SixtyFourBit => Ok(8),
            WireType::ThirtyTwoBit => Ok(4),
            WireType::StartGroup if depth < MAX_DEPTH => {
                count += 1 + protobuf_values(kind.as_ref().and_then(Kind::as_message), bytes, depth + 1);
                continue;
            }
            // In a group that is nested deeper, each remaining byte is taken for a value.
            WireType::StartGroup => return count + std::mem::take(bytes).len(),
            WireType::EndGroup => break,
        };
        let Some(mut content) = length.ok().and_then(|length| bytes.split_off(..length as usize)) else { break };
        count += match kind {
            _ if wire_type != WireType::LengthDelimited => 1,
            Some(Kind::Message(inner)) if depth < MAX_DEPTH => {
                1 + protobuf_values(Some(&inner), &mut content, depth + 1)
            }
            None | Some(Kind::String | Kind::Bytes | Kind::Message(_)) => 1,
            Some(Kind::Double | Kind::Fixed64 | Kind::Sfixed64) => content.len() / 8,
            Some(Kind::Float | Kind::Fixed32 | Kind::Sfixed32) => content.len() / 4,
            // The last byte of each packed varint is below 128.
            Some(_) => content.iter().filter(|byte| **byte < 0x80).count(),
        };
    }
    count
}

#[cfg(test)]
mod tests {
    use prost_reflect::{ReflectMessage, prost_types::SourceCodeInfo};

    use super::*;

    #[test]
    fn only_json_strings_with_escapes_count_as_copies() {
        let long = ",".repeat(20_000);
        assert_eq!(json(format!(r#"{{"a":"{long}"}}"#).as_bytes()), 2 * VALUE_BYTES);
        assert_eq!(json(format!(r#"["\"{long}",1]"#).as_bytes()), 3 * VALUE_BYTES + 2 * 20_003);
    }

    #[test]
    fn each_packed_number_of_a_nested_message_counts_as_a_value() {
        let mut info = SourceCodeInfo { location: vec![Default::default()] };
        info.location[0].path = vec![300; 20_000];
        let bytes = prost::Message::encode_to_vec(&info);
        let values = protobuf_values(Some(&info.descriptor()), &mut &bytes[..], 0);
        assert!((20_000..20_010).contains(&values), "{values}");
    }

    #[test]
    fn a_group_counts_its_values_and_not_its_bytes() {
        let mut bytes = Vec::new();
        prost::encoding::encode_key(9, WireType::StartGroup, &mut bytes);
        prost::encoding::string::encode(1, &"a".repeat(20_000), &mut bytes);
        prost::encoding::encode_key(9, WireType::EndGroup, &mut bytes);
        prost::encoding::int32::encode(10, &1, &mut bytes);
        assert_eq!(protobuf_values(None, &mut &bytes[..], 0), 3);
    }
}
