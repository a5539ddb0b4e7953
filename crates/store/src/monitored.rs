//! Names each operation on a store, so that `progress` can say what a slow or failed request was for.

use std::{fmt, ops::Range, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;
use coldlog_common::error::Result;
use futures::{StreamExt, TryStreamExt, stream};

use super::{
    Chunks, Download, Filter, Patience, Status, Store, StoreSettings, Take, Unfinished,
    progress::{Operation, StoreMonitor, report_if_slow},
};

pub struct Monitored {
    store: Arc<dyn Store>,
    monitor: Arc<StoreMonitor>,
}

impl Monitored {
    pub fn new(store: Arc<dyn Store>, settings: &StoreSettings) -> Self {
        Self { monitor: Arc::new(StoreMonitor::new(store.to_string(), settings)), store }
    }

    fn operation(&self, verb: &'static str, key: &str) -> Arc<Operation> {
        Arc::new(Operation { store: self.monitor.clone(), verb, key: key.into() })
    }
}

async fn run<T>(operation: Arc<Operation>, work: impl Future<Output = Result<T>>) -> Result<T> {
    operation.clone().run(work).await.map_err(|error| operation.name_in(error))
}

impl fmt::Display for Monitored {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.store.fmt(f)
    }
}

#[async_trait]
impl Store for Monitored {
    async fn create_root(&self) -> Result<()> {
        run(self.operation("create", ""), self.store.create_root()).await
    }

    async fn put(&self, key: &str, body: Bytes) -> Result<()> {
        run(self.operation("write", key), self.store.put(key, body)).await
    }

    async fn put_new(&self, key: &str, body: Bytes) -> Result<()> {
        run(self.operation("write", key), self.store.put_new(key, body)).await
    }

    /// An error may be the source's, so the store's name is not added to it.
    async fn put_parts(&self, key: &str, parts: Chunks<'_>) -> Result<()> {
        self.operation("write", key).run(self.store.put_parts(key, parts)).await
    }

    /// Its deadlines are the caller's, so its waits are timed here.
    async fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Download> {
        let operation = self.operation("read", key);
        let download = run(operation.clone(), report_if_slow(self.store.get(key, range), || None)).await;
        let download = download.inspect_err(|error| operation.log_if_throttled(error))?;
        let body = stream::try_unfold(download.body, move |mut body| {
            let next = async move { Ok(body.try_next().await?.map(|chunk| (chunk, body))) };
            operation.clone().run(report_if_slow(next, || None))
        });
        Ok(Download { body: body.boxed(), ..download })
    }

    async fn list_each(&self, folder: &str, filter: Filter<'_>, take: Take<'_>) -> Result<()> {
        run(self.operation("list", folder), self.store.list_each(folder, filter, take)).await
    }

    async fn delete(&self, key: &str) -> Result<()> {
        run(self.operation("delete", key), self.store.delete(key)).await
    }

    fn patience(&self) -> Patience {
        self.store.patience()
    }

    async fn unfinished(&self) -> Result<Vec<Unfinished>> {
        run(self.operation("list the unfinished uploads under", ""), self.store.unfinished()).await
    }

    async fn discard(&self, write: &Unfinished) -> Result<()> {
        run(self.operation("discard the unfinished upload", &write.key), self.store.discard(write)).await
    }

    async fn status(&self, key: &str) -> Result<Status> {
        run(self.operation("look up", key), self.store.status(key)).await
    }

    async fn read(&self, key: &str) -> Result<Bytes> {
        run(self.operation("read", key), self.store.read(key)).await
    }

    async fn read_range(&self, key: &str, range: Range<u64>) -> Result<Bytes> {
        run(self.operation("read", key), self.store.read_range(key, range)).await
    }
}
