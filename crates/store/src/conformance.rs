//! The conformance suite, which checks every back end against the contract of the `Store` trait. A new back end needs a
//! test that calls `conforms`.

use std::{
    fs::{self, File},
    sync::Arc,
    time::UNIX_EPOCH,
};

use bytes::Bytes;
use coldlog_common::{
    error::{Error, Kind},
    runtime,
};
use futures::{StreamExt, TryStreamExt, future::try_join_all, stream};

use crate::{Filter, Location, PART_BYTES, Store, StoreFailure, StoreSettings, open};

#[tokio::test]
async fn a_directory_conforms() {
    let root = tempfile::tempdir().unwrap();
    conforms(StoreSettings::at(Location::Directory(root.path().join("a store")))).await;
}

/// A rename would give the name a new directory entry, which a running listing may miss.
#[tokio::test]
async fn a_directory_store_rewrites_an_empty_object_in_place() {
    let root = tempfile::tempdir().unwrap();
    let store = open(&StoreSettings::at(Location::Directory(root.path().to_owned()))).await.unwrap();
    let file = File::create(root.path().join("name")).unwrap();
    file.set_modified(UNIX_EPOCH).unwrap();
    store.put("name", Bytes::new()).await.unwrap();
    assert!(file.metadata().unwrap().modified().unwrap() > UNIX_EPOCH);

    for body in ["content", ""] {
        store.put("name", body.into()).await.unwrap();
        assert_eq!(fs::read_to_string(root.path().join("name")).unwrap(), body);
    }
}

