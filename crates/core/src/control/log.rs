//! Reads and appends the control commands in the default store, and caches the resulting state.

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
    kafka::{Offset, PartitionId, Topic, Uuid},
    segment::layout::CONTROL_COMMANDS,
};
use coldlog_store::Filter;
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{ControlCommand, ControlState, command};
use crate::{cluster_restore, index::Archive, policy::TransferRates, rate_limit::RateLimiter};

const PARALLEL_READS: usize = 32;
/// After this many control intervals, the cached state is too old for an upload or a delete.
const STALE_AFTER_INTERVALS: u32 = 3;

/// The `[control]` section of the configuration, and the rate limits of the whole process.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ControlSettings {
    /// The control interval: the time between two polls for control commands. Other periodic work runs at multiples of
    /// this interval.
    pub interval: Duration,
    /// A percentage of free disk space. While any of the broker's log dirs has less, quotas do not pause uploads.
    pub disk_floor: f64,
    /// The rate limits of the whole process.
    pub rates: TransferRates,
}

/// A process's access to the control commands, and to the pauses and rate limits that result from them.
pub struct Control {
    /// The rate limiter that all uploads of this process share.
    pub upload_limiter: RateLimiter,
    /// The rate limiter that all downloads of this process share.
    pub download_limiter: RateLimiter,
    /// The name of this sidecar or replay endpoint. It is `None` in any other process.
    pub(crate) server_name: Option<String>,
    pub(super) archive: Arc<Archive>,
    /// The end offset of the running flushes in each partition. Segments that start below it have no rate limit.
    pub(super) flush_end_offsets: Mutex<BTreeMap<PartitionId, Offset>>,
    settings: Mutex<ControlSettings>,
    cached: Mutex<CachedState>,
    /// The restore requests that the last listing showed as open, or `None` before the first listing.
    open_restores: Mutex<Option<Vec<Uuid>>>,
}

#[derive(Clone, Default)]
struct CachedState {
    state: Arc<ControlState>,
    /// The time at which the latest successful listing began.
    listed_at: Option<Instant>,
}

impl Control {
    /// Creates an instance with no commands. It reads the store on the first refresh.
    pub fn new(archive: Arc<Archive>, settings: ControlSettings, server_name: Option<String>) -> Arc<Self> {
        Arc::new(Self {
            upload_limiter: RateLimiter::default(),
            download_limiter: RateLimiter::default(),
            server_name,
            archive,
            flush_end_offsets: Mutex::default(),
            settings: Mutex::new(settings),
            cached: Mutex::default(),
            open_restores: Mutex::default(),
        })
    }

    /// Returns the current settings.
    pub fn settings(&self) -> ControlSettings {
        *self.settings.lock()
    }

    pub(crate) fn replace_settings(&self, settings: ControlSettings) {
        *self.settings.lock() = settings;
    }

    /// Returns the state without contacting the store. It is empty until the first refresh.
    pub fn cached_state(&self) -> Arc<ControlState> {
        self.cached.lock().state.clone()
    }

    /// Returns a state that is recent enough for an upload or a delete, and refreshes it if necessary.
    pub async fn recent_state(&self) -> Result<Arc<ControlState>> {
        let CachedState { state, listed_at } = self.cached.lock().clone();
        if listed_at.is_some_and(|at| at.elapsed() < self.settings().interval * STALE_AFTER_INTERVALS) {
            return Ok(state);
        }
        self.refresh().await
    }

    /// Reads the store, and returns a state that includes every command stored before this call.
    pub async fn refresh(&self) -> Result<Arc<ControlState>> {
        let began = Instant::now();
        let CachedState { state: previous, listed_at } = self.cached.lock().clone();
        let listed = self.list_command_ids().await?;
        if listed_at.is_none() {
            self.archive.stores.check_marker().await?;
        }
        let new_ids = listed.iter().filter(|id| !previous.commands.contains_key(*id)).cloned().collect();
        let new = self.read_commands(new_ids).await?;
        let is_pruned = |id: &String| {
            previous.commands.contains_key(id) && !previous.in_effect.contains(id) && !listed.contains(id)
        };
        let mut cached = self.cached.lock();
        if !new.is_empty() || previous.commands.keys().any(is_pruned) {
            let kept = cached.state.commands.clone().into_iter().filter(|(id, _)| !is_pruned(id));
            cached.state = Arc::new(ControlState::from_commands(kept.chain(new).collect()));
            self.archive.setup.replace_overrides(cached.state.topic_overrides.clone());
        }
        cached.listed_at = cached.listed_at.max(Some(began));
        Ok(cached.state.clone())
    }

