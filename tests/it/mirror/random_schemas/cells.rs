//! Reads a table's rows, and puts their rescued values back in place by the method in docs/reference/mirror.md.

use std::{collections::BTreeMap, fs::File};

use arrow_array::{Array, ArrayRef, StructArray, cast::AsArray, types::*};
use arrow_cast::{cast, display::array_value_to_string};
use arrow_schema::DataType;
use futures::TryStreamExt;
use iceberg::spec::{NestedField, NestedFieldRef, PrimitiveType, Type};
use jiter::{Jiter, Peek};
use parquet::arrow::arrow_reader::ParquetRecordBatchReader;

use crate::mirror::fixture::Table;

#[derive(Clone, Debug, PartialEq)]
pub enum Cell {
    Null,
    Boolean(bool),
    /// An integer, a decimal or a number in JSON.
    Numeral(String),
    Real(f64),
    Text(String),
    /// A string in JSON, which may stand for bytes, a time or a number that JSON lacks.
    Quoted(String),
    Bytes(Vec<u8>),
    Uuid(String),
    /// Days since the epoch.
    Date(i128),
    /// Microseconds since midnight.
    Time(i128),
    /// Microseconds since the epoch.
    Timestamp(i128),
    List(Vec<Cell>),
    Map(BTreeMap<String, Cell>),
    /// A struct, or an object in JSON.
    Object(BTreeMap<String, Cell>),
}

/// Returns the rows of a table with one Kafka partition, in offset order.
pub async fn rows(table: &Table) -> Vec<Cell> {
    let fields = table.0.current_schema().as_struct().fields();
    // The iceberg crate cannot read a struct that has gained fields, so the files are read one by one.
    let files: Vec<_> = table.scan(None).await.plan_files().await.unwrap().try_collect().await.unwrap();
    let batches = files.iter().flat_map(|file| {
        let file = File::open(file.data_file_path().trim_start_matches("file://")).unwrap();
        ParquetRecordBatchReader::try_new(file, 1000).unwrap().map(|batch| StructArray::from(batch.unwrap()))
    });
    let mut rows = BTreeMap::new();
    for batch in batches {
        for at in 0..batch.len() {
            let mut cells = read_struct(fields, &batch, at);
            let Some(Cell::Numeral(offset)) = cells.remove("kafka_offset") else { panic!("a row has no offset") };
            let rescued = cells.remove("kafka_rescued");
            let mut row = Cell::Object(cells);
            if let Some(Cell::Text(rescued)) = rescued {
                for (pointer, value) in members(&mut Jiter::new(rescued.as_bytes())) {
                    let steps = pointer
                        .split('/')
                        .skip(usize::from(pointer != "kafka_timestamp"))
                        .map(|step| step.replace("~1", "/").replace("~0", "~"));
                    *steps.fold(&mut row, Cell::child) = value;
                }
            }
            assert_eq!(rows.insert(offset.parse::<i64>().unwrap(), row), None);
        }
    }
    rows.into_values().collect()
}

impl Cell {
    fn child(&mut self, step: String) -> &mut Self {
        match self {
            Self::Object(cells) | Self::Map(cells) => cells.entry(step).or_insert(Self::Null),
            Self::List(items) => &mut items[step.parse::<usize>().unwrap()],
            other => panic!("{other:?} has nothing at {step}"),
        }
    }
}

/// Reads a struct's non-null cells. Fields that were added after the file was written are left out.
fn read_struct(fields: &[NestedFieldRef], array: &StructArray, at: usize) -> BTreeMap<String, Cell> {
    let cell =
        |field: &NestedFieldRef| Some((field.name.clone(), read_cell(field, array.column_by_name(&field.name)?, at)));
    fields.iter().filter_map(cell).filter(|(_, cell)| *cell != Cell::Null).collect()
}

fn read_cell(field: &NestedField, array: &ArrayRef, at: usize) -> Cell {
    use PrimitiveType::*;
    let cast_to = |kind| cast(&array.slice(at, 1), &kind).unwrap();
    let count = || i128::from(cast_to(DataType::Int64).as_primitive::<Int64Type>().value(0));
    match &*field.field_type {
        _ if array.is_null(at) => Cell::Null,
        Type::Struct(inner) => Cell::Object(read_struct(inner.fields(), array.as_struct(), at)),
        Type::List(list) => {
            let items = array.as_list::<i32>().value(at);
            Cell::List((0..items.len()).map(|at| read_cell(&list.element_field, &items, at)).collect())
        }
        Type::Map(map) => {
            let entries = array.as_map().value(at);
            let entry = |at| {
                (
                    array_value_to_string(entries.column(0), at).unwrap(),
                    read_cell(&map.value_field, entries.column(1), at),
                )
            };
            Cell::Map((0..entries.len()).map(entry).collect())
        }
        Type::Primitive(String) => match array.as_string::<i32>().value(at) {
            json if field.doc.as_deref() == Some("JSON text") => read_json(&mut Jiter::new(json.as_bytes())),
            text => Cell::Text(text.into()),
        },
        Type::Primitive(Boolean) => Cell::Boolean(array.as_boolean().value(at)),
        Type::Primitive(Int | Long | Decimal { .. }) => Cell::Numeral(array_value_to_string(array, at).unwrap()),
        Type::Primitive(Float | Double) => {
            Cell::Real(cast_to(DataType::Float64).as_primitive::<Float64Type>().value(0))
        }
        Type::Primitive(Binary) => Cell::Bytes(cast_to(DataType::Binary).as_binary::<i32>().value(0).into()),
        Type::Primitive(Uuid) => {
            Cell::Uuid(uuid::Uuid::from_slice(array.as_fixed_size_binary().value(at)).unwrap().to_string())
        }
        Type::Primitive(Date) => Cell::Date(count()),
        Type::Primitive(Time) => Cell::Time(count()),
        Type::Primitive(Timestamp | Timestamptz) => Cell::Timestamp(count()),
        other => panic!("no value is stored as {other}"),
    }
}

fn read_json(jiter: &mut Jiter) -> Cell {
    match jiter.peek().unwrap() {
        Peek::Null => jiter.known_null().map(|()| Cell::Null).unwrap(),
        first @ (Peek::True | Peek::False) => Cell::Boolean(jiter.known_bool(first).unwrap()),
        Peek::String => Cell::Quoted(jiter.known_str().unwrap().into()),
        Peek::Array => {
            let mut items = Vec::new();
            let mut next = jiter.known_array().unwrap();
            while next.is_some() {
                items.push(read_json(jiter));
                next = jiter.array_step().unwrap();
            }
            Cell::List(items)
        }
        Peek::Object => Cell::Object(members(jiter).into_iter().collect()),
        first => Cell::Numeral(str::from_utf8(jiter.known_number_bytes(first).unwrap()).unwrap().into()),
    }
}

fn members(jiter: &mut Jiter) -> Vec<(String, Cell)> {
    let mut members = Vec::new();
    let mut next = jiter.next_object().unwrap().map(String::from);
    while let Some(name) = next {
        members.push((name, read_json(jiter)));
        next = jiter.next_key().unwrap().map(String::from);
    }
    members
}
