//! Change notifications, through which sidecars and replay endpoints learn which partitions have new segments or facts.
//! They make it unnecessary to list idle partitions.
//!
//! # Contract
//!
//! - Each process keeps one object under `control/hints/` that names its latest changes. About a second after a change,
//!   the process writes a new object with a higher number, and then deletes the previous one. It does so at once before
//!   it acknowledges an upload by Kafka, and before it exits.
//! - A process's last object stays until, a day later, another process publishes for the first time. A process that polls
//!   rarely would miss the changes if it were deleted sooner.
//! - Other processes list that prefix and read the objects with new numbers. If a process cannot tell which changes it
//!   missed, it treats every partition as changed.
//! - Delivery is best-effort: a process can crash before it publishes, and release 0.1.0 announces only Kafka's uploads.
//!   A lost notification makes a follower keep segments on its disk until the partition's next change or its daily
//!   listing. It delays a waiting consumer until the replay endpoint next lists the partition.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use coldlog_common::{
    error::{Error, Kind, Result},
    runtime,
    runtime::{detached, with_timeout},
};
use coldlog_format::{
    kafka::{PartitionId, Topic, Uuid},
    segment::layout::CHANGE_NOTIFICATIONS,
};
use coldlog_store::Filter;
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use super::Stores;

const POLL_INTERVAL: Duration = Duration::from_secs(5);
/// How long a caller waits for a publication or a poll, which then continues in the background.
const MAX_CALLER_WAIT: Duration = Duration::from_secs(2);
/// How long changes are collected before they are published together.
const PUBLISH_DELAY: Duration = Duration::from_secs(1);
/// The limit on attempts at a background publication. After that, the changes go out with the next publication.
const MAX_PUBLISH_ATTEMPTS: u32 = 8;
const MAX_PARTITIONS_PER_OBJECT: usize = 512;
/// The age at which another process's object may be deleted.
const ABANDONED_AFTER_MS: i64 = 24 * 3600 * 1000;
const PARALLEL_READS: usize = 16;
const PARALLEL_DELETES: usize = 16;

/// How far the changes of each process have been read, by process id.
type SeenChanges = BTreeMap<u64, Seen>;

#[derive(Clone, Copy)]
struct Seen {
    /// The number of the last change that was read.
    number: u64,
    /// Every change that the process published before this time was read.
    until: Instant,
}

/// Publishes the partitions that this process has changed, and polls for the changes of other processes.
pub struct ChangeNotifier {
    stores: Arc<Stores>,
    /// A random id for this process.
    process: u64,
    local_changes: Mutex<Changes>,
    /// Whether a background task is going to publish the latest local change.
    is_publication_scheduled: AtomicBool,
    /// The name of this process's current object.
    published: Arc<tokio::sync::Mutex<Option<ObjectName>>>,
    /// Each task that deletes outdated objects holds a read lock, so the write lock waits for all of them.
    deletions: Arc<tokio::sync::RwLock<()>>,
    /// The lock is held while a poll runs.
    polls: Arc<tokio::sync::Mutex<Polls>>,
    remote_changes: Mutex<RemoteChanges>,
}

/// The state that one poll leaves for the next.
#[derive(Default)]
struct Polls {
    last_began: Option<Instant>,
    /// The time at which the last successful poll began.
    last_success: Option<Instant>,
    seen: SeenChanges,
}

/// The contents of a notification object. Each process numbers its changes from 1.
#[derive(Clone, Debug, Default, PartialEq)]
struct Changes {
    /// The number of the last change that was dropped to limit the object's size.
    omitted_through: u64,
    /// The number of the latest change to each partition.
    latest: BTreeMap<PartitionId, u64>,
}

/// The times at which this process learned of changes by other processes.
#[derive(Default)]
struct RemoteChanges {
    /// The last time at which every partition had to be treated as changed.
    all_partitions: Option<Instant>,
    by_partition: BTreeMap<PartitionId, Instant>,
    by_topic: BTreeMap<Topic, Instant>,
    any_partition: Option<Instant>,
    /// Every change that was published before this time is included.
    complete_until: Option<Instant>,
}

/// The part of an archive whose changes a caller asks about.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum ChangeScope {
    /// One partition.
    Partition(PartitionId),
    /// All partitions of all topics with this name.
    Topic(Topic),
    /// All partitions.
    Archive,
}

/// The parsed name of a notification object. `number` is the number of the newest change in the object.
#[derive(Clone, Copy)]
struct ObjectName {
    process: u64,
    number: u64,
    at_ms: i64,
}

impl ChangeNotifier {
    /// Creates a notifier with a new process id.
    pub(super) fn new(stores: Arc<Stores>) -> Arc<Self> {
        Arc::new(Self {
            stores,
            process: runtime::random(),
            local_changes: Mutex::default(),
            is_publication_scheduled: AtomicBool::new(false),
            published: Arc::default(),
            deletions: Arc::default(),
            polls: Arc::default(),
            remote_changes: Mutex::default(),
        })
    }

