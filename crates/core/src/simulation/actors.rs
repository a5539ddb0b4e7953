//! Brokers, consumers and operators, all at work at once while the stores misbehave.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    time::Duration,
};

use coldlog_common::error::{Kind, Result};
use coldlog_format::{
    kafka::epochs::Epochs,
    segment::{LogStart, Origin, SegmentKey},
};
use tokio::time::sleep;

use super::{
    Bug,
    chance::{millis, one_in, one_of, within},
    cluster::{Cluster, GRACE, STORES},
    compacted::CompactedTopic,
    log::Log,
    operator,
};
use crate::{index::Span, maintenance, maintenance::Replica, node::Node, read::FetchQuery};

pub struct Actors<'a> {
    pub cluster: &'a Cluster,
    /// The API broker's log, as its present leader has it.
    pub log: RefCell<Log>,
    /// That leader was told that it may delete what comes before this.
    pub local_start: Cell<i64>,
    pub kafka_log: Log,
    pub kafka_next: Cell<i64>,
    pub kafka_start: Cell<i64>,
    pub compacted: CompactedTopic<'a>,
}

impl<'a> Actors<'a> {
    pub fn new(cluster: &'a Cluster) -> Self {
        let mut kafka_log = Log::new();
        kafka_log.grow_to(100);
        let [local_start, kafka_next, kafka_start] = Default::default();
        Self {
            cluster,
            log: RefCell::new(Log::new()),
            local_start,
            kafka_log,
            kafka_next,
            kafka_start,
            compacted: CompactedTopic::new(cluster),
        }
    }

    /// In two shifts, with the grace period between, so that `gc` has work while everything else runs.
    pub async fn run(&self) {
        self.cluster.world.state.lock().fault_odds = one_of(&[6, 15, 40, 200]);
        for _ in 0..2 {
            let pause = one_of(&[300, 5000, 60_000]);
            tokio::join!(
                repeat(6, pause, || self.lead()),
                repeat(3, pause * 2, || self.lead()),
                repeat(5, pause, || self.copy_or_delete()),
                repeat(2, pause * 2, || self.delete_records()),
                repeat(2, pause * 2, || self.compacted.tier(0)),
                repeat(2, pause * 2, || self.compacted.tier(1)),
                repeat(4, pause, || async { self.compacted.produce_and_clean() }),
                repeat(2, pause * 2, || self.compacted.read()),
                repeat(1, pause * 4, || self.cluster.upload_for_second_cluster()),
                repeat(6, pause, || self.consume()),
                repeat(4, pause * 2, || self.operate()),
                repeat(4, pause * 2, || self.operate()),
            );
            sleep(GRACE + Duration::from_secs(600)).await;
        }
    }

    /// Two of these run, so one is often a deposed leader that has not heard yet.
    async fn lead(&self) {
        if one_in(4) {
            let end = self.log.borrow().end();
            let kept = if one_in(2) { end } else { within((end - 20).max(0)..end + 1) };
            self.log.borrow_mut().elect(kept);
            self.local_start.set(self.local_start.get().min(kept));
        }
        self.cluster.call(async |node| self.tier(node).await.map_err(|error| self.cluster.check_error(&error))).await;
    }

    pub async fn tier(&self, node: &Node) -> Result<()> {
        let cluster = self.cluster;
        let partition = node.index.partition(&self.cluster.api);
        let end = self.log.borrow().end() + within(1..6);
        self.log.borrow_mut().grow_to(end);
        let log = self.log.borrow().clone();
        let local_start = self.local_start.get();
        let replica = Replica { history: &self.history_of(&log), local_start, leader_epoch: Some(log.epoch()) };
        let stored = cluster.world.state.lock().told[&cluster.api].stored.clone();
        let progress = maintenance::progress(&node.archive, &node.reader, &partition, replica).await?;
        if one_in(3) {
            self.check_readers_follow(&log, &stored).await;
        }
        let leads = self.log.borrow().epoch() == log.epoch();
        if leads {
            self.local_start.set(self.local_start.get().max(progress.deletable_until.min(end)));
        }
        if progress.tiered_until < end {
            // Replicas roll at different offsets.
            let start = (progress.tiered_until - one_of(&[0, 0, 1, 4])).max(0);
            let key = cluster.api_key(&log, start..end);
            cluster.upload(node, Origin::Api, &log, key).await.map_err(|failure| failure.error)?;
        }
        if one_in(5) && self.log.borrow().epoch() == log.epoch() {
            let log_start = within(0..end);
            let start = LogStart { offset: log_start, epoch: log.epoch() };
            cluster.world.tell(&cluster.api, |told| told.asked.insert(start));
            maintenance::trim(&node.archive, &partition, log.epoch(), log_start).await?;
            cluster.world.tell(&cluster.api, |told| told.log_starts.extend((log_start > 0).then_some(start)));
        }
        Ok(())
    }

