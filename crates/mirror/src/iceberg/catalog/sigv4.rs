//! Signs a REST catalog's requests with AWS Signature Version 4, which Glue and S3 Tables take in place of a token.

use std::time::{Duration, SystemTime};

use aws_config::{Region, default_provider::credentials::DefaultCredentialsChain};
use aws_sdk_s3::config::{Credentials, ProvideCredentials};
use aws_sigv4::{
    http_request::{PayloadChecksumKind, SignableBody, SignableRequest, SigningSettings, sign},
    sign::v4::SigningParams,
};
use coldlog_common::{
    error::{Error, Kind, Result, bail, with_causes},
    runtime::with_timeout,
};
use url::Url;

use super::credential_cache::CredentialCache;
use crate::{blocking_pool::block_on, http::Headers, settings::CatalogSettings};

/// The signing names of AWS's own catalogs, which also begin their host names.
const AWS_CATALOGS: [&str; 2] = ["glue", "s3tables"];
const CREDENTIALS_TIMEOUT: Duration = Duration::from_secs(30);
/// The lifetime of credentials that have no expiry. It is finite so that a changed profile takes effect.
const ASSUMED_LIFETIME: Duration = Duration::from_secs(900);

/// The service name, region and credentials with which requests are signed.
#[derive(Clone, Debug, PartialEq)]
pub struct SigningConfig {
    name: String,
    pub region: String,
    /// The configured keys. If there are none, AWS's default credential chain is used.
    pub credentials: Option<coldlog_store::Credentials>,
}

/// Signs requests, and caches the credentials for doing so.
pub struct Signer {
    pub signing: SigningConfig,
    keys: CredentialCache<Credentials>,
}

impl SigningConfig {
    /// Returns `None` for a catalog whose requests are not signed.
    pub fn of(url: &Url, settings: &CatalogSettings) -> Result<Option<Self>> {
        let (name_in_host, region_in_host) = url.host_str().and_then(service_and_region).unzip();
        let Some(name) = settings.signing_name.as_deref().or(name_in_host) else {
            if settings.signing_region.is_some() || settings.signing_credentials.is_some() {
                bail!(Config, "signing_region and signing_credentials_file need a signing_name, such as \"glue\"");
            }
            return Ok(None);
        };
        let Some(region) = settings.signing_region.as_deref().or(region_in_host) else {
            bail!(Config, "the URL names no AWS region; set signing_region in [catalog]")
        };
        if settings.client.is_some() || settings.token.is_some() {
            bail!(
                Config,
                "requests to this catalog are signed with AWS credentials; remove credentials_file and token_file from \
                 [catalog], and put any keys in signing_credentials_file"
            );
        }
        Ok(Some(Self { name: name.into(), region: region.into(), credentials: settings.signing_credentials.clone() }))
    }

    /// Returns true for Glue and S3 Tables, and false for another catalog behind a gateway that checks signatures.
    pub fn is_aws_catalog(&self) -> bool {
        AWS_CATALOGS.contains(&self.name.as_str())
    }
}

fn service_and_region(host: &str) -> Option<(&str, &str)> {
    let domains = [".amazonaws.com", ".amazonaws.com.cn", ".api.aws"];
    let (service, region) = domains.into_iter().find_map(|domain| host.strip_suffix(domain))?.split_once('.')?;
    let service = service.trim_end_matches("-fips");
    (AWS_CATALOGS.contains(&service) && !region.contains('.')).then_some((service, region))
}

impl Signer {
    pub fn new(signing: SigningConfig) -> Self {
        Self { signing, keys: CredentialCache::default() }
    }

    /// Returns the headers to add. A request with a body is a POST, and any other is a GET.
    pub fn sign(&self, url: &str, headers: &Headers, body: Option<&[u8]>) -> Result<Headers> {
        let failed =
            |error: &dyn std::error::Error| Error::new(Kind::Config, format!("cannot sign the request: {error}"));
        let identity = self.keys.get(|| self.find_keys())?.into();
        let mut settings = SigningSettings::default();
        settings.payload_checksum_kind = PayloadChecksumKind::XAmzSha256;
        let parameters = SigningParams::builder()
            .identity(&identity)
            .name(&self.signing.name)
            .region(&self.signing.region)
            .time(SystemTime::now())
            .settings(settings)
            .build()
            .map_err(|error| failed(&error))?;
        let method = if body.is_some() { "POST" } else { "GET" };
        let headers = headers.iter().map(|(name, value)| (*name, value.as_str()));
        let request = SignableRequest::new(method, url, headers, SignableBody::Bytes(body.unwrap_or_default()));
        let signed = request.and_then(|request| sign(request, &parameters.into())).map_err(|error| failed(&error))?;
        let (added, _query) = signed.into_parts().0.into_parts();
        Ok(added.iter().map(|header| (header.name(), header.value().into())).collect())
    }

    /// Discards the cached credentials, in case they were revoked.
    pub fn invalidate_credentials(&self) {
        self.keys.invalidate();
    }

    fn find_keys(&self) -> Result<(Credentials, Duration)> {
        if let Some(file) = &self.signing.credentials {
            return Ok((file.aws_keys()?, Duration::MAX));
        }
        let find = async {
            let chain = DefaultCredentialsChain::builder().region(Region::new(self.signing.region.clone()));
            chain
                .build()
                .await
                .provide_credentials()
                .await
                .map_err(|error| Error::new(Kind::Denied, with_causes(&error)))
        };
        let keys = block_on(with_timeout(CREDENTIALS_TIMEOUT, find)).map_err(|error| {
            let advice = "set signing_credentials_file in [catalog], or AWS's usual environment variables";
            error.context("cannot find AWS credentials to sign with").with_kind(Kind::Denied).with_advice(advice)
        })?;
        let time_left = |expiry: SystemTime| expiry.duration_since(SystemTime::now()).unwrap_or_default();
        let lifetime = keys.expiry().map_or(ASSUMED_LIFETIME, time_left);
        Ok((keys, lifetime))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_hosts_of_glue_and_s3_tables_turn_signing_on() {
        for (host, expected) in [
            ("glue.eu-west-1.amazonaws.com", Some(("glue", "eu-west-1"))),
            ("glue-fips.us-east-1.amazonaws.com", Some(("glue", "us-east-1"))),
            ("s3tables.cn-north-1.amazonaws.com.cn", Some(("s3tables", "cn-north-1"))),
            ("s3tables.us-east-2.api.aws", Some(("s3tables", "us-east-2"))),
            ("glue.eu-west-1.elb.amazonaws.com", None),
            ("glue.eu-west-1.amazonaws.com.example", None),
            ("polaris.example", None),
        ] {
            assert_eq!(service_and_region(host), expected, "{host}");
        }
    }
}
