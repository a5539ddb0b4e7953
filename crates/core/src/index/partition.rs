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
    Archive, View, Visibility, WriteRefusal, lost_entries,
    replica::{Assignment, CachedByEpoch},
    stores::UNUSED_STORE_TIMEOUT,
};

/// Up to about one page, listing everything costs no more than listing the tail.
const NAMES_PER_PAGE: usize = 900;
const FULL_LISTING_INTERVAL: Duration = Duration::from_secs(24 * 3600);
/// Callers that keep asking for what is not there cannot list faster than this.
const MIN_CONFIRM_INTERVAL: Duration = Duration::from_millis(100);

const MAX_MOVES_FOLLOWED: usize = 3;

pub struct Partition {
    pub id: PartitionId,
    archive: Arc<Archive>,
    visibility: Visibility,
    state: Mutex<ListingState>,
    listing_lock: Arc<tokio::sync::Mutex<()>>,
    pub(super) by_epoch: CachedByEpoch,
    pub(super) last_assignment: Mutex<Assignment>,
}

#[derive(Default)]
struct ListingState {
    view: Arc<View>,
    /// When the last good listing of each kind began. A full one counts as a tail too.
    last_full: Option<Instant>,
    last_tail: Option<Instant>,
    /// Where the next tail begins: before every name that ends where the newest listed segment does.
    tail_after_name: String,
    /// When the last listing failed, and why.
    failure: Option<ListingFailure>,
    /// While a listing runs: what was learnt in other ways.
    added_during_listing: Option<Vec<IndexName>>,
    /// The offset below which the data was last found to hold no segment with a lost entry.
    checked_below: Option<i64>,
}

struct ListingFailure {
    at: Instant,
    error: Error,
}

#[derive(Clone, Copy, PartialEq)]
enum ListingKind {
    /// New segments, trims and leaders; but not deletions, nor a late segment that fills a gap.
    Tail,
    Full,
}

impl ListingState {
    fn view_if_listed_since(&self, kind: ListingKind, moment: Option<Instant>) -> Option<Arc<View>> {
        let listed = if kind == ListingKind::Full { self.last_full } else { self.last_tail };
        // Two things can happen at one reading of the clock, and then the listing may be the earlier.
        (listed.is_some() && listed > moment).then(|| self.view.clone())
    }

    fn add_names(&mut self, mut names: Vec<IndexName>) {
        if let Some(added_during_listing) = &mut self.added_during_listing {
            added_during_listing.extend(&names);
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
            listing_lock: Arc::default(),
            by_epoch: CachedByEpoch::default(),
            last_assignment: Mutex::default(),
        }
    }

    /// What is in memory, which may be nothing yet.
    pub fn known(&self) -> Arc<View> {
        self.state.lock().view.clone()
    }

    /// What the reader requested_at to see beyond the current records.
    pub fn visibility(&self) -> Visibility {
        self.visibility
    }

    /// When the last good listing began.
    pub fn last_listed(&self) -> Option<Instant> {
        self.state.lock().last_tail
    }

    pub fn is_complete_since(&self, moment: Instant) -> bool {
        self.state.lock().last_full > Some(moment)
    }

    /// Listed at least once.
    pub async fn view(self: &Arc<Self>) -> Result<Arc<View>> {
        self.view_listed_since(ListingKind::Tail, None).await
    }

    /// With every new segment, trim and leader from before `age` ago.
    pub async fn view_within(self: &Arc<Self>, age: Duration) -> Result<Arc<View>> {
        self.view_since(Instant::now().checked_sub(age)).await
    }

    pub async fn view_since(self: &Arc<Self>, moment: Option<Instant>) -> Result<Arc<View>> {
        self.view_listed_since(ListingKind::Tail, moment).await
    }

    /// With everything from before `moment`, and from before a day ago.
    pub async fn complete_since(self: &Arc<Self>, moment: Option<Instant>) -> Result<Arc<View>> {
        self.view_listed_since(ListingKind::Full, moment.max(Instant::now().checked_sub(FULL_LISTING_INTERVAL))).await
    }

