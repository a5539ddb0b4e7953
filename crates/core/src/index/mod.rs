//! The index, which records the segments of each partition and the store that holds each segment.
//!
//! The index is stored as the names of empty objects under one prefix per partition, so a listing loads it. [`Index`]
//! caches a [`Partition`] for each partition in use, and a `Partition` caches its latest listing as an [`IndexView`].
//! [`Lineage`] and [`SegmentsByEpoch`] are computed from a view, and tell which segment supplies each offset.

mod admission;
mod archive;
mod attachment;
mod broker_state;
mod bundles;
mod by_epoch;
mod catalog;
mod cleaned_log;
mod facts;
mod inventory;
mod key_check;
mod lineage;
mod lost_entries;
mod markerless;
mod notifications;
mod objects;
mod partition;
mod refusal;
mod replica;
mod setup;
mod stores;
mod view;

use std::{collections::BTreeMap, sync::Arc};

pub use admission::{ArchiveFacts, TAKEOVER_WINDOW, WriterAdmission};
pub use archive::Archive;
pub use attachment::{AttachedHistory, Attachment};
pub use broker_state::BrokerState;
pub use bundles::{BundleListing, Bundles};
pub use by_epoch::{SegmentMatch, SegmentsByEpoch};
pub use catalog::ArchivedTopic;
use coldlog_format::{
    kafka::{LeaderEpoch, Offset, PartitionId, Topic, Uuid},
    segment::{IndexName, PartitionFact},
};
pub use facts::PartitionFacts;
pub use inventory::{DataObject, Inventory};
pub use lineage::{Lineage, SegmentEpochs, Span};
use markerless::MarkerlessSpans;
pub use notifications::{ChangeNotifier, ChangeScope};
pub use objects::{SegmentObjects, StoredObjects};
use parking_lot::Mutex;
pub use partition::Partition;
pub use refusal::WriteRefusal;
pub use replica::ReplicaIndex;
pub use setup::{ArchiveSetup, LiveSetup, NamedStore};
pub use stores::Stores;
pub(crate) use stores::UNUSED_STORE_TIMEOUT;
pub use view::IndexView;

/// The number of cached partitions at which the unused ones are dropped. They are listed again on their next use.
const MAX_PARTITIONS: usize = 100_000;

/// The entry point to the topics and partitions of an archive, with a cache of the partitions in use.
pub struct Index {
    /// The archive that this index describes.
    pub archive: Arc<Archive>,
    visibility: Visibility,
    partitions: Mutex<BTreeMap<PartitionId, Arc<Partition>>>,
}

/// Options that make a reader see bundled, deleted or replaced records. The default shows the index's current records.
#[derive(Clone, Copy, Default)]
pub struct Visibility {
    /// True to include the segments in a backup's bundles, which the index does not have yet.
    pub bundled: bool,
    /// True to ignore tombstones and log starts, which exposes the data that `keep_deleted` retains.
    pub deleted: bool,
    /// The last log version to show. Later versions are ignored.
    pub log_version: Option<u32>,
    /// The last leader epoch to show. Later epochs are ignored, as are segments that contain only later epochs.
    pub leader_epoch: Option<LeaderEpoch>,
}

impl Visibility {
    /// Returns the name as this reader should see it, or `None` if the reader should ignore it.
    fn apply(self, name: IndexName) -> Option<IndexName> {
        use IndexName::{Fact, Gone, Live, Start};
        let is_later = |epoch| self.leader_epoch.is_some_and(|last| epoch > last);
        match name {
            Fact(PartitionFact::Epoch { epoch, .. }) if is_later(epoch) => None,
            Live(entry) if is_later(entry.first_epoch) => None,
            Gone(_) | Start(_) | Fact(PartitionFact::Trim(_) | PartitionFact::KafkaStart(_)) if self.deleted => None,
            Fact(PartitionFact::Version { version, .. })
                if self.log_version.is_some_and(|last| version.number > last) =>
            {
                None
            }
            // The version's start is set to the maximum, so that segments whose data is already removed do not show as
            // a gap at the start of the log.
            Fact(PartitionFact::Version { version, cleaned_until, is_partial, .. }) if self.deleted => {
                Some(Fact(PartitionFact::Version { version, start: Offset::MAX, cleaned_until, is_partial }))
            }
            name => Some(name),
        }
    }
}

impl Index {
    /// Creates an index that shows the current records.
    pub fn new(archive: Arc<Archive>) -> Self {
        Self::with_visibility(archive, Visibility::default())
    }

    /// Creates an index that also shows the segments in a backup's bundles. It is meant for readers.
    pub fn with_bundles(archive: Arc<Archive>) -> Self {
        Self::with_visibility(archive, Visibility { bundled: true, ..Visibility::default() })
    }

    /// Creates an index with the given visibility. It may hide names, so it must not be used for writing.
    pub fn with_visibility(archive: Arc<Archive>, visibility: Visibility) -> Self {
        Self { archive, visibility, partitions: Mutex::default() }
    }

    /// Returns the partitions that this process has cached.
    pub fn cached_partitions(&self) -> Vec<Arc<Partition>> {
        self.partitions.lock().values().cloned().collect()
    }

    /// Returns the cached partitions of all topics with this name.
    pub fn cached_partitions_of(&self, topic: &Topic) -> Vec<Arc<Partition>> {
        let first = PartitionId { topic: topic.clone(), topic_id: Uuid::ZERO, number: 0 };
        let partitions = self.partitions.lock();
        partitions
            .range(first..)
            .take_while(|(id, _)| id.topic == *topic)
            .map(|(_, partition)| partition.clone())
            .collect()
    }

    /// Returns the partition with this id, and adds it to the cache if needed. No store is contacted.
    pub fn partition(&self, id: &PartitionId) -> Arc<Partition> {
        let mut partitions = self.partitions.lock();
        if let Some(partition) = partitions.get(id) {
            return partition.clone();
        }
        // If the partitions are all in use, a search for unused ones on every call would take quadratic time.
        if partitions.len().is_multiple_of(MAX_PARTITIONS) {
            partitions.retain(|_, partition| Arc::strong_count(partition) > 1);
        }
        let partition = Arc::new(Partition::new(id.clone(), self.archive.clone(), self.visibility));
        partitions.insert(id.clone(), partition.clone());
        partition
    }
}
