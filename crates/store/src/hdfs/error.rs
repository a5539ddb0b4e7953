//! Converts the errors of hdfs-native, and chooses each one's kind by what the caller should do next.

use coldlog_common::error::{Error, Kind};
use hdfs_native::HdfsError;

use crate::{StoreFailure, failure::external_error};

/// MIT Kerberos's `KRB5_KDC_UNREACH`.
const KDC_UNREACHABLE: u32 = -1_765_328_228_i32 as u32;
/// The message that an overloaded NameNode sends if `ipc.PORT.backoff.enable` is set.
pub const CALL_QUEUE_FULL: &str = "Server too busy";
const DISCONNECTED: &str =
    "the NameNode closed the connection; if this always happens, the cluster may require `kerberos_principal`";
const MAX_MESSAGE_CHARS: usize = 600;

pub fn hdfs_error(error: HdfsError) -> Error {
    let (kind, message) = match &error {
        HdfsError::RPCError(class, message) | HdfsError::FatalRPCError(class, message) => {
            let class = class.rsplit(['.', '$']).next().unwrap_or(class);
            (kind_of_exception(class), format!("{class}: {message}"))
        }
        HdfsError::GSSAPIError(_, code, message) => {
            let kind = if *code == KDC_UNREACHABLE { Kind::Unavailable } else { Kind::Denied };
            (kind, format!("the Kerberos login failed: {message}"))
        }
        // The library discards the reason that a NameNode gives for closing the connection. A missing Kerberos login is
        // one possible reason, so the error suggests it.
        HdfsError::IOError(cause) if cause.to_string() == "RPC listener disconnected" => {
            let error = Error::new(Kind::Unavailable, DISCONNECTED);
            return error.with_source(StoreFailure::Kerberos);
        }
        HdfsError::FileNotFound(_) => (Kind::NotFound, error.to_string()),
        HdfsError::AlreadyExists(_) => (Kind::Conflict, error.to_string()),
        HdfsError::SASLError(_) | HdfsError::NoSASLMechanism => (Kind::Denied, error.to_string()),
        HdfsError::UnsupportedFeature(_) | HdfsError::UnsupportedErasureCodingPolicy(_) => {
            (Kind::Refused, error.to_string())
        }
        // This includes every I/O error, because an I/O "not found" is about a socket rather than the object.
        _ => (Kind::Unavailable, error.to_string()),
    };
    // A Java stack trace follows the first line.
    let line: String = message.lines().next().unwrap_or_default().chars().take(MAX_MESSAGE_CHARS).collect();
    let error = external_error(kind, &line);
    if kind == Kind::Unavailable && line.contains(CALL_QUEUE_FULL) { error.throttled(None) } else { error }
}

/// Changes `NotFound` to `Unavailable`. During a write, `NotFound` is about the temporary file or its directory, and
/// must not be taken for a missing object.
pub fn not_found_as_unavailable(error: Error) -> Error {
    if error.kind == Kind::NotFound { error.with_kind(Kind::Unavailable) } else { error }
}

fn kind_of_exception(class: &str) -> Kind {
    match class {
        "FileNotFoundException" => Kind::NotFound,
        "AccessControlException" | "AuthorizationException" | "SaslException" | "GSSException" | "InvalidToken" => {
            Kind::Denied
        }
        "DSQuotaExceededException"
        | "NSQuotaExceededException"
        | "QuotaByStorageTypeExceededException"
        | "MaxDirectoryItemsExceededException"
        | "PathComponentTooLongException"
        | "InvalidPathException"
        | "ParentNotDirectoryException"
        | "PathIsNotEmptyDirectoryException" => Kind::Refused,
        _ => Kind::Unavailable,
    }
}
