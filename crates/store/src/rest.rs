//! The HTTP that Azure and GCS share.
//!
//! object_store finds their credentials, but the requests are our own: it reports a missing bucket as a missing object,
//! leaves no way to name Azure's blocks, and puts URLs, which can hold a signature, into its errors.

use std::{ops::Range, time::Duration};

use bytes::Bytes;
use coldlog_common::error::{Error, Kind, Result, bail, with_causes};
use futures::{StreamExt, TryStreamExt};
use http::{Method, header, request::Builder};
use object_store::{
    RetryConfig,
    client::{HttpClient, HttpError, HttpRequest, HttpRequestBody, HttpResponse},
};
use url::Url;

use super::Download;

/// Far more than a page of a listing.
const MAX_DOCUMENT_BYTES: usize = 64 << 20;
/// Load balancers drop idle connections without a word.
const IDLE_TIMEOUT: Duration = Duration::from_secs(50);

#[derive(Clone)]
pub struct Client(HttpClient);

impl Client {
    /// Blocks, to read the system's certificates.
    pub fn new(ca: Option<&str>) -> Result<Self> {
        let wrong = |error: reqwest::Error| Error::new(Kind::Config, with_causes(&error));
        // A redirect would turn a write into a GET, whose success proves nothing.
        let builder = reqwest::Client::builder().redirect(reqwest::redirect::Policy::none());
        // HTTP/2 would put all parallel parts on one connection.
        let mut builder = builder.http1_only().pool_idle_timeout(IDLE_TIMEOUT).user_agent("coldlog");
        if let Some(ca) = ca {
            builder = builder.tls_certs_only(reqwest::Certificate::from_pem_bundle(ca.as_bytes()).map_err(wrong)?);
        }
        Ok(Self(HttpClient::new(builder.build().map_err(wrong)?)))
    }

    /// Any status is a reply. An error has no URL in it.
    pub async fn send(&self, request: HttpRequest) -> Result<HttpResponse> {
        self.0.execute(request).await.map_err(broken)
    }
}

fn broken(error: HttpError) -> Error {
    Error::new(Kind::Unavailable, with_causes(&error))
}

/// `base`, with each of `parts` escaped and added to its path.
pub fn url<'a>(base: &Url, parts: impl IntoIterator<Item = &'a str>, query: &[(&str, &str)]) -> Url {
    let mut url = base.clone();
    if let Ok(mut path) = url.path_segments_mut() {
        path.pop_if_empty().extend(parts);
    }
    let query = url::form_urlencoded::Serializer::new(String::new()).extend_pairs(query).finish();
    // Not every server reads `+` as a space.
    url.set_query(Some(query.replace('+', "%20").as_str()).filter(|query| !query.is_empty()));
    url
}

pub fn request(method: Method, url: &Url) -> Builder {
    http::Request::builder().method(method).uri(url.as_str())
}

pub fn ranged(url: &Url, range: Option<&Range<u64>>) -> Builder {
    let request = request(Method::GET, url);
    match range {
        Some(range) => request.header(header::RANGE, format!("bytes={}-{}", range.start, range.end.saturating_sub(1))),
        None => request,
    }
}

pub fn with_body(mut request: Builder, body: HttpRequestBody) -> Result<HttpRequest> {
    if matches!(request.method_ref(), Some(&Method::PUT | &Method::POST)) {
        request = request.header(header::CONTENT_LENGTH, body.content_length());
    }
    request.body(body).map_err(|error| Error::new(Kind::Config, format!("cannot make the request: {error}")))
}

pub fn header<'a>(reply: &'a HttpResponse, name: &str) -> Option<&'a str> {
    reply.headers().get(name)?.to_str().ok()
}

pub fn download(reply: HttpResponse, range: Option<&Range<u64>>) -> Result<Download> {
    let length = header(&reply, "content-length").and_then(|length| length.parse().ok());
    let object_size = Download::size_in_reply(header(&reply, "content-range"), length, range)?;
    let modified = header(&reply, "last-modified")
        .and_then(|time| jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(time).ok());
    Ok(Download {
        object_size,
        modified_ms: modified.map(|time| time.as_millisecond()),
        body: reply.into_body().bytes_stream().map_err(broken).boxed(),
    })
}

pub async fn document(reply: HttpResponse) -> Result<Bytes> {
    let mut chunks = reply.into_body().bytes_stream();
    let mut whole = Vec::new();
    while let Some(chunk) = chunks.try_next().await.map_err(broken)? {
        if whole.len() + chunk.len() > MAX_DOCUMENT_BYTES {
            bail!(Unavailable, "the reply is over {} MiB", MAX_DOCUMENT_BYTES >> 20);
        }
        whole.extend_from_slice(&chunk);
    }
    Ok(whole.into())
}

/// What a failed request's status alone says. A 404 is no proof that an object is absent.
pub fn kind_of(status: u16) -> Kind {
    match status {
        408 | 429 => Kind::Unavailable,
        300..=499 | 501 => Kind::Refused,
        _ => Kind::Unavailable,
    }
}

/// For requests for tokens, which `Patience` repeats along with the request that needs them.
pub fn no_retries() -> RetryConfig {
    RetryConfig { max_retries: 0, ..RetryConfig::default() }
}

pub fn no_token(error: object_store::Error) -> Error {
    let error = Error::new(Kind::Unavailable, format!("cannot get credentials: {}", with_causes(&error)));
    error.with_advice("check the store's credentials, and that this machine can reach the service that issues them")
}

/// A blank variable is an unset one.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// A name in a listing of `folder`. One from elsewhere means that the reply is not to be trusted.
pub fn inside<'a>(folder: &str, key: &'a str) -> Result<&'a str> {
    key.strip_prefix(folder).ok_or_else(|| Error::new(Kind::Unavailable, format!("the listing strays to {key:?}")))
}
