//! A temporary file beside its target, which is removed unless it is published.

use std::{
    ops::RangeInclusive,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use bytes::Bytes;
use coldlog_common::{
    error::{Error, Kind, Result, bail},
    runtime,
};
use futures::FutureExt;
use hdfs_native::{Client, WriteOptions, file::FileWriter};
use parking_lot::Mutex;

use super::{
    Hdfs, draft_is_gone, replicas, root_status,
    session::{Session, Sessions},
    status,
};
use crate::{Patience, directory::TEMPORARY_PREFIX, hdfs::failure::hdfs_error};

const PIECE_BYTES: usize = 1 << 20;
const RECOVERY_POLL: Duration = Duration::from_millis(500);
/// The share of `request_timeout` for which each try waits for a file's replicas.
const REPLICA_WAIT_DIVISOR: u32 = 10;

pub struct Draft {
    file: Temporary,
    /// None after a failure, which leaves the library's writer unusable.
    writer: Mutex<Option<Box<FileWriter>>>,
    target: String,
    /// Of the parts that were appended successfully.
    length: AtomicUsize,
}

struct Temporary {
    sessions: Arc<Sessions>,
    patience: Patience,
    path: String,
    may_exist: bool,
    /// The session whose pipeline to the DataNodes is open.
    writing: Option<Arc<Session>>,
}

impl Draft {
    /// One try, with no deadline. Each try has a new name, so a lost reply cannot get in the next one's way.
    pub async fn create(store: &Hdfs, key: &str) -> Result<Self> {
        let folder = key[..key.rfind('/').map_or(0, |slash| slash + 1)].to_owned();
        let path = store.path(&format!("{folder}{TEMPORARY_PREFIX}{:016x}", runtime::random()));
        let session = store.sessions.current().await?;
        let sessions = store.sessions.clone();
        let patience = store.patience;
        let mut file = Temporary { sessions, patience, path: path.clone(), may_exist: true, writing: None };
        let client = session.client.clone();
        let root = store.settings.root.clone();
        let create = async move {
            let options = WriteOptions::default().create_parent(false);
            let create =
                || async { Ok::<_, Error>(Box::new(client.create(&path, &options).await.map_err(hdfs_error)?)) };
            match create().await {
                Err(error) if error.kind == Kind::NotFound => make_folders(&client, &root, &folder).await?,
                outcome => return outcome,
            }
            create().await
        }
        .boxed();
        let writer = session.run(create).await?;
        file.writing = Some(session);
        Ok(Self { file, writer: Mutex::new(Some(writer)), target: store.path(key), length: AtomicUsize::new(0) })
    }

    /// One try, with no deadline. After a failure, call it with the same part to go on from what the file holds.
    pub async fn append(&self, part: &Bytes) -> Result<()> {
        let session = self.file.session()?;
        let client = session.client.clone();
        let path = self.file.path.clone();
        let writer = self.writer.lock().take();
        let start = self.length.load(Ordering::Relaxed);
        let end = start + part.len();
        let part = part.clone();
        let write = async move {
            let (mut writer, rest) = match writer {
                Some(writer) => (writer, part),
                None => {
                    let length = recover(&client, &path, start..=end).await?;
                    (Box::new(client.append(&path).await.map_err(hdfs_error)?), part.slice(length - start..))
                }
            };
            // The library keeps a part's tail until more comes, and the next part may be waiting for that buffer.
            for piece in rest.chunks(PIECE_BYTES) {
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

    /// One try, with no deadline. The last packet of each block makes every DataNode sync it before it answers.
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

    /// Renames the closed file, once it has enough replicas.
    pub async fn publish(mut self, replace: bool) -> Result<()> {
        self.file.writing = None;
        let length = *self.length.get_mut();
        if length > 0 {
            let limit = self.file.patience.timeout() / REPLICA_WAIT_DIVISOR;
            let wait = |client| replicas::wait_for_redundancy(client, self.file.path.clone(), limit).boxed();
            self.file.patience.retry(|| self.file.sessions.run(wait)).await.map_err(draft_is_gone)?;
        }
        let rename = |client| rename(client, self.file.path.clone(), self.target.clone(), length, replace).boxed();
        if self.file.patience.retry(|| self.file.sessions.run(rename)).await? {
            self.file.may_exist = false;
        } else {
            // Now, since a command may exit before a drop has done it.
            self.file.may_exist = remove(&self.file.sessions, self.file.patience, &self.file.path).await.is_err();
        }
        Ok(())
    }
}

/// Has the NameNode close a file whose writer has failed, and returns its length. A throttled request for the next
/// block, or to close the file, loses no bytes, because the library sends it after the DataNodes have synced them all.
async fn recover(client: &Client, path: &str, expected: RangeInclusive<usize>) -> Result<usize> {
    while !client.recover_lease(path).await.map_err(hdfs_error)? {
        tokio::time::sleep(RECOVERY_POLL).await;
    }
    match status(client, path).await? {
        Some(file) if expected.contains(&file.length) => Ok(file.length),
        _ => bail!(Unavailable, "the temporary file lost bytes when its write was interrupted"),
    }
}

/// False if an object that was already there is kept. Safe to repeat.
async fn rename(client: Client, from: String, to: String, length: usize, replace: bool) -> Result<bool> {
    let Err(error) = client.rename(&from, &to, replace).await.map_err(hdfs_error) else { return Ok(true) };
    match error.kind {
        Kind::Conflict if !replace => Ok(false),
        // An earlier try may have done it and lost its reply.
        Kind::NotFound => match status(&client, &to).await? {
            Some(found) if !found.isdir && found.length == length => Ok(true),
            _ => bail!(Unavailable, "the temporary file is gone, and the object is not in its place"),
        },
        _ => Err(error),
    }
}

/// One level at a time, or HDFS would make a missing root too. They take the root's mode, as HDFS has no umask here.
async fn make_folders(client: &Client, root: &str, folder: &str) -> Result<()> {
    let mode = u32::from(root_status(client, root).await?.permission) & 0o777;
    for (end, _) in folder.match_indices('/') {
        client.mkdirs(&format!("{root}{}", &folder[..end]), mode, false).await.map_err(hdfs_error)?;
    }
    Ok(())
}

async fn remove(sessions: &Sessions, patience: Patience, path: &str) -> Result<bool> {
    let delete = |client: Client| {
        let path = path.to_owned();
        async move { client.delete(&path, false).await.map_err(hdfs_error) }.boxed()
    };
    patience.retry(|| sessions.run(delete)).await
}

impl Temporary {
    fn session(&self) -> Result<&Session> {
        self.writing.as_deref().ok_or_else(|| Error::new(Kind::Unavailable, "the temporary file is closed"))
    }
}

impl Drop for Temporary {
    fn drop(&mut self) {
        // Nothing else ends an abandoned pipeline, which holds a thread on each of its DataNodes.
        if let Some(session) = self.writing.take() {
            session.retire();
        }
        if self.may_exist
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let sessions = self.sessions.clone();
            let patience = self.patience;
            let path = std::mem::take(&mut self.path);
            runtime.spawn(async move {
                if let Err(error) = remove(&sessions, patience, &path).await {
                    tracing::debug!(%error, path, "cannot remove a temporary file");
                }
            });
        }
    }
}
