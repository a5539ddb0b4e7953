//! Brokers, consumers and operators, all at work at once while the stores misbehave.

use std::{
    cell::{Cell, RefCell},
    sync::Arc,
    time::Duration,
};

use futures::TryStreamExt;
use tokio::time::{Instant, sleep};

use super::{
    Bug,
    chance::{millis, one_in, one_of, within},
    cluster::{Cluster, GRACE, STORES},
    log::Log,
};
use crate::{
    ambient,
    cache::Delivery,
    error::{Kind, Result},
    index,
    kafka::{PartitionId, Uuid, epochs::Epochs},
    node::Node,
    read::{FetchQuery, Piece},
    segment::{Origin, Reason, SegmentKey},
    store::Buffers,
    upkeep::{self, Replica, gc::Gc},
};

pub struct Actors<'a> {
    pub cluster: &'a Cluster,
    /// The API broker's log, as its present leader has it.
    pub log: RefCell<Log>,
    /// That leader was told that it may delete what comes before this.
    pub local_start: Cell<i64>,
    /// No election loses what a trim has asked for.
    trimmed: Cell<i64>,
    pub kafka_log: Log,
    kafka_next: Cell<i64>,
}

impl<'a> Actors<'a> {
    pub fn new(cluster: &'a Cluster) -> Self {
        let mut kafka_log = Log::new();
        kafka_log.grow_to(100);
        let [local_start, trimmed, kafka_next] = Default::default();
        Self { cluster, log: RefCell::new(Log::new()), local_start, trimmed, kafka_log, kafka_next }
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
                repeat(6, pause, || self.consume()),
                repeat(3, pause * 2, || self.operate()),
                repeat(3, pause * 2, || self.operate()),
            );
            sleep(GRACE + Duration::from_secs(600)).await;
        }
    }

    /// Two of these run, so one is often a deposed leader that has not heard yet.
    async fn lead(&self) {
        if one_in(4) {
            let (end, is_clean) = (self.log.borrow().end(), self.cluster.has_retention || one_in(2));
            let kept = if is_clean { end } else { within(self.trimmed.get().max(end - 10).min(end)..end + 1) };
            self.log.borrow_mut().elect(kept);
            self.local_start.set(self.local_start.get().min(kept));
        }
        self.cluster.call(async |node| self.tier(node).await.map_err(|error| self.cluster.check_error(&error))).await;
    }

    pub async fn tier(&self, node: &Node) -> Result<()> {
        let (cluster, partition) = (self.cluster, node.index.partition(&self.cluster.api));
        let end = self.log.borrow().end() + within(1..6);
        self.log.borrow_mut().grow_to(end);
        let (log, local_start) = (self.log.borrow().clone(), self.local_start.get());
        let replica = Replica { history: &self.history_of(&log), local_start, leader_epoch: Some(log.epoch()) };
        let progress = upkeep::progress(&node.archive, &node.reader, &partition, replica).await?;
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
            self.trimmed.set(self.trimmed.get().max(log_start));
            upkeep::trim(&node.archive, &partition, log.epoch(), log_start).await?;
            cluster.world.tell(&cluster.api, |told| told.log_start = told.log_start.max(log_start));
        }
        Ok(())
    }

    fn history_of(&self, log: &Log) -> Epochs {
        if self.cluster.world.bug == Some(Bug::BrokerSendsNoHistory) { Epochs::default() } else { log.history() }
    }

    /// As Kafka does: a new id for each try, and a delete after a failure that it is told is certain.
    async fn copy_or_delete(&self) {
        let (cluster, id) = (self.cluster, &self.cluster.kafka);
        let mut doomed = self.kafkas_segments().first().copied().filter(|_| one_in(3));
        if doomed.is_none() {
            let (start, random) = (self.kafka_next.get(), u128::from(ambient::random()));
            let key = SegmentKey { start, end: start + within(1..8), last_epoch: 0, id: Uuid(random.to_be_bytes()) };
            match cluster.call(async |node| cluster.upload(node, Origin::Plugin, &self.kafka_log, key).await).await {
                Some(Ok(_)) => self.kafka_next.set(key.end),
                Some(Err(failure)) if failure.certainly_not_indexed || one_in(2) => doomed = Some(key),
                _ => {}
            }
        }
        let Some(key) = doomed else { return };
        cluster.world.tell(id, |told| told.stored.remove(&key));
        let delete = async |node: &Node| {
            upkeep::delete_segment(&node.archive, &node.index.partition(id), &key, Reason::Kafka).await
        };
        match cluster.call(delete).await {
            Some(Ok(())) => cluster.world.tell(id, |told| told.deleted.insert(key)),
            Some(Err(error)) => cluster.check_error(&error),
            None => {}
        }
    }

    pub fn kafkas_segments(&self) -> Vec<SegmentKey> {
        self.cluster.world.state.lock().told[&self.cluster.kafka].stored.iter().copied().collect()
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

    /// A new leader's metadata manager has to know every copy and every delete that was acknowledged before.
    async fn take_over(&self, node: &Node, stored: Vec<SegmentKey>) -> Result<()> {
        let (id, world) = (&self.cluster.kafka, &self.cluster.world);
        let deleted = world.state.lock().told[id].deleted.clone();
        let replica = index::Replica::new(node.index.partition(id), Some(Instant::now()), ambient::random());
        let table = replica.current(&node.hints).await?;
        let listed: Vec<SegmentKey> = table.list(0..table.len(), Some(0)).map(|found| found.entry.key).collect();
        let is_found =
            |key: &SegmentKey| listed.contains(key) && table.find(0, key.start).is_ok_and(|one| one.is_some());
        let missed = stored.iter().find(|key| self.kafkas_segments().contains(key) && !is_found(key));
        let wrong = missed.or(listed.iter().find(|key| deleted.contains(key)));
        world.expect(wrong.is_none(), || format!("a lookup wrongly said what became of {wrong:?}"));
        Ok(())
    }

    pub async fn read_for_kafka(&self, node: &Node, key: &SegmentKey) -> Result<()> {
        let read = async {
            let log = node.reader.open(&node.index.partition(&self.cluster.kafka), key).await?;
            let bytes = |piece| match piece {
                Piece::Bytes(bytes) => bytes,
                Piece::Files(_) => unreachable!(),
            };
            log.stream(0..u64::MAX, Delivery::Bytes)?.map_ok(bytes).try_collect::<Vec<_>>().await
        };
        let (read, world) = (read.await, &self.cluster.world);
        let is_denied = read.as_ref().is_err_and(|error| error.kind == Kind::NotFound);
        world.expect(!is_denied || !self.kafkas_segments().contains(key), || {
            format!("a read wrongly said that {key:?} is not found")
        });
        let bytes = read?.concat();
        world.expect(bytes == self.kafka_log.bytes(key.offsets()), || format!("{key:?} has wrong bytes"));
        Ok(())
    }

    /// Gives the next offset.
    pub async fn fetch(&self, node: &Node, offset: i64) -> Result<i64> {
        let (log, local_start, world) = (self.log.borrow().clone(), self.local_start.get(), &self.cluster.world);
        let (history, committed) = (self.history_of(&log), one_in(2));
        let query = FetchQuery { offset, max_bytes: one_of(&[1, 400, 1 << 20]), committed, history: &history };
        let fetched = node.reader.fetch(&node.index.partition(&self.cluster.api), &query).await;
        // After an election the log that this reader had is nobody's, and its end may have grown.
        let now = self.log.borrow().clone();
        if now.epoch() != log.epoch() {
            return fetched.map(|fetched| fetched.next_offset);
        }
        let log_start = world.state.lock().told[&self.cluster.api].log_start;
        let is_denied = match &fetched {
            Ok(fetched) => fetched.batches.is_empty() && !fetched.undecided,
            Err(error) => matches!(error.kind, Kind::NotFound | Kind::OutOfRange),
        };
        world.expect(!is_denied || !(log_start..local_start).contains(&offset), || {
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
        let id = one_of(&[&self.cluster.api, &self.cluster.kafka]);
        let work = async |node: &Node| match within(0..7) {
            0 | 1 => move_all(node, id, one_of(&STORES)).await,
            2 => rekey_all(node, id).await,
            3 => upkeep::repair(&node.archive, id).await.map(drop),
            4 => upkeep::rounds::round(&node.index, &node.reader, one_in(2)).await.pop().map_or(Ok(()), Err),
            _ => {
                let is_hasty = self.cluster.world.bug == Some(Bug::GcWithNoGrace);
                collect(node, id, if is_hasty { Duration::ZERO } else { GRACE }).await.map(drop)
            }
        };
        if let Some(Err(error)) = self.cluster.call(work).await {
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

pub async fn move_all(node: &Node, id: &PartitionId, to: &str) -> Result<()> {
    let (partition, target) = (node.index.partition(id), node.archive.setup().site(to)?.clone());
    let buffers = Arc::new(Buffers::default()).share();
    for entry in partition.confirmed_view().await?.live() {
        upkeep::move_segment(&node.archive, &partition, &entry.key, &target, &buffers, &|_| {}).await?;
    }
    Ok(())
}

pub async fn rekey_all(node: &Node, id: &PartitionId) -> Result<()> {
    let partition = node.index.partition(id);
    for entry in partition.confirmed_view().await?.live() {
        upkeep::rekey_segment(&node.archive, &partition, &entry.key, "new").await?;
    }
    Ok(())
}

/// Gives how much it found, to remove or to repair.
pub async fn collect(node: &Node, id: &PartitionId, grace: Duration) -> Result<usize> {
    let gc = Gc { index: &node.index, grace };
    let survey = gc.survey(id).await?;
    for garbage in &survey.garbage {
        gc.remove(garbage).await?;
    }
    Ok(survey.garbage.len() + survey.unindexed.len())
}
