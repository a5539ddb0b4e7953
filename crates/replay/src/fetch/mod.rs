//! Handles Fetch requests. A fetch looks up its partitions, has `reads` read those that have records, and repeats both
//! while it waits for records.

mod partition;
mod positions;
mod reads;

use std::{sync::Arc, time::Duration};

use coldlog_common::{
    error::Result,
    memory_budget::{MemoryBudget, Reservation},
};
use coldlog_format::kafka::Topic;
use futures::{StreamExt, stream};
use kafka_protocol::{
    ResponseError,
    messages::{FetchRequest, FetchResponse, OffsetForLeaderEpochResponse, fetch_response::FetchableTopicResponse},
};
use tokio::time::{Instant, sleep_until, timeout};

pub use self::positions::{ClientIdentity, ClientPositions};
use self::{
    partition::{EarlierFetches, PartitionFetch},
    reads::{ReadPosition, Reads},
};
use crate::{
    archive_reader::{ArchiveReader, CONCURRENT_LOOKUPS},
    metrics::ReplayMetrics,
    permissions::Permissions,
    requests::READ_COMMITTED,
    topic_cache::METADATA_MAX_AGE,
    wire::Reply,
};

/// The upper limit on a request's `max_wait_ms`.
const MAX_WAIT: Duration = Duration::from_secs(60);
/// How often a waiting fetch checks for new records.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// How long a fetch waits for its lookups.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);
/// The assumed age of a client's metadata when it opens a connection. A topic change within this time before the
/// connection still forces a metadata refresh.
const METADATA_AGE_AT_CONNECT: Duration = Duration::from_secs(30);

pub struct FetchHandler {
    pub archive: Arc<ArchiveReader>,
    /// The budget for the record batches in all replies.
    pub memory: Arc<MemoryBudget>,
    /// The budget for requests, of which a fetch holds a part while it waits.
    pub request_memory: Arc<MemoryBudget>,
    pub positions: Arc<ClientPositions>,
    pub metrics: Arc<ReplayMetrics>,
}

/// The state that a connection keeps from one fetch to the next.
pub struct FetchState {
    /// The position in the request at which the lookups begin. It follows the last lookup that began in time, so that no
    /// partition starves when listings are slow.
    first_lookup: usize,
    first_read: Option<ReadPosition>,
    /// The client's metadata is assumed to include every topic change up to this time.
    metadata_current_at: Option<Instant>,
    history: EarlierFetches,
}

impl FetchState {
    /// Notes that a client has validated its positions in these partitions. Its next fetches may then continue
    /// anywhere, whatever it has read before.
    pub fn note_validation(&mut self, client: ClientIdentity, response: &OffsetForLeaderEpochResponse) {
        for answered in &response.topics {
            let Ok(topic) = Topic::new(&answered.topic) else { continue };
            for answer in answered.partitions.iter().filter(|answer| answer.error_code == 0) {
                self.history.note_validation(client, topic.clone(), answer.partition);
            }
        }
    }
}

impl FetchHandler {
    /// Returns the state of a new connection.
    pub fn new_state(&self) -> FetchState {
        FetchState {
            first_lookup: 0,
            first_read: None,
            metadata_current_at: Instant::now().checked_sub(METADATA_AGE_AT_CONNECT),
            history: EarlierFetches::new(self.positions.clone()),
        }
    }

