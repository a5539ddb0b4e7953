//! Lists the bundles that `coldlog backup` has written, and caches their manifests for all partitions.
//!
//! # Contract
//!
//! - A bundle exists from the write of its manifest, which follows the write of its data object.
//! - A bundle is deleted only after the index has its records. A reader that lists the bundles first, and the index
//!   second, therefore misses no record.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use coldlog_common::{
    error::{Context, Error, Kind, Result},
    runtime,
};
use coldlog_format::{
    kafka::PartitionId,
    segment::{Bundle, BundleId, Entry, layout},
};
use coldlog_store::Filter;
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::Stores;

const PARALLEL_READS: usize = 32;
/// How long a listing is reused if no backup has ever run, so that such an archive pays few requests for backups.
const NO_BACKUP_TTL: Duration = Duration::from_secs(5);

/// The bundles of an archive.
pub struct Bundles {
    stores: Arc<Stores>,
    latest: Mutex<Option<Arc<BundleListing>>>,
    listing_lock: Arc<tokio::sync::Mutex<()>>,
}

/// The bundles that one listing found.
pub struct BundleListing {
    /// The time at which the listing began.
    pub began: Instant,
    /// False if no backup has ever run.
    pub has_backup: bool,
    /// The manifests.
    pub bundles: BTreeMap<BundleId, Arc<Bundle>>,
    /// The manifests that are damaged. Their offsets are missing from their partitions.
    pub damaged: BTreeMap<BundleId, Error>,
}

impl BundleListing {
    /// Returns the entries of a partition's bundled segments.
    pub fn entries_of(&self, partition: &PartitionId) -> impl Iterator<Item = Entry> {
        self.bundles.values().flat_map(|bundle| bundle.segments_of(partition)).map(|segment| segment.entry())
    }
}

impl Bundles {
    pub(super) fn new(stores: Arc<Stores>) -> Arc<Self> {
        Arc::new(Self { stores, latest: Mutex::default(), listing_lock: Arc::default() })
    }

    /// Returns the latest listing, if there is one.
    pub fn cached(&self) -> Option<Arc<BundleListing>> {
        self.latest.lock().clone()
    }

    /// Returns a listing that began after this call.
    pub async fn list(self: &Arc<Self>) -> Result<Arc<BundleListing>> {
        let requested_at = Instant::now();
        self.list_unless(|listing| listing.began > requested_at).await
    }

    /// Returns a listing that began after `moment`, or a recent one that shows that no backup has ever run.
    pub async fn listed_since(self: &Arc<Self>, moment: Option<Instant>) -> Result<Arc<BundleListing>> {
        let shows_no_backup = |listing: &BundleListing| !listing.has_backup && listing.began.elapsed() < NO_BACKUP_TTL;
        self.list_unless(|listing| Some(listing.began) > moment || shows_no_backup(listing)).await
    }

    /// Drops the cached manifests, to free their memory.
    pub fn forget(&self) {
        *self.latest.lock() = None;
    }

    async fn list_unless(self: &Arc<Self>, is_usable: impl Fn(&BundleListing) -> bool) -> Result<Arc<BundleListing>> {
        let usable = || self.cached().filter(|listing| is_usable(listing));
        if let Some(listing) = usable() {
            return Ok(listing);
        }
        let listing_guard = self.listing_lock.clone().lock_owned().await;
        if let Some(listing) = usable() {
            return Ok(listing);
        }
        let bundles = self.clone();
        runtime::detached(async move {
            let listing = Arc::new(bundles.read_listing().await.context("cannot list the backup's bundles")?);
            *bundles.latest.lock() = Some(listing.clone());
            drop(listing_guard);
            Ok(listing)
        })
        .await
    }

    async fn read_listing(&self) -> Result<BundleListing> {
        let began = Instant::now();
        let previous = self.cached();
        let store = self.stores.default_store();
        let names = store.list(layout::BUNDLES, Filter::All).await?;
        let read = |id: BundleId| {
            let known = previous.as_ref().and_then(|listing| listing.bundles.get(&id).cloned());
            let store = store.clone();
            async move {
                if let Some(known) = known {
                    return Ok(Some((id, Ok(known))));
                }
                let key = layout::bundle_manifest(id);
                let bytes = match store.read(&key).await {
                    Err(error) if error.kind == Kind::NotFound => return Ok(None),
                    bytes => bytes?,
                };
                match Bundle::decode(id, &bytes).context(format_args!("{store}/{key}")) {
                    Err(error) if error.kind != Kind::DataLoss => Err(error),
                    decoded => Ok(Some((id, decoded.map(Arc::new)))),
                }
            }
        };
        let ids: Vec<BundleId> = names.iter().filter_map(|name| BundleId::parse(name)).collect();
        let found: Vec<_> = stream::iter(ids).map(read).buffered(PARALLEL_READS).try_collect().await?;
        let mut listing =
            BundleListing { began, has_backup: !names.is_empty(), bundles: BTreeMap::new(), damaged: BTreeMap::new() };
        for (id, bundle) in found.into_iter().flatten() {
            match bundle {
                Ok(bundle) => drop(listing.bundles.insert(id, bundle)),
                Err(error) => {
                    let error = error.with_advice("its records are lost; delete that object, and look for gaps");
                    if previous.as_ref().is_none_or(|listing| !listing.damaged.contains_key(&id)) {
                        tracing::warn!(%error, "the records of a damaged bundle cannot be read");
                    }
                    listing.damaged.insert(id, error);
                }
            }
        }
        Ok(listing)
    }
}
