//! Finds the first readable record at or after a timestamp.
//!
//! All searches of a process share the limits in [`SearchLimits`], so their memory does not grow with their number.

use std::{
    collections::HashMap,
    num::NonZeroUsize,
    ops::{ControlFlow, Range},
    sync::{Arc, Weak},
};

use coldlog_common::{error::Result, memory_budget::MemoryBudget, runtime::blocking};
use coldlog_format::{
    kafka::{Offset, PartitionId, Topic, batch::NO_TIMESTAMP, epochs::Epochs, record_times},
    segment::SegmentKey,
};
use lru::LruCache;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::{Batch, MAX_RESTARTS, Reader, SegmentReader, batches::BatchReader, miss::ReadMiss, too_many_restarts};
use crate::index::{Lineage, Partition, Span};

const MAX_CACHED_SEGMENTS: NonZeroUsize = NonZeroUsize::new(100_000).unwrap();
const MAX_CONCURRENT_SEARCHES: usize = 32;
const MAX_SEARCHES_PER_TOPIC: usize = 8;
const BATCH_MEMORY_BYTES: u64 = 16 << 20;

/// The limits on the searches that run at once. A search acquires them in the order of the fields.
pub(super) struct SearchLimits {
    /// The slots of each topic that is being searched. A search holds its slots while it downloads, so a topic whose store
    /// is down or whose rate is limited must not get all of `slots`.
    topic_slots: Mutex<HashMap<Topic, Weak<Semaphore>>>,
    /// A slot for each segment that is being searched, since each search holds a block.
    slots: Semaphore,
    /// The budget for the batches that are being searched. A batch that exceeds it is searched alone.
    batch_memory: MemoryBudget,
    /// The lock that is held during a decompression. Only one runs at a time, because the producer chooses the size of
    /// the window or block that the decoder holds.
    decoder: Arc<tokio::sync::Mutex<()>>,
}

impl Default for SearchLimits {
    fn default() -> Self {
        let slots = Semaphore::new(MAX_CONCURRENT_SEARCHES);
        let batch_memory = MemoryBudget::new(BATCH_MEMORY_BYTES);
        Self { topic_slots: Mutex::default(), slots, batch_memory, decoder: Arc::default() }
    }
}

impl SearchLimits {
    /// Returns the topic's slots, which last for as long as a search refers to them.
    fn slots_of(&self, topic: &Topic) -> Arc<Semaphore> {
        let mut topic_slots = self.topic_slots.lock();
        topic_slots.get(topic).and_then(Weak::upgrade).unwrap_or_else(|| {
            let slots = Arc::new(Semaphore::new(MAX_SEARCHES_PER_TOPIC));
            topic_slots.retain(|_, slots| slots.strong_count() > 0);
            topic_slots.insert(topic.clone(), Arc::downgrade(&slots));
            slots
        })
    }
}

/// The record that a search by timestamp found.
pub struct TimedOffset {
    /// The record's offset.
    pub offset: Offset,
    /// The record's timestamp.
    pub timestamp: i64,
    /// The gap just before the record, if there is one. A missing record in it may have been the true result.
    pub after_gap: Option<Range<Offset>>,
    /// True if the record's segment is stored encrypted.
    pub is_encrypted: bool,
}

/// A cache for spans whose index entry has no timestamp. It holds the newest timestamp that a scan found in each, so
/// that a search for a later time can skip the span.
pub(super) struct ScannedTimes(Mutex<LruCache<SpanKey, i64>>);

#[derive(PartialEq, Eq, Hash)]
struct SpanKey {
    partition: PartitionId,
    segment: SegmentKey,
    offsets: Range<Offset>,
}

impl Default for ScannedTimes {
    fn default() -> Self {
        Self(Mutex::new(LruCache::sparse(MAX_CACHED_SEGMENTS)))
    }
}

/// The result of searching some batches for a timestamp.
enum SearchResult {
    Found { offset: Offset, timestamp: i64 },
    AllOlder { newest: i64 },
}

impl Reader {
    /// Returns the first record whose timestamp is at least `timestamp`, or `None` if all records are older.
    pub async fn offset_for_time(
        self: &Arc<Self>,
        partition: &Arc<Partition>,
        history: &Epochs,
        timestamp: i64,
    ) -> Result<Option<TimedOffset>> {
        for _ in 0..MAX_RESTARTS {
            let cached = self.lineage(partition, partition.view().await?, history).await?;
            let from = cached.offsets().map_or(Offset::ZERO, |offsets| offsets.start);
            let lineage = self.current_lineage(partition, history, from).await?;
            match self.search(partition, &lineage, timestamp).await {
                Err(error) if ReadMiss::SegmentGone.caused(&error) => {}
                found => return found,
            }
        }
        Err(too_many_restarts(partition))
    }

