//! Looks up, reads and encodes one partition of a fetch.

use std::{collections::HashMap, ops::Range, sync::Arc};

use bytes::Bytes;
use coldlog_common::error::{Kind, Result, bail};
use coldlog_core::{
    index::{Lineage, Partition},
    read::{FetchQuery, FetchResult, MAX_VIEW_AGE},
};
use coldlog_format::{
    kafka::{LeaderEpoch, Offset, PartitionId, Topic, batch::Header, epochs::Epochs, rewrite::empty_batch},
    segment::BLOCK_BYTES,
};
use kafka_protocol::{
    ResponseError,
    messages::{
        TopicName,
        fetch_request::FetchPartition,
        fetch_response::{AbortedTransaction, PartitionData},
    },
};
use tokio::time::Instant;

use super::positions::{ClientIdentity, ClientPositions, LastSeenPartition};
use crate::{
    archive_reader::ArchiveReader,
    elections::EpochRecords,
    error_code::{KafkaResult, error_code},
    permissions::Permissions,
    wire::Reply,
};

/// Up to this size, a partition's batches are copied, so that a reply does not keep a whole block for a few records.
const MAX_COPIED_BYTES: usize = 128 << 10;

/// One partition of a fetch request, and the result that it has so far.
pub struct PartitionFetch {
    pub topic: TopicName,
    pub number: i32,
    /// The size of the next batch, if the last read returned nothing because that batch exceeded its limit.
    pub oversized_batch: Option<usize>,
    /// The client's limit on the size of this partition's batches.
    requested_bytes: usize,
    /// The offset that the consumer asked for.
    requested_offset: Offset,
    /// The offset where the read begins. This is `requested_offset`, unless the consumer waited at offset 0 of an empty
    /// partition whose log then started later. In that case it is the log start.
    read_offset: Offset,
    read_committed: bool,
    /// The leader epoch that the client has from a Metadata response. A client that does not track it sends -1 or 0.
    client_epoch: LeaderEpoch,
    partition: Option<Arc<Partition>>,
    /// The sequence of segments to read from, or `None` if there is nothing to read.
    lineage: Option<Arc<Lineage>>,
    empty_read: Option<EmptyRead>,
    forces_metadata_refresh: bool,
    seen: Option<LastSeenPartition>,
    result: KafkaResult<PartitionRecords>,
}

#[derive(Clone, Default)]
struct PartitionRecords {
    /// The partition's range of offsets, or `None` if it is not known yet.
    archived: Option<Range<Offset>>,
    /// The offset at which a `read_committed` consumer must stop, because the archive has no marker yet for the
    /// transaction there.
    undecided_at: Option<Offset>,
    batches: Vec<Bytes>,
    bytes: usize,
    aborted: Vec<AbortedTransaction>,
    /// Whether the archive already has more records than these, so that waiting for new ones is pointless.
    has_more: bool,
}

/// The results of a connection's earlier fetches that affect its next one.
pub struct EarlierFetches {
    /// The fallback for a partition that this connection has not fetched yet.
    all_clients: Arc<ClientPositions>,
    empty_reads: HashMap<PartitionId, EmptyRead>,
    last_seen: HashMap<TopicPartition, LastSeenPartition>,
}

/// A partition as a request names it. The supported protocol versions have no topic ids.
#[derive(PartialEq, Eq, Hash)]
struct TopicPartition {
    topic: Topic,
    number: i32,
}

/// A read that returned no batches. Each such read lists the index, so its result is reused until the lineage
/// changes. An error is reused only for a while, since its cause can end without such a change.
#[derive(Clone)]
struct EmptyRead {
    offset: Offset,
    read_committed: bool,
    lineage: Arc<Lineage>,
    read_at: Instant,
    result: KafkaResult<PartitionRecords>,
}

