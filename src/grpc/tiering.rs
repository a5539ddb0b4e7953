//! `Tiering`, for any broker.

use std::time::Duration;

use bytes::Bytes;
use coldlog_api::{v1, v1::roll_request::Part};
use coldlog_common::{
    error::{Error, Kind, Result, bail},
    runtime::within,
};
use coldlog_core::{
    maintenance,
    read::FetchQuery,
    upload::{Copied, Upload, derived_key},
};
use coldlog_format::{
    kafka::{ClusterId, batch::NO_TIMESTAMP, epochs::Epochs},
    segment::{Description, IndexName, Origin},
};
use tokio::sync::SemaphorePermit;
use tonic::{Request, Response, Streaming};

use super::{
    Api, Reply,
    generated::tiering_server::Tiering,
    guard::{Caller, FENCING},
    to_status,
    translate::{self, UploadMessage, not_negative, offset_range, required},
};

const DEFAULT_FETCH_BYTES: u32 = 1 << 20;
const MAX_FETCH_BYTES: u32 = 64 << 20;
/// For all the fetches that are being put together.
pub const FETCH_MEMORY: usize = 256 << 20;
const WAIT_FOR_MEMORY: Duration = Duration::from_secs(30);

impl UploadMessage for v1::RollRequest {
    type Header = v1::RollHeader;

    fn into_part(self) -> Option<Result<Self::Header, Bytes>> {
        self.part.map(|part| match part {
            Part::Header(header) => Ok(header),
            Part::Chunk(chunk) => Err(chunk),
        })
    }
}

impl Api {
    async fn reserve_for_fetch(&self, bytes: u32) -> Result<SemaphorePermit<'_>> {
        let reserve =
            async { self.fetch_memory.acquire_many(bytes).await.map_err(|error| Error::new(Kind::Busy, error)) };
        within(WAIT_FOR_MEMORY, reserve)
            .await
            .map_err(|error| error.with_kind(Kind::Busy).context("waiting for other fetches"))
    }

    fn rolled(&self, header: v1::RollHeader, cluster: Option<ClusterId>) -> Result<Upload> {
        let partition = self.partition(header.partition)?;
        let v1::OffsetRange { start, end } = required("offsets", header.offsets)?;
        if not_negative("offsets.start", start)? >= end {
            bail!(Invalid, "offsets.end is {end}, and must be above offsets.start, {start}");
        }
        let history = translate::epochs(&header.epochs)?.before(end);
        let epochs = if header.epochs.is_empty() { Epochs::single(0, start) } else { history.within(start..end) };
        let last_epoch = required("epochs, with an epoch that begins before offsets.end,", epochs.last())?.epoch;
        let leader_epoch = not_negative("leader_epoch", header.leader_epoch)?;
        Ok(Upload {
            key: derived_key(&partition.id, start..end, last_epoch),
            partition,
            origin: Origin::Api,
            cluster,
            log_start: None,
            description: Description { epochs, history, broker_id: -1, indexes: translate::indexes(header.indexes) },
            max_timestamp: NO_TIMESTAMP,
            leader_epoch: Some(leader_epoch),
            compacted: header.compacted,
        })
    }
}

#[tonic::async_trait]
impl Tiering for Api {
    async fn roll(&self, request: Request<Streaming<v1::RollRequest>>) -> Reply<v1::RollResponse> {
        let cluster = translate::cluster(&request).map_err(to_status)?;
        let mut messages = request.into_inner();
        let mut header = translate::header(&mut messages).await.map_err(to_status)?;
        let log = header.log.take();
        let upload =
            self.rolled(header, self.watch.broker.cluster(cluster).await.map_err(to_status)?).map_err(to_status)?;
        let source = self.admitted_source(&upload, log, messages).await;
        let copied =
            self.node.uploader.copy(&upload, source).await.map_err(|failure| failure.error).map_err(to_status)?;
        Ok(Response::new(v1::RollResponse { stored: copied == Copied::Stored }))
    }

