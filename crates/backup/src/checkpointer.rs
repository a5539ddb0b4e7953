//! Takes checkpoints of the cluster's settings and offsets.
//!
//! No request shows all partitions at one instant, and a transaction's markers reach its partitions one by one. A
//! checkpoint therefore reads the high watermarks, asks the coordinators whose markers are being written, and reads the
//! high watermarks again. It repeats this probe a few times, so that a restore finds one that no marker disturbed.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use coldlog_common::{
    error::{Error, Kind, Result},
    host_port::HostPort,
    runtime::{now_ms, with_timeout},
};
use coldlog_core::backup::{
    Checkpoint, CheckpointId, Checkpoints, DeletedTopic, GroupOffsets, PartitionOffsets, Probe, TopicState,
};
use coldlog_format::kafka::{Offset, PartitionId};
use coldlog_kafka_client::{ClusterLayout, OffsetKind};
use futures::future::join_all;
use tokio::time::Instant;

use crate::context::{Context, any_broker};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_PROBES: usize = 16;
/// No further probe begins after this time.
const PROBING_TIME: Duration = Duration::from_millis(500);
/// How long a group is kept after the coordinators last listed it. None lists a group while it changes coordinator.
const GROUP_GRACE_MS: i64 = 30_000;
/// How long after its retention has ended a deleted topic is still listed, so that its last segments are deleted.
const DELETED_TOPIC_GRACE_MS: u128 = 7 * 24 * 3600 * 1000;
const DENIED_ADVICE: &str = "; this user needs Describe and DescribeConfigs on the cluster, and Describe on groups";

pub struct Checkpointer {
    context: Arc<Context>,
    /// The newest checkpoint. The outer `None` means that it must be read from the archive.
    previous: Option<Option<(CheckpointId, Checkpoint)>>,
    /// The time since which each group of the previous checkpoint has not been listed.
    unlisted_since_ms: BTreeMap<String, i64>,
}

/// The probes of one checkpoint.
struct Probes {
    /// The high watermarks before the first probe, and after each one.
    ends: Vec<BTreeMap<PartitionId, Offset>>,
    probes: Vec<Probe>,
    group_error: Option<Error>,
}

impl Checkpointer {
    pub fn new(context: Arc<Context>) -> Self {
        Self { context, previous: None, unlisted_since_ms: BTreeMap::new() }
    }

    /// Forgets the previous checkpoint, because another process writes the next ones.
    pub fn stand_by(&mut self) {
        self.previous = None;
        self.context.state.lock().checkpoint_ms = None;
    }

    /// Takes a checkpoint, and stores it unless nothing has changed. Returns a sentence for each part that it lacks.
    pub async fn take(&mut self) -> Result<Vec<String>> {
        let context = self.context.clone();
        let checkpoints = Checkpoints(&context.node.archive);
        let previous = match self.previous.take() {
            Some(previous) => previous,
            None => checkpoints.newest().await?,
        };
        let described = self.describe(previous.as_ref()).await;
        let previous = self.previous.insert(previous);
        let (checkpoint, at_ms) = described?;
        let omissions = checkpoint.omissions.clone();
        if previous.as_ref().is_none_or(|(_, previous)| *previous != checkpoint) {
            // The newest name must be the newest checkpoint, even if this machine's clock is behind the last writer's.
            let at_ms = at_ms.max(previous.as_ref().map_or(0, |(id, _)| id.at_ms + 1));
            *previous = Some((checkpoints.write(checkpoint.clone(), at_ms).await?, checkpoint));
        }
        context.state.lock().checkpoint_ms = Some(at_ms);
        Ok(omissions)
    }

