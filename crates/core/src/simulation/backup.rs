//! A topic that several backup processes follow and fold at once, while Kafka tiers it and its leaders change.

use std::{
    cell::{Cell, RefCell},
    sync::Arc,
};

use coldlog_common::{
    error::{Kind, Result, bail},
    runtime,
};
use coldlog_format::{
    kafka::{ClusterId, LeaderEpoch, Offset, Uuid, epochs::Epochs},
    segment::{Batches, LogVersion, Origin, SegmentKey, layout},
};
use tokio::time::sleep;

use super::{
    cluster::{self, Cluster, GRACE, OWNER},
    log::Log,
    random::{millis, offset_within, one_in, one_of, within},
};
use crate::{
    backup::{Folder, Position, apply_retention, delete_orphaned_data, write_bundle},
    index::{Index, Partition},
    node::Node,
    policy::RetentionLimits,
    read::FetchQuery,
};

pub struct BackedUpTopic<'a> {
    cluster: &'a Cluster,
    /// The log as its current leader has it.
    log: RefCell<Log>,
    /// The offset before which a backup has stored every record of that log.
    stored_until: Cell<Offset>,
    tiered_until: Cell<Offset>,
}

impl<'a> BackedUpTopic<'a> {
    pub fn new(cluster: &'a Cluster) -> Self {
        Self {
            cluster,
            log: RefCell::new(Log::new()),
            stored_until: Cell::new(Offset::ZERO),
            // Kafka may have deleted records before it tiers the first ones.
            tiered_until: Cell::new(one_of(&[0, 0, 4].map(Offset))),
        }
    }

    fn with_bundles(&self, node: &Node) -> Arc<Partition> {
        Index::with_bundles(node.archive.clone()).partition(&self.cluster.backed_up)
    }

    /// Appends records, sometimes after an election that replaces earlier ones.
    fn produce(&self) {
        let mut log = self.log.borrow_mut();
        if one_in(4) {
            let end = log.end();
            let kept = if one_in(2) { end } else { offset_within((end - 8).max(Offset::ZERO)..end + 1) };
            log.elect(kept);
            self.stored_until.set(self.stored_until.get().min(kept));
            self.tiered_until.set(self.tiered_until.get().min(kept));
        }
        let end = log.end() + within(1..6);
        log.grow_to(end);
    }

    /// Resumes from what the archive has, and writes a few bundles.
    pub async fn follow(&self) -> Option<()> {
        let follow = async |node: &Node| {
            let partition = self.with_bundles(node);
            let resumed = Position::resume(&node.reader, &partition, true).await?;
            let mut position = resumed.map_or(Position::at(Offset::ZERO, LogVersion::FIRST), |(position, _)| position);
            partition.ensure_marker().await?;
            for _ in 0..within(1..4) {
                self.produce();
                self.store_new_batches(node, &mut position).await?;
                sleep(millis(0..2500)).await;
            }
            Ok(())
        };
        self.cluster.checked(self.cluster.call(follow).await)
    }

    async fn store_new_batches(&self, node: &Node, position: &mut Position) -> Result<()> {
        let log = self.log.borrow().clone();
        while let Some((epoch, end)) = position.last_epoch().and_then(|epoch| log.divergence(epoch, position.next)) {
            position.rewind(epoch, end);
        }
        let start = position.next;
        let chunks = position.accept(log.bytes(start..log.end()).into())?.chunks;
        let Position { next, history, version } = position.clone();
        let partition = self.cluster.backed_up.clone();
        let store = node.archive.setup.policy(&partition.topic).store;
        let batches = Batches { partition, version, offsets: start..next, history, chunks };
        write_bundle(node, &ClusterId::new(OWNER)?, "backup", &store, vec![batches]).await?;
        self.stored_until.set(self.stored_until.get().max(self.log.borrow().shared_until(&log)));
        Ok(())
    }

