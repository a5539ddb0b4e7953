//! Which topics there are and how many partitions each has, as of a recent listing that all connections share.

use std::{num::NonZeroUsize, sync::Arc, time::Duration};

use coldlog_common::{
    error::{Error, Result},
    runtime::detached,
};
use coldlog_core::{index::Partition, node::Node};
use coldlog_format::kafka::{PartitionId, Topic, Uuid};
use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use lru::LruCache;
use parking_lot::Mutex;
use tokio::time::Instant;

/// How old the listing behind an answer about metadata can be.
pub const FRESH: Duration = Duration::from_secs(1);
/// While a consumer fetches.
const POLL_EVERY: Duration = Duration::from_secs(3);
/// A consumer of a pattern asks for all topics every five minutes.
const NAMES_WATCHED_FOR: Duration = Duration::from_secs(600);
const MAX_TOPICS: NonZeroUsize = NonZeroUsize::new(100_000).unwrap();
/// A stray folder with a high number must not make a reply of gigabytes.
const MAX_PARTITIONS: i32 = 200_000;

/// The newest topic of a name. Partitions below the highest that is archived exist, and may be empty.
#[derive(Clone, Copy, PartialEq)]
pub struct Shape {
    pub id: Uuid,
    pub partitions: i32,
}

pub struct Topics {
    node: Arc<Node>,
    names: Arc<Listed<Arc<[Topic]>>>,
    names_asked: Mutex<Option<Instant>>,
    shapes: Mutex<LruCache<Topic, Arc<Listed<Option<Shape>>>>>,
}

/// Listings run one at a time, and go on when their caller leaves.
struct Listed<T>(Mutex<State<T>>);

struct State<T> {
    value: Option<T>,
    began: Option<Instant>,
    changed: Option<Instant>,
    running: Option<Shared<BoxFuture<'static, Result<T>>>>,
}

impl<T: Clone + PartialEq + Send + Sync + 'static> Listed<T> {
    fn new() -> Arc<Self> {
        Arc::new(Self(Mutex::new(State { value: None, began: None, changed: None, running: None })))
    }

    /// Begins a listing if the last is older than `age`. Gives the one that is running.
    fn refresh<F>(
        self: &Arc<Self>,
        age: Duration,
        list: impl FnOnce() -> F,
    ) -> Option<Shared<BoxFuture<'static, Result<T>>>>
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let mut state = self.0.lock();
        if state.running.is_none() && (state.value.is_none() || state.began.is_none_or(|began| began.elapsed() >= age))
        {
            let listed = self.clone();
            let listing = list();
            let running = detached(async move {
                let outcome = listing.await;
                let mut state = listed.0.lock();
                state.running = None;
                let value = outcome?;
                if state.value.replace(value.clone()).is_some_and(|old| old != value) {
                    state.changed = Some(Instant::now());
                }
                Ok(value)
            });
            let running = running.boxed().shared();
            tokio::spawn(running.clone());
            (state.began, state.running) = (Some(Instant::now()), Some(running));
        }
        state.running.clone()
    }

    /// While the store fails, the last value serves if `still_serves` says so.
    async fn within<F>(self: &Arc<Self>, age: Duration, list: impl Fn() -> F, still_serves: fn(&T) -> bool) -> Result<T>
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let mut failure = None;
        let known = || self.0.lock().value.clone();
        if let Some(running) = self.refresh(age, &list) {
            let patience = if known().as_ref().is_some_and(still_serves) { POLL_EVERY } else { Duration::MAX };
            match tokio::time::timeout(patience, running).await {
                Ok(Ok(value)) => return Ok(value),
                Ok(Err(error)) => failure = Some(error),
                Err(_slow) => {}
            }
        }
        match (known(), failure) {
            (Some(value), None) => Ok(value),
            (Some(value), Some(_)) if still_serves(&value) => Ok(value),
            (_, failure) => {
                // So that the next caller does not take the old value for a new one.
                self.0.lock().began = None;
                Err(failure
                    .unwrap_or_else(|| Error::new(coldlog_common::error::Kind::Unavailable, "nothing is listed yet")))
            }
        }
    }

    fn changed(&self) -> Option<Instant> {
        self.0.lock().changed
    }
}

impl Topics {
    pub fn new(node: Arc<Node>) -> Self {
        Self {
            node,
            names: Listed::new(),
            names_asked: Mutex::default(),
            shapes: Mutex::new(LruCache::sparse(MAX_TOPICS)),
        }
    }

    pub async fn names(&self) -> Result<Arc<[Topic]>> {
        *self.names_asked.lock() = Some(Instant::now());
        self.names.within(FRESH, || list_names(self.node.clone()), |_| true).await
    }

    /// None if the archive has no such topic.
    pub async fn shape(&self, topic: &Topic, age: Duration) -> Result<Option<Shape>> {
        self.listed(topic).within(age, || list_shape(self.node.clone(), topic.clone()), Option::is_some).await
    }

    /// It waits for a listing only before it says that there is no such partition.
    pub async fn partition(&self, topic: &Topic, number: i32) -> Result<Option<Arc<Partition>>> {
        let has_it = |shape: &Shape| (0..shape.partitions).contains(&number);
        let known = self.listed(topic).0.lock().value.flatten().filter(has_it);
        let shape = if known.is_some() { known } else { self.shape(topic, FRESH).await?.filter(has_it) };
        Ok(shape
            .map(|shape| self.node.index.partition(&PartitionId { topic: topic.clone(), topic_id: shape.id, number })))
    }

    /// When this topic, or the list of all, was last seen to change. Calling it keeps them polled.
    pub fn watch(&self, topic: &Topic) -> Option<Instant> {
        if self.names_asked.lock().is_some_and(|asked| asked.elapsed() < NAMES_WATCHED_FOR) {
            self.watch_names();
        }
        self.watch_shape(topic).max(self.names.changed())
    }

    pub fn watch_shape(&self, topic: &Topic) -> Option<Instant> {
        let listed = self.listed(topic);
        listed.refresh(POLL_EVERY, || list_shape(self.node.clone(), topic.clone()));
        listed.changed()
    }

    pub fn watch_names(&self) -> Option<Instant> {
        self.names.refresh(POLL_EVERY, || list_names(self.node.clone()));
        self.names.changed()
    }

    fn listed(&self, topic: &Topic) -> Arc<Listed<Option<Shape>>> {
        self.shapes.lock().get_or_insert_ref(topic, Listed::new).clone()
    }
}

async fn list_names(node: Arc<Node>) -> Result<Arc<[Topic]>> {
    Ok(node.index.topic_names().await?.into())
}

async fn list_shape(node: Arc<Node>, topic: Topic) -> Result<Option<Shape>> {
    let partitions = node.index.partitions_of_newest(&topic).await?;
    let last = partitions.iter().rfind(|partition| partition.id.number < MAX_PARTITIONS);
    Ok(last.map(|last| Shape { id: last.id.topic_id, partitions: last.id.number + 1 }))
}
