//! A pool of buffers for the blocks of a `.log` object.
//!
//! The pool has two purposes. It avoids the page faults of new buffers. It also limits memory use: the allocator keeps
//! freed memory separately for each thread, so without the pool, a cache that several threads fill would take more than
//! twice its size. A sidecar places the buffers in shared memory, from which the plugin copies them.

use std::{io, sync::OnceLock};

use bytes::Bytes;
use coldlog_common::shared_memory::{Location, SharedMemory, Slot};
use parking_lot::Mutex;

use super::BLOCK_BYTES;

/// The size of a pooled buffer, which fits a block and its encryption tag.
const CAPACITY: usize = BLOCK_BYTES as usize + 64;
const MAX_POOLED: usize = 32;

static POOL: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());
static SHARED: OnceLock<SharedMemory> = OnceLock::new();

/// A buffer for one block. A full-size buffer returns to the pool on drop.
pub struct BlockBuffer {
    storage: Storage,
    length: usize,
}

enum Storage {
    Heap(Vec<u8>),
    Shared(Slot),
}

impl BlockBuffer {
    /// Places the process's full-size buffers in shared memory from now on, with slots for a cache of `cache_bytes` and
    /// for the blocks in transit. When all slots are in use, further buffers come from the heap.
    pub fn use_shared_memory(cache_bytes: u64) -> io::Result<&'static SharedMemory> {
        let slots = (cache_bytes / BLOCK_BYTES) as usize + MAX_POOLED;
        let memory = SharedMemory::create(slots, CAPACITY, MAX_POOLED)?;
        Ok(SHARED.get_or_init(|| memory))
    }

    /// Returns the location of a frozen buffer's bytes, if they are in shared memory.
    pub fn locate(bytes: &Bytes) -> Option<Location> {
        SHARED.get()?.locate(bytes)
    }

    /// Returns a buffer of `length` bytes, whose contents are arbitrary.
    pub fn new(length: usize) -> Self {
        // The cache accounts for a block by its length, so a short block must not hold a full-size buffer.
        if !(BLOCK_BYTES as usize..=CAPACITY).contains(&length) {
            return Self { storage: Storage::Heap(vec![0; length]), length };
        }
        if let Some(slot) = SHARED.get().and_then(SharedMemory::allocate) {
            return Self { storage: Storage::Shared(slot), length };
        }
        let pooled = POOL.lock().pop();
        Self { storage: Storage::Heap(pooled.unwrap_or_else(|| vec![0; CAPACITY])), length }
    }

    /// Converts the buffer to `Bytes` without copying it.
    pub fn freeze(self) -> Bytes {
        Bytes::from_owner(self)
    }
}

impl AsRef<[u8]> for BlockBuffer {
    fn as_ref(&self) -> &[u8] {
        match &self.storage {
            Storage::Heap(bytes) => &bytes[..self.length],
            Storage::Shared(slot) => &slot.as_ref()[..self.length],
        }
    }
}

impl AsMut<[u8]> for BlockBuffer {
    fn as_mut(&mut self) -> &mut [u8] {
        match &mut self.storage {
            Storage::Heap(bytes) => &mut bytes[..self.length],
            Storage::Shared(slot) => &mut slot.as_mut()[..self.length],
        }
    }
}

impl Drop for BlockBuffer {
    fn drop(&mut self) {
        if let Storage::Heap(bytes) = &mut self.storage
            && bytes.len() == CAPACITY
            && let mut pool = POOL.lock()
            && pool.len() < MAX_POOLED
        {
            pool.push(std::mem::take(bytes));
        }
    }
}
