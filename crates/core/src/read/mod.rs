//! Reads archived records by byte position, by offset and by time. A read returns the correct bytes or an error.
//!
//! [`Reader::open`] gives access to the bytes of one segment. [`Reader::fetch`] returns batches from an offset, and
//! every reader of records is built on it. [`Cursor`] repeats it over a range of offsets. If a segment is moved or
//! deleted during a read, the read restarts with a newer view of the index.

mod attached;
mod batches;
mod cursor;
mod fetch;
mod matches;
mod miss;
mod outcomes;
mod read_ahead;
mod segment_reader;
mod stable;
mod time;

use std::{sync::Arc, time::Duration};

pub use batches::Batch;
use coldlog_common::error::{Error, Kind, Result};
use coldlog_format::{
    kafka::{LeaderEpoch, Offset, epochs::Epochs},
    segment::{Entry, StoredMeta},
};
pub use cursor::{BatchRange, Cursor, Selection};
pub use fetch::{AbortedTransaction, FetchQuery, FetchResult, FetchedBatch, MAX_VIEW_AGE};
pub use matches::RecordFilter;
pub use segment_reader::{SegmentChunk, SegmentReader};
use tokio::time::Instant;

use self::{miss::ReadMiss, read_ahead::ReadAhead};
use crate::{
    cache::Cache,
    index::{IndexView, Lineage, Partition, SegmentEpochs},
};

/// The limit on how often a read restarts because a segment was deleted or moved.
const MAX_RESTARTS: usize = 3;

/// Reads the segments of an archive through the cache.
pub struct Reader {
    cache: Arc<Cache>,
    read_ahead: ReadAhead,
    stable_checkpoints: stable::StableCheckpoints,
    scanned_times: time::ScannedTimes,
    search_limits: time::SearchLimits,
}

impl Reader {
    /// Creates a reader.
    pub fn new(cache: Arc<Cache>) -> Arc<Self> {
        Arc::new(Self {
            read_ahead: ReadAhead::new(cache.clone()),
            cache,
            stable_checkpoints: Default::default(),
            scanned_times: Default::default(),
            search_limits: Default::default(),
        })
    }

    /// Lists the partition and returns its lineage under the epoch history, which may be empty.
    ///
    /// If the lineage has a gap at or after the offset `from`, a full listing confirms that gap first.
    pub async fn current_lineage(
        self: &Arc<Self>,
        partition: &Arc<Partition>,
        history: &Epochs,
        from: Offset,
    ) -> Result<Arc<Lineage>> {
        let requested_at = Instant::now();
        let lineage = self.lineage(partition, partition.view_within(Duration::ZERO).await?, history).await?;
        if lineage.offsets().is_none_or(|all| lineage.complete_until(from) >= all.end) {
            return Ok(lineage);
        }
        self.lineage(partition, partition.confirmed_since(requested_at).await?, history).await
    }

    /// Returns the lineage of a view under the epoch history, which may be empty. Fails if the partition is deleted.
    pub async fn lineage(
        self: &Arc<Self>,
        partition: &Arc<Partition>,
        mut view: Arc<IndexView>,
        history: &Epochs,
    ) -> Result<Arc<Lineage>> {
        let epochs_of = |entry| self.epochs_of(partition, entry);
        for _ in 0..MAX_RESTARTS {
            partition.check_not_deleted(&view)?;
            match view.lineage(history, partition.visibility(), epochs_of).await {
                Err(error) if ReadMiss::SegmentGone.caused(&error) => view = partition.cached_view(),
                lineage => return lineage,
            }
        }
        Err(too_many_restarts(partition))
    }

    /// Returns the leader epochs that a segment's `.meta` records.
    pub async fn epochs_of(self: &Arc<Self>, partition: &Arc<Partition>, entry: Entry) -> Result<SegmentEpochs> {
        if entry.key.is_attached() {
            let contained = Epochs::single(LeaderEpoch::ZERO, entry.key.start);
            return Ok(SegmentEpochs { contained, broker_history: Epochs::default() });
        }
        let epochs = |envelope: &StoredMeta| SegmentEpochs {
            contained: envelope.epochs.clone(),
            broker_history: envelope.history.clone(),
        };
        match self.open(partition, &entry.key).await {
            // Leader epochs are stored unencrypted, so they can be read without the key.
            Err(error) if error.kind == Kind::Refused => {
                match partition.archive.objects.envelope(&partition.id, &entry).await {
                    Err(error) if error.kind == Kind::NotFound => Err(error.with_source(ReadMiss::SegmentGone)),
                    envelope => Ok(epochs(&envelope?)),
                }
            }
            log => Ok(epochs(log?.meta())),
        }
    }
}

fn too_many_restarts(partition: &Partition) -> Error {
    Error::new(
        Kind::Unavailable,
        format!("segments of {} were repeatedly deleted or moved during the read; try again", partition.id),
    )
}