    async fn describe(&mut self, previous: Option<&(CheckpointId, Checkpoint)>) -> Result<(Checkpoint, i64)> {
        let context = self.context.clone();
        let client = &context.client;
        let layout = context.layout().await?;
        let broker = any_broker(&layout)?;
        let ids: Vec<PartitionId> = layout.partitions().map(|(id, _)| id).collect();
        let offsets = |kind| client.offsets(&layout, &ids, kind, REQUEST_TIMEOUT);
        let (settings, acls, quotas, starts, stable) = tokio::join!(
            context.settings(&layout),
            with_timeout(REQUEST_TIMEOUT, client.acls(broker)),
            with_timeout(REQUEST_TIMEOUT, client.quotas(broker)),
            offsets(OffsetKind::Start),
            offsets(OffsetKind::Stable)
        );
        let settings = settings?;
        let Probes { ends, mut probes, group_error } = self.probe(&layout, &ids).await;
        let at_ms = now_ms();

        // What cannot be read now is taken from the previous checkpoint, so that a failing cluster does not erase it.
        let earlier = previous.map(|(_, checkpoint)| checkpoint).filter(|checkpoint| checkpoint.cluster == layout.id);
        let mut omissions = Vec::new();
        let mut omit = |what: &str, error: &Error| {
            let advice = if error.kind == Kind::Denied { DENIED_ADVICE } else { "" };
            omissions.push(format!("cannot read {what}: {error}{advice}"));
        };
        let acls = acls.inspect_err(|error| omit("the ACLs", error));
        let quotas = quotas.inspect_err(|error| omit("the quotas", error));
        group_error.as_ref().inspect(|error| omit("all consumer groups", error));
        let unlisted = self.unlisted_groups(earlier, &probes, group_error.is_none());
        for probe in &mut probes {
            for (group, offsets) in &unlisted {
                probe.groups.entry(group.clone()).or_insert_with(|| offsets.clone());
            }
        }
        let earlier_topics: BTreeMap<_, _> =
            earlier.iter().flat_map(|it| &it.topics).map(|topic| (topic.id, topic)).collect();
        let mut topics = Vec::new();
        for (name, topic) in &layout.topics {
            let settings = match (settings.get(&topic.id), earlier_topics.get(&topic.id)) {
                (Some(Ok(settings)), _) => (**settings).clone(),
                (_, Some(earlier)) => earlier.settings.clone(),
                (unread, None) => {
                    let is_backed_up = crate::members::is_selected(&context.options.patterns, name);
                    let error = unread.and_then(|unread| unread.as_ref().err()).filter(|_| is_backed_up);
                    error.inspect(|error| omit(&format!("the settings of {name}"), error));
                    continue;
                }
            };
            let partition = |number| {
                let id = PartitionId { topic: name.clone(), topic_id: topic.id, number };
                let ends = ends.iter().map(|ends| ends.get(&id).copied()).collect::<Option<_>>()?;
                Some(PartitionOffsets { start: *starts.get(&id)?, stable: *stable.get(&id)?, ends })
            };
            topics.push(TopicState {
                name: name.clone(),
                id: topic.id,
                replicas: topic.partitions.iter().map(|partition| partition.replicas).min().unwrap_or(1),
                settings,
                partitions: (0..topic.partitions.len() as i32).map(partition).collect(),
            });
        }
        let checkpoint = Checkpoint {
            deleted_topics: self.deleted_topics(previous, &topics),
            cluster: layout.id.clone(),
            topics,
            probes,
            acls: acls.unwrap_or_else(|_| earlier.map(|it| it.acls.clone()).unwrap_or_default()),
            quotas: quotas.unwrap_or_else(|_| earlier.map(|it| it.quotas.clone()).unwrap_or_default()),
            omissions,
        };
        Ok((checkpoint, at_ms))
    }

