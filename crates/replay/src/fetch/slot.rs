//! One partition's part in a fetch.

use std::{ops::Range, sync::Arc};

use bytes::Bytes;
use coldlog_common::error::{Kind, Result, bail};
use coldlog_core::{
    index::{Lineage, Partition},
    read::{FetchQuery, Fetched, VIEW_AGE},
};
use coldlog_format::kafka::{PartitionId, Topic, Uuid, batch::Header, epochs::Epochs, rewrite::empty_batch};
use kafka_protocol::{
    ResponseError,
    messages::{
        TopicName,
        fetch_request::FetchPartition,
        fetch_response::{AbortedTransaction, PartitionData},
    },
};
use tokio::time::Instant;

use super::Fetcher;
use crate::{Answer, Endpoint, code_of, login::Permit, wire::Reply};

pub struct Slot {
    pub topic: TopicName,
    pub max_bytes: usize,
    number: i32,
    /// Where the consumer is, and where the read begins. They differ if it waited at 0 for a log that starts later.
    position: i64,
    offset: i64,
    committed: bool,
    partition: Option<Arc<Partition>>,
    /// Set if there is something to read.
    lineage: Option<Arc<Lineage>>,
    dead_end: Option<DeadEnd>,
    is_prodding: bool,
    met: Option<Met>,
    answer: Answer<Records>,
}

#[derive(Clone, Default)]
struct Records {
    /// None while it is not known.
    archived: Option<Range<i64>>,
    /// Where a transaction with no archived outcome stops the consumer.
    undecided_at: Option<i64>,
    batches: Vec<Bytes>,
    bytes: usize,
    aborted: Vec<(i64, i64)>,
    /// Whether waiting could not make the reply larger.
    is_cut_off: bool,
}

/// What a connection was last told of a partition. The protocol's versions here have no topic ids.
#[derive(Clone, Copy)]
pub struct Met {
    topic_id: Uuid,
    /// Its consumer was told that it is empty, and so waits at offset 0 wherever it turns out to begin.
    was_empty: bool,
}

/// A read that gave no batches. Each such read lists the index, so its answer stands for a while.
#[derive(Clone)]
pub struct DeadEnd {
    offset: i64,
    committed: bool,
    lineage: Arc<Lineage>,
    since: Instant,
    answer: Answer<Records>,
}

impl Slot {
    pub fn new(topic: &TopicName, asked: &FetchPartition, committed: bool) -> Self {
        Self {
            topic: topic.clone(),
            max_bytes: asked.partition_max_bytes.max(0) as usize,
            number: asked.partition,
            position: asked.fetch_offset,
            offset: asked.fetch_offset,
            committed,
            partition: None,
            lineage: None,
            dead_end: None,
            is_prodding: false,
            met: None,
            answer: Ok(Records::default()),
        }
    }

    pub async fn look(&mut self, endpoint: &Endpoint, permit: &Permit, Fetcher { dead_ends, met, .. }: &Fetcher) {
        let found = async {
            let partition = endpoint.partition(permit, &self.topic, self.number).await?;
            let lineage =
                endpoint.lineage(&partition, VIEW_AGE).await.map_err(|error| endpoint.read_failure(&error))?;
            Ok((partition, lineage))
        };
        let (partition, lineage) = match found.await {
            Ok(found) => found,
            Err(error) => return self.answer = Err(error),
        };
        let archived = lineage.as_ref().and_then(|lineage| lineage.offsets());
        // Where Kafka's retention has taken every segment, a consumer that had read them all keeps its place.
        let was_at_end = || partition.known().tombstones().iter().any(|gone| gone.key.end == self.offset);
        let archived = archived.unwrap_or_else(|| if was_at_end() { self.offset..self.offset } else { 0..0 });
        let topic_id = partition.id.topic_id;
        let before = met.get(&(partition.id.topic.clone(), self.number));
        let was_empty = self.offset == 0 && (archived.end == 0 || before.is_some_and(|met| met.was_empty));
        let is_replaced = self.offset > 0 && before.is_some_and(|met| met.topic_id != topic_id);
        self.met = Some(Met { topic_id, was_empty });
        if was_empty {
            self.offset = archived.start;
        }
        self.answer = match lineage {
            _ if is_replaced => Err(ResponseError::OffsetOutOfRange),
            _ if self.offset == archived.end => Ok(Records { archived: Some(archived), ..Records::default() }),
            None => Err(ResponseError::OffsetOutOfRange),
            Some(lineage) => match dead_ends.get(&partition.id).filter(|known| known.stands(self, &lineage)) {
                Some(known) => self.dead_end.insert(known.clone()).answer.clone(),
                None => {
                    self.lineage = Some(lineage);
                    let is_inside = archived.contains(&self.offset);
                    Ok(Records { archived: is_inside.then_some(archived), is_cut_off: true, ..Records::default() })
                }
            },
        };
        self.partition = Some(partition);
    }

