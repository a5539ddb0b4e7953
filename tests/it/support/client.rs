//! A gRPC client for the sidecar, with one method for each call and a timeout on every step.

use std::{iter, ops::Range};

use bytes::Bytes;
use coldlog::v1::{
    CopyHeader, CopyRequest, DeleteAllRequest, DeletePartitionRequest, DeleteRequest, FetchRequest, FetchResponse,
    GetProgressRequest, GetProgressResponse, GetStatusRequest, GetStatusResponse, IndexKind, Isolation, LogSource,
    OffsetForTimeRequest, ReadIndexRequest, ReadRequest, ReadResponse, ReplicaFiles, ReportRequest, RollHeader,
    RollRequest, TimedOffset, TrimRequest, admin_client::AdminClient, copy_request, roll_request,
    segments_client::SegmentsClient, tiering_client::TieringClient,
};
use futures::stream;
use tonic::{
    Response, Status, Streaming,
    transport::{Channel, Endpoint},
};
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient};

use super::{
    MIB,
    expect::assert_same_bytes,
    kafka::{
        log::Log,
        segment::{Segment, epoch_checkpoint},
    },
    wait::with_timeout,
};

type Result<T> = std::result::Result<T, Status>;

/// A connection to a sidecar.
#[derive(Clone)]
pub struct Client {
    pub channel: Channel,
}

impl Client {
    pub async fn connect(address: String) -> Self {
        // The default frames of 16 KiB would make this client, not the sidecar, the slow side.
        let endpoint = Endpoint::from_shared(address).unwrap().max_frame_size(MIB as u32);
        Self { channel: with_timeout("a connection", endpoint.connect()).await.unwrap() }
    }

    pub fn admin(&self) -> AdminClient<Channel> {
        AdminClient::new(self.channel.clone())
    }

    pub async fn status(&self) -> GetStatusResponse {
        reply(self.admin().get_status(GetStatusRequest {})).await.unwrap()
    }

    pub async fn assert_healthy(&self) {
        let health = reply(HealthClient::new(self.channel.clone()).check(HealthCheckRequest::default())).await;
        assert_eq!(health.unwrap().status(), ServingStatus::Serving);
    }
}

/// The calls of the `Segments` service that concern one segment.
impl Client {
    pub fn segments(&self) -> SegmentsClient<Channel> {
        SegmentsClient::new(self.channel.clone())
    }

    /// Copies a segment by streaming its bytes.
    pub async fn copy(&self, segment: &Segment) -> Result<()> {
        self.send_copy(segment.copy_header(segment.streamed()), segment.bytes.clone()).await
    }

    /// Copies a segment that the sidecar reads from a file.
    pub async fn copy_file(&self, segment: &Segment, file: LogSource) -> Result<()> {
        self.send_copy(segment.copy_header(file), Bytes::new()).await
    }

    pub async fn send_copy(&self, header: CopyHeader, log: Bytes) -> Result<()> {
        let parts = iter::once(copy_request::Part::Header(header)).chain(chunks(log).map(copy_request::Part::Chunk));
        let requests: Vec<_> = parts.map(|part| CopyRequest { part: Some(part) }).collect();
        reply(self.segments().copy(stream::iter(requests))).await.map(drop)
    }

    /// Starts a read and returns its stream.
    pub async fn open(&self, segment: &Segment, position: usize, length: Option<usize>) -> Result<Reader> {
        let length = length.map(|length| length as u64);
        let request =
            ReadRequest { segment: Some(segment.to_proto()), position: position as u64, length, ..Default::default() };
        reply(self.segments().read(request)).await.map(Reader)
    }

    pub async fn read(&self, segment: &Segment, position: usize, length: usize) -> Result<Vec<u8>> {
        self.open(segment, position, Some(length)).await?.rest().await
    }

    pub async fn read_all(&self, segment: &Segment) -> Result<Vec<u8>> {
        self.open(segment, 0, None).await?.rest().await
    }

    /// Reads the whole segment, and asserts that the bytes are right.
    pub async fn assert_reads(&self, segment: &Segment) {
        assert_same_bytes(&self.read_all(segment).await.unwrap(), &segment.bytes);
    }

    /// Reads a range, which may reach past the segment's end, and asserts that the bytes are right.
    pub async fn assert_reads_range(&self, segment: &Segment, range: Range<usize>) {
        let read = self.read(segment, range.start, range.len()).await.unwrap();
        assert_same_bytes(&read, &segment.bytes[range.start..range.end.min(segment.bytes.len())]);
    }

