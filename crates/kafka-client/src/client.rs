//! Finds the leaders of partitions and fetches from them, over a pool of connections.

use std::{
    collections::{BTreeMap, HashMap},
    ops::Range,
    time::Duration,
};

use coldlog_common::{
    error::{Context, Error, Kind, Result, bail},
    host_port::HostPort,
    memory_budget::OverBudget,
    runtime::with_timeout,
};
use coldlog_core::read::Batch;
use coldlog_format::kafka::{LeaderEpoch, Offset, PartitionId, Topic, Uuid};
use kafka_protocol::{
    ResponseError,
    messages::{
        FetchRequest, ListOffsetsRequest, MetadataRequest, MetadataResponse, TopicName,
        fetch_request::{FetchPartition, FetchTopic},
        fetch_response::PartitionData,
        list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic},
        metadata_request::MetadataRequestTopic,
    },
    protocol::Request,
};
use moka::{policy::EvictionPolicy, sync::Cache};
use parking_lot::Mutex;

use crate::{
    committed::committed_batches,
    connection::{Connection, Connector},
    epochs::{EpochEnd, ReadEpochs},
    settings::BrokerSettings,
};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
/// The number of idle connections that are kept for each broker. It covers the fetches that overlap across partitions.
const MAX_IDLE_CONNECTIONS: usize = 32;
// Kafka 3.1 added these versions of Metadata and Fetch, which are the first with topic ids.
const METADATA_VERSION: i16 = 12;
pub(crate) const FETCH_VERSION: i16 = 13;
pub(crate) const LIST_OFFSETS_VERSION: i16 = 5;
pub(crate) const READ_COMMITTED: i8 = 1;
/// The ListOffsets timestamp that requests the log start offset.
pub(crate) const EARLIEST: i64 = -2;
/// The ListOffsets timestamp that requests the end offset, which is the last stable offset under `read_committed`.
pub(crate) const LATEST: i64 = -1;
const MAX_CACHED_EPOCH_ENDS: u64 = 100_000;

/// A client for one Kafka cluster.
pub struct KafkaClient {
    connector: Connector,
    bootstrap: Vec<HostPort>,
    /// The cluster's brokers, starting with the broker that answered the last metadata request.
    known_brokers: Mutex<Vec<HostPort>>,
    idle: Mutex<BTreeMap<HostPort, Vec<Connection>>>,
    /// A cache of the offsets at which earlier leader epochs end. They cannot change while the leader epoch stays the
    /// same, so each is requested only once.
    epoch_ends: Cache<EpochEndKey, Option<EpochEnd>>,
}

#[derive(PartialEq, Eq, Hash)]
struct EpochEndKey {
    topic_id: Uuid,
    partition: i32,
    leader_epoch: LeaderEpoch,
    epoch: LeaderEpoch,
}

/// A topic's id and partitions, as the brokers report them.
pub struct LiveTopic {
    /// The topic's id.
    pub id: Uuid,
    /// Each requested partition by its number, or the reason why its leader could not be queried.
    pub partitions: BTreeMap<i32, Result<LivePartition>>,
}

/// The limits on the size of a fetch.
#[derive(Clone, Copy)]
pub struct FetchSize {
    /// The limit for all batches together. The first batch is returned even if it is larger.
    pub max_bytes: usize,
    /// The limit for the first batch, which must be well above `max_bytes`. A larger batch is not read into memory, and
    /// the fetch fails with [`OverBudget`].
    pub max_batch_bytes: usize,
}

impl FetchSize {
    /// Fetches one batch of any size.
    pub const ONE_BATCH: Self = Self { max_bytes: 1, max_batch_bytes: usize::MAX };
}

/// The result of a fetch.
pub enum Fetched {
    /// The leader returned records.
    Batches {
        /// The committed batches, without markers. The first may begin before the requested offset.
        batches: Vec<Batch>,
        /// The offset to fetch next.
        next_offset: Offset,
    },
    /// An unclean leader election has replaced records that were already read.
    Diverged {
        /// The first offset that was replaced.
        offset: Offset,
    },
}

/// A partition's offsets and leader epoch, as its leader reports them.
#[derive(Clone)]
pub struct LivePartition {
    /// The offsets from the log start up to the last stable offset.
    pub offsets: Range<Offset>,
    leader: HostPort,
    /// The leader's current epoch.
    pub leader_epoch: LeaderEpoch,
    topic_id: Uuid,
}

