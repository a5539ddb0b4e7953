//! The buffers that hold an upload's parts until the store has received them.
//!
//! Each upload has one reserved buffer, so that a stalled upload cannot block the others. An upload takes any further
//! buffers from a shared pool.
//!
//! Consecutive uploads reuse buffers, because the page faults of a new buffer cost more than reading the segment file.
//! The buffers are anonymous memory maps, because the allocator would not return heap memory to the system after the
//! uploads end.

use std::{sync::Arc, time::Duration};

use coldlog_common::error::{Error, Kind, Result};
use memmap2::MmapMut;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::PART_BYTES;

/// The number of buffers that all uploads share, in addition to each upload's reserved buffer.
const SHARED_BUFFERS: usize = 8;
/// How long idle buffers are kept after the last upload ends. Keeping them helps because Kafka starts to upload a
/// partition's next segment just after the previous one.
const KEEP_IDLE_FOR: Duration = Duration::from_secs(1);

/// A pool of part buffers that the uploads of one process share.
pub struct BufferPool {
    shared: Arc<Semaphore>,
    state: Mutex<PoolState>,
}

#[derive(Default)]
struct PoolState {
    idle: Vec<MmapMut>,
    active_uploads: usize,
    /// The number of uploads that have ever started. The timer that frees the idle buffers does nothing if this number
    /// changed while it waited.
    started_uploads: u64,
}

/// One upload's access to the pool: its reserved buffer, and any shared buffers that are free.
pub struct UploadBuffers {
    pool: Arc<BufferPool>,
    reserved: Arc<Semaphore>,
}

/// The memory for one part. It returns to the pool when dropped.
pub struct Buffer {
    /// This is `None` only while the buffer is being dropped.
    bytes: Option<MmapMut>,
    length: usize,
    pool: Arc<BufferPool>,
    _permit: OwnedSemaphorePermit,
}

impl Default for BufferPool {
    fn default() -> Self {
        Self { shared: Arc::new(Semaphore::new(SHARED_BUFFERS)), state: Mutex::default() }
    }
}

impl BufferPool {
    /// Registers an upload and reserves one buffer for it.
    pub fn for_upload(self: &Arc<Self>) -> UploadBuffers {
        let mut state = self.state.lock();
        state.active_uploads += 1;
        state.started_uploads += 1;
        UploadBuffers { pool: self.clone(), reserved: Arc::new(Semaphore::new(1)) }
    }
}

impl UploadBuffers {
    /// Waits for a buffer of `length` bytes, which must not exceed [`PART_BYTES`]. Its contents are arbitrary.
    pub async fn acquire(&self, length: usize) -> Result<Buffer> {
        let permit = tokio::select! {
            biased;
            permit = self.reserved.clone().acquire_owned() => permit,
            permit = self.pool.shared.clone().acquire_owned() => permit,
        };
        let _permit = permit.map_err(|error| Error::new(Kind::Unavailable, error))?;
        let idle = self.pool.state.lock().idle.pop();
        let bytes = Some(idle.map_or_else(|| MmapMut::map_anon(PART_BYTES), Ok)?);
        Ok(Buffer { bytes, length, pool: self.pool.clone(), _permit })
    }
}

impl Drop for UploadBuffers {
    /// Frees the idle buffers after the last upload ends, unless another upload starts soon.
    fn drop(&mut self) {
        let mut state = self.pool.state.lock();
        state.active_uploads -= 1;
        if state.active_uploads == 0
            && !state.idle.is_empty()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let pool = self.pool.clone();
            let started_uploads = state.started_uploads;
            runtime.spawn(async move {
                tokio::time::sleep(KEEP_IDLE_FOR).await;
                let mut state = pool.state.lock();
                if state.started_uploads == started_uploads {
                    state.idle.clear();
                }
            });
        }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self.bytes.as_ref().map_or(&[], |bytes| &bytes[..self.length])
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self.bytes.as_mut().map_or(&mut [], |bytes| &mut bytes[..self.length])
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let mut state = self.pool.state.lock();
        if state.active_uploads > 0 {
            state.idle.extend(self.bytes.take());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn buffers_are_reused_by_the_next_upload_or_freed_after_a_delay() {
        let pool = Arc::new(BufferPool::default());
        for (pause, expected) in [(KEEP_IDLE_FOR / 2, 1), (KEEP_IDLE_FOR * 3 / 4, 1), (KEEP_IDLE_FOR * 2, 0)] {
            let buffers = pool.for_upload();
            drop(buffers.acquire(PART_BYTES).await.unwrap());
            drop(buffers);
            tokio::time::sleep(pause).await;
            assert_eq!(pool.state.lock().idle.len(), expected);
        }
    }
}
