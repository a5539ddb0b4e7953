//! S3 multipart uploads: sending the parts in parallel, and finding and aborting unfinished uploads.

use aws_sdk_s3::types::{ChecksumAlgorithm, CompletedMultipartUpload, CompletedPart};
use bytes::Bytes;
use coldlog_common::error::{Context, Error, Kind, Result, bail};

use super::{S3Store, error::s3_error, to_millis};
use crate::{Chunks, UnfinishedUpload, parts::send_in_parallel, prefixes};

pub async fn put(s3: &S3Store, key: &str, parts: Chunks<'_>) -> Result<()> {
    let mut upload = MultipartUpload::start(s3, key).await?;
    let sent = send_in_parallel(parts, |index, part| upload.send_part(index as i32 + 1, part)).await?;
    let size = sent.iter().map(|(_, size)| size).sum();
    upload.complete(sent.into_iter().map(|(part, _)| part).collect(), size).await?;
    upload.completed = true;
    Ok(())
}

/// An upload that is aborted when dropped, unless it was completed. This also covers a caller that is cancelled.
struct MultipartUpload {
    s3: S3Store,
    key: String,
    id: String,
    completed: bool,
}

impl MultipartUpload {
    async fn start(s3: &S3Store, key: &str) -> Result<Self> {
        let request = s3.client.create_multipart_upload().bucket(&*s3.bucket).key(s3.full_key(key));
        let request = request
            .set_checksum_algorithm(s3.settings.checksums.then_some(ChecksumAlgorithm::Crc32C))
            .set_storage_class(s3.settings.storage_class.map(Into::into))
            .set_server_side_encryption(s3.encryption())
            .set_ssekms_key_id(s3.settings.kms_key_id.clone());
        let send = || async {
            let created = request.clone().send().await.map_err(s3_error)?;
            created.upload_id.ok_or_else(|| Error::new(Kind::Unavailable, "the reply has no upload id"))
        };
        Ok(Self { id: s3.retry_policy.retry(send).await?, s3: s3.clone(), key: key.into(), completed: false })
    }

    /// Uploads one part, and returns its entry for the completion request and its size.
    async fn send_part(&self, number: i32, body: Bytes) -> Result<(CompletedPart, u64)> {
        let s3 = &self.s3;
        let checksum = self.s3.checksum(&body);
        let send = || async {
            let request = s3.client.upload_part().bucket(&*s3.bucket).key(s3.full_key(&self.key)).upload_id(&self.id);
            let request = request.part_number(number).set_checksum_crc32_c(checksum.clone());
            let request = request.body(body.clone().into()).customize();
            let request = if s3.settings.checksums { request.disable_payload_signing() } else { request };
            request.send().await.map_err(s3_error)
        };
        let e_tag = s3.retry_policy.retry(send).await.context(format!("part {number}"))?.e_tag;
        let part = CompletedPart::builder().part_number(number).set_e_tag(e_tag).set_checksum_crc32_c(checksum);
        Ok((part.build(), body.len() as u64))
    }

    /// Completes the upload, and decides the outcome from the size of the stored object. The reply is not reliable: S3
    /// can send an error with status 200, and a retry fails if the first attempt succeeded but its reply was lost.
    async fn complete(&self, parts: Vec<CompletedPart>, size: u64) -> Result<()> {
        let s3 = &self.s3;
        let request = s3.client.complete_multipart_upload().bucket(&*s3.bucket).key(s3.full_key(&self.key));
        let parts = CompletedMultipartUpload::builder().set_parts(Some(parts)).build();
        let request = request.upload_id(&self.id).multipart_upload(parts);
        let send = || async {
            let reply = request.clone().send().await.map_err(s3_error);
            match (s3.head(&self.key).await.map(|status| status.size), reply) {
                (Ok(stored), _) if stored == size => Ok(()),
                (Ok(stored), _) => bail!(Unavailable, "the object has {stored} bytes, not the {size} that were sent"),
                // If both requests failed, prefer the completion's error. Unlike the HEAD reply, its reply has a body,
                // which distinguishes throttling from an outage.
                (Err(_), Err(error)) if error.is_transient() => Err(error),
                (Err(error), _) if error.kind != Kind::NotFound => Err(error),
                (Err(_), Err(error)) => Err(error),
                (Err(_), Ok(_)) => bail!(Unavailable, "the store reported success, but has no such object"),
            }
        };
        s3.retry_policy.retry(send).await.context("completing the upload")
    }
}

impl Drop for MultipartUpload {
    fn drop(&mut self) {
        if !self.completed
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let s3 = self.s3.clone();
            let key = self.key.clone();
            let id = self.id.clone();
            runtime.spawn(async move {
                if let Err(error) = abort(&s3, &key, &id).await.context(format_args!("{s3}/{key}")) {
                    tracing::warn!(%error, "cannot abort an upload; `coldlog gc` can remove it later");
                }
            });
        }
    }
}

/// Aborts an upload. Aborting an upload that no longer exists succeeds.
pub async fn abort(s3: &S3Store, key: &str, id: &str) -> Result<()> {
    let request = s3.client.abort_multipart_upload().bucket(&*s3.bucket).key(s3.full_key(key)).upload_id(id);
    match s3.retry_policy.retry(|| async { request.clone().send().await.map_err(s3_error) }).await {
        Err(error) if error.kind != Kind::NotFound => Err(error),
        _ => Ok(()),
    }
}

/// Lists the archive's unfinished uploads.
///
/// MinIO matches the `prefix` parameter against whole keys, so it finds nothing under a prefix. If the first listing is
/// empty, this function therefore lists the whole bucket's uploads and filters them.
pub async fn list(s3: &S3Store) -> Result<Vec<UnfinishedUpload>> {
    let under_prefix = list_under(s3, &s3.prefix).await?;
    if !under_prefix.is_empty() || s3.prefix.is_empty() {
        return Ok(under_prefix);
    }
    // Credentials that are limited to the prefix may not be allowed to list the whole bucket.
    list_under(s3, "").await.or_else(|error| if error.kind == Kind::Refused { Ok(Vec::new()) } else { Err(error) })
}

/// Lists the uploads under `prefix`, and keeps those whose keys are in this archive's `data/` or `control/` prefix.
async fn list_under(s3: &S3Store, prefix: &str) -> Result<Vec<UnfinishedUpload>> {
    let mut request = s3.client.list_multipart_uploads().bucket(&*s3.bucket).prefix(prefix);
    let mut uploads = Vec::new();
    loop {
        let page = s3.retry_policy.retry(|| async { request.clone().send().await.map_err(s3_error) }).await?;
        uploads.extend(page.uploads().iter().filter_map(|upload| {
            let key = upload
                .key()?
                .strip_prefix(&*s3.prefix)
                .filter(|key| prefixes::is_own_large_object(key) || key.starts_with("control/"))?;
            Some(UnfinishedUpload {
                key: key.into(),
                upload_id: upload.upload_id.clone(),
                since_ms: to_millis(upload.initiated)?,
            })
        }));
        let next = (&page.next_key_marker, &page.next_upload_id_marker);
        if page.is_truncated != Some(true) || next == (request.get_key_marker(), request.get_upload_id_marker()) {
            return Ok(uploads);
        }
        request = request.set_key_marker(page.next_key_marker).set_upload_id_marker(page.next_upload_id_marker);
    }
}
