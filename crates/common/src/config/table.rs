//! A table of the configuration file, deserialized as a struct of its keys.

use std::{fmt, marker::PhantomData, ops::Deref};

use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, Visitor, value::MapAccessDeserializer},
};
use toml::Spanned;

/// A [`Table`] with its position, so that a mistake in the table as a whole is reported with its line.
pub type Section<Keys> = Spanned<Table<Keys>>;

/// A struct that must be written as a table. Without this wrapper, serde would also fill the struct from an array.
#[derive(Default)]
pub struct Table<Keys>(Keys);

impl<Keys> Deref for Table<Keys> {
    type Target = Keys;

    fn deref(&self) -> &Keys {
        &self.0
    }
}

impl<'de, Keys: Deserialize<'de>> Deserialize<'de> for Table<Keys> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(TableVisitor(PhantomData))
    }
}

struct TableVisitor<Keys>(PhantomData<Keys>);

impl<'de, Keys: Deserialize<'de>> Visitor<'de> for TableVisitor<Keys> {
    type Value = Table<Keys>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a table")
    }

    fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<Table<Keys>, A::Error> {
        Keys::deserialize(MapAccessDeserializer::new(table)).map(Table)
    }
}
