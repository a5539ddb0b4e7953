//! HDFS as a store, with no JVM. An object is published by temporary file, close and one atomic rename.

mod draft;
mod failure;
mod library_log;
mod replicas;
mod session;
mod settings;
#[cfg(test)]
mod tests;

use std::{fmt, ops::Range, sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use coldlog_common::error::{Context, Error, Kind, Result, bail};
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use hdfs_native::{Client, HdfsError, client::FileStatus, file::FileReader};
pub use library_log::route_library_logs;
pub use settings::HdfsSettings;
use tokio::sync::mpsc;

use self::{
    draft::Draft,
    session::{Session, Sessions},
};
use super::{
    Chunks, Download, Filter, Patience, Status, Store, Take, Unfinished, directory::TEMPORARY_PREFIX, leftovers,
};
use crate::hdfs::failure::hdfs_error;

const ROOT_MODE: u32 = 0o750;
const ABOVE_ROOT_MODE: u32 = 0o755;
/// Of about 64 KiB each.
const QUEUED_PACKETS: usize = 16;

pub struct Hdfs {
    settings: HdfsSettings,
    sessions: Arc<Sessions>,
    patience: Patience,
}

impl Hdfs {
    pub async fn new(settings: &HdfsSettings, timeout: Duration) -> Result<Self> {
        let sessions = Arc::new(Sessions::new(settings.clone(), timeout));
        let patience = Patience::new(timeout);
        match patience.once(sessions.current()).await {
            Err(error) if !error.is_transient() => Err(error.context(settings)),
            _ => Ok(Self { settings: settings.clone(), sessions, patience }),
        }
    }

    fn path(&self, key: &str) -> String {
        format!("{}{key}", self.settings.root)
    }

    fn url(&self, key: &str) -> String {
        format!("{self}/{key}")
    }

    /// Gives `request` the root and the key's path. It must be safe to repeat.
    async fn at<T: Send + 'static, F>(&self, key: &str, request: impl Fn(Client, String, String) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let request = |client| request(client, self.settings.root.clone(), self.path(key)).boxed();
        self.patience.retry(|| self.sessions.run(request)).await.context(self.url(key))
    }

    async fn write_whole(&self, key: &str, body: Bytes, replace: bool) -> Result<()> {
        let write = || async {
            let draft = Draft::create(self, key).await?;
            draft.append(&body).await?;
            draft.close().await?;
            Ok(draft)
        };
        let failed = |error| draft_is_gone(error).context(self.url(key));
        let draft = self.patience.retry(|| async { write().await.map_err(draft_is_gone) }).await.map_err(failed)?;
        draft.publish(replace).await.map_err(failed)
    }
}

/// "Not found" from a write is about the temporary file or its folder, and must not pass for a missing object.
fn draft_is_gone(error: Error) -> Error {
    if error.kind == Kind::NotFound { error.with_kind(Kind::Unavailable) } else { error }
}

async fn status(client: &Client, path: &str) -> Result<Option<FileStatus>> {
    match client.get_file_info(path).await {
        Err(HdfsError::FileNotFound(_)) => Ok(None),
        found => Ok(Some(found.map_err(hdfs_error)?)),
    }
}

async fn root_status(client: &Client, root: &str) -> Result<FileStatus> {
    match status(client, root).await? {
        Some(found) if found.isdir => Ok(found),
        _ => bail!(Refused, "there is no folder {root}"),
    }
}

async fn names_in(client: Client, root: String, folder: String) -> Result<Vec<String>> {
    let entries = client.list_status_iter(&folder, false);
    let mut names = Vec::new();
    while let Some(entry) = entries.next().await {
        let entry = match entry {
            Err(HdfsError::FileNotFound(_)) => return root_status(&client, &root).await.map(|_| Vec::new()),
            entry => entry.map_err(hdfs_error)?,
        };
        // A file lists as itself.
        let Some(name) = entry.path.strip_prefix(&folder) else { bail!(Refused, "it is a file, not a folder") };
        names.push(format!("{name}{}", if entry.isdir { "/" } else { "" }));
    }
    Ok(names)
}

