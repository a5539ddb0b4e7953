//! Implements the store's operations with an opendal operator.

use std::{fmt, ops::Range, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;
use coldlog_common::{
    error::{Context, Error, Kind, Result, bail},
    runtime::{now_ms, with_timeout},
};
use futures::{StreamExt, TryStreamExt, stream};
use opendal::{ErrorKind, Metadata, Operator, Writer};
use tokio::runtime::Handle;

use super::{opendal_error, swift, webhdfs::WebHdfsWriter};
use crate::{
    BucketReview, Chunks, Download, Filter, NameVisitor, ObjectStatus, OpendalLocation, OpendalService, RetryPolicy,
    Store, StoreFailure, UnfinishedUpload, prefixes, temporary,
};

/// The limit of one step of a write, in request timeouts. A step has up to two requests, which the transport retries.
const TIMEOUTS_PER_WRITE_STEP: u32 = 10;

pub struct OpendalStore {
    pub(super) operator: Operator,
    pub(super) location: OpendalLocation,
    pub(super) webhdfs: Option<WebHdfsWriter>,
    pub(super) retry_policy: RetryPolicy,
}

/// A temporary WebHDFS file that is deleted when this is dropped. What that misses is left to `gc`.
struct TemporaryFile(Option<(Operator, Arc<str>)>);

impl Drop for TemporaryFile {
    fn drop(&mut self) {
        if let (Some((operator, path)), Ok(runtime)) = (self.0.take(), Handle::try_current()) {
            runtime.spawn(async move { operator.delete(&path).await });
        }
    }
}

/// An unfinished upload to an object store.
struct PendingUpload {
    writer: Option<Writer>,
    aborts_on_drop: bool,
}

impl Drop for PendingUpload {
    fn drop(&mut self) {
        let writer = self.writer.take().filter(|_| self.aborts_on_drop);
        if let (Some(mut writer), Ok(runtime)) = (writer, Handle::try_current()) {
            runtime.spawn(async move { writer.abort().await });
        }
    }
}

fn modified_ms(object: &Metadata) -> Option<i64> {
    object.last_modified().map(|time| time.into_inner().as_millisecond())
}

impl OpendalStore {
    pub(super) fn path(&self, key: &str) -> String {
        format!("{}{key}", self.location.prefix)
    }

    /// Converts the error of a request that cannot fail because of a missing object.
    fn root_error(&self, error: opendal::Error) -> Error {
        let is_missing = error.kind() == ErrorKind::NotFound;
        let error = opendal_error(error);
        match self.webhdfs {
            _ if !is_missing => error,
            Some(_) => error.with_kind(Kind::Refused).with_source(StoreFailure::RootMissing),
            None => error.with_kind(Kind::Refused).with_source(StoreFailure::BucketMissing),
        }
    }

    /// Fails unless the bucket or the root directory exists. Only then does a 404 show that an object is absent.
    async fn require_root(&self) -> Result<()> {
        let found = match self.webhdfs {
            Some(_) => self.operator.stat(&self.path("")).await.map(drop),
            None => {
                async { self.operator.lister_with(&self.path("")).limit(1).await?.try_next().await.map(drop) }.await
            }
        };
        found.map_err(|error| self.root_error(error))
    }

    async fn stat(&self, path: &str) -> Result<ObjectStatus> {
        match self.operator.stat(path).await {
            Ok(found) => Ok(ObjectStatus { size: found.content_length(), modified_ms: modified_ms(&found) }),
            Err(error) if error.kind() == ErrorKind::NotFound => {
                // As on HDFS, a missing root has no files, which lets `init` find that it must create the archive.
                if self.webhdfs.is_none() {
                    self.require_root().await?;
                }
                bail!(NotFound, "no such object")
            }
            Err(error) => Err(opendal_error(error)),
        }
    }

    /// Makes one attempt to write a WebHDFS file, under a temporary name.
    async fn write_file(&self, webhdfs: &WebHdfsWriter, key: &str, parts: Chunks<'_>) -> Result<()> {
        // WebHDFS would create a missing root.
        self.retry_policy.retry(|| self.require_root()).await?;
        let destination = self.path(key);
        let directory = destination.rfind('/').map_or("", |end| &destination[..=end]);
        let path: Arc<str> = format!("{directory}{}", temporary::new_name()).into();
        let mut temporary = TemporaryFile(Some((self.operator.clone(), path.clone())));
        let size = webhdfs.create(&path, parts).await?;
        self.require_size(&path, size).await?;
        self.retry_policy.once(webhdfs.rename(&path, &destination)).await?;
        temporary.0 = None;
        Ok(())
    }

    async fn write_object(&self, key: &str, mut parts: Chunks<'_>) -> Result<()> {
        let limit = self.retry_policy.timeout().saturating_mul(TIMEOUTS_PER_WRITE_STEP);
        let path = self.path(key);
        // A 404 is also the answer if the unfinished upload has expired, or was completed by an earlier attempt.
        let failed = |error: opendal::Error| match error.message().contains("NoSuchUpload") {
            true => opendal_error(error).with_kind(Kind::Unavailable),
            false => self.root_error(error),
        };
        let mut pending = PendingUpload { writer: None, aborts_on_drop: true };
        let writer = pending.writer.insert(self.operator.writer(&path).await.map_err(failed)?);
        let mut size = 0;
        while let Some(part) = parts.try_next().await? {
            size += part.len() as u64;
            // The writer keeps a part until it gets the next, so it must not hold one of the caller's buffers.
            let copy = Bytes::copy_from_slice(&part);
            drop(part);
            with_timeout(limit, async { writer.write(copy).await.map_err(failed) }).await?;
        }
        // On Swift, an abort would delete the data of an object that was completed although the reply was lost.
        pending.aborts_on_drop = self.location.service != OpendalService::Swift;
        with_timeout(limit, async { writer.close().await.map_err(failed) }).await?;
        pending.aborts_on_drop = false;
        // Elsewhere, another writer may replace the object before its size is read.
        if prefixes::may_be_large(key) { self.require_size(&path, size).await } else { Ok(()) }
    }

    /// No checksum is sent, and the broker deletes its copy of a segment once the write returns.
    async fn require_size(&self, path: &str, size: u64) -> Result<()> {
        let stored = self.retry_policy.retry(|| self.stat(path)).await.context("reading the size of the new object")?;
        if stored.size != size {
            bail!(Unavailable, "the store has {} of the {size} bytes that were written", stored.size);
        }
        Ok(())
    }

    /// Calls `visit` with the path and modification time of each entry in a directory or, if `is_recursive`, of each
    /// object with the prefix.
    pub(super) async fn visit_paths(
        &self,
        path: &str,
        start_after: Option<String>,
        is_recursive: bool,
        visit: &mut (dyn FnMut(&str, Option<i64>) + Send),
    ) -> Result<()> {
        let failed = |error| self.root_error(error);
        let mut request = self.operator.lister_with(path).recursive(is_recursive);
        if let Some(last) = start_after.filter(|_| self.operator.info().capability().list_with_start_after) {
            request = request.start_after(&last);
        }
        let mut entries = request.await.map_err(failed)?;
        while let Some(entry) = self.retry_policy.once(async { entries.try_next().await.map_err(failed) }).await? {
            visit(entry.path(), modified_ms(entry.metadata()));
        }
        Ok(())
    }

    /// Lists a directory, including its temporary files.
    async fn list_all(&self, directory: &str, filter: Filter<'_>) -> Result<Vec<String>> {
        let path = self.path(directory);
        let start_after = if let Filter::After(last) = filter { Some(format!("{path}{last}")) } else { None };
        let list = || async {
            let mut names = Vec::new();
            let mut visit = |found: &str, _| {
                names.extend(found.strip_prefix(&path).filter(|name| !name.is_empty()).map(String::from))
            };
            self.visit_paths(&path, start_after.clone(), false, &mut visit).await?;
            // opendal takes any 404 from WebHDFS for an empty directory.
            if names.is_empty() && self.webhdfs.is_some() {
                self.retry_policy.once(self.require_root()).await?;
            }
            Ok(names)
        };
        self.retry_policy.retry_steps(list).await
    }
}

#[async_trait]
impl Store for OpendalStore {
    async fn create_root(&self) -> Result<()> {
        if self.webhdfs.is_none() {
            return Ok(());
        }
        self.retry_policy
            .retry(|| async { self.operator.create_dir(&self.path("")).await.map_err(opendal_error) })
            .await
    }

    async fn put(&self, key: &str, body: Bytes) -> Result<()> {
        let write = || self.put_parts(key, stream::iter([Ok(body.clone())]).boxed());
        // For the other services, the transport retries each request.
        if self.webhdfs.is_some() { self.retry_policy.retry_steps(write).await } else { write().await }
    }

    async fn put_new(&self, key: &str, body: Bytes) -> Result<()> {
        match self.status_if_exists(key).await? {
            Some(_) => Ok(()),
            None => self.put(key, body).await,
        }
    }

    async fn put_parts(&self, key: &str, parts: Chunks<'_>) -> Result<()> {
        match &self.webhdfs {
            Some(webhdfs) => self.write_file(webhdfs, key, parts).await,
            None => self.write_object(key, parts).await,
        }
    }

    async fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Download> {
        let path = self.path(key);
        // Not every service gives the object's size with a range of it.
        let ObjectStatus { size, modified_ms } = self.stat(&path).await?;
        let download = |body| Download { object_size: size, modified_ms, body };
        let reader = self.operator.reader(&path).await.map_err(opendal_error)?;
        let body = match range.map(|range| range.start..range.end.min(size)) {
            Some(range) if range.is_empty() => return Ok(download(stream::empty().boxed())),
            Some(range) => reader.into_stream(range).await,
            // An object can be replaced after its size was read. The caller then sees another length, and retries.
            None => reader.into_stream(..).await,
        };
        // An object that is deleted in between is found missing by the retry.
        let interrupted = |error| match opendal_error(error) {
            error if error.kind == Kind::NotFound => error.with_kind(Kind::Unavailable),
            error => error,
        };
        Ok(download(body.map_err(interrupted)?.map_ok(|buffer| buffer.to_bytes()).map_err(interrupted).boxed()))
    }

    async fn status(&self, key: &str) -> Result<ObjectStatus> {
        let path = self.path(key);
        self.retry_policy.retry(|| self.stat(&path)).await
    }

    async fn list_each(&self, directory: &str, filter: Filter<'_>, visit: NameVisitor<'_>) -> Result<()> {
        temporary::visit_published(&self.list_all(directory, filter).await?, filter, visit);
        Ok(())
    }

    async fn delete(&self, key: &str) -> Result<()> {
        let path = self.path(key);
        // opendal takes any 404 for a successful delete.
        self.retry_policy.retry(|| self.require_root()).await?;
        let delete = || async { self.operator.delete(&path).await.map_err(|error| self.root_error(error)) };
        self.retry_policy.retry(delete).await?;
        // The segments go last, so that no object is left without its data.
        if self.location.service == OpendalService::Swift {
            self.delete_swift_segments(&path).await?;
        }
        Ok(())
    }

    async fn review_bucket(&self) -> BucketReview {
        let reason = Error::new(Kind::Refused, "opendal has no request for them");
        let unreadable = self.webhdfs.is_none().then_some(("lifecycle rules and versioning", reason));
        BucketReview { unreadable: unreadable.into_iter().collect(), ..BucketReview::default() }
    }

    async fn list_unfinished(&self) -> Result<Vec<UnfinishedUpload>> {
        match self.location.service {
            OpendalService::WebHdfs { .. } => {
                let list_all = |directory: String| async move { self.list_all(&directory, Filter::All).await };
                temporary::find_files(self, list_all).await
            }
            OpendalService::Swift => {
                let before_ms = now_ms() - swift::ABANDONED_AFTER_MS;
                self.retry_policy.retry_steps(|| self.list_unfinished_swift_uploads(before_ms)).await
            }
            _ => Ok(Vec::new()),
        }
    }

    async fn discard_unfinished(&self, upload: &UnfinishedUpload) -> Result<()> {
        match self.location.service {
            OpendalService::Swift => self.discard_swift_upload(&upload.key).await,
            _ => self.delete(&upload.key).await,
        }
    }

    fn retry_policy(&self) -> RetryPolicy {
        self.retry_policy
    }
}

impl fmt::Display for OpendalStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.location.fmt(f)
    }
}
