//! The stores of one archive, and the markers that prove that they are.
//!
//! A mistyped prefix or a lost mount lists as empty, and a broker that believes it discards its history. So an empty
//! listing counts, and a write is acknowledged, only once the marker has been seen again.

use std::sync::{Arc, OnceLock};

use crate::{
    ambient,
    error::{About, Kind, Result, bail},
    kafka::Uuid,
    segment::{StoreId, layout, marker::Marker},
    store::{Filter, Store},
};

pub struct Archive {
    default: Arc<dyn Store>,
    id: OnceLock<Uuid>,
}

impl Archive {
    /// `expected` is the archive that this process served before, if it knows.
    pub fn new(default: Arc<dyn Store>, expected: Option<Uuid>) -> Self {
        Self { default, id: expected.map(OnceLock::from).unwrap_or_default() }
    }

    /// The store that holds the index.
    pub fn default_store(&self) -> &Arc<dyn Store> {
        &self.default
    }

    pub async fn store(&self, id: StoreId) -> Result<Arc<dyn Store>> {
        if id != StoreId::DEFAULT {
            bail!(Refused, "the data is in store {id}, which is not configured");
        }
        Ok(self.default.clone())
    }

    /// Makes the archive unless it is there. True if this call made it.
    pub async fn create(&self) -> Result<bool> {
        if self.read_marker().await?.is_some() || self.id.get().is_some() {
            return self.check().await.map(|_| false);
        }
        self.default.create_root().await?;
        let random = u128::from(ambient::random()) << 64 | u128::from(ambient::random());
        let marker = Marker { archive: Uuid(random.to_be_bytes()), store: StoreId::DEFAULT };
        self.default.put_new(layout::MARKER, marker.encode()).await?;
        Ok(self.check().await? == marker.archive)
    }

    /// Reads the marker, and gives the archive's id.
    pub async fn check(&self) -> Result<Uuid> {
        let store = &self.default;
        let Some(marker) = self.read_marker().await? else {
            bail!(
                Refused,
                "{store} has no archive marker; check the URL and the mount, or run `coldlog init` if it is new"
            );
        };
        if marker.store != StoreId::DEFAULT {
            bail!(Refused, "the marker of {store} says that it holds data only, so it cannot be the default store");
        }
        let (found, expected) = (marker.archive, *self.id.get_or_init(|| marker.archive));
        if found != expected {
            bail!(Refused, "the marker of {store} names another archive, {}, not {}", found.hex(), expected.hex());
        }
        Ok(found)
    }

    /// Lists a folder of the index.
    pub(super) async fn list(&self, folder: &str, filter: Filter<'_>) -> Result<Vec<String>> {
        self.default.list(folder, filter).await
    }

    async fn read_marker(&self) -> Result<Option<Marker>> {
        match self.default.read(layout::MARKER).await {
            Ok(bytes) => Marker::decode(&bytes).map(Some).about(&self.default),
            Err(error) if error.kind == Kind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }
}
