//! The input and the outcome of a commit cycle, which reads records and commits them to tables.

use coldlog_common::{error::Error, memory_budget::OverBudget};
use tokio_util::sync::CancellationToken;

use crate::{
    decode::Registry,
    iceberg::progress::Progress,
    settings::MirrorOptions,
    source::{ReadLimits, RecordSource, throttle::Throttle},
    status::Failure,
};

/// The memory that a record may take while other jobs run too.
const SHARED_RECORD_MEMORY: usize = 16 << 20;

/// Everything that is needed to read and decode records.
#[derive(Clone, Copy)]
pub struct RecordInput<'a> {
    pub source: &'a RecordSource,
    pub registry: Option<&'a Registry>,
    pub throttle: &'a Throttle,
    /// The command-line options, including those for gaps, bad schemas and diverged logs.
    pub options: &'a MirrorOptions,
    /// The token that is cancelled when reading should stop.
    pub stopping: &'a CancellationToken,
    /// True if no other commit cycle and no maintenance runs, so that their memory is free for a large record.
    pub is_alone: bool,
}

impl RecordInput<'_> {
    /// Returns the memory that one record may take.
    pub fn record_memory(&self) -> usize {
        let limit = self.options.max_record_memory;
        if self.is_alone { limit } else { limit.min(SHARED_RECORD_MEMORY) }
    }

    /// Returns the limits for reading one batch.
    pub fn read_limits(&self) -> ReadLimits {
        ReadLimits { record_bytes: self.record_memory(), allows_large_batches: self.is_alone }
    }

    /// Returns true if the error is for a batch or a record that has to wait for a cycle that runs alone.
    pub fn must_run_alone_for(&self, error: &Error) -> bool {
        !self.is_alone && OverBudget::caused(error)
    }
}

/// The result of one commit cycle.
pub struct CycleOutcome {
    /// The table's progress after the cycle, or None if another mirror committed first.
    pub progress: Option<Progress>,
    /// True if every partition that did not fail has been read to its end.
    pub is_complete: bool,
    /// True if a partition has stopped at a large batch or record, which only a cycle that runs alone can write.
    pub must_run_alone: bool,
    /// The failures that did not end the cycle.
    pub failures: Vec<Failure>,
}
