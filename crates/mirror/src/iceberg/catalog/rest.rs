//! A catalog behind Iceberg's REST API.

use std::sync::Arc;

use coldlog_common::error::{Context, Error, Kind, Result, bail};
use iceberg::spec::TableMetadata;
use serde::Deserialize;
use serde_json::{Value, json};
use url::Url;

use super::{
    Catalog, Commit, NewTable, Refs, TableName, TableVersion, View,
    client::Client,
    files::{CredentialVendor, Warehouse},
    new_directory_name, parallel,
    remedy::checked,
    version_hint, views,
};
use crate::{
    http::{Reply, escape},
    settings::MirrorSettings,
};

/// A catalog that is accessed through Iceberg's REST API.
pub struct Rest {
    client: Arc<Client>,
    warehouse: Warehouse,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct LoadTableResponse<M> {
    metadata: M,
    metadata_location: Option<String>,
}

#[derive(Deserialize)]
struct ListNamespacesResponse {
    namespaces: Vec<Vec<String>>,
}

#[derive(Deserialize)]
struct ListTablesResponse {
    identifiers: Vec<Identifier>,
}

#[derive(Deserialize)]
struct Identifier {
    name: String,
}

impl Rest {
    pub fn new(url: &Url, named: Option<&str>, settings: &MirrorSettings, warehouse: Warehouse) -> Result<Self> {
        Ok(Self { client: Arc::new(Client::new(url, named, settings)?), warehouse })
    }

    fn version(&self, name: &TableName, reply: Reply) -> Result<TableVersion> {
        let body = checked(reply)?.body;
        let unreadable = |error| Error::new(Kind::Unavailable, format!("cannot read the table's metadata: {error}"));
        let LoadTableResponse::<TableMetadata> { metadata, metadata_location } =
            serde_json::from_slice(&body).map_err(unreadable)?;
        let refs = serde_json::from_slice::<LoadTableResponse<Refs>>(&body)
            .map_err(unreadable)?
            .metadata
            .refs
            .unwrap_or_default();
        let client = self.client.clone();
        let table = name.clone();
        let location = metadata.location().to_owned();
        let vendor: CredentialVendor = Box::new(move || client.storage_access(&table, &location));
        let files = self.warehouse.files(metadata.location(), Some((name, vendor)))?;
        Ok(TableVersion {
            metadata: Arc::new(metadata),
            refs,
            metadata_file: metadata_location,
            metadata_bytes: body.len(),
            files,
        })
    }

    fn create_namespace_if_absent(&self, namespace: &[String]) -> Result<()> {
        let client = &self.client;
        match client.get(&client.namespace_url(namespace)?) {
            Ok(reply) if reply.status != 404 => return Ok(()),
            // Glue has answered 500 for a namespace that does not exist.
            Err(error) if error.kind != Kind::Unavailable => return Err(error),
            _ => {}
        }
        let url = format!("{}/namespaces", client.server()?.url);
        match client.post(&url, &json!({ "namespace": namespace, "properties": {} }))? {
            reply if reply.status == 409 => Ok(()),
            reply => checked(reply).map(drop).context(format_args!("namespace {}", namespace.join("."))),
        }
    }

    /// Chooses a new table's location, for a catalog such as Glue that does not choose one.
    fn new_location(&self, name: &TableName) -> Result<String> {
        if let Some(root) = self.warehouse.configured_root()? {
            return Ok(format!("{root}/{}/{}", name.namespace.join("."), new_directory_name(name)));
        }
        let namespace: Value = checked(self.client.get(&self.client.namespace_url(&name.namespace)?)?)?.json()?;
        match namespace["properties"]["location"].as_str().filter(|directory| !directory.is_empty()) {
            Some(directory) => Ok(format!("{}/{}", directory.trim_end_matches('/'), new_directory_name(name))),
            None => bail!(
                Config,
                "the catalog does not choose a table's location; set url in [warehouse], or give the namespace a location"
            ),
        }
    }

