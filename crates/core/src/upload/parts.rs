//! Turns a source into the parts of its `.log` object, checking it on the way. The last bytes are given out only once
//! the whole log has passed, so a bad log never becomes an object.

use bytes::Bytes;
use coldlog_common::{
    error::{Context, Result, bail},
    runtime::blocking,
};
use coldlog_format::segment::{BLOCK_BYTES, Blocks, Scan, Scanner, Sealer};
use coldlog_store::{Chunks, PART_BYTES, Share, cut_into_parts};
use futures::{StreamExt, TryStreamExt, stream};

use super::{Source, Upload};

pub struct Parts<'a> {
    source: &'a mut Source,
    upload: &'a Upload,
    buffers: &'a Share,
    /// Absent once the source is used up, or has failed.
    work: Option<Box<Work>>,
    done: Option<(Scan, Blocks, Sealer)>,
}

struct Work {
    scanner: Scanner,
    sealer: Sealer,
    blocks: Blocks,
}

impl Work {
    fn pass(&mut self, part: Bytes) -> Result<Bytes> {
        for block in part.chunks(BLOCK_BYTES as usize) {
            self.scanner.feed(block)?;
            self.blocks.push(block);
        }
        Ok(part)
    }

    fn seal(&mut self, block: Vec<u8>) -> Result<Bytes> {
        let precompressed = self.scanner.feed(&block)?;
        let stored = self.sealer.seal_block(block, precompressed)?;
        self.blocks.push(&stored);
        Ok(stored.into())
    }
}

impl<'a> Parts<'a> {
    pub fn new(source: &'a mut Source, upload: &'a Upload, sealer: Sealer, buffers: &'a Share) -> Self {
        let work = Work { scanner: Scanner::new(upload.key.offsets()), sealer, blocks: Blocks::default() };
        Self { source, upload, buffers, work: Some(Box::new(work)), done: None }
    }

    /// With a size that the object will not pass.
    pub fn stream(&mut self) -> (Chunks<'_>, u64) {
        let size = self.source.size();
        let buffers = self.buffers;
        let transformed = self.work.as_ref().filter(|work| !work.sealer.is_plain());
        let most = transformed.map(|work| work.sealer.most_stored_bytes(size));
        let chunks = stream::try_unfold(self, |parts| async move {
            let Some(work) = parts.work.take() else { return Ok(None) };
            let chunk = parts.next(work).await.context(&parts.source)?;
            Ok(Some((chunk, parts)))
        });
        match most {
            Some(most) => (cut_into_parts(chunks.boxed(), most, buffers), most),
            None => (chunks.boxed(), size),
        }
    }

    /// A plain log is read straight into a part; any other, a block at a time.
    async fn next(&mut self, mut work: Box<Work>) -> Result<Bytes> {
        let remaining = self.source.remaining();
        let (chunk, work) = if work.sealer.is_plain() {
            let buffer = self.buffers.take(remaining.min(PART_BYTES as u64) as usize).await?;
            let part = Bytes::from_owner(self.source.fill(buffer).await?);
            blocking(move || Ok((work.pass(part)?, work))).await?
        } else if remaining > 0 {
            let block = self.source.fill(vec![0; remaining.min(BLOCK_BYTES) as usize]).await?;
            blocking(move || Ok((work.seal(block)?, work))).await?
        } else {
            (Bytes::new(), work)
        };
        if self.source.remaining() > 0 {
            self.work = Some(work);
            return Ok(chunk);
        }
        let scan = work.scanner.finish()?;
        self.source.check_end(scan.crc32c).await?;
        let actual = scan.end_offset;
        let declared = self.upload.key.end;
        if actual < declared && !self.upload.compacted {
            bail!(Invalid, "it stops before offset {actual}, but offsets.end is {declared} and it is not compacted");
        }
        self.done = Some((scan, work.blocks, work.sealer));
        Ok(chunk)
    }

    pub fn finish(self) -> Result<(Scan, Blocks, Sealer)> {
        match self.done {
            Some(done) => Ok(done),
            None => bail!(Unavailable, "the store stopped reading before the end of {}", self.source),
        }
    }
}

/// Checks a source as an upload would, and gives its CRC-32C.
pub async fn checksum(source: &mut Source, upload: &Upload, buffers: &Share) -> Result<u32> {
    let mut parts = Parts::new(source, upload, Sealer::new(false)?, buffers);
    parts.stream().0.try_for_each(async |_| Ok(())).await?;
    Ok(parts.finish()?.0.crc32c)
}
