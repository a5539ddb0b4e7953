//! The connection to a REST catalog: its configuration, its URLs, and authenticated requests.

use std::{
    sync::OnceLock,
    time::{Duration, Instant},
};

use bytes::Bytes;
use coldlog_common::error::{Context, Result};
use serde::Deserialize;
use serde_json::Value;
use url::Url;
use uuid::Uuid;

use super::{
    TableName,
    login::TokenProvider,
    remedy::checked,
    sigv4::{Signer, SigningConfig},
    storage::{Properties, StorageAccess},
};
use crate::{
    http::{Headers, Http, Reply, escape},
    settings::MirrorSettings,
};

const TRANSACTION_ENDPOINT: &str = "POST /v1/{prefix}/transactions/commit";
const CREATE_VIEW_ENDPOINT: &str = "POST /v1/{prefix}/namespaces/{namespace}/views";
/// A commit's timeout grows by one `request_timeout` for this many additional tables, because a catalog writes each
/// table's metadata in turn.
const TABLES_PER_TIMEOUT: u32 = 10;

/// An HTTP client for one REST catalog.
pub struct Client {
    url: String,
    warehouse: Option<String>,
    asks_for_credentials: bool,
    http: Http,
    tokens: TokenProvider,
    signer: Option<Signer>,
    server: OnceLock<ServerConfig>,
}

/// The catalog's configuration and capabilities, from `/v1/config`.
pub struct ServerConfig {
    properties: Properties,
    /// The base URL of the API, including the catalog's prefix.
    pub url: String,
    /// The URL-escaped separator between the levels of a namespace.
    separator: String,
    key_lifetime: Option<Duration>,
    /// Whether the catalog can commit several tables in one transaction.
    pub commits_several: bool,
    pub has_views: bool,
    pub is_nessie: bool,
}

/// Identifies a commit, so that a catalog that supports idempotency keys can recognize a retry.
#[derive(Clone, Copy)]
pub struct IdempotencyKey {
    id: Uuid,
    created_at: Instant,
}

/// The parts of a loaded table that do not need its metadata to be parsed.
#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct TableAccess {
    metadata_location: Option<String>,
    config: Option<Properties>,
    storage_credentials: Option<Vec<VendedCredentials>>,
}

#[derive(Deserialize)]
struct VendedCredentials {
    prefix: String,
    config: Properties,
}

impl IdempotencyKey {
    pub fn generate() -> Self {
        Self { id: Uuid::now_v7(), created_at: Instant::now() }
    }
}

impl Client {
    pub fn new(url: &Url, warehouse: Option<&str>, settings: &MirrorSettings) -> Result<Self> {
        let catalog = &settings.catalog;
        let has_own_credentials = settings.warehouse.as_ref().is_some_and(|store| store.credentials.is_some());
        let mut http = Http::new(catalog.ca.as_deref())?;
        http.timeout = catalog.request_timeout.unwrap_or(http.timeout);
        http.extra_headers = catalog.headers.clone();
        Ok(Self {
            url: url.as_str().trim_end_matches('/').into(),
            warehouse: warehouse.map(Into::into),
            asks_for_credentials: catalog.vended_credentials.unwrap_or(!has_own_credentials),
            tokens: TokenProvider::new(url, catalog, &http),
            signer: SigningConfig::of(url, catalog)?.map(Signer::new),
            http,
            server: OnceLock::new(),
        })
    }

    /// Returns the catalog's configuration, which is fetched on first use.
    pub fn server(&self) -> Result<&ServerConfig> {
        if let Some(server) = self.server.get() {
            return Ok(server);
        }
        let query = self.warehouse.as_ref().map(|name| format!("?warehouse={}", escape(name))).unwrap_or_default();
        let url = format!("{}/v1/config{query}", self.url);
        let config: Value = checked(self.get(&url)?).and_then(Reply::json).context(&url)?;
        let given = ["defaults", "overrides"].into_iter().filter_map(|part| config[part].as_object()).flatten();
        let properties: Properties =
            given.filter_map(|(name, value)| Some((name.clone(), value.as_str()?.to_owned()))).collect();
        let is_set = |name: &str| properties.get(name).is_some_and(|value| value == "true");
        let prefix = properties.get("prefix").filter(|prefix| !prefix.is_empty());
        // The catalog may send its prefix escaped or unescaped, so escape only the characters that cannot be in a URL
        // path.
        let is_legal = |c: char| c.is_ascii_graphic() && !"\"<>^`{|}?#".contains(c);
        let prefix: Option<String> = prefix.map(|prefix| {
            prefix.chars().map(|c| if is_legal(c) { c.to_string() } else { escape(&c.to_string()) }).collect()
        });
        let lifetime = config["idempotency-key-lifetime"].as_str().and_then(|text| text.parse::<jiff::Span>().ok());
        let lifetime = lifetime.and_then(|span| span.to_duration(jiff::SpanRelativeTo::days_are_24_hours()).ok());
        let endpoints = config["endpoints"].as_array().filter(|endpoints| !endpoints.is_empty());
        let is_listed = |endpoint: &str| endpoints.map(|endpoints| endpoints.iter().any(|listed| listed == endpoint));
        let server = ServerConfig {
            // A catalog that lists no endpoints supports the API's default ones, which include this one. Glue and S3
            // Tables list none, but lack this endpoint.
            commits_several: is_listed(TRANSACTION_ENDPOINT).unwrap_or(self.aws().is_none()),
            has_views: is_listed(CREATE_VIEW_ENDPOINT).unwrap_or(is_set("view-endpoints-supported")),
            is_nessie: is_set("nessie.is-nessie-catalog"),
            url: format!("{}/v1{}", self.url, prefix.map(|prefix| format!("/{prefix}")).unwrap_or_default()),
            separator: properties.get("namespace-separator").map_or("%1F".into(), Clone::clone),
            key_lifetime: lifetime.map(|lifetime| lifetime.unsigned_abs()),
            properties,
        };
        Ok(self.server.get_or_init(|| server))
    }