#[tokio::test]
async fn a_missing_root_directory_is_an_error_and_is_not_recreated() {
    let root = tempfile::tempdir().unwrap().path().to_owned();
    let store = open(&StoreSettings::at(Location::Directory(root.clone()))).await.unwrap();
    assert_eq!(store.list("index/", Filter::All).await.unwrap_err().kind, Kind::Refused);
    assert_eq!(store.put("a/b", Bytes::new()).await.unwrap_err().kind, Kind::Refused);
    assert_eq!(store.delete("a/b").await.unwrap_err().kind, Kind::Refused);
    assert!(!root.exists());
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn s3_conforms() {
    let url = format!("s3://{}/{}", required_env("COLDLOG_TEST_S3_BUCKET"), fresh_prefix());
    let endpoint = Some(required_env("COLDLOG_TEST_S3_ENDPOINT"));
    conforms(StoreSettings { endpoint, ..StoreSettings::at(Location::parse(&url).unwrap()) }).await;
}

#[tokio::test]
#[ignore = "needs Azurite: run make test"]
async fn azure_conforms() {
    required_env("AZURE_STORAGE_CONNECTION_STRING");
    let location = |container: &str| Location::parse(&format!("az://{container}/{}/a b+보관", fresh_prefix())).unwrap();
    a_missing_bucket_is_refused(StoreSettings::at(location("never-made"))).await;
    conforms(StoreSettings::at(location(&required_env("COLDLOG_TEST_AZURE_CONTAINER")))).await;
}

#[tokio::test]
#[ignore = "needs Azurite: run make test"]
async fn concurrent_azure_uploads_succeed_with_the_same_bytes_and_never_mix_different_ones() {
    /// A part whose channel closes when the store has finished with it.
    struct NotifyOnDrop(Bytes, #[expect(dead_code)] tokio::sync::mpsc::Sender<()>);
    impl AsRef<[u8]> for NotifyOnDrop {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    required_env("AZURE_STORAGE_CONNECTION_STRING");
    let url = format!("az://{}/{}", required_env("COLDLOG_TEST_AZURE_CONTAINER"), fresh_prefix());
    let store = open(&StoreSettings::at(Location::parse(&url).unwrap())).await.unwrap();
    let first = [pattern(1000, 0), pattern(1000, 1), pattern(10, 2)];
    for (key, seed, expected) in [("same", 0, Ok(())), ("other", 9, Err(Kind::NotFound))] {
        let second = [pattern(1000, seed), first[1].clone(), first[2].clone()];
        let (sender, mut sent) = tokio::sync::mpsc::channel(1);
        let early = [Bytes::from_owner(NotifyOnDrop(first[0].clone(), sender)), first[1].clone()];
        let late = async {
            sent.recv().await;
            store.put_parts(key, stream::iter(second.clone()).map(Ok).boxed()).await.unwrap();
            first[2].clone()
        };
        let result = store.put_parts(key, stream::iter(early).chain(stream::once(late)).map(Ok).boxed()).await;
        assert_eq!(result.map_err(|error| error.kind), expected);
        assert!(store.read(key).await.unwrap() == second.concat());
    }
}

#[tokio::test]
#[ignore = "needs fake-gcs-server: run make test"]
async fn gcs_conforms() {
    required_env("STORAGE_EMULATOR_HOST");
    let location = |bucket: &str| Location::parse(&format!("gs://{bucket}/{}/a b+보관", fresh_prefix())).unwrap();
    a_missing_bucket_is_refused(StoreSettings::at(location("never-made"))).await;
    let new_settings = || StoreSettings::at(location(&required_env("COLDLOG_TEST_GCS_BUCKET")));
    conforms(new_settings()).await;

    // This is more parts than one compose request accepts. GCS allows parts to be small.
    let store = open(&new_settings()).await.unwrap();
    let parts = (0..70).map(|seed| pattern(300, seed)).collect::<Vec<_>>();
    store.put_parts("many", stream::iter(parts.clone()).map(Ok).boxed()).await.unwrap();
    assert!(store.read("many").await.unwrap() == parts.concat());
    assert_eq!(sorted(&*store, "uploads/", Filter::All).await, [""; 0]);
}

async fn a_missing_bucket_is_refused(settings: StoreSettings) {
    let store = open(&settings).await.unwrap();
    for result in [
        store.list("index/", Filter::All).await.map(drop),
        store.read("a").await.map(drop),
        store.put("a", Bytes::new()).await,
        store.put_parts("a", stream::iter([Ok(pattern(9, 0))]).boxed()).await,
        store.delete("a").await,
    ] {
        let error = result.unwrap_err();
        assert_eq!(error.kind, Kind::Refused, "{error}");
    }
    let error = store.read("a").await.unwrap_err();
    assert_eq!(error.source_as(), Some(&StoreFailure::BucketMissing), "{error}");
}

pub fn required_env(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set: run this under scripts/with-servers"))
}

fn fresh_prefix() -> String {
    format!("conformance/{:x}", runtime::random())
}

/// Runs the whole suite against a new, empty store.
pub async fn conforms(settings: StoreSettings) {
    let store: Arc<dyn Store> = open(&settings).await.unwrap();
    store.create_root().await.unwrap();
    objects_round_trip(&*store).await;
    an_object_can_be_overwritten(&*store).await;
    ranges_are_truncated_at_the_end_of_the_object(&*store).await;
    parts_join_in_order(&*store).await;
    status_reports_size_and_modification_time(&*store).await;
    an_abandoned_write_can_be_discarded(&*store).await;
    a_failed_stream_leaves_no_object(&*store).await;
    racing_writes_of_one_content_all_succeed(&*store).await;
    listings_are_one_level_deep(&*store).await;
    a_listing_spans_pages(&*store).await;
}

/// Returns `length` bytes of test data that depend on `seed`.
pub fn pattern(length: usize, seed: usize) -> Bytes {
    let period: Vec<u8> = (0..251).map(|index| (index + seed) as u8).collect();
    Bytes::from(period.repeat(length / period.len() + 1)).slice(..length)
}

async fn sorted(store: &dyn Store, directory: &str, filter: Filter<'_>) -> Vec<String> {
    let mut names = store.list(directory, filter).await.unwrap();
    names.sort();
    names
}

async fn objects_round_trip(store: &dyn Store) {
    let longest = format!("round/_{}_/{}", ".".repeat(249), "n".repeat(230));
    for (key, body) in
        [("round/empty", Bytes::new()), ("round/_.snapshot_/a", pattern(9, 0)), (&longest, pattern(5, 1))]
    {
        assert_eq!(store.read(key).await.unwrap_err().kind, Kind::NotFound);
        store.put(key, body.clone()).await.unwrap();
        assert_eq!(store.read(key).await.unwrap(), body);
        store.delete(key).await.unwrap();
        store.delete(key).await.unwrap();
        assert_eq!(store.read(key).await.unwrap_err().kind, Kind::NotFound);
    }
    store.put_new("round/new", "first".into()).await.unwrap();
    store.put_new("round/new", "second".into()).await.unwrap();
    assert_eq!(store.read("round/new").await.unwrap(), "first");
    store.put("round/new", "third".into()).await.unwrap();
    assert_eq!(store.read("round/new").await.unwrap(), "third");
}

async fn an_object_can_be_overwritten(store: &dyn Store) {
    for body in ["first", "later", "the last"] {
        store.put("beats/a", body.into()).await.unwrap();
        assert_eq!(store.read("beats/a").await.unwrap(), body);
    }
    store.delete("beats/a").await.unwrap();
}

async fn ranges_are_truncated_at_the_end_of_the_object(store: &dyn Store) {
    let body = pattern(1000, 2);
    store.put("range/a", body.clone()).await.unwrap();
    for (requested, returned) in
        [(0..1, 0..1), (10..500, 10..500), (990..2000, 990..1000), (1000..1001, 0..0), (5000..6000, 0..0)]
    {
        let download = store.get("range/a", Some(requested)).await.unwrap();
        assert_eq!(download.object_size, 1000);
        assert_eq!(download.body.try_collect::<Vec<_>>().await.unwrap().concat(), body[returned]);
    }
    assert_eq!(store.get("range/b", Some(0..1)).await.err().unwrap().kind, Kind::NotFound);
}

async fn status_reports_size_and_modification_time(store: &dyn Store) {
    for (key, size) in [("dated/empty", 0), ("dated/full", 100)] {
        assert_eq!(store.status(key).await.err().unwrap().kind, Kind::NotFound);
        store.put(key, pattern(size, 0)).await.unwrap();
        let status = store.status(key).await.unwrap();
        assert_eq!(status.size, size as u64);
        assert!(status.modified_ms.unwrap().abs_diff(runtime::now_ms()) < 3_600_000);
    }
}

async fn an_abandoned_write_can_be_discarded(store: &dyn Store) {
    // Azure removes uncommitted blocks by itself, and has no way to list them.
    if store.to_string().starts_with("az") {
        return;
    }
    let stalled = stream::iter(parts()).take(1).map(Ok).chain(stream::pending());
    let mut write = store.put_parts("data/_a_/abandoned.log", stalled.boxed());
    let appears = async {
        loop {
            match store.list_unfinished().await.unwrap() {
                found if found.is_empty() => tokio::time::sleep(std::time::Duration::from_millis(20)).await,
                found => return Ok(found),
            }
        }
    };
    let found = tokio::select! {
        _ = &mut write => panic!("the write ended"),
        found = runtime::with_timeout(std::time::Duration::from_secs(60), appears) => found.unwrap(),
    };
    // Skip the write's clean-up, as a crash would.
    std::mem::forget(write);
    try_join_all(found.iter().map(|write| store.discard_unfinished(write))).await.unwrap();
    assert_eq!(store.list_unfinished().await.unwrap().len(), 0);
}

fn parts() -> Vec<Bytes> {
    vec![pattern(PART_BYTES, 3), pattern(PART_BYTES, 4), pattern(7, 5)]
}

async fn parts_join_in_order(store: &dyn Store) {
    for (key, parts) in [("parts/three", parts()), ("parts/one", vec![pattern(100, 6)])] {
        store.put_parts(key, stream::iter(parts.clone()).map(Ok).boxed()).await.unwrap();
        assert!(store.read(key).await.unwrap() == parts.concat());
    }
}

async fn a_failed_stream_leaves_no_object(store: &dyn Store) {
    let parts = stream::iter([Ok(pattern(PART_BYTES, 7)), Err(Error::new(Kind::Invalid, "torn"))]);
    let error = store.put_parts("failed/a", parts.boxed()).await.unwrap_err();
    assert_eq!((error.kind, error.to_string().as_str()), (Kind::Invalid, "torn"));
    assert_eq!(store.read("failed/a").await.unwrap_err().kind, Kind::NotFound);
    assert_eq!(sorted(store, "failed/", Filter::All).await, [""; 0]);
}

async fn racing_writes_of_one_content_all_succeed(store: &dyn Store) {
    try_join_all((0..8).map(|_| store.put("race/small", pattern(100, 8)))).await.unwrap();
    assert_eq!(store.read("race/small").await.unwrap(), pattern(100, 8));
    try_join_all((0..2).map(|_| store.put_parts("race/large", stream::iter(parts()).map(Ok).boxed()))).await.unwrap();
    assert!(store.read("race/large").await.unwrap() == parts().concat());
}

async fn listings_are_one_level_deep(store: &dyn Store) {
    for key in ["list/a1", "list/a2", "list/b1", "list/c/d", "listless/e"] {
        store.put(key, Bytes::new()).await.unwrap();
    }
    assert_eq!(sorted(store, "list/", Filter::All).await, ["a1", "a2", "b1", "c/"]);
    assert_eq!(sorted(store, "list/", Filter::StartingWith("a")).await, ["a1", "a2"]);
    assert_eq!(sorted(store, "list/", Filter::After("a2")).await, ["b1", "c/"]);
    assert_eq!(sorted(store, "never/written/", Filter::All).await, [""; 0]);
}

async fn a_listing_spans_pages(store: &dyn Store) {
    let names: Vec<String> = (0..1010).map(|index| format!("{index:04}")).collect();
    let put = |name| async move { store.put(&format!("pages/{name}"), Bytes::new()).await };
    stream::iter(&names).map(put).buffer_unordered(16).try_collect::<()>().await.unwrap();
    assert_eq!(sorted(store, "pages/", Filter::All).await, names);
    assert_eq!(sorted(store, "pages/", Filter::After("0004")).await, names[5..]);
}
