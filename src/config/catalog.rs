//! The mirror's `[catalog]`.

use coldlog_common::{
    error::{Result, bail},
    units,
};
use coldlog_mirror::settings::{CatalogSettings, CatalogUrl, Login, Secret};
use coldlog_store::{Credentials, parse_ca, parse_endpoint};
use http::{HeaderName, HeaderValue};

use super::table::Table;

const OWN_HEADERS: [&str; 7] = [
    "authorization",
    "content-length",
    "content-type",
    "host",
    "idempotency-key",
    "transfer-encoding",
    "x-iceberg-access-delegation",
];

pub fn settings(mut table: Table) -> Result<CatalogSettings> {
    let folder = table.path("");
    let headers = table.pairs("headers", header)?;
    let header_count = headers.len();
    let settings = CatalogSettings {
        url: table.value("url", |text| CatalogUrl::parse(text, &folder))?,
        warehouse: table.text("warehouse")?,
        client: table.file("credentials_file", Login::parse)?,
        token: table.file("token_file", Secret::token)?,
        oauth_url: table.value("oauth_url", parse_endpoint)?,
        scope: table.text("scope")?,
        ca: table.file("ca_file", parse_ca)?,
        vended_credentials: table.value("vended_credentials", units::boolean)?,
        headers: headers.into_iter().collect(),
        request_timeout: table.value("request_timeout", units::timeout)?,
        signing_name: table.value("signing_name", signing_word)?,
        signing_region: table.value("signing_region", signing_word)?,
        signing_credentials: table.file("signing_credentials_file", Credentials::parse_aws_keys)?,
    };
    table.finish()?;
    if settings.client.is_some() && settings.token.is_some() {
        return Err(table.error("give it a credentials_file or a token_file, and not both"));
    }
    if settings.headers.keys_len() < header_count {
        return Err(table.error("two headers have names that differ only in case; keep one"));
    }
    Ok(settings)
}

/// No error quotes the value, which may be a secret.
fn header(name: &str, value: &str) -> Result<(HeaderName, HeaderValue)> {
    let Ok(name) = HeaderName::try_from(name) else { bail!(Config, "this is not a valid name for an HTTP header") };
    if OWN_HEADERS.contains(&name.as_str()) || name.as_str().starts_with("x-amz-") {
        bail!(
            Config,
            "the mirror sets this header itself; for a login, use token_file, credentials_file or signing_name"
        );
    }
    let Ok(mut value) = HeaderValue::try_from(value) else {
        bail!(Config, "a header's value is one line of ASCII with no control characters")
    };
    value.set_sensitive(true);
    Ok((name, value))
}

fn signing_word(text: &str) -> Result<String> {
    if text.is_empty() || !text.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-') {
        bail!(Config, "it should be lowercase letters, digits and hyphens, as in \"glue\" or \"eu-west-1\"");
    }
    Ok(text.into())
}
