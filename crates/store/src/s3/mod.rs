//! The back end for S3 and S3-compatible servers.
//!
//! The server checks each body against a CRC-32C, which costs far less than signing the body with SHA-256. If the
//! `checksums` setting is off, the signature covers the body instead.

mod bucket;
mod client;
mod error;
mod multipart;

use std::{fmt, ops::Range, sync::Arc};

use async_trait::async_trait;
use aws_sdk_s3::{
    Client, error::ProvideErrorMetadata, operation::list_objects_v2::builders::ListObjectsV2FluentBuilder, types,
};
use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use coldlog_common::error::{Kind, Result, bail, with_causes};
use futures::{StreamExt, stream};

use self::error::{s3_error, status_of};
use crate::{
    BucketReview, Chunks, Download, Filter, NameVisitor, ObjectStatus, RetryPolicy, S3Settings, ServerSideEncryption,
    Store, StoreSettings, UnfinishedUpload,
    failure::external_error,
    store::{object_size_in_reply, range_header},
};

#[derive(Clone)]
pub struct S3Store {
    client: Client,
    bucket: Arc<str>,
    prefix: Arc<str>,
    settings: Arc<S3Settings>,
    retry_policy: RetryPolicy,
}

impl S3Store {
    pub async fn new(bucket: &str, prefix: &str, settings: &StoreSettings, retry_policy: RetryPolicy) -> Result<Self> {
        let client = client::new(settings).await?;
        let settings = Arc::new(settings.s3.clone());
        Ok(Self { client, bucket: bucket.into(), prefix: prefix.into(), settings, retry_policy })
    }

    fn checksum(&self, body: &[u8]) -> Option<String> {
        self.settings.checksums.then(|| STANDARD.encode(crc_fast::crc32_iscsi(body).to_be_bytes()))
    }

    fn encryption(&self) -> Option<types::ServerSideEncryption> {
        self.settings.encryption.as_ref().map(|encryption| match encryption {
            ServerSideEncryption::Aes256 => types::ServerSideEncryption::Aes256,
            ServerSideEncryption::AwsKms => types::ServerSideEncryption::AwsKms,
            ServerSideEncryption::AwsKmsDsse => types::ServerSideEncryption::AwsKmsDsse,
        })
    }

    fn full_key(&self, key: &str) -> String {
        format!("{}{key}", self.prefix)
    }

    async fn put_object(&self, key: &str, body: &Bytes, only_if_new: bool) -> Result<()> {
        let request = self.client.put_object().bucket(&*self.bucket).key(self.full_key(key));
        let request = request
            .set_checksum_crc32_c(self.checksum(body))
            .set_if_none_match(only_if_new.then(|| "*".into()))
            .set_storage_class(self.settings.storage_class_for(body.len()).map(Into::into))
            .set_server_side_encryption(self.encryption())
            .set_ssekms_key_id(self.settings.kms_key_id.clone())
            .body(body.clone().into())
            .customize();
        let request = if self.settings.checksums { request.disable_payload_signing() } else { request };
        match request.send().await {
            Ok(_) => Ok(()),
            Err(error) if only_if_new && status_of(&error) == Some(412) => Ok(()),
            // The server does not implement conditional writes.
            Err(error) if only_if_new && status_of(&error) == Some(501) => {
                Box::pin(self.put_object(key, body, false)).await
            }
            Err(error) => Err(s3_error(error)),
        }
    }

    fn list_request(&self, full_directory: &str, filter: Filter<'_>) -> ListObjectsV2FluentBuilder {
        let request = self.client.list_objects_v2().bucket(&*self.bucket).delimiter("/").prefix(full_directory);
        match filter {
            // A directory bucket of S3 Express lists only whole directories, and in no order.
            _ if self.bucket.ends_with("--x-s3") => request,
            Filter::All => request,
            Filter::StartingWith(prefix) => request.prefix(format!("{full_directory}{prefix}")),
            Filter::After(last) => request.start_after(format!("{full_directory}{last}")),
        }
    }

    async fn head(&self, key: &str) -> Result<ObjectStatus> {
        let head = self.client.head_object().bucket(&*self.bucket).key(self.full_key(key)).send().await;
        match head {
            Ok(head) => Ok(ObjectStatus {
                size: head.content_length.unwrap_or_default() as u64,
                modified_ms: to_millis(head.last_modified),
            }),
            Err(error) if status_of(&error) == Some(404) => bail!(NotFound, "no such object"),
            // A HEAD reply has no body, so it cannot carry the `SlowDown` code. The 503 is treated as throttling
            // anyway, because a HEAD is sent only right after another request to the store, which is probably still up.
            Err(error) if status_of(&error) == Some(503) => {
                let error = s3_error(error);
                let retry_after = error.retry_after();
                Err(error.throttled(retry_after))
            }
            Err(error) => Err(s3_error(error)),
        }
    }

