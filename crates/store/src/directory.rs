//! A directory as a store. An object is published by temporary file, sync, rename and directory sync.

use std::{
    fmt,
    fs::{self, File},
    io::{self, ErrorKind, Read, Seek, SeekFrom, Write},
    ops::Range,
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use async_trait::async_trait;
use bytes::Bytes;
use coldlog_common::{
    error::{Context, Error, Kind, Result},
    runtime,
    runtime::blocking,
};
use futures::{StreamExt, TryStreamExt, stream};

use super::{Chunks, Download, Filter, Patience, Store, Take, Unfinished, leftovers};

pub const TEMPORARY_PREFIX: &str = ".tmp-";
const READ_BYTES: u64 = 1 << 20;

pub struct Directory {
    root: Arc<Path>,
    patience: Patience,
}

impl Directory {
    pub fn new(root: &Path, patience: Patience) -> Self {
        Self { root: root.into(), patience }
    }

    /// Gives `work` the root and the key's path. A network mount can hang, so this too has a deadline.
    async fn at<T: Send + 'static>(
        &self,
        key: &str,
        work: impl FnOnce(&Path, &Path) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let root = self.root.clone();
        let path = self.root.join(key);
        let outcome = self.patience.once(blocking(move || Ok(work(&root, &path)?))).await;
        outcome.context(self.root.join(key).display())
    }

    /// With those of temporary files.
    async fn names(&self, folder: &str) -> Result<Vec<String>> {
        let list = |root: &Path, folder: &Path| {
            let entries = match fs::read_dir(folder) {
                Err(error) if error.kind() == ErrorKind::NotFound && root.is_dir() => return Ok(Vec::new()),
                entries => entries?,
            };
            entries
                .map(|entry| {
                    let entry = entry?;
                    let kind = entry.file_type()?;
                    let is_folder = kind.is_dir() || kind.is_symlink() && entry.path().is_dir();
                    Ok(entry.file_name().to_string_lossy().into_owned() + if is_folder { "/" } else { "" })
                })
                .collect()
        };
        self.at(folder, list).await.map_err(root_is_gone)
    }

    async fn write(&self, key: &str, mut parts: Chunks<'_>, replace: bool) -> Result<()> {
        let mut draft = self.at(key, Draft::create).await.map_err(root_is_gone)?;
        while let Some(part) = parts.try_next().await? {
            // Each part is synced under its own deadline, and dirty pages stay few beside the broker's.
            let append = move |_: &Path, _: &Path| {
                draft.file.write_all(&part)?;
                draft.file.sync_data()?;
                Ok(draft)
            };
            draft = self.at(key, append).await?;
        }
        self.at(key, move |root, path| draft.publish(root, path, replace)).await.map_err(root_is_gone)
    }
}

/// "Not found" from anything but a read is about the root, and must not pass for a missing object.
fn root_is_gone(error: Error) -> Error {
    if error.kind == Kind::NotFound { error.with_kind(Kind::Refused) } else { error }
}

/// A file that is removed unless it is published.
struct Draft {
    file: File,
    path: PathBuf,
}

impl Draft {
    fn create(root: &Path, target: &Path) -> io::Result<Self> {
        for folder in folders_below(root, target).into_iter().rev() {
            match fs::create_dir(folder) {
                Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
                _ => {}
            }
        }
        let path = target.with_file_name(format!("{TEMPORARY_PREFIX}{:016x}", runtime::random()));
        Ok(Self { file: File::create_new(&path)?, path })
    }

    fn publish(self, root: &Path, target: &Path, replace: bool) -> io::Result<()> {
        self.file.sync_all()?;
        match (!replace).then(|| fs::hard_link(&self.path, target)) {
            // A listing that is under way may miss a name that a rename replaces.
            None if self.file.metadata()?.len() == 0 && touch_empty(target).is_ok() => {}
            Some(Ok(())) => {}
            Some(Err(_)) if target.exists() => {}
            // Some file systems have no links.
            _ => fs::rename(&self.path, target)?,
        }
        // Whoever made a folder on the way may not have synced it yet.
        folders_below(root, target).into_iter().chain([root]).try_for_each(sync_folder)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let path = std::mem::take(&mut self.path);
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn_blocking(move || fs::remove_file(path));
        }
    }
}

