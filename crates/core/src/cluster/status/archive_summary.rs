//! Lists the index, and summarizes what the archive has of each partition.

use std::{collections::BTreeMap, ops::Range, sync::Arc, time::Duration};

use coldlog_api::v1;
use coldlog_common::{
    error::{Context, Result},
    runtime::with_timeout,
};
use coldlog_format::kafka::{Offset, Topic, epochs::Epochs};
use futures::{StreamExt, stream};

use crate::{
    cluster::PartitionName,
    index::{Archive, BundleListing, Index, Partition},
    read::Reader,
};

const PARALLEL_TOPICS: usize = 4;
const PARALLEL_LISTINGS: usize = 16;
const LISTING_TIMEOUT: Duration = Duration::from_secs(120);
/// Up to this size, the bundles' manifests stay in a sidecar's memory, so that the next status need not read them.
const MAX_CACHED_BUNDLED_SEGMENTS: usize = 50_000;

/// The summaries of all archived partitions, by topic name. The outer `None` means that the topic names could not be
/// listed, and a topic's `None` means that this topic could not be listed.
#[derive(Default)]
pub struct ArchiveSummary {
    topics: Option<BTreeMap<String, Option<TopicSummary>>>,
}

/// The partitions of all topics with one name. A partition that could not be listed has `None`.
pub type TopicSummary = BTreeMap<PartitionName, Option<PartitionSummary>>;

#[derive(Clone, Default)]
pub struct PartitionSummary {
    /// The time at which the partition was first archived.
    pub since_ms: Option<i64>,
    pub offsets: Option<v1::OffsetRange>,
    pub gaps: Vec<v1::OffsetRange>,
    /// The time of the newest upload among the plugin's live segments. It is `None` if there are none, or if the topic
    /// was deleted.
    pub last_plugin_upload_ms: Option<i64>,
    /// True if the topic or the partition was deleted, and no copy of it is readable.
    pub is_deleted: bool,
    totals_by_store_id: BTreeMap<u32, StoredTotal>,
}

/// The stored size of a set of segments, and the time of the newest upload among them.
#[derive(Clone, Copy, Default)]
pub struct StoredTotal {
    pub bytes: u64,
    pub last_upload_ms: Option<i64>,
}

impl ArchiveSummary {
    /// Lists the whole archive. If a topic or partition cannot be listed, its summary is unknown and the error is added
    /// to `problems`.
    pub async fn list(archive: &Arc<Archive>, reader: &Arc<Reader>, problems: &mut Vec<String>) -> Self {
        let mut summary = Self::default();
        let list_all = async {
            let names = Index::new(archive.clone()).topic_names().await?;
            let topics = summary.topics.insert(names.iter().map(|name| (name.to_string(), None)).collect());
            let list = |name: Topic| async move { (name.to_string(), list_topic(archive, reader, &name).await) };
            let mut listings = stream::iter(names).map(list).buffer_unordered(PARALLEL_TOPICS);
            while let Some((name, listed)) = listings.next().await {
                let mut add_problem = |error| problems.push(format!("cannot list {name}: {error}"));
                let Ok(partitions) = listed.map_err(&mut add_problem) else { continue };
                if partitions.is_empty() {
                    topics.remove(&name);
                    continue;
                }
                let partitions =
                    partitions.into_iter().map(|(id, summary)| (id, summary.map_err(&mut add_problem).ok())).collect();
                topics.insert(name, Some(partitions));
            }
            Ok(())
        };
        if let Err(error) = with_timeout(LISTING_TIMEOUT, list_all).await {
            problems.push(format!("cannot list the archive: {error}"));
        }
        let bundles = &archive.objects.bundles;
        let cached = |listing: Arc<BundleListing>| listing.bundles.values().map(|it| it.segment_count()).sum();
        if bundles.cached().map_or(0, cached) > MAX_CACHED_BUNDLED_SEGMENTS {
            bundles.forget();
        }
        summary
    }

    pub fn topic_names(&self) -> impl Iterator<Item = &String> {
        self.topics.iter().flat_map(BTreeMap::keys)
    }

