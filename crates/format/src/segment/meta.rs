//! A `.meta` object, opened: all that is known of a segment but its records.

use std::ops::Deref;

use bytes::Bytes;
use coldlog_common::error::{Context, Error, Kind, Result, bail};
use prost::Message;

use super::{
    BLOCK_BYTES, Blocks, Entry, Envelope, Keyring, Scan, Sealer, Transactions, stored,
    transform::{self, Cipher, Piece},
};
use crate::kafka::{PartitionId, epochs::Epochs};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct IndexFiles {
    pub offset: Option<Bytes>,
    pub time: Option<Bytes>,
    pub transaction: Option<Bytes>,
    pub producer_snapshot: Option<Bytes>,
    pub leader_epochs: Option<Bytes>,
}

/// What the broker says of a segment.
#[derive(Clone, Debug, PartialEq)]
pub struct Description {
    /// Within the segment.
    pub epochs: Epochs,
    /// Of the partition, up to the segment's end.
    pub history: Epochs,
    pub broker_id: i32,
    pub indexes: IndexFiles,
}

#[derive(Debug)]
pub struct Meta {
    envelope: Envelope,
    pub indexes: IndexFiles,
    pub transactions: Transactions,
    /// Of the broker's file.
    pub crc32c: u32,
    /// The memory that it takes.
    pub bytes: usize,
    seek_points: Vec<stored::SeekPoint>,
    cipher: Option<Cipher>,
}

impl Deref for Meta {
    type Target = Envelope;

    fn deref(&self) -> &Envelope {
        &self.envelope
    }
}

impl Envelope {
    pub fn seal(entry: Entry, description: Description, scan: Scan, blocks: Blocks, sealer: Sealer) -> Result<Self> {
        let Description { epochs, history, broker_id, indexes } = description;
        let contents = stored::Contents {
            offset_index: Some(indexes.offset.unwrap_or(scan.offset_index.into())),
            time_index: Some(indexes.time.unwrap_or(scan.time_index.into())),
            transaction_index: indexes.transaction,
            producer_snapshot: indexes.producer_snapshot,
            leader_epochs: indexes.leader_epochs,
            seek_points: scan.seek_points,
            transactions: Some(scan.transactions.0),
            crc32c: scan.crc32c,
        };
        let (contents, wrapped_key) = sealer.seal_contents(contents.encode_to_vec())?;
        Ok(Self { entry, epochs, history, broker_id, blocks, wrapped_key, contents: contents.into() })
    }

