//! Counts a store's requests in the two classes that the clouds price. Tries that a back end repeats count once.

use std::{fmt, ops::Range, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;
use coldlog_common::error::Result;
use futures::{StreamExt, TryStreamExt};
use prometheus_client::metrics::counter::Counter;

use super::{Chunks, Download, Filter, Patience, Status, Store, Take, Unfinished};

const NAMES_A_PAGE: u64 = 1000;

#[derive(Clone, Default)]
pub struct Requests {
    pub reads: Counter,
    /// Listings are priced as these, and deletes are free.
    pub writes: Counter,
}

pub struct Counted(pub Arc<dyn Store>, pub Requests);

impl fmt::Display for Counted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[async_trait]
impl Store for Counted {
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
        // Its beginning and its end.
        self.1.writes.inc_by(2);
        self.0.put_parts(key, parts.inspect_ok(|_| _ = self.1.writes.inc()).boxed()).await
    }

    async fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Download> {
        self.1.reads.inc();
        self.0.get(key, range).await
    }

    async fn list_each(&self, folder: &str, filter: Filter<'_>, take: Take<'_>) -> Result<()> {
        let mut names = 0;
        let count = &mut |name: &str| {
            names += 1;
            take(name);
        };
        let listed = self.0.list_each(folder, filter, count).await;
        self.1.writes.inc_by(1 + names / NAMES_A_PAGE);
        listed
    }

    async fn delete(&self, key: &str) -> Result<()> {
        self.0.delete(key).await
    }

    fn patience(&self) -> Patience {
        self.0.patience()
    }

    async fn unfinished(&self) -> Result<Vec<Unfinished>> {
        self.0.unfinished().await
    }

    async fn discard(&self, write: &Unfinished) -> Result<()> {
        self.0.discard(write).await
    }

    async fn status(&self, key: &str) -> Result<Status> {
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
