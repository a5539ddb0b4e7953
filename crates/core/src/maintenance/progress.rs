//! What a broker may delete.

use std::{sync::Arc, time::Duration};

use coldlog_common::{error::Result, runtime};
use coldlog_format::{
    kafka::epochs::Epochs,
    segment::{LogVersion, PartitionFact},
};

use super::retention::first_kept;
use crate::{
    index::{Archive, BrokerState, Lineage, Partition},
    read::Reader,
};

pub struct Replica<'a> {
    pub history: &'a Epochs,
    pub local_start: i64,
    /// If it leads, which fences older leaders.
    pub leader_epoch: Option<i32>,
}

pub struct Progress {
    pub archived: Arc<Lineage>,
    pub tiered_until: i64,
    pub deletable_until: i64,
}

pub async fn progress(
    archive: &Archive,
    reader: &Arc<Reader>,
    partition: &Arc<Partition>,
    replica: Replica<'_>,
) -> Result<Progress> {
    let Replica { history, local_start, leader_epoch } = replica;
    if let Some(leader_epoch) = leader_epoch {
        let view = partition.fence(partition.view_within(Duration::ZERO).await?, leader_epoch).await?;
        partition.record_broker_state(&BrokerState::of(history.clone()), None).await?;
        // Rolls can land in any order, and readers must not take a later one for the start of the log.
        let is_first = view.copies().is_empty() && view.version().start.is_none() && !view.is_deleted();
        if is_first && archive.policy(&partition.id.topic).enabled {
            partition
                .record_fact(PartitionFact::Version {
                    version: LogVersion::FIRST,
                    start: local_start,
                    cleaned_until: 0,
                    is_partial: false,
                })
                .await?;
        }
    }
    let archived = reader.current_lineage(partition, history, local_start).await?;
    let lasting = reader.lineage(partition, partition.known().lasting(), history).await?;
    let tiered_until = lasting.complete_until(local_start);
    let keep = archive.policy(&partition.id.topic).keep_local;
    let mut deletable_until = tiered_until;
    if keep.is_set() {
        let unneeded = lasting.trimmed_until.unwrap_or(0).max(local_start);
        let local = &lasting.spans[lasting.spans.partition_point(|span| span.offsets.end <= local_start)..];
        deletable_until =
            first_kept(local, partition.known().facts(), keep, runtime::now_ms()).max(unneeded).min(tiered_until);
    }
    Ok(Progress { archived, tiered_until, deletable_until })
}
