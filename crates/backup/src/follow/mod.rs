//! Follows this process's partitions, and writes their new batches as bundles.
//!
//! Each cycle fetches for a few seconds while the previous cycle's bundle is written. A partition whose bundle fails
//! loses its cursor, and a new one resumes from what the archive has. No later batch can therefore overtake a lost one.

mod cursor;
mod fetch;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use coldlog_common::{
    error::{Error, Result},
    runtime::{now_ms, with_timeout},
};
use coldlog_core::{backup::write_bundle, cluster::BackedUpPartition, metrics::Stage};
use coldlog_format::{
    kafka::{ClusterId, Offset, PartitionId},
    segment::PartitionFact,
};
use coldlog_kafka_client::{ClusterLayout, OffsetKind};
use futures::future::join_all;
use tokio::{
    sync::Semaphore,
    task::JoinSet,
    time::{Instant, sleep_until, timeout_at},
};

use self::cursor::{Cursor, Need, Sealed};
use crate::context::{Context, REPORTED_AFTER_MS};

/// The time between two bundles.
const CYCLE: Duration = Duration::from_millis(2500);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const WRITE_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a partition waits after its store failed, so that it does not slow the others in every cycle.
const STORE_RETRY_DELAY: Duration = Duration::from_secs(10);
const PARALLEL_OPENS: usize = 32;
const VERSION_CHECK_INTERVAL_MS: i64 = 15_000;

pub struct Follower {
    context: Arc<Context>,
    partitions: BTreeMap<PartitionId, Followed>,
    opening: JoinSet<(PartitionId, Result<Cursor>)>,
    open_slots: Arc<Semaphore>,
    /// The latest layout, and the time of the request for it.
    layout: Option<(Arc<ClusterLayout>, Instant)>,
}

/// A partition that is assigned to this process.
#[derive(Default)]
struct Followed {
    cursor: Option<Cursor>,
    is_opening: bool,
    needs_new_version: bool,
    retry_at: Option<Instant>,
    /// The time at which the partition began to fail, and its latest error.
    failure: Option<(i64, Error)>,
    missed: u64,
}

impl Followed {
    fn fail(&mut self, context: &Context, id: &PartitionId, error: Error) {
        context.node.metrics.record_error(Stage::Upload, Some(&id.topic), &error);
        self.failure = Some((self.failure.as_ref().map_or_else(now_ms, |(since_ms, _)| *since_ms), error));
    }

    fn fail_in_store(&mut self, context: &Context, id: &PartitionId, error: Error) {
        self.cursor = None;
        self.retry_at = Some(Instant::now() + STORE_RETRY_DELAY);
        self.fail(context, id, error);
    }
}

impl Follower {
    pub fn new(context: Arc<Context>) -> Self {
        let open_slots = Arc::new(Semaphore::new(PARALLEL_OPENS));
        Self { context, partitions: BTreeMap::new(), opening: JoinSet::new(), open_slots, layout: None }
    }

    /// Stores what the previous cycle fetched. Meanwhile it fetches, unless `is_last` is true.
    pub async fn cycle(&mut self, is_last: bool) {
        let context = self.context.clone();
        let cluster = context.state.lock().cluster.clone();
        let sealed = self.partitions.values_mut().filter_map(|it| it.cursor.as_mut().map(Cursor::seal)).collect();
        let fetch = async {
            if !is_last {
                self.fetch().await;
            }
        };
        let (written, ()) = tokio::join!(write(&context, cluster.as_ref(), sealed), fetch);
        for (sealed, outcome) in written {
            self.commit(sealed, outcome).await;
        }
        self.check_one_log_version().await;
        self.publish();
    }

    /// Drops a compacted partition's cursor if another writer has switched readers to a later log version, where they
    /// would never see this cursor's records. The partitions take turns, so that the requests do not grow with them.
    async fn check_one_log_version(&mut self) {
        let due = self.cursors().filter(|it| it.settings.is_compacted() && it.unfinished_version.is_none());
        let due = due.filter(|it| now_ms() - it.version_checked_ms > VERSION_CHECK_INTERVAL_MS);
        let Some(id) = due.min_by_key(|it| it.version_checked_ms).map(|it| it.id.clone()) else { return };
        let view = with_timeout(CYCLE, self.context.node.index.partition(&id).confirmed_view()).await;
        let Some(followed) = self.partitions.get_mut(&id) else { return };
        followed.cursor.take_if(|cursor| {
            cursor.version_checked_ms = now_ms();
            view.is_ok_and(|view| view.facts().complete_version() > cursor.position.version)
        });
    }

