//! What is where. The listing of a partition's folder is its index; this module keeps a copy of it in memory.

mod archive;
mod catalog;
mod lineage;
mod objects;
mod partition;
mod setup;
mod view;

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;

pub use archive::Archive;
pub use catalog::ArchivedTopic;
pub use lineage::{Lineage, Span};
pub use partition::Partition;
pub use setup::{Setup, Site};
pub use view::View;

use crate::kafka::PartitionId;

/// At this many, the idle ones are forgotten, and listed again when next asked for.
const MAX_PARTITIONS: usize = 100_000;

pub struct Index {
    pub archive: Arc<Archive>,
    partitions: Mutex<HashMap<PartitionId, Arc<Partition>>>,
}

impl Index {
    pub fn new(archive: Arc<Archive>) -> Self {
        Self { archive, partitions: Mutex::default() }
    }

    /// Those that have been asked for.
    pub fn known_partitions(&self) -> Vec<Arc<Partition>> {
        self.partitions.lock().values().cloned().collect()
    }

    /// Sends no request.
    pub fn partition(&self, id: &PartitionId) -> Arc<Partition> {
        let mut partitions = self.partitions.lock();
        if let Some(known) = partitions.get(id) {
            return known.clone();
        }
        if partitions.len() >= MAX_PARTITIONS {
            partitions.retain(|_, partition| Arc::strong_count(partition) > 1);
        }
        let partition = Arc::new(Partition::new(id.clone(), self.archive.clone()));
        partitions.insert(id.clone(), partition.clone());
        partition
    }
}
