//! Isolates hdfs-native's client from the rest of the process.
//!
//! The client blocks its thread while it calls the KDC, waits forever for a NameNode that does not answer, may panic on
//! a malformed reply, and leaks tasks and sockets when a writer is dropped. Each client therefore runs on its own Tokio
//! runtime, and the pair is called a session. A session that may be stuck is retired: it gets no new requests, and its
//! runtime shuts down when its last request ends.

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
    error::hdfs_error,
    library_log::{BusyReplies, route_library_logs},
};
use crate::{HdfsSettings, failure::external_error};

const MAX_THREADS: usize = 4;

pub type Work<T> = BoxFuture<'static, Result<T>>;

/// Holds a store's current session, and replaces it once it is retired.
pub struct Sessions {
    settings: HdfsSettings,
    timeout: Duration,
    current: Mutex<Option<Arc<Session>>>,
}

impl Sessions {
    pub fn new(settings: HdfsSettings, timeout: Duration) -> Self {
        Self { settings, timeout, current: Mutex::default() }
    }

    /// Returns the current session. Creating a new one reads Hadoop's configuration files, but sends no request.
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

    /// Runs one attempt at a request in the current session, with no timeout.
    pub async fn run<T: Send + 'static>(&self, request: impl FnOnce(Client) -> Work<T>) -> Result<T> {
        let session = self.current().await?;
        session.run(request(session.client.clone())).await
    }
}

/// A client and the runtime on which it runs.
pub struct Session {
    pub client: Client,
    handle: Handle,
    /// This is `None` only while the session is being dropped.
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
        let client = client.map_err(|error| build_error(error, settings))?;
        Ok(Self { client, handle, runtime: Some(runtime), retired: AtomicBool::new(false), busy_replies, timeout })
    }

    /// Starts a task on the session's runtime.
    pub fn spawn<T: Send + 'static>(&self, work: impl Future<Output = T> + Send + 'static) -> AbortOnDropHandle<T> {
        AbortOnDropHandle::new(self.handle.spawn(work))
    }

    /// Runs `work` on the session's runtime, with no timeout, and cancels it if the caller is cancelled. The work is
    /// boxed because the library's futures are large enough to overflow a stack once a few callers have wrapped them.
    pub async fn run<T: Send + 'static>(&self, work: Work<T>) -> Result<T> {
        let mut pending = PendingRequest { session: self, since: Some(Instant::now()) };
        let busy_replies = self.busy_replies.count();
        let outcome = self.spawn(work).await;
        pending.since = None;
        let outcome = outcome.map_err(|error| {
            self.retire();
            Error::new(Kind::Unavailable, format!("the HDFS client failed: {error}"))
        })?;
        match outcome {
            // An overloaded NameNode closes the connection, which fails every request on it.
            Err(error) if error.is_transient() && self.busy_replies.count() > busy_replies => {
                Err(Error::new(Kind::Unavailable, "the NameNode is too busy").throttled(None))
            }
            outcome => outcome,
        }
    }

    /// Makes later requests use a new session.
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

/// A guard that retires the session if a request is cancelled after waiting for more than half of the request timeout.
/// It does not matter whether that timeout or the caller's own deadline cancelled the request.
struct PendingRequest<'a> {
    session: &'a Session,
    /// When the request started, or `None` once it has completed.
    since: Option<Instant>,
}

impl Drop for PendingRequest<'_> {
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
    let from_env = std::env::var_os("HADOOP_CONF_DIR").filter(|directory| !directory.is_empty()).map(PathBuf::from);
    if let Some(directory) = settings.conf_dir.as_ref().or(from_env.as_ref()) {
        // The library would silently continue with no configuration.
        if !directory.is_dir() {
            bail!(
                Config,
                "{} is not a directory; set `hadoop_conf_dir` to the one with hdfs-site.xml",
                directory.display()
            );
        }
        builder = builder.with_config_dir(utf8_path(directory)?);
    }
    if let Some(user) = &settings.user {
        builder = builder.with_user(user);
    }
    if let Some(principal) = &settings.principal {
        builder = builder.with_kerberos_principal(principal);
    }
    if let Some(keytab) = &settings.keytab {
        builder = builder.with_kerberos_keytab(format!("FILE:{}", utf8_path(keytab)?));
    }
    Ok(builder)
}

/// Returns the properties that override Hadoop's configuration files.
fn overrides(settings: &HdfsSettings, timeout: Duration) -> Vec<(String, String)> {
    let mut properties = Vec::new();
    let mut set = |key: &str, value: &str| properties.push((key.to_owned(), value.to_owned()));
    let timeout_divided_by = |divisor: u32| (timeout / divisor).as_millis().max(1).to_string();
    // A read must give up on an unresponsive DataNode early enough to try another.
    set("dfs.client.socket-timeout", &timeout_divided_by(3));
    if let Some(name) = settings.nameservice() {
        // An observer NameNode lags behind, so its "not found" cannot be trusted.
        let active_only = "org.apache.hadoop.hdfs.server.namenode.ha.ConfiguredFailoverProxyProvider";
        set(&format!("dfs.client.failover.proxy.provider.{name}"), active_only);
        // Without this, every new client would start with the same unresponsive NameNode.
        set(&format!("dfs.client.failover.random.order.{name}"), "true");
        // The search for the active NameNode must end before the request timeout. Otherwise the error would report only
        // a timeout, and not the cause.
        set("dfs.client.failover.max.attempts", "20");
        set("dfs.client.failover.sleep.max.millis", &timeout_divided_by(30));
    } else {
        set("dfs.client.failover.max.attempts", "0");
    }
    if settings.principal.is_some() {
        set("hadoop.security.authentication", "kerberos");
    }
    properties
}

fn utf8_path(path: &Path) -> Result<&str> {
    path.to_str().ok_or_else(|| Error::new(Kind::Config, format!("{} should be a UTF-8 path", path.display())))
}

fn build_error(error: HdfsError, settings: &HdfsSettings) -> Error {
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
        _ => external_error(Kind::Config, format!("cannot use core-site.xml and hdfs-site.xml: {error}")),
    }
}
