//! Fills claims from the disk tier or the store. Each block is handed over as soon as it has arrived and passed.

use std::{collections::VecDeque, sync::Arc};

use bytes::Bytes;
use coldlog_common::{
    error::{Context, Error, Kind, Result, bail},
    runtime::blocking,
};
use coldlog_format::{
    kafka::PartitionId,
    segment::{BlockBuffer, Entry, Envelope, layout},
};
use coldlog_store::{Chunks, Store};
use futures::TryStreamExt;
use tokio::sync::SemaphorePermit;

use super::{
    Cache, Delivery, Segment,
    memory::{Claim, Value},
};

#[derive(Clone, Copy, PartialEq)]
pub enum Urgency {
    Wanted,
    ReadAhead(Delivery),
}

/// Ascending blocks.
pub(super) type Run = VecDeque<(u32, Claim)>;

impl Cache {
    pub(super) async fn load_segment(&self, partition: &PartitionId, entry: Entry, claim: Claim) {
        let key = claim.key;
        let load = async {
            let on_disk = match &self.disk {
                Some(disk) => disk.read(key, move |bytes| Envelope::decode_for(&entry, &bytes)).await,
                None => None,
            };
            let name = layout::meta(partition, &entry);
            let (envelope, downloaded) = match on_disk {
                Some(envelope) => (envelope, None),
                None => {
                    let store = self.archive.store(entry.store).await?;
                    let _slot = self.wanted_slot(&*store).await?;
                    let bytes = self.hedge.ask(|| store.read(&name)).await?;
                    self.metrics.downloaded_bytes.inc_by(bytes.len() as u64);
                    self.control.downloads.charge(
                        partition,
                        self.control.download_limits(&partition.topic),
                        bytes.len() as u64,
                    );
                    (Envelope::decode_for(&entry, &bytes).context(format_args!("{store}/{name}"))?, Some(bytes))
                }
            };
            let meta = envelope.open(partition, &self.archive.setup().keys);
            let meta = meta.context(format_args!("{partition} from offset {}", entry.key.start))?;
            let log_key = layout::log(partition, &entry.key, entry.attempt);
            Ok((
                Segment { meta, transactions_before: Default::default(), partition: partition.clone(), log_key },
                downloaded,
            ))
        };
        match load.await {
            Ok((segment, downloaded)) => {
                claim.settle(Ok(Value::Segment(Arc::new(segment))));
                if let (Some(disk), Some(bytes)) = (&self.disk, downloaded) {
                    disk.write(key, bytes).await;
                }
            }
            Err(error) => claim.settle(Err(error)),
        }
    }

    /// `claims` ascend.
    pub(super) async fn load_blocks(
        self: Arc<Self>,
        segment: Arc<Segment>,
        claims: Vec<(u32, Claim)>,
        urgency: Urgency,
    ) {
        let mut run = Run::new();
        for (block, claim) in claims {
            let disk = self.disk.as_ref().filter(|disk| disk.holds(&claim.key));
            if disk.is_some() {
                self.download(&segment, &mut run, urgency).await;
            }
            let checker = segment.clone();
            let on_disk = match disk {
                Some(disk) => disk.read(claim.key, move |stored| checker.meta.open_block(block, stored)).await,
                None => None,
            };
            match on_disk {
                Some(bytes) => claim.settle(Ok(Value::Block(bytes))),
                None => run.push_back((block, claim)),
            }
        }
        self.download(&segment, &mut run, urgency).await;
    }

    /// Settles every claim of the run.
    async fn download(&self, segment: &Arc<Segment>, run: &mut Run, urgency: Urgency) {
        let ticket = self.control.downloads.ticket();
        while !run.is_empty() {
            let mut request = self.next_request(segment, run, ticket).await;
            if let Err(error) = self.download_consecutive(segment, &mut request, urgency).await {
                request.into_iter().chain(run.drain(..)).for_each(|(_, claim)| claim.settle(Err(error.clone())));
            }
        }
    }

