//! The error type of all crates. Its kind tells the caller what to do next, and its source gives the exact cause.

use std::{
    fmt::{self, Display},
    io,
    sync::Arc,
    time::Duration,
};

use crate::redact;

/// A result whose error is coldlog's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The category of an error. It decides whether to retry, and maps to a gRPC code and an exit status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The request, or the data that came with it, is invalid.
    Invalid,
    /// A flag or a setting is invalid.
    Config,
    /// The credentials are missing or wrong, or do not allow the operation.
    Denied,
    /// The requested item is known not to exist.
    NotFound,
    /// The requested offset or byte range is outside the data that exists.
    OutOfRange,
    /// The id is already used by different data.
    Conflict,
    /// The current state of the archive or a server does not allow the operation. A retry helps only after that state
    /// changes. S3, Azure and GCS stores also use this kind for HTTP 401 and 403.
    Refused,
    /// Stored data is missing, truncated or corrupt.
    DataLoss,
    /// The failure is temporary, and the call may be retried. A write may have succeeded.
    Unavailable,
    /// A deadline passed, and the call may be retried. A write may have succeeded.
    TimedOut,
    /// A queue or a concurrency limit is full, and the call may be retried.
    Busy,
    /// A pause, a quota or a rate limit postponed an upload. This is not a fault, and the upload may be retried later.
    Deferred,
}

/// A failure, with a message for the operator.
///
/// It can be cloned, because one failed download or listing is returned to every caller that waited for it.
#[derive(Clone, Debug)]
pub struct Error {
    /// The category of the failure.
    pub kind: Kind,
    message: String,
    /// Boxed, because few errors have details and every `Result` would otherwise be larger.
    details: Option<Box<Details>>,
}

#[derive(Clone, Debug, Default)]
struct Details {
    advice: Option<String>,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
    is_throttled: bool,
    retry_after: Option<Duration>,
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.details.as_ref().and_then(|details| details.advice.as_ref()) {
            Some(advice) => write!(f, "{}; {advice}", self.message),
            None => f.write_str(&self.message),
        }
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.details.as_ref()?.source.as_deref()?)
    }
}

impl Error {
    /// Creates an error. Secrets in URLs are redacted here, because errors also reach clients and the status page.
    pub fn new(kind: Kind, message: impl Display) -> Self {
        Self { kind, message: redact::text(&message.to_string()).into_owned(), details: None }
    }

    /// Keeps the error that caused this one: a library's error, or an enum whose variants callers must tell apart.
    pub fn with_source(mut self, source: impl std::error::Error + Send + Sync + 'static) -> Self {
        self.details.get_or_insert_default().source = Some(Arc::new(source));
        self
    }

    /// Returns the first error of type `T` in the chain of sources. Callers match on this, and never on the message.
    pub fn source_as<T: std::error::Error + 'static>(&self) -> Option<&T> {
        let first = std::error::Error::source(self);
        std::iter::successors(first, |source| source.source()).find_map(|source| source.downcast_ref())
    }

    /// Prefixes the message with the subject of the failed operation, such as a file or a partition.
    pub fn context(self, subject: impl Display) -> Self {
        Self { details: self.details, ..Error::new(self.kind, format!("{subject}: {}", self.message)) }
    }

    /// Ends the message with what to do next, unless more specific advice was given earlier.
    pub fn with_advice(mut self, advice: &str) -> Self {
        self.details.get_or_insert_default().advice.get_or_insert_with(|| advice.into());
        self
    }

    /// Marks the error as throttling, which means that the server is up and asks for fewer requests. The kind becomes
    /// `Unavailable`.
    pub fn throttled(mut self, retry_after: Option<Duration>) -> Self {
        let details = self.details.get_or_insert_default();
        details.is_throttled = true;
        details.retry_after = retry_after;
        self.with_kind(Kind::Unavailable)
    }

    /// Returns true if the server asked for fewer requests.
    pub fn is_throttled(&self) -> bool {
        self.is_transient() && self.details.as_ref().is_some_and(|details| details.is_throttled)
    }

    /// Returns how long a throttling server asked its client to wait.
    pub fn retry_after(&self) -> Option<Duration> {
        self.details.as_ref()?.retry_after
    }

    /// Removes the advice from the message, for a caller that shows it separately.
    pub fn take_advice(&mut self) -> Option<String> {
        self.details.as_mut()?.advice.take()
    }

    /// Changes the error's kind, and keeps the rest.
    pub fn with_kind(self, kind: Kind) -> Self {
        Self { kind, ..self }
    }

    /// Returns true if the same call may succeed when it is retried.
    pub fn is_transient(&self) -> bool {
        matches!(self.kind, Kind::Unavailable | Kind::TimedOut | Kind::Busy)
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        let kind = match error.kind() {
            io::ErrorKind::NotFound => Kind::NotFound,
            io::ErrorKind::PermissionDenied => Kind::Denied,
            _ => Kind::Unavailable,
        };
        Error::new(kind, &error).with_source(error)
    }
}

/// Adds [`Error::context`] to results.
pub trait Context<T> {
    /// Prefixes the error's message with the subject of the failed operation.
    fn context(self, subject: impl Display) -> Result<T>;
}

impl<T, E: Into<Error>> Context<T> for Result<T, E> {
    fn context(self, subject: impl Display) -> Result<T> {
        self.map_err(|error| error.into().context(subject))
    }
}

/// Formats an error with its chain of causes, which libraries often leave out of their own message.
pub fn with_causes(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()) {
        let cause = cause.to_string();
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}

/// Returns early from the enclosing function with an error of the given kind and a formatted message.
#[macro_export]
macro_rules! bail {
    ($kind:ident, $($message:tt)+) => {
        return Err($crate::error::Error::new($crate::error::Kind::$kind, format_args!($($message)+)))
    };
}
pub use bail;