    /// Lists the ids of all stored commands. Listing only the ids after the highest known one would not be enough,
    /// because a command can be stored later than one with a higher id.
    pub(super) async fn list_command_ids(&self) -> Result<BTreeSet<String>> {
        let names = self.archive.stores.default_store().list(CONTROL_COMMANDS, Filter::All).await;
        let names = names.context("cannot list the control commands")?;
        *self.open_restores.lock() = Some(names.iter().filter_map(|name| cluster_restore::marked_id(name)).collect());
        Ok(names.into_iter().filter(|name| command::sequence_number(name).is_some()).collect())
    }

    /// Returns the ids of the open restore requests as of the last poll. It lists them only if no poll has yet.
    pub(crate) async fn open_restores(&self) -> Result<Vec<Uuid>> {
        if self.open_restores.lock().is_none() {
            self.list_command_ids().await?;
        }
        Ok(self.open_restores.lock().clone().unwrap_or_default())
    }

    /// Reads the given commands, and skips any that were pruned after they were listed.
    async fn read_commands(&self, ids: Vec<String>) -> Result<Vec<(String, ControlCommand)>> {
        let store = self.archive.stores.default_store();
        let read = |id: String| {
            let store = store.clone();
            async move {
                let bytes = match store.read(&format!("{CONTROL_COMMANDS}{id}")).await {
                    Err(error) if error.kind == Kind::NotFound => return Ok((id, None)),
                    bytes => bytes.map_err(|error| error.with_kind(Kind::Unavailable))?,
                };
                match ControlCommand::decode(&bytes) {
                    Ok(command) => Ok((id, Some(command))),
                    Err(error) => bail!(
                        Refused,
                        "cannot read the control command {store}/{CONTROL_COMMANDS}{id} ({error}); upgrade this coldlog or, if \
                         the object is damaged, delete it and run the command again"
                    ),
                }
            }
        };
        let found: Vec<_> = stream::iter(ids).map(read).buffer_unordered(PARALLEL_READS).try_collect().await?;
        if found.iter().any(|(_, command)| command.is_none()) {
            let listed = self.list_command_ids().await?;
            if let Some((id, _)) = found.iter().find(|(id, command)| command.is_none() && listed.contains(id)) {
                bail!(
                    Unavailable,
                    "the control command {store}/{CONTROL_COMMANDS}{id} is listed but was not found; try again"
                );
            }
        }
        Ok(found.into_iter().filter_map(|(id, command)| Some((id, command?))).collect())
    }

    /// Stores a command under an id that sorts after all existing ones, and applies it to this process.
    pub(crate) async fn append(&self, command: ControlCommand) -> Result<v1::Change> {
        let id = command::next_id(self.refresh().await?.commands.keys().next_back().map(String::as_str));
        let body = serde_json::to_vec(&command).map_err(|error| Error::new(Kind::Invalid, error))?;
        self.archive.stores.check_marker().await?;
        self.archive.stores.default_store().put(&format!("{CONTROL_COMMANDS}{id}"), body.into()).await?;
        self.refresh().await.context(format_args!("control command {id} was stored, but could not be read back"))?;
        Ok(command.to_proto(&id))
    }

    /// Fails with `Deferred` if, in the cached state, an operator has paused the topic's uploads.
    pub fn check_not_paused(&self, topic: &Topic) -> Result<()> {
        match self.cached_state().upload_pauses.for_topic(topic.as_str(), runtime::now_ms()) {
            Some(pause) if pause.comment.is_empty() => bail!(Deferred, "uploads are paused ({})", pause.reason),
            Some(pause) => bail!(Deferred, "uploads are paused ({}: {})", pause.reason, pause.comment),
            None => Ok(()),
        }
    }
}
