//! `coldlog backup`, which keeps the archive within seconds of a cluster.

use std::{sync::Arc, time::Duration};

use bytesize::ByteSize;
use clap::Args;
use coldlog_backup::BackupOptions;
use coldlog_common::{
    error::{Result, bail},
    host_port::HostPort,
    runtime::spawn_essential,
    units,
};
use coldlog_core::{cache::CacheSettings, cluster::parse_process_name, config::Config, policy::Pattern};
use coldlog_kafka_client::KafkaClient;
use serde_json::json;

use super::{
    CommandOutcome, GlobalOptions, as_misconfiguration,
    data_dir::{DataDir, default_name},
    open_with_overrides, output, reload,
    signals::ServerSignals,
};
use crate::{config::ConfigFile, http};

/// The backup reads only the `.meta` of a few segments.
const CACHE_BYTES: u64 = 16 << 20;

/// The flag that names a cluster.
#[derive(Args)]
pub struct BrokerFlags {
    /// The cluster's brokers, separated by commas [default: bootstrap in [brokers]]
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',')]
    pub brokers: Vec<HostPort>,
}

impl BrokerFlags {
    /// Returns the brokers that the flag names, or else those of the configuration file.
    pub fn bootstrap<'a>(&'a self, file: &'a ConfigFile) -> &'a [HostPort] {
        if self.brokers.is_empty() { &file.brokers.bootstrap } else { &self.brokers }
    }

    /// Creates a client with the TLS and SASL settings of `[brokers]`.
    pub fn client(&self, file: &ConfigFile, client_id: &'static str) -> Result<KafkaClient> {
        if self.bootstrap(file).is_empty() {
            bail!(Config, "no brokers are named; pass --brokers HOST:PORT, or set bootstrap in [brokers]");
        }
        KafkaClient::new(&file.brokers, self.bootstrap(file), client_id)
    }
}

#[derive(Args)]
pub struct Backup {
    /// Topic names or globs [default: all topics]
    #[arg(value_name = "TOPIC", value_parser = Pattern::new)]
    topics: Vec<Pattern>,
    #[command(flatten)]
    cluster: BrokerFlags,
    /// Back up what the cluster has now, and exit. The exit status is 1 if anything was left out
    #[arg(long)]
    pub once: bool,
    /// Time after which new records are rewritten as one segment for each partition. A longer time takes fewer store
    /// requests, and makes the newest records slower to read
    #[arg(long, value_name = "TIME", default_value = "30min", value_parser = units::timeout)]
    fold_interval: Duration,
    /// Name of this process in `coldlog status`, which must be unique [default: the host name and a digest of the data
    /// dir's path]
    #[arg(long, value_parser = parse_process_name)]
    name: Option<String>,
    /// Address on which to serve /metrics, /healthz and /readyz, without TLS or authentication
    #[arg(long, value_name = "HOST:PORT")]
    http: Option<String>,
}

impl Backup {
    pub async fn run(self, common: &GlobalOptions, file: &ConfigFile) -> Result<CommandOutcome> {
        let signals = (!self.once).then(ServerSignals::install).transpose()?;
        let client = self.cluster.client(file, "coldlog-backup")?;
        let _data_dir = DataDir::lock(&common.data_dir)?;
        let name = self.name.map_or_else(|| default_name(&common.data_dir, "backup"), Ok)?;
        let config = Config { cache: CacheSettings { memory: CACHE_BYTES, disk: 0 }, ..file.node.clone() };
        let node = Arc::new(open_with_overrides(&config).await?);
        let options = BackupOptions {
            name: name.clone(),
            patterns: self.topics,
            fold_interval: self.fold_interval,
            spool_dir: common.data_dir.clone(),
        };
        let backup = Arc::new(coldlog_backup::Backup::new(node.clone(), client, options));
        match backup.check().await {
            Ok(unmatched) if self.once && !unmatched.is_empty() => {
                bail!(NotFound, "no topic matches {}, or this user may not describe it", unmatched.join(", "))
            }
            Ok(unmatched) => unmatched.iter().for_each(|pattern| tracing::warn!("no topic matches {pattern} yet")),
            // A service may start before its cluster does.
            Err(error) if error.is_transient() && !self.once => {
                tracing::warn!(%error, "cannot reach the cluster; retrying")
            }
            Err(error) => return Err(as_misconfiguration(error)),
        }
        let Some(ServerSignals { shutdown, hangup }) = signals else {
            let (partitions, bytes, problems) = backup.run_once().await?;
            problems.iter().for_each(|problem| output::print_note(format_args!("error: {problem}")));
            let result = json!({ "partitions": partitions, "bytes": bytes, "problems": problems });
            output::print_result(common.json, &result, |_| {
                format!("Partitions: {partitions}, new records: {}", ByteSize(bytes))
            })?;
            return Ok(if problems.is_empty() { CommandOutcome::Success } else { CommandOutcome::ProblemsFound });
        };
        let stop = shutdown.into_token();
        let mut http = None;
        if let Some(address) = &self.http {
            let backup = backup.clone();
            http = Some(http::serve(address, http::probes(move || backup.gauges(), stop.clone())).await?);
        }
        let store = node.archive.stores.default_store();
        output::print_result(common.json, &json!({ "name": name, "http": http }), |_| {
            format!("Backing up to {store} as {name}")
        })?;
        if let Some(path) = &common.config {
            let reload = reload::reload_on_change(node, path.clone(), file.clone(), false, false, hangup, |_| ());
            spawn_essential("configuration reload", reload);
        }
        backup.run(stop).await.map(|()| CommandOutcome::Success)
    }
}