/// Converts a Kafka error code to an error.
pub(crate) fn check_error_code(code: i16) -> Result<()> {
    match ResponseError::try_from_code(code) {
        None => Ok(()),
        Some(ResponseError::TopicAuthorizationFailed) => {
            bail!(Denied, "the brokers do not allow this user to read the topic")
        }
        Some(error @ (ResponseError::ClusterAuthorizationFailed | ResponseError::GroupAuthorizationFailed)) => {
            bail!(Denied, "the broker answered {error}")
        }
        Some(error) => bail!(Unavailable, "the broker answered {error}"),
    }
}

pub(crate) fn topic_name(topic: &Topic) -> TopicName {
    TopicName(topic.to_string().into())
}

impl KafkaClient {
    /// Creates a client without connecting. It may block to read the system's certificates.
    ///
    /// `bootstrap` takes the place of the list in `settings`. Brokers see `client_id` in each request.
    pub fn new(settings: &BrokerSettings, bootstrap: &[HostPort], client_id: &'static str) -> Result<Self> {
        Ok(Self {
            connector: Connector::new(settings, client_id)?,
            bootstrap: bootstrap.into(),
            known_brokers: Mutex::default(),
            idle: Mutex::default(),
            epoch_ends: Cache::builder()
                .max_capacity(MAX_CACHED_EPOCH_ENDS)
                .eviction_policy(EvictionPolicy::lru())
                .build(),
        })
    }

    /// Sends a request to one broker, on an idle connection if there is one.
    pub(crate) async fn call<R: Request>(&self, broker: &HostPort, request: &R, version: i16) -> Result<R::Response> {
        self.call_within(broker, request, version, usize::MAX).await
    }

    /// Sends a request like `call`, and fails with [`OverBudget`] instead of reading a larger response than given.
    async fn call_within<R: Request>(
        &self,
        broker: &HostPort,
        request: &R,
        version: i16,
        max_reply_bytes: usize,
    ) -> Result<R::Response> {
        let idle = self.idle.lock().get_mut(broker).and_then(Vec::pop);
        let exchange = async |mut connection: Connection| {
            connection.max_reply_bytes = max_reply_bytes;
            let reply = connection.call(request, version).await?;
            let mut idle = self.idle.lock();
            let idle = idle.entry(broker.clone()).or_default();
            idle.extend((idle.len() < MAX_IDLE_CONNECTIONS).then_some(connection));
            Ok(reply)
        };
        let call = async {
            // If a pooled connection fails, try a new one. Brokers close idle connections and those with expired
            // logins.
            if let Some(connection) = idle {
                let reply = exchange(connection).await;
                if reply.as_ref().err().is_none_or(OverBudget::caused) {
                    return reply;
                }
            }
            exchange(self.connector.connect(broker).await?).await
        };
        with_timeout(REQUEST_TIMEOUT, call).await.context(format_args!("broker {broker}"))
    }

