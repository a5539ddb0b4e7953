//! The wrapper that [`open`](crate::open) puts around every back end. It adds the object's URL to each error, and names
//! each operation so that the `monitor` module can report a slow request.

use std::{
    fmt,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use async_trait::async_trait;
use bytes::Bytes;
use coldlog_common::error::Result;
use futures::{StreamExt, TryStreamExt, stream};

use crate::{
    BucketReview, Chunks, Download, Filter, Location, NameVisitor, ObjectStatus, RetryPolicy, Store, StoreSettings,
    UnfinishedUpload,
    monitor::{Operation, StoreMonitor, report_if_slow},
};

pub struct MonitoredStore {
    store: Arc<dyn Store>,
    monitor: Arc<StoreMonitor>,
}

impl MonitoredStore {
    pub fn new(store: Arc<dyn Store>, settings: &StoreSettings) -> Self {
        Self { monitor: Arc::new(StoreMonitor::new(store.to_string(), outage_advice(settings))), store }
    }

    fn operation(&self, verb: &'static str, key: &str) -> Arc<Operation> {
        Arc::new(Operation { monitor: self.monitor.clone(), verb, key: key.into() })
    }
}

/// Returns what an operator should check when the store does not answer.
fn outage_advice(settings: &StoreSettings) -> String {
    match (&settings.location, &settings.endpoint) {
        (Location::Directory(_), _) => "check that its file system is mounted, responding and not full".into(),
        (Location::Hdfs(_), _) => {
            "check that the NameNode and the DataNodes are running and that this machine can reach them".into()
        }
        (_, Some(endpoint)) => format!("check that the store is running and that this machine can reach {endpoint}"),
        (_, None) => "check that the store is running and that this machine can reach its endpoint".into(),
    }
}

/// Runs `work` as the operation, and adds the object's URL to its error.
async fn run<T>(operation: Arc<Operation>, work: impl Future<Output = Result<T>>) -> Result<T> {
    operation.clone().scope(work).await.map_err(|error| error.context(operation.object_url()))
}

impl fmt::Display for MonitoredStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.store.fmt(f)
    }
}

#[async_trait]
impl Store for MonitoredStore {
    async fn create_root(&self) -> Result<()> {
        run(self.operation("create", ""), self.store.create_root()).await
    }

    async fn put(&self, key: &str, body: Bytes) -> Result<()> {
        run(self.operation("write", key), self.store.put(key, body)).await
    }

    async fn put_new(&self, key: &str, body: Bytes) -> Result<()> {
        run(self.operation("write", key), self.store.put_new(key, body)).await
    }

    async fn put_parts(&self, key: &str, parts: Chunks<'_>) -> Result<()> {
        let operation = self.operation("write", key);
        let stream_failed = AtomicBool::new(false);
        let parts = parts.inspect_err(|_| stream_failed.store(true, Ordering::Relaxed)).boxed();
        match operation.clone().scope(self.store.put_parts(key, parts)).await {
            // An error from the caller's stream is not about the store, so it does not get the URL.
            Err(error) if !stream_failed.load(Ordering::Relaxed) => Err(error.context(operation.object_url())),
            outcome => outcome,
        }
    }

    async fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Download> {
        // The retry policy reports slow requests, but the back end's `get` does not use it, so they are reported here.
        let operation = self.operation("read", key);
        let download = run(operation.clone(), report_if_slow(self.store.get(key, range), || None)).await;
        let download = download.inspect_err(|error| operation.log_if_throttled(error))?;
        let body = stream::try_unfold(download.body, move |mut body| {
            let next = async move { Ok(body.try_next().await?.map(|chunk| (chunk, body))) };
            operation.clone().scope(report_if_slow(next, || None))
        });
        Ok(Download { body: body.boxed(), ..download })
    }

    async fn list_each(&self, directory: &str, filter: Filter<'_>, visit: NameVisitor<'_>) -> Result<()> {
        run(self.operation("list", directory), self.store.list_each(directory, filter, visit)).await
    }

    async fn delete(&self, key: &str) -> Result<()> {
        run(self.operation("delete", key), self.store.delete(key)).await
    }

    fn retry_policy(&self) -> RetryPolicy {
        self.store.retry_policy()
    }

    async fn list_unfinished(&self) -> Result<Vec<UnfinishedUpload>> {
        run(self.operation("list the unfinished uploads under", ""), self.store.list_unfinished()).await
    }

    async fn discard_unfinished(&self, upload: &UnfinishedUpload) -> Result<()> {
        run(self.operation("discard the unfinished upload", &upload.key), self.store.discard_unfinished(upload)).await
    }

    async fn review_bucket(&self) -> BucketReview {
        self.operation("read the bucket settings of", "").scope(self.store.review_bucket()).await
    }

    async fn status(&self, key: &str) -> Result<ObjectStatus> {
        run(self.operation("look up", key), self.store.status(key)).await
    }

    async fn read(&self, key: &str) -> Result<Bytes> {
        run(self.operation("read", key), self.store.read(key)).await
    }

    async fn read_range(&self, key: &str, range: Range<u64>) -> Result<Bytes> {
        run(self.operation("read", key), self.store.read_range(key, range)).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_error_names_its_object_once() {
        let root = tempfile::tempdir().unwrap().path().to_owned();
        let store = crate::open(&StoreSettings::at(Location::Directory(root.clone()))).await.unwrap();
        let url = format!("{}/a/b: ", root.display());
        for outcome in [
            store.read("a/b").await.map(drop),
            store.get("a/b", None).await.map(drop),
            store.status("a/b").await.map(drop),
            store.put("a/b", Bytes::new()).await,
            store.put_parts("a/b", stream::iter([Ok(Bytes::new())]).boxed()).await,
            store.delete("a/b").await,
        ] {
            let message = outcome.unwrap_err().to_string();
            assert!(message.starts_with(&url) && message.matches(&url).count() == 1, "{message}");
        }
    }
}
