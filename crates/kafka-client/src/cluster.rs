//! Describes a whole cluster, and reads the offsets and raw batches of many partitions in one request.

use std::{collections::BTreeMap, time::Duration};

use bytes::Bytes;
use coldlog_common::{
    error::{Error, Kind, Result},
    host_port::HostPort,
};
use coldlog_format::kafka::{ClusterId, LeaderEpoch, Offset, PartitionId, Topic, Uuid};
use futures::future::join_all;
use kafka_protocol::{
    ResponseError,
    messages::{
        FetchRequest, ListOffsetsRequest,
        fetch_request::{FetchPartition, FetchTopic},
        fetch_response::PartitionData,
        list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic},
        metadata_response::MetadataResponseTopic,
    },
};

use crate::client::{
    EARLIEST, FETCH_VERSION, KafkaClient, LATEST, LIST_OFFSETS_VERSION, READ_COMMITTED, addresses, check_error_code,
    topic_name,
};

/// Kafka's own metadata manager keeps this topic, and does not mark it as internal.
const REMOTE_LOG_METADATA: &str = "__remote_log_metadata";
const READ_UNCOMMITTED: i8 = 0;
const MAX_FETCH_BYTES: i32 = 16 << 20;
const MAX_PARTITION_BYTES: i32 = 2 << 20;

/// A cluster's brokers and topics.
#[derive(Clone)]
pub struct ClusterLayout {
    /// The cluster's id.
    pub id: ClusterId,
    /// The running brokers, by id.
    pub brokers: BTreeMap<i32, BrokerLayout>,
    /// False if a partition of an internal topic has no leader, so that some groups or transactions cannot be seen.
    pub has_all_coordinators: bool,
    /// The topics that this user may describe, except the internal ones.
    pub topics: BTreeMap<Topic, TopicLayout>,
}

/// A running broker.
#[derive(Clone)]
pub struct BrokerLayout {
    /// The address that the broker advertises.
    pub address: HostPort,
    /// The broker's rack, if it has one.
    pub rack: Option<String>,
}

/// A topic's id and partitions.
#[derive(Clone)]
pub struct TopicLayout {
    /// The topic's id.
    pub id: Uuid,
    /// The partitions, in order.
    pub partitions: Vec<PartitionLayout>,
}

/// A partition's leader and number of replicas.
#[derive(Clone, Copy)]
pub struct PartitionLayout {
    /// The leader's broker id, or -1.
    pub leader: i32,
    /// The leader's epoch.
    pub leader_epoch: LeaderEpoch,
    /// The number of replicas.
    pub replicas: usize,
}

/// The kind of offset to look up.
#[derive(Clone, Copy)]
pub enum OffsetKind {
    /// The log start.
    Start,
    /// The last stable offset.
    Stable,
    /// The high watermark.
    End,
}

/// One partition of a fetch.
pub struct RawFetch {
    /// The partition.
    pub partition: PartitionId,
    /// The epoch of the leader that is asked.
    pub leader_epoch: LeaderEpoch,
    /// The offset to read from.
    pub offset: Offset,
    /// The leader epoch of the record before that offset, if it is known.
    pub last_epoch: Option<LeaderEpoch>,
}

/// The result of a fetch for one partition.
pub enum RawFetched {
    /// The leader's batches, including markers and aborted batches. The last one may be incomplete.
    Batches {
        /// The bytes of the batches.
        bytes: Bytes,
        /// The high watermark.
        end: Offset,
    },
    /// An election has replaced records before the requested offset.
    Diverged {
        /// The leader's newest epoch that is not later than the one in the request.
        epoch: LeaderEpoch,
        /// The offset at which that epoch ends in the leader's log.
        end: Offset,
    },
    /// The leader does not have the offset, or does not know the epoch before it.
    OutOfRange,
}

impl ClusterLayout {
    /// Returns every partition.
    pub fn partitions(&self) -> impl Iterator<Item = (PartitionId, PartitionLayout)> {
        self.topics.iter().flat_map(|(name, topic)| {
            let id = |number| PartitionId { topic: name.clone(), topic_id: topic.id, number };
            (0..).zip(&topic.partitions).map(move |(number, partition)| (id(number), *partition))
        })
    }

    /// Returns a partition, if the cluster has it under this topic id.
    pub fn partition(&self, id: &PartitionId) -> Option<PartitionLayout> {
        let topic = self.topics.get(&id.topic).filter(|topic| topic.id == id.topic_id)?;
        topic.partitions.get(id.number as usize).copied()
    }
}

/// Returns the topic, or `None` if it is internal, or is being created or deleted.
fn topic_layout(mut topic: MetadataResponseTopic) -> Option<(Topic, TopicLayout)> {
    let name =
        Topic::new(&topic.name?).ok().filter(|name| !topic.is_internal && name.as_str() != REMOTE_LOG_METADATA)?;
    topic.partitions.sort_by_key(|partition| partition.partition_index);
    let partitions = topic.partitions.iter().map(|partition| PartitionLayout {
        leader: partition.leader_id.0,
        leader_epoch: LeaderEpoch(partition.leader_epoch),
        replicas: partition.replica_nodes.len(),
    });
    let layout = TopicLayout { id: Uuid(topic.topic_id.into_bytes()), partitions: partitions.collect() };
    (!layout.partitions.is_empty()).then_some((name, layout))
}

