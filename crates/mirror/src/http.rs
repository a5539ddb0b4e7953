//! A blocking JSON-over-HTTP client for catalogs and schema registries.

use std::time::Duration;

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use coldlog_common::error::{Error, Kind, Result};
use coldlog_kafka_client::Login;
use coldlog_store::{RetryPolicy, rest};
use http::{HeaderMap, Method};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::blocking_pool::block_on;

const TIMEOUT: Duration = Duration::from_secs(30);

/// An HTTP client with a timeout and fixed extra headers.
#[derive(Clone)]
pub struct Http {
    client: rest::Client,
    /// The timeout of each attempt.
    pub timeout: Duration,
    /// The headers that are sent with every request.
    pub extra_headers: HeaderMap,
}

/// The status and the whole body of an HTTP response.
pub struct Reply {
    pub status: u16,
    pub body: Bytes,
}

/// The status of a failed request, kept as the source of its error.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("HTTP {0}")]
pub struct HttpStatus(pub u16);

pub type Headers = Vec<(&'static str, String)>;

impl Http {
    /// Creates a client, with the certificate authority in `ca` if it is given.
    pub fn new(ca: Option<&str>) -> Result<Self> {
        Ok(Self { client: rest::Client::new(ca)?, timeout: TIMEOUT, extra_headers: HeaderMap::new() })
    }

    /// Sends a request that is safe to repeat, and retries if the server is busy or down. A request with a body is a
    /// POST.
    pub fn send_with_retries(&self, url: &str, headers: &Headers, body: Option<Bytes>) -> Result<Reply> {
        block_on(RetryPolicy::new(self.timeout).retry(|| async {
            let reply = self.exchange(url, headers, body.clone()).await?;
            reply.failure().filter(Error::is_transient).map_or(Ok(reply), Err)
        }))
    }

    /// Sends a POST request once.
    pub fn post(&self, url: &str, headers: &Headers, body: Bytes, timeout: Duration) -> Result<Reply> {
        block_on(RetryPolicy::new(timeout).once(self.exchange(url, headers, Some(body))))
    }

    async fn exchange(&self, url: &str, headers: &Headers, body: Option<Bytes>) -> Result<Reply> {
        let request = http::Request::builder().method(if body.is_some() { Method::POST } else { Method::GET }).uri(url);
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, value));
        let request = self.extra_headers.iter().fold(request, |request, (name, value)| request.header(name, value));
        let reply = self.client.send(rest::with_body(request, body.unwrap_or_default().into())?).await?;
        Ok(Reply { status: reply.status().as_u16(), body: rest::read_body(reply).await? })
    }
}

impl Reply {
    /// Returns the body as JSON, or null if it is not JSON.
    pub fn document(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }

    /// Returns the error that the status and body describe, or `None` if the request succeeded.
    pub fn failure(&self) -> Option<Error> {
        let kind = match self.status {
            200..=299 => return None,
            401 | 403 | 419 => Kind::Denied,
            404 => Kind::NotFound,
            409 => Kind::Conflict,
            status => rest::error_kind_for_status(status),
        };
        let document = self.document();
        let places = ["/error/message", "/message", "/Message", "/error_description", "/error"];
        let message = places.into_iter().find_map(|place| document.pointer(place)?.as_str());
        // Keep only the first line. After a wrong signature, AWS quotes the request and its session token in the
        // others.
        let message = message.and_then(|text| text.trim_start().lines().next());
        let status = HttpStatus(self.status);
        let detail = message.map(|text| format!(": {text}")).unwrap_or_default();
        Some(Error::new(kind, format!("{status}{detail}")).with_source(status))
    }

    /// Returns the reply if the request succeeded, and its error otherwise.
    pub fn checked(self) -> Result<Self> {
        self.failure().map_or(Ok(self), Err)
    }

    /// Parses a successful reply. A parse error does not quote the body, which may hold a secret.
    pub fn json<T: DeserializeOwned>(self) -> Result<T> {
        let invalid = |error: serde_json::Error| {
            Error::new(
                Kind::Unavailable,
                format!(
                    "the reply is not the JSON that was expected, at line {} column {}",
                    error.line(),
                    error.column()
                ),
            )
        };
        serde_json::from_slice(&self.checked()?.body).map_err(invalid)
    }
}

/// Escapes a path segment or a query value. Servers disagree on the meaning of `+`, so the result never contains it.
pub fn escape(text: &str) -> String {
    url::form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>().replace('+', "%20")
}

/// Returns the header for HTTP Basic authentication, or no header if there is no login.
pub fn basic_auth(login: Option<&Login>) -> Headers {
    let Some(Login { user, password }) = login else { return Headers::new() };
    let encoded = BASE64_STANDARD.encode(format!("{user}:{}", password.text()));
    vec![("authorization", format!("Basic {encoded}"))]
}
