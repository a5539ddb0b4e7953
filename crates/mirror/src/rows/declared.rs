//! Parses the column types that the configuration declares.

use coldlog_common::{
    error::{Result, bail},
    units::suggestion,
};

use super::Value;
use crate::settings::TimeUnit;

const MAX_LENGTH: usize = 200;

/// A sample of each scalar type. The values are chosen so that none also fits a narrower column.
const SCALARS: [(&str, Value); 13] = [
    ("boolean", Value::Boolean(true)),
    ("int", Value::Int(1)),
    ("long", Value::Long(1)),
    ("float", Value::Float(0.5)),
    ("double", Value::Double(0.5)),
    ("date", Value::Date(1)),
    ("time", Value::Time(1)),
    ("timestamp", Value::Timestamp(1)),
    ("timestamptz", Value::Timestamptz(1)),
    ("string", Value::Text(std::borrow::Cow::Borrowed("text"))),
    ("json", Value::JsonText),
    ("uuid", Value::Uuid([0; 16])),
    ("binary", Value::Bytes(std::borrow::Cow::Borrowed(&[0xff]))),
];

/// A column whose type is declared in the configuration.
#[derive(Clone, Debug, PartialEq)]
pub struct Declared {
    /// The dotted path of the field.
    pub path: String,
    /// A sample value of the type.
    pub sample: Value<'static>,
    /// The unit of a number in a timestamp field.
    pub unit: Option<TimeUnit>,
}

impl Declared {
    /// Parses a type name such as `long` or `list<string>` for the field at `path`.
    pub fn parse(path: &str, kind: &str) -> Result<Self> {
        if path.split('.').any(str::is_empty) || kind.len() > MAX_LENGTH {
            bail!(Config, "it should name a field of the record, and give a type such as \"long\"");
        }
        let kind = kind.to_lowercase().replace(' ', "");
        let (kind, unit) = match kind.strip_suffix(')').and_then(|call| call.split_once('(')) {
            Some((kind @ ("timestamp" | "timestamptz"), unit)) => (kind, Some(TimeUnit::parse(unit)?)),
            _ => (&*kind, None),
        };
        Ok(Self { path: path.into(), sample: sample(kind)?, unit })
    }
}

fn sample(kind: &str) -> Result<Value<'static>> {
    let inside = |start: &str, end: char| kind.strip_prefix(start)?.strip_suffix(end);
    if let Some(element) = inside("list<", '>') {
        return Ok(Value::List(vec![sample(element)?]));
    }
    if let Some(value) = inside("map<string,", '>') {
        return Ok(Value::Map(vec![(sample("string")?, sample(value)?)]));
    }
    if let Some(digits) = inside("decimal(", ')') {
        return match digits.split_once(',').map(|(precision, scale)| (precision.parse(), scale.parse())) {
            Some((Ok(precision @ 1..=38), Ok(scale))) if scale <= precision => {
                Ok(Value::Decimal { unscaled: 1, precision, scale })
            }
            _ => bail!(Config, "write decimal(PRECISION, SCALE), with a precision from 1 to 38"),
        };
    }
    match SCALARS.into_iter().find(|(name, _)| *name == kind) {
        Some((_, sample)) => Ok(sample),
        None => {
            let names =
                SCALARS.map(|(name, _)| name).into_iter().chain(["decimal(P,S)", "list<TYPE>", "map<string,TYPE>"]);
            bail!(Config, "{kind:?} is not a type; {}", suggestion(kind, names))
        }
    }
}

/// Returns a top-level field that has `value` nested at `path`.
pub fn nest<'a>(path: &'a str, value: Value<'a>) -> (std::borrow::Cow<'a, str>, Value<'a>) {
    match path.split_once('.') {
        Some((name, rest)) => (name.into(), Value::Struct(vec![nest(rest, value)])),
        None => (path.into(), value),
    }
}
