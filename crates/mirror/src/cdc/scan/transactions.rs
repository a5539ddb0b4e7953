//! Ends a cut where a transaction does.
//!
//! The end of a transaction says how many events each table had in it. Once all of them are in sight, it can be taken.

use std::{
    collections::{HashMap, HashSet},
    ops::Range,
};

use super::{
    cut::{Cut, CutPlanner},
    partition_scan::{EventCounts, EventOrigin, EventRun, PartitionScan, RunKind},
};
use crate::cdc::{event::EventMetadata, lsn::Lsn};

/// Of the runs that can be reached.
struct Tally<'a> {
    seen: HashMap<(&'a EventOrigin, Option<i64>), Seen>,
    /// For each lane, the last commit that it is known to have passed.
    floors: Vec<Lsn>,
    /// In the order of their commits, each with its lane.
    ends: Vec<(usize, &'a EventMetadata, &'a EventCounts)>,
}

/// Of one transaction in one table.
#[derive(Default)]
struct Seen {
    count: u64,
    orders: Vec<Range<i64>>,
    has_repeats: bool,
}

impl CutPlanner<'_> {
    pub fn extend_by_transaction(&self, cut: &mut Cut, reaches: &[usize], before_ms: i64) {
        let tally = Tally::of(self, reaches);
        let dedups = self.partitions_of(EventOrigin::Transactions).map(|partition| &partition.start.dedup);
        let committed = dedups.map(|dedup| (dedup.high.last_commit, dedup.time_us)).max().unwrap_or_default();
        let horizon = self.horizon(&tally, reaches, committed.0);
        let mut count = 0;
        for (at, end, counts) in tally.ends.iter().take_while(|(_, end, _)| end.sent_ms <= before_ms) {
            let lacking = counts.iter().filter(|(origin, count)| !self.has_all(&tally, cut, end, origin, *count));
            let mut lacking: Vec<EventOrigin> = lacking.map(|(origin, _)| origin.clone()).collect();
            lacking.extend((end.lsn > horizon).then_some(EventOrigin::Transactions));
            if !lacking.is_empty() {
                cut.waiting = Some((**end, lacking));
                break;
            }
            let is_it = |run: &EventRun| run.event.lsn == end.lsn && matches!(run.kind, RunKind::End(_));
            cut.taken[*at] += self.partitions[*at].runs.range(cut.taken[*at]..).position(is_it).map_or(0, |at| at + 1);
            (cut.through, count) = (Some(**end), count + 1);
        }
        let [ended, open] = [&tally.ends[..count], &tally.ends[count..]]
            .map(|ends| ends.iter().map(|(_, end, _)| end.txid).collect::<HashSet<_>>());
        // Events whose ends are lost could otherwise fill a lane, and hide those of the first end that is not.
        let hidden = cut.waiting.as_ref().filter(|(_, lacking)| {
            count == 0
                && self
                    .partitions
                    .iter()
                    .any(|partition| lacking.contains(&partition.origin) && partition.runs.len() >= self.room)
        });
        let last = hidden.map(|(end, _)| *end).or(cut.through);
        let (lsn, time_us) = last.map_or(committed, |end| committed.max((end.lsn, end.time_us)));
        let mut has_late = false;
        let mut is_due = |EventRun { kind, event, .. }: &&EventRun| match kind {
            RunKind::Free => true,
            RunKind::End(_) => false,
            RunKind::Incremental => {
                event.sent_ms <= before_ms && (event.floor() <= lsn || self.is_quiet && open.is_empty())
            }
            _ if ended.contains(&event.txid) => true,
            // Its end has passed: the table is new to the mirror, or that end was lost. An end's time is in milliseconds.
            _ => {
                let is_late = event.floor() < lsn && event.time_us < time_us + 1000 && event.sent_ms < before_ms;
                has_late |= is_late && !open.contains(&event.txid);
                is_late && !open.contains(&event.txid)
            }
        };
        for (at, partition) in self.partitions.iter().enumerate() {
            cut.taken[at] += partition.runs.range(cut.taken[at]..reaches[at]).take_while(&mut is_due).count();
        }
        if has_late && (hidden.is_some() || self.partitions.iter().any(|partition| !partition.is_at_end)) {
            cut.uneven_until_us = Some(time_us);
        }
    }

    /// The LSN up to which every end is in sight. In a transaction topic of several partitions, one may be yet to come.
    fn horizon(&self, tally: &Tally, reaches: &[usize], committed: Lsn) -> Lsn {
        let own = || {
            self.partitions.iter().enumerate().filter(|(_, partition)| partition.origin == EventOrigin::Transactions)
        };
        if own().all(|(_, partition)| partition.extent.id.number == 0 && partition.extent.is_current) {
            return Lsn::MAX;
        }
        let unfinished = own().filter(|(at, partition)| {
            reaches[*at] < partition.runs.len() || !partition.is_at_end || partition.extent.is_current && !self.is_live
        });
        let ended: HashSet<_> = tally.ends.iter().map(|(_, end, _)| end.txid).collect();
        let is_lost = |event: &EventMetadata| {
            self.skips_gaps
                || event.order.is_none()
                || self.is_overdue(event.sent_ms)
                || own().any(|(_, partition)| partition.doubts.iter().any(|times| times.contains(&event.sent_ms)))
        };
        let changes = self
            .partitions
            .iter()
            .flat_map(|partition| &partition.runs)
            .filter(|run| matches!(run.kind, RunKind::Changes));
        let unended =
            changes.map(|run| &run.event).filter(|event| event.floor() >= committed && !ended.contains(&event.txid));
        let floors = unended.filter(|event| !is_lost(event)).map(EventMetadata::floor);
        unfinished.map(|(at, _)| tally.floors[at]).chain(floors).min().unwrap_or(Lsn::MAX)
    }

    fn has_all(&self, tally: &Tally, cut: &Cut, end: &EventMetadata, origin: &EventOrigin, count: u64) -> bool {
        let seen = tally.seen.get(&(origin, end.txid));
        if seen.is_some_and(|seen| seen.count >= count) {
            return true;
        }
        if let EventOrigin::Table(at) = origin {
            let log = &self.logs[*at];
            let loading =
                cut.reload.as_ref().filter(|reload| reload.tables.contains_key(at)).map(|reload| reload.snapshot);
            // The log has them already, or a snapshot that stands for them.
            if end.lsn <= log.high.last_commit
                || end.txid == log.txid
                || loading.or(log.snapshot).is_some_and(|loaded| loaded.supersedes(end))
            {
                return true;
            }
        }
        let may_lack = self.skips_gaps || *origin == EventOrigin::Messages || seen.is_some_and(|seen| seen.has_repeats);
        let partitions =
            || self.partitions.iter().zip(&tally.floors).filter(|(partition, _)| partition.origin == *origin);
        let is_full = |partition: &PartitionScan| partition.is_full(self.room);
        // The archive alone may lack a whole partition.
        let is_passed = (self.is_live || self.skips_gaps)
            && partitions().next().is_some()
            && partitions().all(|(partition, floor)| {
                *floor >= end.lsn || !partition.extent.is_current && partition.is_at_end && !is_full(partition)
            });
        let is_blocked = partitions().any(|(partition, floor)| *floor < end.lsn && is_full(partition));
        may_lack && (is_passed || self.is_overdue(end.sent_ms) && !is_blocked)
    }
}

impl<'a> Tally<'a> {
    fn of(cut_planner: &CutPlanner<'a>, reaches: &[usize]) -> Self {
        let mut tally = Self { seen: HashMap::new(), floors: Vec::new(), ends: Vec::new() };
        for (at, (partition, reach)) in cut_planner.partitions.iter().zip(reaches).enumerate() {
            let mut floor = partition.start.floor();
            for run in partition.runs.range(..reach) {
                match &run.kind {
                    RunKind::Changes | RunKind::Message(_) => {
                        let seen = tally.seen.entry((&partition.origin, run.event.txid)).or_default();
                        (seen.count, seen.has_repeats) = (seen.count + run.count, seen.has_repeats || run.has_repeats);
                        seen.orders.extend_from_slice(&run.orders);
                    }
                    RunKind::End(counts) => tally.ends.push((at, &run.event, counts)),
                    _ => continue,
                }
                floor = floor.max(run.event.floor());
            }
            tally.floors.push(floor);
        }
        for Seen { count, orders, .. } in tally.seen.values_mut() {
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
