//! Reads a log, validates it, and turns it into the parts of its `.log` object.
//!
//! The last part is released only after the whole log has passed validation, so an invalid log never becomes an object.

use bytes::Bytes;
use coldlog_common::{
    error::{Context, Result, bail},
    runtime::blocking,
};
use coldlog_format::segment::{BLOCK_BYTES, Blocks, Scan, Scanner, Sealer};
use coldlog_store::{Chunks, PART_BYTES, Share, cut_into_parts};
use futures::{StreamExt, TryStreamExt, stream};

use super::{Source, Upload};

/// Reads one log as a stream of parts.
pub struct PartReader<'a> {
    source: &'a mut Source,
    upload: &'a Upload,
    buffers: &'a Share,
    /// `None` once the source has been read to its end, or has failed.
    encoder: Option<Box<BlockEncoder>>,
    /// Set once the whole log has passed validation.
    scanned: Option<ScannedLog>,
}

/// The parts of a `.log` object.
pub struct PartStream<'a> {
    pub parts: Chunks<'a>,
    /// An upper bound on the object's size.
    pub max_bytes: u64,
}

/// The results of reading a whole log, from which its `.meta` is built.
pub struct ScannedLog {
    pub scan: Scan,
    pub blocks: Blocks,
    pub sealer: Sealer,
}

/// Validates, compresses and encrypts the log's blocks on a blocking thread.
struct BlockEncoder {
    scanner: Scanner,
    sealer: Sealer,
    blocks: Blocks,
}

impl BlockEncoder {
    /// Validates a part that is stored unchanged.
    fn scan_plain(&mut self, part: Bytes) -> Result<Bytes> {
        for block in part.chunks(BLOCK_BYTES as usize) {
            self.scanner.feed(block)?;
            self.blocks.push(block);
        }
        Ok(part)
    }

    /// Validates a block, and returns it compressed and encrypted as the policy requires.
    fn seal(&mut self, block: Vec<u8>) -> Result<Bytes> {
        let precompressed = self.scanner.feed(&block)?;
        let stored = self.sealer.seal_block(block, precompressed)?;
        self.blocks.push(&stored);
        Ok(stored.into())
    }
}

impl<'a> PartReader<'a> {
    pub fn new(source: &'a mut Source, upload: &'a Upload, sealer: Sealer, buffers: &'a Share) -> Self {
        let encoder = BlockEncoder { scanner: Scanner::new(upload.key.offsets()), sealer, blocks: Blocks::default() };
        Self { source, upload, buffers, encoder: Some(Box::new(encoder)), scanned: None }
    }

    /// Returns the stream of parts.
    pub fn stream(&mut self) -> PartStream<'_> {
        let size = self.source.size();
        let buffers = self.buffers;
        let transformed = self.encoder.as_ref().filter(|encoder| !encoder.sealer.is_plain());
        let max_bytes = transformed.map(|encoder| encoder.sealer.most_stored_bytes(size));
        let chunks = stream::try_unfold(self, |parts| async move {
            let Some(encoder) = parts.encoder.take() else { return Ok(None) };
            let chunk = parts.next(encoder).await.context(&parts.source)?;
            Ok(Some((chunk, parts)))
        });
        match max_bytes {
            Some(max_bytes) => PartStream { parts: cut_into_parts(chunks.boxed(), max_bytes, buffers), max_bytes },
            None => PartStream { parts: chunks.boxed(), max_bytes: size },
        }
    }

    /// Returns the next chunk: a whole part if the log is stored unchanged, and one block otherwise.
    async fn next(&mut self, mut encoder: Box<BlockEncoder>) -> Result<Bytes> {
        let remaining = self.source.remaining();
        let (chunk, encoder) = if encoder.sealer.is_plain() {
            let buffer = self.buffers.take(remaining.min(PART_BYTES as u64) as usize).await?;
            let part = Bytes::from_owner(self.source.fill(buffer).await?);
            blocking(move || Ok((encoder.scan_plain(part)?, encoder))).await?
        } else if remaining > 0 {
            let block = self.source.fill(vec![0; remaining.min(BLOCK_BYTES) as usize]).await?;
            blocking(move || Ok((encoder.seal(block)?, encoder))).await?
        } else {
            (Bytes::new(), encoder)
        };
        if self.source.remaining() > 0 {
            self.encoder = Some(encoder);
            return Ok(chunk);
        }
        let scan = encoder.scanner.finish()?;
        self.source.check_end(scan.crc32c).await?;
        let actual = scan.end_offset;
        let declared = self.upload.key.end;
        if actual < declared && !self.upload.compacted {
            bail!(
                Invalid,
                "the log stops before offset {actual}, but offsets.end is {declared} and the topic is not compacted"
            );
        }
        self.scanned = Some(ScannedLog { scan, blocks: encoder.blocks, sealer: encoder.sealer });
        Ok(chunk)
    }

    /// Returns the results of the scan, or fails if the stream was not read to its end.
    pub fn finish(self) -> Result<ScannedLog> {
        match self.scanned {
            Some(scanned) => Ok(scanned),
            None => bail!(Unavailable, "the store stopped reading before the end of {}", self.source),
        }
    }
}

/// Validates a log as an upload would, and returns its CRC-32C.
pub async fn checksum(source: &mut Source, upload: &Upload, buffers: &Share) -> Result<u32> {
    let mut parts = PartReader::new(source, upload, Sealer::new(false)?, buffers);
    parts.stream().parts.try_for_each(async |_| Ok(())).await?;
    Ok(parts.finish()?.scan.crc32c)
}
