//! The state of one sequential reader: where it is, how fast it reads, and what has been requested for it.

use std::time::Duration;

use coldlog_format::{
    kafka::PartitionId,
    segment::{Entry, SegmentKey},
};
use tokio::time::Instant;

/// The number of blocks that a single fetch can touch. Read-ahead begins only after this many.
const SINGLE_SEEK_BLOCKS: u32 = 2;
/// The furthest that blocks are loaded ahead of one reader.
const MAX_WINDOW_BLOCKS: u32 = 256;
/// The window holds at most what the reader reads in about this time, so that its blocks are not evicted as abandoned.
const MAX_WINDOW_TIME: Duration = Duration::from_secs(20);
/// The window that one connection to a cloud store can keep full. A larger one needs several requests at once.
const WINDOW_BLOCKS_PER_CONNECTION: u32 = 32;
const MIN_REQUEST_BLOCKS: u32 = 5;
/// A request arrives at the speed of one connection, so a fast reader would wait for the end of a larger one.
const MAX_REQUEST_BLOCKS: u32 = 14;
/// How far behind a reader's position a read still counts as that reader's.
///
/// A fetch starts slightly before the end of the previous one, and consumers at nearby positions count as one reader.
/// The blocks that were shared with the reader in advance are added to this.
const BLOCKS_TOLERATED_BEHIND: u32 = 16;
/// How far ahead of a reader's position a read still counts as that reader's.
const BLOCKS_TOLERATED_AHEAD: u32 = 2;
/// If a reader is idle for this long, the shared blocks that it was given count as expired.
const PAUSE_THRESHOLD: Duration = Duration::from_secs(1);
/// The idle time after which a reader no longer gets a share of the read-ahead budget.
const IDLE_AFTER: Duration = Duration::from_secs(2);

/// A series of reads of consecutive blocks.
pub struct SequentialReader {
    pub partition: PartitionId,
    pub blocks_read: u32,
    pub last_advanced: Instant,
    /// The blocks that were shared with the reader in advance, and that it may not have copied yet.
    pub leased: Vec<BlockPosition>,
    started: Instant,
    /// The furthest block that was read.
    furthest: BlockPosition,
    /// The value of `blocks_read` at the last pause.
    blocks_read_at_pause: u32,
    /// The number of blocks that were read in about the last `MAX_WINDOW_TIME`, as a decaying sum.
    recent_blocks: f32,
    /// The first block that has not been requested. It may be just past the end of its segment.
    next_to_load: BlockPosition,
    /// The number of blocks between `furthest` and `next_to_load`.
    blocks_ahead: u32,
}

/// One block of a segment copy.
#[derive(Clone, Copy)]
pub struct BlockPosition {
    pub entry: Entry,
    pub block: u32,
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
    pub fn new(partition: PartitionId, start: BlockPosition, now: Instant) -> Self {
        Self {
            partition,
            furthest: start,
            blocks_read: 1,
            recent_blocks: 1.0,
            leased: Vec::new(),
            started: now,
            blocks_read_at_pause: SINGLE_SEEK_BLOCKS,
            next_to_load: start.next(),
            blocks_ahead: 0,
            last_advanced: now,
        }
    }

