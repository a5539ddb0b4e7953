//! Finds where one of Debezium's snapshots is whole, and can take the place of its tables' rows.
//!
//! A snapshot has no counts and no end in the transaction topic: only marks on some rows, and the times of its records.

use std::collections::{BTreeMap, HashMap};

use super::{
    cut::{Cut, Reload, Sight},
    event::Edge,
    lane::{Lane, Origin, Run, What},
    marks::Loaded,
};

pub struct Snapshot {
    pub loaded: Loaded,
    pub last_sent_ms: i64,
    /// Each table's edges, and its rows.
    tables: BTreeMap<usize, (Vec<Edge>, u64)>,
}

impl Snapshot {
    pub fn is_of_database(&self) -> bool {
        !self.loaded.is_ahead
    }

    fn lacks_start_of(&self, table: usize) -> bool {
        let is_start = |edge: &Edge| matches!(edge, Edge::First | Edge::FirstOfTable);
        self.tables.get(&table).is_some_and(|(edges, rows)| *rows > 1 && !edges.iter().any(is_start))
    }

    fn has_last(&self) -> bool {
        self.tables.values().any(|(edges, _)| edges.contains(&Edge::Last))
    }

    fn has_end_of(&self, table: usize) -> bool {
        self.tables.get(&table).is_some_and(|(edges, rows)| {
            edges.contains(&Edge::Last)
                || edges.contains(&Edge::LastOfTable)
                || *rows == 1 && edges[..] == [Edge::First]
        })
    }

    fn owns(&self, run: &Run) -> bool {
        matches!(run.what, What::Rows(_)) && self.loaded.has(&run.mark)
    }

    /// How many of the lane's runs came before it.
    fn split(&self, lane: &Lane) -> usize {
        let by_time = || lane.runs.iter().take_while(|run| run.mark.sent_ms < self.loaded.sent_ms).count();
        lane.runs.iter().position(|run| self.owns(run)).unwrap_or_else(by_time)
    }
}

