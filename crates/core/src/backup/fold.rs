//! Folds bundles into ordinary segments, and then deletes them.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    sync::Arc,
};

use coldlog_common::{
    error::{Context, Error, Result},
    runtime::blocking,
};
use coldlog_format::{
    kafka::{
        ClusterId, PartitionId,
        batch::{NO_TIMESTAMP, crc32c_of_concatenation},
        epochs::Epochs,
    },
    segment::{
        BrokerMetadata, Bundle, BundledSegment, IndexFiles, LogVersion, Origin, SegmentKey, SegmentMeta, StoreId,
        StoredMeta, layout,
    },
};
use futures::{StreamExt, TryStreamExt, stream};

use super::spool::Spool;
use crate::{
    index::Partition,
    node::Node,
    upload::{LogSource, UploadRequest},
};

/// The most bytes that are downloaded at once, and so the size of the temporary file and of the largest folded segment.
const SPOOL_BYTES: u64 = 1 << 30;
const PARALLEL_LISTINGS: usize = 16;
const PARALLEL_UPLOADS: usize = 8;
const PARALLEL_DELETES: usize = 8;

/// Folds bundles.
pub struct Folder<'a> {
    /// The process's node, whose index does not show bundled segments.
    pub node: &'a Node,
    /// The cluster that owns the archive.
    pub cluster: &'a ClusterId,
    /// The directory for a temporary file of about 1 GiB.
    pub spool_dir: &'a Path,
    /// Returns true if the records that Kafka has tiered need no second copy.
    pub relies_on_tiering: &'a (dyn Fn(&PartitionId) -> bool + Sync),
}

/// Bundled segments of one partition, in the order in which they were written.
type Segments<'a> = (Arc<Partition>, Vec<BundledSegment<'a>>);

/// A bundled segment in the spool.
struct SpooledSegment<'a> {
    segment: BundledSegment<'a>,
    meta: SegmentMeta,
}

