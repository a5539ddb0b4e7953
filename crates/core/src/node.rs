//! Builds the parts that every coldlog process has, and applies a reloaded configuration to them.

use std::{collections::BTreeSet, path::PathBuf, sync::Arc};

use coldlog_common::error::{Context, Error, Result, bail};
use coldlog_format::{kafka::Uuid, segment::StoreId};
use coldlog_store::{CountingStore, RequestCounters, StoreSettings};
use parking_lot::Mutex;

use crate::{
    admin::Operator,
    cache::Cache,
    cluster::status::StatusCollector,
    config::Config,
    control::Control,
    index::{Archive, ArchiveSetup, ChangeNotifier, Index, IndexView, NamedStore},
    metrics::Metrics,
    policy::DEFAULT_STORE,
    read::Reader,
    upload::Uploader,
};

/// The parts of one coldlog process: a sidecar, a replay endpoint, a mirror or a single command.
pub struct Node {
    /// The archive's stores, keys and policies.
    pub archive: Arc<Archive>,
    /// The cached listings of the archived partitions.
    pub index: Arc<Index>,
    /// The change notifications, through which sidecars learn that a partition must be listed again.
    pub notifications: Arc<ChangeNotifier>,
    /// The control commands, and the pauses and rate limits that result from them.
    pub control: Arc<Control>,
    /// The memory and disk cache of segment blocks.
    pub cache: Arc<Cache>,
    /// The reader of archived segments.
    pub reader: Arc<Reader>,
    /// The uploader of segments.
    pub uploader: Uploader,
    /// The process's counters.
    pub metrics: Arc<Metrics>,
    config_error: Mutex<Option<Error>>,
    config: Mutex<Arc<Config>>,
}

/// The settings that only a server has: a sidecar or a replay endpoint.
pub struct ServerOptions {
    /// The server's name. The patterns of `coldlog policy set --sidecars` are matched against it.
    pub name: String,
    /// The directory of the disk cache.
    pub cache_dir: PathBuf,
    /// The id of the archive that the server used before, if any. The server refuses any other archive.
    pub expected_archive: Option<Uuid>,
}

impl Node {
    /// Builds a node without sending a request to any store.
    pub async fn open(config: &Config, server: Option<ServerOptions>) -> Result<Self> {
        let metrics = Metrics::default();
        let setup = build_setup(config, &metrics.requests, |_, _| None).await?;
        let archive = Archive::new(setup, server.as_ref().and_then(|server| server.expected_archive));
        Ok(Self::with_archive(archive, config, metrics, server).await)
    }

    /// Builds a node for an archive whose stores are already open.
    pub async fn with_archive(
        archive: Archive,
        config: &Config,
        metrics: Metrics,
        server: Option<ServerOptions>,
    ) -> Self {
        let archive = Arc::new(archive);
        let metrics = Arc::new(metrics);
        let (name, cache_dir) = server.map(|server| (server.name, server.cache_dir)).unzip();
        let notifications = archive.notifications.clone();
        let control = Control::new(archive.clone(), config.control, name);
        let cache = Cache::open(&config.cache, cache_dir, control.clone(), metrics.clone()).await;
        Self {
            index: Arc::new(Index::new(archive.clone())),
            reader: Reader::new(cache.clone()),
            uploader: Uploader::new(archive.clone(), control.clone(), config.upload.clone(), metrics.clone()),
            control,
            archive,
            notifications,
            cache,
            metrics,
            config_error: Mutex::default(),
            config: Mutex::new(Arc::new(config.clone())),
        }
    }

    /// Makes the node see the records in a backup's bundles too. Such a node is meant for reading.
    pub fn with_bundles(self) -> Self {
        Self { index: Arc::new(Index::with_bundles(self.archive.clone())), ..self }
    }

    /// Returns the current configuration.
    pub fn config(&self) -> Arc<Config> {
        self.config.lock().clone()
    }

    /// Returns the reason why the latest reload of the configuration file was rejected, if it was.
    pub fn config_error(&self) -> Option<Error> {
        self.config_error.lock().clone()
    }

    /// Records the outcome of a reload, and returns the previous error.
    pub fn replace_config_error(&self, error: Option<Error>) -> Option<Error> {
        std::mem::replace(&mut self.config_error.lock(), error)
    }

