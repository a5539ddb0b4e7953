//! A `read_committed` consumer with no group. It fetches by topic id, so a topic that is made again is never mistaken
//! for the old one.

mod connection;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    num::NonZeroUsize,
    ops::Range,
    time::Duration,
};

use bytes::Bytes;
use coldlog_common::{
    error::{Context, Error, Kind, Result, bail},
    host_port::HostPort,
    runtime::within,
};
use coldlog_core::read::Batch;
use coldlog_format::kafka::{
    PartitionId, Topic, Uuid,
    batch::{Header, PREFIX_BYTES},
    records,
    records::Marker,
};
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
use lru::LruCache;
use parking_lot::Mutex;

use self::connection::{Connection, Dialer};
use super::{Found, diverged};
use crate::{
    epochs::{EpochEnd, ReadEpochs},
    settings::{BrokerSettings, Share},
};

const TIMEOUT: Duration = Duration::from_secs(15);
const IDLE_CONNECTIONS: usize = 4;
/// The first that have topic ids, from Kafka 3.1.
const METADATA: i16 = 12;
const FETCH: i16 = 13;
const LIST_OFFSETS: i16 = 5;
const READ_COMMITTED: i8 = 1;
const EARLIEST: i64 = -2;
const LATEST: i64 = -1;
const NO_EPOCH: i32 = -1;
const REMEMBERED_EPOCH_ENDS: NonZeroUsize = NonZeroUsize::new(100_000).unwrap();

pub struct Brokers {
    dialer: Dialer,
    bootstrap: Vec<HostPort>,
    /// The cluster's brokers, with the one that answered last in front.
    known: Mutex<Vec<HostPort>>,
    idle: Mutex<BTreeMap<HostPort, Vec<Connection>>>,
    /// An earlier epoch's end cannot change while one leader stays, so each is asked for once.
    epoch_ends: Mutex<LruCache<EpochQuestion, Option<EpochEnd>>>,
}

#[derive(PartialEq, Eq, Hash)]
struct EpochQuestion {
    topic_id: Uuid,
    partition: i32,
    leader_epoch: i32,
    epoch: i32,
}

/// A partition on its leader, up to its last stable offset.
#[derive(Clone)]
pub struct Live {
    pub offsets: Range<i64>,
    leader: HostPort,
    pub leader_epoch: i32,
    topic_id: Uuid,
}

fn check(code: i16) -> Result<()> {
    match ResponseError::try_from_code(code) {
        None => Ok(()),
        Some(ResponseError::TopicAuthorizationFailed) => bail!(Denied, "the brokers do not allow this user to read it"),
        Some(error) => bail!(Unavailable, "the broker answered {error}"),
    }
}

fn name(topic: &Topic) -> TopicName {
    TopicName(topic.to_string().into())
}

impl Brokers {
    /// Blocks, to read the system's certificates.
    pub fn new(settings: &BrokerSettings, bootstrap: &[HostPort]) -> Result<Self> {
        Ok(Self {
            dialer: Dialer::new(settings)?,
            bootstrap: bootstrap.into(),
            known: Mutex::default(),
            idle: Mutex::default(),
            epoch_ends: Mutex::new(LruCache::sparse(REMEMBERED_EPOCH_ENDS)),
        })
    }

    async fn call<R: Request>(&self, broker: &HostPort, request: &R, version: i16) -> Result<R::Response> {
        let idle = self.idle.lock().get_mut(broker).and_then(Vec::pop);
        let exchange = async |mut connection: Connection| {
            let reply = connection.call(request, version).await?;
            let mut idle = self.idle.lock();
            let idle = idle.entry(broker.clone()).or_default();
            idle.extend((idle.len() < IDLE_CONNECTIONS).then_some(connection));
            Ok(reply)
        };
        let call = async {
            // Brokers close connections that are idle, or whose login has run out.
            if let Some(connection) = idle
                && let Ok(reply) = exchange(connection).await
            {
                return Ok(reply);
            }
            exchange(self.dialer.connect(broker).await?).await
        };
        within(TIMEOUT, call).await.context(format_args!("broker {broker}"))
    }

