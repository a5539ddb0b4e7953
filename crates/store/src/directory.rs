//! The back end for a directory on a local or network file system.
//!
//! A write creates a temporary file beside its target, syncs it, renames it, and syncs the directories above it.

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
    error::{Error, Kind, Result},
    runtime::blocking,
};
use futures::{StreamExt, TryStreamExt, stream};

use crate::{
    Chunks, Download, Filter, NameVisitor, RetryPolicy, Store, UnfinishedUpload, failure::file_system_error, temporary,
};

const READ_CHUNK_BYTES: u64 = 1 << 20;

pub struct DirectoryStore {
    root: Arc<Path>,
    retry_policy: RetryPolicy,
}

impl DirectoryStore {
    pub fn new(root: &Path, retry_policy: RetryPolicy) -> Self {
        Self { root: root.into(), retry_policy }
    }

    /// Calls `work` on a blocking thread with the root and the key's path. It makes one attempt under the request
    /// timeout, because a network mount can hang.
    async fn run_at<T: Send + 'static>(
        &self,
        key: &str,
        work: impl FnOnce(&Path, &Path) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let root = self.root.clone();
        let path = self.root.join(key);
        self.retry_policy.once(blocking(move || work(&root, &path).map_err(file_system_error))).await
    }

    /// Lists a directory, including its temporary files.
    async fn list_all(&self, directory: &str) -> Result<Vec<String>> {
        let list = |root: &Path, directory: &Path| {
            let entries = match fs::read_dir(directory) {
                Err(error) if error.kind() == ErrorKind::NotFound && root.is_dir() => return Ok(Vec::new()),
                entries => entries?,
            };
            entries
                .map(|entry| {
                    let entry = entry?;
                    let kind = entry.file_type()?;
                    let is_directory = kind.is_dir() || kind.is_symlink() && entry.path().is_dir();
                    Ok(entry.file_name().to_string_lossy().into_owned() + if is_directory { "/" } else { "" })
                })
                .collect()
        };
        self.run_at(directory, list).await.map_err(missing_root_error)
    }

    async fn write(&self, key: &str, mut parts: Chunks<'_>, replace: bool) -> Result<()> {
        let mut pending = self.run_at(key, TemporaryFile::create).await.map_err(missing_root_error)?;
        while let Some(part) = parts.try_next().await? {
            // Each part is synced separately, so that the timeout covers one part's sync and not the whole file's. This
            // also keeps the file's dirty pages from competing with the broker's.
            let append = move |_: &Path, _: &Path| {
                pending.file.write_all(&part)?;
                pending.file.sync_data()?;
                Ok(pending)
            };
            pending = self.run_at(key, append).await?;
        }
        self.run_at(key, move |root, path| pending.publish(root, path, replace)).await.map_err(missing_root_error)
    }
}

/// Changes `NotFound` to `Refused`. In a write, a delete or a listing, `NotFound` means that the root directory is
/// missing, and not that an object is.
fn missing_root_error(error: Error) -> Error {
    if error.kind == Kind::NotFound { error.with_kind(Kind::Refused) } else { error }
}

/// A temporary file beside its target. Its temporary name is removed when this is dropped.
struct TemporaryFile {
    file: File,
    path: PathBuf,
}

impl TemporaryFile {
    /// Creates the file beside `target`, with any missing directories below the root.
    fn create(root: &Path, target: &Path) -> io::Result<Self> {
        for directory in directories_below(root, target).into_iter().rev() {
            match fs::create_dir(directory) {
                Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
                _ => {}
            }
        }
        let path = target.with_file_name(temporary::new_name());
        Ok(Self { file: File::create_new(&path)?, path })
    }

    /// Durably gives the file the name `target`. If `replace` is false, an existing target is kept.
    fn publish(self, root: &Path, target: &Path, replace: bool) -> io::Result<()> {
        self.file.sync_all()?;
        match (!replace).then(|| fs::hard_link(&self.path, target)) {
            // An empty file is updated in place, because a running listing may miss a name that a rename replaces.
            None if self.file.metadata()?.len() == 0 && touch_empty(target).is_ok() => {}
            Some(Ok(())) => {}
            Some(Err(_)) if target.exists() => {}
            // The rename is also the fallback if `hard_link` failed, as it does on a file system without hard links.
            _ => fs::rename(&self.path, target)?,
        }
        // Another writer may have created one of these directories and not synced it yet.
        directories_below(root, target).into_iter().chain([root]).try_for_each(sync_directory)
    }
}

impl Drop for TemporaryFile {
    fn drop(&mut self) {
        let path = std::mem::take(&mut self.path);
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn_blocking(move || fs::remove_file(path));
        }
    }
}

/// Sets the modification time of an empty file. Fails if the file is missing, has content or belongs to another user.
fn touch_empty(path: &Path) -> io::Result<()> {
    let file = File::open(path)?;
    if file.metadata()?.len() > 0 {
        return Err(ErrorKind::InvalidInput.into());
    }
    file.set_modified(SystemTime::now())?;
    file.sync_all()
}

/// Returns the directories between `root` and `target`, innermost first.
fn directories_below<'a>(root: &Path, target: &'a Path) -> Vec<&'a Path> {
    target.ancestors().skip(1).take_while(|directory| *directory != root).collect()
}

fn sync_directory(directory: &Path) -> io::Result<()> {
    File::open(directory)?.sync_all()
}

#[async_trait]
impl Store for DirectoryStore {
    async fn create_root(&self) -> Result<()> {
        self.run_at("", |root, _| {
            fs::DirBuilder::new().recursive(true).mode(0o750).create(root)?;
            fs::canonicalize(root)?.parent().map_or(Ok(()), sync_directory)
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
        let (file, object_size, modified_ms) = self.run_at(key, open).await?;
        let body = stream::try_unfold(file, |mut file| async move {
            if file.limit() == 0 {
                return Ok(None);
            }
            blocking(move || {
                let mut chunk = Vec::with_capacity(file.limit().min(READ_CHUNK_BYTES) as usize);
                file.by_ref().take(READ_CHUNK_BYTES).read_to_end(&mut chunk).map_err(file_system_error)?;
                Ok((!chunk.is_empty()).then(|| (chunk.into(), file)))
            })
            .await
        });
        Ok(Download { object_size, modified_ms: Some(modified_ms), body: body.boxed() })
    }

    async fn list_each(&self, directory: &str, filter: Filter<'_>, visit: NameVisitor<'_>) -> Result<()> {
        temporary::visit_published(&self.list_all(directory).await?, filter, visit);
        Ok(())
    }

    async fn delete(&self, key: &str) -> Result<()> {
        self.run_at(key, |root, path| match fs::remove_file(path) {
            Ok(()) => path.parent().map_or(Ok(()), sync_directory),
            Err(error) if error.kind() == ErrorKind::NotFound && root.is_dir() => Ok(()),
            Err(error) => Err(error),
        })
        .await
        .map_err(missing_root_error)
    }

    async fn list_unfinished(&self) -> Result<Vec<UnfinishedUpload>> {
        temporary::find_files(self, |directory| async move { self.list_all(&directory).await }).await
    }

    fn retry_policy(&self) -> RetryPolicy {
        self.retry_policy
    }
}

impl fmt::Display for DirectoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.root.display().fmt(f)
    }
}
