//! The disk tier: a file for each block or `.meta`, exactly as the store holds it.
//!
//! Nothing here is synced or trusted; callers check what comes out. One thread does all the writing, and makes room
//! before each file, so the limit holds at every moment. Whatever goes wrong costs a download, never a read.

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::mpsc;

use super::{
    key::Key,
    lru::{SegmentedLru, Standing},
};
use crate::{
    ambient::{blocking, within},
    error::Result,
};

const QUEUED_WRITES: usize = 16;
/// A slow disk holds a download back for this long, and then misses the block.
const WAIT_TO_WRITE: Duration = Duration::from_millis(100);
const WAIT_TO_READ: Duration = Duration::from_secs(5);
const ALLOCATION_UNIT: u64 = 4096;
/// The broker may share the disk, so the cache shrinks rather than take the last of it.
const LEAVE_FREE: u64 = 1 << 30;

pub struct Disk {
    files: Arc<Files>,
    writes: mpsc::Sender<(Key, Bytes)>,
}

struct Files {
    folder: PathBuf,
    limit: u64,
    /// Each file's length.
    held: Mutex<SegmentedLru<Key, u64>>,
}

impl Disk {
    pub async fn open(folder: &Path, limit: u64) -> Result<Self> {
        let held = Mutex::new(SegmentedLru::new(limit / 4 * 3));
        let files = Arc::new(Files { folder: folder.into(), limit, held });
        let (writes, mut queue) = mpsc::channel::<(Key, Bytes)>(QUEUED_WRITES);
        let writer = files.clone();
        blocking(move || {
            writer.load()?;
            std::thread::Builder::new().name("cache-writer".into()).spawn(move || {
                let mut failing = false;
                while let Some((key, bytes)) = queue.blocking_recv() {
                    let written = writer.write(key, &bytes);
                    if let (Err(error), false) = (&written, failing) {
                        tracing::warn!(%error, "cannot write to the disk cache; reads go on from the store");
                    }
                    failing = written.is_err();
                }
            })?;
            Ok(())
        })
        .await?;
        Ok(Self { files, writes })
    }

    pub fn bytes(&self) -> u64 {
        self.files.held.lock().bytes()
    }

    pub fn holds(&self, key: &Key) -> bool {
        self.files.held.lock().contains(key)
    }

    /// A file that `check` refuses is dropped.
    pub async fn read<T: Send + 'static>(
        &self,
        key: Key,
        check: impl FnOnce(Bytes) -> Result<T> + Send + 'static,
    ) -> Option<T> {
        let length = *self.files.held.lock().get(&key)?;
        let files = self.files.clone();
        let read = blocking(move || {
            let path = files.path(&key, length);
            let checked = fs::read(&path).map_err(Into::into).and_then(|bytes| check(bytes.into()));
            if let Err(error) = &checked
                && files.held.lock().contains(&key)
            {
                tracing::warn!(path = %path.display(), %error, "dropping a damaged cache file");
                files.unlink(&key, length);
                files.held.lock().remove(&key);
            }
            checked
        });
        within(WAIT_TO_READ, read).await.ok()
    }

    pub async fn write(&self, key: Key, bytes: Bytes) {
        let _missed = self.writes.send_timeout((key, bytes), WAIT_TO_WRITE).await;
    }
}

impl Files {
    fn path(&self, key: &Key, length: u64) -> PathBuf {
        self.folder.join(key.file_name(length))
    }

    fn load(&self) -> io::Result<()> {
        fs::create_dir_all(&self.folder)?;
        let mut found = Vec::new();
        for file in fs::read_dir(&self.folder)? {
            let file = file?;
            let Ok(status) = file.metadata() else { continue };
            match file.file_name().to_str().and_then(Key::from_file_name) {
                Some((key, length)) if status.len() == length => found.push((status.modified().ok(), key, length)),
                Some(_) => fs::remove_file(file.path())?,
                // The data dir may be a folder that was in use already.
                None => {}
            }
        }
        found.sort_by_key(|(written, ..)| *written);
        for (_, key, length) in found {
            self.held.lock().insert(key, length, allocated(length), Standing::Used);
        }
        self.shrink_to(self.limit);
        Ok(())
    }

    fn write(&self, key: Key, bytes: &[u8]) -> io::Result<()> {
        let (length, needed) = (bytes.len() as u64, allocated(bytes.len() as u64));
        if needed > self.limit || self.held.lock().contains(&key) {
            return Ok(());
        }
        let space = rustix::fs::statvfs(&self.folder)?;
        let reserve = LEAVE_FREE.min(space.f_blocks.saturating_mul(space.f_frsize) / 20);
        if space.f_bavail.saturating_mul(space.f_frsize) < reserve + needed {
            let held = self.held.lock().bytes();
            self.shrink_to(held.saturating_sub(needed));
            return Err(io::Error::new(io::ErrorKind::StorageFull, "its disk is nearly full"));
        }
        self.shrink_to(self.limit - needed);
        fs::write(self.path(&key, length), bytes).inspect_err(|_| self.unlink(&key, length))?;
        self.held.lock().insert(key, length, needed, Standing::Used);
        Ok(())
    }

    fn shrink_to(&self, limit: u64) {
        loop {
            let Some((key, length)) = self.held.lock().evict_above(limit) else { return };
            self.unlink(&key, length);
        }
    }

    fn unlink(&self, key: &Key, length: u64) {
        match fs::remove_file(self.path(key, length)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                tracing::debug!(%error, "cannot drop a cache file")
            }
            _ => {}
        }
    }
}

fn allocated(length: u64) -> u64 {
    length.max(1).next_multiple_of(ALLOCATION_UNIT)
}
