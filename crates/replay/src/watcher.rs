//! Decides when the partitions and topics that consumers wait on must be listed again.
//!
//! A listing stays current until a change notification names its partition or topic, so an idle consumer costs the same
//! however many partitions it has. Three rules cover the changes that no notification announces:
//!
//! - Everything that is watched is listed in rotation, at a fixed rate.
//! - While the notifications cannot be read, a listing is current for only `MAX_VIEW_AGE`.
//! - The same holds for a while after a listing has found a segment that nobody announced, because its writer will
//!   probably add more.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use coldlog_common::error::Result;
use coldlog_core::{
    index::{ChangeNotifier, ChangeScope, Index, IndexView, Partition},
    read::MAX_VIEW_AGE,
};
use coldlog_format::kafka::PartitionId;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

const POLL_INTERVAL: Duration = Duration::from_secs(3);
/// How far behind the notifications may be before they count as unreadable. One poll may fail within this time.
const MAX_NOTIFICATION_LAG: Duration = Duration::from_secs(8);
/// The time that the rotation takes for each store request.
const ROTATION_STEP: Duration = Duration::from_millis(750);
/// How long something stays watched after a client last asked for it.
const WATCH_FOR: Duration = Duration::from_secs(60);
/// How long a writer may take to publish the notification for a segment.
const ANNOUNCEMENT_DELAY: Duration = Duration::from_secs(4);
/// How long listings expire by age after an unannounced segment.
const UNANNOUNCED_WRITER_PERIOD: Duration = Duration::from_secs(600);

/// Keeps the listings that waiting consumers depend on current. All connections share one.
pub struct Watcher {
    index: Arc<Index>,
    notifications: Arc<ChangeNotifier>,
    state: Mutex<WatcherState>,
}

#[derive(Default)]
struct WatcherState {
    watches: HashMap<ChangeScope, Watch>,
    /// The keys of `watches`, in the order in which they are listed next.
    rotation: VecDeque<ChangeScope>,
    /// The partitions in which a listing has found a new segment before any notification named them.
    awaiting_announcement: HashMap<PartitionId, NewSegment>,
    /// When a segment last turned out to have no notification.
    last_unannounced: Option<Instant>,
}

struct Watch {
    last_used: Instant,
    /// The time after which a listing must have begun to be current, even if no notification has arrived.
    required_since: Option<Instant>,
    /// The estimated number of store requests in a listing.
    requests: u32,
}

/// The period in which a segment was added.
struct NewSegment {
    absent_at: Instant,
    present_at: Instant,
}

impl Watcher {
    pub fn new(index: Arc<Index>) -> Arc<Self> {
        Arc::new(Self { notifications: index.archive.notifications.clone(), index, state: Mutex::default() })
    }

    /// Watches the scope, whose listing takes about `requests` store requests. Returns the time after which a listing
    /// must have begun to be current.
    pub fn watch(&self, scope: &ChangeScope, requests: u32) -> Option<Instant> {
        let now = Instant::now();
        let by_age = now.checked_sub(MAX_VIEW_AGE);
        let mut state = self.state.lock();
        let required_since = state.watches.get(scope).map_or(by_age, |watch| watch.required_since);
        if state.watches.insert(scope.clone(), Watch { last_used: now, required_since, requests }).is_none() {
            state.rotation.push_back(scope.clone());
        }
        let is_reliable = self.notifications.complete_until().is_some_and(|until| now - until < MAX_NOTIFICATION_LAG)
            && state.last_unannounced.is_none_or(|at| now - at > UNANNOUNCED_WRITER_PERIOD);
        (if is_reliable { required_since } else { by_age }).max(self.notifications.last_known_change(scope))
    }

    /// Returns true if a consumer has recently waited on the scope.
    pub fn is_watched(&self, scope: &ChangeScope) -> bool {
        self.state.lock().watches.get(scope).is_some_and(|watch| watch.last_used.elapsed() < WATCH_FOR)
    }

    /// Watches a partition, and returns its view. The partition is listed only if it may have changed.
    pub async fn view(&self, partition: &Arc<Partition>) -> Result<Arc<IndexView>> {
        let since = self.watch(&ChangeScope::Partition(partition.id.clone()), 1);
        self.view_since(partition, since).await
    }

