//! Builds and unpacks the contents of a segment's `.meta` object: Kafka's index files, seek points and transactions.

use std::ops::Deref;

use bytes::Bytes;
use coldlog_common::error::{Context, Error, Kind, Result, bail};
use prost::Message;

use super::{
    BLOCK_BYTES, BlockEncoder, BlockTable, Entry, Keyring, ScanResult, StoredMeta, Transactions, proto,
    transform::{self, Cipher, EncryptedPart},
};
use crate::kafka::{Offset, PartitionId, epochs::Epochs};

/// The files that Kafka keeps for a segment besides its log. `None` means absent, which is different from empty.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct IndexFiles {
    /// The `.index` file.
    pub offset: Option<Bytes>,
    /// The `.timeindex` file.
    pub time: Option<Bytes>,
    /// The `.txnindex` file.
    pub transaction: Option<Bytes>,
    /// The `.snapshot` file.
    pub producer_snapshot: Option<Bytes>,
    /// The `leader-epoch-checkpoint` file.
    pub leader_epochs: Option<Bytes>,
}

/// The metadata that a broker supplies with a segment.
#[derive(Clone, Debug, PartialEq)]
pub struct BrokerMetadata {
    /// The leader epochs within the segment.
    pub epochs: Epochs,
    /// The partition's leader epochs up to the segment's end.
    pub history: Epochs,
    /// The broker's id, or -1 if it is not known.
    pub broker_id: i32,
    /// The segment's index files.
    pub indexes: IndexFiles,
}

/// A `.meta` object with its contents decrypted and decoded. It describes everything about a segment except its
/// records.
#[derive(Debug)]
pub struct SegmentMeta {
    stored_meta: StoredMeta,
    /// The segment's index files.
    pub indexes: IndexFiles,
    /// The outcomes of the transactions that end in the segment.
    pub transactions: Transactions,
    /// The CRC-32C of the broker's whole file.
    pub crc32c: u32,
    /// An estimate of the memory that this value takes.
    pub memory_bytes: usize,
    /// A sparse index of the log, which maps offsets and timestamps to the byte positions of batches.
    seek_points: Vec<proto::SeekPoint>,
    cipher: Option<Cipher>,
}

impl Deref for SegmentMeta {
    type Target = StoredMeta;

    fn deref(&self) -> &StoredMeta {
        &self.stored_meta
    }
}

impl StoredMeta {
    /// Builds the `.meta` of an uploaded log. The scan supplies the offset and time indexes if the broker did not.
    pub fn build(
        entry: Entry,
        description: BrokerMetadata,
        scan: ScanResult,
        blocks: BlockTable,
        encoder: BlockEncoder,
    ) -> Result<Self> {
        let BrokerMetadata { epochs, history, broker_id, indexes } = description;
        let contents = proto::Contents {
            offset_index: Some(indexes.offset.unwrap_or(scan.offset_index.into())),
            time_index: Some(indexes.time.unwrap_or(scan.time_index.into())),
            transaction_index: indexes.transaction,
            producer_snapshot: indexes.producer_snapshot,
            leader_epochs: indexes.leader_epochs,
            seek_points: scan.seek_points,
            transactions: Some(scan.transactions.0),
            crc32c: scan.crc32c,
        };
        let (contents, wrapped_key) = encoder.encode_contents(contents.encode_to_vec())?;
        Ok(Self { entry, epochs, history, broker_id, blocks, wrapped_key, contents: contents.into() })
    }

    /// Decrypts the contents if they are encrypted, and decodes them.
    pub fn unpack(mut self, partition: &PartitionId, keys: &Keyring) -> Result<SegmentMeta> {
        let Entry { key, size, .. } = self.entry;
        let mut contents = std::mem::take(&mut self.contents);
        let mut cipher = None;
        if let Some(wrapped) = &self.wrapped_key {
            contents = cipher
                .insert(Cipher::new(&keys.unwrap(wrapped)?, partition, &key, size)?)
                .decrypt(EncryptedPart::Contents, &contents)?;
        }
        let encoded_bytes = contents.len();
        let contents = proto::Contents::decode(contents).map_err(|error| Error::new(Kind::DataLoss, error))?;
        if contents.seek_points.iter().any(|point| point.position >= size) {
            bail!(DataLoss, "corrupt: its seek points do not fit a log of {size} bytes");
        }
        let transactions = contents.transactions.unwrap_or_default();
        let tables = [
            size_of_val(&contents.seek_points[..]),
            size_of_val(&transactions.aborts[..]),
            size_of_val(&transactions.last_markers[..]),
            size_of_val(&transactions.unfinished[..]),
        ];
        Ok(SegmentMeta {
            memory_bytes: 1024 + encoded_bytes + self.entry.blocks() as usize * 20 + tables.iter().sum::<usize>(),
            stored_meta: self,
            indexes: IndexFiles {
                offset: contents.offset_index,
                time: contents.time_index,
                transaction: contents.transaction_index,
                producer_snapshot: contents.producer_snapshot,
                leader_epochs: contents.leader_epochs,
            },
            transactions: Transactions(transactions),
            crc32c: contents.crc32c,
            seek_points: contents.seek_points,
            cipher,
        })
    }
}

