//! A multipart upload, with its parts in parallel.

use aws_sdk_s3::types::{ChecksumAlgorithm, CompletedMultipartUpload, CompletedPart};
use bytes::Bytes;
use coldlog_common::error::{Context, Error, Kind, Result, bail};

use super::{S3, Unfinished, failure::failure, millis};
use crate::{Chunks, parts::send_in_parallel};

pub async fn put(s3: &S3, key: &str, parts: Chunks<'_>) -> Result<()> {
    let url = &s3.url(key);
    let mut upload = Upload::begin(s3, key).await.context(url)?;
    let sender = &upload;
    let send = |at: usize, part| async move { sender.send(at as i32 + 1, part).await.context(url) };
    let sent = send_in_parallel(parts, send).await?;
    let size = sent.iter().map(|(_, size)| size).sum();
    upload.complete(sent.into_iter().map(|(part, _)| part).collect(), size).await.context(url)?;
    upload.completed = true;
    Ok(())
}

/// Aborts itself unless it is completed, even when its caller is cancelled.
struct Upload {
    s3: S3,
    key: String,
    id: String,
    completed: bool,
}

impl Upload {
    async fn begin(s3: &S3, key: &str) -> Result<Self> {
        let request = s3.client.create_multipart_upload().bucket(&*s3.bucket).key(s3.full(key));
        let request = request
            .set_checksum_algorithm(s3.settings.checksums.then_some(ChecksumAlgorithm::Crc32C))
            .set_storage_class(s3.settings.storage_class.clone())
            .set_server_side_encryption(s3.settings.encryption.clone())
            .set_ssekms_key_id(s3.settings.kms_key_id.clone());
        let send = || async {
            let created = request.clone().send().await.map_err(|error| failure(&error))?;
            created.upload_id.ok_or_else(|| Error::new(Kind::Unavailable, "the reply has no upload id"))
        };
        Ok(Self { id: s3.patience.retry(send).await?, s3: s3.clone(), key: key.into(), completed: false })
    }

    async fn send(&self, number: i32, body: Bytes) -> Result<(CompletedPart, u64)> {
        let s3 = &self.s3;
        let checksum = self.s3.checksum(&body);
        let send = || async {
            let request = s3.client.upload_part().bucket(&*s3.bucket).key(s3.full(&self.key)).upload_id(&self.id);
            let request = request.part_number(number).set_checksum_crc32_c(checksum.clone());
            let request = request.body(body.clone().into()).customize();
            let request = if s3.settings.checksums { request.disable_payload_signing() } else { request };
            request.send().await.map_err(|error| failure(&error))
        };
        let e_tag = s3.patience.retry(send).await.context(format!("part {number}"))?.e_tag;
        let part = CompletedPart::builder().part_number(number).set_e_tag(e_tag).set_checksum_crc32_c(checksum);
        Ok((part.build(), body.len() as u64))
    }

    /// The reply proves nothing either way: S3 can send an error with status 200, and a completion whose reply was
    /// lost fails when it is repeated. Only the object itself does.
    async fn complete(&self, parts: Vec<CompletedPart>, size: u64) -> Result<()> {
        let s3 = &self.s3;
        let request = s3.client.complete_multipart_upload().bucket(&*s3.bucket).key(s3.full(&self.key));
        let parts = CompletedMultipartUpload::builder().set_parts(Some(parts)).build();
        let request = request.upload_id(&self.id).multipart_upload(parts);
        let send = || async {
            let reply = request.clone().send().await.map_err(|error| failure(&error));
            match (s3.head(&self.key).await.map(|status| status.size), reply) {
                (Ok(stored), _) if stored == size => Ok(()),
                (Ok(stored), _) => bail!(Unavailable, "the object has {stored} bytes, not the {size} that were sent"),
                // Only this reply has a body, which tells throttling from an outage.
                (Err(_), Err(error)) if error.is_transient() => Err(error),
                (Err(error), _) if error.kind != Kind::NotFound => Err(error),
                (Err(_), Err(error)) => Err(error),
                (Err(_), Ok(_)) => bail!(Unavailable, "the store reported success, but has no such object"),
            }
        };
        s3.patience.retry(send).await.context("completing the upload")
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if let (false, Ok(runtime)) = (self.completed, tokio::runtime::Handle::try_current()) {
            let s3 = self.s3.clone();
            let key = self.key.clone();
            let id = self.id.clone();
            runtime.spawn(async move {
                abort(&s3, &key, &id).await.unwrap_or_else(|error| tracing::warn!(%error, "cannot abort an upload"));
            });
        }
    }
}

pub async fn abort(s3: &S3, key: &str, id: &str) -> Result<()> {
    let request = s3.client.abort_multipart_upload().bucket(&*s3.bucket).key(s3.full(key)).upload_id(id);
    match s3.patience.retry(|| async { request.clone().send().await.map_err(|error| failure(&error)) }).await {
        Err(error) if error.kind != Kind::NotFound => Err(error.context(s3.url(key))),
        _ => Ok(()),
    }
}

/// The archive's own. MinIO takes a prefix for a whole key, so the bucket's are listed too.
pub async fn list(s3: &S3) -> Result<Vec<Unfinished>> {
    let under_prefix = list_under(s3, &s3.prefix).await?;
    if !under_prefix.is_empty() || s3.prefix.is_empty() {
        return Ok(under_prefix);
    }
    // Credentials for one prefix may not list more.
    list_under(s3, "").await.or_else(|error| if error.kind == Kind::Refused { Ok(Vec::new()) } else { Err(error) })
}

async fn list_under(s3: &S3, prefix: &str) -> Result<Vec<Unfinished>> {
    let mut request = s3.client.list_multipart_uploads().bucket(&*s3.bucket).prefix(prefix);
    let mut found = Vec::new();
    loop {
        let page =
            s3.patience.retry(|| async { request.clone().send().await.map_err(|error| failure(&error)) }).await?;
        found.extend(page.uploads().iter().filter_map(|upload| {
            let key = upload
                .key()?
                .strip_prefix(&*s3.prefix)
                .filter(|key| key.starts_with("data/_") || key.starts_with("control/"))?;
            Some(Unfinished {
                key: key.into(),
                upload_id: upload.upload_id.clone(),
                since_ms: millis(upload.initiated)?,
            })
        }));
        let next = (&page.next_key_marker, &page.next_upload_id_marker);
        if page.is_truncated != Some(true) || next == (request.get_key_marker(), request.get_upload_id_marker()) {
            return Ok(found);
        }
        request = request.set_key_marker(page.next_key_marker).set_upload_id_marker(page.next_upload_id_marker);
    }
}