    /// Records that this process has changed the partition, and publishes that in the background.
    pub(super) fn announce(self: &Arc<Self>, partition: &PartitionId) {
        self.local_changes.lock().record(partition);
        if self.is_publication_scheduled.swap(true, Ordering::SeqCst) {
            return;
        }
        let notifier = self.clone();
        tokio::spawn(async move {
            for attempt in 0..MAX_PUBLISH_ATTEMPTS {
                sleep(PUBLISH_DELAY * (1 << attempt)).await;
                let mut published = notifier.published.lock().await;
                notifier.is_publication_scheduled.store(false, Ordering::SeqCst);
                let Err(error) = notifier.publish(&mut published).await else { return };
                tracing::debug!(%error, "cannot publish change notifications");
                // If another task was scheduled meanwhile, it publishes these changes too.
                if notifier.is_publication_scheduled.swap(true, Ordering::SeqCst) {
                    return;
                }
            }
            notifier.is_publication_scheduled.store(false, Ordering::SeqCst);
        });
    }

    /// Publishes this process's changes, and waits briefly for the deletion of outdated objects. A process calls this
    /// before it exits. A failure is only logged.
    pub async fn flush(self: &Arc<Self>) {
        self.publish_now().await;
        if timeout(MAX_CALLER_WAIT, self.deletions.write()).await.is_err() {
            tracing::debug!("cannot delete all outdated change notifications in time");
        }
    }

    /// Publishes this process's changes now. A failure is only logged.
    pub(crate) async fn publish_now(self: &Arc<Self>) {
        let number = self.local_changes.lock().newest();
        let notifier = self.clone();
        let publish = async {
            let mut published = self.published.clone().lock_owned().await;
            if published.map_or(0, |name| name.number) >= number {
                return Ok(());
            }
            detached(async move { notifier.publish(&mut published).await }).await
        };
        if let Err(error) = with_timeout(MAX_CALLER_WAIT, publish).await {
            tracing::warn!(%error, "cannot notify sidecars and replay endpoints of a change, so they will see it later");
        }
    }

    /// Returns the time at which this process last learned that another process may have changed the partition. Polls
    /// first if a poll is due.
    pub async fn last_change(self: &Arc<Self>, partition: &PartitionId) -> Option<Instant> {
        self.poll_if_older_than(POLL_INTERVAL).await;
        self.last_known_change(&ChangeScope::Partition(partition.clone()))
    }

    /// Returns the time at which this process last learned of a possible change within the scope. It does not poll.
    pub fn last_known_change(&self, scope: &ChangeScope) -> Option<Instant> {
        let changes = self.remote_changes.lock();
        let named = match scope {
            ChangeScope::Partition(id) => changes.by_partition.get(id).copied(),
            ChangeScope::Topic(topic) => changes.by_topic.get(topic).copied(),
            ChangeScope::Archive => changes.any_partition,
        };
        named.max(changes.all_partitions)
    }

    /// Returns the time up to which this process has read all notifications, or `None` if no poll has succeeded.
    pub fn complete_until(&self) -> Option<Instant> {
        self.remote_changes.lock().complete_until
    }

    /// Reads the other processes' notifications, unless a poll is running or began less than `age` ago.
    pub async fn poll_if_older_than(self: &Arc<Self>, age: Duration) {
        let Ok(mut polls) = self.polls.clone().try_lock_owned() else { return };
        if polls.last_began.is_some_and(|began| began.elapsed() < age) {
            return;
        }
        let notifier = self.clone();
        let poll = detached(async move { notifier.poll(&mut polls).await });
        if let Err(error) = with_timeout(MAX_CALLER_WAIT, poll).await {
            tracing::debug!(%error, "cannot read the other processes' change notifications");
        }
    }

    /// Writes this process's new object, and deletes its previous one, unless that has every change. The first call deletes
    /// the abandoned objects of other processes instead.
    async fn publish(&self, published: &mut Option<ObjectName>) -> Result<()> {
        let store = self.stores.default_store();
        let changes = self.local_changes.lock().clone();
        let name = ObjectName { process: self.process, number: changes.newest(), at_ms: runtime::now_ms() };
        if published.is_some_and(|previous| previous.number == name.number) {
            return Ok(());
        }
        store.put(&name.key(), changes.encode().into()).await?;
        let outdated = match published.replace(name) {
            Some(previous) => vec![previous],
            None => self.list().await?.into_iter().filter(|old| name.at_ms - old.at_ms > ABANDONED_AFTER_MS).collect(),
        };
        let deleting = self.deletions.clone().read_owned().await;
        tokio::spawn(async move {
            let store = &store;
            let delete = |name: ObjectName| async move {
                let _best_effort = store.delete(&name.key()).await;
            };
            stream::iter(outdated).for_each_concurrent(PARALLEL_DELETES, delete).await;
            drop(deleting);
        });
        Ok(())
    }

