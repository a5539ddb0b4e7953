//! `coldlog replay`.

use std::sync::Arc;

use clap::Args;
use coldlog_common::{
    error::{Context, Kind, Result, bail},
    host_port::HostPort,
    runtime::spawn_essential,
    units,
};
use coldlog_core::node::{Home, Node};
use coldlog_replay::{Endpoint, Nodes, Settings};
use coldlog_store::{Counted, Location, Store, StoreSettings};
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::{Common, Verdict, as_misconfiguration, data_dir::DataDir, output, reload};
use crate::{config::ConfigFile, http};

#[derive(Args)]
pub struct Replay {
    /// Where Kafka clients connect
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:9192")]
    listen: HostPort,
    /// How clients reach this process [default: as --listen]
    #[arg(long, value_name = "HOST:PORT")]
    advertise: Option<HostPort>,
    /// The advertised addresses of all processes that share partitions and groups, this one's too
    #[arg(long, value_name = "HOST:PORT,…", value_delimiter = ',')]
    nodes: Vec<HostPort>,
    /// Keep groups' offsets here, and write nothing to the archive
    #[arg(long, value_name = "URL")]
    group_store: Option<String>,
    /// Pass over offsets that the archive lacks, where a consumer would otherwise get an error
    #[arg(long)]
    skip_gaps: bool,
    /// Serve encrypted topics without a login, although the configuration has no [clients]
    #[arg(long)]
    allow_anonymous: bool,
    /// A consumer takes two or three
    #[arg(long, value_name = "N", default_value = "2000", value_parser = |text: &str| units::count(text, 100_000))]
    max_connections: usize,
    /// Listen beyond loopback although the configuration lacks [tls] or [clients]
    #[arg(long)]
    insecure: bool,
    /// Serve /metrics, /healthz and /readyz here, with no TLS or credentials
    #[arg(long, value_name = "HOST:PORT")]
    http: Option<String>,
}

impl Replay {
    pub async fn run(self, common: &Common, file: &ConfigFile) -> Result<Verdict> {
        let config = &file.node;
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let hangup = signal(SignalKind::hangup())?;
        let listener = config.access.bind(&self.listen.to_string(), self.insecure).await;
        let listener = listener.context(format_args!("cannot listen on {}", self.listen));
        let listener = listener.map_err(|error| error.with_kind(Kind::Config))?;
        let bound = listener.local_addr()?;
        let advertise =
            self.advertise.clone().unwrap_or_else(|| HostPort { port: bound.port(), ..self.listen.clone() });
        if self.advertise.is_none() && bound.ip().is_unspecified() {
            bail!(Config, "clients cannot connect to {advertise}; say how they reach it, with --advertise HOST:PORT");
        }
        let nodes = Nodes::new(self.nodes.clone(), &advertise)?;

        let data_dir = DataDir::lock(&common.data_dir)?;
        let home = Home { name: advertise.to_string(), cache_folder: data_dir.cache(), archive: None };
        let node = Arc::new(Node::open(config, Some(home)).await?);
        let archive_id = node.archive.check().await.map_err(as_misconfiguration)?;
        let group_store = self.group_store(&node).await.context("--group-store").map_err(as_misconfiguration)?;
        let settings = Settings {
            archive_id,
            nodes,
            group_store,
            skip_gaps: self.skip_gaps,
            allows_anonymous: self.allow_anonymous,
            max_connections: self.max_connections,
        };
        let endpoint = Endpoint::new(node.clone(), settings);

        let measured = endpoint.clone();
        let mut http = None;
        if let Some(address) = &self.http {
            http = Some(http::serve(address, http::probes(move || measured.gauges(), CancellationToken::new())).await?);
        }
        if common.json {
            output::print(json!({ "listen": bound.to_string(), "advertise": advertise.to_string(), "http": http }))?;
        } else {
            output::print(format_args!("Replaying {}: bootstrap.servers={advertise}", node.archive.default_store()))?;
        }
        if let Some(path) = &common.config {
            spawn_essential(
                "configuration reload",
                reload::follow(node, path.clone(), file.clone(), false, true, hangup, |_| ()),
            );
        }
        // Nothing needs draining: a commit is answered only once it is stored, and clients send the rest again.
        spawn_essential("listener", endpoint.serve(listener));
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        Ok(Verdict::Clean)
    }

    async fn group_store(&self, node: &Node) -> Result<Option<Arc<dyn Store>>> {
        let Some(url) = &self.group_store else { return Ok(None) };
        let store = coldlog_store::open(&StoreSettings::at(Location::parse(url)?)).await?;
        store.create_root().await?;
        // A wrong name or credential shows now, and not at the first commit.
        store.list("", coldlog_store::Filter::All).await?;
        Ok(Some(Arc::new(Counted(store, node.metrics.requests.clone()))))
    }
}
