//! Which topics and partitions the archive has.

use std::{collections::BTreeSet, sync::Arc};

use futures::{StreamExt, TryStreamExt, future::join_all, stream};

use super::{Index, Partition, View, inventory::folders, objects::WAIT_FOR_OTHER_STORES};
use crate::{
    ambient::within,
    error::Result,
    kafka::{PartitionId, Topic, Uuid},
    segment::{
        Entry,
        layout::{self, Tree},
    },
};

const PARALLEL_LISTINGS: usize = 32;

/// A topic under one of its ids.
pub struct ArchivedTopic {
    pub name: Topic,
    pub id: Uuid,
    since_ms: Option<i64>,
    /// Ascending, without those that were deleted.
    pub partitions: Vec<(Arc<Partition>, Arc<View>)>,
}

impl ArchivedTopic {
    pub fn segments(&self) -> impl Iterator<Item = &Entry> {
        self.partitions.iter().flat_map(|(_, view)| view.live())
    }

    pub fn is_empty(&self) -> bool {
        self.segments().next().is_none()
    }
}

impl Index {
    pub async fn topic_names(&self) -> Result<Vec<Topic>> {
        self.folders(|tree| tree.root().into(), layout::topic_of).await
    }

    /// Under every id that the name has had, in order, and not yet listed.
    pub async fn partitions_named(&self, name: &Topic) -> Result<Vec<Arc<Partition>>> {
        let mut partitions = Vec::new();
        for topic_id in self.folders(|tree| tree.topic(name), layout::topic_id_of).await? {
            for number in self.folders(|tree| tree.topic_id(name, topic_id), layout::partition_of).await? {
                partitions.push(self.partition(&PartitionId { topic: name.clone(), topic_id, number }));
            }
        }
        Ok(partitions)
    }

    /// Those of the newest topic of this name. It lists them only where the name has had several ids.
    pub async fn partitions_of_newest(&self, name: &Topic) -> Result<Vec<Arc<Partition>>> {
        let mut partitions = self.partitions_named(name).await?;
        if partitions.windows(2).any(|pair| pair[0].id.topic_id != pair[1].id.topic_id) {
            let newest = self.topics_named(name).await?.pop().map(|topic| topic.id);
            partitions.retain(|partition| Some(partition.id.topic_id) == newest);
        }
        Ok(partitions)
    }

    /// Every topic that has had this name, oldest first.
    pub async fn topics_named(&self, name: &Topic) -> Result<Vec<ArchivedTopic>> {
        let load = |partition: Arc<Partition>| async move { partition.view().await.map(|view| (partition, view)) };
        let loads = stream::iter(self.partitions_named(name).await?).map(load).buffered(PARALLEL_LISTINGS);
        let all: Vec<(Arc<Partition>, Arc<View>)> = loads.try_collect().await?;
        let topic = |partitions: &[(Arc<Partition>, Arc<View>)]| ArchivedTopic {
            name: name.clone(),
            id: partitions[0].0.id.topic_id,
            since_ms: partitions.iter().filter_map(|(_, view)| view.since_ms()).min(),
            partitions: partitions.iter().filter(|(_, view)| !view.is_deleted()).cloned().collect(),
        };
        let mut topics: Vec<_> = all.chunk_by(|(a, _), (b, _)| a.id.topic_id == b.id.topic_id).map(topic).collect();
        topics.sort_by_key(|topic| topic.since_ms);
        Ok(topics)
    }

    /// In the index or in the data, so that a partition whose index is lost is "not ready", and not passed over.
    async fn folders<T: Ord>(&self, parent: impl Fn(Tree) -> String, parse: fn(&str) -> Option<T>) -> Result<Vec<T>> {
        let (setup, index, data) = (self.archive.setup(), parent(Tree::Index), parent(Tree::Data));
        let in_data: Vec<_> =
            setup.sites().map(|site| within(WAIT_FOR_OTHER_STORES, folders(&*site.store, &data, parse))).collect();
        let (found, in_data) = tokio::join!(folders(&*setup.default.store, &index, parse), join_all(in_data));
        let found: BTreeSet<T> = found?.into_iter().chain(in_data.into_iter().flatten().flatten()).collect();
        if found.is_empty() {
            self.archive.check().await?;
        }
        Ok(found.into_iter().collect())
    }
}