    /// None if the segment's `.meta` is lost, or it has been deleted.
    pub(super) async fn stored_epochs(self: &Arc<Self>, mut entry: Entry) -> Result<Option<Epochs>> {
        for _ in 0..MAX_MOVES_FOLLOWED {
            if let Some(envelope) = self.archive.objects.valid_envelope(&self.id, &entry).await? {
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

    /// With everything from before `requested_at`.
    pub async fn confirmed_since(self: &Arc<Self>, requested_at: Instant) -> Result<Arc<View>> {
        let last = self.state.lock().last_full;
        if let Some(last) = last.filter(|last| *last <= requested_at) {
            tokio::time::sleep_until(last + MIN_CONFIRM_INTERVAL).await;
        }
        self.view_listed_since(ListingKind::Full, Some(requested_at)).await
    }

    /// With everything about one segment from before this call, at the cost of one short listing.
    pub async fn view_of_segment(self: &Arc<Self>, key: &SegmentKey) -> Result<Arc<View>> {
        self.view().await?;
        let names = self.list(Filter::StartingWith(&key.prefix())).await?;
        self.state.lock().add_names(names);
        Ok(self.known())
    }

    /// What a writer of `key` must know: the newest trims and leaders, and every copy and tombstone of that segment.
    pub async fn view_for_writing(self: &Arc<Self>, key: &SegmentKey) -> Result<Arc<View>> {
        let requested_at = Instant::now();
        let tail_after_name = self.state.lock().tail_after_name.clone();
        let view = self.view_listed_since(ListingKind::Tail, Some(requested_at)).await?;
        if key.prefix() > tail_after_name || self.state.lock().last_full > Some(requested_at) {
            return Ok(view);
        }
        self.view_of_segment(key).await
    }

    /// Refuses a deposed leader, and otherwise makes this one known to every sidecar. `view` must be fresh.
    pub async fn fence(self: &Arc<Self>, mut view: Arc<View>, leader_epoch: i32) -> Result<Arc<View>> {
        if view.leader_epoch() < Some(leader_epoch) {
            // A plain log start from before this leader must not cover the records that it writes.
            for trim in view.facts().trims().iter().filter(|trim| trim.epoch == i32::MAX && !view.is_deleted()) {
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
        self.archive.stores.get_checked(StoreId::DEFAULT).await?.put(&key, Bytes::new()).await?;
        for store in stores.into_iter().filter(|store| *store != StoreId::DEFAULT) {
            let put = async { self.archive.stores.get_checked(store).await?.put(&key, Bytes::new()).await };
            // Readers must learn of a deletion or an election even while a further store is down.
            match name {
                IndexName::Fact(PartitionFact::KafkaStart(_) | PartitionFact::Epoch { .. }) => {
                    let _best_effort = runtime::within(UNUSED_STORE_TIMEOUT, put).await;
                }
                _ => put.await?,
            }
        }
        self.write(name).await
    }

    /// Puts back the lost entries of the plugin's oldest segments. The newest go first, so no gap is left on failure.
    pub(super) async fn restore_lost_entries(self: &Arc<Self>) -> Result<()> {
        let lost = self.known().lost_entries.clone();
        for entry in lost.iter().rev().filter(|entry| entry.origin == Origin::Plugin) {
            if self.archive.objects.is_intact(&self.id, entry).await? {
                let offsets = entry.key.offsets();
                tracing::warn!(partition = %self.id, ?offsets, "restoring the index entry of a whole segment that had none");
                self.write(IndexName::Live(*entry)).await?;
            }
            // Its upload may have withdrawn it, or a delete removed it, since it was found.
            if !self.archive.objects.is_intact(&self.id, entry).await? {
                self.erase(entry).await?;
            }
        }
        Ok(())
    }

    /// Removes the `.live` name of a copy that is tombstoned or superseded.
    pub async fn erase(&self, copy: &Entry) -> Result<()> {
        self.archive.stores.default_store().delete(&Tree::Index.name(&self.id, &IndexName::Live(*copy))).await?;
        Arc::make_mut(&mut self.state.lock().view).remove_copy(copy);
        Ok(())
    }

    async fn write(&self, name: IndexName) -> Result<()> {
        self.archive.stores.default_store().put(&Tree::Index.name(&self.id, &name), Bytes::new()).await?;
        self.state.lock().add_names(vec![name]);
        Ok(())
    }

    async fn view_listed_since(self: &Arc<Self>, kind: ListingKind, since: Option<Instant>) -> Result<Arc<View>> {
        coldlog_store::repeat_if_throttled(|| self.list_if_stale(kind, since)).await
    }

    async fn list_if_stale(self: &Arc<Self>, kind: ListingKind, since: Option<Instant>) -> Result<Arc<View>> {
        if let Some(view) = self.state.lock().view_if_listed_since(kind, since) {
            return Ok(view);
        }
        let requested_at = Instant::now();
        let listing_guard = self.listing_lock.clone().lock_owned().await;
        {
            let state = self.state.lock();
            if let Some(view) = state.view_if_listed_since(kind, since) {
                return Ok(view);
            }
            // Otherwise each caller in the queue would wait out the same failure in listing_guard.
            if let Some(failure) = state.failure.as_ref().filter(|failure| failure.at > requested_at) {
                return Err(failure.error.clone());
            }
        }
        let partition = self.clone();
        runtime::detached(async move {
            let listed = partition.refresh(kind).await;
            let mut state = partition.state.lock();
            state.added_during_listing = None;
            state.failure = listed.clone().err().map(|error| ListingFailure { at: Instant::now(), error });
            drop(listing_guard);
            listed.map(|()| state.view.clone())
        })
        .await
    }

    async fn refresh(&self, kind: ListingKind) -> Result<()> {
        let began = Instant::now();
        let tail_after = {
            let mut state = self.state.lock();
            state.added_during_listing = Some(Vec::new());
            let recent = state.last_full.is_some_and(|full| began - full < FULL_LISTING_INTERVAL);
            (kind == ListingKind::Tail && recent && state.view.name_count() > NAMES_PER_PAGE)
                .then(|| state.tail_after_name.clone())
        };
        let mut names = match &tail_after {
            Some(last) => self.list(Filter::After(last)).await?,
            None => Vec::new(),
        };
        // After an unclean election, a new leader's first segments can sort before the tail.
        let has_new_epoch = |last: &String| {
            names
                .iter()
                .filter_map(tail_position)
                .any(|position| SegmentKey::prefix_for_epoch(position.last_epoch) > *last)
        };
        // A tail holds the partition's marker too, unless something is amiss.
        let is_tail = has_marker(&names) && !tail_after.as_ref().is_some_and(has_new_epoch);
        if !is_tail {
            names = self.list_in_full().await?;
        }
        let newest = names.iter().filter_map(tail_position).max();
        let full_view = if is_tail { None } else { Some(self.with_lost_entries(std::mem::take(&mut names)).await?) };
        let mut state = self.state.lock();
        let added_during_listing = state.added_during_listing.take().unwrap_or_default();
        if let Some(mut view) = full_view {
            if !added_during_listing.is_empty() {
                view.add(added_during_listing);
            }
            if !view.has_same_names(&state.view) {
                state.view = Arc::new(view);
            }
            state.last_full = Some(began);
        } else {
            state.add_names(names);
        }
        state.last_tail = Some(began);
        if let Some(TailPosition { last_epoch, end }) = newest {
            state.tail_after_name = SegmentKey::prefix_for_end(last_epoch, end);
        }
        Ok(())
    }

    async fn with_lost_entries(&self, names: Vec<IndexName>) -> Result<View> {
        let mut view = View::of(names);
        let first = lost_entries::unexplained_start(&view).filter(|_| !self.visibility.deleted);
        let checked_below = self.state.lock().checked_below;
        if let Some(first) = first.filter(|first| checked_below != Some(*first)) {
            view.lost_entries = lost_entries::find(&self.archive.objects, &self.id, &view, first).await?;
        }
        self.state.lock().checked_below = first.filter(|_| view.lost_entries.is_empty());
        Ok(view)
    }

    async fn list_in_full(&self) -> Result<Vec<IndexName>> {
        let names = self.list(Filter::All).await?;
        if has_marker(&names) {
            return Ok(names);
        }
        let (_, data) =
            tokio::try_join!(self.archive.stores.check_marker(), self.archive.objects.data_listings(&self.id))?;
        if names.is_empty() && data.iter().all(|listing| listing.names.is_empty()) {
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
        let names = self.archive.objects.index_names(&self.id, filter).await?;
        Ok(names.into_iter().filter_map(|name| self.visibility.apply(name)).collect())
    }
}

fn has_marker(names: &[IndexName]) -> bool {
    names.iter().any(|name| matches!(name, IndexName::Since(_)))
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct TailPosition {
    last_epoch: i32,
    end: i64,
}

fn tail_position(name: &IndexName) -> Option<TailPosition> {
    match name {
        IndexName::Live(entry) => Some(TailPosition { last_epoch: entry.key.last_epoch, end: entry.key.end }),
        _ => None,
    }
}