    /// Resumes where a broken try left off.
    async fn download_consecutive(&self, segment: &Arc<Segment>, run: &mut Run, urgency: Urgency) -> Result<()> {
        let store = self.archive.store(segment.meta.entry.store).await?;
        let _slot = match urgency {
            Urgency::Wanted => Some(self.wanted_slot(&*store).await?),
            Urgency::ReadAhead(_) => None,
        };
        let mut backoff = store.patience().backoff();
        loop {
            let Err(error) = self.download_once(&*store, segment, run, urgency).await else { return Ok(()) };
            tokio::time::sleep(backoff.pause_after(&error).ok_or(error)?).await;
        }
    }

    async fn download_once(
        &self,
        store: &dyn Store,
        segment: &Arc<Segment>,
        run: &mut Run,
        urgency: Urgency,
    ) -> Result<()> {
        let (Some(&(first, _)), Some(&(last, _))) = (run.front(), run.back()) else { return Ok(()) };
        let Segment { meta, log_key, .. } = &**segment;
        let patience = store.patience();
        let url = format!("{store}/{log_key}");
        let download =
            patience.once(self.hedge.ask(|| store.get(log_key, Some(meta.stored_range(first..last + 1))))).await;
        let download =
            download.map_err(|error| if error.kind == Kind::TimedOut { error.context(&url) } else { error })?;
        let mut body = Body { chunks: download.body, spare: Bytes::new() };
        for block in first..=last {
            if meta.stored_range(block..block + 1).end > download.object_size {
                let actual = download.object_size;
                let expected = meta.entry.stored_size;
                bail!(DataLoss, "{url} is cut short: it has {actual} bytes, and should have {expected}");
            }
            let stored = patience.once(body.take(meta.stored_length(block))).await.context(&url)?;
            self.metrics.downloaded_bytes.inc_by(stored.len() as u64);
            let opener = segment.clone();
            let sealed = stored.clone();
            let open = move || opener.meta.open_block(block, sealed);
            let opened = if meta.is_plain() { open() } else { blocking(open).await }.context(&url);
            let Some((_, claim)) = run.pop_front() else { break };
            match opened {
                Ok(opened) => self.keep(claim, opened, stored, urgency).await,
                Err(error) => claim.settle(Err(error)),
            }
        }
        // Only a body that is read to its end gives its connection back.
        let _end = patience.once(body.chunks.try_next()).await;
        Ok(())
    }

    async fn keep(&self, claim: Claim, opened: Bytes, stored: Bytes, urgency: Urgency) {
        let key = claim.key;
        match &self.disk {
            Some(disk) if matches!(urgency, Urgency::ReadAhead(delivery) if self.bypasses_memory(delivery)) => {
                if disk.write_ahead(key, stored).await {
                    claim.settle_unheld(opened);
                } else {
                    claim.settle(Ok(Value::Block(opened)));
                }
            }
            Some(disk) => {
                claim.settle(Ok(Value::Block(opened)));
                disk.write(key, stored).await;
            }
            None => claim.settle(Ok(Value::Block(opened))),
        }
    }

    async fn wanted_slot(&self, store: &dyn Store) -> Result<SemaphorePermit<'_>> {
        let wait = async { self.wanted_slots.acquire().await.map_err(|error| Error::new(Kind::Unavailable, error)) };
        let slot = store.patience().once(wait).await;
        slot.map_err(|error| error.with_kind(Kind::Busy).context(format_args!("waiting to download from {store}")))
    }
}

struct Body {
    chunks: Chunks<'static>,
    spare: Bytes,
}

impl Body {
    /// In a buffer of its own, so that a cached block never pins a connection's larger one.
    async fn take(&mut self, length: usize) -> Result<Bytes> {
        let mut block = BlockBuffer::new(length);
        let mut room = block.as_mut();
        while !room.is_empty() {
            if self.spare.is_empty() {
                let Some(chunk) = self.chunks.try_next().await? else { bail!(Unavailable, "the download ended early") };
                self.spare = chunk;
            }
            let piece = self.spare.split_to(self.spare.len().min(room.len()));
            let (filled, rest) = room.split_at_mut(piece.len());
            filled.copy_from_slice(&piece);
            room = rest;
        }
        Ok(block.freeze())
    }
}
