//! Runs a mirror: starts a worker for each table, and restarts them when the configuration changes.

mod maintainer;
mod report;
mod worker;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use coldlog_common::{
    error::{Error, Result, bail},
    runtime::blocking,
};
use coldlog_core::{
    cluster::{MirrorReport, StatusObject},
    control::Control,
    index::Archive,
    metrics::Metrics,
    node::Node,
    read::Reader,
};
use coldlog_kafka_client::KafkaClient;
use tokio::{
    sync::{Notify, Semaphore, watch},
    task::JoinSet,
    time::timeout,
};
use tokio_util::sync::CancellationToken;

use self::{maintainer::Maintainer, worker::Worker};
use crate::{
    blocking_pool::BlockingPool,
    cdc::checks::CheckedSources,
    commit_cycle::RecordInput,
    decode::Registry,
    iceberg::{catalog::TableName, lakehouse::Lakehouse},
    plan::{TablePlan, planner::Planner},
    reprocess,
    reprocess::{ReprocessReport, ReprocessScope},
    settings::{Config, Format, MirrorOptions},
    source::{KAFKA_CLIENT_ID, RecordSource, throttle::Throttle},
    status::StatusRegistry,
};

/// The most commit cycles that run at once. Each can use about 100 MiB of memory. A cycle that needs more, for a
/// large record, runs alone.
const MAX_CONCURRENT_CYCLES: u32 = 2;
/// The most batches that are read at once, across all tables, to find the age of the oldest unmirrored record.
const MAX_LAG_READS: usize = 4;
/// The default time between commits for a mirror that also reads from brokers.
const LIVE_INTERVAL: Duration = Duration::from_secs(5);
/// The default time between commits for a mirror that reads only the archive.
const ARCHIVE_INTERVAL: Duration = Duration::from_secs(30);
/// How long a stopping mirror waits for its commit cycles. An abandoned cycle loses no data, because its records are
/// read again.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(20);

/// The parts of the core that a mirror uses. They are handed to the next mirror after a reload.
#[derive(Clone)]
struct CoreParts {
    archive: Arc<Archive>,
    /// The node's index of the archive. The mirror shares it because a reload uses it to check that no partition needs
    /// a store that is being removed.
    index: Arc<coldlog_core::index::Index>,
    reader: Arc<Reader>,
    control: Arc<Control>,
    metrics: Arc<Metrics>,
}

/// A service that mirrors topics into Iceberg tables.
pub struct Mirror {
    /// Receives the configuration again after each reload.
    configs: watch::Receiver<Config>,
    /// The configuration that this mirror was opened with.
    config: Config,
    core: CoreParts,
    planner: Planner,
    options: MirrorOptions,
    interval: Duration,
    source: RecordSource,
    registry: Option<Registry>,
    checked_sources: CheckedSources,
    lakehouse: Arc<Lakehouse>,
    threads: BlockingPool,
    maintenance_pool: BlockingPool,
    lag_reads: Semaphore,
    throttle: Throttle,
    /// Notifies the workers when the control commands in effect change.
    command_updates: watch::Sender<()>,
    new_table: Notify,
    stopping: CancellationToken,
}

impl Mirror {
    /// Creates a mirror. Fails on configuration errors that can be detected without contacting a catalog or a broker.
    pub async fn open(
        node: Arc<Node>,
        configs: watch::Receiver<Config>,
        options: MirrorOptions,
        status: Arc<StatusRegistry>,
        stopping: &CancellationToken,
    ) -> Result<Arc<Self>> {
        let core = CoreParts {
            index: node.index.clone(),
            archive: node.archive.clone(),
            reader: node.reader.clone(),
            control: node.control.clone(),
            metrics: node.metrics.clone(),
        };
        Self::with_core(core, configs, options, status, stopping).await
    }

