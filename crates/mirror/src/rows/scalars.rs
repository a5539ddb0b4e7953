//! Converts a value to a column's type. Each conversion returns None if the value does not fit.

use std::ops::Range;

use jiff::{Timestamp, civil};

use super::value::{EPOCH, Value};

pub const DAY_MICROS: i64 = 86_400_000_000;
/// The years 1 to 9999 in microseconds since 1970. Every query engine and partition transform can handle this range.
pub const TIMESTAMPS: Range<i64> = -719_162 * DAY_MICROS..2_932_897 * DAY_MICROS;

/// Returns a decimal numeral times ten to the `scale`, truncated toward zero, and whether that is exact.
fn scale_numeral(text: &str, scale: i32) -> Option<(i128, bool)> {
    let (mantissa, exponent) =
        text.split_once(['e', 'E']).map_or(Some((text, 0)), |(head, tail)| Some((head, tail.parse::<i32>().ok()?)))?;
    let (sign, digits) = mantissa.strip_prefix('-').map_or((1, mantissa), |digits| (-1, digits));
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    let point = whole.len() as i64 + i64::from(exponent) + i64::from(scale);
    let mut number = 0i128;
    let mut is_exact = true;
    let mut count = 0;
    for digit in whole.chars().chain(fraction.chars()) {
        let digit = digit.to_digit(10)?;
        match count < point {
            true => number = number.checked_mul(10)?.checked_add(digit.into())?,
            false => is_exact &= digit == 0,
        }
        count += 1;
    }
    if number != 0 && point > count {
        number = number.checked_mul(10i128.checked_pow((point - count).try_into().ok()?)?)?;
    }
    (count > 0).then_some((sign * number, is_exact))
}

/// Returns false if the text of a time has digits below a microsecond, or a leap second.
pub fn is_whole_micros(text: &str) -> bool {
    let fraction = text.split_once(['.', ',']).map_or("", |(_, fraction)| fraction);
    !text.contains(":59:60") && fraction.bytes().take_while(u8::is_ascii_digit).skip(6).all(|digit| digit == b'0')
}

