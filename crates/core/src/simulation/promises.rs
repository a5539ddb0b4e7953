//! The stores' contents, what callers have been told, and the promises that tie the two together.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    hash::{DefaultHasher, Hash, Hasher},
};

use bytes::Bytes;
use coldlog_common::runtime;
use coldlog_format::{
    kafka::PartitionId,
    segment::{
        Entry, IndexName, LogStart, PartitionFact, SegmentKey, StoreId,
        layout::{DataName, Tree},
    },
};
use parking_lot::Mutex;

use super::{
    Bug,
    cluster::{FOREIGN_TOPIC, partition_of},
};
use crate::index::View;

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
    /// The log starts that were acknowledged, or ever stood in the index.
    pub log_starts: BTreeSet<LogStart>,
    /// The log starts that a leader asked for.
    pub asked: BTreeSet<LogStart>,
    /// Every segment that was ever in the index.
    indexed: BTreeSet<Entry>,
}

impl Told {
    /// True if a log start erases the record that has this offset and leader epoch.
    pub fn is_erased(&self, offset: i64, epoch: i32) -> bool {
        self.log_starts.iter().any(|start| offset < start.offset && epoch <= start.epoch)
    }

    /// Retention can expire only records that the archive has had.
    fn is_justified(&self, start: LogStart) -> bool {
        let had_it = |entry: &Entry| {
            entry.key.end >= start.offset && (entry.first_epoch..=entry.key.last_epoch).contains(&start.epoch)
        };
        self.asked.contains(&start) || self.indexed.iter().any(had_it)
    }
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
        (runtime::now_ms(), event).hash(&mut self.trace);
    }

    pub fn write(&mut self, store: usize, key: &str, body: Option<Bytes>) {
        tracing::debug!(at = runtime::now_ms(), store, key, "{}", if body.is_some() { "put" } else { "delete" });
        self.trace((store, key, body.is_some()));
        if let Some(body) = body {
            let is_same = *self.contents.entry((store, key.into())).or_insert(body.clone()) == body;
            self.expect(is_same, || format!("{key} was written with two contents"));
            self.stores[store].insert(key.into(), (body, runtime::now_ms()));
        } else {
            self.stores[store].remove(key);
        }
        let ["index" | "data", topic, .., name] = key.split('/').collect::<Vec<_>>()[..] else { return };
        let partition = partition_of(topic.trim_matches('_'));
        self.expect(partition.topic.as_str() != FOREIGN_TOPIC, || format!("a second cluster wrote {key}"));
        if let Some(parsed) = IndexName::parse(name) {
            match (parsed, self.told.get_mut(&partition).filter(|_| key.starts_with("index/"))) {
                (IndexName::Live(entry), Some(told)) => drop(told.indexed.insert(entry)),
                (IndexName::Fact(PartitionFact::Trim(start)), Some(told)) => {
                    told.log_starts.insert(start);
                    let is_justified = told.is_justified(start);
                    self.expect(is_justified, || format!("nobody asked for {key}"));
                }
                _ => {}
            }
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
        let view = self.view(partition);
        let told = &self.told[partition];
        let is_needed = |key: &SegmentKey| !told.is_erased(key.end - 1, key.last_epoch);
        let lost = told.stored.iter().find(|key| view.get(key).is_none() && is_needed(key));
        let forgotten = told.log_starts.iter().find(|told| !view.facts().trims().iter().any(|it| it.includes(told)));
        let revived = told.deleted.iter().find(|key| view.get(key).is_some());
        let names = self.names_in(0, &Tree::Index.partition(partition));
        let hollow = names.map(|name| &self.parsed[name]).find_map(|(name, keys)| match name {
            IndexName::Live(entry) if view.get(&entry.key) == Some(entry) => {
                let objects = &self.stores[usize::from(entry.store != StoreId::DEFAULT)];
                (!keys.iter().all(|key| objects.contains_key(key))).then_some(entry)
            }
            _ => None,
        });
        let broken = (lost.map(|key| format!("acknowledged {key:?} is not in the index")))
            .or(revived.map(|key| format!("deleted {key:?} is back")))
            .or(hollow.map(|entry| format!("{entry:?} is in use, but lacks an object")))
            .or(forgotten.map(|start| format!("the log start {start:?} is forgotten")));
        self.expect(broken.is_none(), || format!("{partition}: {}", broken.unwrap_or_default()));
    }

    fn expect(&mut self, holds: bool, promise: impl FnOnce() -> String) {
        if !holds && self.broken.is_none() {
            let broken = self.broken.insert(promise());
            tracing::error!(at = runtime::now_ms(), "{broken}");
        }
    }
}