    /// Returns a handle that issues control commands with this author and comment.
    pub fn operator(&self, author: String, comment: String) -> Operator<'_> {
        Operator {
            archive: &self.archive,
            index: &self.index,
            control: &self.control,
            config: self.config(),
            author,
            comment,
            targets_mirrors: false,
        }
    }

    /// Returns a handle that collects the cluster's status.
    pub fn status(&self) -> StatusCollector<'_> {
        let prices = self.config().prices;
        StatusCollector { archive: &self.archive, control: &self.control, reader: &self.reader, prices }
    }

    /// Checks that a store belongs to the archive. If `create` is true and the store is not the default store, it is
    /// added to the archive if necessary.
    pub async fn check_or_add_store(&self, store: &NamedStore, create: bool) -> Result<()> {
        if create && store.name != DEFAULT_STORE {
            return self.archive.stores.add_store(store).await.map(drop);
        }
        self.archive.stores.check_marker_of(store).await.map(drop).context(format_args!("store `{}`", store.name))
    }

    /// Applies a new configuration, either completely or not at all.
    ///
    /// A new or changed store must be reachable. The call also fails if the change would make archived data unreadable,
    /// or would remove a store or a key that an override uses. With `create`, a new store is added to the archive.
    pub async fn reconfigure(&self, config: Config, create: bool) -> Result<()> {
        let old_config = self.config();
        let old = self.archive.setup.current();
        let unchanged = |name: &str, settings: &StoreSettings| {
            old.store_named(name).ok().filter(|_| old_config.store(name) == Some(settings)).cloned()
        };
        let new = build_setup(&config, &self.metrics.requests, unchanged).await?;
        for store in new.stores().filter(|store| !old.stores().any(|old| Arc::ptr_eq(old, store))) {
            self.check_or_add_store(store, create).await?;
        }
        self.archive.stores.check_distinct(&new).await?;
        let is_lost = |key| new.keys.0.values().all(|kept| kept != key);
        if let Some((name, _)) = old.keys.0.iter().find(|(name, key)| new.keys.0.contains_key(*name) && is_lost(*key)) {
            let advice = "restore the old key and give the new key a new name, or restart if the old key was wrong";
            bail!(Config, "key `{name}` has changed, which would make the data that it encrypted unreadable; {advice}");
        }
        for setting in self.archive.setup.overrides().iter() {
            let can_satisfy = |setup: &ArchiveSetup| {
                setting.store().is_none_or(|name| setup.store_named(name).is_ok())
                    && setting.key_name().is_none_or(|name| setup.keys.0.contains_key(name))
            };
            if can_satisfy(&old) && !can_satisfy(&new) {
                let advice = format!("run `coldlog policy unset '{}' {}` first", setting.pattern.as_str(), setting.key);
                bail!(Config, "`{}` cannot be removed, because an override uses it; {advice}", setting.value);
            }
        }
        let kept: BTreeSet<StoreId> = new.stores().filter_map(|store| store.known_id()).collect();
        for store in old.stores() {
            if let Some(id) = store.known_id().filter(|id| !kept.contains(id)) {
                self.check_unused(id).await.context(format_args!("store `{}` cannot be removed", store.name))?;
            }
        }
        // The archive's facts record its keys' fingerprints and whether it requires topic rules. The new setup must
        // agree with them, unless the old setup already disagreed.
        if let Some(facts) = self.archive.admission.cached_facts().filter(|facts| facts.check(&old, None).is_ok()) {
            facts.check(&new, None)?;
        }
        self.archive.setup.replace(new);
        self.archive.reopen_others().await;
        self.control.replace_settings(config.control);
        *self.config.lock() = Arc::new(config);
        Ok(())
    }

    /// Fails if the store holds a segment of a partition that this process has served. `doctor` checks all partitions.
    async fn check_unused(&self, store: StoreId) -> Result<()> {
        for partition in self.index.cached_partitions() {
            let uses_store = |view: Arc<IndexView>| view.copies().iter().any(|copy| copy.store == store);
            if uses_store(partition.cached_view()) && uses_store(partition.confirmed_view().await?) {
                bail!(Config, "it holds segments of {}; run `coldlog move {}` first", partition.id, partition.id.topic);
            }
        }
        Ok(())
    }
}

/// Opens the configured stores. `reuse` may return a store that is already open.
async fn build_setup(
    config: &Config,
    requests: &RequestCounters,
    reuse: impl Fn(&str, &StoreSettings) -> Option<Arc<NamedStore>>,
) -> Result<ArchiveSetup> {
    if !config.default_store.location.has_consistent_listings() {
        bail!(
            Config,
            "Swift cannot be the default store, because its listings lag and the index is a listing; give it another \
             name under [stores], and send topics to it with a rule's `store`"
        );
    }
    let default =
        open_store(DEFAULT_STORE, &config.default_store, requests, reuse(DEFAULT_STORE, &config.default_store)).await?;
    let mut others = Vec::new();
    for (name, settings) in &config.other_stores {
        others.push(open_store(name, settings, requests, reuse(name, settings)).await?);
    }
    let default_settings = Some(config.default_store.clone());
    Ok(ArchiveSetup { default, default_settings, others, keys: config.keys.clone(), policies: config.policies.clone() })
}

async fn open_store(
    name: &str,
    settings: &StoreSettings,
    requests: &RequestCounters,
    reused: Option<Arc<NamedStore>>,
) -> Result<Arc<NamedStore>> {
    if let Some(store) = reused {
        return Ok(store);
    }
    let store = coldlog_store::open(settings).await.context(format_args!("store `{name}`"))?;
    Ok(Arc::new(NamedStore::new(name, Arc::new(CountingStore(store, requests.clone())))))
}
