//! Starts `coldlog replay`, and provides a low-level Kafka client that exposes the error codes that real clients handle
//! internally.

use bytes::{BufMut, Bytes, BytesMut};
use kafka_protocol::{
    ResponseError,
    messages::{
        fetch_request::{FetchPartition, FetchTopic},
        fetch_response::PartitionData,
        list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic},
        metadata_request::MetadataRequestTopic,
        offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic},
        offset_fetch_request::OffsetFetchRequestTopic,
        offset_for_leader_epoch_request::{OffsetForLeaderPartition, OffsetForLeaderTopic},
        *,
    },
    protocol::{Decodable, Encodable, HeaderVersion, Request},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::{MIB, node::Node, process::Running, wait::with_timeout};

pub const LATEST: i64 = -1;
pub const EARLIEST: i64 = -2;

pub type Answer<T> = Result<T, ResponseError>;

impl Node {
    /// Starts a replay endpoint on loopback.
    pub async fn replay(self, flags: &[&str]) -> Running {
        Running::spawn(self, "replay", &[&["--listen", "127.0.0.1:0", "--http", "127.0.0.1:0"], flags].concat()).await
    }
}

impl Running {
    pub async fn connect(&self) -> Connection {
        Connection { stream: TcpStream::connect(&self.addresses.listen).await.unwrap(), committed: false }
    }

    /// Returns the number of reads, writes and listings that the endpoint has sent to its stores.
    pub async fn store_requests(&self) -> usize {
        (self.metric("coldlog_store_reads_total").await + self.metric("coldlog_store_writes_total").await) as usize
    }

    /// Waits until the endpoint has counted `count` refusals with this cause.
    pub async fn await_refusals(&self, cause: &str, count: usize) {
        self.await_metric(&format!("coldlog_replay_refusals_total{{cause=\"{cause}\"}}"), count as f64).await;
    }
}

/// A connection to a replay endpoint.
pub struct Connection {
    pub stream: TcpStream,
    committed: bool,
}

/// Converts a Kafka error code into a result.
pub fn answer<T>(code: i16, value: T) -> Answer<T> {
    ResponseError::try_from_code(code).map_or(Ok(value), Err)
}

/// Encodes a request with its header and length prefix.
pub fn frame<R: Request>(request: &R, version: i16) -> BytesMut {
    let mut body = BytesMut::new();
    let header = RequestHeader::default().with_request_api_key(R::KEY).with_request_api_version(version);
    header.with_correlation_id(7).encode(&mut body, R::header_version(version)).unwrap();
    request.encode(&mut body, version).unwrap();
    let mut frame = BytesMut::new();
    frame.put_u32(body.len() as u32);
    frame.put(body);
    frame
}

fn name(topic: &str) -> TopicName {
    TopicName(topic.to_owned().into())
}

/// Builds a fetch request that does not wait for data. Partition `n` is fetched from `offsets[n]`.
pub fn fetch_request(topic: &str, offsets: &[i64], partition_max_bytes: usize) -> FetchRequest {
    let partitions = offsets.iter().zip(0..).map(|(offset, number)| {
        let partition = FetchPartition::default().with_partition(number).with_fetch_offset(*offset);
        partition.with_partition_max_bytes(partition_max_bytes as i32)
    });
    let topic = FetchTopic::default().with_topic(name(topic)).with_partitions(partitions.collect());
    FetchRequest::default().with_min_bytes(1).with_topics(vec![topic])
}

pub fn batches(partition: &PartitionData) -> Bytes {
    partition.records.clone().unwrap_or_default()
}

/// Returns the offset after the last of these batches of magic 2, or `None` if there is none.
fn end_offset(mut batches: &[u8]) -> Option<i64> {
    let mut end = None;
    while !batches.is_empty() {
        let int = |at: usize| i32::from_be_bytes(batches[at..at + 4].try_into().unwrap());
        end = Some(i64::from_be_bytes(batches[..8].try_into().unwrap()) + i64::from(int(23)) + 1);
        batches = &batches[12 + int(8) as usize..];
    }
    end
}

impl Connection {
    /// Switches the connection's requests to read committed.
    pub fn committed(self) -> Self {
        Self { committed: true, ..self }
    }