    fn aws(&self) -> Option<&SigningConfig> {
        self.signer.as_ref().map(|signer| &signer.signing).filter(|signing| signing.is_aws_catalog())
    }

    pub fn namespace_url(&self, namespace: &[String]) -> Result<String> {
        let server = self.server()?;
        let parts: Vec<String> = namespace.iter().map(|part| escape(part)).collect();
        Ok(format!("{}/namespaces/{}", server.url, parts.join(&server.separator)))
    }

    pub fn table_url(&self, name: &TableName) -> Result<String> {
        Ok(format!("{}/tables/{}", self.namespace_url(&name.namespace)?, escape(&name.table)))
    }

    fn load_without_history(&self, name: &TableName, headers: Headers) -> Result<Reply> {
        let url = format!("{}?snapshots=refs", self.table_url(name)?);
        self.authenticated(&url, headers, None, |headers| self.http.send_with_retries(&url, headers, None))
    }

    /// Returns the path of the table's current metadata file, or `None` if the table does not exist.
    pub fn metadata_file(&self, name: &TableName) -> Result<Option<String>> {
        match self.load_without_history(name, Headers::new())? {
            reply if reply.status == 404 => Ok(None),
            reply => Ok(checked(reply)?.json::<TableAccess>()?.metadata_location),
        }
    }

    /// Fetches the properties and credentials for the table's store. It loads the table, because that request renews
    /// vended credentials on every catalog.
    pub fn storage_access(&self, name: &TableName, location: &str) -> Result<StorageAccess> {
        let delegation_header =
            self.asks_for_credentials.then(|| ("x-iceberg-access-delegation", "vended-credentials".into()));
        let access: TableAccess =
            checked(self.load_without_history(name, delegation_header.into_iter().collect())?)?.json()?;
        let directory = format!("{location}/");
        let vended =
            access.storage_credentials.into_iter().flatten().filter(|vended| directory.starts_with(&vended.prefix));
        let most_specific = vended.max_by_key(|vended| vended.prefix.len()).map(|vended| vended.config);
        let mut properties = self.server()?.properties.clone();
        properties.extend([access.config, most_specific].into_iter().flatten().flatten());
        Ok(StorageAccess {
            properties,
            metadata_file: access.metadata_location,
            wants_credentials: self.asks_for_credentials,
            aws: self.aws().cloned(),
        })
    }

    /// Sends a GET request, and retries after transient failures.
    pub fn get(&self, url: &str) -> Result<Reply> {
        self.authenticated(url, Headers::new(), None, |headers| self.http.send_with_retries(url, headers, None))
    }

    /// Sends a POST request, without retrying after transient failures.
    pub fn post(&self, url: &str, body: &Value) -> Result<Reply> {
        self.commit(url, body, IdempotencyKey::generate(), 1)
    }

    /// Sends a commit, without retrying after transient failures. The timeout grows with the number of tables.
    pub fn commit(&self, url: &str, body: &Value, key: IdempotencyKey, tables: usize) -> Result<Reply> {
        let mut headers = vec![("content-type", "application/json".into())];
        if let Some(lifetime) = self.server()?.key_lifetime {
            let id = if key.created_at.elapsed() < lifetime { key.id } else { Uuid::now_v7() };
            headers.push(("idempotency-key", id.to_string()));
        }
        let extra_tables = u32::try_from(tables.saturating_sub(1)).unwrap_or(u32::MAX);
        let extra_time = (self.http.timeout / TABLES_PER_TIMEOUT).saturating_mul(extra_tables);
        let timeout = self.http.timeout.saturating_add(extra_time);
        let body = Bytes::from(body.to_string());
        self.authenticated(url, headers, Some(&body), |headers| self.http.post(url, headers, body.clone(), timeout))
    }

    /// Sends a request with a token or a signature. If the token is rejected, the request has had no effect, and is
    /// sent once more with a new token.
    fn authenticated(
        &self,
        url: &str,
        headers: Headers,
        body: Option<&[u8]>,
        send: impl Fn(&Headers) -> Result<Reply>,
    ) -> Result<Reply> {
        let attempt = || {
            let auth_headers = match &self.signer {
                Some(signer) => signer.sign(url, &headers, body)?,
                None => self.tokens.headers()?,
            };
            send(&[headers.clone(), auth_headers].concat()).context(&self.url)
        };
        let reply = attempt()?;
        match (reply.status, &self.signer) {
            (401 | 419, None) if self.tokens.invalidate_credentials() => return attempt(),
            (401 | 403, Some(signer)) => signer.invalidate_credentials(),
            _ => {}
        }
        Ok(reply)
    }
}
