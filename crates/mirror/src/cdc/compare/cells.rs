//! Writes a value of the source and a value of an Iceberg table as the same text, if they are equal.
//!
//! PostgreSQL converts its own values, so that a comparison does not depend on how Debezium or the mirror did.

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
pub struct Cell {
    pub name: String,
    /// An expression of type text. For a list, that is a JSON array of strings.
    pub sql: String,
    form: Form,
    is_list: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Form {
    Text,
    /// Trailing zeros do not count.
    Decimal,
    Float,
    Double,
    /// The order of keys and the spaces do not count.
    Json,
    /// The source writes the highest bit first, and Debezium the lowest byte first.
    Bits,
    /// Debezium has a structure of its own for it, so only whether it is null is compared.
    Presence,
}

/// Microseconds, with a month as Debezium counts it.
const INTERVAL: &str = "trunc((((((date_part('year', $) * 12 + date_part('month', $)) * 30.4375 + date_part('day', $)) \
    * 24 + date_part('hour', $)) * 60 + date_part('minute', $)) * 60) * 1e6 + date_part('microseconds', $))::bigint";
/// The type's own output, which a cast to text does not always give.
const OUTPUT: &str = "format('%s', $)";

/// The expression for one value `$` that is not null.
fn conversion(source: &str, own: &Type) -> (String, Form) {
    use PrimitiveType::*;
    let micros = |zone: &str| {
        let nearest = format!("least(greatest($, '0001-01-01{zone}'), '9999-12-31 23:59:59.999999{zone}')");
        format!("(extract(epoch FROM {nearest}) * 1000000)::bigint")
    };
    let (sql, form) = match (source, own.as_primitive_type()) {
        ("numeric" | "money", Some(Decimal { .. } | String)) => ("$::numeric", Form::Decimal),
        (_, Some(Decimal { .. })) => (OUTPUT, Form::Decimal),
        ("money", Some(Double)) => ("$::numeric", Form::Double),
        (_, Some(Float)) => (OUTPUT, Form::Float),
        (_, Some(Double)) => (OUTPUT, Form::Double),
        ("bit" | "varbit", Some(Boolean)) => ("$::text = '1'", Form::Text),
        ("bit" | "varbit", Some(Binary)) => (OUTPUT, Form::Bits),
        ("bool", _) => ("$", Form::Text),
        ("interval", Some(Long)) => (INTERVAL, Form::Text),
        ("date", Some(Date)) => ("least(greatest($, '0001-01-01'), '9999-12-31') - date '1970-01-01'", Form::Text),
        ("time", Some(Time)) => ("least((extract(epoch FROM $) * 1000000)::bigint, 86399999999)", Form::Text),
        ("timestamp", Some(Timestamp | Timestamptz)) => return (micros(""), Form::Text),
        ("timestamptz", Some(Timestamp | Timestamptz)) => return (micros(" +00"), Form::Text),
        ("timetz", Some(String)) => ("($ AT TIME ZONE 'UTC')::time || 'Z'", Form::Text),
        ("uuid", Some(Uuid)) => ("replace($::text, '-', '')", Form::Text),
        ("bytea", Some(Binary)) => ("encode($, 'hex')", Form::Text),
        (_, Some(Binary)) => ("encode(convert_to(format('%s', $), 'UTF8'), 'hex')", Form::Text),
        ("hstore", Some(String)) => ("$::json", Form::Json),
        ("date" | "time" | "timestamp" | "timestamptz" | "interval" | "bytea", _) | (_, None) => ("''", Form::Presence),
        _ => (OUTPUT, Form::Text),
    };
    (sql.into(), form)
}

impl Cell {
    /// `own` is the column's type in the Iceberg table, if that has it.
    pub fn new(column: &SourceColumn, own: Option<&Type>) -> Self {
        let name = identifier(&column.name);
        let text = |source: &str, own: &Type, value: &str| {
            let (sql, form) = conversion(source, own);
            (format!("CASE WHEN num_nulls({value}) = 0 THEN ({})::text END", sql.replace('$', value)), form)
        };
        let is_vector = !column.is_array && matches!(&*column.type_name, "vector" | "halfvec");
        let (sql, form, is_list) = match own {
            Some(Type::List(list)) if column.is_array || is_vector => {
                let (item, form) = text(&column.type_name, &list.element_field.field_type, "item");
                let array = if is_vector { format!("{name}::real[]") } else { name.clone() };
                let items = format!("SELECT {item} FROM (SELECT unnest({array}) AS item) items");
                (format!("CASE WHEN {name} IS NOT NULL THEN to_json(ARRAY({items}))::text END"), form, true)
            }
            _ => {
                let (sql, form) = text(&column.type_name, own.unwrap_or(&PrimitiveType::String.into()), &name);
                (sql, form, false)
            }
        };
        Self { name: column.name.clone(), sql, form, is_list }
    }

    pub fn is_compared_in_full(&self) -> bool {
        self.form != Form::Presence
    }

    /// Takes what `sql` gave.
    pub fn of_source(&self, text: Option<String>) -> Result<Option<String>> {
        let one = |text: String| if self.form == Form::Bits { bits_as_hex(&text) } else { self.normalize(text) };
        match text {
            Some(json) if self.is_list => {
                let items: Vec<Option<String>> =
                    serde_json::from_str(&json).map_err(|error| Error::new(Kind::Unavailable, error))?;
                Ok(Some(list(items.into_iter().map(|item| item.map(one)).collect())))
            }
            text => Ok(text.map(one)),
        }
    }

    pub fn of_table(&self, column: &dyn Array, row: usize) -> Result<Option<String>> {
        match column.as_list_opt::<i32>().filter(|_| self.is_list && column.is_valid(row)) {
            Some(lists) => {
                let items = lists.value(row);
                Ok(Some(list((0..items.len()).map(|at| self.of_scalar(&items, at)).collect::<Result<_>>()?)))
            }
            None => self.of_scalar(column, row),
        }
    }

    fn of_scalar(&self, column: &dyn Array, row: usize) -> Result<Option<String>> {
        let text = match column.data_type() {
            _ if column.is_null(row) => return Ok(None),
            _ if self.form == Form::Presence => String::new(),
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
        let normal = match (self.form, &*text) {
            (Form::Decimal, "NAN") => Some("NaN".into()),
            (Form::Decimal, "POSITIVE_INFINITY") => Some("Infinity".into()),
            (Form::Decimal, "NEGATIVE_INFINITY") => Some("-Infinity".into()),
            (Form::Decimal, _) if text.contains('.') => Some(text.trim_end_matches('0').trim_end_matches('.').into()),
            (Form::Float, _) => text.parse::<f32>().ok().map(|number| format!("{number:?}")),
            (Form::Double, _) => text.parse::<f64>().ok().map(|number| format!("{number:?}")),
            (Form::Json, _) => serde_json::from_str::<std::collections::BTreeMap<String, Option<String>>>(&text)
                .ok()
                .map(|pairs| serde_json::json!(pairs).to_string()),
            (Form::Bits, _) => Some(without_zero_bytes(&text).into()),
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
