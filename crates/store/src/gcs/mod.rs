//! The back end for Google Cloud Storage, through its JSON API. The server checks each body against a CRC-32C.

mod auth;
mod bucket;
mod compose;

use std::{fmt, ops::Range, sync::Arc};

use async_trait::async_trait;
use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use coldlog_common::{
    error::{Error, Kind, Result, bail},
    runtime,
    runtime::blocking,
};
use futures::{StreamExt, stream};
use http::{Method, header, request::Builder};
use object_store::{
    PutPayload,
    client::{HttpRequestBody, HttpResponse},
    gcp::GcpCredentialProvider,
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use url::Url;

use crate::{
    BucketReview, Chunks, Download, Filter, NameVisitor, ObjectStatus, RetryPolicy, Store, StoreFailure, StoreSettings,
    UnfinishedUpload, rest, temporary,
    throttling::{ErrorReply, retry_after},
};

#[derive(Clone)]
pub struct GcsStore {
    client: rest::Client,
    endpoint: Url,
    credentials: Option<GcpCredentialProvider>,
    bucket: Arc<str>,
    prefix: Arc<str>,
    retry_policy: RetryPolicy,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ListingPage {
    /// The value is unused, but the field must be present. Otherwise unrelated JSON would parse as an empty listing.
    #[serde(rename = "kind")]
    _kind: String,
    #[serde(default)]
    items: Vec<Item>,
    #[serde(default)]
    prefixes: Vec<String>,
    #[serde(default)]
    next_page_token: String,
}

#[derive(Deserialize)]
struct Item {
    name: String,
}

/// The size and checksum that a stored object must have.
#[derive(Clone, Copy)]
struct Digest {
    size: u64,
    crc32c: u32,
}

impl Digest {
    fn of(body: &[u8]) -> Self {
        Self { size: body.len() as u64, crc32c: crc_fast::crc32_iscsi(body) }
    }

    fn checksum(self) -> String {
        STANDARD.encode(self.crc32c.to_be_bytes())
    }

    /// Checks that the reply to a write describes an object with this size and checksum.
    async fn check(self, reply: HttpResponse) -> Result<()> {
        let object: Value = parse_json(reply).await?;
        if object_size(&object) != Some(self.size) || object["crc32c"] != self.checksum() {
            let message = format!("the stored object's size or checksum does not match the {} bytes sent", self.size);
            return Err(Error::new(Kind::Unavailable, message).with_source(StoreFailure::Checksum));
        }
        Ok(())
    }
}

impl GcsStore {
    pub async fn new(bucket: &str, prefix: &str, settings: &StoreSettings, retry_policy: RetryPolicy) -> Result<Self> {
        let bucket = Arc::<str>::from(bucket);
        let prefix = prefix.into();
        let settings = settings.clone();
        blocking(move || {
            let (endpoint, credentials) = auth::resolve(&bucket, &settings)?;
            Ok(Self {
                client: rest::Client::new(settings.ca.as_deref())?,
                endpoint,
                credentials,
                bucket,
                prefix,
                retry_policy,
            })
        })
        .await
    }

    fn full_key(&self, key: &str) -> String {
        format!("{}{key}", self.prefix)
    }

    /// Returns the path of the bucket's collection of objects in the JSON API.
    fn objects_path(&self) -> [&str; 5] {
        ["storage", "v1", "b", &self.bucket, "o"]
    }

    fn object_url(&self, key: &str, query: &[(&str, &str)]) -> Url {
        rest::url(&self.endpoint, self.objects_path().into_iter().chain([self.full_key(key).as_str()]), query)
    }

    async fn send(&self, mut request: Builder, body: HttpRequestBody) -> Result<HttpResponse> {
        if let Some(credentials) = &self.credentials {
            let token = credentials.get_credential().await.map_err(rest::token_error)?;
            request = request.header(header::AUTHORIZATION, format!("Bearer {}", token.bearer));
        }
        self.client.send(rest::with_body(request, body)?).await
    }

    async fn send_empty(&self, method: Method, url: &Url) -> Result<HttpResponse> {
        self.send(rest::request(method, url), HttpRequestBody::empty()).await
    }

    /// Uploads an object in one request, with retries.
    async fn insert(&self, key: &str, body: Bytes, only_if_new: bool) -> Result<Digest> {
        let digest = Digest::of(&body);
        let mut query = vec![("uploadType", "multipart")];
        query.extend(only_if_new.then_some(("ifGenerationMatch", "0")));
        let url = rest::url(&self.endpoint, ["upload"].into_iter().chain(self.objects_path()), &query);
        let boundary = format!("{:016x}{:016x}", runtime::random(), runtime::random());
        let metadata = json!({"name": self.full_key(key), "crc32c": digest.checksum()});
        let before = format!(
            "--{boundary}\r\nContent-Type: application/json\r\n\r\n{metadata}\r\n\
             --{boundary}\r\nContent-Type: application/octet-stream\r\n\r\n"
        );
        let payload = PutPayload::from_iter([before.into(), body, Bytes::from(format!("\r\n--{boundary}--\r\n"))]);
        let send = || async {
            let content_type = format!("multipart/related; boundary={boundary}");
            let request = rest::request(Method::POST, &url).header(header::CONTENT_TYPE, content_type);
            match self.send(request, payload.clone().into()).await? {
                reply if only_if_new && reply.status() == 412 => Ok(()),
                reply => digest.check(reply).await,
            }
        };
        self.retry_policy.retry(send).await.map(|()| digest)
    }

    /// Confirms with a listing that a 404 meant a missing object. GCS also answers 404 for a missing bucket, and the
    /// two replies differ only in their message.
    async fn confirm_absent(&self, key: &str) -> Result<()> {
        let full = self.full_key(key);
        if self.list_page(&[("prefix", &full), ("maxResults", "1")]).await?.items.iter().any(|item| item.name == full) {
            bail!(Unavailable, "HTTP 404, for an object that is listed");
        }
        Ok(())
    }

    async fn get_object(&self, key: &str, range: Option<&Range<u64>>) -> Result<Download> {
        let request = rest::get_request(&self.object_url(key, &[("alt", "media")]), range);
        let reply = self.send(request, HttpRequestBody::empty()).await?;
        match reply.status().as_u16() {
            200 | 206 => rest::download(reply, range),
            404 => self.confirm_absent(key).await.and(Err(Error::new(Kind::NotFound, "no such object"))),
            // The range starts beyond the object's end.
            416 => {
                match object_size(&parse_json(self.send_empty(Method::GET, &self.object_url(key, &[])).await?).await?) {
                    Some(object_size) => Ok(Download { object_size, modified_ms: None, body: stream::empty().boxed() }),
                    None => bail!(Unavailable, "the reply has no object size"),
                }
            }
            _ => Err(gcs_error(reply).await),
        }
    }

    async fn list_page(&self, query: &[(&str, &str)]) -> Result<ListingPage> {
        let mut query = [query, &[("fields", "kind,items(name),prefixes,nextPageToken")]].concat();
        query.retain(|(_, value)| !value.is_empty());
        match self.send_empty(Method::GET, &rest::url(&self.endpoint, self.objects_path(), &query)).await? {
            reply if reply.status() == 404 => {
                Err(gcs_error(reply).await.context("no such bucket").with_source(StoreFailure::BucketMissing))
            }
            reply => parse_json(reply).await,
        }
    }

    async fn list_directory(&self, directory: &str, filter: Filter<'_>, visit: NameVisitor<'_>) -> Result<()> {
        let full = self.full_key(directory);
        let (prefix, start) = match filter {
            Filter::All => (full.clone(), String::new()),
            Filter::StartingWith(start) => (format!("{full}{start}"), String::new()),
            Filter::After(last) => (full.clone(), format!("{full}{last}")),
        };
        let query = [("delimiter", "/"), ("maxResults", "1000"), ("prefix", &prefix), ("startOffset", &start)];
        let mut token = String::new();
        loop {
            let query = [&query[..], &[("pageToken", &token)]].concat();
            let page = self.retry_policy.retry(|| self.list_page(&query)).await?;
            for key in page.items.iter().map(|item| &item.name).chain(&page.prefixes) {
                filter.visit_if_selected(rest::relative_name(&full, key)?, visit);
            }
            match page.next_page_token {
                next if next.is_empty() => break,
                next if next == token => {
                    bail!(Unavailable, "the listing does not advance: the server returned the same page token twice")
                }
                next => token = next,
            }
        }
        Ok(())
    }
}

fn object_size(object: &Value) -> Option<u64> {
    object["size"].as_str()?.parse().ok()
}

async fn parse_json<T: DeserializeOwned>(reply: HttpResponse) -> Result<T> {
    if !reply.status().is_success() {
        return Err(gcs_error(reply).await);
    }
    serde_json::from_slice(&rest::read_body(reply).await?)
        .map_err(|error| Error::new(Kind::Unavailable, format!("the reply is not the JSON that GCS sends: {error}")))
}

/// Converts an error reply.
async fn gcs_error(reply: HttpResponse) -> Error {
    let status = reply.status().as_u16();
    let retry_after = retry_after(|name| rest::header(&reply, name));
    let body = rest::read_body(reply).await.unwrap_or_default();
    let document: Value = serde_json::from_slice(&body).unwrap_or_default();
    // A failed download has a plain-text body instead of JSON. A body that looks like HTML is left out, because a
    // proxy's error page may quote the request.
    let plain = str::from_utf8(&body).ok().filter(|text| !text.contains('<')).and_then(|text| text.lines().next());
    let message = document["error"]["message"].as_str().or(plain).unwrap_or("no message");
    let is_checksum_mismatch = status == 400 && message.to_ascii_lowercase().contains("crc32c");
    let kind = if is_checksum_mismatch { Kind::Unavailable } else { rest::error_kind_for_status(status) };
    let code = document["error"]["errors"][0]["reason"].as_str().unwrap_or_default();
    ErrorReply { status, code, message, retry_after }.to_error(kind, format!("HTTP {status}: {message:.500}"))
}

#[async_trait]
impl Store for GcsStore {
    async fn put(&self, key: &str, body: Bytes) -> Result<()> {
        self.insert(key, body, false).await.map(drop)
    }

    async fn put_new(&self, key: &str, body: Bytes) -> Result<()> {
        self.insert(key, body, true).await.map(drop)
    }

    async fn put_parts(&self, key: &str, parts: Chunks<'_>) -> Result<()> {
        compose::put(self, key, parts).await
    }

    async fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Download> {
        self.get_object(key, range.as_ref()).await
    }

    async fn list_each(&self, directory: &str, filter: Filter<'_>, visit: NameVisitor<'_>) -> Result<()> {
        self.list_directory(directory, filter, visit).await
    }

    async fn delete(&self, key: &str) -> Result<()> {
        let url = self.object_url(key, &[]);
        let send = || async {
            match self.send_empty(Method::DELETE, &url).await? {
                reply if reply.status().is_success() => Ok(()),
                reply if reply.status() == 404 => self.confirm_absent(key).await,
                reply => Err(gcs_error(reply).await),
            }
        };
        self.retry_policy.retry(send).await
    }

    async fn status(&self, key: &str) -> Result<ObjectStatus> {
        let send = || async {
            let reply = self.send_empty(Method::GET, &self.object_url(key, &[])).await?;
            if reply.status() == 404 {
                return self.confirm_absent(key).await.and(Err(Error::new(Kind::NotFound, "no such object")));
            }
            let object: Value = parse_json(reply).await?;
            let modified = object["updated"].as_str().and_then(|time| time.parse::<jiff::Timestamp>().ok());
            let size =
                object_size(&object).ok_or_else(|| Error::new(Kind::Unavailable, "the reply has no object size"))?;
            Ok(ObjectStatus { size, modified_ms: modified.map(|time| time.as_millisecond()) })
        };
        self.retry_policy.retry(send).await
    }

    async fn list_unfinished(&self) -> Result<Vec<UnfinishedUpload>> {
        let names = self.list(compose::PARTS_PREFIX, Filter::All).await?;
        let keys = names.iter().map(|name| format!("{}{name}", compose::PARTS_PREFIX)).collect();
        temporary::with_modification_times(self, keys).await
    }

    async fn review_bucket(&self) -> BucketReview {
        bucket::review(self).await
    }

    fn retry_policy(&self) -> RetryPolicy {
        self.retry_policy
    }
}

impl fmt::Display for GcsStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(format!("gs://{}/{}", self.bucket, self.prefix).trim_end_matches('/'))
    }
}
