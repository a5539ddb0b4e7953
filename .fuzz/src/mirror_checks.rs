//! Checks properties of the decoders and the filter on arbitrary bytes: they never panic, bad input gives an error of
//! the right kind, and accepted input can be stored as JSON and read again.

use std::sync::LazyLock;

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use coldlog_common::error::Kind;
use coldlog_format::kafka::{
    Topic,
    batch::Header,
    records::{self, Record},
};
use prost::encoding::encode_varint;
use serde::de::IgnoredAny;
use serde_json::json;

use super::{
    decode::{Decoder, Decoding, Envelopes, Part, Registry, stored_json},
    http::DOCUMENT,
    rows::{Filter, Value, paths},
    settings::{Format, RegistrySettings},
};

/// The separator between the parts of an input. Neither byte occurs in UTF-8.
const SEPARATOR: &[u8] = b"\xfe\xfd";

/// Checks the JSON decoder. The input is a record's value.
pub fn json(input: &[u8]) {
    let record = record(input, None);
    decode(Format::Json, None, &record);
    change_event(None, &record);
    if stored_json(input).is_ok() && !input.starts_with("\u{feff}".as_bytes()) {
        serde_json::from_slice::<IgnoredAny>(input).expect("another parser refuses it");
    }
}

/// Checks the Avro decoder. The input is a value, and optionally a schema and a header with the schema id.
pub fn avro(input: &[u8]) {
    static DEFAULT_REGISTRY: LazyLock<Registry> = LazyLock::new(new_registry);
    let [value, schema, header] = parts(input);
    let text = schema.map_or(include_str!("../seeds/usual.avsc").into(), String::from_utf8_lossy);
    DOCUMENT.set(json!({ "schema": text }));
    let custom_registry = schema.map(|_| new_registry());
    let registry = custom_registry.as_ref().unwrap_or(&DEFAULT_REGISTRY);
    let record = record(value.unwrap_or_default(), header);
    decode(Format::Avro, Some(registry), &record);
    change_event(Some(registry), &record);
}

/// Checks the Protobuf decoder, with input like that of `avro`. A schema that starts with a descriptor's first byte is
/// served as a descriptor, in base64.
pub fn protobuf(input: &[u8]) {
    static DEFAULT_REGISTRY: LazyLock<Registry> = LazyLock::new(new_registry);
    let [value, schema, header] = parts(input);
    let text = match schema {
        None => include_str!("../seeds/usual.proto").into(),
        Some(descriptor @ [0x0a, ..]) => BASE64_STANDARD.encode(descriptor).into(),
        Some(source) => String::from_utf8_lossy(source),
    };
    DOCUMENT.set(json!({ "schemaType": "PROTOBUF", "schema": text }));
    let custom_registry = schema.map(|_| new_registry());
    decode(
        Format::Protobuf,
        Some(custom_registry.as_ref().unwrap_or(&DEFAULT_REGISTRY)),
        &record(value.unwrap_or_default(), header),
    );
}

/// Checks the filter. The input is a filter and a JSON record to apply it to.
pub fn filter(input: &[u8]) {
    let [text, record, _] = parts(input);
    let filter = match Filter::parse(&String::from_utf8_lossy(text.unwrap_or_default())) {
        Ok(filter) => filter,
        Err(error) => return assert_eq!(error.kind, Kind::Config),
    };
    let typed = [
        Value::Float(0.1),
        Value::Double(f64::NAN),
        Value::Long(i64::MIN),
        Value::Decimal { unscaled: i128::MIN, precision: 38, scale: 38 },
        Value::Date(1),
        Value::Time(1),
        Value::Timestamptz(1),
        Value::Uuid([1; 16]),
        Value::inexact(Value::Null, Value::Int(1)),
    ];
    let typed_rows = typed.into_iter().map(|value| Value::Struct(vec![("a".into(), value)]));
    for mut row in typed_rows.chain(record.and_then(|record| stored_json(record).ok())) {
        assert!(filter.admits(&row).err().is_none_or(|error| error.kind == Kind::Invalid));
        filter.paths().for_each(|path| _ = paths::remove(&mut row, path));
    }
}

fn parts(input: &[u8]) -> [Option<&[u8]>; 3] {
    let mut rest = Some(input);
    [(); 3].map(|()| {
        let bytes = rest.take()?;
        let end = bytes.windows(SEPARATOR.len()).position(|window| window == SEPARATOR);
        rest = end.map(|end| &bytes[end + SEPARATOR.len()..]);
        Some(&bytes[..end.unwrap_or(bytes.len())])
    })
}

fn new_registry() -> Registry {
    Registry::new(&"http://127.0.0.1".parse().unwrap(), &RegistrySettings::default()).unwrap()
}

fn topic() -> Topic {
    Topic::new("t").unwrap()
}

/// Builds a record by encoding and parsing a batch, which is the only way to create headers.
fn record(value: &[u8], schema_header: Option<&[u8]>) -> Record {
    fn put_sized(into: &mut Vec<u8>, bytes: &[u8]) {
        encode_varint(2 * bytes.len() as u64, into);
        into.extend(bytes);
    }
    // The attributes, the timestamp, the offset and a null key.
    let mut encoded = vec![0, 0, 0, 1];
    put_sized(&mut encoded, value);
    encoded.push(2 * u8::from(schema_header.is_some()));
    if let Some(header) = schema_header {
        put_sized(&mut encoded, b"__value_schema_id");
        put_sized(&mut encoded, header);
    }
    let mut batch = vec![0; 61];
    put_sized(&mut batch, &encoded);
    let length = batch.len() as u32 - 12;
    batch[8..12].copy_from_slice(&length.to_be_bytes());
    // The magic, and the count of records.
    batch[16] = 2;
    batch[60] = 1;
    let mut found = None;
    let keep = |record| {
        found = Some(record);
        Ok(())
    };
    records::for_each(&Header::parse(&batch).unwrap(), &Bytes::from(batch), keep).unwrap();
    found.unwrap()
}

fn decode(format: Format, registry: Option<&Registry>, record: &Record) {
    let mut decoder = Decoder::new(Decoding {
        format,
        registry,
        unwraps_envelopes: true,
        path_through_payload: None,
        has_drops: false,
        skips_bad_schemas: true,
    });
    decoder.begin(&topic());
    decoder.prepare(record).expect("a bad schema is to be skipped");
    match decoder.memory_left(record, usize::MAX).and_then(|spare_bytes| decoder.decode(record, spare_bytes)) {
        Ok(value) => {
            let text = value.to_string();
            assert_eq!(stored_json(text.as_bytes()).expect("its JSON cannot be read again").to_string(), text);
        }
        Err(error) => assert_eq!(error.kind, Kind::Invalid, "a bad record would wait for ever: {error}"),
    }
}

/// Checks the separate decoding path for Debezium's change events.
fn change_event(registry: Option<&Registry>, record: &Record) {
    let read = Envelopes::new(registry)
        .of(&topic(), record, Part::Value)
        .and_then(|envelope| envelope.typed(envelope.decode(Part::Value.of(record).unwrap_or_default())?).map(drop));
    assert!(read.err().is_none_or(|error| error.kind == Kind::Invalid));
}
