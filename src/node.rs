//! The parts of a running coldlog, put together.

use std::{path::PathBuf, sync::Arc};

use crate::{
    cache::Cache,
    config::Config,
    error::Result,
    index::{Archive, Index},
    kafka::Uuid,
    metrics::Metrics,
    read::Reader,
    store,
    upload::Uploader,
};

pub struct Node {
    pub archive: Arc<Archive>,
    pub index: Index,
    pub cache: Arc<Cache>,
    pub reader: Arc<Reader>,
    pub uploader: Uploader,
    pub metrics: Arc<Metrics>,
}

impl Node {
    /// Asks no store anything.
    pub async fn open(config: &Config, expected_archive: Option<Uuid>, cache_folder: Option<PathBuf>) -> Result<Self> {
        let metrics = Arc::new(Metrics::default());
        let archive = Arc::new(Archive::new(store::open(&config.store).await?, expected_archive));
        let cache = Cache::open(archive.clone(), &config.cache, cache_folder, metrics.clone()).await;
        Ok(Self {
            index: Index::new(archive.clone()),
            reader: Reader::new(cache.clone()),
            uploader: Uploader::new(archive.clone(), config.upload.clone(), metrics.clone()),
            archive,
            cache,
            metrics,
        })
    }
}
