//! Implements the `Segments` service, which the Kafka plugin calls.

use std::sync::Arc;

use bytes::Bytes;
use coldlog_api::{
    v1,
    v1::{IndexKind, copy_request::Part},
};
use coldlog_common::{
    error::{Context, Result, bail},
    runtime::{blocking, now_ms},
    shared_memory::Location,
};
use coldlog_core::{
    cache::{BlockSource, Delivery, SharedBlock},
    cluster::Membership,
    index::{BrokerState, Partition},
    maintenance,
    read::SegmentChunk,
    sidecar::TopicTiering,
    upload::{LogSource, UploadRequest},
};
use coldlog_format::{
    kafka::{Offset, Topic, Uuid, batch::NO_TIMESTAMP, checkpoint, epochs::Epochs},
    segment::{BLOCK_BYTES, BrokerMetadata, DeleteReason, Origin, SegmentKey},
};
use futures::{StreamExt, stream, stream::BoxStream};
use tonic::{Request, Response, Status, Streaming, metadata::MetadataValue};

use super::{
    Reply, Services,
    authorization::Caller,
    generated::segments_server::Segments,
    respond, to_status,
    translate::{self, UploadMessage, UploadPart, non_negative, required},
};

impl UploadMessage for v1::CopyRequest {
    type Header = v1::CopyHeader;

    fn into_part(self) -> Option<UploadPart<Self::Header>> {
        self.part.map(|part| match part {
            Part::Header(header) => UploadPart::Header(header),
            Part::Chunk(chunk) => UploadPart::Chunk(chunk),
        })
    }
}

/// The segment that a request names.
struct RequestedSegment {
    partition: Arc<Partition>,
    key: SegmentKey,
    epochs: Epochs,
}

impl Services {
    fn segment(&self, segment: Option<v1::Segment>) -> Result<RequestedSegment> {
        let segment = required("segment", segment)?;
        let start = non_negative("segment.start_offset", Offset(segment.start_offset))?;
        let Some(end) = Offset(segment.end_offset).checked_add(1).filter(|end| *end > start) else {
            bail!(Invalid, "segment.end_offset is {}, which cannot follow offset {start}", segment.end_offset);
        };
        let epochs = translate::epochs(&segment.epochs)?.within(start..end);
        let last_epoch = required("segment.epochs, with an epoch inside the segment,", epochs.last())?.epoch;
        let key = SegmentKey { start, end, last_epoch, id: Uuid::from_bytes(&segment.id).context("segment.id")? };
        Ok(RequestedSegment { partition: self.partition(segment.partition)?, key, epochs })
    }

    /// Reads the header of a Copy call, and returns the upload and the source of its bytes. If the source cannot be
    /// opened or the upload may not start, the inner error is passed to the uploader, which reports it.
    async fn begin_copy(
        &self,
        request: Request<Streaming<v1::CopyRequest>>,
    ) -> Result<(UploadRequest, Result<LogSource>)> {
        let cluster = translate::cluster(&request)?;
        let mut messages = request.into_inner();
        let header = translate::header(&mut messages).await?;
        let RequestedSegment { partition, key, epochs } = self.segment(header.segment)?;
        let indexes = translate::indexes(header.indexes);
        // A parse error in the leader epoch file does not fail the upload. The file is still stored unchanged, and only
        // the epoch history is incomplete.
        let history = indexes.leader_epochs.as_ref().and_then(|file| checkpoint::leader_epochs(file).ok());
        let history = history.unwrap_or_default().before(key.end);
        let upload = UploadRequest {
            cluster: self.monitor.broker.cluster_id(cluster).await?,
            log_start: self.monitor.broker.log_start(&partition.id),
            partition,
            key,
            origin: Origin::Plugin,
            description: BrokerMetadata { epochs, history, broker_id: header.broker_id, indexes },
            max_timestamp: header.max_timestamp_ms.max(NO_TIMESTAMP),
            leader_epoch: None,
            // Kafka does not report whether a topic was ever compacted, so assume that it was.
            compacted: true,
        };
        let source = self.admitted_source(&upload, header.log, messages).await;
        Ok((upload, source))
    }
}

