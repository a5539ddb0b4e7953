//! Chooses the leader epochs that Metadata responses advertise, and fences the fetches that have an outdated one.
//!
//! When a partition's advertised epoch rises, a consumer validates its position with an OffsetForLeaderEpoch request
//! (KIP-320). The epoch must therefore rise after each election, and after a restart, which can hide an election.
//!
//! The advertised epoch is a time, not the archive's newest epoch. It thus survives a restart without being stored,
//! needs no listing, and exceeds the epoch of every record and commit.

use std::{
    hash::{BuildHasher, RandomState},
    num::NonZeroUsize,
    sync::atomic::{AtomicI64, Ordering::Relaxed},
};

use coldlog_common::runtime;
use coldlog_core::index::Lineage;
use coldlog_format::kafka::{LeaderEpoch, PartitionId};
use lru::LruCache;
use parking_lot::Mutex;
use tokio::time::Instant;

/// The most partitions that are remembered. They take about 7 MiB.
const MAX_PARTITIONS: NonZeroUsize = NonZeroUsize::new(100_000).unwrap();
/// Epochs count the seconds since this time, the start of 2020, and so fit into 31 bits until 2088.
const FIRST_SECOND: i64 = 1_577_836_800;

/// The lowest advertised epoch with which each partition may be fetched.
pub struct AdvertisedEpochs {
    /// True if other nodes lead some partitions.
    has_peers: bool,
    clock: EpochClock,
    hasher: RandomState,
    state: Mutex<RequiredEpochs>,
}

struct RequiredEpochs {
    /// The epoch that is required for a partition that is not remembered.
    default: LeaderEpoch,
    partitions: LruCache<u64, PartitionEpochs>,
}

#[derive(Clone, Copy)]
struct PartitionEpochs {
    newest_archived: LeaderEpoch,
    required: LeaderEpoch,
}

/// The current time as an epoch. It follows the system's clock when that is set forward, and keeps running when it is
/// set back.
struct EpochClock {
    /// The time of `started`, by the latest reading of the system's clock that was ahead.
    start_ms: AtomicI64,
    started: Instant,
}

impl EpochClock {
    fn now(&self) -> LeaderEpoch {
        self.at(runtime::now_ms())
    }

    fn at(&self, system_ms: i64) -> LeaderEpoch {
        let elapsed_ms = self.started.elapsed().as_millis() as i64;
        let start_ms = self.start_ms.fetch_max(system_ms - elapsed_ms, Relaxed).max(system_ms - elapsed_ms);
        let seconds = (start_ms + elapsed_ms) / 1000 - FIRST_SECOND;
        LeaderEpoch(seconds.clamp(1, i64::from(i32::MAX) - 1) as i32)
    }

    /// Returns an epoch that no client has been given yet.
    fn next(&self) -> LeaderEpoch {
        LeaderEpoch(self.now().0 + 1)
    }
}

impl AdvertisedEpochs {
    pub fn new(has_peers: bool) -> Self {
        let clock = EpochClock { start_ms: runtime::now_ms().into(), started: Instant::now() };
        let state = RequiredEpochs { default: clock.next(), partitions: LruCache::sparse(MAX_PARTITIONS) };
        Self { has_peers, clock, hasher: RandomState::new(), state: Mutex::new(state) }
    }

    /// Returns the partition's epoch for a Metadata response.
    pub fn advertised(&self, topic: &str, number: i32) -> LeaderEpoch {
        // A node does not know what its peers require, but the current time soon satisfies each of them.
        if self.has_peers {
            return self.clock.now();
        }
        let state = self.state.lock();
        let known = state.partitions.peek(&self.key(topic, number));
        known.map_or(state.default, |known| known.required).min(self.clock.now())
    }

    /// Records the partition's newest archived epoch, and returns the lowest advertised epoch that is still valid.
    pub fn record(&self, partition: &PartitionId, lineage: &Lineage) -> LeaderEpoch {
        let newest_archived = lineage.history.last().map_or(LeaderEpoch::ZERO, |newest| newest.epoch);
        let required = self.record_by_key(self.key(partition.topic.as_str(), partition.number), newest_archived);
        // A partition in its first epoch has had no election.
        if newest_archived == LeaderEpoch::ZERO { LeaderEpoch::ZERO } else { required }
    }

    /// The key leaves out the topic id. Clients ignore metadata whose epoch is lower than before, even if the topic has
    /// been created again.
    fn key(&self, topic: &str, number: i32) -> u64 {
        self.hasher.hash_one((topic, number))
    }

    fn record_by_key(&self, key: u64, newest_archived: LeaderEpoch) -> LeaderEpoch {
        let mut state = self.state.lock();
        let required = match state.partitions.get(&key).copied() {
            Some(known) if known.newest_archived == newest_archived => return known.required,
            Some(_) => self.clock.next(),
            None => state.default,
        };
        let removed = state.partitions.push(key, PartitionEpochs { newest_archived, required });
        // An election in a partition that is no longer remembered would go unnoticed.
        if removed.is_some_and(|(removed, _)| removed != key) {
            state.default = self.clock.next();
        }
        required
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_clock_follows_the_system_forward_but_not_back() {
        let clock = EpochClock { start_ms: 0.into(), started: Instant::now() };
        let epochs = [10, 70, 20].map(|seconds| clock.at((FIRST_SECOND + seconds) * 1000).0);
        assert_eq!(epochs, [10, 70, 70]);
    }

    #[test]
    fn a_partition_that_was_forgotten_requires_a_new_epoch() {
        let epochs = AdvertisedEpochs::new(false);
        epochs.state.lock().default = LeaderEpoch(5);
        for key in 0..=MAX_PARTITIONS.get() as u64 {
            assert_eq!(epochs.record_by_key(key, LeaderEpoch(1)), LeaderEpoch(5));
        }
        assert_eq!(epochs.record_by_key(1, LeaderEpoch(1)), LeaderEpoch(5));
        assert!(epochs.record_by_key(0, LeaderEpoch(1)) > LeaderEpoch(5));
    }
}