    /// Reads the requested partitions, and polls them again until the reply has `min_bytes`, a partition needs an
    /// immediate reply, `max_wait_ms` has passed, or other requests wait for memory.
    pub async fn fetch(
        &self,
        state: &mut FetchState,
        permissions: &Permissions,
        client: ClientIdentity<'_>,
        request: FetchRequest,
        reply: Reply,
    ) -> Result<Reply> {
        // The endpoint never creates a fetch session, so the client must have got this session from another server.
        if request.session_epoch > 0 {
            return reply.with(&FetchResponse::default().with_error_code(ResponseError::FetchSessionIdNotFound.code()));
        }
        let deadline = Instant::now() + Duration::from_millis(request.max_wait_ms.max(0) as u64).min(MAX_WAIT);
        let read_committed = request.isolation_level == READ_COMMITTED;
        let max_bytes = request.max_bytes.max(0) as usize;
        let reads = Reads { archive: &self.archive, permissions, memory: &self.memory, max_bytes, deadline };
        let mut has_waited = false;
        loop {
            let mut partitions: Vec<PartitionFetch> = (request.topics.iter())
                .flat_map(|topic| {
                    topic.partitions.iter().map(|query| PartitionFetch::new(&topic.topic, query, read_committed))
                })
                .collect();
            self.look_up(state, permissions, client, &mut partitions).await;
            let reservation = reads.read(&mut partitions, &mut state.first_read).await;
            self.announce_topic_changes(state, &mut partitions);
            state.history.update(client, &partitions);
            let bytes: usize = partitions.iter().map(PartitionFetch::bytes).sum();
            if bytes >= request.min_bytes.max(0) as usize
                || partitions.iter().any(PartitionFetch::needs_immediate_reply)
                || Instant::now() >= deadline
                || has_waited && self.request_memory.has_waiters()
            {
                self.metrics.sent_bytes.inc_by(bytes as u64);
                return encode(&request, partitions, reply, reservation.filter(|_| bytes > 0));
            }
            drop((partitions, reservation));
            sleep_until(deadline.min(Instant::now() + POLL_INTERVAL)).await;
            has_waited = true;
        }
    }

    /// Finds out which partitions have records to read.
    async fn look_up(
        &self,
        state: &mut FetchState,
        permissions: &Permissions,
        client: ClientIdentity<'_>,
        partitions: &mut [PartitionFetch],
    ) {
        let count = partitions.len();
        let first = state.first_lookup.checked_rem(count).unwrap_or(0);
        let (before, from_first) = partitions.split_at_mut(first);
        let mut waiting = from_first.iter_mut().chain(before);
        let history = &state.history;
        let lookups = stream::iter(&mut waiting).for_each_concurrent(CONCURRENT_LOOKUPS, |partition| {
            partition.look_up(&self.archive, permissions, client, history)
        });
        // A partition whose lookup is too slow stays empty in this reply. Its listing continues.
        let _ = timeout(LOOKUP_TIMEOUT, lookups).await;
        state.first_lookup = first + count - waiting.count();
    }

    /// Makes the client refresh its metadata if a topic has changed. By itself, a client refreshes only every five
    /// minutes.
    ///
    /// A change is announced only once it is older than `METADATA_MAX_AGE`, so that every node's Metadata response
    /// includes it.
    fn announce_topic_changes(&self, state: &mut FetchState, partitions: &mut [PartitionFetch]) {
        for same_topic in partitions.chunk_by_mut(|a, b| a.topic == b.topic) {
            let Some(topic) = same_topic.iter().find_map(PartitionFetch::resolved_topic) else { continue };
            let changed_at = self.archive.topics.last_metadata_change(topic);
            if changed_at > state.metadata_current_at && changed_at.is_some_and(|at| at.elapsed() > METADATA_MAX_AGE) {
                state.metadata_current_at = changed_at;
                same_topic[0].force_metadata_refresh();
            }
        }
    }
}

fn encode(
    request: &FetchRequest,
    partitions: Vec<PartitionFetch>,
    reply: Reply,
    reservation: Option<Reservation>,
) -> Result<Reply> {
    let mut reply = reply.with_open_field(&FetchResponse::default(), request.topics.len())?;
    let mut partitions = partitions.into_iter();
    for topic in &request.topics {
        let response = FetchableTopicResponse::default().with_topic(topic.topic.clone());
        reply = reply.with_open_field(&response, topic.partitions.len())?;
        for partition in partitions.by_ref().take(topic.partitions.len()) {
            reply = partition.encode(reply)?;
        }
    }
    reply.reservation = reservation;
    Ok(reply)
}
