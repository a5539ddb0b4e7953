//! Parses a store's URL.

use std::path::PathBuf;

use coldlog_common::{
    error::{Error, Kind, Result, bail},
    redact,
};
use url::Url;

use super::{AzureLocation, HdfsSettings, OpendalLocation, OpendalService};
use crate::StoreFailure;

/// The kind of a store and the root of its objects.
#[derive(Clone, Debug, PartialEq)]
pub enum Location {
    /// A directory on a local or network file system.
    Directory(PathBuf),
    /// A directory in HDFS, with the settings to reach it.
    Hdfs(HdfsSettings),
    /// A prefix in a bucket of S3 or an S3-compatible server.
    S3 {
        /// The name of the bucket.
        bucket: String,
        /// The prefix of every key. It is empty or ends in `/`.
        prefix: String,
    },
    /// A prefix in a container of Azure Blob Storage or ADLS Gen2.
    Azure(AzureLocation),
    /// A prefix in a bucket of Google Cloud Storage.
    Gcs {
        /// The name of the bucket.
        bucket: String,
        /// The prefix of every key. It is empty or ends in `/`.
        prefix: String,
    },
    /// A prefix in a service that is reached through opendal.
    Opendal(OpendalLocation),
}

impl Location {
    /// Returns true if a listing reflects every earlier write and delete, which the archive's index needs.
    pub fn has_consistent_listings(&self) -> bool {
        !matches!(self, Self::Opendal(OpendalLocation { service: OpendalService::Swift, .. }))
    }

    /// Returns the location of a directory inside this one. `directory` ends in `/`.
    pub fn join(mut self, directory: &str) -> Self {
        match &mut self {
            Self::Directory(path) => path.push(directory),
            Self::Hdfs(HdfsSettings { root: prefix, .. })
            | Self::S3 { prefix, .. }
            | Self::Azure(AzureLocation { prefix, .. })
            | Self::Gcs { prefix, .. }
            | Self::Opendal(OpendalLocation { prefix, .. }) => prefix.push_str(directory),
        }
        self
    }

    /// Parses a path, or a URL with the scheme of a supported store.
    pub fn parse(url: &str) -> Result<Self> {
        let url = url.trim();
        reject_secrets(url).map_err(|error| error.with_source(StoreFailure::Credentials))?;
        let Some((scheme, rest)) = url.split_once("://") else {
            if url.is_empty() {
                bail!(Config, "the store's URL is empty; give a path or s3://BUCKET/PREFIX");
            }
            // Such a path would create a directory with that literal name, and put the archive on the wrong disk.
            if url.starts_with(['~', '$']) {
                bail!(Config, "{url:?} is not expanded; write the full path in place of `~` or the variable");
            }
            if url.split('/').next().is_some_and(|first| first.contains(':')) {
                bail!(
                    Config,
                    "a store's URL needs two slashes, as in s3://BUCKET/PREFIX; for a directory, begin with ./"
                );
            }
            return Ok(Self::Directory(url.into()));
        };
        let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
        let prefix: String = path.split('/').filter(|part| !part.is_empty()).map(|part| format!("{part}/")).collect();
        let lowercase_scheme = scheme.to_ascii_lowercase();
        if let Some(service) = OpendalService::of_scheme(&lowercase_scheme) {
            return OpendalLocation::parse(service, authority, prefix).map(Self::Opendal);
        }
        match lowercase_scheme.as_str() {
            "memory" | "memcached" | "redis" | "ftp" | "sftp" | "webdav" | "ipfs" => bail!(
                Config,
                "{scheme}:// cannot hold an archive, because it does not promise a durable write that the next read sees; \
                 use an object store, HDFS or a directory"
            ),
            "hdfs" => HdfsSettings::parse(authority, &prefix).map(Self::Hdfs),
            "file" => Url::parse(url)
                .ok()
                .and_then(|url| url.to_file_path().ok())
                .map(Self::Directory)
                .ok_or_else(|| Error::new(Kind::Config, format!("{url:?} should be file:///ABSOLUTE/PATH"))),
            "s3" | "s3a" | "gs" | "az" | "abfs" | "abfss" if rest.contains('?') || authority.contains(':') => {
                bail!(Config, "a store's URL must have no port or query; set `endpoint` to the server's address")
            }
            "s3" | "s3a" | "gs" if authority.is_empty() => {
                bail!(Config, "{url:?} has no bucket; write {scheme}://BUCKET/PREFIX")
            }
            "gs" | "az" | "abfs" | "abfss" if path.split('/').any(|part| part.ends_with('.')) => {
                bail!(Config, "no part of the prefix {path:?} may end in a dot")
            }
            "az" | "abfs" | "abfss" => AzureLocation::parse(authority, prefix).map(Self::Azure),
            "gs" => Ok(Self::Gcs { bucket: authority.into(), prefix }),
            "s3" | "s3a" => Ok(Self::S3 { bucket: authority.into(), prefix }),
            _ => bail!(
                Config,
                "{scheme}:// is not a kind of store; use a path, file://, s3://, az://, abfss://, gs://, hdfs://, \
                 webhdfs://, oss://, cos://, obs:// or swift://"
            ),
        }
    }
}

/// Rejects a URL that contains a secret, because the URL appears in results, heartbeats and tables' metadata.
fn reject_secrets(url: &str) -> Result<()> {
    if ["accountkey=", "sharedaccesssignature="].iter().any(|secret| url.to_ascii_lowercase().contains(secret)) {
        bail!(Config, "a connection string goes in credentials_file; the URL is az://CONTAINER/PREFIX");
    }
    if !url.starts_with(['/', '.']) && redact::value(url) != url {
        bail!(
            Config,
            "a store's URL must have no query or credentials; set credentials_file, or for HDFS set `user` or \
             `kerberos_principal`"
        );
    }
    Ok(())
}
