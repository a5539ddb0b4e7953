//! The disk cache, which has one file for each block or `.meta`, with the same bytes as in the store.
//!
//! Files are neither synced nor trusted, so callers verify what they read. One thread does all the writing and evicts
//! before each write, so the size limit is never exceeded. A disk failure causes a download, and never fails a read.
//!
//! The blocks of a long scan are written only when they are downloaded a second time. Most scans are never repeated,
//! and writing them would take disk bandwidth and page cache from the broker.

use std::{
    fs::{self, File},
    io::{self, Read},
    num::NonZeroUsize,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use coldlog_common::{
    error::Result,
    runtime::{blocking, with_timeout},
};
use coldlog_format::segment::{BLOCK_BYTES, BlockBuffer};
use lru::LruCache;
use parking_lot::Mutex;
use tokio::sync::mpsc;

use super::{
    key::Key,
    lru::{SegmentedLru, Usage},
};
use crate::throttled_log::warn_throttled;

const QUEUED_WRITES: usize = 16;
/// How long a slow disk may delay a download. After that, the block is not written to disk.
const ENQUEUE_TIMEOUT: Duration = Duration::from_millis(100);
/// The most unwritten blocks that are remembered. Their keys take about 20 MiB.
const MAX_UNWRITTEN: u64 = 1 << 18;
const READ_TIMEOUT: Duration = Duration::from_secs(5);
/// The assumed block size of the file system. A file counts against the size limit as a multiple of it.
const ALLOCATION_UNIT: u64 = 4096;
/// The disk space to leave free. If 5% of the disk is less, that amount applies instead. The broker may use the same
/// disk, so the cache shrinks when less space is free.
const MIN_FREE_BYTES: u64 = 1 << 30;

/// The cache files, and the queue of the thread that writes them.
pub struct DiskCache {
    files: Arc<CacheDirectory>,
    writes: mpsc::Sender<Write>,
    /// The latest blocks that scans downloaded and did not write. There are no more than would fit on the disk, so a
    /// scan that is too long to be cached is never written.
    unwritten: Mutex<LruCache<Key, ()>>,
}

/// The key and the length that together name a cache file.
pub struct CacheFile {
    pub key: Key,
    pub length: u64,
}

struct Write {
    key: Key,
    bytes: Bytes,
}

struct CacheDirectory {
    directory: PathBuf,
    limit: u64,
    /// The length of each file.
    entries: Mutex<SegmentedLru<Key, u64>>,
    /// The error of the latest write, if it failed.
    write_error: Mutex<Option<String>>,
}

impl DiskCache {
    /// Loads the existing files in the directory, and starts the writer thread.
    pub async fn open(directory: &Path, limit: u64) -> Result<Self> {
        let entries = Mutex::new(SegmentedLru::new(limit, limit / 4 * 3));
        let files = Arc::new(CacheDirectory {
            directory: std::path::absolute(directory)?,
            limit,
            entries,
            write_error: Mutex::default(),
        });
        let (writes, mut queue) = mpsc::channel(QUEUED_WRITES);
        let writer = files.clone();
        blocking(move || {
            writer.load()?;
            std::thread::Builder::new().name("cache-writer".into()).spawn(move || {
                while let Some(Write { key, bytes }) = queue.blocking_recv() {
                    let error = writer.write(key, &bytes).err().map(|error| error.to_string());
                    let previous = std::mem::replace(&mut *writer.write_error.lock(), error.clone());
                    if let (Some(error), None) = (error, previous) {
                        tracing::warn!(%error, "cannot write to the disk cache; reads continue from the store");
                    }
                }
            })?;
            Ok(())
        })
        .await?;
        let remembered = NonZeroUsize::new((limit / BLOCK_BYTES).min(MAX_UNWRITTEN) as usize);
        let unwritten = Mutex::new(LruCache::sparse(remembered.unwrap_or(NonZeroUsize::MIN)));
        Ok(Self { files, writes, unwritten })
    }

    pub fn bytes(&self) -> u64 {
        self.files.entries.lock().bytes()
    }

    /// Returns the error of the latest write, if it failed.
    pub fn write_error(&self) -> Option<String> {
        self.files.write_error.lock().clone()
    }

    pub fn contains(&self, key: &Key) -> bool {
        self.files.entries.lock().contains(key)
    }

    /// Returns the path of a file for another process to read. This counts as a use of the file.
    pub fn share_path(&self, key: &Key) -> Option<String> {
        let length = *self.files.entries.lock().get(key)?;
        self.files.path(key, length).into_os_string().into_string().ok()
    }

    /// Asks the kernel to load files into its page cache.
    pub async fn prefetch(&self, to_prefetch: Vec<CacheFile>) {
        let files = self.files.clone();
        let advise = move || {
            for CacheFile { key, length } in to_prefetch {
                let file = File::open(files.path(&key, length))?;
                #[cfg(target_os = "linux")]
                rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::WillNeed).map_err(io::Error::from)?;
            }
            Ok(())
        };
        let _best_effort = with_timeout(READ_TIMEOUT, blocking(advise)).await;
    }

    /// Reads a file, and returns the result of calling `check` on its bytes. A file that cannot be read or fails the
    /// check is deleted.
    pub async fn read<T: Send + 'static>(
        &self,
        key: Key,
        check: impl FnOnce(Bytes) -> Result<T> + Send + 'static,
    ) -> Option<T> {
        let length = *self.files.entries.lock().get(&key)?;
        let files = self.files.clone();
        let read = blocking(move || {
            let path = files.path(&key, length);
            let mut bytes = BlockBuffer::new(length as usize);
            let read = File::open(&path).and_then(|mut file| file.read_exact(bytes.as_mut()));
            let checked = read.map_err(Into::into).and_then(|()| check(bytes.freeze()));
            if let Err(error) = &checked
                && files.entries.lock().contains(&key)
            {
                warn_throttled(format_args!(
                    "dropping the cache file {}, which is missing or damaged: {error}",
                    path.display()
                ));
                files.unlink(&key, length);
                files.entries.lock().remove(&key);
            }
            checked
        });
        with_timeout(READ_TIMEOUT, read).await.ok()
    }

    /// Queues a file for writing, unless the queue stays full for too long.
    pub async fn write(&self, key: Key, bytes: Bytes) {
        let _best_effort = self.writes.send_timeout(Write { key, bytes }, ENQUEUE_TIMEOUT).await;
    }

    /// Queues a file for writing, unless the queue is full.
    pub fn try_write(&self, key: Key, bytes: Bytes) {
        let _best_effort = self.writes.try_send(Write { key, bytes });
    }

    /// Writes a block of a long scan if it was recently downloaded before, and otherwise only remembers its key.
    pub async fn write_if_repeated(&self, key: Key, bytes: Bytes) {
        let is_repeated = self.unwritten.lock().put(key, ()).is_some();
        if is_repeated {
            self.write(key, bytes).await;
        }
    }
}

