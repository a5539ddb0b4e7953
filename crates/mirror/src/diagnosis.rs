//! Tests the systems that a mirror depends on, for `coldlog doctor`. It creates no catalog, namespace or table, and
//! deletes the one file that it writes.

use std::{collections::BTreeSet, path::Path, sync::Arc};

use bytes::Bytes;
use coldlog_common::{
    error::{Error, Kind, Result, bail},
    host_port::HostPort,
    runtime,
};
use coldlog_format::kafka::Topic;
use coldlog_kafka_client::KafkaClient;
use coldlog_store::{Filter, StoreFailure};
use url::Url;

use crate::{
    blocking_pool::block_on,
    cdc::checks::check_sources,
    http::{Http, HttpStatus, basic_auth},
    iceberg::{
        catalog::{
            TableName, TableVersion,
            files::{TableFiles, Warehouse},
        },
        lakehouse::Lakehouse,
        layout::FORMAT,
    },
    settings::{CatalogOptions, CatalogUrl, Config, MirrorSettings, RegistrySettings},
    source::KAFKA_CLIENT_ID,
};

/// The most configured tables, and the most listed tables, that are loaded in the search for a mirrored table.
const MAX_TABLES: usize = 50;
/// The most topics for which read access is checked.
const MAX_TOPICS: usize = 10;
const RUN_MIRROR_FIRST: &str = "run `coldlog mirror --once`, and then run `coldlog doctor` again";

/// A system that a mirror depends on.
#[derive(Clone, Copy)]
pub enum System {
    /// The Iceberg catalog.
    Catalog,
    /// The store that holds the tables' files.
    Warehouse,
    /// The schema registry.
    Registry,
    /// The Kafka brokers.
    Brokers,
    /// A Debezium connector and its database.
    Source,
}

/// One check of a system, with its outcome.
pub struct Check {
    /// The kind of system that was checked.
    pub system: System,
    /// The system's name in the report, such as `catalog URL`.
    pub subject: String,
    /// The operation that was checked, such as `write`.
    pub name: &'static str,
    /// The result of the check.
    pub outcome: Outcome,
}

/// The result of a check.
pub enum Outcome {
    /// The check ran, and gave a description of its success or an error.
    Tried(Result<String>),
    /// The check could not run.
    Skipped {
        /// The reason that the check was skipped.
        why: &'static str,
        /// Advice on how to get the check to run.
        remedy: &'static str,
    },
}

/// The checks of one subject.
struct SubjectChecks {
    system: System,
    subject: String,
    all: Vec<Check>,
}

impl SubjectChecks {
    fn of(system: System, subject: String) -> Self {
        Self { system, subject, all: Vec::new() }
    }

    fn add(&mut self, name: &'static str, outcome: Outcome) {
        self.all.push(Check { system: self.system, subject: self.subject.clone(), name, outcome });
    }

    /// Records a check's result, and returns its value if the check passed.
    fn record<T>(&mut self, name: &'static str, outcome: Result<T>, detail: impl FnOnce(&T) -> String) -> Option<T> {
        self.add(name, Outcome::Tried(outcome.as_ref().map(detail).map_err(Clone::clone)));
        outcome.ok()
    }
}

