//! Decides when a Debezium snapshot is complete and can replace the rows of its tables.
//!
//! A snapshot has no event counts and no END event. The only evidence is the markers on some of its rows, and the
//! timestamps of its records.

use std::collections::{BTreeMap, HashMap};

use super::{
    cut::{Cut, CutPlanner, SnapshotLoad},
    partition_scan::{EventOrigin, EventRun, PartitionScan, RunKind},
    snapshot_start::SnapshotStart,
};
use crate::cdc::{
    checkpoint::SourceSnapshot,
    event::{EventMetadata, Op, SnapshotEdge},
};

/// A snapshot whose rows have been scanned but not loaded.
pub struct ScannedSnapshot {
    pub loaded: SourceSnapshot,
    pub start: SnapshotStart,
    pub last_sent_ms: i64,
    /// The markers and the row count of each table, by table index.
    tables: BTreeMap<usize, (Vec<SnapshotEdge>, u64)>,
}

impl ScannedSnapshot {
    /// Returns true for a snapshot of the whole database, and false for one that was requested for some tables.
    pub fn covers_database(&self) -> bool {
        !self.loaded.is_ahead_of_stream
    }

    fn lacks_start_of(&self, table: usize) -> bool {
        let is_start = |edge: &SnapshotEdge| matches!(edge, SnapshotEdge::First | SnapshotEdge::FirstOfTable);
        self.tables.get(&table).is_some_and(|(edges, rows)| *rows > 1 && !edges.iter().any(is_start))
    }

    fn has_last(&self) -> bool {
        self.tables.values().any(|(edges, _)| edges.contains(&SnapshotEdge::Last))
    }

    fn has_end_of(&self, table: usize) -> bool {
        self.tables.get(&table).is_some_and(|(edges, rows)| {
            edges.contains(&SnapshotEdge::Last)
                || edges.contains(&SnapshotEdge::LastOfTable)
                || *rows == 1 && edges[..] == [SnapshotEdge::First]
        })
    }

    fn contains_run(&self, run: &EventRun) -> bool {
        matches!(run.kind, RunKind::Rows(_)) && self.loaded.contains(&run.event)
    }

    /// Returns the number of the partition's runs that precede the snapshot.
    fn split(&self, partition: &PartitionScan) -> usize {
        let is_earlier = |run: &&EventRun| match run.kind {
            // Only the timestamp of an unreadable record is known.
            RunKind::Blocked(_) => run.event.sent_ms < self.loaded.sent_ms,
            _ => self.start.is_after(&run.event),
        };
        let first_rows = partition.runs.iter().position(|run| self.contains_run(run));
        first_rows.unwrap_or_else(|| partition.runs.iter().take_while(is_earlier).count())
    }
}

