//! The settings of one store.

use std::time::Duration;

use super::{Location, S3Settings};
use crate::Credentials;

/// Everything that [`open`](crate::open) needs to create a store.
#[derive(Clone, Debug, PartialEq)]
pub struct StoreSettings {
    /// The store's parsed URL.
    pub location: Location,
    /// The URL of the S3, Azure or GCS server, if it is not the cloud's public one.
    pub endpoint: Option<String>,
    /// The S3 region. The default comes from the AWS SDK's usual sources.
    pub region: Option<String>,
    /// The timeout of one attempt at a request.
    pub request_timeout: Duration,
    /// The credentials. The default comes from the cloud's usual sources, such as environment variables.
    pub credentials: Option<Credentials>,
    /// The PEM certificates to trust instead of the system's.
    pub ca: Option<String>,
    /// The settings that apply only to S3.
    pub s3: S3Settings,
}

impl StoreSettings {
    /// Returns the default settings for the store at `location`.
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
