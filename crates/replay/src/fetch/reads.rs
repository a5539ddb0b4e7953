//! Reads the partitions of a fetch, within the size limit of its reply and the memory that all consumers share.
//!
//! A running read is charged the most that it can return, and a finished one only what it did return, so a reply holds
//! as many small partitions as fit. The next fetch continues with the first partition that did not fit.
//!
//! No batch is loaded before its memory is reserved. A batch that exceeds the client's limits must still be served, so
//! it is read on its own, and has a reply to itself.
//!
//! A read that is still running when its fetch ends is cancelled. Its downloads continue, so a later fetch finds the
//! blocks in the cache.

use std::time::Duration;

use coldlog_common::memory_budget::{MemoryBudget, Reservation};
use coldlog_format::segment::BLOCK_BYTES;
use futures::{StreamExt, stream::FuturesUnordered};
use kafka_protocol::messages::TopicName;
use tokio::time::{Instant, timeout, timeout_at};

use super::partition::PartitionFetch;
use crate::{archive_reader::ArchiveReader, permissions::Permissions};

const MAX_REPLY_BYTES: usize = 16 << 20;
const CONCURRENT_READS: usize = 64;
/// How long a fetch waits for its reads. The time is short because they hold memory that other fetches may need.
const READ_TIMEOUT: Duration = Duration::from_secs(2);
/// Replaces `READ_TIMEOUT` for a batch that is read on its own, which can have hundreds of megabytes.
const OVERSIZED_READ_TIMEOUT: Duration = Duration::from_secs(15);
/// Once one partition has batches, the fetch waits for the others until the request's `max_wait_ms` ends, and then for as
/// long as more batches arrive at intervals shorter than this. `READ_TIMEOUT` still applies.
const GRACE_PERIOD: Duration = Duration::from_millis(100);
/// How long a fetch waits for the memory budget. After this time it goes on without reading any records.
const MEMORY_TIMEOUT: Duration = Duration::from_secs(10);
/// The memory that a fetch waits for, if its partitions can use that much. It gets more only while no other fetch waits.
const MIN_RESERVATION_BYTES: usize = 4 << 20;

/// The partition at which a connection's next reads begin. It is kept by name, because clients reorder their requests.
pub struct ReadPosition {
    topic: TopicName,
    number: i32,
    /// The size of the partition's next batch, if an earlier read found it too large.
    oversized_batch: Option<usize>,
}

/// The limits on the reads of one fetch request.
pub struct Reads<'a> {
    pub archive: &'a ArchiveReader,
    pub permissions: &'a Permissions,
    pub memory: &'a MemoryBudget,
    /// The request's limit on the size of all batches.
    pub max_bytes: usize,
    /// The end of the request's `max_wait_ms`.
    pub deadline: Instant,
}

/// The bytes of the reply and of memory that reads are charged.
#[derive(Clone, Copy, Default)]
struct Charge {
    reply: usize,
    memory: usize,
}

impl ReadPosition {
    fn of(partition: &PartitionFetch) -> Self {
        // The name is copied, because a slice would keep the whole request in memory.
        let topic = TopicName(partition.topic.to_string().into());
        Self { topic, number: partition.number, oversized_batch: partition.oversized_batch }
    }

    fn is_at(&self, partition: &PartitionFetch) -> bool {
        self.number == partition.number && self.topic == partition.topic
    }
}

impl Charge {
    /// Returns the most that a read of `bytes` can use.
    fn for_read(partition: &PartitionFetch, bytes: usize) -> Self {
        // A batch keeps its whole block in memory.
        Self { reply: bytes, memory: bytes + partition.segment_bytes().min(BLOCK_BYTES as usize) }
    }
}

