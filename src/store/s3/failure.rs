//! Sorts the SDK's errors, keeping the store's own words.

use aws_sdk_s3::error::{ProvideErrorMetadata, SdkError};

use crate::error::{Error, Kind, with_causes};

pub fn status_of<E>(error: &SdkError<E>) -> Option<u16> {
    error.raw_response().map(|response| response.status().as_u16())
}

pub fn failure<E: ProvideErrorMetadata + std::error::Error + 'static>(error: &SdkError<E>) -> Error {
    let Some(status) = status_of(error) else { return Kind::Unavailable.because(with_causes(error)) };
    let kind = match (error.code(), status) {
        // A bare 404 may come from a proxy, and is no proof that the object is absent.
        (Some("NoSuchKey" | "NoSuchUpload"), _) => Kind::NotFound,
        (Some("RequestTimeout" | "BadDigest" | "IncompleteBody" | "ExpiredToken"), _) => Kind::Unavailable,
        (Some("XAmzContentChecksumMismatch"), _) | (_, 408 | 409 | 429) => Kind::Unavailable,
        (Some(_), 300..=499 | 501) | (None, 401 | 403) => Kind::Refused,
        _ => Kind::Unavailable,
    };
    match error.code() {
        Some(code) => kind.because(format!("HTTP {status} {code}: {}", error.message().unwrap_or("no message"))),
        None => kind.because(format!("HTTP {status}, with no error code")),
    }
}
