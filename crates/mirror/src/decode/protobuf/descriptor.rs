//! Reads a schema that is a compiled file descriptor in base64.
//!
//! Confluent's serializers for languages other than Java register that form. Confluent's registry converts it to text,
//! and other registries serve it unchanged.

use base64::{Engine, prelude::BASE64_STANDARD};
use coldlog_common::error::{Error, Kind, Result, bail};
use prost::Message;
use prost_reflect::prost_types::{
    DescriptorProto, FieldDescriptorProto, FileDescriptorProto, UninterpretedOption, uninterpreted_option::NamePart,
};

use super::editions;

/// The parts of a file descriptor that hold features. The types in `prost_types` predate editions and discard them.
#[derive(Message)]
struct FileFeatures {
    #[prost(message, repeated, tag = 4)]
    messages: Vec<MessageFeatures>,
    #[prost(message, repeated, tag = 7)]
    extensions: Vec<FieldFeatures>,
    #[prost(message, tag = 8)]
    options: Option<FileOptions>,
    #[prost(int32, tag = 14)]
    edition: i32,
}

#[derive(Message)]
struct MessageFeatures {
    #[prost(message, repeated, tag = 2)]
    fields: Vec<FieldFeatures>,
    #[prost(message, repeated, tag = 3)]
    messages: Vec<MessageFeatures>,
    #[prost(message, repeated, tag = 6)]
    extensions: Vec<FieldFeatures>,
}

#[derive(Message)]
struct FieldFeatures {
    #[prost(message, tag = 8)]
    options: Option<FieldOptions>,
}

#[derive(Message)]
struct FileOptions {
    #[prost(message, tag = 50)]
    features: Option<FeatureSet>,
}

#[derive(Message)]
struct FieldOptions {
    #[prost(message, tag = 21)]
    features: Option<FeatureSet>,
}

#[derive(Message)]
struct FeatureSet {
    #[prost(uint32, tag = 1)]
    field_presence: u32,
    #[prost(uint32, tag = 5)]
    message_encoding: u32,
}

/// The number that identifies edition 2023 in a descriptor. Later editions follow consecutively.
const EDITION_2023: i64 = 1000;

/// Returns the file and whether it has an edition, or None if the schema is not base64. `.proto` text never is.
///
/// A file with an edition is returned as if its text had been rewritten by `editions::as_proto3` and then parsed.
pub fn parse(schema: &str) -> Result<Option<(FileDescriptorProto, bool)>> {
    let Ok(bytes) = BASE64_STANDARD.decode(schema.trim()) else { return Ok(None) };
    let malformed =
        |error| Error::new(Kind::Invalid, format!("it is in base64, but is not a file descriptor: {error}"));
    let mut file = FileDescriptorProto::decode(&*bytes).map_err(malformed)?;
    match file.syntax.as_deref() {
        None | Some("proto2" | "proto3") => return Ok(Some((file, false))),
        Some("editions") => {}
        // The protox compiler would panic on an unknown syntax.
        Some(other) => bail!(Invalid, "it has the syntax {other:?}, which this release does not know"),
    }
    let features = FileFeatures::decode(&*bytes).map_err(malformed)?;
    editions::check_known(&(i64::from(features.edition) - EDITION_2023 + 2023).to_string())?;
    file.syntax = Some("proto3".into());
    file.options.get_or_insert_default().uninterpreted_option = as_option(features.options.and_then(|it| it.features));
    copy_to_fields(features.extensions, &mut file.extension);
    copy_to_messages(features.messages, &mut file.message_type);
    Ok(Some((file, true)))
}

fn copy_to_messages(features: Vec<MessageFeatures>, messages: &mut [DescriptorProto]) {
    for (features, message) in features.into_iter().zip(messages) {
        copy_to_fields(features.fields, &mut message.field);
        copy_to_fields(features.extensions, &mut message.extension);
        copy_to_messages(features.messages, &mut message.nested_type);
    }
}

fn copy_to_fields(features: Vec<FieldFeatures>, fields: &mut [FieldDescriptorProto]) {
    for (features, field) in features.into_iter().zip(fields) {
        let features = features.options.and_then(|options| options.features);
        field.options.get_or_insert_default().uninterpreted_option = as_option(features);
    }
}

/// Converts the features to the option `features = { … }`.
fn as_option(features: Option<FeatureSet>) -> Vec<UninterpretedOption> {
    let Some(features) = features else { return Vec::new() };
    let presence = ["", "EXPLICIT", "IMPLICIT", "LEGACY_REQUIRED"].get(features.field_presence as usize).unwrap_or(&"");
    let encoding = ["", "LENGTH_PREFIXED", "DELIMITED"].get(features.message_encoding as usize).unwrap_or(&"");
    vec![UninterpretedOption {
        name: vec![NamePart { name_part: "features".into(), is_extension: false }],
        aggregate_value: Some(format!("field_presence: {presence} message_encoding: {encoding}")),
        ..UninterpretedOption::default()
    }]
}