    /// Returns every partition that could be listed, in order.
    pub fn listed_partitions(&self) -> impl Iterator<Item = (&PartitionName, &PartitionSummary)> {
        let partitions = self.topics.iter().flat_map(BTreeMap::values).flatten().flatten();
        partitions.filter_map(|(name, summary)| Some((name, summary.as_ref()?)))
    }

    /// Returns a topic's summary, which is empty if the topic is not archived, or `None` if it is unknown.
    pub fn topic(&self, name: &str) -> Option<&TopicSummary> {
        static EMPTY: TopicSummary = BTreeMap::new();
        self.topics.as_ref()?.get(name).map_or(Some(&EMPTY), Option::as_ref)
    }

    /// Returns a partition's summary, which is empty if the partition is not archived, or `None` if it is unknown.
    pub fn partition(&self, name: &PartitionName) -> Option<&PartitionSummary> {
        static EMPTY: PartitionSummary = PartitionSummary {
            since_ms: None,
            offsets: None,
            gaps: Vec::new(),
            last_plugin_upload_ms: None,
            is_deleted: false,
            totals_by_store_id: BTreeMap::new(),
        };
        self.topic(&name.topic)?.get(name).map_or(Some(&EMPTY), Option::as_ref)
    }

    /// Returns the total of all topics in the selected stores, or `None` if any topic or partition is unknown.
    pub fn total(&self, includes_store: impl Fn(u32) -> bool) -> Option<StoredTotal> {
        let topics: Vec<&TopicSummary> = self.topics.as_ref()?.values().map(Option::as_ref).collect::<Option<_>>()?;
        stored_total(topics.into_iter().flat_map(BTreeMap::values).map(Option::as_ref), includes_store)
    }
}

/// Returns the total of these partitions in the selected stores, or `None` if any partition is unknown.
pub fn stored_total<'a>(
    partitions: impl Iterator<Item = Option<&'a PartitionSummary>>,
    includes_store: impl Fn(u32) -> bool,
) -> Option<StoredTotal> {
    let mut total = StoredTotal::default();
    for partition in partitions {
        let parts = partition?.totals_by_store_id.iter().filter(|(store_id, _)| includes_store(**store_id));
        parts.for_each(|(_, part)| total.add(*part));
    }
    Some(total)
}

impl StoredTotal {
    fn add(&mut self, other: Self) {
        self.bytes += other.bytes;
        self.last_upload_ms = self.last_upload_ms.max(other.last_upload_ms);
    }
}

async fn list_topic(
    archive: &Arc<Archive>,
    reader: &Arc<Reader>,
    topic: &Topic,
) -> Result<Vec<(PartitionName, Result<PartitionSummary>)>> {
    // A new `Index` has no cached listings, so the result is current. Dropping it afterwards frees the listings.
    let partitions = Index::with_bundles(archive.clone()).current_partitions_named(topic).await?;
    let list = |partition: Arc<Partition>| async move {
        ((&partition.id).into(), summarize(reader, &partition).await.context(&partition.id))
    };
    Ok(stream::iter(partitions).map(list).buffer_unordered(PARALLEL_LISTINGS).collect().await)
}

async fn summarize(reader: &Arc<Reader>, partition: &Arc<Partition>) -> Result<PartitionSummary> {
    let view = partition.view().await?;
    let mut summary = PartitionSummary { since_ms: view.since_ms(), ..PartitionSummary::default() };
    for entry in view.own_segments() {
        let stored = StoredTotal { bytes: entry.stored_size, last_upload_ms: Some(entry.stored_at_ms) };
        summary.totals_by_store_id.entry(entry.store.0).or_default().add(stored);
    }
    let was_deleted = view.is_deleted() || view.is_deleted_by_kafka();
    if !view.is_deleted() {
        summary.last_plugin_upload_ms =
            view.plugin_segments().map(|entry| entry.stored_at_ms).max().filter(|_| !view.is_deleted_by_kafka());
        let lineage = reader.lineage(partition, view, &Epochs::default()).await?;
        let to_proto = |offsets: Range<Offset>| v1::OffsetRange { start: offsets.start.0, end: offsets.end.0 };
        summary.offsets = lineage.offsets().map(to_proto);
        summary.gaps = lineage.gaps().map(to_proto).collect();
    }
    summary.is_deleted = was_deleted && summary.offsets.is_none_or(|offsets| offsets.start == offsets.end);
    Ok(summary)
}