/// Sets the modification time of an empty file. It fails on a file that is missing, has content or is another user's.
fn touch_empty(path: &Path) -> io::Result<()> {
    let file = File::open(path)?;
    if file.metadata()?.len() > 0 {
        return Err(ErrorKind::InvalidInput.into());
    }
    file.set_modified(SystemTime::now())?;
    file.sync_all()
}

/// Innermost first.
fn folders_below<'a>(root: &Path, target: &'a Path) -> Vec<&'a Path> {
    target.ancestors().skip(1).take_while(|folder| *folder != root).collect()
}

fn sync_folder(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}

#[async_trait]
impl Store for Directory {
    async fn create_root(&self) -> Result<()> {
        self.at("", |root, _| {
            fs::DirBuilder::new().recursive(true).mode(0o750).create(root)?;
            fs::canonicalize(root)?.parent().map_or(Ok(()), sync_folder)
        })
        .await
    }

    async fn put(&self, key: &str, body: Bytes) -> Result<()> {
        self.write(key, stream::iter([Ok(body)]).boxed(), true).await
    }

    async fn put_new(&self, key: &str, body: Bytes) -> Result<()> {
        self.write(key, stream::iter([Ok(body)]).boxed(), false).await
    }

    async fn put_parts(&self, key: &str, parts: Chunks<'_>) -> Result<()> {
        self.write(key, parts, true).await
    }

    async fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Download> {
        let range = range.unwrap_or(0..u64::MAX);
        let open = move |_: &Path, path: &Path| {
            let mut file = File::open(path)?;
            file.seek(SeekFrom::Start(range.start))?;
            let status = file.metadata()?;
            let size = status.len();
            Ok((
                file.take(range.end.min(size).saturating_sub(range.start)),
                size,
                status.mtime() * 1000 + status.mtime_nsec() / 1_000_000,
            ))
        };
        let (file, object_size, modified_ms) = self.at(key, open).await?;
        let body = stream::try_unfold(file, |mut file| async move {
            if file.limit() == 0 {
                return Ok(None);
            }
            blocking(move || {
                let mut chunk = Vec::with_capacity(file.limit().min(READ_BYTES) as usize);
                file.by_ref().take(READ_BYTES).read_to_end(&mut chunk)?;
                Ok((!chunk.is_empty()).then(|| (chunk.into(), file)))
            })
            .await
        });
        Ok(Download { object_size, modified_ms: Some(modified_ms), body: body.boxed() })
    }

    async fn list_each(&self, folder: &str, filter: Filter<'_>, take: Take<'_>) -> Result<()> {
        let names = self.names(folder).await?;
        names.iter().filter(|name| !name.starts_with(TEMPORARY_PREFIX)).for_each(|name| filter.offer(name, take));
        Ok(())
    }

    async fn delete(&self, key: &str) -> Result<()> {
        self.at(key, |root, path| match fs::remove_file(path) {
            Ok(()) => path.parent().map_or(Ok(()), sync_folder),
            Err(error) if error.kind() == ErrorKind::NotFound && root.is_dir() => Ok(()),
            Err(error) => Err(error),
        })
        .await
        .map_err(root_is_gone)
    }

    async fn unfinished(&self) -> Result<Vec<Unfinished>> {
        leftovers::temporary_files(self, TEMPORARY_PREFIX, |folder| async move { self.names(&folder).await }).await
    }

    fn patience(&self) -> Patience {
        self.patience
    }
}

impl fmt::Display for Directory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.root.display().fmt(f)
    }
}
