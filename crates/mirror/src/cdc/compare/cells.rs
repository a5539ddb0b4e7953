//! Converts source values and Iceberg values to text, so that equal values have the same text.
//!
//! PostgreSQL converts the source values, so the comparison does not depend on Debezium's or the mirror's conversions.

use std::fmt::Write;

use arrow_array::{
    Array,
    cast::AsArray,
    types::{Date32Type, Time64MicrosecondType, TimestampMicrosecondType},
};
use arrow_cast::display::array_value_to_string;
use arrow_schema::DataType;
use coldlog_common::error::{Error, Kind, Result};
use iceberg::spec::{PrimitiveType, Type};

use crate::{
    cdc::checks::{SourceColumn, identifier},
    library_errors::arrow_error,
};

/// How one column is compared.
pub struct ComparedColumn {
    pub name: String,
    /// An SQL expression that converts the column to text. A list becomes a JSON array of strings.
    pub sql: String,
    normalization: Normalization,
    is_list: bool,
}

/// The way in which a value's text is normalized before comparison.
#[derive(Clone, Copy, PartialEq)]
enum Normalization {
    Text,
    /// Trailing zeros are ignored.
    Decimal,
    Float,
    Double,
    /// Key order and whitespace are ignored.
    Json,
    /// Bit strings are compared as hexadecimal bytes. PostgreSQL prints the highest bit first, and Debezium sends the
    /// lowest byte first.
    Bits,
    /// Only whether the value is null is compared, because Debezium sends the value in a form of its own.
    Presence,
}

/// Converts an interval to microseconds, using Debezium's length of a month.
const INTERVAL: &str = "trunc((((((date_part('year', $) * 12 + date_part('month', $)) * 30.4375 + date_part('day', $)) \
    * 24 + date_part('hour', $)) * 60 + date_part('minute', $)) * 60) * 1e6 + date_part('microseconds', $))::bigint";
/// Calls the type's output function, whose result can differ from a cast to text.
const OUTPUT: &str = "format('%s', $)";
const MICROSECONDS: &str = "(extract(epoch FROM $) * 1000000)::bigint";

/// Returns the SQL expression that converts a non-null value, and the normalization of its result. In the expression,
/// `$` stands for the value.
fn conversion(source: &str, iceberg_type: &Type) -> (String, Normalization) {
    use PrimitiveType::*;
    let or_infinity = |count: &str, infinity: i64| {
        format!("CASE $ WHEN 'infinity' THEN {infinity} WHEN '-infinity' THEN -{infinity} ELSE {count} END")
    };
    let (sql, normalization) = match (source, iceberg_type.as_primitive_type()) {
        ("numeric" | "money", Some(Decimal { .. } | String)) => ("$::numeric", Normalization::Decimal),
        (_, Some(Decimal { .. })) => (OUTPUT, Normalization::Decimal),
        ("money", Some(Double)) => ("$::numeric", Normalization::Double),
        (_, Some(Float)) => (OUTPUT, Normalization::Float),
        (_, Some(Double)) => (OUTPUT, Normalization::Double),
        ("bit" | "varbit", Some(Boolean)) => ("$::text = '1'", Normalization::Text),
        ("bit" | "varbit", Some(Binary)) => (OUTPUT, Normalization::Bits),
        ("bool", _) => ("$", Normalization::Text),
        ("interval", Some(Long)) => (INTERVAL, Normalization::Text),
        ("date", Some(Date)) => return (or_infinity("$ - date '1970-01-01'", i32::MAX.into()), Normalization::Text),
        ("time", Some(Time)) => (MICROSECONDS, Normalization::Text),
        ("timestamp" | "timestamptz", Some(Timestamp | Timestamptz)) => {
            return (or_infinity(MICROSECONDS, i64::MAX), Normalization::Text);
        }
        ("timetz", Some(String)) => ("($ AT TIME ZONE 'UTC')::time || 'Z'", Normalization::Text),
        ("uuid", Some(Uuid)) => ("replace($::text, '-', '')", Normalization::Text),
        ("bytea", Some(Binary)) => ("encode($, 'hex')", Normalization::Text),
        (_, Some(Binary)) => ("encode(convert_to(format('%s', $), 'UTF8'), 'hex')", Normalization::Text),
        ("hstore", Some(String)) => ("$::json", Normalization::Json),
        ("date" | "time" | "timestamp" | "timestamptz" | "interval" | "bytea", _) | (_, None) => {
            ("''", Normalization::Presence)
        }
        _ => (OUTPUT, Normalization::Text),
    };
    (sql.into(), normalization)
}

