//! The stages of mirroring a record, and errors that say in which stage they happened.

use coldlog_common::error::{Error, Result};

/// The step of mirroring in which an error happened.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Read,
    Decode,
    Transform,
    Write,
    Credentials,
    Commit,
    Maintenance,
}

impl Stage {
    /// Every stage, in the order of the metrics.
    pub const ALL: [Self; 7] =
        [Self::Read, Self::Decode, Self::Transform, Self::Write, Self::Credentials, Self::Commit, Self::Maintenance];

    /// Returns the name that metrics and the dead-letter table use.
    pub fn name(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Decode => "decode",
            Self::Transform => "transform",
            Self::Write => "write",
            Self::Credentials => "credentials",
            Self::Commit => "commit",
            Self::Maintenance => "upkeep",
        }
    }
}

/// An error and the stage in which it happened.
#[derive(Clone, Debug)]
pub struct Failure {
    pub stage: Stage,
    pub error: Error,
}

/// Attaches a stage to the error of a result.
pub trait AtStage<T> {
    fn at(self, stage: Stage) -> Result<T, Failure>;
}

impl<T> AtStage<T> for Result<T> {
    fn at(self, stage: Stage) -> Result<T, Failure> {
        self.map_err(|error| Failure { stage, error })
    }
}
