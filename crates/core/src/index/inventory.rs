//! Everything that the stores hold of a partition, listed afresh, whether or not its index can be trusted.

use std::{collections::BTreeSet, sync::Arc};

use coldlog_common::error::{Context, Result};
use coldlog_format::{
    kafka::{PartitionId, Topic},
    segment::{
        IndexName, StoreId, layout,
        layout::{DataName, Tree},
    },
};
use coldlog_store::{Filter, Store};
use futures::future::try_join_all;

use super::{Archive, Site, View};

pub struct Inventory {
    pub partition: PartitionId,
    pub names: Vec<IndexName>,
    pub view: View,
    pub data: Vec<DataObject>,
    /// The facts and tombstones that are kept beside the data.
    pub notes: Vec<(StoreId, IndexName)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DataObject {
    pub store: StoreId,
    pub name: DataName,
}

impl Inventory {
    pub fn is_index_lost(&self) -> bool {
        self.view.since_ms().is_none() && !(self.names.is_empty() && self.data.is_empty() && self.notes.is_empty())
    }

    /// With the deletions that only the data remembers.
    pub fn view_with_notes(&self) -> View {
        View::of(self.names.iter().copied().chain(self.notes.iter().map(|(_, note)| *note)))
    }

    /// The notes beside the data and then the names in the index, each with where it is stored.
    pub fn names_and_notes(&self) -> impl Iterator<Item = (Tree, StoreId, IndexName)> {
        let notes = self.notes.iter().map(|(store, note)| (Tree::Data, *store, *note));
        notes.chain(self.names.iter().map(|name| (Tree::Index, StoreId::DEFAULT, *name)))
    }

    /// The `.log`, if it is there, and then each `.meta`.
    pub fn of_attempt(&self, object: &DataObject) -> &[DataObject] {
        let stem = |object: &DataObject| (object.store, object.name.start, object.name.id, object.name.attempt);
        let from = self.data.partition_point(|other| stem(other) < stem(object));
        &self.data[from..self.data.partition_point(|other| stem(other) <= stem(object))]
    }

    /// The objects that no entry names.
    pub fn unindexed(&self) -> Vec<DataObject> {
        let of = |copy: &coldlog_format::segment::Entry| {
            DataName::of(copy).map(|name| DataObject { store: copy.store, name })
        };
        let indexed: BTreeSet<DataObject> = self.view.copies().iter().flat_map(of).collect();
        self.data.iter().filter(|object| !indexed.contains(object)).copied().collect()
    }
}

impl Archive {
    /// Each store once, with its marker seen just now. A judgement on what is missing needs them all.
    pub async fn checked_sites(&self) -> Result<Vec<(StoreId, Arc<Site>)>> {
        let mut sites: Vec<(StoreId, Arc<Site>)> = Vec::new();
        for site in self.setup().sites() {
            let id = self.check_site(site).await.context(format_args!("store `{}`", site.name))?;
            if sites.iter().all(|(known, _)| *known != id) {
                sites.push((id, site.clone()));
            }
        }
        Ok(sites)
    }

    /// Those with an index or with data, of one topic or of all.
    pub async fn all_partitions(&self, topic: Option<&Topic>) -> Result<BTreeSet<PartitionId>> {
        let mut found = partitions_in(&*self.default_store(), Tree::Index, topic).await?;
        for (_, site) in self.checked_sites().await? {
            found.extend(partitions_in(&*site.store, Tree::Data, topic).await?);
        }
        Ok(found)
    }

    /// The data is listed first, so an upload that has ended by then is seen in the index.
    pub async fn inventory(&self, partition: &PartitionId) -> Result<Inventory> {
        let folder = Tree::Data.partition(partition);
        let sites = self.checked_sites().await?;
        let listings = try_join_all(sites.iter().map(|(_, site)| site.store.list(&folder, Filter::All))).await?;
        let mut data = Vec::new();
        let mut notes = Vec::new();
        for (&(store, _), listing) in sites.iter().zip(listings) {
            data.extend(listing.iter().filter_map(|name| DataName::parse(name)).map(|name| DataObject { store, name }));
            notes.extend(listing.iter().filter_map(|name| IndexName::parse(name)).map(|name| (store, name)));
        }
        data.sort();
        let names = self.index_names(partition, Filter::All).await?;
        Ok(Inventory { partition: partition.clone(), view: View::of(names.iter().copied()), names, data, notes })
    }
}

async fn partitions_in(store: &dyn Store, tree: Tree, only: Option<&Topic>) -> Result<BTreeSet<PartitionId>> {
    let topics = match only {
        Some(topic) => vec![topic.clone()],
        None => folders(store, tree.root(), layout::topic_of).await?,
    };
    let mut found = BTreeSet::new();
    for topic in topics {
        for topic_id in folders(store, &tree.topic(&topic), layout::topic_id_of).await? {
            let numbers = folders(store, &tree.topic_id(&topic, topic_id), layout::partition_of).await?;
            found.extend(numbers.into_iter().map(|number| PartitionId { topic: topic.clone(), topic_id, number }));
        }
    }
    Ok(found)
}

pub(super) async fn folders<T: Ord>(store: &dyn Store, parent: &str, parse: fn(&str) -> Option<T>) -> Result<Vec<T>> {
    let mut found: Vec<T> = store.list(parent, Filter::All).await?.iter().filter_map(|name| parse(name)).collect();
    found.sort();
    Ok(found)
}
