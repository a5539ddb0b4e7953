//! Splits batches of rows by table partition.

use std::sync::Arc;

use arrow_array::{ArrayRef, RecordBatch, cast::AsArray};
use coldlog_common::error::Result;
use iceberg::{
    arrow::{PartitionValueCalculator, RecordBatchPartitionSplitter},
    spec::{PartitionSpec, SchemaRef, Struct},
};

use crate::library_errors::iceberg_error;

pub enum Splitter {
    Unpartitioned(Struct),
    Partitioned(Box<(PartitionValueCalculator, RecordBatchPartitionSplitter)>),
}

impl Splitter {
    pub fn new(schema: &SchemaRef, spec: &PartitionSpec) -> Result<Self> {
        if spec.is_unpartitioned() {
            return Ok(Self::Unpartitioned(spec.fields().iter().map(|_| None).collect()));
        }
        let splitter =
            RecordBatchPartitionSplitter::try_new_with_computed_values(schema.clone(), Arc::new(spec.clone()))
                .map_err(iceberg_error)?;
        Ok(Self::Partitioned(Box::new((
            PartitionValueCalculator::try_new(spec, schema).map_err(iceberg_error)?,
            splitter,
        ))))
    }

    /// Returns the rows of each partition. The batch must not be empty.
    pub fn split(&self, rows: RecordBatch) -> Result<Vec<(Struct, RecordBatch)>> {
        let (calculator, splitter) = match self {
            Self::Unpartitioned(partition) => return Ok(vec![(partition.clone(), rows)]),
            Self::Partitioned(parts) => &**parts,
        };
        // The iceberg crate hashes each row, which is wasteful since nearly every batch has only one partition.
        let is_constant = |values: &ArrayRef| *values.slice(0, values.len() - 1) == *values.slice(1, values.len() - 1);
        if calculator
            .calculate(&rows)
            .map_err(iceberg_error)?
            .as_struct_opt()
            .is_some_and(|fields| fields.columns().iter().all(is_constant))
        {
            return Ok(splitter
                .split(&rows.slice(0, 1))
                .map_err(iceberg_error)?
                .into_iter()
                .map(|(key, _)| (key.data().clone(), rows.clone()))
                .collect());
        }
        Ok(splitter
            .split(&rows)
            .map_err(iceberg_error)?
            .into_iter()
            .map(|(key, rows)| (key.data().clone(), rows))
            .collect())
    }
}
