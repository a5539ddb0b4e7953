//! Writes one object to HDFS: creates a temporary file beside the target, appends to it, closes it and renames it.

use std::{
    ops::RangeInclusive,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use bytes::Bytes;
use coldlog_common::error::{Error, Kind, Result, bail};
use futures::FutureExt;
use hdfs_native::{Client, WriteOptions, file::FileWriter};
use parking_lot::Mutex;

use super::{
    HdfsStore,
    error::{hdfs_error, not_found_as_unavailable},
    metadata::{file_status, root_status},
    replicas,
    session::{Session, Sessions},
};
use crate::{RetryPolicy, temporary};

/// The size of the pieces in which a part is copied and passed to the library.
const COPY_BYTES: usize = 1 << 20;
const RECOVERY_POLL: Duration = Duration::from_millis(500);
/// One attempt waits up to `request_timeout / REPLICA_WAIT_DIVISOR` for a file to have enough replicas.
const REPLICA_WAIT_DIVISOR: u32 = 10;

/// An object that is being written. Its temporary file is removed unless `publish` succeeds.
///
/// `create`, `append` and `close` each make one attempt and have no timeout.
pub struct PendingFile {
    file: TemporaryFile,
    /// This is `None` after a failure, which leaves the library's writer unusable.
    writer: Mutex<Option<Box<FileWriter>>>,
    target: String,
    /// The total length of the parts that were appended successfully.
    length: AtomicUsize,
}

/// Removes a temporary file and closes its pipeline when dropped.
struct TemporaryFile {
    sessions: Arc<Sessions>,
    retry_policy: RetryPolicy,
    path: String,
    /// Whether the temporary file may still exist, in which case `drop` removes it.
    may_exist: bool,
    /// The session whose pipeline to the DataNodes is open.
    writer_session: Option<Arc<Session>>,
}

impl PendingFile {
    /// Creates the temporary file. Each call uses a new name, so that a lost reply cannot make a retry fail.
    pub async fn create(store: &HdfsStore, key: &str) -> Result<Self> {
        let directory = key[..key.rfind('/').map_or(0, |slash| slash + 1)].to_owned();
        let path = store.path(&format!("{directory}{}", temporary::new_name()));
        let session = store.sessions.current().await?;
        let sessions = store.sessions.clone();
        let retry_policy = store.retry_policy;
        let mut file =
            TemporaryFile { sessions, retry_policy, path: path.clone(), may_exist: true, writer_session: None };
        let client = session.client.clone();
        let root = store.settings.root.clone();
        let create = async move {
            let options = WriteOptions::default().create_parent(false);
            let create =
                || async { Ok::<_, Error>(Box::new(client.create(&path, &options).await.map_err(hdfs_error)?)) };
            match create().await {
                Err(error) if error.kind == Kind::NotFound => create_directories(&client, &root, &directory).await?,
                outcome => return outcome,
            }
            create().await
        }
        .boxed();
        let writer = session.run(create).await?;
        file.writer_session = Some(session);
        Ok(Self { file, writer: Mutex::new(Some(writer)), target: store.path(key), length: AtomicUsize::new(0) })
    }

    /// Appends a part. After a failure, call this again with the same part to resume from the file's current length.
    pub async fn append(&self, part: &Bytes) -> Result<()> {
        let session = self.file.session()?;
        let client = session.client.clone();
        let path = self.file.path.clone();
        let writer = self.writer.lock().take();
        let start = self.length.load(Ordering::Relaxed);
        let end = start + part.len();
        let part = part.clone();
        let write = async move {
            let (mut writer, remaining) = match writer {
                Some(writer) => (writer, part),
                None => {
                    let length = recover(&client, &path, start..=end).await?;
                    (Box::new(client.append(&path).await.map_err(hdfs_error)?), part.slice(length - start..))
                }
            };
            // The library gets a copy of the part, because it keeps the last bytes until more data arrives. Without the
            // copy, those bytes would hold this part's pooled buffer, which the next part may be waiting for.
            for piece in remaining.chunks(COPY_BYTES) {
                writer.write_bytes(Bytes::copy_from_slice(piece)).await.map_err(hdfs_error)?;
            }
            Ok(writer)
        }
        .boxed();
        let writer = session.run(write).await?;
        *self.writer.lock() = Some(writer);
        self.length.store(end, Ordering::Relaxed);
        Ok(())
    }

    /// Closes the file. Every DataNode syncs a block before it acknowledges the block's last packet.
    pub async fn close(&self) -> Result<()> {
        let session = self.file.session()?;
        let client = session.client.clone();
        let path = self.file.path.clone();
        let writer = self.writer.lock().take();
        let length = self.length.load(Ordering::Relaxed);
        let close = async move {
            match writer {
                Some(mut writer) => Ok(writer.close().await.map_err(hdfs_error)?),
                None => recover(&client, &path, length..=length).await.map(drop),
            }
        }
        .boxed();
        session.run(close).await
    }

    /// Waits until the closed file has enough replicas, and renames it to the target. If `replace` is false, an
    /// existing target is kept.
    pub async fn publish(mut self, replace: bool) -> Result<()> {
        self.file.writer_session = None;
        let length = *self.length.get_mut();
        if length > 0 {
            let limit = self.file.retry_policy.timeout() / REPLICA_WAIT_DIVISOR;
            let wait = |client| replicas::wait_for_redundancy(client, self.file.path.clone(), limit).boxed();
            self.file.retry_policy.retry(|| self.file.sessions.run(wait)).await.map_err(not_found_as_unavailable)?;
        }
        let rename = |client| rename(client, self.file.path.clone(), self.target.clone(), length, replace).boxed();
        if self.file.retry_policy.retry(|| self.file.sessions.run(rename)).await? {
            self.file.may_exist = false;
        } else {
            // Remove the file now, because a command may exit before the background removal in `drop` has run.
            self.file.may_exist = remove(&self.file.sessions, self.file.retry_policy, &self.file.path).await.is_err();
        }
        Ok(())
    }
}

/// Makes the NameNode close a file whose writer has failed, and returns the file's length.
///
/// No bytes are lost if the failure was a throttled request to add a block or to close the file, because the library
/// sends those requests after the DataNodes have synced all earlier bytes.
async fn recover(client: &Client, path: &str, expected: RangeInclusive<usize>) -> Result<usize> {
    while !client.recover_lease(path).await.map_err(hdfs_error)? {
        tokio::time::sleep(RECOVERY_POLL).await;
    }
    match file_status(client, path).await? {
        Some(file) if expected.contains(&file.length) => Ok(file.length),
        _ => bail!(Unavailable, "the temporary file lost bytes when its write was interrupted"),
    }
}

/// Renames the file and returns true. Returns false if `replace` is false and the target exists. This is safe to retry.
async fn rename(client: Client, from: String, to: String, length: usize, replace: bool) -> Result<bool> {
    let Err(error) = client.rename(&from, &to, replace).await.map_err(hdfs_error) else { return Ok(true) };
    match error.kind {
        Kind::Conflict if !replace => Ok(false),
        // An earlier attempt may have renamed the file and lost its reply.
        Kind::NotFound => match file_status(&client, &to).await? {
            Some(found) if !found.isdir && found.length == length => Ok(true),
            _ => bail!(Unavailable, "the temporary file disappeared before it could be renamed"),
        },
        _ => Err(error),
    }
}

/// Creates the directories below the root one level at a time. A recursive `mkdirs` would also create a missing root.
///
/// The new directories get the root's mode, because the client applies no umask.
async fn create_directories(client: &Client, root: &str, directory: &str) -> Result<()> {
    let mode = u32::from(root_status(client, root).await?.permission) & 0o777;
    for (end, _) in directory.match_indices('/') {
        client.mkdirs(&format!("{root}{}", &directory[..end]), mode, false).await.map_err(hdfs_error)?;
    }
    Ok(())
}

async fn remove(sessions: &Sessions, retry_policy: RetryPolicy, path: &str) -> Result<bool> {
    let delete = |client: Client| {
        let path = path.to_owned();
        async move { client.delete(&path, false).await.map_err(hdfs_error) }.boxed()
    };
    retry_policy.retry(|| sessions.run(delete)).await
}

impl TemporaryFile {
    fn session(&self) -> Result<&Session> {
        self.writer_session.as_deref().ok_or_else(|| Error::new(Kind::Unavailable, "the temporary file is closed"))
    }
}

impl Drop for TemporaryFile {
    fn drop(&mut self) {
        // Retiring the session is the only way to close an abandoned pipeline, which holds a thread on each DataNode.
        if let Some(session) = self.writer_session.take() {
            session.retire();
        }
        if self.may_exist
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let sessions = self.sessions.clone();
            let retry_policy = self.retry_policy;
            let path = std::mem::take(&mut self.path);
            runtime.spawn(async move {
                if let Err(error) = remove(&sessions, retry_policy, &path).await {
                    tracing::debug!(%error, path, "cannot remove a temporary file");
                }
            });
        }
    }
}
