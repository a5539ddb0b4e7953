//! Lists the topics and partitions in the archive.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use coldlog_common::{error::Result, runtime::with_timeout};
use coldlog_format::{
    kafka::{PartitionId, Topic, Uuid},
    segment::{Entry, layout, layout::Tree},
};
use futures::{StreamExt, TryStreamExt, future::join_all, stream};
use tokio::time::Instant;

use super::{Index, IndexView, Partition, objects::list_parsed, stores::UNUSED_STORE_TIMEOUT};

const PARALLEL_LISTINGS: usize = 32;
/// How long a listing is reused to decide whether a deleted topic still has segments.
const DELETED_TOPIC_LISTING_TTL: Duration = Duration::from_secs(10);

/// One topic in the archive. A topic that is deleted and created again has a new id, and counts as another topic.
pub struct ArchivedTopic {
    /// The topic's name.
    pub name: Topic,
    /// The topic's id.
    pub id: Uuid,
    /// The time at which the first of its partitions was added to the archive.
    pub since_ms: Option<i64>,
    /// The partitions that are not deleted, in ascending order, each with its view.
    pub partitions: Vec<(Arc<Partition>, Arc<IndexView>)>,
}

impl ArchivedTopic {
    /// Returns the live segments of all partitions.
    pub fn segments(&self) -> impl Iterator<Item = &Entry> {
        self.partitions.iter().flat_map(|(_, view)| view.live())
    }

    /// Returns true if no partition has a live segment.
    pub fn is_empty(&self) -> bool {
        self.segments().next().is_none()
    }
}

/// The contents of the directory of one topic id. It has at least one partition.
struct TopicDirectory {
    partitions: Vec<Arc<Partition>>,
    is_marked_deleted: bool,
}

/// An entry in the directory of one topic id.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum TopicChild {
    Partition(i32),
    DeletionMarker,
}

impl TopicChild {
    fn parse(name: &str) -> Option<Self> {
        layout::parse_partition_directory(name)
            .map(Self::Partition)
            .or((name == layout::TOPIC_DELETED).then_some(Self::DeletionMarker))
    }
}

impl TopicDirectory {
    /// Returns false only if the topic is marked as deleted and is known to have no segments.
    ///
    /// A remaining backup copy, or a partition that cannot be listed, keeps the topic visible.
    async fn is_current(&self) -> bool {
        let has_segments = |partition: Arc<Partition>| async move {
            let view = partition.full_view_since(Instant::now().checked_sub(DELETED_TOPIC_LISTING_TTL)).await;
            view.map_or(true, |view| view.live().next().is_some())
        };
        let checks = stream::iter(self.partitions.clone()).map(has_segments).buffered(PARALLEL_LISTINGS);
        !self.is_marked_deleted || checks.any(std::future::ready).await
    }
}

impl Index {
    /// Returns the names of all topics, including deleted ones.
    pub async fn topic_names(&self) -> Result<Vec<Topic>> {
        self.list_both_trees(|tree| tree.root().into(), layout::parse_topic_directory).await
    }

    /// Returns the names of the topics that are not deleted or that still have segments.
    pub async fn current_topic_names(&self) -> Result<Vec<Topic>> {
        let is_current = |name: Topic| async move {
            let is_current = !self.current_partitions_named(&name).await?.is_empty();
            Result::<_>::Ok(is_current.then_some(name))
        };
        let checked = stream::iter(self.topic_names().await?).map(is_current).buffered(PARALLEL_LISTINGS);
        Ok(checked.try_collect::<Vec<_>>().await?.into_iter().flatten().collect())
    }

    /// Returns the partitions of all topics that have had this name, ordered by topic id and number. The partitions'
    /// indexes are not loaded.
    pub async fn partitions_named(&self, name: &Topic) -> Result<Vec<Arc<Partition>>> {
        Ok(self.topic_directories(name).await?.into_iter().flat_map(|directory| directory.partitions).collect())
    }

