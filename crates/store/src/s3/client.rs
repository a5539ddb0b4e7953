//! Configures the S3 SDK's client: its endpoint, region, credentials and trusted certificates.

use aws_config::{BehaviorVersion, Region, meta::region::ProvideRegion};
use aws_sdk_s3::{
    Client,
    config::{
        RequestChecksumCalculation, ResponseChecksumValidation, SharedHttpClient, StalledStreamProtectionConfig,
        retry::RetryConfig, timeout::TimeoutConfig,
    },
};
use aws_smithy_http_client::{
    Connector,
    proxy::ProxyConfig,
    tls::{Provider, TlsContext, TrustStore, rustls_provider::CryptoMode},
};
use coldlog_common::error::{Kind, Result, with_causes};

use crate::{StoreSettings, failure::external_error};

const DEFAULT_REGION: Region = Region::from_static("us-east-1");

/// Creates a client with the SDK's own retries, timeouts and checksums turned off.
pub async fn new(settings: &StoreSettings) -> Result<Client> {
    let mut loader = aws_config::defaults(BehaviorVersion::latest());
    let custom_endpoint = settings.endpoint.is_some()
        || ["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"].iter().any(|name| std::env::var_os(name).is_some());
    if let Some(region) = &settings.region {
        loader = loader.region(Region::new(region.clone()));
    } else if custom_endpoint {
        // An S3-compatible server does not need the EC2 instance's region, and looking it up stalls start-up outside
        // AWS.
        let from_environment = aws_config::environment::EnvironmentVariableRegionProvider::new().region().await;
        let profile = aws_config::profile::ProfileFileRegionProvider::new();
        loader = loader.region(from_environment.or(profile.region().await).unwrap_or(DEFAULT_REGION));
    }
    if let Some(credentials) = &settings.credentials {
        loader = loader.credentials_provider(credentials.aws_keys()?);
    }
    let shared = loader.load().await;
    let mut config = aws_sdk_s3::config::Builder::from(&shared)
        .region(shared.region().cloned().unwrap_or(DEFAULT_REGION))
        .force_path_style(settings.s3.path_style.unwrap_or(custom_endpoint || shared.endpoint_url().is_some()))
        .retry_config(RetryConfig::disabled())
        .timeout_config(TimeoutConfig::disabled())
        .stalled_stream_protection(StalledStreamProtectionConfig::disabled())
        .request_checksum_calculation(RequestChecksumCalculation::WhenRequired)
        .response_checksum_validation(ResponseChecksumValidation::WhenRequired);
    if let Some(endpoint) = &settings.endpoint {
        config = config.endpoint_url(endpoint);
    }
    if let Some(ca) = &settings.ca {
        config = config.http_client(http_client_trusting(ca)?);
    }
    Ok(Client::from_conf(config.build()))
}

fn http_client_trusting(ca: &str) -> Result<SharedHttpClient> {
    let context = TlsContext::builder().with_trust_store(TrustStore::empty().with_pem_certificate(ca)).build();
    let context = context.map_err(|error| external_error(Kind::Config, with_causes(&error)))?;
    // The plain builder would ignore HTTPS_PROXY, which the SDK's own client follows.
    Ok(aws_smithy_http_client::Builder::new().build_with_connector_fn(move |_, _| {
        let connector = Connector::builder().proxy_config(ProxyConfig::from_env());
        connector.tls_provider(Provider::Rustls(CryptoMode::AwsLc)).tls_context(context.clone()).build()
    }))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use aws_sdk_s3::presigning::PresigningConfig;

    use super::*;
    use crate::Location;

    #[tokio::test]
    async fn path_style_decides_where_the_bucket_goes() {
        let mut settings = StoreSettings::at(Location::parse("s3://logs").unwrap());
        let keys = crate::Credentials::parse(&settings.location, "aws_access_key_id=a\naws_secret_access_key=b");
        settings.endpoint = Some("http://s3.example".into());
        settings.credentials = Some(keys.unwrap());
        for (path_style, expected) in [(None, "http://s3.example/logs/k?"), (Some(false), "http://logs.s3.example/k?")]
        {
            settings.s3.path_style = path_style;
            // Presigning sends nothing.
            let request = new(&settings).await.unwrap().get_object().bucket("logs").key("k");
            let signed =
                request.presigned(PresigningConfig::expires_in(Duration::from_secs(1)).unwrap()).await.unwrap();
            assert!(signed.uri().starts_with(expected), "{}", signed.uri());
        }
    }
}
