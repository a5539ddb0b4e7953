//! What lies ahead in one partition, as runs of events that can only be taken together.

use std::{
    collections::VecDeque,
    ops::{Range, RangeInclusive},
};

use coldlog_common::error::Error;
use coldlog_format::kafka::Topic;

use super::{
    event::{Edge, Mark, Op},
    sieve::Sieve,
};
use crate::{progress::Position, source::Extent};

const MOST_DOUBTS: usize = 1000;

/// Whose events a partition holds, or a transaction counts.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Origin {
    /// By its place among the database's.
    Table(usize),
    Transactions,
    Messages,
    /// A table that is to be mirrored, whose topic has not been found yet.
    Unseen(Box<Topic>),
}

pub type Counts = Vec<(Origin, u64)>;

pub enum What {
    /// Of one transaction.
    Changes,
    /// With the table that it drops.
    Message(Option<usize>),
    /// Of a transaction, with how many events each origin had in it.
    End(Counts),
    /// Rows of an incremental snapshot.
    Incremental,
    /// Rows of a snapshot that the table has yet to load, with the edges among them.
    Rows(Vec<Edge>),
    /// Records that wait for nothing: repeats, tombstones, and the rest of a snapshot that is loaded.
    Free,
    /// It cannot be taken, and only a snapshot leads past it. With no error, it is more than there was room for.
    Barred(Option<Error>),
}

pub struct Run {
    pub what: What,
    /// Of its first event.
    pub mark: Mark,
    pub last_sent_ms: i64,
    /// Of its events, but for changes with no key. Those are counted by their orders in their transaction.
    pub count: u64,
    pub orders: Vec<Range<i64>>,
    /// Whether Debezium started again in its transaction, after which its own count may be too high.
    pub has_repeats: bool,
    /// Of its first event, and after all of it.
    pub offset: i64,
    pub end: i64,
}

pub struct Lane {
    pub extent: Extent,
    pub origin: Origin,
    /// As committed.
    pub start: Position,
    pub runs: VecDeque<Run>,
    /// How far it has been scanned, and the sieve there.
    pub next: i64,
    pub sieve: Sieve,
    pub is_at_end: bool,
    /// The last event scanned, and the time of the last that was no snapshot's.
    pub last: Mark,
    pub streamed_ms: i64,
    /// The transaction that began last.
    pub begun: Option<i64>,
    /// When records were sent that are lost or unreadable, and might have been rows of a snapshot.
    pub doubts: Vec<RangeInclusive<i64>>,
    has_barred: bool,
}

impl Run {
    /// Whether it keeps all behind it from being taken in the usual way.
    pub fn blocks(&self) -> bool {
        matches!(self.what, What::Rows(_) | What::Barred(_))
    }

    pub fn events(&self) -> u64 {
        self.count + self.orders.iter().map(|range| range.end.abs_diff(range.start)).sum::<u64>()
    }

    fn count(&mut self, mark: &Mark) {
        match (mark.order.filter(|_| !mark.has_key && matches!(self.what, What::Changes)), self.orders.last_mut()) {
            (None, _) => self.count += 1,
            (Some(order), Some(last)) if last.end == order => last.end = order.saturating_add(1),
            (Some(order), _) => self.orders.push(order..order.saturating_add(1)),
        }
    }
}

impl Lane {
    pub fn new(extent: Extent, origin: Origin, start: Position) -> Self {
        Self {
            extent,
            origin,
            runs: VecDeque::new(),
            next: start.next,
            sieve: start.sieve.clone().unwrap_or_default(),
            start,
            is_at_end: false,
            last: Mark::default(),
            streamed_ms: 0,
            begun: None,
            doubts: Vec::new(),
            has_barred: false,
        }
    }

    pub fn unscanned(&self) -> Self {
        Self::new(self.extent.clone(), self.origin.clone(), self.start.clone())
    }

    pub fn is_full(&self, room: usize) -> bool {
        self.has_barred || self.runs.len() >= room
    }

