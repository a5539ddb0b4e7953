//! `coldlog mirror`, `coldlog view` and `coldlog orphans`.

use std::{path::Path, sync::Arc, time::Duration};

use clap::Args;
use coldlog_common::{
    error::{Result, bail},
    host_port::HostPort,
    runtime::{blocking, spawn_essential},
    units,
};
use coldlog_core::{cluster::parse_process_name, gauges::Gauges, node::Node, policy::Pattern};
use coldlog_mirror::{
    CauseCount, Lakehouse, StatusRegistry, TableName,
    settings::{CatalogOptions, CatalogUrl, Dialect, Format, MirrorOptions, OnError, Share},
};
use coldlog_store::parse_endpoint;
use serde_json::json;
use url::Url;

use super::{
    CommandOutcome, GlobalOptions, data_dir::default_name, open_existing, output, reload, signals::ServerSignals,
};
use crate::{config::ConfigFile, format, http};

/// The mirror reads each block once, so the cache only needs to hold read-ahead.
const MAX_CACHE_BYTES: u64 = 64 << 20;
const MIN_GRACE: Duration = Duration::from_secs(24 * 3600);

#[derive(Args)]
pub(super) struct CatalogFlags {
    /// Iceberg catalog: sqlite:///PATH, or the URL of a REST catalog [default: catalog.db in the data directory]
    #[arg(long, value_name = "URL", value_parser = |text: &str| CatalogUrl::parse(text, Path::new("")))]
    catalog: Option<CatalogUrl>,
    /// Location of new tables, or the warehouse name in a REST catalog [default: next to the SQLite file]
    #[arg(long, value_name = "URL")]
    warehouse: Option<String>,
}

/// The flags that select tables and say how their records are read.
#[derive(Args)]
pub struct TableFlags {
    /// Topic names or globs [default: the topics of all [[tables]] in the configuration file]
    #[arg(value_name = "TOPIC", value_parser = Pattern::new)]
    topics: Vec<Pattern>,
    #[command(flatten)]
    catalog: CatalogFlags,
    /// Format of record values: raw, json, avro, protobuf or debezium [default: raw]
    #[arg(long, value_parser = Format::parse)]
    format: Option<Format>,
    /// Schema registry URL, required for Avro and Protobuf records, including Debezium's Avro
    #[arg(long, value_name = "URL", value_parser = parse_endpoint)]
    registry: Option<Url>,
    /// Kafka brokers from which to read records that are not in the archive
    #[arg(long, value_name = "HOST:PORT,…", value_delimiter = ',')]
    brokers: Vec<HostPort>,
    /// Allow writing an encrypted topic's records to unencrypted Parquet files
    #[arg(long)]
    allow_plaintext: bool,
    /// Treat a record whose schema is missing or does not compile as a bad record, instead of stopping its partition.
    /// --on-error then applies to it
    #[arg(long)]
    skip_bad_schemas: bool,
    /// Memory that one record may take while it is written. A record that needs more is a bad record, or stops its
    /// table. Raising this raises the process's peak memory by as much
    #[arg(long, value_name = "SIZE", default_value = "320MiB", value_parser = units::size)]
    max_record_memory: u64,
}

