//! The settings and the state that the loops of a backup process share.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc, time::Duration};

use coldlog_common::{
    error::{Error, Kind, Result, bail},
    host_port::HostPort,
    runtime::{self, now_ms},
};
use coldlog_core::{backup::TopicSettings, cluster::BackedUpPartition, metrics::Stage, node::Node, policy::Pattern};
use coldlog_format::kafka::{ClusterId, Topic, Uuid};
use coldlog_kafka_client::{ClusterLayout, KafkaClient};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::members::Members;

/// The longest time for which topics' settings are reused.
const SETTINGS_TTL: Duration = Duration::from_secs(5);
/// How long a failure must last before it is reported. A change of leader causes shorter ones.
pub const REPORTED_AFTER_MS: i64 = 15_000;

/// The settings of a backup process.
pub struct BackupOptions {
    /// The process's name, which must be unique.
    pub name: String,
    /// The topics to back up. With none, all topics are backed up.
    pub patterns: Vec<Pattern>,
    /// The time between two folds.
    pub fold_interval: Duration,
    /// The directory for temporary files.
    pub spool_dir: PathBuf,
}

/// The settings of each topic, by topic id.
pub type AllSettings = BTreeMap<Uuid, Result<Arc<TopicSettings>>>;

pub struct Context {
    pub node: Arc<Node>,
    pub client: KafkaClient,
    pub options: BackupOptions,
    pub state: Mutex<State>,
    settings: tokio::sync::Mutex<Option<(Instant, Arc<AllSettings>)>>,
}

pub struct State {
    pub members: Members,
    /// The cluster that the brokers belonged to when they first answered.
    pub cluster: Option<ClusterId>,
    pub contact_ms: i64,
    pub checkpoint_ms: Option<i64>,
    pub partitions: Vec<BackedUpPartition>,
    /// The bytes that were written in bundles.
    pub bundled_bytes: u64,
    /// The number of segments in the bundles that were written since the last fold began.
    pub unfolded_segments: usize,
    /// The time at which each task began to fail, and its latest error.
    pub failures: BTreeMap<&'static str, (i64, Error)>,
}

/// Returns the address of a broker, for a request that any broker takes.
pub fn any_broker(layout: &ClusterLayout) -> Result<&HostPort> {
    let chosen = layout.brokers.values().nth(runtime::random() as usize % layout.brokers.len().max(1));
    chosen
        .map(|broker| &broker.address)
        .ok_or_else(|| Error::new(Kind::Unavailable, "the cluster has no running broker"))
}

impl Context {
    pub fn new(node: Arc<Node>, client: KafkaClient, options: BackupOptions) -> Self {
        let state = State {
            members: Members::new(&options.name, &options.patterns, [].into_iter()),
            cluster: None,
            contact_ms: 0,
            checkpoint_ms: None,
            partitions: Vec::new(),
            bundled_bytes: 0,
            unfolded_segments: 0,
            failures: BTreeMap::new(),
        };
        Self { node, client, options, state: Mutex::new(state), settings: Default::default() }
    }

    pub fn members(&self) -> Members {
        self.state.lock().members.clone()
    }

    /// Describes the cluster, and checks that it may write to the archive.
    pub async fn layout(&self) -> Result<ClusterLayout> {
        let layout = self.client.layout().await?;
        {
            let mut state = self.state.lock();
            let first = state.cluster.get_or_insert_with(|| layout.id.clone());
            if *first != layout.id {
                bail!(
                    Refused,
                    "the brokers now belong to cluster {}, and not to {first}. Restart the backup once that cluster \
                     has been restored",
                    layout.id
                );
            }
            state.contact_ms = now_ms();
        }
        self.node.archive.admission.admit_writer(Some(&layout.id)).await?;
        Ok(layout)
    }

    /// Returns recent settings for every topic of the layout.
    pub async fn settings(&self, layout: &ClusterLayout) -> Result<Arc<AllSettings>> {
        let mut cached = self.settings.lock().await;
        let is_complete = |all: &AllSettings| layout.topics.values().all(|topic| all.contains_key(&topic.id));
        if let Some((_, all)) = cached.as_ref().filter(|(at, all)| at.elapsed() < SETTINGS_TTL && is_complete(all)) {
            return Ok(all.clone());
        }
        let names: Vec<&Topic> = layout.topics.keys().collect();
        let mut described = self.client.topic_settings(any_broker(layout)?, &names).await?;
        let all = layout.topics.iter().map(|(name, topic)| {
            let missing = || Err(Error::new(Kind::Unavailable, "the broker did not describe the topic's settings"));
            (topic.id, described.remove(name).unwrap_or_else(missing).map(Arc::new))
        });
        Ok(cached.insert((Instant::now(), Arc::new(all.collect()))).1.clone())
    }

    /// Records the outcome of a task, and logs it if it differs from the last one. `task` completes "cannot".
    pub fn record<T>(&self, task: &'static str, stage: Stage, outcome: Result<T>) -> Option<T> {
        let failures = &mut self.state.lock().failures;
        let previous = failures.remove(task);
        match outcome {
            Ok(value) => {
                previous.inspect(|_| tracing::info!("the backup can {task} again"));
                Some(value)
            }
            Err(error) => {
                self.node.metrics.record_error(stage, None, &error);
                if previous.as_ref().is_none_or(|(_, previous)| previous.to_string() != error.to_string()) {
                    tracing::warn!(%error, "cannot {task}; retrying");
                }
                failures.insert(task, (previous.map_or_else(now_ms, |(since_ms, _)| since_ms), error));
                None
            }
        }
    }
}
