//! Plans the restore of one topic: its settings, and which offsets of each partition are attached or downloaded.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::Arc,
};

use coldlog_common::{
    error::{Context, Result, bail},
    runtime::now_ms,
};
use coldlog_core::{
    cluster::Heartbeat,
    cluster_restore::{PartitionRestore, TopicRestore},
    index::{Attachment, Span},
    node::Node,
};
use coldlog_format::{
    kafka::{Offset, PartitionId},
    segment::{StoreId, TransactionOutcome},
};
use coldlog_kafka_client::{ClusterLayout, KafkaClient, NewTopic};
use futures::{StreamExt, TryStreamExt, stream};

use super::{
    PARALLEL_PARTITIONS, RestoreOptions,
    placement::Placement,
    point::Cut,
    source::{SourcePartition, SourceTopic},
};
use crate::context::any_broker;

/// These settings name brokers of the old cluster.
const DROPPED_SETTINGS: [&str; 2] =
    ["leader.replication.throttled.replicas", "follower.replication.throttled.replicas"];

pub struct Planner<'a> {
    pub node: &'a Node,
    pub options: &'a RestoreOptions,
    pub sidecars: BTreeMap<i32, Heartbeat>,
    pub can_attach: bool,
    /// True if the archive has data under a key that is not configured, so that every segment must be checked.
    pub lacks_some_key: bool,
}

/// One partition's plan, with what the plan of its topic needs.
struct PlannedPartition {
    restore: PartitionRestore,
    oldest_ms: Option<i64>,
    total_bytes: u64,
    losses: Vec<String>,
}

