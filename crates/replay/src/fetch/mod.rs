//! Handles Fetch requests: long polling, the limits on a reply's size, and the memory that all consumers share.
//!
//! A read that is still running when its fetch ends is cancelled. Its downloads continue, so the next fetch finds the
//! blocks in the cache.

mod partition;

use std::{sync::Arc, time::Duration};

use coldlog_common::{
    error::Result,
    memory_budget::{MemoryBudget, Reservation},
};
use coldlog_format::segment::BLOCK_BYTES;
use futures::{StreamExt, stream, stream::FuturesUnordered};
use kafka_protocol::{
    ResponseError,
    messages::{FetchRequest, FetchResponse, fetch_response::FetchableTopicResponse},
};
use tokio::time::{Instant, sleep_until, timeout, timeout_at};

use self::partition::{EarlierFetches, PartitionFetch};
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
/// How long a fetch waits for its lookups, and again for its reads. The time is short because the reads hold memory
/// that other fetches may need.
const STORE_TIMEOUT: Duration = Duration::from_secs(2);
/// Once one partition has batches, the fetch waits for the others until the request's `max_wait_ms` ends, but for at
/// least this long. `STORE_TIMEOUT` still applies.
const GRACE_PERIOD: Duration = Duration::from_millis(100);
/// How long a fetch waits for the memory budget. After this time it goes on without reading any records.
const MEMORY_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REPLY_BYTES: usize = 16 << 20;
/// The assumed age of a client's metadata when it opens a connection. A topic change within this time before the
/// connection still forces a metadata refresh.
const METADATA_AGE_AT_CONNECT: Duration = Duration::from_secs(30);

pub struct FetchHandler {
    pub archive: Arc<ArchiveReader>,
    /// The budget for the record batches in all replies.
    pub memory: Arc<MemoryBudget>,
    pub metrics: Arc<ReplayMetrics>,
}

/// The state that a connection keeps from one fetch to the next.
pub struct FetchState {
    /// The index, among the partitions that have records, of the one to read first. The index rotates, so that no
    /// partition starves when replies are full.
    first_partition: usize,
    /// The client's metadata is assumed to include every topic change up to this time.
    metadata_current_at: Option<Instant>,
    history: EarlierFetches,
}

impl FetchState {
    pub fn new() -> Self {
        Self {
            first_partition: 0,
            metadata_current_at: Instant::now().checked_sub(METADATA_AGE_AT_CONNECT),
            history: EarlierFetches::default(),
        }
    }
}

impl FetchHandler {
    /// Reads the requested partitions, and polls them again until the reply has `min_bytes`, a partition needs an
    /// immediate reply, or `max_wait_ms` has passed.
    pub async fn fetch(
        &self,
        state: &mut FetchState,
        permissions: &Permissions,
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
        loop {
            let mut partitions: Vec<PartitionFetch> = (request.topics.iter())
                .flat_map(|topic| {
                    topic.partitions.iter().map(|query| PartitionFetch::new(&topic.topic, query, read_committed))
                })
                .collect();
            self.look_up(&state.history, permissions, &mut partitions).await;
            let reservation = self.read(state, permissions, &mut partitions, max_bytes, deadline).await;
            self.announce_topic_changes(state, &mut partitions);
            state.history.update(&partitions);
            let bytes: usize = partitions.iter().map(PartitionFetch::bytes).sum();
            if bytes >= request.min_bytes.max(0) as usize
                || partitions.iter().any(PartitionFetch::needs_immediate_reply)
                || Instant::now() >= deadline
            {
                self.metrics.sent_bytes.inc_by(bytes as u64);
                return encode(&request, partitions, reply, reservation.filter(|_| bytes > 0));
            }
            drop((partitions, reservation));
            sleep_until(deadline.min(Instant::now() + POLL_INTERVAL)).await;
        }
    }

    /// Finds out which partitions have records to read.
    async fn look_up(&self, history: &EarlierFetches, permissions: &Permissions, partitions: &mut [PartitionFetch]) {
        let lookups: Vec<_> =
            partitions.iter_mut().map(|partition| partition.look_up(&self.archive, permissions, history)).collect();
        let all = stream::iter(lookups).buffer_unordered(CONCURRENT_LOOKUPS).collect::<()>();
        // A partition whose lookup is too slow stays empty in this reply.
        let _ = timeout(STORE_TIMEOUT, all).await;
    }

    /// Reads as many partitions as fit in `max_bytes` and the memory budget. Returns the memory that their batches
    /// hold.
    async fn read(
        &self,
        state: &mut FetchState,
        permissions: &Permissions,
        partitions: &mut [PartitionFetch],
        max_bytes: usize,
        deadline: Instant,
    ) -> Option<Reservation> {
        let mut readable: Vec<_> = partitions.iter_mut().filter(|partition| partition.is_readable()).collect();
        let first = state.first_partition.checked_rem(readable.len())?;
        readable.rotate_left(first);
        // A batch keeps its whole block in memory, and the block may begin before the batch.
        let memory_for = |bytes: usize| bytes + BLOCK_BYTES as usize;
        let mut remaining = max_bytes.min(MAX_REPLY_BYTES);
        let reserve = self.memory.reserve(memory_for(readable[0].max_bytes.min(remaining)));
        let mut reservation = timeout(MEMORY_TIMEOUT, reserve).await.ok()?;
        let mut reads = FuturesUnordered::new();
        for (index, partition) in readable.into_iter().enumerate() {
            let bytes = partition.max_bytes.min(remaining);
            let is_first = index == 0;
            if !is_first && (remaining == 0 || !self.memory.try_grow(&mut reservation, memory_for(bytes))) {
                break;
            }
            remaining -= bytes;
            reads.push(partition.read(&self.archive, permissions, bytes, is_first));
        }
        // Every partition must get a turn at being first, since only the first may exceed its limit.
        state.first_partition = first + 1;
        let mut read_deadline = Instant::now() + STORE_TIMEOUT;
        while let Ok(Some(has_batches)) = timeout_at(read_deadline, reads.next()).await {
            if has_batches {
                read_deadline = read_deadline.min(deadline.max(Instant::now() + GRACE_PERIOD));
            }
        }
        Some(reservation)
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
