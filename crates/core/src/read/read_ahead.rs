//! Detects sequential reads and loads the blocks that they will need next.
//!
//! Kafka opens a new stream for each fetch, so a sequential reader can be recognized only by the blocks that it reads.
//! It is tracked across consecutive blocks and from one segment into the next. The more it has read, the further ahead
//! blocks are loaded and the larger the requests become. A single seek loads nothing ahead.

use std::{sync::Arc, time::Duration};

use coldlog_format::{
    kafka::PartitionId,
    segment::{BLOCK_BYTES, Entry, SegmentKey},
};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{
    cache::{Cache, Delivery, LoadKind},
    index::Partition,
};

/// The number of blocks that a single fetch can touch. Read-ahead begins only after this many.
const SINGLE_SEEK_BLOCKS: u32 = 2;
/// The furthest that blocks are loaded ahead of one reader.
const MAX_WINDOW_BLOCKS: u32 = 256;
/// Requests grow to this size before their number grows, because stores charge for each request.
const PREFERRED_REQUEST_BLOCKS: u32 = 12;
/// The number of requests in a large window. A connection to a store is much slower than a consumer.
const REQUESTS_PER_WINDOW: u32 = 12;
/// The number of blocks after which a reader counts as a long scan.
const LONG_SCAN_BLOCKS: u32 = 32;
/// How far behind a reader's position a read still counts as that reader's.
///
/// A fetch starts slightly before the end of the previous one, and consumers at nearby positions count as one reader.
const BLOCKS_TOLERATED_BEHIND: u32 = 16;
/// How far ahead of a reader's position a read still counts as that reader's.
const BLOCKS_TOLERATED_AHEAD: u32 = 2;

/// If a reader is idle for this long, the shared blocks that it was given count as expired.
const PAUSE_THRESHOLD: Duration = Duration::from_secs(1);

const MAX_READERS: usize = 1024;
/// The idle time after which a reader no longer gets a share of the read-ahead budget.
const IDLE_AFTER: Duration = Duration::from_secs(2);
/// The idle time after which a reader no longer makes its partition count as having several readers.
const GONE_AFTER: Duration = Duration::from_secs(10);
/// The idle time after which a reader is forgotten. Its blocks may have been evicted by then.
const FORGET_AFTER: Duration = Duration::from_secs(60);

/// Tracks the sequential readers of all partitions, and starts their read-ahead.
pub struct ReadAhead {
    cache: Arc<Cache>,
    readers: Mutex<Vec<SequentialReader>>,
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

/// A series of reads of consecutive blocks.
struct SequentialReader {
    partition: PartitionId,
    /// The furthest block that was read.
    furthest: BlockPosition,
    blocks_read: u32,
    /// The value of `blocks_read` at the last pause.
    blocks_read_at_pause: u32,
    /// The first block that has not been requested. It may be just past the end of its segment.
    next_to_load: BlockPosition,
    /// The number of blocks between `furthest` and `next_to_load`.
    blocks_ahead: u32,
    last_advanced: Instant,
}

#[derive(Clone, Copy)]
struct BlockPosition {
    entry: Entry,
    block: u32,
}

impl ReadAhead {
    pub fn new(cache: Arc<Cache>) -> Self {
        Self { cache, readers: Mutex::default() }
    }

