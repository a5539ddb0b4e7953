//! A pool of buffers for the blocks of a `.log` object.
//!
//! The pool has two purposes. It avoids the page faults of new buffers. It also limits memory use: the allocator keeps
//! freed memory separately for each thread, so without the pool, a cache that several threads fill would take more than
//! twice its size.

use bytes::Bytes;
use parking_lot::Mutex;

use super::BLOCK_BYTES;

/// The size of a pooled buffer, which fits a block and its encryption tag.
const CAPACITY: usize = BLOCK_BYTES as usize + 64;
const MAX_POOLED: usize = 32;

static POOL: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());

/// A buffer for one block. A full-size buffer returns to the pool on drop.
pub struct BlockBuffer {
    bytes: Vec<u8>,
    length: usize,
}

impl BlockBuffer {
    /// Returns a buffer of `length` bytes, whose contents are arbitrary.
    pub fn new(length: usize) -> Self {
        // The cache accounts for a block by its length, so a short block must not hold a full-size buffer.
        if !(BLOCK_BYTES as usize..=CAPACITY).contains(&length) {
            return Self { bytes: vec![0; length], length };
        }
        let pooled = POOL.lock().pop();
        Self { bytes: pooled.unwrap_or_else(|| vec![0; CAPACITY]), length }
    }

    /// Converts the buffer to `Bytes` without copying it.
    pub fn freeze(self) -> Bytes {
        Bytes::from_owner(self)
    }
}

impl AsRef<[u8]> for BlockBuffer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes[..self.length]
    }
}

impl AsMut<[u8]> for BlockBuffer {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[..self.length]
    }
}

impl Drop for BlockBuffer {
    fn drop(&mut self) {
        if self.bytes.len() == CAPACITY
            && let mut pool = POOL.lock()
            && pool.len() < MAX_POOLED
        {
            pool.push(std::mem::take(&mut self.bytes));
        }
    }
}
