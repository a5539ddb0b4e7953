//! Finds the topics to restore, and what the archive has of them.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use coldlog_common::error::{Context, Result, bail};
use coldlog_core::{
    backup::{Checkpoint, CheckpointId, Checkpoints, PartitionOffsets, TopicSettings, TopicState},
    index::{ArchivedTopic, Index, IndexView, Lineage, Partition},
    policy::Pattern,
    read::Reader,
};
use coldlog_format::{
    kafka::{Offset, PartitionId, Topic, Uuid, epochs::Epochs},
    segment::Origin,
};
use coldlog_kafka_client::ClusterLayout;
use futures::{StreamExt, TryStreamExt, stream};

use super::{PARALLEL_PARTITIONS, format_time};
use crate::members::is_selected;

/// The most checkpoints that are searched for a point that splits no transaction.
const MAX_CHECKPOINTS: usize = 20;
/// If Kafka tiered new records this long after the last checkpoint, the backup had stopped.
const BACKUP_STOPPED_AFTER_MS: i64 = 60_000;
const DEFAULT_REPLICAS: usize = 3;

/// The part of an archive that a restore uses.
pub struct Source {
    /// The last checkpoints of one cluster, newest first.
    pub checkpoints: Vec<(CheckpointId, Checkpoint)>,
    /// True if the checkpoints are too old to say where the partitions end.
    pub has_backup_stopped: bool,
    pub topics: Vec<SourceTopic>,
    /// A sentence for each topic that cannot be restored in full.
    pub losses: Vec<String>,
}

pub struct SourceTopic {
    pub name: Topic,
    pub id: Uuid,
    pub replicas: usize,
    pub settings: TopicSettings,
    pub partitions: Vec<SourcePartition>,
}

pub struct SourcePartition {
    pub partition: Arc<Partition>,
    pub view: Arc<IndexView>,
    pub lineage: Arc<Lineage>,
}

impl SourcePartition {
    pub fn archived_end(&self) -> Offset {
        self.lineage.offsets().map_or(Offset::ZERO, |archived| archived.end)
    }
}

impl Source {
    /// Loads the selected topics as they were at `until_ms`, or last.
    pub async fn load(
        index: &Index,
        reader: &Arc<Reader>,
        target: &ClusterLayout,
        patterns: &[Pattern],
        until_ms: Option<i64>,
    ) -> Result<Self> {
        let checkpoints = last_checkpoints(Checkpoints(&index.archive), target, patterns, until_ms).await?;
        let mut source = Self { checkpoints, has_backup_stopped: false, topics: Vec::new(), losses: Vec::new() };
        let mut topics = Vec::new();
        if let Some((id, newest)) = source.checkpoints.first() {
            let selected = newest.topics.iter().filter(|topic| is_selected(patterns, &topic.name));
            let load = selected.map(async |state| {
                let partitions = load_partitions(index, reader, &state.name, state.id, state.partitions.len()).await?;
                let is_beyond = |(partition, offsets): (&SourcePartition, &Option<PartitionOffsets>)| {
                    let end = offsets.as_ref().and_then(|offsets| offsets.ends.last().copied());
                    let tiered = partition.view.own_segments().filter(|entry| entry.origin == Origin::Plugin);
                    tiered.last().is_some_and(|last| {
                        Some(last.key.end) > end && last.stored_at_ms > id.at_ms + BACKUP_STOPPED_AFTER_MS
                    })
                };
                let has_moved_on = partitions.iter().zip(&state.partitions).any(is_beyond)
                    || until_ms.is_none() && has_tiered_successor(index, target, state).await?;
                let settings = state.settings.clone();
                let topic = SourceTopic {
                    name: state.name.clone(),
                    id: state.id,
                    replicas: state.replicas,
                    settings,
                    partitions,
                };
                Result::<_>::Ok((topic, has_moved_on))
            });
            let loaded: Vec<_> = stream::iter(load).buffered(8).try_collect().await?;
            source.has_backup_stopped = until_ms.is_none() && loaded.iter().any(|(_, has_moved_on)| *has_moved_on);
            topics = loaded.into_iter().map(|(topic, _)| topic).collect();
        }
        if source.checkpoints.is_empty() || source.has_backup_stopped {
            topics = source.topics_in_index(index, reader, target, patterns, topics).await?;
        }
        for topic in topics {
            match topic.partitions.iter().any(|partition| partition.view.since_ms().is_some()) {
                true => source.topics.push(topic),
                false => {
                    source.losses.push(format!("Topic {} is not restored, because it was never archived.", topic.name))
                }
            }
        }
        if let Some(unmatched) =
            patterns.iter().find(|it| source.topics.iter().all(|topic| !it.matches(topic.name.as_str())))
        {
            bail!(
                NotFound,
                "the archive has no topic that matches {:?} at the restored time; check its name with `coldlog ls`. \
                 Topics that were deleted at different times need one command each",
                unmatched.as_str()
            );
        }
        if source.topics.is_empty() {
            bail!(NotFound, "the archive has no topic to restore; check that this is the old cluster's archive");
        }
        Ok(source)
    }

