//! The disk cache, which has one file for each block or `.meta`, with the same bytes as in the store.
//!
//! Files are neither synced nor trusted, so callers verify what they read. One thread does all the writing and evicts
//! before each write, so the size limit is never exceeded. A disk failure causes a download, and never fails a read.

use std::{
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use coldlog_common::{
    error::Result,
    runtime::{blocking, with_timeout},
};
use coldlog_format::segment::BlockBuffer;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use super::{
    key::Key,
    lru::{SegmentedLru, Usage},
};

const QUEUED_WRITES: usize = 16;
/// How long a slow disk may delay a download. After that, the block is not written to disk.
const ENQUEUE_TIMEOUT: Duration = Duration::from_millis(100);
/// How long read-ahead waits for a block to be written. After that, the block is kept in memory, and the disk counts as
/// slow.
const WRITE_AHEAD_TIMEOUT: Duration = Duration::from_millis(500);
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
}

/// The key and the length that together name a cache file.
pub struct CacheFile {
    pub key: Key,
    pub length: u64,
}

struct Write {
    key: Key,
    bytes: Bytes,
    /// The channel that is notified once the file is written.
    waiter: Option<oneshot::Sender<()>>,
}

struct CacheDirectory {
    directory: PathBuf,
    limit: u64,
    /// The length of each file.
    entries: Mutex<SegmentedLru<Key, u64>>,
    /// False while writes fail or are too slow for read-ahead.
    is_keeping_up: AtomicBool,
}

impl DiskCache {
    /// Loads the existing files in the directory, and starts the writer thread.
    pub async fn open(directory: &Path, limit: u64) -> Result<Self> {
        let entries = Mutex::new(SegmentedLru::new(limit / 4 * 3));
        let files = Arc::new(CacheDirectory {
            directory: std::path::absolute(directory)?,
            limit,
            entries,
            is_keeping_up: true.into(),
        });
        let (writes, mut queue) = mpsc::channel(QUEUED_WRITES);
        let writer = files.clone();
        blocking(move || {
            writer.load()?;
            std::thread::Builder::new().name("cache-writer".into()).spawn(move || {
                let mut failing = false;
                while let Some(Write { key, bytes, waiter }) = queue.blocking_recv() {
                    let written = writer.write(key, &bytes, if waiter.is_some() { Usage::Unused } else { Usage::Used });
                    if let (Err(error), false) = (&written, failing) {
                        tracing::warn!(%error, "cannot write to the disk cache; reads continue from the store");
                    }
                    failing = written.is_err();
                    if failing || queue.is_empty() {
                        writer.is_keeping_up.store(!failing, Relaxed);
                    }
                    let _best_effort = waiter.filter(|_| !failing).map(|waiter| waiter.send(()));
                }
            })?;
            Ok(())
        })
        .await?;
        Ok(Self { files, writes })
    }

    pub fn bytes(&self) -> u64 {
        self.files.entries.lock().bytes()
    }

    pub fn contains(&self, key: &Key) -> bool {
        self.files.entries.lock().contains(key)
    }

    /// Returns how many bytes may be read ahead to disk, which is 0 while the disk fails or is slow.
    pub fn read_ahead_budget(&self) -> u64 {
        if self.files.is_keeping_up.load(Relaxed) { self.files.limit / 4 } else { 0 }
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
                tracing::warn!(path = %path.display(), %error, "deleting a damaged cache file");
                files.unlink(&key, length);
                files.entries.lock().remove(&key);
            }
            checked
        });
        with_timeout(READ_TIMEOUT, read).await.ok()
    }

    /// Queues a file for writing, unless the queue stays full for too long.
    pub async fn write(&self, key: Key, bytes: Bytes) {
        let _best_effort = self.writes.send_timeout(Write { key, bytes, waiter: None }, ENQUEUE_TIMEOUT).await;
    }

    /// Writes a block that has not been read yet, and waits briefly. Returns true if the write finished in time.
    pub async fn write_ahead(&self, key: Key, bytes: Bytes) -> bool {
        let (waiter, written) = oneshot::channel();
        let write =
            async { self.writes.send(Write { key, bytes, waiter: Some(waiter) }).await.ok().and(written.await.ok()) };
        let is_written = tokio::time::timeout(WRITE_AHEAD_TIMEOUT, write).await.is_ok_and(|written| written.is_some());
        self.files.is_keeping_up.fetch_and(is_written, Relaxed);
        is_written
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

    fn write(&self, key: Key, bytes: &[u8], usage: Usage) -> io::Result<()> {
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
        self.entries.lock().insert(key, length, needed, usage);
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
