//! `coldlog serve`, which runs the sidecar.

use std::{path::PathBuf, sync::Arc, time::Duration};

use clap::Args;
use coldlog_common::{
    error::{Error, Kind, Result},
    runtime::{spawn_essential, with_timeout},
    units,
};
use coldlog_core::{
    cluster::parse_process_name,
    node::{Node, ServerOptions},
    sidecar::{SidecarMonitor, Startup, spawn_background_tasks},
    upload::LogDirs,
};
use serde_json::json;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::{
    CommandOutcome, GlobalOptions, as_misconfiguration,
    data_dir::{DataDir, default_name, default_socket},
    embedded::exit_with_parent,
    output, reload,
    signals::ServerSignals,
};
use crate::{
    config::ConfigFile,
    grpc,
    grpc::{Address, MemorySocket},
    http,
};

const STARTUP_STORE_TIMEOUT: Duration = Duration::from_secs(5);
const FINAL_HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Args)]
pub struct Serve {
    /// The address of the gRPC server, as HOST:PORT or unix:PATH [default: unix:DATA_DIR/coldlog.sock]
    #[arg(long, value_name = "ADDR")]
    listen: Option<Address>,
    /// Allow a non-loopback address without TLS ([tls]) or without client authentication ([clients])
    #[arg(long)]
    insecure: bool,
    /// Serve the status page, /metrics, /healthz and /readyz at this address, without TLS or authentication
    #[arg(long, value_name = "HOST:PORT")]
    http: Option<String>,
    /// A log dir of the broker; repeat the flag for each. The sidecar measures lag there, and reads segments from there
    /// by path. Without this flag, clients must send each segment's bytes
    #[arg(long, value_name = "DIR")]
    log_dir: Vec<PathBuf>,
    /// Create the archive if the store does not have one
    #[arg(long)]
    create: bool,
    /// The sidecar's name in `coldlog status`, which must be unique [default: the host name and a digest of the data
    /// dir's path]
    #[arg(long, env = "COLDLOG_NAME", value_parser = parse_process_name)]
    name: Option<String>,
    /// How long to wait for running requests to finish after SIGTERM
    #[arg(long, value_name = "TIME", default_value = "20s", value_parser = units::duration)]
    drain: Duration,
    /// Run as a child of the Kafka plugin: exit when standard input closes, and start even if the archive is unusable
    #[arg(long, hide = true)]
    embedded: bool,
}

impl Serve {
    pub async fn run(self, common: &GlobalOptions, file: &ConfigFile) -> Result<CommandOutcome> {
        let config = &file.node;
        let ServerSignals { mut shutdown, hangup } = ServerSignals::install()?;
        let mut lock_wait = Duration::ZERO;
        if self.embedded {
            let exit_limit = self.drain + FINAL_HEARTBEAT_TIMEOUT;
            exit_with_parent(exit_limit)?;
            // The sidecar of a broker that was just killed may still be stopping.
            lock_wait = 2 * exit_limit;
        }
        let data_dir = DataDir::lock_within(&common.data_dir, lock_wait)?;
        let name = self.name.map_or_else(|| default_name(&common.data_dir, ""), Ok)?;
        let archive_id_file = data_dir.archive_id_file();
        let options = ServerOptions { name, cache_dir: data_dir.cache_dir(), expected_archive: archive_id_file.read() };
        let node = Arc::new(Node::open(config, Some(options)).await?);
        let log_dirs = LogDirs::new(&self.log_dir)?;
        let monitor = SidecarMonitor::new(node.clone(), log_dirs.paths().into());
        let stop = CancellationToken::new();
        let startup =
            Startup { monitor: &monitor, archive_id_file, create: self.create || common.uses_default_archive() };
        // The broker serves its local data without the store, so the sidecar starts even if the store is down. An
        // embedded sidecar starts after any failure, since its exit would stop the broker.
        let first_check = match with_timeout(STARTUP_STORE_TIMEOUT, startup.check_archive()).await {
            Err(error) if error.is_transient() || self.embedded => Err(error),
            outcome => Ok(outcome.map_err(as_misconfiguration)?),
        };

        let address = self.listen.map_or_else(|| default_socket(&common.data_dir).map(Address::Unix), Ok)?;
        let (listener, address) = address.bind(&config.access, self.insecure).await?;
        // Dropping the set stops the task, which removes the socket file.
        let mut memory_socket = JoinSet::new();
        if let Address::Unix(path) = &address {
            match MemorySocket::bind(path, config.cache.memory).await {
                Ok(socket) => drop(memory_socket.spawn(socket.serve())),
                Err(error) => {
                    tracing::warn!(%error, "cannot share memory with the plugin, so cold reads take more CPU")
                }
            }
        }
        let http = match &self.http {
            Some(address) => Some(http::serve(address, http::routes(monitor.clone(), stop.clone())).await?),
            None => None,
        };
        if first_check.is_ok()
            && let Err(error) = with_timeout(STARTUP_STORE_TIMEOUT, monitor.publish_first_heartbeat()).await
        {
            tracing::warn!(%error, "cannot read the control commands or write the first heartbeat; retrying in the background");
        }
        if common.json {
            output::print(json!({ "listen": address.to_string(), "http": http, "name": monitor.name() }))?;
        } else {
            let page = http.map(|http| format!(", with its status at http://{http}/")).unwrap_or_default();
            // The plugin waits for this line's first word.
            output::print(format_args!("Serving {} on {address}{page}", node.archive.stores.default_store()))?;
        }

        if self.log_dir.is_empty() {
            tracing::warn!(
                "without --log-dir, lag is unknown, a flush cannot finish, and the broker must stream each upload; pass \
                 each of the broker's log.dirs"
            );
        }
        config.policies.warnings().values().for_each(|warning| tracing::warn!("{warning}"));
        if let Some(path) = &common.config {
            let on_tcp = matches!(address, Address::Tcp(_));
            spawn_essential(
                "configuration reload",
                reload::reload_on_change(node.clone(), path.clone(), file.clone(), self.create, on_tcp, hangup, |_| ()),
            );
        }
        spawn_background_tasks(&monitor);
        let server = grpc::serve(monitor.clone(), log_dirs, listener, stop.clone().cancelled_owned());
        let mut server = tokio::spawn(server);
        let retry_archive = async {
            startup.retry_until_usable(first_check).await;
            std::future::pending::<()>().await
        };
        tokio::select! {
            ended = &mut server => return ended.map_err(|error| Error::new(Kind::Unavailable, error))?.map(|()| CommandOutcome::Success),
            () = retry_archive => {}
            () = shutdown.wait() => {}
        }
        tracing::info!("stopping");
        stop.cancel();
        tokio::select! {
            drained = tokio::time::timeout(self.drain, server) => {
                if drained.is_err() {
                    tracing::warn!("cancelling the requests that are still running; their clients will retry");
                }
            }
            () = shutdown.wait_for_interrupt() => {}
        }
        memory_socket.shutdown().await;
        node.notifications.flush().await;
        if let Err(error) = with_timeout(FINAL_HEARTBEAT_TIMEOUT, monitor.publish_final_heartbeat()).await {
            tracing::warn!(%error, "cannot write the final heartbeat, so `status` will show this sidecar as silent instead of stopped");
        }
        Ok(CommandOutcome::Success)
    }
}
