//! Where a store is, and how to reach it.

use std::{path::PathBuf, time::Duration};

use url::Url;

use super::HdfsSettings;
use crate::error::{Kind, Result, bail};

#[derive(Clone, Debug, PartialEq)]
pub struct StoreSettings {
    pub location: Location,
    pub endpoint: Option<String>,
    pub region: Option<String>,
    pub request_timeout: Duration,
}

impl StoreSettings {
    pub fn at(location: Location) -> Self {
        Self { location, endpoint: None, region: None, request_timeout: Duration::from_secs(30) }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Location {
    Directory(PathBuf),
    Hdfs(HdfsSettings),
    /// The prefix is empty or ends in `/`.
    S3 {
        bucket: String,
        prefix: String,
    },
}

impl Location {
    pub fn parse(url: &str) -> Result<Self> {
        let url = url.trim();
        let Some((scheme, rest)) = url.split_once("://") else {
            if url.is_empty() {
                bail!(Config, "a store's URL is empty; give a path or s3://BUCKET/PREFIX");
            }
            return Ok(Self::Directory(url.into()));
        };
        let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
        let prefix: String = path.split('/').filter(|part| !part.is_empty()).map(|part| format!("{part}/")).collect();
        match scheme.to_ascii_lowercase().as_str() {
            "hdfs" => HdfsSettings::at(authority, &prefix).map(Self::Hdfs),
            "file" => Url::parse(url)
                .ok()
                .and_then(|url| url.to_file_path().ok())
                .map(Self::Directory)
                .ok_or_else(|| Kind::Config.because(format!("{url:?} should be file:///ABSOLUTE/PATH"))),
            "s3" | "s3a" if authority.is_empty() => bail!(Config, "{url:?} has no bucket; write s3://BUCKET/PREFIX"),
            "s3" | "s3a" => Ok(Self::S3 { bucket: authority.into(), prefix }),
            _ => bail!(Config, "{scheme}:// is not a kind of store; use a path, file://, s3:// or hdfs://"),
        }
    }
}
