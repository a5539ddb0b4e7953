//! Chooses a consistent cut: how far each partition advances in the next commit.

use std::collections::{BTreeSet, HashMap};

use super::{
    partition_scan::{EventOrigin, EventRun, PartitionScan, RunKind},
    snapshot_start::{SnapshotStart, precedes},
};
use crate::cdc::{
    checkpoint::{LogCheckpoint, SourceSnapshot},
    event::EventMetadata,
    lsn::Lsn,
};

/// The delay after which an expected event is considered lost.
const OVERDUE_MS: i64 = 60_000;

/// The inputs from which a cut is chosen.
pub struct CutPlanner<'a> {
    pub partitions: &'a [PartitionScan],
    /// The checkpoint of each table's change log.
    pub logs: &'a [LogCheckpoint],
    /// True if cuts must end at transaction boundaries.
    pub follows_transactions: bool,
    /// Whether every table of the database is mirrored.
    pub has_every_table: bool,
    /// True if the mirror reads from brokers, so every partition is known and its end offset is current.
    pub is_live: bool,
    /// True with `--skip-gaps`.
    pub skips_gaps: bool,
    /// Whether Debezium has had nothing to send for a while.
    pub is_quiet: bool,
    /// The limit on buffered runs in each partition.
    pub max_runs: usize,
    pub now_ms: i64,
}

/// A consistent cut: the scanned events that go into one Iceberg commit.
#[derive(Default)]
pub struct Cut {
    /// The number of runs to take from each partition.
    pub taken: Vec<usize>,
    /// The snapshot that the cut loads.
    pub reload: Option<SnapshotLoad>,
    /// The last END event in the cut.
    pub last_end: Option<EventMetadata>,
    /// The first END event that could not be included, and the origins whose events it is waiting for.
    pub waiting: Option<(EventMetadata, Vec<EventOrigin>)>,
    /// The source time that the stream must pass before the tables are consistent, if the cut leaves them inconsistent.
    pub inconsistent_until_us: Option<i64>,
}

/// A snapshot that a cut loads.
pub struct SnapshotLoad {
    pub snapshot: SourceSnapshot,
    pub start: SnapshotStart,
    /// Maps the index of each loaded table to whether the snapshot replaces all of its rows.
    pub tables: HashMap<usize, bool>,
    /// The number of runs in each partition that precede the snapshot.
    pub runs_before_snapshot: Vec<usize>,
}

impl Cut {
    pub fn is_empty(&self) -> bool {
        self.reload.is_none() && self.taken.iter().all(|count| *count == 0)
    }
}

impl CutPlanner<'_> {
    /// Returns a cut of the changes before the next Debezium snapshot. If no change can be taken, the cut loads the
    /// first snapshot that is ready. The cut is empty if neither is possible.
    pub fn cut(&self) -> Cut {
        let snapshots = self.snapshots();
        let mut cut = Cut { taken: vec![0; self.partitions.len()], ..Cut::default() };
        self.extend(&mut cut, snapshots.first().map(|first| first.start));
        if !cut.is_empty() {
            return cut;
        }
        (0..snapshots.len()).find_map(|at| self.reload(&snapshots, at, &cut)).unwrap_or(cut)
    }

    pub fn partitions_of(&self, origin: EventOrigin) -> impl Iterator<Item = &PartitionScan> {
        self.partitions.iter().filter(move |partition| partition.origin == origin)
    }

    /// Returns true if Debezium is idle and everything that it sent has been committed.
    pub fn is_drained(&self) -> bool {
        self.is_quiet && self.partitions.iter().all(|partition| partition.runs.is_empty())
    }

    /// Returns true if the events that should accompany a record sent at `sent_ms` are considered lost. That requires
    /// brokers to read from, a delay of over `OVERDUE_MS`, and every partition to be scanned as far as possible.
    pub fn is_overdue(&self, sent_ms: i64) -> bool {
        self.is_live
            && self.now_ms.saturating_sub(sent_ms) > OVERDUE_MS
            && self.partitions.iter().all(|partition| partition.is_at_end || partition.is_full(self.max_runs))
    }

    /// Extends the cut as far as possible with the events that precede the `next` snapshot.
    pub fn extend(&self, cut: &mut Cut, next: Option<SnapshotStart>) {
        let reachable = |(partition, taken): (&PartitionScan, &usize)| {
            taken + partition.runs.range(taken..).take_while(|run| !run.blocks()).count()
        };
        let reaches: Vec<usize> = self.partitions.iter().zip(&cut.taken).map(reachable).collect();
        if self.follows_transactions {
            self.extend_by_transaction(cut, &reaches, next)
        } else {
            self.extend_without_transactions(cut, &reaches, next)
        }
    }

    /// Extends the cut regardless of transaction boundaries. `reaches` has the number of runs in each partition before
    /// its first blocking run.
    fn extend_without_transactions(&self, cut: &mut Cut, reaches: &[usize], next: Option<SnapshotStart>) {
        // No partition may pass a truncation or schema change that could still appear in another partition.
        let limit = |(partition, reachable): (&PartitionScan, &usize)| match partition.runs.get(*reachable) {
            Some(EventRun { kind: RunKind::Blocked(_), event, .. }) => {
                event.commit_floor().max(partition.start.commit_floor())
            }
            None if !partition.is_at_end => partition.last.commit_floor(),
            _ => Lsn::MAX,
        };
        let mut limits: Vec<(Lsn, usize)> = self.partitions.iter().zip(reaches).map(limit).zip(0..).collect();
        limits.sort();
        // Debezium sends a key change as a delete and a create. The create takes its unchanged values from the deleted
        // row, so both must go into one cut.
        let mut unpaired = BTreeSet::new();
        let logged_until = self.logs.iter().map(|log| log.high_position).max();
        for EventRun { event, .. } in
            self.partitions.iter().zip(reaches).flat_map(|(partition, reachable)| partition.runs.range(..reachable))
        {
            let is_awaited = event.is_key_change && !self.skips_gaps && !self.is_overdue(event.sent_ms);
            if is_awaited && logged_until < Some(event.position()) && !unpaired.remove(&event.position()) {
                unpaired.insert(event.position());
            }
        }
        for (at, partition) in self.partitions.iter().enumerate() {
            let limit = limits.iter().find(|(_, other)| *other != at).map_or(Lsn::MAX, |(limit, _)| *limit);
            let has_rows_behind =
                partition.runs.get(reaches[at]).is_some_and(|run| matches!(run.kind, RunKind::Rows(_)));
            let is_due = |EventRun { kind, event, .. }: &&EventRun| {
                matches!(kind, RunKind::Skippable)
                    || event.commit_floor() <= limit
                        && (has_rows_behind || precedes(event, next))
                        && unpaired.first().is_none_or(|first| event.position() < *first)
            };
            cut.taken[at] += partition.runs.range(cut.taken[at]..reaches[at]).take_while(is_due).count();
        }
    }
}
