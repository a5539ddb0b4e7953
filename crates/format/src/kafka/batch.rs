//! Reads the batch headers in a Kafka `.log` file, and verifies the batches' CRCs.
//!
//! A batch is a record batch (magic 2) or a top-level message of the older formats (magic 0 and 1).

use coldlog_common::error::{Result, bail};
use crc_fast::CrcAlgorithm;

use super::{LeaderEpoch, Offset};

/// The size of the largest batch that coldlog accepts.
pub const MAX_BATCH_BYTES: usize = 256 << 20;
/// The size of a magic 2 header, which is the longest kind.
pub const HEADER_BYTES: usize = 61;
/// The number of bytes at the start of a batch that give its size and magic.
pub const PREFIX_BYTES: usize = 17;
/// The value that Kafka uses for a missing timestamp.
pub const NO_TIMESTAMP: i64 = -1;

/// The position after a batch's length field. The length counts only the bytes from here on.
const SIZE_FIELD_END: usize = 12;

/// The parsed header of a batch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    /// The size of the whole batch in bytes.
    pub size: usize,
    /// The version of the record format: 0, 1 or 2.
    pub magic: u8,
    /// The first offset. For magic 0 and 1 this field equals `last_offset`, because the header has only the last
    /// offset. The true first offset of a compressed message is inside its value.
    pub base_offset: Offset,
    /// The last offset, inclusive.
    pub last_offset: Offset,
    /// The newest record timestamp in milliseconds, or [`NO_TIMESTAMP`].
    pub max_timestamp: i64,
    /// The epoch of the leader that appended the batch, or a negative number if none is recorded.
    pub leader_epoch: LeaderEpoch,
    /// The id of an idempotent or transactional producer, or -1.
    pub producer_id: i64,
    /// The epoch of that producer, or -1.
    pub producer_epoch: i16,
    crc: u32,
    attributes: u8,
}

impl Header {
    /// Validates a batch's magic and size, and returns the length of its header. A valid batch is at least as long as
    /// its header.
    pub fn length(prefix: &[u8]) -> Result<usize> {
        let (header, min_size) = match field::<1>(prefix, 16)? {
            [0] => (18, 26),
            [1] => (26, 34),
            [2] => (HEADER_BYTES, HEADER_BYTES),
            [magic] => bail!(Invalid, "corrupt batch: magic is {magic}, not 0, 1 or 2"),
        };
        let size = Self::declared_size(prefix)?;
        if size < min_size as i64 {
            bail!(Invalid, "corrupt batch: its size is {size} bytes, below the minimum of {min_size}");
        }
        if size > MAX_BATCH_BYTES as i64 {
            bail!(Invalid, "a batch of {size} bytes is over the limit of {} MiB", MAX_BATCH_BYTES >> 20);
        }
        Ok(header)
    }

    /// Returns the size that a batch declares. It is not validated; [`length`](Self::length) does that.
    pub fn declared_size(prefix: &[u8]) -> Result<i64> {
        Ok(i64::from(i32::from_be_bytes(field(prefix, 8)?)) + SIZE_FIELD_END as i64)
    }

