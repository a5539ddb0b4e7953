//! The memory that parts live in until the store has them.
//!
//! Each upload has one buffer of its own, so a stalled one cannot stop the others, and borrows more from a common
//! pool. Buffers are reused while uploads follow one another, because faulting in fresh pages costs more than reading
//! the file. They are mapped, since the allocator would keep them when the uploads have ended.

use std::{sync::Arc, time::Duration};

use coldlog_common::error::{Error, Kind, Result};
use memmap2::MmapMut;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::PART_BYTES;

const COMMON_BUFFERS: usize = 8;
/// Kafka starts a partition's next copy only when the last has ended.
const KEEP_SPARE_FOR: Duration = Duration::from_secs(1);

pub struct Buffers {
    common: Arc<Semaphore>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    spare: Vec<MmapMut>,
    shares: usize,
    /// How many shares there have been.
    begun: u64,
}

/// One upload's claim on the buffers.
pub struct Share {
    buffers: Arc<Buffers>,
    own: Arc<Semaphore>,
}

pub struct Buffer {
    /// Absent only once it is dropped.
    bytes: Option<MmapMut>,
    length: usize,
    buffers: Arc<Buffers>,
    _permit: OwnedSemaphorePermit,
}

impl Default for Buffers {
    fn default() -> Self {
        Self { common: Arc::new(Semaphore::new(COMMON_BUFFERS)), state: Mutex::default() }
    }
}

impl Buffers {
    pub fn share(self: &Arc<Self>) -> Share {
        let mut state = self.state.lock();
        (state.shares, state.begun) = (state.shares + 1, state.begun + 1);
        Share { buffers: self.clone(), own: Arc::new(Semaphore::new(1)) }
    }
}

impl Share {
    /// `length` is at most a part's. The contents are arbitrary.
    pub async fn take(&self, length: usize) -> Result<Buffer> {
        let permit = tokio::select! {
            biased;
            permit = self.own.clone().acquire_owned() => permit,
            permit = self.buffers.common.clone().acquire_owned() => permit,
        };
        let _permit = permit.map_err(|error| Error::new(Kind::Unavailable, error))?;
        let spare = self.buffers.state.lock().spare.pop();
        let bytes = Some(spare.map_or_else(|| MmapMut::map_anon(PART_BYTES), Ok)?);
        Ok(Buffer { bytes, length, buffers: self.buffers.clone(), _permit })
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let mut state = self.buffers.state.lock();
        state.shares -= 1;
        if let (0, false, Ok(runtime)) = (state.shares, state.spare.is_empty(), tokio::runtime::Handle::try_current()) {
            let buffers = self.buffers.clone();
            let begun = state.begun;
            runtime.spawn(async move {
                tokio::time::sleep(KEEP_SPARE_FOR).await;
                let mut state = buffers.state.lock();
                if state.begun == begun {
                    state.spare.clear();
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
        let mut state = self.buffers.state.lock();
        if state.shares > 0 {
            state.spare.extend(self.bytes.take());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn buffers_serve_the_next_upload_and_are_freed_if_none_comes() {
        let buffers = Arc::new(Buffers::default());
        for (pause, expected) in [(KEEP_SPARE_FOR / 2, 1), (KEEP_SPARE_FOR * 3 / 4, 1), (KEEP_SPARE_FOR * 2, 0)] {
            let share = buffers.share();
            drop((share.take(PART_BYTES).await.unwrap(), share));
            tokio::time::sleep(pause).await;
            assert_eq!(buffers.state.lock().spare.len(), expected);
        }
    }
}
