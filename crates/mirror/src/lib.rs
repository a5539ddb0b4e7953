//! Keeps Iceberg tables of topics. docs/mirror.md is its reference.
//!
//! A table's progress is part of each commit, and each commit is fenced on the snapshot before it. That is the whole of
//! "exactly once": there is no lock, no leader and no local state. Decoding, Parquet and catalogs are blocking code,
//! which runs on `Threads`.

mod appender;
mod board;
mod catalog;
mod cdc;
pub mod config;
mod decode;
pub mod diagnosis;
mod divergence;
mod epochs;
mod http;
mod identity;
mod layout;
mod lease;
mod library_errors;
mod partitioning;
mod plan;
mod progress;
mod rejects;
mod replace;
mod report;
mod reprocess;
mod restored;
mod round;
mod rows;
mod rule_checks;
pub mod settings;
mod sink;
mod source;
mod table;
mod threads;
mod throttle;
mod upkeep;
mod worker;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use coldlog_common::{
    error::{Error, Result, bail},
    runtime::blocking,
};
use coldlog_core::{cluster::mirrors::Report, control::Limiter, node::Node};
use coldlog_format::kafka::Topic;
use tokio::{
    sync::{Notify, watch},
    task::JoinSet,
    time::timeout,
};
use tokio_util::sync::CancellationToken;

pub use self::{
    board::{Board, CauseCount, Totals},
    catalog::{Lake, TableName},
    cdc::{Comparison, DifferenceKind, compare, live_view},
    partitioning::Partitioning,
    reprocess::{Reprocessed, Scope},
    rows::{Declared, Filter},
    settings::{Config, Settings},
    upkeep::orphans,
};
use self::{
    decode::Registry,
    plan::Plan,
    settings::{Format, Options},
    source::{Brokers, Source},
    threads::{Threads, wait},
    upkeep::Keeper,
    worker::Worker,
};

/// Each can hold about 100 MiB.
const ROUNDS_AT_ONCE: usize = 2;
const LIVE_INTERVAL: Duration = Duration::from_secs(5);
const ARCHIVE_INTERVAL: Duration = Duration::from_secs(30);
/// A round that is cut off after this loses nothing but its work.
const STOP_WITHIN: Duration = Duration::from_secs(20);

pub struct Mirror {
    /// Receives the configuration again after each reload.
    configs: watch::Receiver<Config>,
    /// The configuration that this mirror was opened with.
    config: Config,
    settings: Settings,
    options: Options,
    interval: Duration,
    source: Source,
    registry: Option<Registry>,
    checked_sources: cdc::checks::Sources,
    lake: Arc<Lake>,
    threads: Threads,
    upkeep_thread: Threads,
    /// Of bytes, and of records.
    limiters: [Limiter; 2],
    /// Changes when an operator has changed anything.
    news: watch::Sender<()>,
    new_table: Notify,
    stopping: CancellationToken,
}

