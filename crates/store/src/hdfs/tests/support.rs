//! Clusters that a test owns, and a relay that loses a NameNode's messages.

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

use crate::{Chunks, HdfsSettings, Location, PART_BYTES, Store, conformance::from_env, hdfs::Hdfs};

/// Only turns a hang into a failure.
const BOUND: Duration = Duration::from_secs(180);
pub const USUAL: Duration = Duration::from_secs(30);
/// For tests that wait a deadline out.
pub const SHORT: Duration = Duration::from_secs(3);

pub async fn until(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let wait = async {
        while !condition().await {
            sleep(Duration::from_millis(100)).await;
        }
    };
    timeout(BOUND, wait).await.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}

pub fn settings(url: &str) -> HdfsSettings {
    let Location::Hdfs(settings) = Location::parse(url).unwrap() else { panic!("{url} is not HDFS") };
    settings
}

/// A new root on the cluster that all tests share.
pub fn shared() -> HdfsSettings {
    settings(&format!("{}/{:x}/kafka", from_env("COLDLOG_TEST_HDFS_URL"), coldlog_common::runtime::random()))
}

pub async fn created(settings: &HdfsSettings, timeout: Duration) -> Hdfs {
    let store = Hdfs::new(settings, timeout).await.unwrap();
    store.create_root().await.unwrap();
    store
}

pub fn in_parts(body: &Bytes) -> Chunks<'_> {
    stream::iter(body.chunks(PART_BYTES)).map(|part| Ok(body.slice_ref(part))).boxed()
}

/// The library alone, to see and do what the store does not.
pub fn direct(settings: &HdfsSettings) -> Client {
    let builder = ClientBuilder::new().with_url(format!("hdfs://{}", settings.authority));
    match &settings.conf_dir {
        Some(folder) => builder.with_config_dir(folder.to_str().unwrap()),
        None => builder,
    }
    .build()
    .unwrap()
}

/// Every file below the root, temporary ones too.
pub async fn all_files(settings: &HdfsSettings) -> Vec<String> {
    let entries = direct(settings).list_status(&settings.root, true).await.unwrap();
    entries.iter().filter(|entry| !entry.isdir).map(|entry| entry.path[settings.root.len()..].to_owned()).collect()
}

/// A process of `tests/hdfs/cluster`, killed by the drop.
pub struct Cluster {
    process: Child,
    answers: Lines<BufReader<ChildStdout>>,
    log: std::path::PathBuf,
    url: String,
    pub folder: Arc<TempDir>,
}

impl Cluster {
    pub async fn start(kind: &str) -> Self {
        Self::start_in(Arc::new(tempfile::tempdir().unwrap()), kind).await
    }

    pub async fn start_in(folder: Arc<TempDir>, kind: &str) -> Self {
        // Only then is the launcher built.
        from_env("COLDLOG_TEST_HDFS_URL");
        let log = folder.path().join(format!("{kind}.log"));
        let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/hdfs/cluster"));
        command.arg(kind).arg(folder.path()).kill_on_drop(true);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(fs::File::create(&log).unwrap());
        let mut process = command.spawn().unwrap();
        let answers = BufReader::new(process.stdout.take().unwrap()).lines();
        let mut cluster = Self { process, answers, log, url: String::new(), folder };
        cluster.url = cluster.answer("ready ").await;
        cluster
    }

    pub fn settings(&self, root: &str) -> HdfsSettings {
        HdfsSettings { conf_dir: Some(self.folder.path().into()), ..settings(&format!("{}/{root}", self.url)) }
    }

    pub async fn tell(&mut self, command: &str) {
        self.process.stdin.as_mut().unwrap().write_all(format!("{command}\n").as_bytes()).await.unwrap();
        self.answer("done").await;
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_raw(self.process.id().unwrap() as i32).unwrap(), signal).unwrap();
    }

    async fn answer(&mut self, beginning: &str) -> String {
        while let Ok(Ok(Some(line))) = timeout(BOUND, self.answers.next_line()).await {
            if let Some(rest) = line.strip_prefix(beginning) {
                return rest.into();
            }
        }
        panic!("the cluster never said {beginning:?}: {}", fs::read_to_string(&self.log).unwrap());
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Loss {
    Request,
    Reply,
    /// The connection stays open, and never carries a reply again.
    AllReplies,
}

/// Stands before a NameNode, and spoils the next rename when told to.
pub struct Relay {
    pub authority: String,
    pub next_rename: Arc<Mutex<Option<Loss>>>,
    _task: AbortOnDropHandle<()>,
}

impl Relay {
    pub async fn before(settings: &HdfsSettings) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let authority = listener.local_addr().unwrap().to_string();
        let next_rename = Arc::default();
        let name_node = settings.authority.clone();
        let plan = Arc::clone(&next_rename);
        let task = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(relay(client, TcpStream::connect(&name_node).await.unwrap(), Arc::clone(&plan)));
            }
        });
        Self { authority, next_rename, _task: AbortOnDropHandle::new(task) }
    }
}

async fn relay(mut client: TcpStream, mut server: TcpStream, plan: Arc<Mutex<Option<Loss>>>) -> std::io::Result<()> {
    let mut request = vec![0; 1 << 16];
    let mut reply = vec![0; 1 << 16];
    let mut loss = None;
    loop {
        tokio::select! {
            length = client.read(&mut request) => {
                let request = &request[..length?];
                if loss.is_none() && request.windows(7).any(|word| word == b"rename2") {
                    loss = plan.lock().take();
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
