//! The stores, keys and policies in force. A reload replaces them all at once.

use std::sync::{Arc, OnceLock};

use coldlog_common::error::{Context, Error, Kind, Result, bail};
use coldlog_format::{
    kafka::Topic,
    segment::{Envelope, Keyring, StoreId, layout, marker::Marker},
};
use coldlog_store::Store;
use parking_lot::Mutex;

use crate::policy::{DEFAULT_STORE, Overrides, Policies, Policy};

pub struct LiveSetup {
    current: Mutex<Arc<Setup>>,
    overrides: Mutex<Arc<Overrides>>,
}

impl LiveSetup {
    pub(super) fn new(setup: Setup) -> Self {
        Self { current: Mutex::new(Arc::new(setup)), overrides: Mutex::default() }
    }

    pub fn current(&self) -> Arc<Setup> {
        self.current.lock().clone()
    }

    pub fn replace(&self, setup: Setup) {
        *self.current.lock() = Arc::new(setup);
    }

    pub fn overrides(&self) -> Arc<Overrides> {
        self.overrides.lock().clone()
    }

    pub fn replace_overrides(&self, overrides: Overrides) {
        *self.overrides.lock() = Arc::new(overrides);
    }

    pub fn policy(&self, topic: &Topic) -> Policy {
        self.overrides().apply(topic.as_str(), self.current().policies.of(topic))
    }

    /// Fails for a segment that is stored in the clear, if the topic's policy encrypts.
    pub fn check_encrypted(&self, topic: &Topic, envelope: &Envelope) -> Result<()> {
        if let Some(key) = self.policy(topic).encryption_key.filter(|_| !envelope.is_encrypted()) {
            bail!(
                Refused,
                "the topic's policy encrypts with key `{key}`, but records that were uploaded without that rule are \
                 stored in the clear until their segments are deleted. Use kafka-delete-records.sh for the plugin's \
                 segments and `coldlog trim` for the others, up to the end of the last such segment"
            );
        }
        Ok(())
    }
}

pub struct Setup {
    /// It holds the index.
    pub default: Arc<Site>,
    pub others: Vec<Arc<Site>>,
    pub keys: Keyring,
    pub policies: Policies,
}

/// A store under its name in the configuration.
pub struct Site {
    pub name: String,
    pub store: Arc<dyn Store>,
    /// From the first marker that was read.
    pub(super) id: OnceLock<StoreId>,
}

impl Setup {
    pub fn sites(&self) -> impl Iterator<Item = &Arc<Site>> {
        [&self.default].into_iter().chain(&self.others)
    }

    pub fn site(&self, name: &str) -> Result<&Arc<Site>> {
        self.sites().find(|named| named.name == name).ok_or_else(|| {
            let names: Vec<&str> = self.sites().map(|named| named.name.as_str()).collect();
            Error::new(
                Kind::Config,
                format!("no store is named `{name}`; the configuration has `{}`", names.join("`, `")),
            )
        })
    }
}

impl Site {
    pub fn new(name: &str, store: Arc<dyn Store>) -> Self {
        let id = if name == DEFAULT_STORE { StoreId::DEFAULT.into() } else { OnceLock::new() };
        Self { name: name.into(), store, id }
    }

    pub fn known_id(&self) -> Option<StoreId> {
        self.id.get().copied()
    }

    pub(super) async fn marker_if_any(&self) -> Result<Option<Marker>> {
        match self.store.read(layout::MARKER).await {
            Ok(bytes) => Marker::decode(&bytes).map(Some).context(&self.store),
            Err(error) if error.kind == Kind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub(super) async fn marker(&self) -> Result<Marker> {
        let Some(marker) = self.marker_if_any().await? else {
            let remedy = "check the URL and the mount, or run `coldlog init` if it is new";
            bail!(Refused, "{} has no archive marker; {remedy}", self.store);
        };
        Ok(marker)
    }
}
