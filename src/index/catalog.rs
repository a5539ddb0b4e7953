//! Which topics and partitions the archive has.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};

use super::{Index, Partition, View};
use crate::{
    error::Result,
    kafka::{PartitionId, Topic, Uuid},
    segment::{
        Entry,
        layout::{self, Tree},
    },
    store::Filter,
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
        self.folders(Tree::Index.root(), layout::topic_of).await
    }

    /// Every topic that has had this name, oldest first.
    pub async fn topics_named(&self, name: &Topic) -> Result<Vec<ArchivedTopic>> {
        let mut topics = Vec::new();
        for id in self.folders(&Tree::Index.topic(name), layout::topic_id_of).await? {
            let numbers = self.folders(&Tree::Index.topic_id(name, id), layout::partition_of).await?;
            let load = |number| async move {
                let partition = self.partition(&PartitionId { topic: name.clone(), topic_id: id, number });
                partition.view().await.map(|view| (partition, view))
            };
            let mut partitions: Vec<(_, Arc<View>)> =
                stream::iter(numbers).map(load).buffered(PARALLEL_LISTINGS).try_collect().await?;
            let since_ms = partitions.iter().filter_map(|(_, view)| view.since_ms()).min();
            partitions.retain(|(_, view)| !view.is_deleted());
            topics.push(ArchivedTopic { name: name.clone(), id, since_ms, partitions });
        }
        topics.sort_by_key(|topic| topic.since_ms);
        Ok(topics)
    }

    async fn folders<T: Ord>(&self, parent: &str, parse: fn(&str) -> Option<T>) -> Result<Vec<T>> {
        let mut found: Vec<T> =
            self.archive.list(parent, Filter::All).await?.iter().filter_map(|name| parse(name)).collect();
        if found.is_empty() {
            self.archive.check().await?;
        }
        found.sort();
        Ok(found)
    }
}
