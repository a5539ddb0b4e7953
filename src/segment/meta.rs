//! The `.meta` object: all that is known of a segment but its records.

use std::ops::Range;

use bytes::Bytes;
use prost::Message;

use super::{BLOCK_BYTES, Entry, IndexName, Scan, Transactions, stored};
use crate::{
    error::{Kind, Result, bail},
    kafka::{
        batch::crc32c,
        epochs::{EpochStart, Epochs},
    },
};

const MAGIC: &[u8; 7] = b"coldlog";
const VERSION: u8 = 1;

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

#[derive(Debug, PartialEq)]
pub struct Meta {
    pub entry: Entry,
    pub description: Description,
    pub transactions: Transactions,
    /// Of the broker's file.
    pub crc32c: u32,
    /// Where each block ends in the `.log` object.
    block_ends: Vec<u64>,
    block_checksums: Vec<u32>,
    seek_points: Vec<stored::SeekPoint>,
}

impl Meta {
    /// `blocks` has the stored length and checksum of each.
    pub fn new(entry: Entry, mut description: Description, scan: Scan, blocks: &[(u32, u32)]) -> Self {
        description.indexes.offset.get_or_insert(scan.offset_index.into());
        description.indexes.time.get_or_insert(scan.time_index.into());
        Self {
            entry,
            description,
            transactions: scan.transactions,
            crc32c: scan.crc32c,
            block_ends: running_totals(blocks.iter().map(|block| block.0)),
            block_checksums: blocks.iter().map(|block| block.1).collect(),
            seek_points: scan.seek_points,
        }
    }

    pub fn encode(&self) -> Bytes {
        let Description { epochs, history, broker_id, indexes } = self.description.clone();
        let contents = stored::Contents {
            offset_index: indexes.offset,
            time_index: indexes.time,
            transaction_index: indexes.transaction,
            producer_snapshot: indexes.producer_snapshot,
            leader_epochs: indexes.leader_epochs,
            seek_points: self.seek_points.clone(),
            transactions: Some(self.transactions.0.clone()),
            crc32c: self.crc32c,
        };
        let body = stored::Meta {
            entry: IndexName::Live(self.entry).to_string(),
            epochs: stored_epochs(&epochs),
            history: stored_epochs(&history),
            broker_id,
            block_lengths: (0..self.entry.blocks()).map(|block| self.stored_length(block) as u32).collect(),
            block_checksums: self.block_checksums.clone(),
            contents: contents.encode_to_vec().into(),
        };
        let mut bytes = [&MAGIC[..], &[VERSION], &body.encode_to_vec()].concat();
        bytes.extend(crc32c(&bytes).to_be_bytes());
        bytes.into()
    }

    /// The index files share `bytes`.
    pub fn decode(bytes: &Bytes) -> Result<Self> {
        let Some((covered, declared)) = bytes.split_last_chunk() else { bail!(DataLoss, "corrupt: it is cut short") };
        if crc32c(covered) != u32::from_be_bytes(*declared) {
            bail!(DataLoss, "corrupt or cut short: its {} bytes fail their checksum", bytes.len());
        }
        let body = match covered.strip_prefix(MAGIC) {
            Some([VERSION, body @ ..]) => bytes.slice_ref(body),
            Some([version, ..]) => bail!(Refused, "it has format {version}, which needs a later release of coldlog"),
            _ => bail!(DataLoss, "it is not a .meta object"),
        };
        Self::from_body(body).map_err(|error| error.recast(Kind::DataLoss).about("corrupt"))
    }

    fn from_body(body: Bytes) -> Result<Self> {
        let body = stored::Meta::decode(body).map_err(|error| Kind::DataLoss.because(error))?;
        let contents = stored::Contents::decode(body.contents).map_err(|error| Kind::DataLoss.because(error))?;
        let Some(IndexName::Live(entry)) = IndexName::parse(&body.entry) else { bail!(DataLoss, "it names no entry") };
        let block_ends = running_totals(body.block_lengths.iter().copied());
        let blocks = entry.blocks() as usize;
        if (block_ends.len(), body.block_checksums.len()) != (blocks, blocks)
            || block_ends.last().copied().unwrap_or(0) != entry.stored_size
            || body.block_lengths.iter().any(|length| !(1..=2 * BLOCK_BYTES).contains(&u64::from(*length)))
            || contents.seek_points.iter().any(|point| point.position >= entry.size)
        {
            bail!(DataLoss, "its tables do not fit a log of {} bytes", entry.size);
        }
        let indexes = IndexFiles {
            offset: contents.offset_index,
            time: contents.time_index,
            transaction: contents.transaction_index,
            producer_snapshot: contents.producer_snapshot,
            leader_epochs: contents.leader_epochs,
        };
        let (epochs, history) = (parsed_epochs(&body.epochs)?, parsed_epochs(&body.history)?);
        Ok(Self {
            entry,
            description: Description { epochs, history, broker_id: body.broker_id, indexes },
            transactions: Transactions(contents.transactions.unwrap_or_default()),
            crc32c: contents.crc32c,
            block_ends,
            block_checksums: body.block_checksums,
            seek_points: contents.seek_points,
        })
    }

