//! `coldlog mirror`, `coldlog view` and `coldlog orphans`.

use std::{path::Path, sync::Arc, time::Duration};

use clap::Args;
use coldlog_common::{
    error::{Result, bail},
    host_port::HostPort,
    runtime::{blocking, spawn_essential},
    units,
};
use coldlog_core::{cluster::sidecar_name, gauges::Gauges, node::Node, policy::Pattern};
use coldlog_mirror::{
    CauseCount, Lakehouse, StatusRegistry, TableName,
    settings::{CatalogOptions, CatalogUrl, Dialect, Format, MirrorOptions, OnError, Share},
};
use coldlog_store::parse_endpoint;
use serde_json::json;
use url::Url;

use super::{Common, Verdict, data_dir::default_name, open_existing, output, reload, signals::ServerSignals};
use crate::{config::ConfigFile, format, http};

/// It reads each block once, so the cache only holds what is read ahead.
const MOST_CACHE_BYTES: u64 = 64 << 20;
const LEAST_GRACE: Duration = Duration::from_secs(24 * 3600);

#[derive(Args)]
pub(super) struct CatalogFlags {
    /// sqlite:///PATH, or a REST catalog's http[s]:// URL [default: catalog.db in the data dir]
    #[arg(long, value_name = "URL", value_parser = |text: &str| CatalogUrl::parse(text, Path::new("")))]
    catalog: Option<CatalogUrl>,
    /// Where new tables go, or a REST catalog's name for its warehouse [default: beside the SQLite file]
    #[arg(long, value_name = "URL")]
    warehouse: Option<String>,
}

/// The flags that say which tables are meant, and how their records are read.
#[derive(Args)]
pub struct TableFlags {
    /// Names or globs [default: the topics of each [[tables]] in the configuration]
    #[arg(value_name = "TOPIC", value_parser = Pattern::new)]
    topics: Vec<Pattern>,
    #[command(flatten)]
    catalog: CatalogFlags,
    /// Of records' values: raw, json, avro, protobuf or debezium [default: raw]
    #[arg(long, value_parser = Format::parse)]
    format: Option<Format>,
    /// The schema registry, for avro, protobuf, and Debezium's Avro
    #[arg(long, value_name = "URL", value_parser = parse_endpoint)]
    registry: Option<Url>,
    /// Read from these brokers what the archive does not have
    #[arg(long, value_name = "HOST:PORT,…", value_delimiter = ',')]
    brokers: Vec<HostPort>,
    /// Write an encrypted topic's records to Parquet files that are not encrypted
    #[arg(long)]
    allow_plaintext: bool,
    /// Treat a record as bad if the registry lacks its schema or the schema does not compile, instead of halting
    #[arg(long)]
    skip_bad_schemas: bool,
}

#[derive(Args)]
pub struct Mirror {
    #[command(flatten)]
    tables: TableFlags,
    /// Mirror what is there now, and exit; with 1 if a table is incomplete or a record was bad
    #[arg(long)]
    pub once: bool,
    /// Between commits, when it is not behind [default: 5s with brokers, and otherwise 30s]
    #[arg(long, value_name = "TIME", value_parser = units::timeout)]
    interval: Option<Duration>,
    /// For debezium: between updates of the current-state tables [default: 1m]
    #[arg(long, value_name = "TIME", value_parser = units::timeout)]
    apply_interval: Option<Duration>,
    /// For debezium: let each table advance by itself, where transactions cannot be followed
    #[arg(long)]
    per_table: bool,
    /// For debezium: do not check the database and the connector, and so accept tables that may be wrong
    #[arg(long)]
    unchecked_source: bool,
    /// `table` puts a bad record in the errors table; `stop` halts its partition there [default: table]
    #[arg(long, value_name = "ACTION", value_parser = OnError::parse)]
    on_error: Option<OnError>,
    /// Take the Kth of N shares of each topic's partitions
    #[arg(long, value_name = "K/N", default_value = "1/1", value_parser = Share::parse)]
    share: Share,
    /// Record a gap in the archive and go on, where it would otherwise wait for a repair
    #[arg(long)]
    skip_gaps: bool,
    /// After an unclean leader election, keep the rows of the lost records and add their replacements
    #[arg(long)]
    accept_divergence: bool,
    /// In `status` [default: the host's name and a digest]
    #[arg(long, value_parser = sidecar_name)]
    name: Option<String>,
    /// Serve /metrics, /healthz and /readyz here, with no TLS or credentials
    #[arg(long, value_name = "HOST:PORT")]
    http: Option<String>,
}

