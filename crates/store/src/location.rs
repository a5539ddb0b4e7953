//! Where a store is, and how to reach it.

use std::{path::PathBuf, time::Duration};

use coldlog_common::{
    error::{Error, Kind, Result, bail},
    redact,
};
use tokio_rustls::rustls::{
    RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};
use url::Url;

use super::{Credentials, HdfsSettings, S3Settings, azure};

#[derive(Clone, Debug, PartialEq)]
pub struct StoreSettings {
    pub location: Location,
    pub endpoint: Option<String>,
    pub region: Option<String>,
    pub request_timeout: Duration,
    /// With none, they come from the cloud's usual places.
    pub credentials: Option<Credentials>,
    /// Certificates in PEM, trusted in place of the system's.
    pub ca: Option<String>,
    pub s3: S3Settings,
}

impl StoreSettings {
    pub fn at(location: Location) -> Self {
        Self {
            location,
            endpoint: None,
            region: None,
            request_timeout: Duration::from_secs(30),
            credentials: None,
            ca: None,
            s3: S3Settings::default(),
        }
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
    Azure(azure::Address),
    /// The prefix is empty or ends in `/`.
    Gcs {
        bucket: String,
        prefix: String,
    },
}

impl Location {
    pub fn parse(url: &str) -> Result<Self> {
        let url = url.trim();
        if ["accountkey=", "sharedaccesssignature="].iter().any(|secret| url.to_ascii_lowercase().contains(secret)) {
            bail!(Config, "a connection string goes in credentials_file; the URL is az://CONTAINER/PREFIX");
        }
        // A store's URL is shown in results, heartbeats and tables' metadata, so it must hold no secret.
        if !url.starts_with(['/', '.']) && redact::value(url) != url {
            bail!(
                Config,
                "a store's URL must have no query or credentials; set credentials_file, or for HDFS set `user` or \
                 `kerberos_principal`"
            );
        }
        let Some((scheme, rest)) = url.split_once("://") else {
            if url.is_empty() {
                bail!(Config, "a store's URL is empty; give a path or s3://BUCKET/PREFIX");
            }
            // Either would make a folder of that name, on a disk that nobody meant to hold the only copy.
            if url.starts_with(['~', '$']) {
                bail!(Config, "{url:?} is not expanded; write the whole path");
            }
            if url.split('/').next().is_some_and(|first| first.contains(':')) {
                bail!(Config, "a store's URL needs two slashes, as in s3://BUCKET/PREFIX; for a folder, begin with ./");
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
            "az" | "abfs" | "abfss" => azure::Address::parse(authority, prefix).map(Self::Azure),
            "gs" => Ok(Self::Gcs { bucket: authority.into(), prefix }),
            "s3" | "s3a" => Ok(Self::S3 { bucket: authority.into(), prefix }),
            _ => bail!(
                Config,
                "{scheme}:// is not a kind of store; use a path, file://, s3://, az://, abfss://, gs:// or hdfs://"
            ),
        }
    }
}

/// No error quotes it, since people paste signed URLs.
pub fn parse_endpoint(text: &str) -> Result<Url> {
    match Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https")) {
        Some(url) if url.query().is_none() && url.fragment().is_none() && !text.contains('@') => Ok(url),
        Some(_) => bail!(Config, "it should have no query or credentials; set credentials_file"),
        None => bail!(Config, "it should begin with http:// or https://"),
    }
}

/// The S3 SDK panics on a certificate that does not pass this.
pub fn parse_ca(pem: &str) -> Result<String> {
    let mut roots = RootCertStore::empty();
    let mut certificates = CertificateDer::pem_slice_iter(pem.as_bytes());
    let are_sound = certificates.all(|certificate| certificate.is_ok_and(|certificate| roots.add(certificate).is_ok()));
    if !are_sound || roots.is_empty() || pem.contains("PRIVATE KEY") {
        bail!(Config, "it should hold only certificates, each from -----BEGIN CERTIFICATE----- to its end");
    }
    Ok(pem.into())
}
