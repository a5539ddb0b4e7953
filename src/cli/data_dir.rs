//! A server's data dir, which holds a lock file, the disk cache, and the id of the sidecar's archive.

use std::{
    fs::{self, File, TryLockError},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use coldlog_common::error::{Context, Kind, Result, bail};
use coldlog_core::sidecar::ArchiveIdFile;

use super::operator::host_name;

const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// A data dir that this process has locked. The lock is released when the value is dropped.
pub struct DataDir {
    path: PathBuf,
    _lock: File,
}

/// Returns the path of the socket that a sidecar listens on without `--listen`.
pub fn default_socket(data_dir: &Path) -> Result<PathBuf> {
    Ok(std::path::absolute(data_dir.join("coldlog.sock"))?)
}

/// Returns a name for a sidecar or mirror that stays the same after a restart, and is unique on its machine.
///
/// `role` tells apart processes that share a data dir.
pub fn default_name(data_dir: &Path, role: &str) -> Result<String> {
    let path = std::path::absolute(data_dir)?;
    let digest = crc32fast::hash(&[path.as_os_str().as_encoded_bytes(), role.as_bytes()].concat());
    Ok(format!("{}-{:06x}", host_name(), digest >> 8))
}

impl DataDir {
    /// Creates the directory if necessary, and locks it. Fails if another process has the lock.
    pub fn lock(path: &Path) -> Result<Self> {
        Self::lock_within(path, Duration::ZERO)
    }

    /// Locks the directory like [`Self::lock`], but blocks for up to `wait` while another process has the lock.
    pub fn lock_within(path: &Path, wait: Duration) -> Result<Self> {
        let lock = || {
            // Other users get no access, because the cache contains records.
            fs::DirBuilder::new().recursive(true).mode(0o750).create(path)?;
            let file = File::create(path.join("lock"))?;
            let started = Instant::now();
            // Other errors are ignored, so that a file system without locks can be used. That is safe, because cached
            // data is verified anyway.
            while let Err(TryLockError::WouldBlock) = file.try_lock() {
                if started.elapsed() >= wait {
                    bail!(Config, "another coldlog is using it; give each process its own --data-dir");
                }
                thread::sleep(LOCK_POLL_INTERVAL);
            }
            Ok(Self { path: path.into(), _lock: file })
        };
        lock().context(format_args!("data dir {}", path.display())).map_err(|error| error.with_kind(Kind::Config))
    }

    pub fn cache_dir(&self) -> PathBuf {
        self.path.join("cache")
    }

    pub fn archive_id_file(&self) -> ArchiveIdFile {
        ArchiveIdFile(self.path.join("archive-id"))
    }
}