    /// Returns the same as [`Self::partitions_named`], except for deleted topics that have no segments left.
    pub async fn current_partitions_named(&self, name: &Topic) -> Result<Vec<Arc<Partition>>> {
        let mut partitions = Vec::new();
        for directory in self.topic_directories(name).await? {
            if directory.is_current().await {
                partitions.extend(directory.partitions);
            }
        }
        Ok(partitions)
    }

    /// Returns the partitions of the newest topic with this name, or none if it is deleted and has no segments left.
    pub async fn partitions_of_newest(&self, name: &Topic) -> Result<Vec<Arc<Partition>>> {
        let mut directories = self.topic_directories(name).await?;
        if directories.len() > 1 {
            let newest = self.topics_named(name).await?.pop().map(|topic| topic.id);
            directories.retain(|directory| Some(directory.partitions[0].id.topic_id) == newest);
        }
        match directories.pop() {
            Some(directory) if directory.is_current().await => Ok(directory.partitions),
            _ => Ok(Vec::new()),
        }
    }

    async fn topic_directories(&self, name: &Topic) -> Result<Vec<TopicDirectory>> {
        let mut found = Vec::new();
        for topic_id in self.list_both_trees(|tree| tree.topic(name), layout::parse_topic_id_directory).await? {
            let mut directory = TopicDirectory { partitions: Vec::new(), is_marked_deleted: false };
            for child in self.list_both_trees(|tree| tree.topic_id(name, topic_id), TopicChild::parse).await? {
                match child {
                    TopicChild::Partition(number) => {
                        directory.partitions.push(self.partition(&PartitionId {
                            topic: name.clone(),
                            topic_id,
                            number,
                        }));
                    }
                    TopicChild::DeletionMarker => directory.is_marked_deleted = true,
                }
            }
            found.extend((!directory.partitions.is_empty()).then_some(directory));
        }
        Ok(found)
    }

    /// Returns every topic that has had this name, oldest first.
    pub async fn topics_named(&self, name: &Topic) -> Result<Vec<ArchivedTopic>> {
        let load = |partition: Arc<Partition>| async move { partition.view().await.map(|view| (partition, view)) };
        let loads = stream::iter(self.partitions_named(name).await?).map(load).buffered(PARALLEL_LISTINGS);
        let all: Vec<(Arc<Partition>, Arc<IndexView>)> = loads.try_collect().await?;
        let topic = |partitions: &[(Arc<Partition>, Arc<IndexView>)]| ArchivedTopic {
            name: name.clone(),
            id: partitions[0].0.id.topic_id,
            since_ms: partitions.iter().filter_map(|(_, view)| view.since_ms()).min(),
            partitions: partitions.iter().filter(|(_, view)| !view.is_deleted()).cloned().collect(),
        };
        let mut topics: Vec<_> = all.chunk_by(|(a, _), (b, _)| a.id.topic_id == b.id.topic_id).map(topic).collect();
        topics.sort_by_key(|topic| topic.since_ms);
        Ok(topics)
    }

    /// Lists a directory in both the index and the data, and returns the names that `parse` accepts.
    ///
    /// Including the data means that a partition whose index is lost is reported as not ready instead of being skipped.
    async fn list_both_trees<T: Ord>(
        &self,
        parent: impl Fn(Tree) -> String,
        parse: fn(&str) -> Option<T>,
    ) -> Result<Vec<T>> {
        let setup = self.archive.setup.current();
        let index = parent(Tree::Index);
        let data = parent(Tree::Data);
        let in_data: Vec<_> = setup
            .stores()
            .map(|named| with_timeout(UNUSED_STORE_TIMEOUT, list_parsed(&*named.store, &data, parse)))
            .collect();
        let (found, in_data) = tokio::join!(list_parsed(&*setup.default.store, &index, parse), join_all(in_data));
        let found: BTreeSet<T> = found?.into_iter().chain(in_data.into_iter().flatten().flatten()).collect();
        if found.is_empty() {
            self.archive.stores.check_marker().await?;
        }
        Ok(found.into_iter().collect())
    }
}
