//! Support for the HDFS tests: clusters that a test starts, and a relay that drops messages to or from a NameNode.

use std::{fs, process::Stdio, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{StreamExt, stream};
use hdfs_native::{Client, ClientBuilder};
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Lines},
    net::{TcpListener, TcpStream},
    process::{Child, ChildStdout, Command},
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use crate::{Chunks, HdfsSettings, Location, PART_BYTES, Store, conformance::tests::required_env, hdfs::HdfsStore};

/// A generous limit, whose only purpose is to turn a hang into a failure.
const HANG_TIMEOUT: Duration = Duration::from_secs(180);
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
/// The request timeout of tests that wait for a request to time out.
pub const SHORT_TIMEOUT: Duration = Duration::from_secs(3);

pub async fn wait_until(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let wait = async {
        while !condition().await {
            sleep(Duration::from_millis(100)).await;
        }
    };
    timeout(HANG_TIMEOUT, wait).await.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}

pub fn parse_settings(url: &str) -> HdfsSettings {
    let Location::Hdfs(settings) = Location::parse(url).unwrap() else { panic!("{url} is not HDFS") };
    settings
}

/// Returns the settings for a new root on the cluster that all tests share.
pub fn new_root() -> HdfsSettings {
    parse_settings(&format!("{}/{:x}/kafka", required_env("COLDLOG_TEST_HDFS_URL"), coldlog_common::runtime::random()))
}

pub async fn create_store(settings: &HdfsSettings, timeout: Duration) -> HdfsStore {
    let store = HdfsStore::new(settings, timeout).await.unwrap();
    store.create_root().await.unwrap();
    store
}

pub fn in_parts(body: &Bytes) -> Chunks<'_> {
    stream::iter(body.chunks(PART_BYTES)).map(|part| Ok(body.slice_ref(part))).boxed()
}

/// Returns a plain hdfs-native client, for inspecting and changing files without the store.
pub fn raw_client(settings: &HdfsSettings) -> Client {
    let builder = ClientBuilder::new().with_url(format!("hdfs://{}", settings.authority));
    match &settings.conf_dir {
        Some(directory) => builder.with_config_dir(directory.to_str().unwrap()),
        None => builder,
    }
    .build()
    .unwrap()
}

/// Lists every file below the root, including temporary files.
pub async fn all_files(settings: &HdfsSettings) -> Vec<String> {
    let entries = raw_client(settings).list_status(&settings.root, true).await.unwrap();
    entries.iter().filter(|entry| !entry.isdir).map(|entry| entry.path[settings.root.len()..].to_owned()).collect()
}

/// A process of `tests/hdfs/cluster`, which is killed when this is dropped.
pub struct Cluster {
    process: Child,
    output: Lines<BufReader<ChildStdout>>,
    log: std::path::PathBuf,
    url: String,
    pub directory: Arc<TempDir>,
}

impl Cluster {
    pub async fn start(kind: &str) -> Self {
        Self::start_in(Arc::new(tempfile::tempdir().unwrap()), kind).await
    }

    pub async fn start_in(directory: Arc<TempDir>, kind: &str) -> Self {
        // The launcher is built only when `scripts/with-servers` starts HDFS.
        required_env("COLDLOG_TEST_HDFS_URL");
        let log = directory.path().join(format!("{kind}.log"));
        let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/hdfs/cluster"));
        command.arg(kind).arg(directory.path()).kill_on_drop(true);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(fs::File::create(&log).unwrap());
        let mut process = command.spawn().unwrap();
        let output = BufReader::new(process.stdout.take().unwrap()).lines();
        let mut cluster = Self { process, output, log, url: String::new(), directory };
        cluster.url = cluster.wait_for_line("ready ").await;
        cluster
    }

    pub fn settings(&self, root: &str) -> HdfsSettings {
        HdfsSettings { conf_dir: Some(self.directory.path().into()), ..parse_settings(&format!("{}/{root}", self.url)) }
    }

    /// Sends a command to the cluster's process, and waits until it is done.
    pub async fn run(&mut self, command: &str) {
        self.process.stdin.as_mut().unwrap().write_all(format!("{command}\n").as_bytes()).await.unwrap();
        self.wait_for_line("done").await;
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_raw(self.process.id().unwrap() as i32).unwrap(), signal).unwrap();
    }

    async fn wait_for_line(&mut self, prefix: &str) -> String {
        while let Ok(Ok(Some(line))) = timeout(HANG_TIMEOUT, self.output.next_line()).await {
            if let Some(rest) = line.strip_prefix(prefix) {
                return rest.into();
            }
        }
        panic!("the cluster never printed {prefix:?}: {}", fs::read_to_string(&self.log).unwrap());
    }
}

/// The messages that a relay drops.
#[derive(Clone, Copy, Debug)]
pub enum Loss {
    Request,
    Reply,
    /// The connection stays open, and never carries a reply again.
    AllReplies,
}

/// A TCP proxy for a NameNode. It drops messages of the next rename if `next_rename` is set.
pub struct Relay {
    pub authority: String,
    pub next_rename: Arc<Mutex<Option<Loss>>>,
    _task: AbortOnDropHandle<()>,
}

impl Relay {
    pub async fn in_front_of(settings: &HdfsSettings) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let authority = listener.local_addr().unwrap().to_string();
        let next_rename = Arc::default();
        let name_node = settings.authority.clone();
        let loss = Arc::clone(&next_rename);
        let task = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(relay(client, TcpStream::connect(&name_node).await.unwrap(), Arc::clone(&loss)));
            }
        });
        Self { authority, next_rename, _task: AbortOnDropHandle::new(task) }
    }
}

async fn relay(
    mut client: TcpStream,
    mut server: TcpStream,
    next_rename: Arc<Mutex<Option<Loss>>>,
) -> std::io::Result<()> {
    let mut request = vec![0; 1 << 16];
    let mut reply = vec![0; 1 << 16];
    let mut loss = None;
    loop {
        tokio::select! {
            length = client.read(&mut request) => {
                let request = &request[..length?];
                if loss.is_none() && request.windows(7).any(|word| word == b"rename2") {
                    loss = next_rename.lock().take();
                }
                if request.is_empty() || matches!(loss, Some(Loss::Request)) {
                    return Ok(());
                }
                server.write_all(request).await?;
            }
            length = server.read(&mut reply) => match (length?, loss) {
                (0, _) | (_, Some(Loss::Reply)) => return Ok(()),
                (_, Some(_)) => {}
                (length, None) => client.write_all(&reply[..length]).await?,
            }
        }
    }
}