#[derive(Args)]
pub struct Mirror {
    #[command(flatten)]
    tables: TableFlags,
    /// Mirror the existing records and exit. The exit status is 1 if a table is incomplete or a record was bad
    #[arg(long)]
    pub once: bool,
    /// Time between commits once the mirror has caught up [default: 5s with brokers, otherwise 30s]
    #[arg(long, value_name = "TIME", value_parser = units::timeout)]
    interval: Option<Duration>,
    /// Time between updates of the current-state tables (debezium only) [default: 1m]
    #[arg(long, value_name = "TIME", value_parser = units::timeout)]
    apply_interval: Option<Duration>,
    /// Update each table independently, without consistency across tables (debezium only)
    #[arg(long)]
    per_table: bool,
    /// Skip the checks of the source database and its connector, at the risk of wrong tables (debezium only)
    #[arg(long)]
    unchecked_source: bool,
    /// Action on a bad record: `table` writes it to the dead-letter table, `stop` stops its partition [default: table]
    #[arg(long, value_name = "ACTION", value_parser = OnError::parse)]
    on_error: Option<OnError>,
    /// Split each topic's partitions among N mirrors, and run as mirror number K
    #[arg(long, value_name = "K/N", default_value = "1/1", value_parser = Share::parse)]
    share: Share,
    /// Record and skip a gap in the archive, instead of waiting for it to be repaired
    #[arg(long)]
    skip_gaps: bool,
    /// After an unclean leader election, keep the rows of the lost records and add their replacements
    #[arg(long)]
    accept_divergence: bool,
    /// Name of this mirror in `coldlog status` [default: the host name and a digest of the data dir's path, the topics
    /// and --share]
    #[arg(long, value_parser = parse_process_name)]
    name: Option<String>,
    /// Address on which to serve /metrics, /healthz and /readyz, without TLS or authentication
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
    /// SQL dialect: spark or duckdb
    #[arg(long, default_value = "spark", value_parser = Dialect::parse)]
    dialect: Dialect,
}

#[derive(Args)]
pub struct Orphans {
    /// Table to check, such as kafka.orders
    #[arg(value_parser = TableName::parse)]
    table: TableName,
    #[command(flatten)]
    catalog: CatalogFlags,
    /// Ignore files that are newer than this (at least 24h)
    #[arg(long, value_name = "TIME", default_value = "24h", value_parser = units::duration)]
    grace: Duration,
    /// Delete the orphan files instead of only listing them
    #[arg(long)]
    apply: bool,
}

impl CatalogFlags {
    /// Combines the flags with the data directory, which holds the default catalog.
    pub(super) fn options(self, data_dir: &Path) -> CatalogOptions {
        CatalogOptions { catalog: self.catalog, warehouse: self.warehouse, data_dir: data_dir.into() }
    }

    /// Returns the options, and warns if they fall back to the default catalog.
    fn options_with_warning(self, common: &GlobalOptions, config: &ConfigFile) -> CatalogOptions {
        let options = self.options(&common.data_dir);
        if options.catalog.is_none() && config.mirror.catalog.url.is_none() {
            output::print_note(format_args!(
                "warning: with no --catalog, the catalog is {}, in the data directory. Use it only for testing.",
                options.catalog_url(&config.mirror)
            ));
        }
        options
    }

    /// Opens the catalog and the warehouse, and runs `work` with them on a thread that may block.
    pub(super) async fn with_lakehouse<T: Send + 'static>(
        self,
        common: &GlobalOptions,
        config: &ConfigFile,
        work: impl FnOnce(&Arc<Lakehouse>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let options = self.options_with_warning(common, config);
        let config = config.mirror_config();
        blocking(move || work(&Lakehouse::open(&config, &options, Arc::default(), false)?)).await
    }
}

impl TableFlags {
    /// Returns the options for a mirror that processes the existing records of all partitions and then exits.
    pub(super) fn options(self, common: &GlobalOptions, config: &ConfigFile) -> Result<MirrorOptions> {
        if self.topics.is_empty() && config.mirror.tables.is_empty() {
            bail!(Config, "no topics are selected; name a topic, or add [[tables]] to the configuration file");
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
            max_record_memory: self.max_record_memory.try_into().unwrap_or(usize::MAX),
            accepts_divergence: false,
            unchecked_source: false,
            apply_interval: None,
            per_table: false,
        })
    }
}

/// Opens the archive with a small memory cache, and loads the control commands.
pub(super) async fn open_node(config: &coldlog_core::config::Config) -> Result<Arc<Node>> {
    let mut with_small_cache = config.clone();
    with_small_cache.cache.memory = config.cache.memory.min(MAX_CACHE_BYTES);
    let node = Arc::new(open_existing(&with_small_cache).await?.with_bundles());
    node.reconfigure(config.clone(), false).await?;
    node.control.refresh().await?;
    Ok(node)
}