#[derive(Args)]
pub struct View {
    /// A current-state table, such as bank.accounts
    #[arg(value_parser = TableName::parse)]
    table: TableName,
    #[command(flatten)]
    catalog: CatalogFlags,
    /// spark or duckdb
    #[arg(long, default_value = "spark", value_parser = Dialect::parse)]
    dialect: Dialect,
}

#[derive(Args)]
pub struct Orphans {
    /// Such as kafka.orders
    #[arg(value_parser = TableName::parse)]
    table: TableName,
    #[command(flatten)]
    catalog: CatalogFlags,
    /// Leave files that are younger than this
    #[arg(long, value_name = "TIME", default_value = "24h", value_parser = units::duration)]
    grace: Duration,
    /// Delete them
    #[arg(long)]
    apply: bool,
}

impl CatalogFlags {
    /// Combines the flags with the data directory, which holds the default catalog.
    pub(super) fn options(self, data_dir: &Path) -> CatalogOptions {
        CatalogOptions { catalog: self.catalog, warehouse: self.warehouse, data_dir: data_dir.into() }
    }

    /// Returns the options, and warns if they fall back to the default catalog.
    fn options_with_warning(self, common: &Common, config: &ConfigFile) -> CatalogOptions {
        let options = self.options(&common.data_dir);
        if options.catalog.is_none() && config.mirror.catalog.url.is_none() {
            output::note(format_args!(
                "warning: with no --catalog, the catalog is {}, in the data dir; this is for trying things out",
                options.catalog_url(&config.mirror)
            ));
        }
        options
    }

    pub(super) async fn with_lakehouse<T: Send + 'static>(
        self,
        common: &Common,
        config: &ConfigFile,
        work: impl FnOnce(&Arc<Lakehouse>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let options = self.options_with_warning(common, config);
        let config = config.mirror_config();
        blocking(move || work(&Lakehouse::open(&config, &options, Arc::default(), false)?)).await
    }
}

impl TableFlags {
    /// The options of a single run over all partitions.
    pub(super) fn options(self, common: &Common, config: &ConfigFile) -> Result<MirrorOptions> {
        if self.topics.is_empty() && config.mirror.tables.is_empty() {
            bail!(Config, "name a topic, or give the configuration file some [[tables]]");
        }
        Ok(MirrorOptions {
            name: String::new(),
            topics: self.topics,
            catalog: self.catalog.options_with_warning(common, config),
            format: self.format,
            registry: self.registry,
            brokers: self.brokers,
            once: true,
            interval: None,
            on_error: None,
            share: Share::WHOLE,
            allows_plaintext: self.allow_plaintext,
            skip_gaps: false,
            skips_bad_schemas: self.skip_bad_schemas,
            accepts_divergence: false,
            unchecked_source: false,
            apply_interval: None,
            per_table: false,
        })
    }
}

pub(super) async fn open_node(config: &coldlog_core::config::Config) -> Result<Arc<Node>> {
    let mut frugal = config.clone();
    frugal.cache.memory = config.cache.memory.min(MOST_CACHE_BYTES);
    let node = Arc::new(open_existing(&frugal).await?);
    node.reconfigure(config.clone(), false).await?;
    node.control.refresh().await?;
    Ok(node)
}

impl Mirror {
    pub async fn run(self, common: &Common, config: &ConfigFile) -> Result<Verdict> {
        let ServerSignals { shutdown, hangup } = ServerSignals::install()?;
        let stopping = shutdown.into_token();
        let http = self.http.clone();
        let options = self.options(common, config)?;
        let node = open_node(&config.node).await?;
        let (reloaded, mirror_config) = tokio::sync::watch::channel(config.mirror_config());
        let status = Arc::new(StatusRegistry::default());
        let mirror =
            coldlog_mirror::Mirror::open(node.clone(), mirror_config, options.clone(), status.clone(), &stopping)
                .await?;
        let mut bound = None;
        if let Some(address) = &http {
            let node = node.clone();
            let status = status.clone();
            let name = options.name.clone();
            bound = Some(
                http::serve(
                    address,
                    http::probes(move || status.add_metrics(Gauges::of_node(&node, &name)), stopping.clone()),
                )
                .await?,
            );
        }
        let catalog = options.catalog.catalog_url(&config.mirror).to_string();
        if options.once {
            let failures = mirror.once().await?;
            let tables = status.totals();
            output::show(common.json, &json!({ "catalog": catalog, "tables": tables }), |_| {
                describe(&tables, &catalog)
            })?;
            failures.iter().for_each(output::complain);
            tables.iter().for_each(|totals| explain_bad_records(&totals.table, &totals.bad_record_causes));
            return match failures.into_iter().find(|error| error.kind == coldlog_common::error::Kind::Config) {
                Some(_) => bail!(Config, "a table's settings keep it from being mirrored"),
                None if tables.iter().all(|table| table.complete && table.bad_records == 0) => Ok(Verdict::Clean),
                None => Ok(Verdict::Findings),
            };
        }
        let started = json!({ "name": options.name, "catalog": catalog, "http": bound });
        output::show(common.json, &started, |_| {
            format!("Mirroring {} into {catalog}", node.archive.stores.default_store())
        })?;
        if let Some(path) = &common.config {
            spawn_essential(
                "configuration reload",
                reload::follow(node, path.clone(), config.clone(), false, false, hangup, move |file| {
                    drop(reloaded.send_replace(file.mirror_config()))
                }),
            );
        }
        mirror.follow(&stopping).await;
        Ok(Verdict::Clean)
    }