    async fn with_core(
        core: CoreParts,
        mut configs: watch::Receiver<Config>,
        options: MirrorOptions,
        status: Arc<StatusRegistry>,
        stopping: &CancellationToken,
    ) -> Result<Arc<Self>> {
        let config = configs.borrow_and_update().clone();
        let stopping = stopping.child_token();
        blocking(move || {
            let settings = config.mirror.clone();
            let bootstrap = if options.brokers.is_empty() { &settings.brokers.bootstrap } else { &options.brokers };
            let brokers = (!bootstrap.is_empty())
                .then(|| KafkaClient::new(&settings.brokers, bootstrap, KAFKA_CLIENT_ID))
                .transpose()?;
            let registry = options.registry.as_ref().or(settings.registry.url.as_ref());
            let registry = registry.map(|url| Registry::new(url, &settings.registry)).transpose()?;
            let mut formats = settings
                .tables
                .iter()
                .map(|rule| rule.format)
                .filter(|_| options.format.is_none())
                .chain(options.format);
            if (options.per_table || options.apply_interval.is_some())
                && !formats.clone().any(|format| format == Format::Debezium)
            {
                bail!(Config, "--per-table and --apply-interval require --format debezium");
            }
            if let Some(format) =
                formats.find(|format| matches!(format, Format::Avro | Format::Protobuf) && registry.is_none())
            {
                bail!(
                    Config,
                    "{} needs a schema registry. Pass --registry URL, or set url in [registry].",
                    format.name()
                );
            }
            let source = RecordSource::new(
                core.archive.clone(),
                core.index.clone(),
                core.reader.clone(),
                brokers,
                options.catalog.data_dir.clone(),
            );
            let planner = Planner::new(options.clone(), settings.tables.clone());
            for plan in planner.plans(&planner.named_topics()).into_values() {
                if let Some(reason) = plan.config_error {
                    bail!(Config, "{reason}");
                }
                plan.topics.iter().try_for_each(|topic| source.check_plaintext(topic, plan.rule.allows_plaintext))?;
            }
            Ok(Arc::new(Self {
                interval: options.interval.unwrap_or(if source.has_brokers() {
                    LIVE_INTERVAL
                } else {
                    ARCHIVE_INTERVAL
                }),
                checked_sources: CheckedSources::new(&settings, &options)?,
                lakehouse: Lakehouse::open(&config, &options.catalog, status, true)?,
                source,
                core,
                planner,
                threads: BlockingPool::new(MAX_CONCURRENT_CYCLES),
                maintenance_pool: BlockingPool::new(1),
                lag_reads: Semaphore::new(MAX_LAG_READS),
                throttle: Throttle::default(),
                configs,
                config: config.clone(),
                command_updates: watch::Sender::new(()),
                new_table: Notify::new(),
                options,
                registry,
                stopping,
            }))
        })
        .await
    }

