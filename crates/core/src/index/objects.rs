//! Reads and lists the objects of segments and partitions directly in the stores, bypassing every cache.

use std::{collections::BTreeSet, ops::Range, sync::Arc};

use bytes::Bytes;
use coldlog_common::{
    error::{Context, Kind, Result, bail},
    runtime::with_timeout,
};
use coldlog_format::{
    kafka::{PartitionId, Topic, Uuid},
    segment::{
        BundleId, Entry, IndexName, StoreId, StoredMeta, layout,
        layout::{DataName, Tree},
    },
};
use coldlog_store::{Filter, Store};
use futures::{StreamExt, TryStreamExt, future::try_join_all, stream};

use super::{Bundles, DataObject, IndexView, Inventory, LiveSetup, NamedStore, Stores, stores::UNUSED_STORE_TIMEOUT};

const PARALLEL_TOPICS: usize = 32;

/// Uncached access to the objects of an archive's segments and partitions.
pub struct StoredObjects {
    /// The bundles, whose manifests are cached.
    pub bundles: Arc<Bundles>,
    setup: Arc<LiveSetup>,
    stores: Arc<Stores>,
}

/// The places of a segment copy's `.log` and `.meta` in its store.
pub struct SegmentObjects {
    /// The key of the object that has the `.log`.
    pub log_key: String,
    /// The position of the `.log` in that object.
    pub log_position: u64,
    /// The key of the object that has the `.meta`.
    pub meta_key: String,
    meta_range: Option<Range<u64>>,
}

impl SegmentObjects {
    /// Converts a range of the `.log` to a range of its object.
    pub fn log_range(&self, range: Range<u64>) -> Range<u64> {
        self.log_position + range.start..self.log_position + range.end
    }

    /// Downloads the `.meta`.
    pub async fn read_meta(&self, store: &dyn Store) -> Result<Bytes> {
        match &self.meta_range {
            Some(range) => store.read_range(&self.meta_key, range.clone()).await,
            None => store.read(&self.meta_key).await,
        }
    }
}

/// The names under a partition's data prefix in one store.
pub(super) struct DataListing {
    pub store: Arc<dyn Store>,
    pub names: Vec<String>,
}

impl StoredObjects {
    pub(super) fn new(setup: Arc<LiveSetup>, stores: Arc<Stores>) -> Self {
        Self { bundles: Bundles::new(stores.clone()), setup, stores }
    }

    /// Returns where a segment copy is stored. Fails with `NotFound` if its bundle is no longer listed.
    pub async fn locate(&self, partition: &PartitionId, entry: &Entry) -> Result<SegmentObjects> {
        if !entry.is_bundled() {
            let log_key = layout::log(partition, &entry.key, entry.attempt);
            let meta_key = layout::meta(partition, entry);
            return Ok(SegmentObjects { log_key, log_position: 0, meta_key, meta_range: None });
        }
        let id = BundleId::of(entry);
        let key = layout::bundle_data(id);
        let listing = self.bundles.listed_since(None).await?;
        let mut segments = listing.bundles.get(&id).into_iter().flat_map(|bundle| bundle.segments_of(partition));
        let Some(segment) = segments.find(|segment| segment.entry() == *entry) else {
            bail!(NotFound, "the bundle {id} no longer exists");
        };
        let log_position = segment.range().start;
        Ok(SegmentObjects { log_key: key.clone(), log_position, meta_key: key, meta_range: Some(segment.meta_range()) })
    }

    /// Downloads and decodes the `.meta` object of a segment copy, without decrypting it.
    pub async fn envelope(&self, partition: &PartitionId, entry: &Entry) -> Result<StoredMeta> {
        let store = self.stores.get(entry.store).await?;
        let objects = self.locate(partition, entry).await?;
        let bytes = objects.read_meta(&*store).await?;
        StoredMeta::decode_for(entry, &bytes).context(format_args!("{store}/{}", objects.meta_key))
    }

    /// Returns the same as [`Self::envelope`], or `None` if the `.meta` object is missing or damaged.
    pub async fn valid_envelope(&self, partition: &PartitionId, entry: &Entry) -> Result<Option<StoredMeta>> {
        match self.envelope(partition, entry).await {
            Err(error) if matches!(error.kind, Kind::NotFound | Kind::DataLoss) => Ok(None),
            envelope => envelope.map(Some),
        }
    }

    /// Returns true if the copy's `.log` object exists and has the expected size.
    pub async fn has_log(&self, partition: &PartitionId, entry: &Entry) -> Result<bool> {
        let store = self.stores.get(entry.store).await?;
        let key = layout::log(partition, &entry.key, entry.attempt);
        Ok(store.status_if_exists(&key).await?.is_some_and(|status| status.size == entry.stored_size))
    }

    /// Returns true if the copy has a valid `.meta` object and a `.log` object of the expected size.
    pub async fn is_intact(&self, partition: &PartitionId, entry: &Entry) -> Result<bool> {
        let (envelope, has_log) =
            tokio::try_join!(self.valid_envelope(partition, entry), self.has_log(partition, entry))?;
        Ok(envelope.is_some() && has_log)
    }

    /// Returns true if the copy has an entry in the index. It sends one request, and lists nothing.
    pub async fn has_entry(&self, partition: &PartitionId, entry: &Entry) -> Result<bool> {
        let key = Tree::Index.name(partition, &IndexName::Live(*entry));
        Ok(self.stores.default_store().status_if_exists(&key).await?.is_some())
    }

