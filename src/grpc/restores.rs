//! Implements the calls of the `Segments` service through which the plugin takes part in `coldlog restore-cluster`.

use coldlog_api::v1;
use coldlog_common::error::{Result, bail};
use coldlog_core::cluster_restore::{BrokerProgress, LogChunk, restored_log};
use coldlog_format::kafka::{ClusterId, Topic};
use futures::{Stream, TryStreamExt};

use super::{Services, translate::required};

impl Services {
    pub(super) async fn restore_work(
        &self,
        cluster: Option<ClusterId>,
        poll: v1::PollRestoreRequest,
    ) -> Result<v1::PollRestoreResponse> {
        let cluster = required("coldlog-cluster-id", cluster)?;
        let restores = &self.monitor.restores;
        let Some(open) = restores.current(&self.node, Some(&cluster)).await? else { return Ok(Default::default()) };
        let request = &open.request;
        if poll.restore_id == request.id.hex() {
            let written =
                poll.written.iter().map(|it| Ok((Topic::new(&it.topic)?, it.partition))).collect::<Result<_>>()?;
            let progress =
                BrokerProgress { written, bytes: poll.bytes, error: Some(poll.error).filter(|it| !it.is_empty()) };
            restores.publish(&self.node, request.id, poll.broker_id, progress).await?;
        }
        let partitions = request.topics.iter().flat_map(|topic| {
            let own = (0..).zip(&topic.partitions).filter(|(_, planned)| planned.replicas.contains(&poll.broker_id));
            own.map(|(partition, _)| v1::RestoredPartition { topic: topic.name.to_string(), partition })
        });
        Ok(v1::PollRestoreResponse { restore_id: request.id.hex(), partitions: partitions.collect() })
    }

    pub(super) async fn restored_log(
        &self,
        cluster: Option<ClusterId>,
        read: v1::ReadRestoredLogRequest,
    ) -> Result<impl Stream<Item = Result<v1::ReadRestoredLogResponse>> + Send + use<>> {
        let cluster = required("coldlog-cluster-id", cluster)?;
        let v1::RestoredPartition { topic, partition } = required("partition", read.partition)?;
        let open = self.monitor.restores.current(&self.node, Some(&cluster)).await?;
        let Some(open) = open.filter(|open| open.request.id.hex() == read.restore_id) else {
            bail!(NotFound, "the restore {} is not open", read.restore_id);
        };
        let chunks = restored_log(self.node.clone(), open, &Topic::new(&topic)?, partition).await?;
        Ok(chunks.map_ok(|LogChunk { file_name, data }| v1::ReadRestoredLogResponse { file_name, data }))
    }
}
