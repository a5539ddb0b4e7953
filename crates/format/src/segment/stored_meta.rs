//! Encodes and decodes a segment's `.meta` object, without decrypting its contents.
//!
//! The unencrypted fields are enough to verify or move a segment without its encryption key. Rewrapping the segment's
//! data key also needs only those fields.

use std::ops::Range;

use bytes::Bytes;
use coldlog_common::error::{Error, Kind, Result, bail};
use prost::Message;

use super::{BLOCK_BYTES, Entry, IndexName, Keyring, proto};
use crate::kafka::{
    LeaderEpoch, Offset,
    batch::crc32c,
    epochs::{EpochStart, Epochs},
};

const MAGIC: &[u8; 7] = b"coldlog";
const VERSION: u8 = 1;

/// A `.meta` object as it is stored. Its contents, such as Kafka's index files, are still encoded and may be encrypted.
#[derive(Clone, Debug, PartialEq)]
pub struct StoredMeta {
    /// The segment's index entry, from which a lost index can be rebuilt.
    pub entry: Entry,
    /// The leader epochs within the segment.
    pub epochs: Epochs,
    /// The partition's leader epochs up to the segment's end.
    pub history: Epochs,
    /// The id of the broker that uploaded the segment, or -1 if it is not known.
    pub broker_id: i32,
    pub(super) blocks: BlockTable,
    pub(super) wrapped_key: Option<proto::WrappedKey>,
    /// The encoded `Contents` message, which is encrypted if there is a wrapped key.
    pub(super) contents: Bytes,
}

/// The position and checksum of each block of a `.log` object, as stored.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct BlockTable {
    ends: Vec<u64>,
    checksums: Vec<u32>,
}

impl BlockTable {
    /// Adds the next stored block.
    pub fn push(&mut self, stored: &[u8]) {
        self.ends.push(self.bytes() + stored.len() as u64);
        self.checksums.push(crc32c(stored));
    }

    /// Returns the total size of the stored blocks.
    pub fn bytes(&self) -> u64 {
        self.ends.last().copied().unwrap_or(0)
    }
}

impl StoredMeta {
    /// Returns the bytes of the `.meta` object.
    pub fn encode(&self) -> Bytes {
        let body = proto::Meta {
            entry: IndexName::Live(self.entry).to_string(),
            epochs: encode_epochs(&self.epochs),
            history: encode_epochs(&self.history),
            broker_id: self.broker_id,
            block_lengths: (0..self.entry.blocks()).map(|block| self.stored_length(block) as u32).collect(),
            block_checksums: self.blocks.checksums.clone(),
            contents: self.contents.clone(),
            wrapped_key: self.wrapped_key.clone(),
        };
        frame(&body)
    }

    /// Returns the name under which the segment's encryption key is configured, or else its stored name.
    pub fn configured_key_name<'a>(&'a self, keys: &'a Keyring) -> Option<&'a str> {
        self.wrapped_key.as_ref().map(|wrapped| keys.name_for(wrapped).unwrap_or(&wrapped.key_name))
    }

    /// Verifies and parses a `.meta` object.
    pub fn decode(bytes: &Bytes) -> Result<Self> {
        Self::from_body(unframe(bytes)?).map_err(|error| error.with_kind(Kind::DataLoss).context("corrupt"))
    }

    /// Verifies and parses a `.meta` object, and fails unless it belongs to `entry`.
    pub fn decode_for(entry: &Entry, bytes: &Bytes) -> Result<Self> {
        match Self::decode(bytes)? {
            envelope if envelope.entry == *entry => Ok(envelope),
            _ => bail!(DataLoss, "the object describes another segment"),
        }
    }

    fn from_body(body: Bytes) -> Result<Self> {
        let body = proto::Meta::decode(body).map_err(|error| Error::new(Kind::DataLoss, error))?;
        let Some(IndexName::Live(entry)) = IndexName::parse(&body.entry) else {
            bail!(DataLoss, "the object names no index entry")
        };
        let ends = body.block_lengths.iter().scan(0, |end, length| {
            *end += u64::from(*length);
            Some(*end)
        });
        let blocks = BlockTable { ends: ends.collect(), checksums: body.block_checksums };
        let count = entry.blocks() as usize;
        if (blocks.ends.len(), blocks.checksums.len(), blocks.bytes()) != (count, count, entry.stored_size)
            || body.block_lengths.iter().any(|length| !(1..=2 * BLOCK_BYTES).contains(&u64::from(*length)))
        {
            bail!(DataLoss, "its blocks do not fit a log of {} bytes", entry.size);
        }
        let epochs = decode_epochs(&body.epochs)?;
        let history = decode_epochs(&body.history)?;
        let broker_id = body.broker_id;
        let wrapped_key = body.wrapped_key;
        let contents = body.contents;
        Ok(Self { entry, epochs, history, broker_id, blocks, wrapped_key, contents })
    }

