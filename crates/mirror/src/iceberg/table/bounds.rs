//! Computes a data file's column statistics for its manifest entry, from the Parquet footer. Readers skip files by
//! these statistics, so a bound is either correct or omitted.
//!
//! The iceberg crate's own computation is not used. It ignores a row group whose bounds were truncated, and so produces
//! bounds that exclude some rows.

use std::collections::HashMap;

use iceberg::spec::{DataFileBuilder, Datum, PrimitiveType, Schema};
use parquet::file::{metadata::ParquetMetaData, statistics::Statistics};

/// The number of columns that get statistics, which is the same as in Iceberg's own writers.
const MAX_COLUMNS_WITH_STATISTICS: usize = 100;

/// Sets the file's row count, split offsets and column statistics.
pub fn set_statistics(footer: &ParquetMetaData, schema: &Schema, file: &mut DataFileBuilder) {
    let mut sizes = HashMap::new();
    let mut values = HashMap::new();
    let mut nulls = HashMap::new();
    let mut lower = HashMap::new();
    let mut upper = HashMap::new();
    let columns = footer.file_metadata().schema_descr().columns().iter().enumerate();
    for (at, column) in columns.filter(|(_, column)| column.max_rep_level() == 0).take(MAX_COLUMNS_WITH_STATISTICS) {
        let info = column.self_type().get_basic_info();
        let Some(field) = info.has_id().then(|| schema.field_by_id(info.id())).flatten() else { continue };
        let chunks = || footer.row_groups().iter().map(move |group| group.column(at));
        sizes.insert(field.id, chunks().map(|chunk| chunk.compressed_size() as u64).sum());
        values.insert(field.id, chunks().map(|chunk| chunk.num_values() as u64).sum());
        let null_counts = chunks().map(|chunk| chunk.statistics()?.null_count_opt());
        nulls.extend(null_counts.clone().sum::<Option<u64>>().map(|count| (field.id, count)));
        let non_null = chunks().zip(null_counts).filter(|(chunk, nulls)| *nulls != Some(chunk.num_values() as u64));
        let ranges: Option<Vec<_>> =
            non_null.map(|(chunk, _)| range(chunk.statistics()?, field.field_type.as_primitive_type()?)).collect();
        let (least, greatest): (Vec<_>, Vec<_>) = ranges.into_iter().flatten().unzip();
        lower.extend(least.into_iter().reduce(|a, b| if b < a { b } else { a }).map(|bound| (field.id, bound)));
        upper.extend(greatest.into_iter().reduce(|a, b| if b > a { b } else { a }).map(|bound| (field.id, bound)));
    }
    let starts = footer.row_groups().iter().filter_map(|group| Some(group.columns().first()?.byte_range().0 as i64));
    file.record_count(footer.file_metadata().num_rows() as u64).split_offsets(Some(starts.collect()));
    file.column_sizes(sizes).value_counts(values).null_value_counts(nulls).lower_bounds(lower).upper_bounds(upper);
}

/// Returns a column chunk's lower and upper bound. A string that Parquet has truncated is still a valid bound.
fn range(statistics: &Statistics, kind: &PrimitiveType) -> Option<(Datum, Datum)> {
    let datum = |bytes: &[u8]| {
        let mut bytes = bytes.to_vec();
        match (kind, statistics) {
            (PrimitiveType::Decimal { .. }, Statistics::Int32(_) | Statistics::Int64(_)) => bytes.reverse(),
            // Parquet's bounds exclude NaN, so an engine that trusts them might delete a whole file that has one.
            (PrimitiveType::Float | PrimitiveType::Double, _) => return None,
            // Engines disagree on the order of these types, or need untruncated values.
            (PrimitiveType::Uuid | PrimitiveType::Fixed(_), _) => return None,
            _ => {}
        }
        Datum::try_from_bytes(&bytes, kind.clone()).ok()
    };
    Some((datum(statistics.min_bytes_opt()?)?, datum(statistics.max_bytes_opt()?)?))
}
