//! Fetch: long polling, the limits on a reply's size, and the sharing of memory between consumers.
//!
//! Reads that outlast a fetch are dropped with it. Their downloads go on, so the next fetch finds them in the cache.

mod slot;

use std::{collections::HashMap, time::Duration};

use coldlog_common::error::Result;
use coldlog_format::{
    kafka::{PartitionId, Topic},
    segment::BLOCK_BYTES,
};
use futures::{StreamExt, stream, stream::FuturesUnordered};
use kafka_protocol::{
    ResponseError,
    messages::{FetchRequest, FetchResponse, fetch_response::FetchableTopicResponse},
};
use tokio::time::{Instant, sleep_until, timeout_at};

use self::slot::{DeadEnd, Met, Slot};
use super::{
    Endpoint, login::Permit, metadata::PARALLEL_LISTINGS, offsets::READ_COMMITTED, room::Space, topics::FRESH,
    wire::Reply,
};

const LONGEST_POLL: Duration = Duration::from_secs(60);
const LOOK_EVERY: Duration = Duration::from_millis(500);
/// For a fetch with nothing to send yet. It may hold memory meanwhile, which others could use.
const STORE_PATIENCE: Duration = Duration::from_secs(2);
const ROOM_PATIENCE: Duration = Duration::from_secs(10);
const MAX_REPLY: usize = 16 << 20;
/// A client's metadata can be this much older than the connection that it fetches on.
const METADATA_BEFORE_CONNECTING: Duration = Duration::from_secs(30);

/// What a connection remembers from one fetch to the next.
pub struct Fetcher {
    /// Which partition goes first. It moves on, so that none starves when a reply has no room for all.
    turn: usize,
    /// Its client has heard of the changes up to this moment.
    prodded: Option<Instant>,
    dead_ends: HashMap<PartitionId, DeadEnd>,
    met: HashMap<(Topic, i32), Met>,
}

impl Fetcher {
    pub fn new() -> Self {
        Self {
            turn: 0,
            prodded: Instant::now().checked_sub(METADATA_BEFORE_CONNECTING),
            dead_ends: HashMap::new(),
            met: HashMap::new(),
        }
    }

    pub async fn fetch(
        &mut self,
        endpoint: &Endpoint,
        permit: &Permit,
        request: FetchRequest,
        reply: Reply,
    ) -> Result<Reply> {
        // Sessions are declined, so a client that has one got it elsewhere.
        if request.session_epoch > 0 {
            return reply.with(&FetchResponse::default().with_error_code(ResponseError::FetchSessionIdNotFound.code()));
        }
        let deadline = Instant::now() + Duration::from_millis(request.max_wait_ms.max(0) as u64).min(LONGEST_POLL);
        loop {
            let committed = request.isolation_level == READ_COMMITTED;
            let mut slots: Vec<Slot> = (request.topics.iter())
                .flat_map(|topic| topic.partitions.iter().map(|asked| Slot::new(&topic.topic, asked, committed)))
                .collect();
            self.look(endpoint, permit, &mut slots).await;
            let space = self.read(endpoint, permit, &mut slots, request.max_bytes.max(0) as usize, deadline).await;
            self.dead_ends = slots.iter().filter_map(Slot::dead_end).collect();
            self.prod(endpoint, &mut slots);
            self.met.extend(slots.iter().filter_map(Slot::met));
            let bytes: usize = slots.iter().map(Slot::bytes).sum();
            if bytes >= request.min_bytes.max(0) as usize
                || slots.iter().any(Slot::is_urgent)
                || Instant::now() >= deadline
            {
                endpoint.metrics.sent_bytes.inc_by(bytes as u64);
                return encode(&request, slots, reply, space.filter(|_| bytes > 0));
            }
            drop((slots, space));
            sleep_until(deadline.min(Instant::now() + LOOK_EVERY)).await;
        }
    }

    /// Finds which partitions have something to read.
    async fn look(&self, endpoint: &Endpoint, permit: &Permit, slots: &mut [Slot]) {
        let looks: Vec<_> = slots.iter_mut().map(|slot| slot.look(endpoint, permit, self)).collect();
        let all = stream::iter(looks).buffer_unordered(PARALLEL_LISTINGS).collect::<()>();
        let _the_rest_have_nothing_yet = tokio::time::timeout(STORE_PATIENCE, all).await;
    }

    async fn read(
        &mut self,
        endpoint: &Endpoint,
        permit: &Permit,
        slots: &mut [Slot],
        max_bytes: usize,
        deadline: Instant,
    ) -> Option<Space> {
        let mut waiting: Vec<&mut Slot> = slots.iter_mut().filter(|slot| slot.is_readable()).collect();
        let first = self.turn.checked_rem(waiting.len())?;
        waiting.rotate_left(first);
        // Batches keep their whole blocks in memory, which may begin before them.
        let cost = |bytes: usize| bytes + BLOCK_BYTES as usize;
        let mut left = max_bytes.min(MAX_REPLY);
        let first_room = endpoint.reply_room.take(cost(waiting[0].max_bytes.min(left)));
        let mut space = tokio::time::timeout(ROOM_PATIENCE, first_room).await.ok()?;
        let mut reads = FuturesUnordered::new();
        for (place, slot) in waiting.into_iter().enumerate() {
            let bytes = slot.max_bytes.min(left);
            let is_first = place == 0;
            if !is_first && (left == 0 || !endpoint.reply_room.extend(&mut space, cost(bytes))) {
                break;
            }
            left -= bytes;
            reads.push(slot.read(endpoint, permit, bytes, is_first));
        }
        // Each must get to be first, since only the first may exceed its limit.
        self.turn = first + 1;
        let mut until = Instant::now() + STORE_PATIENCE;
        while let Ok(Some(has_batches)) = timeout_at(until, reads.next()).await {
            if has_batches {
                until = until.min(deadline.max(Instant::now() + LOOK_EVERY / 5));
            }
        }
        Some(space)
    }

    /// Clients ask for metadata every five minutes, or after this error. It waits until every node knows the change.
    fn prod(&mut self, endpoint: &Endpoint, slots: &mut [Slot]) {
        for topic in slots.chunk_by_mut(|a, b| a.topic == b.topic) {
            let Some(name) = topic.iter().find_map(Slot::known_topic) else { continue };
            let changed = endpoint.topics.watch(name);
            if changed > self.prodded && changed.is_some_and(|changed| changed.elapsed() > FRESH) {
                self.prodded = changed;
                topic[0].prod();
            }
        }
    }
}

fn encode(request: &FetchRequest, slots: Vec<Slot>, reply: Reply, space: Option<Space>) -> Result<Reply> {
    let mut reply = reply.begin(&FetchResponse::default(), request.topics.len())?;
    let mut slots = slots.into_iter();
    for topic in &request.topics {
        reply =
            reply.begin(&FetchableTopicResponse::default().with_topic(topic.topic.clone()), topic.partitions.len())?;
        for slot in slots.by_ref().take(topic.partitions.len()) {
            reply = slot.encode(reply)?;
        }
    }
    reply.space = space;
    Ok(reply)
}
