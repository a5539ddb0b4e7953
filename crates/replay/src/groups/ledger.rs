//! Groups' committed offsets in the store. docs/format.md has the layout.
//!
//! A change writes all of a group's offsets under a new name, which sorts after the others, and is acknowledged only
//! then. The older names are deleted afterwards. Changes that arrive during a write share the next one.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use aws_lc_rs::digest;
use coldlog_common::{
    error::{Context, Error, Kind, Result, bail},
    runtime,
};
use coldlog_core::{auth::log_data_loss, index::Archive};
use coldlog_format::{kafka::Uuid, segment::layout::GROUPS};
use coldlog_store::{Filter, Store};
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

/// At this many, those not in use are forgotten, and read again when next asked for.
const MAX_LOADED: usize = 2_000;
const MAX_OBJECT_BYTES: usize = 16 << 20;
/// Where writes or deletions keep failing, names are no longer remembered, but listed when it is time to delete them.
const MAX_NAMES: usize = 16;
const PARALLEL_READS: usize = 32;
const VERSION: u32 = 1;

/// A digest of a group's name, which may be too long or too odd for a key.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GroupKey(Uuid);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Commit {
    /// In hex. An offset means nothing in a later topic of the same name.
    pub topic_id: String,
    pub offset: i64,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub metadata: String,
}

/// By topic and partition.
pub type Offsets = BTreeMap<String, BTreeMap<i32, Commit>>;

#[derive(Serialize, Deserialize)]
struct Object<T> {
    version: u32,
    group: String,
    offsets: T,
}

pub enum Change {
    Commit(Offsets),
    Delete,
}

pub struct Ledgers {
    archive: Arc<Archive>,
    own_store: Option<Arc<dyn Store>>,
    folder: String,
    loaded: Mutex<HashMap<GroupKey, Arc<Ledger>>>,
}

#[derive(Default)]
struct Ledger {
    /// One for each connection at most.
    queue: Mutex<Vec<(Change, oneshot::Sender<Result<()>>)>>,
    stored: tokio::sync::Mutex<Option<Stored>>,
}

#[derive(Default)]
struct Stored {
    group: String,
    offsets: Arc<Offsets>,
    /// Of the last write that was tried.
    number: u64,
    /// Those that may exist, oldest first.
    names: Vec<String>,
    has_lost_track: bool,
    /// A write that failed may have landed, so the next is due even if it changes nothing.
    is_in_doubt: bool,
}

impl GroupKey {
    pub fn of(group: &str) -> Self {
        let digest = digest::digest(&digest::SHA256, group.as_bytes());
        Self(Uuid(digest.as_ref().first_chunk().copied().unwrap_or_default()))
    }

    pub fn hash(self) -> u64 {
        u128::from_be_bytes(self.0.0) as u64
    }
}

fn parse_name(name: &str) -> Option<(GroupKey, u64)> {
    let [key, number, _random] = name.split('-').collect::<Vec<_>>()[..] else { return None };
    Some((GroupKey(Uuid::from_hex(key)?), number.parse().ok()?))
}

impl Ledgers {
    pub fn new(archive: Arc<Archive>, archive_id: Uuid, own_store: Option<Arc<dyn Store>>) -> Arc<Self> {
        Arc::new(Self {
            archive,
            own_store,
            folder: format!("{GROUPS}{}/", archive_id.hex()),
            loaded: Mutex::default(),
        })
    }

    /// With every change that was taken before this call, or a partition's next owner would repeat records.
    pub async fn offsets(self: &Arc<Self>, group: &str) -> Result<Arc<Offsets>> {
        let key = GroupKey::of(group);
        if !self.ledger(key).queue.lock().is_empty() {
            self.change(group, Change::Commit(Offsets::new())).await?;
        }
        Ok(self.read(key).await?.1)
    }

    /// Of the groups that have offsets.
    pub async fn names(&self, is_wanted: impl Fn(GroupKey) -> bool) -> Result<Vec<String>> {
        let mut keys: Vec<_> =
            self.list(Filter::All).await?.iter().filter_map(|name| Some(parse_name(name)?.0)).collect();
        keys.dedup();
        keys.retain(|key| is_wanted(*key));
        let read = |key| async move {
            match self.read(key).await {
                // One damaged group must not hide the others.
                Err(error) if error.kind == Kind::DataLoss => {
                    log_data_loss(&error);
                    Ok(Default::default())
                }
                read => read,
            }
        };
        let all: Vec<_> = stream::iter(keys).map(read).buffered(PARALLEL_READS).try_collect().await?;
        Ok(all.into_iter().filter(|(_, offsets)| !offsets.is_empty()).map(|(group, _)| group).collect())
    }

    /// Changes are stored in the order of the calls, whether or not anyone waits for the outcome.
    pub fn change(self: &Arc<Self>, group: &str, change: Change) -> impl Future<Output = Result<()>> + use<> {
        let ledgers = self.clone();
        let group = group.to_owned();
        let (reply, outcome) = oneshot::channel();
        let ledger = self.ledger(GroupKey::of(&group));
        ledger.queue.lock().push((change, reply));
        tokio::spawn(async move { ledgers.store_queue(&ledger, &group, &mut *ledger.stored.lock().await).await });
        async { outcome.await.map_err(|error| Error::new(Kind::Unavailable, error))? }
    }

