//! Chooses how far each partition goes in the next commit.

use std::collections::{BTreeSet, HashMap};

use super::partition_scan::{EventOrigin, EventRun, PartitionScan, RunKind};
use crate::cdc::{
    checkpoint::{LogCheckpoint, SourceSnapshot},
    event::EventMetadata,
    lsn::Lsn,
};

/// What has not come this long after it was due is taken to be lost.
const OVERDUE_MS: i64 = 60_000;

/// All that is known when a cut is chosen.
pub struct CutPlanner<'a> {
    pub partitions: &'a [PartitionScan],
    pub logs: &'a [LogCheckpoint],
    pub follows_transactions: bool,
    /// Whether every table of the database is mirrored.
    pub has_every_table: bool,
    /// With brokers, every partition is known, and its end is the present.
    pub is_live: bool,
    pub skips_gaps: bool,
    /// Whether Debezium has had nothing to send for a while.
    pub is_quiet: bool,
    /// For runs, in each lane.
    pub room: usize,
    pub now_ms: i64,
}

#[derive(Default)]
pub struct Cut {
    /// How many runs of each lane.
    pub taken: Vec<usize>,
    pub reload: Option<SnapshotLoad>,
    /// The last end of a transaction among them.
    pub through: Option<EventMetadata>,
    /// The first end that could not be taken, and whose events it waits for.
    pub waiting: Option<(EventMetadata, Vec<EventOrigin>)>,
    /// If it leaves the tables at different points: the time that the stream has to pass before they are even.
    pub uneven_until_us: Option<i64>,
}

pub struct SnapshotLoad {
    pub snapshot: SourceSnapshot,
    /// With whether the snapshot takes the place of all its rows.
    pub tables: HashMap<usize, bool>,
    /// For each lane, how many of its runs came before the snapshot.
    pub splits: Vec<usize>,
}

impl Cut {
    pub fn is_empty(&self) -> bool {
        self.reload.is_none() && self.taken.iter().all(|count| *count == 0)
    }
}

impl CutPlanner<'_> {
    pub fn cut(&self) -> Cut {
        let snapshots = self.snapshots();
        let mut cut = Cut { taken: vec![0; self.partitions.len()], ..Cut::default() };
        self.extend(&mut cut, snapshots.first().map_or(i64::MAX, |first| first.loaded.sent_ms));
        if !cut.is_empty() {
            return cut;
        }
        (0..snapshots.len()).find_map(|at| self.reload(&snapshots, at, &cut)).unwrap_or(cut)
    }

    pub fn partitions_of(&self, origin: EventOrigin) -> impl Iterator<Item = &PartitionScan> {
        self.partitions.iter().filter(move |partition| partition.origin == origin)
    }

    /// Whether Debezium has nothing more to send, and all that it has sent is taken.
    pub fn is_drained(&self) -> bool {
        self.is_quiet && self.partitions.iter().all(|partition| partition.runs.is_empty())
    }

    /// Of what should have come with a record that was sent at this time.
    pub fn is_overdue(&self, sent_ms: i64) -> bool {
        self.is_live
            && self.now_ms.saturating_sub(sent_ms) > OVERDUE_MS
            && self.partitions.iter().all(|partition| partition.is_at_end || partition.is_full(self.room))
    }

    /// Adds all that can be taken of what was sent before the next snapshot.
    pub fn extend(&self, cut: &mut Cut, before_ms: i64) {
        let reach = |(partition, taken): (&PartitionScan, &usize)| {
            taken + partition.runs.range(taken..).take_while(|run| !run.blocks()).count()
        };
        let reaches: Vec<usize> = self.partitions.iter().zip(&cut.taken).map(reach).collect();
        if self.follows_transactions {
            self.extend_by_transaction(cut, &reaches, before_ms)
        } else {
            self.extend_alone(cut, &reaches, before_ms)
        }
    }

    fn extend_alone(&self, cut: &mut Cut, reaches: &[usize], before_ms: i64) {
        // No partition may get ahead of a truncation or a change of columns that another has yet to show.
        let limit = |(partition, reach): (&PartitionScan, &usize)| match partition.runs.get(*reach) {
            Some(EventRun { kind: RunKind::Blocked(_), event, .. }) => event.floor().max(partition.start.floor()),
            None if !partition.is_at_end => partition.last.floor(),
            _ => Lsn::MAX,
        };
        let limits: Vec<Lsn> = self.partitions.iter().zip(reaches).map(limit).collect();
        // The new half of a key change takes its unchanged values from the old, so they go in together.
        let mut lone = BTreeSet::new();
        for EventRun { event, .. } in
            self.partitions.iter().zip(reaches).flat_map(|(partition, reach)| partition.runs.range(..reach))
        {
            let is_awaited = event.is_half && !self.skips_gaps && !self.is_overdue(event.sent_ms);
            if is_awaited && self.logs.iter().all(|log| log.high < event.position()) && !lone.remove(&event.position())
            {
                lone.insert(event.position());
            }
        }
        for (at, partition) in self.partitions.iter().enumerate() {
            let limit =
                (0..limits.len()).filter(|other| *other != at).map(|other| limits[other]).min().unwrap_or(Lsn::MAX);
            let has_rows_behind =
                partition.runs.get(reaches[at]).is_some_and(|run| matches!(run.kind, RunKind::Rows(_)));
            let is_due = |EventRun { kind, event, .. }: &&EventRun| {
                matches!(kind, RunKind::Free)
                    || event.floor() <= limit
                        && (has_rows_behind || event.sent_ms < before_ms)
                        && lone.first().is_none_or(|first| event.position() < *first)
            };
            cut.taken[at] += partition.runs.range(cut.taken[at]..reaches[at]).take_while(is_due).count();
        }
    }
}
