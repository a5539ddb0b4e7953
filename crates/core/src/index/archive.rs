//! The stores of one archive, and the markers that prove that they are.
//!
//! A mistyped prefix or a lost mount lists as empty, and a broker that believes it discards its history. So an empty
//! listing counts, and a write is acknowledged, only once the marker has been seen again.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
};

use bytes::Bytes;
use coldlog_common::{
    error::{Context, Result, bail},
    runtime,
    runtime::within,
};
use coldlog_format::{
    kafka::{Topic, Uuid},
    segment::{StoreId, layout, marker::Marker},
};
use coldlog_store::{Filter, Store};
use futures::{StreamExt, future::join_all, stream::FuturesUnordered};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Setup, Site, admission::ArchiveFacts, objects::WAIT_FOR_OTHER_STORES};
use crate::policy::{Overrides, Policy};

pub struct Archive {
    setup: Mutex<Arc<Setup>>,
    overrides: Mutex<Arc<Overrides>>,
    id: OnceLock<Uuid>,
    /// With the time at which their last listing began.
    pub(super) facts: Mutex<Option<(Instant, Arc<ArchiveFacts>)>>,
}

impl Archive {
    /// `expected` is the archive that this process served before, if it knows.
    pub fn new(setup: Setup, expected: Option<Uuid>) -> Self {
        Self {
            setup: Mutex::new(Arc::new(setup)),
            overrides: Mutex::default(),
            id: expected.map(OnceLock::from).unwrap_or_default(),
            facts: Mutex::default(),
        }
    }

    pub fn setup(&self) -> Arc<Setup> {
        self.setup.lock().clone()
    }

    pub fn replace_setup(&self, setup: Setup) {
        *self.setup.lock() = Arc::new(setup);
    }

    pub fn overrides(&self) -> Arc<Overrides> {
        self.overrides.lock().clone()
    }

    pub fn replace_overrides(&self, overrides: Overrides) {
        *self.overrides.lock() = Arc::new(overrides);
    }

    pub fn policy(&self, topic: &Topic) -> Policy {
        self.overrides().apply(topic.as_str(), self.setup().policies.of(topic))
    }

    /// The store that holds the index.
    pub fn default_store(&self) -> Arc<dyn Store> {
        self.setup().default.store.clone()
    }

    pub async fn store(&self, id: StoreId) -> Result<Arc<dyn Store>> {
        Ok(self.site_of(id).await?.store.clone())
    }

    /// For a write or a delete, which a lost mount would take as readily.
    pub async fn checked_store(&self, id: StoreId) -> Result<Arc<dyn Store>> {
        let site = self.site_of(id).await?;
        self.check_site(&site).await?;
        Ok(site.store.clone())
    }

    /// A store that is down holds this up only if none of the others is the one.
    pub async fn site_of(&self, id: StoreId) -> Result<Arc<Site>> {
        let setup = self.setup();
        if let Some(site) = setup.sites().find(|site| site.known_id() == Some(id)) {
            return Ok(site.clone());
        }
        let identify = |site: &Arc<Site>| {
            let site = site.clone();
            async move { self.identify(&site).await.map(|id| (id, site)) }
        };
        let mut markers: FuturesUnordered<_> = setup.sites().map(identify).collect();
        let mut failure = None;
        while let Some(identified) = markers.next().await {
            match identified {
                Ok((found, site)) if found == id => return Ok(site),
                Ok(_) => {}
                Err(error) => failure = Some(error),
            }
        }
        let registered = self.registered_stores().await?;
        let name = registered.into_iter().find(|(known, _)| *known == id).map_or(id.to_string(), |(_, name)| name);
        match failure {
            Some(error) => Err(error.context(format_args!("looking for the store that was made as `{name}`"))),
            None => bail!(
                Refused,
                "the data is in the store that was made as `{name}`, which is not configured; add it again"
            ),
        }
    }

    /// Reads the default store's marker, and gives the archive's id.
    pub async fn check(&self) -> Result<Uuid> {
        let default = self.setup().default.clone();
        let marker = default.marker().await?;
        self.accept(&default, marker)?;
        Ok(marker.archive)
    }

    /// Reads a store's marker.
    pub async fn check_site(&self, site: &Site) -> Result<StoreId> {
        if self.id.get().is_none() && site.known_id() != Some(StoreId::DEFAULT) {
            self.check().await?;
        }
        self.accept(site, site.marker().await?)
    }

