//! Where GCS is, and the credentials for it. No error quotes what it was given.

use std::sync::Arc;

use coldlog_common::error::{Context, Error, Kind, Result, bail};
use object_store::{
    StaticCredentialProvider,
    gcp::{GcpCredential, GcpCredentialProvider, GoogleCloudStorageBuilder},
};
use url::Url;

use crate::{
    StoreSettings,
    location::parse_endpoint,
    rest::{no_retries, variable},
};

/// As in Google's own libraries: it replaces the endpoint, and needs no credentials.
const EMULATOR: &str = "STORAGE_EMULATOR_HOST";

pub fn check_service_account(text: &str) -> Result<()> {
    let json: serde_json::Value = serde_json::from_str(text).unwrap_or_default();
    if !["client_email", "private_key", "private_key_id"].iter().all(|name| json[name].is_string()) {
        bail!(Config, "it should be a service account's JSON key, with client_email, private_key and private_key_id");
    }
    Ok(())
}

/// Blocks, but sends no request.
pub fn access(bucket: &str, settings: &StoreSettings) -> Result<(Url, Option<GcpCredentialProvider>)> {
    let emulator = variable(EMULATOR).map(|host| if host.contains("://") { host } else { format!("http://{host}") });
    let endpoint = match (&settings.endpoint, &emulator) {
        (Some(endpoint), _) => parse_endpoint(endpoint)?,
        (None, Some(emulator)) => parse_endpoint(emulator).context(EMULATOR)?,
        (None, None) => parse_endpoint("https://storage.googleapis.com")?,
    };
    if let Some(token) = settings.credentials.as_ref().filter(|credentials| credentials.is_bearer_token()) {
        let provider = StaticCredentialProvider::new(GcpCredential { bearer: token.text().into() });
        return Ok((endpoint, Some(Arc::new(provider))));
    }
    let builder = GoogleCloudStorageBuilder::new().with_bucket_name(bucket).with_retry(no_retries());
    let (builder, source) = match (&settings.credentials, variable("GOOGLE_APPLICATION_CREDENTIALS")) {
        (Some(file), _) => (builder.with_service_account_key(file.text()), "credentials_file"),
        (None, _) if emulator.is_some() => return Ok((endpoint, None)),
        (None, Some(path)) => (builder.with_application_credentials(path), "GOOGLE_APPLICATION_CREDENTIALS"),
        (None, None) => (builder, "gcloud's application default credentials"),
    };
    let built = builder.build().map_err(|_| {
        Error::new(Kind::Config, format!("{source}: it should be a readable service account key, or a login by gcloud"))
    })?;
    Ok((endpoint, Some(built.credentials().clone())))
}
