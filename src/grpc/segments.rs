//! `Segments`, for the Kafka plugin.

use std::sync::Arc;

use bytes::Bytes;
use coldlog_api::{
    v1,
    v1::{IndexKind, copy_request::Part},
};
use coldlog_common::{
    error::{Context, Error, Kind, Result, bail},
    runtime::blocking,
};
use coldlog_core::{
    cache::{BlockFile, Delivery},
    index::{BrokerState, Partition},
    maintenance,
    read::Piece,
    upload::Upload,
};
use coldlog_format::{
    kafka::{Uuid, batch::NO_TIMESTAMP, checkpoint, epochs::Epochs},
    segment::{BLOCK_BYTES, Description, Origin, Reason, SegmentKey},
};
use futures::{StreamExt, stream, stream::BoxStream};
use tonic::{Request, Response, Status, Streaming, metadata::MetadataValue};

use super::{
    Api, Reply,
    generated::segments_server::Segments,
    guard::Caller,
    to_status,
    translate::{self, UploadMessage, not_negative, required},
};

impl UploadMessage for v1::CopyRequest {
    type Header = v1::CopyHeader;

    fn into_part(self) -> Option<Result<Self::Header, Bytes>> {
        self.part.map(|part| match part {
            Part::Header(header) => Ok(header),
            Part::Chunk(chunk) => Err(chunk),
        })
    }
}

impl Api {
    fn segment(&self, segment: Option<v1::Segment>) -> Result<(Arc<Partition>, SegmentKey, Epochs)> {
        let segment = required("segment", segment)?;
        let start = not_negative("segment.start_offset", segment.start_offset)?;
        let Some(end) = segment.end_offset.checked_add(1).filter(|end| *end > start) else {
            bail!(Invalid, "segment.end_offset is {}, which cannot follow offset {start}", segment.end_offset);
        };
        let epochs = translate::epochs(&segment.epochs)?.within(start..end);
        let last_epoch = required("segment.epochs, with an epoch inside the segment,", epochs.last())?.epoch;
        let key = SegmentKey { start, end, last_epoch, id: Uuid::from_bytes(&segment.id).context("segment.id")? };
        Ok((self.partition(segment.partition)?, key, epochs))
    }
}

fn read_response(piece: Piece) -> v1::ReadResponse {
    let describe = |BlockFile { block, length, crc32c, path }| v1::BlockFile {
        position: u64::from(block) * BLOCK_BYTES,
        length: length as u32,
        crc32c,
        path,
    };
    match piece {
        Piece::Bytes(data) => v1::ReadResponse { data, files: Vec::new() },
        Piece::Files(files) => {
            v1::ReadResponse { data: Bytes::new(), files: files.into_iter().map(describe).collect() }
        }
    }
}

#[tonic::async_trait]
impl Segments for Api {
    type ReadStream = BoxStream<'static, Result<v1::ReadResponse, Status>>;
    type ReadIndexStream = BoxStream<'static, Result<v1::ReadIndexResponse, Status>>;
    type ListSegmentsStream = BoxStream<'static, Result<v1::ListSegmentsResponse, Status>>;

    async fn copy(&self, request: Request<Streaming<v1::CopyRequest>>) -> Reply<v1::CopyResponse> {
        let cluster = translate::cluster(&request).map_err(to_status)?;
        let mut messages = request.into_inner();
        let header = translate::header(&mut messages).await.map_err(to_status)?;
        let (partition, key, epochs) = self.segment(header.segment).map_err(to_status)?;
        let indexes = translate::indexes(header.indexes);
        // The file is kept as it came, so one that does not parse only leaves the history short.
        let history = indexes.leader_epochs.as_ref().and_then(|file| checkpoint::leader_epochs(file).ok());
        let history = history.unwrap_or_default().before(key.end);
        let upload = Upload {
            cluster: self.watch.broker.cluster(cluster).await.map_err(to_status)?,
            log_start: self.watch.broker.log_start(&partition.id),
            partition,
            key,
            origin: Origin::Plugin,
            description: Description { epochs, history, broker_id: header.broker_id, indexes },
            max_timestamp: header.max_timestamp_ms.max(NO_TIMESTAMP),
            leader_epoch: None,
            // Kafka does not say whether a topic was compacted once.
            compacted: true,
        };
        let source = self.admitted_source(&upload, header.log, messages).await;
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
        let v1::ReadRequest { segment, position, length, accepts_files } = request.into_inner();
        let (partition, key, _) = self.segment(segment).map_err(to_status)?;
        let end = position.saturating_add(length.unwrap_or(u64::MAX));
        let delivery = if accepts_files && caller.is_on_socket() { Delivery::Files } else { Delivery::Bytes };
        let pieces = self
            .node
            .reader
            .open(&partition, &key)
            .await
            .map_err(to_status)?
            .stream(position..end, delivery)
            .map_err(to_status)?;
        // A reader can keep a stream open for as long as it likes, and may be removed meanwhile.
        let message = move |piece: Result<Piece>| caller.check().and(Ok(read_response(piece.map_err(to_status)?)));
        Ok(Response::new(pieces.map(message).boxed()))
    }

