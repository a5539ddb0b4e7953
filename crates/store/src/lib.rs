//! One trait over the back ends. `conformance` holds each of them to it.
//!
//! Keys are `/`-separated ASCII. Only heartbeats, mirrors' reports and tables' version hints are ever overwritten with
//! other contents, so no back end needs conditional writes.
//! Every request has a deadline, and `patience` bounds its retries.

mod azure;
mod buffers;
pub mod config;
#[cfg(test)]
mod conformance;
mod counted;
mod credentials;
mod directory;
mod gcs;
mod hdfs;
mod leftovers;
mod location;
mod monitored;
mod parts;
mod patience;
mod progress;
pub mod rest;
mod s3;
mod throttling;

use std::{collections::BTreeSet, fmt, ops::Range, sync::Arc};

use async_trait::async_trait;
pub use buffers::{Buffers, Share};
use bytes::Bytes;
use coldlog_common::error::{Error, Kind, Result, bail};
pub use counted::{Counted, Requests};
pub use credentials::{Credentials, is_safe_to_log};
use futures::{TryStreamExt, stream::BoxStream};
pub use hdfs::{HdfsSettings, route_library_logs};
pub use location::{Location, StoreSettings, parse_ca, parse_endpoint};
pub use parts::{cut_into_parts, put_all};
pub use patience::{Patience, repeat_if_throttled, wait_out_throttling};
pub use s3::S3Settings;

/// Every part of an object but its last has this size.
pub const PART_BYTES: usize = 8 << 20;

pub type Chunks<'a> = BoxStream<'a, Result<Bytes>>;

/// Displays as its URL.
#[async_trait]
pub trait Store: fmt::Display + Send + Sync {
    /// Makes the root, where a back end has such a thing. Nothing else does, so a lost mount is an error.
    async fn create_root(&self) -> Result<()> {
        Ok(())
    }

    /// On success the object is durable. Others see all of it or none.
    async fn put(&self, key: &str, body: Bytes) -> Result<()>;

    /// Like `put`, but keeps an object that is already there, as far as the back end can tell.
    async fn put_new(&self, key: &str, body: Bytes) -> Result<()>;

    /// Like `put`, for at least one part. It takes parts as fast as it can send them, so the stream sets the memory
    /// in use. An error from the stream leaves no object. `NotFound` means that the store lost the unfinished upload.
    async fn put_parts(&self, key: &str, parts: Chunks<'_>) -> Result<()>;

    /// One try, with no deadline: callers resume a broken download themselves, under `patience`.
    /// A range is cut short at the object's end.
    async fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Download>;

    /// The names directly inside a folder, in no order, and perhaps some twice; a subfolder's name ends in `/`.
    /// It is complete or an error. A folder that was never written to is empty.
    async fn list_each(&self, folder: &str, filter: Filter<'_>, take: Take<'_>) -> Result<()>;

    async fn list(&self, folder: &str, filter: Filter<'_>) -> Result<Vec<String>> {
        let mut names = BTreeSet::new();
        self.list_each(folder, filter, &mut |name| names.extend([name.to_owned()])).await?;
        Ok(names.into_iter().collect())
    }

    /// A missing object is success.
    async fn delete(&self, key: &str) -> Result<()>;

    fn patience(&self) -> Patience;

    /// The writes that were begun anywhere in the store and have not ended. None where the store drops them itself.
    async fn unfinished(&self) -> Result<Vec<Unfinished>> {
        Ok(Vec::new())
    }

    async fn discard(&self, write: &Unfinished) -> Result<()> {
        self.delete(&write.key).await
    }

    async fn status(&self, key: &str) -> Result<Status> {
        let download = self.patience().retry(|| self.get(key, Some(0..1))).await?;
        let status = Status { size: download.object_size, modified_ms: download.modified_ms };
        // Only a body that is read to its end gives its connection back.
        let _byte = self.patience().once(download.collect(0..1)).await;
        Ok(status)
    }

    async fn status_if_any(&self, key: &str) -> Result<Option<Status>> {
        match self.status(key).await {
            Err(error) if error.kind == Kind::NotFound => Ok(None),
            status => status.map(Some),
        }
    }

    async fn read(&self, key: &str) -> Result<Bytes> {
        self.patience().retry(|| async { self.get(key, None).await?.collect(0..u64::MAX).await }).await
    }

    /// Cut short at the object's end.
    async fn read_range(&self, key: &str, range: Range<u64>) -> Result<Bytes> {
        self.patience().retry(|| async { self.get(key, Some(range.clone())).await?.collect(range.clone()).await }).await
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Filter<'a> {
    All,
    StartingWith(&'a str),
    After(&'a str),
}

/// Names are handed over a page at a time, since a long folder's would take more memory than its index.
pub type Take<'a> = &'a mut (dyn FnMut(&str) + Send);

impl Filter<'_> {
    pub fn offer(self, name: &str, take: Take<'_>) {
        if !name.is_empty() && self.admits(name) {
            take(name);
        }
    }

    fn admits(self, name: &str) -> bool {
        match self {
            Self::All => true,
            Self::StartingWith(prefix) => name.starts_with(prefix),
            Self::After(last) => name > last,
        }
    }
}

pub struct Status {
    pub size: u64,
    pub modified_ms: Option<i64>,
}

#[derive(Debug)]
pub struct Unfinished {
    /// Of the temporary file, or of the object that a multipart upload was for.
    pub key: String,
    pub upload_id: Option<String>,
    pub since_ms: i64,
}

pub struct Download {
    pub modified_ms: Option<i64>,
    /// Of the whole object.
    pub object_size: u64,
    pub body: Chunks<'static>,
}

impl Download {
    /// The whole object's, from the `Content-Range` and `Content-Length` of the reply to a GET.
    fn size_in_reply(content_range: Option<&str>, length: Option<u64>, asked: Option<&Range<u64>>) -> Result<u64> {
        let size = match (content_range, asked) {
            (Some(content_range), _) => content_range.rsplit('/').next().and_then(|size| size.parse().ok()),
            (None, Some(range)) if range.start > 0 => None,
            (None, _) => length,
        };
        size.ok_or_else(|| Error::new(Kind::Unavailable, "the reply gives no size, or ignores the range"))
    }

    async fn collect(self, range: Range<u64>) -> Result<Bytes> {
        let expected = range.end.min(self.object_size).saturating_sub(range.start);
        let mut chunks: Vec<Bytes> = self.body.try_collect().await?;
        let whole = if chunks.len() == 1 { chunks.remove(0) } else { chunks.concat().into() };
        if whole.len() as u64 != expected {
            bail!(Unavailable, "the download ended after {} of {expected} bytes", whole.len());
        }
        Ok(whole)
    }
}

/// Sends no request, so it succeeds with the store down.
pub async fn open(settings: &StoreSettings) -> Result<Arc<dyn Store>> {
    let patience = Patience::new(settings.request_timeout);
    let store: Arc<dyn Store> = match &settings.location {
        Location::Directory(root) => Arc::new(directory::Directory::new(root, patience)),
        Location::Hdfs(at) => Arc::new(hdfs::Hdfs::new(at, settings.request_timeout).await?),
        Location::S3 { bucket, prefix } => Arc::new(s3::S3::new(bucket, prefix, settings, patience).await?),
        Location::Azure(address) => Arc::new(azure::Azure::new(address, settings, patience).await?),
        Location::Gcs { bucket, prefix } => Arc::new(gcs::Gcs::new(bucket, prefix, settings, patience).await?),
    };
    Ok(Arc::new(monitored::Monitored::new(store, settings)))
}
