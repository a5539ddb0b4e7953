//! One partition's index: when it is listed, and what is written to it.
//!
//! Listings run one at a time, and each serves every caller that arrived before it began. A caller that goes away
//! does not cancel one. What this process writes shows in the view at once, and survives a listing that missed it.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use bytes::Bytes;
use coldlog_common::{
    error::{Error, Kind, Result, bail},
    runtime,
};
use coldlog_format::{
    kafka::{PartitionId, epochs::Epochs},
    segment::{Entry, IndexName, LogStart, Origin, PartitionFact, SegmentKey, StoreId, layout::Tree},
};
use coldlog_store::Filter;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    Archive, View, Visibility, WriteRefusal,
    objects::WAIT_FOR_OTHER_STORES,
    replica::{LastAssigned, LastBuilt},
};

/// Up to about one page, listing everything costs no more than listing the tail.
const ONE_PAGE: usize = 900;
const FULL_LISTING_EVERY: Duration = Duration::from_secs(24 * 3600);
/// Callers that keep asking for what is not there cannot list faster than this.
const CONFIRM_AT_MOST_EVERY: Duration = Duration::from_millis(100);

const MOVES_FOLLOWED: usize = 3;

pub struct Partition {
    pub id: PartitionId,
    archive: Arc<Archive>,
    visibility: Visibility,
    state: Mutex<State>,
    listing: Arc<tokio::sync::Mutex<()>>,
    pub(super) by_epoch: LastBuilt,
    pub(super) assigned: LastAssigned,
}

#[derive(Default)]
struct State {
    view: Arc<View>,
    /// When the last good listing of each kind began. A full one counts as a tail too.
    full: Option<Instant>,
    tail: Option<Instant>,
    /// Where the next tail begins: before every name that ends where the newest listed segment does.
    listed_through: String,
    /// When the last listing failed, and why.
    failure: Option<(Instant, Error)>,
    /// While a listing runs: what was learnt in other ways.
    meanwhile: Option<Vec<IndexName>>,
    /// The offset below which the data was last found to hold no segment with a lost entry.
    checked_below: Option<i64>,
}

#[derive(Clone, Copy, PartialEq)]
enum Extent {
    /// New segments, trims and leaders; but not deletions, nor a late segment that fills a gap.
    Tail,
    Full,
}

impl State {
    fn listed_since(&self, extent: Extent, moment: Option<Instant>) -> Option<Arc<View>> {
        let listed = if extent == Extent::Full { self.full } else { self.tail };
        // Two things can happen at one reading of the clock, and then the listing may be the earlier.
        (listed.is_some() && listed > moment).then(|| self.view.clone())
    }

    fn learn(&mut self, mut names: Vec<IndexName>) {
        if let Some(meanwhile) = &mut self.meanwhile {
            meanwhile.extend(&names);
        }
        names.retain(|name| !self.view.knows(name));
        if !names.is_empty() {
            Arc::make_mut(&mut self.view).add(names);
        }
    }
}

impl Partition {
    pub(super) fn new(id: PartitionId, archive: Arc<Archive>, visibility: Visibility) -> Self {
        Self {
            id,
            archive,
            visibility,
            state: Mutex::default(),
            listing: Arc::default(),
            by_epoch: LastBuilt::default(),
            assigned: LastAssigned::default(),
        }
    }

    /// What is in memory, which may be nothing yet.
    pub fn known(&self) -> Arc<View> {
        self.state.lock().view.clone()
    }

    /// What the reader asked to see beyond the current records.
    pub fn visibility(&self) -> Visibility {
        self.visibility
    }

    /// When the last good listing began.
    pub fn last_listed(&self) -> Option<Instant> {
        self.state.lock().tail
    }

    pub fn is_complete_since(&self, moment: Instant) -> bool {
        self.state.lock().full > Some(moment)
    }

    /// Listed at least once.
    pub async fn view(self: &Arc<Self>) -> Result<Arc<View>> {
        self.listed(Extent::Tail, None).await
    }

    /// With every new segment, trim and leader from before `age` ago.
    pub async fn view_within(self: &Arc<Self>, age: Duration) -> Result<Arc<View>> {
        self.view_since(Instant::now().checked_sub(age)).await
    }

