//! What operators have changed at run time, and the limits that follow from it.
//!
//! Each change is a record in the default store, and each process lists them and adds them up. A record that has been
//! read is forgotten only once a later one has superseded it, since an override may be all that encrypts a topic or
//! keeps its data. For the same reason nothing is written or deleted on a reading that is old, or that had to leave a
//! stored record out.

mod history;
mod limiter;
mod record;
mod state;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use coldlog_api::v1;
use coldlog_common::{
    error::{Context, Error, Kind, Result, bail},
    runtime,
};
use coldlog_format::{
    kafka::{PartitionId, Topic},
    segment::layout::RECORDS,
};
use coldlog_store::Filter;
use futures::{StreamExt, TryStreamExt, stream};
pub use limiter::{Demand, Limiter, Limits, Scope};
use parking_lot::Mutex;
pub use record::{ADMINISTRATIVE, Action, QUOTA_EXCEEDED, Record, Seek, Target};
pub use state::State;
use tokio::time::Instant;

use crate::{index::Archive, policy::Rates};

const PARALLEL_READS: usize = 32;
const STALE_AFTER_INTERVALS: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ControlSettings {
    pub interval: Duration,
    /// The percentage of a log dir's disk that a quota's pause leaves free.
    pub disk_floor: f64,
    /// For the whole process.
    pub rates: Rates,
}

pub struct Control {
    pub uploads: Limiter,
    pub downloads: Limiter,
    /// None in a command.
    pub sidecar: Option<String>,
    archive: Arc<Archive>,
    settings: Mutex<ControlSettings>,
    /// With when its last listing began.
    state: Mutex<(Arc<State>, Option<Instant>)>,
    /// A flush lifts the limits from the segments that begin below these offsets.
    flushing: Mutex<BTreeMap<PartitionId, i64>>,
}

impl Control {
    pub fn new(archive: Arc<Archive>, settings: ControlSettings, sidecar: Option<String>) -> Arc<Self> {
        let (uploads, downloads, state, flushing) = Default::default();
        Arc::new(Self { uploads, downloads, sidecar, archive, settings: Mutex::new(settings), state, flushing })
    }

    pub fn settings(&self) -> ControlSettings {
        *self.settings.lock()
    }

    pub fn replace_settings(&self, settings: ControlSettings) {
        *self.settings.lock() = settings;
    }

    /// What is in memory, which may be nothing yet.
    pub fn known(&self) -> Arc<State> {
        self.state.lock().0.clone()
    }

    /// Recent enough to write and delete by.
    pub async fn current(&self) -> Result<Arc<State>> {
        let (state, listed) = self.state.lock().clone();
        if listed.is_some_and(|listed| listed.elapsed() < self.settings().interval * STALE_AFTER_INTERVALS) {
            return Ok(state);
        }
        self.refresh().await
    }

    /// With every change from before this call.
    pub async fn refresh(&self) -> Result<Arc<State>> {
        let began = Instant::now();
        let (known, last_listed) = self.state.lock().clone();
        let listed = self.list_changes().await?;
        if last_listed.is_none() {
            self.archive.check().await?;
        }
        let new =
            self.read_changes(listed.iter().filter(|id| !known.records.contains_key(*id)).cloned().collect()).await?;
        let is_pruned =
            |id: &String| known.records.contains_key(id) && !known.in_effect.contains(id) && !listed.contains(id);
        let mut state = self.state.lock();
        if !new.is_empty() || known.records.keys().any(is_pruned) {
            let kept = state.0.records.clone().into_iter().filter(|(id, _)| !is_pruned(id));
            state.0 = Arc::new(State::of(kept.chain(new).collect()));
            self.archive.replace_overrides(state.0.topics.clone());
        }
        state.1 = state.1.max(Some(began));
        Ok(state.0.clone())
    }

    /// Lists all of them, because a record can land after one that sorts later.
    async fn list_changes(&self) -> Result<BTreeSet<String>> {
        let names = self.archive.default_store().list(RECORDS, Filter::All).await;
        let names = names.context("cannot list the run-time changes")?;
        Ok(names.into_iter().filter(|name| record::number_of(name).is_some()).collect())
    }

    /// Leaves out those that have been pruned since they were listed.
    async fn read_changes(&self, ids: Vec<String>) -> Result<Vec<(String, Record)>> {
        let store = self.archive.default_store();
        let read = |id: String| {
            let store = store.clone();
            async move {
                let bytes = match store.read(&format!("{RECORDS}{id}")).await {
                    Err(error) if error.kind == Kind::NotFound => return Ok((id, None)),
                    bytes => bytes.map_err(|error| error.with_kind(Kind::Unavailable))?,
                };
                let remedy = "upgrade this coldlog, or if it is damaged delete it and make the change again";
                match Record::decode(&bytes) {
                    Ok(record) => Ok((id, Some(record))),
                    Err(error) => bail!(Refused, "cannot read the change {store}/{RECORDS}{id} ({error}); {remedy}"),
                }
            }
        };
        let found: Vec<_> = stream::iter(ids).map(read).buffer_unordered(PARALLEL_READS).try_collect().await?;
        if found.iter().any(|(_, record)| record.is_none()) {
            let listed = self.list_changes().await?;
            if let Some((id, _)) = found.iter().find(|(id, record)| record.is_none() && listed.contains(id)) {
                bail!(Unavailable, "the change {store}/{RECORDS}{id} is listed but was not found; try again");
            }
        }
        Ok(found.into_iter().filter_map(|(id, record)| Some((id, record?))).collect())
    }

    pub async fn append(&self, record: Record) -> Result<v1::Change> {
        let id = record::next_id(self.refresh().await?.records.keys().next_back().map(String::as_str));
        let body = serde_json::to_vec(&record).map_err(|error| Error::new(Kind::Invalid, error))?;
        self.archive.check().await?;
        self.archive.default_store().put(&format!("{RECORDS}{id}"), body.into()).await?;
        self.refresh().await.context(format_args!("change {id} is stored, but"))?;
        Ok(record.message(&id))
    }

    pub fn check_not_paused(&self, topic: &Topic) -> Result<()> {
        match self.known().uploads.of(topic.as_str(), runtime::now_ms()) {
            Some(pause) if pause.comment.is_empty() => bail!(Deferred, "uploads are paused ({})", pause.reason),
            Some(pause) => bail!(Deferred, "uploads are paused ({}: {})", pause.reason, pause.comment),
            None => Ok(()),
        }
    }

    /// For the whole process.
    pub fn rates(&self) -> Rates {
        let rates = self.settings().rates;
        self.sidecar.as_ref().map_or(rates, |name| self.known().sidecars.apply(name, rates))
    }

    pub fn limits(&self, topic: &Topic, direction: fn(Rates) -> u64) -> Limits {
        let policy = self.archive.policy(topic);
        let [sidecar, topic, partition] = [self.rates(), policy.rates, policy.partition_rates].map(direction);
        Limits { sidecar, topic, partition }
    }

    pub fn upload_limits(&self, partition: &PartitionId, start_offset: i64) -> Limits {
        if self.flushing.lock().get(partition).is_some_and(|until| start_offset < *until) {
            return Limits::NONE;
        }
        self.limits(&partition.topic, |rates| rates.upload)
    }

    /// A restore is not held to what keeps a sidecar from crowding its broker.
    pub fn download_limits(&self, topic: &Topic) -> Limits {
        if self.sidecar.is_some() { self.limits(topic, |rates| rates.download) } else { Limits::NONE }
    }

    pub fn replace_flushing(&self, flushing: BTreeMap<PartitionId, i64>) {
        *self.flushing.lock() = flushing;
    }
}