    /// Records the read of a block, and starts read-ahead if the read is sequential.
    pub fn record_read(&self, partition: &Partition, entry: Entry, block: u32, delivery: Delivery) -> ReadPattern {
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
        let scans = readers
            .iter()
            .filter(|reader| reader.blocks_read > SINGLE_SEEK_BLOCKS && now - reader.last_advanced < IDLE_AFTER)
            .count();
        let share = self.cache.read_ahead_budget() / BLOCK_BYTES / scans.max(1) as u64;
        let window_limit = share.min(MAX_WINDOW_BLOCKS.into()) as u32;
        let has_other_readers = readers.iter().enumerate().any(|(other_index, other)| {
            other_index != index
                && other.blocks_read > SINGLE_SEEK_BLOCKS
                && now - other.last_advanced < GONE_AFTER
                && other.partition == partition.id
        });
        let reader = &mut readers[index];
        let is_long_scan = reader.blocks_read > LONG_SCAN_BLOCKS && !has_other_readers;
        let load_kind = if is_long_scan { LoadKind::LongScan } else { LoadKind::ReadAhead };
        let view = partition.cached_view();
        reader.load_ahead(
            window_limit,
            |key| view.successor(key).copied(),
            |entry, blocks| self.cache.read_ahead(&partition.id, entry, blocks, delivery, load_kind),
        );
        ReadPattern { blocks_since_pause: reader.blocks_since_pause(), window_limit, has_other_readers }
    }
}

impl BlockPosition {
    fn next(self) -> Self {
        Self { block: self.block + 1, ..self }
    }

    /// Estimates the block at which a reader enters `entry` from the previous segment, which may overlap it.
    fn entry_point(entry: Entry, from: &SegmentKey) -> Self {
        let skipped = i128::from((from.end - entry.key.start).max(0)) * i128::from(entry.blocks());
        Self { entry, block: (skipped / i128::from(entry.key.end - entry.key.start)) as u32 }
    }
}

impl SequentialReader {
    fn new(partition: PartitionId, start: BlockPosition, now: Instant) -> Self {
        Self {
            partition,
            furthest: start,
            blocks_read: 1,
            blocks_read_at_pause: SINGLE_SEEK_BLOCKS,
            next_to_load: start.next(),
            blocks_ahead: 0,
            last_advanced: now,
        }
    }

    /// Returns by how many blocks a read at `position` advances this reader, or `None` if the read is unrelated.
    fn steps_to(&self, position: BlockPosition) -> Option<u32> {
        let current = self.furthest.block;
        let from = self.furthest.entry.key;
        let to = position.entry.key;
        if from == to {
            return (current.saturating_sub(BLOCKS_TOLERATED_BEHIND)..=current + BLOCKS_TOLERATED_AHEAD)
                .contains(&position.block)
                .then(|| position.block.saturating_sub(current));
        }
        let blocks_left = self.furthest.entry.blocks().saturating_sub(current);
        let crosses = blocks_left <= BLOCKS_TOLERATED_AHEAD && to.start <= from.end && to.end > from.end;
        (crosses && (to.start < from.end || position.block < BLOCKS_TOLERATED_AHEAD)).then_some(blocks_left.max(1))
    }

    /// Returns the number of blocks that the reader has read beyond those of a single seek.
    fn sequential_blocks(&self) -> u32 {
        self.blocks_read.saturating_sub(SINGLE_SEEK_BLOCKS)
    }

    fn blocks_since_pause(&self) -> u32 {
        self.blocks_read.saturating_sub(self.blocks_read_at_pause)
    }

    fn advance(&mut self, position: BlockPosition, steps: u32, now: Instant) {
        if now - self.last_advanced >= PAUSE_THRESHOLD {
            self.blocks_read_at_pause = self.blocks_read;
        }
        self.furthest = position;
        self.blocks_read = self.blocks_read.saturating_add(steps);
        self.last_advanced = now;
        self.blocks_ahead = self.blocks_ahead.saturating_sub(steps);
        if self.next_to_load.entry.key == position.entry.key && self.next_to_load.block > position.block {
            self.blocks_ahead = self.next_to_load.block - position.block - 1;
        } else if self.next_to_load.entry.key.end <= position.entry.key.end {
            self.next_to_load = position.next();
            self.blocks_ahead = 0;
        }
    }