    /// Where some of the segment's blocks lie in the `.log` object.
    pub fn stored_range(&self, blocks: Range<u32>) -> Range<u64> {
        let boundary = |block: u32| block.checked_sub(1).map_or(0, |before| self.block_ends[before as usize]);
        boundary(blocks.start)..boundary(blocks.end)
    }

    pub fn stored_length(&self, block: u32) -> usize {
        let range = self.stored_range(block..block + 1);
        (range.end - range.start) as usize
    }

    /// Checks a stored block, and gives the broker's bytes.
    pub fn open_block(&self, block: u32, stored: Bytes) -> Result<Bytes> {
        let size = (self.entry.size - u64::from(block) * BLOCK_BYTES).min(BLOCK_BYTES);
        if crc32c(&stored) != self.block_checksums[block as usize] || stored.len() as u64 != size {
            bail!(DataLoss, "corrupt: block {block} fails its checksum");
        }
        Ok(stored)
    }

    /// A batch boundary with no record at or after `offset` before it.
    pub fn position_of_offset(&self, offset: i64) -> u64 {
        self.last_position_where(|point| point.offset <= offset)
    }

    /// A batch boundary with no record at or after `timestamp` before it.
    pub fn position_of_time(&self, timestamp: i64) -> u64 {
        self.last_position_where(|point| point.max_timestamp_before < timestamp)
    }

    fn last_position_where(&self, holds: impl Fn(&stored::SeekPoint) -> bool) -> u64 {
        self.seek_points[..self.seek_points.partition_point(holds)].last().map_or(0, |point| point.position)
    }

    /// The memory that the tables take, beside the bytes that they were decoded from.
    pub fn table_bytes(&self) -> usize {
        size_of::<Self>()
            + size_of_val(&self.block_ends[..]) * 2
            + size_of_val(&self.seek_points[..])
            + size_of_val(&self.transactions.0.aborts[..])
            + size_of_val(&self.transactions.0.last_markers[..])
    }
}

fn running_totals(lengths: impl Iterator<Item = u32>) -> Vec<u64> {
    let mut total = 0;
    lengths
        .map(|length| {
            total += u64::from(length);
            total
        })
        .collect()
}

fn stored_epochs(epochs: &Epochs) -> Vec<stored::Epoch> {
    epochs.entries().iter().map(|entry| stored::Epoch { epoch: entry.epoch, start_offset: entry.start }).collect()
}

fn parsed_epochs(epochs: &[stored::Epoch]) -> Result<Epochs> {
    Epochs::new(epochs.iter().map(|entry| EpochStart { epoch: entry.epoch, start: entry.start_offset }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{kafka::fixtures, segment::Scanner};

    fn meta() -> (Meta, Bytes) {
        let log: Vec<u8> = (0..30).flat_map(|offset| fixtures::plain(offset, &[7; 100_000])).collect();
        let mut scanner = Scanner::new(0..30);
        scanner.feed(&log).unwrap();
        let blocks: Vec<_> =
            log.chunks(BLOCK_BYTES as usize).map(|block| (block.len() as u32, crc32c(block))).collect();
        let entry = Entry { size: log.len() as u64, stored_size: log.len() as u64, ..Entry::example(0..30, 0, 0) };
        let indexes = IndexFiles { transaction: Some(Bytes::new()), ..IndexFiles::default() };
        let epochs = fixtures::epochs(&[(0, 0)]);
        let description = Description { history: epochs.clone(), epochs, broker_id: -1, indexes };
        (Meta::new(entry, description, scanner.finish().unwrap(), &blocks), log.into())
    }

    #[test]
    fn absent_and_empty_files_stay_distinct() {
        let (meta, _) = meta();
        let decoded = Meta::decode(&meta.encode()).unwrap();
        assert_eq!(decoded, meta);
        let IndexFiles { offset, transaction, producer_snapshot, .. } = decoded.description.indexes;
        assert_eq!((offset.unwrap().len(), transaction, producer_snapshot), (29 * 8, Some(Bytes::new()), None));
    }

    #[test]
    fn any_damage_or_cut_is_data_loss() {
        let bytes = meta().0.encode();
        for at in 0..bytes.len() {
            let mut damaged = bytes.to_vec();
            damaged[at] ^= 1;
            assert_eq!(Meta::decode(&damaged.into()).unwrap_err().kind, Kind::DataLoss);
            assert_eq!(Meta::decode(&bytes.slice(..at)).unwrap_err().kind, Kind::DataLoss);
        }
    }

    #[test]
    fn seeks_land_shortly_before_the_record() {
        let (meta, log) = meta();
        let batch_bytes = log.len() as u64 / 30;
        for offset in 0..30 {
            let expected = offset as u64 / 3 * 3 * batch_bytes;
            assert_eq!((meta.position_of_offset(offset), meta.position_of_time(offset * 10)), (expected, expected));
        }
    }

    #[test]
    fn a_block_opens_only_at_its_own_place() {
        let (meta, log) = meta();
        let block = log.slice(..BLOCK_BYTES as usize);
        assert_eq!(meta.open_block(0, block.clone()).unwrap(), block);
        assert_eq!(meta.open_block(1, block).unwrap_err().kind, Kind::DataLoss);
    }
}
