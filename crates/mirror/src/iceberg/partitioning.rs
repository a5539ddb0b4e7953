//! Parses the `partition_by` setting, and builds a table's partition spec from it.

use arrow_array::new_empty_array;
use coldlog_common::error::{Error, Kind, Result, bail};
use iceberg::{
    ErrorKind,
    arrow::type_to_arrow_type,
    spec::{PartitionSpec, PrimitiveType, Schema, Transform, Type},
    transform::create_transform_function,
};

use crate::library_errors::iceberg_error;

/// One entry of `partition_by`: a column and its transform.
#[derive(Clone, Debug, PartialEq)]
pub struct Partitioning {
    /// The path of the source column.
    pub column: String,
    transform: Transform,
}

impl Partitioning {
    /// Parses an entry such as `region`, `day(created)` or `bucket(16, id)`.
    pub fn parse(text: &str) -> Result<Self> {
        let Some((name, inside)) = text.strip_suffix(')').and_then(|call| call.split_once('(')) else {
            return Ok(Self { column: text.into(), transform: Transform::Identity });
        };
        let (numbers, columns): (Vec<_>, Vec<_>) =
            inside.split(',').map(str::trim).partition(|part| part.parse::<i64>().is_ok());
        let number = |text: &str| text.parse::<i32>().ok().filter(|number| *number > 0).map(i32::unsigned_abs);
        let transform = match (name.trim().to_lowercase().trim_end_matches('s'), &numbers[..]) {
            ("year", []) => Some(Transform::Year),
            ("month", []) => Some(Transform::Month),
            ("day", []) => Some(Transform::Day),
            ("hour", []) => Some(Transform::Hour),
            ("bucket", [count]) => number(count).map(Transform::Bucket),
            ("truncate", [width]) => number(width).map(Transform::Truncate),
            _ => None,
        };
        match (transform, &columns[..]) {
            (Some(transform), [column]) => Ok(Self { column: (*column).into(), transform }),
            _ => bail!(
                Config,
                "{text:?} should be a column, or year, month, day or hour(COLUMN), or bucket or truncate(N, COLUMN)"
            ),
        }
    }

    /// Partitions by the day of a column.
    pub fn by_day(column: &str) -> Self {
        Self { column: column.into(), transform: Transform::Day }
    }

    /// Returns true for the year, month, day and hour transforms.
    pub fn is_by_time(&self) -> bool {
        matches!(self.transform, Transform::Year | Transform::Month | Transform::Day | Transform::Hour)
    }

    /// Checks that the transform works on this type. The iceberg crate accepts some combinations that it cannot write.
    fn check(&self, kind: &Type) -> iceberg::Result<()> {
        if self.transform == Transform::Identity
            && matches!(kind.as_primitive_type(), Some(PrimitiveType::Uuid | PrimitiveType::Fixed(_)))
        {
            return Err(iceberg::Error::new(ErrorKind::FeatureUnsupported, "use bucket(N, COLUMN) instead"));
        }
        self.transform.result_type(kind)?;
        create_transform_function(&self.transform)?.transform(new_empty_array(&type_to_arrow_type(kind)?)).map(drop)
    }

    /// Returns the partition field's name. It must be a valid Avro name for manifests, and must differ from other
    /// columns' names.
    fn name(&self, id: i32) -> String {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || c == '_';
        let column = Some(&self.column)
            .filter(|name| name.chars().all(is_plain) && !name.starts_with(|c: char| c.is_ascii_digit()));
        let column = column.cloned().unwrap_or_else(|| format!("column_{id}"));
        match self.transform {
            Transform::Identity => column,
            other => format!("{column}_by_{}", other.to_string().replace('[', "_").replace(']', "")),
        }
    }
}

/// Builds the partition spec. A column that the schema does not have yet is left out until a record adds it.
pub fn spec(wanted: &[Partitioning], schema: &Schema) -> Result<PartitionSpec> {
    let mut spec = PartitionSpec::builder(schema.clone());
    for (part, field) in
        wanted.iter().filter_map(|part| Some((part, schema.field_by_name_case_insensitive(&part.column)?)))
    {
        let column = schema.name_by_field_id(field.id).unwrap_or_default();
        let kind = &field.field_type;
        let name = Partitioning { column: column.into(), ..*part }.name(field.id);
        let added = part.check(kind).and_then(|()| spec.add_partition_field(column, name, part.transform));
        spec = added.map_err(|error| {
            Error::new(Kind::Config, format!("partition_by cannot use {column}, of the type {kind}: {error}"))
        })?;
    }
    spec.build().map_err(iceberg_error)
}