    pub async fn view_since(self: &Arc<Self>, moment: Option<Instant>) -> Result<Arc<View>> {
        self.listed(Extent::Tail, moment).await
    }

    /// With everything from before `moment`, and from before a day ago.
    pub async fn complete_since(self: &Arc<Self>, moment: Option<Instant>) -> Result<Arc<View>> {
        self.listed(Extent::Full, moment.max(Instant::now().checked_sub(FULL_LISTING_EVERY))).await
    }

    /// None if the segment's `.meta` is lost, or it has been deleted.
    pub(super) async fn stored_epochs(self: &Arc<Self>, mut entry: Entry) -> Result<Option<Epochs>> {
        for _ in 0..MOVES_FOLLOWED {
            if let Some(envelope) = self.archive.sound_envelope(&self.id, &entry).await? {
                return Ok(Some(envelope.epochs));
            }
            match self.view_of_segment(&entry.key).await?.get(&entry.key) {
                Some(moved) if *moved != entry => entry = *moved,
                _ => return Ok(None),
            }
        }
        bail!(Unavailable, "segment {} of {} keeps being moved", entry.key.id, self.id)
    }

    /// With everything from before this call: the only ground for saying "not found".
    pub async fn confirmed_view(self: &Arc<Self>) -> Result<Arc<View>> {
        self.confirmed_since(Instant::now()).await
    }

    /// With everything from before `asked`.
    pub async fn confirmed_since(self: &Arc<Self>, asked: Instant) -> Result<Arc<View>> {
        let last = self.state.lock().full;
        if let Some(last) = last.filter(|last| *last <= asked) {
            tokio::time::sleep_until(last + CONFIRM_AT_MOST_EVERY).await;
        }
        self.listed(Extent::Full, Some(asked)).await
    }

    /// With everything about one segment from before this call, at the cost of one short listing.
    pub async fn view_of_segment(self: &Arc<Self>, key: &SegmentKey) -> Result<Arc<View>> {
        self.view().await?;
        let names = self.list(Filter::StartingWith(&key.prefix())).await?;
        self.state.lock().learn(names);
        Ok(self.known())
    }

    /// What a writer of `key` must know: the newest trims and leaders, and every copy and tombstone of that segment.
    pub async fn view_for_writing(self: &Arc<Self>, key: &SegmentKey) -> Result<Arc<View>> {
        let (asked, listed_through) = (Instant::now(), self.state.lock().listed_through.clone());
        let view = self.listed(Extent::Tail, Some(asked)).await?;
        if key.prefix() > listed_through || self.state.lock().full > Some(asked) {
            return Ok(view);
        }
        self.view_of_segment(key).await
    }

    /// Refuses a deposed leader, and otherwise makes this one known to every sidecar. `view` must be fresh.
    pub async fn fence(self: &Arc<Self>, mut view: Arc<View>, leader_epoch: i32) -> Result<Arc<View>> {
        if view.leader_epoch() < Some(leader_epoch) {
            // A plain log start from before this leader must not cover the records that it writes.
            for trim in view.facts().trims().iter().filter(|it| it.epoch == i32::MAX && !view.is_deleted()) {
                let epoch = view.highest_epoch().max(leader_epoch - 1);
                self.record_fact(PartitionFact::Trim(LogStart { epoch, ..*trim })).await?;
            }
            self.record(IndexName::Leader(leader_epoch)).await?;
            view = self.confirmed_view().await?;
        }
        match view.leader_epoch() {
            Some(newest) if newest > leader_epoch => {
                let message =
                    format!("leader_epoch {leader_epoch} of {} is fenced: epoch {newest} has taken over", self.id);
                Err(Error::new(Kind::Refused, message).with_source(WriteRefusal::Fenced))
            }
            _ => Ok(view),
        }
    }

    pub fn check_not_deleted(&self, view: &View) -> Result<()> {
        if view.is_deleted() {
            let message = format!("{} with topic id {} was deleted", self.id, self.id.topic_id);
            return Err(Error::new(Kind::Refused, message).with_source(WriteRefusal::Deleted));
        }
        Ok(())
    }

