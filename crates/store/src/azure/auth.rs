//! Finds the storage account, endpoint and credentials of an Azure store. No error in this module quotes its input.

use std::collections::HashMap;

use coldlog_common::error::{Context, Error, Kind, Result, bail, with_causes};
use object_store::azure::{
    AzureAccessKey, AzureConfigKey as Key, AzureCredentialProvider, MicrosoftAzureBuilder, split_sas,
};
use url::Url;

use crate::{
    AzureLocation, StoreFailure,
    failure::external_error,
    parse_endpoint,
    rest::{env_var, no_retries},
};

const PUBLIC_CLOUD: &str = "core.windows.net";

/// The login details from a credentials file or the environment.
#[derive(Default)]
pub struct AzureLogin {
    account: Option<String>,
    endpoint: Option<String>,
    /// The authentication options for the `object_store` crate. If the list is empty, that crate uses the machine's
    /// managed identity.
    options: Vec<(Key, String)>,
}

/// Everything that is needed to address and sign a request.
pub struct AzureAccess {
    /// The storage account's name. It may be empty unless requests are signed with an account key.
    pub account: String,
    pub endpoint: Url,
    pub credentials: AzureCredentialProvider,
}

impl AzureLogin {
    /// Parses a connection string, a SAS token, or a service principal as `az ad sp create-for-rbac` prints it.
    pub fn parse(text: &str) -> Result<Self> {
        let text = text.trim_matches('"');
        if text.starts_with('{') {
            Self::service_principal(text)
        } else if text.contains("sig=") && !text.to_ascii_lowercase().contains("sharedaccesssignature") {
            Ok(Self { options: vec![sas_token(text)?], ..Self::default() })
        } else {
            Self::connection_string(text)
        }
    }

    fn connection_string(text: &str) -> Result<Self> {
        let pairs = text.split([';', '\n']).filter_map(|pair| pair.split_once('='));
        let fields: HashMap<_, _> = pairs.map(|(name, value)| (name.trim().to_lowercase(), value.trim())).collect();
        let field = |name: &str| fields.get(name).copied().filter(|value| !value.is_empty());
        let option = match (field("accountkey"), field("sharedaccesssignature")) {
            (Some(text), _) => account_key(text)?,
            (None, Some(text)) => sas_token(text)?,
            (None, None) => bail!(
                Config,
                "expected a connection string with an AccountKey or a SharedAccessSignature, a SAS token, \
                 or a service principal's JSON"
            ),
        };
        let account = field("accountname");
        let endpoint = field("blobendpoint").map(String::from).or_else(|| {
            let scheme = field("defaultendpointsprotocol").unwrap_or("https");
            Some(format!("{scheme}://{}.blob.{}", account?, field("endpointsuffix")?))
        });
        Ok(Self { account: account.map(String::from), endpoint, options: vec![option] })
    }

    fn service_principal(text: &str) -> Result<Self> {
        let json: serde_json::Value = serde_json::from_str(text).unwrap_or_default();
        let field = |(key, name): (Key, &str)| match json[name].as_str() {
            Some(value) => Ok((key, value.to_owned())),
            None => bail!(Config, "a service principal must be JSON with \"appId\", \"password\" and \"tenant\""),
        };
        let fields = [(Key::ClientId, "appId"), (Key::ClientSecret, "password"), (Key::AuthorityId, "tenant")];
        Ok(Self { options: fields.into_iter().map(field).collect::<Result<_>>()?, ..Self::default() })
    }

    /// Reads the environment variables that Azure's own tools use.
    pub fn from_environment() -> Result<Self> {
        const CONNECTION_STRING: &str = "AZURE_STORAGE_CONNECTION_STRING";
        if let Some(text) = env_var(CONNECTION_STRING) {
            return Self::parse(&text).context(CONNECTION_STRING);
        }
        if let Some(text) = env_var("AZURE_STORAGE_KEY").or_else(|| env_var("AZURE_STORAGE_ACCOUNT_KEY")) {
            return Ok(Self { account: default_account(), endpoint: None, options: vec![account_key(&text)?] });
        }
        if let Some(text) = env_var("AZURE_STORAGE_SAS_TOKEN") {
            return Ok(Self { account: default_account(), endpoint: None, options: vec![sas_token(&text)?] });
        }
        let identity = [
            (Key::ClientId, "AZURE_CLIENT_ID"),
            (Key::AuthorityId, "AZURE_TENANT_ID"),
            (Key::ClientSecret, "AZURE_CLIENT_SECRET"),
            (Key::FederatedTokenFile, "AZURE_FEDERATED_TOKEN_FILE"),
            (Key::MsiEndpoint, "IDENTITY_ENDPOINT"),
        ];
        let options = identity.into_iter().filter_map(|(key, name)| Some((key, env_var(name)?))).collect();
        Ok(Self { options, ..Self::default() })
    }

