//! Decodes Kafka messages from untrusted bytes, and encodes and sends replies.

use std::{fmt::Display, io::IoSlice, ops::Range};

use bytes::{Buf, BufMut, Bytes, BytesMut, TryGetError};
use coldlog_common::{
    error::{Error, Kind, Result, bail},
    memory_budget::Reservation,
};
use kafka_protocol::{
    messages::ResponseHeader,
    protocol::{Decodable, Encodable, buf::ByteBuf},
};
use tokio::io::{AsyncWrite, AsyncWriteExt};

/// The maximum number of fields in a request. It counts 16-bit and 32-bit integers, and each byte of a varint. This
/// bounds the request's memory, since a decoded element is up to fifty times its encoded size. The limit is enough to
/// fetch 40,000 partitions at once.
pub const MAX_FIELDS: usize = 250_000;
/// The most bytes in a 32-bit varint.
const MAX_VARINT_BYTES: usize = 5;
/// Linux's limit for one vectored write.
const MAX_SLICES_PER_WRITE: usize = 1024;

/// A buffer that clamps each 32-bit integer that is read from it to the number of remaining bytes plus 1. A valid array
/// length is never that large, so only invalid lengths change.
///
/// The decoder allocates as many elements as an array's length declares, and a length of two billion would abort the
/// process. Each message is therefore decoded from this buffer first, as a dry run. The dry run fails on an invalid
/// length without a large allocation.
///
/// The lengths of flexible versions are varints, which the decoder reads byte by byte. The buffer fails at the first
/// byte of one that is too large.
struct ClampingBuf {
    bytes: Bytes,
    fields: usize,
}

impl ClampingBuf {
    fn count_field(&mut self) -> Result<(), TryGetError> {
        self.fields += 1;
        if self.fields > MAX_FIELDS {
            Err(TryGetError { requested: self.fields, available: MAX_FIELDS })
        } else {
            Ok(())
        }
    }
}

impl Buf for ClampingBuf {
    fn remaining(&self) -> usize {
        self.bytes.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes
    }

    fn advance(&mut self, count: usize) {
        self.bytes.advance(count);
    }

    fn try_get_u8(&mut self) -> Result<u8, TryGetError> {
        self.count_field()?;
        let varint_bytes = self.bytes.iter().take(MAX_VARINT_BYTES - 1).take_while(|byte| **byte >= 0x80).count() + 1;
        let groups = self.bytes.iter().take(varint_bytes).rev();
        let requested = groups.fold(0, |value, byte| value << 7 | usize::from(byte & 0x7f));
        if varint_bytes > 1 && requested > self.bytes.len() {
            return Err(TryGetError { requested, available: self.bytes.len() });
        }
        self.bytes.try_get_u8()
    }

    fn try_get_i16(&mut self) -> Result<i16, TryGetError> {
        self.count_field()?;
        self.bytes.try_get_i16()
    }

    fn try_get_i32(&mut self) -> Result<i32, TryGetError> {
        self.count_field()?;
        Ok(self.bytes.try_get_i32()?.min(self.bytes.len() as i32 + 1))
    }
}

impl ByteBuf for ClampingBuf {
    fn peek_bytes(&mut self, range: Range<usize>) -> Bytes {
        self.bytes.slice(range)
    }

    fn get_bytes(&mut self, size: usize) -> Bytes {
        self.bytes.split_to(size)
    }
}

/// Decodes a message, without allocating for elements that the bytes do not contain.
pub fn decode<T: Decodable>(bytes: &mut Bytes, version: i16) -> Result<T> {
    let mut dry_run = ClampingBuf { bytes: bytes.clone(), fields: 0 };
    let decoded = T::decode(&mut dry_run, version).map(drop).and_then(|()| T::decode(bytes, version));
    if dry_run.fields > MAX_FIELDS {
        bail!(Invalid, "a request has over {MAX_FIELDS} fields");
    }
    decoded.map_err(|error| Error::new(Kind::Invalid, format!("a request is malformed: {}", error.to_string().trim())))
}

/// A response frame, kept in chunks so that batches go from the cache to the socket without being copied.
#[derive(Default)]
pub struct Reply {
    chunks: Vec<Bytes>,
    /// The encoded bytes that follow the chunks.
    tail: BytesMut,
    version: i16,
    /// The memory that the batches hold until the reply is sent.
    pub reservation: Option<Reservation>,
}

