//! Extends a cut to a transaction boundary.
//!
//! A transaction's END event has the event count of each table. The transaction can be committed once all of those
//! events have been scanned.

use std::{
    collections::{HashMap, HashSet},
    ops::Range,
};

use super::{
    cut::{Cut, CutPlanner},
    partition_scan::{EventCounts, EventOrigin, EventRun, PartitionScan, RunKind},
    snapshot_start::{SnapshotStart, precedes},
};
use crate::cdc::{event::EventMetadata, lsn::Lsn};

/// A summary of the transactions in the runs that a cut can reach.
struct TransactionTally<'a> {
    seen: HashMap<(&'a EventOrigin, Option<i64>), SeenEvents>,
    /// The LSN of the last source commit that each partition is known to have passed.
    commit_floors: Vec<Lsn>,
    /// The END events in commit order, each with its partition's index and its event counts.
    ends: Vec<(usize, &'a EventMetadata, &'a EventCounts)>,
}

/// The scanned events of one transaction from one origin.
#[derive(Default)]
struct SeenEvents {
    count: u64,
    orders: Vec<Range<i64>>,
    has_repeats: bool,
}

impl CutPlanner<'_> {
    /// Extends the cut by each complete transaction, and stops at the first incomplete one. `reaches` has the number of
    /// runs in each partition before its first blocking run.
    pub fn extend_by_transaction(&self, cut: &mut Cut, reaches: &[usize], next: Option<SnapshotStart>) {
        let tally = TransactionTally::of(self, reaches);
        let dedups = self.partitions_of(EventOrigin::Transactions).map(|partition| &partition.start.dedup);
        let committed = dedups.map(|dedup| (dedup.high_position.last_commit, dedup.time_us)).max().unwrap_or_default();
        let horizon = self.horizon(&tally, reaches, committed.0);
        let mut count = 0;
        for (at, end, counts) in tally.ends.iter().take_while(|(_, end, _)| precedes(end, next)) {
            let lacking =
                counts.iter().filter(|(origin, count)| !self.has_all_events(&tally, cut, end, origin, *count));
            let mut lacking: Vec<EventOrigin> = lacking.map(|(origin, _)| origin.clone()).collect();
            lacking.extend((end.lsn > horizon).then_some(EventOrigin::Transactions));
            if !lacking.is_empty() {
                cut.waiting = Some((**end, lacking));
                break;
            }
            let is_this_end = |run: &EventRun| run.event.lsn == end.lsn && matches!(run.kind, RunKind::End(_));
            cut.taken[*at] +=
                self.partitions[*at].runs.range(cut.taken[*at]..).position(is_this_end).map_or(0, |at| at + 1);
            cut.last_end = Some(**end);
            count += 1;
        }
        let [ended, open] = [&tally.ends[..count], &tally.ends[count..]]
            .map(|ends| ends.iter().map(|(_, end, _)| end.txid).collect::<HashSet<_>>());
        // Events whose END is lost can fill a partition's buffer, so that the awaited transaction's events are never
        // scanned. In that case, take the events that precede the awaited transaction.
        let hidden = cut.waiting.as_ref().filter(|(_, lacking)| {
            count == 0
                && self
                    .partitions
                    .iter()
                    .any(|partition| lacking.contains(&partition.origin) && partition.runs.len() >= self.max_runs)
        });
        let last = hidden.map(|(end, _)| *end).or(cut.last_end);
        let (lsn, time_us) = last.map_or(committed, |end| committed.max((end.lsn, end.time_us)));
        let mut has_late = false;
        let mut is_due = |EventRun { kind, event, .. }: &&EventRun| match kind {
            RunKind::Skippable => true,
            RunKind::End(_) => false,
            RunKind::Incremental => {
                precedes(event, next) && (event.commit_floor() <= lsn || self.is_quiet && open.is_empty())
            }
            _ if ended.contains(&event.txid) => true,
            // Take events whose END should have come already: the table is newly mirrored, or the END was lost. The
            // margin of 1000 µs is needed because END events have times in milliseconds.
            _ => {
                let is_late = event.commit_floor() < lsn && event.time_us < time_us + 1000 && precedes(event, next);
                has_late |= is_late && !open.contains(&event.txid);
                is_late && !open.contains(&event.txid)
            }
        };
        for (at, partition) in self.partitions.iter().enumerate() {
            cut.taken[at] += partition.runs.range(cut.taken[at]..reaches[at]).take_while(&mut is_due).count();
        }
        if has_late && (hidden.is_some() || self.partitions.iter().any(|partition| !partition.is_at_end)) {
            cut.inconsistent_until_us = Some(time_us);
        }
    }

    /// Returns the LSN up to which every END event has been scanned. If the transaction topic has several partitions,
    /// an earlier END may still arrive.
    fn horizon(&self, tally: &TransactionTally, reaches: &[usize], committed: Lsn) -> Lsn {
        let transaction_partitions = || {
            self.partitions.iter().enumerate().filter(|(_, partition)| partition.origin == EventOrigin::Transactions)
        };
        if transaction_partitions().all(|(_, partition)| partition.extent.id.number == 0 && partition.extent.is_current)
        {
            return Lsn::MAX;
        }
        let unfinished = transaction_partitions().filter(|(at, partition)| {
            reaches[*at] < partition.runs.len() || !partition.is_at_end || partition.extent.is_current && !self.is_live
        });
        let ended: HashSet<_> = tally.ends.iter().map(|(_, end, _)| end.txid).collect();
        let is_lost = |event: &EventMetadata| {
            self.skips_gaps
                || event.order.is_none()
                || self.is_overdue(event.sent_ms)
                || transaction_partitions()
                    .any(|(_, partition)| partition.suspect_times.iter().any(|times| times.contains(&event.sent_ms)))
        };
        let changes = self
            .partitions
            .iter()
            .flat_map(|partition| &partition.runs)
            .filter(|run| matches!(run.kind, RunKind::Changes));
        let unended = changes
            .map(|run| &run.event)
            .filter(|event| event.commit_floor() >= committed && !ended.contains(&event.txid));
        let commit_floors = unended.filter(|event| !is_lost(event)).map(EventMetadata::commit_floor);
        unfinished.map(|(at, _)| tally.commit_floors[at]).chain(commit_floors).min().unwrap_or(Lsn::MAX)
    }

    /// Returns true if a transaction need not wait for more events from this origin.
    fn has_all_events(
        &self,
        tally: &TransactionTally,
        cut: &Cut,
        end: &EventMetadata,
        origin: &EventOrigin,
        count: u64,
    ) -> bool {
        let seen = tally.seen.get(&(origin, end.txid));
        if seen.is_some_and(|seen| seen.count >= count) {
            return true;
        }
        let mut may_lack =
            self.skips_gaps || *origin == EventOrigin::Messages || seen.is_some_and(|seen| seen.has_repeats);
        if let EventOrigin::Table(at) = origin {
            let log = &self.logs[*at];
            let loading =
                cut.reload.as_ref().filter(|reload| reload.tables.contains_key(at)).map(|reload| reload.snapshot);
            let snapshot = loading.or(log.snapshot);
            let is_interrupted = snapshot.is_some_and(|snapshot| snapshot.interrupts(end));
            // The change log already has the events, or a snapshot that supersedes them.
            if end.lsn <= log.high_position.last_commit
                || end.txid == log.txid && !is_interrupted
                || snapshot.is_some_and(|snapshot| snapshot.supersedes(end))
            {
                return true;
            }
            // The snapshot replaces the events before it, which are not counted, but those after it must be waited for.
            may_lack |= is_interrupted;
        }
        let partitions =
            || self.partitions.iter().zip(&tally.commit_floors).filter(|(partition, _)| partition.origin == *origin);
        let is_full = |partition: &PartitionScan| partition.is_full(self.max_runs);
        // Without brokers, a whole partition may be missing from the archive, so the known partitions prove nothing.
        let is_passed = (self.is_live || self.skips_gaps)
            && partitions().next().is_some()
            && partitions().all(|(partition, commit_floor)| {
                *commit_floor >= end.lsn || !partition.extent.is_current && partition.is_at_end && !is_full(partition)
            });
        let is_blocked = partitions().any(|(partition, commit_floor)| *commit_floor < end.lsn && is_full(partition));
        may_lack && (is_passed || self.is_overdue(end.sent_ms) && !is_blocked)
    }
}

