//! Finds segments at the start of a partition whose index entries are lost.
//!
//! A lost entry in the middle of a partition shows as a gap. A lost entry at the start would look like the effect of
//! retention, and Kafka would permanently move its log start past the segment. The partition's data objects are
//! therefore listed too, whenever no fact explains why the index begins where it does.

use std::collections::BTreeSet;

use coldlog_common::error::{Kind, Result};
use coldlog_format::{
    kafka::{Offset, PartitionId},
    segment::{DeleteReason, Entry, IndexName, Origin, StoredMeta, layout::DataName},
};
use futures::{StreamExt, TryStreamExt, stream};

use super::{IndexView, StoredObjects, objects::DataListing};

const PARALLEL_READS: usize = 16;

/// Returns the start offset of the first index entry, or `Offset::MAX` if the index has no entry. Returns `None` if no
/// search is needed, because that offset is 0 or a recorded deletion or start explains it.
pub(super) fn unexplained_start(view: &IndexView) -> Option<Offset> {
    let facts = view.facts();
    if view.since_ms().is_none() || view.is_deleted() {
        return None;
    }
    let first_plugin_segment = view.plugin_segments().next();
    if first_plugin_segment.is_none() && facts.kafka_starts().is_empty() {
        let first = view.live().next().map_or(Offset::MAX, |entry| entry.key.start);
        // If a start is recorded, lost entries already show as a gap.
        let has_recorded_start = first < Offset::MAX && (!facts.trims().is_empty() || view.version().start.is_some());
        return (first > Offset::ZERO && !has_recorded_start).then_some(first);
    }
    let first = first_plugin_segment.map_or(Offset::MAX, |entry| entry.key.start);
    let is_explained = first == Offset::ZERO
        || facts.kafka_starts().iter().any(|start| start.offset >= first)
        || view
            .tombstones()
            .iter()
            .any(|gone| gone.reason == DeleteReason::Kafka && gone.key.start < first && gone.key.end >= first);
    (!is_explained).then_some(first)
}

/// Returns the complete segments that begin below `first` and have neither an index entry nor a tombstone.
pub(super) async fn find(
    objects: &StoredObjects,
    partition: &PartitionId,
    view: &IndexView,
    first: Offset,
) -> Result<Vec<Entry>> {
    let listings = objects.data_listings(partition).await?;
    let beside_data = IndexView::from_names(
        listings.iter().flat_map(|listing| &listing.names).filter_map(|name| IndexName::parse(name)),
    );
    let is_indexed = |name: &DataName| {
        let deleted = [view, &beside_data].into_iter().flat_map(|view| view.tombstones_starting_at(name.start));
        let mut keys =
            deleted.map(|tombstone| tombstone.key).chain(view.live_starting_at(name.start).map(|entry| entry.key));
        keys.any(|key| key.id == name.id)
    };
    let mut candidates = Vec::new();
    for DataListing { store, names } in &listings {
        let listed: BTreeSet<DataName> = names.iter().filter_map(|name| DataName::parse(name)).collect();
        let has_log =
            |meta: &&DataName| meta.revision.is_some() && listed.contains(&DataName { revision: None, ..**meta });
        let metas = listed.iter().take_while(|name| name.start < first).filter(has_log);
        candidates.extend(metas.filter(|meta| !is_indexed(meta)).map(|meta| (store.clone(), *meta)));
    }
    let reads = candidates.into_iter().map(|(store, meta)| {
        let key = meta.key(partition);
        async move {
            match store.read(&key).await.and_then(|bytes| StoredMeta::decode(&bytes)) {
                Err(error) if matches!(error.kind, Kind::NotFound | Kind::DataLoss) => Ok(None),
                envelope => Result::<_>::Ok(Some(envelope?.entry).filter(|entry| meta.belongs_to(entry))),
            }
        }
    });
    let found: Vec<Option<Entry>> =
        stream::iter(reads.collect::<Vec<_>>()).buffered(PARALLEL_READS).try_collect().await?;
    let is_deleted = |entry: &Entry| match entry.origin {
        Origin::Plugin => view.facts().kafka_starts().iter().any(|start| start.covers(&entry.key)),
        _ => view.facts().is_trimmed(&entry.key),
    };
    let mut lost: Vec<Entry> = found.into_iter().flatten().filter(|entry| !is_deleted(entry)).collect();
    lost.sort();
    Ok(lost)
}
