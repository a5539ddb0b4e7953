//! Decides when the partitions and topics that consumers wait on must be listed again.
//!
//! A listing stays current until a change notification names its partition or topic, so an idle consumer costs the same
//! however many partitions it has. Four rules cover the changes that no notification announces:
//!
//! - Everything that is watched is listed in rotation, at a fixed rate.
//! - While the notifications cannot be read, a listing is current for only `MAX_VIEW_AGE`.
//! - The same holds while the heartbeats show a running sidecar of a release that does not announce every change.
//! - It also holds for a while after a listing has found a change that nobody announced, because its writer will
//!   probably make more.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use coldlog_common::{error::Result, runtime::now_ms};
use coldlog_core::{
    cluster::{Heartbeat, StatusObject},
    index::{ChangeNotifier, ChangeScope, Index, IndexView, Partition},
    read::MAX_VIEW_AGE,
};
use coldlog_format::{
    kafka::{PartitionId, epochs::Epochs},
    segment::{LogStart, SegmentKey},
};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

const POLL_INTERVAL: Duration = Duration::from_secs(3);
/// How far behind the notifications may be before they count as unreadable. One poll may fail within this time.
const MAX_NOTIFICATION_LAG: Duration = Duration::from_secs(8);
/// The time that the rotation takes for each store request.
const ROTATION_STEP: Duration = Duration::from_millis(750);
/// How long something stays watched after a client last asked for it.
const WATCH_FOR: Duration = Duration::from_secs(60);
/// How long a writer may take to publish the notification for a change.
const ANNOUNCEMENT_DELAY: Duration = Duration::from_secs(4);
/// How long listings expire by age after an unannounced change.
const UNANNOUNCED_WRITER_PERIOD: Duration = Duration::from_secs(600);
/// The shortest time between reads of the heartbeats. It is also the time limit of one read.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(30);
/// The time that each sidecar adds to that interval, so that the rate of requests does not grow with the cluster.
const INTERVAL_PER_HEARTBEAT: Duration = Duration::from_secs(4);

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
    /// The partitions in which a listing has found a change before any notification named them.
    awaiting_announcement: HashMap<PartitionId, Change>,
    /// When a change last turned out to have no notification.
    last_unannounced: Option<Instant>,
    /// Whether a sidecar that does not announce every change is running. It is `None` until the heartbeats are read.
    has_old_sidecar: Option<bool>,
}

struct Watch {
    last_used: Instant,
    /// The time after which a listing must have begun to be current, even if no notification has arrived.
    required_since: Option<Instant>,
    /// The estimated number of store requests in a listing.
    requests: u32,
    /// The freshness that a running or cancelled lookup required. The next lookup requires no more, so that it can use
    /// the listing that the cancelled one began, however long the fetch takes to return to the partition.
    unfinished: Option<Option<Instant>>,
    seen: Option<SeenLog>,
}

/// The parts of a partition's view whose changes a writer must announce.
struct SeenLog {
    /// The time at which the listing began.
    listed_at: Instant,
    newest_segment: Option<SegmentKey>,
    trims: Vec<LogStart>,
    kafka_starts: Vec<LogStart>,
    history: Epochs,
}

/// The period in which a segment or a fact was added.
struct Change {
    absent_at: Instant,
    present_at: Instant,
}

impl SeenLog {
    fn of(view: &IndexView, listed_at: Instant) -> Self {
        let facts = view.facts();
        Self {
            listed_at,
            newest_segment: view.copies().iter().rfind(|copy| !copy.is_bundled()).map(|copy| copy.key),
            trims: facts.trims().to_vec(),
            kafka_starts: facts.kafka_starts().to_vec(),
            history: facts.history().clone(),
        }
    }

