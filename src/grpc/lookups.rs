//! Implements the lookups of the `Segments` service, which the plugin's remote log metadata manager calls.

use std::{sync::Arc, time::Duration};

use coldlog_api::v1;
use coldlog_common::error::{Context, Result};
use coldlog_core::index::{ReplicaIndex, SegmentMatch, SegmentsByEpoch};
use coldlog_format::kafka::{LeaderEpoch, Offset};
use futures::{
    Stream, StreamExt,
    future::{ready, try_join_all},
    stream,
};
use tokio::time::Instant;

use super::{
    Services,
    translate::{partition_message, required},
};

const CONCURRENT_LOADS: usize = 64;
const SEGMENTS_PER_MESSAGE: usize = 1000;

impl Services {
    async fn replica(&self, replica: Option<v1::Replica>) -> Result<ReplicaIndex> {
        let v1::Replica { partition, max_age_ms, assignment_id } = required("replica", replica)?;
        let since = Instant::now().checked_sub(Duration::from_millis(max_age_ms));
        let partition = self.partition(partition)?;
        self.monitor.restores.await_attachment(&self.node, self.monitor.broker.known_cluster(), &partition).await?;
        Ok(ReplicaIndex::new(partition, since, assignment_id))
    }

    /// Loads the index of each replica's partition. It tries all of them, and returns the first error.
    pub(super) async fn load_replicas(&self, replicas: Vec<v1::Replica>) -> Result<()> {
        let replicas = try_join_all(replicas.into_iter().map(|replica| self.replica(Some(replica)))).await?;
        // The first poll of the change notifications invalidates all earlier listings, so wait for it before listing.
        if let Some(first) = replicas.first() {
            self.node.notifications.last_change(&first.partition.id).await;
        }
        let load = |replica: ReplicaIndex| async move { replica.current(&self.node.notifications).await.map(drop) };
        stream::iter(replicas)
            .map(load)
            .buffer_unordered(CONCURRENT_LOADS)
            .fold(Ok(()), |all, result| ready(all.and(result)))
            .await
    }

    pub(super) async fn find(&self, request: v1::FindSegmentRequest) -> Result<v1::FindSegmentResponse> {
        let v1::FindSegmentRequest { replica, epoch, offset, with_aborts, will_read } = request;
        let epoch = LeaderEpoch(epoch);
        let offset = Offset(offset);
        let started = Instant::now();
        let replica = self.replica(replica).await?;
        let find = |table: Arc<SegmentsByEpoch>| {
            let found = if with_aborts { table.find_with_aborts(epoch, offset) } else { table.find(epoch, offset) };
            let found = found.context(&replica.partition.id)?;
            if let Some(found) = found.as_ref().filter(|_| will_read) {
                self.node.cache.prepare_seek(&replica.partition, found.entry, offset, u64::MAX);
            }
            let clone_start = found.is_none().then(|| replica.partition.start_of_clone()).flatten();
            Ok(v1::FindSegmentResponse {
                log_start: clone_start.filter(|start| offset < *start).map(|start| start.0),
                found: found.map(|found| stored_segment(&replica, &table, found)),
                same_until: if with_aborts { offset.0 } else { table.match_end(epoch, offset).0 },
            })
        };
        let mut found = find(replica.cached().await?);
        // A miss or an error may come from an outdated listing, so the lookup is repeated with a new one. The exception
        // is a miss in a search for aborted transactions. Most read-committed fetches have no aborted transaction ahead
        // of them, so that miss must be cheap.
        if found.as_ref().map_or(true, |reply| reply.found.is_none() && !with_aborts) {
            found = find(replica.confirmed_since(started).await?);
        }
        self.node.metrics.lookups.inc();
        self.node.metrics.lookup_seconds.inc_by(started.elapsed().as_secs_f64());
        found
    }

    pub(super) async fn highest_offset(&self, request: v1::GetHighestOffsetRequest) -> Result<Option<Offset>> {
        Ok(self
            .replica(request.replica)
            .await?
            .current(&self.node.notifications)
            .await?
            .highest(LeaderEpoch(request.epoch)))
    }

    pub(super) async fn list(
        &self,
        request: v1::ListSegmentsRequest,
    ) -> Result<impl Stream<Item = v1::ListSegmentsResponse> + use<>> {
        let replica = self.replica(request.replica).await?;
        let table = replica.current(&self.node.notifications).await?;
        let messages = (0..table.count()).step_by(SEGMENTS_PER_MESSAGE).map(move |first| {
            let found = table.list(first..first + SEGMENTS_PER_MESSAGE, request.epoch.map(LeaderEpoch));
            v1::ListSegmentsResponse { segments: found.map(|found| stored_segment(&replica, &table, found)).collect() }
        });
        Ok(stream::iter(messages.filter(|message| !message.segments.is_empty())))
    }
}

fn stored_segment(
    replica: &ReplicaIndex,
    table: &SegmentsByEpoch,
    SegmentMatch { entry, is_duplicate }: SegmentMatch,
) -> v1::StoredSegment {
    let epochs = table.epochs_of(entry);
    let epochs =
        epochs.entries().iter().map(|entry| v1::EpochStart { epoch: entry.epoch.0, start_offset: entry.start.0 });
    v1::StoredSegment {
        segment: Some(v1::Segment {
            partition: Some(partition_message(&replica.partition.id)),
            id: entry.key.id.0.to_vec().into(),
            start_offset: entry.key.start.0,
            end_offset: (entry.key.end - 1).0,
            epochs: epochs.collect(),
        }),
        size: entry.size,
        max_timestamp_ms: entry.max_timestamp,
        stored_at_ms: entry.stored_at_ms,
        has_aborts: entry.has_aborts,
        is_duplicate,
    }
}
