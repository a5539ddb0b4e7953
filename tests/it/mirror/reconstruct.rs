//! Reconstructs the original JSON records from a table's rows, by the method in docs/reference/mirror.md.

use std::{collections::BTreeMap, fs::File};

use arrow_array::{Array, ArrayRef, StructArray, cast::AsArray, types::*};
use futures::TryStreamExt;
use iceberg::spec::{NestedField, NestedFieldRef, PrimitiveType, Type};
use jiter::{Jiter, Peek};
use parquet::arrow::arrow_reader::ParquetRecordBatchReader;

use super::fixture::Table;

/// A JSON value whose numbers keep all of their digits.
#[derive(Clone, Debug, PartialEq)]
pub enum Json {
    Null,
    Boolean(bool),
    Number(String),
    Text(String),
    List(Vec<Json>),
    Object(BTreeMap<String, Json>),
}

impl Json {
    pub fn parse(text: &str) -> Self {
        Self::next(&mut Jiter::new(text.as_bytes()))
    }

    fn next(jiter: &mut Jiter) -> Self {
        match jiter.peek().unwrap() {
            Peek::Null => jiter.known_null().map(|()| Self::Null).unwrap(),
            first @ (Peek::True | Peek::False) => Self::Boolean(jiter.known_bool(first).unwrap()),
            Peek::String => Self::Text(jiter.known_str().unwrap().into()),
            Peek::Array => {
                let mut items = Vec::new();
                let mut next = jiter.known_array().unwrap();
                while next.is_some() {
                    items.push(Self::next(jiter));
                    next = jiter.array_step().unwrap();
                }
                Self::List(items)
            }
            Peek::Object => Self::Object(Self::members(jiter).into_iter().collect()),
            first => {
                let numeral = str::from_utf8(jiter.known_number_bytes(first).unwrap()).unwrap();
                Self::Number(numeral.strip_suffix(".0").unwrap_or(numeral).into())
            }
        }
    }

    fn members(jiter: &mut Jiter) -> Vec<(String, Self)> {
        let mut members = Vec::new();
        let mut next = jiter.next_object().unwrap().map(String::from);
        while let Some(name) = next {
            members.push((name, Self::next(jiter)));
            next = jiter.next_key().unwrap().map(String::from);
        }
        members
    }

    fn add_null(&mut self, steps: &[String]) {
        match (self, steps) {
            (_, []) => {}
            (Self::Object(fields), [name, rest @ ..]) => {
                fields.entry(name.clone()).or_insert(Self::Null).add_null(rest)
            }
            (Self::List(items), [at, rest @ ..]) => items[at.parse::<usize>().unwrap()].add_null(rest),
            (value_here, _) => panic!("{value_here:?} has nothing at {steps:?}"),
        }
    }

    fn set(&mut self, steps: &[String], value: Self) {
        match (self, steps) {
            (value_here, []) => *value_here = value,
            (Self::Object(fields), [name]) if value == Self::Null => _ = fields.remove(name),
            (Self::Object(fields), [name, rest @ ..]) => {
                fields.entry(name.clone()).or_insert(Self::Null).set(rest, value)
            }
            (Self::List(items), [at, rest @ ..]) => items[at.parse::<usize>().unwrap()].set(rest, value),
            (value_here, _) => panic!("{value_here:?} has nothing at {steps:?}"),
        }
    }

    /// Converts a struct to an object. Fields that were added after the file was written are left out.
    fn from_struct(fields: &[NestedFieldRef], array: &StructArray, row: usize) -> Self {
        let member = |field: &NestedFieldRef| {
            Some((field.name.clone(), Self::from_cell(field, array.column_by_name(&field.name)?, row)))
        };
        Self::Object(fields.iter().filter_map(member).filter(|(_, value)| *value != Self::Null).collect())
    }

    fn from_cell(field: &NestedField, array: &ArrayRef, row: usize) -> Self {
        let number = |number: &dyn ToString| Self::Number(number.to_string());
        match &*field.field_type {
            _ if array.is_null(row) => Self::Null,
            Type::Struct(inner) => Self::from_struct(inner.fields(), array.as_struct(), row),
            Type::List(list) => {
                let items = array.as_list::<i32>().value(row);
                Self::List((0..items.len()).map(|at| Self::from_cell(&list.element_field, &items, at)).collect())
            }
            Type::Primitive(PrimitiveType::String) => match array.as_string::<i32>().value(row) {
                json if field.doc.as_deref() == Some("JSON text") => Self::parse(json),
                text => Self::Text(text.into()),
            },
            Type::Primitive(PrimitiveType::Boolean) => Self::Boolean(array.as_boolean().value(row)),
            Type::Primitive(PrimitiveType::Long) => number(&array.as_primitive::<Int64Type>().value(row)),
            Type::Primitive(PrimitiveType::Double) => number(&array.as_primitive::<Float64Type>().value(row)),
            Type::Primitive(PrimitiveType::Decimal { scale: 0, .. }) => {
                number(&array.as_primitive::<Decimal128Type>().value(row))
            }
            other => panic!("no JSON value is inferred as {other}"),
        }
    }
}

/// Splits a JSON pointer into its unescaped segments.
fn steps(pointer: &str) -> Vec<String> {
    pointer.split('/').skip(1).map(|step| step.replace("~1", "/").replace("~0", "~")).collect()
}

/// Returns the records of a table with one Kafka partition, in offset order.
pub async fn reconstruct_records(table: &Table) -> Vec<Json> {
    let mut fields = table.0.current_schema().as_struct().fields().to_vec();
    fields.retain(|field| !field.name.starts_with("kafka_"));
    // The iceberg crate cannot read a struct that has gained fields, so the files are read one by one.
    let files: Vec<_> = table.scan(None).await.plan_files().await.unwrap().try_collect().await.unwrap();
    let batches = files.iter().flat_map(|file| {
        let file = File::open(file.data_file_path().trim_start_matches("file://")).unwrap();
        ParquetRecordBatchReader::try_new(file, 1000).unwrap().map(|batch| StructArray::from(batch.unwrap()))
    });
    let mut records = BTreeMap::new();
    for batch in batches {
        let column = |name: &str| batch.column_by_name(name).unwrap();
        for row in 0..batch.len() {
            let mut record = Json::from_struct(&fields, &batch, row);
            let rescued = column("kafka_rescued").as_string::<i32>();
            let rescued = if rescued.is_valid(row) { rescued.value(row) } else { "{}" };
            for (pointer, value) in Json::members(&mut Jiter::new(rescued.as_bytes())) {
                record.set(&steps(&pointer), value);
            }
            let nulls = column("kafka_nulls").as_list::<i32>().value(row);
            nulls.as_string::<i32>().iter().flatten().for_each(|pointer| record.add_null(&steps(pointer)));
            assert_eq!(records.insert(column("kafka_offset").as_primitive::<Int64Type>().value(row), record), None);
        }
    }
    records.into_values().collect()
}