    pub async fn send(&mut self, bytes: &[u8]) {
        self.stream.write_all(bytes).await.unwrap();
    }

    pub async fn receive<T: Decodable + HeaderVersion>(&mut self, version: i16) -> T {
        let mut reply = vec![0; with_timeout("a reply", self.stream.read_u32()).await.unwrap() as usize];
        self.stream.read_exact(&mut reply).await.unwrap();
        let mut reply = Bytes::from(reply);
        assert_eq!(ResponseHeader::decode(&mut reply, T::header_version(version)).unwrap().correlation_id, 7);
        let body = T::decode(&mut reply, version).unwrap();
        assert!(reply.is_empty());
        body
    }

    pub async fn call<R: Request>(&mut self, request: &R, version: i16) -> R::Response {
        self.send(&frame(request, version)).await;
        self.receive(version).await
    }

    /// Waits for the endpoint to close the connection, and returns the number of bytes that arrived first.
    pub async fn await_close(mut self) -> usize {
        let mut rest = Vec::new();
        let _a_reset_is_a_close = with_timeout("the connection to close", self.stream.read_to_end(&mut rest)).await;
        rest.len()
    }

    pub async fn log_in(&mut self, user: &str, password: &str) -> Answer<()> {
        answer(self.call(&SaslHandshakeRequest::default().with_mechanism("PLAIN".into()), 1).await.error_code, ())?;
        let request = SaslAuthenticateRequest::default().with_auth_bytes(format!("\0{user}\0{password}").into());
        answer(self.call(&request, 1).await.error_code, ())
    }

    pub async fn metadata(&mut self, topic: Option<&str>) -> MetadataResponse {
        let topics = topic.map(|topic| vec![MetadataRequestTopic::default().with_name(Some(name(topic)))]);
        self.call(&MetadataRequest::default().with_topics(topics), 9).await
    }

    pub async fn topics(&mut self) -> Vec<String> {
        self.metadata(None).await.topics.iter().map(|topic| topic.name.as_ref().unwrap().to_string()).collect()
    }

    pub async fn partitions(&mut self, topic: &str) -> Answer<usize> {
        let topic = self.metadata(Some(topic)).await.topics.remove(0);
        answer(topic.error_code, topic.partitions.len())
    }

    pub async fn offset(&mut self, topic: &str, time: i64) -> Answer<i64> {
        let partitions = vec![ListOffsetsPartition::default().with_timestamp(time)];
        let topics = vec![ListOffsetsTopic::default().with_name(name(topic)).with_partitions(partitions)];
        let request = ListOffsetsRequest::default().with_isolation_level(self.committed.into()).with_topics(topics);
        let found = self.call(&request, 5).await.topics.remove(0).partitions.remove(0);
        answer(found.error_code, found.offset)
    }

    /// Returns the leader epoch that the metadata advertises for partition 0.
    pub async fn leader_epoch(&mut self, topic: &str) -> i32 {
        self.metadata(Some(topic)).await.topics[0].partitions[0].leader_epoch
    }

    /// Returns the offset at which an epoch of partition 0 ends, and the archive's epoch before that offset.
    pub async fn end_of_epoch(&mut self, topic: &str, epoch: i32) -> Answer<(i64, i32)> {
        let partitions = vec![OffsetForLeaderPartition::default().with_leader_epoch(epoch)];
        let topics = vec![OffsetForLeaderTopic::default().with_topic(name(topic)).with_partitions(partitions)];
        let response = self.call(&OffsetForLeaderEpochRequest::default().with_topics(topics), 3).await;
        let found = &response.topics[0].partitions[0];
        answer(found.error_code, (found.end_offset, found.leader_epoch))
    }

    /// Fetches from partition 0 once, as a client that has this leader epoch from the metadata.
    pub async fn fetch_with_epoch(&mut self, topic: &str, offset: i64, epoch: i32) -> Answer<()> {
        let mut request = fetch_request(topic, &[offset], MIB);
        request.topics[0].partitions[0].current_leader_epoch = epoch;
        answer(self.fetch_with(request).await[0].error_code, ())
    }