impl Folder<'_> {
    /// Folds these bundles, which must be in ascending order. Returns the errors. A bundle that has a segment of a
    /// partition that failed is kept for the next call.
    pub async fn fold(&self, bundles: &[Arc<Bundle>]) -> Vec<Error> {
        let mut by_partition = BTreeMap::<PartitionId, Vec<BundledSegment>>::new();
        for (partition, segment) in bundles.iter().flat_map(|bundle| bundle.segments()) {
            by_partition.entry(partition).or_default().push(segment);
        }
        let mut errors = Vec::new();
        let mut kept = BTreeSet::new();
        let mut fail = |(partition, segments): Segments, error: Error| {
            kept.extend(segments.iter().map(|segment| segment.bundle.id));
            errors.push(error.context(format_args!("cannot fold {}", partition.id)));
        };
        let mut rounds: Vec<Vec<Segments>> = vec![Vec::new()];
        let mut round_bytes = 0;
        let checks: Vec<_> =
            by_partition.into_iter().map(|(id, segments)| self.without_archived(id, segments)).collect();
        for ((partition, segments), checked) in
            stream::iter(checks).buffered(PARALLEL_LISTINGS).collect::<Vec<_>>().await
        {
            if let Err(error) = checked {
                fail((partition, segments), error);
                continue;
            }
            for segment in segments {
                let bytes = segment.entry().size;
                round_bytes += bytes;
                if round_bytes > SPOOL_BYTES {
                    rounds.push(Vec::new());
                    round_bytes = bytes;
                }
                let Some(round) = rounds.last_mut() else { continue };
                match round.last_mut().filter(|(last, _)| last.id == partition.id) {
                    Some((_, segments)) => segments.push(segment),
                    None => round.push((partition.clone(), vec![segment])),
                }
            }
        }
        for round in rounds.into_iter().filter(|round| !round.is_empty()) {
            let segments: Vec<_> = round.iter().flat_map(|(_, segments)| segments.iter().copied()).collect();
            let spool = Spool::fill(&self.node.archive, self.spool_dir, segments.into_iter()).await;
            let uploads: Vec<_> =
                round.iter().map(|(partition, segments)| self.upload(&spool, partition, segments)).collect();
            let results: Vec<_> = stream::iter(uploads).buffered(PARALLEL_UPLOADS).collect().await;
            for (segments, result) in round.into_iter().zip(results) {
                result.unwrap_or_else(|error| fail(segments, error));
            }
        }
        let folded: Vec<&Bundle> =
            bundles.iter().map(|bundle| &**bundle).filter(|bundle| !kept.contains(&bundle.id)).collect();
        errors.extend(self.delete(&folded).await.context("cannot delete the folded bundles").err());
        errors
    }

    /// Drops the segments whose records the index already has, or that a trim or a purge has deleted.
    async fn without_archived<'b>(
        &self,
        id: PartitionId,
        mut segments: Vec<BundledSegment<'b>>,
    ) -> (Segments<'b>, Result<()>) {
        let partition = self.node.index.partition(&id);
        let check = async {
            let view = partition.confirmed_view().await?;
            if view.is_deleted() {
                segments.clear();
                return Ok(());
            }
            let lasting =
                if (self.relies_on_tiering)(&id) { view.clone() } else { view.clone().without_plugin_segments() };
            let lineage = self.node.reader.lineage(&partition, lasting, &Epochs::default()).await?;
            let is_archived = |key: &SegmentKey| {
                LogVersion::of(key) == lineage.version
                    && lineage.complete_until(key.start) >= key.end
                    && lineage.history.epoch_at(key.end - 1) == Some(key.last_epoch)
            };
            segments.retain(|segment| {
                let key = segment.entry().key;
                !is_archived(&key) && !view.facts().is_trimmed(&key)
            });
            Ok(())
        };
        let checked = check.await;
        ((partition, segments), checked)
    }

    /// Uploads each run of consecutive segments as one segment.
    async fn upload(
        &self,
        spool: &Result<Spool>,
        partition: &Arc<Partition>,
        segments: &[BundledSegment<'_>],
    ) -> Result<()> {
        let spool = spool.as_ref().map_err(Error::clone)?;
        let setup = self.node.archive.setup.current();
        let mut run: Vec<SpooledSegment> = Vec::new();
        // Another process has folded such a bundle, or a delayed request wrote its manifest again after a fold.
        for &segment in segments.iter().filter(|segment| !spool.is_deleted(segment.bundle.id)) {
            let bytes = blocking(spool.reader(segment.bundle.id, segment.meta_range())?).await?;
            let meta =
                StoredMeta::decode_for(&segment.entry(), &bytes).context(layout::bundle_data(segment.bundle.id))?;
            let meta = meta.unpack(&partition.id, &setup.keys)?;
            if run.last().is_some_and(|last| !continues(&run[0].meta, &last.meta, &meta)) {
                self.upload_run(spool, partition, std::mem::take(&mut run)).await?;
            }
            run.push(SpooledSegment { segment, meta });
        }
        self.upload_run(spool, partition, run).await
    }

    async fn upload_run(&self, spool: &Spool, partition: &Arc<Partition>, run: Vec<SpooledSegment<'_>>) -> Result<()> {
        let (Some(first), Some(last)) = (run.first(), run.last()) else { return Ok(()) };
        let last_key = last.meta.entry.key;
        let key = SegmentKey::for_backup(
            LogVersion::of(&last_key),
            first.meta.entry.key.start..last_key.end,
            last_key.last_epoch,
        );
        // An earlier fold may have stored this run, and it may have been deleted since as a copy of tiered records.
        let view = partition.cached_view();
        if view.has_tombstone(&key) || view.get(&key).is_some() {
            return Ok(());
        }
        drop(view);
        let history = last.meta.history.clone();
        let description = BrokerMetadata {
            epochs: history.within(key.offsets()),
            history,
            broker_id: -1,
            indexes: IndexFiles::default(),
        };
        let size = run.iter().map(|it| it.meta.entry.size).sum();
        let crc32c = crc32c_of_concatenation(run.iter().map(|it| (it.meta.crc32c, it.meta.entry.size)));
        let mut reads = Vec::new();
        for SpooledSegment { segment, meta } in run {
            let start = segment.range().start;
            let meta = Arc::new(meta);
            for block in 0..meta.entry.blocks() {
                let range = meta.stored_range(block..block + 1);
                let read = spool.reader(segment.bundle.id, start + range.start..start + range.end)?;
                let meta = meta.clone();
                reads.push(move || meta.decode_block(block, read()?));
            }
        }
        let chunks = stream::iter(reads).then(blocking).boxed();
        let upload = UploadRequest {
            partition: partition.clone(),
            key,
            origin: Origin::Tier,
            cluster: Some(self.cluster.clone()),
            log_start: None,
            description,
            max_timestamp: NO_TIMESTAMP,
            leader_epoch: None,
            compacted: true,
        };
        self.node.control.recent_state().await?;
        let copied = self.node.uploader.copy(&upload, LogSource::stream(chunks, size, crc32c)).await;
        copied.map(drop).map_err(|failure| failure.error)
    }

    async fn delete(&self, bundles: &[&Bundle]) -> Result<()> {
        let archive = &self.node.archive;
        archive.admission.admit_writer(Some(self.cluster)).await?;
        let default = archive.stores.get_checked(StoreId::DEFAULT).await?;
        let deletes = bundles.iter().map(|bundle| async {
            default.delete(&layout::bundle_manifest(bundle.id)).await?;
            archive.stores.get(bundle.store).await?.delete(&layout::bundle_data(bundle.id)).await
        });
        stream::iter(deletes.collect::<Vec<_>>()).buffer_unordered(PARALLEL_DELETES).try_collect().await
    }
}

/// Returns true if `next` directly follows `last` in the same log, and fits into a segment that begins with `first`.
fn continues(first: &StoredMeta, last: &StoredMeta, next: &StoredMeta) -> bool {
    let start = first.entry.key.start;
    let last = last.entry.key;
    let key = next.entry.key;
    key.start == last.end
        && LogVersion::of(&key) == LogVersion::of(&last)
        && next.history.epoch_at(last.end - 1) == Some(last.last_epoch)
        && next.history.epoch_at(start) == Some(first.entry.first_epoch)
        && key.end - start <= i32::MAX.into()
}
