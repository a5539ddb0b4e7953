//! Opens the files that callers name, inside the broker's log dirs and nowhere else.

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

use super::Source;

#[derive(Clone)]
pub struct LogDirs(Arc<[PathBuf]>);

impl LogDirs {
    /// They need not exist yet, since the broker may start later.
    pub fn new(folders: &[PathBuf]) -> Result<Self> {
        Ok(Self(
            folders
                .iter()
                .map(|folder| std::path::absolute(folder).context(folder.display()))
                .collect::<Result<_>>()?,
        ))
    }

    pub fn paths(&self) -> &[PathBuf] {
        &self.0
    }

    pub async fn open(&self, path: PathBuf, size: u64, inode: Option<u64>) -> Result<Source> {
        let log_dirs = self.clone();
        blocking(move || {
            let file = log_dirs.open_inside(&path).and_then(|file| check_identity(file, size, inode));
            Source::file(file.context(path.display())?, &path, size)
        })
        .await
    }

    fn open_inside(&self, path: &Path) -> Result<File> {
        if !path.is_absolute() {
            bail!(Invalid, "the path must be absolute");
        }
        let outside = || Error::new(Kind::Denied, "it is outside the log dirs, which `serve --log-dir` names");
        let roots: Vec<PathBuf> = self.0.iter().filter_map(|folder| fs::canonicalize(folder).ok()).collect();
        let inside = |real: &Path| roots.iter().find_map(|root| Some((root, real.strip_prefix(root).ok()?.to_owned())));
        let (root, below) = match fs::canonicalize(path) {
            Ok(real) => inside(&real).ok_or_else(outside)?,
            // Whether a file exists elsewhere is not for callers to learn.
            Err(error) => {
                let nearest = path.ancestors().find_map(|ancestor| fs::canonicalize(ancestor).ok());
                let is_plain = !path.components().any(|part| part == Component::ParentDir);
                return Err(nearest
                    .filter(|_| is_plain)
                    .and_then(|real| inside(&real))
                    .map_or_else(outside, |_| error.into()));
            }
        };
        // Step by step, so that a link swapped in since then is refused. A FIFO must not block the open.
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NOFOLLOW | OFlags::NONBLOCK;
        let mut opened = rustix::fs::openat(CWD, root, flags, Mode::empty()).map_err(std::io::Error::from)?;
        for part in &below {
            opened = rustix::fs::openat(&opened, part, flags, Mode::empty()).map_err(std::io::Error::from)?;
        }
        Ok(opened.into())
    }
}

fn check_identity(file: File, size: u64, inode: Option<u64>) -> Result<File> {
    let status = file.metadata()?;
    if inode.is_some_and(|inode| inode != status.ino()) {
        bail!(NotFound, "the file here has another inode, so it is not the caller's");
    }
    if !status.is_file() {
        bail!(Invalid, "it is not a regular file");
    }
    if status.len() != size {
        bail!(Invalid, "it has {} bytes, but its declared size is {size}", status.len());
    }
    Ok(file)
}