impl SegmentMeta {
    /// Returns true if the segment is encrypted.
    pub fn is_encrypted(&self) -> bool {
        self.cipher.is_some()
    }

    /// Returns true if the `.log` object is the broker's file unchanged, with no compression or encryption.
    pub fn is_plain(&self) -> bool {
        self.cipher.is_none() && self.entry.stored_size == self.entry.size
    }

    /// Verifies, decrypts and decompresses a stored block, and returns the broker's bytes.
    pub fn decode_block(&self, block: u32, stored: Bytes) -> Result<Bytes> {
        self.check_block(block, &stored)?;
        let size = (self.entry.size - u64::from(block) * BLOCK_BYTES).min(BLOCK_BYTES) as usize;
        transform::decode_block(self.cipher.as_ref(), block, stored, size).context(format_args!("block {block}"))
    }

    /// Returns the position of a batch from which to search for `offset`. All earlier records have lower offsets.
    pub fn position_of_offset(&self, offset: Offset) -> u64 {
        self.last_position_where(|point| Offset(point.offset) <= offset)
    }

    /// Returns the position of a batch from which to search for `timestamp`. All earlier records are older.
    pub fn position_of_time(&self, timestamp: i64) -> u64 {
        self.last_position_where(|point| point.max_timestamp_before < timestamp)
    }

    /// Returns true if `scan`, a new scan of this segment's log, found record timestamps that the index entry or the
    /// seek points do not reflect. A lookup by time could miss those records.
    pub fn misses_times_of(&self, scan: &ScanResult) -> bool {
        // If the entry has no timestamp at all, a lookup searches the segment from its start, and so misses nothing.
        self.entry.max_timestamp >= 0
            && (scan.max_timestamp > self.entry.max_timestamp || scan.seek_points != self.seek_points)
    }

    fn last_position_where(&self, holds: impl Fn(&proto::SeekPoint) -> bool) -> u64 {
        self.seek_points[..self.seek_points.partition_point(holds)].last().map_or(0, |point| point.position)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        kafka::{Topic, Uuid, fixtures},
        segment::LogScanner,
    };

    const SNAPSHOT: &[u8] = b"a producer snapshot";

    struct StoredSegment {
        log: Vec<u8>,
        blocks: Vec<Bytes>,
        stored_meta: StoredMeta,
    }

    fn partition(number: i32) -> PartitionId {
        PartitionId { topic: Topic::new("t").unwrap(), topic_id: Uuid::ZERO, number }
    }

    fn keys() -> Keyring {
        Keyring::example(&[("main", 1)])
    }

    fn store(zstd: bool, encrypt: bool) -> StoredSegment {
        let log: Vec<u8> = (0..30).flat_map(|offset| fixtures::plain(offset, &[7; 100_000])).collect();
        let entry = Entry { size: log.len() as u64, ..Entry::example(0..30, 0, 0) };
        let mut scanner = LogScanner::new(Offset::ZERO..Offset(30));
        let mut encoder = BlockEncoder::new(zstd).unwrap();
        let mut table = BlockTable::default();
        if encrypt {
            encoder = encoder.with_encryption(&keys(), "main", &partition(0), &entry.key, entry.size).unwrap();
        }
        scanner.feed(&log).unwrap();
        let encode = |block: &[u8]| Bytes::from(encoder.encode_block(block.to_vec(), 0).unwrap());
        let blocks: Vec<Bytes> = log.chunks(BLOCK_BYTES as usize).map(encode).collect();
        blocks.iter().for_each(|block| table.push(block));
        let indexes = IndexFiles {
            transaction: Some(Bytes::new()),
            producer_snapshot: Some(SNAPSHOT.into()),
            ..IndexFiles::default()
        };
        let epochs = fixtures::epochs(&[(0, 0)]);
        let description = BrokerMetadata { history: epochs.clone(), epochs, broker_id: -1, indexes };
        let entry = Entry { stored_size: table.bytes(), ..entry };
        StoredSegment {
            log,
            blocks,
            stored_meta: StoredMeta::build(entry, description, scanner.finish().unwrap(), table, encoder).unwrap(),
        }
    }

    fn contains(bytes: &[u8], part: &[u8]) -> bool {
        bytes.windows(part.len()).any(|window| window == part)
    }

