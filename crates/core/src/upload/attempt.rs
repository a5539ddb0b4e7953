//! One try at writing a segment's `.log` and `.meta`, under names that no other try shares.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use coldlog_common::{error::Result, runtime};
use coldlog_format::segment::{Entry, Envelope, Sealer, StoreId, layout};
use coldlog_store::{Share, Store, put_all};
use futures::{StreamExt, TryStreamExt};

use super::{Source, Upload, clock::Clock, other_bytes, parts::Parts};
use crate::control::{Control, Demand};

/// Removes its `.log` when dropped, unless the `.meta` may exist: from then on another process may have indexed it.
pub struct Attempt<'a> {
    store: Arc<dyn Store>,
    upload: &'a Upload,
    /// With the fields that come from the log still to fill.
    entry: Entry,
    kept: bool,
}

/// A segment that is stored, and is still to be indexed.
pub struct Written {
    pub entry: Entry,
    /// The checksum of the broker's file.
    pub crc32c: u32,
    /// If some offsets have no record: the offset from which none is missing.
    pub cleaned_until: Option<i64>,
}

#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub control: &'a Control,
    pub clock: &'a Clock,
    /// Cleared as soon as the copy could be indexed.
    pub not_indexed: &'a AtomicBool,
}

impl<'a> Attempt<'a> {
    pub fn new(store: Arc<dyn Store>, store_id: StoreId, upload: &'a Upload, generation: u32) -> Self {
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
        Self { store, upload, entry, kept: false }
    }

    pub async fn write(
        mut self,
        source: &mut Source,
        sealer: Sealer,
        replaces: Option<&(Entry, u32)>,
        buffers: &Share,
        Context { control, clock, not_indexed }: Context<'_>,
    ) -> Result<Written> {
        let (log_key, meta_key) = self.keys();
        let size = source.size();
        let mut parts = Parts::new(source, self.upload, sealer, buffers);
        let (stream, most) = parts.stream();
        let ticket = control.uploads.ticket();
        let id = &self.upload.partition.id;
        let start = self.upload.key.start;
        let paced = stream.and_then(|part| async move {
            let bytes = part.len() as u64;
            let demand = || Demand { limits: control.upload_limits(id, start), bytes, is_urgent: false };
            clock.stopped_for(control.uploads.admit(id, ticket, demand)).await;
            Ok(part)
        });
        put_all(&*self.store, &log_key, paced.boxed(), most).await?;
        let (scan, blocks, sealer) = parts.finish()?;
        if let Some((damaged, _)) = replaces.filter(|(_, crc32c)| *crc32c != scan.crc32c) {
            return Err(other_bytes(source, damaged));
        }
        let entry = Entry {
            size,
            stored_at_ms: runtime::now_ms(),
            stored_size: blocks.bytes(),
            max_timestamp: scan.max_timestamp.max(self.entry.max_timestamp),
            has_aborts: scan.transactions.has_aborts(),
            ..self.entry
        };
        let written = Written { entry, crc32c: scan.crc32c, cleaned_until: scan.cleaned_until };
        let description = self.upload.description.clone();
        let meta =
            runtime::blocking(move || Ok(Envelope::seal(entry, description, scan, blocks, sealer)?.encode())).await?;
        self.kept = true;
        not_indexed.store(false, Ordering::Relaxed);
        self.store.put(&meta_key, meta).await?;
        Ok(written)
    }

    fn keys(&self) -> (String, String) {
        let partition = &self.upload.partition.id;
        (layout::log(partition, &self.entry.key, self.entry.attempt), layout::meta(partition, &self.entry))
    }
}

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        if let (false, Ok(runtime)) = (self.kept, tokio::runtime::Handle::try_current()) {
            let store = self.store.clone();
            let (log_key, _) = self.keys();
            runtime.spawn(async move {
                if let Err(error) = store.delete(&log_key).await {
                    tracing::debug!(%error, "cannot remove what a failed copy may have written");
                }
            });
        }
    }
}