    /// Returns the byte range of some blocks in the `.log` object.
    pub fn stored_range(&self, blocks: Range<u32>) -> Range<u64> {
        let boundary = |block: u32| block.checked_sub(1).map_or(0, |before| self.blocks.ends[before as usize]);
        boundary(blocks.start)..boundary(blocks.end)
    }

    /// Returns the size of a block in the `.log` object.
    pub fn stored_length(&self, block: u32) -> usize {
        let range = self.stored_range(block..block + 1);
        (range.end - range.start) as usize
    }

    /// Returns the CRC-32C of a block as stored.
    pub fn stored_checksum(&self, block: u32) -> u32 {
        self.blocks.checksums[block as usize]
    }

    /// Verifies the length and checksum of a stored block.
    pub fn check_block(&self, block: u32, stored: &[u8]) -> Result<()> {
        if stored.len() != self.stored_length(block) || crc32c(stored) != self.stored_checksum(block) {
            bail!(DataLoss, "corrupt: block {block} fails its checksum");
        }
        Ok(())
    }

    /// Returns the size of the encoded contents.
    pub fn contents_bytes(&self) -> u64 {
        self.contents.len() as u64
    }

    /// Returns true if the segment is encrypted.
    pub fn is_encrypted(&self) -> bool {
        self.wrapped_key.is_some()
    }

    /// Returns the name of the key that wraps the segment's data key, if the segment is encrypted.
    pub fn key_name(&self) -> Option<&str> {
        self.wrapped_key.as_ref().map(|wrapped| wrapped.key_name.as_str())
    }

    /// Returns the next revision of this `.meta`, with the data key wrapped by the key called `name`. Returns `None` if
    /// that key already wraps the data key, or if the segment is not encrypted.
    pub fn rekeyed(&self, keys: &Keyring, name: &str) -> Result<Option<Self>> {
        let Some(old) = &self.wrapped_key else { return Ok(None) };
        let new = keys.wrap(name, &keys.unwrap(old)?)?;
        let entry = Entry { revision: self.entry.revision + 1, ..self.entry };
        Ok((new != *old).then(|| Self { entry, wrapped_key: Some(new), ..self.clone() }))
    }
}

/// Encodes a message between the format's prefix and a checksum.
pub(super) fn frame(body: &impl Message) -> Bytes {
    let mut bytes = [&MAGIC[..], &[VERSION], &body.encode_to_vec()].concat();
    bytes.extend(crc32c(&bytes).to_be_bytes());
    bytes.into()
}

/// Verifies what [`frame`] wrote, and returns the encoded message.
pub(super) fn unframe(bytes: &Bytes) -> Result<Bytes> {
    let Some((covered, declared)) = bytes.split_last_chunk() else {
        bail!(DataLoss, "corrupt: the object is cut short")
    };
    if crc32c(covered) != u32::from_be_bytes(*declared) {
        bail!(DataLoss, "corrupt or cut short: its {} bytes fail their checksum", bytes.len());
    }
    match covered.strip_prefix(MAGIC) {
        Some([VERSION, body @ ..]) => Ok(bytes.slice_ref(body)),
        Some([version, ..]) => {
            bail!(Refused, "the object has format {version}, which needs a later release of coldlog")
        }
        _ => bail!(DataLoss, "the object was not written by coldlog"),
    }
}

fn encode_epochs(epochs: &Epochs) -> Vec<proto::Epoch> {
    epochs.entries().iter().map(|entry| proto::Epoch { epoch: entry.epoch.0, start_offset: entry.start.0 }).collect()
}

fn decode_epochs(epochs: &[proto::Epoch]) -> Result<Epochs> {
    Epochs::new(
        epochs.iter().map(|entry| EpochStart { epoch: LeaderEpoch(entry.epoch), start: Offset(entry.start_offset) }),
    )
}
