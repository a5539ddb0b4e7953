//! Chooses how far each partition goes in the next commit, so that it ends where a transaction does.
//!
//! The end of a transaction says how many events each table had in it. Once all of them are in sight, it can be taken.

use std::collections::{HashMap, HashSet};

use super::{
    event::Mark,
    lane::{Counts, Lane, Origin, Run, What},
    marks::{Loaded, Logged},
};

/// A transaction whose events have not come this long after its end is reported.
const OVERDUE_MS: i64 = 60_000;

/// All that is known when a cut is chosen.
pub struct Sight<'a> {
    pub lanes: &'a [Lane],
    pub logs: &'a [Logged],
    pub follows_transactions: bool,
    /// With brokers, every partition is known, and its end is the present.
    pub is_live: bool,
    pub skips_gaps: bool,
    /// Whether Debezium has had nothing to send for a while.
    pub is_quiet: bool,
    /// For runs, in each lane.
    pub room: usize,
    pub now_ms: i64,
}

#[derive(Clone)]
pub struct Cut {
    /// How many runs of each lane.
    pub taken: Vec<usize>,
    pub reload: Option<Reload>,
    /// The last end of a transaction among them.
    pub through: Option<Mark>,
    /// The first end that could not be taken, and whose events it waits for.
    pub waiting: Option<(Mark, Vec<Origin>)>,
}

#[derive(Clone)]
pub struct Reload {
    pub snapshot: Loaded,
    pub is_of_database: bool,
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

impl Sight<'_> {
    pub fn cut(&self) -> Cut {
        let snapshots = self.snapshots();
        let mut cut = Cut { taken: vec![0; self.lanes.len()], reload: None, through: None, waiting: None };
        self.extend(&mut cut, snapshots.first().map_or(i64::MAX, |first| first.loaded.sent_ms));
        if !cut.is_empty() {
            return cut;
        }
        (0..snapshots.len()).find_map(|at| self.reload(&snapshots, at, &cut)).unwrap_or(cut)
    }

    pub fn lanes_of(&self, origin: Origin) -> impl Iterator<Item = &Lane> {
        self.lanes.iter().filter(move |lane| lane.origin == origin)
    }

    pub fn is_overdue(&self, end: &Mark) -> bool {
        self.is_live
            && self.now_ms - end.sent_ms > OVERDUE_MS
            && self.lanes.iter().all(|lane| lane.is_at_end || lane.is_full(self.room))
    }

    /// Adds all that can be taken of what was sent before the next snapshot.
    pub fn extend(&self, cut: &mut Cut, before_ms: i64) {
        let reach =
            |(lane, taken): (&Lane, &usize)| taken + lane.runs.range(taken..).take_while(|run| !run.blocks()).count();
        let reaches: Vec<usize> = self.lanes.iter().zip(&cut.taken).map(reach).collect();
        if self.follows_transactions {
            return self.extend_by_transaction(cut, &reaches, before_ms);
        }
        // No partition may get ahead of a truncation or a change of columns that another has yet to show.
        let limit = |(lane, reach): (&Lane, &usize)| match lane.runs.get(*reach) {
            Some(Run { what: What::Barred(_), mark, .. }) => mark.floor().max(lane.start.floor()),
            None if !lane.is_at_end => lane.last.floor(),
            _ => i64::MAX,
        };
        let limits: Vec<i64> = self.lanes.iter().zip(&reaches).map(limit).collect();
        for (at, lane) in self.lanes.iter().enumerate() {
            let limit =
                (0..limits.len()).filter(|other| *other != at).map(|other| limits[other]).min().unwrap_or(i64::MAX);
            let has_rows_behind = lane.runs.get(reaches[at]).is_some_and(|run| matches!(run.what, What::Rows(_)));
            let is_due = |run: &&Run| {
                matches!(run.what, What::Free)
                    || run.mark.floor() <= limit && (has_rows_behind || run.mark.sent_ms < before_ms)
            };
            cut.taken[at] += lane.runs.range(cut.taken[at]..reaches[at]).take_while(is_due).count();
        }
    }

