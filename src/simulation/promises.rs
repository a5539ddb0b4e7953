//! The stores' contents, what callers have been told, and the promises that tie the two together.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    hash::{DefaultHasher, Hash, Hasher},
};

use bytes::Bytes;
use parking_lot::Mutex;

use super::{Bug, cluster::partition_of};
use crate::{
    ambient,
    index::View,
    kafka::PartitionId,
    segment::{
        IndexName, SegmentKey, StoreId,
        layout::{DataName, Tree},
    },
};

pub struct World {
    pub bug: Option<Bug>,
    pub state: Mutex<State>,
}

#[derive(Default)]
pub struct State {
    /// The default store and the other: each object, and when it was written.
    pub stores: [BTreeMap<String, (Bytes, i64)>; 2],
    /// One request in this many meets a fault; 0 for none.
    pub fault_odds: i64,
    pub told: BTreeMap<PartitionId, Told>,
    /// The first content of every name that was ever written.
    contents: BTreeMap<(usize, String), Bytes>,
    /// Each index name, parsed once, with the keys of its objects.
    parsed: HashMap<String, (IndexName, [String; 2])>,
    trace: DefaultHasher,
    /// A panic inside a spawned task would go unseen, so the first broken promise waits here.
    broken: Option<String>,
}

#[derive(Default)]
pub struct Told {
    /// Acknowledged, and not asked to be deleted since.
    pub stored: BTreeSet<SegmentKey>,
    pub deleted: BTreeSet<SegmentKey>,
    /// The highest that was acknowledged, or ever stood in the store.
    pub log_start: i64,
}

impl World {
    pub fn expect(&self, holds: bool, promise: impl FnOnce() -> String) {
        self.state.lock().expect(holds, promise);
    }

    /// Notes an acknowledgement, which has to be true at once.
    pub fn tell<T>(&self, partition: &PartitionId, note: impl FnOnce(&mut Told) -> T) {
        let mut state = self.state.lock();
        note(state.told.entry(partition.clone()).or_default());
        state.check(partition);
    }

    pub fn verdict(&self) -> u64 {
        let state = self.state.lock();
        if let Some(broken) = &state.broken {
            panic!("{broken}");
        }
        state.trace.finish()
    }
}

impl State {
    pub fn trace(&mut self, event: impl Hash) {
        (ambient::now_ms(), event).hash(&mut self.trace);
    }

    pub fn write(&mut self, store: usize, key: &str, body: Option<Bytes>) {
        tracing::debug!(at = ambient::now_ms(), store, key, "{}", if body.is_some() { "put" } else { "delete" });
        self.trace((store, key, body.is_some()));
        if let Some(body) = body {
            let is_same = *self.contents.entry((store, key.into())).or_insert(body.clone()) == body;
            self.expect(is_same, || format!("{key} was written with two contents"));
            self.stores[store].insert(key.into(), (body, ambient::now_ms()));
        } else {
            self.stores[store].remove(key);
        }
        let ["index" | "data", topic, .., name] = key.split('/').collect::<Vec<_>>()[..] else { return };
        let partition = partition_of(topic.trim_matches('_'));
        if let Some(parsed) = IndexName::parse(name) {
            let objects = match &parsed {
                IndexName::Live(entry) => DataName::of(entry).map(|name| name.key(&partition)),
                _ => Default::default(),
            };
            self.parsed.insert(name.into(), (parsed, objects));
        }
        // More data breaks no promise.
        if self.told.contains_key(&partition) && !(key.starts_with("data/") && self.stores[store].contains_key(key)) {
            self.check(&partition);
        }
    }

    pub fn names_in<'a>(&'a self, store: usize, folder: &str) -> impl Iterator<Item = &'a str> + use<'a> {
        let folder = folder.to_owned();
        self.stores[store].range(folder.clone()..).map_while(move |(key, _)| key.strip_prefix(&folder))
    }

    /// What a process that has only the store would find.
    pub fn view(&self, partition: &PartitionId) -> View {
        View::of(self.names_in(0, &Tree::Index.partition(partition)).map(|name| self.parsed[name].0))
    }

    fn check(&mut self, partition: &PartitionId) {
        let (view, told) = (self.view(partition), &self.told[partition]);
        let log_start = view.log_start().unwrap_or(0);
        let lost = told.stored.iter().find(|key| key.end > log_start && view.get(key).is_none());
        let revived = told.deleted.iter().find(|key| view.get(key).is_some());
        let names = self.names_in(0, &Tree::Index.partition(partition));
        let hollow = names.map(|name| &self.parsed[name]).find_map(|(name, keys)| match name {
            IndexName::Live(entry) if entry.key.end > log_start && view.get(&entry.key) == Some(entry) => {
                let objects = &self.stores[usize::from(entry.store != StoreId::DEFAULT)];
                (!keys.iter().all(|key| objects.contains_key(key))).then_some(entry)
            }
            _ => None,
        });
        let broken = (lost.map(|key| format!("acknowledged {key:?} is not in the index")))
            .or(revived.map(|key| format!("deleted {key:?} is back")))
            .or(hollow.map(|entry| format!("{entry:?} is in use, but lacks an object")))
            .or((log_start < told.log_start).then(|| format!("the log start is {log_start}, not {}", told.log_start)));
        self.expect(broken.is_none(), || format!("{partition}: {}", broken.unwrap_or_default()));
        self.told.entry(partition.clone()).and_modify(|told| told.log_start = told.log_start.max(log_start));
    }

    fn expect(&mut self, holds: bool, promise: impl FnOnce() -> String) {
        if !holds && self.broken.is_none() {
            let broken = self.broken.insert(promise());
            tracing::error!(at = ambient::now_ms(), "{broken}");
        }
    }
}
