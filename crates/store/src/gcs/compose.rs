//! Uploads a large object to GCS as temporary objects in parallel, which the server then composes into one.
//!
//! The compose request also deletes the parts, which soft delete and versioning then neither keep nor bill. The JSON
//! API's resumable upload is not used, because it accepts parts only one after another.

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

use super::{Digest, GcsStore, gcs_error};
use crate::{Chunks, Filter, Store, parts::send_in_parallel, rest};

/// The prefix of the temporary objects. It is separate from the archive's other prefixes, so that a lifecycle rule can
/// delete what a crash leaves behind.
pub const PARTS_PREFIX: &str = "uploads/";
/// The largest number of objects that one compose request accepts.
const MAX_SOURCES: usize = 32;
const PARALLEL_DELETES: usize = 16;

/// Uploads each part as a temporary object, composes those objects into `key`, and then deletes them.
pub async fn put(gcs: &GcsStore, key: &str, parts: Chunks<'_>) -> Result<()> {
    let mut temporary = TemporaryObjects { gcs: gcs.clone(), id: runtime::random(), count: AtomicUsize::new(0) };
    let mut components = send_in_parallel(parts, |index, part| temporary.put_part(index, part)).await?;
    while components.len() > MAX_SOURCES {
        let mut composed = Vec::new();
        for group in components.chunks(MAX_SOURCES) {
            composed.push(compose(gcs, temporary.next_key(), group).await?);
        }
        components = composed;
    }
    compose(gcs, key.into(), &components).await?;
    // A server that does not know `deleteSourceObjects` still has the parts.
    if let Ok(left) = gcs.list(PARTS_PREFIX, Filter::StartingWith(&format!("{:016x}-", temporary.id))).await {
        delete_all(gcs, left.iter().map(|name| format!("{PARTS_PREFIX}{name}")).collect()).await;
        *temporary.count.get_mut() = 0;
    }
    Ok(())
}

/// A stored object that can be a source of a compose request.
struct Component {
    key: String,
    digest: Digest,
}

/// Concatenates `components` into the object `key`, and checks the size and checksum of the result.
async fn compose(gcs: &GcsStore, key: String, components: &[Component]) -> Result<Component> {
    let digest = components.iter().fold(Digest::of(&[]), |whole, Component { digest: next, .. }| Digest {
        size: whole.size + next.size,
        crc32c: crc_fast::checksum_combine(CrcAlgorithm::Crc32Iscsi, whole.crc32c.into(), next.crc32c.into(), next.size)
            as u32,
    });
    let sources: Vec<_> = components.iter().map(|component| json!({"name": gcs.full_key(&component.key)})).collect();
    let body = json!({"sourceObjects": sources, "deleteSourceObjects": true, "destination": {"contentType": "application/octet-stream"}});
    let url = rest::url(&gcs.object_url(&key, &[]), ["compose"], &[]);
    let send = || async {
        let request = rest::request(Method::POST, &url).header(header::CONTENT_TYPE, "application/json");
        match gcs.send(request, body.to_string().into()).await? {
            // If the reply to an earlier attempt was lost, the parts are gone and the object is complete.
            reply if reply.status() == 404 => {
                let missing_part = gcs_error(reply).await.with_kind(Kind::NotFound);
                let existing = gcs.send_empty(Method::GET, &gcs.object_url(&key, &[])).await?;
                digest.check(existing).await.map_err(|_| missing_part)
            }
            reply => digest.check(reply).await,
        }
    };
    gcs.retry_policy.retry(send).await.context("completing the upload")?;
    Ok(Component { key, digest })
}

/// One upload's temporary objects. They are deleted when this is dropped, even if the caller is cancelled.
struct TemporaryObjects {
    gcs: GcsStore,
    id: u64,
    /// The number of temporary keys that have been issued. It is reset to 0 after the final delete, so that `drop` does
    /// nothing.
    count: AtomicUsize,
}

impl TemporaryObjects {
    fn key(&self, number: usize) -> String {
        format!("{PARTS_PREFIX}{:016x}-{number}", self.id)
    }

    fn next_key(&self) -> String {
        self.key(self.count.fetch_add(1, Relaxed))
    }

    fn keys(&self) -> Vec<String> {
        (0..self.count.load(Relaxed)).map(|number| self.key(number)).collect()
    }

    async fn put_part(&self, index: usize, part: Bytes) -> Result<Component> {
        let key = self.next_key();
        let digest = self.gcs.insert(&key, part, false).await.context(format!("part {}", index + 1))?;
        Ok(Component { key, digest })
    }
}

impl Drop for TemporaryObjects {
    fn drop(&mut self) {
        let keys = self.keys();
        if !keys.is_empty()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let gcs = self.gcs.clone();
            runtime.spawn(async move { delete_all(&gcs, keys).await });
        }
    }
}

async fn delete_all(gcs: &GcsStore, keys: Vec<String>) {
    let delete = |key: String| async move { gcs.delete(&key).await.context(format_args!("{gcs}/{key}")) };
    if let Err(error) = stream::iter(keys).map(Ok).try_for_each_concurrent(PARALLEL_DELETES, delete).await {
        tracing::warn!(%error, "cannot remove the parts of an upload; `coldlog gc` can remove them later");
    }
}
