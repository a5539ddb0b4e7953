//! `coldlog serve`.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use clap::Args;
use coldlog_common::{
    error::{Error, Kind, Result},
    runtime::{spawn_essential, within},
    units,
};
use coldlog_core::{
    cluster::{Watch, heartbeat::sidecar_name},
    index::Site,
    node::{Home, Node},
    upload::LogDirs,
};
use coldlog_format::segment::layout;
use futures::future::try_join_all;
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::{
    Common, Verdict, as_misconfiguration,
    data_dir::{DataDir, default_socket},
    maintenance,
    operator::host_name,
    output, reload,
};
use crate::{config::ConfigFile, grpc, grpc::Address, http};

const WAIT_FOR_STORE: Duration = Duration::from_secs(5);
const WAIT_TO_SIGN_OFF: Duration = Duration::from_secs(2);

#[derive(Args)]
pub struct Serve {
    /// HOST:PORT or unix:PATH [default: unix:DATA_DIR/coldlog.sock]
    #[arg(long, value_name = "ADDR")]
    listen: Option<Address>,
    /// Listen beyond loopback although the configuration lacks [tls] or [clients]
    #[arg(long)]
    insecure: bool,
    /// Serve the status page, /metrics, /healthz and /readyz here, with no TLS or credentials
    #[arg(long, value_name = "HOST:PORT")]
    http: Option<String>,
    /// A broker's log dir, where lag is measured and callers may name files; with none, they send the bytes
    #[arg(long, value_name = "DIR")]
    log_dir: Vec<PathBuf>,
    /// Make the archive if the store has none
    #[arg(long)]
    create: bool,
    /// Its name in `status`, which no other sidecar may have [default: the host's, and a digest of the data dir's path]
    #[arg(long, env = "COLDLOG_NAME", value_parser = sidecar_name)]
    name: Option<String>,
    /// How long running calls get after SIGTERM
    #[arg(long, value_name = "TIME", default_value = "20s", value_parser = units::duration)]
    drain: Duration,
}

