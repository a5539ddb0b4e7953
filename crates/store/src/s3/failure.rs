//! Sorts the SDK's errors, keeping the store's own words.

use aws_sdk_s3::error::{ProvideErrorMetadata, SdkError};
use coldlog_common::error::{Error, Kind, with_causes};

use crate::throttling::{ErrorReply, retry_after};

pub fn status_of<E>(error: &SdkError<E>) -> Option<u16> {
    error.raw_response().map(|response| response.status().as_u16())
}

pub fn failure<E: ProvideErrorMetadata + std::error::Error + 'static>(error: &SdkError<E>) -> Error {
    let Some(status) = status_of(error) else { return Error::new(Kind::Unavailable, with_causes(error)) };
    let kind = match (error.code(), status) {
        // A bare 404 may come from a proxy, and is no proof that the object is absent.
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
        Some(code) => reply.error(kind, format!("HTTP {status} {code}: {}", reply.message)),
        None => reply.error(kind, format!("HTTP {status}, with no error code")),
    }
}
