//! A large object, sent as temporary objects in parallel and then joined by the store.
//!
//! The JSON API's resumable upload takes its parts only one after another.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use coldlog_common::{
    error::{Context, Kind, Result},
    runtime,
};
use crc_fast::CrcAlgorithm;
use futures::{StreamExt, TryStreamExt, stream};
use http::{Method, header};
use serde_json::json;

use super::{Content, Gcs, failure};
use crate::{Chunks, Store, parts::send_in_parallel, rest};

/// Apart from the archive's own trees, so that a lifecycle rule can remove what a crash leaves.
pub const FOLDER: &str = "uploads/";
/// The most that one request joins.
const MAX_SOURCES: usize = 32;
const PARALLEL_DELETES: usize = 16;

pub async fn put(gcs: &Gcs, key: &str, parts: Chunks<'_>) -> Result<()> {
    let mut scratch = Scratch { gcs: gcs.clone(), id: runtime::random(), count: AtomicUsize::new(0) };
    let mut pieces = send_in_parallel(parts, |at, part| scratch.send(key, at, part)).await?;
    while pieces.len() > MAX_SOURCES {
        let mut joined = Vec::new();
        for group in pieces.chunks(MAX_SOURCES) {
            joined.push(join(gcs, scratch.next_key(), group).await.context(gcs.name(key))?);
        }
        pieces = joined;
    }
    join(gcs, key.into(), &pieces).await.context(gcs.name(key))?;
    remove(gcs, scratch.keys()).await;
    *scratch.count.get_mut() = 0;
    Ok(())
}

struct Piece {
    key: String,
    content: Content,
}

async fn join(gcs: &Gcs, key: String, pieces: &[Piece]) -> Result<Piece> {
    let content = pieces.iter().fold(Content::of(&[]), |whole, Piece { content: next, .. }| Content {
        size: whole.size + next.size,
        crc32c: crc_fast::checksum_combine(CrcAlgorithm::Crc32Iscsi, whole.crc32c.into(), next.crc32c.into(), next.size)
            as u32,
    });
    let sources: Vec<_> = pieces.iter().map(|piece| json!({"name": gcs.full(&piece.key)})).collect();
    let body = json!({"sourceObjects": sources, "destination": {"contentType": "application/octet-stream"}});
    let url = rest::url(&gcs.object(&key, &[]), ["compose"], &[]);
    let send = || async {
        let request = rest::request(Method::POST, &url).header(header::CONTENT_TYPE, "application/json");
        match gcs.send(request, body.to_string().into()).await? {
            reply if reply.status() == 404 => Err(failure(reply).await.with_kind(Kind::NotFound)),
            reply => content.check(reply).await,
        }
    };
    gcs.patience.retry(send).await.context("completing the upload")?;
    Ok(Piece { key, content })
}

/// One upload's temporary objects. They go even when its caller is cancelled.
struct Scratch {
    gcs: Gcs,
    id: u64,
    count: AtomicUsize,
}

impl Scratch {
    fn key(&self, number: usize) -> String {
        format!("{FOLDER}{:016x}-{number}", self.id)
    }

    fn next_key(&self) -> String {
        self.key(self.count.fetch_add(1, Relaxed))
    }

    fn keys(&self) -> Vec<String> {
        (0..self.count.load(Relaxed)).map(|number| self.key(number)).collect()
    }

    async fn send(&self, whole: &str, at: usize, part: Bytes) -> Result<Piece> {
        let key = self.next_key();
        let sent = self.gcs.insert(&key, part, false).await;
        Ok(Piece { key, content: sent.context(format!("{}: part {}", self.gcs.name(whole), at + 1))? })
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let keys = self.keys();
        if let (false, Ok(runtime)) = (keys.is_empty(), tokio::runtime::Handle::try_current()) {
            let gcs = self.gcs.clone();
            runtime.spawn(async move { remove(&gcs, keys).await });
        }
    }
}

async fn remove(gcs: &Gcs, keys: Vec<String>) {
    let delete = |key: String| async move { gcs.delete(&key).await };
    if let Err(error) = stream::iter(keys).map(Ok).try_for_each_concurrent(PARALLEL_DELETES, delete).await {
        tracing::warn!(%error, "cannot remove the parts of an upload");
    }
}
