//! Reconstructs a record from a row's cells and the schema that the record was written with.

use std::collections::BTreeMap;

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use jiff::civil;

use super::{
    cells::Cell,
    model::{Datum, Kind},
};

const DAY_NANOS: i128 = 86_400_000_000_000;

#[derive(Debug, PartialEq)]
pub struct ReconstructedRecord {
    pub timestamp: i64,
    pub key: Option<Bytes>,
    pub headers: Vec<(String, Option<Bytes>)>,
    /// The record's value, or `None` for a tombstone.
    pub value: Option<Datum>,
}

/// Reconstructs the record of a row. Returns an error that names the cell if one does not match its type.
pub fn reconstruct_record(root: &Kind, row: &Cell) -> Result<ReconstructedRecord, String> {
    let Cell::Object(mut cells) = row.clone() else { panic!("{row:?} is no row") };
    let bytes = |cell: Option<&Cell>| match cell {
        Some(Cell::Bytes(bytes)) => Some(Bytes::from(bytes.clone())),
        _ => None,
    };
    let header = |header: &Cell| match header {
        Cell::Object(parts) if let Cell::Text(key) = &parts["key"] => (key.clone(), bytes(parts.get("value"))),
        other => panic!("{other:?} is no header"),
    };
    let timestamp = match cells.remove("kafka_timestamp") {
        None => -1,
        Some(cell) => time_in_units(&cell, 1_000_000).ok_or("the timestamp is no time")? as i64,
    };
    let key = bytes(cells.remove("kafka_key").as_ref());
    let Some(Cell::List(headers)) = cells.remove("kafka_headers") else { panic!("{row:?} has no headers") };
    let is_tombstone = cells.remove("kafka_tombstone") == Some(Cell::Boolean(true));
    cells.retain(|name, _| !["kafka_topic", "kafka_partition"].contains(&&**name));
    let value = if is_tombstone && cells.is_empty() { None } else { Some(read(root, root, &Cell::Object(cells))?) };
    Ok(ReconstructedRecord { timestamp, key, headers: headers.iter().map(header).collect(), value })
}

fn read(root: &Kind, kind: &Kind, cell: &Cell) -> Result<Datum, String> {
    let mismatch = || format!("{cell:?} is not of the type {kind:?}");
    Ok(match (kind, cell) {
        (Kind::Optional(_), Cell::Null) => Datum::Null,
        (Kind::Optional(inner) | Kind::Wrapper(inner), _) => read(root, inner, cell)?,
        (Kind::Root, _) => read(root, root, cell)?,
        (Kind::List(kind), Cell::List(items)) => {
            Datum::List(items.iter().map(|item| read(root, kind, item)).collect::<Result<_, _>>()?)
        }
        (Kind::Map(_, kind), Cell::Map(cells) | Cell::Object(cells)) => Datum::Fields(
            cells
                .iter()
                .map(|(key, item)| Ok((key.clone(), read(root, kind, item)?)))
                .collect::<Result<_, String>>()?,
        ),
        (Kind::Record(_, fields), Cell::Map(cells) | Cell::Object(cells)) => {
            if non_null(cells).any(|(name, _)| fields.iter().all(|(field_name, _)| field_name != name)) {
                return Err(mismatch());
            }
            let field = |(name, kind): &(&str, Kind)| {
                Ok((name.to_string(), read(root, kind, cells.get(*name).unwrap_or(&Cell::Null))?))
            };
            Datum::Fields(fields.iter().map(field).collect::<Result<_, String>>()?)
        }
        (Kind::Union(branches), _) => {
            let (at, inner) = branch(branches, cell).ok_or_else(mismatch)?;
            Datum::Branch(at, read(root, &branches[at], inner)?.into())
        }
        _ => scalar(kind, cell).ok_or_else(mismatch)?,
    })
}

fn non_null(cells: &BTreeMap<String, Cell>) -> impl Iterator<Item = (&String, &Cell)> {
    cells.iter().filter(|(_, cell)| **cell != Cell::Null)
}

