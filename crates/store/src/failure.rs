//! Classifies the failures of store requests by cause, so that `coldlog doctor` can choose a remedy.

use std::{fmt::Display, io};

use coldlog_common::error::{Error, Kind};

/// The cause of a failed store request. Find it with `error.source_as::<StoreFailure>()`.
///
/// The variants do not hold the library's own error, which can contain a signed URL or a whole reply. Its text is in
/// the message of the outer error, where secrets are redacted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StoreFailure {
    /// The bucket or container does not exist.
    #[error("the bucket or container does not exist")]
    BucketMissing,
    /// The root directory of an HDFS store does not exist.
    #[error("the root directory does not exist")]
    RootMissing,
    /// A TLS certificate is invalid or not trusted.
    #[error("a TLS certificate was rejected")]
    Certificate,
    /// Kerberos authentication failed, or the server seems to require it.
    #[error("Kerberos authentication failed")]
    Kerberos,
    /// The server rejected the time in the request's signature.
    #[error("the clocks of this machine and the server differ")]
    ClockSkew,
    /// The bucket is in a different region from the one in the request.
    #[error("the bucket is in another region")]
    WrongRegion,
    /// The server does not support the request's checksum, or computed a different one.
    #[error("the checksum was rejected")]
    Checksum,
    /// The server does not have the requested storage class.
    #[error("the storage class was rejected")]
    StorageClass,
    /// The server cannot use the key for server-side encryption.
    #[error("the KMS key cannot be used")]
    Kms,
    /// The credentials are missing, malformed, wrong or expired.
    #[error("the credentials are missing or invalid")]
    Credentials,
    /// The credentials are valid but lack a permission.
    #[error("access was denied")]
    AccessDenied,
    /// The store is full, over its quota, or read-only.
    #[error("the store is full or read-only")]
    NotWritable,
    /// A listing did not reflect a write or delete that had succeeded.
    #[error("the listing is out of date")]
    StaleListing,
    /// The server's host name could not be resolved.
    #[error("the host name could not be resolved")]
    Dns,
    /// The connection could not be made, or was broken.
    #[error("the connection failed")]
    Connection,
}

/// The lowercase words that identify each cause in a message from a server or a library. Servers agree on no set of
/// error codes, and some libraries report a cause only as text. The first row that matches wins.
const KEYWORDS: &[(StoreFailure, &[&str])] = &[
    (StoreFailure::BucketMissing, &["nosuchbucket", "containernotfound", "no such bucket"]),
    (StoreFailure::Certificate, &["certificate"]),
    (StoreFailure::Kerberos, &["kerberos", "gssapi", "sasl"]),
    (StoreFailure::ClockSkew, &["skewed"]),
    (StoreFailure::WrongRegion, &["redirect", "authorizationheadermalformed"]),
    (StoreFailure::Checksum, &["checksum", "notimplemented"]),
    (StoreFailure::StorageClass, &["storageclass", "storage class"]),
    (StoreFailure::Kms, &["kms"]),
    (
        StoreFailure::Credentials,
        &[
            "invalidaccesskeyid",
            "signaturedoesnotmatch",
            "credential",
            "authenticationfailed",
            "failed to authenticate",
            "expiredtoken",
            "http 401",
        ],
    ),
    (StoreFailure::AccessDenied, &["denied", "authorization", "forbidden", "http 403"]),
    (StoreFailure::NotWritable, &["no space", "storagefull", "quota", "read-only"]),
    (StoreFailure::Dns, &["dns", "lookup address"]),
    (StoreFailure::Connection, &["connect"]),
];

impl StoreFailure {
    /// Classifies a message from a server or a library. Call it before a URL or a path is added to the message, since
    /// those could contain a keyword.
    pub(crate) fn from_message(message: &str) -> Option<Self> {
        let message = message.to_lowercase();
        let row = KEYWORDS.iter().find(|(_, words)| words.iter().any(|word| message.contains(word)));
        row.map(|(failure, _)| *failure)
    }
}

/// Creates an error from the message of a server or a library, and attaches the cause that the message identifies.
pub(crate) fn external_error(kind: Kind, message: impl Display) -> Error {
    let message = message.to_string();
    let error = Error::new(kind, &message);
    match StoreFailure::from_message(&message) {
        Some(failure) => error.with_source(failure),
        None => error,
    }
}

