//! Reads a log, validates it, and turns it into the parts in which its `.log` object is uploaded.
//!
//! The last part is released only after the whole log has passed validation, so an invalid log never becomes an object.

use bytes::Bytes;
use coldlog_common::{
    error::{Context, Result, bail},
    runtime::blocking,
};
use coldlog_format::segment::{BLOCK_BYTES, BlockEncoder, BlockTable, LogScanner, ScanResult, filter::FilterBuilder};
use coldlog_store::{Chunks, PART_BYTES, UploadBuffers, split_into_parts};
use futures::{StreamExt, TryStreamExt, stream};

use super::{LogSource, UploadRequest};

/// Reads one log as a stream of parts.
pub struct PartReader<'a> {
    source: &'a mut LogSource,
    upload: &'a UploadRequest,
    buffers: &'a UploadBuffers,
    /// `None` once the source has been read to its end, or has failed.
    pipeline: Option<Box<BlockPipeline>>,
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
    pub scan: ScanResult,
    pub blocks: BlockTable,
    pub encoder: BlockEncoder,
}

/// Validates, compresses and encrypts the log's blocks on a blocking thread.
struct BlockPipeline {
    scanner: LogScanner,
    encoder: BlockEncoder,
    blocks: BlockTable,
}

impl BlockPipeline {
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
        let stored = self.encoder.encode_block(block, precompressed)?;
        self.blocks.push(&stored);
        Ok(stored.into())
    }
}

impl<'a> PartReader<'a> {
    pub fn new(
        source: &'a mut LogSource,
        upload: &'a UploadRequest,
        encoder: BlockEncoder,
        filter: Option<FilterBuilder>,
        buffers: &'a UploadBuffers,
    ) -> Self {
        let scanner = LogScanner::new(upload.key.offsets()).with_filter(filter);
        let pipeline = BlockPipeline { scanner, encoder, blocks: BlockTable::default() };
        Self { source, upload, buffers, pipeline: Some(Box::new(pipeline)), scanned: None }
    }

    /// Returns the stream of parts.
    pub fn stream(&mut self) -> PartStream<'_> {
        let size = self.source.size();
        let buffers = self.buffers;
        let transformed = self.pipeline.as_ref().filter(|pipeline| !pipeline.encoder.is_plain());
        let max_bytes = transformed.map(|pipeline| pipeline.encoder.max_stored_bytes(size));
        let chunks = stream::try_unfold(self, |parts| async move {
            let Some(pipeline) = parts.pipeline.take() else { return Ok(None) };
            let chunk = parts.next(pipeline).await.context(&parts.source)?;
            Ok(Some((chunk, parts)))
        });
        match max_bytes {
            Some(max_bytes) => PartStream { parts: split_into_parts(chunks.boxed(), max_bytes, buffers), max_bytes },
            None => PartStream { parts: chunks.boxed(), max_bytes: size },
        }
    }

    /// Returns the next chunk: a whole part if the log is stored unchanged, and one block otherwise.
    async fn next(&mut self, mut pipeline: Box<BlockPipeline>) -> Result<Bytes> {
        let remaining = self.source.remaining();
        let (chunk, pipeline) = if pipeline.encoder.is_plain() {
            let buffer = self.buffers.acquire(remaining.min(PART_BYTES as u64) as usize).await?;
            let part = Bytes::from_owner(self.source.fill(buffer).await?);
            blocking(move || Ok((pipeline.scan_plain(part)?, pipeline))).await?
        } else if remaining > 0 {
            let block = self.source.fill(vec![0; remaining.min(BLOCK_BYTES) as usize]).await?;
            blocking(move || Ok((pipeline.seal(block)?, pipeline))).await?
        } else {
            (Bytes::new(), pipeline)
        };
        if self.source.remaining() > 0 {
            self.pipeline = Some(pipeline);
            return Ok(chunk);
        }
        let scan = pipeline.scanner.finish()?;
        self.source.check_end(scan.crc32c).await?;
        let actual = scan.end_offset;
        let declared = self.upload.key.end;
        if actual < declared && !self.upload.compacted {
            bail!(
                Invalid,
                "the log stops before offset {actual}, but offsets.end is {declared} and the topic is not compacted"
            );
        }
        self.scanned = Some(ScannedLog { scan, blocks: pipeline.blocks, encoder: pipeline.encoder });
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
pub async fn checksum(source: &mut LogSource, upload: &UploadRequest, buffers: &UploadBuffers) -> Result<u32> {
    let mut parts = PartReader::new(source, upload, BlockEncoder::new(false)?, None, buffers);
    parts.stream().parts.try_for_each(async |_| Ok(())).await?;
    Ok(parts.finish()?.scan.crc32c)
}