/// Returns the index and value of a union's branch. A column that predates the union stores the branch of the column's
/// type directly, without a struct around it.
fn branch<'c>(branches: &[Kind], cell: &'c Cell) -> Option<(usize, &'c Cell)> {
    if let Cell::Object(cells) = cell {
        let [(name, inner)] = non_null(cells).collect::<Vec<_>>()[..] else { return None };
        return Some((branches.iter().position(|kind| kind.branch_name() == name)?, inner));
    }
    let matches_column_type = |kind: &Kind| match (kind, cell) {
        (_, Cell::Numeral(_) | Cell::Real(_)) => kind.is_number(),
        (Kind::Boolean, Cell::Boolean(_))
        | (Kind::Text, Cell::Text(_))
        | (Kind::Uuid, Cell::Uuid(_))
        | (Kind::Bytes, Cell::Bytes(_))
        | (Kind::List(_), Cell::List(_))
        | (Kind::Map(..), Cell::Map(_))
        | (Kind::Date, Cell::Date(_))
        | (Kind::Time(_), Cell::Time(_))
        | (Kind::Timestamp { .. }, Cell::Timestamp(_)) => true,
        _ => false,
    };
    Some((branches.iter().position(matches_column_type)?, cell))
}

fn scalar(kind: &Kind, cell: &Cell) -> Option<Datum> {
    let real = |number: f64| Datum::Real(if number.is_nan() { f64::NAN } else { number }.to_bits());
    Some(match (kind, cell) {
        (Kind::Boolean, Cell::Boolean(flag)) => Datum::Boolean(*flag),
        (Kind::Integer(_), _) => Datum::Integer(unscaled(cell, 0)?),
        (Kind::Decimal { scale, .. }, _) => Datum::Integer(unscaled(cell, *scale as usize)?),
        (Kind::Float, Cell::Real(number)) => real((*number as f32).into()),
        (Kind::Float, Cell::Numeral(text) | Cell::Quoted(text)) => real(text.parse::<f32>().ok()?.into()),
        (Kind::Double, Cell::Real(number)) => real(*number),
        (Kind::Double, Cell::Numeral(text) | Cell::Quoted(text)) => real(text.parse().ok()?),
        (Kind::Text | Kind::Enum(_) | Kind::Uuid, Cell::Text(text) | Cell::Quoted(text) | Cell::Uuid(text)) => {
            Datum::Text(text.clone())
        }
        (Kind::Text | Kind::Enum(_), Cell::Bytes(bytes)) => Datum::Text(String::from_utf8(bytes.clone()).ok()?),
        (Kind::Bytes | Kind::Fixed(_), Cell::Bytes(bytes)) => Datum::Bytes(bytes.clone()),
        (Kind::Bytes | Kind::Fixed(_), Cell::Text(text)) => Datum::Bytes(text.clone().into()),
        (Kind::Bytes | Kind::Fixed(_), Cell::Quoted(text)) => Datum::Bytes(BASE64_STANDARD.decode(text).ok()?),
        (Kind::Date, _) => Datum::Integer(time_in_units(cell, DAY_NANOS)?),
        (Kind::Time(digits) | Kind::Timestamp { digits, .. }, _) => {
            Datum::Integer(time_in_units(cell, 10i128.pow(9 - digits))?)
        }
        (Kind::Instant, Cell::Object(parts)) => {
            Datum::Integer(unscaled(parts.get("seconds")?, 0)? * 1_000_000_000 + unscaled(parts.get("nanos")?, 0)?)
        }
        (Kind::Instant, Cell::Timestamp(_) | Cell::Quoted(_)) => Datum::Integer(time_in_units(cell, 1)?),
        _ => return None,
    })
}

/// Returns a number multiplied by 10 to the power of `scale`. A double is read as its shortest decimal representation.
fn unscaled(cell: &Cell, scale: usize) -> Option<i128> {
    let numeral = match cell {
        Cell::Numeral(text) => text.clone(),
        Cell::Real(number) => number.to_string(),
        _ => return None,
    };
    let (whole, fraction) = numeral.split_once('.').unwrap_or((&numeral, ""));
    let fraction = Some(fraction.trim_end_matches('0')).filter(|fraction| fraction.len() <= scale)?;
    format!("{whole}{fraction:0<scale$}").parse().ok()
}

/// Returns a time as a count of units of `unit` nanoseconds. A rescued number is already in that unit.
fn time_in_units(cell: &Cell, unit: i128) -> Option<i128> {
    let nanos = match cell {
        Cell::Numeral(text) => return text.parse().ok(),
        Cell::Date(days) => days * DAY_NANOS,
        Cell::Time(micros) | Cell::Timestamp(micros) => micros * 1000,
        Cell::Quoted(text) => {
            let whole =
                if text.contains('-') { text.trim_end_matches('Z').into() } else { format!("1970-01-01T{text}") };
            whole.parse::<civil::DateTime>().ok()?.duration_since(civil::date(1970, 1, 1).at(0, 0, 0, 0)).as_nanos()
        }
        _ => return None,
    };
    (nanos % unit == 0).then_some(nanos / unit)
}
