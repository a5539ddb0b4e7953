//! The settings that select an Iceberg catalog and authenticate to it.

use std::{
    fmt,
    path::{Path, PathBuf},
    time::Duration,
};

use coldlog_common::error::{Error, Kind, Result};
use coldlog_kafka_client::{Login, Secret};
use coldlog_store::{Credentials, parse_endpoint};
use http::HeaderMap;
use url::Url;

/// The `[catalog]` section.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CatalogSettings {
    /// The location of the catalog.
    pub url: Option<CatalogUrl>,
    /// The location of new tables, or a REST catalog's name for its warehouse.
    pub warehouse: Option<String>,
    /// The OAuth client id and secret.
    pub client: Option<Login>,
    /// A fixed bearer token.
    pub token: Option<Secret>,
    /// The OAuth token endpoint.
    pub oauth_url: Option<Url>,
    /// The OAuth scope to request.
    pub scope: Option<String>,
    /// The CA certificates that verify the server.
    pub ca: Option<String>,
    /// Whether to ask the catalog for storage credentials.
    pub vended_credentials: Option<bool>,
    /// Extra request headers. Their values are marked as sensitive, so `Debug` hides them.
    pub headers: HeaderMap,
    /// The timeout of each request.
    pub request_timeout: Option<Duration>,
    /// The service name for AWS Signature Version 4.
    pub signing_name: Option<String>,
    /// The region for AWS Signature Version 4.
    pub signing_region: Option<String>,
    /// The credentials for AWS Signature Version 4.
    pub signing_credentials: Option<Credentials>,
}

/// The location of a catalog.
#[derive(Clone, Debug, PartialEq)]
pub enum CatalogUrl {
    /// The absolute path of a SQLite catalog.
    Sqlite(PathBuf),
    /// The URL of a REST catalog.
    Rest(Url),
}

impl CatalogUrl {
    /// Parses `sqlite:///PATH` or an HTTP URL. A relative path is resolved against `directory`.
    pub fn parse(text: &str, directory: &Path) -> Result<Self> {
        if let Some(path) = text.strip_prefix("sqlite:///").filter(|path| !path.is_empty()) {
            // SQLAlchemy reads three slashes as a relative path, but users mean sqlite:///var/lib/a.db to be absolute.
            // The path is absolute if its first directory exists under `/` and not under `directory`.
            let is_rooted = |(top, _): (&str, &str)| {
                !top.starts_with('.') && !directory.join(top).exists() && Path::new("/").join(top).is_dir()
            };
            let base = if path.split_once('/').is_some_and(is_rooted) { Path::new("/") } else { directory };
            return Ok(Self::Sqlite(std::path::absolute(base.join(path))?));
        }
        if !text.starts_with("http") {
            return Err(Error::new(Kind::Config, "it should be sqlite:///PATH, or begin with http:// or https://"));
        }
        parse_endpoint(text).map(Self::Rest)
    }
}

/// Formats the URL in the form that PyIceberg accepts.
impl fmt::Display for CatalogUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sqlite(path) => write!(f, "sqlite:///{}", path.display()),
            Self::Rest(url) => f.write_str(url.as_str().trim_end_matches('/')),
        }
    }
}
