//! The [`Store`] trait, which every back end implements, and the types in its methods.

use std::{collections::BTreeSet, fmt, ops::Range};

use async_trait::async_trait;
use bytes::Bytes;
use coldlog_common::error::{Error, Kind, Result, bail};
use futures::{TryStreamExt, stream::BoxStream};

use crate::{BucketReview, RetryPolicy};

/// The size of every part of a multipart upload except the last.
pub const PART_BYTES: usize = 8 << 20;

/// A stream of bytes that can fail.
pub type Chunks<'a> = BoxStream<'a, Result<Bytes>>;

/// A flat set of objects under one root, such as a bucket prefix or a directory. It displays as its URL.
///
/// # Keys
///
/// A key is an ASCII path relative to the root, with `/` between its components. The `directory` argument of a listing
/// is a key prefix that ends in `/`, or is empty for the root.
///
/// # Guarantees
///
/// - **Writes are atomic.** A reader sees the whole object or none of it, even if the writer crashes or is cancelled.
/// - **Writes are durable.** An object survives a crash once its write has returned `Ok`.
/// - **Reads and listings are consistent.** They reflect every write and delete that returned before they began. The
///   archive's index is a listing, so a store whose listings lag can hold only data.
/// - **Concurrent writes of the same bytes to one key all succeed.** Concurrent writes of different bytes may fail, but
///   never leave a mixture.
///
/// A back end does not need conditional writes. Only three kinds of object are ever overwritten with different
/// contents: sidecars' heartbeats, mirrors' reports and Iceberg tables' version hints.
///
/// # Errors
///
/// | Kind | Meaning |
/// |---|---|
/// | `NotFound` | The object is absent. A reply that does not prove this, such as a proxy's 404, has another kind. |
/// | `Refused`, `Denied` | A retry cannot help. A missing root or bucket fails a write, delete or listing this way. |
/// | `Unavailable`, `TimedOut` | A retry may help. A write or delete may have taken effect. |
///
/// A read from a directory or HDFS store whose root is missing also gives `NotFound`. Callers detect that case by
/// reading the archive's marker.
///
/// A back end attaches a [`StoreFailure`](crate::StoreFailure) when it knows the cause, and keeps secrets out of the
/// message. It does not add the object's URL, because [`open`](crate::open) wraps every back end in a store that adds
/// it.
///
/// # Timeouts, retries and cancellation
///
/// Every method except `get` applies the store's retry policy to each request that it sends. The directory back end's
/// writes, deletes and listings use only the policy's timeout, and are not retried.
///
/// A caller may drop any future. The back end then removes its temporary data in the background. `list_unfinished`
/// finds the temporary data that a crash left behind.
#[async_trait]
pub trait Store: fmt::Display + Send + Sync {
    /// Creates the root directory, if the back end has directories. No other method creates the root, so that a lost
    /// mount causes an error instead of a new, empty store.
    async fn create_root(&self) -> Result<()> {
        Ok(())
    }

    /// Writes an object in one request, and replaces any object with the same key.
    async fn put(&self, key: &str, body: Bytes) -> Result<()>;

    /// Writes an object unless the key exists, and succeeds in both cases. This is best-effort: a server without
    /// conditional writes replaces the object.
    async fn put_new(&self, key: &str, body: Bytes) -> Result<()>;