impl Serve {
    pub async fn run(self, common: &Common, file: &ConfigFile) -> Result<Verdict> {
        let config = &file.node;
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let hangup = signal(SignalKind::hangup())?;
        let data_dir = DataDir::lock(&common.data_dir)?;
        let name = self.name.map_or_else(|| default_name(&common.data_dir, ""), Ok)?;
        let home = Home { name, cache_folder: data_dir.cache(), archive: data_dir.archive_id() };
        let node = Arc::new(Node::open(config, Some(home)).await?);
        let log_dirs = LogDirs::new(&self.log_dir)?;
        let watch = Watch::new(node.clone(), log_dirs.paths().into());
        let stop = CancellationToken::new();
        let find_archive = || find_archive(&watch, &data_dir, self.create || common.is_trial());
        // The broker's hot data does not depend on the store, so neither does starting up.
        let mut found = match within(WAIT_FOR_STORE, find_archive()).await {
            Err(error) if error.is_transient() => Err(error),
            found => Ok(found.map_err(as_misconfiguration)?),
        };

        let address = self.listen.map_or_else(|| default_socket(&common.data_dir).map(Address::Unix), Ok)?;
        let (listener, address) = address.bind(&config.access, self.insecure).await?;
        let http = match &self.http {
            Some(address) => Some(http::serve(address, http::routes(watch.clone(), stop.clone())).await?),
            None => None,
        };
        if found.is_ok()
            && let Err(error) = within(WAIT_FOR_STORE, watch.announce()).await
        {
            tracing::warn!(%error, "cannot read the run-time changes, or write a heartbeat; trying again");
        }
        if common.json {
            output::print(json!({ "listen": address.to_string(), "http": http, "name": watch.name() }))?;
        } else {
            let page = http.map(|http| format!(", with its status at http://{http}/")).unwrap_or_default();
            output::print(format_args!("Serving {} on {address}{page}", node.archive.default_store()))?;
        }

        config.policies.warnings().values().for_each(|warning| tracing::warn!("{warning}"));
        if let Some(path) = &common.config {
            let on_tcp = matches!(address, Address::Tcp(_));
            spawn_essential(
                "configuration reload",
                reload::follow(node.clone(), path.clone(), file.clone(), self.create, on_tcp, hangup, |_| ()),
            );
        }
        spawn_essential("retention", maintenance::apply_retention(watch.clone()));
        spawn_essential("sweep", maintenance::sweep(watch.clone()));
        spawn_essential("scrub", maintenance::scrub(node.clone()));
        spawn_essential("run-time changes", watch.clone().follow_changes());
        spawn_essential("heartbeat", watch.clone().beat());
        spawn_essential("log start", watch.clone().record_broker_facts());
        let server = grpc::serve(watch.clone(), log_dirs, listener, stop.clone().cancelled_owned());
        let mut server = tokio::spawn(server);
        let keep_looking = async {
            while let Err(error) = found {
                tracing::warn!(%error, "cannot use the archive; calls that need it fail until that is mended");
                tokio::time::sleep(WAIT_FOR_STORE).await;
                found = find_archive().await;
            }
            std::future::pending::<()>().await
        };
        tokio::select! {
            ended = &mut server => return ended.map_err(|error| Error::new(Kind::Unavailable, error))?.map(|()| Verdict::Clean),
            () = keep_looking => {}
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        tracing::info!("stopping");
        stop.cancel();
        tokio::select! {
            drained = tokio::time::timeout(self.drain, server) => {
                if drained.is_err() {
                    tracing::warn!("cutting off the calls that are still running; their callers will try again");
                }
            }
            _ = interrupt.recv() => {}
        }
        if let Err(error) = within(WAIT_TO_SIGN_OFF, watch.sign_off()).await {
            tracing::warn!(%error, "cannot say that it has stopped, so it will show as silent");
        }
        Ok(Verdict::Clean)
    }
}

/// The same after a restart, and not the same as another's on the machine.
pub(super) fn default_name(data_dir: &Path, role: &str) -> Result<String> {
    let digest =
        crc32fast::hash(&[std::path::absolute(data_dir)?.as_os_str().as_encoded_bytes(), role.as_bytes()].concat());
    Ok(format!("{}-{:06x}", host_name(), digest >> 8))
}

async fn find_archive(watch: &Watch, data_dir: &DataDir, create: bool) -> Result<()> {
    let node = &watch.node;
    let find = async {
        if create {
            node.archive.create().await?;
        }
        node.archive.check().await
    };
    match find.await {
        Ok(id) => data_dir.remember_archive(id),
        Err(error) if error.kind == Kind::Refused && data_dir.archive_id().is_some() => {
            let file = data_dir.archive_id_file();
            return Err(Error::new(
                Kind::Refused,
                format!("{error} (to serve another archive, delete {})", file.display()),
            ));
        }
        Err(error) => return Err(error),
    }
    let cluster = watch.broker.cluster(None).await?;
    node.archive.facts().await?.check_cluster(cluster.as_ref())?;
    // With the wrong rules or keys it can still serve the broker's reads.
    if let Err(error) = node.archive.admit_writer(cluster.as_ref()).await {
        tracing::error!(%error, "this sidecar cannot upload or delete");
    }
    let admit = async |site: &Site| match site.store.read(layout::MARKER).await {
        // A credential that has expired must not stop the topics of the other stores.
        Err(error) if error.kind != Kind::NotFound => {
            Err(error.with_kind(Kind::Unavailable).context(format_args!("store `{}`", site.name)))
        }
        _ => node.admit(site, create).await,
    };
    let setup = node.archive.setup();
    tokio::try_join!(try_join_all(setup.others.iter().map(|site| admit(site))), node.archive.check_distinct(&setup))
        .map(drop)
}
