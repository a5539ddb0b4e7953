//! Tells the plugin where it can copy a cached block from, so that the bytes need not pass through gRPC.

use coldlog_common::shared_memory::Location;
use coldlog_format::segment::{BlockBuffer, Entry};

use super::{Cache, CachedSegment, key::Key, memory::Value};

/// The forms in which a reader can receive blocks. Every reader can receive the bytes themselves.
#[derive(Clone, Copy, PartialEq)]
pub enum Delivery {
    /// The reader receives only bytes.
    Bytes,
    /// The reader can also open the files of the disk cache.
    Files,
    /// The reader can also open those files and read the sidecar's shared memory.
    FilesAndMemory,
}

/// One block of the broker's original bytes, which another process can read. That process must verify the checksum.
pub struct SharedBlock {
    /// The block's number in the segment.
    pub block: u32,
    /// The block's length in bytes.
    pub length: usize,
    /// The block's expected checksum.
    pub crc32c: u32,
    /// The place that holds the block.
    pub source: BlockSource,
}

/// The place that holds a shared block.
pub enum BlockSource {
    /// The absolute path of a file in the disk cache.
    File(String),
    /// A slot in the sidecar's shared memory.
    Memory(Location),
}

impl Cache {
    /// Records that a reader has taken a block from memory.
    pub fn record_use(&self, entry: &Entry, block: u32) {
        self.memory.get(Key::block(entry, block));
    }

    /// Returns the place from which a reader can copy a block, if the block is cached in a form that `delivery` allows.
    /// This counts as a use of a file, but not of a block in memory, whose eviction must wait for the copy.
    pub fn share(&self, segment: &CachedSegment, block: u32, delivery: Delivery) -> Option<SharedBlock> {
        let meta = &segment.meta;
        let key = Key::block(&meta.entry, block);
        if delivery == Delivery::FilesAndMemory
            && let Some(Value::Block(decoded)) = self.memory.peek(&key)
            && let Some(location) = BlockBuffer::locate(&decoded.bytes)
        {
            let source = BlockSource::Memory(location);
            return Some(SharedBlock { block, length: decoded.bytes.len(), crc32c: decoded.crc32c, source });
        }
        let disk = self.disk.as_ref().filter(|_| delivery.reads_files_of(segment))?;
        let source = BlockSource::File(disk.share_path(&key)?);
        Some(SharedBlock { block, length: meta.stored_length(block), crc32c: meta.stored_checksum(block), source })
    }
}

impl Delivery {
    /// Returns true if the reader can use the segment's cache files, which it cannot decompress or decrypt.
    pub(crate) fn reads_files_of(self, segment: &CachedSegment) -> bool {
        self != Self::Bytes && segment.meta.is_plain()
    }
}
