//! Writes files to WebHDFS. opendal can neither have the DataNodes sync a file to disk, nor rename it.

use std::convert::Infallible;

use bytes::Bytes;
use coldlog_common::error::{Error, Kind, Result, bail, with_causes};
use futures::{SinkExt, StreamExt, TryStreamExt, channel::mpsc, future};
use http::{StatusCode, header};
use reqwest::{Body, Client, RequestBuilder, Response, redirect::Policy};
use serde_json::Value;
use url::Url;

use crate::{Chunks, OpendalLocation, RetryPolicy, failure::external_error, parse_endpoint, rest};

pub struct WebHdfsWriter {
    client: Client,
    endpoint: Url,
    /// The query parameters that identify the caller.
    login: Vec<(&'static str, String)>,
    retry_policy: RetryPolicy,
}

impl WebHdfsWriter {
    /// Creates a client that logs in like an operator with these `options`. This blocks to read certificates.
    pub fn new(
        endpoint: &str,
        location: &OpendalLocation,
        options: &[(&'static str, String)],
        ca: Option<&str>,
        retry_policy: RetryPolicy,
    ) -> Result<Self> {
        let token = options.iter().find(|(key, _)| *key == "delegation").cloned();
        let login = location.user.clone().map(|user| ("user.name", user)).into_iter().chain(token).collect();
        let client = rest::reqwest_client(ca, Policy::none())?;
        Ok(Self { client, endpoint: parse_endpoint(endpoint)?, login, retry_policy })
    }

    /// Writes a file in one request, and returns its size. The DataNodes never sync what is appended to a file. The
    /// path is relative to the file system's root.
    pub async fn create(&self, path: &str, mut parts: Chunks<'_>) -> Result<u64> {
        let policy = self.retry_policy;
        let request = self.put(path, &[("op", "CREATE"), ("createflag", "create,sync_block")]);
        let redirect = policy.once(send(request, StatusCode::TEMPORARY_REDIRECT)).await?;
        let Some(data_node) = redirect.headers().get(header::LOCATION).and_then(|url| url.to_str().ok()) else {
            bail!(Unavailable, "the NameNode named no DataNode to write to");
        };
        let (mut sender, body) = mpsc::channel::<Bytes>(0);
        let request = self.client.put(data_node).header(header::CONTENT_TYPE, "application/octet-stream");
        let upload = send(request.body(Body::wrap_stream(body.map(Ok::<_, Infallible>))), StatusCode::CREATED);
        let feed = async move {
            let mut size = 0;
            while let Some(part) = parts.try_next().await? {
                size += part.len() as u64;
                let closed = |_| Error::new(Kind::Unavailable, "the DataNode closed the connection");
                // The request must not hold one of the caller's buffers while it waits for the next.
                let copy = Bytes::copy_from_slice(&part);
                drop(part);
                policy.once(async { sender.send(copy).await.map_err(closed) }).await?;
            }
            Result::<_>::Ok(size)
        };
        match future::select(Box::pin(upload), Box::pin(feed)).await {
            future::Either::Left((reply, _)) => {
                reply?;
                bail!(Unavailable, "the DataNode answered before it had the whole file")
            }
            future::Either::Right((size, upload)) => {
                let size = size?;
                policy.once(upload).await.map(|_| size)
            }
        }
    }

    /// Replaces the file `to` with the file `from` in one step.
    pub async fn rename(&self, from: &str, to: &str) -> Result<()> {
        let request =
            self.put(from, &[("op", "RENAME"), ("destination", &format!("/{to}")), ("renameoptions", "OVERWRITE")]);
        let reply = send(request, StatusCode::OK).await?.bytes().await.map_err(transport_error)?;
        // A gateway that ignores `renameoptions` answers in this way if the destination exists.
        if serde_json::from_slice::<Value>(&reply).is_ok_and(|reply| reply["boolean"] == false) {
            bail!(Refused, "the server cannot replace a file by renaming another; use the NameNode's own HTTP address");
        }
        Ok(())
    }

    fn put(&self, path: &str, parameters: &[(&str, &str)]) -> RequestBuilder {
        let mut query = parameters.to_vec();
        query.extend(self.login.iter().map(|(key, value)| (*key, value.as_str())));
        let url = rest::url(&self.endpoint, ["webhdfs", "v1"].into_iter().chain(path.split('/')), &query);
        self.client.put(url).header(header::CONTENT_LENGTH, 0)
    }
}

/// Sends a request, and fails with the server's message unless the reply has the expected status.
async fn send(request: RequestBuilder, expected: StatusCode) -> Result<Response> {
    let reply = request.send().await.map_err(transport_error)?;
    let status = reply.status();
    if status == expected {
        return Ok(reply);
    }
    let body: Value = serde_json::from_slice(&reply.bytes().await.map_err(transport_error)?).unwrap_or_default();
    let message = body["RemoteException"]["message"].as_str().unwrap_or("no message");
    let is_temporary = body["RemoteException"]["exception"].as_str().is_some_and(is_temporary);
    let kind = if is_temporary { Kind::Unavailable } else { rest::error_kind_for_status(status.as_u16()) };
    Err(external_error(kind, format!("HTTP {}: {message:.500}", status.as_u16())))
}

/// Returns true if the text names an exception of a NameNode that is starting or on standby. Those come with HTTP 403.
pub fn is_temporary(text: &str) -> bool {
    ["StandbyException", "SafeModeException", "RetriableException"].iter().any(|name| text.contains(name))
}

/// Leaves out the URL, which can have a token.
fn transport_error(error: reqwest::Error) -> Error {
    external_error(Kind::Unavailable, with_causes(&error.without_url()))
}
