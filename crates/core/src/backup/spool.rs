//! A temporary file that holds bundled segments while they are folded.
//!
//! A bundle is ordered by partition and a segment by time, so folding without such a file would take one request for
//! each bundled segment. The file has the bytes as they are stored, so encrypted records stay encrypted.

use std::{collections::BTreeMap, fs::File, ops::Range, os::unix::fs::FileExt, path::Path, sync::Arc};

use bytes::Bytes;
use coldlog_common::{
    error::{Context, Error, Kind, Result},
    runtime::blocking,
};
use coldlog_format::segment::{BundleId, BundledSegment, StoreId, layout};
use coldlog_store::PART_BYTES;
use futures::{StreamExt, stream};

use crate::index::Archive;

const PARALLEL_READS: usize = 8;
/// Segments that are closer than this are downloaded in one request.
const MAX_SKIPPED_BYTES: u64 = 256 << 10;

/// The downloaded ranges of bundles.
pub(super) struct Spool {
    file: Arc<File>,
    /// The position in the file of each range, or the reason why it is missing, by bundle and start.
    ranges: BTreeMap<(BundleId, u64), Result<u64>>,
}

impl Spool {
    /// Downloads the segments into a file that has no name. A failed download fails only the reads of its segments.
    pub async fn fill<'a>(
        archive: &Archive,
        directory: &Path,
        segments: impl Iterator<Item = BundledSegment<'a>>,
    ) -> Result<Self> {
        let mut segments: Vec<_> = segments.collect();
        segments.sort_by_key(|segment| (segment.bundle.id, segment.range().start));
        let mut requests: Vec<(BundleId, StoreId, Range<u64>)> = Vec::new();
        for segment in segments {
            let range = segment.range();
            match requests.last_mut() {
                Some((id, _, last))
                    if *id == segment.bundle.id
                        && range.start <= last.end + MAX_SKIPPED_BYTES
                        && range.end - last.start <= PART_BYTES as u64 =>
                {
                    last.end = range.end
                }
                // A large segment is downloaded in parts, which then follow each other in the file.
                _ => requests.extend(range.clone().step_by(PART_BYTES).map(|start| {
                    (segment.bundle.id, segment.bundle.store, start..range.end.min(start + PART_BYTES as u64))
                })),
            }
        }
        let path = directory.to_owned();
        let file = Arc::new(blocking(move || tempfile::tempfile_in(&path).context(path.display())).await?);
        let download = |(id, store_id, range): (BundleId, StoreId, Range<u64>)| async move {
            let read = async {
                let store = archive.stores.get(store_id).await?;
                let key = layout::bundle_data(id);
                let bytes = store.read_range(&key, range.clone()).await;
                if bytes.as_ref().is_err_and(|error| error.kind == Kind::NotFound) {
                    // The empty directory of a lost mount must not make the bundle count as deleted.
                    archive.stores.get_checked(store_id).await.map_err(|error| error.with_kind(Kind::Unavailable))?;
                    tracing::warn!("{store}/{key} is gone; unless it was folded before, its records are now a gap");
                }
                let bytes = bytes?;
                if bytes.len() as u64 != range.end - range.start {
                    return Err(Error::new(Kind::DataLoss, format!("{store}/{key} is truncated")));
                }
                Ok(bytes)
            };
            ((id, range.start), read.await)
        };
        let mut downloads = stream::iter(requests).map(download).buffered(PARALLEL_READS);
        let mut ranges = BTreeMap::new();
        let mut size = 0;
        while let Some((place, bytes)) = downloads.next().await {
            ranges.insert(place, bytes.as_ref().map(|_| size).map_err(Error::clone));
            if let Ok(bytes) = bytes {
                let file = file.clone();
                let position = size;
                size += bytes.len() as u64;
                blocking(move || Ok(file.write_all_at(&bytes, position)?)).await.context(directory.display())?;
            }
        }
        Ok(Self { file, ranges })
    }

    /// Returns true if the store no longer has the bundle's data.
    pub fn is_deleted(&self, bundle: BundleId) -> bool {
        let mut downloads = self.ranges.range((bundle, 0)..=(bundle, u64::MAX));
        downloads.any(|(_, position)| position.as_ref().is_err_and(|error| error.kind == Kind::NotFound))
    }

    /// Returns a function that reads a range of a downloaded segment. That function blocks.
    pub fn reader(&self, bundle: BundleId, range: Range<u64>) -> Result<impl FnOnce() -> Result<Bytes> + Send + use<>> {
        let found = self.ranges.range(..=(bundle, range.start)).next_back().filter(|((id, _), _)| *id == bundle);
        let ((_, start), position) =
            found.ok_or_else(|| Error::new(Kind::Invalid, "the segment was not downloaded"))?;
        for (_, part) in self.ranges.range((bundle, *start)..(bundle, range.end)) {
            part.clone()?;
        }
        let position = position.clone()? + (range.start - start);
        let file = self.file.clone();
        Ok(move || {
            let mut bytes = vec![0; (range.end - range.start) as usize];
            file.read_exact_at(&mut bytes, position)?;
            Ok(bytes.into())
        })
    }
}
