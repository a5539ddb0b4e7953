//! Combines a REST catalog's properties for a table's store with the operator's settings.
//!
//! `[warehouse]` takes precedence over the catalog. The default store's settings are only a fallback. They are ignored
//! if the catalog vends credentials or is one of AWS's, since the table may then be in another account or on another
//! server.

use std::{collections::BTreeMap, time::Duration};

use coldlog_common::{
    error::{Context, Error, Kind, Result, bail},
    runtime,
};
use coldlog_store::{Credentials, Location, S3Settings, ServerSideEncryption, StoreSettings, parse_endpoint};

use super::{remedy::USE_OPERATOR_CREDENTIALS, sigv4::SigningConfig};

/// The lifetime of credentials that have no stated expiry.
const ASSUMED_LIFETIME: Duration = Duration::from_secs(900);
const ENDPOINT_VARIABLES: [&str; 2] = ["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"];

pub type Properties = BTreeMap<String, String>;

/// The catalog's description of how to access a table's store.
pub struct StorageAccess {
    pub properties: Properties,
    pub metadata_file: Option<String>,
    /// Whether credentials were requested. Some catalogs send them regardless.
    pub wants_credentials: bool,
    /// The signing settings, if the catalog is Glue or S3 Tables.
    pub aws: Option<SigningConfig>,
}

/// Where the operator's settings for a table's store come from.
#[derive(Clone, Copy, PartialEq)]
pub enum SettingsOrigin {
    Warehouse,
    DefaultStore,
}

/// The combined settings for a table's store, and how long they stay valid.
pub struct ResolvedStore {
    pub settings: StoreSettings,
    pub lifetime: Duration,
    /// True if the endpoint or the credentials come from the archive's settings, and so may be wrong for the table's
    /// store.
    pub uses_archive_settings: bool,
}

impl StorageAccess {
    /// Combines the catalog's properties with `known`, the operator's settings for the table's store.
    pub fn resolve(&self, known: &StoreSettings, origin: SettingsOrigin) -> Result<ResolvedStore> {
        let vended = self.credentials(&known.location)?;
        let endpoint = self.endpoint(&known.location)?;
        let is_same_server = endpoint.is_some() && endpoint == known.endpoint;
        let is_independent = vended.is_some() || self.aws.is_some();
        // These variables may be set for the archive's server, and they apply wherever no endpoint is named.
        let is_redirected =
            endpoint.is_none() && ENDPOINT_VARIABLES.iter().any(|name| std::env::var_os(name).is_some());
        let uses_archive_settings =
            origin == SettingsOrigin::DefaultStore && if is_independent { is_redirected } else { !is_same_server };
        let mut settings = known.clone();
        if origin == SettingsOrigin::DefaultStore && is_independent {
            settings.credentials = None;
            settings.s3.encryption = None;
            settings.s3.kms_key_id = None;
            if !is_same_server {
                settings =
                    StoreSettings { request_timeout: known.request_timeout, ..StoreSettings::at(settings.location) };
            }
        }
        if endpoint.is_some() && (origin == SettingsOrigin::DefaultStore || known.endpoint.is_none()) {
            let path_style = self.get("s3.path-style-access").map(is_true);
            settings.s3.path_style = path_style.or(settings.s3.path_style.filter(|_| is_same_server));
            settings.endpoint = endpoint;
        }
        if let Location::S3 { .. } = settings.location {
            let region = self.get("s3.region").or(self.get("client.region")).map(String::from);
            settings.region = region.or(settings.region);
            if let Some(aws) = &self.aws {
                settings.region.get_or_insert_with(|| aws.region.clone());
                settings.credentials = settings.credentials.or(aws.credentials.clone());
            }
            if origin == SettingsOrigin::DefaultStore || known.s3.encryption.is_none() {
                self.set_encryption(&mut settings.s3)?;
            }
        }
        let lifetime = vended.as_ref().and_then(|_| self.time_left()).unwrap_or(ASSUMED_LIFETIME);
        settings.credentials = vended.or(settings.credentials);
        Ok(ResolvedStore { settings, lifetime, uses_archive_settings })
    }

