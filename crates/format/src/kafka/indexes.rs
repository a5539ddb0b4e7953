//! Kafka's offset, time and transaction index files.

use super::batch::{Header, NO_TIMESTAMP};

/// Sparser than Kafka's 4 KiB, so that the largest segment's index stays small.
const INTERVAL_BYTES: u64 = 16 << 10;

/// Builds both files for a segment that came without them.
pub struct IndexBuilder {
    base_offset: i64,
    offset_index: Vec<u8>,
    time_index: Vec<u8>,
    last_position: u64,
    indexed_timestamp: i64,
    /// The newest timestamp so far, and its relative offset.
    newest: (i64, i32),
}

impl IndexBuilder {
    pub fn new(base_offset: i64) -> Self {
        Self {
            base_offset,
            offset_index: Vec::new(),
            time_index: Vec::new(),
            last_position: 0,
            indexed_timestamp: NO_TIMESTAMP,
            newest: (NO_TIMESTAMP, 0),
        }
    }

    pub fn add(&mut self, position: u64, batch: &Header) {
        // Kafka never makes a segment beyond these fields, and a sparse index is still right without the rest.
        let (Ok(offset), Ok(short_position)) =
            (i32::try_from(batch.last_offset - self.base_offset), i32::try_from(position))
        else {
            return;
        };
        if batch.max_timestamp > self.newest.0 {
            self.newest = (batch.max_timestamp, offset);
        }
        if position - self.last_position >= INTERVAL_BYTES {
            self.last_position = position;
            self.offset_index.extend(offset.to_be_bytes());
            self.offset_index.extend(short_position.to_be_bytes());
            self.index_newest();
        }
    }

    /// The offset index and the time index.
    pub fn finish(mut self) -> (Vec<u8>, Vec<u8>) {
        self.index_newest();
        (self.offset_index, self.time_index)
    }

    fn index_newest(&mut self) {
        let (timestamp, offset) = self.newest;
        if timestamp > self.indexed_timestamp {
            self.indexed_timestamp = timestamp;
            self.time_index.extend(timestamp.to_be_bytes());
            self.time_index.extend(offset.to_be_bytes());
        }
    }
}

#[derive(Clone, Copy)]
pub enum IndexLayout {
    Offset,
    Time,
    Transaction,
}

impl IndexLayout {
    /// The length of the entries that name offsets before `end`, without the zeros that pad an active segment's file.
    pub fn length_before(self, index: &[u8], base_offset: i64, end: i64) -> usize {
        let (entry_bytes, offset_field, base_offset) = match self {
            Self::Offset => (8, 0..4, base_offset),
            Self::Time => (12, 8..12, base_offset),
            Self::Transaction => (34, 18..26, 0),
        };
        let wanted = |entry: &&[u8]| {
            entry.iter().any(|byte| *byte != 0)
                && base_offset.saturating_add(big_endian(&entry[offset_field.clone()])) < end
        };
        index.chunks_exact(entry_bytes).take_while(wanted).count() * entry_bytes
    }
}

/// The last entry of an offset index: an offset, and the position of a batch at or before it.
pub fn last_offset_entry(index: &[u8], base_offset: i64) -> Option<(i64, u64)> {
    let (offset, position) = index.last_chunk::<8>()?.split_at(4);
    Some((base_offset.saturating_add(big_endian(offset)), big_endian(position) as u64))
}

fn big_endian(bytes: &[u8]) -> i64 {
    bytes.iter().fold(0, |value, byte| value << 8 | i64::from(*byte))
}