impl Value<'_> {
    /// Returns true if the value, read as a time, can only be a number of units since 1970.
    pub fn is_count(&self) -> bool {
        self.is_number() || matches!(self, Self::Text(text) if !text.contains([':', '-']))
    }

    fn is_exact_number(&self) -> bool {
        matches!(self, Self::Int(_) | Self::Long(_) | Self::Number(_) | Self::Decimal { .. })
    }

    /// Returns true for a number of any type.
    pub fn is_number(&self) -> bool {
        self.is_exact_number() || matches!(self, Self::Float(_) | Self::Double(_))
    }

    /// Converts a whole number to 64 bits.
    pub fn as_long(&self) -> Option<i64> {
        match self {
            Self::Int(number) => Some((*number).into()),
            Self::Long(number) => Some(*number),
            Self::Number(text) => text.parse().ok().or_else(|| self.as_unscaled(0)?.try_into().ok()),
            Self::Decimal { .. } | Self::Float(_) | Self::Double(_) => self.as_unscaled(0)?.try_into().ok(),
            _ => None,
        }
    }

    /// Converts a whole number to 32 bits.
    pub fn as_int(&self) -> Option<i32> {
        self.as_long()?.try_into().ok()
    }

    /// Converts a number other than a double to the nearest float.
    pub fn as_float(&self) -> Option<f32> {
        match self {
            Self::Float(number) => Some(*number),
            _ if self.is_exact_number() => self.plain().parse().ok().filter(|number: &f32| number.is_finite()),
            _ => None,
        }
    }

    /// Converts a number to the nearest double.
    pub fn as_double(&self) -> Option<f64> {
        match self {
            Self::Float(number) => Some((*number).into()),
            Self::Double(number) => Some(*number),
            _ if self.is_exact_number() => self.plain().parse().ok().filter(|number: &f64| number.is_finite()),
            _ => None,
        }
    }

    /// Returns the number times ten to the power of `wanted`, if that is a whole number. It never rounds.
    pub fn as_unscaled(&self, wanted: u8) -> Option<i128> {
        match self {
            Self::Decimal { unscaled, scale, .. } if *scale == wanted => Some(*unscaled),
            _ if self.is_number() || matches!(self, Self::Text(_)) => {
                scale_numeral(&self.plain(), wanted.into()).filter(|(_, is_exact)| *is_exact).map(|(number, _)| number)
            }
            _ => None,
        }
    }

    /// Returns the unscaled value, if the number fits the precision and scale exactly.
    pub fn as_decimal(&self, precision: u8, scale: u8) -> Option<i128> {
        self.as_unscaled(scale)
            .filter(|number| 10u128.checked_pow(precision.into()).is_some_and(|limit| number.unsigned_abs() < limit))
    }

    /// Converts a date, its text or a number to days since 1970.
    pub fn as_date(&self) -> Option<i32> {
        let days = match self {
            Self::Date(days) => *days,
            Self::Text(text) if text.len() == 10 => {
                (text.parse::<civil::Date>().ok()?.duration_since(EPOCH.date()).as_hours() / 24) as i32
            }
            _ => self.as_int()?,
        };
        TIMESTAMPS.contains(&i64::from(days).checked_mul(DAY_MICROS)?).then_some(days)
    }

    /// Converts a time of day or its text to microseconds since midnight.
    pub fn as_time(&self) -> Option<i64> {
        let micros = match self {
            Self::Time(micros) => *micros,
            Self::Text(text) => {
                text.parse::<civil::Time>().ok()?.duration_since(civil::Time::midnight()).as_micros() as i64
            }
            _ => return None,
        };
        (0..DAY_MICROS).contains(&micros).then_some(micros)
    }

    /// Converts the value to microseconds since 1970. Text without an offset is in UTC. A number is multiplied by ten
    /// to the power of `unit_exponent`.
    pub fn as_timestamp(&self, unit_exponent: i32) -> Option<i64> {
        self.read_timestamp(unit_exponent).map(|(micros, _)| micros)
    }

    /// Converts like `as_timestamp`, and also returns whether the result is exact.
    pub fn read_timestamp(&self, unit_exponent: i32) -> Option<(i64, bool)> {
        let (micros, is_exact) = match self {
            Self::Timestamp(micros) | Self::Timestamptz(micros) => (*micros, true),
            Self::Date(days) => (i64::from(*days).checked_mul(DAY_MICROS)?, true),
            _ if self.is_count() => {
                let (micros, is_exact) = scale_numeral(&self.plain(), unit_exponent)?;
                (micros.try_into().ok()?, is_exact)
            }
            Self::Text(text) => {
                let in_utc = || text.trim_end_matches('Z').parse::<civil::DateTime>().ok();
                let micros = match text.parse::<Timestamp>() {
                    Ok(moment) => moment.as_microsecond(),
                    Err(_) => in_utc()?.duration_since(EPOCH).as_micros() as i64,
                };
                (micros, is_whole_micros(text))
            }
            _ => return None,
        };
        TIMESTAMPS.contains(&micros).then_some((micros, is_exact))
    }

    /// Returns the bytes of a byte string or of text.
    pub fn as_bytes(&self) -> Option<&[u8]> {
        match self {
            Self::Bytes(bytes) => Some(bytes),
            Self::Text(text) => Some(text.as_bytes()),
            _ => None,
        }
    }

    /// Converts a UUID or its text to bytes.
    pub fn as_uuid(&self) -> Option<[u8; 16]> {
        match self {
            Self::Uuid(bytes) => Some(*bytes),
            Self::Text(text) => uuid::Uuid::try_parse(text).ok().map(uuid::Uuid::into_bytes),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_is_never_rounded_into_an_exact_column() {
        let cents = |text| Value::Number(text).as_decimal(5, 2);
        assert_eq!(["1.5", "-0.07", "12e1", "1.500", "0e999999"].map(cents), [150, -7, 12_000, 150, 0].map(Some));
        assert_eq!(["1.505", "1000", "1e999999999", "1e-999999999", "-"].map(cents), [None; 5]);
        let whole = |text| Value::Number(text).as_long();
        assert_eq!(
            ["10.0", "10.5", "9223372036854775807", "9223372036854775808"].map(whole),
            [Some(10), None, Some(i64::MAX), None]
        );
        assert_eq!(Value::Number("1e999").as_double(), None);
        assert_eq!(Value::Decimal { unscaled: -5, precision: 9, scale: 2 }.as_decimal(9, 3), Some(-50));
    }

    #[test]
    fn timestamps_parse_from_common_notations() {
        let same = ["1970-01-01T00:00:01.5Z", "1970-01-01T09:00:01.5+09:00", "1970-01-01 00:00:01.5", "1500"];
        assert_eq!(same.map(|text| Value::text(text).as_timestamp(3)), [Some(1_500_000); 4]);
        assert_eq!(Value::Number("1.5").as_timestamp(6), Some(1_500_000));
        assert_eq!(Value::Long(1_500_000_999).as_timestamp(-3), Some(1_500_000));
        assert_eq!(Value::text("9999-12-31T23:59:59.999999Z").as_timestamp(3), Some(TIMESTAMPS.end - 1));
        assert_eq!(Value::text("0001-01-01").as_timestamp(3), Some(TIMESTAMPS.start));
        assert_eq!([Value::Long(i64::MAX), Value::text("yesterday")].map(|value| value.as_timestamp(3)), [None; 2]);
        assert_eq!(["1969-12-31", "1970-01-02T10:00"].map(|text| Value::text(text).as_date()), [Some(-1), None]);
    }
}