impl EmptyRead {
    fn is_reusable_for(&self, fetch: &PartitionFetch, lineage: &Arc<Lineage>) -> bool {
        self.offset == fetch.read_offset
            && self.read_committed == fetch.read_committed
            && Arc::ptr_eq(&self.lineage, lineage)
            && (self.result.is_ok() || self.read_at.elapsed() < MAX_VIEW_AGE)
    }
}

impl EarlierFetches {
    pub fn new(all_clients: Arc<ClientPositions>) -> Self {
        Self { all_clients, empty_reads: HashMap::new(), last_seen: HashMap::new() }
    }

    /// Records the results of a fetch.
    pub fn update(&mut self, client: ClientIdentity, fetches: &[PartitionFetch]) {
        self.empty_reads.clear();
        for fetch in fetches {
            let Some(partition) = &fetch.partition else { continue };
            if let Some(empty_read) = &fetch.empty_read {
                self.empty_reads.insert(partition.id.clone(), empty_read.clone());
            }
            // A forced metadata refresh replaces the result with an error, so the client has not seen this state.
            let Some(seen) = fetch.seen.as_ref().filter(|_| !fetch.forces_metadata_refresh) else { continue };
            self.last_seen.insert(TopicPartition::of(&partition.id), seen.clone());
            // A reply can be lost with its connection, so the client's next connection must get an error too.
            if fetch.result.is_ok() {
                self.all_clients.record(client, &partition.id, seen.clone());
            }
        }
    }

    /// Notes that the client has validated its position in a partition.
    pub fn note_validation(&mut self, client: ClientIdentity, topic: Topic, number: i32) {
        self.all_clients.note_validation(client, &topic, number);
        self.last_seen.entry(TopicPartition { topic, number }).and_modify(|seen| seen.is_validated = true);
    }

    fn last_seen(&self, client: ClientIdentity, partition: &PartitionId, offset: Offset) -> Option<LastSeenPartition> {
        let on_connection = self.last_seen.get(&TopicPartition::of(partition)).cloned();
        on_connection.or_else(|| self.all_clients.find(client, partition, offset))
    }
}

impl TopicPartition {
    fn of(partition: &PartitionId) -> Self {
        Self { topic: partition.topic.clone(), number: partition.number }
    }
}

impl PartitionFetch {
    pub fn new(topic: &TopicName, query: &FetchPartition, read_committed: bool) -> Self {
        Self {
            topic: topic.clone(),
            number: query.partition,
            oversized_batch: None,
            requested_bytes: query.partition_max_bytes.max(0) as usize,
            requested_offset: Offset(query.fetch_offset),
            read_offset: Offset(query.fetch_offset),
            read_committed,
            client_epoch: LeaderEpoch(query.current_leader_epoch),
            partition: None,
            lineage: None,
            empty_read: None,
            forces_metadata_refresh: false,
            seen: None,
            result: Ok(PartitionRecords::default()),
        }
    }

