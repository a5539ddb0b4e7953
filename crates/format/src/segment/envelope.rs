//! The part of a `.meta` object that needs no key: enough to check, move and rekey a segment.

use std::ops::Range;

use bytes::Bytes;
use coldlog_common::error::{Error, Kind, Result, bail};
use prost::Message;

use super::{BLOCK_BYTES, Entry, IndexName, Keyring, stored};
use crate::kafka::{
    batch::crc32c,
    epochs::{EpochStart, Epochs},
};

const MAGIC: &[u8; 7] = b"coldlog";
const VERSION: u8 = 1;

#[derive(Clone, Debug, PartialEq)]
pub struct Envelope {
    pub entry: Entry,
    /// Within the segment.
    pub epochs: Epochs,
    /// Of the partition, up to the segment's end.
    pub history: Epochs,
    pub broker_id: i32,
    pub(super) blocks: Blocks,
    pub(super) wrapped_key: Option<stored::WrappedKey>,
    /// Encrypted if there is a key.
    pub(super) contents: Bytes,
}

/// The blocks of a `.log` object, as stored.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Blocks {
    ends: Vec<u64>,
    checksums: Vec<u32>,
}

impl Blocks {
    pub fn push(&mut self, stored: &[u8]) {
        self.ends.push(self.bytes() + stored.len() as u64);
        self.checksums.push(crc32c(stored));
    }

    pub fn bytes(&self) -> u64 {
        self.ends.last().copied().unwrap_or(0)
    }
}

impl Envelope {
    pub fn encode(&self) -> Bytes {
        let body = stored::Meta {
            entry: IndexName::Live(self.entry).to_string(),
            epochs: stored_epochs(&self.epochs),
            history: stored_epochs(&self.history),
            broker_id: self.broker_id,
            block_lengths: (0..self.entry.blocks()).map(|block| self.stored_length(block) as u32).collect(),
            block_checksums: self.blocks.checksums.clone(),
            contents: self.contents.clone(),
            wrapped_key: self.wrapped_key.clone(),
        };
        let mut bytes = [&MAGIC[..], &[VERSION], &body.encode_to_vec()].concat();
        bytes.extend(crc32c(&bytes).to_be_bytes());
        bytes.into()
    }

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
        Self::from_body(body).map_err(|error| error.with_kind(Kind::DataLoss).context("corrupt"))
    }

    /// Refuses one that was stored for another entry.
    pub fn decode_for(entry: &Entry, bytes: &Bytes) -> Result<Self> {
        match Self::decode(bytes)? {
            envelope if envelope.entry == *entry => Ok(envelope),
            _ => bail!(DataLoss, "it describes another segment"),
        }
    }

    fn from_body(body: Bytes) -> Result<Self> {
        let body = stored::Meta::decode(body).map_err(|error| Error::new(Kind::DataLoss, error))?;
        let Some(IndexName::Live(entry)) = IndexName::parse(&body.entry) else { bail!(DataLoss, "it names no entry") };
        let ends = body.block_lengths.iter().scan(0, |end, length| {
            *end += u64::from(*length);
            Some(*end)
        });
        let blocks = Blocks { ends: ends.collect(), checksums: body.block_checksums };
        let count = entry.blocks() as usize;
        if (blocks.ends.len(), blocks.checksums.len(), blocks.bytes()) != (count, count, entry.stored_size)
            || body.block_lengths.iter().any(|length| !(1..=2 * BLOCK_BYTES).contains(&u64::from(*length)))
        {
            bail!(DataLoss, "its blocks do not fit a log of {} bytes", entry.size);
        }
        let epochs = parsed_epochs(&body.epochs)?;
        let history = parsed_epochs(&body.history)?;
        let broker_id = body.broker_id;
        let wrapped_key = body.wrapped_key;
        let contents = body.contents;
        Ok(Self { entry, epochs, history, broker_id, blocks, wrapped_key, contents })
    }

    /// Where some of the segment's blocks lie in the `.log` object.
    pub fn stored_range(&self, blocks: Range<u32>) -> Range<u64> {
        let boundary = |block: u32| block.checked_sub(1).map_or(0, |before| self.blocks.ends[before as usize]);
        boundary(blocks.start)..boundary(blocks.end)
    }

    pub fn stored_length(&self, block: u32) -> usize {
        let range = self.stored_range(block..block + 1);
        (range.end - range.start) as usize
    }

    pub fn stored_checksum(&self, block: u32) -> u32 {
        self.blocks.checksums[block as usize]
    }

    pub fn check_block(&self, block: u32, stored: &[u8]) -> Result<()> {
        if stored.len() != self.stored_length(block) || crc32c(stored) != self.stored_checksum(block) {
            bail!(DataLoss, "corrupt: block {block} fails its checksum");
        }
        Ok(())
    }

    pub fn contents_bytes(&self) -> u64 {
        self.contents.len() as u64
    }

    pub fn is_encrypted(&self) -> bool {
        self.wrapped_key.is_some()
    }

    /// The name of the key that encrypts the segment.
    pub fn key_name(&self) -> Option<&str> {
        self.wrapped_key.as_ref().map(|wrapped| wrapped.key_name.as_str())
    }

    /// The next revision, under the named key. None if it is under that key already, or is not encrypted.
    pub fn rekeyed(&self, keys: &Keyring, name: &str) -> Result<Option<Self>> {
        let Some(old) = &self.wrapped_key else { return Ok(None) };
        let new = keys.wrap(name, &keys.unwrap(old)?)?;
        let entry = Entry { revision: self.entry.revision + 1, ..self.entry };
        Ok((new != *old).then(|| Self { entry, wrapped_key: Some(new), ..self.clone() }))
    }
}

fn stored_epochs(epochs: &Epochs) -> Vec<stored::Epoch> {
    epochs.entries().iter().map(|entry| stored::Epoch { epoch: entry.epoch, start_offset: entry.start }).collect()
}

fn parsed_epochs(epochs: &[stored::Epoch]) -> Result<Epochs> {
    Epochs::new(epochs.iter().map(|entry| EpochStart { epoch: entry.epoch, start: entry.start_offset }))
}
