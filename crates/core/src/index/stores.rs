//! The stores of an archive, and the markers that identify them.
//!
//! # Contract
//!
//! Each store holds a marker object with the id of the archive and the id of the store. A mistyped prefix or a lost
//! mount lists as empty, and a broker that believed such a listing would discard its history. Therefore:
//!
//! - An empty listing is trusted, and a write is acknowledged, only after the marker has been read again.
//! - A process remembers the ids that it first reads from a store's marker, and refuses the store if its marker later
//!   has other ids.
//! - A store's marker is written before the store is registered in the default store, and is never written again for a
//!   registered name. After a crash between the two writes, adding the store again completes the registration.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
    time::Duration,
};

use bytes::Bytes;
use coldlog_common::{
    error::{Context, Error, Kind, Result, bail},
    runtime,
    runtime::with_timeout,
};
use coldlog_format::{
    kafka::Uuid,
    segment::{
        StoreId, layout,
        marker::{ArchiveMarker, MarkerError},
    },
};
use coldlog_store::{Filter, Store};
use futures::{StreamExt, future::join_all, stream::FuturesUnordered};

use super::{ArchiveSetup, LiveSetup, NamedStore};

/// How long to wait for a store that the operation may not need, so that its outage does not block other topics.
pub(crate) const UNUSED_STORE_TIMEOUT: Duration = Duration::from_secs(2);

/// Finds the stores of an archive by id, and verifies their markers.
pub struct Stores {
    setup: Arc<LiveSetup>,
    /// The id that every marker must contain. Unless it was given, the first marker that is read sets it.
    archive_id: OnceLock<Uuid>,
}

impl Stores {
    pub(super) fn new(setup: Arc<LiveSetup>, expected_id: Option<Uuid>) -> Self {
        Self { setup, archive_id: expected_id.map(OnceLock::from).unwrap_or_default() }
    }

    /// Returns the default store, which holds the index.
    pub fn default_store(&self) -> Arc<dyn Store> {
        self.setup.current().default.store.clone()
    }

    /// Returns the store with this id. Its marker is read only if the id is not yet known.
    pub async fn get(&self, id: StoreId) -> Result<Arc<dyn Store>> {
        Ok(self.named_store(id).await?.store.clone())
    }

    /// Returns the store with this id after reading its marker again.
    ///
    /// Use this for writes and deletes, which would otherwise succeed in the empty directory of a lost mount.
    pub async fn get_checked(&self, id: StoreId) -> Result<Arc<dyn Store>> {
        let named = self.named_store(id).await?;
        self.check_marker_of(&named).await?;
        Ok(named.store.clone())
    }

