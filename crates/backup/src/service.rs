//! Runs the loops of a backup process, and publishes its report.

use std::{sync::Arc, time::Duration};

use coldlog_common::{
    error::{Error, Kind, Result, bail},
    runtime::{now_ms, with_timeout},
};
use coldlog_core::{
    backup::mark_started,
    cluster::{BackupReport, StatusObject},
    gauges::Gauges,
    metrics::Stage,
    node::Node,
};
use coldlog_format::kafka::PartitionId;
use coldlog_kafka_client::{KafkaClient, OffsetKind};
use tokio::{
    task::JoinSet,
    time::{Instant, MissedTickBehavior, interval, sleep},
};
use tokio_util::sync::CancellationToken;

use crate::{
    checkpointer::Checkpointer,
    context::{BackupOptions, Context, REPORTED_AFTER_MS},
    follow::Follower,
    maintenance,
    members::{Members, is_selected},
    metrics,
};

const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(3);
const REPORT_INTERVAL: Duration = Duration::from_secs(5);
/// The age of a report at which the other processes take its partitions over.
const SILENT_AFTER: Duration = Duration::from_secs(20);
/// A fold begins early at this many bundled segments, because every reader holds them in memory.
const MAX_UNFOLDED_SEGMENTS: usize = 500_000;
/// How long a single run may go without storing anything before it gives up.
const STALL_LIMIT: Duration = Duration::from_secs(30);
const LAST_WRITE_TIMEOUT: Duration = Duration::from_secs(15);

/// A backup process.
pub struct Backup {
    context: Arc<Context>,
    started_ms: i64,
}

impl Backup {
    /// Creates the backup without contacting a broker. The node must not show bundled segments.
    pub fn new(node: Arc<Node>, client: KafkaClient, options: BackupOptions) -> Self {
        Self { context: Arc::new(Context::new(node, client, options)), started_ms: now_ms() }
    }

    /// Returns the process's metrics.
    pub fn gauges(&self) -> Gauges {
        metrics::gauges(&self.context, self.started_ms)
    }

    /// Checks that the brokers answer and may write to the archive. Returns the patterns that match none of their
    /// topics.
    pub async fn check(&self) -> Result<Vec<String>> {
        let layout = self.context.layout().await?;
        let patterns = self.context.options.patterns.iter();
        let unmatched = patterns.filter(|pattern| layout.topics.keys().all(|topic| !pattern.matches(topic.as_str())));
        Ok(unmatched.map(|pattern| pattern.as_str().into()).collect())
    }

    /// Follows the cluster until `stop` is cancelled, and then stores what it has fetched.
    pub async fn run(&self, stop: CancellationToken) -> Result<()> {
        let context = &self.context;
        mark_started(&context.node.archive).await?;
        context.record("publish its report", Stage::Control, exchange_reports(context).await);
        let mut tasks = JoinSet::new();
        tasks.spawn(publish_reports(context.clone()));
        tasks.spawn(take_checkpoints(context.clone()));
        tasks.spawn(maintain(context.clone()));
        let mut follower = Follower::new(context.clone());
        let follow = async {
            while !stop.is_cancelled() {
                follower.cycle(false).await;
            }
            follower.cycle(true).await;
        };
        let give_up = async {
            stop.cancelled().await;
            sleep(LAST_WRITE_TIMEOUT).await;
        };
        tokio::select! {
            () = follow => {}
            () = give_up => tracing::warn!("stopping without the last batches, which the next run fetches again"),
            Some(Err(error)) = tasks.join_next() => return Err(Error::new(Kind::Unavailable, error)),
        }
        tasks.shutdown().await;
        context.node.notifications.flush().await;
        with_timeout(
            REPORT_INTERVAL,
            BackupReport { has_stopped: true, ..report(context) }.write(&context.node.archive),
        )
        .await
    }

