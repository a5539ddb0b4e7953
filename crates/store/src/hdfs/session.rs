//! The library's client, kept at arm's length.
//!
//! It blocks its thread on the KDC, waits on a silent NameNode without end, may panic on a bad reply, and leaves tasks
//! and sockets behind a dropped writer. So each client runs on a runtime of its own, and a suspect one is retired: it
//! gets no new work, and its runtime ends with the last request that holds it.

use std::{
    future::Future,
    io::ErrorKind,
    num::NonZero,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use coldlog_common::{
    error::{Error, Kind, Result, bail},
    runtime::blocking,
};
use futures::future::BoxFuture;
use hdfs_native::{Client, ClientBuilder, HdfsError};
use tokio::{
    runtime::{Builder, Handle, Runtime},
    sync::Mutex,
    time::Instant,
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    HdfsSettings,
    library_log::{BusyReplies, route_library_logs},
};
use crate::hdfs::failure::hdfs_error;

const MAX_THREADS: usize = 4;

pub type Work<T> = BoxFuture<'static, Result<T>>;

pub struct Sessions {
    settings: HdfsSettings,
    timeout: Duration,
    current: Mutex<Option<Arc<Session>>>,
}

impl Sessions {
    pub fn new(settings: HdfsSettings, timeout: Duration) -> Self {
        Self { settings, timeout, current: Mutex::default() }
    }

    /// Reads Hadoop's files if it needs a new client, and sends no request.
    pub async fn current(&self) -> Result<Arc<Session>> {
        let mut current = self.current.lock().await;
        if let Some(session) = current.as_ref().filter(|session| !session.retired.load(Ordering::Relaxed)) {
            return Ok(session.clone());
        }
        let settings = self.settings.clone();
        let timeout = self.timeout;
        let session = blocking(move || Session::new(&settings, timeout)).await?;
        Ok(current.insert(Arc::new(session)).clone())
    }

    /// One try, with no deadline.
    pub async fn run<T: Send + 'static>(&self, request: impl FnOnce(Client) -> Work<T>) -> Result<T> {
        let session = self.current().await?;
        session.run(request(session.client.clone())).await
    }
}

pub struct Session {
    pub client: Client,
    handle: Handle,
    /// Present until the drop.
    runtime: Option<Runtime>,
    retired: AtomicBool,
    busy_replies: BusyReplies,
    timeout: Duration,
}

impl Session {
    fn new(settings: &HdfsSettings, timeout: Duration) -> Result<Self> {
        let threads = std::thread::available_parallelism().map_or(1, NonZero::get).min(MAX_THREADS);
        route_library_logs();
        let busy_replies = BusyReplies::default();
        let counter = busy_replies.clone();
        let runtime = Builder::new_multi_thread()
            .worker_threads(threads)
            .thread_name("hdfs")
            .on_thread_start(move || counter.count_on_this_thread())
            .enable_all()
            .build()?;
        let handle = runtime.handle().clone();
        let client = client_builder(settings, timeout)?.with_io_runtime(handle.clone()).build();
        let client = client.map_err(|error| cannot_build(error, settings))?;
        Ok(Self { client, handle, runtime: Some(runtime), retired: AtomicBool::new(false), busy_replies, timeout })
    }

    pub fn spawn<T: Send + 'static>(&self, work: impl Future<Output = T> + Send + 'static) -> AbortOnDropHandle<T> {
        AbortOnDropHandle::new(self.handle.spawn(work))
    }

    /// One try, with no deadline. The work ends when its caller goes away. It is boxed, because the library's futures
    /// are large enough to overflow a stack once a few callers have wrapped them.
    pub async fn run<T: Send + 'static>(&self, work: Work<T>) -> Result<T> {
        let mut waiting = Waiting { session: self, since: Some(Instant::now()) };
        let busy_replies = self.busy_replies.count();
        let outcome = self.spawn(work).await;
        waiting.since = None;
        let outcome = outcome.map_err(|error| {
            self.retire();
            Error::new(Kind::Unavailable, format!("the HDFS client failed: {error}"))
        })?;
        match outcome {
            // An overloaded NameNode hangs up, which fails every request on the connection.
            Err(error) if error.is_transient() && self.busy_replies.count() > busy_replies => {
                Err(Error::new(Kind::Unavailable, "the NameNode is too busy").throttled(None))
            }
            outcome => outcome,
        }
    }

    pub fn retire(&self) {
        self.retired.store(true, Ordering::Relaxed);
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

/// Retires the session if a caller gives up after a long wait, whoever's deadline it was.
struct Waiting<'a> {
    session: &'a Session,
    since: Option<Instant>,
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        if self.since.is_some_and(|since| since.elapsed() > self.session.timeout / 2) {
            self.session.retire();
        }
    }
}