impl ComparedColumn {
    /// Plans the comparison of a column. `iceberg_type` is `None` if the Iceberg table lacks the column.
    pub fn new(column: &SourceColumn, iceberg_type: Option<&Type>) -> Self {
        let name = identifier(&column.name);
        let text = |source: &str, iceberg_type: &Type, value: &str| {
            let (sql, normalization) = conversion(source, iceberg_type);
            (format!("CASE WHEN num_nulls({value}) = 0 THEN ({})::text END", sql.replace('$', value)), normalization)
        };
        let is_vector = !column.is_array && matches!(&*column.type_name, "vector" | "halfvec");
        let (sql, normalization, is_list) = match iceberg_type {
            Some(Type::List(list)) if column.is_array || is_vector => {
                let (item, normalization) = text(&column.type_name, &list.element_field.field_type, "item");
                let array = if is_vector { format!("{name}::real[]") } else { name.clone() };
                let items = format!("SELECT {item} FROM (SELECT unnest({array}) AS item) items");
                (format!("CASE WHEN {name} IS NOT NULL THEN to_json(ARRAY({items}))::text END"), normalization, true)
            }
            _ => {
                let (sql, normalization) =
                    text(&column.type_name, iceberg_type.unwrap_or(&PrimitiveType::String.into()), &name);
                (sql, normalization, false)
            }
        };
        Self { name: column.name.clone(), sql, normalization, is_list }
    }

    pub fn is_compared_in_full(&self) -> bool {
        self.normalization != Normalization::Presence
    }

    /// Normalizes a result of the `sql` expression.
    pub fn source_text(&self, text: Option<String>) -> Result<Option<String>> {
        let one = |text: String| {
            if self.normalization == Normalization::Bits { bits_as_hex(&text) } else { self.normalize(text) }
        };
        match text {
            Some(json) if self.is_list => {
                let items: Vec<Option<String>> =
                    serde_json::from_str(&json).map_err(|error| Error::new(Kind::Unavailable, error))?;
                Ok(Some(list(items.into_iter().map(|item| item.map(one)).collect())))
            }
            text => Ok(text.map(one)),
        }
    }

    /// Returns the normalized text of a value in the Iceberg table.
    pub fn table_text(&self, column: &dyn Array, row: usize) -> Result<Option<String>> {
        match column.as_list_opt::<i32>().filter(|_| self.is_list && column.is_valid(row)) {
            Some(lists) => {
                let items = lists.value(row);
                Ok(Some(list((0..items.len()).map(|at| self.scalar_text(&items, at)).collect::<Result<_>>()?)))
            }
            None => self.scalar_text(column, row),
        }
    }

    fn scalar_text(&self, column: &dyn Array, row: usize) -> Result<Option<String>> {
        let text = match column.data_type() {
            _ if column.is_null(row) => return Ok(None),
            _ if self.normalization == Normalization::Presence => String::new(),
            DataType::Date32 => column.as_primitive::<Date32Type>().value(row).to_string(),
            DataType::Time64(_) if let Some(times) = column.as_primitive_opt::<Time64MicrosecondType>() => {
                times.value(row).to_string()
            }
            DataType::Timestamp(..) if let Some(times) = column.as_primitive_opt::<TimestampMicrosecondType>() => {
                times.value(row).to_string()
            }
            _ => array_value_to_string(column, row).map_err(arrow_error)?,
        };
        Ok(Some(self.normalize(text)))
    }

    fn normalize(&self, text: String) -> String {
        let normal = match (self.normalization, &*text) {
            (Normalization::Decimal, "NAN") => Some("NaN".into()),
            (Normalization::Decimal, "POSITIVE_INFINITY") => Some("Infinity".into()),
            (Normalization::Decimal, "NEGATIVE_INFINITY") => Some("-Infinity".into()),
            (Normalization::Decimal, _) if text.contains('.') => {
                Some(text.trim_end_matches('0').trim_end_matches('.').into())
            }
            (Normalization::Float, _) => text.parse::<f32>().ok().map(|number| format!("{number:?}")),
            (Normalization::Double, _) => text.parse::<f64>().ok().map(|number| format!("{number:?}")),
            (Normalization::Json, _) => {
                serde_json::from_str::<std::collections::BTreeMap<String, Option<String>>>(&text)
                    .ok()
                    .map(|pairs| serde_json::json!(pairs).to_string())
            }
            (Normalization::Bits, _) => Some(without_zero_bytes(&text).into()),
            _ => None,
        };
        normal.unwrap_or(text)
    }
}

fn list(items: Vec<Option<String>>) -> String {
    serde_json::json!(items).to_string()
}

fn bits_as_hex(bits: &str) -> String {
    let mut hex = String::new();
    for byte in bits.as_bytes().rchunks(8) {
        let _infallible = write!(hex, "{:02x}", byte.iter().fold(0u8, |sum, bit| sum << 1 | bit & 1));
    }
    without_zero_bytes(&hex).into()
}

fn without_zero_bytes(hex: &str) -> &str {
    hex.trim_end_matches("00")
}