/// Checks the catalog, and access to the store that holds its tables. This call blocks.
pub fn catalog_and_warehouse(config: &Config, options: &CatalogOptions) -> Vec<Check> {
    let url = options.catalog_url(&config.mirror);
    let mut checks = SubjectChecks::of(System::Catalog, format!("catalog {url}"));
    let table = match &url {
        CatalogUrl::Sqlite(path) if !path.exists() => {
            let directory = directory_files(config, &format!("file://{}", path.display()));
            let written = directory.and_then(|files| {
                let path = files.path(&probe_name());
                files.put(&path, Bytes::new())?;
                files.invalidate_if_refused(block_on(files.store()?.delete(files.key(&path)?)))
            });
            checks.record("create", written, |()| "the mirror can create it".into());
            None
        }
        _ => {
            let opened = Lakehouse::open(config, options, Arc::default(), false);
            let checked = opened.and_then(|lakehouse| Ok((lakehouse.catalog.check()?, lakehouse)));
            let Some((_, lakehouse)) = checks.record("connect", checked, |(description, _)| description.clone()) else {
                return checks.all;
            };
            let detail = |table: &Option<(TableName, TableVersion)>| match table {
                Some((name, version)) => format!("{name}, in {}", version.metadata.location()),
                None => "no mirrored table was found".into(),
            };
            checks.record("load a table", find_mirrored_table(&lakehouse, &config.mirror), detail).flatten()
        }
    };
    let warehouse = Warehouse::new(config);
    let root = match &url {
        CatalogUrl::Sqlite(path) => {
            let named = options.warehouse.as_deref().or(config.mirror.catalog.warehouse.as_deref());
            Some(warehouse.root(named, &path.with_file_name("warehouse")))
        }
        // Only a table shows where a REST catalog keeps files, and which credentials it vends.
        CatalogUrl::Rest(_) => warehouse.configured_root().transpose().filter(|_| table.is_none()),
    };
    let mut all = checks.all;
    match (root, table) {
        (Some(root), _) => {
            let subject = root.as_ref().map_or("warehouse".into(), |root| format!("warehouse {root}"));
            all.extend(check_files(subject, root.and_then(|root| directory_files(config, &root)), None));
        }
        (None, Some((name, version))) => {
            let subject = format!("warehouse, in the directory of {name}, {}", version.metadata.location());
            all.extend(check_files(subject, Ok(version.files), version.metadata_file));
        }
        (None, None) => {
            let mut checks = SubjectChecks::of(System::Warehouse, "warehouse".into());
            let why = "not checked, since the catalog gives a location and credentials only for a table";
            checks.add("write", Outcome::Skipped { why, remedy: RUN_MIRROR_FIRST });
            all.extend(checks.all);
        }
    }
    all
}

/// Opens a directory's files. A missing local directory is replaced by its nearest existing parent, so that none is
/// created.
fn directory_files(config: &Config, url: &str) -> Result<Arc<TableFiles>> {
    let existing = url.strip_prefix("file://").and_then(|path| Path::new(path).ancestors().find(|path| path.exists()));
    // The dot keeps the path of `/` from being trimmed away.
    let url = existing.map_or(url.into(), |directory| format!("file://{}", directory.join(".").display()));
    Warehouse::new(config).files(&url, None)
}

fn probe_name() -> String {
    format!("coldlog-doctor-{:016x}", runtime::random())
}

/// Finds a table that a mirror has written. The tables that the configuration names are tried first, because the
/// catalog may not allow listing.
fn find_mirrored_table(lakehouse: &Lakehouse, settings: &MirrorSettings) -> Result<Option<(TableName, TableVersion)>> {
    let named = settings.tables.iter().flat_map(|rule| {
        let topics = rule.topics.iter().filter_map(|pattern| Topic::new(pattern.as_str()).ok());
        rule.name.clone().into_iter().chain(topics.filter(|_| rule.name.is_none()).map(|topic| TableName::of(&topic)))
    });
    let is_mirrored = |version: &TableVersion| version.metadata.properties().contains_key(FORMAT);
    for name in named.take(MAX_TABLES) {
        if let Some(version) = lakehouse.catalog.load(&name).map_err(|error| error.context(&name))?.filter(is_mirrored)
        {
            return Ok(Some((name, version)));
        }
    }
    // Test the login by loading a table that does not exist, since some catalogs serve their configuration without a
    // login. Only a 401 is a failure, because some catalogs answer 403 for a missing table.
    let absent = lakehouse.catalog.load(&TableName::parse(&probe_name().replace('-', "_"))?);
    absent.err().filter(|error| error.source_as() == Some(&HttpStatus(401))).map_or(Ok(()), Err)?;
    // The listed tables may belong to other users, so a failure to load one is ignored.
    let load = |name: TableName| lakehouse.catalog.load(&name).ok()?.filter(is_mirrored).map(|version| (name, version));
    Ok(lakehouse.catalog.some_tables(MAX_TABLES).unwrap_or_default().into_iter().find_map(load))
}