fn read_response(piece: SegmentChunk) -> v1::ReadResponse {
    let describe = |SharedBlock { block, length, crc32c, source }| {
        let (path, slot) = match source {
            BlockSource::File(path) => (path, None),
            BlockSource::Memory(Location { position, tag_position, tag }) => {
                (String::new(), Some(v1::MemorySlot { position, tag_position, tag }))
            }
        };
        v1::BlockFile { position: u64::from(block) * BLOCK_BYTES, length: length as u32, crc32c, path, slot }
    };
    match piece {
        SegmentChunk::Bytes(data) => v1::ReadResponse { data, files: Vec::new() },
        SegmentChunk::Shared(files) => {
            v1::ReadResponse { data: Bytes::new(), files: files.into_iter().map(describe).collect() }
        }
    }
}

#[tonic::async_trait]
impl Segments for Services {
    type ReadStream = BoxStream<'static, Result<v1::ReadResponse, Status>>;
    type ReadIndexStream = BoxStream<'static, Result<v1::ReadIndexResponse, Status>>;
    type ReadRestoredLogStream = BoxStream<'static, Result<v1::ReadRestoredLogResponse, Status>>;
    type ListSegmentsStream = BoxStream<'static, Result<v1::ListSegmentsResponse, Status>>;

    async fn copy(&self, request: Request<Streaming<v1::CopyRequest>>) -> Reply<v1::CopyResponse> {
        let (upload, source) = self.begin_copy(request).await.map_err(to_status)?;
        self.node.uploader.copy(&upload, source).await.map_err(|failure| {
            let mut status = to_status(failure.error);
            if failure.certainly_not_indexed {
                status.metadata_mut().insert("coldlog-indexed", MetadataValue::from_static("no"));
            }
            status
        })?;
        Ok(Response::new(v1::CopyResponse {}))
    }

    async fn read(&self, request: Request<v1::ReadRequest>) -> Reply<Self::ReadStream> {
        let caller = Caller::of(&request)?;
        respond(async {
            let v1::ReadRequest { segment, position, length, accepts_files, accepts_memory } = request.into_inner();
            let RequestedSegment { partition, key, .. } = self.segment(segment)?;
            let end = position.saturating_add(length.unwrap_or(u64::MAX));
            let delivery = match (accepts_files && caller.is_on_unix_socket(), accepts_memory) {
                (false, _) => Delivery::Bytes,
                (true, false) => Delivery::Files,
                (true, true) => Delivery::FilesAndMemory,
            };
            let pieces = self.node.reader.open(&partition, &key).await?.stream(position..end, delivery)?;
            // A stream can stay open indefinitely, and a reload may revoke the caller meanwhile, so each message is
            // checked.
            let message =
                move |piece: Result<SegmentChunk>| caller.check().and(Ok(read_response(piece.map_err(to_status)?)));
            Ok(pieces.map(message).boxed())
        })
        .await
    }

    async fn read_index(&self, request: Request<v1::ReadIndexRequest>) -> Reply<Self::ReadIndexStream> {
        respond(async {
            let request = request.into_inner();
            let kind = request.kind();
            let RequestedSegment { partition, key, .. } = self.segment(request.segment)?;
            let files = self.node.reader.index_files(&partition, &key).await?;
            let file = match kind {
                IndexKind::Offset => &files.offset,
                IndexKind::Time => &files.time,
                IndexKind::Transaction => &files.transaction,
                IndexKind::ProducerSnapshot => &files.producer_snapshot,
                IndexKind::LeaderEpochs => &files.leader_epochs,
                IndexKind::Unspecified => bail!(Invalid, "kind is missing or unknown"),
            };
            let size = file.as_ref().map(|file| file.len() as u64);
            let file = file.clone().unwrap_or_default();
            let messages = (0..file.len().max(1)).step_by(BLOCK_BYTES as usize).map(move |at| {
                Ok(v1::ReadIndexResponse { size, data: file.slice(at..file.len().min(at + BLOCK_BYTES as usize)) })
            });
            Ok(stream::iter(messages).boxed())
        })
        .await
    }

    async fn delete(&self, request: Request<v1::DeleteRequest>) -> Reply<v1::DeleteResponse> {
        respond(async {
            let cluster = translate::cluster(&request)?;
            let RequestedSegment { partition, key, .. } = self.segment(request.into_inner().segment)?;
            let delete = maintenance::delete_segment(&self.node.archive, &partition, &key, DeleteReason::Kafka);
            self.run_delete(cluster, &partition.id.topic, delete).await?;
            Ok(v1::DeleteResponse {})
        })
        .await
    }

