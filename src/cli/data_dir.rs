//! The sidecar's local state: a lock, the cache, and the id of the archive that it serves.

use std::{
    fs::{self, File, TryLockError},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use coldlog_common::error::{Context, Kind, Result, bail};
use coldlog_format::kafka::Uuid;

pub struct DataDir {
    path: PathBuf,
    _lock: File,
}

pub fn default_socket(data_dir: &Path) -> Result<PathBuf> {
    Ok(std::path::absolute(data_dir.join("coldlog.sock"))?)
}

impl DataDir {
    pub fn lock(path: &Path) -> Result<Self> {
        let lock = || {
            // The cache holds records.
            fs::DirBuilder::new().recursive(true).mode(0o750).create(path)?;
            let file = File::create(path.join("lock"))?;
            match file.try_lock() {
                Err(TryLockError::WouldBlock) => bail!(Config, "another coldlog is using it; give each its own"),
                // A file system with no locks is the operator's own risk, and the cache is checked anyway.
                _ => Ok(Self { path: path.into(), _lock: file }),
            }
        };
        lock().context(format_args!("data dir {}", path.display())).map_err(|error| error.with_kind(Kind::Config))
    }

    pub fn cache(&self) -> PathBuf {
        self.path.join("cache")
    }

    pub fn archive_id_file(&self) -> PathBuf {
        self.path.join("archive-id")
    }

    pub fn archive_id(&self) -> Option<Uuid> {
        Uuid::from_hex(fs::read_to_string(self.archive_id_file()).ok()?.trim())
    }

    pub fn remember_archive(&self, id: Uuid) {
        if self.archive_id() != Some(id)
            && let Err(error) = fs::write(self.archive_id_file(), id.hex() + "\n")
        {
            tracing::warn!(%error, "cannot note the archive's id in the data dir");
        }
    }
}
