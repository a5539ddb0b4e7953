//! Reloads a server's configuration when the file, or a file that it refers to, changes.

use std::{path::PathBuf, sync::Arc, time::Duration};

use coldlog_common::{
    error::{Context, Result},
    runtime::blocking,
};
use coldlog_core::{config::Config, node::Node};
use tokio::signal::unix::Signal;

use crate::config::ConfigFile;

/// The time between two reads of the file. Polling works where file events do not: through the symbolic links of a
/// Kubernetes volume, and over NFS.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Applies each valid change of the file to `node`, and then passes it to `on_applied`. It never returns.
///
/// SIGHUP forces an immediate reload. With `create`, a new store is added to the archive. With `listens_on_tcp`, a
/// reload may not turn off TLS or authentication.
pub async fn reload_on_change(
    node: Arc<Node>,
    path: PathBuf,
    mut applied: ConfigFile,
    create: bool,
    listens_on_tcp: bool,
    mut hangup: Signal,
    on_applied: impl Fn(&ConfigFile),
) {
    let mut previous_read: Option<Result<ConfigFile, String>> = None;
    loop {
        let got_hangup = tokio::time::timeout(POLL_INTERVAL, hangup.recv()).await.is_ok();
        let file = path.clone();
        let loaded = blocking(move || ConfigFile::load(&file)).await;
        // A change applies only after two reads agree. A half-written file can be valid, and yet lack the rule that
        // encrypts a topic.
        let this_read = Some(loaded.clone().map_err(|error| error.to_string()));
        if std::mem::replace(&mut previous_read, this_read) != previous_read && !got_hangup {
            continue;
        }
        let error = match loaded {
            Ok(config) if config == applied && !got_hangup => None,
            Ok(config) => {
                let error =
                    apply(&node, config.node.clone(), create, listens_on_tcp).await.context(path.display()).err();
                if error.is_none() {
                    on_applied(&config);
                    applied = config;
                }
                error
            }
            Err(error) => Some(error),
        };
        let previous_error = node.replace_config_error(error.clone()).map(|error| error.to_string());
        if let Some(error) = error.filter(|error| got_hangup || previous_error != Some(error.to_string())) {
            tracing::error!(%error, "the new configuration was rejected, and the previous one still applies");
        }
    }
}

async fn apply(node: &Node, config: Config, create: bool, listens_on_tcp: bool) -> Result<()> {
    let old = node.config();
    if listens_on_tcp {
        old.access.check_replacement(&config.access)?;
    }
    let needs_restart = old.cache != config.cache || old.upload != config.upload;
    let warnings = config.policies.warnings();
    node.reconfigure(config, create).await?;
    tracing::info!("reloaded the configuration");
    warnings.values().for_each(|warning| tracing::warn!("{warning}"));
    if needs_restart {
        tracing::warn!("changes to [cache], upload.slots and upload.timeout have no effect until a restart");
    }
    Ok(())
}
