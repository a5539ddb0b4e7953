//! Lists one partition's index, caches the result, and writes new names to it.
//!
//! # Contract
//!
//! - Listings run one at a time. Each one serves every caller that arrived before it began, and it runs to its end even
//!   if those callers are cancelled.
//! - A name that this process writes appears in the view at once, and stays there even if a concurrent listing missed
//!   it.
//! - A tail listing reads only the end of the index, so it finds only new names. Only a full listing that began after a
//!   request can prove that something is absent.
//! - The `since-` marker is written before any other object of the partition. Objects without the marker mean that the
//!   index is lost, so the partition is refused instead of being shown as empty.
//! - A fact is written beside the data (under the partition's data prefix) before it is written to the index, so that
//!   an index that is rebuilt from the data contains it.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use bytes::Bytes;
use coldlog_common::{
    error::{Error, Kind, Result, bail},
    runtime,
};
use coldlog_format::{
    kafka::{LeaderEpoch, Offset, PartitionId, epochs::Epochs},
    segment::{BundleId, Entry, IndexName, LogStart, Origin, PartitionFact, SegmentKey, StoreId, layout::Tree},
};
use coldlog_store::Filter;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    Archive, AttachedHistory, BundleListing, IndexView, Visibility, WriteRefusal, lost_entries,
    replica::{Assignment, CachedByEpoch},
    stores::UNUSED_STORE_TIMEOUT,
};

/// The approximate size of one page of a listing. Up to this size, a full listing costs no more than a tail listing.
const NAMES_PER_PAGE: usize = 900;
/// The age at which a full listing is too old to be reused, or to be extended by a tail listing.
const FULL_LISTING_INTERVAL: Duration = Duration::from_secs(24 * 3600);
/// The minimum time between full listings for callers that keep requesting something that does not exist.
const MIN_CONFIRM_INTERVAL: Duration = Duration::from_millis(100);

/// The age at which a listing of the bundles is no longer shared between partitions.
const MAX_BUNDLES_AGE: Duration = Duration::from_secs(2);

/// The most copies of a segment whose `.meta` is tried, if the segment keeps being moved during the read.
const MAX_MOVES_FOLLOWED: usize = 3;

/// The index of one partition, with its cached view.
pub struct Partition {
    /// The partition's topic, topic id and number.
    pub id: PartitionId,
    /// The archive that has the partition.
    pub archive: Arc<Archive>,
    pub(super) attached: tokio::sync::OnceCell<AttachedHistory>,
    visibility: Visibility,
    state: Mutex<ListingState>,
    /// The lock that a running listing holds.
    listing_lock: Arc<tokio::sync::Mutex<()>>,
    pub(super) by_epoch: CachedByEpoch,
    pub(super) last_assignment: Mutex<Assignment>,
}

/// A partition's cached view, and the record of the listings that produced it.
#[derive(Default)]
struct ListingState {
    view: Arc<IndexView>,
    /// The time at which the last successful full listing began.
    last_full: Option<Instant>,
    /// The time at which the last successful listing of either kind began.
    last_tail: Option<Instant>,
    /// The name after which the next tail listing starts. It sorts before every segment that ends where the newest
    /// listed segment does.
    tail_after_name: String,
    /// The failure of the last listing, if it failed.
    failure: Option<ListingFailure>,
    /// The names that were added to the view while the current listing ran. It is `None` between listings.
    added_during_listing: Option<Vec<IndexName>>,
    /// The first offset of the index at the last search for lost entries, if that search found none. The search is not
    /// repeated until the first offset changes.
    checked_below: Option<Offset>,
    /// The time of the listing of the bundles whose segments were last added to the view.
    bundles_listed: Option<Instant>,
}

struct ListingFailure {
    at: Instant,
    error: Error,
}

#[derive(Clone, Copy, PartialEq)]
enum ListingKind {
    /// A listing of the newest names. It finds new segments, trims and leaders, but neither deletions nor a late
    /// segment that fills a gap.
    Tail,
    /// A listing of all names.
    Full,
}