    pub fn open(mut self, partition: &PartitionId, keys: &Keyring) -> Result<Meta> {
        let Entry { key, size, .. } = self.entry;
        let mut contents = std::mem::take(&mut self.contents);
        let mut cipher = None;
        if let Some(wrapped) = &self.wrapped_key {
            contents = cipher
                .insert(Cipher::new(&keys.unwrap(wrapped)?, partition, &key, size)?)
                .open(Piece::Contents, &contents)?;
        }
        let encoded_bytes = contents.len();
        let contents = stored::Contents::decode(contents).map_err(|error| Error::new(Kind::DataLoss, error))?;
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
        Ok(Meta {
            bytes: 1024 + encoded_bytes + self.entry.blocks() as usize * 20 + tables.iter().sum::<usize>(),
            envelope: self,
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

impl Meta {
    pub fn is_encrypted(&self) -> bool {
        self.cipher.is_some()
    }

    /// Whether opening a block takes no more than its checksum.
    pub fn is_plain(&self) -> bool {
        self.cipher.is_none() && self.entry.stored_size == self.entry.size
    }

    /// Checks a stored block, and gives the broker's bytes.
    pub fn open_block(&self, block: u32, stored: Bytes) -> Result<Bytes> {
        self.check_block(block, &stored)?;
        let size = (self.entry.size - u64::from(block) * BLOCK_BYTES).min(BLOCK_BYTES) as usize;
        transform::open_block(self.cipher.as_ref(), block, stored, size).context(format_args!("block {block}"))
    }

    /// A batch boundary with no record at or after `offset` before it.
    pub fn position_of_offset(&self, offset: i64) -> u64 {
        self.last_position_where(|point| point.offset <= offset)
    }

    /// A batch boundary with no record at or after `timestamp` before it.
    pub fn position_of_time(&self, timestamp: i64) -> u64 {
        self.last_position_where(|point| point.max_timestamp_before < timestamp)
    }

    /// True if a new scan of the log found record times that a lookup by time would pass over.
    pub fn misses_times_of(&self, scan: &Scan) -> bool {
        // A segment with no time at all is searched from its start.
        self.entry.max_timestamp >= 0
            && (scan.max_timestamp > self.entry.max_timestamp || scan.seek_points != self.seek_points)
    }

    fn last_position_where(&self, holds: impl Fn(&stored::SeekPoint) -> bool) -> u64 {
        self.seek_points[..self.seek_points.partition_point(holds)].last().map_or(0, |point| point.position)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        kafka::{Topic, Uuid, fixtures},
        segment::Scanner,
    };

    const SNAPSHOT: &[u8] = b"a producer snapshot";

    struct Stored {
        log: Vec<u8>,
        blocks: Vec<Bytes>,
        envelope: Envelope,
    }

    fn partition(number: i32) -> PartitionId {
        PartitionId { topic: Topic::new("t").unwrap(), topic_id: Uuid::ZERO, number }
    }

    fn keys() -> Keyring {
        Keyring::example(&[("main", 1)])
    }

    fn store(zstd: bool, encrypt: bool) -> Stored {
        let log: Vec<u8> = (0..30).flat_map(|offset| fixtures::plain(offset, &[7; 100_000])).collect();
        let entry = Entry { size: log.len() as u64, ..Entry::example(0..30, 0, 0) };
        let mut scanner = Scanner::new(0..30);
        let mut sealer = Sealer::new(zstd).unwrap();
        let mut table = Blocks::default();
        if encrypt {
            sealer = sealer.encrypting(&keys(), "main", &partition(0), &entry.key, entry.size).unwrap();
        }
        scanner.feed(&log).unwrap();
        let seal = |block: &[u8]| Bytes::from(sealer.seal_block(block.to_vec(), 0).unwrap());
        let blocks: Vec<Bytes> = log.chunks(BLOCK_BYTES as usize).map(seal).collect();
        blocks.iter().for_each(|block| table.push(block));
        let indexes = IndexFiles {
            transaction: Some(Bytes::new()),
            producer_snapshot: Some(SNAPSHOT.into()),
            ..IndexFiles::default()
        };
        let epochs = fixtures::epochs(&[(0, 0)]);
        let description = Description { history: epochs.clone(), epochs, broker_id: -1, indexes };
        let entry = Entry { stored_size: table.bytes(), ..entry };
        Stored {
            log,
            blocks,
            envelope: Envelope::seal(entry, description, scanner.finish().unwrap(), table, sealer).unwrap(),
        }
    }

    fn contains(bytes: &[u8], part: &[u8]) -> bool {
        bytes.windows(part.len()).any(|window| window == part)
    }

    #[test]
    fn every_transform_round_trips_and_keeps_absent_and_empty_distinct() {
        for (zstd, encrypt) in [(false, false), (true, false), (false, true), (true, true)] {
            let Stored { log, blocks, envelope } = store(zstd, encrypt);
            assert_eq!(contains(&envelope.encode(), SNAPSHOT), !encrypt);
            assert_eq!(contains(&blocks[1], &[7; 64]), !encrypt && !zstd);
            assert_eq!(envelope.entry.stored_size < 10_000, zstd);

            let meta = Envelope::decode(&envelope.encode()).unwrap().open(&partition(0), &keys()).unwrap();
            let opened = blocks.into_iter().zip(0..).map(|(stored, block)| meta.open_block(block, stored).unwrap());
            assert!(opened.collect::<Vec<_>>().concat() == log);
            let IndexFiles { offset, transaction, leader_epochs, .. } = meta.indexes;
            assert_eq!((offset.unwrap().len(), transaction, leader_epochs), (29 * 8, Some(Bytes::new()), None));
        }
    }

    #[test]
    fn what_a_producer_compressed_or_zstd_cannot_shrink_is_left_alone() {
        let mut sealer = Sealer::new(true).unwrap();
        assert_eq!(sealer.seal_block(vec![7; 1000], 900).unwrap(), [7; 1000]);
        assert_eq!(sealer.seal_block(vec![1, 2, 3], 0).unwrap(), [1, 2, 3]);
    }

    #[test]
    fn any_damage_or_cut_is_data_loss() {
        let bytes = store(false, false).envelope.encode();
        for at in 0..bytes.len() {
            let mut damaged = bytes.to_vec();
            damaged[at] ^= 1;
            assert_eq!(Envelope::decode(&damaged.into()).unwrap_err().kind, Kind::DataLoss);
            assert_eq!(Envelope::decode(&bytes.slice(..at)).unwrap_err().kind, Kind::DataLoss);
        }
    }

    #[test]
    fn seeks_land_shortly_before_the_record() {
        let Stored { log, envelope, .. } = store(false, false);
        let meta = envelope.open(&partition(0), &keys()).unwrap();
        let batch_bytes = log.len() as u64 / 30;
        for offset in 0..30 {
            let expected = offset as u64 / 3 * 3 * batch_bytes;
            assert_eq!((meta.position_of_offset(offset), meta.position_of_time(offset * 10)), (expected, expected));
        }
    }

    #[test]
    fn encryption_binds_a_block_to_its_segment_and_position_even_with_the_checksums_mended() {
        let Stored { mut blocks, mut envelope, .. } = store(false, true);
        assert_eq!(envelope.clone().open(&partition(1), &keys()).unwrap_err().kind, Kind::DataLoss);
        let mut elsewhere = envelope.clone();
        elsewhere.entry.key.id = Uuid::ZERO;
        assert_eq!(elsewhere.open(&partition(0), &keys()).unwrap_err().kind, Kind::DataLoss);

        blocks.swap(0, 1);
        envelope.blocks = Blocks::default();
        blocks.iter().for_each(|block| envelope.blocks.push(block));
        let error = envelope.open(&partition(0), &keys()).unwrap().open_block(0, blocks.remove(0)).unwrap_err();
        assert!(error.to_string().contains("does not decrypt"), "{error}");
    }

    #[test]
    fn a_missing_or_wrong_key_is_named_and_a_renamed_one_works() {
        let open = |keys: &[(&str, u8)]| store(false, true).envelope.open(&partition(0), &Keyring::example(keys));
        assert!(open(&[]).unwrap_err().to_string().contains("key `main`, which is not configured"));
        assert!(open(&[("main", 2)]).unwrap_err().to_string().contains("key `main` is wrong"));
        assert!(open(&[("main", 2), ("old", 1)]).is_ok());
    }

    #[test]
    fn rekeying_leaves_the_blocks_readable_under_the_new_key_alone() {
        let Stored { blocks, envelope, .. } = store(true, true);
        let both = Keyring::example(&[("main", 1), ("next", 2)]);
        let rekeyed = envelope.rekeyed(&both, "next").unwrap().unwrap();
        assert_eq!((rekeyed.entry.revision, rekeyed.rekeyed(&both, "next").unwrap()), (2, None));
        assert!(rekeyed.clone().open(&partition(0), &keys()).is_err());
        let meta = rekeyed.open(&partition(0), &Keyring::example(&[("next", 2)])).unwrap();
        assert!(meta.open_block(2, blocks[2].clone()).is_ok());
    }
}