    /// Lists and parses the names in a partition's index.
    pub(super) async fn index_names(&self, partition: &PartitionId, filter: Filter<'_>) -> Result<Vec<IndexName>> {
        let prefix = Tree::Index.partition(partition);
        let mut names = Vec::new();
        let mut unreadable = None;
        let take = &mut |name: &str| match IndexName::parse(name) {
            Some(name) => names.push(name),
            // Ignoring such a name could hide a segment, or bring a deleted one back.
            None if name.ends_with(".live") || name.ends_with(".gone") => unreadable = Some(name.to_owned()),
            None => tracing::debug!(prefix, name, "ignoring an object that is not part of the index"),
        };
        self.stores.default_store().list_each(&prefix, filter, take).await?;
        match unreadable {
            Some(name) => bail!(
                Refused,
                "{prefix}{name} is an index entry that this release cannot read; check whether a newer release wrote \
                 it"
            ),
            None => Ok(names),
        }
    }

    /// Lists a partition's data prefix in every store. If the listing of a store fails or is slow, the store counts as
    /// empty, unless it is the default store or the store in the topic's policy.
    pub(super) async fn data_listings(&self, partition: &PartitionId) -> Result<Vec<DataListing>> {
        let setup = self.setup.current();
        let prefix = &Tree::Data.partition(partition);
        let in_use = [&setup.default.name, &self.setup.policy(&partition.topic).store];
        let list = |named: &NamedStore| {
            let store = named.store.clone();
            let is_in_use = in_use.contains(&&named.name);
            async move {
                let list = store.list(prefix, Filter::All);
                let names = if is_in_use {
                    list.await?
                } else {
                    with_timeout(UNUSED_STORE_TIMEOUT, list).await.unwrap_or_default()
                };
                Ok(DataListing { store, names })
            }
        };
        try_join_all(setup.stores().map(|named| list(named)).collect::<Vec<_>>()).await
    }

    /// Returns every partition that has an index or data, in one topic or in all topics.
    pub async fn all_partitions(&self, topic: Option<&Topic>) -> Result<BTreeSet<PartitionId>> {
        let mut found = partitions_in(&*self.stores.default_store(), Tree::Index, topic).await?;
        for (_, named) in self.stores.all_checked().await? {
            found.extend(partitions_in(&*named.store, Tree::Data, topic).await?);
        }
        Ok(found)
    }

    /// Lists everything that the stores hold for a partition.
    ///
    /// The data is listed before the index, so an upload that finished before the data listing appears in both.
    pub async fn inventory(&self, partition: &PartitionId) -> Result<Inventory> {
        let prefix = Tree::Data.partition(partition);
        let stores = self.stores.all_checked().await?;
        let listings = try_join_all(stores.iter().map(|(_, named)| named.store.list(&prefix, Filter::All))).await?;
        let mut data = Vec::new();
        let mut notes = Vec::new();
        for (&(store, _), listing) in stores.iter().zip(listings) {
            data.extend(listing.iter().filter_map(|name| DataName::parse(name)).map(|name| DataObject { store, name }));
            notes.extend(listing.iter().filter_map(|name| IndexName::parse(name)).map(|name| (store, name)));
        }
        data.sort();
        let names = self.index_names(partition, Filter::All).await?;
        Ok(Inventory {
            partition: partition.clone(),
            view: IndexView::from_names(names.iter().copied()),
            names,
            data,
            names_beside_data: notes,
        })
    }

    /// Writes the marker that hides a topic from listings for as long as it has no segments. No data is deleted.
    pub async fn mark_topic_deleted(&self, topic: &Topic, id: Uuid) -> Result<()> {
        let key = format!("{}{}", Tree::Index.topic_id(topic, id), layout::TOPIC_DELETED);
        self.stores.get_checked(StoreId::DEFAULT).await?.put(&key, Bytes::new()).await
    }
}

async fn partitions_in(store: &dyn Store, tree: Tree, only: Option<&Topic>) -> Result<BTreeSet<PartitionId>> {
    let topics = match only {
        Some(topic) => vec![topic.clone()],
        None => list_parsed(store, tree.root(), layout::parse_topic_directory).await?,
    };
    let list = |topic| partitions_of_topic(store, tree, topic);
    let found: Vec<PartitionId> = stream::iter(topics).map(list).buffered(PARALLEL_TOPICS).try_concat().await?;
    Ok(found.into_iter().collect())
}

async fn partitions_of_topic(store: &dyn Store, tree: Tree, topic: Topic) -> Result<Vec<PartitionId>> {
    let mut found = Vec::new();
    for topic_id in list_parsed(store, &tree.topic(&topic), layout::parse_topic_id_directory).await? {
        let numbers = list_parsed(store, &tree.topic_id(&topic, topic_id), layout::parse_partition_directory).await?;
        found.extend(numbers.into_iter().map(|number| PartitionId { topic: topic.clone(), topic_id, number }));
    }
    Ok(found)
}

/// Lists a prefix and returns the names that `parse` accepts, in ascending order.
pub(super) async fn list_parsed<T: Ord>(
    store: &dyn Store,
    parent: &str,
    parse: fn(&str) -> Option<T>,
) -> Result<Vec<T>> {
    let mut found: Vec<T> = store.list(parent, Filter::All).await?.iter().filter_map(|name| parse(name)).collect();
    found.sort();
    Ok(found)
}
