//! What the stores really hold, asked of them and never of the cache.

use std::{collections::BTreeSet, sync::Arc};

use bytes::Bytes;
use coldlog_common::{
    error::{Context, Kind, Result, bail},
    runtime::within,
};
use coldlog_format::{
    kafka::{PartitionId, Topic, Uuid},
    segment::{
        Entry, Envelope, IndexName, StoreId, layout,
        layout::{DataName, Tree},
    },
};
use coldlog_store::{Filter, Store};
use futures::future::try_join_all;

use super::{DataObject, Inventory, LiveSetup, Site, Stores, View, stores::UNUSED_STORE_TIMEOUT};

pub struct StoredObjects {
    setup: Arc<LiveSetup>,
    stores: Arc<Stores>,
}

pub(super) struct DataListing {
    pub store: Arc<dyn Store>,
    pub names: Vec<String>,
}

impl StoredObjects {
    pub(super) fn new(setup: Arc<LiveSetup>, stores: Arc<Stores>) -> Self {
        Self { setup, stores }
    }

    pub async fn envelope(&self, partition: &PartitionId, entry: &Entry) -> Result<Envelope> {
        let store = self.stores.get(entry.store).await?;
        let key = layout::meta(partition, entry);
        Envelope::decode_for(entry, &store.read(&key).await?).context(format_args!("{store}/{key}"))
    }

    /// None if it is missing or damaged.
    pub async fn valid_envelope(&self, partition: &PartitionId, entry: &Entry) -> Result<Option<Envelope>> {
        match self.envelope(partition, entry).await {
            Err(error) if matches!(error.kind, Kind::NotFound | Kind::DataLoss) => Ok(None),
            envelope => envelope.map(Some),
        }
    }

    /// Whether the `.log` is there, at its size.
    pub async fn has_log(&self, partition: &PartitionId, entry: &Entry) -> Result<bool> {
        let store = self.stores.get(entry.store).await?;
        let key = layout::log(partition, &entry.key, entry.attempt);
        Ok(store.status_if_any(&key).await?.is_some_and(|status| status.size == entry.stored_size))
    }

    pub async fn is_intact(&self, partition: &PartitionId, entry: &Entry) -> Result<bool> {
        let (envelope, has_log) =
            tokio::try_join!(self.valid_envelope(partition, entry), self.has_log(partition, entry))?;
        Ok(envelope.is_some() && has_log)
    }

    pub(super) async fn index_names(&self, partition: &PartitionId, filter: Filter<'_>) -> Result<Vec<IndexName>> {
        let prefix = Tree::Index.partition(partition);
        let mut names = Vec::new();
        let mut unreadable = None;
        let take = &mut |name: &str| match IndexName::parse(name) {
            Some(name) => names.push(name),
            // Passing over it could hide a segment, or revive one.
            None if name.ends_with(".live") || name.ends_with(".gone") => unreadable = Some(name.to_owned()),
            None => tracing::debug!(prefix, name, "ignoring a stray object"),
        };
        self.stores.default_store().list_each(&prefix, filter, take).await?;
        match unreadable {
            Some(name) => bail!(Refused, "{prefix}{name} is an index entry that this release cannot read"),
            None => Ok(names),
        }
    }

    /// The names in the partition's data prefix in each store. A store that the topic does not use may fail.
    pub(super) async fn data_listings(&self, partition: &PartitionId) -> Result<Vec<DataListing>> {
        let setup = self.setup.current();
        let prefix = &Tree::Data.partition(partition);
        let in_use = [&setup.default.name, &self.setup.policy(&partition.topic).store];
        let list = |named: &Site| {
            let store = named.store.clone();
            let is_in_use = in_use.contains(&&named.name);
            async move {
                let list = store.list(prefix, Filter::All);
                let names =
                    if is_in_use { list.await? } else { within(UNUSED_STORE_TIMEOUT, list).await.unwrap_or_default() };
                Ok(DataListing { store, names })
            }
        };
        try_join_all(setup.sites().map(|named| list(named)).collect::<Vec<_>>()).await
    }

    /// Those with an index or with data, of one topic or of all.
    pub async fn all_partitions(&self, topic: Option<&Topic>) -> Result<BTreeSet<PartitionId>> {
        let mut found = partitions_in(&*self.stores.default_store(), Tree::Index, topic).await?;
        for (_, named) in self.stores.all_checked().await? {
            found.extend(partitions_in(&*named.store, Tree::Data, topic).await?);
        }
        Ok(found)
    }

    /// The data is listed first, so an upload that has ended by then is seen in the index.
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
        Ok(Inventory { partition: partition.clone(), view: View::of(names.iter().copied()), names, data, notes })
    }

    /// Takes a topic out of listings for as long as it has no segments. This erases nothing.
    pub async fn mark_topic_deleted(&self, topic: &Topic, id: Uuid) -> Result<()> {
        let key = format!("{}{}", Tree::Index.topic_id(topic, id), layout::TOPIC_DELETED);
        self.stores.get_checked(StoreId::DEFAULT).await?.put(&key, Bytes::new()).await
    }
}

async fn partitions_in(store: &dyn Store, tree: Tree, only: Option<&Topic>) -> Result<BTreeSet<PartitionId>> {
    let topics = match only {
        Some(topic) => vec![topic.clone()],
        None => list_parsed(store, tree.root(), layout::topic_of).await?,
    };
    let mut found = BTreeSet::new();
    for topic in topics {
        for topic_id in list_parsed(store, &tree.topic(&topic), layout::topic_id_of).await? {
            let numbers = list_parsed(store, &tree.topic_id(&topic, topic_id), layout::partition_of).await?;
            found.extend(numbers.into_iter().map(|number| PartitionId { topic: topic.clone(), topic_id, number }));
        }
    }
    Ok(found)
}

pub(super) async fn list_parsed<T: Ord>(
    store: &dyn Store,
    parent: &str,
    parse: fn(&str) -> Option<T>,
) -> Result<Vec<T>> {
    let mut found: Vec<T> = store.list(parent, Filter::All).await?.iter().filter_map(|name| parse(name)).collect();
    found.sort();
    Ok(found)
}