impl Mirror {
    pub async fn run(self, common: &GlobalOptions, config: &ConfigFile) -> Result<CommandOutcome> {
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
                    http::probes(move || status.add_metrics(Gauges::for_node(&node, &name)), stopping.clone()),
                )
                .await?,
            );
        }
        let catalog = options.catalog.catalog_url(&config.mirror).to_string();
        if options.once {
            let failures = mirror.once().await?;
            let tables = status.totals();
            output::print_result(common.json, &json!({ "catalog": catalog, "tables": tables }), |_| {
                describe(&tables, &catalog)
            })?;
            failures.iter().for_each(output::print_error);
            tables.iter().for_each(|totals| explain_bad_records(&totals.table, &totals.bad_record_causes));
            return match failures.into_iter().find(|error| error.kind == coldlog_common::error::Kind::Config) {
                Some(_) => bail!(Config, "a table cannot be mirrored because of its settings; see the errors above"),
                None if tables.iter().all(|table| table.complete && table.bad_records == 0) => {
                    Ok(CommandOutcome::Success)
                }
                None => Ok(CommandOutcome::ProblemsFound),
            };
        }
        let started = json!({ "name": options.name, "catalog": catalog, "http": bound });
        output::print_result(common.json, &started, |_| {
            format!("Mirroring {} into {catalog}", node.archive.stores.default_store())
        })?;
        if let Some(path) = &common.config {
            spawn_essential(
                "configuration reload",
                reload::reload_on_change(node, path.clone(), config.clone(), false, false, hangup, move |file| {
                    drop(reloaded.send_replace(file.mirror_config()))
                }),
            );
        }
        mirror.follow(&stopping).await;
        Ok(CommandOutcome::Success)
    }

    fn options(self, common: &GlobalOptions, config: &ConfigFile) -> Result<MirrorOptions> {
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

/// Prints the most frequent causes of a table's bad records, if it has any.
pub(super) fn explain_bad_records(table: &str, causes: &[CauseCount]) {
    if !causes.is_empty() {
        let causes: String = causes.iter().map(|count| format!("\n{:>9}  {}", count.records, count.cause)).collect();
        output::print_note(format_args!(
            "{table}: some records could not be mirrored; see {table}_errors, and run `coldlog retry` once their causes \
             are fixed. The most frequent causes:{causes}"
        ));
    }
}

impl View {
    pub async fn run(self, common: &GlobalOptions, config: &ConfigFile) -> Result<CommandOutcome> {
        let Self { table, catalog, dialect } = self;
        let sql = catalog
            .with_lakehouse(common, config, move |lakehouse| coldlog_mirror::live_view(lakehouse, &table, dialect))
            .await?;
        output::print_result(common.json, &json!({ "sql": sql }), |_| sql.clone())?;
        Ok(CommandOutcome::Success)
    }
}

impl Orphans {
    pub async fn run(self, common: &GlobalOptions, config: &ConfigFile) -> Result<CommandOutcome> {
        if self.grace < MIN_GRACE {
            bail!(Config, "--grace must be at least 24h, since a writer's files are orphans until it commits them");
        }
        let Self { table, catalog, grace, apply } = self;
        let orphans = catalog
            .with_lakehouse(common, config, move |lakehouse| coldlog_mirror::orphans(lakehouse, &table, grace, apply))
            .await?;
        output::print_result(common.json, &json!({ "orphans": orphans, "applied": apply }), |_| {
            let bytes = format::bytes(orphans.iter().map(|orphan| orphan.bytes).sum());
            let verdict = match (orphans.len(), apply) {
                (0, _) => "No orphans are older than the grace period.".into(),
                (count, true) => format!("Files deleted: {count}, {bytes}."),
                (count, false) => format!("Files to delete: {count}, {bytes}. This was a dry run; add --apply."),
            };
            orphans.iter().map(|orphan| format!("{}\n", orphan.path)).chain([verdict]).collect()
        })?;
        Ok(CommandOutcome::Success)
    }
}
