//! The contents of the simulated stores, the operations that were acknowledged, and the invariants that relate the two.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    hash::{DefaultHasher, Hash, Hasher},
};

use bytes::Bytes;
use coldlog_common::runtime;
use coldlog_format::{
    kafka::{LeaderEpoch, Offset, PartitionId},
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
use crate::index::IndexView;

/// The state that all processes of one run share.
pub struct Environment {
    pub bug: Option<Bug>,
    pub state: Mutex<EnvironmentState>,
}

#[derive(Default)]
pub struct EnvironmentState {
    /// The objects of the default store and of the second store, by key.
    pub stores: [BTreeMap<String, StoredObject>; 2],
    /// One request in this many gets a fault. 0 disables faults.
    pub fault_odds: i64,
    /// The acknowledged operations of each partition.
    pub expected: BTreeMap<PartitionId, ExpectedState>,
    /// The first body that was written to each store and key. Objects are immutable, so later writes must match it.
    contents: BTreeMap<(usize, String), Bytes>,
    /// A cache of the parsed index names.
    parsed: HashMap<String, ParsedName>,
    trace: DefaultHasher,
    /// The first violation. It is recorded here because a panic in a spawned task would go unnoticed.
    violation: Option<String>,
}

#[derive(Clone)]
pub struct StoredObject {
    pub body: Bytes,
    pub modified_ms: i64,
}

struct ParsedName {
    name: IndexName,
    /// The keys of the `.log` and `.meta` objects, if the name is a segment's entry.
    object_keys: [String; 2],
}

/// The state that one partition must have, according to the operations that were acknowledged.
#[derive(Default)]
pub struct ExpectedState {
    /// The segments whose upload was acknowledged, and whose deletion has not been requested.
    pub stored: BTreeSet<SegmentKey>,
    /// The segments whose deletion was acknowledged.
    pub deleted: BTreeSet<SegmentKey>,
    /// The log starts that were acknowledged, or were ever in the index.
    pub log_starts: BTreeSet<LogStart>,
    /// The log starts that a leader requested.
    pub requested: BTreeSet<LogStart>,
    /// Every segment that was ever in the index.
    indexed: BTreeSet<Entry>,
}

impl ExpectedState {
    /// Returns true if a log start erases the record with this offset and leader epoch.
    pub fn is_erased(&self, offset: Offset, epoch: LeaderEpoch) -> bool {
        self.log_starts.iter().any(|start| offset < start.offset && epoch <= start.epoch)
    }

    /// Returns true if a leader requested the log start, or if retention could have chosen it. Retention can expire
    /// only records that were archived.
    fn is_justified(&self, start: LogStart) -> bool {
        let covers_start = |entry: &Entry| {
            entry.key.end >= start.offset && (entry.first_epoch..=entry.key.last_epoch).contains(&start.epoch)
        };
        self.requested.contains(&start) || self.indexed.iter().any(covers_start)
    }
}

impl Environment {
    /// Records a violation with this description unless `holds` is true.
    pub fn expect(&self, holds: bool, describe: impl FnOnce() -> String) {
        self.state.lock().expect(holds, describe);
    }

    /// Updates a partition's expected state after an acknowledgement, and checks the invariants immediately.
    pub fn update_expected<T>(&self, partition: &PartitionId, update: impl FnOnce(&mut ExpectedState) -> T) {
        let mut state = self.state.lock();
        update(state.expected.entry(partition.clone()).or_default());
        state.check(partition);
    }

    /// Panics if an invariant was violated, and otherwise returns the hash of the run.
    pub fn finish(&self) -> u64 {
        let state = self.state.lock();
        if let Some(violation) = &state.violation {
            panic!("{violation}");
        }
        state.trace.finish()
    }
}

impl EnvironmentState {
    /// Adds an event and the current time to the hash of the run.
    pub fn trace(&mut self, event: impl Hash) {
        (runtime::now_ms(), event).hash(&mut self.trace);
    }

    /// Writes an object, or deletes it if `body` is `None`, and then checks the invariants.
    pub fn write(&mut self, store: usize, key: &str, body: Option<Bytes>) {
        tracing::debug!(at = runtime::now_ms(), store, key, "{}", if body.is_some() { "put" } else { "delete" });
        self.trace((store, key, body.is_some()));
        if let Some(body) = body {
            let is_same = *self.contents.entry((store, key.into())).or_insert(body.clone()) == body;
            self.expect(is_same, || format!("{key} was written with two contents"));
            self.stores[store].insert(key.into(), StoredObject { body, modified_ms: runtime::now_ms() });
        } else {
            self.stores[store].remove(key);
        }
        let ["index" | "data", topic, .., name] = key.split('/').collect::<Vec<_>>()[..] else { return };
        let partition = partition_of(topic.trim_matches('_'));
        self.expect(partition.topic.as_str() != FOREIGN_TOPIC, || format!("a second cluster wrote {key}"));
        if let Some(parsed) = IndexName::parse(name) {
            match (parsed, self.expected.get_mut(&partition).filter(|_| key.starts_with("index/"))) {
                (IndexName::Live(entry), Some(expected)) => drop(expected.indexed.insert(entry)),
                (IndexName::Fact(PartitionFact::Trim(start)), Some(expected)) => {
                    expected.log_starts.insert(start);
                    let is_justified = expected.is_justified(start);
                    self.expect(is_justified, || format!("the log start {key} was not requested"));
                }
                _ => {}
            }
            let objects = match &parsed {
                IndexName::Live(entry) => DataName::of(entry).map(|name| name.key(&partition)),
                _ => Default::default(),
            };
            self.parsed.insert(name.into(), ParsedName { name: parsed, object_keys: objects });
        }
        // Adding a data object cannot violate an invariant.
        if self.expected.contains_key(&partition) && !(key.starts_with("data/") && self.stores[store].contains_key(key))
        {
            self.check(&partition);
        }
    }

    pub fn names_in<'a>(&'a self, store: usize, prefix: &str) -> impl Iterator<Item = &'a str> + use<'a> {
        let prefix = prefix.to_owned();
        self.stores[store].range(prefix.clone()..).map_while(move |(key, _)| key.strip_prefix(&prefix))
    }

    /// Returns the index that a new process would read from the store.
    pub fn view(&self, partition: &PartitionId) -> IndexView {
        IndexView::from_names(self.names_in(0, &Tree::Index.partition(partition)).map(|name| self.parsed[name].name))
    }

    /// Checks that no acknowledged segment or log start is lost, that no deleted segment is back, and that every
    /// segment copy in use has its `.log` and `.meta` objects.
    fn check(&mut self, partition: &PartitionId) {
        let view = self.view(partition);
        let expected = &self.expected[partition];
        let is_needed = |key: &SegmentKey| !expected.is_erased(key.end - 1, key.last_epoch);
        let lost = expected.stored.iter().find(|key| view.get(key).is_none() && is_needed(key));
        let forgotten =
            expected.log_starts.iter().find(|start| !view.facts().trims().iter().any(|it| it.includes(start)));
        let revived = expected.deleted.iter().find(|key| view.get(key).is_some());
        let names = self.names_in(0, &Tree::Index.partition(partition));
        let incomplete = names.map(|name| &self.parsed[name]).find_map(|ParsedName { name, object_keys }| match name {
            IndexName::Live(entry) if view.get(&entry.key) == Some(entry) => {
                let objects = &self.stores[usize::from(entry.store != StoreId::DEFAULT)];
                (!object_keys.iter().all(|key| objects.contains_key(key))).then_some(entry)
            }
            _ => None,
        });
        let violation = (lost.map(|key| format!("acknowledged {key:?} is not in the index")))
            .or(revived.map(|key| format!("deleted {key:?} is back")))
            .or(incomplete.map(|entry| format!("{entry:?} is in use, but lacks an object")))
            .or(forgotten.map(|start| format!("the log start {start:?} is forgotten")));
        self.expect(violation.is_none(), || format!("{partition}: {}", violation.unwrap_or_default()));
    }

    fn expect(&mut self, holds: bool, describe: impl FnOnce() -> String) {
        if !holds && self.violation.is_none() {
            let violation = self.violation.insert(describe());
            tracing::error!(at = runtime::now_ms(), "{violation}");
        }
    }
}
