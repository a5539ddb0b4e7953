//! Cuts a source into parts, checking it on the way. The last part is given out only once the whole log has passed,
//! so a bad log never becomes an object.

use bytes::Bytes;
use futures::{StreamExt, stream};

use super::{Source, Upload, buffers::Share};
use crate::{
    ambient::blocking,
    error::{About, Result, bail},
    kafka::batch::crc32c,
    segment::{BLOCK_BYTES, Scan, Scanner},
    store::{Chunks, PART_BYTES},
};

pub struct Parts<'a> {
    source: &'a mut Source,
    upload: &'a Upload,
    buffers: &'a Share,
    /// Absent once the source is used up, or has failed.
    scanner: Option<Box<Scanner>>,
    scan: Option<Scan>,
    /// The length and checksum of each.
    blocks: Vec<(u32, u32)>,
}

impl<'a> Parts<'a> {
    pub fn new(source: &'a mut Source, upload: &'a Upload, buffers: &'a Share) -> Self {
        let scanner = Some(Box::new(Scanner::new(upload.key.offsets())));
        Self { source, upload, buffers, scanner, scan: None, blocks: Vec::new() }
    }

    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        let Some(scanner) = self.scanner.take() else { return Ok(None) };
        self.next_with(scanner).await.about(&self.source).map(Some)
    }

    async fn next_with(&mut self, mut scanner: Box<Scanner>) -> Result<Bytes> {
        let buffer = self.buffers.take(self.source.remaining().min(PART_BYTES as u64) as usize).await?;
        let part = Bytes::from_owner(self.source.fill(buffer).await?);
        let (scanner, part, blocks) = blocking(move || {
            let check = |block: &[u8]| scanner.feed(block).map(|()| (block.len() as u32, crc32c(block)));
            let blocks = part.chunks(BLOCK_BYTES as usize).map(check).collect::<Result<Vec<_>>>()?;
            Ok((scanner, part, blocks))
        })
        .await?;
        self.blocks.extend(blocks);
        if self.source.remaining() > 0 {
            self.scanner = Some(scanner);
        } else {
            let scan = scanner.finish()?;
            self.source.check_end(scan.crc32c).await?;
            let (actual, declared) = (scan.end_offset, self.upload.key.end);
            if actual < declared && !self.upload.compacted {
                bail!(
                    Invalid,
                    "it stops before offset {actual}, but offsets.end is {declared} and it is not compacted"
                );
            }
            self.scan = Some(scan);
        }
        Ok(part)
    }

    pub fn stream(&mut self) -> Chunks<'_> {
        stream::try_unfold(self, |parts| async move { Ok(parts.next().await?.map(|part| (part, parts))) }).boxed()
    }

    pub fn finish(self) -> Result<(Scan, Vec<(u32, u32)>)> {
        match self.scan {
            Some(scan) => Ok((scan, self.blocks)),
            None => bail!(Unavailable, "the store stopped reading before the end of {}", self.source),
        }
    }
}

/// Checks a source as an upload would, and gives its CRC-32C.
pub async fn checksum(source: &mut Source, upload: &Upload, buffers: &Share) -> Result<u32> {
    let mut parts = Parts::new(source, upload, buffers);
    while parts.next().await?.is_some() {}
    Ok(parts.finish()?.0.crc32c)
}
