//! Parses the `[catalog]` table of the configuration file.

use std::path::Path;

use coldlog_common::{
    config::{Mistake, Section, Setting},
    error::{Result, bail},
    units,
};
use coldlog_store::{Credentials, parse_ca, parse_endpoint};
use http::{HeaderName, HeaderValue};
use serde::Deserialize;

use crate::settings::{CatalogSettings, CatalogUrl, Login, Secret};

/// The headers that the mirror sets itself.
const RESERVED_HEADERS: [&str; 7] = [
    "authorization",
    "content-length",
    "content-type",
    "host",
    "idempotency-key",
    "transfer-encoding",
    "x-iceberg-access-delegation",
];

/// The `[catalog]` table.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct CatalogSection {
    url: Setting,
    warehouse: Setting,
    credentials_file: Setting,
    token_file: Setting,
    oauth_url: Setting,
    scope: Setting,
    ca_file: Setting,
    vended_credentials: Setting,
    headers: Setting,
    request_timeout: Setting,
    signing_name: Setting,
    signing_region: Setting,
    signing_credentials_file: Setting,
}

/// Converts the `[catalog]` table, and reads the files that it names relative to `directory`.
pub fn catalog(table: &Section<CatalogSection>, directory: &Path) -> Result<CatalogSettings, Mistake> {
    let section = table.get_ref();
    let headers = section.headers.parse_pairs(header)?;
    let header_count = headers.len();
    let settings = CatalogSettings {
        url: section.url.parse(|text| CatalogUrl::parse(text, directory))?,
        warehouse: section.warehouse.text()?,
        client: section.credentials_file.parse_file(directory, Login::parse)?,
        token: section.token_file.parse_file(directory, Secret::token)?,
        oauth_url: section.oauth_url.parse(parse_endpoint)?,
        scope: section.scope.text()?,
        ca: section.ca_file.parse_file(directory, parse_ca)?,
        vended_credentials: section.vended_credentials.parse(units::boolean)?,
        headers: headers.into_iter().collect(),
        request_timeout: section.request_timeout.parse(units::timeout)?,
        signing_name: section.signing_name.parse(signing_word)?,
        signing_region: section.signing_region.parse(signing_word)?,
        signing_credentials: section.signing_credentials_file.parse_file(directory, Credentials::parse_aws_keys)?,
    };
    if settings.client.is_some() && settings.token.is_some() {
        return Err(Mistake::at(table, "set a credentials_file or a token_file, and not both"));
    }
    if settings.headers.keys_len() < header_count {
        return Err(Mistake::at(table, "two headers have names that differ only in case; keep one"));
    }
    Ok(settings)
}

/// Parses an extra HTTP header. No error quotes the value, which may be a secret.
fn header(name: &str, value: &str) -> Result<(HeaderName, HeaderValue)> {
    let Ok(name) = HeaderName::try_from(name) else { bail!(Config, "this is not a valid name for an HTTP header") };
    if RESERVED_HEADERS.contains(&name.as_str()) || name.as_str().starts_with("x-amz-") {
        bail!(
            Config,
            "the mirror sets this header itself; for a login, use token_file, credentials_file or signing_name"
        );
    }
    let Ok(mut value) = HeaderValue::try_from(value) else {
        bail!(Config, "a header's value must be one line of ASCII with no control characters")
    };
    value.set_sensitive(true);
    Ok((name, value))
}

/// Parses a service name or a region for AWS Signature Version 4.
fn signing_word(text: &str) -> Result<String> {
    if text.is_empty() || !text.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-') {
        bail!(Config, "the value must be lowercase letters, digits and hyphens, as in \"glue\" or \"eu-west-1\"");
    }
    Ok(text.into())
}
