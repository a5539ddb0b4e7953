//! Stores the committed offsets of consumer groups. docs/internals/format.md describes the objects.
//!
//! Each write puts all of a group's offsets in a new object, whose name sorts after the earlier ones. A change is
//! acknowledged only after that write, and the earlier objects are deleted afterwards. Changes that arrive during a
//! write are batched into the next one.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use aws_lc_rs::digest;
use coldlog_common::{
    error::{Context, Error, Kind, Result, bail},
    runtime,
};
use coldlog_core::{index::Archive, throttled_log::log_data_loss};
use coldlog_format::{
    kafka::{LeaderEpoch, Offset, Uuid},
    segment::layout::GROUPS,
};
use coldlog_store::{Filter, Store};
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

/// When the cache has this many groups, it evicts every group except those that are in use or whose last write failed.
const MAX_CACHED_GROUPS: usize = 2_000;
/// The cache also evicts when the stored objects of its groups add up to this size.
const MAX_CACHED_BYTES: usize = 32 << 20;
const MAX_OBJECT_BYTES: usize = 16 << 20;
/// The limit on the object names that are remembered for a group. The limit is reached only if writes or deletes keep
/// failing. The names are then forgotten, and a listing finds the objects to delete.
const MAX_TRACKED_NAMES: usize = 16;
const CONCURRENT_READS: usize = 32;
const VERSION: u32 = 1;

/// A digest of a group's name. The name itself may be too long for an object key, or have unsafe characters.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GroupKey(Uuid);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct CommittedOffset {
    /// The topic id in hex. The offset does not apply to a later topic with the same name.
    pub topic_id: String,
    pub offset: Offset,
    /// The leader epoch of the last record that was consumed, if the client sent it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub leader_epoch: Option<LeaderEpoch>,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub metadata: String,
}

/// A group's offsets, by topic name and partition number.
pub type GroupOffsets = BTreeMap<String, BTreeMap<i32, CommittedOffset>>;

/// The JSON document in a stored object.
#[derive(Serialize, Deserialize)]
struct OffsetsObject<T> {
    version: u32,
    group: String,
    offsets: T,
}

pub enum OffsetChange {
    /// Sets the offsets of some partitions.
    Commit(GroupOffsets),
    /// Removes all of the group's offsets.
    Delete,
}

/// Reads and writes groups' offsets, and caches them in memory.
pub struct OffsetStore {
    archive: Arc<Archive>,
    /// The store from `--group-store`, which replaces the archive's default store.
    group_store: Option<Arc<dyn Store>>,
    prefix: String,
    cache: Mutex<HashMap<GroupKey, Arc<CachedGroup>>>,
}

#[derive(Default)]
struct CachedGroup {
    /// The changes that wait for the next write. Each connection has at most one.
    queue: Mutex<Vec<QueuedChange>>,
    /// The offsets, once they are loaded. The lock serializes the group's reads and writes.
    stored: tokio::sync::Mutex<Option<StoredOffsets>>,
    /// A copy of [`StoredOffsets::bytes`] that can be read without the lock.
    bytes: AtomicUsize,
}

struct QueuedChange {
    change: OffsetChange,
    reply: oneshot::Sender<Result<()>>,
}

#[derive(Default)]
struct StoredOffsets {
    group: String,
    offsets: Arc<GroupOffsets>,
    /// The size of the object that has these offsets.
    bytes: usize,
    /// The sequence number of the last write that was attempted.
    sequence: u64,
    /// The names of the group's objects that may exist, oldest first.
    names: Vec<String>,
    /// Whether `names` is incomplete because it overflowed.
    needs_listing: bool,
    /// Whether the last write failed. The failed write may still have been stored, so the next write must happen even
    /// if the offsets in memory have not changed.
    is_write_uncertain: bool,
}

impl GroupKey {
    pub fn of(group: &str) -> Self {
        let digest = digest::digest(&digest::SHA256, group.as_bytes());
        Self(Uuid(digest.as_ref().first_chunk().copied().unwrap_or_default()))
    }

    /// Returns the hash that selects the group's coordinator.
    pub fn hash(self) -> u64 {
        u128::from_be_bytes(self.0.0) as u64
    }
}

/// The parts of an object's name, which is `<group key>-<sequence>-<random>`.
struct ObjectName {
    key: GroupKey,
    sequence: u64,
}

fn parse_name(name: &str) -> Option<ObjectName> {
    let [key, sequence, _random] = name.split('-').collect::<Vec<_>>()[..] else { return None };
    Some(ObjectName { key: GroupKey(Uuid::from_hex(key)?), sequence: sequence.parse().ok()? })
}

/// Drops every group except those that are in use or whose last write failed.
fn evict_unused(cache: &mut HashMap<GroupKey, Arc<CachedGroup>>) {
    let is_write_uncertain = |cached: &CachedGroup| {
        cached.stored.try_lock().is_ok_and(|stored| stored.as_ref().is_some_and(|stored| stored.is_write_uncertain))
    };
    cache.retain(|_, cached| Arc::strong_count(cached) > 1 || is_write_uncertain(cached));
}

