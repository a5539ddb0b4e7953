//! Creates an archive for one test, and reads and changes its objects directly, without going through coldlog.

use std::{
    env, fs,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use aws_sdk_s3::config::{BehaviorVersion, Credentials, Region};
use bytes::Bytes;
use tempfile::TempDir;

use super::{kafka::segment::Segment, node::Node, proxy::Proxy, sidecar::Sidecar, wait::with_timeout};

/// The store that holds a test's archive: a temporary directory, or a random prefix in MinIO.
pub enum Archive {
    Directory(TempDir),
    S3(Bucket),
}

/// The location of an archive in MinIO.
pub struct Bucket {
    /// A client that connects to MinIO directly, bypassing any proxy.
    pub client: aws_sdk_s3::Client,
    pub name: String,
    /// The archive's key prefix, which ends in a slash.
    pub prefix: String,
    /// The endpoint that sidecars use, which is either MinIO or the proxy.
    pub endpoint: String,
}

impl Archive {
    /// Creates an initialized archive in a temporary directory.
    pub async fn directory() -> Self {
        Self::uninitialized().init().await
    }

    /// Creates an empty directory store on which `coldlog init` has not run.
    pub fn uninitialized() -> Self {
        Self::Directory(TempDir::new().unwrap())
    }

    /// Creates an initialized archive in MinIO.
    pub async fn minio() -> Self {
        Self::minio_at(minio_endpoint()).await
    }

    /// Creates an archive in MinIO that every sidecar reaches through the returned proxy.
    pub async fn behind_proxy() -> (Self, Proxy) {
        let proxy = Proxy::start(&minio_endpoint()).await;
        (Self::minio_at(proxy.endpoint()).await, proxy)
    }

    async fn minio_at(endpoint: String) -> Self {
        let name = required_env("COLDLOG_TEST_S3_BUCKET");
        let prefix = format!("{:016x}/", rand::random::<u64>());
        Self::S3(Bucket { client: s3_client(&minio_endpoint()), name, prefix, endpoint }).init().await
    }

    async fn init(self) -> Self {
        self.node().run(&["init"]).await.succeeded();
        self
    }

    /// Returns a new node that uses this archive, with an empty data dir and log dir. Its control interval is one hour,
    /// so its sidecar sends only the store requests that a test causes.
    pub fn node(&self) -> Node {
        self.add_to(Node::new(), "default").set("control", "interval", "1h")
    }

    /// Adds this store to a node's configuration under `name`.
    pub fn add_to(&self, node: Node, name: &str) -> Node {
        let table = &format!("stores.{name}");
        match self {
            Self::Directory(root) => node.set(table, "url", root.path().to_str().unwrap()),
            Self::S3(bucket) => node
                .set(table, "url", format!("s3://{}/{}", bucket.name, bucket.prefix.trim_end_matches('/')))
                .set(table, "endpoint", bucket.endpoint.as_str())
                .set(table, "region", required_env("AWS_REGION")),
        }
    }

    /// Starts a sidecar on a new node, so it has no cache and no local state.
    pub async fn sidecar(&self) -> Sidecar {
        self.node().serve().await
    }

    /// Uploads segments through a temporary sidecar, so that no other sidecar has them cached.
    pub async fn seed<'a>(&self, segments: impl IntoIterator<Item = &'a Segment>) {
        let sidecar = self.sidecar().await;
        for segment in segments {
            sidecar.copy(segment).await.unwrap();
        }
        sidecar.stop().await;
    }

    /// Returns the MinIO location. Panics if the archive is in a directory.
    pub fn bucket(&self) -> &Bucket {
        let Self::S3(bucket) = self else { panic!("the archive is not in S3") };
        bucket
    }

    /// Returns the keys that contain `part`, sorted and relative to the archive's root. Change notifications are left
    /// out, because they are written in the background.
    pub async fn keys(&self, part: &str) -> Vec<String> {
        let mut keys: Vec<String> = match self {
            Self::Directory(root) => {
                let relative = |path: &PathBuf| path.strip_prefix(root).unwrap().to_str().unwrap().into();
                files_under(root.path()).iter().map(relative).collect()
            }
            Self::S3(Bucket { client, name, prefix, .. }) => {
                let pages = client.list_objects_v2().bucket(name).prefix(prefix).into_paginator().send();
                let pages = with_timeout("a listing", pages.try_collect()).await.unwrap();
                let objects = pages.iter().flat_map(|page| page.contents());
                objects.map(|object| object.key().unwrap()[prefix.len()..].into()).collect()
            }
        };
        keys.retain(|key| key.contains(part) && !key.starts_with("control/hints/"));
        keys.sort();
        keys
    }

    /// Returns every key except those of sidecar heartbeats.
    pub async fn contents(&self) -> Vec<String> {
        self.keys("").await.into_iter().filter(|key| !key.starts_with("control/sidecars/")).collect()
    }

    /// Returns the key that contains `part`, and asserts that there is exactly one.
    pub async fn key(&self, part: &str) -> String {
        let mut keys = self.keys(part).await;
        assert_eq!(keys.len(), 1, "keys with {part:?}: {keys:?}");
        keys.remove(0)
    }

    /// Reads an object.
    pub async fn get(&self, key: &str) -> Bytes {
        match self {
            Self::Directory(root) => fs::read(root.path().join(key)).unwrap().into(),
            Self::S3(Bucket { client, name, prefix, .. }) => {
                let request = client.get_object().bucket(name).key(format!("{prefix}{key}"));
                with_timeout(key, async { request.send().await.unwrap().body.collect().await.unwrap().into_bytes() })
                    .await
            }
        }
    }

    /// Writes or overwrites an object.
    pub async fn put(&self, key: &str, bytes: Bytes) {
        match self {
            Self::Directory(root) => fs::write(root.path().join(key), bytes).unwrap(),
            Self::S3(Bucket { client, name, prefix, .. }) => {
                let request = client.put_object().bucket(name).key(format!("{prefix}{key}")).body(bytes.into());
                with_timeout(key, request.send()).await.unwrap();
            }
        }
    }

    /// Deletes every object whose key contains `part`.
    pub async fn remove(&self, part: &str) {
        let keys = self.keys(part).await;
        assert!(!keys.is_empty(), "no key has {part:?}");
        for key in keys {
            match self {
                Self::Directory(root) => fs::remove_file(root.path().join(key)).unwrap(),
                Self::S3(Bucket { client, name, prefix, .. }) => {
                    let request = client.delete_object().bucket(name).key(format!("{prefix}{key}"));
                    with_timeout(&key, request.send()).await.unwrap();
                }
            }
        }
    }

    /// Copies the archive into a directory, and backdates every object and tombstone by two days.
    pub async fn aged_copy(&self) -> Self {
        const AGE: Duration = Duration::from_secs(2 * 24 * 3600);
        let root = TempDir::new().unwrap();
        for key in self.keys("").await {
            let mut fields: Vec<String> = key.split('-').map(String::from).collect();
            if key.ends_with(".gone") {
                let time = fields.iter_mut().rfind(|field| field.len() == 13 && field.parse::<u128>().is_ok()).unwrap();
                *time = (time.parse::<u128>().unwrap() - AGE.as_millis()).to_string();
            }
            let path = root.path().join(fields.join("-"));
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(&path, self.get(&key).await).unwrap();
            fs::File::open(path).unwrap().set_modified(SystemTime::now() - AGE).unwrap();
        }
        Self::Directory(root)
    }

    /// Asserts that no key contains `part`.
    pub async fn assert_no(&self, part: &str) {
        assert_eq!(self.keys(part).await, [""; 0]);
    }
}

/// Returns the paths of all files under a directory, recursively.
pub fn files_under(dir: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(dir).into_iter().flatten().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

/// Returns an S3 client for `endpoint`, with the test credentials.
pub fn s3_client(endpoint: &str) -> aws_sdk_s3::Client {
    let key = required_env("AWS_ACCESS_KEY_ID");
    let secret = required_env("AWS_SECRET_ACCESS_KEY");
    let config = aws_sdk_s3::Config::builder()
        .behavior_version(BehaviorVersion::latest())
        .credentials_provider(Credentials::new(key, secret, None, None, "environment"))
        .region(Region::new(required_env("AWS_REGION")))
        .endpoint_url(endpoint)
        .force_path_style(true);
    aws_sdk_s3::Client::from_conf(config.build())
}

/// Returns the address of the MinIO server that `scripts/with-servers` started.
pub fn minio_endpoint() -> String {
    required_env("COLDLOG_TEST_S3_ENDPOINT")
}

/// Returns an environment variable that `scripts/with-servers` sets. Panics if it is not set.
pub fn required_env(variable: &str) -> String {
    env::var(variable).unwrap_or_else(|_| panic!("{variable} is not set: run this under scripts/with-servers"))
}