impl Sight<'_> {
    /// Those in sight that some table has yet to load, the earliest first.
    pub fn snapshots(&self) -> Vec<Snapshot> {
        let mut snapshots: Vec<Snapshot> = Vec::new();
        for (lane, run) in self.lanes.iter().flat_map(|lane| lane.runs.iter().map(move |run| (lane, run))) {
            let (Origin::Table(table), What::Rows(edges)) = (&lane.origin, &run.what) else { continue };
            let at = snapshots.iter().position(|known| known.owns(run)).unwrap_or_else(|| {
                // One that begins Debezium's stream is of the whole database. Any other was asked for, of some tables.
                let is_ahead = run.mark.last_commit.is_some() || self.has_streamed(run.mark.txid);
                snapshots.push(Snapshot {
                    loaded: Loaded::of(&run.mark, is_ahead),
                    last_sent_ms: 0,
                    tables: BTreeMap::new(),
                });
                snapshots.len() - 1
            });
            let snapshot = &mut snapshots[at];
            snapshot.loaded.sent_ms = snapshot.loaded.sent_ms.min(run.mark.sent_ms);
            snapshot.last_sent_ms = snapshot.last_sent_ms.max(run.last_sent_ms);
            let (known, rows) = snapshot.tables.entry(*table).or_default();
            known.extend(edges);
            *rows += run.count;
        }
        snapshots.sort_by_key(|snapshot| snapshot.loaded.sent_ms);
        snapshots
    }

    /// A snapshot that was asked for names the transaction that the stream was in, even if that is its first.
    fn has_streamed(&self, txid: Option<i64>) -> bool {
        let is_streamed = |run: &Run| matches!(run.what, What::End(_) | What::Changes) && run.mark.txid == txid;
        self.lanes.iter().any(|lane| {
            let taken = lane.start.sieve.as_ref().and_then(|sieve| sieve.txid);
            txid.is_some() && ([lane.begun, taken].contains(&txid) || lane.runs.iter().any(is_streamed))
        })
    }

    /// None while it cannot be loaded. `stuck` is the empty cut that was the best without it.
    pub fn reload(&self, snapshots: &[Snapshot], at: usize, stuck: &Cut) -> Option<Cut> {
        let snapshot = &snapshots[at];
        let next = snapshots.get(at + 1);
        let tables = self.tables_to_load(snapshot, next)?;
        if !snapshot.is_of_database() && !self.is_in_turn(snapshot, &snapshots[..at], stuck) {
            return None;
        }
        let is_loaded = |lane: &Lane| matches!(lane.origin, Origin::Table(table) if tables.contains_key(&table));
        let splits: Vec<usize> =
            self.lanes.iter().map(|lane| if is_loaded(lane) { snapshot.split(lane) } else { 0 }).collect();
        let taken = self.lanes.iter().zip(&splits).map(|(lane, split)| {
            let ahead = lane.runs.range(split..).take_while(|run| !run.blocks() || snapshot.owns(run));
            split + ahead.enumerate().filter(|(_, run)| snapshot.owns(run)).last().map_or(0, |(at, _)| at + 1)
        });
        let taken = taken.collect();
        let reload = Reload { snapshot: snapshot.loaded, tables, splits };
        let mut cut = Cut { taken, reload: Some(reload), ..Cut::default() };
        if snapshot.is_of_database() {
            return Some(cut);
        }
        // Its rows are ahead of the stream, so it goes in with the transactions that catch up with it.
        self.extend(&mut cut, next.map_or(i64::MAX, |next| next.loaded.sent_ms));
        let lanes = || self.lanes.iter().zip(&cut.taken);
        let streamed = lanes().filter_map(|(lane, taken)| {
            lane.runs.range(..taken).rfind(|run| matches!(run.what, What::End(_) | What::Changes))
        });
        let has_caught_up = streamed.into_iter().any(|run| run.mark.time_us > snapshot.loaded.read_until_us())
            || self.is_quiet && lanes().all(|(lane, taken)| lane.runs.len() == *taken);
        let sees_no_further = next.is_some() || self.lanes.iter().any(|lane| lane.is_full(self.room));
        cut.uneven_until_us = cut.uneven_until_us.max((!has_caught_up).then(|| snapshot.loaded.read_until_us()));
        (has_caught_up || sees_no_further).then_some(cut)
    }

    /// With whether each is whole. None until the snapshot is over, or if it is of no use.
    fn tables_to_load(&self, snapshot: &Snapshot, next: Option<&Snapshot>) -> Option<HashMap<usize, bool>> {
        let first_ms = snapshot.loaded.sent_ms;
        let last_ms = snapshot.last_sent_ms;
        let of_tables = || self.lanes.iter().filter(|lane| matches!(lane.origin, Origin::Table(_)));
        let is_in_sight = |lane: &Lane| lane.is_at_end || lane.last.sent_ms > last_ms;
        let is_in_doubt = |lane: &Lane| {
            let Origin::Table(table) = lane.origin else { return false };
            let before = snapshot.split(lane).checked_sub(1).and_then(|at| lane.runs.get(at));
            let overlaps = lane.doubts.iter().any(|times| *times.start() <= last_ms && *times.end() >= first_ms);
            overlaps && (snapshot.is_of_database() || snapshot.tables.contains_key(&table))
                || snapshot.lacks_start_of(table) && before.is_some_and(|run| matches!(run.what, What::Barred(_)))
        };
        if !of_tables().all(is_in_sight) || of_tables().any(is_in_doubt) {
            return None;
        }
        let has_ends = snapshot.tables.keys().all(|table| snapshot.has_end_of(*table));
        let is_between = |run: &Run| {
            matches!(run.what, What::End(_) | What::Changes)
                && (last_ms..next.map_or(0, |next| next.loaded.sent_ms)).contains(&run.mark.sent_ms)
        };
        let is_begun_again = next.is_some_and(|next| next.is_of_database())
            && !snapshot.has_last()
            && !self.lanes.iter().any(|lane| lane.runs.iter().any(is_between));
        let has_moved_on = self.lanes.iter().any(|lane| lane.streamed_ms > last_ms);
        let is_over = snapshot.has_last() || has_moved_on || !self.follows_transactions && has_ends;
        // The last row may be in a topic that is not mirrored.
        if is_begun_again || !(is_over || has_ends && self.is_quiet && !self.has_every_table) {
            return None;
        }
        let mut tables = HashMap::new();
        for (table, log) in self.logs.iter().enumerate() {
            let lanes = || self.lanes_of(Origin::Table(table));
            let is_behind = log.sent_ms <= first_ms;
            if snapshot.tables.contains_key(&table) {
                let has_passed = |lane: &Lane| {
                    lane.streamed_ms > last_ms || lane.is_at_end && (self.is_live || !lane.extent.is_current)
                };
                if !(snapshot.has_end_of(table) || has_moved_on && lanes().all(has_passed)) {
                    return None;
                }
                tables.insert(table, snapshot.has_end_of(table) && is_behind);
            } else if snapshot.is_of_database()
                && is_behind
                && log.snapshot.is_none_or(|own| {
                    own.sent_ms < first_ms && (own.lsn, own.txid) != (snapshot.loaded.lsn, snapshot.loaded.txid)
                })
            {
                // An empty table has no row to say so, and nor has one whose rows are not archived yet.
                let is_known = self.is_live
                    || self.skips_gaps
                    || lanes().all(|lane| lane.last.sent_ms > last_ms || !lane.extent.is_current);
                let loses_rows = !log.is_empty() || lanes().any(|lane| snapshot.split(lane) > 0);
                if loses_rows && !(is_over && is_known && self.knows_transactions_until(first_ms)) {
                    return None;
                }
                tables.insert(table, true);
            }
        }
        Some(tables)
    }

    fn knows_transactions_until(&self, sent_ms: i64) -> bool {
        self.lanes_of(Origin::Transactions).all(|lane| {
            lane.streamed_ms >= sent_ms
                || lane.is_full(self.room)
                || lane.is_at_end && (self.is_live || !lane.extent.is_current)
        })
    }

    /// Whether all that came before it has been taken, or it is the way past what cannot be.
    fn is_in_turn(&self, snapshot: &Snapshot, earlier: &[Snapshot], stuck: &Cut) -> bool {
        let is_barred =
            |lane: &&Lane| lane.runs.range(..snapshot.split(lane)).any(|run| matches!(run.what, What::Barred(_)));
        let waiting = stuck.waiting.iter().filter(|(end, _)| end.sent_ms < snapshot.loaded.sent_ms);
        let obstacles: Vec<Origin> = (self.lanes.iter().filter(is_barred).map(|lane| lane.origin.clone()))
            .chain(waiting.flat_map(|(_, lacking)| lacking.clone()))
            .chain(earlier.iter().flat_map(|earlier| earlier.tables.keys().map(|table| Origin::Table(*table))))
            .collect();
        obstacles.is_empty() || snapshot.tables.keys().any(|table| obstacles.contains(&Origin::Table(*table)))
    }
}