    /// Of all topics, if none is named.
    async fn metadata(&self, topic: Option<&Topic>) -> Result<MetadataResponse> {
        let topics = topic.map(|topic| vec![MetadataRequestTopic::default().with_name(Some(name(topic)))]);
        let request = MetadataRequest::default().with_topics(topics).with_allow_auto_topic_creation(false);
        let (mut candidates, mut failure) = (self.known.lock().clone(), Error::new(Kind::Config, "no broker is named"));
        candidates
            .extend(self.bootstrap.iter().filter(|broker| !candidates.contains(broker)).cloned().collect::<Vec<_>>());
        for broker in candidates {
            match self.call(&broker, &request, METADATA).await {
                Ok(reply) => {
                    let others = addresses(&reply).into_values().filter(|other| *other != broker);
                    *self.known.lock() = [broker.clone()].into_iter().chain(others).collect();
                    return Ok(reply);
                }
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    pub async fn topic_names(&self) -> Result<Vec<Topic>> {
        let topics = self.metadata(None).await?.topics.into_iter().filter(|topic| !topic.is_internal);
        Ok(topics.filter_map(|topic| Topic::new(&topic.name?).ok()).collect())
    }

    /// Connects to each broker at the address that the cluster advertises. Returns how many there are.
    pub async fn reach_each(&self) -> Result<usize> {
        let brokers = addresses(&self.metadata(None).await?);
        let request = MetadataRequest::default().with_topics(Some(Vec::new()));
        futures::future::try_join_all(brokers.values().map(|broker| self.call(broker, &request, METADATA))).await?;
        Ok(brokers.len())
    }

    /// Fetches at the end of the first partition, which needs the right to read. Returns whether the topic exists.
    pub async fn try_fetch(&self, topic: &Topic) -> Result<bool> {
        let Some((topic_id, mut partitions)) = self.survey(topic, Share::parse("1/1")?).await? else {
            return Ok(false);
        };
        if let Some((number, live)) = partitions.pop_first() {
            let live = live?;
            let id = PartitionId { topic: topic.clone(), topic_id, number };
            check(self.fetch(&id, &live, live.offsets.end, NO_EPOCH, 1).await?.error_code)?;
        }
        Ok(true)
    }

    /// The topic's id and its partitions. None if there is no such topic.
    pub async fn survey(&self, topic: &Topic, share: Share) -> Result<Option<(Uuid, BTreeMap<i32, Result<Live>>)>> {
        let mut reply = self.metadata(Some(topic)).await?;
        let Some(found) =
            reply.topics.pop().filter(|found| found.error_code != ResponseError::UnknownTopicOrPartition.code())
        else {
            return Ok(None);
        };
        check(found.error_code)?;
        let topic_id = Uuid(found.topic_id.into_bytes());
        let addresses = addresses(&reply);
        let mut by_leader = BTreeMap::<_, Vec<_>>::new();
        let mut partitions = BTreeMap::new();
        for partition in found
            .partitions
            .iter()
            .filter(|partition| partition.partition_index >= 0 && share.has(partition.partition_index))
        {
            partitions.insert(partition.partition_index, Err(Error::new(Kind::Unavailable, "it has no leader")));
            if let Some(leader) = addresses.get(&partition.leader_id.0) {
                by_leader.entry(leader).or_default().push((partition.partition_index, partition.leader_epoch));
            }
        }
        let asks = by_leader.iter().map(|(leader, led)| {
            futures::future::try_join(
                self.offsets(leader, topic, led, EARLIEST),
                self.offsets(leader, topic, led, LATEST),
            )
        });
        for ((leader, led), answers) in by_leader.iter().zip(futures::future::join_all(asks.collect::<Vec<_>>()).await)
        {
            for &(number, leader_epoch) in led {
                let live = answers.as_ref().map_err(Clone::clone).and_then(|(starts, ends)| {
                    let of = |offsets: &HashMap<i32, Result<i64>>| {
                        offsets
                            .get(&number)
                            .cloned()
                            .unwrap_or_else(|| Err(Error::new(Kind::Unavailable, "its leader left it out")))
                    };
                    Ok(Live { offsets: of(starts)?..of(ends)?, leader: (*leader).clone(), leader_epoch, topic_id })
                });
                partitions.insert(number, live);
            }
        }
        Ok(Some((topic_id, partitions)))
    }

    async fn offsets(
        &self,
        leader: &HostPort,
        topic: &Topic,
        led: &[(i32, i32)],
        time: i64,
    ) -> Result<HashMap<i32, Result<i64>>> {
        let partition = |&(number, epoch): &(i32, i32)| {
            ListOffsetsPartition::default()
                .with_partition_index(number)
                .with_current_leader_epoch(epoch)
                .with_timestamp(time)
        };
        let topic =
            ListOffsetsTopic::default().with_name(name(topic)).with_partitions(led.iter().map(partition).collect());
        let request = ListOffsetsRequest::default()
            .with_replica_id((-1).into())
            .with_isolation_level(READ_COMMITTED)
            .with_topics(vec![topic]);
        let answers =
            self.call(leader, &request, LIST_OFFSETS).await?.topics.into_iter().flat_map(|topic| topic.partitions);
        Ok(answers.map(|answer| (answer.partition_index, check(answer.error_code).map(|()| answer.offset))).collect())
    }

    /// The offset from which the leader's log has other records than those that were read, if there is one.
    pub async fn divergence(&self, id: &PartitionId, live: &Live, epochs: &ReadEpochs) -> Result<Option<i64>> {
        epochs.divergence(|run| self.epoch_end(id, live, run.epoch)).await
    }

    async fn epoch_end(&self, id: &PartitionId, live: &Live, epoch: i32) -> Result<Option<EpochEnd>> {
        if epoch >= live.leader_epoch {
            return Ok(None);
        }
        let question =
            EpochQuestion { topic_id: live.topic_id, partition: id.number, leader_epoch: live.leader_epoch, epoch };
        if let Some(known) = self.epoch_ends.lock().get(&question).copied() {
            return Ok(known);
        }
        // Every epoch ends before this offset, so the leader answers with that end and reads nothing. Unlike
        // OffsetForLeaderEpoch, a fetch names the topic by its id.
        let answer = self.fetch(id, live, i64::MAX, epoch, 1).await?;
        // That is what a leader answers if it does not know where the epoch ends.
        if answer.error_code != ResponseError::OffsetOutOfRange.code() {
            check(answer.error_code)?;
        }
        let diverging = Some(answer.diverging_epoch).filter(|diverging| diverging.epoch >= 0);
        let end =
            diverging.map(|diverging| EpochEnd { has_epoch: diverging.epoch == epoch, end: diverging.end_offset });
        self.epoch_ends.lock().put(question, end);
        Ok(end)
    }

    async fn fetch(
        &self,
        id: &PartitionId,
        live: &Live,
        offset: i64,
        last_fetched_epoch: i32,
        max_bytes: usize,
    ) -> Result<PartitionData> {
        let partition = FetchPartition::default()
            .with_partition(id.number)
            .with_current_leader_epoch(live.leader_epoch)
            .with_fetch_offset(offset)
            .with_last_fetched_epoch(last_fetched_epoch)
            .with_partition_max_bytes(max_bytes as i32);
        let topic = FetchTopic::default()
            .with_topic_id(uuid::Uuid::from_bytes(live.topic_id.0))
            .with_partitions(vec![partition]);
        let request =
            FetchRequest::default().with_isolation_level(READ_COMMITTED).with_max_wait_ms(500).with_min_bytes(1);
        let reply =
            self.call(&live.leader, &request.with_max_bytes(max_bytes as i32).with_topics(vec![topic]), FETCH).await?;
        check(reply.error_code)?;
        Ok(reply.responses.into_iter().flat_map(|topic| topic.partitions).next().unwrap_or_default())
    }

    pub async fn read(
        &self,
        id: &PartitionId,
        live: &Live,
        offset: i64,
        max_bytes: usize,
        epochs: &mut ReadEpochs,
    ) -> Result<Found> {
        // A leader that cannot place an epoch refuses the whole fetch.
        let last_fetched_epoch = match epochs.epoch_before(offset) {
            Some(epoch) if epoch == live.leader_epoch || self.epoch_end(id, live, epoch).await?.is_some() => epoch,
            _ => NO_EPOCH,
        };
        let answer = self.fetch(id, live, offset, last_fetched_epoch, max_bytes).await?;
        check(answer.error_code)?;
        if answer.diverging_epoch.epoch >= 0 {
            return Err(diverged(answer.diverging_epoch.end_offset.min(offset)));
        }
        let aborted = answer
            .aborted_transactions
            .into_iter()
            .flatten()
            .map(|aborted| (aborted.first_offset, aborted.producer_id.0));
        match committed(answer.records.unwrap_or_default(), aborted.collect(), offset, epochs)? {
            (_, next) if next == offset => bail!(Unavailable, "the broker gave nothing at offset {offset}"),
            (batches, next) => Ok(Found::Batches { batches, next }),
        }
    }
}

fn addresses(reply: &MetadataResponse) -> HashMap<i32, HostPort> {
    let address = |host: &str, port: i32| Some(HostPort { host: host.into(), port: port.try_into().ok()? });
    reply.brokers.iter().filter_map(|broker| Some((broker.node_id.0, address(&broker.host, broker.port)?))).collect()
}

/// `aborted` has each aborted transaction's first offset and producer. Gives the offset after the last whole batch too.
fn committed(
    mut bytes: Bytes,
    mut aborted: Vec<(i64, i64)>,
    mut next: i64,
    epochs: &mut ReadEpochs,
) -> Result<(Vec<Batch>, i64)> {
    let mut batches = Vec::new();
    let mut aborting = HashSet::new();
    aborted.sort_by(|a, b| b.cmp(a));
    while bytes.len() >= PREFIX_BYTES && Header::declared_size(&bytes)? <= bytes.len() as i64 {
        let header = Header::parse(&bytes)?;
        let batch = Batch { header, bytes: bytes.split_to(header.size) };
        header.check(&batch.bytes)?;
        while let Some((_, producer)) = aborted.pop_if(|(first, _)| *first <= header.last_offset) {
            aborting.insert(producer);
        }
        epochs.record(header.leader_epoch, next.max(header.base_offset)..header.last_offset + 1);
        next = next.max(header.last_offset + 1);
        if !header.is_control() {
            batches
                .extend(Some(batch).filter(|_| !header.is_transactional() || !aborting.contains(&header.producer_id)));
        } else if records::marker(&header, &batch.bytes)? == Some(Marker::Abort) {
            aborting.remove(&header.producer_id);
        }
    }
    Ok((batches, next))
}
