//! A table's files, reached with the operator's credentials or with those that the catalog vends.

use std::{collections::BTreeMap, num::NonZeroUsize, path::Path, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use lru::LruCache;
use parking_lot::Mutex;

use crate::{
    ambient::{self, within},
    config::Config,
    error::{About, Kind, Result, bail},
    mirror::{TableName, lease::Lease, wait},
    store::{self, Credentials, Location, Store, StoreSettings},
};

const OPEN_TABLES: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
const PARALLEL_DELETES: usize = 16;
const DISCARD_WITHIN: Duration = Duration::from_secs(20);
/// For credentials that name no end.
const ASSUMED_LIFETIME: Duration = Duration::from_secs(900);

pub type Properties = BTreeMap<String, String>;
/// Asks the catalog how to reach a table's store.
pub type Vendor = Box<dyn Fn() -> Result<Properties> + Send + Sync>;
/// A location, with the table that credentials for it are asked for.
type Owner = (String, Option<TableName>);

pub struct Warehouse {
    own: Option<StoreSettings>,
    archive: StoreSettings,
    open: Mutex<LruCache<Owner, Arc<Files>>>,
}

pub struct Files {
    location: String,
    settings: StoreSettings,
    /// Whether the operator named the endpoint for tables, which then beats the catalog's.
    has_own_endpoint: bool,
    vendor: Option<Vendor>,
    store: Lease<Arc<dyn Store>>,
}

/// Files that no commit names yet. They are deleted with it, unless they are kept.
pub struct Litter {
    files: Arc<Files>,
    paths: Vec<String>,
}

impl Warehouse {
    pub fn new(config: &Config) -> Self {
        Self {
            own: config.mirror.warehouse.clone(),
            archive: config.default_store.clone(),
            open: Mutex::new(LruCache::sparse(OPEN_TABLES)),
        }
    }

    /// The URL that a catalog with no say of its own puts new tables under.
    pub fn root(&self, named: Option<&str>, otherwise: &Path) -> Result<String> {
        let location = match (named, &self.own) {
            (Some(url), _) => Location::parse(url)?,
            (None, Some(own)) => own.location.clone(),
            (None, None) => Location::Directory(otherwise.into()),
        };
        let url = match location {
            Location::Directory(path) => match std::path::absolute(path)?.to_str() {
                Some(path) if !path.contains(['?', '#']) => format!("file://{path}"),
                _ => bail!(Config, "its path should be UTF-8 with no ? or #, since readers take it for a URL"),
            },
            location => wait(store::open(&self.settings(location)))?.to_string(),
        };
        Ok(url.trim_end_matches('/').into())
    }

    pub fn files(&self, location: &str, vendor: Option<(&TableName, Vendor)>) -> Result<Arc<Files>> {
        let (location, (table, vendor)) = (location.trim_end_matches('/'), vendor.unzip());
        let open = || {
            // Iceberg's locations look like URLs, but nothing in them is escaped.
            let place = match location.starts_with("file:") {
                true => Location::Directory(Path::new("/").join(bare(location))),
                false => Location::parse(location).about(location)?,
            };
            let has_own_endpoint = self.own.as_ref().is_some_and(|own| own.endpoint.is_some());
            let (settings, store) = (self.settings(place), Lease::default());
            Ok(Arc::new(Files { location: location.into(), settings, has_own_endpoint, vendor, store }))
        };
        self.open.lock().try_get_or_insert((location.into(), table.cloned()), open).cloned()
    }

    /// From `[warehouse]`, or else the way to the archive's store, if that is of the same kind.
    fn settings(&self, mut location: Location) -> StoreSettings {
        let is_alike =
            |known: &&StoreSettings| std::mem::discriminant(&known.location) == std::mem::discriminant(&location);
        let own = self.own.as_ref().filter(is_alike);
        let Some(known) = own.or(Some(&self.archive).filter(is_alike)) else { return StoreSettings::at(location) };
        if let (Location::Hdfs(hdfs), Location::Hdfs(known)) = (&mut location, &known.location) {
            hdfs.reach_like(known);
        }
        let mut settings = StoreSettings { location, ..known.clone() };
        // A class that suits an archive is too slow and too dear for files that are soon rewritten.
        settings.s3.storage_class.take_if(|_| own.is_none());
        settings
    }
}

/// Without what differs between spellings of one path, as in `file:/a`, `file:///a`, `s3://b` and `s3a://b`.
fn bare(path: &str) -> &str {
    path.split_once(":/").map_or(path, |(_, rest)| rest).trim_start_matches('/')
}

impl Files {
    pub fn path(&self, key: &str) -> String {
        format!("{}/{key}", self.location)
    }

    pub fn key<'a>(&self, path: &'a str) -> Result<&'a str> {
        let key = bare(path).strip_prefix(bare(&self.location)).and_then(|rest| rest.strip_prefix('/'));
        match key.filter(|key| !key.split('/').any(|part| matches!(part, "" | "." | ".."))) {
            Some(key) => Ok(key),
            None => bail!(Refused, "{path} is outside the table's location, {}", self.location),
        }
    }

    /// With credentials that have half of their life left.
    pub fn store(&self) -> Result<Arc<dyn Store>> {
        self.store.get(|| {
            let Some(vendor) = &self.vendor else { return Ok((wait(store::open(&self.settings))?, Duration::MAX)) };
            let vended = vendor().and_then(|given| self.with_vended(&given));
            let (settings, lifetime) = vended
                .about("cannot get storage credentials from the catalog")
                .map_err(|error| error.recast(Kind::Denied))?;
            Ok((wait(store::open(&settings))?, lifetime))
        })
    }

    fn with_vended(&self, given: &Properties) -> Result<(StoreSettings, Duration)> {
        let mut settings = self.settings.clone();
        let first = |prefix: &str| given.iter().find(|(name, _)| name.starts_with(prefix)).map(|(_, value)| value);
        let (credentials, ends_ms) = match settings.location {
            Location::S3 { .. } => {
                if let Some(endpoint) = given.get("s3.endpoint").filter(|_| !self.has_own_endpoint) {
                    settings.endpoint = Some(endpoint.trim_end_matches('/').into());
                    settings.s3.path_style = given.get("s3.path-style-access").map(|set| set == "true");
                }
                settings.region = given.get("s3.region").or(given.get("client.region")).cloned().or(settings.region);
                let line = |name: &str| {
                    Some(format!("aws_{}={}\n", name.replace('-', "_"), given.get(&format!("s3.{name}"))?))
                };
                let keys: String =
                    ["access-key-id", "secret-access-key", "session-token"].into_iter().filter_map(line).collect();
                (Some(keys).filter(|keys| !keys.is_empty()), given.get("s3.session-token-expires-at-ms"))
            }
            Location::Azure(_) => (first("adls.sas-token.").cloned(), first("adls.sas-token-expires-at-ms.")),
            _ => (None, None),
        };
        if let Some(text) = credentials {
            settings.credentials = Some(Credentials::parse(&settings.location, &text)?);
        }
        let ends_ms = ends_ms.or(given.get("expiration-time")).and_then(|ms| ms.parse::<i64>().ok());
        let left = |ends_ms: i64| Duration::from_millis(ends_ms.saturating_sub(ambient::now_ms()).max(0) as u64);
        Ok((settings, ends_ms.map_or(ASSUMED_LIFETIME, left)))
    }

    /// Credentials can be revoked before their time, so after a refusal they are asked for again.
    pub fn judged<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.map_err(|error| match error.kind {
            Kind::Refused if self.vendor.is_some() && !matches!(self.settings.location, Location::Directory(_)) => {
                self.store.end();
                error.recast(Kind::Denied)
            }
            _ => error,
        })
    }

    pub fn create_root(&self) -> Result<()> {
        wait(self.store()?.create_root())
    }

    pub fn read(&self, path: &str) -> Result<Bytes> {
        self.judged(wait(self.store()?.read(self.key(path)?)))
    }

    pub fn put(&self, path: &str, body: Bytes) -> Result<()> {
        self.judged(wait(self.store()?.put(self.key(path)?, body)))
    }

    pub fn delete(&self, paths: &[String], limit: Duration) -> Result<()> {
        let store = self.store()?;
        let deletes = stream::iter(paths).map(async |path| store.delete(self.key(path)?).await);
        self.judged(wait(within(limit, deletes.buffer_unordered(PARALLEL_DELETES).try_collect())))
    }

    /// For files that nothing needs. Those that cannot be deleted are left to `coldlog orphans`.
    pub fn discard(&self, paths: impl IntoIterator<Item = String>) {
        let paths: Vec<String> = paths.into_iter().filter(|path| self.key(path).is_ok()).collect();
        if let Some(error) = paths.chunks(500).find_map(|some| self.delete(some, DISCARD_WITHIN).err()) {
            tracing::warn!(%error, "left files in {} that nothing uses", self.location);
        }
    }
}

impl Litter {
    pub fn new(files: &Arc<Files>) -> Self {
        Self { files: files.clone(), paths: Vec::new() }
    }

    /// Gives the path of a file that is about to be written.
    pub fn add(&mut self, key: &str) -> String {
        self.paths.push(self.files.path(key));
        self.files.path(key)
    }

    pub fn absorb(&mut self, mut other: Self) {
        self.paths.append(&mut other.paths);
    }

    pub fn keep(mut self) {
        self.paths.clear();
    }
}

impl Drop for Litter {
    fn drop(&mut self) {
        // A panic may have come after a commit.
        if !std::thread::panicking() {
            self.files.discard(self.paths.drain(..));
        }
    }
}