    fn options(self, common: &Common, config: &ConfigFile) -> Result<MirrorOptions> {
        let tables = self.tables.options(common, config)?;
        let role = format!("{:?} {:?}", tables.topics.iter().map(Pattern::as_str).collect::<Vec<_>>(), self.share);
        Ok(MirrorOptions {
            name: self.name.map_or_else(|| default_name(&common.data_dir, &role), Ok)?,
            once: self.once,
            interval: self.interval,
            on_error: self.on_error,
            share: self.share,
            skip_gaps: self.skip_gaps,
            accepts_divergence: self.accept_divergence,
            unchecked_source: self.unchecked_source,
            apply_interval: self.apply_interval,
            per_table: self.per_table,
            ..tables
        })
    }
}

fn describe(tables: &[coldlog_mirror::TableTotals], catalog: &str) -> String {
    let row = |totals: &coldlog_mirror::TableTotals| {
        let counts =
            [totals.rows, totals.rescued_rows, totals.bad_records, totals.filtered_rows, totals.skipped_offsets];
        let [rows, rescued, bad, filtered, skipped] = counts.map(|count| count.to_string());
        [totals.table.clone(), rows, rescued, bad, filtered, skipped]
    };
    let columns = ["TABLE", ">NEW ROWS", ">WITH RESCUED VALUES", ">BAD RECORDS", ">FILTERED", ">SKIPPED OFFSETS"];
    format!("{}\n\nThe catalog is {catalog}", output::table(columns, tables.iter().map(row)))
}

pub(super) fn explain_bad_records(table: &str, causes: &[CauseCount]) {
    if !causes.is_empty() {
        let causes: String = causes.iter().map(|count| format!("\n{:>9}  {}", count.records, count.cause)).collect();
        output::note(format_args!(
            "{table}: some records could not be mirrored; see {table}_errors, and run `coldlog retry` once their causes \
             are fixed. Their commonest causes:{causes}"
        ));
    }
}

impl View {
    pub async fn run(self, common: &Common, config: &ConfigFile) -> Result<Verdict> {
        let Self { table, catalog, dialect } = self;
        let sql = catalog
            .with_lakehouse(common, config, move |lakehouse| coldlog_mirror::live_view(lakehouse, &table, dialect))
            .await?;
        output::show(common.json, &json!({ "sql": sql }), |_| sql.clone())?;
        Ok(Verdict::Clean)
    }
}

impl Orphans {
    pub async fn run(self, common: &Common, config: &ConfigFile) -> Result<Verdict> {
        if self.grace < LEAST_GRACE {
            bail!(Config, "--grace is at least 24h, since a writer's files are orphans until it commits them");
        }
        let Self { table, catalog, grace, apply } = self;
        let orphans = catalog
            .with_lakehouse(common, config, move |lakehouse| coldlog_mirror::orphans(lakehouse, &table, grace, apply))
            .await?;
        output::show(common.json, &json!({ "orphans": orphans, "applied": apply }), |_| {
            let bytes = format::bytes(orphans.iter().map(|orphan| orphan.bytes).sum());
            let verdict = match (orphans.len(), apply) {
                (0, _) => "No orphans are older than the grace period.".into(),
                (count, true) => format!("Files deleted: {count}, {bytes}."),
                (count, false) => format!("Files to delete: {count}, {bytes}. This was a dry run; add --apply."),
            };
            orphans.iter().map(|orphan| format!("{}\n", orphan.path)).chain([verdict]).collect()
        })?;
        Ok(Verdict::Clean)
    }
}