impl Reply {
    /// Starts a reply with its header.
    pub fn new(correlation_id: i32, header_version: i16, version: i16) -> Result<Self> {
        let mut reply = Self { version, ..Self::default() };
        ResponseHeader::default()
            .with_correlation_id(correlation_id)
            .encode(&mut reply.tail, header_version)
            .map_err(encoding_error)?;
        Ok(reply)
    }

    /// Creates a frame with no Kafka header, for SASL after version 0 of the handshake.
    pub fn raw(bytes: Bytes) -> Self {
        Self { chunks: vec![bytes], ..Self::default() }
    }

    /// Appends a message.
    pub fn with(mut self, body: &impl Encodable) -> Result<Self> {
        body.encode(&mut self.tail, self.version).map_err(encoding_error)?;
        Ok(self)
    }

    /// Appends a message whose last field is an empty array or empty bytes, and sets that field's length to `length`.
    /// The caller then appends the field's contents.
    pub fn with_open_field(self, part: &impl Encodable, length: usize) -> Result<Self> {
        let mut reply = self.with(part)?;
        reply.tail.truncate(reply.tail.len() - 4);
        reply.tail.put_i32(length as i32);
        Ok(reply)
    }

    /// Appends bytes without copying them.
    pub fn append(&mut self, chunks: impl IntoIterator<Item = Bytes>) {
        self.chunks.push(self.tail.split().freeze());
        self.chunks.extend(chunks);
    }

    /// Returns the size of a reply that has no record batches.
    pub fn encoded_bytes(&self) -> usize {
        self.tail.len()
    }

    /// Writes the frame to the socket. `write_timeout` is called again for each write. If its future completes before
    /// the write does, this function fails with that future's error.
    pub async fn send<F: Future<Output = Error>>(
        self,
        socket: &mut (impl AsyncWrite + Unpin),
        write_timeout: impl Fn() -> F,
    ) -> Result<()> {
        let chunks = || self.chunks.iter().map(|chunk| &chunk[..]).chain([&self.tail[..]]);
        let size = (chunks().map(<[u8]>::len).sum::<usize>() as u32).to_be_bytes();
        let mut slices: Vec<_> =
            [&size[..]].into_iter().chain(chunks()).filter(|chunk| !chunk.is_empty()).map(IoSlice::new).collect();
        let mut rest = &mut slices[..];
        while !rest.is_empty() {
            let written = tokio::select! {
                biased;
                written = socket.write_vectored(&rest[..rest.len().min(MAX_SLICES_PER_WRITE)]) => written?,
                error = write_timeout() => return Err(error),
            };
            if written == 0 {
                bail!(Unavailable, "the connection was closed during a write");
            }
            IoSlice::advance_slices(&mut rest, written);
        }
        tokio::select! {
            biased;
            flushed = socket.flush() => Ok(flushed?),
            error = write_timeout() => Err(error),
        }
    }
}

fn encoding_error(error: impl Display) -> Error {
    Error::new(Kind::Invalid, format!("cannot encode the reply: {error}"))
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::MetadataRequest;

    use super::*;

    #[test]
    fn an_array_with_a_false_or_excessive_length_is_rejected() {
        let names = |claimed: i32, count: usize| {
            let mut bytes = Bytes::from([&claimed.to_be_bytes()[..], &[0, 1, b'a'].repeat(count)].concat());
            decode::<MetadataRequest>(&mut bytes, 1).map(|request| request.topics.unwrap().len())
        };
        assert_eq!(names(1000, 1000).unwrap(), 1000);
        assert!(names(i32::MAX, 1000).unwrap_err().to_string().contains("malformed"));
        assert!(names(MAX_FIELDS as i32, MAX_FIELDS).unwrap_err().to_string().contains("fields"));
    }

    #[test]
    fn a_compact_array_with_a_false_or_excessive_length_is_rejected() {
        let names = |claimed: &[u8], count: usize| {
            let mut bytes = Bytes::from([claimed, &[2, b'a', 0].repeat(count), &[0; 4]].concat());
            decode::<MetadataRequest>(&mut bytes, 9).map(|request| request.topics.unwrap().len())
        };
        assert_eq!(names(&[0xe9, 0x07], 1000).unwrap(), 1000);
        for claimed in [&[0xff, 0xff, 0xff, 0xff, 0x0f][..], &[0xff; 5]] {
            assert!(names(claimed, 1000).unwrap_err().to_string().contains("malformed"));
        }
        assert!(names(&[0x81, 0x80, 0x08], 1 << 17).unwrap_err().to_string().contains("fields"));
    }
}
