//! Drops the events that Debezium sends again after a restart, in one partition.
//!
//! It goes back to the last position that it stored and sends the same events in the same order, so whatever is not
//! past the furthest place so far has been seen.

use coldlog_common::error::{Result, bail};
use serde::{Deserialize, Serialize};

use super::{checkpoint::SourceSnapshot, event::EventMetadata, lsn::StreamPosition};

/// The rows of one WAL record are those of one page.
const MOST_AT_ONE_LSN: usize = 10_000;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Deduplicator {
    pub high: StreamPosition,
    pub txid: Option<i64>,
    /// The latest commit time.
    pub time_us: i64,
    /// Of the events at `high`. The rows of a COPY share an LSN, as do the halves of a key change.
    digests: Vec<u64>,
}

impl Deduplicator {
    /// Gives whether the event is new.
    pub fn admit(&mut self, event: &EventMetadata) -> Result<bool> {
        if event.op.is_read() {
            return Ok(true);
        }
        let digest = event.digest;
        let is_same_transaction = self.txid.is_some() && event.txid == self.txid;
        if is_same_transaction && event.lsn == self.high.lsn {
            if self.digests.len() >= MOST_AT_ONE_LSN {
                bail!(Invalid, "over {MOST_AT_ONE_LSN} events have its LSN, which PostgreSQL's never do");
            }
            let is_new = !self.digests.contains(&digest);
            self.digests.extend(is_new.then_some(digest));
            return Ok(is_new);
        }
        let is_later = event.time_us > self.time_us;
        let is_new = match () {
            () if is_same_transaction => event.lsn > self.high.lsn,
            () if event.position() > self.high => true,
            // Where Debezium has missed the commit before it, the place of a transaction that began long ago is too low.
            () if is_later && event.last_commit.is_none_or(|lsn| lsn == self.high.last_commit) => true,
            () if is_later => bail!(
                Invalid,
                "its LSN, {}, has gone back, as after a restore of the database; have Debezium take a new snapshot",
                event.lsn
            ),
            () => false,
        };
        if is_new {
            (self.high, self.txid) =
                (StreamPosition { last_commit: event.floor().max(self.high.last_commit), lsn: event.lsn }, event.txid);
            self.time_us = self.time_us.max(event.time_us);
            self.digests.clear();
            self.digests.push(digest);
        }
        Ok(is_new)
    }

    /// For a snapshot of the whole database, after which its LSNs may be lower than before.
    pub fn begin_again(&mut self, snapshot: &SourceSnapshot) {
        if snapshot.time_us > self.time_us && snapshot.lsn < self.high.last_commit.max(self.high.lsn) {
            *self = Self::default();
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::cdc::{event::Op, lsn::Lsn};

    /// Each transaction began some way back in the WAL, and has some events at each of some LSNs.
    fn stream(transactions: &[(i64, Vec<u8>)]) -> Vec<EventMetadata> {
        let mut events = Vec::new();
        for (number, (began, rows)) in (0..).zip(transactions) {
            let last_commit = Some(Lsn(1000 + number * 100)).filter(|_| number > 0);
            for (step, key) in (0..).zip(rows).flat_map(|(step, count)| (0..*count).map(move |key| (step, key))) {
                let lsn = Lsn(1000 + number * 100 - began + step * 8);
                let txid = Some(number);
                let time_us = number / 3;
                let digest = key.into();
                events.push(EventMetadata {
                    op: Op::Create,
                    last_commit,
                    lsn,
                    txid,
                    time_us,
                    digest,
                    ..EventMetadata::default()
                });
            }
        }
        events
    }

    proptest! {
        #[test]
        fn wherever_debezium_goes_back_to_each_event_passes_once(
            transactions in prop::collection::vec((0..500i64, prop::collection::vec(1..4u8, 1..5)), 1..12),
            restarts in prop::collection::vec((1..30usize, 0..30usize), 0..8),
        ) {
            let events = stream(&transactions);
            let mut dedup = Deduplicator::default();
            let mut passed = Vec::new();
            let mut next = 0;
            for (sent, resent) in restarts.into_iter().chain([(events.len(), 0)]) {
                let end = events.len().min(next + sent);
                passed.extend((next..end).filter(|at| dedup.admit(&events[*at]).unwrap()));
                next = end.saturating_sub(resent);
            }
            prop_assert_eq!(passed, (0..events.len()).collect::<Vec<_>>());
        }
    }
}
