//! Accesses a table's files, with the operator's credentials or with those that the catalog vends.

use std::{path::Path, sync::Arc, time::Duration};

use bytes::Bytes;
use coldlog_common::{
    error::{Context, Kind, Result, bail},
    runtime::with_timeout,
};
use coldlog_store::{Location, Store, StoreSettings};
use futures::{StreamExt, TryStreamExt, stream};
use moka::{policy::EvictionPolicy, sync::Cache};

use super::{
    credential_cache::CredentialCache,
    name::TableName,
    storage::{SettingsOrigin, StorageAccess},
};
use crate::{blocking_pool::block_on, settings::Config};

const MAX_OPEN_TABLES: u64 = 4096;
const PARALLEL_DELETES: usize = 16;
const DISCARD_TIMEOUT: Duration = Duration::from_secs(20);

/// Fetches the properties and credentials for a table's store from the catalog.
pub type CredentialVendor = Box<dyn Fn() -> Result<StorageAccess> + Send + Sync>;
/// A location, and the table whose vended credentials are used for it.
type TableKey = (String, Option<TableName>);

/// Opens and caches the stores that hold tables' files.
pub struct Warehouse {
    configured: Option<StoreSettings>,
    archive: StoreSettings,
    open: Cache<TableKey, Arc<TableFiles>>,
}

/// The files under one table's location.
pub struct TableFiles {
    location: String,
    settings: StoreSettings,
    origin: SettingsOrigin,
    vendor: Option<CredentialVendor>,
    store: CredentialCache<Arc<dyn Store>>,
}

/// Files that no commit refers to yet. They are deleted when this value is dropped, unless `keep` is called.
pub struct UncommittedFiles {
    files: Arc<TableFiles>,
    paths: Vec<String>,
}

impl Warehouse {
    pub fn new(config: &Config) -> Self {
        Self {
            configured: config.mirror.warehouse.clone(),
            archive: config.default_store.clone(),
            open: Cache::builder().max_capacity(MAX_OPEN_TABLES).eviction_policy(EvictionPolicy::lru()).build(),
        }
    }

    /// Returns the URL under which new tables go, for a catalog that does not choose their locations. It is `named`, or
    /// else the `url` of `[warehouse]`, or else `default_directory`.
    pub fn root(&self, named: Option<&str>, default_directory: &Path) -> Result<String> {
        let location = match (named, &self.configured) {
            (Some(url), _) => Location::parse(url)?,
            (None, Some(configured)) => configured.location.clone(),
            (None, None) => Location::Directory(default_directory.into()),
        };
        self.url_of(location)
    }

    /// Returns the `url` of `[warehouse]`, in the form that table metadata uses.
    pub fn configured_root(&self) -> Result<Option<String>> {
        self.configured.as_ref().map(|configured| self.url_of(configured.location.clone())).transpose()
    }

    fn url_of(&self, location: Location) -> Result<String> {
        let url = match location {
            Location::Directory(path) => match std::path::absolute(path)?.to_str() {
                Some(path) if !path.contains(['?', '#']) => format!("file://{path}"),
                _ => bail!(Config, "the path must be UTF-8 with no ? or #, since readers parse it as a URL"),
            },
            location => block_on(coldlog_store::open(&self.settings(location).0))?.to_string(),
        };
        Ok(url.trim_end_matches('/').into())
    }

    /// Returns the files under `location`. If there is a `vendor`, it supplies the catalog's properties and credentials
    /// for their store.
    pub fn files(&self, location: &str, vendor: Option<(&TableName, CredentialVendor)>) -> Result<Arc<TableFiles>> {
        let location = location.trim_end_matches('/');
        let (table, vendor) = vendor.unzip();
        let open = || {
            // Iceberg's locations look like URLs, but nothing in them is escaped.
            let place = match location.starts_with("file:") {
                true => Location::Directory(Path::new("/").join(strip_scheme(location))),
                false => Location::parse(location).context(location)?,
            };
            let (settings, origin) = self.settings(place);
            Ok(Arc::new(TableFiles {
                location: location.into(),
                settings,
                origin,
                vendor,
                store: CredentialCache::default(),
            }))
        };
        self.open.try_get_with((location.into(), table.cloned()), open).map_err(Arc::unwrap_or_clone)
    }

    /// Returns the settings for a location. They come from `[warehouse]` or else from the default store, whichever is
    /// the same kind of store as the location. If neither is, the settings are the defaults.
    fn settings(&self, mut location: Location) -> (StoreSettings, SettingsOrigin) {
        let is_same_kind =
            |known: &&StoreSettings| std::mem::discriminant(&known.location) == std::mem::discriminant(&location);
        let configured = self.configured.as_ref().filter(is_same_kind);
        let origin = if configured.is_some() { SettingsOrigin::Warehouse } else { SettingsOrigin::DefaultStore };
        let Some(known) = configured.or(Some(&self.archive).filter(is_same_kind)) else {
            return (StoreSettings::at(location), origin);
        };
        if let (Location::Hdfs(hdfs), Location::Hdfs(known)) = (&mut location, &known.location) {
            hdfs.copy_access_settings(known);
        }
        let mut settings = StoreSettings { location, ..known.clone() };
        // An archive's storage class is too slow and too expensive for files that are soon rewritten.
        settings.s3.storage_class.take_if(|_| configured.is_none());
        (settings, origin)
    }
}

/// Strips the scheme and leading slashes, so that `file:/a` equals `file:///a` and `s3://b` equals `s3a://b`.
fn strip_scheme(path: &str) -> &str {
    path.split_once(":/").map_or(path, |(_, rest)| rest).trim_start_matches('/')
}