impl ListingState {
    /// Returns the view if a listing of this kind began after `moment`.
    fn view_if_listed_since(&self, kind: ListingKind, moment: Option<Instant>) -> Option<Arc<IndexView>> {
        let listed = if kind == ListingKind::Full { self.last_full } else { self.last_tail };
        // The comparison is strict because a listing with the same clock reading may have begun earlier.
        (listed.is_some() && listed > moment).then(|| self.view.clone())
    }

    fn add_names(&mut self, mut names: Vec<IndexName>) {
        if let Some(added_during_listing) = &mut self.added_during_listing {
            added_during_listing.extend(&names);
        }
        names.retain(|name| !self.view.contains(name));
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
            attached: Default::default(),
            visibility,
            state: Mutex::default(),
            listing_lock: Arc::default(),
            by_epoch: CachedByEpoch::default(),
            last_assignment: Mutex::default(),
        }
    }

    /// Returns the cached view without listing. It is empty if the partition has not been listed yet.
    pub fn cached_view(&self) -> Arc<IndexView> {
        self.state.lock().view.clone()
    }

    /// Returns the visibility that the partition's views are built with.
    pub fn visibility(&self) -> Visibility {
        self.visibility
    }

    /// Returns the time at which the last successful listing began.
    pub fn last_listed(&self) -> Option<Instant> {
        self.state.lock().last_tail
    }

    /// Returns true if a successful full listing began after `moment`.
    pub fn is_fully_listed_since(&self, moment: Instant) -> bool {
        self.state.lock().last_full > Some(moment)
    }

    /// Returns the cached view, and lists the partition first if it has never been listed.
    pub async fn view(self: &Arc<Self>) -> Result<Arc<IndexView>> {
        self.view_listed_since(ListingKind::Tail, None).await
    }

    /// Returns a view that contains every new segment, trim and leader that was written more than `age` ago.
    pub async fn view_within(self: &Arc<Self>, age: Duration) -> Result<Arc<IndexView>> {
        self.view_since(Instant::now().checked_sub(age)).await
    }

    /// Returns a view that contains every new segment, trim and leader that was written before `moment`.
    pub async fn view_since(self: &Arc<Self>, moment: Option<Instant>) -> Result<Arc<IndexView>> {
        self.view_listed_since(ListingKind::Tail, moment).await
    }

    /// Returns a view from a full listing that began after `moment` and is less than a day old.
    pub async fn full_view_since(self: &Arc<Self>, moment: Option<Instant>) -> Result<Arc<IndexView>> {
        self.view_listed_since(ListingKind::Full, moment.max(Instant::now().checked_sub(FULL_LISTING_INTERVAL))).await
    }

    /// Reads a segment's leader epochs from its `.meta`. Returns `None` if the `.meta` is lost or the segment is
    /// deleted.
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
        bail!(
            Unavailable,
            "segment {} of {} was moved repeatedly while it was being read; try again",
            entry.key.id,
            self.id
        )
    }

    /// Returns a view from a full listing that began after this call. Only such a view can justify a `NotFound`.
    pub async fn confirmed_view(self: &Arc<Self>) -> Result<Arc<IndexView>> {
        self.confirmed_since(Instant::now()).await
    }

    /// Returns a view from a full listing that began after `requested_at`. Such listings are rate limited.
    pub async fn confirmed_since(self: &Arc<Self>, requested_at: Instant) -> Result<Arc<IndexView>> {
        let last = self.state.lock().last_full;
        if let Some(last) = last.filter(|last| *last <= requested_at) {
            tokio::time::sleep_until(last + MIN_CONFIRM_INTERVAL).await;
        }
        self.view_listed_since(ListingKind::Full, Some(requested_at)).await
    }

    /// Returns a view with every name of one segment that was written before this call, using one short listing.
    pub async fn view_of_segment(self: &Arc<Self>, key: &SegmentKey) -> Result<Arc<IndexView>> {
        self.view().await?;
        let names = self.list(Filter::StartingWith(&key.prefix())).await?;
        self.state.lock().add_names(names);
        Ok(self.cached_view())
    }

    /// Returns a view with every name of these segments that was written before this call. It lists each segment, or
    /// the whole index if that takes fewer requests.
    pub async fn view_of_segments(self: &Arc<Self>, keys: &[SegmentKey]) -> Result<Arc<IndexView>> {
        let pages = self.view().await?.name_count() / NAMES_PER_PAGE + 1;
        if keys.len() > pages {
            let names = self.list(Filter::All).await?;
            self.state.lock().add_names(names);
        } else {
            for key in keys {
                self.view_of_segment(key).await?;
            }
        }
        Ok(self.cached_view())
    }

    /// Returns a view with the newest trims and leaders, and with every copy and tombstone of the segment `key`.
    pub async fn view_for_writing(self: &Arc<Self>, key: &SegmentKey) -> Result<Arc<IndexView>> {
        let requested_at = Instant::now();
        let tail_after_name = self.state.lock().tail_after_name.clone();
        let view = self.view_listed_since(ListingKind::Tail, Some(requested_at)).await?;
        if key.prefix() > tail_after_name || self.state.lock().last_full > Some(requested_at) {
            return Ok(view);
        }
        self.view_of_segment(key).await
    }

    /// Records a new leader epoch for all sidecars to see, and fails if a later epoch is already recorded.
    ///
    /// `view` must come from a fresh listing. The returned view contains the leader epoch.
    pub async fn fence(
        self: &Arc<Self>,
        mut view: Arc<IndexView>,
        leader_epoch: LeaderEpoch,
    ) -> Result<Arc<IndexView>> {
        if view.leader_epoch() < Some(leader_epoch) {
            // Limit older log starts to the earlier epochs, so that they cannot cover the new leader's records.
            for trim in view.facts().trims().iter().filter(|trim| trim.epoch == LeaderEpoch::MAX && !view.is_deleted())
            {
                let epoch = view.highest_epoch().max(leader_epoch.previous());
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

    /// Fails if the view shows that the partition was deleted.
    pub fn check_not_deleted(&self, view: &IndexView) -> Result<()> {
        if view.is_deleted() {
            let message = format!("{} with topic id {} was deleted", self.id, self.id.topic_id);
            return Err(Error::new(Kind::Refused, message).with_source(WriteRefusal::Deleted));
        }
        Ok(())
    }

    /// Writes the partition's `since-` marker unless it exists. The marker must precede every other object.
    pub async fn ensure_marker(self: &Arc<Self>) -> Result<()> {
        if self.view().await?.since_ms().is_none() {
            // The cached view may be stale. If the partition has since been written and has lost its index, a new
            // marker would conceal that loss.
            if self.view_within(Duration::from_secs(1)).await?.since_ms().is_none() {
                self.write(IndexName::Since(runtime::now_ms())).await?;
            }
        }
        Ok(())
    }

    /// Writes a name to the index, after the partition's marker if that is missing.
    pub async fn record(self: &Arc<Self>, name: IndexName) -> Result<()> {
        self.ensure_marker().await?;
        self.write(name).await
    }

    /// Writes a fact beside the data and to the index, unless the cached view contains it.
    pub async fn record_fact(self: &Arc<Self>, fact: PartitionFact) -> Result<()> {
        self.record_beside_data(IndexName::Fact(fact)).await
    }

    /// Writes a name beside the data and then to the index, unless the cached view contains it.
    ///
    /// An index that is rebuilt from the data therefore contains the name too.
    pub async fn record_beside_data(self: &Arc<Self>, name: IndexName) -> Result<()> {
        let view = self.view().await?;
        if view.contains(&name) {
            return Ok(());
        }
        let stores: BTreeSet<StoreId> = view.copies().iter().map(|copy| copy.store).collect();
        drop(view);
        self.ensure_marker().await?;
        let key = Tree::Data.name(&self.id, &name);
        self.archive.stores.get_checked(StoreId::DEFAULT).await?.put(&key, Bytes::new()).await?;
        for store in stores.into_iter().filter(|store| *store != StoreId::DEFAULT) {
            let put = async { self.archive.stores.get_checked(store).await?.put(&key, Bytes::new()).await };
            // A deletion or an election must reach readers even while an additional store is down.
            match name {
                IndexName::Fact(PartitionFact::KafkaStart(_) | PartitionFact::Epoch { .. }) => {
                    let _best_effort = runtime::with_timeout(UNUSED_STORE_TIMEOUT, put).await;
                }
                _ => put.await?,
            }
        }
        self.write(name).await
    }

    /// Rewrites the lost index entries of the plugin's oldest segments. The newest of those entries is written first,
    /// so that a failure leaves no gap.
    pub(super) async fn restore_lost_entries(self: &Arc<Self>) -> Result<()> {
        let lost = self.cached_view().lost_entries.clone();
        for entry in lost.iter().rev().filter(|entry| entry.origin == Origin::Plugin) {
            if self.archive.objects.is_intact(&self.id, entry).await? {
                let offsets = entry.key.offsets();
                tracing::warn!(partition = %self.id, ?offsets, "restoring the lost index entry of a complete segment");
                self.write(IndexName::Live(*entry)).await?;
            }
            // A failed upload or a delete may have removed the objects since they were found.
            if !self.archive.objects.is_intact(&self.id, entry).await? {
                self.remove_entry(entry).await?;
            }
        }
        Ok(())
    }

    /// Deletes the `.live` name of a copy that has a tombstone or is superseded.
    pub async fn remove_entry(&self, copy: &Entry) -> Result<()> {
        self.archive.stores.default_store().delete(&Tree::Index.name(&self.id, &IndexName::Live(*copy))).await?;
        Arc::make_mut(&mut self.state.lock().view).remove_copy(copy);
        Ok(())
    }

    async fn write(&self, name: IndexName) -> Result<()> {
        self.archive.stores.default_store().put(&Tree::Index.name(&self.id, &name), Bytes::new()).await?;
        self.state.lock().add_names(vec![name]);
        // The other names neither add records nor move the log's end, so no waiting reader needs to hear of them.
        if matches!(name, IndexName::Live(_) | IndexName::Start(_) | IndexName::Fact(_)) {
            self.archive.notifications.announce(&self.id);
        }
        Ok(())
    }

    /// Returns a view from a listing of this kind that began after `since`, and retries if the store throttles.
    async fn view_listed_since(self: &Arc<Self>, kind: ListingKind, since: Option<Instant>) -> Result<Arc<IndexView>> {
        coldlog_store::rerun_shared_work_if_throttled(|| self.list_if_stale(kind, since)).await
    }

    async fn list_if_stale(self: &Arc<Self>, kind: ListingKind, since: Option<Instant>) -> Result<Arc<IndexView>> {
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
            // Share a failure with the queued callers, so that they do not each wait for the same failure in turn.
            if let Some(failure) = state.failure.as_ref().filter(|failure| failure.at > requested_at) {
                return Err(failure.error.clone());
            }
        }
        let partition = self.clone();
        runtime::detached(async move {
            let listed = partition.refresh(kind, since).await;
            let mut state = partition.state.lock();
            state.added_during_listing = None;
            state.failure = listed.clone().err().map(|error| ListingFailure { at: Instant::now(), error });
            drop(listing_guard);
            listed.map(|()| state.view.clone())
        })
        .await
    }

    /// Lists the partition and updates the cached view. A tail listing becomes a full one if it could miss names.
    async fn refresh(&self, kind: ListingKind, since: Option<Instant>) -> Result<()> {
        if !self.visibility.bundled {
            return self.refresh_with(kind, None).await;
        }
        let bundles = &self.archive.objects.bundles;
        let since = since.max(Instant::now().checked_sub(MAX_BUNDLES_AGE));
        let listing = match bundles.cached().is_some_and(|listing| listing.has_backup) {
            true => bundles.listed_since(since).await?,
            // Most archives have no backup, and should not wait for two listings in a row.
            false => match tokio::try_join!(bundles.listed_since(since), self.refresh_with(kind, None))?.0 {
                listing if listing.has_backup => listing,
                _ => return Ok(()),
            },
        };
        self.refresh_with(kind, Some(&listing)).await
    }

    /// Adds the segments of new bundles to the view without listing the index, and returns the view.
    pub async fn view_with_new_bundles(&self) -> Result<Arc<IndexView>> {
        if self.visibility.bundled {
            let listing =
                self.archive.objects.bundles.listed_since(Instant::now().checked_sub(MAX_BUNDLES_AGE)).await?;
            let mut state = self.state.lock();
            if state.bundles_listed.replace(listing.began) != Some(listing.began) {
                state.add_names(self.bundled_names(&listing).collect());
            }
        }
        Ok(self.cached_view())
    }

    fn bundled_names(&self, listing: &BundleListing) -> impl Iterator<Item = IndexName> {
        listing.entries_of(&self.id).filter_map(|entry| self.visibility.apply(IndexName::Live(entry)))
    }

    /// Lists the index. `bundles` is a listing that has already finished.
    async fn refresh_with(&self, kind: ListingKind, bundles: Option<&BundleListing>) -> Result<()> {
        let began = bundles.map_or_else(Instant::now, |listing| listing.began);
        let is_folded = |entry: &Entry| {
            entry.is_bundled() && bundles.is_none_or(|listing| !listing.bundles.contains_key(&BundleId::of(entry)))
        };
        let tail_after = {
            let mut state = self.state.lock();
            state.added_during_listing = Some(Vec::new());
            let recent = state.last_full.is_some_and(|full| began - full < FULL_LISTING_INTERVAL);
            let is_tail_enough = kind == ListingKind::Tail && recent && state.view.name_count() > NAMES_PER_PAGE;
            (is_tail_enough && !(self.visibility.bundled && state.view.copies().iter().any(is_folded)))
                .then(|| state.tail_after_name.clone())
        };
        let mut names = match &tail_after {
            Some(last) => self.list(Filter::After(last)).await?,
            None => Vec::new(),
        };
        // After an unclean election, the new leader's first segments can sort before the start of the tail.
        let has_new_epoch = |last: &String| {
            names
                .iter()
                .filter_map(tail_position)
                .any(|position| SegmentKey::prefix_for_epoch(position.last_epoch) > *last)
        };
        // The marker sorts after the segments, so a tail listing without it cannot be trusted.
        let is_tail = has_marker(&names) && !tail_after.as_ref().is_some_and(has_new_epoch);
        if !is_tail {
            names = self.list_in_full().await?;
        }
        let newest = names.iter().filter_map(tail_position).max();
        names.extend(bundles.into_iter().flat_map(|listing| self.bundled_names(listing)));
        let full_view = if is_tail { None } else { Some(self.complete_view(std::mem::take(&mut names)).await?) };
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
        state.bundles_listed = None;
        if let Some(TailPosition { last_epoch, end }) = newest {
            state.tail_after_name = SegmentKey::prefix_for_end(last_epoch, end);
        }
        Ok(())
    }

    /// Builds a view from the names and the attached history, and searches the data for lost entries if the first
    /// offset is unexplained.
    async fn complete_view(&self, names: Vec<IndexName>) -> Result<IndexView> {
        let mut view = IndexView::from_names(names);
        if view.has_attachment() {
            let attached = self.attached_names(&view).await?;
            view.add(attached);
        }
        let first = lost_entries::unexplained_start(&view).filter(|_| !self.visibility.deleted);
        let checked_below = self.state.lock().checked_below;
        if let Some(first) = first.filter(|first| checked_below != Some(*first)) {
            view.lost_entries = lost_entries::find(&self.archive.objects, &self.id, &view, first).await?;
        }
        self.state.lock().checked_below = first.filter(|_| view.lost_entries.is_empty());
        Ok(view)
    }

    /// Lists all names, and fails if the partition has objects but no marker.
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
        // Another process may have created the partition between the two listings.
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

/// The fields by which a segment's name sorts in a listing.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct TailPosition {
    last_epoch: LeaderEpoch,
    end: Offset,
}

fn tail_position(name: &IndexName) -> Option<TailPosition> {
    match name {
        IndexName::Live(entry) => Some(TailPosition { last_epoch: entry.key.last_epoch, end: entry.key.end }),
        _ => None,
    }
}