    fn extend_by_transaction(&self, cut: &mut Cut, reaches: &[usize], before_ms: i64) {
        let (tally, ends) = (Tally::of(self, reaches), self.ends(reaches));
        // An earlier end may be yet to come in another partition of the transaction topic.
        let horizon = |own: usize| {
            let others =
                self.lanes.iter().enumerate().filter(|(at, lane)| *at != own && lane.origin == Origin::Transactions);
            let open = others.filter(|(at, lane)| {
                reaches[*at] < lane.runs.len() || lane.extent.is_current && !(self.is_live && lane.is_at_end)
            });
            open.map(|(at, lane)| tally.floors[at].max(lane.start.floor())).min().unwrap_or(i64::MAX)
        };
        let horizons: HashMap<usize, i64> = (0..self.lanes.len())
            .filter(|at| self.lanes[*at].origin == Origin::Transactions)
            .map(|at| (at, horizon(at)))
            .collect();
        let mut count = 0;
        for (at, end, counts) in
            ends.iter().take_while(|(at, end, _)| end.sent_ms <= before_ms && end.lsn <= horizons[at])
        {
            let lacking = counts.iter().filter(|(origin, count)| !self.has_all(&tally, cut, end, origin, *count));
            let lacking: Vec<Origin> = lacking.map(|(origin, _)| origin.clone()).collect();
            if !lacking.is_empty() {
                cut.waiting = Some((**end, lacking));
                break;
            }
            (cut.through, count) = (Some(**end), count + 1);
            cut.taken[*at] += self.lanes[*at]
                .runs
                .range(cut.taken[*at]..)
                .position(|run| run.mark.lsn == end.lsn && matches!(run.what, What::End(_)))
                .map_or(0, |at| at + 1);
        }
        let [ended, open] = [&ends[..count], &ends[count..]]
            .map(|ends| ends.iter().map(|(_, end, _)| end.txid).collect::<HashSet<_>>());
        let committed = self.lanes_of(Origin::Transactions).filter_map(|lane| lane.start.sieve.as_ref());
        let mut bound = committed
            .map(|sieve| (sieve.high.0, sieve.time_us))
            .chain(cut.through.map(|end| (end.lsn, end.time_us)))
            .max();
        // Events whose ends are lost could otherwise fill a lane, and hide those of the first end that is not.
        if let Some((end, lacking)) = cut.waiting.as_ref().filter(|_| count == 0)
            && self.lanes.iter().any(|lane| lacking.contains(&lane.origin) && lane.runs.len() >= self.room)
        {
            bound = Some((end.lsn, end.time_us));
        }
        let (lsn, time_us) = bound.unwrap_or_default();
        let is_due = |Run { what, mark, .. }: &&Run| match what {
            What::Free => true,
            What::End(_) => false,
            What::Incremental => mark.sent_ms <= before_ms && (mark.floor() <= lsn || self.is_quiet && open.is_empty()),
            _ if ended.contains(&mark.txid) => true,
            // Its end has passed: the table is new to the mirror, or that end was lost.
            _ => {
                !open.contains(&mark.txid)
                    && mark.sent_ms < before_ms
                    && mark.floor() < lsn
                    && (mark.last_commit.is_some() || mark.time_us < time_us + 1000)
            }
        };
        for (at, lane) in self.lanes.iter().enumerate() {
            cut.taken[at] += lane.runs.range(cut.taken[at]..reaches[at]).take_while(is_due).count();
        }
    }

    /// In the order of their commits, each with its lane.
    fn ends(&self, reaches: &[usize]) -> Vec<(usize, &Mark, &Counts)> {
        let runs = self
            .lanes
            .iter()
            .enumerate()
            .flat_map(|(at, lane)| lane.runs.range(..reaches[at]).map(move |run| (at, run)));
        let mut ends: Vec<_> = runs
            .filter_map(
                |(at, run)| if let What::End(counts) = &run.what { Some((at, &run.mark, counts)) } else { None },
            )
            .collect();
        ends.sort_by_key(|(_, end, _)| end.lsn);
        ends
    }

    fn has_all(&self, tally: &Tally, cut: &Cut, end: &Mark, origin: &Origin, count: u64) -> bool {
        if tally.counts.get(&(origin, end.txid)).is_some_and(|seen| *seen >= count) {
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
        let lanes = || self.lanes.iter().zip(&tally.floors).filter(|(lane, _)| lane.origin == *origin);
        let is_barred = |(lane, floor): (&Lane, &i64)| *floor < end.lsn && lane.is_full(self.room);
        // Some are lost, or the count is too high. The archive alone may lack a whole partition.
        let is_passed = (self.is_live || self.skips_gaps)
            && lanes().next().is_some()
            && lanes().all(|(lane, floor)| {
                *floor >= end.lsn || !lane.extent.is_current && lane.is_at_end && !lane.is_full(self.room)
            });
        is_passed || (self.skips_gaps || *origin == Origin::Messages) && self.is_overdue(end) && !lanes().any(is_barred)
    }
}

/// Of the runs that can be reached.
struct Tally<'a> {
    counts: HashMap<(&'a Origin, Option<i64>), u64>,
    /// For each lane, the last commit that it is known to have passed.
    floors: Vec<i64>,
}

impl<'a> Tally<'a> {
    fn of(sight: &Sight<'a>, reaches: &[usize]) -> Self {
        let (mut tally, mut truncations) = (Self { counts: HashMap::new(), floors: Vec::new() }, HashSet::new());
        for (lane, reach) in sight.lanes.iter().zip(reaches) {
            let mut floor = lane.start.floor();
            for Run { what, mark, count, .. } in lane.runs.range(..reach) {
                let count = match what {
                    What::Changes | What::Message(_) => *count,
                    What::Truncate => truncations.insert((&lane.origin, mark.lsn)).into(),
                    What::End(_) => 0,
                    _ => continue,
                };
                floor = floor.max(mark.floor());
                if count > 0 {
                    *tally.counts.entry((&lane.origin, mark.txid)).or_default() += count;
                }
            }
            tally.floors.push(floor);
        }
        tally
    }
}
