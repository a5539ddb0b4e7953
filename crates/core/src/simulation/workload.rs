//! The workload of a run: brokers, consumers and operators that work concurrently while the stores inject faults.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    time::Duration,
};

use coldlog_common::error::{Kind, Result};
use coldlog_format::{
    kafka::{LeaderEpoch, Offset, epochs::Epochs},
    segment::{LogStart, Origin, SegmentKey},
};
use tokio::time::sleep;

use super::{
    Bug,
    backup::BackedUpTopic,
    cluster::{Cluster, GRACE, STORES},
    compacted::CompactedTopic,
    log::Log,
    operator,
    random::{millis, offset_within, one_in, one_of, within},
};
use crate::{
    index::Span,
    maintenance,
    maintenance::ReplicaState,
    node::Node,
    read::{FetchQuery, FetchedBatch},
};

/// The state of the simulated brokers.
pub struct Workload<'a> {
    pub cluster: &'a Cluster,
    /// The log of the broker that uses the Tiering API, as its current leader has it.
    pub log: RefCell<Log>,
    /// The offset before which that leader has been allowed to delete its local log.
    pub local_start: Cell<Offset>,
    /// The log of the Kafka broker that uses the plugin.
    pub kafka_log: Log,
    /// The next offset that the Kafka broker uploads.
    pub kafka_next: Cell<Offset>,
    /// The Kafka broker's log start.
    pub kafka_start: Cell<Offset>,
    pub compacted: CompactedTopic<'a>,
    pub backed_up: BackedUpTopic<'a>,
}

impl<'a> Workload<'a> {
    pub fn new(cluster: &'a Cluster) -> Self {
        let mut kafka_log = Log::new();
        kafka_log.grow_to(Offset(100));

        Self {
            cluster,
            log: RefCell::new(Log::new()),
            local_start: Cell::new(Offset::ZERO),
            kafka_log,
            kafka_next: Cell::new(Offset::ZERO),
            kafka_start: Cell::new(Offset::ZERO),
            compacted: CompactedTopic::new(cluster),
            backed_up: BackedUpTopic::new(cluster),
        }
    }

    /// Runs the workload twice, a grace period apart, so that `gc` finds garbage while everything else is running.
    pub async fn run(&self) {
        self.cluster.environment.state.lock().fault_odds = one_of(&[6, 15, 40, 200]);
        for _ in 0..2 {
            let pause = one_of(&[300, 5000, 60_000]);
            tokio::join!(
                repeat(6, pause, || self.act_as_leader()),
                repeat(3, pause * 2, || self.act_as_leader()),
                repeat(5, pause, || self.copy_or_delete()),
                repeat(2, pause * 2, || self.delete_records()),
                repeat(2, pause * 2, || self.compacted.tier(0)),
                repeat(2, pause * 2, || self.compacted.tier(1)),
                repeat(4, pause, || async { self.compacted.produce_and_clean() }),
                repeat(2, pause * 2, || self.compacted.read()),
                repeat(1, pause * 4, || self.cluster.upload_for_second_cluster()),
                repeat(6, pause, || self.consume()),
                repeat(2, pause * 2, || self.backed_up.follow()),
                repeat(1, pause * 4, || self.backed_up.follow()),
                repeat(2, pause * 2, || self.backed_up.fold()),
                repeat(1, pause * 4, || self.backed_up.fold()),
                repeat(1, pause * 4, || self.backed_up.tier()),
                repeat(2, pause * 2, || self.backed_up.read()),
                repeat(4, pause * 2, || self.run_maintenance()),
                repeat(4, pause * 2, || self.run_maintenance()),
            );
            sleep(GRACE + Duration::from_secs(600)).await;
        }
    }

    /// Acts as the leader, sometimes after an election. Two of these run at once, so one is often a former leader that
    /// does not know about the election yet.
    async fn act_as_leader(&self) {
        if one_in(4) {
            let end = self.log.borrow().end();
            let kept = if one_in(2) { end } else { offset_within((end - 20).max(Offset::ZERO)..end + 1) };
            self.log.borrow_mut().elect(kept);
            self.local_start.set(self.local_start.get().min(kept));
        }
        self.cluster.call(async |node| self.tier(node).await.map_err(|error| self.cluster.check_error(&error))).await;
    }

    /// Appends to the log, uploads the offsets that the archive lacks, and sometimes trims the archive.
    pub async fn tier(&self, node: &Node) -> Result<()> {
        let cluster = self.cluster;
        let partition = node.index.partition(&self.cluster.api);
        let end = self.log.borrow().end() + within(1..6);
        self.log.borrow_mut().grow_to(end);
        let log = self.log.borrow().clone();
        let local_start = self.local_start.get();
        let replica = ReplicaState { history: &self.history_of(&log), local_start, leader_epoch: Some(log.epoch()) };
        let stored = cluster.environment.state.lock().expected[&cluster.api].stored.clone();
        let progress = maintenance::tiering_progress(&node.archive, &node.reader, &partition, replica).await?;
        if one_in(3) {
            self.check_readers_follow(&log, &stored).await;
        }
        let is_leader = self.log.borrow().epoch() == log.epoch();
        if is_leader {
            self.local_start.set(self.local_start.get().max(progress.deletable_until.min(end)));
        }
        if progress.tiered_until < end {
            // Replicas roll at different offsets.
            let start = (progress.tiered_until - one_of(&[0, 0, 1, 4])).max(Offset::ZERO);
            let key = cluster.api_key(&log, start..end);
            cluster.upload(node, Origin::Api, &log, key).await.map_err(|failure| failure.error)?;
        }
        if one_in(5) && self.log.borrow().epoch() == log.epoch() {
            let log_start = offset_within(Offset::ZERO..end);
            let start = LogStart { offset: log_start, epoch: log.epoch() };
            cluster.environment.update_expected(&cluster.api, |expected| expected.requested.insert(start));
            maintenance::trim_for_leader(&node.archive, &partition, log.epoch(), log_start).await?;
            cluster.environment.update_expected(&cluster.api, |expected| {
                expected.log_starts.extend((log_start > Offset::ZERO).then_some(start))
            });
        }
        Ok(())
    }

