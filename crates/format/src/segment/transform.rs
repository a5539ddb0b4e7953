//! Compression and encryption of a segment's blocks, each on its own.

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use bytes::Bytes;
use coldlog_common::error::{Error, Kind, Result, bail};

use super::{
    BLOCK_BYTES, BlockBuffer, SegmentKey,
    keys::{Keyring, SecretKey, library_failed},
    stored::WrappedKey,
};
use crate::kafka::PartitionId;

const TAG_BYTES: usize = 16;
/// The sidecar shares its cores with a broker, and higher levels gain little on records.
const ZSTD_LEVEL: i32 = 1;

/// Each is encrypted once under a data key, so its number can be the nonce.
#[derive(Clone, Copy)]
pub(super) enum Piece {
    Block(u32),
    Contents,
}

/// One segment's data key, tied to that segment.
#[derive(Debug)]
pub(super) struct Cipher {
    key: LessSafeKey,
    segment: String,
}

impl Cipher {
    pub fn new(data_key: &SecretKey, partition: &PartitionId, key: &SegmentKey, size: u64) -> Result<Self> {
        let segment =
            format!("{}/{}/{}/{}/{size}", partition.topic, partition.topic_id.hex(), partition.number, key.prefix());
        Ok(Self {
            key: LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &data_key.0[..]).map_err(library_failed)?),
            segment,
        })
    }

    fn nonce(piece: Piece) -> Nonce {
        let mut nonce = [0; 12];
        match piece {
            Piece::Block(block) => nonce[8..].copy_from_slice(&block.to_be_bytes()),
            Piece::Contents => nonce[0] = 1,
        }
        Nonce::assume_unique_for_key(nonce)
    }

    fn seal(&self, piece: Piece, mut bytes: Vec<u8>) -> Result<Vec<u8>> {
        bytes.reserve_exact(TAG_BYTES);
        self.key
            .seal_in_place_append_tag(Self::nonce(piece), Aad::from(&self.segment), &mut bytes)
            .map_err(library_failed)?;
        Ok(bytes)
    }

    pub fn open(&self, piece: Piece, sealed: &[u8]) -> Result<Bytes> {
        let forged = || Error::new(Kind::DataLoss, "it does not decrypt: it was altered, or belongs elsewhere");
        let (encrypted, tag) = sealed.split_last_chunk::<TAG_BYTES>().ok_or_else(forged)?;
        let mut plain = BlockBuffer::new(encrypted.len());
        let opened =
            self.key.open_separate_gather(Self::nonce(piece), Aad::from(&self.segment), encrypted, tag, plain.as_mut());
        opened.map(|()| plain.freeze()).map_err(|_| forged())
    }
}

/// Writes one attempt at a segment. It must not be used for a second: that would repeat its nonces.
pub struct Sealer {
    compressor: Option<zstd::bulk::Compressor<'static>>,
    encryption: Option<(Cipher, WrappedKey)>,
    next_block: u32,
}

impl Sealer {
    pub fn new(zstd: bool) -> Result<Self> {
        let compressor = zstd.then(|| zstd::bulk::Compressor::new(ZSTD_LEVEL)).transpose()?;
        Ok(Self { compressor, encryption: None, next_block: 0 })
    }

    /// With a new data key, wrapped by the named one.
    pub fn encrypting(
        self,
        keys: &Keyring,
        name: &str,
        partition: &PartitionId,
        key: &SegmentKey,
        size: u64,
    ) -> Result<Self> {
        let data_key = SecretKey::random()?;
        Ok(Self {
            encryption: Some((Cipher::new(&data_key, partition, key, size)?, keys.wrap(name, &data_key)?)),
            ..self
        })
    }

    /// Whether blocks are stored as they are, with no need for `seal_block`.
    pub fn is_plain(&self) -> bool {
        self.compressor.is_none() && self.encryption.is_none()
    }

    pub fn most_stored_bytes(&self, size: u64) -> u64 {
        size + self.encryption.as_ref().map_or(0, |_| size.div_ceil(BLOCK_BYTES) * TAG_BYTES as u64)
    }

    /// Takes the blocks in order. `precompressed` of the block's bytes lie in batches that their producer compressed.
    pub fn seal_block(&mut self, mut block: Vec<u8>, precompressed: usize) -> Result<Vec<u8>> {
        if let Some(compressor) = self.compressor.as_mut().filter(|_| precompressed <= block.len() / 4 * 3) {
            let compressed = compressor.compress(&block)?;
            // Being shorter than the block is what marks it as compressed.
            if compressed.len() < block.len() {
                block = compressed;
            }
        }
        self.next_block += 1;
        match &self.encryption {
            Some((cipher, _)) => cipher.seal(Piece::Block(self.next_block - 1), block),
            None => Ok(block),
        }
    }

    pub(super) fn seal_contents(self, contents: Vec<u8>) -> Result<(Vec<u8>, Option<WrappedKey>)> {
        match self.encryption {
            Some((cipher, wrapped)) => Ok((cipher.seal(Piece::Contents, contents)?, Some(wrapped))),
            None => Ok((contents, None)),
        }
    }
}

/// Undoes `seal_block` for a block of `size` bytes.
pub(super) fn open_block(cipher: Option<&Cipher>, block: u32, mut stored: Bytes, size: usize) -> Result<Bytes> {
    if let Some(cipher) = cipher {
        stored = cipher.open(Piece::Block(block), &stored)?;
    }
    if stored.len() < size {
        let mut plain = BlockBuffer::new(size);
        let length = zstd::bulk::decompress_to_buffer(&stored, plain.as_mut());
        stored = plain.freeze().slice(..length.map_err(|error| Error::new(Kind::DataLoss, error))?);
    }
    if stored.len() != size {
        bail!(DataLoss, "it has {} bytes, and should have {size}", stored.len());
    }
    Ok(stored)
}