    async fn probe(&self, layout: &ClusterLayout, ids: &[PartitionId]) -> Probes {
        let client = &self.context.client;
        let brokers: Vec<&HostPort> = layout.brokers.values().map(|broker| &broker.address).collect();
        let mut group_error =
            (!layout.has_all_coordinators).then(|| Error::new(Kind::Unavailable, "a coordinator is offline"));
        let lists: Vec<_> = brokers.iter().map(|broker| with_timeout(REQUEST_TIMEOUT, client.groups(broker))).collect();
        let listed = join_all(lists).await.into_iter();
        let listed: Vec<Vec<String>> =
            listed.map(|it| it.map_err(|error| group_error = Some(error)).unwrap_or_default()).collect();
        let has_groups = listed.iter().any(|groups| !groups.is_empty());
        let read_ends = || client.offsets(layout, ids, OffsetKind::End, REQUEST_TIMEOUT);
        let read_states = || {
            join_all(
                brokers
                    .iter()
                    .map(|broker| with_timeout(REQUEST_TIMEOUT, client.transactions(broker)))
                    .collect::<Vec<_>>(),
            )
        };
        let deadline = Instant::now() + PROBING_TIME;
        let mut ends = vec![read_ends().await];
        let mut probes = Vec::new();
        loop {
            let mut states = read_states().await;
            let reads = brokers
                .iter()
                .zip(&listed)
                .map(|(broker, groups)| with_timeout(REQUEST_TIMEOUT, client.group_offsets(broker, groups)));
            let offsets = join_all(reads.collect::<Vec<_>>()).await.into_iter();
            let groups =
                offsets.flat_map(|it| it.map_err(|error| group_error = Some(error)).unwrap_or_default()).collect();
            // A transaction may commit offsets, so its state must be known on both sides of reading them.
            if has_groups {
                states.extend(read_states().await);
            }
            let end = read_ends().await;
            let is_quiet = ends.last() == Some(&end);
            ends.push(end);
            let producers = || states.iter().flatten().flatten();
            let ending: BTreeSet<i64> = producers().filter(|(_, is_ending)| **is_ending).map(|(id, _)| *id).collect();
            let is_final = producers().next().is_none() || is_quiet && ending.is_empty();
            probes.push(Probe {
                steady_producers: producers().map(|(id, _)| *id).filter(|id| !ending.contains(id)).collect(),
                ending_producers: ending,
                has_all_producers: states.iter().all(Result::is_ok),
                groups,
            });
            if is_final || probes.len() == MAX_PROBES || Instant::now() >= deadline {
                return Probes { ends, probes, group_error };
            }
        }
    }

    /// Returns the groups of the earlier checkpoint that some probe lacks, and that may still exist.
    fn unlisted_groups(&mut self, earlier: Option<&Checkpoint>, probes: &[Probe], is_complete: bool) -> GroupOffsets {
        let now_ms = now_ms();
        let known = earlier.and_then(|earlier| earlier.probes.last()).into_iter().flat_map(|probe| &probe.groups);
        let unlisted = known.filter(|(group, _)| probes.iter().any(|probe| !probe.groups.contains_key(*group)));
        let mut unlisted: GroupOffsets = unlisted.map(|(group, offsets)| (group.clone(), offsets.clone())).collect();
        self.unlisted_since_ms.retain(|group, _| is_complete && unlisted.contains_key(group));
        unlisted.retain(|group, _| {
            now_ms - *self.unlisted_since_ms.entry(group.clone()).or_insert(now_ms) < GROUP_GRACE_MS
        });
        unlisted
    }

    /// Returns the topics that earlier checkpoints had, until retention has had time to delete their records.
    fn deleted_topics(
        &self,
        previous: Option<&(CheckpointId, Checkpoint)>,
        current: &[TopicState],
    ) -> Vec<DeletedTopic> {
        let Some((id, previous)) = previous else { return Vec::new() };
        let current: BTreeSet<_> = current.iter().map(|topic| topic.id).collect();
        let gone = previous.topics.iter().filter(|topic| !current.contains(&topic.id)).map(|topic| DeletedTopic {
            name: topic.name.clone(),
            id: topic.id,
            partitions: topic.partitions.len(),
            settings: topic.settings.clone(),
            last_checkpoint_ms: id.at_ms,
        });
        let may_have_records = |topic: &DeletedTopic| {
            let policy = self.context.node.archive.setup.policy(&topic.name).retention;
            let kept_for = if policy.is_set() { policy.age } else { topic.settings.retention().age };
            let age_ms = (now_ms() - topic.last_checkpoint_ms).max(0) as u128;
            kept_for.is_none_or(|kept_for| age_ms < kept_for.as_millis() + DELETED_TOPIC_GRACE_MS)
        };
        let earlier = previous.deleted_topics.iter().filter(|topic| !current.contains(&topic.id)).cloned();
        earlier.chain(gone).filter(may_have_records).collect()
    }
}
