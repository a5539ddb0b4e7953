//! Finds the archived topics that no broker appears to have, and purges a topic at an operator's request.
//!
//! A topic that no broker has may be the only copy of a lost cluster's data. Its records are therefore deleted only by
//! a purge, which checks every partition before it changes any.

use std::{collections::BTreeSet, sync::Arc};

use coldlog_common::error::{Context, Result, bail};
use coldlog_format::{
    kafka::{PartitionId, Topic, Uuid},
    segment::{StoreId, layout},
};
use futures::{StreamExt, TryStreamExt, future::join_all, stream};

use super::{
    collect::{GcEvent, OnEvent, PARALLEL_PARTITIONS},
    scan::GarbageCollector,
};
use crate::{
    cluster::holders::TopicHolders,
    index::{ArchivedTopic, IndexView, Partition},
    maintenance::delete_range::purge_partition,
};

const PARALLEL_TOPICS: usize = 8;

/// A partition that passed the checks for a purge.
struct PurgeablePartition {
    partition: Arc<Partition>,
    /// The partition's index at the time of the checks.
    view: Arc<IndexView>,
}

/// Returns true if a restored topic has attached segments of the topic with this id, in the same archive.
fn serves_history_of(restored: &ArchivedTopic, topic_id: Uuid) -> bool {
    restored.partitions.iter().any(|(partition, view)| {
        let attachment = partition.attached_history().map(|attached| &attached.attachment);
        attachment.is_some_and(|attachment| attachment.topic_id == topic_id && attachment.archive.is_none())
            && view.live().any(|entry| entry.key.is_attached())
    })
}