impl CommittedOffset {
    /// Returns the commit that is stored in place of `old`. A consumer that has read nothing since it started commits
    /// its offset again without an epoch, and the stored epoch still applies.
    fn replacing(mut self, old: Option<&Self>) -> Self {
        let same_position = old.filter(|old| old.topic_id == self.topic_id && old.offset == self.offset);
        self.leader_epoch = self.leader_epoch.or(same_position.and_then(|old| old.leader_epoch));
        self
    }
}

impl OffsetChange {
    /// Returns true if applying the change would leave `offsets` as they are.
    fn is_applied_to(&self, offsets: &GroupOffsets) -> bool {
        match self {
            Self::Commit(new) => new.iter().all(|(topic, new)| {
                new.iter().all(|(number, new)| {
                    let old = offsets.get(topic).and_then(|commits| commits.get(number));
                    old == Some(&new.clone().replacing(old))
                })
            }),
            Self::Delete => offsets.is_empty(),
        }
    }
}

impl OffsetStore {
    pub fn new(archive: Arc<Archive>, archive_id: Uuid, group_store: Option<Arc<dyn Store>>) -> Arc<Self> {
        Arc::new(Self {
            archive,
            group_store,
            prefix: format!("{GROUPS}{}/", archive_id.hex()),
            cache: Mutex::default(),
        })
    }

    /// Returns a group's offsets, including every change that was queued before this call. Without those changes, a
    /// partition's next consumer would repeat records.
    pub async fn offsets(self: &Arc<Self>, group: &str) -> Result<Arc<GroupOffsets>> {
        let key = GroupKey::of(group);
        if !self.cached_group(key).queue.lock().is_empty() {
            // An empty commit completes after the queued changes.
            self.apply(group, OffsetChange::Commit(GroupOffsets::new())).await?;
        }
        Ok(self.read(key).await?.offsets)
    }

    /// Returns the names of the groups that have offsets and whose key passes `is_wanted`.
    pub async fn group_names(&self, is_wanted: impl Fn(GroupKey) -> bool) -> Result<Vec<String>> {
        let mut keys: Vec<_> =
            self.list(Filter::All).await?.iter().filter_map(|name| Some(parse_name(name)?.key)).collect();
        keys.dedup();
        keys.retain(|key| is_wanted(*key));
        let read = |key| async move {
            match self.read(key).await {
                // One damaged group must not hide the others.
                Err(error) if error.kind == Kind::DataLoss => {
                    log_data_loss(&error);
                    Ok(None)
                }
                result => result.map(|object| (!object.offsets.is_empty()).then_some(object.group)),
            }
        };
        let all: Vec<_> = stream::iter(keys).map(read).buffered(CONCURRENT_READS).try_collect().await?;
        Ok(all.into_iter().flatten().collect())
    }

    /// Queues a change, and returns a future for its result. Changes are stored in the order of the calls, whether or
    /// not the future is awaited.
    pub fn apply(self: &Arc<Self>, group: &str, change: OffsetChange) -> impl Future<Output = Result<()>> + use<> {
        let offset_store = self.clone();
        let group = group.to_owned();
        let (reply, result) = oneshot::channel();
        let cached = self.cached_group(GroupKey::of(&group));
        cached.queue.lock().push(QueuedChange { change, reply });
        tokio::spawn(async move { offset_store.write_queue(&cached, &group, &mut *cached.stored.lock().await).await });
        async { result.await.map_err(|error| Error::new(Kind::Unavailable, error))? }
    }

    async fn read(&self, key: GroupKey) -> Result<OffsetsObject<Arc<GroupOffsets>>> {
        let cached = self.cached_group(key);
        let mut stored = cached.stored.lock().await;
        let stored = self.load(key, &mut stored).await?;
        self.record_size(&cached, stored.bytes);
        Ok(OffsetsObject { version: VERSION, group: stored.group.clone(), offsets: stored.offsets.clone() })
    }

    fn cached_group(&self, key: GroupKey) -> Arc<CachedGroup> {
        let mut cache = self.cache.lock();
        if cache.len() >= MAX_CACHED_GROUPS && !cache.contains_key(&key) {
            evict_unused(&mut cache);
        }
        cache.entry(key).or_default().clone()
    }

    /// Records the size of a group's offsets, and evicts groups if that takes the cache over its limit.
    fn record_size(&self, cached: &CachedGroup, bytes: usize) {
        if cached.bytes.swap(bytes, Ordering::Relaxed) < bytes {
            let mut cache = self.cache.lock();
            if cache.values().map(|cached| cached.bytes.load(Ordering::Relaxed)).sum::<usize>() > MAX_CACHED_BYTES {
                evict_unused(&mut cache);
            }
        }
    }

    fn store(&self) -> Arc<dyn Store> {
        self.group_store.clone().unwrap_or_else(|| self.archive.stores.default_store())
    }

