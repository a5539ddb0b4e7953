//! A catalog behind Iceberg's REST API.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
    time::Duration,
};

use bytes::Bytes;
use iceberg::spec::TableMetadata;
use serde::Deserialize;
use serde_json::{Value, json};
use uuid::Uuid;

use super::{Catalog, Commit, NewTable, Refs, TableName, Version, View, login::Tokens, views};
use crate::{
    error::{About, Kind, Result},
    mirror::{
        http::{Headers, Http, Reply, escape},
        settings::Settings,
        table::{Properties, Vendor, Warehouse},
    },
};

const COMMIT_SEVERAL: &str = "POST /v1/{prefix}/transactions/commit";
const CREATE_VIEW: &str = "POST /v1/{prefix}/namespaces/{namespace}/views";

pub struct Rest {
    client: Arc<Client>,
    warehouse: Warehouse,
}

struct Client {
    url: String,
    warehouse: Option<String>,
    asks_for_credentials: bool,
    http: Http,
    tokens: Tokens,
    server: OnceLock<Server>,
}

/// What `/v1/config` says.
struct Server {
    properties: Properties,
    /// With the prefix.
    url: String,
    /// Escaped.
    separator: String,
    key_lifetime: Option<Duration>,
    commits_several: bool,
    has_views: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Loaded<M> {
    metadata: M,
    metadata_location: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Access {
    config: Option<Properties>,
    storage_credentials: Option<Vec<Vended>>,
}

#[derive(Deserialize)]
struct Vended {
    prefix: String,
    config: Properties,
}

impl Rest {
    pub fn new(url: String, named: Option<&str>, settings: &Settings, warehouse: Warehouse) -> Result<Self> {
        let has_own_credentials = settings.warehouse.as_ref().is_some_and(|store| store.credentials.is_some());
        let client = Client {
            warehouse: named.map(Into::into),
            asks_for_credentials: settings.catalog.vended_credentials.unwrap_or(!has_own_credentials),
            http: Http::new(settings.catalog.ca.as_deref())?,
            tokens: Tokens::new(&url, &settings.catalog),
            server: OnceLock::new(),
            url,
        };
        Ok(Self { client: Arc::new(client), warehouse })
    }

    fn version(&self, name: &TableName, reply: Reply) -> Result<Version> {
        let (body, unreadable) = (reply.checked()?.body, |error| {
            Kind::Unavailable.because(format!("cannot read the table's metadata: {error}"))
        });
        let Loaded::<TableMetadata> { metadata, metadata_location } =
            serde_json::from_slice(&body).map_err(unreadable)?;
        let refs = serde_json::from_slice::<Loaded<Refs>>(&body).map_err(unreadable)?.metadata.refs.unwrap_or_default();
        let (client, table, location) = (self.client.clone(), name.clone(), metadata.location().to_owned());
        let vendor: Vendor = Box::new(move || client.access(&table, &location));
        let files = self.warehouse.files(metadata.location(), Some((name, vendor)))?;
        Ok(Version {
            metadata: Arc::new(metadata),
            refs,
            metadata_file: metadata_location,
            metadata_bytes: body.len(),
            files,
        })
    }
}

impl Catalog for Rest {
    fn load(&self, name: &TableName) -> Result<Option<Version>> {
        match self.client.get(&self.client.table_url(name)?, Headers::new())? {
            reply if reply.status == 404 => Ok(None),
            reply => self.version(name, reply).map(Some),
        }
    }

    fn create(&self, name: &TableName, NewTable { schema, spec, properties }: &NewTable) -> Result<()> {
        let (client, mut properties) = (&self.client, properties.clone());
        let create = |url: &str, body: Value| match client.post(url, body, Uuid::now_v7(), Duration::ZERO)? {
            reply if reply.status == 409 => Ok(()),
            reply => reply.checked().map(drop),
        };
        for depth in 1..=name.namespace.len() {
            let namespace = &name.namespace[..depth];
            if client.get(&client.namespace_url(namespace)?, Headers::new())?.status == 404 {
                create(
                    &format!("{}/namespaces", client.server()?.url),
                    json!({ "namespace": namespace, "properties": {} }),
                )?;
            }
        }
        properties.insert("format-version".into(), "2".into());
        let table = json!({ "name": name.table, "schema": schema, "partition-spec": spec, "properties": properties });
        create(&format!("{}/tables", client.namespace_url(&name.namespace)?), table)
    }

    fn commit(&self, commits: &[Commit]) -> Result<Vec<Version>> {
        let body = |Commit { name, proposal, .. }: &Commit| {
            json!({
                "identifier": { "namespace": name.namespace, "name": name.table },
                "requirements": proposal.requirements,
                "updates": proposal.updates,
            })
        };
        let Some(first) = commits.first() else { return Ok(Vec::new()) };
        let post = |url: &str, body| self.client.post(url, body, first.proposal.key, first.proposal.made.elapsed());
        if commits.len() == 1 {
            return Ok(vec![self.version(first.name, post(&self.client.table_url(first.name)?, body(first))?)?]);
        }
        let url = format!("{}/transactions/commit", self.client.server()?.url);
        post(&url, json!({ "table-changes": commits.iter().map(body).collect::<Vec<_>>() }))?.checked()?;
        let reread = |commit: &Commit| self.load(commit.name)?.ok_or_else(|| Kind::NotFound.because("a table is gone"));
        commits.iter().map(reread).collect::<Result<_>>().map_err(|error| error.recast(Kind::Unavailable))
    }

    fn commits_several(&self) -> Result<bool> {
        Ok(self.client.server()?.commits_several)
    }

    fn put_view(&self, name: &TableName, view: &View) -> Result<()> {
        let client = &self.client;
        if !client.server()?.has_views {
            return Ok(());
        }
        let all = format!("{}/views", client.namespace_url(&name.namespace)?);
        let own = format!("{all}/{}", escape(&name.table));
        let (url, body) = match client.get(&own, Headers::new())? {
            reply if reply.status == 404 => (all, Some(views::creation(name, view))),
            reply => (own, views::replacement(name, view, &reply.json::<Value>()?["metadata"])?),
        };
        body.map_or(Ok(()), |body| client.post(&url, body, Uuid::now_v7(), Duration::ZERO)?.checked().map(drop))
    }
}

impl Client {
    fn server(&self) -> Result<&Server> {
        if let Some(server) = self.server.get() {
            return Ok(server);
        }
        let query = self.warehouse.as_ref().map(|name| format!("?warehouse={}", escape(name))).unwrap_or_default();
        let url = format!("{}/v1/config{query}", self.url);
        let config: Value = self.get(&url, Headers::new())?.json().about(&url)?;
        let given = ["defaults", "overrides"].into_iter().filter_map(|part| config[part].as_object()).flatten();
        let properties: BTreeMap<_, _> =
            given.filter_map(|(name, value)| Some((name.clone(), value.as_str()?.to_owned()))).collect();
        let prefix = properties.get("prefix").filter(|prefix| !prefix.is_empty());
        // A prefix may come escaped or not.
        let is_legal = |c: char| c.is_ascii_graphic() && !"\"<>^`{|}?#".contains(c);
        let prefix: Option<String> = prefix.map(|prefix| {
            prefix.chars().map(|c| if is_legal(c) { c.to_string() } else { escape(&c.to_string()) }).collect()
        });
        let lifetime = config["idempotency-key-lifetime"].as_str().and_then(|text| text.parse::<jiff::Span>().ok());
        let lifetime = lifetime.and_then(|span| span.to_duration(jiff::SpanRelativeTo::days_are_24_hours()).ok());
        let endpoints = config["endpoints"].as_array().filter(|endpoints| !endpoints.is_empty());
        let lists = |endpoint: &str| endpoints.map(|endpoints| endpoints.iter().any(|listed| listed == endpoint));
        let server = Server {
            // With no list, the API's own defaults hold.
            commits_several: lists(COMMIT_SEVERAL).unwrap_or(true),
            has_views: lists(CREATE_VIEW)
                .unwrap_or_else(|| properties.get("view-endpoints-supported").is_some_and(|set| set == "true")),
            url: format!("{}/v1{}", self.url, prefix.map(|prefix| format!("/{prefix}")).unwrap_or_default()),
            separator: properties.get("namespace-separator").map_or("%1F".into(), Clone::clone),
            key_lifetime: lifetime.map(|lifetime| lifetime.unsigned_abs()),
            properties,
        };
        Ok(self.server.get_or_init(|| server))
    }

    fn namespace_url(&self, namespace: &[String]) -> Result<String> {
        let (server, parts) = (self.server()?, namespace.iter().map(|part| escape(part)).collect::<Vec<_>>());
        Ok(format!("{}/namespaces/{}", server.url, parts.join(&server.separator)))
    }

    fn table_url(&self, name: &TableName) -> Result<String> {
        Ok(format!("{}/tables/{}", self.namespace_url(&name.namespace)?, escape(&name.table)))
    }

    /// Loading the table renews its credentials on every catalog that vends them.
    fn access(&self, name: &TableName, location: &str) -> Result<Properties> {
        let wish = self.asks_for_credentials.then(|| ("x-iceberg-access-delegation", "vended-credentials".into()));
        let access: Access =
            self.get(&format!("{}?snapshots=refs", self.table_url(name)?), wish.into_iter().collect())?.json()?;
        let folder = format!("{location}/");
        let vended =
            access.storage_credentials.into_iter().flatten().filter(|vended| folder.starts_with(&vended.prefix));
        let nearest = vended.max_by_key(|vended| vended.prefix.len()).map(|vended| vended.config);
        let given = self
            .server()?
            .properties
            .clone()
            .into_iter()
            .chain([access.config, nearest].into_iter().flatten().flatten());
        let is_secret = |name: &str| ["key", "token"].iter().any(|word| name.contains(word));
        Ok(given.filter(|(name, _)| self.asks_for_credentials || !is_secret(name)).collect())
    }

    fn get(&self, url: &str, headers: Headers) -> Result<Reply> {
        self.signed(headers, |headers| self.http.ask(url, headers, None))
    }

    fn post(&self, url: &str, body: Value, key: Uuid, age: Duration) -> Result<Reply> {
        let (mut headers, body) = (vec![("content-type", "application/json".into())], Bytes::from(body.to_string()));
        if let Some(lifetime) = self.server()?.key_lifetime {
            headers.push(("idempotency-key", if age < lifetime { key } else { Uuid::now_v7() }.to_string()));
        }
        self.signed(headers, |headers| self.http.post(url, headers, body.clone()))
    }

    /// A request whose token was refused has done nothing, so it goes again with a new one.
    fn signed(&self, headers: Headers, send: impl Fn(&Headers) -> Result<Reply>) -> Result<Reply> {
        let attempt = || {
            let token =
                self.tokens.current(&self.http)?.map(|token| ("authorization", format!("Bearer {}", token.text())));
            send(&headers.iter().cloned().chain(token).collect()).about(&self.url)
        };
        match attempt()? {
            reply if matches!(reply.status, 401 | 419) && self.tokens.note_refusal() => attempt(),
            reply => Ok(reply),
        }
    }
}
