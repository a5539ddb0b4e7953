//! One error type, sorted by what the caller does next.

use std::{fmt::Display, io};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The request or the bytes that came with it are wrong.
    Invalid,
    /// A flag or a setting is wrong.
    Config,
    Denied,
    /// Certainly absent.
    NotFound,
    OutOfRange,
    /// The id holds other bytes.
    Conflict,
    /// Wrong in the archive's present state; trying again does not help until that changes.
    Refused,
    /// Something stored is missing, short or corrupt.
    DataLoss,
    /// Worth another try. A write may have happened.
    Unavailable,
    TimedOut,
    Busy,
    /// A pause, a quota or a limit puts an upload off. Nothing is amiss, and it may be tried again later.
    Deferred,
}

/// Cloneable, since one failed download or listing answers every caller that waited for it.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: Kind,
    message: String,
}

impl Kind {
    pub fn because(self, message: impl Display) -> Error {
        Error { kind: self, message: message.to_string() }
    }
}

impl Error {
    /// Names what was being worked on.
    pub fn about(self, subject: impl Display) -> Self {
        self.kind.because(format!("{subject}: {}", self.message))
    }

    pub fn recast(self, kind: Kind) -> Self {
        Self { kind, ..self }
    }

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
        kind.because(error)
    }
}

pub trait About<T> {
    fn about(self, subject: impl Display) -> Result<T>;
}

impl<T, E: Into<Error>> About<T> for Result<T, E> {
    fn about(self, subject: impl Display) -> Result<T> {
        self.map_err(|error| error.into().about(subject))
    }
}

/// An error with its causes, which libraries often leave out of their own message.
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

/// Returns an error of the given kind, with a formatted message.
macro_rules! bail {
    ($kind:ident, $($message:tt)+) => {
        return Err($crate::error::Kind::$kind.because(format_args!($($message)+)))
    };
}
pub(crate) use bail;