impl Reads<'_> {
    /// Reads as many partitions as fit, beginning at `position`, which it advances. Returns the memory that the batches
    /// hold.
    pub async fn read(
        &self,
        partitions: &mut [PartitionFetch],
        position: &mut Option<ReadPosition>,
    ) -> Option<Reservation> {
        let began = Instant::now();
        let reservation = self.read_from(partitions, position).await?;
        let is_empty = partitions.iter().all(|partition| partition.bytes() == 0);
        // After a slow read, the next fetch reads the large batch. Both together could exceed a client's 30 s timeout.
        let has_time = began.elapsed() <= READ_TIMEOUT;
        if is_empty && has_time && position.as_ref().is_some_and(|position| position.oversized_batch.is_some()) {
            drop(reservation);
            return self.read_from(partitions, position).await;
        }
        Some(reservation)
    }

    async fn read_from(
        &self,
        partitions: &mut [PartitionFetch],
        position: &mut Option<ReadPosition>,
    ) -> Option<Reservation> {
        let first = position.as_ref().and_then(|position| partitions.iter().position(|other| position.is_at(other)));
        let (before, from_first) = partitions.split_at_mut(first.unwrap_or(0));
        let mut readable: Vec<_> =
            from_first.iter_mut().chain(before).filter(|partition| partition.is_readable()).collect();
        let first = readable.first_mut()?;
        let next_batch = position.as_ref().filter(|position| position.is_at(first)).and_then(|at| at.oversized_batch);
        let (reservation, started) = match next_batch {
            Some(size) if size > first.max_bytes().min(self.reply_limit()) => (self.read_alone(first, size).await?, 1),
            _ => self.read_together(&mut readable).await?,
        };
        let (started, waiting) = readable.split_at(started);
        let oversized = started.iter().find(|partition| partition.oversized_batch.is_some());
        *position = oversized.or(waiting.first()).map(|partition| ReadPosition::of(partition));
        Some(reservation)
    }

    /// Returns the limit on a reply's batches, which leaves room in a small budget for the blocks that they keep.
    fn reply_limit(&self) -> usize {
        let budget = self.memory.capacity();
        self.max_bytes.min(MAX_REPLY_BYTES).min(budget.saturating_sub(BLOCK_BYTES as usize).max(budget / 2))
    }

    /// Reads a partition whose next batch has `size` bytes. If that exceeds the budget, the read takes all of it.
    async fn read_alone(&self, partition: &mut PartitionFetch, size: usize) -> Option<Reservation> {
        let reserve = self.memory.reserve(Charge::for_read(partition, size).memory);
        let reservation = timeout(MEMORY_TIMEOUT, reserve).await.ok()?;
        let _ = timeout(OVERSIZED_READ_TIMEOUT, partition.read(self.archive, self.permissions, size)).await;
        Some(reservation)
    }

    /// Reads partitions concurrently and in order, until the reply is full, a batch does not fit, or the time is up.
    /// Returns the memory that their batches hold, and the number of reads that were started.
    async fn read_together(&self, readable: &mut [&mut PartitionFetch]) -> Option<(Reservation, usize)> {
        let limit = self.reply_limit();
        let charges = readable.iter().map(|partition| Charge::for_read(partition, partition.max_bytes().min(limit)));
        let wanted = charges.clone().map(|charge| charge.memory).sum::<usize>().min(MIN_RESERVATION_BYTES);
        let reserve = self.memory.reserve(wanted.max(charges.clone().next()?.memory));
        let mut reservation = timeout(MEMORY_TIMEOUT, reserve).await.ok()?;

        let time_limit = Instant::now() + READ_TIMEOUT;
        let mut deadline = time_limit;
        let mut waiting = readable.iter_mut().peekable();
        let mut running = FuturesUnordered::new();
        let mut started = 0;
        let mut total = Charge::default();
        let mut is_full = false;
        loop {
            while !is_full
                && running.len() < CONCURRENT_READS
                && let Some(partition) = waiting.peek()
            {
                let remaining = limit.saturating_sub(total.reply);
                // A read gets less than its own limit only if running reads cannot make more room, and the reply would
                // otherwise be less than half full.
                let has_room = partition.max_bytes() <= remaining || running.is_empty() && remaining >= limit / 2;
                let charge = Charge::for_read(partition, partition.max_bytes().min(remaining));
                if started > 0 && !(has_room && self.ensure_reserved(&mut reservation, total.memory + charge.memory)) {
                    break;
                }
                total.reply += charge.reply;
                total.memory += charge.memory;
                started += 1;
                running.extend(waiting.next().map(|partition| async move {
                    partition.read(self.archive, self.permissions, charge.reply).await;
                    (&**partition, charge)
                }));
            }
            let Ok(Some((partition, charge))) = timeout_at(deadline, running.next()).await else { break };
            total.reply = total.reply - charge.reply + partition.bytes();
            total.memory = total.memory - charge.memory + partition.memory_held();
            is_full |= partition.oversized_batch.is_some() || Instant::now() >= time_limit;
            if partition.bytes() > 0 {
                deadline = time_limit.min(self.deadline.max(Instant::now() + GRACE_PERIOD));
            }
        }
        drop(running);
        reservation.shrink_to(readable[..started].iter().map(|partition| partition.memory_held()).sum());
        Some((reservation, started))
    }

    /// Grows the reservation to at least `bytes` if that is possible without waiting. Returns whether it has that size.
    fn ensure_reserved(&self, reservation: &mut Reservation, bytes: usize) -> bool {
        let missing = bytes.saturating_sub(reservation.bytes());
        missing == 0 || self.memory.try_grow(reservation, missing)
    }
}
