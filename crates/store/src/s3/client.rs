//! Sets up the SDK: endpoint, region, credentials and trust.

use std::collections::BTreeMap;

use aws_config::{BehaviorVersion, Region, meta::region::ProvideRegion};
use aws_sdk_s3::{
    Client,
    config::{
        Credentials, RequestChecksumCalculation, ResponseChecksumValidation, SharedHttpClient,
        StalledStreamProtectionConfig, retry::RetryConfig, timeout::TimeoutConfig,
    },
};
use aws_smithy_http_client::{
    Connector,
    proxy::ProxyConfig,
    tls::{Provider, TlsContext, TrustStore, rustls_provider::CryptoMode},
};
use coldlog_common::error::{Error, Kind, Result, bail, with_causes};

use crate::StoreSettings;

const DEFAULT_REGION: Region = Region::from_static("us-east-1");

pub async fn new(settings: &StoreSettings) -> Result<Client> {
    let mut loader = aws_config::defaults(BehaviorVersion::latest());
    let custom_endpoint = settings.endpoint.is_some()
        || ["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"].iter().any(|name| std::env::var_os(name).is_some());
    if let Some(region) = &settings.region {
        loader = loader.region(Region::new(region.clone()));
    } else if custom_endpoint {
        // A clone has no use for the instance's region, and asking for it stalls start-up away from AWS.
        let named = aws_config::environment::EnvironmentVariableRegionProvider::new().region().await;
        let profile = aws_config::profile::ProfileFileRegionProvider::new();
        loader = loader.region(named.or(profile.region().await).unwrap_or(DEFAULT_REGION));
    }
    if let Some(file) = &settings.credentials {
        loader = loader.credentials_provider(keys_in(file.text())?);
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
        config = config.http_client(trusting(ca)?);
    }
    Ok(Client::from_conf(config.build()))
}

fn trusting(ca: &str) -> Result<SharedHttpClient> {
    let context = TlsContext::builder().with_trust_store(TrustStore::empty().with_pem_certificate(ca)).build();
    let context = context.map_err(|error| Error::new(Kind::Config, with_causes(&error)))?;
    // The plain builder would ignore HTTPS_PROXY, which the SDK's own client follows.
    Ok(aws_smithy_http_client::Builder::new().build_with_connector_fn(move |_, _| {
        let connector = Connector::builder().proxy_config(ProxyConfig::from_env());
        connector.tls_provider(Provider::Rustls(CryptoMode::AwsLc)).tls_context(context.clone()).build()
    }))
}

/// The `default` or only profile of a file like ~/.aws/credentials. No error quotes it.
pub fn keys_in(text: &str) -> Result<Credentials> {
    let mut profiles: BTreeMap<&str, BTreeMap<String, &str>> = BTreeMap::new();
    let mut profile = "default";
    for line in text.lines().map(str::trim).filter(|line| !line.starts_with(['#', ';'])) {
        if let Some((name, _)) = line.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            profile = name.trim();
        } else if let Some((name, value)) = line.trim_start_matches("export ").split_once('=') {
            let value = value.trim().trim_matches(['"', '\'']);
            profiles.entry(profile).or_default().insert(name.trim().to_ascii_lowercase(), value);
        }
    }
    let profile = profiles.get("default").or(profiles.values().next().filter(|_| profiles.len() == 1));
    let field = |name: &str| profile?.get(name).filter(|value| !value.is_empty()).map(|value| value.to_string());
    let keys = [field("aws_access_key_id"), field("aws_secret_access_key"), field("aws_session_token")];
    // The SDK would put such a value in an error.
    if !keys.iter().flatten().all(|key| key.chars().all(|c| c == ' ' || c.is_ascii_graphic())) {
        bail!(Config, "a key has a character that is not printable ASCII");
    }
    let [Some(id), Some(secret), token] = keys else {
        bail!(Config, "it needs aws_access_key_id and aws_secret_access_key, in its [default] or only profile")
    };
    Ok(Credentials::new(id, secret, token, None, "credentials_file"))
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
        (settings.endpoint, settings.credentials) = (Some("http://s3.example".into()), Some(keys.unwrap()));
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

    #[test]
    fn keys_come_from_the_default_or_only_profile() {
        let keys = "aws_access_key_id = id\n# aws_session_token = old\naws_secret_access_key = a=b";
        let other = "[other]\naws_access_key_id = x\naws_secret_access_key = y\naws_session_token = z";
        let shell = "export AWS_ACCESS_KEY_ID=id\nexport AWS_SECRET_ACCESS_KEY=\"a=b\"";
        for text in [keys, shell, &format!("[prod]\n{keys}"), &format!("{other}\n[default]\n{keys}")] {
            let keys = keys_in(text).unwrap();
            assert_eq!((keys.access_key_id(), keys.secret_access_key(), keys.session_token()), ("id", "a=b", None));
        }
        assert!(keys_in(&format!("{other}\n[prod]\n{keys}")).is_err());
    }
}