    /// Writes the partition's marker, which must come before anything else of it.
    pub async fn begin(self: &Arc<Self>) -> Result<()> {
        if self.view().await?.since_ms().is_none() {
            // An earlier "empty" may be old, and a marker would now vouch for whatever was lost since.
            if self.view_within(Duration::from_secs(1)).await?.since_ms().is_none() {
                self.write(IndexName::Since(runtime::now_ms())).await?;
            }
        }
        Ok(())
    }

    pub async fn record(self: &Arc<Self>, name: IndexName) -> Result<()> {
        self.begin().await?;
        self.write(name).await
    }

    /// Writes a fact unless the last listing has it.
    pub async fn record_fact(self: &Arc<Self>, fact: PartitionFact) -> Result<()> {
        self.record_beside_data(IndexName::Fact(fact)).await
    }

    /// Writes a name beside the data and then in the index, so that an index that is rebuilt from the data has it.
    pub async fn record_beside_data(self: &Arc<Self>, name: IndexName) -> Result<()> {
        let view = self.view().await?;
        if view.knows(&name) {
            return Ok(());
        }
        let stores: BTreeSet<StoreId> = view.copies().iter().map(|copy| copy.store).collect();
        drop(view);
        self.begin().await?;
        let key = Tree::Data.name(&self.id, &name);
        self.archive.checked_store(StoreId::DEFAULT).await?.put(&key, Bytes::new()).await?;
        for store in stores.into_iter().filter(|store| *store != StoreId::DEFAULT) {
            let put = async { self.archive.checked_store(store).await?.put(&key, Bytes::new()).await };
            // Readers must learn of a deletion or an election even while a further store is down.
            match name {
                IndexName::Fact(PartitionFact::KafkaStart(_) | PartitionFact::Epoch { .. }) => {
                    let _the_default_store_has_it = runtime::within(WAIT_FOR_OTHER_STORES, put).await;
                }
                _ => put.await?,
            }
        }
        self.write(name).await
    }

    /// Puts back the lost entries of the plugin's oldest segments. The newest go first, so no gap is left on failure.
    pub(super) async fn restore_lost_entries(self: &Arc<Self>) -> Result<()> {
        let lost = self.known().lost.clone();
        for entry in lost.iter().rev().filter(|entry| entry.origin == Origin::Plugin) {
            if self.archive.is_intact(&self.id, entry).await? {
                let offsets = entry.key.offsets();
                tracing::warn!(partition = %self.id, ?offsets, "restoring the index entry of a whole segment that had none");
                self.write(IndexName::Live(*entry)).await?;
            }
            // Its upload may have withdrawn it, or a delete removed it, since it was found.
            if !self.archive.is_intact(&self.id, entry).await? {
                self.erase(entry).await?;
            }
        }
        Ok(())
    }

    /// Removes the `.live` name of a copy that is tombstoned or superseded.
    pub async fn erase(&self, copy: &Entry) -> Result<()> {
        self.archive.default_store().delete(&Tree::Index.name(&self.id, &IndexName::Live(*copy))).await?;
        Arc::make_mut(&mut self.state.lock().view).forget(copy);
        Ok(())
    }

    async fn write(&self, name: IndexName) -> Result<()> {
        self.archive.default_store().put(&Tree::Index.name(&self.id, &name), Bytes::new()).await?;
        self.state.lock().learn(vec![name]);
        Ok(())
    }

    async fn listed(self: &Arc<Self>, extent: Extent, since: Option<Instant>) -> Result<Arc<View>> {
        coldlog_store::repeat_if_throttled(|| self.listed_once(extent, since)).await
    }