    /// Reads the objects with changes that earlier polls have not seen. The first poll treats every partition as changed
    /// instead.
    async fn poll(&self, polls: &mut Polls) -> Result<()> {
        let began = Instant::now();
        let is_first = polls.last_began.replace(began).is_none();
        let mut names = self.list().await?;
        names.sort_by_key(|name| name.number);
        let newest: BTreeMap<u64, ObjectName> = names.into_iter().map(|name| (name.process, name)).collect();
        if is_first {
            self.apply(None, 0);
        }
        let unseen = Seen { number: 0, until: polls.last_success.unwrap_or(began) };
        let last_seen = &polls.seen;
        let read = |name: ObjectName| async move {
            let seen = last_seen.get(&name.process).copied().unwrap_or(unseen);
            if !is_first && name.number > seen.number && name.process != self.process {
                // If the object was just replaced, the next poll reads its successor.
                let Ok(bytes) = self.stores.default_store().read(&name.key()).await else {
                    return (name.process, seen);
                };
                self.apply(Changes::decode(&bytes).ok(), seen.number);
            }
            (name.process, Seen { number: name.number.max(seen.number), until: began })
        };
        polls.seen = stream::iter(newest.into_values()).map(read).buffered(PARALLEL_READS).collect().await;
        polls.last_success = Some(began);
        self.remote_changes.lock().complete_until = polls.seen.values().map(|seen| seen.until).chain([began]).min();
        Ok(())
    }

    /// Records the changes after number `seen`. If any of them are unknown, every partition counts as changed.
    fn apply(&self, changes: Option<Changes>, seen: u64) {
        let mut remote_changes = self.remote_changes.lock();
        let now = Instant::now();
        remote_changes.any_partition = Some(now);
        match changes.filter(|changes| {
            changes.omitted_through <= seen && remote_changes.by_partition.len() < super::MAX_PARTITIONS
        }) {
            Some(Changes { latest, .. }) => {
                for (id, _) in latest.into_iter().filter(|(_, number)| *number > seen) {
                    remote_changes.by_topic.insert(id.topic.clone(), now);
                    remote_changes.by_partition.insert(id, now);
                }
            }
            None => {
                remote_changes.all_partitions = Some(now);
                remote_changes.by_partition.clear();
                remote_changes.by_topic.clear();
            }
        }
    }

    async fn list(&self) -> Result<Vec<ObjectName>> {
        let names = self.stores.list(CHANGE_NOTIFICATIONS, Filter::All).await?;
        Ok(names.iter().filter_map(|name| ObjectName::parse(name)).collect())
    }
}

impl Changes {
    fn newest(&self) -> u64 {
        self.latest.values().copied().max().unwrap_or(0)
    }

    fn record(&mut self, partition: &PartitionId) {
        let number = self.newest() + 1;
        self.latest.insert(partition.clone(), number);
        if self.latest.len() > MAX_PARTITIONS_PER_OBJECT {
            self.omitted_through = self.latest.values().copied().min().unwrap_or(0);
            self.latest.retain(|_, number| *number > self.omitted_through);
        }
    }

    fn encode(&self) -> String {
        let line =
            |(id, number): (&PartitionId, _)| format!("{number} {} {} {}\n", id.topic, id.topic_id.hex(), id.number);
        format!("{}\n{}", self.omitted_through, self.latest.iter().map(line).collect::<String>())
    }

    fn decode(bytes: &[u8]) -> Result<Self> {
        let text = String::from_utf8_lossy(bytes);
        let malformed = || Error::new(Kind::Invalid, "malformed change notification");
        let change = |line: &str| {
            let [number, topic, id, partition] = line.split(' ').collect::<Vec<_>>()[..] else { return None };
            let topic = Topic::new(topic).ok()?;
            let topic_id = Uuid::from_hex(id)?;
            Some((PartitionId { topic, topic_id, number: partition.parse().ok()? }, number.parse().ok()?))
        };
        let mut lines = text.lines();
        let omitted_through = lines.next().and_then(|line| line.parse().ok()).ok_or_else(malformed)?;
        Ok(Self { omitted_through, latest: lines.map(change).collect::<Option<_>>().ok_or_else(malformed)? })
    }
}

impl ObjectName {
    fn key(&self) -> String {
        format!("{CHANGE_NOTIFICATIONS}{:016x}-{:020}-{:013}", self.process, self.number, self.at_ms)
    }

    fn parse(name: &str) -> Option<Self> {
        let [process, number, at_ms] = name.split('-').collect::<Vec<_>>()[..] else { return None };
        let process = u64::from_str_radix(process, 16).ok()?;
        Some(Self { process, number: number.parse().ok()?, at_ms: at_ms.parse().ok()? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_notification_records_which_changes_it_omits() {
        let id = |number| PartitionId { topic: Topic::new("t").unwrap(), topic_id: Uuid([1; 16]), number };
        let mut changes = Changes::default();
        for number in [0, 1, 0].into_iter().chain(2..=MAX_PARTITIONS_PER_OBJECT as i32) {
            changes.record(&id(number));
        }
        assert_eq!(
            (changes.omitted_through, changes.latest.get(&id(0)), changes.latest.get(&id(1))),
            (2, Some(&3), None)
        );
        assert_eq!(Changes::decode(changes.encode().as_bytes()).unwrap(), changes);
    }
}