    /// Finds the partition in the index, and decides whether there is anything to read.
    pub async fn look_up(
        &mut self,
        archive: &ArchiveReader,
        permissions: &Permissions,
        client: ClientIdentity<'_>,
        history: &EarlierFetches,
    ) {
        let found = async {
            let partition = archive.partition(permissions, &self.topic, self.number).await?;
            let lineage = async { archive.lineage(&partition, archive.watcher.view(&partition).await?).await };
            let lineage = lineage.await.map_err(|error| archive.log_and_map_error(&error))?;
            Ok((partition, lineage))
        };
        let (partition, lineage) = match found.await {
            Ok(found) => found,
            Err(error) => return self.result = Err(error),
        };
        let offset = self.read_offset;
        let required_epoch = lineage.as_ref().map(|lineage| archive.epochs.record(&partition.id, lineage));
        if offset > Offset::ZERO && self.client_epoch > LeaderEpoch::ZERO && Some(self.client_epoch) < required_epoch {
            return self.result = Err(ResponseError::FencedLeaderEpoch);
        }
        let archived = lineage.as_ref().and_then(|lineage| lineage.offsets());
        // If Kafka's retention has deleted every segment, a consumer that had read them all keeps its position.
        let deleted_segment_ends_here =
            || partition.cached_view().tombstones().iter().any(|tombstone| tombstone.key.end == offset);
        let archived = archived
            .unwrap_or_else(|| if deleted_segment_ends_here() { offset..offset } else { Offset::ZERO..Offset::ZERO });
        let topic_id = partition.id.topic_id;
        let last_seen = history.last_seen(client, &partition.id, offset);
        let last_seen = last_seen.as_ref();
        let is_waiting_at_zero =
            offset == Offset::ZERO && (archived.end == Offset::ZERO || last_seen.is_some_and(|seen| seen.was_empty));
        let is_recreated = offset > Offset::ZERO && last_seen.is_some_and(|seen| seen.topic_id != topic_id);
        let before_reply = lineage.as_ref().and_then(|lineage| EpochRecords::before(&partition, lineage, offset));
        // After an unclean election, the new log can grow past the consumer's offset between two listings. A consumer
        // that does not validate its position must still get the error that it would have got while the log was shorter.
        // A fetch without an epoch is not from the consumer that validated, even if it has the same identity.
        let unvalidated = last_seen.filter(|seen| !seen.is_validated || self.client_epoch <= LeaderEpoch::ZERO);
        let is_replaced = unvalidated.zip(before_reply.as_ref()).is_some_and(|(seen, now)| seen.is_replaced_by(now));
        self.seen = Some(LastSeenPartition {
            topic_id,
            was_empty: is_waiting_at_zero,
            next_offsets: offset..=offset,
            before_reply,
            end_of_reply: None,
            is_validated: false,
        });
        if is_waiting_at_zero {
            self.read_offset = archived.start;
        }
        self.result = match lineage {
            _ if is_recreated || is_replaced => Err(ResponseError::OffsetOutOfRange),
            _ if self.read_offset == archived.end => {
                Ok(PartitionRecords { archived: Some(archived), ..PartitionRecords::default() })
            }
            None => Err(ResponseError::OffsetOutOfRange),
            Some(lineage) => {
                match history.empty_reads.get(&partition.id).filter(|read| read.is_reusable_for(self, &lineage)) {
                    Some(read) => self.empty_read.insert(read.clone()).result.clone(),
                    None => {
                        self.lineage = Some(lineage);
                        let archived = archived.contains(&self.read_offset).then_some(archived);
                        Ok(PartitionRecords { archived, has_more: true, ..PartitionRecords::default() })
                    }
                }
            }
        };
        self.partition = Some(partition);
    }

    pub fn is_readable(&self) -> bool {
        self.lineage.is_some()
    }

    /// Returns the size of the segment that a read would use, or `usize::MAX` if that is not known.
    pub fn segment_bytes(&self) -> usize {
        let span = self.lineage.as_ref().and_then(|lineage| lineage.contiguous_from(self.read_offset).next());
        span.map_or(usize::MAX, |span| span.entry.size as usize)
    }

    /// Returns the most bytes that a read should return. A read never continues into a second segment.
    pub fn max_bytes(&self) -> usize {
        self.requested_bytes.min(self.segment_bytes())
    }

    /// Returns the memory that the batches hold until the reply is sent.
    pub fn memory_held(&self) -> usize {
        match &self.result {
            Ok(PartitionRecords { bytes, batches, .. }) if *bytes > MAX_COPIED_BYTES => {
                bytes + size_of_val(&batches[..]) + self.segment_bytes().min(BLOCK_BYTES as usize)
            }
            _ => self.bytes(),
        }
    }