    /// Reads and checks the whole segment as Kafka does, with a new call for every `step` bytes.
    pub async fn assert_reads_in_steps(&self, segment: &Segment, step: usize) {
        for position in (0..segment.bytes.len()).step_by(step) {
            self.assert_reads_range(segment, position..position + step).await;
        }
    }

    /// Reads an index file. Returns `None` if the segment has no such file.
    pub async fn read_index(&self, segment: &Segment, kind: IndexKind) -> Result<Option<Bytes>> {
        let request = ReadIndexRequest { segment: Some(segment.to_proto()), kind: kind.into() };
        let mut stream = reply(self.segments().read_index(request)).await?;
        let first = with_timeout("an index", stream.message()).await?.expect("at least one message");
        let mut file = first.data.to_vec();
        while let Some(message) = with_timeout("an index", stream.message()).await? {
            assert_eq!(message.size, first.size);
            file.extend_from_slice(&message.data);
        }
        assert_eq!(file.len() as u64, first.size.unwrap_or(0), "the index ended early without an error");
        Ok(first.size.map(|_| file.into()))
    }

    pub async fn delete(&self, segment: &Segment) -> Result<()> {
        reply(self.segments().delete(DeleteRequest { segment: Some(segment.to_proto()) })).await.map(drop)
    }
}

/// The calls of the `Segments` service that concern a whole partition.
impl Client {
    pub async fn delete_all(&self, log: &Log, topic_deleted: bool, keep_if_stored_after_ms: i64) -> Result<()> {
        let request =
            DeleteAllRequest { partition: Some(log.partition.clone()), topic_deleted, keep_if_stored_after_ms };
        reply(self.segments().delete_all(request)).await.map(drop)
    }

    /// Calls `Report` as a broker that has these logs. Each log's start offset is that of its first leader epoch.
    pub async fn report(&self, logs: &[&Log]) {
        self.report_with_tiering(logs, Vec::new()).await;
    }

    /// Calls `Report` as a broker that has these logs, and these settings for their topics.
    pub async fn report_with_tiering(&self, logs: &[&Log], topics: Vec<coldlog::v1::TopicTiering>) {
        self.report_with(logs, ReportRequest { topics, ..ReportRequest::default() }).await;
    }

    /// Calls `Report` as the broker with this id, which has these logs, in a cluster of these brokers.
    pub async fn report_as_broker(&self, logs: &[&Log], broker_id: i32, brokers: &[i32]) {
        let membership = Some(coldlog::v1::Membership {
            broker_id,
            brokers_with_replicas: brokers.into(),
            has_metadata_manager: true,
        });
        self.report_with(logs, ReportRequest { membership, ..ReportRequest::default() }).await;
    }

    async fn report_with(&self, logs: &[&Log], request: ReportRequest) {
        let files = |log: &&Log| ReplicaFiles {
            partition: Some(log.partition.clone()),
            leader_epochs: epoch_checkpoint(&log.epochs).into(),
            log_start_offset: Some(log.epochs[0].start_offset),
        };
        reply(self.segments().report(ReportRequest { replicas: logs.iter().map(files).collect(), ..request }))
            .await
            .unwrap();
    }
}

/// The response stream of a `Read` call.
pub struct Reader(Streaming<ReadResponse>);

impl Reader {
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        let data = with_timeout("a read", self.0.message()).await?.map(|message| message.data);
        Ok(data.inspect(|data| assert!((1..=MIB).contains(&data.len()), "a message of {} bytes", data.len())))
    }

    /// Reads the stream to its end.
    pub async fn rest(mut self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        while let Some(data) = self.next().await? {
            bytes.extend_from_slice(&data);
        }
        Ok(bytes)
    }
}

/// The calls of the `Tiering` service. Each is made as the replica that holds `log`, with that log's leader epochs.
impl Client {
    pub fn tiering(&self) -> TieringClient<Channel> {
        TieringClient::new(self.channel.clone()).max_decoding_message_size(128 * MIB)
    }

    /// Calls `Roll` for a range of the log. Returns true if the segment was stored.
    pub async fn roll(&self, log: &Log, offsets: Range<i64>) -> Result<bool> {
        let segment = log.segment(offsets);
        let header = RollHeader { epochs: log.epochs.clone(), ..segment.roll_header(log.epoch(), segment.streamed()) };
        self.send_roll(header, segment.bytes).await
    }

    /// Rolls one segment for each pair of adjacent boundaries, and asserts that each is stored.
    pub async fn roll_at(&self, log: &Log, boundaries: &[i64]) {
        for pair in boundaries.windows(2) {
            assert!(self.roll(log, pair[0]..pair[1]).await.unwrap(), "{pair:?} was not stored");
        }
    }

