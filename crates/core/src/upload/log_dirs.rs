//! Opens the segment files that clients name by path, and refuses any path outside the broker's log directories.

use std::{
    fs::{self, File},
    os::unix::fs::MetadataExt,
    path::{Component, Path, PathBuf},
    sync::Arc,
};

use coldlog_common::{
    error::{Context, Error, Kind, Result, bail},
    runtime::blocking,
};
use rustix::fs::{CWD, Mode, OFlags};

use super::LogSource;

/// The broker's log directories, as absolute paths.
#[derive(Clone)]
pub struct LogDirs(Arc<[PathBuf]>);

/// Marks the errors after which the plugin streams the segment instead of naming its file.
#[derive(Debug, thiserror::Error)]
#[error("the sidecar cannot open the file")]
pub(super) struct PathRefused;

impl LogDirs {
    /// Makes the paths absolute. The directories need not exist yet, because the broker may start later.
    pub fn new(directories: &[PathBuf]) -> Result<Self> {
        Ok(Self(
            directories
                .iter()
                .map(|directory| std::path::absolute(directory).context(directory.display()))
                .collect::<Result<_>>()?,
        ))
    }

    /// Returns the directories.
    pub fn paths(&self) -> &[PathBuf] {
        &self.0
    }

    /// Opens a regular file inside a log directory, and checks that it has the given size and inode.
    pub async fn open(&self, path: PathBuf, size: u64, inode: Option<u64>) -> Result<LogSource> {
        let log_dirs = self.clone();
        blocking(move || {
            let file = log_dirs.open_inside(&path).and_then(|file| check_identity(file, size, inode));
            let mark = |error: Error| match error.kind {
                Kind::Denied | Kind::NotFound => error.with_source(PathRefused),
                _ => error,
            };
            LogSource::file(file.map_err(mark).context(path.display())?, &path, size)
        })
        .await
    }

    fn open_inside(&self, path: &Path) -> Result<File> {
        if !path.is_absolute() {
            bail!(Invalid, "the path must be absolute");
        }
        let outside =
            || Error::new(Kind::Denied, "the file is outside the log dirs; add its directory with `serve --log-dir`");
        let roots: Vec<PathBuf> = self.0.iter().filter_map(|directory| fs::canonicalize(directory).ok()).collect();
        let inside = |canonical: &Path| {
            roots.iter().find_map(|root| Some((root, canonical.strip_prefix(root).ok()?.to_owned())))
        };
        let (root, relative) = match fs::canonicalize(path) {
            Ok(canonical) => inside(&canonical).ok_or_else(outside)?,
            // The error must not reveal whether a file outside the log directories exists.
            Err(error) => {
                let nearest = path.ancestors().find_map(|ancestor| fs::canonicalize(ancestor).ok());
                let has_no_parent_component = !path.components().any(|component| component == Component::ParentDir);
                return Err(nearest
                    .filter(|_| has_no_parent_component)
                    .and_then(|canonical| inside(&canonical))
                    .map_or_else(outside, |_| error.into()));
            }
        };
        // Each component is opened without following links, which refuses a symlink that was created after the check
        // above. NONBLOCK keeps a FIFO from blocking the call.
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NOFOLLOW | OFlags::NONBLOCK;
        let mut opened = rustix::fs::openat(CWD, root, flags, Mode::empty()).map_err(std::io::Error::from)?;
        for component in &relative {
            opened = rustix::fs::openat(&opened, component, flags, Mode::empty()).map_err(std::io::Error::from)?;
        }
        Ok(opened.into())
    }
}

fn check_identity(file: File, size: u64, inode: Option<u64>) -> Result<File> {
    let status = file.metadata()?;
    if inode.is_some_and(|inode| inode != status.ino()) {
        bail!(NotFound, "the file at this path has another inode, so it is not the file that the client opened");
    }
    if !status.is_file() {
        bail!(Invalid, "the path is not a regular file");
    }
    if status.len() != size {
        bail!(Invalid, "the file has {} bytes, but its declared size is {size}", status.len());
    }
    Ok(file)
}
