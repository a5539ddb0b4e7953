//! The back end for HDFS, which needs no JVM. A write creates a temporary file, closes it, and renames it atomically.

mod error;
mod library_log;
mod metadata;
mod pending_file;
mod replicas;
mod session;
#[cfg(test)]
mod tests;

use std::{fmt, ops::Range, sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use coldlog_common::error::{Kind, Result, bail};
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use hdfs_native::{Client, file::FileReader};
pub use library_log::route_library_logs;
use tokio::sync::mpsc;

use self::{
    error::{hdfs_error, not_found_as_unavailable},
    metadata::{file_status, list_all, root_status},
    pending_file::PendingFile,
    session::{Session, Sessions},
};
use crate::{
    Chunks, Download, Filter, HdfsSettings, NameVisitor, ObjectStatus, RetryPolicy, Store, UnfinishedUpload, temporary,
};

const ROOT_MODE: u32 = 0o750;
const ANCESTOR_MODE: u32 = 0o755;
/// The number of packets, of about 64 KiB each, that a download reads ahead.
const QUEUED_PACKETS: usize = 16;

pub struct HdfsStore {
    settings: HdfsSettings,
    sessions: Arc<Sessions>,
    retry_policy: RetryPolicy,
}

impl HdfsStore {
    /// Reads Hadoop's configuration files, and fails if they are invalid. This sends no request to the NameNode.
    pub async fn new(settings: &HdfsSettings, timeout: Duration) -> Result<Self> {
        let sessions = Arc::new(Sessions::new(settings.clone(), timeout));
        let retry_policy = RetryPolicy::new(timeout);
        match retry_policy.once(sessions.current()).await {
            Err(error) if !error.is_transient() => Err(error.context(settings)),
            _ => Ok(Self { settings: settings.clone(), sessions, retry_policy }),
        }
    }

    fn path(&self, key: &str) -> String {
        format!("{}{key}", self.settings.root)
    }

    /// Calls `request` with a client, the root and the key's path, under the retry policy. The request must be
    /// idempotent.
    async fn run_at<T: Send + 'static, F>(&self, key: &str, request: impl Fn(Client, String, String) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let request = |client| request(client, self.settings.root.clone(), self.path(key)).boxed();
        self.retry_policy.retry(|| self.sessions.run(request)).await
    }

    async fn write_whole(&self, key: &str, body: Bytes, replace: bool) -> Result<()> {
        let write = || async {
            let file = PendingFile::create(self, key).await?;
            file.append(&body).await?;
            file.close().await?;
            Ok(file)
        };
        let file = self.retry_policy.retry(|| async { write().await.map_err(not_found_as_unavailable) }).await?;
        file.publish(replace).await.map_err(not_found_as_unavailable)
    }
}

/// Streams a range that lies inside the file. The stream fails if the library's task ends before the whole range
/// arrives.
fn download(session: Arc<Session>, reader: &FileReader, range: Range<u64>) -> Chunks<'static> {
    let (sender, receiver) = mpsc::channel(QUEUED_PACKETS);
    let length = (range.end - range.start) as usize;
    let mut packets = reader.read_range_stream(range.start as usize, length).boxed();
    let task = session.spawn(async move {
        while let Some(packet) = packets.next().await {
            let failed = packet.is_err();
            if sender.send(packet).await.is_err() || failed {
                break;
            }
        }
    });
    let body =
        stream::try_unfold((receiver, length, (task, session)), |(mut receiver, remaining, keep_alive)| async move {
            if remaining == 0 {
                return Ok(None);
            }
            match receiver.recv().await {
                Some(Ok(packet)) => {
                    let remaining = remaining.saturating_sub(packet.len());
                    Ok(Some((packet, (receiver, remaining, keep_alive))))
                }
                // The error is made retryable, because only the NameNode knows whether the file was deleted. The next
                // attempt opens the file again, and so asks the NameNode.
                Some(Err(error)) => Err(hdfs_error(error).with_kind(Kind::Unavailable)),
                None => bail!(Unavailable, "the download ended {remaining} bytes early"),
            }
        });
    body.boxed()
}

#[async_trait]
impl Store for HdfsStore {
    async fn create_root(&self) -> Result<()> {
        self.run_at("", |client, root, _| async move {
            // The parent directories are readable by everyone, because other users' archives may later share them.
            if let Some((parent, _)) = root.trim_end_matches('/').rsplit_once('/') {
                client.mkdirs(&format!("{parent}/"), ANCESTOR_MODE, true).await.map_err(hdfs_error)?;
            }
            client.mkdirs(&root, ROOT_MODE, false).await.map_err(hdfs_error)
        })
        .await
    }

    async fn put(&self, key: &str, body: Bytes) -> Result<()> {
        self.write_whole(key, body, true).await
    }

    async fn put_new(&self, key: &str, body: Bytes) -> Result<()> {
        self.write_whole(key, body, false).await
    }

    async fn put_parts(&self, key: &str, mut parts: Chunks<'_>) -> Result<()> {
        let file =
            self.retry_policy.retry(|| PendingFile::create(self, key)).await.map_err(not_found_as_unavailable)?;
        while let Some(part) = parts.try_next().await? {
            self.retry_policy.retry_only_throttling(|| file.append(&part)).await.map_err(not_found_as_unavailable)?;
        }
        self.retry_policy.retry_only_throttling(|| file.close()).await.map_err(not_found_as_unavailable)?;
        file.publish(true).await.map_err(not_found_as_unavailable)
    }

    async fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Download> {
        let session = self.sessions.current().await?;
        let client = session.client.clone();
        let path = self.path(key);
        let open = async move { Ok(Box::new(client.read(&path).await.map_err(hdfs_error)?)) }.boxed();
        let reader = session.run(open).await?;
        let object_size = reader.file_length() as u64;
        let range = range.unwrap_or(0..u64::MAX);
        let range = range.start..range.end.min(object_size);
        let body = if range.is_empty() { stream::empty().boxed() } else { download(session, &reader, range) };
        Ok(Download { object_size, modified_ms: None, body })
    }

    async fn list_each(&self, directory: &str, filter: Filter<'_>, visit: NameVisitor<'_>) -> Result<()> {
        temporary::visit_published(&self.run_at(directory, list_all).await?, filter, visit);
        Ok(())
    }

    async fn delete(&self, key: &str) -> Result<()> {
        self.run_at(key, |client, root, path| async move {
            if !client.delete(&path, false).await.map_err(hdfs_error)? {
                root_status(&client, &root).await?;
            }
            Ok(())
        })
        .await
    }

    async fn status(&self, key: &str) -> Result<ObjectStatus> {
        self.run_at(key, |client, _, path| async move {
            let Some(found) = file_status(&client, &path).await? else { bail!(NotFound, "no such file") };
            Ok(ObjectStatus { size: found.length as u64, modified_ms: Some(found.modification_time as i64) })
        })
        .await
    }

    async fn list_unfinished(&self) -> Result<Vec<UnfinishedUpload>> {
        temporary::find_files(self, |directory| async move { self.run_at(&directory, list_all).await }).await
    }

    fn retry_policy(&self) -> RetryPolicy {
        self.retry_policy
    }
}

impl fmt::Display for HdfsStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.settings.fmt(f)
    }
}
