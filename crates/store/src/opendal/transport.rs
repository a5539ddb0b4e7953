//! Sends opendal's requests. It retries each request of a write, and rejects a listing that opendal would misread.

use coldlog_common::error::{Kind, Result, bail};
use futures::stream;
use http::{Request, Response};
use opendal::{Buffer, ErrorKind, HttpBody, HttpTransport, raw::Operation};
use serde::Deserialize;

use super::opendal_error;
use crate::{
    RetryPolicy,
    throttling::{ErrorReply, retry_after},
};

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ErrorBody {
    code: String,
}

pub struct CheckedTransport<T> {
    pub inner: T,
    pub retry_policy: RetryPolicy,
    /// True if the service lists a bucket in the XML of S3.
    pub lists_in_xml: bool,
}

impl<T: HttpTransport> CheckedTransport<T> {
    async fn fetch_whole(&self, request: Request<Buffer>) -> Result<Response<Buffer>> {
        let (head, mut body) = self.inner.fetch(request).await.map_err(opendal_error)?.into_parts();
        Ok(Response::from_parts(head, body.to_buffer().await.map_err(opendal_error)?))
    }

    async fn write(&self, request: &Request<Buffer>) -> Result<Response<Buffer>> {
        let attempt = || async {
            let reply = self.fetch_whole(request.clone()).await?;
            let status = reply.status().as_u16();
            if status < 400 {
                return Ok(reply);
            }
            let body = String::from_utf8_lossy(&reply.body().to_bytes()).into_owned();
            let ErrorBody { code } = quick_xml::de::from_str(&body).unwrap_or_default();
            let retry_after = retry_after(|name| reply.headers().get(name)?.to_str().ok());
            let kind = if matches!(status, 408 | 500 | 502..=504) { Kind::Unavailable } else { Kind::Refused };
            let error = ErrorReply { status, code: &code, message: &body, retry_after }
                .to_error(kind, format!("HTTP {status}: {body:.500}"));
            // opendal interprets the other replies.
            if error.is_transient() { Err(error) } else { Ok(reply) }
        };
        self.retry_policy.retry(attempt).await
    }

    async fn list(&self, request: Request<Buffer>) -> Result<Response<Buffer>> {
        let reply = self.fetch_whole(request).await?;
        if reply.status().is_success() {
            check_listing(&reply.body().to_bytes())?;
        }
        Ok(reply)
    }
}

impl<T: HttpTransport> HttpTransport for CheckedTransport<T> {
    async fn fetch(&self, request: Request<Buffer>) -> opendal::Result<Response<HttpBody>> {
        let reply = match request.extensions().get::<Operation>() {
            Some(Operation::Write) => self.write(&request).await,
            Some(Operation::List) if self.lists_in_xml => self.list(request).await,
            _ => return self.inner.fetch(request).await,
        };
        let reply = reply.map_err(|error| {
            let kind = if error.is_throttled() { ErrorKind::RateLimited } else { ErrorKind::Unexpected };
            opendal::Error::new(kind, error.to_string())
        })?;
        Ok(reply.map(|body| HttpBody::new(stream::iter([Ok(body)]), None)))
    }
}

/// opendal takes any XML document for a listing, and any page without a marker for the last one.
fn check_listing(body: &[u8]) -> Result<()> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Page {
        is_truncated: bool,
        next_marker: Option<String>,
        next_continuation_token: Option<String>,
    }
    let Ok(page) = quick_xml::de::from_reader::<_, Page>(body) else {
        bail!(Unavailable, "the reply is not a listing of a bucket; check the store's endpoint");
    };
    if page.is_truncated && page.next_marker.into_iter().chain(page.next_continuation_token).all(|next| next.is_empty())
    {
        bail!(Unavailable, "the listing is incomplete, and does not say where it continues");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use parking_lot::Mutex;

    use super::*;

    /// Answers with these statuses and bodies, last first.
    struct Scripted(Mutex<Vec<(u16, &'static str)>>);

    impl HttpTransport for Scripted {
        async fn fetch(&self, _: Request<Buffer>) -> opendal::Result<Response<HttpBody>> {
            let (status, body) = self.0.lock().pop().unwrap();
            let body = HttpBody::new(stream::iter([Ok(Buffer::from(body))]), None);
            Ok(Response::builder().status(status).body(body).unwrap())
        }
    }

    async fn status(operation: Operation, replies: &[(u16, &'static str)]) -> Option<u16> {
        let inner = Scripted(Mutex::new(replies.into()));
        let retry_policy = RetryPolicy::new(Duration::from_secs(30));
        let request = Request::builder().extension(operation).body(Buffer::new()).unwrap();
        let reply = CheckedTransport { inner, retry_policy, lists_in_xml: true }.fetch(request).await;
        reply.ok().map(|reply| reply.status().as_u16())
    }

    #[tokio::test(start_paused = true)]
    async fn a_request_of_a_write_is_retried_unless_it_is_refused() {
        assert_eq!(status(Operation::Write, &[(200, ""), (429, ""), (503, "")]).await, Some(200));
        assert_eq!(status(Operation::Write, &[(200, ""), (403, "")]).await, Some(403));
        assert_eq!(status(Operation::Write, &[(500, ""); 4]).await, None);
        let throttled = [&[(200, "")][..], &[(503, "<Error><Code>SlowDown</Code></Error>"); 5]].concat();
        assert_eq!(status(Operation::Write, &throttled).await, Some(200));
    }

    #[tokio::test]
    async fn only_a_listing_that_is_complete_or_can_be_continued_is_accepted() {
        for (body, is_accepted) in [
            ("<R><IsTruncated>false</IsTruncated></R>", true),
            ("<R><IsTruncated>true</IsTruncated><NextMarker>a</NextMarker></R>", true),
            ("<R><IsTruncated>true</IsTruncated><NextMarker/></R>", false),
            ("<html><body>Welcome</body></html>", false),
        ] {
            assert_eq!(status(Operation::List, &[(200, body)]).await.is_some(), is_accepted, "{body}");
        }
    }
}