    async fn get_progress(&self, request: Request<v1::GetProgressRequest>) -> Reply<v1::GetProgressResponse> {
        if request.get_ref().leader_epoch.is_some() {
            Caller::of(&request)?.check_for(FENCING)?;
        }
        let cluster = translate::cluster(&request).map_err(to_status)?;
        let request = request.into_inner();
        let partition = self.partition(request.partition).map_err(to_status)?;
        let history = translate::epochs(&request.epochs).map_err(to_status)?;
        let local_start = not_negative("local_start_offset", request.local_start_offset).map_err(to_status)?;
        let leader_epoch =
            request.leader_epoch.map(|epoch| not_negative("leader_epoch", epoch)).transpose().map_err(to_status)?;
        let replica = maintenance::Replica { history: &history, local_start, leader_epoch };
        self.looked_up(self.node.control.current().await).map_err(to_status)?;
        if leader_epoch.is_some() {
            self.looked_up(self.watch.admit_writer(cluster).await).map_err(to_status)?;
        }
        let progress = self
            .looked_up(maintenance::progress(&self.node.archive, &self.node.reader, &partition, replica).await)
            .map_err(to_status)?;
        Ok(Response::new(v1::GetProgressResponse {
            archived: progress.archived.offsets().map(offset_range),
            gaps: progress.archived.gaps().map(offset_range).collect(),
            tiered_until: progress.tiered_until,
            deletable_until: progress.deletable_until,
        }))
    }

    async fn fetch(&self, request: Request<v1::FetchRequest>) -> Reply<v1::FetchResponse> {
        let request = request.into_inner();
        let max_bytes =
            if request.max_bytes == 0 { DEFAULT_FETCH_BYTES } else { request.max_bytes.min(MAX_FETCH_BYTES) };
        let query = FetchQuery {
            offset: request.offset,
            max_bytes: max_bytes as usize,
            committed: request.isolation() == v1::Isolation::ReadCommitted,
            history: &translate::epochs(&request.epochs).map_err(to_status)?,
        };
        let _memory = self.reserve_for_fetch(max_bytes).await.map_err(to_status)?;
        let fetched = self
            .node
            .reader
            .fetch(&self.partition(request.partition).map_err(to_status)?, &query)
            .await
            .map_err(to_status)?;
        let aborted = |&(producer_id, first_offset)| v1::AbortedTransaction { producer_id, first_offset };
        Ok(Response::new(v1::FetchResponse {
            batches: fetched.batches.iter().map(|(batch, _)| &batch.bytes[..]).collect::<Vec<_>>().concat().into(),
            next_offset: fetched.next_offset,
            aborted: fetched.aborted.iter().map(aborted).collect(),
            undecided: fetched.undecided,
            archived: Some(offset_range(fetched.archived)),
        }))
    }

    async fn offset_for_time(&self, request: Request<v1::OffsetForTimeRequest>) -> Reply<v1::OffsetForTimeResponse> {
        let request = request.into_inner();
        let partition = self.partition(request.partition).map_err(to_status)?;
        let history = translate::epochs(&request.epochs).map_err(to_status)?;
        let timestamp = not_negative("timestamp_ms", request.timestamp_ms).map_err(to_status)?;
        let found = self.node.reader.offset_for_time(&partition, &history, timestamp).await.map_err(to_status)?;
        let after_gap = found.as_ref().and_then(|found| found.after_gap.clone()).map(offset_range);
        let found = found.map(|found| v1::TimedOffset { offset: found.offset, timestamp_ms: found.timestamp });
        Ok(Response::new(v1::OffsetForTimeResponse { found, after_gap }))
    }

    async fn trim(&self, request: Request<v1::TrimRequest>) -> Reply<v1::TrimResponse> {
        let cluster = translate::cluster(&request).map_err(to_status)?;
        let request = request.into_inner();
        let log_start = not_negative("log_start_offset", request.log_start_offset).map_err(to_status)?;
        if log_start == IndexName::DELETED {
            return Err(to_status(Error::new(
                Kind::Invalid,
                "log_start_offset is beyond every offset; use DeletePartition",
            )));
        }
        let leader_epoch = not_negative("leader_epoch", request.leader_epoch).map_err(to_status)?;
        let partition = self.partition(request.partition).map_err(to_status)?;
        self.deleting(
            cluster,
            &partition.id.topic,
            maintenance::trim(&self.node.archive, &partition, leader_epoch, log_start),
        )
        .await
        .map_err(to_status)?;
        Ok(Response::new(v1::TrimResponse {}))
    }

    async fn delete_partition(
        &self,
        request: Request<v1::DeletePartitionRequest>,
    ) -> Reply<v1::DeletePartitionResponse> {
        let cluster = translate::cluster(&request).map_err(to_status)?;
        let request = request.into_inner();
        let leader_epoch = not_negative("leader_epoch", request.leader_epoch).map_err(to_status)?;
        let partition = self.partition(request.partition).map_err(to_status)?;
        self.deleting(
            cluster,
            &partition.id.topic,
            maintenance::trim(&self.node.archive, &partition, leader_epoch, IndexName::DELETED),
        )
        .await
        .map_err(to_status)?;
        Ok(Response::new(v1::DeletePartitionResponse {}))
    }
}
