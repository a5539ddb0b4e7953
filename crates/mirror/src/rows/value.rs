//! Defines the value that every format is decoded to.
//!
//! A *sample* is a value with every field filled in, which is used to describe a type.

use std::{borrow::Cow, fmt, io};

use base64::{Engine, display::Base64Display, prelude::BASE64_STANDARD};
use jiff::{SignedDuration, civil};

pub const EPOCH: civil::DateTime = civil::datetime(1970, 1, 1, 0, 0, 0, 0);

/// The names and values of a struct's fields, in order.
pub type Fields<'a> = Vec<(Cow<'a, str>, Value<'a>)>;

/// A decoded value. Times are in microseconds, and dates in days.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Value<'a> {
    /// A null or absent value.
    #[default]
    Null,
    /// A boolean.
    Boolean(bool),
    /// A 32-bit integer.
    Int(i32),
    /// A 64-bit integer.
    Long(i64),
    /// A 32-bit floating-point number.
    Float(f32),
    /// A 64-bit floating-point number.
    Double(f64),
    /// A fixed-point number.
    Decimal {
        /// The number multiplied by ten to the power of `scale`.
        unscaled: i128,
        /// The maximum number of digits.
        precision: u8,
        /// The number of digits after the point.
        scale: u8,
    },
    /// The original text of a JSON number. The type of its column decides how it is parsed.
    Number(&'a str),
    /// The days since 1970-01-01.
    Date(i32),
    /// The microseconds since midnight.
    Time(i64),
    /// The microseconds since 1970, without a time zone.
    Timestamp(i64),
    /// The microseconds since 1970 in UTC.
    Timestamptz(i64),
    /// A string.
    Text(Cow<'a, str>),
    /// A byte string.
    Bytes(Cow<'a, [u8]>),
    /// A UUID.
    Uuid([u8; 16]),
    /// A list.
    List(Vec<Self>),
    /// The keys and values of a map.
    Map(Vec<(Self, Self)>),
    /// A struct or JSON object.
    Struct(Fields<'a>),
    /// One of a union's several types, as a struct with that one field.
    Branch(Box<Self>),
    /// A value that no column holds exactly: the closest value that a column can hold (possibly null), and the
    /// original.
    Inexact(Box<[Self; 2]>),
    /// A placeholder in a sample for a column of JSON text.
    JsonText,
}

impl<'a> Value<'a> {
    /// Returns a borrowed string.
    pub fn text(text: &'a str) -> Self {
        Self::Text(text.into())
    }

    /// Returns borrowed bytes, or null.
    pub fn bytes(bytes: Option<&'a [u8]>) -> Self {
        bytes.map_or(Self::Null, |bytes| Self::Bytes(bytes.into()))
    }

    /// Pairs an approximation with the original value.
    pub fn inexact(nearest: Self, exact: Self) -> Self {
        Self::Inexact([nearest, exact].into())
    }

    /// Returns the approximation of an inexact value, and any other value unchanged.
    pub fn nearest(&self) -> &Self {
        if let Self::Inexact(pair) = self { &pair[0] } else { self }
    }

    /// Unwraps a union branch to its one-field struct or, if `as_struct` is false, to the value inside. The latter is
    /// for a column that was created when the union had only one type.
    pub fn unbranched(&self, as_struct: bool) -> &Self {
        match self {
            Self::Branch(inner)
                if !as_struct
                    && let Self::Struct(fields) = &**inner
                    && let [(_, bare)] = &fields[..] =>
            {
                bare
            }
            Self::Branch(inner) => inner,
            other => other,
        }
    }

    /// Returns true if no type can be inferred from the value, because it holds only nulls and empty containers.
    pub fn is_blank(&self) -> bool {
        match self {
            Self::Null => true,
            Self::List(items) => items.iter().all(Self::is_blank),
            Self::Map(pairs) => pairs.iter().all(|(_, value)| value.is_blank()),
            Self::Struct(fields) => fields.iter().all(|(_, value)| value.is_blank()),
            Self::Branch(inner) => inner.is_blank(),
            Self::Inexact(_) => self.nearest().is_blank(),
            _ => false,
        }
    }

    /// Returns true for a list, a map or a struct.
    pub fn is_nested(&self) -> bool {
        matches!(self, Self::List(_) | Self::Map(_) | Self::Struct(_))
    }

    /// Returns a scalar as text without quotes, and any other value as JSON.
    pub fn plain(&self) -> Cow<'_, str> {
        let moment = |micros: i64| EPOCH.checked_add(SignedDuration::from_micros(micros)).ok();
        let or_count = |text: Option<String>, count: i64| text.unwrap_or_else(|| count.to_string());
        Cow::Owned(match self {
            Self::Text(text) => return Cow::Borrowed(text),
            Self::Number(text) => return Cow::Borrowed(text),
            Self::Inexact(pair) => return pair[1].plain(),
            Self::Null | Self::JsonText => "null".into(),
            Self::Boolean(flag) => flag.to_string(),
            Self::Int(number) => number.to_string(),
            Self::Long(number) => number.to_string(),
            Self::Float(number) => format!("{number:?}"),
            Self::Double(number) => format!("{number:?}"),
            Self::Decimal { unscaled, scale: 0, .. } => unscaled.to_string(),
            Self::Decimal { unscaled, scale, .. } => {
                let digits = format!("{:0>1$}", unscaled.unsigned_abs(), usize::from(*scale) + 1);
                let (whole, fraction) = digits.split_at(digits.len() - usize::from(*scale));
                format!("{}{whole}.{fraction}", if *unscaled < 0 { "-" } else { "" })
            }
            Self::Date(days) => {
                let day = i64::from(*days).checked_mul(86_400_000_000).and_then(moment);
                or_count(day.map(|day| day.date().to_string()), (*days).into())
            }
            Self::Time(super::DAY_MICROS) => "24:00:00".into(),
            Self::Time(micros) => or_count(moment(*micros).map(|time| time.time().to_string()), *micros),
            Self::Timestamp(micros) => or_count(moment(*micros).map(|time| time.to_string()), *micros),
            Self::Timestamptz(micros) => or_count(moment(*micros).map(|time| format!("{time}Z")), *micros),
            Self::Bytes(bytes) => BASE64_STANDARD.encode(bytes),
            Self::Uuid(bytes) => uuid::Uuid::from_bytes(*bytes).to_string(),
            Self::List(_) | Self::Map(_) | Self::Struct(_) | Self::Branch(_) => self.to_string(),
        })
    }

    /// Returns the start of the value's JSON, for an error message.
    pub fn excerpt(&self) -> String {
        const MAX_BYTES: usize = 60;
        let json = self.to_string();
        if json.len() > MAX_BYTES { format!("{}…", &json[..json.floor_char_boundary(MAX_BYTES)]) } else { json }
    }
}

/// Formats the value as JSON.
impl fmt::Display for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let comma = |at: usize| if at == 0 { "" } else { "," };
        let mut object = |pairs: &mut dyn Iterator<Item = (Cow<str>, &Value)>| {
            f.write_str("{")?;
            pairs
                .enumerate()
                .try_for_each(|(at, (name, value))| write!(f, "{}{}:{value}", comma(at), Value::text(&name)))?;
            f.write_str("}")
        };
        match self {
            Self::Struct(fields) => object(&mut fields.iter().map(|(name, value)| (Cow::Borrowed(&**name), value))),
            Self::Map(pairs) => object(&mut pairs.iter().map(|(key, value)| (key.plain(), value))),
            Self::Branch(inner) => inner.fmt(f),
            Self::Inexact(pair) => pair[1].fmt(f),
            Self::List(items) => {
                f.write_str("[")?;
                items.iter().enumerate().try_for_each(|(at, item)| write!(f, "{}{item}", comma(at)))?;
                f.write_str("]")
            }
            Self::Null | Self::Boolean(_) | Self::Int(_) | Self::Long(_) | Self::Decimal { .. } | Self::Number(_) => {
                f.write_str(&self.plain())
            }
            Self::Float(number) if number.is_finite() => f.write_str(&self.plain()),
            Self::Double(number) if number.is_finite() => f.write_str(&self.plain()),
            Self::Bytes(bytes) => write!(f, "\"{}\"", Base64Display::new(bytes, &BASE64_STANDARD)),
            _ => serde_json::to_writer(FormatterOutput(f), &*self.plain()).map_err(|_| fmt::Error),
        }
    }
}

/// Lets serde_json write a string to a formatter without copying it.
struct FormatterOutput<'a, 'f>(&'a mut fmt::Formatter<'f>);

impl io::Write for FormatterOutput<'_, '_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write_str(str::from_utf8(bytes).map_err(io::Error::other)?).map_err(io::Error::other)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
