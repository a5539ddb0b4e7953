//! Google Cloud Storage, through its JSON API. The store checks each body by CRC-32C.

mod compose;
mod login;

use std::{fmt, ops::Range, sync::Arc};

use async_trait::async_trait;
use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use coldlog_common::{
    error::{Context, Error, Kind, Result, bail},
    runtime,
    runtime::blocking,
};
use coldlog_format::kafka::batch::crc32c;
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

pub use self::login::check_service_account;
use super::{
    Chunks, Download, Filter, Patience, Status, Store, StoreSettings, Take, Unfinished, leftovers, rest,
    throttling::{ErrorReply, retry_after},
};

#[derive(Clone)]
pub struct Gcs {
    client: rest::Client,
    endpoint: Url,
    credentials: Option<GcpCredentialProvider>,
    bucket: Arc<str>,
    prefix: Arc<str>,
    patience: Patience,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Page {
    /// Required, since nothing else tells an empty listing from any other JSON.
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

/// What an object has to hold.
#[derive(Clone, Copy)]
struct Content {
    size: u64,
    crc32c: u32,
}

impl Content {
    fn of(body: &[u8]) -> Self {
        Self { size: body.len() as u64, crc32c: crc32c(body) }
    }

    fn checksum(self) -> String {
        STANDARD.encode(self.crc32c.to_be_bytes())
    }

    /// Against the reply to a write, which describes the new object.
    async fn check(self, reply: HttpResponse) -> Result<()> {
        let object: Value = parse(reply).await?;
        if size_of(&object) != Some(self.size) || object["crc32c"] != self.checksum() {
            bail!(Unavailable, "the stored object's size or checksum is not that of the {} bytes sent", self.size);
        }
        Ok(())
    }
}

impl Gcs {
    pub async fn new(bucket: &str, prefix: &str, settings: &StoreSettings, patience: Patience) -> Result<Self> {
        let bucket = Arc::<str>::from(bucket);
        let prefix = prefix.into();
        let settings = settings.clone();
        blocking(move || {
            let (endpoint, credentials) = login::access(&bucket, &settings)?;
            Ok(Self {
                client: rest::Client::new(settings.ca.as_deref())?,
                endpoint,
                credentials,
                bucket,
                prefix,
                patience,
            })
        })
        .await
    }

    fn full(&self, key: &str) -> String {
        format!("{}{key}", self.prefix)
    }

    fn name(&self, key: &str) -> String {
        format!("gs://{}/{}", self.bucket, self.full(key))
    }

    fn objects(&self) -> [&str; 5] {
        ["storage", "v1", "b", &self.bucket, "o"]
    }

    fn object(&self, key: &str, query: &[(&str, &str)]) -> Url {
        rest::url(&self.endpoint, self.objects().into_iter().chain([self.full(key).as_str()]), query)
    }

    async fn send(&self, mut request: Builder, body: HttpRequestBody) -> Result<HttpResponse> {
        if let Some(credentials) = &self.credentials {
            let token = credentials.get_credential().await.map_err(rest::no_token)?;
            request = request.header(header::AUTHORIZATION, format!("Bearer {}", token.bearer));
        }
        self.client.send(rest::with_body(request, body)?).await
    }

    async fn ask(&self, method: Method, url: &Url) -> Result<HttpResponse> {
        self.send(rest::request(method, url), HttpRequestBody::empty()).await
    }

    async fn insert(&self, key: &str, body: Bytes, only_if_new: bool) -> Result<Content> {
        let content = Content::of(&body);
        let mut query = vec![("uploadType", "multipart")];
        query.extend(only_if_new.then_some(("ifGenerationMatch", "0")));
        let url = rest::url(&self.endpoint, ["upload"].into_iter().chain(self.objects()), &query);
        let boundary = format!("{:016x}{:016x}", runtime::random(), runtime::random());
        let metadata = json!({"name": self.full(key), "crc32c": content.checksum()});
        let before = format!(
            "--{boundary}\r\nContent-Type: application/json\r\n\r\n{metadata}\r\n\
             --{boundary}\r\nContent-Type: application/octet-stream\r\n\r\n"
        );
        let payload = PutPayload::from_iter([before.into(), body, Bytes::from(format!("\r\n--{boundary}--\r\n"))]);
        let send = || async {
            let kind = format!("multipart/related; boundary={boundary}");
            let request = rest::request(Method::POST, &url).header(header::CONTENT_TYPE, kind);
            match self.send(request, payload.clone().into()).await? {
                reply if only_if_new && reply.status() == 412 => Ok(()),
                reply => content.check(reply).await,
            }
        };
        self.patience.retry(send).await.map(|()| content)
    }

    /// A missing bucket and a missing object both give 404, and differ only in their wording. A listing tells for sure.
    async fn confirm_absent(&self, key: &str) -> Result<()> {
        let full = self.full(key);
        if self.list_page(&[("prefix", &full), ("maxResults", "1")]).await?.items.iter().any(|item| item.name == full) {
            bail!(Unavailable, "HTTP 404, for an object that is listed");
        }
        Ok(())
    }

    async fn get_object(&self, key: &str, range: Option<&Range<u64>>) -> Result<Download> {
        let request = rest::ranged(&self.object(key, &[("alt", "media")]), range);
        let reply = self.send(request, HttpRequestBody::empty()).await?;
        match reply.status().as_u16() {
            200 | 206 => rest::download(reply, range),
            404 => self.confirm_absent(key).await.and(Err(Error::new(Kind::NotFound, "no such object"))),
            416 => match size_of(&parse(self.ask(Method::GET, &self.object(key, &[])).await?).await?) {
                Some(object_size) => Ok(Download { object_size, modified_ms: None, body: stream::empty().boxed() }),
                None => bail!(Unavailable, "the reply gives no size"),
            },
            _ => Err(failure(reply).await),
        }
    }

    async fn list_page(&self, query: &[(&str, &str)]) -> Result<Page> {
        let mut query = [query, &[("fields", "kind,items(name),prefixes,nextPageToken")]].concat();
        query.retain(|(_, value)| !value.is_empty());
        match self.ask(Method::GET, &rest::url(&self.endpoint, self.objects(), &query)).await? {
            reply if reply.status() == 404 => Err(failure(reply).await.context("no such bucket")),
            reply => parse(reply).await,
        }
    }

    async fn list_folder(&self, folder: &str, filter: Filter<'_>, take: Take<'_>) -> Result<()> {
        let full = self.full(folder);
        let (prefix, start) = match filter {
            Filter::All => (full.clone(), String::new()),
            Filter::StartingWith(start) => (format!("{full}{start}"), String::new()),
            Filter::After(last) => (full.clone(), format!("{full}{last}")),
        };
        let query = [("delimiter", "/"), ("maxResults", "1000"), ("prefix", &prefix), ("startOffset", &start)];
        let mut token = String::new();
        loop {
            let query = [&query[..], &[("pageToken", &token)]].concat();
            let page = self.patience.retry(|| self.list_page(&query)).await?;
            for key in page.items.iter().map(|item| &item.name).chain(&page.prefixes) {
                filter.offer(rest::inside(&full, key)?, take);
            }
            match page.next_page_token {
                next if next.is_empty() => break,
                next if next == token => bail!(Unavailable, "the listing does not advance"),
                next => token = next,
            }
        }
        Ok(())
    }
}

fn size_of(object: &Value) -> Option<u64> {
    object["size"].as_str()?.parse().ok()
}

async fn parse<T: DeserializeOwned>(reply: HttpResponse) -> Result<T> {
    if !reply.status().is_success() {
        return Err(failure(reply).await);
    }
    serde_json::from_slice(&rest::document(reply).await?)
        .map_err(|error| Error::new(Kind::Unavailable, format!("the reply is not the store's: {error}")))
}

async fn failure(reply: HttpResponse) -> Error {
    let status = reply.status().as_u16();
    let retry_after = retry_after(|name| rest::header(&reply, name));
    let body = rest::document(reply).await.unwrap_or_default();
    let document: Value = serde_json::from_slice(&body).unwrap_or_default();
    // A download's error is plain text. A page from a proxy is left out, since it may quote the request.
    let plain = str::from_utf8(&body).ok().filter(|text| !text.contains('<')).and_then(|text| text.lines().next());
    let message = document["error"]["message"].as_str().or(plain).unwrap_or("no message");
    let is_damaged = status == 400 && message.to_ascii_lowercase().contains("crc32c");
    let kind = if is_damaged { Kind::Unavailable } else { rest::kind_of(status) };
    let code = document["error"]["errors"][0]["reason"].as_str().unwrap_or_default();
    ErrorReply { status, code, message, retry_after }.error(kind, format!("HTTP {status}: {message:.500}"))
}

#[async_trait]
impl Store for Gcs {
    async fn put(&self, key: &str, body: Bytes) -> Result<()> {
        self.insert(key, body, false).await.map(drop).context(self.name(key))
    }

    async fn put_new(&self, key: &str, body: Bytes) -> Result<()> {
        self.insert(key, body, true).await.map(drop).context(self.name(key))
    }

    async fn put_parts(&self, key: &str, parts: Chunks<'_>) -> Result<()> {
        compose::put(self, key, parts).await
    }

    async fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Download> {
        self.get_object(key, range.as_ref()).await.context(self.name(key))
    }

    async fn list_each(&self, folder: &str, filter: Filter<'_>, take: Take<'_>) -> Result<()> {
        self.list_folder(folder, filter, take).await.context(self.name(folder))
    }

    async fn delete(&self, key: &str) -> Result<()> {
        let url = self.object(key, &[]);
        let send = || async {
            match self.ask(Method::DELETE, &url).await? {
                reply if reply.status().is_success() => Ok(()),
                reply if reply.status() == 404 => self.confirm_absent(key).await,
                reply => Err(failure(reply).await),
            }
        };
        self.patience.retry(send).await.context(self.name(key))
    }

    async fn status(&self, key: &str) -> Result<Status> {
        let ask = || async {
            let reply = self.ask(Method::GET, &self.object(key, &[])).await?;
            if reply.status() == 404 {
                return self.confirm_absent(key).await.and(Err(Error::new(Kind::NotFound, "no such object")));
            }
            let object: Value = parse(reply).await?;
            let modified = object["updated"].as_str().and_then(|time| time.parse::<jiff::Timestamp>().ok());
            let size = size_of(&object).ok_or_else(|| Error::new(Kind::Unavailable, "the reply gives no size"))?;
            Ok(Status { size, modified_ms: modified.map(|time| time.as_millisecond()) })
        };
        self.patience.retry(ask).await.context(self.name(key))
    }

    async fn unfinished(&self) -> Result<Vec<Unfinished>> {
        let names = self.list(compose::FOLDER, Filter::All).await?;
        leftovers::dated(self, names.iter().map(|name| format!("{}{name}", compose::FOLDER)).collect()).await
    }

    fn patience(&self) -> Patience {
        self.patience
    }
}

impl fmt::Display for Gcs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name("").trim_end_matches('/'))
    }
}
