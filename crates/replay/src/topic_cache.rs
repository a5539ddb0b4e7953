//! Caches the archive's topic names and partition counts, so that all connections share the same listings.

use std::{num::NonZeroUsize, sync::Arc, time::Duration};

use coldlog_common::error::Result;
use coldlog_core::index::{ChangeScope, Index, Partition};
use coldlog_format::kafka::{PartitionId, Topic, Uuid};
use lru::LruCache;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{cached_listing::CachedListing, watcher::Watcher};

/// The maximum age of the listing behind a Metadata or ListOffsets response.
pub const METADATA_MAX_AGE: Duration = Duration::from_secs(1);
/// The number of names that a store returns for each request of a listing.
const NAMES_PER_PAGE: u32 = 1000;
/// After a client asks for all topics, fetches keep polling the list of topic names for this long. A consumer that
/// subscribes to a pattern asks for all topics every five minutes.
const POLL_NAMES_FOR: Duration = Duration::from_secs(600);
const MAX_TOPICS: NonZeroUsize = NonZeroUsize::new(100_000).unwrap();
/// Higher partition numbers are ignored, so that a stray directory cannot cause a response of gigabytes.
const MAX_PARTITIONS: i32 = 200_000;

/// The id and size of the newest topic with a given name.
#[derive(Clone, Copy, PartialEq)]
pub struct TopicInfo {
    pub id: Uuid,
    /// The highest archived partition number plus 1. Lower partitions may be empty.
    pub partition_count: i32,
}

pub struct TopicCache {
    index: Arc<Index>,
    watcher: Arc<Watcher>,
    names: Arc<CachedListing<Arc<[Topic]>>>,
    names_requested_at: Mutex<Option<Instant>>,
    topics: Mutex<LruCache<Topic, Arc<CachedListing<Option<TopicInfo>>>>>,
}

impl TopicCache {
    pub fn new(index: Arc<Index>, watcher: Arc<Watcher>) -> Self {
        Self {
            index,
            watcher,
            names: CachedListing::new(),
            names_requested_at: Mutex::default(),
            topics: Mutex::new(LruCache::sparse(MAX_TOPICS)),
        }
    }

    /// Returns the names of all topics in the archive.
    pub async fn names(&self) -> Result<Arc<[Topic]>> {
        *self.names_requested_at.lock() = Some(Instant::now());
        self.names.get(METADATA_MAX_AGE, || list_names(self.index.clone()), |_| true).await
    }

    /// Returns a topic's id and partition count, or `None` if the archive has no such topic.
    pub async fn info(&self, topic: &Topic, max_age: Duration) -> Result<Option<TopicInfo>> {
        self.listing(topic).get(max_age, || list_topic(self.index.clone(), topic.clone()), Option::is_some).await
    }

    /// Returns true if consumers wait on the topic, and its cached listing has every change that was announced.
    pub fn is_current(&self, topic: &Topic) -> bool {
        let listing = self.listing(topic);
        let is_watched = self.watcher.is_watched(&ChangeScope::Topic(topic.clone()));
        is_watched && listing.is_listed_since(self.watch_topic(topic, &listing))
    }

    /// Returns a partition if it exists. This waits for a listing only if the cache does not have the partition.
    pub async fn partition(&self, topic: &Topic, number: i32) -> Result<Option<Arc<Partition>>> {
        let has_partition = |info: &TopicInfo| (0..info.partition_count).contains(&number);
        let info = match self.listing(topic).cached().flatten().filter(has_partition) {
            Some(cached) => Some(cached),
            None => self.info(topic, METADATA_MAX_AGE).await?.filter(has_partition),
        };
        Ok(info.map(|info| self.index.partition(&PartitionId { topic: topic.clone(), topic_id: info.id, number })))
    }

    /// Returns when this topic or the list of topics last changed, and starts the background listings that are due.
    pub fn last_metadata_change(&self, topic: &Topic) -> Option<Instant> {
        if self.names_requested_at.lock().is_some_and(|requested| requested.elapsed() < POLL_NAMES_FOR) {
            self.poll_names();
        }
        self.poll_topic(topic).max(self.names.changed_at())
    }

    /// Starts a background listing of a topic if one is due. Returns when its id or partition count last changed.
    pub fn poll_topic(&self, topic: &Topic) -> Option<Instant> {
        let listing = self.listing(topic);
        listing.refresh_since(self.watch_topic(topic, &listing), || list_topic(self.index.clone(), topic.clone()));
        listing.changed_at()
    }

    /// Starts a background listing of the topic names if one is due. Returns when they last changed.
    pub fn poll_names(&self) -> Option<Instant> {
        let count = self.names.cached().map_or(0, |names| names.len() as u32);
        let since = self.watcher.watch(&ChangeScope::Archive, self.requests_to_list(count));
        self.names.refresh_since(since, || list_names(self.index.clone()));
        self.names.changed_at()
    }

    fn watch_topic(&self, topic: &Topic, listing: &CachedListing<Option<TopicInfo>>) -> Option<Instant> {
        let partitions = listing.cached().flatten().map_or(0, |info| info.partition_count as u32);
        // A topic's ids are listed first, and then its partitions.
        let requests = self.requests_to_list(1) + self.requests_to_list(partitions);
        self.watcher.watch(&ChangeScope::Topic(topic.clone()), requests)
    }

    /// Estimates the requests that list a directory of `names` in the index and in the data of each store.
    fn requests_to_list(&self, names: u32) -> u32 {
        let trees = 1 + self.index.archive.setup.current().stores().count() as u32;
        trees * (1 + names / NAMES_PER_PAGE)
    }

    fn listing(&self, topic: &Topic) -> Arc<CachedListing<Option<TopicInfo>>> {
        self.topics.lock().get_or_insert_ref(topic, CachedListing::new).clone()
    }
}

async fn list_names(index: Arc<Index>) -> Result<Arc<[Topic]>> {
    Ok(index.topic_names().await?.into())
}

async fn list_topic(index: Arc<Index>, topic: Topic) -> Result<Option<TopicInfo>> {
    let partitions = index.partitions_of_newest(&topic).await?;
    let last = partitions.iter().rfind(|partition| partition.id.number < MAX_PARTITIONS);
    Ok(last.map(|last| TopicInfo { id: last.id.topic_id, partition_count: last.id.number + 1 }))
}
