//! Requests out of frames, and replies into them.

use std::{fmt::Display, io::IoSlice, ops::Range};

use bytes::{Buf, BufMut, Bytes, BytesMut, TryGetError};
use coldlog_common::error::{Error, Kind, Result, bail};
use kafka_protocol::{
    messages::ResponseHeader,
    protocol::{Decodable, Encodable, buf::ByteBuf},
};
use tokio::io::{AsyncWrite, AsyncWriteExt};

use super::room::Space;

/// A decoded element is up to fifty times its encoded size. This is enough to fetch 40,000 partitions at once.
const MAX_FIELDS: usize = 250_000;
/// Linux takes no more in one call.
const SLICES_A_WRITE: usize = 1024;

/// The decoder reserves memory for as many elements as an array claims, and two billion would abort the process. So a
/// message is first decoded with each 32-bit number cut down to the bytes that are left, which changes no true length.
/// That does not cover the arrays of flexible versions, and so none with an array is spoken.
struct Trial {
    bytes: Bytes,
    fields: usize,
}

impl Trial {
    fn count_field(&mut self) -> Result<(), TryGetError> {
        self.fields += 1;
        if self.fields > MAX_FIELDS {
            Err(TryGetError { requested: self.fields, available: MAX_FIELDS })
        } else {
            Ok(())
        }
    }
}

impl Buf for Trial {
    fn remaining(&self) -> usize {
        self.bytes.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes
    }

    fn advance(&mut self, count: usize) {
        self.bytes.advance(count);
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

impl ByteBuf for Trial {
    fn peek_bytes(&mut self, range: Range<usize>) -> Bytes {
        self.bytes.slice(range)
    }

    fn get_bytes(&mut self, size: usize) -> Bytes {
        self.bytes.split_to(size)
    }
}

pub fn decode<T: Decodable>(bytes: &mut Bytes, version: i16) -> Result<T> {
    let mut trial = Trial { bytes: bytes.clone(), fields: 0 };
    let decoded = T::decode(&mut trial, version).map(drop).and_then(|()| T::decode(bytes, version));
    if trial.fields > MAX_FIELDS {
        bail!(Invalid, "a request has over {MAX_FIELDS} fields");
    }
    decoded.map_err(|error| Error::new(Kind::Invalid, format!("a request is malformed: {}", error.to_string().trim())))
}

/// A frame in pieces, so that batches go from the cache to the socket with no copy.
#[derive(Default)]
pub struct Reply {
    pieces: Vec<Bytes>,
    open: BytesMut,
    version: i16,
    pub space: Option<Space>,
}

impl Reply {
    /// No version that is spoken has a flexible header in its reply.
    pub fn to(correlation_id: i32, version: i16) -> Result<Self> {
        let mut reply = Self { version, ..Self::default() };
        ResponseHeader::default()
            .with_correlation_id(correlation_id)
            .encode(&mut reply.open, 0)
            .map_err(unencodable)?;
        Ok(reply)
    }

    pub fn bare(bytes: Bytes) -> Self {
        Self { pieces: vec![bytes], ..Self::default() }
    }

    pub fn with(mut self, body: &impl Encodable) -> Result<Self> {
        body.encode(&mut self.open, self.version).map_err(unencodable)?;
        Ok(self)
    }

    /// For a part whose last field is an array or bytes, given as empty. That field's `length` is added after it.
    pub fn begin(self, part: &impl Encodable, length: usize) -> Result<Self> {
        let mut reply = self.with(part)?;
        reply.open.truncate(reply.open.len() - 4);
        reply.open.put_i32(length as i32);
        Ok(reply)
    }

    pub fn append(&mut self, pieces: impl IntoIterator<Item = Bytes>) {
        self.pieces.push(self.open.split().freeze());
        self.pieces.extend(pieces);
    }

    /// `stalled` is begun anew after each write, and ends the attempt if it comes first.
    pub async fn send<F: Future<Output = Error>>(
        self,
        to: &mut (impl AsyncWrite + Unpin),
        stalled: impl Fn() -> F,
    ) -> Result<()> {
        let pieces = || self.pieces.iter().map(|piece| &piece[..]).chain([&self.open[..]]);
        let size = (pieces().map(<[u8]>::len).sum::<usize>() as u32).to_be_bytes();
        let mut slices: Vec<_> =
            [&size[..]].into_iter().chain(pieces()).filter(|piece| !piece.is_empty()).map(IoSlice::new).collect();
        let mut rest = &mut slices[..];
        while !rest.is_empty() {
            let written = tokio::select! {
                biased;
                written = to.write_vectored(&rest[..rest.len().min(SLICES_A_WRITE)]) => written?,
                error = stalled() => return Err(error),
            };
            if written == 0 {
                bail!(Unavailable, "the connection takes no more");
            }
            IoSlice::advance_slices(&mut rest, written);
        }
        tokio::select! {
            biased;
            flushed = to.flush() => Ok(flushed?),
            error = stalled() => Err(error),
        }
    }
}

fn unencodable(error: impl Display) -> Error {
    Error::new(Kind::Invalid, format!("cannot encode the reply: {error}"))
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::MetadataRequest;

    use super::*;

    #[test]
    fn an_array_has_to_be_as_long_as_it_claims_and_not_too_long() {
        let names = |claimed: i32, count: usize| {
            let mut bytes = Bytes::from([&claimed.to_be_bytes()[..], &[0, 1, b'a'].repeat(count)].concat());
            decode::<MetadataRequest>(&mut bytes, 1).map(|request| request.topics.unwrap().len())
        };
        assert_eq!(names(1000, 1000).unwrap(), 1000);
        assert!(names(i32::MAX, 1000).unwrap_err().to_string().contains("malformed"));
        assert!(names(MAX_FIELDS as i32, MAX_FIELDS).unwrap_err().to_string().contains("fields"));
    }
}