    /// Returns the parts that reading and decoding records needs.
    fn input(&self, is_alone: bool) -> RecordInput<'_> {
        RecordInput {
            source: &self.source,
            registry: self.registry.as_ref(),
            throttle: &self.throttle,
            options: &self.options,
            stopping: &self.stopping,
            is_alone,
        }
    }

    /// Reprocesses each table. Returns the reports of those that succeeded, and the errors of the others.
    pub async fn reprocess(
        self: Arc<Self>,
        scope: ReprocessScope,
        discards_edits: bool,
    ) -> Result<(Vec<ReprocessReport>, Vec<Error>)> {
        let mut done = Vec::new();
        let mut errors = Vec::new();
        for (name, plan) in self.current_plans().await? {
            let mirror = self.clone();
            match self
                .threads
                .run(move || {
                    reprocess::run(mirror.input(true), &mirror.lakehouse, &mirror.planner, &plan, scope, discards_edits)
                })
                .await
            {
                Ok(table) => done.push(table),
                Err(error) => errors.push(error.context(name)),
            }
        }
        Ok((done, errors))
    }

    /// Returns the plans for the topics that match now. Fails if there are none.
    async fn current_plans(&self) -> Result<BTreeMap<TableName, TablePlan>> {
        let mut topics = self.planner.named_topics();
        self.planner.find_topics(&self.source, &mut topics).await.pop().map_or(Ok(()), Err)?;
        let plans = self.planner.plans(&topics);
        if plans.is_empty() {
            bail!(NotFound, "no topic matches; `coldlog ls` lists those in the archive");
        }
        Ok(plans)
    }

    /// Mirrors the records that exist now. Returns the errors that left any table incomplete.
    pub async fn once(self: Arc<Self>) -> Result<Vec<Error>> {
        let plans = self.current_plans().await?;
        let mut workers = JoinSet::new();
        for plan in plans.into_values() {
            let mirror = self.clone();
            let maintainer = Maintainer::of(&self, &plan);
            workers.spawn(async move {
                let mut errors = Worker::new(mirror, Arc::new(plan)).once().await;
                if let Some(maintainer) = maintainer.filter(|_| errors.is_empty()) {
                    errors.extend(maintainer.once().await.err());
                }
                errors
            });
        }
        tokio::select! {
            errors = workers.join_all() => Ok(errors.concat()),
            () = self.poll_control_commands() => Ok(Vec::new()),
        }
    }

    /// Mirrors until `stopping` is cancelled. When the settings change, it commits and restarts with the new ones.
    pub async fn follow(mut self: Arc<Self>, stopping: &CancellationToken) {
        loop {
            let mut workers = JoinSet::new();
            let reporter = self.clone();
            let mut reports = std::pin::pin!(futures::future::maybe_done(reporter.publish_reports()));
            let next = tokio::select! {
                next = self.reopen_on_reload(stopping) => Some(next),
                _ = async { tokio::join!(self.poll_control_commands(), &mut reports, self.supervise_workers(&mut workers)) } => None,
                () = stopping.cancelled() => None,
            };
            self.stopping.cancel();
            if timeout(SHUTDOWN_TIMEOUT, workers.join_all()).await.is_err() {
                tracing::warn!("a commit cycle did not end in time, and its records will be read again");
            }
            // Let a running write of the report finish. A cancelled write could reach the store after the report is
            // deleted below, and bring it back.
            let _best_effort = timeout(LIVE_INTERVAL, reports).await;
            let Some(next) = next else { break };
            self = next;
        }
        // If the report cannot be deleted, `coldlog status` shows the mirror as silent.
        let _best_effort = timeout(LIVE_INTERVAL, MirrorReport::delete(&self.core.archive, &self.options.name)).await;
    }

    /// Waits for a valid change of the configuration, and returns a mirror that uses it.
    async fn reopen_on_reload(&self, stopping: &CancellationToken) -> Arc<Self> {
        let mut configs = self.configs.clone();
        let mut seen = self.config.clone();
        loop {
            if configs.changed().await.is_err() {
                // Without a configuration file, nothing is ever reloaded.
                return std::future::pending().await;
            }
            let before = std::mem::replace(&mut seen, configs.borrow_and_update().clone());
            if before != seen {
                let status = self.lakehouse.status.clone();
                match Self::with_core(self.core.clone(), configs.clone(), self.options.clone(), status, stopping).await
                {
                    Ok(next) => return next,
                    Err(error) => {
                        tracing::error!(%error, "the mirror's new settings are refused, and the old ones stay in force")
                    }
                }
            }
        }
    }

    /// Looks for new topics, and starts, updates and stops workers to match. Never returns.
    async fn supervise_workers(self: &Arc<Self>, workers: &mut JoinSet<()>) {
        let mut topics = self.planner.named_topics();
        let mut running = BTreeMap::<TableName, watch::Sender<Arc<TablePlan>>>::new();
        loop {
            for error in self.planner.find_topics(&self.source, &mut topics).await {
                coldlog_core::throttled_log::warn_throttled(format_args!("cannot look for new topics: {error}"));
            }
            let plans = self.planner.plans(&topics);
            self.lakehouse.status.retain(|table| plans.contains_key(table));
            running.retain(|table, _| plans.contains_key(table));
            for (name, plan) in plans.into_iter().map(|(name, plan)| (name, Arc::new(plan))) {
                let sender = running.entry(name).or_insert_with(|| {
                    let (sender, plans) = watch::channel(plan.clone());
                    workers.spawn(Worker::new(self.clone(), plan.clone()).follow(plans));
                    if let Some(maintainer) = Maintainer::of(self, &plan) {
                        workers.spawn(maintainer.follow());
                    }
                    self.new_table.notify_one();
                    sender
                });
                sender.send_if_modified(|known| std::mem::replace(known, plan.clone()) != plan);
            }
            tokio::time::sleep(self.interval).await;
        }
    }
}