    pub fn is_readable(&self) -> bool {
        self.lineage.is_some()
    }

    /// Gives whether there are batches. As on a broker, only the first partition may send one that is over the limit.
    pub async fn read(&mut self, endpoint: &Endpoint, permit: &Permit, max_bytes: usize, is_first: bool) -> bool {
        let (Some(partition), Some(lineage)) = (&self.partition, self.lineage.clone()) else { return false };
        let committed = self.committed;
        let history = &Epochs::default();
        let read = async |offset| {
            endpoint.node.reader.fetch(partition, &FetchQuery { offset, max_bytes, committed, history }).await
        };
        let mut fetched = read(self.offset).await;
        if endpoint.settings.skip_gaps
            && fetched.as_ref().is_err_and(|error| error.kind == Kind::NotFound)
            && let Some(gap) = lineage.gaps().find(|gap| gap.contains(&self.offset))
        {
            tracing::warn!(
                "passing over offsets {} to {} of {}, which are not archived",
                gap.start,
                gap.end - 1,
                partition.id
            );
            fetched = read(gap.end).await;
        }
        if let Ok(held @ Fetched { awaits_gap: true, .. }) = fetched {
            fetched = past_undecided(endpoint, partition, held).await;
        }
        let is_transient = fetched.as_ref().is_err_and(|error| error.is_transient());
        let answer = fetched.map_err(|error| endpoint.read_failure(&error)).and_then(|fetched| {
            endpoint.check_decryption(permit, &partition.id.topic, fetched.is_encrypted)?;
            Ok(self.records(fetched))
        });
        let bytes = answer.as_ref().map_or(0, |records| records.bytes);
        if bytes == 0 && !is_transient {
            let offset = self.offset;
            let since = Instant::now();
            self.dead_end = Some(DeadEnd { offset, committed, lineage, since, answer: answer.clone() });
        }
        if is_first || bytes <= max_bytes {
            self.answer = answer;
        }
        self.bytes() > 0
    }

    fn records(&self, Fetched { batches, next_offset, aborted, undecided, archived, .. }: Fetched) -> Records {
        // A consumer drops the records before its position, so it has to be at the log start before it gets a batch
        // that may begin earlier. Before magic 2, a header does not say where its batch begins.
        let start = archived.start;
        let may_begin_earlier = |header: &Header| header.base_offset < start || header.magic < 2 && header.codec() != 0;
        if self.position < start && batches.first().is_some_and(|(batch, _)| may_begin_earlier(&batch.header)) {
            let batch = Bytes::from(empty_batch(start - 1..start));
            let bytes = batch.len();
            return Records {
                archived: Some(archived),
                batches: vec![batch],
                bytes,
                is_cut_off: true,
                ..Records::default()
            };
        }
        let mut batches: Vec<Bytes> = batches.into_iter().map(|(batch, _)| batch.bytes).collect();
        // Only a batch moves a consumer on, and it would never reach an end that has no records before it.
        if batches.is_empty() && next_offset > self.offset {
            batches.push(empty_batch(self.offset..next_offset).into());
        }
        Records {
            is_cut_off: !undecided && next_offset < archived.end,
            archived: Some(archived),
            undecided_at: undecided.then_some(next_offset),
            bytes: batches.iter().map(Bytes::len).sum(),
            batches,
            aborted,
        }
    }

