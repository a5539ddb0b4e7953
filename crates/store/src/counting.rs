//! Counts a store's requests in the two classes that cloud providers bill: reads and writes. A request is counted once,
//! even if the back end retries it.

use std::{fmt, ops::Range, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;
use coldlog_common::error::Result;
use futures::{StreamExt, TryStreamExt};
use prometheus_client::metrics::counter::Counter;

use crate::{BucketReview, Chunks, Download, Filter, NameVisitor, ObjectStatus, RetryPolicy, Store, UnfinishedUpload};

/// The page size that is assumed when estimating how many requests a listing took.
const NAMES_PER_PAGE: u64 = 1000;

/// The numbers of store requests, by billing class. Deletes are free and are not counted.
#[derive(Clone, Default)]
pub struct RequestCounters {
    /// The number of requests that are billed as reads.
    pub reads: Counter,
    /// The number of requests that are billed as writes, which includes listings.
    pub writes: Counter,
}

/// A store that forwards every call to another store and counts the requests.
pub struct CountingStore(
    /// The store that serves the calls.
    pub Arc<dyn Store>,
    /// The counters to increase.
    pub RequestCounters,
);

impl fmt::Display for CountingStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[async_trait]
impl Store for CountingStore {
    async fn create_root(&self) -> Result<()> {
        self.0.create_root().await
    }

    async fn put(&self, key: &str, body: Bytes) -> Result<()> {
        self.1.writes.inc();
        self.0.put(key, body).await
    }

    async fn put_new(&self, key: &str, body: Bytes) -> Result<()> {
        self.1.writes.inc();
        self.0.put_new(key, body).await
    }

    async fn put_parts(&self, key: &str, parts: Chunks<'_>) -> Result<()> {
        // One request starts the upload and one completes it.
        self.1.writes.inc_by(2);
        self.0.put_parts(key, parts.inspect_ok(|_| _ = self.1.writes.inc()).boxed()).await
    }

    async fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Download> {
        self.1.reads.inc();
        self.0.get(key, range).await
    }

    async fn list_each(&self, directory: &str, filter: Filter<'_>, visit: NameVisitor<'_>) -> Result<()> {
        let mut names = 0;
        let count = &mut |name: &str| {
            names += 1;
            visit(name);
        };
        let listed = self.0.list_each(directory, filter, count).await;
        self.1.writes.inc_by(1 + names / NAMES_PER_PAGE);
        listed
    }

    async fn delete(&self, key: &str) -> Result<()> {
        self.0.delete(key).await
    }

    async fn review_bucket(&self) -> BucketReview {
        self.0.review_bucket().await
    }

    fn retry_policy(&self) -> RetryPolicy {
        self.0.retry_policy()
    }

    async fn list_unfinished(&self) -> Result<Vec<UnfinishedUpload>> {
        self.0.list_unfinished().await
    }

    async fn discard_unfinished(&self, upload: &UnfinishedUpload) -> Result<()> {
        self.0.discard_unfinished(upload).await
    }

    async fn status(&self, key: &str) -> Result<ObjectStatus> {
        self.1.reads.inc();
        self.0.status(key).await
    }

    async fn read(&self, key: &str) -> Result<Bytes> {
        self.1.reads.inc();
        self.0.read(key).await
    }

    async fn read_range(&self, key: &str, range: Range<u64>) -> Result<Bytes> {
        self.1.reads.inc();
        self.0.read_range(key, range).await
    }
}