impl GarbageCollector<'_> {
    /// Reports the topics that appear to be unused, and removes the empty ones from listings if `apply` is true.
    pub(super) async fn review_topics(
        &self,
        partitions: &BTreeSet<PartitionId>,
        apply: bool,
        on_event: OnEvent<'_>,
    ) -> Result<()> {
        let holders = match TopicHolders::read(&self.index.archive).await {
            Ok(holders) => holders,
            Err(error) => return on_event(GcEvent::Failed(error)),
        };
        let names: BTreeSet<&Topic> = partitions.iter().map(|partition| &partition.topic).collect();
        for group in Vec::from_iter(names).chunks(PARALLEL_TOPICS) {
            let listed = join_all(group.iter().map(|name| self.index.topics_named(name))).await;
            // If a topic cannot be listed, the scan of its partitions has already reported the error.
            for topics in listed.into_iter().flatten() {
                self.review_namesakes(&topics, &holders, apply, on_event).await?;
            }
        }
        Ok(())
    }

    /// Reviews the topics of one name, which are given oldest first.
    async fn review_namesakes(
        &self,
        topics: &[ArchivedTopic],
        holders: &TopicHolders,
        apply: bool,
        on_event: OnEvent<'_>,
    ) -> Result<()> {
        for (newer_topics, topic) in topics.iter().rev().enumerate() {
            let id = topic.id.to_string();
            let is_on_no_broker = holders.is_on_no_broker(&id, topic.since_ms);
            let is_tiered_by_kafka = |(_, view): &(_, Arc<IndexView>)| {
                view.plugin_segments().next().is_some() && !view.is_deleted_by_kafka()
            };
            if topics.iter().any(|other| serves_history_of(other, topic.id)) {
                continue;
            }
            if topic.is_empty() {
                if is_on_no_broker || topic.partitions.is_empty() {
                    self.hide_empty_topic(topic, apply, on_event).await?;
                }
            } else if newer_topics > 0 && !holders.any_has(&id) {
                on_event(GcEvent::UnusedTopic { topic, reason: "a newer topic has its name" })?;
            } else if is_on_no_broker && topic.partitions.iter().any(is_tiered_by_kafka) {
                on_event(GcEvent::UnusedTopic { topic, reason: "no broker has it" })?;
            }
        }
        Ok(())
    }

    /// Removes an empty topic from listings. The topic reappears if a segment is added to it.
    async fn hide_empty_topic(&self, topic: &ArchivedTopic, apply: bool, on_event: OnEvent<'_>) -> Result<()> {
        let archive = &self.index.archive;
        let prefix = layout::Tree::Index.topic_id(&topic.name, topic.id);
        if archive
            .stores
            .default_store()
            .status_if_exists(&format!("{prefix}{}", layout::TOPIC_DELETED))
            .await?
            .is_some()
        {
            return Ok(());
        }
        if apply {
            archive.objects.mark_topic_deleted(&topic.name, topic.id).await?;
        }
        on_event(GcEvent::Garbage { store: StoreId::DEFAULT, key: prefix, reason: "empty topic that no broker has" })
    }

    /// Reports every segment of the partitions that have this topic id, and deletes them if `apply` is true.
    ///
    /// Fails without changing anything if a broker may still have the topic, or if a segment was added to it within the
    /// grace period.
    pub async fn purge_topic(
        &self,
        partitions: &BTreeSet<PartitionId>,
        topic_id: Uuid,
        apply: bool,
        on_event: OnEvent<'_>,
    ) -> Result<()> {
        let archive = &self.index.archive;
        let purge = async |purgeable: PurgeablePartition| {
            let purged = if apply { purge_partition(archive, &purgeable.partition).await } else { Ok(()) };
            (purgeable, purged)
        };
        let purgeable = self.check_purge(partitions, topic_id).await?;
        let mut results = stream::iter(purgeable).map(purge).buffered(PARALLEL_PARTITIONS);
        while let Some((PurgeablePartition { partition, view }, purged)) = results.next().await {
            let id = &partition.id;
            let is_kept = archive.setup.policy(&id.topic).keep_deleted.is_some_and(|time| !time.is_zero());
            let reason = if is_kept {
                "topic purged; only marked as deleted until keep_deleted has passed"
            } else {
                "topic purged"
            };
            if let Err(error) = purged.context(id) {
                on_event(GcEvent::Failed(error))?;
                continue;
            }
            for entry in view.live() {
                let key = layout::log(id, &entry.key, entry.attempt);
                on_event(GcEvent::Garbage { store: entry.store, key, reason })?;
            }
        }
        Ok(())
    }

    async fn check_purge(&self, partitions: &BTreeSet<PartitionId>, topic_id: Uuid) -> Result<Vec<PurgeablePartition>> {
        let ids: Vec<&PartitionId> = partitions.iter().filter(|id| id.topic_id == topic_id).collect();
        let Some(PartitionId { topic, .. }) = ids.first() else {
            bail!(NotFound, "no topic in the archive has the id {topic_id}; run `coldlog ls` to list the topics");
        };
        if topic_id == Uuid::ZERO {
            bail!(Config, "the zero id cannot be purged, because all topics that have no id share it");
        }
        let list = |partition: Arc<Partition>| async move {
            partition.confirmed_view().await.map(|view| PurgeablePartition { partition, view })
        };
        let listings = stream::iter(ids.iter().map(|id| self.index.partition(id))).map(list);
        let purgeable: Vec<_> = listings.buffered(PARALLEL_PARTITIONS).try_collect().await?;
        if let Some(restored) = self.index.topics_named(topic).await?.iter().find(|it| serves_history_of(it, topic_id))
        {
            bail!(
                Refused,
                "cannot purge {topic} ({topic_id}), because the topic {} was restored from it and serves its segments. \
                 Kafka's retention of that topic deletes them",
                restored.id
            );
        }
        let since_ms = purgeable.iter().filter_map(|it| it.view.since_ms()).min();
        TopicHolders::read(&self.index.archive)
            .await?
            .check_no_broker_has(&topic_id.to_string(), since_ms)
            .context(format_args!("cannot purge {topic} ({topic_id})"))?;
        for PurgeablePartition { partition, view } in &purgeable {
            // A purged topic can never be tiered again, so any sign of recent use stops the purge.
            if view.live().any(|entry| !self.is_past_grace(entry.stored_at_ms)) {
                bail!(
                    Refused,
                    "{} received a segment within the grace period, so it may be in use; if the id is correct and no \
                     broker has the topic, pass a shorter --grace",
                    partition.id
                );
            }
        }
        Ok(purgeable)
    }
}
