//! Everything that the stores hold of a partition, listed afresh, whether or not its index can be trusted.

use std::collections::BTreeSet;

use coldlog_format::{
    kafka::PartitionId,
    segment::{
        Entry, IndexName, StoreId,
        layout::{DataName, Tree},
    },
};

use super::View;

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
        let attempt_of = |object: &DataObject| (object.store, object.name.start, object.name.id, object.name.attempt);
        let from = self.data.partition_point(|other| attempt_of(other) < attempt_of(object));
        &self.data[from..self.data.partition_point(|other| attempt_of(other) <= attempt_of(object))]
    }

    /// The objects that no entry names.
    pub fn unindexed(&self) -> Vec<DataObject> {
        let objects_of = |copy: &Entry| DataName::of(copy).map(|name| DataObject { store: copy.store, name });
        let indexed: BTreeSet<DataObject> = self.view.copies().iter().flat_map(objects_of).collect();
        self.data.iter().filter(|object| !indexed.contains(object)).copied().collect()
    }
}
