//! Compresses and encrypts the blocks of a `.log` object. Each block is encoded separately, so any range can be read.

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use bytes::Bytes;
use coldlog_common::error::{Error, Kind, Result, bail};

use super::{
    BLOCK_BYTES, BlockBuffer, SegmentKey,
    keys::{Keyring, SecretKey, library_failed},
    proto::WrappedKey,
};
use crate::kafka::PartitionId;

const TAG_BYTES: usize = 16;
/// The level is low because the sidecar shares its cores with a broker, and higher levels gain little on records.
const ZSTD_LEVEL: i32 = 1;

/// A unit of a segment that is encrypted separately. A data key encrypts each unit only once, so the unit's identity
/// can serve as the nonce.
#[derive(Clone, Copy)]
pub(super) enum EncryptedPart {
    Block(u32),
    /// The contents of the `.meta` object.
    Contents,
}

/// Encrypts and decrypts the parts of one segment or filter with its data key.
#[derive(Debug)]
pub(super) struct Cipher {
    key: LessSafeKey,
    /// The associated data, which identifies the segment or the filter.
    segment: String,
}

impl Cipher {
    pub fn new(data_key: &SecretKey, partition: &PartitionId, key: &SegmentKey, size: u64) -> Result<Self> {
        let segment =
            format!("{}/{}/{}/{}/{size}", partition.topic, partition.topic_id.hex(), partition.number, key.prefix());
        Self::with_associated_data(data_key, segment)
    }

    pub fn with_associated_data(data_key: &SecretKey, segment: String) -> Result<Self> {
        Ok(Self {
            key: LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &data_key.0[..]).map_err(library_failed)?),
            segment,
        })
    }

    fn nonce(part: EncryptedPart) -> Nonce {
        let mut nonce = [0; 12];
        match part {
            EncryptedPart::Block(block) => nonce[8..].copy_from_slice(&block.to_be_bytes()),
            EncryptedPart::Contents => nonce[0] = 1,
        }
        Nonce::assume_unique_for_key(nonce)
    }

    pub fn encrypt(&self, part: EncryptedPart, mut bytes: Vec<u8>) -> Result<Vec<u8>> {
        bytes.reserve_exact(TAG_BYTES);
        self.key
            .seal_in_place_append_tag(Self::nonce(part), Aad::from(&self.segment), &mut bytes)
            .map_err(library_failed)?;
        Ok(bytes)
    }

    pub fn decrypt(&self, part: EncryptedPart, ciphertext: &[u8]) -> Result<Bytes> {
        let failure = || {
            Error::new(
                Kind::DataLoss,
                "the data does not decrypt: it was altered, or belongs to another segment or position",
            )
        };
        let (encrypted, tag) = ciphertext.split_last_chunk::<TAG_BYTES>().ok_or_else(failure)?;
        let mut plain = BlockBuffer::new(encrypted.len());
        let result =
            self.key.open_separate_gather(Self::nonce(part), Aad::from(&self.segment), encrypted, tag, plain.as_mut());
        result.map(|()| plain.freeze()).map_err(|_| failure())
    }
}

/// Compresses and encrypts one upload attempt. It must not be used for a second attempt, which would repeat its nonces.
pub struct BlockEncoder {
    compressor: Option<zstd::bulk::Compressor<'static>>,
    encryption: Option<Encryption>,
    next_block: u32,
}

struct Encryption {
    cipher: Cipher,
    wrapped_key: WrappedKey,
}

impl BlockEncoder {
    /// Creates an encoder that compresses if `zstd` is true, and does not encrypt.
    pub fn new(zstd: bool) -> Result<Self> {
        let compressor = zstd.then(|| zstd::bulk::Compressor::new(ZSTD_LEVEL)).transpose()?;
        Ok(Self { compressor, encryption: None, next_block: 0 })
    }

    /// Adds encryption with a new random data key, which the named key wraps.
    pub fn with_encryption(
        self,
        keys: &Keyring,
        name: &str,
        partition: &PartitionId,
        key: &SegmentKey,
        size: u64,
    ) -> Result<Self> {
        let data_key = SecretKey::random()?;
        let cipher = Cipher::new(&data_key, partition, key, size)?;
        let wrapped_key = keys.wrap(name, &data_key)?;
        Ok(Self { encryption: Some(Encryption { cipher, wrapped_key }), ..self })
    }

    /// Returns true if blocks are stored unchanged, so that the caller need not encode them.
    pub fn is_plain(&self) -> bool {
        self.compressor.is_none() && self.encryption.is_none()
    }

    /// Returns the largest possible size of the `.log` object for a file of `size` bytes.
    pub fn max_stored_bytes(&self, size: u64) -> u64 {
        size + self.encryption.as_ref().map_or(0, |_| size.div_ceil(BLOCK_BYTES) * TAG_BYTES as u64)
    }

    /// Compresses and encrypts the next block, as far as each is enabled.
    ///
    /// `precompressed` is the number of the block's bytes that are in batches that a producer already compressed. If
    /// those bytes are over three quarters of the block, the block is not compressed again.
    pub fn encode_block(&mut self, mut block: Vec<u8>, precompressed: usize) -> Result<Vec<u8>> {
        if let Some(compressor) = self.compressor.as_mut().filter(|_| precompressed <= block.len() / 4 * 3) {
            let compressed = compressor.compress(&block)?;
            // No flag marks a compressed block. `decode_block` recognizes one by its being shorter than the original,
            // so a result that is not shorter must be discarded.
            if compressed.len() < block.len() {
                block = compressed;
            }
        }
        self.next_block += 1;
        match &self.encryption {
            Some(Encryption { cipher, .. }) => cipher.encrypt(EncryptedPart::Block(self.next_block - 1), block),
            None => Ok(block),
        }
    }

    /// Encrypts the contents of the `.meta` if encryption is on, and returns them with the wrapped data key.
    pub(super) fn encode_contents(self, contents: Vec<u8>) -> Result<(Vec<u8>, Option<WrappedKey>)> {
        match self.encryption {
            Some(Encryption { cipher, wrapped_key }) => {
                Ok((cipher.encrypt(EncryptedPart::Contents, contents)?, Some(wrapped_key)))
            }
            None => Ok((contents, None)),
        }
    }
}

/// Decrypts and decompresses a block whose original length is `size`.
pub(super) fn decode_block(cipher: Option<&Cipher>, block: u32, mut stored: Bytes, size: usize) -> Result<Bytes> {
    if let Some(cipher) = cipher {
        stored = cipher.decrypt(EncryptedPart::Block(block), &stored)?;
    }
    if stored.len() < size {
        let mut plain = BlockBuffer::new(size);
        let length = zstd::bulk::decompress_to_buffer(&stored, plain.as_mut());
        stored = plain.freeze().slice(..length.map_err(|error| Error::new(Kind::DataLoss, error))?);
    }
    if stored.len() != size {
        bail!(DataLoss, "the block has {} bytes, and should have {size}", stored.len());
    }
    Ok(stored)
}