    #[test]
    fn every_transform_round_trips_and_keeps_absent_and_empty_distinct() {
        for (zstd, encrypt) in [(false, false), (true, false), (false, true), (true, true)] {
            let StoredSegment { log, blocks, stored_meta } = store(zstd, encrypt);
            assert_eq!(contains(&stored_meta.encode(), SNAPSHOT), !encrypt);
            assert_eq!(contains(&blocks[1], &[7; 64]), !encrypt && !zstd);
            assert_eq!(stored_meta.entry.stored_size < 10_000, zstd);

            let meta = StoredMeta::decode(&stored_meta.encode()).unwrap().unpack(&partition(0), &keys()).unwrap();
            let opened = blocks.into_iter().zip(0..).map(|(stored, block)| meta.decode_block(block, stored).unwrap());
            assert!(opened.collect::<Vec<_>>().concat() == log);
            let IndexFiles { offset, transaction, leader_epochs, .. } = meta.indexes;
            assert_eq!((offset.unwrap().len(), transaction, leader_epochs), (29 * 8, Some(Bytes::new()), None));
        }
    }

    #[test]
    fn precompressed_and_incompressible_blocks_are_stored_unchanged() {
        let mut encoder = BlockEncoder::new(true).unwrap();
        assert_eq!(encoder.encode_block(vec![7; 1000], 900).unwrap(), [7; 1000]);
        assert_eq!(encoder.encode_block(vec![1, 2, 3], 0).unwrap(), [1, 2, 3]);
    }

    #[test]
    fn any_damage_or_truncation_is_data_loss() {
        let bytes = store(false, false).stored_meta.encode();
        for at in 0..bytes.len() {
            let mut damaged = bytes.to_vec();
            damaged[at] ^= 1;
            assert_eq!(StoredMeta::decode(&damaged.into()).unwrap_err().kind, Kind::DataLoss);
            assert_eq!(StoredMeta::decode(&bytes.slice(..at)).unwrap_err().kind, Kind::DataLoss);
        }
    }

    #[test]
    fn seeks_land_shortly_before_the_record() {
        let StoredSegment { log, stored_meta, .. } = store(false, false);
        let meta = stored_meta.unpack(&partition(0), &keys()).unwrap();
        let batch_bytes = log.len() as u64 / 30;
        for offset in 0..30 {
            let expected = offset as u64 / 3 * 3 * batch_bytes;
            assert_eq!(
                (meta.position_of_offset(Offset(offset)), meta.position_of_time(offset * 10)),
                (expected, expected)
            );
        }
    }

    #[test]
    fn encryption_binds_a_block_to_its_segment_and_position_even_with_valid_checksums() {
        let StoredSegment { mut blocks, mut stored_meta, .. } = store(false, true);
        assert_eq!(stored_meta.clone().unpack(&partition(1), &keys()).unwrap_err().kind, Kind::DataLoss);
        let mut other_segment = stored_meta.clone();
        other_segment.entry.key.id = Uuid::ZERO;
        assert_eq!(other_segment.unpack(&partition(0), &keys()).unwrap_err().kind, Kind::DataLoss);

        blocks.swap(0, 1);
        stored_meta.blocks = BlockTable::default();
        blocks.iter().for_each(|block| stored_meta.blocks.push(block));
        let error = stored_meta.unpack(&partition(0), &keys()).unwrap().decode_block(0, blocks.remove(0)).unwrap_err();
        assert!(error.to_string().contains("does not decrypt"), "{error}");
    }

    #[test]
    fn a_missing_or_wrong_key_is_named_and_a_renamed_one_works() {
        let open = |keys: &[(&str, u8)]| store(false, true).stored_meta.unpack(&partition(0), &Keyring::example(keys));
        assert!(open(&[]).unwrap_err().to_string().contains("key `main`, which is not configured"));
        assert!(open(&[("main", 2)]).unwrap_err().to_string().contains("key `main` is wrong"));
        assert!(open(&[("main", 2), ("old", 1)]).is_ok());
    }

    #[test]
    fn rekeying_leaves_the_blocks_readable_under_the_new_key_alone() {
        let StoredSegment { blocks, stored_meta, .. } = store(true, true);
        let both = Keyring::example(&[("main", 1), ("next", 2)]);
        let rekeyed = stored_meta.rekeyed(&both, "next").unwrap().unwrap();
        assert_eq!((rekeyed.entry.revision, rekeyed.rekeyed(&both, "next").unwrap()), (2, None));
        assert!(rekeyed.clone().unpack(&partition(0), &keys()).is_err());
        let meta = rekeyed.unpack(&partition(0), &Keyring::example(&[("next", 2)])).unwrap();
        assert!(meta.decode_block(2, blocks[2].clone()).is_ok());
    }
}