    /// Parses the header at the start of `bytes`, without verifying the CRC.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        Self::length(bytes)?;
        let long = |at| field(bytes, at).map(i64::from_be_bytes);
        let int = |at| field(bytes, at).map(i32::from_be_bytes);
        let base_offset = Offset(long(0)?);
        let size = int(8)? as usize + SIZE_FIELD_END;
        let [magic] = field(bytes, 16)?;
        let delta = if magic == 2 { int(23)? } else { 0 };
        let last_offset = base_offset.saturating_add(delta.into());
        if base_offset < Offset::ZERO || delta < 0 || last_offset == Offset::MAX {
            bail!(Invalid, "corrupt batch: its offsets are {base_offset} to {last_offset}");
        }
        let (crc, [attributes], max_timestamp, leader_epoch, producer_id) = match magic {
            2 => (int(17)?, field(bytes, 22)?, long(35)?, LeaderEpoch(int(12)?), long(43)?),
            1 => (int(12)?, field(bytes, 17)?, long(18)?, LeaderEpoch::NONE, -1),
            _ => (int(12)?, field(bytes, 17)?, NO_TIMESTAMP, LeaderEpoch::NONE, -1),
        };
        let crc = crc as u32;
        let producer_epoch = if magic == 2 { i16::from_be_bytes(field(bytes, 51)?) } else { -1 };
        Ok(Self {
            size,
            magic,
            base_offset,
            last_offset,
            max_timestamp,
            leader_epoch,
            producer_id,
            producer_epoch,
            crc,
            attributes,
        })
    }

    /// Returns the id of the compression codec, which is 0 for an uncompressed batch.
    pub fn codec(&self) -> u8 {
        self.attributes & 0x07
    }

    pub(super) fn has_log_append_time(&self) -> bool {
        self.magic > 0 && self.attributes & 0x08 != 0
    }

    /// Returns true if the batch is part of a transaction.
    pub fn is_transactional(&self) -> bool {
        self.magic == 2 && self.attributes & 0x10 != 0
    }

    /// Returns true if the batch holds control records, such as a transaction marker.
    pub fn is_control(&self) -> bool {
        self.magic == 2 && self.attributes & 0x20 != 0
    }

    /// Returns true if the header has no timestamp, although the records may have some.
    ///
    /// Some clients leave the newest timestamp at -1, and brokers other than Kafka store such a batch unchanged.
    pub fn hides_record_times(&self) -> bool {
        self.max_timestamp == NO_TIMESTAMP
            && !self.is_control()
            && (self.magic == 2 || self.magic == 1 && self.codec() != 0)
    }

    /// Checks whether the log cleaner removed records from this batch, or between the previous batch and this one.
    ///
    /// Returns the offset after this batch if the batch itself lacks records, and the batch's first offset if records
    /// are missing only before it. Returns `None` if no missing record is detected.
    ///
    /// `bytes` begins with the header, and `expected` is the offset after the previous batch.
    pub fn cleaned_until(&self, bytes: &[u8], expected: Offset) -> Result<Option<Offset>> {
        if self.magic == 2 && i64::from(i32::from_be_bytes(field(bytes, 57)?)) <= self.last_offset - self.base_offset {
            return Ok(Some(self.last_offset + 1));
        }
        let hides_first_offset = self.magic < 2 && self.codec() != 0;
        Ok(Some(self.base_offset).filter(|first| *first > expected && !hides_first_offset))
    }

    /// Verifies the CRC of a complete batch.
    pub fn check(&self, batch: &[u8]) -> Result<()> {
        let covered = batch.get(self.crc_start()..).unwrap_or_default();
        compare(if self.magic == 2 { crc32c(covered) } else { crc32fast::hash(covered) }, self.crc)
    }

    /// Returns the position of the first byte that the CRC covers.
    fn crc_start(&self) -> usize {
        if self.magic == 2 { 21 } else { 16 }
    }
}

/// Verifies the CRC of a batch that arrives in chunks.
pub(crate) struct CrcCheck {
    declared: u32,
    digest: Digest,
}

#[expect(clippy::large_enum_variant, reason = "a box would cost an allocation for every batch")]
enum Digest {
    Castagnoli(crc_fast::Digest),
    Legacy(crc32fast::Hasher),
}

impl CrcCheck {
    /// Starts a check. `start` is the batch from its first byte to at least the end of its header.
    pub fn begin(header: &Header, start: &[u8]) -> Self {
        let digest = match header.magic {
            2 => Digest::Castagnoli(crc_fast::Digest::new(CrcAlgorithm::Crc32Iscsi)),
            _ => Digest::Legacy(crc32fast::Hasher::new()),
        };
        let mut check = Self { declared: header.crc, digest };
        check.update(start.get(header.crc_start()..).unwrap_or_default());
        check
    }

    pub fn update(&mut self, bytes: &[u8]) {
        match &mut self.digest {
            Digest::Castagnoli(digest) => digest.update(bytes),
            Digest::Legacy(hasher) => hasher.update(bytes),
        }
    }

    pub fn verify(self) -> Result<()> {
        let actual = match self.digest {
            Digest::Castagnoli(digest) => digest.finalize() as u32,
            Digest::Legacy(hasher) => hasher.finalize(),
        };
        compare(actual, self.declared)
    }
}

fn compare(actual: u32, declared: u32) -> Result<()> {
    if actual != declared {
        bail!(Invalid, "corrupt batch: its CRC is {actual:08x}, but it declares {declared:08x}");
    }
    Ok(())
}

/// Returns the CRC-32C of `bytes`.
pub fn crc32c(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}

/// Returns the CRC-32C of several parts together, given the CRC-32C and the length of each.
pub fn crc32c_of_concatenation(parts: impl Iterator<Item = (u32, u64)>) -> u32 {
    let combine =
        |all, (crc, length): (u32, u64)| crc_fast::checksum_combine(CrcAlgorithm::Crc32Iscsi, all, crc.into(), length);
    parts.fold(0, combine) as u32
}

/// Returns the `N` bytes of a header field.
pub(super) fn field<const N: usize>(bytes: &[u8], at: usize) -> Result<[u8; N]> {
    match bytes.get(at..).and_then(|rest| rest.first_chunk()) {
        Some(field) => Ok(*field),
        None => bail!(Invalid, "torn batch: it ends inside its header"),
    }
}
