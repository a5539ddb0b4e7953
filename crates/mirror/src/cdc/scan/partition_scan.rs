//! What lies ahead in one partition, as runs of events that can only be taken together.

use std::{
    collections::VecDeque,
    ops::{Range, RangeInclusive},
};

use coldlog_common::error::Error;
use coldlog_format::kafka::Topic;

use crate::{
    cdc::{
        dedup::Deduplicator,
        event::{EventMetadata, Op, SnapshotEdge},
        partition_checkpoint::PartitionCheckpoint,
    },
    source::PartitionExtent,
};

const MOST_DOUBTS: usize = 1000;

/// Whose events a partition holds, or a transaction counts.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum EventOrigin {
    /// By its place among the database's.
    Table(usize),
    Transactions,
    Messages,
    /// A table that is to be mirrored, whose topic has not been found yet.
    Unseen(Box<Topic>),
}

pub type EventCounts = Vec<(EventOrigin, u64)>;

pub enum RunKind {
    /// Of one transaction.
    Changes,
    /// With the table that it drops.
    Message(Option<usize>),
    /// Of a transaction, with how many events each origin had in it.
    End(EventCounts),
    /// Rows of an incremental snapshot.
    Incremental,
    /// Rows of a snapshot that the table has yet to load, with the edges among them.
    Rows(Vec<SnapshotEdge>),
    /// Records that wait for nothing: repeats, tombstones, and the rest of a snapshot that is loaded.
    Free,
    /// It cannot be taken, and only a snapshot leads past it. With no error, it is more than there was room for.
    Blocked(Option<Error>),
}

pub struct EventRun {
    pub kind: RunKind,
    /// Of its first event.
    pub event: EventMetadata,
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

pub struct PartitionScan {
    pub extent: PartitionExtent,
    pub origin: EventOrigin,
    /// As committed.
    pub start: PartitionCheckpoint,
    pub runs: VecDeque<EventRun>,
    /// How far it has been scanned, and the sieve there.
    pub next: i64,
    pub dedup: Deduplicator,
    pub is_at_end: bool,
    /// The last event scanned, and the time of the last that was no snapshot's.
    pub last: EventMetadata,
    pub streamed_ms: i64,
    /// The transaction that began last.
    pub begun: Option<i64>,
    /// When records were sent that are lost or unreadable, and might have been rows of a snapshot.
    pub doubts: Vec<RangeInclusive<i64>>,
    has_blocked: bool,
}

impl EventRun {
    /// Whether it keeps all behind it from being taken in the usual way.
    pub fn blocks(&self) -> bool {
        matches!(self.kind, RunKind::Rows(_) | RunKind::Blocked(_))
    }

    pub fn events(&self) -> u64 {
        self.count + self.orders.iter().map(|range| range.end.abs_diff(range.start)).sum::<u64>()
    }

    fn count(&mut self, event: &EventMetadata) {
        match (event.order.filter(|_| !event.has_key && matches!(self.kind, RunKind::Changes)), self.orders.last_mut())
        {
            (None, _) => self.count += 1,
            (Some(order), Some(last)) if last.end == order => last.end = order.saturating_add(1),
            (Some(order), _) => self.orders.push(order..order.saturating_add(1)),
        }
    }
}

impl PartitionScan {
    pub fn new(extent: PartitionExtent, origin: EventOrigin, start: PartitionCheckpoint) -> Self {
        Self {
            extent,
            origin,
            runs: VecDeque::new(),
            next: start.position.next,
            dedup: start.dedup.clone(),
            start,
            is_at_end: false,
            last: EventMetadata::default(),
            streamed_ms: 0,
            begun: None,
            doubts: Vec::new(),
            has_blocked: false,
        }
    }

    pub fn unscanned(&self) -> Self {
        Self::new(self.extent.clone(), self.origin.clone(), self.start.clone())
    }

    pub fn is_full(&self, room: usize) -> bool {
        self.has_blocked || self.runs.len() >= room
    }

    /// The offset at which the run at this place begins.
    pub fn offset_of(&self, at: usize) -> i64 {
        at.checked_sub(1).and_then(|before| self.runs.get(before)).map_or(self.start.position.next, |run| run.end)
    }