    async fn read_index(&self, request: Request<v1::ReadIndexRequest>) -> Reply<Self::ReadIndexStream> {
        let request = request.into_inner();
        let kind = request.kind();
        let (partition, key, _) = self.segment(request.segment).map_err(to_status)?;
        let log = self.node.reader.open(&partition, &key).await.map_err(to_status)?;
        let files = &log.meta().indexes;
        let file = match kind {
            IndexKind::Offset => &files.offset,
            IndexKind::Time => &files.time,
            IndexKind::Transaction => &files.transaction,
            IndexKind::ProducerSnapshot => &files.producer_snapshot,
            IndexKind::LeaderEpochs => &files.leader_epochs,
            IndexKind::Unspecified => return Err(to_status(Error::new(Kind::Invalid, "kind is missing or unknown"))),
        };
        let size = file.as_ref().map(|file| file.len() as u64);
        let file = file.clone().unwrap_or_default();
        let messages = (0..file.len().max(1)).step_by(BLOCK_BYTES as usize).map(move |at| {
            Ok(v1::ReadIndexResponse { size, data: file.slice(at..file.len().min(at + BLOCK_BYTES as usize)) })
        });
        Ok(Response::new(stream::iter(messages).boxed()))
    }

    async fn delete(&self, request: Request<v1::DeleteRequest>) -> Reply<v1::DeleteResponse> {
        let cluster = translate::cluster(&request).map_err(to_status)?;
        let (partition, key, _) = self.segment(request.into_inner().segment).map_err(to_status)?;
        let delete = maintenance::delete_segment(&self.node.archive, &partition, &key, Reason::Kafka);
        self.deleting(cluster, &partition.id.topic, delete).await.map_err(to_status)?;
        Ok(Response::new(v1::DeleteResponse {}))
    }

    async fn delete_all(&self, request: Request<v1::DeleteAllRequest>) -> Reply<v1::DeleteAllResponse> {
        let cluster = translate::cluster(&request).map_err(to_status)?;
        let v1::DeleteAllRequest { partition, topic_deleted, keep_if_stored_after_ms } = request.into_inner();
        let partition = self.partition(partition).map_err(to_status)?;
        let delete =
            maintenance::delete_kafkas_segments(&self.node.archive, &partition, topic_deleted, keep_if_stored_after_ms);
        self.deleting(cluster, &partition.id.topic, delete).await.map_err(to_status)?;
        Ok(Response::new(v1::DeleteAllResponse {}))
    }

    async fn report(&self, request: Request<v1::ReportRequest>) -> Reply<v1::ReportResponse> {
        let cluster = translate::cluster(&request).map_err(to_status)?;
        let state = |replica: v1::ReplicaFiles| {
            // With a damaged epoch file the broker still has the topic, but its log start is not certain.
            let state = checkpoint::leader_epochs(&replica.leader_epochs)
                .map(|history| BrokerState::from_checkpoints(history, replica.log_start_offset));
            Ok((translate::partition_id(replica.partition)?, state.unwrap_or_default()))
        };
        let replicas = blocking(move || request.into_inner().replicas.into_iter().map(state).collect())
            .await
            .map_err(to_status)?;
        self.watch.broker.report(cluster, replicas);
        Ok(Response::new(v1::ReportResponse::default()))
    }

    async fn load(&self, request: Request<v1::LoadRequest>) -> Reply<v1::LoadResponse> {
        self.looked_up(self.load_replicas(request.into_inner().replicas).await).map_err(to_status)?;
        Ok(Response::new(v1::LoadResponse {}))
    }

    async fn find_segment(&self, request: Request<v1::FindSegmentRequest>) -> Reply<v1::FindSegmentResponse> {
        Ok(Response::new(self.looked_up(self.find(request.into_inner()).await).map_err(to_status)?))
    }

    async fn get_highest_offset(
        &self,
        request: Request<v1::GetHighestOffsetRequest>,
    ) -> Reply<v1::GetHighestOffsetResponse> {
        Ok(Response::new(v1::GetHighestOffsetResponse {
            offset: self.looked_up(self.highest_offset(request.into_inner()).await).map_err(to_status)?,
        }))
    }

    async fn list_segments(&self, request: Request<v1::ListSegmentsRequest>) -> Reply<Self::ListSegmentsStream> {
        Ok(Response::new(self.looked_up(self.list(request.into_inner()).await).map_err(to_status)?.map(Ok).boxed()))
    }
}