fn raw_fetched(response: PartitionData) -> Result<RawFetched> {
    if response.error_code == ResponseError::OffsetOutOfRange.code() {
        return Ok(RawFetched::OutOfRange);
    }
    check_error_code(response.error_code)?;
    let diverging = response.diverging_epoch;
    Ok(match diverging.epoch {
        ..0 => {
            RawFetched::Batches { bytes: response.records.unwrap_or_default(), end: Offset(response.high_watermark) }
        }
        epoch => RawFetched::Diverged { epoch: LeaderEpoch(epoch), end: Offset(diverging.end_offset) },
    })
}

impl KafkaClient {
    /// Describes the cluster.
    pub async fn layout(&self) -> Result<ClusterLayout> {
        let reply = self.metadata(None).await?;
        let id =
            reply.cluster_id.as_deref().ok_or_else(|| Error::new(Kind::Refused, "the brokers have no cluster id"))?;
        let mut addresses = addresses(&reply);
        let brokers = reply.brokers.iter().filter_map(|broker| {
            let rack = broker.rack.as_deref().map(String::from);
            Some((broker.node_id.0, BrokerLayout { address: addresses.remove(&broker.node_id.0)?, rack }))
        });
        Ok(ClusterLayout {
            id: ClusterId::new(id)?,
            brokers: brokers.collect(),
            has_all_coordinators: reply
                .topics
                .iter()
                .filter(|it| it.is_internal)
                .flat_map(|it| &it.partitions)
                .all(|it| it.leader_id.0 >= 0),
            topics: reply.topics.into_iter().filter_map(topic_layout).collect(),
        })
    }

    /// Looks up one offset of each partition, with one request to each leader. The result leaves out the partitions
    /// whose leader does not answer within `timeout`.
    pub async fn offsets(
        &self,
        layout: &ClusterLayout,
        partitions: impl IntoIterator<Item = &PartitionId>,
        kind: OffsetKind,
        timeout: Duration,
    ) -> BTreeMap<PartitionId, Offset> {
        let (time, isolation) = match kind {
            OffsetKind::Start => (EARLIEST, READ_UNCOMMITTED),
            OffsetKind::Stable => (LATEST, READ_COMMITTED),
            OffsetKind::End => (LATEST, READ_UNCOMMITTED),
        };
        let mut by_leader = BTreeMap::<i32, BTreeMap<&Topic, Vec<ListOffsetsPartition>>>::new();
        for (id, partition) in partitions.into_iter().filter_map(|id| Some((id, layout.partition(id)?))) {
            let request = ListOffsetsPartition::default().with_partition_index(id.number).with_timestamp(time);
            let request = request.with_current_leader_epoch(partition.leader_epoch.0);
            by_leader.entry(partition.leader).or_default().entry(&id.topic).or_default().push(request);
        }
        let mut calls = Vec::new();
        for (leader, topics) in by_leader {
            let topic = |(name, partitions)| {
                ListOffsetsTopic::default().with_name(topic_name(name)).with_partitions(partitions)
            };
            let request = ListOffsetsRequest::default().with_replica_id((-1).into()).with_isolation_level(isolation);
            let request = request.with_topics(topics.into_iter().map(topic).collect());
            calls.extend(layout.brokers.get(&leader).map(|leader| async move {
                tokio::time::timeout(timeout, self.call(&leader.address, &request, LIST_OFFSETS_VERSION)).await
            }));
        }
        let mut offsets = BTreeMap::new();
        for topic in join_all(calls).await.into_iter().flatten().flatten().flat_map(|reply| reply.topics) {
            let Some((name, known)) = Topic::new(&topic.name).ok().and_then(|name| layout.topics.get_key_value(&name))
            else {
                continue;
            };
            for answer in topic.partitions.iter().filter(|answer| answer.error_code == 0 && answer.offset >= 0) {
                let id = PartitionId { topic: name.clone(), topic_id: known.id, number: answer.partition_index };
                offsets.insert(id, Offset(answer.offset));
            }
        }
        offsets
    }

    /// Fetches from partitions of one leader, as a `read_uncommitted` consumer does. If the response cannot hold all
    /// new batches, the first partitions are preferred. Returns the results by topic id and partition number.
    pub async fn fetch_raw(
        &self,
        leader: &HostPort,
        partitions: &[RawFetch],
        max_wait: Duration,
    ) -> Result<BTreeMap<(Uuid, i32), Result<RawFetched>>> {
        let partition = |fetch: &RawFetch| {
            FetchPartition::default()
                .with_partition(fetch.partition.number)
                .with_current_leader_epoch(fetch.leader_epoch.0)
                .with_fetch_offset(fetch.offset.0)
                .with_last_fetched_epoch(fetch.last_epoch.unwrap_or(LeaderEpoch::NONE).0)
                .with_partition_max_bytes(MAX_PARTITION_BYTES)
        };
        let topic = |fetches: &[RawFetch]| {
            let id = uuid::Uuid::from_bytes(fetches[0].partition.topic_id.0);
            FetchTopic::default().with_topic_id(id).with_partitions(fetches.iter().map(partition).collect())
        };
        let request = FetchRequest::default()
            .with_isolation_level(READ_UNCOMMITTED)
            .with_max_wait_ms(max_wait.as_millis() as i32)
            .with_min_bytes(MAX_PARTITION_BYTES / 2)
            .with_max_bytes(MAX_FETCH_BYTES)
            .with_topics(partitions.chunk_by(|a, b| a.partition.topic_id == b.partition.topic_id).map(topic).collect());
        let reply = self.call(leader, &request, FETCH_VERSION).await?;
        check_error_code(reply.error_code)?;
        let results = reply.responses.into_iter().flat_map(|topic| {
            let id = Uuid(topic.topic_id.into_bytes());
            topic.partitions.into_iter().map(move |response| ((id, response.partition_index), raw_fetched(response)))
        });
        Ok(results.collect())
    }
}