    /// Writes an object from one or more parts, and replaces any object with the same key.
    ///
    /// Every part except the last must have [`PART_BYTES`] bytes. The store pulls parts from the stream as fast as it
    /// can send them, so the stream must limit the memory in use.
    ///
    /// An error from the stream is returned unchanged and leaves no object. `NotFound` means that the server lost the
    /// unfinished upload.
    async fn put_parts(&self, key: &str, parts: Chunks<'_>) -> Result<()>;

    /// Starts to download an object, or a range of it. The part of the range beyond the object's end is ignored.
    ///
    /// This makes one attempt and has no timeout, so that the caller can resume a broken download under the store's
    /// retry policy. The caller must also check that the body has the expected length.
    async fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Download>;

    /// Calls `visit` with each name directly inside `directory` that matches the filter.
    ///
    /// Names are relative to the directory, and a subdirectory's name ends in `/`. They come in no particular order,
    /// and a name may come twice. `Ok` means that the listing was complete. A directory that was never written to is
    /// empty.
    async fn list_each(&self, directory: &str, filter: Filter<'_>, visit: NameVisitor<'_>) -> Result<()>;

    /// Returns the names that `list_each` finds, sorted and without duplicates.
    async fn list(&self, directory: &str, filter: Filter<'_>) -> Result<Vec<String>> {
        let mut names = BTreeSet::new();
        self.list_each(directory, filter, &mut |name| names.extend([name.to_owned()])).await?;
        Ok(names.into_iter().collect())
    }

    /// Deletes an object. Deleting an object that does not exist succeeds.
    async fn delete(&self, key: &str) -> Result<()>;

    /// Returns the timeout and retry policy of this store's requests.
    fn retry_policy(&self) -> RetryPolicy;

    /// Lists the uploads that any process has started and not finished, including those still running. The list is
    /// empty for a server that removes abandoned uploads by itself, or that opendal cannot ask for them. On Swift,
    /// it has only the uploads that have been idle for 12 hours.
    async fn list_unfinished(&self) -> Result<Vec<UnfinishedUpload>> {
        Ok(Vec::new())
    }

    /// Deletes the data of an upload that `list_unfinished` returned.
    async fn discard_unfinished(&self, upload: &UnfinishedUpload) -> Result<()> {
        self.delete(&upload.key).await
    }

    /// Reads the bucket's lifecycle, versioning and soft-delete settings, as far as the credentials allow.
    async fn review_bucket(&self) -> BucketReview {
        BucketReview::default()
    }

    /// Returns an object's size and modification time.
    async fn status(&self, key: &str) -> Result<ObjectStatus> {
        let download = self.retry_policy().retry(|| self.get(key, Some(0..1))).await?;
        let status = ObjectStatus { size: download.object_size, modified_ms: download.modified_ms };
        // The connection returns to the pool only if the body is read to its end.
        let _byte = self.retry_policy().once(download.collect(0..1)).await;
        Ok(status)
    }

    /// Returns an object's size and modification time, or `None` if the object does not exist.
    async fn status_if_exists(&self, key: &str) -> Result<Option<ObjectStatus>> {
        match self.status(key).await {
            Err(error) if error.kind == Kind::NotFound => Ok(None),
            status => status.map(Some),
        }
    }

    /// Reads a whole object into memory.
    async fn read(&self, key: &str) -> Result<Bytes> {
        self.retry_policy().retry(|| async { self.get(key, None).await?.collect(0..u64::MAX).await }).await
    }

    /// Reads a range of an object into memory. The part of the range beyond the object's end is ignored.
    async fn read_range(&self, key: &str, range: Range<u64>) -> Result<Bytes> {
        self.retry_policy()
            .retry(|| async { self.get(key, Some(range.clone())).await?.collect(range.clone()).await })
            .await
    }
}

/// Selects the names that a listing returns.
#[derive(Clone, Copy, Debug)]
pub enum Filter<'a> {
    /// Selects every name.
    All,
    /// Selects the names that start with this prefix.
    StartingWith(&'a str),
    /// Selects the names that sort after this name, byte by byte.
    After(&'a str),
}

/// A callback that receives each name in a listing. Listings use a callback because all the names of a large directory
/// would take more memory than the index that is built from them.
pub type NameVisitor<'a> = &'a mut (dyn FnMut(&str) + Send);

impl Filter<'_> {
    /// Calls `visit` with `name` if the name is not empty and the filter selects it.
    pub fn visit_if_selected(self, name: &str, visit: NameVisitor<'_>) {
        let is_selected = match self {
            Self::All => true,
            Self::StartingWith(prefix) => name.starts_with(prefix),
            Self::After(last) => name > last,
        };
        if is_selected && !name.is_empty() {
            visit(name);
        }
    }
}

/// The size and modification time of an object.
pub struct ObjectStatus {
    /// The object's size in bytes.
    pub size: u64,
    /// The time of the last write in milliseconds since the Unix epoch, if the store reports it.
    pub modified_ms: Option<i64>,
}

/// An upload that has started and not finished.
#[derive(Debug)]
pub struct UnfinishedUpload {
    /// The key of the temporary object, or the key that an S3 multipart upload would create.
    pub key: String,
    /// The id of an S3 multipart upload.
    pub upload_id: Option<String>,
    /// The time at which the multipart upload started or the temporary object was last written, in milliseconds since
    /// the Unix epoch.
    pub since_ms: i64,
}

/// A download that has started.
pub struct Download {
    /// The time of the last write in milliseconds since the Unix epoch, if the reply has it.
    pub modified_ms: Option<i64>,
    /// The size of the whole object, even if only a range was requested.
    pub object_size: u64,
    /// The requested bytes.
    pub body: Chunks<'static>,
}

impl Download {
    /// Reads the body into memory, and checks that it has every byte of `range` that is inside the object.
    async fn collect(self, range: Range<u64>) -> Result<Bytes> {
        let expected = range.end.min(self.object_size).saturating_sub(range.start);
        let bytes = concatenate(self.body).await?;
        if bytes.len() as u64 != expected {
            bail!(Unavailable, "the download ended after {} of {expected} bytes", bytes.len());
        }
        Ok(bytes)
    }
}

/// Reads a stream into one buffer. A single chunk is not copied.
pub(crate) async fn concatenate(chunks: Chunks<'_>) -> Result<Bytes> {
    let mut chunks: Vec<Bytes> = chunks.try_collect().await?;
    Ok(if chunks.len() == 1 { chunks.remove(0) } else { chunks.concat().into() })
}

/// Returns the value of the HTTP `Range` header that requests `range`.
pub(crate) fn range_header(range: &Range<u64>) -> String {
    format!("bytes={}-{}", range.start, range.end.saturating_sub(1))
}

/// Returns the size of the whole object, given the `Content-Range` and `Content-Length` of the reply to an HTTP GET.
pub(crate) fn object_size_in_reply(
    content_range: Option<&str>,
    content_length: Option<u64>,
    requested: Option<&Range<u64>>,
) -> Result<u64> {
    let size = match (content_range, requested) {
        (Some(content_range), _) => content_range.rsplit('/').next().and_then(|size| size.parse().ok()),
        (None, Some(range)) if range.start > 0 => None,
        (None, _) => content_length,
    };
    size.ok_or_else(|| Error::new(Kind::Unavailable, "the reply has no object size, or ignores the requested range"))
}
