//! Remembers what each client last fetched from each partition, so that a client that reconnects still learns that its
//! position has become invalid.

use std::{
    hash::{BuildHasher, RandomState},
    net::IpAddr,
    num::NonZeroUsize,
    ops::RangeInclusive,
    time::Duration,
};

use coldlog_format::kafka::{Offset, PartitionId, Topic, Uuid};
use lru::LruCache;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::elections::EpochRecords;

/// The most pairs of a client and a partition that are remembered. They take about 20 MiB.
const MAX_POSITIONS: NonZeroUsize = NonZeroUsize::new(100_000).unwrap();
/// How long a position in an earlier topic of the same name counts. A later fetch is taken to be another consumer's.
const MAX_AGE: Duration = Duration::from_secs(3600);

/// The state of a partition at a consumer's last fetch. Comparing it with the current state shows whether the topic
/// was recreated, has got its first data, or has lost records in an unclean election.
#[derive(Clone)]
pub struct LastSeenPartition {
    pub topic_id: Uuid,
    /// Whether the consumer saw an empty partition. Such a consumer keeps fetching offset 0, even if the log later
    /// starts at a higher offset.
    pub was_empty: bool,
    /// The offsets at which the consumer can continue: from the one that it fetched to the end of the reply.
    pub next_offsets: RangeInclusive<Offset>,
    /// The record before the offset that the consumer fetched.
    pub before_reply: Option<EpochRecords>,
    /// The last records of the reply.
    pub end_of_reply: Option<EpochRecords>,
    /// True if a consumer with this identity has validated its position since.
    pub is_validated: bool,
}

impl LastSeenPartition {
    /// Returns true if the record that the consumer has read last is not the one that the archive has now.
    pub fn is_replaced_by(&self, current: &EpochRecords) -> bool {
        self.before_reply.iter().chain(&self.end_of_reply).any(|read| read.are_replaced_by(current))
    }
}

/// What identifies a consumer across its connections. Several consumers can have the same identity.
#[derive(Clone, Copy, Hash)]
pub struct ClientIdentity<'a> {
    pub address: IpAddr,
    pub id: &'a str,
}

/// The latest fetches of all clients.
pub struct ClientPositions {
    hasher: RandomState,
    /// The keys are hashes, because a client chooses the length of its id.
    positions: Mutex<LruCache<u64, (Instant, LastSeenPartition)>>,
}

impl ClientPositions {
    pub fn new() -> Self {
        Self { hasher: RandomState::new(), positions: Mutex::new(LruCache::sparse(MAX_POSITIONS)) }
    }

    pub fn record(&self, client: ClientIdentity, partition: &PartitionId, seen: LastSeenPartition) {
        self.positions.lock().put(self.key(client, &partition.topic, partition.number), (Instant::now(), seen));
    }

    /// Returns the client's last fetch of the partition, if a fetch at `offset` continues it.
    pub fn find(&self, client: ClientIdentity, partition: &PartitionId, offset: Offset) -> Option<LastSeenPartition> {
        let positions = self.positions.lock();
        let (fetched_at, seen) = positions.peek(&self.key(client, &partition.topic, partition.number))?;
        let applies = seen.topic_id == partition.topic_id || fetched_at.elapsed() < MAX_AGE;
        (applies && seen.next_offsets.contains(&offset)).then(|| seen.clone())
    }

    pub fn note_validation(&self, client: ClientIdentity, topic: &Topic, number: i32) {
        if let Some((_, seen)) = self.positions.lock().peek_mut(&self.key(client, topic, number)) {
            seen.is_validated = true;
        }
    }

    /// The key leaves out the topic id, which changes when a topic is created again.
    fn key(&self, client: ClientIdentity, topic: &Topic, number: i32) -> u64 {
        self.hasher.hash_one((client, topic, number))
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn an_old_position_applies_only_to_the_topic_that_was_read() {
        let positions = ClientPositions::new();
        let client = ClientIdentity { address: Ipv4Addr::LOCALHOST.into(), id: "kcat" };
        let partition = PartitionId { topic: Topic::new("orders").unwrap(), topic_id: Uuid::ZERO, number: 0 };
        let seen = LastSeenPartition {
            topic_id: Uuid::ZERO,
            was_empty: false,
            next_offsets: Offset(0)..=Offset(500),
            before_reply: None,
            end_of_reply: None,
            is_validated: false,
        };
        positions.record(client, &partition, seen);
        let recreated = PartitionId { topic_id: Uuid([1; 16]), ..partition.clone() };
        assert!(positions.find(client, &recreated, Offset(200)).is_some());
        tokio::time::advance(MAX_AGE).await;
        assert!(positions.find(client, &recreated, Offset(200)).is_none());
        assert!(positions.find(client, &partition, Offset(200)).is_some());
    }
}
