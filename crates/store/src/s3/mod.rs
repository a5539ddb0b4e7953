//! S3 and its clones. The store checks each body by CRC-32C, which costs far less than signing it with SHA-256.
//! With `checksums` off, the signature covers the body instead.

mod client;
mod failure;
mod multipart;
mod settings;

use std::{fmt, ops::Range, sync::Arc};

use async_trait::async_trait;
use aws_sdk_s3::{Client, error::ProvideErrorMetadata};
use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use coldlog_common::error::{Context, Error, Kind, Result, bail, with_causes};
use coldlog_format::kafka::batch::crc32c;
use futures::{StreamExt, stream};

use self::failure::{failure, status_of};
pub use self::{client::keys_in, settings::S3Settings};
use super::{Chunks, Download, Filter, Patience, Status, Store, StoreSettings, Take, Unfinished};

#[derive(Clone)]
pub struct S3 {
    client: Client,
    bucket: Arc<str>,
    prefix: Arc<str>,
    settings: Arc<S3Settings>,
    patience: Patience,
}

impl S3 {
    pub async fn new(bucket: &str, prefix: &str, settings: &StoreSettings, patience: Patience) -> Result<Self> {
        let client = client::new(settings).await?;
        let settings = Arc::new(settings.s3.clone());
        Ok(Self { client, bucket: bucket.into(), prefix: prefix.into(), settings, patience })
    }

    fn checksum(&self, body: &[u8]) -> Option<String> {
        self.settings.checksums.then(|| STANDARD.encode(crc32c(body).to_be_bytes()))
    }

    fn full(&self, key: &str) -> String {
        format!("{}{key}", self.prefix)
    }

    fn url(&self, key: &str) -> String {
        format!("s3://{}/{}{key}", self.bucket, self.prefix)
    }

    async fn put_object(&self, key: &str, body: &Bytes, only_if_new: bool) -> Result<()> {
        let request = self.client.put_object().bucket(&*self.bucket).key(self.full(key));
        let request = request
            .set_checksum_crc32_c(self.checksum(body))
            .set_if_none_match(only_if_new.then(|| "*".into()))
            .set_storage_class(self.settings.class_for(body.len()))
            .set_server_side_encryption(self.settings.encryption.clone())
            .set_ssekms_key_id(self.settings.kms_key_id.clone())
            .body(body.clone().into())
            .customize();
        let request = if self.settings.checksums { request.disable_payload_signing() } else { request };
        match request.send().await {
            Ok(_) => Ok(()),
            Err(error) if only_if_new && status_of(&error) == Some(412) => Ok(()),
            Err(error) if only_if_new && status_of(&error) == Some(501) => {
                Box::pin(self.put_object(key, body, false)).await
            }
            Err(error) => Err(failure(&error)),
        }
    }

    async fn head(&self, key: &str) -> Result<Status> {
        let head = self.client.head_object().bucket(&*self.bucket).key(self.full(key)).send().await;
        match head {
            Ok(head) => Ok(Status {
                size: head.content_length.unwrap_or_default() as u64,
                modified_ms: millis(head.last_modified),
            }),
            Err(error) if status_of(&error) == Some(404) => bail!(NotFound, "no such object"),
            // The reply has no body to say SlowDown in, and a HEAD only follows a request that the store answered.
            Err(error) if status_of(&error) == Some(503) => {
                let error = failure(&error);
                let retry_after = error.retry_after();
                Err(error.throttled(retry_after))
            }
            Err(error) => Err(failure(&error)),
        }
    }

    async fn get_object(&self, key: &str, range: Option<Range<u64>>) -> Result<Download> {
        let header = range.as_ref().map(|range| format!("bytes={}-{}", range.start, range.end.saturating_sub(1)));
        let request = self.client.get_object().bucket(&*self.bucket).key(self.full(key)).set_range(header);
        let object = match request.send().await {
            Err(error) if error.code() == Some("InvalidRange") => {
                let Status { size, modified_ms } = self.head(key).await?;
                return Ok(Download { object_size: size, modified_ms, body: stream::empty().boxed() });
            }
            object => object.map_err(|error| failure(&error))?,
        };
        let length = object.content_length.map(|length| length as u64);
        let object_size = Download::size_in_reply(object.content_range(), length, range.as_ref())?;
        let body = stream::try_unfold(object.body, |mut body| async move {
            let chunk = body.try_next().await.map_err(|error| Error::new(Kind::Unavailable, with_causes(&error)))?;
            Ok(chunk.map(|chunk| (chunk, body)))
        });
        Ok(Download { object_size, modified_ms: millis(object.last_modified), body: body.boxed() })
    }
}

fn millis(time: Option<aws_sdk_s3::primitives::DateTime>) -> Option<i64> {
    time?.to_millis().ok()
}

#[async_trait]
impl Store for S3 {
    async fn put(&self, key: &str, body: Bytes) -> Result<()> {
        self.patience.retry(|| self.put_object(key, &body, false)).await.context(self.url(key))
    }

    async fn put_new(&self, key: &str, body: Bytes) -> Result<()> {
        self.patience.retry(|| self.put_object(key, &body, true)).await.context(self.url(key))
    }

    async fn put_parts(&self, key: &str, parts: Chunks<'_>) -> Result<()> {
        multipart::put(self, key, parts).await
    }

    async fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Download> {
        self.get_object(key, range).await.context(self.url(key))
    }

    async fn list_each(&self, folder: &str, filter: Filter<'_>, take: Take<'_>) -> Result<()> {
        let full = self.full(folder);
        let request = self.client.list_objects_v2().bucket(&*self.bucket).delimiter("/");
        let mut request = match filter {
            Filter::All => request.prefix(&full),
            Filter::StartingWith(prefix) => request.prefix(format!("{full}{prefix}")),
            Filter::After(last) => request.prefix(&full).start_after(format!("{full}{last}")),
        };
        loop {
            let send = || async { request.clone().send().await.map_err(|error| failure(&error)) };
            let page = self.patience.retry(send).await.context(self.url(folder))?;
            let keys = page.contents().iter().filter_map(|object| object.key());
            let folders = page.common_prefixes().iter().filter_map(|folder| folder.prefix());
            let inside = keys.chain(folders).filter_map(|key| key.strip_prefix(&full));
            inside.for_each(|name| filter.offer(name, take));
            match (page.is_truncated, page.next_continuation_token) {
                (Some(false), _) => return Ok(()),
                (_, Some(token)) if request.get_continuation_token().as_ref() != Some(&token) => {
                    request = request.continuation_token(token);
                }
                _ => bail!(Unavailable, "{}: the listing does not say that it is complete", self.url(folder)),
            }
        }
    }

    async fn delete(&self, key: &str) -> Result<()> {
        let send = || async {
            match self.client.delete_object().bucket(&*self.bucket).key(self.full(key)).send().await {
                Err(error) if error.code() != Some("NoSuchKey") => Err(failure(&error)),
                _ => Ok(()),
            }
        };
        self.patience.retry(send).await.context(self.url(key))
    }

    async fn unfinished(&self) -> Result<Vec<Unfinished>> {
        multipart::list(self).await.context(self)
    }

    async fn discard(&self, write: &Unfinished) -> Result<()> {
        multipart::abort(self, &write.key, write.upload_id.as_deref().unwrap_or_default()).await
    }

    fn patience(&self) -> Patience {
        self.patience
    }
}

impl fmt::Display for S3 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.url("").trim_end_matches('/'))
    }
}