    /// Returns by how many blocks a read at `position` advances this reader, or `None` if the read is unrelated.
    pub fn steps_to(&self, position: BlockPosition) -> Option<u32> {
        let current = self.furthest.block;
        let from = self.furthest.entry.key;
        let to = position.entry.key;
        if from == to {
            return (current.saturating_sub(BLOCKS_TOLERATED_BEHIND + self.leased.len() as u32)
                ..=current + BLOCKS_TOLERATED_AHEAD)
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

    /// Returns true if the reader has read more than a single seek does.
    pub fn is_scanning(&self) -> bool {
        self.sequential_blocks() > 0
    }

    /// Returns true if the reader is scanning, and has advanced recently.
    pub fn is_active(&self, now: Instant) -> bool {
        self.is_scanning() && now - self.last_advanced < IDLE_AFTER
    }

    /// Returns true if the reader is active, or has been idle for no longer than its speed explains.
    pub fn is_expected_back(&self, now: Instant) -> bool {
        let idle_blocks = (now - self.last_advanced).div_duration_f32(MAX_WINDOW_TIME) * self.recent_blocks;
        self.is_active(now) || self.is_scanning() && idle_blocks < 4.0
    }

    /// Returns the number of blocks that were requested for the reader and that it has not read.
    pub fn unread_blocks(&self) -> u32 {
        self.blocks_ahead + self.leased.len() as u32
    }

    pub fn blocks_since_pause(&self) -> u32 {
        self.blocks_read.saturating_sub(self.blocks_read_at_pause)
    }

    pub fn advance(&mut self, position: BlockPosition, steps: u32, now: Instant) {
        if now - self.last_advanced >= PAUSE_THRESHOLD {
            self.blocks_read_at_pause = self.blocks_read;
        }
        // The blocks of a reader that seemed to have left may have been evicted, so they are requested again.
        let may_have_lost_blocks = !self.is_expected_back(now);
        let decay = (-(now - self.last_advanced).div_duration_f32(MAX_WINDOW_TIME)).exp();
        self.recent_blocks = self.recent_blocks * decay + steps as f32;
        self.furthest = position;
        self.blocks_read = self.blocks_read.saturating_add(steps);
        self.last_advanced = now;
        self.blocks_ahead = self.blocks_ahead.saturating_sub(steps);
        let next = self.next_to_load;
        if !may_have_lost_blocks && next.entry.key == position.entry.key && next.block > position.block {
            self.blocks_ahead = next.block - position.block - 1;
        } else if may_have_lost_blocks || next.entry.key.end <= position.entry.key.end {
            self.next_to_load = position.next();
            self.blocks_ahead = 0;
        }
    }

    /// Returns about how many blocks the reader will read in `MAX_WINDOW_TIME`, at its recent speed.
    fn blocks_needed_soon(&self) -> u32 {
        // The sum falls short by its oldest part while the reader is younger than that time.
        let age = (self.last_advanced - self.started).div_duration_f32(MAX_WINDOW_TIME);
        (self.recent_blocks / (1.0 - (-age).exp())).ceil() as u32
    }

    /// Returns the size of the next request. Stores charge for each request, so it is as large as it can be and still
    /// arrive in time: the further ahead it begins, and the slower the reader can be, the larger it is.
    fn request_blocks(&self, window: u32, full_window: u32) -> u32 {
        let in_time = self.blocks_ahead * WINDOW_BLOCKS_PER_CONNECTION / full_window.max(1);
        // A request is smaller than the window, so that it downloads while earlier blocks are being read.
        in_time.clamp(MIN_REQUEST_BLOCKS, MAX_REQUEST_BLOCKS).min(window * 3 / 5).max(1)
    }

    /// Requests blocks until the window is full, no segment follows, or `load` returns false.
    ///
    /// The window is the number of blocks to keep loaded ahead of the reader. It is the cube of the number of blocks
    /// that were read sequentially, up to `max_blocks` and to what the reader will need soon.
    pub fn load_ahead(
        &mut self,
        max_blocks: u32,
        successor: impl Fn(&SegmentKey) -> Option<Entry>,
        mut load: impl FnMut(Entry, std::ops::Range<u32>) -> bool,
    ) {
        let limit = max_blocks.saturating_sub(self.leased.len() as u32).min(MAX_WINDOW_BLOCKS);
        let full_window = self.blocks_needed_soon().min(limit);
        let window = self.sequential_blocks().saturating_pow(3).min(full_window);
        loop {
            let request = self.request_blocks(window, full_window);
            if self.blocks_ahead + request > window {
                return;
            }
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

    use coldlog_format::{
        kafka::{Offset, Topic, Uuid},
        segment::BLOCK_BYTES,
    };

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

    fn scan(blocks: u64, read: usize) -> (Vec<u32>, usize) {
        scan_at(100, blocks, read)
    }

    /// Reads the first `read` blocks of eight segments. Returns the request sizes and the number of blocks that missed.
    fn scan_at(blocks_per_second: u32, blocks: u64, read: usize) -> (Vec<u32>, usize) {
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
            let now = reader.last_advanced + Duration::from_secs(1) / blocks_per_second;
            reader.advance(position, reader.steps_to(position).unwrap(), now);
            let successor = |key: &SegmentKey| (key.end < Offset(8000)).then(|| segment(key.end.0 / 1000, blocks));
            reader.load_ahead(MAX_WINDOW_BLOCKS, successor, |entry, range| {
                requests.push(range.len() as u32);
                assert!(range.into_iter().all(|block| loaded.insert((entry.key, block))), "loaded twice");
                true
            });
            assert!(reader.blocks_ahead <= MAX_WINDOW_BLOCKS + MAX_REQUEST_BLOCKS / 4);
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
        assert!(requests.len() <= 90, "{requests:?}");
    }

    #[test]
    fn the_requests_that_a_fast_reader_needs_first_are_small() {
        let (requests, _) = scan_at(1000, 1000, 10);
        assert_eq!(requests[..6], [1, 4, 4, 5, 5, 5]);
        assert!(requests.is_sorted() && requests.last() == Some(&MAX_REQUEST_BLOCKS), "{requests:?}");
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

    /// Reads blocks at a steady pace. Returns the blocks that the last read requested.
    fn read_steadily(reader: &mut SequentialReader, blocks: std::ops::Range<u32>, each: Duration) -> Vec<u32> {
        let mut requested = Vec::new();
        for block in blocks {
            requested.clear();
            reader.advance(BlockPosition { entry: segment(0, 1000), block }, 1, reader.last_advanced + each);
            reader.load_ahead(
                MAX_WINDOW_BLOCKS,
                |_| None,
                |_, range| {
                    requested.extend(range);
                    true
                },
            );
        }
        requested
    }

    #[test]
    fn a_slow_reader_gets_only_the_blocks_that_it_will_soon_read() {
        let mut reader = reader_from(BlockPosition { entry: segment(0, 1000), block: 0 }, Instant::now());
        read_steadily(&mut reader, 1..300, Duration::from_secs(1));
        assert!((9..=21).contains(&reader.unread_blocks()), "{}", reader.unread_blocks());
        assert!(reader.is_expected_back(reader.last_advanced + Duration::from_secs(3)));
    }

    #[test]
    fn a_fast_reader_that_returns_after_a_pause_has_its_window_requested_again() {
        let mut reader = reader_from(BlockPosition { entry: segment(0, 1000), block: 0 }, Instant::now());
        read_steadily(&mut reader, 1..300, Duration::from_millis(2));
        assert!(reader.unread_blocks() > 200);
        assert_eq!(read_steadily(&mut reader, 300..301, Duration::from_secs(3)).first(), Some(&301));
    }

    #[test]
    fn a_scan_runs_ahead_across_small_segments() {
        assert_eq!(scan(1, 8), (vec![1; 5], 3));
    }
}