    /// The offset at which the run at this place begins.
    pub fn offset_of(&self, at: usize) -> i64 {
        at.checked_sub(1).and_then(|before| self.runs.get(before)).map_or(self.start.next, |run| run.end)
    }

    /// The first bad record or gap, with its run's place.
    pub fn fault(&self) -> Option<(usize, &Error)> {
        self.runs.iter().enumerate().filter(|_| self.has_barred).find_map(|(at, run)| match &run.what {
            What::Barred(error) => Some((at, error.as_ref()?)),
            _ => None,
        })
    }

    /// After a commit.
    pub fn advance(&mut self, runs: usize, position: Position) {
        self.runs.drain(..runs);
        self.start = position;
        if self.has_barred {
            *self = self.unscanned();
        }
    }

    /// For records that hold nothing new.
    pub fn pass(&mut self, end: i64) {
        match self.runs.back_mut() {
            Some(run) => run.end = end,
            None => self.push(What::Free, self.last, end),
        }
    }

    pub fn note_repeat(&mut self, mark: &Mark) {
        self.runs
            .back_mut()
            .filter(|run| run.mark.txid == mark.txid)
            .into_iter()
            .for_each(|run| run.has_repeats = true);
    }

    /// Once it is full, it keeps apart only what could lead past a barrier.
    pub fn add(&mut self, what: What, mark: Mark, end: i64, room: usize) {
        let is_kept = matches!(what, What::Rows(_)) || !self.is_full(room);
        let what = match what {
            What::Barred(error) if !self.has_barred => What::Barred(error),
            what if is_kept => what,
            _ => What::Barred(None),
        };
        let Some(run) = self.runs.back_mut() else { return self.push(what, mark, end) };
        match (&mut run.what, what) {
            (What::Changes, What::Changes) if run.mark.txid == mark.txid && !run.mark.is_half && !mark.is_half => {}
            (What::Incremental, What::Incremental) if run.mark.floor() == mark.floor() => {}
            (What::Rows(edges), What::Rows(more)) if (run.mark.lsn, run.mark.txid) == (mark.lsn, mark.txid) => {
                edges.extend(more.into_iter().filter(|edge| !edges.contains(edge)).collect::<Vec<_>>())
            }
            (What::Free, What::Free) | (What::Barred(_), What::Barred(_)) => {}
            (_, what) => return self.push(what, mark, end),
        }
        (run.last_sent_ms, run.end) = (run.last_sent_ms.max(mark.sent_ms), end);
        run.count(&mark);
    }

    fn push(&mut self, what: What, mark: Mark, end: i64) {
        self.has_barred |= matches!(what, What::Barred(_));
        let last_sent_ms = mark.sent_ms;
        let offset = end - 1;
        let mut run = Run { what, mark, last_sent_ms, count: 0, orders: Vec::new(), has_repeats: false, offset, end };
        run.count(&mark);
        self.runs.push_back(run);
    }

    pub fn doubt(&mut self, times: RangeInclusive<i64>) {
        let earlier = (self.doubts.len() >= MOST_DOUBTS).then(|| self.doubts.pop()).flatten();
        self.doubts.push(*earlier.as_ref().unwrap_or(&times).start()..=*times.end());
    }

    /// Its end is in doubt until the next event.
    pub fn doubt_gap(&mut self) {
        let is_inside = matches!(self.last.op, Op::Snapshot(Edge::First | Edge::FirstOfTable | Edge::Inside));
        self.doubt(self.last.sent_ms + i64::from(!is_inside)..=i64::MAX);
    }

    pub fn note(&mut self, mark: Mark) {
        if let Some(gap) = self.doubts.last_mut().filter(|gap| *gap.end() == i64::MAX) {
            let is_inside = matches!(mark.op, Op::Snapshot(Edge::Inside | Edge::LastOfTable | Edge::Last));
            *gap = *gap.start()..=mark.sent_ms - i64::from(!is_inside);
        }
        if !matches!(mark.op, Op::Snapshot(_)) {
            self.streamed_ms = self.streamed_ms.max(mark.sent_ms);
        }
        self.last = mark;
    }
}
