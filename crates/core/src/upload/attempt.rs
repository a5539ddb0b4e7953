//! One attempt to write a segment's `.log` and `.meta` objects, under names that no other attempt uses.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use coldlog_common::{
    error::{Error, Kind, Result},
    runtime,
};
use coldlog_format::{
    kafka::Offset,
    segment::{BlockEncoder, Entry, StoreId, StoredMeta, filter::FilterBuilder, layout},
};
use coldlog_store::{Store, UploadBuffers, put_stream};
use futures::{StreamExt, TryStreamExt};

use super::{
    LogSource, UploadRequest, conflict_error,
    parts::{PartReader, PartStream, ScannedLog},
    timer::UploadTimer,
};
use crate::{control::Control, rate_limit::TransferRequest};

/// An attempt in progress. Dropping it deletes its `.log`, unless the write of the `.meta` has started. From that point
/// another process may have indexed the copy.
pub struct Attempt<'a> {
    store: Arc<dyn Store>,
    upload: &'a UploadRequest,
    /// The copy's index entry. The fields that depend on the log's contents are filled in after it is written.
    entry: Entry,
    /// True once the `.log` must no longer be deleted on drop.
    keep_log: bool,
}

/// A copy whose objects are stored, but which is not yet in the index.
pub struct StoredCopy {
    pub entry: Entry,
    /// The checksum of the broker's file.
    pub crc32c: u32,
    /// The offset just after the last record that the log cleaner removed, or `None` if the segment has a record at
    /// every offset.
    pub cleaned_until: Option<Offset>,
    /// The segment's keys and headers, if its policy indexes any.
    pub filter: Option<FilterBuilder>,
}

/// An indexed copy whose `.log` is missing or truncated. Its replacement must have the same checksum.
pub struct DamagedCopy {
    pub entry: Entry,
    pub crc32c: u32,
}

/// The cause of an attempt's failure if the store lost the unfinished upload. A new attempt may succeed.
#[derive(Debug, thiserror::Error)]
#[error("the store lost an unfinished upload")]
pub struct UploadLost(#[source] Error);

/// Translates the `NotFound` with which a store reports that it lost an unfinished upload.
fn detect_lost_upload(error: Error) -> Error {
    if error.kind != Kind::NotFound {
        return error;
    }
    error.clone().with_kind(Kind::Unavailable).with_source(UploadLost(error))
}

/// The state that all attempts of one upload share.
#[derive(Clone, Copy)]
pub struct AttemptContext<'a> {
    pub control: &'a Control,
    pub timer: &'a UploadTimer,
    /// True while the segment is certainly not in the index. The attempt sets it to false before it writes the `.meta`.
    pub not_indexed: &'a AtomicBool,
}

impl<'a> Attempt<'a> {
    pub fn new(store: Arc<dyn Store>, store_id: StoreId, upload: &'a UploadRequest, generation: u32) -> Self {
        let entry = Entry {
            key: upload.key,
            generation,
            attempt: runtime::random(),
            store: store_id,
            first_epoch: upload.description.epochs.first().map_or(upload.key.last_epoch, |first| first.epoch),
            size: 0,
            revision: 1,
            stored_size: 0,
            max_timestamp: upload.max_timestamp,
            stored_at_ms: 0,
            origin: upload.origin,
            has_aborts: false,
        };
        Self { store, upload, entry, keep_log: false }
    }

    /// Writes the `.log` within the rate limits, and then the `.meta`.
    pub async fn write(
        mut self,
        source: &mut LogSource,
        encoder: BlockEncoder,
        filter: Option<FilterBuilder>,
        replaces: Option<&DamagedCopy>,
        buffers: &UploadBuffers,
        AttemptContext { control, timer, not_indexed }: AttemptContext<'_>,
    ) -> Result<StoredCopy> {
        let log_key = self.log_key();
        let meta_key = layout::meta(&self.upload.partition.id, &self.entry);
        let size = source.size();
        let mut parts = PartReader::new(source, self.upload, encoder, filter, buffers);
        let PartStream { parts: stream, max_bytes } = parts.stream();
        let ticket = control.upload_limiter.ticket();
        let id = &self.upload.partition.id;
        let start = self.upload.key.start;
        let rate_limited = stream.and_then(|part| async move {
            let bytes = part.len() as u64;
            let demand = || TransferRequest { limits: control.upload_limits(id, start), bytes, is_urgent: false };
            timer.pause_during(control.upload_limiter.acquire(id, ticket, demand)).await;
            Ok(part)
        });
        put_stream(&*self.store, &log_key, rate_limited.boxed(), max_bytes).await.map_err(detect_lost_upload)?;
        let ScannedLog { mut scan, blocks, encoder } = parts.finish()?;
        if let Some(damaged) = replaces.filter(|damaged| damaged.crc32c != scan.crc32c) {
            return Err(conflict_error(source, &damaged.entry));
        }
        let entry = Entry {
            size,
            stored_at_ms: runtime::now_ms(),
            stored_size: blocks.bytes(),
            max_timestamp: scan.max_timestamp.max(self.entry.max_timestamp),
            has_aborts: scan.transactions.has_aborts(),
            ..self.entry
        };
        let filter = scan.filter.take();
        let written = StoredCopy { entry, crc32c: scan.crc32c, cleaned_until: scan.cleaned_until, filter };
        let description = self.upload.description.clone();
        let meta =
            runtime::blocking(move || Ok(StoredMeta::build(entry, description, scan, blocks, encoder)?.encode()))
                .await?;
        self.keep_log = true;
        not_indexed.store(false, Ordering::Relaxed);
        self.store.put(&meta_key, meta).await.map_err(detect_lost_upload)?;
        Ok(written)
    }

    fn log_key(&self) -> String {
        layout::log(&self.upload.partition.id, &self.entry.key, self.entry.attempt)
    }
}

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        if let (false, Ok(runtime)) = (self.keep_log, tokio::runtime::Handle::try_current()) {
            let store = self.store.clone();
            let log_key = self.log_key();
            runtime.spawn(async move {
                if let Err(error) = store.delete(&log_key).await {
                    tracing::debug!(%error, "cannot delete the .log object of a failed upload");
                }
            });
        }
    }
}
