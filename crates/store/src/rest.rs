//! The HTTP client that the Azure and GCS back ends share. The mirror also uses it for catalogs and registries.
//!
//! The `object_store` crate finds the credentials, but coldlog builds the requests itself. `object_store` reports a
//! missing bucket as a missing object, cannot choose the ids of Azure's blocks, and puts URLs into its errors even when
//! they contain a signature.

use std::{ops::Range, time::Duration};

use bytes::Bytes;
use coldlog_common::error::{Error, Kind, Result, bail, with_causes};
use futures::{StreamExt, TryStreamExt};
use http::{Method, header, request::Builder};
use object_store::{
    RetryConfig,
    client::{HttpClient, HttpError, HttpRequest, HttpRequestBody, HttpResponse},
};
use reqwest::redirect::Policy;
use url::Url;

use crate::{
    Download,
    failure::external_error,
    store::{object_size_in_reply, range_header},
    throttling::parse_http_date_ms,
};

/// The limit on a reply that is read into memory. It is far above the size of a listing page.
const MAX_BODY_BYTES: usize = 64 << 20;
/// How long an idle connection is kept. Load balancers silently drop connections that stay idle for longer.
const IDLE_TIMEOUT: Duration = Duration::from_secs(50);

/// An HTTP/1.1 client with a connection pool. It has no timeouts or retries, and does not follow redirects.
#[derive(Clone)]
pub struct Client(HttpClient);

impl Client {
    /// Creates a client that trusts the PEM certificates in `ca`, or else the system's. This blocks to read them.
    pub fn new(ca: Option<&str>) -> Result<Self> {
        // A redirect would turn a write into a GET, whose success proves nothing.
        Ok(Self(HttpClient::new(reqwest_client(ca, Policy::none())?)))
    }

    /// Sends a request and returns the reply, whatever its status. An error does not contain the URL.
    pub async fn send(&self, request: HttpRequest) -> Result<HttpResponse> {
        self.0.execute(request).await.map_err(transport_error)
    }
}

/// Creates the library's client. This blocks to read the system's certificates.
pub(crate) fn reqwest_client(ca: Option<&str>, redirects: Policy) -> Result<reqwest::Client> {
    let invalid = |error: reqwest::Error| external_error(Kind::Config, with_causes(&error));
    // HTTP/2 would put all parallel parts on one connection.
    let builder = reqwest::Client::builder().redirect(redirects).http1_only();
    let mut builder = builder.pool_idle_timeout(IDLE_TIMEOUT).user_agent("coldlog");
    if let Some(ca) = ca {
        builder = builder.tls_certs_only(reqwest::Certificate::from_pem_bundle(ca.as_bytes()).map_err(invalid)?);
    }
    builder.build().map_err(invalid)
}

fn transport_error(error: HttpError) -> Error {
    external_error(Kind::Unavailable, with_causes(&error))
}

/// Returns `base` with the given query, and with each of `parts` escaped and appended to its path.
pub(crate) fn url<'a>(base: &Url, parts: impl IntoIterator<Item = &'a str>, query: &[(&str, &str)]) -> Url {
    let mut url = base.clone();
    if let Ok(mut path) = url.path_segments_mut() {
        path.pop_if_empty().extend(parts);
    }
    let query = url::form_urlencoded::Serializer::new(String::new()).extend_pairs(query).finish();
    // Not every server reads `+` as a space.
    url.set_query(Some(query.replace('+', "%20").as_str()).filter(|query| !query.is_empty()));
    url
}

pub(crate) fn request(method: Method, url: &Url) -> Builder {
    http::Request::builder().method(method).uri(url.as_str())
}

/// Starts a GET request for a whole object or a range of it.
pub(crate) fn get_request(url: &Url, range: Option<&Range<u64>>) -> Builder {
    let request = request(Method::GET, url);
    match range {
        Some(range) => request.header(header::RANGE, range_header(range)),
        None => request,
    }
}

/// Completes a request with its body, and sets `Content-Length` for a PUT or a POST.
pub fn with_body(mut request: Builder, body: HttpRequestBody) -> Result<HttpRequest> {
    if matches!(request.method_ref(), Some(&Method::PUT | &Method::POST)) {
        request = request.header(header::CONTENT_LENGTH, body.content_length());
    }
    request.body(body).map_err(|error| Error::new(Kind::Config, format!("cannot build the request: {error}")))
}

pub(crate) fn header<'a>(reply: &'a HttpResponse, name: &str) -> Option<&'a str> {
    reply.headers().get(name)?.to_str().ok()
}

/// Converts the successful reply to a GET into a download.
pub(crate) fn download(reply: HttpResponse, range: Option<&Range<u64>>) -> Result<Download> {
    let length = header(&reply, "content-length").and_then(|length| length.parse().ok());
    Ok(Download {
        object_size: object_size_in_reply(header(&reply, "content-range"), length, range)?,
        modified_ms: header(&reply, "last-modified").and_then(parse_http_date_ms),
        body: reply.into_body().bytes_stream().map_err(transport_error).boxed(),
    })
}

/// Reads a reply's body into memory. Fails if the body is larger than 64 MiB.
pub async fn read_body(reply: HttpResponse) -> Result<Bytes> {
    let mut chunks = reply.into_body().bytes_stream();
    let mut body = Vec::new();
    while let Some(chunk) = chunks.try_next().await.map_err(transport_error)? {
        if body.len() + chunk.len() > MAX_BODY_BYTES {
            bail!(Unavailable, "the reply is over {} MiB", MAX_BODY_BYTES >> 20);
        }
        body.extend_from_slice(&chunk);
    }
    Ok(body.into())
}

/// Returns the error kind for an HTTP error status. A 404 is `Refused`, because the status alone does not prove that an
/// object is absent.
pub fn error_kind_for_status(status: u16) -> Kind {
    match status {
        408 | 429 => Kind::Unavailable,
        300..=499 | 501 => Kind::Refused,
        _ => Kind::Unavailable,
    }
}

/// Turns off `object_store`'s retries of token requests. `RetryPolicy` retries the request that needs the token.
pub(crate) fn no_retries() -> RetryConfig {
    RetryConfig { max_retries: 0, ..RetryConfig::default() }
}

/// Converts a failure to get an access token.
pub(crate) fn token_error(error: object_store::Error) -> Error {
    let message = format!("cannot get credentials: {}", with_causes(&error));
    external_error(Kind::Unavailable, message)
        .with_advice("check the store's credentials, and that this machine can reach the service that issues them")
}

/// Returns the trimmed value of an environment variable, or `None` if it is unset or blank.
pub(crate) fn env_var(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// Returns the name of a listed key relative to `directory`. A key outside the directory makes the reply invalid.
pub(crate) fn relative_name<'a>(directory: &str, key: &'a str) -> Result<&'a str> {
    match key.strip_prefix(directory) {
        Some(name) => Ok(name),
        None => bail!(Unavailable, "the listing has the key {key:?}, which is outside the requested prefix"),
    }
}
