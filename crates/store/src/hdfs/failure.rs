//! Sorts the library's errors by what the caller does next.

use coldlog_common::error::{Error, Kind};
use hdfs_native::HdfsError;

/// MIT Kerberos's `KRB5_KDC_UNREACH`.
const KDC_UNREACHABLE: u32 = -1_765_328_228_i32 as u32;
/// What an overloaded NameNode says if `ipc.PORT.backoff.enable` is set.
pub const CALL_QUEUE_FULL: &str = "Server too busy";
const MAX_MESSAGE_CHARS: usize = 600;

pub fn hdfs_error(error: HdfsError) -> Error {
    let (kind, text) = match &error {
        HdfsError::RPCError(class, message) | HdfsError::FatalRPCError(class, message) => {
            let class = class.rsplit(['.', '$']).next().unwrap_or(class);
            (kind_of_exception(class), format!("{class}: {message}"))
        }
        HdfsError::GSSAPIError(_, code, message) => {
            let kind = if *code == KDC_UNREACHABLE { Kind::Unavailable } else { Kind::Denied };
            (kind, format!("the Kerberos login failed: {message}"))
        }
        // The library drops the reason that a NameNode gives for hanging up.
        HdfsError::IOError(cause) if cause.to_string() == "RPC listener disconnected" => {
            (Kind::Unavailable, "the NameNode hung up; if it always does, it may want `kerberos_principal`".into())
        }
        HdfsError::FileNotFound(_) => (Kind::NotFound, error.to_string()),
        HdfsError::AlreadyExists(_) => (Kind::Conflict, error.to_string()),
        HdfsError::SASLError(_) | HdfsError::NoSASLMechanism => (Kind::Denied, error.to_string()),
        HdfsError::UnsupportedFeature(_) | HdfsError::UnsupportedErasureCodingPolicy(_) => {
            (Kind::Refused, error.to_string())
        }
        // With every I/O error: one that says "not found" is about a socket, not about the object.
        _ => (Kind::Unavailable, error.to_string()),
    };
    // A Java stack trace follows the first line.
    let line: String = text.lines().next().unwrap_or_default().chars().take(MAX_MESSAGE_CHARS).collect();
    let error = Error::new(kind, &line);
    if kind == Kind::Unavailable && line.contains(CALL_QUEUE_FULL) { error.throttled(None) } else { error }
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