fn client_builder(settings: &HdfsSettings, timeout: Duration) -> Result<ClientBuilder> {
    let mut builder = ClientBuilder::new()
        .with_url(format!("hdfs://{}", settings.authority))
        .with_config(overrides(settings, timeout));
    let from_env = std::env::var_os("HADOOP_CONF_DIR").filter(|folder| !folder.is_empty()).map(PathBuf::from);
    if let Some(folder) = settings.conf_dir.as_ref().or(from_env.as_ref()) {
        // The library would go on with no settings at all.
        if !folder.is_dir() {
            bail!(Config, "{} is not a folder; give the one that holds hdfs-site.xml", folder.display());
        }
        builder = builder.with_config_dir(text_of(folder)?);
    }
    if let Some(user) = &settings.user {
        builder = builder.with_user(user);
    }
    if let Some(principal) = &settings.principal {
        builder = builder.with_kerberos_principal(principal);
    }
    if let Some(keytab) = &settings.keytab {
        builder = builder.with_kerberos_keytab(format!("FILE:{}", text_of(keytab)?));
    }
    Ok(builder)
}

/// What wins over Hadoop's files.
fn overrides(settings: &HdfsSettings, timeout: Duration) -> Vec<(String, String)> {
    let mut all = Vec::new();
    let mut set = |key: &str, value: &str| all.push((key.to_owned(), value.to_owned()));
    let share_of_timeout = |parts: u32| (timeout / parts).as_millis().max(1).to_string();
    // A read leaves a silent DataNode in time to try another.
    set("dfs.client.socket-timeout", &share_of_timeout(3));
    if let Some(name) = settings.nameservice() {
        // An observer lags, so its "not found" is not certain.
        let active_only = "org.apache.hadoop.hdfs.server.namenode.ha.ConfiguredFailoverProxyProvider";
        set(&format!("dfs.client.failover.proxy.provider.{name}"), active_only);
        // Or every new client would begin with the same silent NameNode.
        set(&format!("dfs.client.failover.random.order.{name}"), "true");
        // The search for the active one ends before the deadline, which would hide the cause.
        set("dfs.client.failover.max.attempts", "20");
        set("dfs.client.failover.sleep.max.millis", &share_of_timeout(30));
    } else {
        set("dfs.client.failover.max.attempts", "0");
    }
    if settings.principal.is_some() {
        set("hadoop.security.authentication", "kerberos");
    }
    all
}

fn text_of(path: &Path) -> Result<&str> {
    path.to_str().ok_or_else(|| Error::new(Kind::Config, format!("{} should be a UTF-8 path", path.display())))
}

fn cannot_build(error: HdfsError, settings: &HdfsSettings) -> Error {
    let name = &settings.authority;
    match &error {
        HdfsError::InvalidArgument(message) if message.contains("No NameNode") => Error::new(
            Kind::Config,
            format!(
                "hdfs-site.xml has no nameservice {name}; give a port, as in hdfs://{name}:8020, or set `hadoop_conf_dir`"
            ),
        ),
        // A nameservice may be looked up in DNS.
        HdfsError::IOError(cause) if !matches!(cause.kind(), ErrorKind::PermissionDenied | ErrorKind::InvalidData) => {
            hdfs_error(error)
        }
        _ => Error::new(Kind::Config, format!("cannot use core-site.xml and hdfs-site.xml: {error}")),
    }
}