impl Mirror {
    /// Refuses what can be seen to be wrong without asking a catalog or a broker.
    pub async fn open(
        node: Arc<Node>,
        mut configs: watch::Receiver<Config>,
        options: Options,
        board: Arc<Board>,
        stopping: &CancellationToken,
    ) -> Result<Arc<Self>> {
        let config = configs.borrow_and_update().clone();
        let stopping = stopping.child_token();
        blocking(move || {
            let settings = config.mirror.clone();
            let bootstrap = if options.brokers.is_empty() { &settings.brokers.bootstrap } else { &options.brokers };
            let brokers = (!bootstrap.is_empty()).then(|| Brokers::new(&settings.brokers, bootstrap)).transpose()?;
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
                bail!(Config, "--per-table and --apply-interval go with --format debezium");
            }
            if let Some(format) =
                formats.find(|format| matches!(format, Format::Avro | Format::Protobuf) && registry.is_none())
            {
                bail!(Config, "{} needs a schema registry; give --registry URL, or a url in [registry]", format.name());
            }
            for plan in plan::plans(&options, &settings.tables, &named_topics(&options, &settings)).into_values() {
                if let Some(why) = plan.clash {
                    bail!(Config, "{why}");
                }
                let is_refused =
                    |topic: &&Topic| !plan.rule.allows_plaintext && node.archive.policy(topic).encryption_key.is_some();
                plan.topics.iter().find(is_refused).map_or(Ok(()), |topic| Err(plan::encrypted(topic)))?;
            }
            Ok(Arc::new(Self {
                interval: options.interval.unwrap_or(if brokers.is_some() { LIVE_INTERVAL } else { ARCHIVE_INTERVAL }),
                checked_sources: cdc::checks::Sources::new(&settings, &options)?,
                lake: Lake::open(&config, &options.place, board, true)?,
                source: Source { node, brokers },
                threads: Threads::new(ROUNDS_AT_ONCE),
                upkeep_thread: Threads::new(1),
                limiters: Default::default(),
                configs,
                config: config.clone(),
                news: watch::Sender::new(()),
                new_table: Notify::new(),
                settings,
                options,
                registry,
                stopping,
            }))
        })
        .await
    }

    /// Adds those that globs match now. Gives why some may be missing.
    async fn find_topics(&self, topics: &mut BTreeSet<Topic>) -> Vec<Error> {
        let patterns = plan::patterns(&self.options, &self.settings.tables);
        if patterns.iter().all(|pattern| Topic::new(pattern.as_str()).is_ok()) {
            return Vec::new();
        }
        let mut listings = vec![self.source.node.index.topic_names().await];
        if let Some(brokers) = &self.source.brokers {
            listings.push(brokers.topic_names().await);
        }
        let is_wanted = |topic: &&Topic| patterns.iter().any(|pattern| pattern.matches(topic.as_str()));
        topics.extend(listings.iter().flatten().flatten().filter(is_wanted).cloned());
        listings.into_iter().filter_map(Result::err).collect()
    }

    /// Whether a topic would be mirrored as a table of a database.
    fn captures(&self, topic: &Topic) -> bool {
        plan::patterns(&self.options, &self.settings.tables).iter().any(|pattern| pattern.matches(topic.as_str()))
            && plan::rule_of(&self.options, &self.settings.tables, topic).format == Format::Debezium
    }

    /// The tables of the topics that match now, of which there has to be one.
    async fn plans_now(&self) -> Result<BTreeMap<TableName, Plan>> {
        let mut topics = named_topics(&self.options, &self.settings);
        self.find_topics(&mut topics).await.pop().map_or(Ok(()), Err)?;
        let plans = plan::plans(&self.options, &self.settings.tables, &topics);
        if plans.is_empty() {
            bail!(NotFound, "no topic matches; `coldlog ls` lists those in the archive");
        }
        Ok(plans)
    }

    /// Gives what kept any table from being complete.
    pub async fn once(self: Arc<Self>) -> Result<Vec<Error>> {
        let plans = self.plans_now().await?;
        let mut workers = JoinSet::new();
        for plan in plans.into_values() {
            let mirror = self.clone();
            let keeper = Keeper::of(&self, &plan);
            workers.spawn(async move {
                let mut errors = Worker::new(mirror, Arc::new(plan)).once().await;
                if let Some(keeper) = keeper.filter(|_| errors.is_empty()) {
                    errors.extend(keeper.once().await.err());
                }
                errors
            });
        }
        tokio::select! {
            errors = workers.join_all() => Ok(errors.concat()),
            () = self.hear() => Ok(Vec::new()),
        }
    }

    /// Until it is stopped. When its settings change, it commits and begins again with the new ones.
    pub async fn follow(mut self: Arc<Self>, stopping: &CancellationToken) {
        let node = self.source.node.clone();
        loop {
            let mut workers = JoinSet::new();
            let next = tokio::select! {
                next = self.successor(stopping) => Some(next),
                _ = async { tokio::join!(self.hear(), self.tell(), self.keep_workers(&mut workers)) } => None,
                () = stopping.cancelled() => None,
            };
            self.stopping.cancel();
            if timeout(STOP_WITHIN, workers.join_all()).await.is_err() {
                tracing::warn!("a round did not end in time, and its records will be read again");
            }
            let Some(next) = next else { break };
            self = next;
        }
        let _it_then_shows_as_silent = timeout(LIVE_INTERVAL, Report::delete(&node.archive, &self.options.name)).await;
    }

    async fn successor(&self, stopping: &CancellationToken) -> Arc<Self> {
        let node = &self.source.node;
        let mut configs = self.configs.clone();
        let mut seen = self.config.clone();
        loop {
            if configs.changed().await.is_err() {
                // Without a configuration file, nothing is ever reloaded.
                return std::future::pending().await;
            }
            let before = std::mem::replace(&mut seen, configs.borrow_and_update().clone());
            if before != seen {
                let board = self.lake.board.clone();
                match Self::open(node.clone(), configs.clone(), self.options.clone(), board, stopping).await {
                    Ok(next) => return next,
                    Err(error) => {
                        tracing::error!(%error, "the mirror's new settings are refused, and the old ones stay in force")
                    }
                }
            }
        }
    }

    /// Never ends.
    async fn keep_workers(self: &Arc<Self>, workers: &mut JoinSet<()>) {
        let mut topics = named_topics(&self.options, &self.settings);
        let mut running = BTreeMap::<TableName, watch::Sender<Arc<Plan>>>::new();
        loop {
            for error in self.find_topics(&mut topics).await {
                coldlog_core::auth::complain(format_args!("cannot look for new topics: {error}"));
            }
            let plans = plan::plans(&self.options, &self.settings.tables, &topics);
            self.lake.board.retain(|table| plans.contains_key(table));
            running.retain(|table, _| plans.contains_key(table));
            for (name, plan) in plans.into_iter().map(|(name, plan)| (name, Arc::new(plan))) {
                let sender = running.entry(name).or_insert_with(|| {
                    let (sender, plans) = watch::channel(plan.clone());
                    workers.spawn(Worker::new(self.clone(), plan.clone()).follow(plans));
                    if let Some(keeper) = Keeper::of(self, &plan) {
                        workers.spawn(keeper.follow());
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

/// Those that need no listing to be found.
fn named_topics(options: &Options, settings: &Settings) -> BTreeSet<Topic> {
    plan::patterns(options, &settings.tables)
        .into_iter()
        .filter_map(|pattern| Topic::new(pattern.as_str()).ok())
        .collect()
}
