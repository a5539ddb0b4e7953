//! Read-ahead. Kafka opens a new stream for each fetch, so a reader is known only by the blocks that it touches.
//!
//! A trail follows consecutive blocks, from one segment into the next. The longer it gets, the further ahead it loads
//! and the larger its requests are. A lone seek loads nothing ahead.

use std::{sync::Arc, time::Duration};

use coldlog_format::{
    kafka::PartitionId,
    segment::{BLOCK_BYTES, Entry, SegmentKey},
};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{
    cache::{Cache, Delivery},
    index::Partition,
};

/// All in blocks. One fetch can touch two or three without being part of a scan.
const LONE_SEEK: u32 = 2;
const MAX_WINDOW: u32 = 256;
/// Stores charge by the request, so a request grows to this before more than two run side by side.
const THRIFTY_REQUEST: u32 = 16;
const MAX_REQUEST: u32 = 32;
/// A fetch starts a little before the last one ended, and readers that travel together share a trail.
const SLACK_BEHIND: u32 = 16;
const SLACK_AHEAD: u32 = 2;

/// A reader that pauses for this long lets the files that it was lent expire.
const PAUSE: Duration = Duration::from_secs(1);

const MAX_TRAILS: usize = 1024;
/// A trail that is still for this long no longer counts when the room is shared out.
const IDLE_AFTER: Duration = Duration::from_secs(2);
/// By then, what it loaded may be evicted.
const FORGET_AFTER: Duration = Duration::from_secs(60);

pub struct ReadAhead {
    cache: Arc<Cache>,
    trails: Mutex<Vec<Trail>>,
}

struct Trail {
    partition: PartitionId,
    /// The furthest block read.
    at: Place,
    length: u32,
    /// What `length` was at the last pause.
    paused_at: u32,
    /// The first block not yet asked for, which may be just past its segment's end.
    frontier: Place,
    /// How many blocks lie between `at` and `frontier`.
    lead: u32,
    moved: Instant,
}

#[derive(Clone, Copy)]
struct Place {
    entry: Entry,
    block: u32,
}

impl ReadAhead {
    pub fn new(cache: Arc<Cache>) -> Self {
        Self { cache, trails: Mutex::default() }
    }

    /// Gives for how many blocks the reader has scanned without a pause, or 0 if it is no further than its trail was.
    pub fn follow(&self, partition: &Partition, entry: Entry, block: u32, delivery: Delivery) -> u32 {
        let now = Instant::now();
        let place = Place { entry, block };
        let mut trails = self.trails.lock();
        let steps_to_here = |trail: &Trail| (trail.partition == partition.id).then(|| trail.steps_to(place))?;
        let longest =
            trails.iter().enumerate().filter_map(|(at, trail)| Some((trail.length, at, steps_to_here(trail)?))).max();
        let Some((_, at, steps)) = longest else {
            trails.retain(|trail| now - trail.moved < FORGET_AFTER);
            if trails.len() >= MAX_TRAILS
                && let Some(shortest) = (0..trails.len()).min_by_key(|at| (trails[*at].length, trails[*at].moved))
            {
                trails.swap_remove(shortest);
            }
            trails.push(Trail::new(partition.id.clone(), place, now));
            return 0;
        };
        if steps == 0 {
            return 0;
        }
        trails[at].advance(place, steps, now);
        let scans = trails.iter().filter(|trail| trail.length > LONE_SEEK && now - trail.moved < IDLE_AFTER).count();
        let share = self.cache.room_ahead(delivery) / BLOCK_BYTES / scans.max(1) as u64;
        let view = partition.known();
        trails[at].load_ahead(
            share.min(MAX_WINDOW.into()) as u32,
            |key| view.successor(key).copied(),
            |entry, blocks| self.cache.read_ahead(&partition.id, entry, blocks, delivery),
        );
        trails[at].unpaused()
    }
}

impl Place {
    fn next(self) -> Self {
        Self { block: self.block + 1, ..self }
    }

    /// About where a reader comes in from the segment before, which may overlap this one.
    fn entering(entry: Entry, from: &SegmentKey) -> Self {
        let skipped = i128::from((from.end - entry.key.start).max(0)) * i128::from(entry.blocks());
        Self { entry, block: (skipped / i128::from(entry.key.end - entry.key.start)) as u32 }
    }
}

impl Trail {
    fn new(partition: PartitionId, at: Place, now: Instant) -> Self {
        Self { partition, at, length: 1, paused_at: LONE_SEEK, frontier: at.next(), lead: 0, moved: now }
    }

    /// How far forward a read of `place` takes this trail, if it belongs to it.
    fn steps_to(&self, place: Place) -> Option<u32> {
        let at = self.at.block;
        let from = self.at.entry.key;
        let to = place.entry.key;
        if from == to {
            return (at.saturating_sub(SLACK_BEHIND)..=at + SLACK_AHEAD)
                .contains(&place.block)
                .then(|| place.block.saturating_sub(at));
        }
        let left = self.at.entry.blocks().saturating_sub(at);
        let crosses = left <= SLACK_AHEAD && to.start <= from.end && to.end > from.end;
        (crosses && (to.start < from.end || place.block < SLACK_AHEAD)).then_some(left.max(1))
    }

