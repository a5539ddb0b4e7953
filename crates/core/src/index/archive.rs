//! The handle to an open archive, which the parts of a process share.

use std::{collections::BTreeMap, mem::discriminant, sync::Arc};

use coldlog_common::error::{Context, Result};
use coldlog_format::kafka::Uuid;
use coldlog_store::{Location, ReadOnlyStore, StoreSettings};
use tokio::sync::Mutex;

use super::{
    ArchiveSetup, ChangeNotifier, Index, LiveSetup, NamedStore, StoredObjects, Stores, WriterAdmission,
    key_check::check_key_against_segments,
};
use crate::policy::DEFAULT_STORE;

/// An open archive, made up of its setup, its stores, the objects in them, and the checks on writers.
pub struct Archive {
    /// The stores, keys and topic policies that are currently configured.
    pub setup: Arc<LiveSetup>,
    /// The stores, with the checks that they belong to this archive.
    pub stores: Arc<Stores>,
    /// Uncached access to the objects of segments and partitions.
    pub objects: StoredObjects,
    /// The checks that a process must pass before it writes.
    pub admission: WriterAdmission,
    /// The notifications through which processes tell each other which partitions have changed.
    pub notifications: Arc<ChangeNotifier>,
    /// The archives whose history this one serves, by URL.
    others: Mutex<BTreeMap<String, Arc<Archive>>>,
}

impl Archive {
    /// Creates the handle without contacting any store.
    ///
    /// `expected_id` is the id of the archive that this process served before, if that is known. A store with another
    /// archive's marker is then refused.
    pub fn new(setup: ArchiveSetup, expected_id: Option<Uuid>) -> Self {
        let setup = Arc::new(LiveSetup::new(setup));
        let stores = Arc::new(Stores::new(setup.clone(), expected_id));
        let objects = StoredObjects::new(setup.clone(), stores.clone());
        let admission = WriterAdmission::new(setup.clone(), stores.clone());
        let notifications = ChangeNotifier::new(stores.clone());
        Self { setup, stores, objects, admission, notifications, others: Mutex::default() }
    }

    /// Returns the archive at `url` for reading only, or this archive if there is no URL.
    ///
    /// The other archive is read with this one's keys. If its store is of the same kind as the default store, it is
    /// also reached through the same endpoint and with the same credentials.
    pub async fn or_other(self: &Arc<Self>, url: Option<&str>) -> Result<Arc<Self>> {
        let Some(url) = url else { return Ok(self.clone()) };
        let setup = self.setup.current();
        let location = Location::parse(url)?;
        let settings =
            match setup.default_settings.clone().filter(|own| discriminant(&own.location) == discriminant(&location)) {
                Some(own) => StoreSettings { location, ..own },
                None => StoreSettings::at(location),
            };
        let mut others = self.others.lock().await;
        let known = others.get(url);
        if let Some(known) = known.filter(|known| {
            let known = known.setup.current();
            known.default_settings.as_ref() == Some(&settings) && known.keys == setup.keys
        }) {
            return Ok(known.clone());
        }
        let store = ReadOnlyStore(coldlog_store::open(&settings).await.context(url)?);
        let other_setup = ArchiveSetup {
            default: Arc::new(NamedStore::new(DEFAULT_STORE, Arc::new(store))),
            default_settings: Some(settings),
            others: Vec::new(),
            keys: setup.keys.clone(),
            policies: Default::default(),
        };
        // Partitions keep their handle, so new credentials and keys replace the setup inside it.
        if let Some(known) = known {
            known.setup.replace(other_setup);
            return Ok(known.clone());
        }
        let other = Arc::new(Self::new(other_setup, None));
        other.stores.check_marker().await?;
        Ok(others.entry(url.into()).or_insert(other).clone())
    }

    /// Passes a reloaded configuration's credentials and keys on to the other archives that are in use.
    pub(crate) async fn reopen_others(self: &Arc<Self>) {
        let urls: Vec<String> = self.others.lock().await.keys().cloned().collect();
        for url in urls {
            if let Err(error) = self.or_other(Some(&url)).await {
                tracing::warn!(%error, "cannot apply the new configuration to the archive of a cloned cluster");
            }
        }
    }

    /// Checks that the named key is the same key that encrypted earlier segments under that name.
    ///
    /// This must succeed before a data key is wrapped with the key. The first use of a key records its fingerprint.
    pub async fn admit_key(self: &Arc<Self>, setup: &ArchiveSetup, name: &str) -> Result<()> {
        let index = Index::new(self.clone());
        self.admission.admit_key(setup, name, check_key_against_segments(&index, setup, name)).await
    }
}