    /// Once a leader has made itself known, readers see none of the records that its election replaced.
    async fn check_readers_follow(&self, log: &Log, stored: &BTreeSet<SegmentKey>) {
        let Some(lineage) = self.cluster.lineage_for_reader(&self.cluster.api).await else { return };
        let is_replaced = |span: &&Span| {
            let key = &span.entry.key;
            stored.contains(key) && !span.is_cut_short() && log.history().epoch_at(key.end - 1) != Some(key.last_epoch)
        };
        let is_known = self.log.borrow().epoch() == log.epoch() && self.history_of(log) == log.history();
        let replaced = lineage.spans.iter().find(is_replaced).filter(|_| is_known);
        self.cluster
            .world
            .expect(replaced.is_none(), || format!("readers see records that an election replaced: {replaced:?}"));
    }

    /// True if a trim or retention has erased the record that the broker's log has at this offset.
    pub fn is_erased(&self, offset: i64) -> bool {
        let epoch = self.log.borrow().history().epoch_at(offset).unwrap_or(0);
        self.cluster.world.state.lock().told[&self.cluster.api].is_erased(offset, epoch)
    }

    fn history_of(&self, log: &Log) -> Epochs {
        if self.cluster.world.bug == Some(Bug::BrokerSendsNoHistory) { Epochs::default() } else { log.history() }
    }

    async fn consume(&self) {
        let read = async |node: &Node| match self.kafkas_segments() {
            segments if segments.is_empty() || one_in(2) => {
                self.fetch(node, within(0..self.local_start.get() + 2)).await.map(drop)
            }
            segments if one_in(2) => self.take_over(node, segments).await,
            segments => self.read_for_kafka(node, &one_of(&segments)).await,
        };
        if let Some(Err(error)) = self.cluster.call(read).await {
            self.cluster.check_error(&error);
        }
    }

    /// Gives the next offset.
    pub async fn fetch(&self, node: &Node, offset: i64) -> Result<i64> {
        let log = self.log.borrow().clone();
        let local_start = self.local_start.get();
        let world = &self.cluster.world;
        let history = self.history_of(&log);
        let committed = one_in(2);
        let query = FetchQuery { offset, max_bytes: one_of(&[1, 400, 1 << 20]), committed, history: &history };
        let fetched = node.reader.fetch(&node.index.partition(&self.cluster.api), &query).await;
        // After an election the log that this reader had is nobody's, and its end may have grown.
        let now = self.log.borrow().clone();
        if now.epoch() != log.epoch() {
            return fetched.map(|fetched| fetched.next_offset);
        }
        let is_denied = match &fetched {
            Ok(fetched) => fetched.batches.is_empty() && !fetched.undecided,
            Err(error) => matches!(error.kind, Kind::NotFound | Kind::OutOfRange),
        };
        world.expect(!is_denied || offset >= local_start || self.is_erased(offset), || {
            format!("a fetch wrongly said that {offset} is not archived, though all before {local_start} was to be")
        });
        let fetched = fetched?;
        for (at, (batch, aborted)) in (offset..).zip(&fetched.batches) {
            let is_own = at < now.end() && batch.bytes == now.bytes(at..at + 1);
            world.expect(is_own, || format!("offset {at} came from another log"));
            let is_right = !is_own || now.is_aborted(at) == Some(*aborted) || !committed && !aborted;
            world.expect(is_right, || format!("the transaction at offset {at} has the wrong outcome"));
        }
        world.expect(fetched.next_offset == offset + fetched.batches.len() as i64, || {
            format!("a fetch at {offset} skips")
        });
        Ok(fetched.next_offset)
    }

    async fn operate(&self) {
        let id = one_of(&[&self.cluster.api, &self.cluster.kafka, &self.cluster.compacted]);
        let work = async |node: &Node| match within(0..7) {
            0 | 1 => operator::move_topic(&node.index, id, one_of(&STORES)).await,
            2 => operator::rekey_topic(&node.index, id).await,
            3 => Vec::from_iter(maintenance::repair(&node.archive, id).await.err()),
            4 => maintenance::rounds::round(&node.index, &node.reader, one_in(2)).await,
            5 if one_in(2) => maintenance::rounds::sweep(&node.index, |it| it == Some(id)).await.1,
            _ => {
                let grace = one_of(&[Duration::ZERO, Duration::from_secs(30), GRACE]);
                operator::collect_garbage(&node.index, id, grace).await.errors
            }
        };
        for error in self.cluster.call(work).await.unwrap_or_default() {
            self.cluster.check_error(&error);
        }
    }
}

async fn repeat<F: Future<Output = ()>>(times: usize, pause_ms: i64, step: impl Fn() -> F) {
    for _ in 0..times {
        sleep(millis(0..pause_ms)).await;
        step().await;
    }
}
