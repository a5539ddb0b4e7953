//! Deduplicates the events that Debezium resends to a partition after a restart.
//!
//! Debezium resumes from its last stored position and sends the same events in the same order, so any event that is not
//! past the highest position so far is a duplicate.

use coldlog_common::error::{Result, bail};
use serde::{Deserialize, Serialize};

use super::{checkpoint::SourceSnapshot, event::EventMetadata, lsn::StreamPosition};

/// The limit on events that have one LSN. The rows of one WAL record come from one page, so real streams stay far below
/// it.
const MAX_EVENTS_PER_LSN: usize = 10_000;

/// The deduplication state of one partition. It is stored in the partition's checkpoint.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Deduplicator {
    /// The highest position of any admitted event.
    #[serde(rename = "high")]
    pub high_position: StreamPosition,
    /// The transaction of the event at `high_position`.
    pub txid: Option<i64>,
    /// The latest source commit time of any admitted event.
    pub time_us: i64,
    /// The digests of the events at `high_position`. The rows of a COPY share an LSN, as do the two events of a key
    /// change.
    digests: Vec<u64>,
}

impl Deduplicator {
    /// Records the event, and returns true if it is not a duplicate.
    pub fn admit(&mut self, event: &EventMetadata) -> Result<bool> {
        if event.op.is_read() {
            return Ok(true);
        }
        let digest = event.digest;
        let is_same_transaction = self.txid.is_some() && event.txid == self.txid;
        if is_same_transaction && event.lsn == self.high_position.lsn {
            if self.digests.len() >= MAX_EVENTS_PER_LSN {
                bail!(Invalid, "over {MAX_EVENTS_PER_LSN} events have the same LSN, which PostgreSQL never produces");
            }
            let is_new = !self.digests.contains(&digest);
            self.digests.extend(is_new.then_some(digest));
            return Ok(is_new);
        }
        let is_later = event.time_us > self.time_us;
        let is_new = match () {
            () if is_same_transaction => event.lsn > self.high_position.lsn,
            () if event.position() > self.high_position => true,
            // If Debezium missed the previous commit, `last_commit` is absent or unchanged. A long-running transaction
            // can then have a lower position than earlier events, so its commit time decides.
            () if is_later && event.last_commit.is_none_or(|lsn| lsn == self.high_position.last_commit) => true,
            () if is_later => bail!(
                Invalid,
                "the event's LSN, {}, has gone back, as it does after a database restore; have Debezium take a new snapshot",
                event.lsn
            ),
            () => false,
        };
        if is_new {
            self.high_position = StreamPosition {
                last_commit: event.commit_floor().max(self.high_position.last_commit),
                lsn: event.lsn,
            };
            self.txid = event.txid;
            self.time_us = self.time_us.max(event.time_us);
            self.digests.clear();
            self.digests.push(digest);
        }
        Ok(is_new)
    }

    /// Resets the state if a snapshot of the whole database shows that LSNs have gone backwards, as after a restore.
    pub fn reset_if_lsn_went_back(&mut self, snapshot: &SourceSnapshot) {
        if snapshot.time_us > self.time_us && snapshot.lsn < self.high_position.last_commit.max(self.high_position.lsn)
        {
            *self = Self::default();
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::cdc::{event::Op, lsn::Lsn};

    /// Builds a stream. Each transaction is given as how far back in the WAL it began, and its event count at each LSN.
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
        fn each_event_is_admitted_once_wherever_debezium_restarts(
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