    /// Checks that once a leader has recorded its epoch, readers see none of the records that its election replaced.
    async fn check_readers_follow(&self, log: &Log, stored: &BTreeSet<SegmentKey>) {
        let Some(lineage) = self.cluster.lineage_for_reader(&self.cluster.api).await else { return };
        let is_replaced = |span: &&Span| {
            let key = &span.entry.key;
            stored.contains(key) && !span.is_truncated() && log.history().epoch_at(key.end - 1) != Some(key.last_epoch)
        };
        let is_known = self.log.borrow().epoch() == log.epoch() && self.history_of(log) == log.history();
        let replaced = lineage.spans.iter().find(is_replaced).filter(|_| is_known);
        self.cluster
            .environment
            .expect(replaced.is_none(), || format!("readers see records that an election replaced: {replaced:?}"));
    }

    /// Returns true if a trim or retention has erased the record that the broker's log has at this offset.
    pub fn is_erased(&self, offset: Offset) -> bool {
        let epoch = self.log.borrow().history().epoch_at(offset).unwrap_or(LeaderEpoch::ZERO);
        self.cluster.environment.state.lock().expected[&self.cluster.api].is_erased(offset, epoch)
    }

    fn history_of(&self, log: &Log) -> Epochs {
        if self.cluster.environment.bug == Some(Bug::BrokerSendsNoHistory) { Epochs::default() } else { log.history() }
    }

    async fn consume(&self) {
        let read = async |node: &Node| match self.plugin_segments() {
            segments if segments.is_empty() || one_in(2) => {
                self.fetch(node, offset_within(Offset::ZERO..self.local_start.get() + 2)).await.map(drop)
            }
            segments if one_in(2) => self.check_new_leader(node, segments).await,
            segments => self.read_for_kafka(node, &one_of(&segments)).await,
        };
        if let Some(Err(error)) = self.cluster.call(read).await {
            self.cluster.check_error(&error);
        }
    }

    /// Fetches from this offset, compares the result with the broker's log, and returns the next offset.
    pub async fn fetch(&self, node: &Node, offset: Offset) -> Result<Offset> {
        let log = self.log.borrow().clone();
        let local_start = self.local_start.get();
        let environment = &self.cluster.environment;
        let history = self.history_of(&log);
        let committed = one_in(2);
        let query = FetchQuery { offset, max_bytes: one_of(&[1, 400, 1 << 20]), committed, history: &history };
        let fetched = node.reader.fetch(&node.index.partition(&self.cluster.api), &query).await;
        // If there was an election during the fetch, no broker has `log` any more, so the result is not checked.
        // Otherwise the result is compared with the current log, which may have grown.
        let current_log = self.log.borrow().clone();
        if current_log.epoch() != log.epoch() {
            return fetched.map(|fetched| fetched.next_offset);
        }
        let is_reported_missing = match &fetched {
            Ok(fetched) => fetched.batches.is_empty() && !fetched.undecided,
            Err(error) => matches!(error.kind, Kind::NotFound | Kind::OutOfRange),
        };
        environment.expect(!is_reported_missing || offset >= local_start || self.is_erased(offset), || {
            format!("a fetch wrongly reported that {offset} is not archived, although it is below {local_start}")
        });
        let fetched = fetched?;
        for (batch_offset, FetchedBatch { batch, is_aborted: aborted, .. }) in
            (offset.0..).map(Offset).zip(&fetched.batches)
        {
            let matches_log =
                batch_offset < current_log.end() && batch.bytes == current_log.bytes(batch_offset..batch_offset + 1);
            environment.expect(matches_log, || format!("offset {batch_offset} came from another log"));
            let has_correct_outcome =
                !matches_log || current_log.is_aborted(batch_offset) == Some(*aborted) || !committed && !aborted;
            environment.expect(has_correct_outcome, || {
                format!("the transaction at offset {batch_offset} has the wrong outcome")
            });
        }
        environment.expect(fetched.next_offset == offset + fetched.batches.len() as i64, || {
            format!("a fetch at {offset} skips")
        });
        Ok(fetched.next_offset)
    }

    /// Runs one random maintenance operation on a random partition.
    async fn run_maintenance(&self) {
        let id = one_of(&self.cluster.partitions());
        let work = async |node: &Node| match within(0..7) {
            0 | 1 => operator::move_topic(&node.index, id, one_of(&STORES)).await,
            2 => operator::rekey_topic(&node.index, id).await,
            3 => Vec::from_iter(maintenance::repair(&node.archive, id).await.err()),
            4 => maintenance::periodic::enforce_retention(&node.index, &node.reader, one_in(2)).await,
            5 if one_in(2) => maintenance::periodic::sweep(&node.index, |it| it == Some(id)).await.errors,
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

async fn repeat<F: Future>(times: usize, pause_ms: i64, step: impl Fn() -> F) {
    for _ in 0..times {
        sleep(millis(0..pause_ms)).await;
        step().await;
    }
}