    fn grown(&self) -> u32 {
        self.length.saturating_sub(LONE_SEEK)
    }

    fn unpaused(&self) -> u32 {
        self.length.saturating_sub(self.paused_at)
    }

    fn advance(&mut self, place: Place, steps: u32, now: Instant) {
        if now - self.moved >= PAUSE {
            self.paused_at = self.length;
        }
        (self.at, self.length, self.moved) = (place, self.length.saturating_add(steps), now);
        self.lead = self.lead.saturating_sub(steps);
        if self.frontier.entry.key == place.entry.key && self.frontier.block > place.block {
            self.lead = self.frontier.block - place.block - 1;
        } else if self.frontier.entry.key.end <= place.entry.key.end {
            (self.frontier, self.lead) = (place.next(), 0);
        }
    }

    fn load_ahead(
        &mut self,
        most: u32,
        successor: impl Fn(&SegmentKey) -> Option<Entry>,
        mut load: impl FnMut(Entry, std::ops::Range<u32>) -> bool,
    ) {
        let window = self.grown().saturating_pow(2).min(most);
        // At least two requests fit, so that one runs while the other is read.
        let request = (window / 4).clamp(THRIFTY_REQUEST, MAX_REQUEST).min(window / 2).max(1);
        while self.lead + request <= window {
            let Place { entry, block } = self.frontier;
            if block >= entry.blocks() {
                let Some(next) = successor(&entry.key) else { return };
                self.frontier = Place::entering(next, &entry.key);
                continue;
            }
            // A short remainder joins the request before it.
            let end = if entry.blocks() - block <= request + request / 4 { entry.blocks() } else { block + request };
            if !load(entry, block..end) {
                return;
            }
            self.frontier.block = end;
            self.lead += end - block;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use coldlog_format::kafka::{Topic, Uuid};

    use super::*;

    fn segment(number: i64, blocks: u64) -> Entry {
        Entry { size: blocks * BLOCK_BYTES, ..Entry::example(number * 1000..(number + 1) * 1000, 0, 0) }
    }

    fn trail_from(start: Place, now: Instant) -> Trail {
        Trail::new(PartitionId { topic: Topic::new("t").unwrap(), topic_id: Uuid::ZERO, number: 0 }, start, now)
    }

    /// Reads the first `read` blocks of eight segments. Gives the requests, and the blocks that were not loaded ahead.
    fn scan(blocks: u64, read: usize) -> (Vec<u32>, usize) {
        let mut places =
            (0..8).flat_map(|at| (0..blocks as u32).map(move |block| Place { entry: segment(at, blocks), block }));
        let start = places.next().unwrap();
        let now = Instant::now();
        let mut trail = trail_from(start, now);
        let mut loaded = HashSet::new();
        let mut requests = Vec::new();
        let mut missed = 1;
        for place in places.take(read - 1) {
            missed += usize::from(!loaded.contains(&(place.entry.key, place.block)));
            trail.advance(place, trail.steps_to(place).unwrap(), now);
            let successor = |key: &SegmentKey| (key.end < 8000).then(|| segment(key.end / 1000, blocks));
            trail.load_ahead(MAX_WINDOW, successor, |entry, range| {
                requests.push(range.len() as u32);
                assert!(range.into_iter().all(|block| loaded.insert((entry.key, block))), "loaded twice");
                true
            });
            assert!(trail.lead <= MAX_WINDOW + MAX_REQUEST / 4);
        }
        (requests, missed)
    }

    #[test]
    fn a_lone_seek_loads_nothing_ahead() {
        assert_eq!(scan(128, 2), (vec![], 2));
        assert_eq!(scan(128, 3), (vec![1], 3));
    }

    #[test]
    fn a_scan_never_misses_again_and_takes_few_requests() {
        let (requests, missed) = scan(128, 1024);
        assert_eq!((requests.iter().sum::<u32>(), missed), (1021, 3));
        assert!(requests.len() <= 48, "{requests:?}");
    }

    #[test]
    fn a_pause_ends_the_lending_ahead_but_not_the_reading_ahead() {
        let place = |block| Place { entry: segment(0, 128), block };
        let now = Instant::now();
        let mut trail = trail_from(place(0), now);
        trail.advance(place(20), 20, now + PAUSE / 2);
        assert_eq!((trail.unpaused(), trail.grown()), (19, 19));
        trail.advance(place(21), 1, now + 2 * PAUSE);
        assert_eq!((trail.unpaused(), trail.grown()), (1, 20));
    }

    #[test]
    fn a_scan_runs_ahead_across_small_segments() {
        assert_eq!(scan(1, 8), (vec![1; 5], 3));
    }
}