    async fn read(&self, key: GroupKey) -> Result<(String, Arc<Offsets>)> {
        let ledger = self.ledger(key);
        let mut stored = ledger.stored.lock().await;
        let stored = self.loaded(key, &mut stored).await?;
        Ok((stored.group.clone(), stored.offsets.clone()))
    }

    fn ledger(&self, key: GroupKey) -> Arc<Ledger> {
        let mut loaded = self.loaded.lock();
        if loaded.len() >= MAX_LOADED && !loaded.contains_key(&key) {
            let is_in_doubt =
                |ledger: &Ledger| ledger.stored.try_lock().is_ok_and(|it| it.as_ref().is_some_and(|it| it.is_in_doubt));
            loaded.retain(|_, ledger| Arc::strong_count(ledger) > 1 || is_in_doubt(ledger));
        }
        loaded.entry(key).or_default().clone()
    }

    fn store(&self) -> Arc<dyn Store> {
        self.own_store.clone().unwrap_or_else(|| self.archive.default_store())
    }

    async fn list(&self, filter: Filter<'_>) -> Result<Vec<String>> {
        let mut names = self.store().list(&self.folder, filter).await?;
        names.retain(|name| parse_name(name).is_some());
        if names.is_empty() && self.own_store.is_none() {
            self.archive.check().await?;
        }
        Ok(names)
    }

    async fn loaded<'a>(&self, key: GroupKey, stored: &'a mut Option<Stored>) -> Result<&'a mut Stored> {
        if let Some(stored) = stored {
            return Ok(stored);
        }
        let store = self.store();
        let names = self.list(Filter::StartingWith(&key.0.hex())).await?;
        let Some(newest) = names.last() else { return Ok(stored.insert(Stored::default())) };
        let number = parse_name(newest).map_or(0, |(_, number)| number);
        let name = format!("{}{newest}", self.folder);
        // Its absence would mean that another process has just replaced it.
        let bytes = store.read(&name).await.map_err(|error| error.with_kind(Kind::Unavailable))?;
        match serde_json::from_slice(&bytes) {
            Ok(Object { version: VERSION, group, offsets }) => {
                Ok(stored.insert(Stored { group, offsets: Arc::new(offsets), number, names, ..Stored::default() }))
            }
            _ => bail!(
                DataLoss,
                "cannot read the offsets in {store}/{name}; upgrade this coldlog, or delete that object"
            ),
        }
    }

    async fn store_queue(&self, ledger: &Ledger, group: &str, stored: &mut Option<Stored>) {
        let (changes, replies): (Vec<_>, Vec<_>) = std::mem::take(&mut *ledger.queue.lock()).into_iter().unzip();
        if changes.is_empty() {
            return;
        }
        let outcome = async { self.write(group, self.loaded(GroupKey::of(group), stored).await?, changes).await }.await;
        replies.into_iter().for_each(|reply| drop(reply.send(outcome.clone())));
        if let (Ok(()), Some(stored)) = (outcome, stored) {
            self.tidy(stored).await;
        }
    }

    async fn write(&self, group: &str, stored: &mut Stored, changes: Vec<Change>) -> Result<()> {
        let mut offsets = Offsets::clone(&stored.offsets);
        for change in changes {
            match change {
                Change::Commit(new) => {
                    new.into_iter().for_each(|(topic, new)| offsets.entry(topic).or_default().extend(new))
                }
                Change::Delete => offsets.clear(),
            }
        }
        // An idle consumer commits the same offsets every few seconds.
        if offsets == *stored.offsets && !stored.is_in_doubt {
            return Ok(());
        }
        let body = serde_json::to_vec(&Object { version: VERSION, group: group.into(), offsets: &offsets });
        let body = body.map_err(|error| Error::new(Kind::Invalid, error))?;
        if body.len() > MAX_OBJECT_BYTES {
            bail!(Invalid, "the offsets of group {group:?} would take over {} MiB", MAX_OBJECT_BYTES >> 20);
        }
        stored.number += 1;
        let name = format!("{}-{:020}-{:016x}", GroupKey::of(group).0.hex(), stored.number, runtime::random());
        stored.names.push(name.clone());
        if stored.names.len() > MAX_NAMES {
            stored.names.clear();
            stored.has_lost_track = true;
        }
        stored.is_in_doubt = true;
        self.store()
            .put(&format!("{}{name}", self.folder), body.into())
            .await
            .context(format_args!("group {group:?}"))?;
        (stored.group, stored.offsets, stored.is_in_doubt) = (group.into(), Arc::new(offsets), false);
        Ok(())
    }

    /// Oldest first, so that a deleted group's old offsets never become the newest.
    async fn tidy(&self, stored: &mut Stored) {
        if stored.has_lost_track {
            let Ok(names) = self.list(Filter::StartingWith(&GroupKey::of(&stored.group).0.hex())).await else { return };
            (stored.names, stored.has_lost_track) = (names, false);
        }
        let kept = usize::from(!stored.offsets.is_empty());
        while stored.names.len() > kept
            && self.store().delete(&format!("{}{}", self.folder, stored.names[0])).await.is_ok()
        {
            stored.names.remove(0);
        }
    }
}