    /// Returns true if this has a segment or a fact that `earlier` lacks. Removals are never announced.
    fn adds_to(&self, earlier: &Self) -> bool {
        self.newest_segment > earlier.newest_segment
            || self.trims.iter().any(|start| !earlier.trims.contains(start))
            || self.kafka_starts.iter().any(|start| !earlier.kafka_starts.contains(start))
            || self.history != earlier.history && self.history != Epochs::default()
    }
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
        if !state.watches.contains_key(scope) {
            state.rotation.push_back(scope.clone());
        }
        let new_watch = Watch { last_used: now, required_since: by_age, requests, unfinished: None, seen: None };
        let watch = state.watches.entry(scope.clone()).or_insert(new_watch);
        watch.last_used = now;
        watch.requests = requests;
        let required_since = watch.required_since;
        let is_reliable = self.notifications.complete_until().is_some_and(|until| now - until < MAX_NOTIFICATION_LAG)
            && state.has_old_sidecar == Some(false)
            && state.last_unannounced.is_none_or(|at| now - at > UNANNOUNCED_WRITER_PERIOD);
        (if is_reliable { required_since } else { by_age }).max(self.notifications.last_known_change(scope))
    }

    /// Returns true if a consumer has recently waited on the scope.
    pub fn is_watched(&self, scope: &ChangeScope) -> bool {
        self.state.lock().watches.get(scope).is_some_and(|watch| watch.last_used.elapsed() < WATCH_FOR)
    }

    /// Watches a partition, and returns its view. The partition is listed only if it may have changed.
    pub async fn view(&self, partition: &Arc<Partition>) -> Result<Arc<IndexView>> {
        let scope = ChangeScope::Partition(partition.id.clone());
        let due = self.watch(&scope, 1);
        let since = self.state.lock().watches.get_mut(&scope).map_or(due, |watch| *watch.unfinished.get_or_insert(due));
        let view = self.view_since(partition, since).await;
        if let Some(watch) = self.state.lock().watches.get_mut(&scope) {
            watch.unfinished = None;
        }
        // A backup announces none of its bundles, because one listing shows them for all partitions.
        view?;
        partition.view_with_new_bundles().await
    }

    /// Makes the first poll of the notifications, after which every earlier listing counts as outdated.
    pub async fn start(&self) {
        self.notifications.poll_if_older_than(Duration::ZERO).await;
    }

    /// Polls the notifications and the heartbeats, and runs the rotation, while anything is watched. It never returns.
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
        let check_sidecars = async {
            loop {
                let is_idle = self.state.lock().watches.is_empty();
                sleep(if is_idle { POLL_INTERVAL / 12 } else { self.check_sidecars().await }).await;
            }
        };
        tokio::join!(poll, rotate, check_sidecars);
    }

    /// Reads from the heartbeats whether an old sidecar is running. Returns the time until the next check.
    async fn check_sidecars(&self) -> Duration {
        let Ok(Ok(heartbeats)) = timeout(HEARTBEAT_INTERVAL, Heartbeat::read_all(&self.index.archive)).await else {
            tracing::debug!("cannot read the sidecars' heartbeats");
            return MAX_VIEW_AGE;
        };
        // Release 0.1.0 omits `commands_in_effect`.
        let is_old = |heartbeat: &&Heartbeat| heartbeat.is_live(now_ms()) && heartbeat.commands_in_effect.is_none();
        let old_sidecar = heartbeats.values().flatten().find(is_old);
        let mut state = self.state.lock();
        let had_old_sidecar = state.has_old_sidecar.replace(old_sidecar.is_some()) == Some(true);
        match old_sidecar {
            Some(Heartbeat { name, .. }) if !had_old_sidecar => tracing::info!(
                "the sidecar {name} does not announce every change, so each partition that a consumer waits on is \
                 listed every {} s until all sidecars are upgraded",
                MAX_VIEW_AGE.as_secs()
            ),
            // The sidecar may have made its last changes after the latest listings.
            None if had_old_sidecar => {
                state.watches.values_mut().for_each(|watch| watch.required_since = Some(Instant::now()));
            }
            _ => {}
        }
        HEARTBEAT_INTERVAL + INTERVAL_PER_HEARTBEAT * heartbeats.len() as u32
    }

    async fn view_since(&self, partition: &Arc<Partition>, since: Option<Instant>) -> Result<Arc<IndexView>> {
        let view = partition.view_since(since).await?;
        self.record_changes(partition);
        Ok(view)
    }

    /// Compares the partition's view with the last one that was seen here, whichever request has listed it since.
    fn record_changes(&self, partition: &Partition) {
        let mut state = self.state.lock();
        let Some(watch) = state.watches.get_mut(&ChangeScope::Partition(partition.id.clone())) else { return };
        // The time is read before the view, so that the view has everything that was written before that time.
        let Some(listed_at) = partition.last_listed() else { return };
        if watch.seen.as_ref().is_some_and(|seen| seen.listed_at == listed_at) {
            return;
        }
        let current = SeenLog::of(&partition.cached_view(), listed_at);
        let absent_at = watch.seen.as_ref().filter(|seen| current.adds_to(seen)).map(|seen| seen.listed_at);
        watch.seen = Some(current);
        if let Some(absent_at) = absent_at.filter(|absent_at| !self.is_announced(&partition.id, *absent_at)) {
            let change = Change { absent_at, present_at: Instant::now() };
            state.awaiting_announcement.entry(partition.id.clone()).or_insert(change);
        }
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
            .extract_if(|_, change| Some(change.present_at + ANNOUNCEMENT_DELAY) < complete_until);
        let unannounced = overdue.filter(|(id, change)| !self.is_announced(id, change.absent_at));
        let Some(partition) = unannounced.map(|(id, _)| id).min() else { return };
        if state.last_unannounced.replace(Instant::now()).is_none_or(|at| at.elapsed() > UNANNOUNCED_WRITER_PERIOD) {
            tracing::warn!(
                "{partition} was changed without a change notification, so each partition that a consumer waits on \
                 is now listed every {} s. If this recurs, upgrade every `coldlog` that writes to the archive",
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
