//! Reads by byte position, by offset and by time. A read gives the right bytes or an error.

mod ahead;
mod batches;
mod fetch;
mod log;
mod outcomes;
mod stable;
mod time;
mod walk;

use std::{sync::Arc, time::Duration};

pub use batches::Batch;
use coldlog_common::error::{Error, Kind, Result};
use coldlog_format::{
    kafka::epochs::Epochs,
    segment::{Entry, Envelope},
};
pub use fetch::{FetchQuery, Fetched, VIEW_AGE};
pub use log::{Log, Piece};
use tokio::time::Instant;
pub use walk::{Selection, Stretch, Walk};

use self::ahead::ReadAhead;
use crate::{
    cache::Cache,
    index::{Archive, Lineage, Partition, View},
};

/// How often a read starts again because a segment was deleted or moved under it.
const RESTARTS: usize = 3;

pub struct Reader {
    archive: Arc<Archive>,
    cache: Arc<Cache>,
    ahead: ReadAhead,
    stable_checkpoints: stable::StableCheckpoints,
    scanned_times: time::ScannedTimes,
}

impl Reader {
    pub fn new(archive: Arc<Archive>, cache: Arc<Cache>) -> Arc<Self> {
        Arc::new(Self {
            archive,
            ahead: ReadAhead::new(cache.clone()),
            cache,
            stable_checkpoints: Default::default(),
            scanned_times: Default::default(),
        })
    }

    /// The lineage now, for a caller with this epoch history, which may be empty. Anything that it lacks from offset
    /// `from` on, short of its end, is confirmed by a full listing.
    pub async fn current_lineage(
        self: &Arc<Self>,
        partition: &Arc<Partition>,
        history: &Epochs,
        from: i64,
    ) -> Result<Arc<Lineage>> {
        let asked = Instant::now();
        let lineage = self.lineage(partition, partition.view_within(Duration::ZERO).await?, history).await?;
        if lineage.offsets().is_none_or(|all| lineage.complete_until(from) >= all.end) {
            return Ok(lineage);
        }
        self.lineage(partition, partition.confirmed_since(asked).await?, history).await
    }

    pub async fn lineage(
        self: &Arc<Self>,
        partition: &Arc<Partition>,
        mut view: Arc<View>,
        history: &Epochs,
    ) -> Result<Arc<Lineage>> {
        let epochs_of = |entry: Entry| async move {
            let epochs = |envelope: &Envelope| (envelope.epochs.clone(), envelope.history.clone());
            match self.open(partition, &entry.key).await {
                // Which offsets there are is no secret, so it needs no key.
                Err(error) if error.kind == Kind::Refused => {
                    Ok(epochs(&self.archive.envelope(&partition.id, &entry).await?))
                }
                log => Ok(epochs(log?.meta())),
            }
        };
        for _ in 0..RESTARTS {
            partition.check_not_deleted(&view)?;
            match view.lineage(history, partition.visibility(), epochs_of).await {
                Err(error) if error.kind == Kind::NotFound => view = partition.known(),
                lineage => return lineage,
            }
        }
        Err(kept_changing(partition))
    }
}

fn kept_changing(partition: &Partition) -> coldlog_common::error::Error {
    Error::new(Kind::Unavailable, format!("segments of {} kept being deleted or moved during the read", partition.id))
}