    pub async fn fetch_with(&mut self, request: FetchRequest) -> Vec<PartitionData> {
        self.call(&request.with_isolation_level(self.committed.into()), 11).await.responses.remove(0).partitions
    }

    /// Fetches from partition 0. Like a real client, it retries after NOT_LEADER_OR_FOLLOWER, and after an empty reply
    /// while the endpoint is still reading the store.
    pub async fn fetch(&mut self, topic: &str, offset: i64) -> Answer<PartitionData> {
        with_timeout("a fetch", async {
            loop {
                let found = self.fetch_with(fetch_request(topic, &[offset], MIB)).await.remove(0);
                let is_pending = batches(&found).is_empty() && found.last_stable_offset != offset;
                match answer(found.error_code, found) {
                    Err(ResponseError::NotLeaderOrFollower) => {}
                    Ok(_) if is_pending => {}
                    answer => return answer,
                }
            }
        })
        .await
    }

    /// Reads partition 0 up to its end or the first error. Returns the batches, and the end offset or the error.
    pub async fn read_from(&mut self, topic: &str, mut offset: i64) -> (Vec<u8>, Answer<i64>) {
        let mut all = Vec::new();
        loop {
            let batches = match self.fetch(topic, offset).await {
                Ok(found) => batches(&found),
                Err(error) => return (all, Err(error)),
            };
            let Some(end) = end_offset(&batches) else { return (all, Ok(offset)) };
            all.extend(&batches);
            offset = end;
        }
    }

    /// Sends one fetch with a consumer's default settings, in which partition `n` is read from `offsets[n]`. Advances
    /// the offsets, and returns the number of partitions that had records.
    pub async fn poll(&mut self, topic: &str, offsets: &mut [i64]) -> usize {
        let request = fetch_request(topic, offsets, MIB).with_max_bytes(50 << 20).with_max_wait_ms(500);
        let mut served = 0;
        for (found, offset) in self.fetch_with(request).await.iter().zip(offsets) {
            let result = answer(found.error_code, ());
            assert!(matches!(result, Ok(()) | Err(ResponseError::NotLeaderOrFollower)), "{result:?}");
            if let Some(end) = end_offset(&batches(found)) {
                *offset = end;
                served += 1;
            }
        }
        served
    }

    /// Polls until the partitions have reached the offsets `ends`, and returns the number of fetches that it took.
    pub async fn poll_until(&mut self, topic: &str, offsets: &mut [i64], ends: &[i64]) -> usize {
        with_timeout("the partitions' records", async {
            let mut fetches = 0;
            while offsets != ends {
                self.poll(topic, offsets).await;
                fetches += 1;
            }
            fetches
        })
        .await
    }

    /// Commits an offset for partition 0, as a consumer that has not joined the group.
    pub async fn commit(&mut self, group: &str, topic: &str, offset: i64) -> Answer<()> {
        self.commit_with_epoch(group, topic, offset, -1).await
    }

    pub async fn commit_with_epoch(&mut self, group: &str, topic: &str, offset: i64, epoch: i32) -> Answer<()> {
        let partition = OffsetCommitRequestPartition::default().with_committed_offset(offset);
        let partitions = vec![partition.with_committed_leader_epoch(epoch)];
        let topics = vec![OffsetCommitRequestTopic::default().with_name(name(topic)).with_partitions(partitions)];
        let request = OffsetCommitRequest::default().with_group_id(GroupId(group.to_owned().into()));
        answer(self.call(&request.with_topics(topics), 7).await.topics[0].partitions[0].error_code, ())
    }

    pub async fn committed_offset(&mut self, group: &str, topic: &str) -> Answer<i64> {
        self.committed_offset_and_epoch(group, topic).await.map(|(offset, _)| offset)
    }

    pub async fn committed_offset_and_epoch(&mut self, group: &str, topic: &str) -> Answer<(i64, i32)> {
        let topics = vec![OffsetFetchRequestTopic::default().with_name(name(topic)).with_partition_indexes(vec![0])];
        let request = OffsetFetchRequest::default().with_group_id(GroupId(group.to_owned().into()));
        let found = self.call(&request.with_topics(Some(topics)), 5).await.topics.remove(0).partitions.remove(0);
        answer(found.error_code, (found.committed_offset, found.committed_leader_epoch))
    }
}
