//! Where a log's bytes come from: an open file, or a stream with a declared size and checksum.

use std::{
    fmt,
    fs::File,
    io::ErrorKind,
    ops::Range,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use bytes::Bytes;
use coldlog_common::{
    error::{Result, bail},
    runtime::blocking,
};
use coldlog_format::{kafka::batch::Header, segment::MAX_SEGMENT_BYTES};
use coldlog_store::Chunks;
use futures::TryStreamExt;

pub struct Source {
    feed: Feed,
    size: u64,
    position: u64,
    first_batch: Option<Header>,
    /// Told how many bytes have been read in all.
    progress: Option<Box<dyn Fn(u64) + Send + Sync>>,
}

enum Feed {
    // The log is `head`, followed by the file from byte `from`.
    File { file: Arc<File>, path: PathBuf, head: Bytes, from: u64 },
    // The lock only makes the source shareable; it is never contended.
    Stream { chunks: parking_lot::Mutex<Chunks<'static>>, spare: Bytes, crc32c: u32 },
}

impl Source {
    /// The first `size` bytes of the file.
    pub fn file(file: File, path: &Path, size: u64) -> Result<Self> {
        Self::spliced(Bytes::new(), file, path, 0..size)
    }

    /// `head`, followed by a range of the file's bytes.
    pub fn spliced(head: Bytes, file: File, path: &Path, range: Range<u64>) -> Result<Self> {
        let size = head.len() as u64 + range.end.saturating_sub(range.start);
        Self::new(Feed::File { file: Arc::new(file), path: path.into(), head, from: range.start }, size)
    }

    pub fn stream(chunks: Chunks<'static>, size: u64, crc32c: u32) -> Result<Self> {
        Self::new(Feed::Stream { chunks: chunks.into(), spare: Bytes::new(), crc32c }, size)
    }

    fn new(feed: Feed, size: u64) -> Result<Self> {
        let source = Self { feed, size, position: 0, first_batch: None, progress: None };
        if size > MAX_SEGMENT_BYTES {
            bail!(Invalid, "{source}: a size of {size} bytes is over the limit of {} GiB", MAX_SEGMENT_BYTES >> 30);
        }
        Ok(source)
    }

    pub fn reporting_to(self, progress: impl Fn(u64) + Send + Sync + 'static) -> Self {
        Self { progress: Some(Box::new(progress)), ..self }
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// The header of the log's first batch, once that has been read.
    pub(super) fn first_batch(&self) -> Option<&Header> {
        self.first_batch.as_ref()
    }

    pub(super) fn remaining(&self) -> u64 {
        self.size - self.position
    }

    /// False for a stream, which cannot be read again.
    pub(super) fn rewind(&mut self) -> bool {
        self.position = 0;
        matches!(self.feed, Feed::File { .. })
    }

    pub(super) async fn fill<B: AsMut<[u8]> + Send + 'static>(&mut self, mut buffer: B) -> Result<B> {
        let position = self.position;
        let size = self.size;
        match &mut self.feed {
            Feed::File { file, head, from, .. } => {
                let rest_of_head = head.get(position as usize..).unwrap_or_default();
                let filled = rest_of_head.len().min(buffer.as_mut().len());
                buffer.as_mut()[..filled].copy_from_slice(&rest_of_head[..filled]);
                let file = file.clone();
                let at = *from + position.saturating_sub(head.len() as u64);
                buffer = blocking(move || match file.read_exact_at(&mut buffer.as_mut()[filled..], at) {
                    Ok(()) => Ok(buffer),
                    Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                        bail!(Invalid, "the file became shorter than its {size} bytes while it was read")
                    }
                    Err(error) => bail!(Unavailable, "{error}"),
                })
                .await?;
            }
            Feed::Stream { chunks, spare, .. } => {
                let mut filled = 0;
                let room = buffer.as_mut();
                while filled < room.len() {
                    if spare.is_empty() {
                        let Some(chunk) = chunks.get_mut().try_next().await? else {
                            bail!(
                                Invalid,
                                "it ended after {} bytes, but its declared size is {size}",
                                position + filled as u64
                            );
                        };
                        *spare = chunk;
                    }
                    let piece = spare.split_to(spare.len().min(room.len() - filled));
                    room[filled..filled + piece.len()].copy_from_slice(&piece);
                    filled += piece.len();
                }
            }
        }
        if position == 0 {
            self.first_batch = Header::parse(buffer.as_mut()).ok();
        }
        self.position += buffer.as_mut().len() as u64;
        if let Some(progress) = &self.progress {
            progress(self.position);
        }
        Ok(buffer)
    }

    /// Once every byte is read, with their checksum.
    pub(super) async fn check_end(&mut self, actual: u32) -> Result<()> {
        let Feed::Stream { chunks, spare, crc32c } = &mut self.feed else { return Ok(()) };
        while spare.is_empty()
            && let Some(chunk) = chunks.get_mut().try_next().await?
        {
            *spare = chunk;
        }
        if !spare.is_empty() {
            bail!(Invalid, "it is longer than its declared size of {} bytes", self.size);
        }
        if actual != *crc32c {
            bail!(Invalid, "its checksum is {actual:08x}, but its declared crc32c is {crc32c:08x}");
        }
        Ok(())
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.feed {
            Feed::File { path, .. } => path.display().fmt(f),
            Feed::Stream { .. } => f.write_str("the streamed log"),
        }
    }
}