    /// Requests the metadata of one topic, or of all topics, from the first broker that answers.
    pub(crate) async fn metadata(&self, topic: Option<&Topic>) -> Result<MetadataResponse> {
        let topics = topic.map(|topic| vec![MetadataRequestTopic::default().with_name(Some(topic_name(topic)))]);
        let request = MetadataRequest::default().with_topics(topics).with_allow_auto_topic_creation(false);
        let mut failure = Error::new(Kind::Config, "no broker is configured");
        let mut candidates = self.known_brokers.lock().clone();
        candidates
            .extend(self.bootstrap.iter().filter(|broker| !candidates.contains(broker)).cloned().collect::<Vec<_>>());
        for broker in candidates {
            match self.call(&broker, &request, METADATA_VERSION).await {
                Ok(reply) => {
                    let others = addresses(&reply).into_values().filter(|other| *other != broker);
                    *self.known_brokers.lock() = [broker.clone()].into_iter().chain(others).collect();
                    return Ok(reply);
                }
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    /// Lists the cluster's topics, except the internal ones.
    pub async fn topic_names(&self) -> Result<Vec<Topic>> {
        let topics = self.metadata(None).await?.topics.into_iter().filter(|topic| !topic.is_internal);
        Ok(topics.filter_map(|topic| Topic::new(&topic.name?).ok()).collect())
    }

    /// Connects to each broker at the address that the cluster advertises. Returns the number of brokers.
    pub async fn connect_to_each_broker(&self) -> Result<usize> {
        let brokers = addresses(&self.metadata(None).await?);
        let request = MetadataRequest::default().with_topics(Some(Vec::new()));
        futures::future::try_join_all(brokers.values().map(|broker| self.call(broker, &request, METADATA_VERSION)))
            .await?;
        Ok(brokers.len())
    }

    /// Checks that this user may read the topic, by fetching at the end of its first partition.
    ///
    /// Returns whether the topic exists.
    pub async fn check_read_access(&self, topic: &Topic) -> Result<bool> {
        let Some(LiveTopic { id: topic_id, mut partitions }) = self.describe_topic(topic, |_| true).await? else {
            return Ok(false);
        };
        if let Some((number, live)) = partitions.pop_first() {
            let live = live?;
            let id = PartitionId { topic: topic.clone(), topic_id, number };
            check_error_code(
                self.fetch(&id, &live, live.offsets.end, LeaderEpoch::NONE, FetchSize::ONE_BATCH).await?.error_code,
            )?;
        }
        Ok(true)
    }

    /// Looks up the topic's id, and the leader and offsets of each partition that `is_wanted` accepts.
    ///
    /// Returns `None` if the topic does not exist.
    pub async fn describe_topic(&self, topic: &Topic, is_wanted: impl Fn(i32) -> bool) -> Result<Option<LiveTopic>> {
        let mut reply = self.metadata(Some(topic)).await?;
        let Some(found) =
            reply.topics.pop().filter(|found| found.error_code != ResponseError::UnknownTopicOrPartition.code())
        else {
            return Ok(None);
        };
        check_error_code(found.error_code)?;
        let topic_id = Uuid(found.topic_id.into_bytes());
        let addresses = addresses(&reply);
        let mut by_leader = BTreeMap::<_, Vec<_>>::new();
        let mut partitions = BTreeMap::new();
        for partition in found
            .partitions
            .iter()
            .filter(|partition| partition.partition_index >= 0 && is_wanted(partition.partition_index))
        {
            partitions
                .insert(partition.partition_index, Err(Error::new(Kind::Unavailable, "the partition has no leader")));
            if let Some(leader) = addresses.get(&partition.leader_id.0) {
                by_leader
                    .entry(leader)
                    .or_default()
                    .push((partition.partition_index, LeaderEpoch(partition.leader_epoch)));
            }
        }
        let requests = by_leader.iter().map(|(leader, leader_epochs)| {
            futures::future::try_join(
                self.list_offsets(leader, topic, leader_epochs, EARLIEST),
                self.list_offsets(leader, topic, leader_epochs, LATEST),
            )
        });
        for ((leader, leader_epochs), answers) in
            by_leader.iter().zip(futures::future::join_all(requests.collect::<Vec<_>>()).await)
        {
            for &(number, leader_epoch) in leader_epochs {
                let live = answers.as_ref().map_err(Clone::clone).and_then(|(starts, ends)| {
                    let offset_in = |offsets: &HashMap<i32, Result<Offset>>| {
                        offsets.get(&number).cloned().unwrap_or_else(|| {
                            Err(Error::new(Kind::Unavailable, "the leader's response lacks the partition"))
                        })
                    };
                    Ok(LivePartition {
                        offsets: offset_in(starts)?..offset_in(ends)?,
                        leader: (*leader).clone(),
                        leader_epoch,
                        topic_id,
                    })
                });
                partitions.insert(number, live);
            }
        }
        Ok(Some(LiveTopic { id: topic_id, partitions }))
    }

    /// Sends ListOffsets to one leader. `leader_epochs` holds the number and the leader epoch of each partition.
    async fn list_offsets(
        &self,
        leader: &HostPort,
        topic: &Topic,
        leader_epochs: &[(i32, LeaderEpoch)],
        time: i64,
    ) -> Result<HashMap<i32, Result<Offset>>> {
        let partition = |&(number, epoch): &(i32, LeaderEpoch)| {
            ListOffsetsPartition::default()
                .with_partition_index(number)
                .with_current_leader_epoch(epoch.0)
                .with_timestamp(time)
        };
        let topic = ListOffsetsTopic::default()
            .with_name(topic_name(topic))
            .with_partitions(leader_epochs.iter().map(partition).collect());
        let request = ListOffsetsRequest::default()
            .with_replica_id((-1).into())
            .with_isolation_level(READ_COMMITTED)
            .with_topics(vec![topic]);
        let answers = self
            .call(leader, &request, LIST_OFFSETS_VERSION)
            .await?
            .topics
            .into_iter()
            .flat_map(|topic| topic.partitions);
        Ok(answers
            .map(|response| {
                (response.partition_index, check_error_code(response.error_code).map(|()| Offset(response.offset)))
            })
            .collect())
    }

    /// Returns the first offset at which the leader's log differs from the records that were read, if there is one.
    pub async fn divergence(
        &self,
        id: &PartitionId,
        live: &LivePartition,
        epochs: &ReadEpochs,
    ) -> Result<Option<Offset>> {
        epochs.divergence(|range| self.epoch_end(id, live, range.epoch)).await
    }

    /// Asks the leader where an earlier epoch ends. Returns `None` for the current epoch, or if the end is unknown.
    async fn epoch_end(&self, id: &PartitionId, live: &LivePartition, epoch: LeaderEpoch) -> Result<Option<EpochEnd>> {
        if epoch >= live.leader_epoch {
            return Ok(None);
        }
        let key = EpochEndKey { topic_id: live.topic_id, partition: id.number, leader_epoch: live.leader_epoch, epoch };
        if let Some(known) = self.epoch_ends.get(&key) {
            return Ok(known);
        }
        // Every epoch ends before `i64::MAX`, so the leader reports a divergence at the epoch's end and reads no
        // records. A fetch is used because it names the topic by id, which OffsetForLeaderEpoch does not.
        let response = self.fetch(id, live, Offset::MAX, epoch, FetchSize::ONE_BATCH).await?;
        // A leader answers OFFSET_OUT_OF_RANGE if it does not know where the epoch ends.
        if response.error_code != ResponseError::OffsetOutOfRange.code() {
            check_error_code(response.error_code)?;
        }
        let diverging = Some(response.diverging_epoch).filter(|diverging| diverging.epoch >= 0);
        let end = diverging
            .map(|diverging| EpochEnd { has_epoch: diverging.epoch == epoch.0, end: Offset(diverging.end_offset) });
        self.epoch_ends.insert(key, end);
        Ok(end)
    }

    async fn fetch(
        &self,
        id: &PartitionId,
        live: &LivePartition,
        offset: Offset,
        last_fetched_epoch: LeaderEpoch,
        FetchSize { max_bytes, max_batch_bytes }: FetchSize,
    ) -> Result<PartitionData> {
        let partition = FetchPartition::default()
            .with_partition(id.number)
            .with_current_leader_epoch(live.leader_epoch.0)
            .with_fetch_offset(offset.0)
            .with_last_fetched_epoch(last_fetched_epoch.0)
            .with_partition_max_bytes(max_bytes as i32);
        let topic = FetchTopic::default()
            .with_topic_id(uuid::Uuid::from_bytes(live.topic_id.0))
            .with_partitions(vec![partition]);
        let request =
            FetchRequest::default().with_isolation_level(READ_COMMITTED).with_max_wait_ms(500).with_min_bytes(1);
        let reply = self
            .call_within(
                &live.leader,
                &request.with_max_bytes(max_bytes as i32).with_topics(vec![topic]),
                FETCH_VERSION,
                max_batch_bytes,
            )
            .await?;
        check_error_code(reply.error_code)?;
        Ok(reply.responses.into_iter().flat_map(|topic| topic.partitions).next().unwrap_or_default())
    }

    /// Fetches committed batches from `offset` on, and adds their leader epochs to `epochs`.
    pub async fn read(
        &self,
        id: &PartitionId,
        live: &LivePartition,
        offset: Offset,
        size: FetchSize,
        epochs: &mut ReadEpochs,
    ) -> Result<Fetched> {
        // A leader refuses the whole fetch if it does not know where the last fetched epoch ends.
        let last_fetched_epoch = match epochs.epoch_before(offset) {
            Some(epoch) if epoch == live.leader_epoch || self.epoch_end(id, live, epoch).await?.is_some() => epoch,
            _ => LeaderEpoch::NONE,
        };
        let response = self.fetch(id, live, offset, last_fetched_epoch, size).await?;
        check_error_code(response.error_code)?;
        if response.diverging_epoch.epoch >= 0 {
            return Ok(Fetched::Diverged { offset: Offset(response.diverging_epoch.end_offset).min(offset) });
        }
        let aborted = response.aborted_transactions.unwrap_or_default();
        let (batches, next_offset) = committed_batches(response.records.unwrap_or_default(), aborted, offset, epochs)?;
        if next_offset == offset {
            bail!(Unavailable, "the broker returned no records at offset {offset}");
        }
        Ok(Fetched::Batches { batches, next_offset })
    }
}

/// Returns each broker's advertised address by its node id.
pub(crate) fn addresses(reply: &MetadataResponse) -> HashMap<i32, HostPort> {
    let address = |host: &str, port: i32| Some(HostPort { host: host.into(), port: port.try_into().ok()? });
    reply.brokers.iter().filter_map(|broker| Some((broker.node_id.0, address(&broker.host, broker.port)?))).collect()
}
