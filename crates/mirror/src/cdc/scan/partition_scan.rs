//! The events of one partition that are scanned but not yet in a change log. They are grouped into runs, and a commit
//! takes each run whole.

use std::{
    collections::VecDeque,
    ops::{Range, RangeInclusive},
};

use coldlog_common::error::Error;
use coldlog_format::kafka::{Offset, Topic};

use crate::{
    cdc::{
        dedup::Deduplicator,
        event::{EventMetadata, Op, SnapshotEdge},
        partition_checkpoint::PartitionCheckpoint,
    },
    source::PartitionExtent,
};

/// The limit on `suspect_times`. Beyond it, each new range is merged with the last one.
const MAX_SUSPECT_RANGES: usize = 1000;

/// The table or topic that events belong to. Each partition has one origin, and a transaction's END event counts its
/// events by origin.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum EventOrigin {
    /// A table, by its index among the database's tables.
    Table(usize),
    /// The transaction topic.
    Transactions,
    /// The topic of logical decoding messages.
    Messages,
    /// A table that is to be mirrored, whose topic has not been found yet.
    Undiscovered(Box<Topic>),
}

/// The number of events from each origin in a transaction.
pub type EventCounts = Vec<(EventOrigin, u64)>;

/// The contents of an event run.
pub enum RunKind {
    /// Changes from one transaction.
    Changes,
    /// A logical decoding message, with the index of the table that it drops, if any.
    Message(Option<usize>),
    /// A transaction's END event, with its event counts.
    End(EventCounts),
    /// Rows of an incremental snapshot.
    Incremental,
    /// Rows of a snapshot that is not loaded yet, with the start and end markers among them.
    Rows(Vec<SnapshotEdge>),
    /// Records that can always be committed: duplicates, tombstones, and the rest of a snapshot that is loaded.
    Skippable,
    /// Records that cannot be committed, and that only a Debezium snapshot can skip. There is no error if they follow
    /// another blocked run, or if they exceeded the limit on buffered runs.
    Blocked(Option<Error>),
}

/// Consecutive events of one partition that are committed together.
pub struct EventRun {
    pub kind: RunKind,
    /// The first event.
    pub event: EventMetadata,
    pub last_sent_ms: i64,
    /// The number of events, excluding keyless changes.
    pub count: u64,
    /// The changes that have no key, as ranges of their `order` within the transaction. Such a change may be resent to
    /// another partition, and the ranges let it be counted only once.
    pub orders: Vec<Range<i64>>,
    /// True if Debezium restarted during the transaction, which can make the count in its END event too high.
    pub has_repeats: bool,
    /// The offset of the first event.
    pub offset: Offset,
    /// The offset after the run's last record.
    pub end: Offset,
}

/// The scan state of one partition.
pub struct PartitionScan {
    pub extent: PartitionExtent,
    pub origin: EventOrigin,
    /// The committed checkpoint, where the first run begins.
    pub start: PartitionCheckpoint,
    pub runs: VecDeque<EventRun>,
    /// The next offset to scan.
    pub next: Offset,
    /// The deduplication state at `next`.
    pub dedup: Deduplicator,
    pub is_at_end: bool,
    /// The last event scanned.
    pub last: EventMetadata,
    /// The latest timestamp of any scanned event that is not a snapshot row.
    pub streamed_ms: i64,
    /// The transaction of the last BEGIN event.
    pub last_begun_txid: Option<i64>,
    /// The timestamp ranges of lost or unreadable records that might have been snapshot rows.
    pub suspect_times: Vec<RangeInclusive<i64>>,
    has_blocked: bool,
}

impl EventRun {
    /// Returns true if later runs cannot be committed until a snapshot is loaded.
    pub fn blocks(&self) -> bool {
        matches!(self.kind, RunKind::Rows(_) | RunKind::Blocked(_))
    }