    pub fn dead_end(&self) -> Option<(PartitionId, DeadEnd)> {
        Some((self.partition.as_ref()?.id.clone(), self.dead_end.clone()?))
    }

    /// Nothing, if its answer gave way to a prod.
    pub fn met(&self) -> Option<((Topic, i32), Met)> {
        Some(((self.known_topic()?.clone(), self.number), self.met.filter(|_| !self.is_prodding)?))
    }

    pub fn known_topic(&self) -> Option<&Topic> {
        self.partition.as_ref().map(|partition| &partition.id.topic)
    }

    pub fn prod(&mut self) {
        (self.answer, self.is_prodding) = (Err(ResponseError::NotLeaderOrFollower), true);
    }

    pub fn bytes(&self) -> usize {
        self.answer.as_ref().map_or(0, |records| records.bytes)
    }

    /// Other errors wait out the poll, since clients ask again at once.
    pub fn is_urgent(&self) -> bool {
        use ResponseError::{
            InvalidTopicException, OffsetOutOfRange, TopicAuthorizationFailed, UnknownTopicOrPartition,
        };
        match &self.answer {
            Ok(records) => records.is_cut_off,
            Err(OffsetOutOfRange | UnknownTopicOrPartition | TopicAuthorizationFailed | InvalidTopicException) => true,
            Err(_) => self.is_prodding,
        }
    }

    pub fn encode(self, reply: Reply) -> Result<Reply> {
        let error_code = code_of(&self.answer);
        let Records { archived, undecided_at, batches, bytes, aborted, .. } = self.answer.unwrap_or_default();
        let Range { start, end } = archived.unwrap_or(-1..-1);
        let aborted = aborted.into_iter().map(|(producer_id, first_offset)| {
            AbortedTransaction::default().with_producer_id(producer_id.into()).with_first_offset(first_offset)
        });
        let partition = PartitionData::default()
            .with_partition_index(self.number)
            .with_error_code(error_code)
            .with_log_start_offset(start)
            .with_high_watermark(end)
            .with_last_stable_offset(undecided_at.unwrap_or(end))
            .with_aborted_transactions(self.committed.then(|| aborted.collect()))
            .with_records(Some(Bytes::new()));
        let mut reply = reply.begin(&partition, bytes)?;
        reply.append(batches);
        Ok(reply)
    }
}

/// A transaction whose marker may be in a gap is part of that gap, and must not pass for the partition's end.
async fn past_undecided(endpoint: &Endpoint, partition: &Arc<Partition>, held: Fetched) -> Result<Fetched> {
    let id = &partition.id;
    let offset = held.next_offset;
    let mut fetched = Fetched { undecided: false, ..held };
    if fetched.batches.is_empty() {
        if !endpoint.settings.skip_gaps {
            bail!(NotFound, "a gap hides how the transaction at offset {offset} of {id} ended");
        }
        fetched.next_offset = endpoint.node.reader.batch_end(partition, offset).await?;
        tracing::warn!(
            "passing over offsets {offset} to {} of {id}, whose outcome a gap hides",
            fetched.next_offset - 1
        );
    }
    Ok(fetched)
}

impl DeadEnd {
    fn stands(&self, slot: &Slot, lineage: &Arc<Lineage>) -> bool {
        (self.offset, self.committed) == (slot.offset, slot.committed)
            && Arc::ptr_eq(&self.lineage, lineage)
            && self.since.elapsed() < VIEW_AGE
    }
}
