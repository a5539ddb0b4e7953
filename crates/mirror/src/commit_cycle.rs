//! The input and the outcome of a commit cycle, which reads records and commits them to tables.

use tokio_util::sync::CancellationToken;

use crate::{
    decode::Registry,
    iceberg::progress::Progress,
    settings::MirrorOptions,
    source::{RecordSource, throttle::Throttle},
    status::Failure,
};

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
}

/// The result of one commit cycle.
pub struct CycleOutcome {
    /// The table's progress after the cycle, or None if another mirror committed first.
    pub progress: Option<Progress>,
    /// True if every partition that did not fail has been read to its end.
    pub is_complete: bool,
    /// The failures that did not end the cycle.
    pub failures: Vec<Failure>,
}