    /// Reads up to `max_bytes` of batches. If the first batch is larger, this only sets `oversized_batch`.
    pub async fn read(&mut self, archive: &ArchiveReader, permissions: &Permissions, max_bytes: usize) {
        self.oversized_batch = None;
        let Some(partition) = &self.partition else { return };
        let Some(lineage) = self.lineage.clone() else { return };
        let committed = self.read_committed;
        // An empty epoch history selects the archive's newest one.
        let history = &Epochs::default();
        let read = async |offset| {
            archive
                .reader
                .fetch_within(partition, &FetchQuery { offset, max_bytes, committed, history }, max_bytes)
                .await
        };
        let mut fetched = read(self.read_offset).await;
        if archive.skip_gaps
            && fetched.as_ref().is_err_and(|error| error.kind == Kind::NotFound)
            && let Some(gap) = lineage.gaps().find(|gap| gap.contains(&self.read_offset))
        {
            tracing::warn!(
                "skipping offsets {} to {} of {}, which are not archived",
                gap.start,
                gap.end - 1,
                partition.id
            );
            fetched = read(gap.end).await;
        }
        // The read may have listed the index again, and found an election that the lookup did not check for. The result
        // then stays empty, and the consumer's next fetch is checked.
        let current = archive.lineage(partition, partition.cached_view()).await;
        if fetched.is_ok() && !current.is_ok_and(|current| current.is_none_or(|now| now.history == lineage.history)) {
            return;
        }
        if let Ok(FetchResult { oversized_batch: Some(size), is_encrypted, .. }) = fetched
            && (!is_encrypted || permissions.may_decrypt())
        {
            return self.oversized_batch = Some(size);
        }
        if let Ok(blocked @ FetchResult { is_outcome_behind_gap: true, .. }) = fetched {
            fetched = handle_marker_in_gap(archive, partition, blocked).await;
        }
        if let (Ok(FetchResult { next_offset, .. }), Some(seen)) = (&fetched, &mut self.seen) {
            seen.next_offsets = self.requested_offset..=*next_offset;
            seen.end_of_reply = EpochRecords::last_of(partition, &lineage, self.read_offset..*next_offset);
        }
        let is_transient = fetched.as_ref().is_err_and(|error| error.is_transient());
        let result = fetched.map_err(|error| archive.log_and_map_error(&error)).and_then(|fetched| {
            archive.check_decryption(permissions, &partition.id.topic, fetched.is_encrypted)?;
            Ok(self.to_records(fetched))
        });
        let bytes = result.as_ref().map_or(0, |records| records.bytes);
        if bytes == 0 && !is_transient {
            self.empty_read = Some(EmptyRead {
                offset: self.read_offset,
                read_committed: committed,
                lineage,
                read_at: Instant::now(),
                result: result.clone(),
            });
        }
        self.result = result;
    }

    fn to_records(
        &self,
        FetchResult { batches, next_offset, aborted, undecided, archived, .. }: FetchResult,
    ) -> PartitionRecords {
        // A consumer that waited at offset 0 is behind the log start, so it would not drop the records of the first
        // batch that lie below the log start. If that batch may begin before the log start, the reply therefore holds
        // only an empty batch that moves the consumer to the log start. A compressed batch of magic 0 or 1 may always
        // begin earlier, because its header does not give its first offset.
        let start = archived.start;
        let may_begin_earlier = |header: &Header| header.base_offset < start || header.magic < 2 && header.codec() != 0;
        if self.requested_offset < start && batches.first().is_some_and(|first| may_begin_earlier(&first.batch.header))
        {
            let batch = Bytes::from(empty_batch(start - 1..start));
            return PartitionRecords {
                archived: Some(archived),
                bytes: batch.len(),
                batches: vec![batch],
                has_more: true,
                ..PartitionRecords::default()
            };
        }
        let mut batches: Vec<Bytes> = batches.into_iter().map(|item| item.batch.bytes).collect();
        // A consumer advances only when it receives a batch, so an empty batch moves it past offsets that have no
        // records.
        if batches.is_empty() && next_offset > self.read_offset {
            batches.push(empty_batch(self.read_offset..next_offset).into());
        }
        let bytes = batches.iter().map(Bytes::len).sum();
        if bytes <= MAX_COPIED_BYTES {
            batches = vec![batches.concat().into()];
        }
        let aborted = aborted.into_iter().map(|transaction| {
            AbortedTransaction::default()
                .with_producer_id(transaction.producer_id.into())
                .with_first_offset(transaction.first_offset.0)
        });
        PartitionRecords {
            has_more: !undecided && next_offset < archived.end,
            archived: Some(archived),
            undecided_at: undecided.then_some(next_offset),
            bytes,
            batches,
            aborted: aborted.collect(),
        }
    }

