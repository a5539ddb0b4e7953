//! Builds Kafka's `.index` and `.timeindex` files, and reads the entries of those and of `.txnindex`.

use super::{
    Offset,
    batch::{Header, NO_TIMESTAMP},
};

/// The distance between index entries. It is larger than Kafka's 4 KiB, so that the largest segment's index stays
/// small.
const INTERVAL_BYTES: u64 = 16 << 10;

/// Builds the offset and time indexes for a segment that was uploaded without them.
pub(crate) struct IndexBuilder {
    base_offset: Offset,
    offset_index: Vec<u8>,
    time_index: Vec<u8>,
    last_position: u64,
    /// The timestamp of the last entry in the time index.
    indexed_timestamp: i64,
    newest_timestamp: i64,
    /// The last offset of the batch that has `newest_timestamp`, relative to `base_offset`.
    newest_offset: i32,
}

/// The contents of a segment's `.index` and `.timeindex` files.
pub(crate) struct BuiltIndexes {
    pub offset_index: Vec<u8>,
    pub time_index: Vec<u8>,
}

impl IndexBuilder {
    pub fn new(base_offset: Offset) -> Self {
        Self {
            base_offset,
            offset_index: Vec::new(),
            time_index: Vec::new(),
            last_position: 0,
            indexed_timestamp: NO_TIMESTAMP,
            newest_timestamp: NO_TIMESTAMP,
            newest_offset: 0,
        }
    }

    /// Adds the batch that begins at `position` in the log.
    pub fn add(&mut self, position: u64, batch: &Header) {
        // A segment that Kafka wrote never overflows these 32-bit fields. A batch that does overflow them is left out,
        // which is safe because the indexes are sparse.
        let Ok(offset) = i32::try_from(batch.last_offset - self.base_offset) else { return };
        let Ok(short_position) = i32::try_from(position) else { return };
        if batch.max_timestamp > self.newest_timestamp {
            self.newest_timestamp = batch.max_timestamp;
            self.newest_offset = offset;
        }
        if position - self.last_position >= INTERVAL_BYTES {
            self.last_position = position;
            self.offset_index.extend(offset.to_be_bytes());
            self.offset_index.extend(short_position.to_be_bytes());
            self.index_newest();
        }
    }

    pub fn finish(mut self) -> BuiltIndexes {
        self.index_newest();
        BuiltIndexes { offset_index: self.offset_index, time_index: self.time_index }
    }

    /// Adds a time index entry for the newest timestamp so far, unless the index already has it.
    fn index_newest(&mut self) {
        if self.newest_timestamp > self.indexed_timestamp {
            self.indexed_timestamp = self.newest_timestamp;
            self.time_index.extend(self.newest_timestamp.to_be_bytes());
            self.time_index.extend(self.newest_offset.to_be_bytes());
        }
    }
}

/// The kind of an index file, which determines the layout of its entries.
#[derive(Clone, Copy)]
pub enum IndexLayout {
    /// An `.index` file, which maps offsets to positions.
    Offset,
    /// A `.timeindex` file, which maps timestamps to offsets.
    Time,
    /// A `.txnindex` file, which lists aborted transactions.
    Transaction,
}

impl IndexLayout {
    /// Returns the length in bytes of the entries at the start of `index` whose offsets are below `end`. The length
    /// excludes the zeros that pad the index file of an active segment.
    pub fn length_before(self, index: &[u8], base_offset: Offset, end: Offset) -> usize {
        let (entry_bytes, offset_field, base_offset) = match self {
            Self::Offset => (8, 0..4, base_offset),
            Self::Time => (12, 8..12, base_offset),
            Self::Transaction => (34, 18..26, Offset::ZERO),
        };
        let wanted = |entry: &&[u8]| {
            entry.iter().any(|byte| *byte != 0)
                && base_offset.saturating_add(big_endian(&entry[offset_field.clone()])) < end
        };
        index.chunks_exact(entry_bytes).take_while(wanted).count() * entry_bytes
    }
}

/// An entry of an offset index.
#[derive(Clone, Copy)]
pub struct OffsetIndexEntry {
    /// An absolute offset.
    pub offset: Offset,
    /// The position in the log of a batch at or before `offset`.
    pub position: u64,
}

/// Returns the last entry of an offset index.
pub fn last_offset_entry(index: &[u8], base_offset: Offset) -> Option<OffsetIndexEntry> {
    let (offset, position) = index.last_chunk::<8>()?.split_at(4);
    Some(OffsetIndexEntry {
        offset: base_offset.saturating_add(big_endian(offset)),
        position: big_endian(position) as u64,
    })
}

fn big_endian(bytes: &[u8]) -> i64 {
    bytes.iter().fold(0, |value, byte| value << 8 | i64::from(*byte))
}

/// Builds a `.txnindex` file from the producer and the offsets of every aborted transaction that has records in a
/// segment. Its last entry matches no fetch, and stops the broker from searching later segments.
pub fn complete_transaction_index(aborted: Vec<(i64, std::ops::Range<Offset>)>) -> Vec<u8> {
    const VERSION: [u8; 2] = [0; 2];
    let entries =
        aborted.into_iter().map(|(producer_id, offsets)| [producer_id, offsets.start.0, offsets.end.0 - 1, 0]);
    let entries = entries.chain([[0, i64::MAX, i64::MAX, i64::MAX]]);
    entries.flat_map(|fields| [&VERSION[..], fields.map(i64::to_be_bytes).as_flattened()].concat()).collect()
}
