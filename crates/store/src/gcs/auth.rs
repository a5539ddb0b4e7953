//! Finds the endpoint and credentials of a GCS store. No error in this module quotes its input.

use std::sync::Arc;

use coldlog_common::error::{Context, Error, Kind, Result};
use object_store::{
    StaticCredentialProvider,
    gcp::{GcpCredential, GcpCredentialProvider, GoogleCloudStorageBuilder},
};
use url::Url;

use crate::{
    StoreFailure, StoreSettings, parse_endpoint,
    rest::{env_var, no_retries},
};

/// The variable that names an emulator. As in Google's own libraries, it replaces the endpoint and makes credentials
/// optional.
const EMULATOR_VARIABLE: &str = "STORAGE_EMULATOR_HOST";

/// Returns the endpoint and the credentials, which an emulator does not need. This blocks, but sends no request.
pub fn resolve(bucket: &str, settings: &StoreSettings) -> Result<(Url, Option<GcpCredentialProvider>)> {
    let emulator =
        env_var(EMULATOR_VARIABLE).map(|host| if host.contains("://") { host } else { format!("http://{host}") });
    let endpoint = match (&settings.endpoint, &emulator) {
        (Some(endpoint), _) => parse_endpoint(endpoint)?,
        (None, Some(emulator)) => parse_endpoint(emulator).context(EMULATOR_VARIABLE)?,
        (None, None) => parse_endpoint("https://storage.googleapis.com")?,
    };
    if let Some(token) = settings.credentials.as_ref().filter(|credentials| credentials.is_bearer_token()) {
        let provider = StaticCredentialProvider::new(GcpCredential { bearer: token.text().into() });
        return Ok((endpoint, Some(Arc::new(provider))));
    }
    let builder = GoogleCloudStorageBuilder::new().with_bucket_name(bucket).with_retry(no_retries());
    let (builder, source) = match (&settings.credentials, env_var("GOOGLE_APPLICATION_CREDENTIALS")) {
        (Some(file), _) => (builder.with_service_account_key(file.text()), "credentials_file"),
        (None, _) if emulator.is_some() => return Ok((endpoint, None)),
        (None, Some(path)) => (builder.with_application_credentials(path), "GOOGLE_APPLICATION_CREDENTIALS"),
        (None, None) => (builder, "gcloud's application default credentials"),
    };
    let built = builder.build().map_err(|_| {
        Error::new(Kind::Config, format!("{source}: expected a readable service account key, or a gcloud login"))
            .with_source(StoreFailure::Credentials)
    })?;
    Ok((endpoint, Some(built.credentials().clone())))
}