    /// Returns the topic if the lookup found the partition.
    pub fn resolved_topic(&self) -> Option<&Topic> {
        self.partition.as_ref().map(|partition| &partition.id.topic)
    }

    /// Replaces the result with an error after which every client refreshes its metadata.
    pub fn force_metadata_refresh(&mut self) {
        self.result = Err(ResponseError::NotLeaderOrFollower);
        self.forces_metadata_refresh = true;
    }

    /// Returns the size of the batches that were read.
    pub fn bytes(&self) -> usize {
        self.result.as_ref().map_or(0, |records| records.bytes)
    }

    /// Returns true if the result should end a long poll. The errors that are not listed here wait until the poll ends,
    /// because clients would retry them with no backoff.
    pub fn needs_immediate_reply(&self) -> bool {
        use ResponseError::{
            InvalidTopicException, OffsetOutOfRange, TopicAuthorizationFailed, UnknownTopicOrPartition,
        };
        match &self.result {
            Ok(records) => records.has_more,
            Err(OffsetOutOfRange | UnknownTopicOrPartition | TopicAuthorizationFailed | InvalidTopicException) => true,
            Err(_) => self.forces_metadata_refresh,
        }
    }

    /// Appends the partition's result to a fetch reply.
    pub fn encode(self, reply: Reply) -> Result<Reply> {
        let code = error_code(&self.result);
        let PartitionRecords { archived, undecided_at, batches, bytes, aborted, .. } = self.result.unwrap_or_default();
        let Range { start, end } = archived.unwrap_or(Offset(-1)..Offset(-1));
        let partition = PartitionData::default()
            .with_partition_index(self.number)
            .with_error_code(code)
            .with_log_start_offset(start.0)
            .with_high_watermark(end.0)
            .with_last_stable_offset(undecided_at.unwrap_or(end).0)
            .with_aborted_transactions(self.read_committed.then_some(aborted))
            .with_records(Some(Bytes::new()));
        let mut reply = reply.with_open_field(&partition, bytes)?;
        reply.append(batches);
        Ok(reply)
    }
}

/// Handles a read that stopped at a transaction whose marker may be in a gap, which is a range of offsets that the
/// archive lacks.
///
/// The transaction is treated like the gap itself: the read fails, or skips the transaction's batch under
/// `--skip-gaps`. The consumer must not wait here as if at the end of the partition, because no later segment will
/// bring the marker.
async fn handle_marker_in_gap(
    archive: &ArchiveReader,
    partition: &Arc<Partition>,
    blocked: FetchResult,
) -> Result<FetchResult> {
    let id = &partition.id;
    let offset = blocked.next_offset;
    let mut fetched = FetchResult { undecided: false, ..blocked };
    if fetched.batches.is_empty() {
        if !archive.skip_gaps {
            bail!(NotFound, "a gap in the archive hides the outcome of the transaction at offset {offset} of {id}");
        }
        fetched.next_offset = archive.reader.batch_end(partition, offset).await?;
        let last = fetched.next_offset - 1;
        tracing::warn!("skipping offsets {offset} to {last} of {id}: a gap hides the outcome of their transaction");
    }
    Ok(fetched)
}
