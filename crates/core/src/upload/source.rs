//! The input of an upload: an open file, or a stream with a declared size and checksum.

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

/// The bytes of one log, which are read once from start to end.
pub struct LogSource {
    input: Input,
    size: u64,
    position: u64,
    first_batch: Option<Header>,
    /// Called after each read with the total number of bytes read.
    progress: Option<Box<dyn Fn(u64) + Send + Sync>>,
}

enum Input {
    // The log consists of `head`, followed by the file's bytes from position `from`.
    File { file: Arc<File>, path: PathBuf, head: Bytes, from: u64 },
    // The mutex only makes the source `Sync`, and is never contended. `unread` is the rest of the last chunk.
    Stream { chunks: parking_lot::Mutex<Chunks<'static>>, unread: Bytes, crc32c: u32 },
}

impl LogSource {
    /// Creates a source that reads the first `size` bytes of a file.
    pub fn file(file: File, path: &Path, size: u64) -> Result<Self> {
        Self::spliced(Bytes::new(), file, path, 0..size)
    }

    /// Creates a source that reads `head`, followed by a range of a file's bytes.
    pub fn spliced(head: Bytes, file: File, path: &Path, range: Range<u64>) -> Result<Self> {
        let size = head.len() as u64 + range.end.saturating_sub(range.start);
        Self::new(Input::File { file: Arc::new(file), path: path.into(), head, from: range.start }, size)
    }

    /// Creates a source from a stream, which must have exactly this size and CRC-32C.
    pub fn stream(chunks: Chunks<'static>, size: u64, crc32c: u32) -> Result<Self> {
        Self::new(Input::Stream { chunks: chunks.into(), unread: Bytes::new(), crc32c }, size)
    }

    fn new(input: Input, size: u64) -> Result<Self> {
        let source = Self { input, size, position: 0, first_batch: None, progress: None };
        if size > MAX_SEGMENT_BYTES {
            bail!(Invalid, "{source}: a size of {size} bytes is over the limit of {} GiB", MAX_SEGMENT_BYTES >> 30);
        }
        Ok(source)
    }

    /// Sets a callback that receives the total number of bytes read, after each read.
    pub fn reporting_to(self, progress: impl Fn(u64) + Send + Sync + 'static) -> Self {
        Self { progress: Some(Box::new(progress)), ..self }
    }

    /// Returns the size of the log in bytes.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Returns the header of the log's first batch, once it has been read.
    pub(super) fn first_batch(&self) -> Option<&Header> {
        self.first_batch.as_ref()
    }

    pub(super) fn remaining(&self) -> u64 {
        self.size - self.position
    }

    /// Returns to the start of the log. Returns false for a stream, which cannot be read again.
    pub(super) fn rewind(&mut self) -> bool {
        self.position = 0;
        matches!(self.input, Input::File { .. })
    }

    /// Fills the whole buffer with the log's next bytes.
    pub(super) async fn fill<B: AsMut<[u8]> + Send + 'static>(&mut self, mut buffer: B) -> Result<B> {
        let position = self.position;
        let size = self.size;
        match &mut self.input {
            Input::File { file, head, from, .. } => {
                let rest_of_head = head.get(position as usize..).unwrap_or_default();
                let filled = rest_of_head.len().min(buffer.as_mut().len());
                buffer.as_mut()[..filled].copy_from_slice(&rest_of_head[..filled]);
                let file = file.clone();
                let file_position = *from + position.saturating_sub(head.len() as u64);
                buffer = blocking(move || match file.read_exact_at(&mut buffer.as_mut()[filled..], file_position) {
                    Ok(()) => Ok(buffer),
                    Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                        bail!(Invalid, "the file became shorter than its {size} bytes while it was read")
                    }
                    Err(error) => bail!(Unavailable, "{error}"),
                })
                .await?;
            }
            Input::Stream { chunks, unread, .. } => {
                let mut filled = 0;
                let destination = buffer.as_mut();
                while filled < destination.len() {
                    if unread.is_empty() {
                        let Some(chunk) = chunks.get_mut().try_next().await? else {
                            bail!(
                                Invalid,
                                "the stream ended after {} bytes, but its declared size is {size}",
                                position + filled as u64
                            );
                        };
                        *unread = chunk;
                    }
                    let piece = unread.split_to(unread.len().min(destination.len() - filled));
                    destination[filled..filled + piece.len()].copy_from_slice(&piece);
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

    /// Checks that a stream ends at its declared size and has its declared checksum. Call it after the last byte is
    /// read, with the CRC-32C of all bytes.
    pub(super) async fn check_end(&mut self, actual: u32) -> Result<()> {
        let Input::Stream { chunks, unread, crc32c } = &mut self.input else { return Ok(()) };
        while unread.is_empty()
            && let Some(chunk) = chunks.get_mut().try_next().await?
        {
            *unread = chunk;
        }
        if !unread.is_empty() {
            bail!(Invalid, "the stream is longer than its declared size of {} bytes", self.size);
        }
        if actual != *crc32c {
            bail!(Invalid, "its checksum is {actual:08x}, but its declared crc32c is {crc32c:08x}");
        }
        Ok(())
    }
}

impl fmt::Display for LogSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.input {
            Input::File { path, .. } => path.display().fmt(f),
            Input::Stream { .. } => f.write_str("the streamed log"),
        }
    }
}
