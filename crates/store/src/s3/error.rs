//! Converts the S3 SDK's errors, and keeps the server's error code and message.

use aws_sdk_s3::error::{ProvideErrorMetadata, SdkError};
use coldlog_common::error::{Error, Kind, with_causes};

use crate::{
    failure::external_error,
    throttling::{ErrorReply, retry_after},
};

/// Returns the HTTP status of the reply, or `None` if the request got no reply.
pub fn status_of<E>(error: &SdkError<E>) -> Option<u16> {
    error.raw_response().map(|response| response.status().as_u16())
}

pub fn s3_error<E: ProvideErrorMetadata + std::error::Error + 'static>(error: SdkError<E>) -> Error {
    let Some(status) = status_of(&error) else { return external_error(Kind::Unavailable, with_causes(&error)) };
    let kind = match (error.code(), status) {
        // A 404 with no error code may come from a proxy, so it does not prove that the object is absent.
        (Some("NoSuchKey" | "NoSuchUpload"), _) => Kind::NotFound,
        (Some("RequestTimeout" | "BadDigest" | "IncompleteBody" | "ExpiredToken"), _) => Kind::Unavailable,
        (Some("XAmzContentChecksumMismatch"), _) | (_, 408 | 409) => Kind::Unavailable,
        (Some(_), 300..=499 | 501) | (None, 401 | 403) => Kind::Refused,
        _ => Kind::Unavailable,
    };
    let reply = ErrorReply {
        status,
        code: error.code().unwrap_or_default(),
        message: error.message().unwrap_or("no message"),
        retry_after: retry_after(|name| error.raw_response()?.headers().get(name)),
    };
    match error.code() {
        Some(code) => reply.to_error(kind, format!("HTTP {status} {code}: {}", reply.message)),
        None => reply.to_error(kind, format!("HTTP {status}, with no error code")),
    }
}