    fn get(&self, name: &str) -> Option<&str> {
        self.properties.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    /// Finds a property by prefix, since the names of Azure's properties end in the account name.
    fn get_by_prefix(&self, prefix: &str) -> Option<&str> {
        self.properties.iter().find(|(name, _)| name.starts_with(prefix)).map(|(_, value)| value.as_str())
    }

    fn endpoint(&self, location: &Location) -> Result<Option<String>> {
        let name = match location {
            Location::S3 { .. } => "s3.endpoint",
            Location::Gcs { .. } => "gcs.service.host",
            _ => return Ok(None),
        };
        let url = self.get(name).map(parse_endpoint).transpose().context(format_args!("the catalog's {name}"))?;
        Ok(url.map(|url| url.as_str().trim_end_matches('/').into()))
    }

    fn credentials(&self, location: &Location) -> Result<Option<Credentials>> {
        match location {
            _ if !self.wants_credentials => Ok(None),
            Location::S3 { .. } if self.get("s3.access-key-id").is_some() => {
                let line =
                    |name: &str| Some(format!("aws_{}={}\n", name.replace('-', "_"), self.get(&format!("s3.{name}"))?));
                let names = ["access-key-id", "secret-access-key", "session-token"];
                Credentials::parse(location, &names.into_iter().filter_map(line).collect::<String>()).map(Some)
            }
            Location::S3 { .. } if self.get("s3.remote-signing-enabled").is_some_and(is_true) => {
                let error =
                    Error::new(Kind::Denied, "the catalog offers only remote signing, which coldlog does not support");
                Err(error.with_advice(USE_OPERATOR_CREDENTIALS))
            }
            Location::Azure(_) => {
                self.get_by_prefix("adls.sas-token.").map(|token| Credentials::parse(location, token)).transpose()
            }
            Location::Gcs { .. } => self.get("gcs.oauth2.token").map(Credentials::bearer_token).transpose(),
            _ => Ok(None),
        }
    }

    fn time_left(&self) -> Option<Duration> {
        let names = ["s3.session-token-expires-at-ms", "gcs.oauth2.token-expires-at", "expiration-time"];
        let expiry = names.into_iter().find_map(|name| self.get(name));
        let expiry_ms: i64 = expiry.or(self.get_by_prefix("adls.sas-token-expires-at-ms."))?.parse().ok()?;
        Some(Duration::from_millis(expiry_ms.saturating_sub(runtime::now_ms()).max(0).unsigned_abs()))
    }

    fn set_encryption(&self, s3: &mut S3Settings) -> Result<()> {
        let encryption = match self.get("s3.sse.type").unwrap_or("none").to_ascii_lowercase().as_str() {
            "none" => return Ok(()),
            "s3" => ServerSideEncryption::Aes256,
            "kms" => ServerSideEncryption::AwsKms,
            "dsse-kms" => ServerSideEncryption::AwsKmsDsse,
            other => bail!(
                Refused,
                "the catalog asks for s3.sse.type = {other}, which coldlog does not support; have it use s3, kms or dsse-kms"
            ),
        };
        s3.kms_key_id = self.get("s3.sse.key").filter(|_| encryption != ServerSideEncryption::Aes256).map(String::from);
        s3.encryption = Some(encryption);
        Ok(())
    }
}

fn is_true(value: &str) -> bool {
    value.eq_ignore_ascii_case("true")
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEYS: [(&str, &str); 2] = [("s3.access-key-id", "vended"), ("s3.secret-access-key", "secret")];

    fn on_premises(url: &str) -> StoreSettings {
        let s3 = S3Settings {
            checksums: false,
            encryption: Some(ServerSideEncryption::AwsKms),
            kms_key_id: Some("own-key".into()),
            ..S3Settings::default()
        };
        StoreSettings {
            endpoint: Some("https://store.example".into()),
            region: Some("basement".into()),
            ca: Some("own authority".into()),
            s3,
            ..StoreSettings::at(Location::parse(url).unwrap())
        }
    }

    fn resolve(known: &StoreSettings, origin: SettingsOrigin, properties: &[(&str, &str)]) -> Result<StoreSettings> {
        let properties = properties.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
        let access = StorageAccess { properties, metadata_file: None, wants_credentials: true, aws: None };
        access.resolve(known, origin).map(|resolved| resolved.settings)
    }

    #[test]
    fn vended_credentials_for_any_cloud_take_nothing_from_the_default_store() {
        for (url, vended) in [
            ("s3://lake/t", &KEYS[..]),
            ("gs://lake/t", &[("gcs.oauth2.token", "token")]),
            ("abfss://lake@a.dfs.core.windows.net/t", &[("adls.sas-token.a.dfs.core.windows.net", "sv=1&sig=2")]),
        ] {
            let known = on_premises(url);
            let mut settings = resolve(&known, SettingsOrigin::DefaultStore, vended).unwrap();
            assert!(settings.credentials.take().is_some());
            assert_eq!(settings, StoreSettings::at(known.location));
        }
    }

    #[test]
    fn the_default_stores_own_server_keeps_its_certificate_authority_but_not_its_key() {
        let properties = [KEYS[0], KEYS[1], ("s3.endpoint", "https://store.example/")];
        let settings = resolve(&on_premises("s3://lake/t"), SettingsOrigin::DefaultStore, &properties).unwrap();
        assert!(settings.ca.is_some() && !settings.s3.checksums);
        assert_eq!((settings.s3.encryption, settings.s3.kms_key_id), (None, None));
    }

    #[test]
    fn the_warehouse_section_overrides_the_catalog() {
        let known = on_premises("s3://lake/t");
        let properties = [KEYS[0], KEYS[1], ("s3.endpoint", "http://other.example"), ("s3.sse.type", "s3")];
        let settings = resolve(&known, SettingsOrigin::Warehouse, &properties).unwrap();
        assert_eq!(StoreSettings { credentials: None, ..settings }, known);
    }

    #[test]
    fn each_kind_of_encryption_is_followed_or_refused() {
        let with = |kind| {
            let properties = [KEYS[0], KEYS[1], ("s3.sse.type", kind), ("s3.sse.key", "hush")];
            let settings = resolve(&on_premises("s3://lake/t"), SettingsOrigin::DefaultStore, &properties);
            settings.map(|settings| (settings.s3.encryption, settings.s3.kms_key_id))
        };
        assert_eq!(with("none").unwrap(), (None, None));
        assert_eq!(with("s3").unwrap(), (Some(ServerSideEncryption::Aes256), None));
        assert_eq!(with("DSSE-KMS").unwrap(), (Some(ServerSideEncryption::AwsKmsDsse), Some("hush".into())));
        let error = with("custom").unwrap_err().to_string();
        assert!(error.contains("s3.sse.type = custom") && !error.contains("hush"), "{error}");
    }
}