/// The range is inside the file. The body ends only once all of it has come, whatever becomes of the library's task.
fn download(session: Arc<Session>, reader: &FileReader, range: Range<u64>, url: String) -> Chunks<'static> {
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
    let body = stream::try_unfold((receiver, length, (task, session)), |(mut receiver, left, held)| async move {
        if left == 0 {
            return Ok(None);
        }
        match receiver.recv().await {
            Some(Ok(packet)) => {
                let left = left.saturating_sub(packet.len());
                Ok(Some((packet, (receiver, left, held))))
            }
            // Only the NameNode can say whether the file is gone, and the next try asks it.
            Some(Err(error)) => Err(hdfs_error(error).with_kind(Kind::Unavailable)),
            None => bail!(Unavailable, "the download ended {left} bytes early"),
        }
    });
    body.map_err(move |error| error.context(&url)).boxed()
}

#[async_trait]
impl Store for Hdfs {
    async fn create_root(&self) -> Result<()> {
        self.at("", |client, root, _| async move {
            // Others' archives may come to share the folders above.
            if let Some((above, _)) = root.trim_end_matches('/').rsplit_once('/') {
                client.mkdirs(&format!("{above}/"), ABOVE_ROOT_MODE, true).await.map_err(hdfs_error)?;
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
        let failed = |error| draft_is_gone(error).context(self.url(key));
        let draft = self.patience.retry(|| Draft::create(self, key)).await.map_err(failed)?;
        while let Some(part) = parts.try_next().await? {
            self.patience.retry_only_throttling(|| draft.append(&part)).await.map_err(failed)?;
        }
        self.patience.retry_only_throttling(|| draft.close()).await.map_err(failed)?;
        draft.publish(true).await.map_err(failed)
    }

    async fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Download> {
        let session = self.sessions.current().await.context(self.url(key))?;
        let client = session.client.clone();
        let path = self.path(key);
        let open = async move { Ok(Box::new(client.read(&path).await.map_err(hdfs_error)?)) }.boxed();
        let reader = session.run(open).await.context(self.url(key))?;
        let object_size = reader.file_length() as u64;
        let range = range.unwrap_or(0..u64::MAX);
        let range = range.start..range.end.min(object_size);
        let body =
            if range.is_empty() { stream::empty().boxed() } else { download(session, &reader, range, self.url(key)) };
        Ok(Download { object_size, modified_ms: None, body })
    }

    async fn list_each(&self, folder: &str, filter: Filter<'_>, take: Take<'_>) -> Result<()> {
        let names = self.at(folder, names_in).await?;
        names.iter().filter(|name| !name.starts_with(TEMPORARY_PREFIX)).for_each(|name| filter.offer(name, take));
        Ok(())
    }

    async fn delete(&self, key: &str) -> Result<()> {
        self.at(key, |client, root, path| async move {
            if !client.delete(&path, false).await.map_err(hdfs_error)? {
                root_status(&client, &root).await?;
            }
            Ok(())
        })
        .await
    }

    async fn status(&self, key: &str) -> Result<Status> {
        self.at(key, |client, _, path| async move {
            let Some(found) = status(&client, &path).await? else { bail!(NotFound, "no such file") };
            Ok(Status { size: found.length as u64, modified_ms: Some(found.modification_time as i64) })
        })
        .await
    }

    async fn unfinished(&self) -> Result<Vec<Unfinished>> {
        leftovers::temporary_files(self, TEMPORARY_PREFIX, |folder| async move { self.at(&folder, names_in).await })
            .await
    }

    fn patience(&self) -> Patience {
        self.patience
    }
}

impl fmt::Display for Hdfs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.settings.fmt(f)
    }
}
