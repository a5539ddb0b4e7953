//! A store that refuses every change.

use std::{fmt, ops::Range, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;
use coldlog_common::error::{Result, bail};

use crate::{Chunks, Download, Filter, NameVisitor, RetryPolicy, Store};

/// Passes reads to the store inside, and refuses writes and deletes.
pub struct ReadOnlyStore(pub Arc<dyn Store>);

impl ReadOnlyStore {
    fn refuse(&self, key: &str) -> Result<()> {
        bail!(Refused, "cannot change {self}/{key}, because it belongs to another cluster's archive")
    }
}

#[async_trait]
impl Store for ReadOnlyStore {
    async fn put(&self, key: &str, _: Bytes) -> Result<()> {
        self.refuse(key)
    }

    async fn put_new(&self, key: &str, _: Bytes) -> Result<()> {
        self.refuse(key)
    }

    async fn put_parts(&self, key: &str, _: Chunks<'_>) -> Result<()> {
        self.refuse(key)
    }

    async fn delete(&self, key: &str) -> Result<()> {
        self.refuse(key)
    }

    async fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Download> {
        self.0.get(key, range).await
    }

    async fn list_each(&self, directory: &str, filter: Filter<'_>, visit: NameVisitor<'_>) -> Result<()> {
        self.0.list_each(directory, filter, visit).await
    }

    fn retry_policy(&self) -> RetryPolicy {
        self.0.retry_policy()
    }
}

impl fmt::Display for ReadOnlyStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
