//! Tells a broker that uses the Tiering API how far its log is archived, and which local segments it may delete.

use std::{sync::Arc, time::Duration};

use coldlog_common::{error::Result, runtime};
use coldlog_format::{
    kafka::{LeaderEpoch, Offset, epochs::Epochs},
    segment::{LogVersion, PartitionFact},
};

use super::retention::first_retained_offset;
use crate::{
    index::{Archive, BrokerState, Lineage, Partition},
    read::Reader,
};

/// The state of the replica that asks for its progress.
pub struct ReplicaState<'a> {
    /// The replica's leader epoch history.
    pub history: &'a Epochs,
    /// The first offset that the replica has on its disk.
    pub local_start: Offset,
    /// The replica's leader epoch, if it is the leader. Leaders with earlier epochs are then fenced.
    pub leader_epoch: Option<LeaderEpoch>,
}

/// The archived part of a replica's log.
pub struct TieringProgress {
    /// The archived segments that belong to the replica's history.
    pub archived: Arc<Lineage>,
    /// The offset up to which the archive has every record from the replica's local start.
    pub tiered_until: Offset,
    /// The offset before which the replica may delete its local segments. It respects the policy's local retention.
    pub deletable_until: Offset,
}

/// Returns how far the replica's log is archived. For a leader, it first records the leader's epoch and history.
pub async fn tiering_progress(
    archive: &Archive,
    reader: &Arc<Reader>,
    partition: &Arc<Partition>,
    replica: ReplicaState<'_>,
) -> Result<TieringProgress> {
    let ReplicaState { history, local_start, leader_epoch } = replica;
    if let Some(leader_epoch) = leader_epoch {
        let view = partition.fence(partition.view_within(Duration::ZERO).await?, leader_epoch).await?;
        partition.record_broker_state(&BrokerState::from_history(history.clone()), None).await?;
        // Record where the log starts before the first upload. Uploads can finish in any order, and readers must not
        // mistake a later segment for the start of the log.
        let is_first = view.copies().is_empty() && view.version().start.is_none() && !view.is_deleted();
        if is_first && archive.setup.policy(&partition.id.topic).enabled {
            partition
                .record_fact(PartitionFact::Version {
                    version: LogVersion::FIRST,
                    start: local_start,
                    cleaned_until: Offset::ZERO,
                    is_partial: false,
                })
                .await?;
        }
    }
    let archived = reader.current_lineage(partition, history, local_start).await?;
    let lasting = reader.lineage(partition, partition.cached_view().without_plugin_segments(), history).await?;
    let tiered_until = lasting.complete_until(local_start);
    let keep = archive.setup.policy(&partition.id.topic).keep_local;
    let mut deletable_until = tiered_until;
    if keep.is_set() {
        let unneeded = lasting.trimmed_until.unwrap_or(Offset::ZERO).max(local_start);
        let local = &lasting.spans[lasting.spans.partition_point(|span| span.offsets.end <= local_start)..];
        deletable_until = first_retained_offset(local, partition.cached_view().facts(), keep, runtime::now_ms())
            .max(unneeded)
            .min(tiered_until);
    }
    Ok(TieringProgress { archived, tiered_until, deletable_until })
}