    /// Combines this login with the store's URL and `endpoint` setting. This blocks, but sends no request.
    pub fn resolve(self, location: &AzureLocation, endpoint: Option<&str>) -> Result<AzureAccess> {
        let in_url = location.account.as_ref();
        let account = match (in_url, self.account) {
            (Some(account_in_url), Some(configured)) if account_in_url.name != configured => {
                let name = &account_in_url.name;
                let message = format!("the credentials are not for the account {name}; set credentials_file");
                return Err(credentials_error(message));
            }
            (Some(account_in_url), _) => account_in_url.name.clone(),
            (None, configured) => configured.or_else(default_account).unwrap_or_default(),
        };
        if !account.chars().all(|c| c.is_ascii_alphanumeric()) {
            bail!(Config, "a storage account's name must have only letters and digits");
        }
        let endpoint = endpoint.or(self.endpoint.as_deref());
        if account.is_empty() && (endpoint.is_none() || self.options.iter().any(|(key, _)| *key == Key::AccessKey)) {
            return Err(credentials_error(format!(
                "no storage account is named; set AZURE_STORAGE_CONNECTION_STRING or AZURE_STORAGE_ACCOUNT, \
                 or write abfss://CONTAINER@ACCOUNT.dfs.{PUBLIC_CLOUD}/PREFIX"
            )));
        }
        // An account with a hierarchical namespace serves the same files through the Blob API.
        let default_endpoint =
            format!("https://{account}.blob.{}", in_url.map_or(PUBLIC_CLOUD, |account| &account.suffix));
        let endpoint = parse_endpoint(endpoint.unwrap_or(&default_endpoint)).context("the account's endpoint")?;

        let mut builder = MicrosoftAzureBuilder::new().with_account(&account).with_container_name(&location.container);
        if let Some(host) = env_var("AZURE_AUTHORITY_HOST") {
            builder = builder.with_authority_host(host.trim_end_matches('/'));
        }
        let builder = self.options.into_iter().fold(builder, |builder, (key, value)| builder.with_config(key, value));
        let built = builder.with_endpoint(endpoint.to_string()).with_retry(no_retries()).build();
        let credentials =
            built.map_err(|error| external_error(Kind::Config, with_causes(&error)))?.credentials().clone();
        Ok(AzureAccess { account, endpoint, credentials })
    }
}

fn credentials_error(message: String) -> Error {
    Error::new(Kind::Config, message).with_source(StoreFailure::Credentials)
}

fn default_account() -> Option<String> {
    env_var("AZURE_STORAGE_ACCOUNT").or_else(|| env_var("AZURE_STORAGE_ACCOUNT_NAME"))
}

fn account_key(text: &str) -> Result<(Key, String)> {
    match AzureAccessKey::try_new(text) {
        Ok(_) => Ok((Key::AccessKey, text.into())),
        Err(_) => bail!(Config, "the account key is not base64"),
    }
}

fn sas_token(text: &str) -> Result<(Key, String)> {
    let is_name = |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric());
    match split_sas(text) {
        Ok(pairs) if pairs.iter().all(|(name, _)| is_name(name)) && pairs.iter().any(|(name, _)| name == "sig") => {
            Ok((Key::SasKey, text.into()))
        }
        _ => bail!(Config, "a SAS token is the part of a signed URL after the `?`, like sv=...&sig=..."),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn endpoint(authority: &str, login: &str) -> Result<String> {
        let access = AzureLogin::parse(login)?.resolve(&AzureLocation::parse(authority, String::new())?, None)?;
        Ok(access.endpoint.into())
    }

    #[test]
    fn the_endpoint_comes_from_the_url_or_the_connection_string() {
        for (authority, login, expected) in [
            ("logs", "AccountName=a1;AccountKey=a2V5", "https://a1.blob.core.windows.net/"),
            ("logs", "\"accountname=a1; AccountKey=a2V5;EndpointSuffix=b.example;\"", "https://a1.blob.b.example/"),
            ("logs", "BlobEndpoint=http://h.example/a1;SharedAccessSignature=sv=1&sig=x", "http://h.example/a1"),
            ("logs@a1.dfs.core.windows.net", "?sv=1&sig=x", "https://a1.blob.core.windows.net/"),
            ("logs@a1.dfs.b.example", r#"{"appId":"a","password":"b","tenant":"c"}"#, "https://a1.blob.b.example/"),
        ] {
            assert_eq!(endpoint(authority, login).unwrap(), expected);
        }
    }

    #[test]
    fn a_wrong_login_is_explained_but_not_quoted() {
        for (login, expected) in [
            ("hush", "expected a connection string"),
            ("AccountName=a1;AccountKey=hush!", "not base64"),
            ("AccountName=other;AccountKey=hush", "not for the account a1"),
            ("https://a1.example/logs?sv=1&sig=hush", "after the `?`"),
            ("AccountKey=hush;BlobEndpoint=https://a1.example?hush", "endpoint"),
            (r#"{"password": "hush"}"#, "\"appId\""),
        ] {
            let error = endpoint("logs@a1.dfs.core.windows.net", login).unwrap_err().to_string();
            assert!(error.contains(expected) && !error.contains("hush"), "{error}");
        }
    }
}
