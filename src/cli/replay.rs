//! `coldlog replay`, which serves the archive to Kafka clients.

use std::sync::Arc;

use clap::Args;
use coldlog_common::{
    error::{Context, Kind, Result, bail},
    host_port::HostPort,
    runtime::spawn_essential,
    units,
};
use coldlog_core::node::{Node, ServerOptions};
use coldlog_replay::{Endpoint, EndpointSettings, Nodes};
use coldlog_store::{CountingStore, Location, RequestCounters, Store, StoreSettings};
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::{
    CommandOutcome, GlobalOptions, as_misconfiguration, data_dir::DataDir, output, reload, signals::ServerSignals,
};
use crate::{config::ConfigFile, http};

#[derive(Args)]
pub struct Replay {
    /// The address to listen on for Kafka clients
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:9192")]
    listen: HostPort,
    /// The address that clients are told to connect to [default: the --listen address]
    #[arg(long, value_name = "HOST:PORT")]
    advertise: Option<HostPort>,
    /// The advertised addresses of all replay processes that share the partitions and consumer groups, including this
    /// one
    #[arg(long, value_name = "HOST:PORT,…", value_delimiter = ',')]
    nodes: Vec<HostPort>,
    /// Store consumer groups' offsets at this path or URL, so that nothing is written to the archive
    #[arg(long, value_name = "URL")]
    group_store: Option<String>,
    /// Skip offsets that are missing from the archive, instead of returning an error to the consumer
    #[arg(long)]
    skip_gaps: bool,
    /// Serve encrypted topics without authentication when the configuration has no [clients]
    #[arg(long)]
    allow_anonymous: bool,
    /// The maximum number of client connections. Each consumer uses two or three
    #[arg(long, value_name = "N", default_value = "2000", value_parser = |text: &str| units::count(text, 100_000))]
    max_connections: usize,
    /// Allow a non-loopback address without TLS ([tls]) or without client authentication ([clients])
    #[arg(long)]
    insecure: bool,
    /// Serve /metrics, /healthz and /readyz at this address, without TLS or authentication
    #[arg(long, value_name = "HOST:PORT")]
    http: Option<String>,
}

impl Replay {
    pub async fn run(self, common: &GlobalOptions, file: &ConfigFile) -> Result<CommandOutcome> {
        let config = &file.node;
        let ServerSignals { mut shutdown, hangup } = ServerSignals::install()?;
        let listener = config.access.bind(&self.listen.to_string(), self.insecure).await;
        let listener = listener.context(format_args!("cannot listen on {}", self.listen));
        let listener = listener.map_err(|error| error.with_kind(Kind::Config))?;
        let bound = listener.local_addr()?;
        let advertise =
            self.advertise.clone().unwrap_or_else(|| HostPort { port: bound.port(), ..self.listen.clone() });
        if self.advertise.is_none() && bound.ip().is_unspecified() {
            bail!(
                Config,
                "clients cannot connect to {advertise}; pass --advertise HOST:PORT with an address that they can reach"
            );
        }
        let nodes = Nodes::new(self.nodes.clone(), &advertise)?;

        let data_dir = DataDir::lock(&common.data_dir)?;
        let options =
            ServerOptions { name: advertise.to_string(), cache_dir: data_dir.cache_dir(), expected_archive: None };
        let node = Arc::new(Node::open(config, Some(options)).await?.with_bundles());
        let archive_id = node.archive.stores.check_marker().await.map_err(as_misconfiguration)?;
        let group_store = self
            .open_group_store(&node.metrics.requests)
            .await
            .context("--group-store")
            .map_err(as_misconfiguration)?;
        let settings = EndpointSettings {
            archive_id,
            nodes,
            group_store,
            skip_gaps: self.skip_gaps,
            allows_anonymous: self.allow_anonymous,
            max_connections: self.max_connections,
        };
        let endpoint = Endpoint::new(node.clone(), settings);

        let mut http = None;
        if let Some(address) = &self.http {
            let endpoint = endpoint.clone();
            http = Some(http::serve(address, http::probes(move || endpoint.gauges(), CancellationToken::new())).await?);
        }
        if common.json {
            output::print(json!({ "listen": bound.to_string(), "advertise": advertise.to_string(), "http": http }))?;
        } else {
            output::print(format_args!(
                "Replaying {}: bootstrap.servers={advertise}",
                node.archive.stores.default_store()
            ))?;
        }
        if let Some(path) = &common.config {
            spawn_essential(
                "configuration reload",
                reload::reload_on_change(node, path.clone(), file.clone(), false, true, hangup, |_| ()),
            );
        }
        // Shutdown does not wait for running requests. An offset commit is acknowledged only after it is stored, and
        // clients retry any request that gets no answer.
        spawn_essential("listener", endpoint.serve(listener));
        shutdown.wait().await;
        Ok(CommandOutcome::Success)
    }

    async fn open_group_store(&self, requests: &RequestCounters) -> Result<Option<Arc<dyn Store>>> {
        let Some(url) = &self.group_store else { return Ok(None) };
        let location = Location::parse(url)?;
        if !location.has_consistent_listings() {
            bail!(Config, "{url} cannot be the --group-store, because its listings lag; choose another store");
        }
        let store = coldlog_store::open(&StoreSettings::at(location)).await?;
        store.create_root().await?;
        // The listing reveals a wrong URL or credential now, instead of at the first offset commit.
        store.list("", coldlog_store::Filter::All).await?;
        Ok(Some(Arc::new(CountingStore(store, requests.clone()))))
    }
}