impl CutPlanner<'_> {
    /// Returns the scanned snapshots that some table has not loaded yet, earliest first.
    pub fn snapshots(&self) -> Vec<ScannedSnapshot> {
        let mut snapshots: Vec<ScannedSnapshot> = Vec::new();
        for (partition, run) in
            self.partitions.iter().flat_map(|partition| partition.runs.iter().map(move |run| (partition, run)))
        {
            let (EventOrigin::Table(table), RunKind::Rows(edges)) = (&partition.origin, &run.kind) else { continue };
            let at = snapshots.iter().position(|known| known.contains_run(run)).unwrap_or_else(|| {
                // A snapshot that starts the stream covers the whole database. Any other was requested for some tables.
                let is_ahead_of_stream = run.event.last_commit.is_some() || self.has_streamed(run.event.txid);
                snapshots.push(ScannedSnapshot {
                    loaded: SourceSnapshot::of(&run.event, is_ahead_of_stream),
                    start: SnapshotStart(run.event),
                    last_sent_ms: 0,
                    tables: BTreeMap::new(),
                });
                snapshots.len() - 1
            });
            let snapshot = &mut snapshots[at];
            if run.event.sent_ms < snapshot.loaded.sent_ms {
                snapshot.loaded.sent_ms = run.event.sent_ms;
                snapshot.start = SnapshotStart(run.event);
            }
            snapshot.last_sent_ms = snapshot.last_sent_ms.max(run.last_sent_ms);
            let (known, rows) = snapshot.tables.entry(*table).or_default();
            known.extend(edges);
            *rows += run.count;
        }
        snapshots.sort_by_key(|snapshot| snapshot.loaded.sent_ms);
        // Correct the order where the timestamps are equal or wrong. The comparison is no total order, so no library
        // sort can do this.
        for unsorted in 1..snapshots.len() {
            let row = snapshots[unsorted].start.0;
            let later = snapshots[..unsorted].iter().rev().take_while(|other| other.start.is_after(&row)).count();
            snapshots[unsorted - later..=unsorted].rotate_right(1);
        }
        snapshots
    }

    /// Returns true if the stream has reached this transaction. A requested snapshot carries the ID of the stream's
    /// current transaction, even if that is the first one.
    fn has_streamed(&self, txid: Option<i64>) -> bool {
        let is_streamed =
            |run: &EventRun| matches!(run.kind, RunKind::End(_) | RunKind::Changes) && run.event.txid == txid;
        self.partitions.iter().any(|partition| {
            let taken = partition.start.dedup.txid;
            txid.is_some()
                && ([partition.last_begun_txid, taken].contains(&txid) || partition.runs.iter().any(is_streamed))
        })
    }

    /// Returns the cut that loads `snapshots[at]`, or `None` if it cannot be loaded yet. `empty_cut` is the cut that
    /// was possible without a snapshot.
    pub fn reload(&self, snapshots: &[ScannedSnapshot], at: usize, empty_cut: &Cut) -> Option<Cut> {
        let snapshot = &snapshots[at];
        let next = snapshots.get(at + 1);
        let tables = self.tables_to_load(snapshot, next)?;
        if !snapshot.covers_database() && !self.is_next_to_load(snapshot, &snapshots[..at], empty_cut) {
            return None;
        }
        let is_loaded = |partition: &PartitionScan| matches!(partition.origin, EventOrigin::Table(table) if tables.contains_key(&table));
        let runs_before_snapshot: Vec<usize> = self
            .partitions
            .iter()
            .map(|partition| if is_loaded(partition) { snapshot.split(partition) } else { 0 })
            .collect();
        let taken = self.partitions.iter().zip(&runs_before_snapshot).map(|(partition, split)| {
            let ahead = partition.runs.range(split..).take_while(|run| !run.blocks() || snapshot.contains_run(run));
            split + ahead.enumerate().filter(|(_, run)| snapshot.contains_run(run)).last().map_or(0, |(at, _)| at + 1)
        });
        let taken = taken.collect();
        let reload = SnapshotLoad { snapshot: snapshot.loaded, start: snapshot.start, tables, runs_before_snapshot };
        let mut cut = Cut { taken, reload: Some(reload), ..Cut::default() };
        if snapshot.covers_database() {
            return Some(cut);
        }
        // The snapshot includes changes that the stream has not reached, so extend the cut with the transactions that
        // make those changes.
        self.extend(&mut cut, next.map(|next| next.start));
        let partitions = || self.partitions.iter().zip(&cut.taken);
        let streamed = partitions().filter_map(|(partition, taken)| {
            partition.runs.range(..taken).rfind(|run| matches!(run.kind, RunKind::End(_) | RunKind::Changes))
        });
        let has_caught_up = streamed.into_iter().any(|run| run.event.time_us > snapshot.loaded.read_until_us())
            || self.is_quiet && partitions().all(|(partition, taken)| partition.runs.len() == *taken);
        let cannot_scan_further =
            next.is_some() || self.partitions.iter().any(|partition| partition.is_full(self.max_runs));
        cut.inconsistent_until_us =
            cut.inconsistent_until_us.max((!has_caught_up).then(|| snapshot.loaded.read_until_us()));
        (has_caught_up || cannot_scan_further).then_some(cut)
    }

    /// Returns the indexes of the tables to load, each mapped to true if the snapshot replaces all of the table's rows.
    /// Returns `None` if the snapshot is unfinished or unusable.
    fn tables_to_load(
        &self,
        snapshot: &ScannedSnapshot,
        next: Option<&ScannedSnapshot>,
    ) -> Option<HashMap<usize, bool>> {
        let first_ms = snapshot.loaded.sent_ms;
        let last_ms = snapshot.last_sent_ms;
        let of_tables = || self.partitions.iter().filter(|partition| matches!(partition.origin, EventOrigin::Table(_)));
        let is_scanned_past = |partition: &PartitionScan| partition.is_at_end || partition.last.sent_ms > last_ms;
        let may_lack_rows = |partition: &PartitionScan| {
            let EventOrigin::Table(table) = partition.origin else { return false };
            let before = snapshot.split(partition).checked_sub(1).and_then(|at| partition.runs.get(at));
            let overlaps =
                partition.suspect_times.iter().any(|times| *times.start() <= last_ms && *times.end() >= first_ms);
            overlaps && (snapshot.covers_database() || snapshot.tables.contains_key(&table))
                || snapshot.lacks_start_of(table) && before.is_some_and(|run| matches!(run.kind, RunKind::Blocked(_)))
        };
        if !of_tables().all(is_scanned_past) || of_tables().any(may_lack_rows) {
            return None;
        }
        let has_ends = snapshot.tables.keys().all(|table| snapshot.has_end_of(*table));
        let is_between = |run: &EventRun| {
            matches!(run.kind, RunKind::End(_) | RunKind::Changes)
                && (last_ms..next.map_or(0, |next| next.loaded.sent_ms)).contains(&run.event.sent_ms)
        };
        let was_restarted = next.is_some_and(|next| next.covers_database())
            && !snapshot.has_last()
            && !self.partitions.iter().any(|partition| partition.runs.iter().any(is_between));
        let has_moved_on = self.partitions.iter().any(|partition| partition.streamed_ms > last_ms);
        let is_over = snapshot.has_last() || has_moved_on || !self.follows_transactions && has_ends;
        // The row that marks the snapshot's end may be in a topic that is not mirrored. In that case it is enough that
        // each table has ended and Debezium is idle.
        if was_restarted || !(is_over || has_ends && self.is_quiet && !self.has_every_table) {
            return None;
        }
        let mut tables = HashMap::new();
        for (table, log) in self.logs.iter().enumerate() {
            let partitions = || self.partitions_of(EventOrigin::Table(table));
            let is_behind = snapshot.start.is_after(&self.last_logged(table));
            if snapshot.tables.contains_key(&table) {
                let has_passed = |partition: &PartitionScan| {
                    partition.streamed_ms > last_ms
                        || partition.is_at_end && (self.is_live || !partition.extent.is_current)
                };
                if !(snapshot.has_end_of(table) || has_moved_on && partitions().all(has_passed)) {
                    return None;
                }
                tables.insert(table, snapshot.has_end_of(table) && is_behind);
            } else if snapshot.covers_database()
                && is_behind
                && log.snapshot.is_none_or(|previous| {
                    previous.sent_ms < first_ms
                        && (previous.lsn, previous.txid) != (snapshot.loaded.lsn, snapshot.loaded.txid)
                })
            {
                // A table without snapshot rows may be empty, or its rows may not be archived yet.
                let is_known = self.is_live
                    || self.skips_gaps
                    || partitions().all(|partition| partition.last.sent_ms > last_ms || !partition.extent.is_current);
                let loses_rows = !log.is_empty() || partitions().any(|partition| snapshot.split(partition) > 0);
                if loses_rows && !(is_over && is_known && self.knows_transactions_until(first_ms)) {
                    return None;
                }
                tables.insert(table, true);
            }
        }
        Some(tables)
    }

    /// Describes the last streamed change in a table's change log.
    fn last_logged(&self, table: usize) -> EventMetadata {
        let log = &self.logs[table];
        let times = self.partitions_of(EventOrigin::Table(table)).map(|partition| partition.start.dedup.time_us);
        EventMetadata {
            op: Op::Update,
            last_commit: Some(log.high_position.last_commit),
            lsn: log.high_position.lsn,
            txid: log.txid,
            time_us: times.max().unwrap_or_default(),
            sent_ms: log.sent_ms,
            ..EventMetadata::default()
        }
    }

    /// Returns true if the transaction topic is scanned up to `sent_ms`, or as far as it can be.
    fn knows_transactions_until(&self, sent_ms: i64) -> bool {
        self.partitions_of(EventOrigin::Transactions).all(|partition| {
            partition.streamed_ms >= sent_ms
                || partition.is_full(self.max_runs)
                || partition.is_at_end && (self.is_live || !partition.extent.is_current)
        })
    }

    /// Returns true if a requested snapshot can be loaded now.
    ///
    /// An origin is an obstacle if, before this snapshot, it has a blocked record, lacks events of a transaction, or
    /// has another snapshot that is not loaded. There must be no obstacle, or the snapshot must include a table that is
    /// one.
    fn is_next_to_load(&self, snapshot: &ScannedSnapshot, earlier: &[ScannedSnapshot], empty_cut: &Cut) -> bool {
        let is_blocked = |partition: &&PartitionScan| {
            partition.runs.range(..snapshot.split(partition)).any(|run| matches!(run.kind, RunKind::Blocked(_)))
        };
        let waiting = empty_cut.waiting.iter().filter(|(end, _)| snapshot.start.is_after(end));
        let obstacles: Vec<EventOrigin> =
            (self.partitions.iter().filter(is_blocked).map(|partition| partition.origin.clone()))
                .chain(waiting.flat_map(|(_, lacking)| lacking.clone()))
                .chain(earlier.iter().flat_map(|earlier| earlier.tables.keys().map(|table| EventOrigin::Table(*table))))
                .collect();
        obstacles.is_empty() || snapshot.tables.keys().any(|table| obstacles.contains(&EventOrigin::Table(*table)))
    }
}