/// Converts an error of the local file system, and attaches its cause.
pub(crate) fn file_system_error(error: io::Error) -> Error {
    use io::ErrorKind::*;
    let failure = match error.kind() {
        PermissionDenied => StoreFailure::AccessDenied,
        StorageFull | QuotaExceeded | ReadOnlyFilesystem => StoreFailure::NotWritable,
        // A network mount reports these.
        NotConnected | ConnectionRefused | ConnectionReset | ConnectionAborted | TimedOut => StoreFailure::Connection,
        _ => return error.into(),
    };
    Error::from(error).with_source(failure)
}

#[cfg(test)]
mod tests {
    use rustix::io::Errno;

    use super::{StoreFailure::*, *};

    #[test]
    fn messages_from_servers_and_libraries_are_classified() {
        for (message, expected) in [
            ("HTTP 404 NoSuchBucket: The specified bucket does not exist", Some(BucketMissing)),
            ("HTTP 404 ContainerNotFound: The specified container does not exist.", Some(BucketMissing)),
            ("HTTP 404: no such bucket", Some(BucketMissing)),
            ("client error (Connect): invalid peer certificate: UnknownIssuer", Some(Certificate)),
            ("AccessControlException: SIMPLE authentication is not enabled. Available:[KERBEROS]", Some(Kerberos)),
            ("libgssapi_krb5 is not installed", Some(Kerberos)),
            ("No valid SASL mechanism found", Some(Kerberos)),
            ("HTTP 403 RequestTimeTooSkewed: The difference is too large.", Some(ClockSkew)),
            ("HTTP 301 PermanentRedirect: Use the specified endpoint.", Some(WrongRegion)),
            ("HTTP 400 AuthorizationHeaderMalformed: the region is wrong", Some(WrongRegion)),
            ("HTTP 400 XAmzContentChecksumMismatch: no message", Some(Checksum)),
            ("HTTP 501 NotImplemented: A header implies missing functionality", Some(Checksum)),
            ("HTTP 400 InvalidStorageClass: no message", Some(StorageClass)),
            ("HTTP 400 InvalidArgument: Invalid storage class.", Some(StorageClass)),
            ("HTTP 403 AccessDenied: not authorized to perform kms:GenerateDataKey", Some(Kms)),
            ("HTTP 403 InvalidAccessKeyId: no message", Some(Credentials)),
            ("HTTP 403 SignatureDoesNotMatch: no message", Some(Credentials)),
            ("dispatch failure: no providers in chain provided credentials", Some(Credentials)),
            ("HTTP 403 AuthenticationFailed: no message", Some(Credentials)),
            ("HTTP 403 AuthorizationFailure: Server failed to authenticate the request.", Some(Credentials)),
            ("HTTP 400 ExpiredToken: no message", Some(Credentials)),
            ("HTTP 401, with no error code", Some(Credentials)),
            ("AccessControlException: Permission denied: user=reader", Some(AccessDenied)),
            ("AuthorizationException: User: a is not allowed to impersonate b", Some(AccessDenied)),
            ("HTTP 400: Forbidden", Some(AccessDenied)),
            ("HTTP 403, with no error code", Some(AccessDenied)),
            ("IOException: No space left on device", Some(NotWritable)),
            ("HTTP 507 XMinioStorageFull: no message", Some(NotWritable)),
            ("DSQuotaExceededException: The DiskSpace quota is exceeded", Some(NotWritable)),
            ("HTTP 409 AccountIsDisabled: The account is read-only", Some(NotWritable)),
            ("client error (Connect): dns error", Some(Dns)),
            ("IO error: failed to lookup address information", Some(Dns)),
            ("client error (Connect): Connection refused (os error 111)", Some(Connection)),
            ("HTTP 500 InternalError: We encountered an internal error.", None),
        ] {
            let error = external_error(Kind::Refused, message);
            assert_eq!(error.source_as().copied(), expected, "{message}");
        }
    }

    #[test]
    fn file_system_errors_are_classified() {
        for (errno, expected) in [
            (Errno::ACCESS, Some(AccessDenied)),
            (Errno::NOSPC, Some(NotWritable)),
            (Errno::DQUOT, Some(NotWritable)),
            (Errno::ROFS, Some(NotWritable)),
            (Errno::NOTCONN, Some(Connection)),
            (Errno::TIMEDOUT, Some(Connection)),
            (Errno::IO, None),
        ] {
            assert_eq!(file_system_error(errno.into()).source_as().copied(), expected, "{errno}");
        }
    }
}
