//! Counts the records that were mirrored, filtered or bad, and the offsets that were skipped.

use std::collections::BTreeMap;

use super::Stage;

/// The counts of one commit cycle, or their totals for a table.
#[derive(Clone, Default)]
pub struct RecordCounts {
    pub rows: u64,
    pub bytes: u64,
    pub filtered: u64,
    pub rescued: u64,
    pub bad_records: u64,
    pub errors: BTreeMap<Stage, u64>,
    pub skipped: BTreeMap<SkipCause, u64>,
}

impl RecordCounts {
    /// Counts one bad record or failure.
    pub fn add_error(&mut self, stage: Stage) {
        *self.errors.entry(stage).or_default() += 1;
    }

    /// Counts offsets that were left out of the table.
    pub fn add_skipped(&mut self, cause: SkipCause, offsets: u64) {
        *self.skipped.entry(cause).or_default() += offsets;
    }

    pub fn add(&mut self, more: &Self) {
        self.rows += more.rows;
        self.bytes += more.bytes;
        self.filtered += more.filtered;
        self.rescued += more.rescued;
        self.bad_records += more.bad_records;
        for (stage, count) in &more.errors {
            *self.errors.entry(*stage).or_default() += count;
        }
        for (cause, offsets) in &more.skipped {
            self.add_skipped(*cause, *offsets);
        }
    }
}

/// The reason why offsets were left out of a table.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum SkipCause {
    /// Retention removed the offsets before the mirror began.
    Start,
    /// Retention removed the offsets before they were mirrored.
    Retention,
    /// The archive has a gap at the offsets.
    Gap,
    /// The backlog was past its threshold.
    Backlog,
    /// An operator resumed from the latest offset.
    Resume,
    /// The records could not be mirrored, and a later Debezium snapshot replaces them.
    Snapshot,
    /// The table has rows of an earlier topic of this name with the same offsets, timestamps and keys.
    Restore,
}

impl SkipCause {
    /// Every cause, in the order of the metrics.
    pub const ALL: [Self; 7] =
        [Self::Start, Self::Retention, Self::Gap, Self::Backlog, Self::Resume, Self::Snapshot, Self::Restore];

    /// Returns the name that metrics use.
    pub fn name(self) -> &'static str {
        match self {
            Self::Start => "start",
            Self::Retention => "retention",
            Self::Gap => "gap",
            Self::Backlog => "backlog",
            Self::Resume => "resume",
            Self::Snapshot => "snapshot",
            Self::Restore => "restore",
        }
    }

    /// Returns a clause that says why the offsets were skipped.
    pub fn explain(self) -> &'static str {
        match self {
            Self::Start => "retention removed them before the mirror began",
            Self::Retention => "retention removed them before they were mirrored",
            Self::Gap => "the archive has a gap",
            Self::Backlog => "the backlog was past its threshold",
            Self::Resume => "an operator resumed from the latest offset",
            Self::Snapshot => "they could not be mirrored, and a later snapshot replaces them",
            Self::Restore => "they appear to repeat records that the table mirrored from an earlier topic of this name",
        }
    }
}
