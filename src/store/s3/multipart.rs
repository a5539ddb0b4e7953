//! A multipart upload, with its parts in parallel.

use aws_sdk_s3::types::{ChecksumAlgorithm, CompletedMultipartUpload, CompletedPart};
use bytes::Bytes;

use super::{S3, failure::failure};
use crate::{
    error::{About, Kind, Result, bail},
    store::{Chunks, parts::send_in_parallel},
};

pub async fn put(s3: &S3, key: &str, parts: Chunks<'_>) -> Result<()> {
    let url = &s3.url(key);
    let mut upload = Upload::begin(s3, key).await.about(url)?;
    let sender = &upload;
    let send = |at: usize, part| async move { sender.send(at as i32 + 1, part).await.about(url) };
    let sent = send_in_parallel(parts, send).await?;
    let size = sent.iter().map(|(_, size)| size).sum();
    upload.complete(sent.into_iter().map(|(part, _)| part).collect(), size).await.about(url)?;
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
            created.upload_id.ok_or_else(|| Kind::Unavailable.because("the reply has no upload id"))
        };
        Ok(Self { id: s3.patience.retry(send).await?, s3: s3.clone(), key: key.into(), completed: false })
    }

    async fn send(&self, number: i32, body: Bytes) -> Result<(CompletedPart, u64)> {
        let (s3, checksum) = (&self.s3, self.s3.checksum(&body));
        let send = || async {
            let request = s3.client.upload_part().bucket(&*s3.bucket).key(s3.full(&self.key)).upload_id(&self.id);
            let request = request.part_number(number).set_checksum_crc32_c(checksum.clone());
            let request = request.body(body.clone().into()).customize();
            let request = if s3.settings.checksums { request.disable_payload_signing() } else { request };
            request.send().await.map_err(|error| failure(&error))
        };
        let e_tag = s3.patience.retry(send).await.about(format!("part {number}"))?.e_tag;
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
            match (s3.size_of(&self.key).await, reply) {
                (Ok(stored), _) if stored == size => Ok(()),
                (Ok(stored), _) => bail!(Unavailable, "the object has {stored} bytes, not the {size} that were sent"),
                (Err(error), _) if error.kind != Kind::NotFound => Err(error),
                (Err(_), Err(error)) => Err(error),
                (Err(_), Ok(_)) => bail!(Unavailable, "the store reported success, but has no such object"),
            }
        };
        s3.patience.retry(send).await.about("completing the upload")
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if let (false, Ok(runtime)) = (self.completed, tokio::runtime::Handle::try_current()) {
            let (s3, url) = (&self.s3, self.s3.url(&self.key));
            let request = s3.client.abort_multipart_upload().bucket(&*s3.bucket).key(s3.full(&self.key));
            let (request, patience) = (request.upload_id(&self.id), s3.patience);
            runtime.spawn(async move {
                let send = || async { request.clone().send().await.map_err(|error| failure(&error)) };
                match patience.retry(send).await {
                    Err(error) if error.kind != Kind::NotFound => tracing::warn!(url, %error, "cannot abort an upload"),
                    _ => {}
                }
            });
        }
    }
}