fn check_files(subject: String, files: Result<Arc<TableFiles>>, metadata_file: Option<String>) -> Vec<Check> {
    let mut checks = SubjectChecks::of(System::Warehouse, subject);
    let opened = files.and_then(|files| Ok((files.store()?, files)));
    let Some((store, files)) = checks.record("open", opened, |_| "the settings are complete".into()) else {
        return checks.all;
    };
    if files.is_in_table_bucket() {
        if let Some(path) = metadata_file {
            checks.record("read", files.read(&path), |_| path.clone());
        }
        let why = "not checked, since S3 Tables would not let the file be deleted";
        checks.add("write", Outcome::Skipped { why, remedy: "run `coldlog mirror --once` to see that it can write" });
        return checks.all;
    }
    let key = probe_name();
    let is_missing = |error: Error| error.source_as() == Some(&StoreFailure::RootMissing);
    // HDFS writes nothing under a root that does not exist.
    if files.path("").starts_with("hdfs:")
        && block_on(store.list("", Filter::StartingWith(&key))).is_err_and(is_missing)
    {
        checks.add(
            "write",
            Outcome::Skipped { why: "not checked, since the directory does not exist yet", remedy: RUN_MIRROR_FIRST },
        );
        return checks.all;
    }
    let body = Bytes::from(key.clone());
    if checks.record("write", block_on(store.put(&key, body.clone())), |()| key.clone()).is_none() {
        return checks.all;
    }
    let read = block_on(store.read(&key)).and_then(|read| {
        if read != body {
            bail!(DataLoss, "the bytes that were read differ from those that were written");
        }
        Ok(())
    });
    checks.record("read", read, |()| "the contents match".into());
    let listed = block_on(store.list("", Filter::StartingWith(&key))).and_then(|names| {
        if names.is_empty() {
            return Err(Error::new(Kind::Refused, "an object that was just written is not in the listing")
                .with_source(StoreFailure::StaleListing));
        }
        Ok(())
    });
    checks.record("list", listed, |()| "the file is listed".into());
    checks.record("delete", block_on(store.delete(&key)), |()| "the file is deleted".into());
    checks.all
}

/// Checks that the schema registry lists its subjects. This call blocks.
pub fn registry(url: &Url, settings: &RegistrySettings) -> Vec<Check> {
    let url = url.as_str().trim_end_matches('/');
    let headers = basic_auth(settings.login.as_ref());
    let reply = Http::new(settings.ca.as_deref())
        .and_then(|http| http.send_with_retries(&format!("{url}/subjects"), &headers, None));
    let subjects = reply.and_then(|reply| reply.json::<Vec<String>>());
    let mut checks = SubjectChecks::of(System::Registry, format!("registry {url}"));
    checks.record("list subjects", subjects, |subjects| format!("{} found", subjects.len()));
    checks.all
}

/// Checks that every broker is reachable and that the configured topics can be read. This call blocks.
pub fn brokers(bootstrap: &[HostPort], settings: &MirrorSettings) -> Vec<Check> {
    let addresses: Vec<String> = bootstrap.iter().map(ToString::to_string).collect();
    let mut checks = SubjectChecks::of(System::Brokers, format!("brokers {}", addresses.join(",")));
    let listed = KafkaClient::new(&settings.brokers, bootstrap, KAFKA_CLIENT_ID)
        .and_then(|brokers| Ok((block_on(brokers.topic_names())?, brokers)));
    let Some((topics, brokers)) = checks.record("list topics", listed, |(topics, _)| format!("{} found", topics.len()))
    else {
        return checks.all;
    };
    checks.record("each broker", block_on(brokers.connect_to_each_broker()), |count| format!("{count} reached"));
    let patterns: Vec<_> = settings.tables.iter().flat_map(|rule| &rule.topics).collect();
    // Named topics are checked even if they are not listed. The listing omits topics that this user may not describe.
    let named = patterns.iter().filter_map(|pattern| Topic::new(pattern.as_str()).ok());
    let matched = topics.into_iter().filter(|topic| patterns.iter().any(|pattern| pattern.matches(topic.as_str())));
    for topic in named.chain(matched).collect::<BTreeSet<_>>().into_iter().take(MAX_TOPICS) {
        let fetched = block_on(brokers.check_read_access(&topic)).map_err(|error| error.context(&topic));
        checks.record("fetch", fetched, |exists| match exists {
            true => topic.to_string(),
            false => format!("{topic} is not on the brokers, so only its archive is mirrored"),
        });
    }
    checks.all
}

/// Checks each Debezium source's database and connector. This call blocks.
pub fn sources(settings: &MirrorSettings) -> Vec<Check> {
    let source_checks = |(prefix, problems): (String, Vec<Error>)| {
        let mut checks = SubjectChecks::of(System::Source, format!("source {prefix}"));
        if problems.is_empty() {
            checks.add("check", Outcome::Tried(Ok("the database and the connector can be mirrored".into())));
        }
        problems.into_iter().for_each(|problem| checks.add("check", Outcome::Tried(Err(problem))));
        checks.all
    };
    check_sources(settings).into_iter().flat_map(source_checks).collect()
}