    async fn get_object(&self, key: &str, range: Option<Range<u64>>) -> Result<Download> {
        let header = range.as_ref().map(range_header);
        let request = self.client.get_object().bucket(&*self.bucket).key(self.full_key(key)).set_range(header);
        let object = match request.send().await {
            Err(error) if error.code() == Some("InvalidRange") => {
                let ObjectStatus { size, modified_ms } = self.head(key).await?;
                return Ok(Download { object_size: size, modified_ms, body: stream::empty().boxed() });
            }
            object => object.map_err(s3_error)?,
        };
        let length = object.content_length.map(|length| length as u64);
        let object_size = object_size_in_reply(object.content_range(), length, range.as_ref())?;
        let body = stream::try_unfold(object.body, |mut body| async move {
            let chunk =
                body.try_next().await.map_err(|error| external_error(Kind::Unavailable, with_causes(&error)))?;
            Ok(chunk.map(|chunk| (chunk, body)))
        });
        Ok(Download { object_size, modified_ms: to_millis(object.last_modified), body: body.boxed() })
    }
}

fn to_millis(time: Option<aws_sdk_s3::primitives::DateTime>) -> Option<i64> {
    time?.to_millis().ok()
}

#[async_trait]
impl Store for S3Store {
    async fn put(&self, key: &str, body: Bytes) -> Result<()> {
        self.retry_policy.retry(|| self.put_object(key, &body, false)).await
    }

    async fn put_new(&self, key: &str, body: Bytes) -> Result<()> {
        self.retry_policy.retry(|| self.put_object(key, &body, true)).await
    }

    async fn put_parts(&self, key: &str, parts: Chunks<'_>) -> Result<()> {
        multipart::put(self, key, parts).await
    }

    async fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Download> {
        self.get_object(key, range).await
    }

    async fn list_each(&self, directory: &str, filter: Filter<'_>, visit: NameVisitor<'_>) -> Result<()> {
        let full_directory = self.full_key(directory);
        let mut request = self.list_request(&full_directory, filter);
        loop {
            let send = || async { request.clone().send().await.map_err(s3_error) };
            let page = self.retry_policy.retry(send).await?;
            let keys = page.contents().iter().filter_map(|object| object.key());
            let directories = page.common_prefixes().iter().filter_map(|directory| directory.prefix());
            let names = keys.chain(directories).filter_map(|key| key.strip_prefix(&full_directory));
            names.for_each(|name| filter.visit_if_selected(name, visit));
            match (page.is_truncated, page.next_continuation_token) {
                (Some(false), _) => return Ok(()),
                (_, Some(token)) if request.get_continuation_token().as_ref() != Some(&token) => {
                    request = request.continuation_token(token);
                }
                _ => bail!(Unavailable, "the listing is not marked as complete, and has no new continuation token"),
            }
        }
    }

    async fn delete(&self, key: &str) -> Result<()> {
        let send = || async {
            match self.client.delete_object().bucket(&*self.bucket).key(self.full_key(key)).send().await {
                Err(error) if error.code() != Some("NoSuchKey") => Err(s3_error(error)),
                _ => Ok(()),
            }
        };
        self.retry_policy.retry(send).await
    }

    async fn list_unfinished(&self) -> Result<Vec<UnfinishedUpload>> {
        multipart::list(self).await
    }

    async fn discard_unfinished(&self, upload: &UnfinishedUpload) -> Result<()> {
        multipart::abort(self, &upload.key, upload.upload_id.as_deref().unwrap_or_default()).await
    }

    async fn review_bucket(&self) -> BucketReview {
        bucket::review(self).await
    }

    fn retry_policy(&self) -> RetryPolicy {
        self.retry_policy
    }
}

impl fmt::Display for S3Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(format!("s3://{}/{}", self.bucket, self.prefix).trim_end_matches('/'))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Credentials, Location};

    #[tokio::test]
    async fn a_directory_bucket_is_asked_only_for_whole_directories() {
        let mut settings = StoreSettings::at(Location::parse("s3://logs").unwrap());
        let keys = Credentials::parse(&settings.location, "aws_access_key_id=a\naws_secret_access_key=b");
        settings.endpoint = Some("http://127.0.0.1:1".into());
        settings.credentials = Some(keys.unwrap());
        for (bucket, prefix, start_after) in [("logs", "d/a", Some("d/a")), ("logs--usw2-az1--x-s3", "d/", None)] {
            let store = S3Store::new(bucket, "", &settings, RetryPolicy::new(settings.request_timeout)).await.unwrap();
            assert_eq!(store.list_request("d/", Filter::StartingWith("a")).get_prefix().as_deref(), Some(prefix));
            assert_eq!(store.list_request("d/", Filter::After("a")).get_start_after().as_deref(), start_after);
        }
    }
}
