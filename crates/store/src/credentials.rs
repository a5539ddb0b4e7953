//! Keeps the stores' credentials out of sight.

use std::fmt;

use coldlog_common::error::{Result, bail};
use tracing::{Level, Metadata};
use zeroize::Zeroizing;

use super::{Location, azure, gcs, s3};

/// The text of a `credentials_file`, or what a catalog vended. Never shown, and wiped when dropped.
#[derive(Clone, PartialEq)]
pub struct Credentials {
    text: Zeroizing<String>,
    is_bearer_token: bool,
}

impl Credentials {
    /// Checks that the text has the form that this kind of store takes. No error quotes it.
    pub fn parse(location: &Location, text: &str) -> Result<Self> {
        match location {
            Location::S3 { .. } => drop(s3::keys_in(text)?),
            Location::Azure(_) => drop(azure::Login::parse(text)?),
            Location::Gcs { .. } => gcs::check_service_account(text)?,
            _ => bail!(Config, "this kind of store takes none"),
        }
        Ok(Self { text: Zeroizing::new(text.into()), is_bearer_token: false })
    }

    /// For a service other than S3 that takes the same keys.
    pub fn parse_aws_keys(text: &str) -> Result<Self> {
        s3::keys_in(text).map(|_| Self { text: Zeroizing::new(text.into()), is_bearer_token: false })
    }

    pub fn aws_keys(&self) -> Result<aws_sdk_s3::config::Credentials> {
        s3::keys_in(&self.text)
    }

    /// An OAuth2 access token for GCS.
    pub fn bearer_token(token: &str) -> Result<Self> {
        if !token.bytes().all(|byte| byte.is_ascii_graphic()) {
            bail!(Config, "the access token has a character that is not printable ASCII");
        }
        Ok(Self { text: Zeroizing::new(token.into()), is_bearer_token: true })
    }

    pub(super) fn is_bearer_token(&self) -> bool {
        self.is_bearer_token
    }

    pub(super) fn text(&self) -> &str {
        &self.text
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
