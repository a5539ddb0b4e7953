//! Splits a stream into parts, and uploads the parts as one object.

use bytes::Bytes;
use coldlog_common::error::Result;
use futures::{StreamExt, TryStreamExt, stream};

use crate::{Chunks, PART_BYTES, Store, UploadBuffers, store::concatenate};

/// Writes an object of at most `max_size` bytes, in one request if it fits in one part and as a multipart upload
/// otherwise. No object is written if the stream fails.
pub async fn put_stream(store: &dyn Store, key: &str, parts: Chunks<'_>, max_size: u64) -> Result<()> {
    if max_size > PART_BYTES as u64 {
        return store.put_parts(key, parts).await;
    }
    store.put(key, concatenate(parts).await?).await
}

/// Calls `send` with each part and its index as soon as the part arrives. Returns the results in the parts' order.
pub(crate) async fn send_in_parallel<T, F: Future<Output = Result<T>>>(
    parts: Chunks<'_>,
    send: impl Fn(usize, Bytes) -> F,
) -> Result<Vec<T>> {
    // The caller's buffer pool normally allows fewer parts in flight than this.
    const MAX_PARALLEL_PARTS: usize = 64;
    let sending = parts.enumerate().map(|(index, part)| {
        let sent = part.map(|part| send(index, part));
        async move { Result::<_>::Ok((index, sent?.await?)) }
    });
    let mut sent: Vec<(usize, T)> = sending.buffer_unordered(MAX_PARALLEL_PARTS).try_collect().await?;
    sent.sort_by_key(|(index, _)| *index);
    Ok(sent.into_iter().map(|(_, result)| result).collect())
}

/// Copies chunks of any size into parts of [`PART_BYTES`]. `max_size` is an upper bound on the total size.
pub fn split_into_parts<'a>(chunks: Chunks<'a>, max_size: u64, buffers: &'a UploadBuffers) -> Chunks<'a> {
    let part_bytes = max_size.clamp(1, PART_BYTES as u64) as usize;
    let next = move |(mut chunks, mut remainder): (stream::Fuse<Chunks<'a>>, Bytes)| async move {
        let mut buffer = None;
        let mut filled = 0;
        while filled < part_bytes {
            if remainder.is_empty() {
                let Some(chunk) = chunks.try_next().await? else { break };
                remainder = chunk;
                continue;
            }
            let part = match &mut buffer {
                Some(buffer) => buffer,
                None => buffer.insert(buffers.acquire(part_bytes).await?),
            };
            let piece = remainder.split_to(remainder.len().min(part_bytes - filled));
            part.as_mut()[filled..filled + piece.len()].copy_from_slice(&piece);
            filled += piece.len();
        }
        Ok(buffer.map(|buffer| (Bytes::from_owner(buffer).slice(..filled), (chunks, remainder))))
    };
    stream::try_unfold((chunks.fuse(), Bytes::new()), next).boxed()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::BufferPool;

    #[tokio::test]
    async fn every_part_but_the_last_is_full_and_none_is_empty() {
        let buffers = Arc::new(BufferPool::default()).for_upload();
        for (size, expected) in [(0, vec![]), (PART_BYTES, vec![PART_BYTES]), (PART_BYTES + 5, vec![PART_BYTES, 5])] {
            let bytes: Vec<u8> = b"0123456".repeat(size / 7 + 1)[..size].to_vec();
            let chunks = stream::iter(bytes.chunks(999_999).map(|chunk| Ok(Bytes::copy_from_slice(chunk))));
            let parts: Vec<Bytes> =
                split_into_parts(chunks.boxed(), size as u64, &buffers).try_collect().await.unwrap();
            assert_eq!(parts.iter().map(Bytes::len).collect::<Vec<_>>(), expected);
            assert!(parts.concat() == bytes);
        }
    }
}
