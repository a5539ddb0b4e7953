//! From a record and its decoded value to a row: rename, add Kafka's columns, read the event time, filter, drop.

use std::borrow::Cow;

use super::{Fields, Value};
use crate::{
    error::{Kind, Result},
    kafka::{PartitionId, records::Record},
    mirror::settings::TableRule,
};

pub const TIMESTAMP: &str = "kafka_timestamp";
pub const VALUE: &str = "kafka_value";

pub fn kafka_fields<'a>(id: &'a PartitionId, record: &'a Record, room: usize) -> Fields<'a> {
    let header = |(key, value): (bytes::Bytes, Option<bytes::Bytes>)| {
        let value = value.map_or(Value::Null, |value| Value::Bytes(value.to_vec().into()));
        Value::Struct(vec![
            ("key".into(), Value::Text(String::from_utf8_lossy(&key).into_owned().into())),
            ("value".into(), value),
        ])
    };
    let time = record.timestamp.checked_mul(1000).filter(|micros| (0..super::scalars::TIMESTAMPS.end).contains(micros));
    let headers = Value::List(record.headers.clone().map(header).collect());
    let values = [
        Value::text(id.topic.as_str()),
        Value::Int(id.number),
        Value::Long(record.offset),
        time.map_or(Value::Null, Value::Timestamptz),
        Value::bytes(record.key.as_deref()),
        headers,
    ];
    named(values, room)
}

pub fn kafka_sample() -> Fields<'static> {
    let bytes = || Value::bytes(Some(&[]));
    let header = Value::Struct(vec![("key".into(), Value::text("")), ("value".into(), bytes())]);
    named(
        [Value::text(""), Value::Int(0), Value::Long(0), Value::Timestamptz(0), bytes(), Value::List(vec![header])],
        0,
    )
}

fn named(values: [Value; 6], room: usize) -> Fields {
    const NAMES: [&str; 6] =
        ["kafka_topic", "kafka_partition", "kafka_offset", TIMESTAMP, "kafka_key", "kafka_headers"];
    let mut fields = Vec::with_capacity(NAMES.len() + room);
    fields.extend(NAMES.map(Cow::Borrowed).into_iter().zip(values));
    fields
}

/// None if the filter leaves it out.
pub fn row<'a>(
    rule: &'a TableRule,
    id: &'a PartitionId,
    record: &'a Record,
    decoded: Fields<'a>,
) -> Result<Option<Value<'a>>> {
    let mut row = joined(rule, kafka_fields(id, record, decoded.len()), decoded);
    let mut failure = None;
    if let Some(path) = &rule.event_time {
        visit(&mut row, path, &mut |fields, at| match (
            fields[at].1.as_timestamp(rule.event_time_unit as i32),
            &mut fields[at].1,
        ) {
            (Some(micros), value) => *value = Value::Timestamptz(micros),
            (None, Value::Null) => {}
            (None, value) => {
                failure = Some(Kind::Invalid.because(format!("{path}: {} is not a time", value.excerpt())))
            }
        });
    }
    if let Some(filter) = &rule.filter
        && !filter.admits(&row)?
    {
        return Ok(None);
    }
    failure.map_or(Ok(Some(without_dropped(rule, row))), Err)
}

/// The columns that rows of this type need.
pub fn sample<'a>(rule: &'a TableRule, decoded: Fields<'a>) -> Value<'a> {
    without_dropped(rule, joined(rule, kafka_sample(), decoded))
}

fn joined<'a>(rule: &'a TableRule, mut kafka: Fields<'a>, decoded: Fields<'a>) -> Value<'a> {
    let mut decoded = Value::Struct(decoded);
    for rename in &rule.renames {
        visit(&mut decoded, &rename.path, &mut |fields, at| fields[at].0 = rename.name.as_str().into());
    }
    if let Value::Struct(decoded) = decoded {
        kafka.extend(decoded);
    }
    Value::Struct(kafka)
}

pub fn without_dropped<'a>(rule: &TableRule, mut row: Value<'a>) -> Value<'a> {
    rule.drops.iter().for_each(|path| visit(&mut row, path, &mut |fields, at| drop(fields.remove(at))));
    row
}

/// What is left of `path` below a field, which is empty at its end. A field's own name may have dots in it.
pub fn below<'p>(path: &'p str, name: &str) -> Option<&'p str> {
    let (head, rest) = path.split_at_checked(name.len())?;
    let is_same = head.eq_ignore_ascii_case(name) || !head.is_ascii() && head.to_lowercase() == name.to_lowercase();
    if rest.is_empty() { Some(rest) } else { rest.strip_prefix('.') }.filter(|_| is_same)
}

/// Calls `found` for each field at `path`, in every item of the lists and maps on the way.
fn visit<'a>(value: &mut Value<'a>, path: &str, found: &mut impl FnMut(&mut Fields<'a>, usize)) {
    match value {
        Value::List(items) => items.iter_mut().for_each(|item| visit(item, path, found)),
        Value::Map(pairs) => pairs.iter_mut().for_each(|(_, item)| visit(item, path, found)),
        Value::Branch(inner) => visit(inner, path, found),
        // From the end, so that `found` may remove its field.
        Value::Struct(fields) => {
            for at in (0..fields.len()).rev() {
                match below(path, &fields[at].0) {
                    Some("") => found(fields, at),
                    Some(rest) => visit(&mut fields[at].1, rest, found),
                    None => {}
                }
            }
        }
        _ => {}
    }
}
