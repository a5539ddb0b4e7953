//! The parts of a running coldlog, put together, and changed by a reload.

use std::{collections::BTreeSet, path::PathBuf, sync::Arc};

use coldlog_common::error::{Context, Error, Result, bail};
use coldlog_format::{kafka::Uuid, segment::StoreId};
use coldlog_store::{Counted, Requests, StoreSettings};
use parking_lot::Mutex;

use crate::{
    cache::Cache,
    config::Config,
    control::Control,
    index::{Archive, Hints, Index, Setup, Site, View},
    metrics::Metrics,
    policy::DEFAULT_STORE,
    read::Reader,
    upload::Uploader,
};

pub struct Node {
    pub archive: Arc<Archive>,
    pub index: Index,
    pub hints: Arc<Hints>,
    pub control: Arc<Control>,
    pub cache: Arc<Cache>,
    pub reader: Arc<Reader>,
    pub uploader: Uploader,
    pub metrics: Arc<Metrics>,
    /// Why the configuration file is not in force.
    pub config_error: Mutex<Option<Error>>,
    config: Mutex<Arc<Config>>,
}

/// What a sidecar has, and a command has not.
pub struct Home {
    pub name: String,
    pub cache_folder: PathBuf,
    /// The one that it served before.
    pub archive: Option<Uuid>,
}

impl Node {
    /// Asks no store anything.
    pub async fn open(config: &Config, home: Option<Home>) -> Result<Self> {
        let metrics = Metrics::default();
        let setup = setup(config, &metrics.requests, |_, _| None).await?;
        let archive = Archive::new(setup, home.as_ref().and_then(|home| home.archive));
        Ok(Self::around(archive, config, metrics, home).await)
    }

    pub async fn around(archive: Archive, config: &Config, metrics: Metrics, home: Option<Home>) -> Self {
        let archive = Arc::new(archive);
        let metrics = Arc::new(metrics);
        let (name, cache_folder) = home.map(|home| (home.name, home.cache_folder)).unzip();
        let hints = Hints::new(archive.clone());
        let control = Control::new(archive.clone(), config.control, name);
        let cache = Cache::open(archive.clone(), &config.cache, cache_folder, control.clone(), metrics.clone()).await;
        Self {
            index: Index::new(archive.clone()),
            reader: Reader::new(archive.clone(), cache.clone()),
            uploader: Uploader::new(
                archive.clone(),
                hints.clone(),
                control.clone(),
                config.upload.clone(),
                metrics.clone(),
            ),
            control,
            archive,
            hints,
            cache,
            metrics,
            config_error: Mutex::default(),
            config: Mutex::new(Arc::new(config.clone())),
        }
    }

    /// The one in force.
    pub fn config(&self) -> Arc<Config> {
        self.config.lock().clone()
    }

    /// Checks that a store is part of the archive, or with `create` makes it so.
    pub async fn admit(&self, site: &Site, create: bool) -> Result<()> {
        if create && site.name != DEFAULT_STORE {
            return self.archive.create_site(site).await.map(drop);
        }
        self.archive.check_site(site).await.map(drop).context(format_args!("store `{}`", site.name))
    }

    /// All of it or none. A store whose settings changed has to answer first.
    pub async fn reconfigure(&self, config: Config, create: bool) -> Result<()> {
        let old_config = self.config();
        let old = self.archive.setup();
        let unchanged = |name: &str, settings: &StoreSettings| {
            old.site(name).ok().filter(|_| old_config.store(name) == Some(settings)).cloned()
        };
        let new = setup(&config, &self.metrics.requests, unchanged).await?;
        for site in new.sites().filter(|site| !old.sites().any(|old| Arc::ptr_eq(old, site))) {
            self.admit(site, create).await?;
        }
        self.archive.check_distinct(&new).await?;
        let is_lost = |key| new.keys.0.values().all(|kept| kept != key);
        if let Some((name, _)) = old.keys.0.iter().find(|(name, key)| new.keys.0.contains_key(*name) && is_lost(*key)) {
            let remedy = "put the old bytes back, and give a new key a new name; or restart, if the old were wrong";
            bail!(Config, "key `{name}` has changed, which would strand what it has encrypted; {remedy}");
        }
        for set in self.archive.overrides().iter() {
            let has_it = |setup: &Setup| {
                set.store().is_none_or(|name| setup.site(name).is_ok())
                    && set.key_name().is_none_or(|name| setup.keys.0.contains_key(name))
            };
            if has_it(&old) && !has_it(&new) {
                let remedy = format!("run `coldlog policy unset '{}' {}` first", set.pattern.as_str(), set.key);
                bail!(Config, "`{}` cannot be removed, since an override names it; {remedy}", set.value);
            }
        }
        let kept: BTreeSet<StoreId> = new.sites().filter_map(|site| site.known_id()).collect();
        for site in old.sites() {
            if let Some(id) = site.known_id().filter(|id| !kept.contains(id)) {
                self.check_unused(id).await.context(format_args!("store `{}` cannot be removed", site.name))?;
            }
        }
        // A process that could not write before loses nothing by the change.
        if let Some(facts) = self.archive.known_facts().filter(|facts| facts.check(&old, None).is_ok()) {
            facts.check(&new, None)?;
        }
        self.archive.replace_setup(new);
        self.control.replace_settings(config.control);
        *self.config.lock() = Arc::new(config);
        Ok(())
    }

    /// Among the partitions that this process has served. `doctor` looks at them all.
    async fn check_unused(&self, store: StoreId) -> Result<()> {
        for partition in self.index.known_partitions() {
            let uses_it = |view: Arc<View>| view.copies().iter().any(|copy| copy.store == store);
            if uses_it(partition.known()) && uses_it(partition.confirmed_view().await?) {
                bail!(Config, "it holds segments of {}; run `coldlog move {}` first", partition.id, partition.id.topic);
            }
        }
        Ok(())
    }
}

async fn setup(
    config: &Config,
    requests: &Requests,
    reuse: impl Fn(&str, &StoreSettings) -> Option<Arc<Site>>,
) -> Result<Setup> {
    let default =
        site(DEFAULT_STORE, &config.default_store, requests, reuse(DEFAULT_STORE, &config.default_store)).await?;
    let mut others = Vec::new();
    for (name, settings) in &config.other_stores {
        others.push(site(name, settings, requests, reuse(name, settings)).await?);
    }
    Ok(Setup { default, others, keys: config.keys.clone(), policies: config.policies.clone() })
}

async fn site(name: &str, settings: &StoreSettings, requests: &Requests, open: Option<Arc<Site>>) -> Result<Arc<Site>> {
    if let Some(site) = open {
        return Ok(site);
    }
    let store = coldlog_store::open(settings).await.context(format_args!("store `{name}`"))?;
    Ok(Arc::new(Site::new(name, Arc::new(Counted(store, requests.clone())))))
}
