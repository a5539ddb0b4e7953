//! Opens the catalog, and holds the resources that the writers of all its tables share.

use std::{
    fs,
    fs::File,
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use coldlog_common::{
    error::{Context, Kind, Result},
    runtime,
};
use coldlog_store::BufferPool;

use super::catalog::{Catalog, Rest, Sqlite, files::Warehouse};
use crate::{
    library_errors::index_error,
    settings::{CatalogOptions, CatalogUrl, Config},
    status::StatusRegistry,
};

/// A catalog, and the resources that its tables' writers share.
pub struct Lakehouse {
    /// The catalog that holds the tables.
    pub catalog: Box<dyn Catalog>,
    /// The registry in which the tables' status and metrics are recorded.
    pub status: Arc<StatusRegistry>,
    /// The memory buffers for uploading data files.
    pub buffers: Arc<BufferPool>,
    /// The local directory for temporary files.
    pub data_dir: PathBuf,
}

impl Lakehouse {
    /// Opens the catalog without sending a request. With `create`, a missing SQLite file is created.
    pub fn open(
        config: &Config,
        options: &CatalogOptions,
        status: Arc<StatusRegistry>,
        create: bool,
    ) -> Result<Arc<Self>> {
        let url = options.catalog_url(&config.mirror);
        let warehouse = Warehouse::new(config);
        let named = options.warehouse.as_deref().or(config.mirror.catalog.warehouse.as_deref());
        let catalog: Result<Box<dyn Catalog>> = match &url {
            CatalogUrl::Sqlite(path) => {
                Sqlite::open(path, named, warehouse, create).map(|catalog| Box::new(catalog) as _)
            }
            CatalogUrl::Rest(url) => {
                Rest::new(url, named, &config.mirror, warehouse).map(|catalog| Box::new(catalog) as _)
            }
        };
        let catalog = catalog.context(&url).map_err(|error| error.with_kind(Kind::Config))?;
        Ok(Arc::new(Self { catalog, status, buffers: Arc::default(), data_dir: options.data_dir.clone() }))
    }

    /// Creates a temporary file that is already unlinked, so that a crash leaves nothing behind.
    pub fn scratch_file(&self) -> Result<File> {
        scratch_file_in(&self.data_dir)
    }

    /// Creates a SQLite database in an unlinked file. `layout` creates its tables, in a transaction that is never
    /// committed.
    pub fn scratch_database(&self, layout: &str) -> Result<rusqlite::Connection> {
        open_scratch(&self.data_dir, |path| {
            let connection = rusqlite::Connection::open(path).map_err(index_error)?;
            connection
                .execute_batch(
                    "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA locking_mode = EXCLUSIVE; BEGIN",
                )
                .map_err(index_error)?;
            connection.execute_batch(layout).map_err(index_error)?;
            Ok(connection)
        })
    }
}

/// Creates a temporary file like [`Lakehouse::scratch_file`].
pub fn scratch_file_in(data_dir: &Path) -> Result<File> {
    open_scratch(data_dir, |path| Ok(File::options().read(true).write(true).create_new(true).mode(0o600).open(path)?))
}

fn open_scratch<T>(data_dir: &Path, open: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
    let path = data_dir.join(format!("scratch-{:016x}", runtime::random()));
    let create = || -> Result<T> {
        fs::DirBuilder::new().recursive(true).mode(0o750).create(data_dir)?;
        let opened = open(&path);
        let removed = fs::remove_file(&path);
        opened.and_then(|opened| Ok(removed.map(|()| opened)?))
    };
    create().context(format_args!("data dir {}", data_dir.display())).map_err(|error| error.with_kind(Kind::Refused))
}