    /// Makes the first poll of the notifications, after which every earlier listing counts as outdated.
    pub async fn start(&self) {
        self.notifications.poll_if_older_than(Duration::ZERO).await;
    }

    /// Polls the notifications and runs the rotation, as long as anything is watched. It never returns.
    pub async fn run(&self) {
        let poll = async {
            loop {
                if !self.state.lock().watches.is_empty() {
                    self.notifications.poll_if_older_than(POLL_INTERVAL).await;
                    self.check_announcements();
                }
                sleep(POLL_INTERVAL / 12).await;
            }
        };
        let rotate = async {
            loop {
                let requests = self.list_next().await;
                sleep(ROTATION_STEP * requests).await;
            }
        };
        tokio::join!(poll, rotate);
    }

    async fn view_since(&self, partition: &Arc<Partition>, since: Option<Instant>) -> Result<Arc<IndexView>> {
        let newest_segment = |view: &IndexView| view.copies().last().map(|copy| copy.key);
        let last_listed = partition.last_listed();
        let before = newest_segment(&partition.cached_view());
        let view = partition.view_since(since).await?;
        if let Some(absent_at) = last_listed.filter(|_| newest_segment(&view) > before)
            && !self.is_announced(&partition.id, absent_at)
        {
            let segment = NewSegment { absent_at, present_at: Instant::now() };
            self.state.lock().awaiting_announcement.entry(partition.id.clone()).or_insert(segment);
        }
        Ok(view)
    }

    fn is_announced(&self, partition: &PartitionId, since: Instant) -> bool {
        self.notifications.last_known_change(&ChangeScope::Partition(partition.clone())) > Some(since)
    }

    /// Checks whether the notifications that are overdue have arrived.
    fn check_announcements(&self) {
        let complete_until = self.notifications.complete_until();
        let mut state = self.state.lock();
        let overdue = state
            .awaiting_announcement
            .extract_if(|_, segment| Some(segment.present_at + ANNOUNCEMENT_DELAY) < complete_until);
        let unannounced = overdue.filter(|(id, segment)| !self.is_announced(id, segment.absent_at));
        let Some(partition) = unannounced.map(|(id, _)| id).min() else { return };
        if state.last_unannounced.replace(Instant::now()).is_none_or(|at| at.elapsed() > UNANNOUNCED_WRITER_PERIOD) {
            tracing::warn!(
                "{partition} got a segment without a change notification, so each partition that a consumer waits on \
                 is now listed every {} s. If this recurs, upgrade `coldlog tier` and the sidecars",
                MAX_VIEW_AGE.as_secs()
            );
        }
    }

    /// Takes one step of the rotation, and returns the estimated number of store requests that it causes.
    ///
    /// A partition is listed here, so that no fetch waits for the listing. A topic is only marked as outdated, since
    /// topics are listed in the background anyway.
    async fn list_next(&self) -> u32 {
        let since = Instant::now().checked_sub(MAX_VIEW_AGE);
        let id = {
            let mut state = self.state.lock();
            match state.rotate() {
                Some((ChangeScope::Partition(id), _)) => id,
                Some((_, watch)) => {
                    watch.required_since = since;
                    return watch.requests;
                }
                None => return 1,
            }
        };
        match timeout(MAX_VIEW_AGE, self.view_since(&self.index.partition(&id), since)).await {
            // The listing of a partition that has no index also checks the archive's marker and the data.
            Ok(Ok(view)) if view.since_ms().is_none() => 3,
            Ok(Ok(_)) => 1,
            // The next fetch repeats the listing, and reports the failure to its client.
            Ok(Err(_)) | Err(_) => {
                if let Some(watch) = self.state.lock().watches.get_mut(&ChangeScope::Partition(id)) {
                    watch.required_since = since;
                }
                1
            }
        }
    }
}

impl WatcherState {
    /// Returns the next watch in the rotation, and drops the unused ones before it.
    fn rotate(&mut self) -> Option<(ChangeScope, &mut Watch)> {
        loop {
            let scope = self.rotation.pop_front()?;
            if self.watches.get(&scope).is_some_and(|watch| watch.last_used.elapsed() < WATCH_FOR) {
                self.rotation.push_back(scope.clone());
                return self.watches.get_mut(&scope).map(|watch| (scope, watch));
            }
            self.watches.remove(&scope);
        }
    }
}