    async fn list(&self, filter: Filter<'_>) -> Result<Vec<String>> {
        let mut names = self.store().list(&self.prefix, filter).await?;
        names.retain(|name| parse_name(name).is_some());
        if names.is_empty() && self.group_store.is_none() {
            // An empty listing must not hide that the whole archive is missing.
            self.archive.stores.check_marker().await?;
        }
        Ok(names)
    }

    /// Fills `stored` from the group's newest object, unless it is already loaded.
    async fn load<'a>(&self, key: GroupKey, stored: &'a mut Option<StoredOffsets>) -> Result<&'a mut StoredOffsets> {
        if let Some(stored) = stored {
            return Ok(stored);
        }
        let store = self.store();
        let names = self.list(Filter::StartingWith(&key.0.hex())).await?;
        let Some(newest) = names.last() else { return Ok(stored.insert(StoredOffsets::default())) };
        let sequence = parse_name(newest).map_or(0, |name| name.sequence);
        let name = format!("{}{newest}", self.prefix);
        let bytes = match store.read(&name).await {
            // Another process has just replaced the object, so a retry finds its successor.
            Err(error) if error.kind == Kind::NotFound => return Err(error.with_kind(Kind::Unavailable)),
            bytes => bytes?,
        };
        match serde_json::from_slice(&bytes) {
            Ok(OffsetsObject { version: VERSION, group, offsets }) => Ok(stored.insert(StoredOffsets {
                group,
                offsets: Arc::new(offsets),
                bytes: bytes.len(),
                sequence,
                names,
                ..StoredOffsets::default()
            })),
            _ => bail!(
                DataLoss,
                "cannot read the offsets in {store}/{name}; upgrade this coldlog, or delete that object"
            ),
        }
    }

    /// Stores all queued changes in one write, and sends each of them the result.
    async fn write_queue(&self, cached: &CachedGroup, group: &str, stored: &mut Option<StoredOffsets>) {
        let queue = std::mem::take(&mut *cached.queue.lock());
        let (changes, replies): (Vec<_>, Vec<_>) =
            queue.into_iter().map(|queued| (queued.change, queued.reply)).unzip();
        if changes.is_empty() {
            return;
        }
        let result = async { self.write(group, self.load(GroupKey::of(group), stored).await?, changes).await }.await;
        replies.into_iter().for_each(|reply| drop(reply.send(result.clone())));
        self.record_size(cached, stored.as_ref().map_or(0, |stored| stored.bytes));
        if let (Ok(()), Some(stored)) = (result, stored) {
            self.delete_old_objects(stored).await;
        }
    }

    async fn write(&self, group: &str, stored: &mut StoredOffsets, changes: Vec<OffsetChange>) -> Result<()> {
        // Skip a write that changes nothing, because an idle consumer commits the same offsets every few seconds.
        if !stored.is_write_uncertain && changes.iter().all(|change| change.is_applied_to(&stored.offsets)) {
            return Ok(());
        }
        let mut offsets = GroupOffsets::clone(&stored.offsets);
        for change in changes {
            match change {
                OffsetChange::Commit(new) => {
                    for (topic, new) in new {
                        let commits = offsets.entry(topic).or_default();
                        for (number, new) in new {
                            commits.insert(number, new.replacing(commits.get(&number)));
                        }
                    }
                }
                OffsetChange::Delete => offsets.clear(),
            }
        }
        let body = serde_json::to_vec(&OffsetsObject { version: VERSION, group: group.into(), offsets: &offsets });
        let body = body.map_err(|error| Error::new(Kind::Invalid, error))?;
        if body.len() > MAX_OBJECT_BYTES {
            bail!(Invalid, "the offsets of group {group:?} would exceed the limit of {} MiB", MAX_OBJECT_BYTES >> 20);
        }
        let bytes = body.len();
        stored.sequence += 1;
        let name = format!("{}-{:020}-{:016x}", GroupKey::of(group).0.hex(), stored.sequence, runtime::random());
        stored.names.push(name.clone());
        if stored.names.len() > MAX_TRACKED_NAMES {
            stored.names.clear();
            stored.needs_listing = true;
        }
        stored.is_write_uncertain = true;
        self.store()
            .put(&format!("{}{name}", self.prefix), body.into())
            .await
            .context(format_args!("group {group:?}"))?;
        stored.group = group.into();
        stored.offsets = Arc::new(offsets);
        stored.bytes = bytes;
        stored.is_write_uncertain = false;
        Ok(())
    }

    /// Deletes the superseded objects, and also the newest one if the group has no offsets left.
    ///
    /// The oldest object goes first, and the first failure ends the loop. Otherwise an old object could become the
    /// newest one, and bring back a deleted group's offsets.
    async fn delete_old_objects(&self, stored: &mut StoredOffsets) {
        if stored.needs_listing {
            let Ok(names) = self.list(Filter::StartingWith(&GroupKey::of(&stored.group).0.hex())).await else { return };
            stored.names = names;
            stored.needs_listing = false;
        }
        let kept = usize::from(!stored.offsets.is_empty());
        while stored.names.len() > kept
            && self.store().delete(&format!("{}{}", self.prefix, stored.names[0])).await.is_ok()
        {
            stored.names.remove(0);
        }
    }
}
