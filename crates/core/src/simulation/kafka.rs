//! The simulated Kafka broker, which uploads through the plugin.

use std::time::Duration;

use coldlog_common::{
    error::{Kind, Result},
    runtime,
};
use coldlog_format::{
    kafka::{LeaderEpoch, Offset, Uuid, epochs::Epochs},
    segment::{DeleteReason, Origin, SegmentKey},
};
use futures::TryStreamExt;
use tokio::time::Instant;

use super::{
    random::{offset_within, one_in, within},
    workload::Workload,
};
use crate::{cache::Delivery, index, index::BrokerState, maintenance, node::Node, read::SegmentChunk};

impl Workload<'_> {
    /// Uploads the next segment or deletes the oldest. Like Kafka, it uses a new id for each attempt, and deletes a
    /// segment whose upload certainly failed.
    pub async fn copy_or_delete(&self) {
        let cluster = self.cluster;
        let id = &self.cluster.kafka;
        let mut to_delete = self.plugin_segments().first().copied().filter(|_| one_in(3));
        if to_delete.is_none() {
            let start = self.kafka_next.get();
            let id_bits = u128::from(runtime::random());
            let key = SegmentKey {
                start,
                end: start + within(1..8),
                last_epoch: LeaderEpoch::ZERO,
                id: Uuid(id_bits.to_be_bytes()),
            };
            match cluster.call(async |node| cluster.upload(node, Origin::Plugin, &self.kafka_log, key).await).await {
                Some(Ok(_)) => self.kafka_next.set(key.end),
                Some(Err(failure)) if failure.certainly_not_indexed || one_in(2) => to_delete = Some(key),
                _ => {}
            }
        }
        let Some(key) = to_delete else { return };
        cluster.environment.update_expected(id, |expected| expected.stored.remove(&key));
        let delete = async |node: &Node| {
            maintenance::delete_segment(&node.archive, &node.index.partition(id), &key, DeleteReason::Kafka).await
        };
        match cluster.call(delete).await {
            Some(Ok(())) => cluster.environment.update_expected(id, |expected| expected.deleted.insert(key)),
            Some(Err(error)) => cluster.check_error(&error),
            None => {}
        }
    }

    /// Returns the plugin's segments that must be in the archive.
    pub fn plugin_segments(&self) -> Vec<SegmentKey> {
        self.cluster.environment.state.lock().expected[&self.cluster.kafka].stored.iter().copied().collect()
    }

    /// Advances the log start, and checks that readers start at that offset once a sidecar has recorded it.
    pub async fn delete_records(&self) {
        let cluster = self.cluster;
        let id = &self.cluster.kafka;
        let stored = self.plugin_segments();
        let start = offset_within(Offset::ZERO..self.kafka_next.get() + 1).max(self.kafka_start.get());
        self.kafka_start.set(start);
        let record = async |node: &Node| {
            let partition = node.index.partition(id);
            let state = BrokerState::from_checkpoints(Epochs::single(LeaderEpoch::ZERO, start), Some(start));
            partition.view_within(Duration::ZERO).await?;
            partition.record_broker_state(&state, None).await
        };
        let Some(()) = cluster.checked(cluster.call(record).await) else { return };
        let Some(lineage) = cluster.lineage_for_reader(id).await else { return };
        let first = lineage.spans.first().filter(|_| !stored.is_empty()).map(|span| span.offsets.start);
        cluster.environment.expect(first.is_none_or(|first| first >= start), || {
            format!("readers see offset {first:?}, among those before {start} that DeleteRecords erased")
        });
        for key in self.plugin_segments().iter().filter(|key| stored.contains(key) && key.end > start) {
            let is_served = lineage.complete_until(key.start.max(start)) >= key.end;
            cluster
                .environment
                .expect(is_served, || format!("readers lack {key:?}, although the log starts at {start}"));
        }
    }

    /// Checks that a new leader's metadata manager knows every upload and delete that was acknowledged before it
    /// started.
    pub async fn check_new_leader(&self, node: &Node, stored: Vec<SegmentKey>) -> Result<()> {
        let id = &self.cluster.kafka;
        let environment = &self.cluster.environment;
        let deleted = environment.state.lock().expected[id].deleted.clone();
        let replica = index::ReplicaIndex::new(node.index.partition(id), Some(Instant::now()), runtime::random());
        let table = replica.current(&node.notifications).await?;
        let listed: Vec<SegmentKey> =
            table.list(0..table.count(), Some(LeaderEpoch::ZERO)).map(|found| found.entry.key).collect();
        let is_found = |key: &SegmentKey| {
            listed.contains(key) && table.find(LeaderEpoch::ZERO, key.start).is_ok_and(|one| one.is_some())
        };
        let missed = stored.iter().find(|key| self.plugin_segments().contains(key) && !is_found(key));
        let wrong = missed.or(listed.iter().find(|key| deleted.contains(key)));
        environment.expect(wrong.is_none(), || format!("a lookup wrongly reported the state of {wrong:?}"));
        Ok(())
    }

    pub async fn read_for_kafka(&self, node: &Node, key: &SegmentKey) -> Result<()> {
        let read = async {
            let log = node.reader.open(&node.index.partition(&self.cluster.kafka), key).await?;
            let bytes = |piece| match piece {
                SegmentChunk::Bytes(bytes) => bytes,
                SegmentChunk::Shared(_) => unreachable!(),
            };
            log.stream(0..u64::MAX, Delivery::Bytes)?.map_ok(bytes).try_collect::<Vec<_>>().await
        };
        let read = read.await;
        let environment = &self.cluster.environment;
        let is_reported_missing = read.as_ref().is_err_and(|error| error.kind == Kind::NotFound);
        environment.expect(!is_reported_missing || !self.plugin_segments().contains(key), || {
            format!("a read wrongly reported that {key:?} is not found")
        });
        let bytes = read?.concat();
        environment.expect(bytes == self.kafka_log.bytes(key.offsets()), || format!("{key:?} has wrong bytes"));
        Ok(())
    }
}