impl CacheDirectory {
    fn path(&self, key: &Key, length: u64) -> PathBuf {
        self.directory.join(key.file_name(length))
    }

    fn load(&self) -> io::Result<()> {
        fs::create_dir_all(&self.directory)?;
        let mut found = Vec::new();
        for file in fs::read_dir(&self.directory)? {
            let file = file?;
            let Ok(status) = file.metadata() else { continue };
            match file.file_name().to_str().and_then(Key::from_file_name) {
                Some((key, length)) if status.len() == length => found.push((status.modified().ok(), key, length)),
                Some(_) => fs::remove_file(file.path())?,
                // Leave unknown files alone, because the directory may have been in use for something else.
                None => {}
            }
        }
        found.sort_by_key(|(written, ..)| *written);
        for (_, key, length) in found {
            self.entries.lock().insert(key, length, allocated(length), Usage::Used);
        }
        self.shrink_to(self.limit);
        Ok(())
    }

    fn write(&self, key: Key, bytes: &[u8]) -> io::Result<()> {
        let length = bytes.len() as u64;
        let needed = allocated(bytes.len() as u64);
        if needed > self.limit || self.entries.lock().contains(&key) {
            return Ok(());
        }
        let space = rustix::fs::statvfs(&self.directory)?;
        let reserve = MIN_FREE_BYTES.min(space.f_blocks.saturating_mul(space.f_frsize) / 20);
        if space.f_bavail.saturating_mul(space.f_frsize) < reserve + needed {
            let used = self.entries.lock().bytes();
            self.shrink_to(used.saturating_sub(needed));
            return Err(io::Error::new(io::ErrorKind::StorageFull, "the cache's disk is nearly full"));
        }
        self.shrink_to(self.limit - needed);
        fs::write(self.path(&key, length), bytes).inspect_err(|_| self.unlink(&key, length))?;
        self.entries.lock().insert(key, length, needed, Usage::Used);
        Ok(())
    }

    fn shrink_to(&self, limit: u64) {
        loop {
            let Some((key, length)) = self.entries.lock().evict_above(limit) else { return };
            self.unlink(&key, length);
        }
    }

    fn unlink(&self, key: &Key, length: u64) {
        match fs::remove_file(self.path(key, length)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                tracing::debug!(%error, "cannot delete a cache file")
            }
            _ => {}
        }
    }
}

fn allocated(length: u64) -> u64 {
    length.max(1).next_multiple_of(ALLOCATION_UNIT)
}

#[cfg(test)]
mod tests {
    use coldlog_format::segment::Entry;

    use super::*;

    #[tokio::test]
    async fn a_scan_is_written_when_it_is_repeated_unless_it_is_too_long_to_fit() {
        let directory = tempfile::tempdir().unwrap();
        let disk = DiskCache::open(directory.path(), 4 * BLOCK_BYTES).await.unwrap();
        let key = |block| Key::block(&Entry::example(0..10, 0, 0), block);
        for block in (10..15).chain(10..15).chain([0, 1, 2, 0, 1]) {
            disk.write_if_repeated(key(block), Bytes::from_static(b"block")).await;
        }
        // Files are written in order, so the last one shows that the queue is empty.
        let written = async {
            while !disk.contains(&key(1)) {
                tokio::task::yield_now().await;
            }
        };
        tokio::time::timeout(Duration::from_secs(60), written).await.unwrap();
        assert_eq!((0..15).filter(|block| disk.contains(&key(*block))).collect::<Vec<_>>(), [0, 1]);
    }
}
