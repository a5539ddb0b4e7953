//! Implements the `Tiering` service, which lets any broker tier its segments without Kafka's plugin.

use std::time::Duration;

use coldlog_api::{v1, v1::roll_request::Part};
use coldlog_common::{
    error::{Kind, Result, bail},
    memory_budget::Reservation,
    runtime::with_timeout,
};
use coldlog_core::{
    maintenance,
    read::{AbortedTransaction, FetchQuery},
    upload::{UploadOutcome, UploadRequest, derived_key},
};
use coldlog_format::{
    kafka::{ClusterId, LeaderEpoch, Offset, batch::NO_TIMESTAMP, epochs::Epochs},
    segment::{BrokerMetadata, IndexName, Origin},
};
use tonic::{Request, Streaming};

use super::{
    Reply, Services,
    authorization::{Caller, GET_PROGRESS_WITH_EPOCH},
    generated::tiering_server::Tiering,
    respond,
    translate::{self, UploadMessage, UploadPart, non_negative, offset_range, required},
};

const DEFAULT_FETCH_BYTES: u32 = 1 << 20;
const MAX_FETCH_BYTES: u32 = 64 << 20;
/// The memory budget that all Fetch calls share while they build their responses.
pub const FETCH_MEMORY_BYTES: u64 = 256 << 20;
const MEMORY_TIMEOUT: Duration = Duration::from_secs(30);

impl UploadMessage for v1::RollRequest {
    type Header = v1::RollHeader;

    fn into_part(self) -> Option<UploadPart<Self::Header>> {
        self.part.map(|part| match part {
            Part::Header(header) => UploadPart::Header(header),
            Part::Chunk(chunk) => UploadPart::Chunk(chunk),
        })
    }
}

impl Services {
    async fn reserve_for_fetch(&self, bytes: u32) -> Result<Reservation> {
        let reserve = async { Ok(self.fetch_memory.reserve(bytes as usize).await) };
        with_timeout(MEMORY_TIMEOUT, reserve)
            .await
            .map_err(|error| error.with_kind(Kind::Busy).context("waiting for other fetches to release memory"))
    }

    /// Validates the header of a Roll call, and describes its upload.
    fn roll_upload(&self, header: v1::RollHeader, cluster: Option<ClusterId>) -> Result<UploadRequest> {
        let partition = self.partition(header.partition)?;
        let v1::OffsetRange { start, end } = required("offsets", header.offsets)?;
        let start = Offset(start);
        let end = Offset(end);
        if non_negative("offsets.start", start)? >= end {
            bail!(Invalid, "offsets.end is {end}, and must be above offsets.start, {start}");
        }
        let history = translate::epochs(&header.epochs)?.before(end);
        let epochs = if header.epochs.is_empty() {
            Epochs::single(LeaderEpoch::ZERO, start)
        } else {
            history.within(start..end)
        };
        let last_epoch = required("epochs, with an epoch that begins before offsets.end,", epochs.last())?.epoch;
        let leader_epoch = LeaderEpoch(non_negative("leader_epoch", header.leader_epoch)?);
        Ok(UploadRequest {
            key: derived_key(&partition.id, start..end, last_epoch),
            partition,
            origin: Origin::Api,
            cluster,
            log_start: None,
            description: BrokerMetadata { epochs, history, broker_id: -1, indexes: translate::indexes(header.indexes) },
            max_timestamp: NO_TIMESTAMP,
            leader_epoch: Some(leader_epoch),
            compacted: header.compacted,
        })
    }
}

#[tonic::async_trait]
impl Tiering for Services {
    async fn roll(&self, request: Request<Streaming<v1::RollRequest>>) -> Reply<v1::RollResponse> {
        respond(async {
            let cluster = translate::cluster(&request)?;
            let mut messages = request.into_inner();
            let mut header = translate::header(&mut messages).await?;
            let log = header.log.take();
            let upload = self.roll_upload(header, self.monitor.broker.cluster_id(cluster).await?)?;
            let source = self.admitted_source(&upload, log, messages).await;
            let copied = self.node.uploader.copy(&upload, source).await.map_err(|failure| failure.error)?;
            Ok(v1::RollResponse { stored: copied == UploadOutcome::Stored })
        })
        .await
    }

