//! A complete listing of a partition's objects, for the work that cannot rely on the index alone.

use std::collections::BTreeSet;

use coldlog_format::{
    kafka::PartitionId,
    segment::{
        Entry, IndexName, StoreId,
        layout::{DataName, Tree},
    },
};

use super::IndexView;

/// Everything that the stores held for a partition when they were listed.
pub struct Inventory {
    /// The partition that was listed.
    pub partition: PartitionId,
    /// The names in the partition's index.
    pub names: Vec<IndexName>,
    /// The view that results from `names`.
    pub view: IndexView,
    /// The `.log` and `.meta` objects in all stores, in ascending order.
    pub data: Vec<DataObject>,
    /// The facts and tombstones that are stored beside the data, which means under the partition's data prefix, each
    /// with its store.
    pub names_beside_data: Vec<(StoreId, IndexName)>,
}

/// A `.log` or `.meta` object in one store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DataObject {
    /// The store that holds the object.
    pub store: StoreId,
    /// The object's parsed name.
    pub name: DataName,
}

impl Inventory {
    /// Returns true if the partition has objects but its index lacks the `since-` marker.
    pub fn is_index_lost(&self) -> bool {
        self.view.since_ms().is_none()
            && !(self.names.is_empty() && self.data.is_empty() && self.names_beside_data.is_empty())
    }

    /// Returns a view of the index and the names beside the data, which may record deletions that the index has lost.
    pub fn combined_view(&self) -> IndexView {
        IndexView::from_names(self.names.iter().copied().chain(self.names_beside_data.iter().map(|(_, note)| *note)))
    }

    /// Returns the names beside the data and then the names in the index, each with its tree and store.
    pub fn all_names(&self) -> impl Iterator<Item = (Tree, StoreId, IndexName)> {
        let beside_data = self.names_beside_data.iter().map(|(store, name)| (Tree::Data, *store, *name));
        beside_data.chain(self.names.iter().map(|name| (Tree::Index, StoreId::DEFAULT, *name)))
    }

    /// Returns the objects from the same upload attempt as `object`: the `.log`, if it exists, and then each `.meta`.
    pub fn objects_of_attempt(&self, object: &DataObject) -> &[DataObject] {
        let attempt_of = |object: &DataObject| (object.store, object.name.start, object.name.id, object.name.attempt);
        let from = self.data.partition_point(|other| attempt_of(other) < attempt_of(object));
        &self.data[from..self.data.partition_point(|other| attempt_of(other) <= attempt_of(object))]
    }

    /// Returns the data objects that no index entry refers to.
    pub fn unindexed(&self) -> Vec<DataObject> {
        let objects_of = |copy: &Entry| DataName::of(copy).map(|name| DataObject { store: copy.store, name });
        let indexed: BTreeSet<DataObject> = self.view.copies().iter().flat_map(objects_of).collect();
        self.data.iter().filter(|object| !indexed.contains(object)).copied().collect()
    }
}