    async fn delete_all(&self, request: Request<v1::DeleteAllRequest>) -> Reply<v1::DeleteAllResponse> {
        respond(async {
            let cluster = translate::cluster(&request)?;
            let v1::DeleteAllRequest { partition, topic_deleted, keep_if_stored_after_ms } = request.into_inner();
            let partition = self.partition(partition)?;
            let delete = maintenance::delete_plugin_segments(
                &self.node.archive,
                &partition,
                topic_deleted,
                keep_if_stored_after_ms,
            );
            self.run_delete(cluster, &partition.id.topic, delete).await?;
            Ok(v1::DeleteAllResponse {})
        })
        .await
    }

    async fn report(&self, request: Request<v1::ReportRequest>) -> Reply<v1::ReportResponse> {
        respond(async {
            let cluster = translate::cluster(&request)?;
            let state = |replica: v1::ReplicaFiles| {
                // A replica with a damaged epoch file is kept with an empty state. The broker still has the topic, but
                // its log start is uncertain.
                let state = checkpoint::leader_epochs(&replica.leader_epochs)
                    .map(|history| BrokerState::from_checkpoints(history, replica.log_start_offset.map(Offset)));
                Ok((translate::partition_id(replica.partition)?, state.unwrap_or_default()))
            };
            let tiering = |v1::TopicTiering { topic, is_tiered, copy_lag_ms, copy_lag_bytes }| {
                Ok((Topic::new(&topic)?, TopicTiering { is_tiered, copy_lag_ms, copy_lag_bytes }))
            };
            let v1::ReportRequest { replicas, topics, membership } = request.into_inner();
            let topics = topics.into_iter().map(tiering).collect::<Result<_>>()?;
            let replicas = blocking(move || replicas.into_iter().map(state).collect()).await?;
            self.monitor.broker.set_plugin_report(cluster, replicas, topics);
            if let Some(v1::Membership { broker_id, brokers_with_replicas, has_metadata_manager }) = membership {
                let brokers_with_replicas = brokers_with_replicas.into_iter().collect();
                let membership = Membership { at_ms: now_ms(), broker_id, brokers_with_replicas, has_metadata_manager };
                self.monitor.broker.set_membership(membership);
            }
            Ok(v1::ReportResponse::default())
        })
        .await
    }

    async fn poll_restore(&self, request: Request<v1::PollRestoreRequest>) -> Reply<v1::PollRestoreResponse> {
        respond(async { self.restore_work(translate::cluster(&request)?, request.into_inner()).await }).await
    }

    async fn read_restored_log(
        &self,
        request: Request<v1::ReadRestoredLogRequest>,
    ) -> Reply<Self::ReadRestoredLogStream> {
        respond(async {
            let chunks = self.restored_log(translate::cluster(&request)?, request.into_inner()).await?;
            Ok(chunks.map(|chunk| chunk.map_err(to_status)).boxed())
        })
        .await
    }

    async fn load(&self, request: Request<v1::LoadRequest>) -> Reply<v1::LoadResponse> {
        respond(async {
            self.record_lookup(self.load_replicas(request.into_inner().replicas).await)?;
            Ok(v1::LoadResponse {})
        })
        .await
    }

    async fn find_segment(&self, request: Request<v1::FindSegmentRequest>) -> Reply<v1::FindSegmentResponse> {
        respond(async { self.record_lookup(self.find(request.into_inner()).await) }).await
    }

    async fn get_highest_offset(
        &self,
        request: Request<v1::GetHighestOffsetRequest>,
    ) -> Reply<v1::GetHighestOffsetResponse> {
        respond(async {
            Ok(v1::GetHighestOffsetResponse {
                offset: self.record_lookup(self.highest_offset(request.into_inner()).await)?.map(|offset| offset.0),
            })
        })
        .await
    }

    async fn list_segments(&self, request: Request<v1::ListSegmentsRequest>) -> Reply<Self::ListSegmentsStream> {
        respond(async { Ok(self.record_lookup(self.list(request.into_inner()).await)?.map(Ok).boxed()) }).await
    }
}