    async fn listed_once(self: &Arc<Self>, extent: Extent, since: Option<Instant>) -> Result<Arc<View>> {
        if let Some(view) = self.state.lock().listed_since(extent, since) {
            return Ok(view);
        }
        let asked = Instant::now();
        let turn = self.listing.clone().lock_owned().await;
        {
            let state = self.state.lock();
            if let Some(view) = state.listed_since(extent, since) {
                return Ok(view);
            }
            // Otherwise each caller in the queue would wait out the same failure in turn.
            if let Some((_, error)) = state.failure.as_ref().filter(|(failed, _)| *failed > asked) {
                return Err(error.clone());
            }
        }
        let partition = self.clone();
        runtime::detached(async move {
            let listed = partition.refresh(extent).await;
            let mut state = partition.state.lock();
            (state.meanwhile, state.failure) = (None, listed.clone().err().map(|error| (Instant::now(), error)));
            drop(turn);
            listed.map(|()| state.view.clone())
        })
        .await
    }

    async fn refresh(&self, extent: Extent) -> Result<()> {
        let began = Instant::now();
        let tail_after = {
            let mut state = self.state.lock();
            state.meanwhile = Some(Vec::new());
            let recent = state.full.is_some_and(|full| began - full < FULL_LISTING_EVERY);
            (extent == Extent::Tail && recent && state.view.names() > ONE_PAGE).then(|| state.listed_through.clone())
        };
        let mut names = match &tail_after {
            Some(last) => self.list(Filter::After(last)).await?,
            None => Vec::new(),
        };
        // After an unclean election, a new leader's first segments can sort before the tail.
        let has_new_epoch = |last: &String| {
            names.iter().filter_map(tail_position).any(|(epoch, _)| SegmentKey::prefix_for_epoch(epoch) > *last)
        };
        // A tail holds the partition's marker too, unless something is amiss.
        let is_tail = has_marker(&names) && !tail_after.as_ref().is_some_and(has_new_epoch);
        if !is_tail {
            names = self.list_in_full().await?;
        }
        let newest = names.iter().filter_map(tail_position).max();
        let full_view = if is_tail { None } else { Some(self.with_lost_entries(std::mem::take(&mut names)).await?) };
        let mut state = self.state.lock();
        let meanwhile = state.meanwhile.take().unwrap_or_default();
        if let Some(mut view) = full_view {
            if !meanwhile.is_empty() {
                view.add(meanwhile);
            }
            if !view.same_names(&state.view) {
                state.view = Arc::new(view);
            }
            state.full = Some(began);
        } else {
            state.learn(names);
        }
        state.tail = Some(began);
        if let Some((last_epoch, end)) = newest {
            state.listed_through = SegmentKey::prefix_for_end(last_epoch, end);
        }
        Ok(())
    }

    async fn with_lost_entries(&self, names: Vec<IndexName>) -> Result<View> {
        let mut view = View::of(names);
        let first = view.unexplained_start().filter(|_| !self.visibility.deleted);
        let checked_below = self.state.lock().checked_below;
        if let Some(first) = first.filter(|first| checked_below != Some(*first)) {
            view.lost = self.archive.lost_entries(&self.id, &view, first).await?;
        }
        self.state.lock().checked_below = first.filter(|_| view.lost.is_empty());
        Ok(view)
    }

    async fn list_in_full(&self) -> Result<Vec<IndexName>> {
        let names = self.list(Filter::All).await?;
        if has_marker(&names) {
            return Ok(names);
        }
        let (_, data) = tokio::try_join!(self.archive.check(), self.archive.data_listings(&self.id))?;
        if names.is_empty() && data.iter().all(|(_, names)| names.is_empty()) {
            return Ok(names);
        }
        // Another process may have begun the partition between the listings.
        let names = self.list(Filter::All).await?;
        if !has_marker(&names) {
            bail!(
                Refused,
                "{} is not ready: it has data, but its index is lost; run `coldlog verify --repair`",
                self.id
            );
        }
        Ok(names)
    }

    async fn list(&self, filter: Filter<'_>) -> Result<Vec<IndexName>> {
        let names = self.archive.index_names(&self.id, filter).await?;
        Ok(names.into_iter().filter_map(|name| self.visibility.apply(name)).collect())
    }
}

fn has_marker(names: &[IndexName]) -> bool {
    names.iter().any(|name| matches!(name, IndexName::Since(_)))
}

fn tail_position(name: &IndexName) -> Option<(i32, i64)> {
    match name {
        IndexName::Live(entry) => Some((entry.key.last_epoch, entry.key.end)),
        _ => None,
    }
}
