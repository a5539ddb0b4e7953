//! Runs the conformance suite on each back end. A new back end needs a test that calls `conforms`.

use std::{
    fs::{self, File},
    time::UNIX_EPOCH,
};

use bytes::Bytes;
use coldlog_common::{error::Kind, runtime};
use futures::{StreamExt, stream};

use super::{checks_for, pattern};
use crate::{Filter, Location, Store, StoreFailure, StoreSettings, open};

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
    assert_eq!(store.list("uploads/", Filter::All).await.unwrap(), [""; 0]);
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

pub fn fresh_prefix() -> String {
    format!("conformance/{:x}", runtime::random())
}

/// Runs the whole suite against a new, empty store.
pub async fn conforms(settings: StoreSettings) {
    assert_conforms(&*open(&settings).await.unwrap(), &settings.location).await;
}

pub async fn assert_conforms(store: &dyn Store, location: &Location) {
    store.create_root().await.unwrap();
    for check in checks_for(location) {
        check.run(store).await.unwrap_or_else(|error| panic!("{}: {error}", check.name));
    }
    // The contract does not promise this, but each of these servers can do it.
    store.put_new("new", "first".into()).await.unwrap();
    store.put_new("new", "second".into()).await.unwrap();
    assert_eq!(store.read("new").await.unwrap(), "first");
}