    /// Commits several tables in one transaction, and then reloads them because the reply does not include them.
    fn commit_several(&self, first: &Commit, commits: &[Commit]) -> Result<Vec<TableVersion>> {
        let url = format!("{}/transactions/commit", self.client.server()?.url);
        let body = json!({ "table-changes": commits.iter().map(commit_body).collect::<Vec<_>>() });
        checked(self.client.commit(&url, &body, first.proposal.key, commits.len())?)?;
        let reload = |commit: &Commit| match self.load(commit.name)? {
            None => bail!(NotFound, "{} no longer exists", commit.name),
            // Glue answers 200 even to an endpoint that it does not implement.
            Some(version) if version.metadata == commit.base.metadata => bail!(
                Unavailable,
                "the catalog accepted a commit of several tables, but {} has not changed; if the catalog does not \
                 support such commits, pass --per-table",
                commit.name
            ),
            Some(version) => Ok(version),
        };
        let versions = parallel::map(commits, reload).into_iter().collect::<Result<_>>();
        versions.map_err(|error| error.with_kind(Kind::Unavailable))
    }
}

fn commit_body(Commit { name, proposal, .. }: &Commit) -> Value {
    json!({
        "identifier": { "namespace": name.namespace, "name": name.table },
        "requirements": proposal.requirements,
        "updates": proposal.updates,
    })
}

/// Returns true if the catalog refused to create a table because the request had no location.
fn asks_for_location(reply: &Reply) -> bool {
    let message = reply.failure().filter(|_| reply.status == 400).map(|error| error.to_string().to_lowercase());
    let is_missing = |message: &str| ["null", "missing", "required"].iter().any(|word| message.contains(word));
    message.is_some_and(|message| message.contains("location") && is_missing(&message))
}

impl Catalog for Rest {
    fn load(&self, name: &TableName) -> Result<Option<TableVersion>> {
        match self.client.get(&self.client.table_url(name)?)? {
            reply if reply.status == 404 => Ok(None),
            reply => self.version(name, reply).map(Some),
        }
    }

    fn metadata_file(&self, name: &TableName) -> Result<Option<String>> {
        self.client.metadata_file(name)
    }

    fn create(&self, name: &TableName, NewTable { schema, spec, properties }: &NewTable) -> Result<()> {
        for depth in 1..=name.namespace.len() {
            self.create_namespace_if_absent(&name.namespace[..depth])?;
        }
        let mut table = json!({
            "name": name.table,
            "schema": schema,
            "partition-spec": spec,
            "properties": properties,
            // S3 Tables requires this field.
            "stage-create": false,
        });
        table["properties"]["format-version"] = "2".into();
        let url = format!("{}/tables", self.client.namespace_url(&name.namespace)?);
        let mut reply = self.client.post(&url, &table)?;
        if asks_for_location(&reply) {
            table["location"] = self.new_location(name)?.into();
            reply = self.client.post(&url, &table)?;
        }
        match checked(reply) {
            // A 409 does not prove that the table exists: a view may have the name, or a property may be refused.
            Err(error) if error.kind == Kind::Conflict => {
                self.load(name)?.map(drop).ok_or(error.with_kind(Kind::Refused))
            }
            created => created.map(drop),
        }
    }

    fn commit(&self, commits: &[Commit]) -> Result<Vec<TableVersion>> {
        let versions = match commits {
            [] => Vec::new(),
            [only] => {
                let url = self.client.table_url(only.name)?;
                vec![self.version(only.name, self.client.commit(&url, &commit_body(only), only.proposal.key, 1)?)?]
            }
            [first, ..] => self.commit_several(first, commits)?,
        };
        version_hint::write_after_commit(self, commits, &versions);
        Ok(versions)
    }

    fn supports_multi_table_commits(&self) -> Result<bool> {
        let server = self.client.server()?;
        if server.is_nessie {
            bail!(
                Config,
                "Nessie shows only a table's current snapshot, so the snapshots in the meta log could not be read; \
                 pass --per-table to commit each table separately"
            );
        }
        Ok(server.commits_several)
    }

    fn put_view(&self, name: &TableName, view: &View) -> Result<()> {
        let client = &self.client;
        if !client.server()?.has_views {
            return Ok(());
        }
        let views_url = format!("{}/views", client.namespace_url(&name.namespace)?);
        let view_url = format!("{views_url}/{}", escape(&name.table));
        let (url, body) = match client.get(&view_url)? {
            reply if reply.status == 404 => (views_url, Some(views::creation(name, view))),
            reply => (view_url, views::replacement(name, view, &reply.json::<Value>()?["metadata"])?),
        };
        body.map_or(Ok(()), |body| checked(client.post(&url, &body)?).map(drop))
    }

    fn check(&self) -> Result<String> {
        let server = self.client.server()?;
        Ok(match server.commits_several && !server.is_nessie {
            true => "the catalog can commit several tables at once".into(),
            false => "Debezium's tables need --per-table here".into(),
        })
    }

    fn some_tables(&self, limit: usize) -> Result<Vec<TableName>> {
        let client = &self.client;
        let ListNamespacesResponse { namespaces } =
            client.get(&format!("{}/namespaces", client.server()?.url))?.json()?;
        let tables_in = |namespace: Vec<String>| {
            let url = format!("{}/tables", client.namespace_url(&namespace).ok()?);
            let ListTablesResponse { identifiers } = client.get(&url).and_then(Reply::json).ok()?;
            Some(
                identifiers.into_iter().map(move |table| TableName { namespace: namespace.clone(), table: table.name }),
            )
        };
        let namespaces = namespaces.into_iter().filter(|namespace| !namespace.is_empty()).take(limit);
        Ok(namespaces.filter_map(tables_in).flatten().take(limit).collect())
    }
}