    /// Returns the configured store with this id. An unreachable store delays the call only if no other store matches.
    pub async fn named_store(&self, id: StoreId) -> Result<Arc<NamedStore>> {
        let setup = self.setup.current();
        if let Some(named) = setup.stores().find(|named| named.known_id() == Some(id)) {
            return Ok(named.clone());
        }
        let identify = |named: &Arc<NamedStore>| {
            let named = named.clone();
            async move { self.identify(&named).await.map(|id| (id, named)) }
        };
        let mut markers: FuturesUnordered<_> = setup.stores().map(identify).collect();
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
            Some(error) => {
                Err(error.context(format_args!("cannot find the store that was added to the archive as `{name}`")))
            }
            None => bail!(
                Refused,
                "the data is in the store that was added to the archive as `{name}`, which is not configured; add \
                 that store to the configuration again"
            ),
        }
    }

    /// Reads and verifies the default store's marker, and returns the archive's id.
    pub async fn check_marker(&self) -> Result<Uuid> {
        let default = self.setup.current().default.clone();
        let marker = default.marker().await?;
        self.accept_marker(&default, marker)?;
        Ok(marker.archive)
    }

    /// Reads and verifies a store's marker, and returns the store's id.
    pub async fn check_marker_of(&self, named: &NamedStore) -> Result<StoreId> {
        if self.archive_id.get().is_none() && named.known_id() != Some(StoreId::DEFAULT) {
            self.check_marker().await?;
        }
        self.accept_marker(named, named.marker().await?)
    }

    /// Returns a store's id. Its marker is read only if the id is not yet known.
    pub async fn identify(&self, named: &NamedStore) -> Result<StoreId> {
        match named.known_id() {
            Some(id) => Ok(id),
            None => self.check_marker_of(named).await,
        }
    }

    /// Compares a marker with the ids seen so far, and remembers any id that is seen for the first time.
    fn accept_marker(&self, named: &NamedStore, marker: ArchiveMarker) -> Result<StoreId> {
        let store = &named.store;
        match named.known_id() {
            Some(StoreId::DEFAULT) if marker.store != StoreId::DEFAULT => {
                return Err(Error::new(
                    Kind::Refused,
                    format!(
                        "the marker of {store} shows that it holds data only, so it cannot be the default store; \
                     configure the store that holds the index as the default"
                    ),
                )
                .with_source(MarkerError::WrongStore));
            }
            Some(known) if known != marker.store => {
                return Err(Error::new(
                    Kind::Refused,
                    format!(
                        "the marker of {store} has changed, and is now another store's; check the URL and the mount"
                    ),
                )
                .with_source(MarkerError::WrongStore));
            }
            _ => {}
        }
        let found = marker.archive;
        let expected = *self.archive_id.get_or_init(|| marker.archive);
        if found != expected {
            return Err(Error::new(
                Kind::Refused,
                format!(
                    "the marker of {store} names another archive, {}, not {}; check the URL and the mount",
                    found.hex(),
                    expected.hex()
                ),
            )
            .with_source(MarkerError::WrongStore));
        }
        Ok(*named.id.get_or_init(|| marker.store))
    }

    /// Creates the archive in the default store unless it exists. Returns true if this call created it.
    pub async fn create_archive(&self) -> Result<bool> {
        let default = self.setup.current().default.clone();
        if self.archive_id.get().is_some() || default.marker_if_any().await?.is_some() {
            return self.check_marker().await.map(|_| false);
        }
        let random = u128::from(runtime::random()) << 64 | u128::from(runtime::random());
        let marker = ArchiveMarker { archive: Uuid(random.to_be_bytes()), store: StoreId::DEFAULT };
        write_marker(&default, marker).await?;
        Ok(self.check_marker().await? == marker.archive)
    }

    /// Adds a store to the archive unless it already belongs to it. Returns true if this call wrote its marker.
    pub async fn add_store(&self, named: &NamedStore) -> Result<bool> {
        let create = async {
            let archive = self.check_marker().await?;
            let registered = self.registered_stores().await?;
            let is_new = named.marker_if_any().await?.is_none();
            if is_new && registered.iter().any(|(_, name)| *name == named.name) {
                let remedy = "check the URL and the mount, or use a new name if this is a new store";
                bail!(
                    Refused,
                    "{} has no archive marker, but a store of this name was made before; {remedy}",
                    named.store
                );
            }
            if is_new {
                write_marker(named, ArchiveMarker { archive, store: StoreId((runtime::random() as u32).max(1)) })
                    .await?;
            }
            let id = self.check_marker_of(named).await?;
            if id != StoreId::DEFAULT && !registered.contains(&(id, named.name.clone())) {
                self.default_store().put(&format!("{}{id}-{}", layout::STORES, named.name), Bytes::new()).await?;
            }
            Ok(is_new)
        };
        create.await.context(format_args!("store `{}`", named.name))
    }

    /// Fails if two configured stores have the same id. Unreachable stores are skipped.
    ///
    /// Index entries refer to a store by its id, so a store and a copy of it cannot both be in use.
    pub async fn check_distinct(&self, setup: &ArchiveSetup) -> Result<()> {
        let markers: Vec<_> =
            setup.others.iter().map(|named| with_timeout(UNUSED_STORE_TIMEOUT, self.identify(named))).collect();
        let _a_store_that_is_down_is_not_in_use = join_all(markers).await;
        let mut names = BTreeMap::new();
        for named in setup.stores() {
            if let Some(other) = named.known_id().and_then(|id| names.insert(id, &named.name)) {
                let remedy = "remove one from the configuration, or give the new store an empty location";
                bail!(Config, "stores `{other}` and `{}` have the same marker; {remedy}", named.name);
            }
        }
        Ok(())
    }

    /// Reads the marker of every configured store, and returns each distinct store with its id.
    ///
    /// Any unreachable store fails the call, because an object can be called missing only if every store was searched.
    pub async fn all_checked(&self) -> Result<Vec<(StoreId, Arc<NamedStore>)>> {
        let mut stores: Vec<(StoreId, Arc<NamedStore>)> = Vec::new();
        for named in self.setup.current().stores() {
            let id = self.check_marker_of(named).await.context(format_args!("store `{}`", named.name))?;
            if stores.iter().all(|(known, _)| *known != id) {
                stores.push((id, named.clone()));
            }
        }
        Ok(stores)
    }

    /// Fails if a store that was added to the archive is not in the configuration.
    pub async fn check_all_configured(&self) -> Result<()> {
        let configured = self.all_checked().await?;
        for (id, name) in self.registered_stores().await? {
            if configured.iter().all(|(known, _)| *known != id) {
                let key = format!("{}/{}{id}-{name}", self.default_store(), layout::STORES);
                bail!(
                    Refused,
                    "store `{name}` is not configured; add it to the configuration or, if it is retired and empty, \
                     delete {key}"
                );
            }
        }
        Ok(())
    }

    /// Lists the id and name under which each store was added to the archive.
    async fn registered_stores(&self) -> Result<Vec<(StoreId, String)>> {
        let parse = |name: &String| {
            let (id, name) = name.split_once('-')?;
            Some((StoreId(u32::from_str_radix(id, 16).ok()?), name.into()))
        };
        Ok(self.list(layout::STORES, Filter::All).await?.iter().filter_map(parse).collect())
    }

    /// Lists the names under a prefix of the default store.
    pub(super) async fn list(&self, prefix: &str, filter: Filter<'_>) -> Result<Vec<String>> {
        self.default_store().list(prefix, filter).await
    }
}

async fn write_marker(named: &NamedStore, marker: ArchiveMarker) -> Result<()> {
    named.store.create_root().await?;
    named.store.put_new(layout::MARKER, marker.encode()).await
}