    /// Uploads the next segment as Kafka's plugin does.
    pub async fn tier(&self) {
        let log = self.log.borrow().clone();
        let start = self.tiered_until.get().min(log.end());
        let end = offset_within(start..log.end() + 1);
        let Some(last_epoch) = log.history().epoch_at(end - 1).filter(|_| end > start) else { return };
        let key = SegmentKey { start, end, last_epoch, id: Uuid(u128::from(runtime::random()).to_be_bytes()) };
        let id = &self.cluster.backed_up;
        let upload = async |node: &Node| {
            cluster::upload(node, id, Some(OWNER), Origin::Plugin, &log, key).await.map_err(|failure| failure.error)
        };
        if self.cluster.checked(self.cluster.call(upload).await).is_some() {
            self.tiered_until.set(end.min(self.log.borrow().shared_until(&log)));
        }
    }

    /// Folds every bundle, and deletes the copies that Kafka has tiered. Returns `None` if something failed.
    pub async fn fold(&self) -> Option<()> {
        let fold = async |node: &Node| {
            let bundles: Vec<_> = node.archive.objects.bundles.list().await?.bundles.values().cloned().collect();
            let folder = Folder {
                node,
                cluster: &ClusterId::new(OWNER)?,
                spool_dir: &std::env::temp_dir(),
                relies_on_tiering: &|_| true,
            };
            let errors = folder.fold(&bundles).await;
            errors.iter().for_each(|error| self.cluster.check_error(error));
            let partition = node.index.partition(&self.cluster.backed_up);
            apply_retention(node, &partition, partition.confirmed_view().await?, RetentionLimits::default()).await?;
            delete_orphaned_data(&node.archive).await?;
            errors.into_iter().next().map_or(Ok(()), Err)
        };
        self.cluster.checked(self.cluster.call(fold).await)
    }

    /// Checks that a reader gets every record that a backup has stored, wherever a fold moves it meanwhile.
    pub async fn read(&self) -> Option<()> {
        let log = self.log.borrow().clone();
        let end = self.stored_until.get();
        let is_epoch_archived = log.history().epoch_at(end - 1) == Some(log.epoch());
        let history = if is_epoch_archived { Epochs::default() } else { log.history() };
        let environment = &self.cluster.environment;
        let read = async |node: &Node| {
            let partition = self.with_bundles(node);
            partition.confirmed_view().await?;
            for offset in (0..end.0).map(Offset) {
                let query = FetchQuery { offset, max_bytes: 1, committed: false, history: &history };
                let found = match node.reader.fetch(&partition, &query).await {
                    Err(error) if matches!(error.kind, Kind::NotFound | Kind::OutOfRange) => None,
                    fetched => fetched?.batches.first().map(|first| first.batch.bytes.to_vec()),
                };
                let epoch = log.history().epoch_at(offset).unwrap_or(LeaderEpoch::ZERO);
                let is_expired = environment.state.lock().expected[&partition.id].is_erased(offset, epoch);
                let is_replaced = self.log.borrow().epoch() != log.epoch();
                environment.expect(found == Some(log.bytes(offset..offset + 1)) || is_expired || is_replaced, || {
                    format!("the backup lost offset {offset} of {end}, or serves another log's record for it")
                });
            }
            Ok(())
        };
        self.cluster.checked(self.cluster.call(read).await)
    }

    /// Checks that without faults the backup catches up, and that a fold leaves no bundle behind.
    pub async fn recover(&self) -> Result<()> {
        let has_followed = self.follow().await.is_some() && self.stored_until.get() == self.log.borrow().end();
        sleep(GRACE).await;
        if !has_followed || self.fold().await.is_none() || self.read().await.is_none() {
            bail!(Unavailable, "the backup makes no progress");
        }
        let state = self.cluster.environment.state.lock();
        let keys = state.stores.iter().flat_map(|objects| objects.keys());
        let left: Vec<_> = keys.filter(|key| key.starts_with("backup/") && *key != layout::BACKUP_MARKER).collect();
        if !left.is_empty() {
            bail!(Unavailable, "a fold left {left:?}");
        }
        Ok(())
    }
}