    pub async fn send_roll(&self, header: RollHeader, log: Bytes) -> Result<bool> {
        let parts = iter::once(roll_request::Part::Header(header)).chain(chunks(log).map(roll_request::Part::Chunk));
        let requests: Vec<_> = parts.map(|part| RollRequest { part: Some(part) }).collect();
        Ok(reply(self.tiering().roll(stream::iter(requests))).await?.stored)
    }

    /// Calls `GetProgress` as a follower.
    pub async fn progress(&self, log: &Log, local_start_offset: i64) -> Result<GetProgressResponse> {
        self.send_progress(progress_request(log, local_start_offset)).await
    }

    /// Calls `GetProgress` as the leader, which fences older leaders.
    pub async fn progress_as_leader(&self, log: &Log, local_start_offset: i64) -> Result<GetProgressResponse> {
        let leader_epoch = Some(log.epoch());
        self.send_progress(GetProgressRequest { leader_epoch, ..progress_request(log, local_start_offset) }).await
    }

    pub async fn send_progress(&self, request: GetProgressRequest) -> Result<GetProgressResponse> {
        reply(self.tiering().get_progress(request)).await
    }

    pub async fn fetch(&self, request: FetchRequest) -> Result<FetchResponse> {
        reply(self.tiering().fetch(request)).await
    }

    /// Fetches until the offset stops advancing, and returns the responses joined into one.
    pub async fn fetch_all(&self, mut request: FetchRequest) -> Result<FetchResponse> {
        let mut batches = Vec::new();
        let mut aborted = Vec::new();
        with_timeout("the last fetch", async {
            loop {
                let response = self.fetch(request.clone()).await?;
                if response.next_offset == request.offset {
                    assert!(response.batches.is_empty());
                    return Ok(FetchResponse { batches: batches.into(), aborted, ..response });
                }
                assert!(response.next_offset > request.offset, "the fetch went backwards");
                batches.extend_from_slice(&response.batches);
                aborted.extend(response.aborted);
                request.offset = response.next_offset;
            }
        })
        .await
    }

    /// Asserts that a consumer that starts at `offsets.start` gets exactly those batches of `log`, each once.
    pub async fn assert_fetches(&self, log: &Log, offsets: Range<i64>) {
        let fetched = self.fetch_all(committed(log, offsets.start)).await.unwrap();
        assert_eq!(fetched.next_offset, offsets.end);
        assert_same_bytes(&fetched.batches, &log.bytes(offsets));
    }

    pub async fn offset_for_time(&self, log: &Log, timestamp_ms: i64) -> Result<Option<TimedOffset>> {
        let partition = Some(log.partition.clone());
        let request = OffsetForTimeRequest { partition, timestamp_ms, epochs: log.epochs.clone() };
        Ok(reply(self.tiering().offset_for_time(request)).await?.found)
    }

    pub async fn trim(&self, log: &Log, log_start_offset: i64) -> Result<()> {
        let request =
            TrimRequest { partition: Some(log.partition.clone()), leader_epoch: log.epoch(), log_start_offset };
        reply(self.tiering().trim(request)).await.map(drop)
    }

    pub async fn delete_partition(&self, log: &Log) -> Result<()> {
        let request = DeletePartitionRequest { partition: Some(log.partition.clone()), leader_epoch: log.epoch() };
        reply(self.tiering().delete_partition(request)).await.map(drop)
    }
}

/// Builds a follower's `GetProgress` request.
pub fn progress_request(log: &Log, local_start_offset: i64) -> GetProgressRequest {
    let partition = Some(log.partition.clone());
    GetProgressRequest { partition, leader_epoch: None, local_start_offset, epochs: log.epochs.clone() }
}

/// Builds a read-committed fetch request.
pub fn committed(log: &Log, offset: i64) -> FetchRequest {
    FetchRequest { partition: Some(log.partition.clone()), offset, epochs: log.epochs.clone(), ..Default::default() }
}

/// Builds a read-uncommitted fetch request.
pub fn uncommitted(log: &Log, offset: i64) -> FetchRequest {
    FetchRequest { isolation: Isolation::ReadUncommitted.into(), ..committed(log, offset) }
}

/// Awaits a call with a timeout, and returns its response message.
pub async fn reply<T>(call: impl Future<Output = Result<Response<T>>>) -> Result<T> {
    with_timeout("the sidecar's reply", call).await.map(Response::into_inner)
}

fn chunks(bytes: Bytes) -> impl Iterator<Item = Bytes> {
    (0..bytes.len()).step_by(MIB).map(move |start| bytes.slice(start..bytes.len().min(start + MIB)))
}
