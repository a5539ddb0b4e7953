//! Recovers the exact value of a PostgreSQL date or time that is infinite, outside the years 1 to 9999, or 24:00.
//!
//! A table with a rescue column stores the nearest value instead. A Debezium table cannot, because distinct keys would
//! become equal.

use std::ops::Range;

use crate::rows::{DAY_MICROS, TIMESTAMPS, Value};

/// The numbers that Debezium sends for a date of infinity and -infinity.
const INFINITE_DAYS: [i64; 2] = [2_146_033_979, -2_147_472_691];
/// The numbers that Debezium sends for a timestamp of infinity and -infinity, in any unit.
pub const INFINITE_COUNTS: [i64; 4] = [9_223_372_036_825_200_000, -9_223_372_036_832_400_000, i64::MAX, i64::MIN];
/// The microseconds from PostgreSQL's first day to Debezium's infinity.
const FINITE_MICROS: Range<i64> = -2_440_588 * DAY_MICROS..INFINITE_COUNTS[0];
/// The calendar repeats every 400 years, which have this many days.
const CYCLE_DAYS: i64 = 146_097;

/// Returns the value that a Debezium table stores for `sent`, given the `nearest` value that it was converted to.
/// Infinity becomes the type's largest value, and -infinity its negation.
///
/// Returns `None` if PostgreSQL has no such value, which means that it overflowed in Debezium.
pub fn exact<'a>(nearest: &Value<'a>, sent: &Value) -> Option<Value<'a>> {
    let count = sent.as_long();
    let infinite_sign = |markers: &[i64]| count.filter(|count| markers.contains(count)).map(i64::signum);
    match *nearest {
        Value::Date(_) => match infinite_sign(&INFINITE_DAYS) {
            Some(sign) => Some(Value::Date(sign as i32 * i32::MAX)),
            None => sent.as_int().map(Value::Date),
        },
        Value::Time(micros) if micros == DAY_MICROS - 1 => Some(Value::Time(DAY_MICROS)),
        Value::Timestamp(_) if let Some(sign) = infinite_sign(&INFINITE_COUNTS) => {
            Some(Value::Timestamp(sign * i64::MAX))
        }
        Value::Timestamp(micros) if micros == TIMESTAMPS.start || micros == TIMESTAMPS.end - 1 => {
            // The count was out of range, so if it is in range as microseconds, its unit is milliseconds.
            let micros = if TIMESTAMPS.contains(&count?) { count?.checked_mul(1000)? } else { count? };
            FINITE_MICROS.contains(&micros).then_some(Value::Timestamp(micros))
        }
        // PostgreSQL has only whole microseconds, so a count of nanoseconds with a remainder has wrapped around.
        Value::Timestamp(_) => None,
        Value::Timestamptz(_) if sent.as_timestamp(0).is_none() => zoned_micros(&sent.plain()).map(Value::Timestamptz),
        _ => Some(nearest.clone()),
    }
}

/// Parses an infinite timestamp, or one in any year, such as `+12000-01-01T00:00:00Z`.
fn zoned_micros(text: &str) -> Option<i64> {
    match text {
        "infinity" => return Some(i64::MAX),
        "-infinity" => return Some(-i64::MAX),
        _ => {}
    }
    let (year, rest) = text.split_at(text.get(1..)?.find('-')? + 1);
    let years = i64::from(year.parse::<i32>().ok()?) - 2000;
    let in_cycle = Value::Text(format!("{}{rest}", 2000 + years.rem_euclid(400)).into()).as_timestamp(0)?;
    let micros = i128::from(years.div_euclid(400) * CYCLE_DAYS) * i128::from(DAY_MICROS) + i128::from(in_cycle);
    micros.try_into().ok().filter(|micros| FINITE_MICROS.contains(micros))
}

/// Returns true if the value, or an item of it, is one that release 0.1.0 replaced with the nearest ordinary value.
pub fn is_extreme(value: &Value) -> bool {
    match value {
        Value::Date(_) => value.as_date().is_none(),
        Value::Time(micros) => *micros == DAY_MICROS,
        Value::Timestamp(micros) | Value::Timestamptz(micros) => !TIMESTAMPS.contains(micros),
        Value::List(items) => items.iter().any(is_extreme),
        _ => false,
    }
}

/// Returns true if the value, or an item of it, has no [`exact`] value.
pub fn has_overflowed(value: &Value) -> bool {
    match value {
        Value::Inexact(_) => true,
        Value::List(items) => items.iter().any(has_overflowed),
        _ => false,
    }
}
