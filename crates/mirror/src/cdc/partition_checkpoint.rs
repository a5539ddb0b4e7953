//! The position up to which one partition of Debezium's topics is committed to Iceberg.

use coldlog_common::error::Result;
use coldlog_format::kafka::Offset;

use super::{dedup::Deduplicator, lsn::Lsn};
use crate::iceberg::{
    catalog::TableName,
    progress::{Position, parse_extension},
};

/// A partition's position, with the state needed to deduplicate the events after it.
#[derive(Clone)]
pub struct PartitionCheckpoint {
    pub position: Position,
    pub dedup: Deduplicator,
}

impl PartitionCheckpoint {
    /// Creates a checkpoint whose next offset is `next`.
    pub fn new(next: Offset, dedup: Deduplicator) -> Self {
        Self { position: Position::at(next), dedup }
    }

    /// Reads the checkpoint from a position in the progress of the named table.
    pub fn from_stored(mut position: Position, table: &TableName) -> Result<Self> {
        let dedup = parse_extension(position.extension.take().as_ref(), table)?.unwrap_or_default();
        Ok(Self { position, dedup })
    }

    /// Returns the position to store in a table's progress.
    pub fn to_stored(&self) -> Position {
        let mut position = self.position.clone();
        position.extension = (self.dedup != Deduplicator::default()).then(|| serde_json::json!(self.dedup));
        position
    }

    /// Returns the LSN of the last source commit that the partition is known to have passed.
    pub fn commit_floor(&self) -> Lsn {
        self.dedup.high_position.last_commit
    }
}