    async fn get_progress(&self, request: Request<v1::GetProgressRequest>) -> Reply<v1::GetProgressResponse> {
        if request.get_ref().leader_epoch.is_some() {
            Caller::of(&request)?.check_action(GET_PROGRESS_WITH_EPOCH)?;
        }
        respond(async {
            let cluster = translate::cluster(&request)?;
            let request = request.into_inner();
            let partition = self.partition(request.partition)?;
            let history = translate::epochs(&request.epochs)?;
            let local_start = non_negative("local_start_offset", Offset(request.local_start_offset))?;
            let leader_epoch =
                request.leader_epoch.map(|epoch| non_negative("leader_epoch", epoch).map(LeaderEpoch)).transpose()?;
            let replica = maintenance::ReplicaState { history: &history, local_start, leader_epoch };
            self.record_lookup(self.node.control.recent_state().await)?;
            if leader_epoch.is_some() {
                self.record_lookup(self.monitor.admit_writer(cluster).await)?;
            }
            let progress = self.record_lookup(
                maintenance::tiering_progress(&self.node.archive, &self.node.reader, &partition, replica).await,
            )?;
            Ok(v1::GetProgressResponse {
                archived: progress.archived.offsets().map(offset_range),
                gaps: progress.archived.gaps().map(offset_range).collect(),
                tiered_until: progress.tiered_until.0,
                deletable_until: progress.deletable_until.0,
            })
        })
        .await
    }

    async fn fetch(&self, request: Request<v1::FetchRequest>) -> Reply<v1::FetchResponse> {
        respond(async {
            let request = request.into_inner();
            let max_bytes =
                if request.max_bytes == 0 { DEFAULT_FETCH_BYTES } else { request.max_bytes.min(MAX_FETCH_BYTES) };
            let query = FetchQuery {
                offset: Offset(request.offset),
                max_bytes: max_bytes as usize,
                committed: request.isolation() == v1::Isolation::ReadCommitted,
                history: &translate::epochs(&request.epochs)?,
            };
            let _reservation = self.reserve_for_fetch(max_bytes).await?;
            let fetched = self.node.reader.fetch(&self.partition(request.partition)?, &query).await?;
            let aborted = |&AbortedTransaction { producer_id, first_offset }| v1::AbortedTransaction {
                producer_id,
                first_offset: first_offset.0,
            };
            Ok(v1::FetchResponse {
                batches: fetched.batches.iter().map(|item| &item.batch.bytes[..]).collect::<Vec<_>>().concat().into(),
                next_offset: fetched.next_offset.0,
                aborted: fetched.aborted.iter().map(aborted).collect(),
                undecided: fetched.undecided,
                archived: Some(offset_range(fetched.archived)),
            })
        })
        .await
    }

    async fn offset_for_time(&self, request: Request<v1::OffsetForTimeRequest>) -> Reply<v1::OffsetForTimeResponse> {
        respond(async {
            let request = request.into_inner();
            let partition = self.partition(request.partition)?;
            let history = translate::epochs(&request.epochs)?;
            let timestamp = non_negative("timestamp_ms", request.timestamp_ms)?;
            let found = self.node.reader.offset_for_time(&partition, &history, timestamp).await?;
            let after_gap = found.as_ref().and_then(|found| found.after_gap.clone()).map(offset_range);
            let found = found.map(|found| v1::TimedOffset { offset: found.offset.0, timestamp_ms: found.timestamp });
            Ok(v1::OffsetForTimeResponse { found, after_gap })
        })
        .await
    }

    async fn trim(&self, request: Request<v1::TrimRequest>) -> Reply<v1::TrimResponse> {
        respond(async {
            let cluster = translate::cluster(&request)?;
            let request = request.into_inner();
            let log_start = non_negative("log_start_offset", Offset(request.log_start_offset))?;
            if log_start == IndexName::DELETED {
                bail!(Invalid, "log_start_offset is beyond every offset; use DeletePartition");
            }
            let leader_epoch = LeaderEpoch(non_negative("leader_epoch", request.leader_epoch)?);
            let partition = self.partition(request.partition)?;
            let trim = maintenance::trim_for_leader(&self.node.archive, &partition, leader_epoch, log_start);
            self.run_delete(cluster, &partition.id.topic, trim).await?;
            Ok(v1::TrimResponse {})
        })
        .await
    }

    async fn delete_partition(
        &self,
        request: Request<v1::DeletePartitionRequest>,
    ) -> Reply<v1::DeletePartitionResponse> {
        respond(async {
            let cluster = translate::cluster(&request)?;
            let request = request.into_inner();
            let leader_epoch = LeaderEpoch(non_negative("leader_epoch", request.leader_epoch)?);
            let partition = self.partition(request.partition)?;
            let trim = maintenance::trim_for_leader(&self.node.archive, &partition, leader_epoch, IndexName::DELETED);
            self.run_delete(cluster, &partition.id.topic, trim).await?;
            Ok(v1::DeletePartitionResponse {})
        })
        .await
    }
}
