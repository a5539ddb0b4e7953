//! One value in the configuration file, with its position, so that an invalid value is reported with its line.

use std::{collections::BTreeMap, fmt, ops::Range, path::Path};

use serde::{
    Deserialize, Deserializer,
    de::{self, MapAccess, SeqAccess},
};
use toml::Spanned;

use super::{
    Section,
    document::{may_be_secret, read_text},
};
use crate::{
    error::{Context, Result, bail},
    units::suggestion,
};

/// A mistake in the configuration file. [`Document`](super::Document) adds the file, the line and the key.
#[derive(Debug)]
pub struct Mistake {
    pub(super) span: Range<usize>,
    pub(super) message: String,
}

impl Mistake {
    /// Reports a mistake in the key, value or table `item`.
    pub fn at<T>(item: &Spanned<T>, message: impl fmt::Display) -> Self {
        Self { span: item.span(), message: message.to_string() }
    }

    /// Reports a mistake that has no position, such as a missing table.
    pub fn in_file(message: impl fmt::Display) -> Self {
        Self { span: 0..0, message: message.to_string() }
    }
}

/// The value of one key, which may be absent.
///
/// Numbers and booleans are kept as text, so `slots = 2` and `slots = "2"` mean the same.
#[derive(Default, Deserialize)]
#[serde(transparent)]
pub struct Setting(Option<Spanned<Value>>);

enum Value {
    Text(String),
    List(Vec<Spanned<Value>>),
    Table(Vec<(String, Spanned<Value>)>),
}

impl Setting {
    /// Parses a single value. Returns `None` if the key is absent.
    pub fn parse<T>(&self, parse: impl FnOnce(&str) -> Result<T>) -> Result<Option<T>, Mistake> {
        self.0.as_ref().map(|value| parse_single(value, parse)).transpose()
    }

    /// Parses a single value into `target`, which keeps its default if the key is absent.
    pub fn parse_into<T>(&self, target: &mut T, parse: impl FnOnce(&str) -> Result<T>) -> Result<(), Mistake> {
        if let Some(value) = self.parse(parse)? {
            *target = value;
        }
        Ok(())
    }

    /// Returns a single value as it is.
    pub fn text(&self) -> Result<Option<String>, Mistake> {
        self.parse(|text| Ok(text.into()))
    }

    /// Parses each item of an array. A single value counts as an array of one.
    pub fn parse_list<T>(&self, parse: impl Fn(&str) -> Result<T>) -> Result<Option<Vec<T>>, Mistake> {
        let Some(value) = &self.0 else { return Ok(None) };
        let items = match value.get_ref() {
            Value::List(items) => &items[..],
            _ => std::slice::from_ref(value),
        };
        items.iter().map(|item| parse_single(item, &parse)).collect::<Result<_, _>>().map(Some)
    }

    /// Parses each key and value of a table, in the file's order. The keys of nested tables are joined by dots.
    pub fn parse_pairs<T>(&self, parse: impl Fn(&str, &str) -> Result<T>) -> Result<Vec<T>, Mistake> {
        let Some(table) = &self.0 else { return Ok(Vec::new()) };
        let Value::Table(entries) = table.get_ref() else { return Err(Mistake::at(table, "this must be a table")) };
        let mut pending: Vec<_> = entries.iter().map(|(key, value)| (key.clone(), value)).collect();
        let mut pairs = Vec::new();
        while let Some((key, value)) = pending.pop() {
            match value.get_ref() {
                Value::Table(nested) => {
                    pending.extend(nested.iter().map(|(name, value)| (format!("{key}.{name}"), value)))
                }
                _ => pairs.push((key, value)),
            }
        }
        pairs.sort_by_key(|(_, value)| value.span().start);
        pairs.iter().map(|(key, value)| parse_single(value, |text| parse(key, text))).collect()
    }

    /// Reads the file that the value names, relative to `directory`, and parses its trimmed text. This call blocks.
    ///
    /// The text may be a secret, so `parse` must not quote it in an error.
    pub fn parse_file<T>(&self, directory: &Path, parse: impl FnOnce(&str) -> Result<T>) -> Result<Option<T>, Mistake> {
        self.parse(|name| {
            let path = directory.join(name);
            match read_text(&path) {
                // Naming the file would show a secret that was pasted in place of its name.
                Err(_) if may_be_secret(name) => bail!(Config, "the value must be the path of a file that can be read"),
                text => text.and_then(|text| parse(text.trim())).context(path.display()),
            }
        })
    }

    /// Fails with `reason` if any of `settings` is present.
    pub fn require_absent(settings: &[&Self], reason: &str) -> Result<(), Mistake> {
        settings.iter().find_map(|setting| setting.0.as_ref()).map_or(Ok(()), |value| Err(Mistake::at(value, reason)))
    }
}

fn parse_single<T>(value: &Spanned<Value>, parse: impl FnOnce(&str) -> Result<T>) -> Result<T, Mistake> {
    match value.get_ref() {
        Value::Text(text) => parse(text).map_err(|error| Mistake::at(value, error)),
        _ => Err(Mistake::at(value, "this must be a single value, not an array or a table")),
    }
}

/// Converts tables that the operator names, such as `[stores.NAME]`, and checks the names.
pub fn named<Keys, T>(
    tables: &BTreeMap<Spanned<String>, Section<Keys>>,
    convert: impl Fn(&Section<Keys>) -> Result<T, Mistake>,
) -> Result<BTreeMap<String, T>, Mistake> {
    let convert_one = |(key, table): (&Spanned<String>, _)| {
        let name = key.get_ref();
        if !(1..=64).contains(&name.len()) || !name.bytes().all(|c| c.is_ascii_alphanumeric() || b"_-".contains(&c)) {
            return Err(Mistake::at(key, "a name must have 1 to 64 characters from `a-z A-Z 0-9 _ -`"));
        }
        Ok((name.clone(), convert(table)?))
    };
    tables.iter().map(convert_one).collect()
}

/// Returns the message for an unknown key, which suggests the nearest of `choices`.
pub fn unknown_key<'a>(key: &str, choices: impl IntoIterator<Item = &'a str>) -> String {
    // Kafka's settings end in `bytes` where coldlog's end in `size`, so the suggestion treats the two words as the
    // same.
    format!("unknown key; {}", suggestion(&key.replace("bytes", "size"), choices))
}

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ValueVisitor)
    }
}

struct ValueVisitor;

impl<'de> de::Visitor<'de> for ValueVisitor {
    type Value = Value;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a TOML value")
    }

    fn visit_str<E>(self, text: &str) -> Result<Value, E> {
        Ok(Value::Text(text.trim().into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose()).collect::<Result<_, _>>().map(Value::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut table: A) -> Result<Value, A::Error> {
        let mut entries = Vec::new();
        while let Some(key) = table.next_key::<String>()? {
            // The toml crate passes a date as a table with one private key.
            if key.starts_with("$__toml") {
                return Err(de::Error::custom("a date or a time must be in quotes"));
            }
            entries.push((key, table.next_value()?));
        }
        Ok(Value::Table(entries))
    }
}