    /// The first bad record or gap, with its run's place.
    pub fn fault(&self) -> Option<(usize, &Error)> {
        self.runs.iter().enumerate().filter(|_| self.has_blocked).find_map(|(at, run)| match &run.kind {
            RunKind::Blocked(error) => Some((at, error.as_ref()?)),
            _ => None,
        })
    }

    /// After a commit.
    pub fn advance(&mut self, runs: usize, position: PartitionCheckpoint) {
        self.runs.drain(..runs);
        self.start = position;
        if self.has_blocked {
            *self = self.unscanned();
        }
    }

    /// For records that hold nothing new.
    pub fn pass(&mut self, end: i64) {
        match self.runs.back_mut() {
            Some(run) => run.end = end,
            None => self.push(RunKind::Free, self.last, end),
        }
    }

    pub fn note_repeat(&mut self, event: &EventMetadata) {
        self.runs
            .back_mut()
            .filter(|run| run.event.txid == event.txid)
            .into_iter()
            .for_each(|run| run.has_repeats = true);
    }

    /// Once it is full, it keeps apart only what could lead past a barrier.
    pub fn add(&mut self, kind: RunKind, event: EventMetadata, end: i64, room: usize) {
        let is_kept = matches!(kind, RunKind::Rows(_)) || !self.is_full(room);
        let kind = match kind {
            RunKind::Blocked(error) if !self.has_blocked => RunKind::Blocked(error),
            kind if is_kept => kind,
            _ => RunKind::Blocked(None),
        };
        let Some(run) = self.runs.back_mut() else { return self.push(kind, event, end) };
        match (&mut run.kind, kind) {
            (RunKind::Changes, RunKind::Changes)
                if run.event.txid == event.txid && !run.event.is_half && !event.is_half => {}
            (RunKind::Incremental, RunKind::Incremental) if run.event.floor() == event.floor() => {}
            (RunKind::Rows(edges), RunKind::Rows(more))
                if (run.event.lsn, run.event.txid) == (event.lsn, event.txid) =>
            {
                edges.extend(more.into_iter().filter(|edge| !edges.contains(edge)).collect::<Vec<_>>())
            }
            (RunKind::Free, RunKind::Free) | (RunKind::Blocked(_), RunKind::Blocked(_)) => {}
            (_, kind) => return self.push(kind, event, end),
        }
        (run.last_sent_ms, run.end) = (run.last_sent_ms.max(event.sent_ms), end);
        run.count(&event);
    }

    fn push(&mut self, kind: RunKind, event: EventMetadata, end: i64) {
        self.has_blocked |= matches!(kind, RunKind::Blocked(_));
        let last_sent_ms = event.sent_ms;
        let offset = end - 1;
        let mut run =
            EventRun { kind, event, last_sent_ms, count: 0, orders: Vec::new(), has_repeats: false, offset, end };
        run.count(&event);
        self.runs.push_back(run);
    }

    pub fn doubt(&mut self, times: RangeInclusive<i64>) {
        let earlier = (self.doubts.len() >= MOST_DOUBTS).then(|| self.doubts.pop()).flatten();
        self.doubts.push(*earlier.as_ref().unwrap_or(&times).start()..=*times.end());
    }

    /// Its end is in doubt until the next event.
    pub fn doubt_gap(&mut self) {
        let is_inside = matches!(
            self.last.op,
            Op::Snapshot(SnapshotEdge::First | SnapshotEdge::FirstOfTable | SnapshotEdge::Inside)
        );
        self.doubt(self.last.sent_ms + i64::from(!is_inside)..=i64::MAX);
    }

    pub fn note(&mut self, event: EventMetadata) {
        if let Some(gap) = self.doubts.last_mut().filter(|gap| *gap.end() == i64::MAX) {
            let is_inside =
                matches!(event.op, Op::Snapshot(SnapshotEdge::Inside | SnapshotEdge::LastOfTable | SnapshotEdge::Last));
            *gap = *gap.start()..=event.sent_ms - i64::from(!is_inside);
        }
        if !matches!(event.op, Op::Snapshot(_)) {
            self.streamed_ms = self.streamed_ms.max(event.sent_ms);
        }
        self.last = event;
    }
}