    /// Reads the marker only if it has not been read.
    pub async fn identify(&self, site: &Site) -> Result<StoreId> {
        match site.known_id() {
            Some(id) => Ok(id),
            None => self.check_site(site).await,
        }
    }

    fn accept(&self, site: &Site, marker: Marker) -> Result<StoreId> {
        let store = &site.store;
        match site.known_id() {
            Some(StoreId::DEFAULT) if marker.store != StoreId::DEFAULT => {
                bail!(Refused, "the marker of {store} says that it holds data only, so it cannot be the default store")
            }
            Some(known) if known != marker.store => bail!(Refused, "the marker of {store} is now another store's"),
            _ => {}
        }
        let found = marker.archive;
        let expected = *self.id.get_or_init(|| marker.archive);
        if found != expected {
            bail!(Refused, "the marker of {store} names another archive, {}, not {}", found.hex(), expected.hex());
        }
        Ok(*site.id.get_or_init(|| marker.store))
    }

    /// Makes the archive in the default store unless it is there. True if this call made it.
    pub async fn create(&self) -> Result<bool> {
        let default = self.setup().default.clone();
        if self.id.get().is_some() || default.marker_if_any().await?.is_some() {
            return self.check().await.map(|_| false);
        }
        let random = u128::from(runtime::random()) << 64 | u128::from(runtime::random());
        let marker = Marker { archive: Uuid(random.to_be_bytes()), store: StoreId::DEFAULT };
        write_marker(&default, marker).await?;
        Ok(self.check().await? == marker.archive)
    }

    /// Joins a further store to the archive, unless it is part of it. True if this call did.
    pub async fn create_site(&self, site: &Site) -> Result<bool> {
        let create = async {
            let archive = self.check().await?;
            let registered = self.registered_stores().await?;
            let is_new = site.marker_if_any().await?.is_none();
            if is_new && registered.iter().any(|(_, name)| *name == site.name) {
                let remedy = "check the URL and the mount, or give a new store a new name";
                bail!(
                    Refused,
                    "{} has no archive marker, but a store of this name was made before; {remedy}",
                    site.store
                );
            }
            if is_new {
                write_marker(site, Marker { archive, store: StoreId((runtime::random() as u32).max(1)) }).await?;
            }
            let id = self.check_site(site).await?;
            if id != StoreId::DEFAULT && !registered.contains(&(id, site.name.clone())) {
                self.default_store().put(&format!("{}{id}-{}", layout::STORES, site.name), Bytes::new()).await?;
            }
            Ok(is_new)
        };
        create.await.context(format_args!("store `{}`", site.name))
    }

    /// Entries name a store by the id in its marker, so a copy of a store cannot serve beside it.
    pub async fn check_distinct(&self, setup: &Setup) -> Result<()> {
        let markers: Vec<_> =
            setup.others.iter().map(|site| within(WAIT_FOR_OTHER_STORES, self.identify(site))).collect();
        let _a_store_that_is_down_is_not_in_use = join_all(markers).await;
        let mut names = BTreeMap::new();
        for site in setup.sites() {
            if let Some(other) = site.known_id().and_then(|id| names.insert(id, &site.name)) {
                let remedy = "keep one of them, or give a new store an empty place of its own";
                bail!(Config, "stores `{other}` and `{}` have the same marker; {remedy}", site.name);
            }
        }
        Ok(())
    }

    pub async fn check_has_every_store(&self) -> Result<()> {
        let configured = self.checked_sites().await?;
        for (id, name) in self.registered_stores().await? {
            if configured.iter().all(|(known, _)| *known != id) {
                let key = format!("{}/{}{id}-{name}", self.default_store(), layout::STORES);
                bail!(Refused, "store `{name}` is not configured; add it, or if it is retired and empty, delete {key}");
            }
        }
        Ok(())
    }

    async fn registered_stores(&self) -> Result<Vec<(StoreId, String)>> {
        let parse = |name: &String| {
            let (id, name) = name.split_once('-')?;
            Some((StoreId(u32::from_str_radix(id, 16).ok()?), name.into()))
        };
        Ok(self.list(layout::STORES, Filter::All).await?.iter().filter_map(parse).collect())
    }

    /// Lists a folder of the default store.
    pub(super) async fn list(&self, folder: &str, filter: Filter<'_>) -> Result<Vec<String>> {
        self.default_store().list(folder, filter).await
    }
}

async fn write_marker(site: &Site, marker: Marker) -> Result<()> {
    site.store.create_root().await?;
    site.store.put_new(layout::MARKER, marker.encode()).await
}
