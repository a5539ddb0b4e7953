//! Which catalog to use, and how to log in to it.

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

#[derive(Clone, Debug, Default, PartialEq)]
pub struct CatalogSettings {
    pub url: Option<CatalogUrl>,
    pub warehouse: Option<String>,
    pub client: Option<Login>,
    pub token: Option<Secret>,
    pub oauth_url: Option<Url>,
    pub scope: Option<String>,
    pub ca: Option<String>,
    pub vended_credentials: Option<bool>,
    /// Their values are marked as sensitive, so `Debug` hides them.
    pub headers: HeaderMap,
    pub request_timeout: Option<Duration>,
    pub signing_name: Option<String>,
    pub signing_region: Option<String>,
    pub signing_credentials: Option<Credentials>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum CatalogUrl {
    Sqlite(PathBuf),
    Rest(Url),
}

impl CatalogUrl {
    /// A relative path is taken from `folder`.
    pub fn parse(text: &str, folder: &Path) -> Result<Self> {
        if let Some(path) = text.strip_prefix("sqlite:///").filter(|path| !path.is_empty()) {
            // By SQLAlchemy's rule three slashes begin a relative path, but nobody means that by sqlite:///var/lib/a.db.
            let is_rooted = |(top, _): (&str, &str)| {
                !top.starts_with('.') && !folder.join(top).exists() && Path::new("/").join(top).is_dir()
            };
            let base = if path.split_once('/').is_some_and(is_rooted) { Path::new("/") } else { folder };
            return Ok(Self::Sqlite(std::path::absolute(base.join(path))?));
        }
        if !text.starts_with("http") {
            return Err(Error::new(Kind::Config, "it should be sqlite:///PATH, or begin with http:// or https://"));
        }
        parse_endpoint(text).map(Self::Rest)
    }
}

/// As PyIceberg takes it.
impl fmt::Display for CatalogUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sqlite(path) => write!(f, "sqlite:///{}", path.display()),
            Self::Rest(url) => f.write_str(url.as_str().trim_end_matches('/')),
        }
    }
}