    /// Requests blocks until the window is full, no segment follows, or `load` returns false.
    ///
    /// The window is the number of blocks to keep loaded ahead of the reader. It is the square of the number of blocks
    /// that were read sequentially, up to `max_blocks`.
    fn load_ahead(
        &mut self,
        max_blocks: u32,
        successor: impl Fn(&SegmentKey) -> Option<Entry>,
        mut load: impl FnMut(Entry, std::ops::Range<u32>) -> bool,
    ) {
        let window = self.sequential_blocks().saturating_pow(2).min(max_blocks);
        // A request is smaller than the window, so that it downloads while earlier blocks are being read.
        let request = (window / REQUESTS_PER_WINDOW).max(PREFERRED_REQUEST_BLOCKS).min(window * 3 / 5).max(1);
        while self.blocks_ahead + request <= window {
            let BlockPosition { entry, block } = self.next_to_load;
            if block >= entry.blocks() {
                let Some(next) = successor(&entry.key) else { return };
                self.next_to_load = BlockPosition::entry_point(next, &entry.key);
                continue;
            }
            // A short remainder of the segment is added to this request.
            let end = if entry.blocks() - block <= request + request / 4 { entry.blocks() } else { block + request };
            if !load(entry, block..end) {
                return;
            }
            self.next_to_load.block = end;
            self.blocks_ahead += end - block;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use coldlog_format::kafka::{Offset, Topic, Uuid};

    use super::*;

    fn segment(number: i64, blocks: u64) -> Entry {
        Entry { size: blocks * BLOCK_BYTES, ..Entry::example(number * 1000..(number + 1) * 1000, 0, 0) }
    }

    fn reader_from(start: BlockPosition, now: Instant) -> SequentialReader {
        SequentialReader::new(
            PartitionId { topic: Topic::new("t").unwrap(), topic_id: Uuid::ZERO, number: 0 },
            start,
            now,
        )
    }

    /// Reads the first `read` blocks of eight segments. Returns the request sizes and the number of blocks that missed.
    fn scan(blocks: u64, read: usize) -> (Vec<u32>, usize) {
        let mut positions = (0..8).flat_map(|index| {
            (0..blocks as u32).map(move |block| BlockPosition { entry: segment(index, blocks), block })
        });
        let start = positions.next().unwrap();
        let now = Instant::now();
        let mut reader = reader_from(start, now);
        let mut loaded = HashSet::new();
        let mut requests = Vec::new();
        let mut missed = 1;
        for position in positions.take(read - 1) {
            missed += usize::from(!loaded.contains(&(position.entry.key, position.block)));
            reader.advance(position, reader.steps_to(position).unwrap(), now);
            let successor = |key: &SegmentKey| (key.end < Offset(8000)).then(|| segment(key.end.0 / 1000, blocks));
            reader.load_ahead(MAX_WINDOW_BLOCKS, successor, |entry, range| {
                requests.push(range.len() as u32);
                assert!(range.into_iter().all(|block| loaded.insert((entry.key, block))), "loaded twice");
                true
            });
            assert!(reader.blocks_ahead <= MAX_WINDOW_BLOCKS + MAX_WINDOW_BLOCKS / REQUESTS_PER_WINDOW / 4);
        }
        (requests, missed)
    }

    #[test]
    fn a_single_seek_loads_nothing_ahead() {
        assert_eq!(scan(128, 2), (vec![], 2));
        assert_eq!(scan(128, 3), (vec![1], 3));
    }

    #[test]
    fn a_scan_never_misses_again_and_takes_few_requests() {
        let (requests, missed) = scan(128, 1024);
        assert_eq!((requests.iter().sum::<u32>(), missed), (1021, 3));
        assert!(requests.len() <= 64, "{requests:?}");
    }

    #[test]
    fn a_pause_resets_file_sharing_but_not_read_ahead() {
        let position = |block| BlockPosition { entry: segment(0, 128), block };
        let now = Instant::now();
        let mut reader = reader_from(position(0), now);
        reader.advance(position(20), 20, now + PAUSE_THRESHOLD / 2);
        assert_eq!((reader.blocks_since_pause(), reader.sequential_blocks()), (19, 19));
        reader.advance(position(21), 1, now + 2 * PAUSE_THRESHOLD);
        assert_eq!((reader.blocks_since_pause(), reader.sequential_blocks()), (1, 20));
    }

    #[test]
    fn a_scan_runs_ahead_across_small_segments() {
        assert_eq!(scan(1, 8), (vec![1; 5], 3));
    }
}
