//! Keeps the stores' credentials out of sight.

use std::fmt;

use tracing::{Level, Metadata};
use zeroize::Zeroizing;

use super::{Location, azure, gcs, s3};
use crate::error::{Result, bail};

/// The text of a `credentials_file`. Never shown, and wiped when dropped.
#[derive(Clone, PartialEq)]
pub struct Credentials(Zeroizing<String>);

impl Credentials {
    /// Checks that the text has the form that this kind of store takes. No error quotes it.
    pub fn parse(location: &Location, text: &str) -> Result<Self> {
        match location {
            Location::S3 { .. } => drop(s3::keys_in(text)?),
            Location::Azure(_) => drop(azure::Login::parse(text)?),
            Location::Gcs { .. } => gcs::check_service_account(text)?,
            _ => bail!(Config, "this kind of store takes none"),
        }
        Ok(Self(Zeroizing::new(text.into())))
    }

    pub(super) fn text(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Credentials")
    }
}

/// Below warnings, the stores' libraries log whole requests and replies, tokens and all. `RUST_LOG` cannot allow that.
pub fn is_safe_to_log(event: &Metadata) -> bool {
    const LIBRARIES: [&str; 5] = ["aws_", "hdfs_native", "object_store", "reqwest", "hyper"];
    *event.level() <= Level::WARN || !LIBRARIES.iter().any(|library| event.target().starts_with(library))
}