    /// Backs up the records that the cluster has now, and folds them. Returns the number of partitions, the bytes that
    /// it stored, and a sentence for each thing that it could not back up.
    pub async fn run_once(&self) -> Result<(usize, u64, Vec<String>)> {
        let context = &self.context;
        mark_started(&context.node.archive).await?;
        let mut problems = Checkpointer::new(context.clone()).take().await?;
        let layout = context.layout().await?;
        let ids = layout.partitions().map(|(id, _)| id).filter(|id| is_selected(&context.options.patterns, &id.topic));
        let ids: Vec<PartitionId> = ids.collect();
        let ends = context.client.offsets(&layout, &ids, OffsetKind::End, STALL_LIMIT).await;
        let mut follower = Follower::new(context.clone());
        let mut progress = (None, Instant::now());
        loop {
            follower.cycle(false).await;
            // A topic that was created during the run is left to the next one.
            let behind: Vec<_> = follower.behind(&ends).filter(|(id, _)| layout.partition(id).is_some()).collect();
            let state = context.state.lock();
            let failure = state.failures.values().next().map(|(_, error)| error);
            if behind.is_empty() && failure.is_none() {
                break;
            }
            let stored: Vec<_> = state
                .partitions
                .iter()
                .filter(|it| behind.iter().any(|(id, _)| it.name == (*id).into()))
                .map(|it| it.end)
                .collect();
            if progress.0.as_ref() != Some(&stored) {
                progress = (Some(stored), Instant::now());
            } else if progress.1.elapsed() > STALL_LIMIT {
                if let Some(error) = failure {
                    bail!(Unavailable, "cannot follow the cluster: {error}");
                }
                problems.extend(behind.into_iter().map(|(id, error)| match error {
                    Some(error) => format!("cannot back up {id}: {error}"),
                    None => format!("cannot back up {id}: its uploads are paused, or its leader returns no records"),
                }));
                break;
            }
        }
        problems.extend(maintenance::run(context).await.err().map(|error| error.to_string()));
        context.node.notifications.flush().await;
        let state = context.state.lock();
        let missed = state.partitions.iter().filter(|partition| partition.missed > 0);
        problems.extend(missed.map(|it| {
            format!(
                "Kafka deleted {} offsets of {}-{} before they were backed up",
                it.missed, it.name.topic, it.name.number
            )
        }));
        Ok((state.partitions.len(), state.bundled_bytes, problems))
    }
}

fn report(context: &Context) -> BackupReport {
    let at_ms = now_ms();
    let state = context.state.lock();
    let lasting = state.failures.iter().filter(|(_, (since_ms, _))| at_ms - since_ms >= REPORTED_AFTER_MS);
    BackupReport {
        name: context.options.name.clone(),
        version: env!("CARGO_PKG_VERSION").into(),
        at_ms,
        silent_after_ms: SILENT_AFTER.as_millis() as i64,
        has_stopped: false,
        cluster: state.cluster.clone(),
        contact_ms: state.contact_ms,
        patterns: context.options.patterns.iter().map(|pattern| pattern.as_str().into()).collect(),
        checkpoint_ms: state.checkpoint_ms,
        // The figures of a process that cannot reach the brokers are outdated.
        partitions: if at_ms - state.contact_ms < REPORTED_AFTER_MS { state.partitions.clone() } else { Vec::new() },
        problems: lasting
            .map(|(task, (_, error))| format!("cannot {task}: {}", Stage::Upload.failure(error).message))
            .collect(),
    }
}

/// Publishes this process's report, and learns from the other reports which processes share the work.
async fn exchange_reports(context: &Context) -> Result<()> {
    let archive = &context.node.archive;
    let own = report(context);
    let cluster = own.cluster.clone();
    let ((), reports) =
        tokio::try_join!(own.write(archive), BackupReport::read_others(archive, &context.options.name))?;
    // A process that cannot reach the brokers must not keep its partitions from one that can.
    let is_working = |other: &&BackupReport| {
        other.is_live(now_ms()) && other.cluster == cluster && other.at_ms - other.contact_ms < REPORTED_AFTER_MS
    };
    let BackupOptions { name, patterns, .. } = &context.options;
    context.state.lock().members = Members::new(name, patterns, reports.iter().filter(is_working));
    Ok(())
}

async fn publish_reports(context: Arc<Context>) {
    loop {
        sleep(REPORT_INTERVAL).await;
        context.record("publish its report", Stage::Control, exchange_reports(&context).await);
    }
}

async fn take_checkpoints(context: Arc<Context>) {
    let mut checkpointer = Checkpointer::new(context.clone());
    let mut ticks = interval(CHECKPOINT_INTERVAL);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        let omissions = match context.members().is_first() {
            true => checkpointer.take().await,
            false => {
                checkpointer.stand_by();
                Ok(Vec::new())
            }
        };
        let outcome =
            omissions.and_then(|all| all.first().map_or(Ok(()), |first| Err(Error::new(Kind::Refused, first))));
        context.record("take a complete checkpoint", Stage::Upload, outcome);
    }
}

async fn maintain(context: Arc<Context>) {
    let interval = context.options.fold_interval;
    // A process that keeps being restarted must still fold.
    let mut due = Instant::now() + interval.min(Duration::from_secs(60));
    loop {
        sleep(Duration::from_secs(1)).await;
        if Instant::now() >= due || context.state.lock().unfolded_segments >= MAX_UNFOLDED_SEGMENTS {
            due = Instant::now() + interval;
            context.state.lock().unfolded_segments = 0;
            context.record("fold bundles or apply retention", Stage::Maintenance, maintenance::run(&context).await);
        }
    }
}
