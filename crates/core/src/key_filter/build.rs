//! Builds filters for segments that are already archived.

use std::{collections::HashSet, pin::pin, sync::Arc};

use coldlog_common::{
    error::{Error, Kind, Result},
    runtime::blocking,
};
use coldlog_format::segment::{
    Entry, LogScanner,
    filter::{FilterBuilder, IndexedFields, SegmentDigest},
};
use futures::{StreamExt, TryStreamExt, stream};

use super::objects::{FilterListing, write_filter};
use crate::{
    cache::Delivery,
    index::Partition,
    read::{Reader, SegmentChunk},
};

const PARALLEL_FILTERS: usize = 32;

/// The segments of a partition that need a filter.
pub struct UnfilteredSegments {
    /// The segments that no filter covers with all the fields.
    pub entries: Vec<Entry>,
    /// The number of the other segments.
    pub filtered: usize,
}

/// Finds the segments that have no filter with these fields. It deletes the filters whose description is damaged.
pub async fn unfiltered_segments(partition: &Arc<Partition>, fields: &IndexedFields) -> Result<UnfilteredSegments> {
    let listing = FilterListing::everywhere(partition).await?;
    let opened = stream::iter(listing.filters).map(|listed| async move { (listed, listed.open(partition).await) });
    let mut opened = opened.buffer_unordered(PARALLEL_FILTERS);
    let mut covered = HashSet::new();
    while let Some((listed, filter)) = opened.next().await {
        match filter {
            Ok((filter, _)) => {
                let complete = filter.segments().iter().filter(|segment| segment.fields.includes(fields));
                covered.extend(complete.map(|segment| segment.digest));
            }
            Err(error) if matches!(error.kind, Kind::DataLoss | Kind::NotFound) => {
                listed.delete(partition, false).await?
            }
            // The filter is under a key that this process lacks, so a search could not use it either.
            Err(error) if error.kind == Kind::Refused => {}
            Err(error) => return Err(error),
        }
    }
    let view = partition.confirmed_view().await?;
    let (filtered, entries): (Vec<Entry>, _) =
        view.own_segments().partition(|entry| covered.contains(&SegmentDigest::of(entry)));
    Ok(UnfilteredSegments { entries, filtered: filtered.len() })
}

/// Reads a segment, and stores its filter. `progress` is called with the size of each chunk that is read.
pub async fn build_filter(
    reader: &Arc<Reader>,
    partition: &Arc<Partition>,
    entry: &Entry,
    fields: &IndexedFields,
    progress: impl Fn(u64),
) -> Result<()> {
    let log = reader.open(partition, &entry.key).await?;
    let entry = log.meta().entry;
    let key_name = log.meta().configured_key_name(&partition.archive.setup.current().keys).map(str::to_owned);
    let mut scanner = LogScanner::new(entry.key.offsets()).with_filter(Some(FilterBuilder::new(fields.clone())));
    let mut chunks = pin!(log.stream(0..entry.size, Delivery::Bytes)?);
    while let Some(SegmentChunk::Bytes(bytes)) = chunks.try_next().await? {
        progress(bytes.len() as u64);
        scanner = blocking(move || scanner.feed(&bytes).map(|_| scanner)).await?;
    }
    let builder = scanner.finish()?.filter.ok_or_else(|| Error::new(Kind::Invalid, "the scan built no filter"))?;
    write_filter(partition, entry, builder, key_name).await
}
