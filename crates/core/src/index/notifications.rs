//! Change notifications, through which sidecars learn which partitions have new segments from Kafka. They make it
//! unnecessary to list idle partitions.
//!
//! # Contract
//!
//! - Each process keeps one object under `control/hints/` that names its latest changes. Before the process
//!   acknowledges an upload, it writes a new object with a higher number. It then deletes the previous object in the
//!   background.
//! - Other processes list that prefix and read the objects with new numbers. If a process cannot tell which changes it
//!   missed, it treats every partition as changed.
//! - Delivery is best-effort. A lost notification only makes a follower keep segments on its disk until the partition's
//!   next change or its daily listing.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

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
use tokio::time::Instant;

use super::Archive;

const POLL_INTERVAL: Duration = Duration::from_secs(5);
/// How long a caller waits for a publication or a poll, which then continues in the background.
const MAX_CALLER_WAIT: Duration = Duration::from_secs(2);
const MAX_PARTITIONS_PER_OBJECT: usize = 512;
/// The age at which another process's object may be deleted.
const ABANDONED_AFTER_MS: i64 = 24 * 3600 * 1000;
const PARALLEL_READS: usize = 16;

/// The number of the last change that was seen, by process id.
type SeenChanges = BTreeMap<u64, u64>;

/// Publishes the partitions that this process has changed, and polls for the changes of other processes.
pub struct ChangeNotifier {
    archive: Arc<Archive>,
    /// A random id for this process.
    process: u64,
    local_changes: Mutex<Changes>,
    /// The name of this process's current object.
    published: Arc<tokio::sync::Mutex<Option<ObjectName>>>,
    /// The last poll. The lock is held while a poll runs.
    last_poll: Arc<tokio::sync::Mutex<Option<Poll>>>,
    remote_changes: Mutex<RemoteChanges>,
}

/// The start time and the result of a poll.
struct Poll {
    began: Instant,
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
    pub fn new(archive: Arc<Archive>) -> Arc<Self> {
        Arc::new(Self {
            archive,
            process: runtime::random(),
            local_changes: Mutex::default(),
            published: Arc::default(),
            last_poll: Arc::default(),
            remote_changes: Mutex::default(),
        })
    }

    /// Notifies other processes that the partition has changed. A failure is only logged.
    pub async fn notify(self: &Arc<Self>, partition: &PartitionId) {
        let number = self.local_changes.lock().record(partition);
        let notifier = self.clone();
        let publish = async {
            let mut published = self.published.clone().lock_owned().await;
            if published.is_some_and(|name| name.number >= number) {
                return Ok(());
            }
            detached(async move { notifier.publish(&mut published).await }).await
        };
        if let Err(error) = with_timeout(MAX_CALLER_WAIT, publish).await {
            tracing::warn!(
                %error,
                "cannot notify other sidecars of a new segment, so their brokers will keep it on disk for longer"
            );
        }
    }

    /// Returns the time at which this process last learned that another process may have changed the partition. Polls
    /// first if a poll is due.
    pub async fn last_change(self: &Arc<Self>, partition: &PartitionId) -> Option<Instant> {
        if let Ok(mut last_poll) = self.last_poll.clone().try_lock_owned()
            && last_poll.as_ref().is_none_or(|poll| poll.began.elapsed() >= POLL_INTERVAL)
        {
            let notifier = self.clone();
            let poll = detached(async move {
                let last_seen = last_poll.take().map(|poll| poll.seen);
                let began = Instant::now();
                let latest = notifier.poll(last_seen.as_ref()).await;
                *last_poll = Some(Poll { began, seen: latest.clone().ok().or(last_seen).unwrap_or_default() });
                latest.map(drop)
            });
            if let Err(error) = with_timeout(MAX_CALLER_WAIT, poll).await {
                tracing::debug!(%error, "cannot read the other sidecars' change notifications");
            }
        }
        let remote_changes = self.remote_changes.lock();
        remote_changes.by_partition.get(partition).copied().max(remote_changes.all_partitions)
    }

    /// Writes this process's new object, and deletes its previous one. The first call deletes the abandoned objects of
    /// other processes instead.
    async fn publish(&self, published: &mut Option<ObjectName>) -> Result<()> {
        let store = self.archive.stores.default_store();
        let changes = self.local_changes.lock().clone();
        let name = ObjectName { process: self.process, number: changes.newest(), at_ms: runtime::now_ms() };
        store.put(&name.key(), changes.encode().into()).await?;
        let outdated = match published.replace(name) {
            Some(previous) => vec![previous],
            None => self.list().await?.into_iter().filter(|old| name.at_ms - old.at_ms > ABANDONED_AFTER_MS).collect(),
        };
        tokio::spawn(async move {
            for name in outdated {
                let _best_effort = store.delete(&name.key()).await;
            }
        });
        Ok(())
    }

    /// Reads the objects that are newer than `last_seen`, and returns the change numbers that have now been seen. The
    /// first poll has no `last_seen`, and treats every partition as changed.
    async fn poll(&self, last_seen: Option<&SeenChanges>) -> Result<SeenChanges> {
        let mut names = self.list().await?;
        names.sort_by_key(|name| name.number);
        let newest: BTreeMap<u64, ObjectName> = names.into_iter().map(|name| (name.process, name)).collect();
        let Some(last_seen) = last_seen else {
            self.apply(None, 0);
            return Ok(newest.into_iter().map(|(process, name)| (process, name.number)).collect());
        };
        let read = |name: ObjectName| async move {
            let seen = last_seen.get(&name.process).copied().unwrap_or(0);
            if name.number <= seen || name.process == self.process {
                return (name.process, seen);
            }
            // If the object was just replaced, the next poll reads its successor.
            let Ok(bytes) = self.archive.stores.default_store().read(&name.key()).await else {
                return (name.process, seen);
            };
            self.apply(Changes::decode(&bytes).ok(), seen);
            (name.process, name.number)
        };
        Ok(stream::iter(newest.into_values()).map(read).buffered(PARALLEL_READS).collect().await)
    }

    /// Records the changes after number `seen`. If any of them are unknown, every partition counts as changed.
    fn apply(&self, changes: Option<Changes>, seen: u64) {
        let mut remote_changes = self.remote_changes.lock();
        let now = Instant::now();
        match changes.filter(|changes| {
            changes.omitted_through <= seen && remote_changes.by_partition.len() < super::MAX_PARTITIONS
        }) {
            Some(Changes { latest, .. }) => {
                remote_changes
                    .by_partition
                    .extend(latest.into_iter().filter(|(_, number)| *number > seen).map(|(id, _)| (id, now)));
            }
            None => *remote_changes = RemoteChanges { all_partitions: Some(now), by_partition: BTreeMap::new() },
        }
    }

    async fn list(&self) -> Result<Vec<ObjectName>> {
        Ok(self
            .archive
            .stores
            .list(CHANGE_NOTIFICATIONS, Filter::All)
            .await?
            .iter()
            .filter_map(|name| ObjectName::parse(name))
            .collect())
    }
}

impl Changes {
    fn newest(&self) -> u64 {
        self.latest.values().copied().max().unwrap_or(0)
    }

    fn record(&mut self, partition: &PartitionId) -> u64 {
        let number = self.newest() + 1;
        self.latest.insert(partition.clone(), number);
        if self.latest.len() > MAX_PARTITIONS_PER_OBJECT {
            self.omitted_through = self.latest.values().copied().min().unwrap_or(0);
            self.latest.retain(|_, number| *number > self.omitted_through);
        }
        number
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