impl Planner<'_> {
    pub async fn topic(
        &self,
        client: &KafkaClient,
        target: &ClusterLayout,
        topic: &SourceTopic,
        cuts: &BTreeMap<PartitionId, Cut>,
        placement: &mut Placement,
        losses: &mut Vec<String>,
    ) -> Result<TopicRestore> {
        let replicas = topic.replicas.min(target.brokers.len());
        if replicas < topic.replicas && topic.settings.effective.len() > 1 {
            losses.push(format!("Topic {} had {} replicas, and gets {replicas}.", topic.name, topic.replicas));
        }
        let attaches = self.can_attach && topic.settings.is_tiered();
        let with_cuts = topic.partitions.iter().filter_map(|source| Some((source, cuts.get(&source.partition.id)?)));
        let plans = with_cuts.map(|(source, cut)| self.partition(source, cut, attaches, placement.replicas(replicas)));
        let planned: Vec<_> =
            stream::iter(plans.collect::<Vec<_>>()).buffered(PARALLEL_PARTITIONS).try_collect().await?;

        let mut settings = topic.settings.overrides.clone();
        settings.retain(|name, _| !DROPPED_SETTINGS.contains(&name.as_str()));
        let validate = async |settings: &BTreeMap<String, String>| {
            let replicas = planned.iter().map(|it| &it.restore.replicas[..]).collect();
            client
                .create_topic(any_broker(target)?, NewTopic { name: &topic.name, replicas, settings }, true)
                .await
                .map(|(_, settings)| settings)
        };
        // The new cluster's defaults may differ from the old one's.
        let mut with_all = settings.clone();
        with_all.extend(topic.settings.effective.clone());
        let in_target = validate(&with_all).await?;
        let defaults = validate(&BTreeMap::new()).await?.effective;
        settings.extend(
            topic.settings.effective.clone().into_iter().filter(|(name, value)| defaults.get(name) != Some(value)),
        );

        let limits = in_target.retention();
        let is_too_old = |it: &PlannedPartition| {
            it.oldest_ms.zip(limits.age).is_some_and(|(ms, age)| (now_ms() - ms).max(0) as u128 > age.as_millis())
        };
        let is_too_large = |it: &PlannedPartition| limits.bytes.is_some_and(|bytes| it.total_bytes > bytes);
        let mut postponed_settings = BTreeMap::new();
        for (name, deletes) in
            [("retention.ms", planned.iter().any(is_too_old)), ("retention.bytes", planned.iter().any(is_too_large))]
        {
            if let Some(value) = in_target.effective.get(name).filter(|_| deletes) {
                postponed_settings.insert(name.into(), value.clone());
                settings.insert(name.into(), "-1".into());
            }
        }
        let partitions = planned.into_iter().map(|it| {
            losses.extend(it.losses);
            it.restore
        });
        Ok(TopicRestore {
            name: topic.name.clone(),
            source_id: topic.id,
            settings,
            postponed_settings,
            partitions: partitions.collect(),
        })
    }

    async fn partition(
        &self,
        source: &SourcePartition,
        cut: &Cut,
        attaches: bool,
        replicas: Vec<i32>,
    ) -> Result<PlannedPartition> {
        let SourcePartition { partition, lineage, .. } = source;
        let id = &partition.id;
        let mut losses = Vec::new();
        let mut lose = |offsets: Range<Offset>, why: &str| {
            losses.extend(
                (!offsets.is_empty())
                    .then(|| format!("Offsets {} to {} of {id} {why}.", offsets.start, offsets.end - 1)),
            );
        };
        let kafka_start = cut.start.unwrap_or(Offset::ZERO);
        let end = cut.end.max(kafka_start);
        let mut start = lineage.offsets().map_or(end, |archived| archived.start).clamp(kafka_start, end);
        lose(cut.start.unwrap_or(start)..start, "are no longer in the archive");
        if let Some(gap) = lineage.gaps().filter(|gap| gap.start < end && gap.end > start).last() {
            if !self.options.skips_gaps {
                bail!(
                    DataLoss,
                    "offsets {} to {} of {id} are not archived. Run `coldlog verify --repair` or, to restore only the \
                     records after that gap, pass --skip-gaps",
                    gap.start,
                    gap.end - 1
                );
            }
            lose(start..gap.end.min(end), "are not restored, because a gap follows them");
            start = gap.end.min(end);
        }
        lose(end..cut.lost_until.unwrap_or(end), "were never archived");
        let spans: Vec<&Span> =
            lineage.contiguous_from(start).take_while(|span| span.offsets.start < end && start < end).collect();
        self.check_readable(source, &spans).await.context(id)?;
        let attachment =
            if attaches { self.attachment(source, start..end, cut.stable).await.context(id)? } else { None };
        let mut restore = PartitionRestore {
            replicas,
            offsets: start..end,
            history: lineage.history.clone(),
            attachment,
            bytes: 0,
            abort_from: cut.abort_from.clone(),
        };
        restore.bytes = estimate_bytes(&spans, restore.downloaded());
        let oldest_ms = spans
            .first()
            .map(|span| if span.entry.max_timestamp < 0 { span.entry.stored_at_ms } else { span.entry.max_timestamp });
        Ok(PlannedPartition { restore, oldest_ms, total_bytes: estimate_bytes(&spans, start..end), losses })
    }

    /// Fails if the segments need a key or a store that this command or a sidecar lacks.
    async fn check_readable(&self, source: &SourcePartition, spans: &[&Span]) -> Result<()> {
        if self.options.from.is_some() && spans.iter().any(|span| span.entry.store != StoreId::DEFAULT) {
            bail!(
                Refused,
                "a clone can read only the default store of its source; leave this topic out, or move it there"
            );
        }
        let keys = &self.node.archive.setup.current().keys;
        let is_checked = |position: usize| self.lacks_some_key || position == 0 || position == spans.len() - 1;
        for (_, span) in spans.iter().enumerate().filter(|(position, _)| is_checked(*position)) {
            let log = self.node.reader.open(&source.partition, &span.entry.key).await?;
            let Some((name, key)) = log.meta().key_name().and_then(|name| keys.0.get_key_value(name)) else { continue };
            let lacks_key = |sidecar: &&Heartbeat| sidecar.key_fingerprints.values().all(|it| *it != key.fingerprint());
            if let Some(sidecar) = self.sidecars.values().find(lacks_key) {
                bail!(Refused, "sidecar {} lacks the key `{name}`; add it to its configuration", sidecar.name);
            }
        }
        Ok(())
    }

    /// Returns the part of the offsets that Kafka's tiered segments can serve. It ends at or before `stable`, so that
    /// it has no transaction whose outcome the restore decides.
    async fn attachment(
        &self,
        source: &SourcePartition,
        offsets: Range<Offset>,
        stable: Offset,
    ) -> Result<Option<Attachment>> {
        let SourcePartition { partition, view, lineage } = source;
        let history = &lineage.history;
        let end = view.tiered_until(history, offsets.start..stable.min(offsets.end));
        if end == offsets.start {
            return Ok(None);
        }
        let reader = &self.node.reader;
        let attached =
            reader.lineage(partition, Arc::new(view.only_tiered(history, offsets.start..end)), history).await?;
        let mut aborted_producers = BTreeSet::new();
        for producer in reader.open_transactions(partition, &attached).await?.into_keys() {
            if reader.outcome(partition, lineage, producer, end).await? != Some(TransactionOutcome::Committed) {
                aborted_producers.insert(producer);
            }
        }
        Ok(Some(Attachment {
            archive: self.options.from.clone(),
            topic_id: partition.id.topic_id,
            offsets: offsets.start..end,
            history: history.clone(),
            aborted_producers,
        }))
    }
}

/// Estimates the size of these offsets, as if the records of a segment all had the same size.
fn estimate_bytes(spans: &[&Span], offsets: Range<Offset>) -> u64 {
    let part = |span: &&Span| {
        let shared = (span.offsets.end.min(offsets.end) - span.offsets.start.max(offsets.start)).max(0);
        (span.entry.size as f64 * shared as f64 / (span.entry.key.end - span.entry.key.start) as f64) as u64
    };
    spans.iter().map(part).sum()
}
