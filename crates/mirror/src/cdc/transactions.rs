//! Ends a cut where a transaction does.
//!
//! The end of a transaction says how many events each table had in it. Once all of them are in sight, it can be taken.

use std::{
    collections::{HashMap, HashSet},
    ops::Range,
};

use super::{
    cut::{Cut, Sight},
    event::Mark,
    lane::{Counts, Lane, Origin, Run, What},
};

/// Of the runs that can be reached.
struct Tally<'a> {
    seen: HashMap<(&'a Origin, Option<i64>), Seen>,
    /// For each lane, the last commit that it is known to have passed.
    floors: Vec<i64>,
    /// In the order of their commits, each with its lane.
    ends: Vec<(usize, &'a Mark, &'a Counts)>,
}

/// Of one transaction in one table.
#[derive(Default)]
struct Seen {
    count: u64,
    orders: Vec<Range<i64>>,
    has_repeats: bool,
}

impl Sight<'_> {
    pub fn extend_by_transaction(&self, cut: &mut Cut, reaches: &[usize], before_ms: i64) {
        let tally = Tally::of(self, reaches);
        let sieves = self.lanes_of(Origin::Transactions).filter_map(|lane| lane.start.sieve.as_ref());
        let committed = sieves.map(|sieve| (sieve.high.0, sieve.time_us)).max().unwrap_or_default();
        let horizon = self.horizon(&tally, reaches, committed.0);
        let mut count = 0;
        for (at, end, counts) in tally.ends.iter().take_while(|(_, end, _)| end.sent_ms <= before_ms) {
            let lacking = counts.iter().filter(|(origin, count)| !self.has_all(&tally, cut, end, origin, *count));
            let mut lacking: Vec<Origin> = lacking.map(|(origin, _)| origin.clone()).collect();
            lacking.extend((end.lsn > horizon).then_some(Origin::Transactions));
            if !lacking.is_empty() {
                cut.waiting = Some((**end, lacking));
                break;
            }
            let is_it = |run: &Run| run.mark.lsn == end.lsn && matches!(run.what, What::End(_));
            cut.taken[*at] += self.lanes[*at].runs.range(cut.taken[*at]..).position(is_it).map_or(0, |at| at + 1);
            (cut.through, count) = (Some(**end), count + 1);
        }
        let [ended, open] = [&tally.ends[..count], &tally.ends[count..]]
            .map(|ends| ends.iter().map(|(_, end, _)| end.txid).collect::<HashSet<_>>());
        // Events whose ends are lost could otherwise fill a lane, and hide those of the first end that is not.
        let hidden = cut.waiting.as_ref().filter(|(_, lacking)| {
            count == 0 && self.lanes.iter().any(|lane| lacking.contains(&lane.origin) && lane.runs.len() >= self.room)
        });
        let last = hidden.map(|(end, _)| *end).or(cut.through);
        let (lsn, time_us) = last.map_or(committed, |end| committed.max((end.lsn, end.time_us)));
        let mut has_late = false;
        let mut is_due = |Run { what, mark, .. }: &&Run| match what {
            What::Free => true,
            What::End(_) => false,
            What::Incremental => mark.sent_ms <= before_ms && (mark.floor() <= lsn || self.is_quiet && open.is_empty()),
            _ if ended.contains(&mark.txid) => true,
            // Its end has passed: the table is new to the mirror, or that end was lost. An end's time is in milliseconds.
            _ => {
                let is_late = mark.floor() < lsn && mark.time_us < time_us + 1000 && mark.sent_ms < before_ms;
                has_late |= is_late && !open.contains(&mark.txid);
                is_late && !open.contains(&mark.txid)
            }
        };
        for (at, lane) in self.lanes.iter().enumerate() {
            cut.taken[at] += lane.runs.range(cut.taken[at]..reaches[at]).take_while(&mut is_due).count();
        }
        if has_late && (hidden.is_some() || self.lanes.iter().any(|lane| !lane.is_at_end)) {
            cut.uneven_until_us = Some(time_us);
        }
    }

    /// The LSN up to which every end is in sight. In a transaction topic of several partitions, one may be yet to come.
    fn horizon(&self, tally: &Tally, reaches: &[usize], committed: i64) -> i64 {
        let own = || self.lanes.iter().enumerate().filter(|(_, lane)| lane.origin == Origin::Transactions);
        if own().all(|(_, lane)| lane.extent.id.number == 0 && lane.extent.is_current) {
            return i64::MAX;
        }
        let unfinished = own().filter(|(at, lane)| {
            reaches[*at] < lane.runs.len() || !lane.is_at_end || lane.extent.is_current && !self.is_live
        });
        let ended: HashSet<_> = tally.ends.iter().map(|(_, end, _)| end.txid).collect();
        let is_lost = |mark: &Mark| {
            self.skips_gaps
                || mark.order.is_none()
                || self.is_overdue(mark.sent_ms)
                || own().any(|(_, lane)| lane.doubts.iter().any(|times| times.contains(&mark.sent_ms)))
        };
        let changes = self.lanes.iter().flat_map(|lane| &lane.runs).filter(|run| matches!(run.what, What::Changes));
        let unended =
            changes.map(|run| &run.mark).filter(|mark| mark.floor() >= committed && !ended.contains(&mark.txid));
        let floors = unended.filter(|mark| !is_lost(mark)).map(Mark::floor);
        unfinished.map(|(at, _)| tally.floors[at]).chain(floors).min().unwrap_or(i64::MAX)
    }

    fn has_all(&self, tally: &Tally, cut: &Cut, end: &Mark, origin: &Origin, count: u64) -> bool {
        let seen = tally.seen.get(&(origin, end.txid));
        if seen.is_some_and(|seen| seen.count >= count) {
            return true;
        }
        if let Origin::Table(at) = origin {
            let log = &self.logs[*at];
            let loading =
                cut.reload.as_ref().filter(|reload| reload.tables.contains_key(at)).map(|reload| reload.snapshot);
            // The log has them already, or a snapshot that stands for them.
            if end.lsn <= log.high.0
                || end.txid == log.txid
                || loading.or(log.snapshot).is_some_and(|loaded| loaded.supersedes(end))
            {
                return true;
            }
        }
        let may_lack = self.skips_gaps || *origin == Origin::Messages || seen.is_some_and(|seen| seen.has_repeats);
        let lanes = || self.lanes.iter().zip(&tally.floors).filter(|(lane, _)| lane.origin == *origin);
        let is_full = |lane: &Lane| lane.is_full(self.room);
        // The archive alone may lack a whole partition.
        let is_passed = (self.is_live || self.skips_gaps)
            && lanes().next().is_some()
            && lanes()
                .all(|(lane, floor)| *floor >= end.lsn || !lane.extent.is_current && lane.is_at_end && !is_full(lane));
        let is_barred = lanes().any(|(lane, floor)| *floor < end.lsn && is_full(lane));
        may_lack && (is_passed || self.is_overdue(end.sent_ms) && !is_barred)
    }
}

impl<'a> Tally<'a> {
    fn of(sight: &Sight<'a>, reaches: &[usize]) -> Self {
        let mut tally = Self { seen: HashMap::new(), floors: Vec::new(), ends: Vec::new() };
        for (at, (lane, reach)) in sight.lanes.iter().zip(reaches).enumerate() {
            let mut floor = lane.start.floor();
            for run in lane.runs.range(..reach) {
                match &run.what {
                    What::Changes | What::Message(_) => {
                        let seen = tally.seen.entry((&lane.origin, run.mark.txid)).or_default();
                        (seen.count, seen.has_repeats) = (seen.count + run.count, seen.has_repeats || run.has_repeats);
                        seen.orders.extend_from_slice(&run.orders);
                    }
                    What::End(counts) => tally.ends.push((at, &run.mark, counts)),
                    _ => continue,
                }
                floor = floor.max(run.mark.floor());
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