    /// Returns the newest topic of each name in the index, with the settings of the `known` topic of that name.
    async fn topics_in_index(
        &mut self,
        index: &Index,
        reader: &Arc<Reader>,
        target: &ClusterLayout,
        patterns: &[Pattern],
        known: Vec<SourceTopic>,
    ) -> Result<Vec<SourceTopic>> {
        let mut known: BTreeMap<Topic, SourceTopic> = known.into_iter().map(|it| (it.name.clone(), it)).collect();
        let mut topics = Vec::new();
        let mut guessed = Vec::new();
        for name in index.topic_names().await?.into_iter().filter(|name| is_selected(patterns, name)) {
            let mut named = index.topics_named(&name).await?;
            let known = known.remove(&name);
            // A topic that an earlier restore created must not hide the original until it has records of its own.
            let is_known = |topic: &ArchivedTopic| known.as_ref().is_some_and(|known| known.id == topic.id);
            named.retain(|topic| has_own_records(topic) || !topic.partitions.is_empty() && is_known(topic));
            let Some(archived) = named.pop() else { continue };
            let was_deleted = archived.partitions.iter().any(|(_, view)| view.is_deleted_by_kafka());
            let is_in_target = target.topics.get(&name).is_some_and(|topic| topic.id == archived.id);
            if patterns.is_empty() && (was_deleted || is_in_target) {
                continue;
            }
            let count =
                archived.partitions.iter().map(|(partition, _)| partition.id.number as usize + 1).max().unwrap_or(0);
            let count = count.max(known.as_ref().map_or(0, |known| known.partitions.len()));
            let partitions = load_partitions(index, reader, &name, archived.id, count).await?;
            let (replicas, settings) = known.map(|known| (known.replicas, known.settings)).unwrap_or_else(|| {
                guessed.push(name.to_string());
                let is_tiered = partitions.iter().any(|partition| partition.view.plugin_segments().next().is_some());
                let effective = [("remote.storage.enable".into(), is_tiered.to_string())].into();
                (DEFAULT_REPLICAS, TopicSettings { effective, ..TopicSettings::default() })
            });
            topics.push(SourceTopic { name, id: archived.id, replicas, settings, partitions });
        }
        if !guessed.is_empty() {
            self.losses.push(format!(
                "No backup has the settings of {}, so they get the cluster's defaults. Their last partitions are \
                 missing if those were never archived.",
                guessed.join(", ")
            ));
        }
        Ok(topics)
    }
}

/// Returns true if the topic has records that no other topic of this archive has.
fn has_own_records(topic: &ArchivedTopic) -> bool {
    topic.partitions.iter().any(|(partition, view)| {
        let is_clone = partition.attached_history().is_some_and(|attached| attached.attachment.archive.is_some());
        is_clone || view.own_segments().next().is_some()
    })
}

/// Returns true if Kafka has tiered a later topic of the same name that no checkpoint has, as after a restore into a
/// cluster that had no backup.
async fn has_tiered_successor(index: &Index, target: &ClusterLayout, topic: &TopicState) -> Result<bool> {
    let named = index.topics_named(&topic.name).await?;
    let in_target = target.topics.get(&topic.name).map(|existing| existing.id);
    let later = named.iter().skip_while(|it| it.id != topic.id).skip(1).filter(|it| Some(it.id) != in_target);
    let mut views = later.flat_map(|it| &it.partitions).map(|(_, view)| view).filter(|it| !it.is_deleted_by_kafka());
    Ok(views.any(|view| view.own_segments().any(|entry| entry.origin == Origin::Plugin)))
}

async fn load_partitions(
    index: &Index,
    reader: &Arc<Reader>,
    topic: &Topic,
    topic_id: Uuid,
    count: usize,
) -> Result<Vec<SourcePartition>> {
    let load = |number| async move {
        let partition = index.partition(&PartitionId { topic: topic.clone(), topic_id, number });
        let view = partition.view().await.context(&partition.id)?;
        // A purged partition has no lineage.
        let view = if view.is_deleted() { Arc::default() } else { view };
        let lineage = reader.lineage(&partition, view.clone(), &Epochs::default()).await.context(&partition.id)?;
        Ok(SourcePartition { partition, view, lineage })
    };
    stream::iter(0..count as i32).map(load).buffered(PARALLEL_PARTITIONS).try_collect().await
}

/// Returns the last checkpoints, up to `until_ms`, that have the selected topics which the target lacks. They are
/// newest first, and there are none if no backup has run.
async fn last_checkpoints(
    checkpoints: Checkpoints<'_>,
    target: &ClusterLayout,
    patterns: &[Pattern],
    until_ms: Option<i64>,
) -> Result<Vec<(CheckpointId, Checkpoint)>> {
    let mut ids = checkpoints.list().await?;
    let Some(first) = ids.first().copied() else { return Ok(Vec::new()) };
    ids.retain(|id| until_ms.is_none_or(|until_ms| id.at_ms <= until_ms));
    let Some((_, newest)) = checkpoints.read_last(&ids, 1).await?.pop() else {
        bail!(NotFound, "the backup's first checkpoint is from {}; pass a later --until", format_time(first.at_ms));
    };
    let in_target: BTreeSet<Uuid> = target.topics.values().map(|topic| topic.id).collect();
    let is_wanted = |name: &Topic, id| is_selected(patterns, name) && !in_target.contains(id);
    if !newest.topics.iter().any(|topic| is_wanted(&topic.name, &topic.id)) {
        let deleted = newest.deleted_topics.iter().filter(|topic| is_wanted(&topic.name, &topic.id));
        if let Some(at_ms) = deleted.map(|topic| topic.last_checkpoint_ms).max() {
            ids.retain(|id| id.at_ms <= at_ms);
        }
    }
    let mut found = checkpoints.read_last(&ids, MAX_CHECKPOINTS).await?;
    let cluster = found.first().map(|(_, checkpoint)| checkpoint.cluster.clone());
    found.retain(|(_, checkpoint)| Some(&checkpoint.cluster) == cluster.as_ref());
    Ok(found)
}
