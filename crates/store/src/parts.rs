//! Writes an object of any size from a stream.

use bytes::Bytes;
use coldlog_common::error::Result;
use futures::{StreamExt, TryStreamExt, stream};

use super::{Chunks, PART_BYTES, Share, Store};

/// `most` is no less than the object's size. Nothing is published unless the stream ends well.
pub async fn put_all(store: &dyn Store, key: &str, parts: Chunks<'_>, most: u64) -> Result<()> {
    if most > PART_BYTES as u64 {
        return store.put_parts(key, parts).await;
    }
    let mut parts: Vec<Bytes> = parts.try_collect().await?;
    store.put(key, if parts.len() == 1 { parts.remove(0) } else { parts.concat().into() }).await
}

/// Sends each part, with its place, as soon as it comes. The results are in the parts' order.
pub(super) async fn send_in_parallel<T, F: Future<Output = Result<T>>>(
    parts: Chunks<'_>,
    send: impl Fn(usize, Bytes) -> F,
) -> Result<Vec<T>> {
    // A backstop: the memory that the caller gives its parts is the real limit.
    const MAX_PARALLEL_PARTS: usize = 64;
    let sending = parts.enumerate().map(|(at, part)| {
        let sent = part.map(|part| send(at, part));
        async move { Result::<_>::Ok((at, sent?.await?)) }
    });
    let mut sent: Vec<(usize, T)> = sending.buffer_unordered(MAX_PARALLEL_PARTS).try_collect().await?;
    sent.sort_by_key(|(at, _)| *at);
    Ok(sent.into_iter().map(|(_, result)| result).collect())
}

/// Joins chunks of any size, `most` bytes in all, into parts.
pub fn cut_into_parts<'a>(chunks: Chunks<'a>, most: u64, buffers: &'a Share) -> Chunks<'a> {
    let part_bytes = most.clamp(1, PART_BYTES as u64) as usize;
    let next = move |(mut chunks, mut spare): (stream::Fuse<Chunks<'a>>, Bytes)| async move {
        let mut buffer = None;
        let mut filled = 0;
        while filled < part_bytes {
            if spare.is_empty() {
                let Some(chunk) = chunks.try_next().await? else { break };
                spare = chunk;
                continue;
            }
            let room = match &mut buffer {
                Some(buffer) => buffer,
                None => buffer.insert(buffers.take(part_bytes).await?),
            };
            let piece = spare.split_to(spare.len().min(part_bytes - filled));
            room.as_mut()[filled..filled + piece.len()].copy_from_slice(&piece);
            filled += piece.len();
        }
        Ok(buffer.map(|buffer| (Bytes::from_owner(buffer).slice(..filled), (chunks, spare))))
    };
    stream::try_unfold((chunks.fuse(), Bytes::new()), next).boxed()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::Buffers;

    #[tokio::test]
    async fn every_part_but_the_last_is_full_and_none_is_empty() {
        let share = Arc::new(Buffers::default()).share();
        for (size, expected) in [(0, vec![]), (PART_BYTES, vec![PART_BYTES]), (PART_BYTES + 5, vec![PART_BYTES, 5])] {
            let bytes: Vec<u8> = b"0123456".repeat(size / 7 + 1)[..size].to_vec();
            let chunks = stream::iter(bytes.chunks(999_999).map(|chunk| Ok(Bytes::copy_from_slice(chunk))));
            let parts: Vec<Bytes> = cut_into_parts(chunks.boxed(), size as u64, &share).try_collect().await.unwrap();
            assert_eq!(parts.iter().map(Bytes::len).collect::<Vec<_>>(), expected);
            assert!(parts.concat() == bytes);
        }
    }
}
