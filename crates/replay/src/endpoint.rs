//! Builds the endpoint from its parts, accepts connections and exports the metrics.

use std::{sync::Arc, time::Duration};

use coldlog_common::memory_budget::MemoryBudget;
use coldlog_core::{
    auth::ConnectionLimiter,
    gauges::{Gauges, labels},
    node::Node,
    throttled_log::warn_throttled,
};
use coldlog_format::kafka::Uuid;
use coldlog_store::Store;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::TcpListener;

use crate::{
    advertised_epochs::AdvertisedEpochs,
    archive_reader::ArchiveReader,
    connection::ConnectionServer,
    dispatch::Dispatcher,
    fetch::{ClientPositions, FetchHandler},
    groups::{Coordinator, OffsetStore},
    metadata::MetadataHandler,
    metrics::{RefusalCause, ReplayMetrics},
    nodes::Nodes,
    topic_cache::TopicCache,
    watcher::Watcher,
};

const ACCEPT_ERROR_BACKOFF: Duration = Duration::from_millis(100);
const REQUEST_MEMORY_BYTES: u64 = 128 << 20;
/// The file descriptors that are left for the stores, the cache and everything else that is not a client's connection.
const RESERVED_DESCRIPTORS: u64 = 512;

/// The settings of a replay endpoint, which are fixed until it restarts.
pub struct EndpointSettings {
    /// The archive's id, which clients see as the cluster id.
    pub archive_id: Uuid,
    /// The replay processes that share partitions and groups, including this one.
    pub nodes: Nodes,
    /// The store for committed offsets. If it is `None`, they go to the archive's default store.
    pub group_store: Option<Arc<dyn Store>>,
    /// Whether a fetch skips offsets that are missing from the archive, instead of failing.
    pub skip_gaps: bool,
    /// Whether encrypted topics are served without a login when the configuration has no clients.
    pub allows_anonymous: bool,
    /// The maximum number of open connections. The limit on open files can lower it.
    pub max_connections: usize,
}

/// A read-only Kafka server for one archive.
pub struct Endpoint {
    node: Arc<Node>,
    nodes: Arc<Nodes>,
    connections: ConnectionLimiter,
    server: Arc<ConnectionServer>,
    coordinator: Arc<Coordinator>,
    watcher: Arc<Watcher>,
    metrics: Arc<ReplayMetrics>,
}

impl Endpoint {
    /// Creates an endpoint, and raises the process's limit on open files if `max_connections` needs that.
    pub fn new(node: Arc<Node>, settings: EndpointSettings) -> Arc<Self> {
        let EndpointSettings { archive_id, nodes, group_store, skip_gaps, allows_anonymous, max_connections } =
            settings;
        let nodes = Arc::new(nodes);
        let metrics = Arc::new(ReplayMetrics::new(node.metrics.clone()));
        let reply_memory = Arc::new(MemoryBudget::new(node.config().cache.memory / 4));
        let request_memory = Arc::new(MemoryBudget::new(REQUEST_MEMORY_BYTES));
        let watcher = Watcher::new(node.index.clone());
        let topics = TopicCache::new(node.index.clone(), watcher.clone());
        let epochs = AdvertisedEpochs::new(nodes.iter().count() > 1);
        let archive = Arc::new(ArchiveReader::new(
            topics,
            watcher.clone(),
            node.reader.clone(),
            epochs,
            skip_gaps,
            metrics.clone(),
        ));
        let offset_store = OffsetStore::new(node.archive.clone(), archive_id, group_store);
        let coordinator = Arc::new(Coordinator::new(offset_store, archive.clone(), nodes.clone(), metrics.clone()));
        let dispatcher = Dispatcher {
            metadata: MetadataHandler { archive: archive.clone(), nodes: nodes.clone(), cluster_id: archive_id },
            fetch: FetchHandler {
                archive: archive.clone(),
                memory: reply_memory.clone(),
                request_memory: request_memory.clone(),
                positions: Arc::new(ClientPositions::new()),
                metrics: metrics.clone(),
            },
            coordinator: coordinator.clone(),
            archive,
            metrics: metrics.clone(),
        };
        let config_source = node.clone();
        let server = Arc::new(ConnectionServer {
            current_config: Box::new(move || config_source.config()),
            allows_anonymous,
            dispatcher,
            request_memory,
            reply_memory,
            metrics: metrics.clone(),
        });
        let connections = ConnectionLimiter::new(raise_open_file_limit(max_connections));
        Arc::new(Self { node, nodes, connections, server, coordinator, watcher, metrics })
    }

    /// Accepts connections, runs the consumer groups' timers, and watches the archive for changes. It never returns.
    pub async fn serve(self: Arc<Self>, listener: TcpListener) {
        self.watcher.start().await;
        let accept = async {
            loop {
                match listener.accept().await {
                    Ok((stream, peer)) => match self.connections.admit() {
                        Some(slot) => drop(tokio::spawn(self.server.clone().serve(stream, peer, slot))),
                        None => self.metrics.refuse(
                            RefusalCause::Limit,
                            format_args!("refused a connection from {peer}: the --max-connections limit is reached"),
                        ),
                    },
                    Err(error) => {
                        warn_throttled(format_args!("cannot accept a connection: {error}"));
                        tokio::time::sleep(ACCEPT_ERROR_BACKOFF).await;
                    }
                }
            }
        };
        tokio::join!(accept, self.coordinator.run_timers(), self.watcher.run());
    }

    /// Returns the current value of every metric of this process.
    pub fn gauges(&self) -> Gauges {
        let mut gauges = Gauges::for_node(&self.node, &self.nodes.local().address.to_string());
        self.metrics.register(&mut gauges);
        gauges.add_unlabelled("replay_connections", "Open client connections", self.connections.count() as f64);
        let members = self.coordinator.member_count() as f64;
        gauges.add_unlabelled(
            "replay_group_members",
            "Members of the consumer groups that this node coordinates",
            members,
        );
        let budgets = [("requests", &self.server.request_memory), ("replies", &self.server.reply_memory)];
        let reserved = budgets.map(|(kind, budget)| (labels([("kind", kind)]), budget.reserved_bytes() as f64));
        gauges.add("replay_buffered_bytes", "Bytes reserved for requests and replies in flight", reserved);
        gauges
    }
}

/// Raises the limit on open files to fit `wanted` connections, as far as the hard limit allows. Returns how many fit.
fn raise_open_file_limit(wanted: usize) -> usize {
    let limit = getrlimit(Resource::Nofile);
    let needed = wanted as u64 + RESERVED_DESCRIPTORS;
    if limit.current.is_some_and(|current| current < needed) {
        let current = Some(limit.maximum.unwrap_or(needed).min(needed));
        // A failure shows when the limit is read again below.
        let _ = setrlimit(Resource::Nofile, Rlimit { current, ..limit });
    }
    match getrlimit(Resource::Nofile).current.filter(|files| *files < needed) {
        Some(files) => {
            let allowed = files.saturating_sub(RESERVED_DESCRIPTORS).max(files / 2) as usize;
            tracing::warn!("the limit of {files} open files allows only {allowed} connections");
            allowed.min(wanted)
        }
        None => wanted,
    }
}
