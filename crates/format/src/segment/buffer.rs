//! Buffers for whole blocks, which are used again.
//!
//! Fresh ones cost page faults. And the allocator keeps what each thread frees for that thread, so a cache filled from
//! several would take more than twice its size.

use bytes::Bytes;
use parking_lot::Mutex;

use super::BLOCK_BYTES;

/// With room for the tag of an encrypted block.
const CAPACITY: usize = BLOCK_BYTES as usize + 64;
const MAX_SPARE: usize = 32;

static SPARE: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());

pub struct BlockBuffer {
    bytes: Vec<u8>,
    length: usize,
}

impl BlockBuffer {
    /// The contents are arbitrary.
    pub fn new(length: usize) -> Self {
        // The cache counts a block by its length, so a short one gets no more than that.
        if !(BLOCK_BYTES as usize..=CAPACITY).contains(&length) {
            return Self { bytes: vec![0; length], length };
        }
        let spare = SPARE.lock().pop();
        Self { bytes: spare.unwrap_or_else(|| vec![0; CAPACITY]), length }
    }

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
            && let mut spare = SPARE.lock()
            && spare.len() < MAX_SPARE
        {
            spare.push(std::mem::take(&mut self.bytes));
        }
    }
}