impl TableFiles {
    /// Returns the full path of a key.
    pub fn path(&self, key: &str) -> String {
        format!("{}/{key}", self.location)
    }

    /// Returns a path's key, relative to the table's location. Fails if the path is outside that location.
    pub fn key<'a>(&self, path: &'a str) -> Result<&'a str> {
        let key = strip_scheme(path).strip_prefix(strip_scheme(&self.location)).and_then(|rest| rest.strip_prefix('/'));
        match key.filter(|key| !key.split('/').any(|part| matches!(part, "" | "." | ".."))) {
            Some(key) => Ok(key),
            None => bail!(Refused, "{path} is outside the table's location, {}", self.location),
        }
    }

    /// Returns true for a table in S3 Tables, which lets no client list or delete files and removes unused ones itself.
    pub fn is_in_table_bucket(&self) -> bool {
        matches!(&self.settings.location, Location::S3 { bucket, .. } if bucket.ends_with("--table-s3"))
    }

    /// Returns the table's store, after renewing credentials that are past half of their lifetime.
    pub fn store(&self) -> Result<Arc<dyn Store>> {
        self.store.get(|| {
            let Some(vendor) = &self.vendor else {
                return Ok((block_on(coldlog_store::open(&self.settings))?, Duration::MAX));
            };
            let (resolved, access) = vendor()
                .and_then(|access| Ok((access.resolve(&self.settings, self.origin)?, access)))
                .context("cannot get storage credentials from the catalog")
                .map_err(|error| error.with_kind(Kind::Denied))?;
            let store = block_on(coldlog_store::open(&resolved.settings))?;
            if resolved.uses_archive_settings {
                self.check_server(&*store, access.metadata_file.as_deref())?;
            }
            Ok((store, resolved.lifetime))
        })
    }

    /// Checks that the store holds the table's metadata. Otherwise files could be written to a bucket of the same name
    /// on the archive's server, where no reader of the table would find them.
    fn check_server(&self, store: &dyn Store, metadata_file: Option<&str>) -> Result<()> {
        let is_bucket =
            matches!(self.settings.location, Location::S3 { .. } | Location::Gcs { .. } | Location::Azure(_));
        let Some(key) = metadata_file.and_then(|path| self.key(path).ok()).filter(|_| is_bucket) else { return Ok(()) };
        match block_on(store.status(key)) {
            Err(error) if !error.is_transient() => {
                let error = error.context("cannot find the table's metadata where its files would be written");
                let advice = "set url, endpoint and credentials_file in [warehouse] for the tables' store";
                Err(error.with_kind(Kind::Refused).with_advice(advice))
            }
            status => status.map(drop),
        }
    }

    /// Discards vended credentials if the store refused a request, since they may have been revoked. Such an error is
    /// returned as `Denied`.
    pub fn invalidate_if_refused<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.map_err(|error| match error.kind {
            Kind::Refused if self.vendor.is_some() && !matches!(self.settings.location, Location::Directory(_)) => {
                self.store.invalidate();
                error.with_kind(Kind::Denied)
            }
            _ => error,
        })
    }

    pub fn create_root(&self) -> Result<()> {
        block_on(self.store()?.create_root())
    }

    pub fn read(&self, path: &str) -> Result<Bytes> {
        self.invalidate_if_refused(block_on(self.store()?.read(self.key(path)?)))
    }

    pub fn put(&self, path: &str, body: Bytes) -> Result<()> {
        self.invalidate_if_refused(block_on(self.store()?.put(self.key(path)?, body)))
    }

    /// Deletes the files in parallel, within the time limit.
    pub fn delete(&self, paths: &[String], limit: Duration) -> Result<()> {
        let store = self.store()?;
        let deletes = stream::iter(paths).map(async |path| store.delete(self.key(path)?).await);
        self.invalidate_if_refused(block_on(with_timeout(
            limit,
            deletes.buffer_unordered(PARALLEL_DELETES).try_collect(),
        )))
    }

    /// Deletes unused files. A failure is only logged, and `coldlog orphans` can delete the files later.
    pub fn discard(&self, paths: impl IntoIterator<Item = String>) {
        if self.is_in_table_bucket() {
            return;
        }
        let paths: Vec<String> = paths.into_iter().filter(|path| self.key(path).is_ok()).collect();
        if let Some(error) = paths.chunks(500).find_map(|chunk| self.delete(chunk, DISCARD_TIMEOUT).err()) {
            tracing::warn!(%error, "cannot delete unused files in {}; run `coldlog orphans`", self.location);
        }
    }
}

impl UncommittedFiles {
    pub fn new(files: &Arc<TableFiles>) -> Self {
        Self { files: files.clone(), paths: Vec::new() }
    }

    /// Registers a file that is about to be written, and returns its path.
    pub fn add(&mut self, key: &str) -> String {
        self.paths.push(self.files.path(key));
        self.files.path(key)
    }

    /// Takes over the files of `other`.
    pub fn absorb(&mut self, mut other: Self) {
        self.paths.append(&mut other.paths);
    }

    /// Keeps the files, because a commit refers to them or still may.
    pub fn keep(mut self) {
        self.paths.clear();
    }
}

impl Drop for UncommittedFiles {
    fn drop(&mut self) {
        // Keep the files during a panic, because a commit that refers to them may have succeeded just before it.
        if !std::thread::panicking() {
            self.files.discard(self.paths.drain(..));
        }
    }
}