    /// Returns the partitions that are not stored up to these offsets, each with its latest error.
    pub fn behind<'a>(
        &'a self,
        ends: &'a BTreeMap<PartitionId, Offset>,
    ) -> impl Iterator<Item = (&'a PartitionId, Option<&'a Error>)> {
        let is_done = |id, followed: &Followed| {
            let cursor = followed.cursor.as_ref().filter(|cursor| cursor.unfinished_version.is_none());
            cursor.zip(ends.get(id)).is_some_and(|(cursor, end)| cursor.stored.end >= *end)
        };
        let behind = self.partitions.iter().filter(move |(id, followed)| !is_done(*id, followed));
        behind.map(|(id, followed)| (id, followed.failure.as_ref().map(|(_, error)| error)))
    }

    async fn fetch(&mut self) {
        let deadline = Instant::now() + CYCLE;
        let context = self.context.clone();
        let prepared = self.prepare(deadline).await;
        let Some(layout) = context.record("follow the cluster", Stage::Upload, prepared) else {
            return sleep_until(deadline).await;
        };
        let is_due = |cursor: &&mut Cursor| {
            cursor.need.is_none() && context.node.control.check_not_paused(&cursor.id.topic).is_ok()
        };
        let cursors = self.partitions.values_mut().filter_map(|it| it.cursor.as_mut()).filter(is_due);
        let (failed, is_full) = fetch::fetch_until(&context.client, &layout, cursors, deadline).await;
        if let Some((id, error)) = failed.first() {
            tracing::debug!(partition = %id, %error, count = failed.len(), "cannot fetch");
            self.layout = None;
        }
        for (id, error) in failed {
            self.partitions.entry(id.clone()).or_default().fail(&context, &id, error);
        }
        if !is_full && self.cursors().all(|cursor| cursor.need.is_none()) {
            sleep_until(deadline).await;
        }
    }

    fn cursors(&self) -> impl Iterator<Item = &Cursor> {
        self.partitions.values().filter_map(|followed| followed.cursor.as_ref())
    }

    /// Brings the set of cursors and their positions up to date with the cluster.
    async fn prepare(&mut self, deadline: Instant) -> Result<Arc<ClusterLayout>> {
        let context = self.context.clone();
        // An override may be the only setting that encrypts a topic.
        context.node.control.recent_state().await?;
        let layout = match self.layout.clone().filter(|(_, at)| at.elapsed() < CYCLE) {
            Some((layout, _)) => layout,
            None => {
                let at = Instant::now();
                self.layout.insert((Arc::new(context.layout().await?), at)).0.clone()
            }
        };
        self.assign(&layout).await?;
        // With nothing else to do, this waits for the new cursors, so that they do not lose a cycle.
        let wait_until = if self.cursors().next().is_none() { deadline - CYCLE / 2 } else { Instant::now() };
        while let Ok(Some(opened)) = timeout_at(wait_until, self.opening.join_next()).await {
            let (id, cursor) = opened.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()));
            let Some(followed) = self.partitions.get_mut(&id).filter(|followed| followed.is_opening) else { continue };
            followed.is_opening = false;
            match cursor {
                Ok(cursor) => {
                    followed.cursor = Some(cursor);
                    followed.needs_new_version = false;
                }
                Err(error) => followed.fail_in_store(&context, &id, error),
            }
        }
        self.reset_positions(&layout).await;
        Ok(layout)
    }

    /// Drops the partitions that are no longer this process's, and starts to open a cursor for each that lacks one.
    async fn assign(&mut self, layout: &Arc<ClusterLayout>) -> Result<()> {
        let context = &self.context;
        let settings = context.settings(layout).await?;
        let members = context.members();
        let is_enabled: BTreeSet<_> =
            layout.topics.keys().filter(|topic| context.node.archive.setup.policy(topic).enabled).collect();
        let assigned =
            layout.partitions().map(|(id, _)| id).filter(|id| is_enabled.contains(&id.topic) && members.owns(id));
        let assigned: BTreeSet<PartitionId> = assigned.collect();
        self.partitions.retain(|id, _| assigned.contains(id));
        for id in assigned {
            let followed = self.partitions.entry(id.clone()).or_default();
            followed.needs_new_version |=
                followed.cursor.take_if(|cursor| cursor.need == Some(Need::NewVersion)).is_some();
            match (settings.get(&id.topic_id).cloned(), &mut followed.cursor) {
                (Some(Ok(settings)), Some(cursor)) => cursor.settings = settings,
                (Some(Ok(settings)), None) if !followed.is_opening && followed.retry_at < Some(Instant::now()) => {
                    followed.is_opening = true;
                    let needs_new_version = followed.needs_new_version;
                    let context = context.clone();
                    let layout = layout.clone();
                    let slots = self.open_slots.clone();
                    self.opening.spawn(async move {
                        let _slot = slots.acquire().await;
                        (id.clone(), Cursor::open(&context, &layout, id, settings, needs_new_version).await)
                    });
                }
                (Some(Err(error)), None) => followed.fail(context, &id, error),
                _ => {}
            }
        }
        Ok(())
    }

    /// Moves the cursors whose position the leader does not have.
    async fn reset_positions(&mut self, layout: &ClusterLayout) {
        let ids: Vec<PartitionId> =
            self.cursors().filter(|it| it.need == Some(Need::Reset)).map(|it| it.id.clone()).collect();
        let lookup = |kind| self.context.client.offsets(layout, &ids, kind, REQUEST_TIMEOUT);
        let (starts, ends) = tokio::join!(lookup(OffsetKind::Start), lookup(OffsetKind::End));
        for id in ids {
            let Some(Followed { cursor: Some(cursor), missed, .. }) = self.partitions.get_mut(&id) else { continue };
            let Some((start, end)) = starts.get(&id).zip(ends.get(&id)) else {
                // The next fetch shows why the leader does not answer.
                cursor.need = None;
                continue;
            };
            let newly_missed = cursor.reset(*start, *end);
            if newly_missed > 0 {
                let (first, last) = (*start - newly_missed as i64, *start - 1);
                tracing::error!(partition = %id, "Kafka deleted offsets {first} to {last} before they were backed up");
                *missed += newly_missed;
            }
        }
    }

    /// Applies the outcome of a bundle to one of its partitions.
    async fn commit(&mut self, sealed: Sealed, outcome: Result<()>) {
        let context = &self.context;
        let Some(followed) = self.partitions.get_mut(&sealed.id) else { return };
        let Some(cursor) = followed.cursor.as_mut().filter(|cursor| cursor.token == sealed.token) else { return };
        if let Err(error) = outcome {
            return followed.fail_in_store(context, &sealed.id, error);
        }
        if std::mem::replace(&mut cursor.stored, sealed.progress) != sealed.progress {
            followed.failure = None;
        }
        if let Some(fact @ PartitionFact::Version { cleaned_until, .. }) = cursor.unfinished_version
            && cursor.stored.end >= cleaned_until
        {
            match context.node.index.partition(&sealed.id).record_fact(fact).await {
                Ok(()) => cursor.unfinished_version = None,
                Err(error) => followed.fail(context, &sealed.id, error),
            }
        }
    }

    /// Updates the partitions in the process's report.
    fn publish(&self) {
        let describe = |(id, followed): (&PartitionId, &Followed)| {
            let lasting = followed.failure.as_ref().filter(|(since_ms, _)| now_ms() - since_ms >= REPORTED_AFTER_MS);
            BackedUpPartition {
                name: id.into(),
                end: followed.cursor.as_ref().map(|cursor| cursor.stored.end),
                at_risk: followed.cursor.as_ref().and_then(Cursor::at_risk),
                missed: followed.missed,
                error: lasting.map(|(_, error)| Stage::Upload.failure(error).message),
            }
        };
        let partitions: Vec<_> = self.partitions.iter().map(describe).collect();
        let first_error =
            |all: &[BackedUpPartition]| all.iter().find_map(|it| Some((it.name.clone(), it.error.clone()?)));
        let previous = std::mem::replace(&mut self.context.state.lock().partitions, partitions.clone());
        if let Some((name, error)) = first_error(&partitions).filter(|now| Some(now) != first_error(&previous).as_ref())
        {
            tracing::warn!(%error, "cannot back up {}-{}; retrying", name.topic, name.number);
        }
    }
}