impl<'a> TransactionTally<'a> {
    fn of(cut_planner: &CutPlanner<'a>, reaches: &[usize]) -> Self {
        let mut tally = Self { seen: HashMap::new(), commit_floors: Vec::new(), ends: Vec::new() };
        for (at, (partition, reachable)) in cut_planner.partitions.iter().zip(reaches).enumerate() {
            let mut commit_floor = partition.start.commit_floor();
            for run in partition.runs.range(..reachable) {
                match &run.kind {
                    RunKind::Changes | RunKind::Message(_) => {
                        let seen = tally.seen.entry((&partition.origin, run.event.txid)).or_default();
                        seen.count += run.count;
                        seen.has_repeats = seen.has_repeats || run.has_repeats;
                        seen.orders.extend_from_slice(&run.orders);
                    }
                    RunKind::End(counts) => tally.ends.push((at, &run.event, counts)),
                    _ => continue,
                }
                commit_floor = commit_floor.max(run.event.commit_floor());
            }
            tally.commit_floors.push(commit_floor);
        }
        for SeenEvents { count, orders, .. } in tally.seen.values_mut() {
            orders.sort_by_key(|range| range.start);
            orders.iter().fold(i64::MIN, |counted, range| {
                *count += range.end.max(counted).abs_diff(range.start.max(counted));
                range.end.max(counted)
            });
        }
        tally.ends.sort_by_key(|(_, end, _)| end.lsn);
        tally
    }
}
