//! The stores, keys and topic policies that an archive is configured with.

use std::sync::{Arc, OnceLock};

use coldlog_common::error::{Context, Error, Kind, Result, bail};
use coldlog_format::{
    kafka::Topic,
    segment::{
        Keyring, StoreId, StoredMeta, layout,
        marker::{ArchiveMarker, MarkerError},
    },
};
use coldlog_store::Store;
use parking_lot::Mutex;

use crate::policy::{DEFAULT_STORE, KeyedSettings, Overrides, Policies, Policy};

/// The setup that is in effect, together with the policy overrides from control commands. Both can change at run time.
pub struct LiveSetup {
    current: Mutex<Arc<ArchiveSetup>>,
    overrides: Mutex<Arc<Overrides>>,
}

impl LiveSetup {
    /// Returns true if some rule, or some override on its own, gives a policy that passes the test.
    pub fn has_policy(&self, test: impl Fn(&Policy) -> bool) -> bool {
        let is_overridden = self.overrides().iter().any(|setting| {
            let mut policy = Policy::default();
            policy.set(&setting.key, &setting.value).is_ok() && test(&policy)
        });
        is_overridden || self.current().policies.rules.iter().any(|rule| test(&rule.policy))
    }

    pub(super) fn new(setup: ArchiveSetup) -> Self {
        Self { current: Mutex::new(Arc::new(setup)), overrides: Mutex::default() }
    }

    /// Returns the setup that is in effect. A later reload does not change the returned value.
    pub fn current(&self) -> Arc<ArchiveSetup> {
        self.current.lock().clone()
    }

    /// Replaces the stores, keys and policies in one step.
    pub fn replace(&self, setup: ArchiveSetup) {
        *self.current.lock() = Arc::new(setup);
    }

    /// Returns the topic overrides that are in effect.
    pub fn overrides(&self) -> Arc<Overrides> {
        self.overrides.lock().clone()
    }

    /// Replaces all topic overrides.
    pub fn replace_overrides(&self, overrides: Overrides) {
        *self.overrides.lock() = Arc::new(overrides);
    }

    /// Returns a topic's effective policy, which is its configured policy with the overrides applied.
    pub fn policy(&self, topic: &Topic) -> Policy {
        self.overrides().apply(topic.as_str(), self.current().policies.policy_for(topic))
    }

    /// Fails if the topic's policy requires encryption and the segment is stored unencrypted.
    pub fn check_encrypted(&self, topic: &Topic, envelope: &StoredMeta) -> Result<()> {
        if let Some(key) = self.policy(topic).encryption_key.filter(|_| !envelope.is_encrypted()) {
            bail!(
                Refused,
                "the topic's policy encrypts with key `{key}`, but segments that were uploaded without that rule are \
                 stored in the clear until they are deleted. Delete the records up to the end of the last such \
                 segment, with kafka-delete-records.sh for the plugin's segments and `coldlog trim` for the others"
            );
        }
        Ok(())
    }
}

/// The stores, keys and topic policies from one version of the configuration.
pub struct ArchiveSetup {
    /// The default store, which holds the index.
    pub default: Arc<NamedStore>,
    /// The settings from which the default store was opened, if it was opened from settings.
    pub default_settings: Option<coldlog_store::StoreSettings>,
    /// The additional stores, which hold only segment data.
    pub others: Vec<Arc<NamedStore>>,
    /// The encryption keys by name.
    pub keys: Keyring,
    /// The topic rules from the configuration file.
    pub policies: Policies,
}

/// A store together with its name in the configuration.
pub struct NamedStore {
    /// The store's name in the configuration.
    pub name: String,
    /// The client for the store.
    pub store: Arc<dyn Store>,
    /// The store's id. It is set when the marker is first read, or at creation for the default store.
    pub(super) id: OnceLock<StoreId>,
}

impl ArchiveSetup {
    /// Returns all stores, starting with the default store.
    pub fn stores(&self) -> impl Iterator<Item = &Arc<NamedStore>> {
        [&self.default].into_iter().chain(&self.others)
    }

    /// Returns the store with this name, or an error that lists the configured names.
    pub fn store_named(&self, name: &str) -> Result<&Arc<NamedStore>> {
        self.stores().find(|named| named.name == name).ok_or_else(|| {
            let names: Vec<&str> = self.stores().map(|named| named.name.as_str()).collect();
            Error::new(
                Kind::Config,
                format!("no store is named `{name}`; the configuration has `{}`", names.join("`, `")),
            )
        })
    }
}

impl NamedStore {
    /// Pairs a store with its name.
    pub fn new(name: &str, store: Arc<dyn Store>) -> Self {
        let id = if name == DEFAULT_STORE { StoreId::DEFAULT.into() } else { OnceLock::new() };
        Self { name: name.into(), store, id }
    }

    /// Returns the store's id, or `None` if its marker has to be read first.
    pub fn known_id(&self) -> Option<StoreId> {
        self.id.get().copied()
    }

    pub(super) async fn marker_if_any(&self) -> Result<Option<ArchiveMarker>> {
        match self.store.read(layout::MARKER).await {
            Ok(bytes) => ArchiveMarker::decode(&bytes).map(Some).context(&self.store),
            Err(error) if error.kind == Kind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub(super) async fn marker(&self) -> Result<ArchiveMarker> {
        let Some(marker) = self.marker_if_any().await? else {
            let remedy = "check the URL and the mount, or run `coldlog init` to create a new archive";
            return Err(Error::new(Kind::Refused, format!("{} has no archive marker; {remedy}", self.store))
                .with_source(MarkerError::Missing));
        };
        Ok(marker)
    }
}