/// Writes one bundle for each store that gets batches. Returns each partition with the outcome of its bundle.
async fn write(context: &Context, cluster: Option<&ClusterId>, all: Vec<Sealed>) -> Vec<(Sealed, Result<()>)> {
    let Some(cluster) = cluster else { return Vec::new() };
    let node = &context.node;
    let mut by_store = BTreeMap::<Option<String>, Vec<Sealed>>::new();
    for sealed in all {
        let store = (!sealed.batches.is_empty()).then(|| node.archive.setup.policy(&sealed.id.topic).store);
        by_store.entry(store).or_default().push(sealed);
    }
    let write_one = |(store, mut all): (Option<String>, Vec<Sealed>)| async move {
        let batches: Vec<_> = all.iter_mut().flat_map(|sealed| std::mem::take(&mut sealed.batches)).collect();
        let count = batches.len();
        let bytes: u64 = batches.iter().map(|batches| batches.size()).sum();
        let outcome = match store {
            Some(store) => {
                with_timeout(WRITE_TIMEOUT, write_bundle(node, cluster, &context.options.name, &store, batches)).await
            }
            None => Ok(()),
        };
        if outcome.is_ok() {
            let mut state = context.state.lock();
            state.unfolded_segments += count;
            state.bundled_bytes += bytes;
        }
        all.into_iter().map(|sealed| (sealed, outcome.clone())).collect::<Vec<_>>()
    };
    join_all(by_store.into_iter().map(write_one).collect::<Vec<_>>()).await.into_iter().flatten().collect()
}
