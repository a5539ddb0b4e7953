//! Keeps the values that a row's columns do not hold exactly.
//!
//! The rescue column is a JSON object whose keys are JSON Pointers (RFC 6901). Setting each of them in the row, in
//! order, reconstructs the record.

use std::{collections::HashSet, fmt};

use iceberg::spec::PrimitiveType;

use super::Value;

/// The name of the rescue column. To *rescue* a value is to store it in this column.
pub const RESCUED: &str = "kafka_rescued";

/// One row's rescued values, each with its JSON Pointer. They are displayed as the text of the rescue column.
#[derive(Default)]
pub struct Rescued<'v>(Vec<(String, &'v Value<'v>)>);

impl<'v> Rescued<'v> {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn add(&mut self, pointer: &str, value: &'v Value<'v>) {
        self.0.push((pointer.into(), value));
    }

    pub fn remove(&mut self, pointers: &HashSet<&str>) {
        self.0.retain(|(pointer, _)| !pointers.contains(&**pointer));
    }

    pub fn truncate(&mut self, count: usize) {
        self.0.truncate(count);
    }

    /// Prefixes the pointers from the index `from` on with a field name, list index or map key.
    pub fn nest(&mut self, from: usize, name: &str) {
        let step = pointer_step(name);
        self.0[from..].iter_mut().for_each(|(pointer, _)| pointer.insert_str(0, &step));
    }
}

impl fmt::Display for Rescued<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("{")?;
        for (at, (pointer, value)) in self.0.iter().enumerate() {
            write!(f, "{}{}:{value}", if at == 0 { "" } else { "," }, Value::text(pointer))?;
        }
        f.write_str("}")
    }
}

/// Returns the escaped segment of a JSON Pointer for one name.
pub fn pointer_step(name: &str) -> String {
    format!("/{}", name.replace('~', "~0").replace('/', "~1"))
}

/// Splits a JSON Pointer into its field names, list indexes and map keys.
pub fn pointer_steps(pointer: &str) -> impl Iterator<Item = String> {
    pointer.split('/').skip(1).map(|step| step.replace("~1", "/").replace("~0", "~"))
}

/// How accurately a column represents a value that it can convert.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fidelity {
    Exact,
    /// The column holds an approximation, which another value could also produce.
    Nearest,
    /// The conversion would need a guess, such as the unit of a number in a timestamp column.
    Guess,
}

impl Fidelity {
    pub fn of(kind: &PrimitiveType, value: &Value) -> Self {
        use PrimitiveType::*;
        let is_exact = match (kind, value) {
            (String, _) => matches!(value, Value::Text(_) | Value::Bytes(_)),
            (Float | Double, Value::Float(_) | Value::Double(_)) => true,
            (Float, Value::Number(_)) => round_trips(value, f32::DIGITS, |value| value.as_float().map(Value::Float)),
            // A later schema can promote the column to double, which exposes the float's rounding error.
            (Float, _) => round_trips(value, 0, |value| value.as_float().map(|float| Value::Double(float.into()))),
            (Double, _) => round_trips(value, f64::DIGITS, |value| value.as_double().map(Value::Double)),
            (Int | Long | Decimal { .. }, Value::Float(_) | Value::Double(_)) => value.plain() != "-0.0",
            (Uuid, Value::Text(text)) => value.as_uuid().is_some_and(|uuid| Value::Uuid(uuid).plain() == *text),
            // This type is inferred for large JSON integers, so it does not show that the user declared the text a
            // number.
            (Decimal { precision: 38, scale: 0 }, Value::Text(_)) => false,
            (Timestamp | Timestamptz | Date, _) if value.is_count() => return Self::Guess,
            // A time column stores no date and no UTC offset, so text that has either loses it.
            (Time, Value::Text(text)) if text.contains(|c: char| !c.is_ascii_digit() && !":.,".contains(c)) => false,
            (Timestamp | Timestamptz | Time, Value::Text(text)) => super::scalars::is_whole_micros(text),
            _ => true,
        };
        if is_exact { Self::Exact } else { Self::Nearest }
    }
}

/// Returns true if converting the number to floating point and printing it gives the same number. A numeral of at most
/// `safe_digits` characters with no exponent is accepted without converting it.
fn round_trips(value: &Value, safe_digits: u32, read: impl Fn(&Value) -> Option<Value<'static>>) -> bool {
    let numeral = value.plain();
    numeral.len() <= safe_digits as usize && !numeral.contains(['e', 'E'])
        || read(value).is_some_and(|read| significand(&read.plain()) == significand(&numeral))
}

/// Returns a numeral's digits without leading or trailing zeros, and the position of its decimal point.
fn significand(numeral: &str) -> Option<(String, i64)> {
    let unsigned = numeral.trim_start_matches('-');
    let (mantissa, exponent) = unsigned.split_once(['e', 'E']).unwrap_or((unsigned, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let digits = format!("{whole}{fraction}");
    let significant = digits.trim_start_matches('0');
    if significant.is_empty() {
        return Some((String::new(), 0));
    }
    let point = exponent.parse::<i64>().ok()?.checked_add(significant.len() as i64 - fraction.len() as i64)?;
    Some((significant.trim_end_matches('0').into(), point))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_double_is_exact_only_if_it_reads_back_as_the_same_number() {
        let fidelity = |text| Fidelity::of(&PrimitiveType::Double, &Value::Number(text));
        let exact =
            ["0.1", "-10", "9007199254740992", "1.50e300", "0.30000000000000004", "0e9", "100000000000000000000"];
        assert_eq!(exact.map(fidelity), [Fidelity::Exact; 7]);
        let changed = ["9007199254740993", "0.10000000000000001", "1e-999", "1e-99999999999999999999"];
        assert_eq!(changed.map(fidelity), [Fidelity::Nearest; 4]);
    }
}