    async fn search(
        self: &Arc<Self>,
        partition: &Arc<Partition>,
        lineage: &Lineage,
        target_time: i64,
    ) -> Result<Option<TimedOffset>> {
        let view = partition.cached_view();
        for span in &lineage.spans {
            // Earlier releases took a segment's timestamp from batch headers only, so its records may have later ones.
            let corrected = view.facts().corrected_time(&span.entry.key);
            let is_untimed = span.entry.max_timestamp == NO_TIMESTAMP;
            let key =
                || SpanKey { partition: partition.id.clone(), segment: span.entry.key, offsets: span.offsets.clone() };
            let newest = match is_untimed {
                true => self.scanned_times.0.lock().get(&key()).copied(),
                false => corrected.max(Some(span.entry.max_timestamp)),
            };
            if newest.is_some_and(|newest| newest < target_time) {
                continue;
            }
            let log = self.open(partition, &span.entry.key).await?;
            let is_encrypted = log.meta().is_encrypted();
            let from_start = is_untimed || corrected.is_some();
            match search_span(&self.search_limits, &partition.id.topic, log, span, target_time, from_start).await? {
                SearchResult::Found { offset, timestamp } => {
                    let after_gap = lineage.gaps().find(|gap| gap.end == offset);
                    return Ok(Some(TimedOffset { offset, timestamp, after_gap, is_encrypted }));
                }
                SearchResult::AllOlder { newest } if is_untimed => _ = self.scanned_times.0.lock().put(key(), newest),
                SearchResult::AllOlder { .. } => {}
            }
        }
        Ok(None)
    }
}

/// Searches one span. If `from_start` is true, the search begins at the span's first offset, instead of skipping older
/// records by the timestamps in the `.meta`.
async fn search_span(
    limits: &SearchLimits,
    topic: &Topic,
    log: SegmentReader,
    span: &Span,
    target_time: i64,
    from_start: bool,
) -> Result<SearchResult> {
    let topic_slots = limits.slots_of(topic);
    let _topic_slot = topic_slots.acquire().await;
    let _slot = limits.slots.acquire().await;
    let is_untimed = span.entry.max_timestamp == NO_TIMESTAMP;
    let by_time = if from_start { 0 } else { log.meta().position_of_time(target_time) };
    let position = by_time.max(log.meta().position_of_offset(span.offsets.start));
    let mut batches = BatchReader::new(log, position, 0);
    let mut newest = NO_TIMESTAMP;
    while let Some(header) = batches.peek().await? {
        // Magic 0 has no timestamps. No later batch has a timestamp in its header either, because the segment's index
        // entry would then have one.
        if is_untimed && header.magic == 0 {
            break;
        }
        if header.last_offset >= span.offsets.start
            && (header.max_timestamp >= target_time || header.hides_record_times())
        {
            let offsets = span.offsets.clone();
            let reservation = limits.batch_memory.reserve(header.size).await;
            let batch = batches.take(header).await?;
            let decoder = if header.codec() == 0 { None } else { Some(limits.decoder.clone().lock_owned().await) };
            // The closure owns the limits, because it runs to its end even if the search is cancelled.
            let search = move || {
                let result = search_batch(&batch, offsets, target_time);
                drop((batch, decoder, reservation));
                result
            };
            match blocking(search).await? {
                SearchResult::AllOlder { newest: newest_in_batch } => newest = newest.max(newest_in_batch),
                found => return Ok(found),
            }
        } else {
            batches.skip(header)?;
        }
        if header.last_offset + 1 >= span.offsets.end {
            break;
        }
    }
    Ok(SearchResult::AllOlder { newest })
}

fn search_batch(Batch { header, bytes }: &Batch, offsets: Range<Offset>, target_time: i64) -> Result<SearchResult> {
    let mut search = SearchResult::AllOlder { newest: NO_TIMESTAMP };
    record_times::for_each(header, bytes, |record| {
        if let SearchResult::AllOlder { newest } = search
            && offsets.contains(&record.offset)
        {
            search = match record.timestamp {
                timestamp if timestamp >= target_time => SearchResult::Found { offset: record.offset, timestamp },
                timestamp => SearchResult::AllOlder { newest: newest.max(timestamp) },
            };
        }
        if matches!(search, SearchResult::Found { .. }) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    })?;
    Ok(search)
}
