//! The disk tier: a file for each block or `.meta`, exactly as the store holds it.
//!
//! Nothing here is synced or trusted; callers check what comes out. One thread does all the writing, and makes room
//! before each file, so the limit holds at every moment. Whatever goes wrong costs a download, never a read.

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
    runtime::{blocking, within},
};
use coldlog_format::segment::BlockBuffer;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use super::{
    key::Key,
    lru::{SegmentedLru, Standing},
};

const QUEUED_WRITES: usize = 16;
/// A slow disk holds a download back for this long, and then misses the block.
const WAIT_TO_WRITE: Duration = Duration::from_millis(100);
const WAIT_TO_HAVE_WRITTEN: Duration = Duration::from_millis(500);
const WAIT_TO_READ: Duration = Duration::from_secs(5);
const ALLOCATION_UNIT: u64 = 4096;
/// The broker may share the disk, so the cache shrinks rather than take the last of it.
const LEAVE_FREE: u64 = 1 << 30;

pub struct Disk {
    files: Arc<Files>,
    writes: mpsc::Sender<Write>,
}

struct Write {
    key: Key,
    bytes: Bytes,
    /// Told once the file is there.
    waiter: Option<oneshot::Sender<()>>,
}

struct Files {
    folder: PathBuf,
    limit: u64,
    /// Each file's length.
    held: Mutex<SegmentedLru<Key, u64>>,
    keeps_up: AtomicBool,
}

impl Disk {
    pub async fn open(folder: &Path, limit: u64) -> Result<Self> {
        let held = Mutex::new(SegmentedLru::new(limit / 4 * 3));
        let files = Arc::new(Files { folder: std::path::absolute(folder)?, limit, held, keeps_up: true.into() });
        let (writes, mut queue) = mpsc::channel(QUEUED_WRITES);
        let writer = files.clone();
        blocking(move || {
            writer.load()?;
            std::thread::Builder::new().name("cache-writer".into()).spawn(move || {
                let mut failing = false;
                while let Some(Write { key, bytes, waiter }) = queue.blocking_recv() {
                    let written =
                        writer.write(key, &bytes, if waiter.is_some() { Standing::Unused } else { Standing::Used });
                    if let (Err(error), false) = (&written, failing) {
                        tracing::warn!(%error, "cannot write to the disk cache; reads go on from the store");
                    }
                    failing = written.is_err();
                    if failing || queue.is_empty() {
                        writer.keeps_up.store(!failing, Relaxed);
                    }
                    let _may_have_left = waiter.filter(|_| !failing).map(|waiter| waiter.send(()));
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

    /// How much may be read ahead into it: nothing while it fails or is slow.
    pub fn room_ahead(&self) -> u64 {
        if self.files.keeps_up.load(Relaxed) { self.files.limit / 4 } else { 0 }
    }

    /// For another process to read, which counts as a use.
    pub fn lend(&self, key: &Key) -> Option<String> {
        let length = *self.files.held.lock().get(key)?;
        self.files.path(key, length).into_os_string().into_string().ok()
    }

    /// Has the kernel bring files into its page cache.
    pub async fn prefetch(&self, keys: Vec<(Key, u64)>) {
        let files = self.files.clone();
        let advise = move || {
            for (key, length) in keys {
                let file = File::open(files.path(&key, length))?;
                #[cfg(target_os = "linux")]
                rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::WillNeed).map_err(io::Error::from)?;
            }
            Ok(())
        };
        let _the_reader_will_find_out = within(WAIT_TO_READ, blocking(advise)).await;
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
            let mut bytes = BlockBuffer::new(length as usize);
            let read = File::open(&path).and_then(|mut file| file.read_exact(bytes.as_mut()));
            let checked = read.map_err(Into::into).and_then(|()| check(bytes.freeze()));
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
        let _missed = self.writes.send_timeout(Write { key, bytes, waiter: None }, WAIT_TO_WRITE).await;
    }

    /// For a block that nobody has read yet. Gives whether its file is there by now.
    pub async fn write_ahead(&self, key: Key, bytes: Bytes) -> bool {
        let (waiter, written) = oneshot::channel();
        let write =
            async { self.writes.send(Write { key, bytes, waiter: Some(waiter) }).await.ok().and(written.await.ok()) };
        let is_written = tokio::time::timeout(WAIT_TO_HAVE_WRITTEN, write).await.is_ok_and(|written| written.is_some());
        self.files.keeps_up.fetch_and(is_written, Relaxed);
        is_written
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

    fn write(&self, key: Key, bytes: &[u8], standing: Standing) -> io::Result<()> {
        let length = bytes.len() as u64;
        let needed = allocated(bytes.len() as u64);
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
        self.held.lock().insert(key, length, needed, standing);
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
