//! What every format is decoded to. A value with each field filled in also stands for its type.

use std::{borrow::Cow, fmt};

use base64::{Engine, prelude::BASE64_STANDARD};
use jiff::{SignedDuration, civil};

pub const EPOCH: civil::DateTime = civil::datetime(1970, 1, 1, 0, 0, 0, 0);

pub type Fields<'a> = Vec<(Cow<'a, str>, Value<'a>)>;

/// Times are in microseconds, and dates in days.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Value<'a> {
    #[default]
    Null,
    Boolean(bool),
    Int(i32),
    Long(i64),
    Float(f32),
    Double(f64),
    Decimal {
        unscaled: i128,
        precision: u8,
        scale: u8,
    },
    /// As JSON wrote it, so that its column decides how it is read.
    Number(&'a str),
    Date(i32),
    Time(i64),
    Timestamp(i64),
    Timestamptz(i64),
    Text(Cow<'a, str>),
    Bytes(Cow<'a, [u8]>),
    Uuid([u8; 16]),
    List(Vec<Self>),
    Map(Vec<(Self, Self)>),
    Struct(Fields<'a>),
    /// One of a union's several types, as a struct with that one field.
    Branch(Box<Self>),
    /// A value that no column holds exactly: first the nearest that one holds, which may be null, then the value itself.
    Inexact(Box<[Self; 2]>),
    /// Only in a sample, where it stands for a column of JSON text.
    JsonText,
}

impl<'a> Value<'a> {
    pub fn text(text: &'a str) -> Self {
        Self::Text(text.into())
    }

    pub fn bytes(bytes: Option<&'a [u8]>) -> Self {
        bytes.map_or(Self::Null, |bytes| Self::Bytes(bytes.into()))
    }

    pub fn inexact(nearest: Self, exact: Self) -> Self {
        Self::Inexact([nearest, exact].into())
    }

    /// What a column holds of the value.
    pub fn nearest(&self) -> &Self {
        if let Self::Inexact(pair) = self { &pair[0] } else { self }
    }

    /// A column that was made when its union had one type goes on taking that type bare.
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

    /// Whether it holds nothing that a type could be told from.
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

    pub fn is_nested(&self) -> bool {
        matches!(self, Self::List(_) | Self::Map(_) | Self::Struct(_))
    }

    /// A scalar without quotes, and anything else as JSON.
    pub fn plain(&self) -> Cow<'_, str> {
        let moment = |micros: i64| EPOCH.checked_add(SignedDuration::from_micros(micros)).ok();
        let or_count = |text: Option<String>, count: i64| text.unwrap_or_else(|| count.to_string());
        Cow::Owned(match self {
            Self::Text(text) => return Cow::Borrowed(text),
            Self::Number(text) => return Cow::Borrowed(text),
            Self::Inexact(pair) => return pair[1].plain(),
            Self::Null | Self::JsonText => "null".into(),
            Self::Boolean(truth) => truth.to_string(),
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
            Self::Time(micros) => or_count(moment(*micros).map(|time| time.time().to_string()), *micros),
            Self::Timestamp(micros) => or_count(moment(*micros).map(|time| time.to_string()), *micros),
            Self::Timestamptz(micros) => or_count(moment(*micros).map(|time| format!("{time}Z")), *micros),
            Self::Bytes(bytes) => BASE64_STANDARD.encode(bytes),
            Self::Uuid(bytes) => uuid::Uuid::from_bytes(*bytes).to_string(),
            Self::List(_) | Self::Map(_) | Self::Struct(_) | Self::Branch(_) => self.to_string(),
        })
    }

    /// For a message.
    pub fn excerpt(&self) -> String {
        const MOST_BYTES: usize = 60;
        let json = self.to_string();
        if json.len() > MOST_BYTES { format!("{}…", &json[..json.floor_char_boundary(MOST_BYTES)]) } else { json }
    }
}

/// As JSON.
impl fmt::Display for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let quoted = |text: &str| serde_json::Value::from(text);
        let comma = |at: usize| if at == 0 { "" } else { "," };
        let mut object = |pairs: &mut dyn Iterator<Item = (Cow<str>, &Value)>| {
            f.write_str("{")?;
            pairs
                .enumerate()
                .try_for_each(|(at, (name, value))| write!(f, "{}{}:{value}", comma(at), quoted(&name)))?;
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
            _ => quoted(&self.plain()).fmt(f),
        }
    }
}
