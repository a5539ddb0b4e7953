//! Detects sequential reads and loads the blocks that they will need next.
//!
//! Kafka opens a new stream for each fetch, so a sequential reader can be recognized only by the blocks that it reads.
//! It is tracked across consecutive blocks and from one segment into the next. The more it has read, the further ahead
//! blocks are loaded and the larger the requests become. A single seek loads nothing ahead.

mod reader;

use std::{sync::Arc, time::Duration};

use coldlog_format::segment::{BLOCK_BYTES, Entry};
use parking_lot::Mutex;
use tokio::time::Instant;

use self::reader::{BlockPosition, SequentialReader};
use crate::{
    cache::{Cache, LoadKind},
    index::Partition,
};

/// The number of blocks after which a reader counts as a long scan.
const LONG_SCAN_BLOCKS: u32 = 32;
const MAX_READERS: usize = 1024;
/// The idle time after which a reader no longer makes its partition count as having several readers.
const GONE_AFTER: Duration = Duration::from_secs(10);
/// The idle time after which a reader is forgotten. Its blocks may have been evicted by then.
const FORGET_AFTER: Duration = Duration::from_secs(60);

/// Tracks the sequential readers of all partitions, and starts their read-ahead.
pub struct ReadAhead {
    cache: Arc<Cache>,
    readers: Mutex<Vec<SequentialReader>>,
}

/// The time at which a reader takes a block.
#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    /// The reader takes the block now, so it has finished with the blocks that were leased to it earlier.
    Now,
    /// The block is shared in advance, and must stay cached until the reader has copied it.
    Leased,
}

/// What is known about the reader of a block.
#[derive(Default)]
pub struct ReadPattern {
    /// The number of blocks that the reader has read since its last pause, or 0 if this read did not advance it.
    pub blocks_since_pause: u32,
    /// The number of blocks in memory that the reader may have ahead of it.
    pub window_limit: u32,
    /// True if another reader is scanning the same partition.
    pub has_other_readers: bool,
}

impl ReadAhead {
    pub fn new(cache: Arc<Cache>) -> Self {
        Self { cache, readers: Mutex::default() }
    }

    /// Records the read of a block, and starts read-ahead if the read is sequential.
    pub fn record_read(&self, partition: &Arc<Partition>, entry: Entry, block: u32, access: Access) -> ReadPattern {
        let now = Instant::now();
        let position = BlockPosition { entry, block };
        let mut readers = self.readers.lock();
        let steps_to_here =
            |reader: &SequentialReader| (reader.partition == partition.id).then(|| reader.steps_to(position))?;
        let longest = readers
            .iter()
            .enumerate()
            .filter_map(|(index, reader)| Some((reader.blocks_read, index, steps_to_here(reader)?)))
            .max();
        let Some((_, index, steps)) = longest else {
            readers.retain(|reader| now - reader.last_advanced < FORGET_AFTER);
            if readers.len() >= MAX_READERS
                && let Some(shortest) =
                    (0..readers.len()).min_by_key(|index| (readers[*index].blocks_read, readers[*index].last_advanced))
            {
                readers.swap_remove(shortest);
            }
            readers.push(SequentialReader::new(partition.id.clone(), position, now));
            return ReadPattern::default();
        };
        if steps == 0 {
            return ReadPattern::default();
        }
        readers[index].advance(position, steps, now);
        let window_limit = window_limit(&readers, index, self.cache.read_ahead_budget() / BLOCK_BYTES, now);
        let has_other_readers = readers.iter().enumerate().any(|(other_index, other)| {
            other_index != index
                && other.is_scanning()
                && now - other.last_advanced < GONE_AFTER
                && other.partition == partition.id
        });
        let reader = &mut readers[index];
        match access {
            Access::Now => reader.leased.drain(..).for_each(|read| self.cache.record_use(&read.entry, read.block)),
            Access::Leased => reader.leased.push(position),
        }
        let mut scanned = reader.blocks_read.saturating_add(reader.unread_blocks());
        let view = partition.cached_view();
        reader.load_ahead(
            window_limit,
            |key| view.successor(key).filter(|next| !next.key.is_attached()).copied(),
            |entry, blocks| {
                let is_long_scan = scanned > LONG_SCAN_BLOCKS && !has_other_readers;
                let load_kind = if is_long_scan { LoadKind::LongScan } else { LoadKind::ReadAhead };
                scanned = scanned.saturating_add(blocks.end - blocks.start);
                self.cache.read_ahead(partition, entry, blocks, load_kind)
            },
        );
        ReadPattern { blocks_since_pause: reader.blocks_since_pause(), window_limit, has_other_readers }
    }
}

/// Returns how many of the budget's blocks one reader may have ahead of it.
///
/// Active readers share the budget evenly. A reader takes its share only as the others use up their blocks, since it
/// would otherwise evict those, but it can always have half of what it would get if every reader were active.
fn window_limit(readers: &[SequentialReader], index: usize, budget: u64, now: Instant) -> u32 {
    let mut active = 1;
    let mut expected = 1;
    let mut unread = 0;
    for (_, other) in readers.iter().enumerate().filter(|(other, _)| *other != index) {
        if other.is_expected_back(now) {
            active += u64::from(other.is_active(now));
            expected += 1;
            unread += u64::from(other.unread_blocks());
        }
    }
    let limit = budget.saturating_sub(unread).max(budget / expected / 2).min(budget / active);
    limit.try_into().unwrap_or(u32::MAX)
}

#[cfg(test)]
mod tests {
    use coldlog_format::kafka::{PartitionId, Topic, Uuid};

    use super::*;

    /// Runs readers in turn, each of which reads one block in `round`. Returns the most blocks that were unread at once.
    fn most_unread(count: usize, round: Duration) -> u32 {
        let entry = Entry { size: 1000 * BLOCK_BYTES, ..Entry::example(0..1000, 0, 0) };
        let partition = PartitionId { topic: Topic::new("t").unwrap(), topic_id: Uuid::ZERO, number: 0 };
        let mut now = Instant::now();
        let start = BlockPosition { entry, block: 0 };
        let mut readers: Vec<_> = (0..count).map(|_| SequentialReader::new(partition.clone(), start, now)).collect();
        let mut most = 0;
        for block in 1..30 {
            for index in 0..count {
                now += round / count as u32;
                readers[index].advance(BlockPosition { entry, block }, 1, now);
                let limit = window_limit(&readers, index, 160, now);
                readers[index].load_ahead(limit, |_| None, |_, _| true);
                most = most.max(readers.iter().map(SequentialReader::unread_blocks).sum());
            }
        }
        most
    }

    #[test]
    fn readers_of_any_number_and_speed_use_the_budget_and_keep_within_it() {
        for (count, round_ms) in [(1, 2), (8, 16), (32, 64), (32, 3000), (200, 10_000)] {
            let most = most_unread(count, Duration::from_millis(round_ms));
            assert!((100..=168).contains(&most), "{most} blocks for {count} readers");
        }
    }
}