    /// Returns the number of events in the run.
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
            last_begun_txid: None,
            suspect_times: Vec::new(),
            has_blocked: false,
        }
    }

    /// Returns a new scan that starts at the committed checkpoint.
    pub fn unscanned(&self) -> Self {
        Self::new(self.extent.clone(), self.origin.clone(), self.start.clone())
    }

    /// Returns true if the partition is blocked or has reached the limit on buffered runs.
    pub fn is_full(&self, max_runs: usize) -> bool {
        self.has_blocked || self.runs.len() >= max_runs
    }

    /// Returns the offset at which the run with this index begins.
    pub fn offset_of(&self, at: usize) -> Offset {
        at.checked_sub(1).and_then(|before| self.runs.get(before)).map_or(self.start.position.next, |run| run.end)
    }

    /// Returns the first bad record or gap, as its run's index and its error.
    pub fn first_error(&self) -> Option<(usize, &Error)> {
        self.runs.iter().enumerate().filter(|_| self.has_blocked).find_map(|(at, run)| match &run.kind {
            RunKind::Blocked(error) => Some((at, error.as_ref()?)),
            _ => None,
        })
    }

    /// Removes the runs that have been committed.
    pub fn advance(&mut self, runs: usize, position: PartitionCheckpoint) {
        self.runs.drain(..runs);
        self.start = position;
        if self.has_blocked {
            *self = self.unscanned();
        }
    }

    /// Skips records that hold no new event, up to the offset `end`.
    pub fn skip_to(&mut self, end: Offset) {
        match self.runs.back_mut() {
            Some(run) => run.end = end,
            None => self.push(RunKind::Skippable, self.last, end),
        }
    }

    /// Sets `has_repeats` on the last run if this duplicate event belongs to that run's transaction.
    pub fn note_repeat(&mut self, event: &EventMetadata) {
        self.runs
            .back_mut()
            .filter(|run| run.event.txid == event.txid)
            .into_iter()
            .for_each(|run| run.has_repeats = true);
    }

    /// Appends an event. Once the partition is full, further events go into `Blocked` runs. Snapshot rows are the
    /// exception, because only a snapshot can unblock the partition.
    pub fn add(&mut self, kind: RunKind, event: EventMetadata, end: Offset, max_runs: usize) {
        let is_kept = matches!(kind, RunKind::Rows(_)) || !self.is_full(max_runs);
        let kind = match kind {
            RunKind::Blocked(error) if !self.has_blocked => RunKind::Blocked(error),
            kind if is_kept => kind,
            _ => RunKind::Blocked(None),
        };
        let Some(run) = self.runs.back_mut() else { return self.push(kind, event, end) };
        match (&mut run.kind, kind) {
            (RunKind::Changes, RunKind::Changes)
                if run.event.txid == event.txid && !run.event.is_key_change && !event.is_key_change => {}
            (RunKind::Incremental, RunKind::Incremental) if run.event.commit_floor() == event.commit_floor() => {}
            (RunKind::Rows(edges), RunKind::Rows(more))
                if (run.event.lsn, run.event.txid) == (event.lsn, event.txid) =>
            {
                edges.extend(more.into_iter().filter(|edge| !edges.contains(edge)).collect::<Vec<_>>())
            }
            (RunKind::Skippable, RunKind::Skippable) | (RunKind::Blocked(_), RunKind::Blocked(_)) => {}
            (_, kind) => return self.push(kind, event, end),
        }
        run.last_sent_ms = run.last_sent_ms.max(event.sent_ms);
        run.end = end;
        run.count(&event);
    }

    fn push(&mut self, kind: RunKind, event: EventMetadata, end: Offset) {
        self.has_blocked |= matches!(kind, RunKind::Blocked(_));
        let last_sent_ms = event.sent_ms;
        let offset = end - 1;
        let mut run =
            EventRun { kind, event, last_sent_ms, count: 0, orders: Vec::new(), has_repeats: false, offset, end };
        run.count(&event);
        self.runs.push_back(run);
    }

    /// Records that snapshot rows with timestamps in this range may be lost.
    pub fn mark_suspect(&mut self, times: RangeInclusive<i64>) {
        let earlier = (self.suspect_times.len() >= MAX_SUSPECT_RANGES).then(|| self.suspect_times.pop()).flatten();
        self.suspect_times.push(*earlier.as_ref().unwrap_or(&times).start()..=*times.end());
    }

    /// Records that snapshot rows may be lost in a gap in the offsets. The time range has no end until `observe` sees
    /// the next event.
    pub fn mark_gap_suspect(&mut self) {
        let is_inside = matches!(
            self.last.op,
            Op::Snapshot(SnapshotEdge::First | SnapshotEdge::FirstOfTable | SnapshotEdge::Inside)
        );
        self.mark_suspect(self.last.sent_ms + i64::from(!is_inside)..=i64::MAX);
    }

    /// Updates the scan state with an event, and closes any open suspect range.
    pub fn observe(&mut self, event: EventMetadata) {
        if let Some(gap) = self.suspect_times.last_mut().filter(|gap| *gap.end() == i64::MAX) {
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
