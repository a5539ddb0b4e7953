//! Reads Kafka's `.snapshot` file, which holds the state of every producer at the end of a segment.

use super::{
    Offset,
    batch::{crc32c, field},
};

/// The position of the first producer entry, after the version, the CRC and the number of entries.
const ENTRIES_AT: usize = 10;
const ENTRY_BYTES: usize = 46;

/// A transaction that has records and no marker yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OpenTransaction {
    /// The producer that runs the transaction.
    pub producer_id: i64,
    /// The offset of the transaction's first known record.
    pub first_offset: Offset,
}

/// Returns the open transactions. Returns `None` if the file is damaged, or if its version is not 1.
pub fn open_transactions(file: &[u8]) -> Option<Vec<OpenTransaction>> {
    let version = field(file, 0).ok()?;
    let crc = field(file, 2).ok()?;
    let count = field(file, 6).ok()?;
    let (entries, rest) = file[ENTRIES_AT..].as_chunks::<ENTRY_BYTES>();
    let is_valid = i16::from_be_bytes(version) == 1
        && u32::from_be_bytes(crc) == crc32c(&file[6..])
        && u32::from_be_bytes(count) as usize == entries.len()
        && rest.is_empty();
    let open = |entry: &[u8; ENTRY_BYTES]| {
        let producer_id = i64::from_be_bytes(*entry.first_chunk()?);
        let first_offset = Offset(i64::from_be_bytes(*entry.last_chunk()?));
        (first_offset >= Offset::ZERO).then_some(OpenTransaction { producer_id, first_offset })
    };
    is_valid.then(|| entries.iter().filter_map(open).collect())
}

/// Returns a snapshot that has no producers.
pub fn empty() -> Vec<u8> {
    let count = 0u32.to_be_bytes();
    [&1i16.to_be_bytes()[..], &crc32c(&count).to_be_bytes(), &count].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_truncated_or_damaged_snapshot_is_ignored() {
        let entry = |producer: i64, first: i64| [&producer.to_be_bytes()[..], &[9; 30], &first.to_be_bytes()].concat();
        let covered = [2u32.to_be_bytes().to_vec(), entry(7, -1), entry(8, 40)].concat();
        let mut file = [&[0, 1][..], &crc32c(&covered).to_be_bytes(), &covered].concat();
        assert_eq!(open_transactions(&file), Some(vec![OpenTransaction { producer_id: 8, first_offset: Offset(40) }]));
        assert!((0..file.len()).all(|length| open_transactions(&file[..length]).is_none()));
        file[20] ^= 1;
        assert_eq!(open_transactions(&file), None);
    }
}
