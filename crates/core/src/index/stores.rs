//! The stores of one archive, and the markers that prove that they are.
//!
//! A mistyped prefix or a lost mount lists as empty, and a broker that believes it discards its history. So an empty
//! listing counts, and a write is acknowledged, only once the marker has been seen again.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
    time::Duration,
};

use bytes::Bytes;
use coldlog_common::{
    error::{Context, Result, bail},
    runtime,
    runtime::within,
};
use coldlog_format::{
    kafka::Uuid,
    segment::{StoreId, layout, marker::Marker},
};
use coldlog_store::{Filter, Store};
use futures::{StreamExt, future::join_all, stream::FuturesUnordered};

use super::{LiveSetup, Setup, Site};

pub(super) const UNUSED_STORE_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Stores {
    setup: Arc<LiveSetup>,
    archive_id: OnceLock<Uuid>,
}

impl Stores {
    pub(super) fn new(setup: Arc<LiveSetup>, expected_id: Option<Uuid>) -> Self {
        Self { setup, archive_id: expected_id.map(OnceLock::from).unwrap_or_default() }
    }

    /// The store that holds the index.
    pub fn default_store(&self) -> Arc<dyn Store> {
        self.setup.current().default.store.clone()
    }

    pub async fn get(&self, id: StoreId) -> Result<Arc<dyn Store>> {
        Ok(self.named_store(id).await?.store.clone())
    }

    /// For a write or a delete, which a lost mount would take as readily.
    pub async fn get_checked(&self, id: StoreId) -> Result<Arc<dyn Store>> {
        let named = self.named_store(id).await?;
        self.check_marker_of(&named).await?;
        Ok(named.store.clone())
    }

    /// A store that is down holds this up only if none of the others is the one.
    pub async fn named_store(&self, id: StoreId) -> Result<Arc<Site>> {
        let setup = self.setup.current();
        if let Some(named) = setup.sites().find(|named| named.known_id() == Some(id)) {
            return Ok(named.clone());
        }
        let identify = |named: &Arc<Site>| {
            let named = named.clone();
            async move { self.identify(&named).await.map(|id| (id, named)) }
        };
        let mut markers: FuturesUnordered<_> = setup.sites().map(identify).collect();
        let mut failure = None;
        while let Some(identified) = markers.next().await {
            match identified {
                Ok((found, named)) if found == id => return Ok(named),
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
    pub async fn check_marker(&self) -> Result<Uuid> {
        let default = self.setup.current().default.clone();
        let marker = default.marker().await?;
        self.accept_marker(&default, marker)?;
        Ok(marker.archive)
    }

    /// Reads a store's marker.
    pub async fn check_marker_of(&self, named: &Site) -> Result<StoreId> {
        if self.archive_id.get().is_none() && named.known_id() != Some(StoreId::DEFAULT) {
            self.check_marker().await?;
        }
        self.accept_marker(named, named.marker().await?)
    }

    /// Reads the marker only if it has not been read.
    pub async fn identify(&self, named: &Site) -> Result<StoreId> {
        match named.known_id() {
            Some(id) => Ok(id),
            None => self.check_marker_of(named).await,
        }
    }

    fn accept_marker(&self, named: &Site, marker: Marker) -> Result<StoreId> {
        let store = &named.store;
        match named.known_id() {
            Some(StoreId::DEFAULT) if marker.store != StoreId::DEFAULT => {
                bail!(Refused, "the marker of {store} says that it holds data only, so it cannot be the default store")
            }
            Some(known) if known != marker.store => bail!(Refused, "the marker of {store} is now another store's"),
            _ => {}
        }
        let found = marker.archive;
        let expected = *self.archive_id.get_or_init(|| marker.archive);
        if found != expected {
            bail!(Refused, "the marker of {store} names another archive, {}, not {}", found.hex(), expected.hex());
        }
        Ok(*named.id.get_or_init(|| marker.store))
    }

    /// Makes the archive in the default store unless it is there. True if this call made it.
    pub async fn create_archive(&self) -> Result<bool> {
        let default = self.setup.current().default.clone();
        if self.archive_id.get().is_some() || default.marker_if_any().await?.is_some() {
            return self.check_marker().await.map(|_| false);
        }
        let random = u128::from(runtime::random()) << 64 | u128::from(runtime::random());
        let marker = Marker { archive: Uuid(random.to_be_bytes()), store: StoreId::DEFAULT };
        write_marker(&default, marker).await?;
        Ok(self.check_marker().await? == marker.archive)
    }

    /// Joins a further store to the archive, unless it is part of it. True if this call did.
    pub async fn add_store(&self, named: &Site) -> Result<bool> {
        let create = async {
            let archive = self.check_marker().await?;
            let registered = self.registered_stores().await?;
            let is_new = named.marker_if_any().await?.is_none();
            if is_new && registered.iter().any(|(_, name)| *name == named.name) {
                let remedy = "check the URL and the mount, or give a new store a new name";
                bail!(
                    Refused,
                    "{} has no archive marker, but a store of this name was made before; {remedy}",
                    named.store
                );
            }
            if is_new {
                write_marker(named, Marker { archive, store: StoreId((runtime::random() as u32).max(1)) }).await?;
            }
            let id = self.check_marker_of(named).await?;
            if id != StoreId::DEFAULT && !registered.contains(&(id, named.name.clone())) {
                self.default_store().put(&format!("{}{id}-{}", layout::STORES, named.name), Bytes::new()).await?;
            }
            Ok(is_new)
        };
        create.await.context(format_args!("store `{}`", named.name))
    }

    /// Entries name a store by the id in its marker, so a copy of a store cannot serve beside it.
    pub async fn check_distinct(&self, setup: &Setup) -> Result<()> {
        let markers: Vec<_> =
            setup.others.iter().map(|named| within(UNUSED_STORE_TIMEOUT, self.identify(named))).collect();
        let _a_store_that_is_down_is_not_in_use = join_all(markers).await;
        let mut names = BTreeMap::new();
        for named in setup.sites() {
            if let Some(other) = named.known_id().and_then(|id| names.insert(id, &named.name)) {
                let remedy = "keep one of them, or give a new store an empty place of its own";
                bail!(Config, "stores `{other}` and `{}` have the same marker; {remedy}", named.name);
            }
        }
        Ok(())
    }

    /// Each store once, with its marker seen just now. A judgement on what is missing needs them all.
    pub async fn all_checked(&self) -> Result<Vec<(StoreId, Arc<Site>)>> {
        let mut stores: Vec<(StoreId, Arc<Site>)> = Vec::new();
        for named in self.setup.current().sites() {
            let id = self.check_marker_of(named).await.context(format_args!("store `{}`", named.name))?;
            if stores.iter().all(|(known, _)| *known != id) {
                stores.push((id, named.clone()));
            }
        }
        Ok(stores)
    }

    pub async fn check_all_configured(&self) -> Result<()> {
        let configured = self.all_checked().await?;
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

    /// Lists a prefix of the default store.
    pub(super) async fn list(&self, prefix: &str, filter: Filter<'_>) -> Result<Vec<String>> {
        self.default_store().list(prefix, filter).await
    }
}

async fn write_marker(named: &Site, marker: Marker) -> Result<()> {
    named.store.create_root().await?;
    named.store.put_new(layout::MARKER, marker.encode()).await
}
