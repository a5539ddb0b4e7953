//! A temporary file beside its target, which is removed unless it is published.

use std::sync::Arc;

use bytes::Bytes;
use futures::FutureExt;
use hdfs_native::{Client, WriteOptions, file::FileWriter};

use super::{
    Hdfs, root_status,
    session::{Session, Sessions, Work},
    status,
};
use crate::{
    ambient,
    error::{Error, Kind, Result, bail},
    store::{Patience, directory::TEMPORARY_PREFIX},
};

const PIECE_BYTES: usize = 1 << 20;

pub struct Draft {
    file: Temporary,
    writer: Box<FileWriter>,
    target: String,
    length: usize,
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
        let path = store.path(&format!("{folder}{TEMPORARY_PREFIX}{:016x}", ambient::random()));
        let session = store.sessions.current().await?;
        let (sessions, patience) = (store.sessions.clone(), store.patience);
        let mut file = Temporary { sessions, patience, path: path.clone(), may_exist: true, writing: None };
        let (client, root) = (session.client.clone(), store.settings.root.clone());
        let create = async move {
            let options = WriteOptions::default().create_parent(false);
            let create = || async { Ok::<_, Error>(Box::new(client.create(&path, &options).await?)) };
            match create().await {
                Err(error) if error.kind == Kind::NotFound => make_folders(&client, &root, &folder).await?,
                outcome => return outcome,
            }
            create().await
        }
        .boxed();
        let writer = session.run(create).await?;
        file.writing = Some(session);
        Ok(Self { file, writer, target: store.path(key), length: 0 })
    }

    /// One try, with no deadline.
    pub async fn append(mut self, part: Bytes) -> Result<Self> {
        self.length += part.len();
        let mut writer = self.writer;
        let write = async move {
            // The library keeps a part's tail until more comes, and the next part may be waiting for that buffer.
            for piece in part.chunks(PIECE_BYTES) {
                writer.write_bytes(Bytes::copy_from_slice(piece)).await?;
            }
            Ok(writer)
        }
        .boxed();
        self.writer = self.file.while_writing(write).await?;
        Ok(self)
    }

    /// One try, with no deadline. The last packet of each block makes every DataNode sync it before it answers.
    pub async fn close(self) -> Result<Closed> {
        let Self { mut file, mut writer, target, length } = self;
        file.while_writing(async move { Ok(writer.close().await?) }.boxed()).await?;
        file.writing = None;
        Ok(Closed { file, target, length })
    }
}

pub struct Closed {
    file: Temporary,
    target: String,
    length: usize,
}

impl Closed {
    pub async fn publish(mut self, replace: bool) -> Result<()> {
        let rename = |client| rename(client, self.file.path.clone(), self.target.clone(), self.length, replace).boxed();
        if self.file.patience.retry(|| self.file.sessions.run(rename)).await? {
            self.file.may_exist = false;
        } else {
            // Now, since a command may exit before a drop has done it.
            self.file.may_exist = remove(&self.file.sessions, self.file.patience, &self.file.path).await.is_err();
        }
        Ok(())
    }
}

/// False if an object that was already there is kept. Safe to repeat.
async fn rename(client: Client, from: String, to: String, length: usize, replace: bool) -> Result<bool> {
    let Err(error) = client.rename(&from, &to, replace).await.map_err(Error::from) else { return Ok(true) };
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
        client.mkdirs(&format!("{root}{}", &folder[..end]), mode, false).await?;
    }
    Ok(())
}

async fn remove(sessions: &Sessions, patience: Patience, path: &str) -> Result<bool> {
    let delete = |client: Client| {
        let path = path.to_owned();
        async move { Ok(client.delete(&path, false).await?) }.boxed()
    };
    patience.retry(|| sessions.run(delete)).await
}

impl Temporary {
    async fn while_writing<T: Send + 'static>(&self, work: Work<T>) -> Result<T> {
        let Some(session) = &self.writing else { bail!(Unavailable, "the temporary file is closed") };
        session.run(work).await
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
            let (sessions, patience, path) = (self.sessions.clone(), self.patience, std::mem::take(&mut self.path));
            runtime.spawn(async move {
                if let Err(error) = remove(&sessions, patience, &path).await {
                    tracing::debug!(%error, path, "cannot remove a temporary file");
                }
            });
        }
    }
}
