//! Keeps a server in step with its configuration file, and with the files that it names.

use std::{path::PathBuf, sync::Arc, time::Duration};

use coldlog_common::{
    error::{Context, Result},
    runtime::blocking,
};
use coldlog_core::node::Node;
use tokio::signal::unix::Signal;

use crate::config::ConfigFile;

/// Reading the file works where file events do not: through the links of a Kubernetes volume, and over NFS.
const READ_EVERY: Duration = Duration::from_secs(1);

/// Applies each valid change to `node`, and then passes it to `on_applied`.
pub async fn follow(
    node: Arc<Node>,
    path: PathBuf,
    mut applied: ConfigFile,
    create: bool,
    on_tcp: bool,
    mut hangup: Signal,
    on_applied: impl Fn(&ConfigFile),
) {
    let mut previous: Option<Result<ConfigFile, String>> = None;
    loop {
        let is_asked = tokio::time::timeout(READ_EVERY, hangup.recv()).await.is_ok();
        let file = path.clone();
        let loaded = blocking(move || ConfigFile::load(&file)).await;
        // A file that is half written can be valid, and lack the rule that encrypts a topic.
        let seen = Some(loaded.clone().map_err(|error| error.to_string()));
        if std::mem::replace(&mut previous, seen) != previous && !is_asked {
            continue;
        }
        let error = match loaded {
            Ok(config) if config == applied && !is_asked => None,
            Ok(config) => {
                let error = apply(&node, config.node.clone(), create, on_tcp).await.context(path.display()).err();
                if error.is_none() {
                    on_applied(&config);
                    applied = config;
                }
                error
            }
            Err(error) => Some(error),
        };
        let before = std::mem::replace(&mut *node.config_error.lock(), error.clone());
        let before = before.map(|error| error.to_string());
        if let Some(error) = error.filter(|error| is_asked || before != Some(error.to_string())) {
            tracing::error!(%error, "the configuration is refused, and the old one stays in force");
        }
    }
}

async fn apply(node: &Node, config: coldlog_core::config::Config, create: bool, on_tcp: bool) -> Result<()> {
    let old = node.config();
    if on_tcp {
        old.access.check_replacement(&config.access)?;
    }
    let needs_restart = (&old.cache, &old.upload) != (&config.cache, &config.upload);
    let warnings = config.policies.warnings();
    node.reconfigure(config, create).await?;
    tracing::info!("reloaded the configuration");
    warnings.values().for_each(|warning| tracing::warn!("{warning}"));
    if needs_restart {
        tracing::warn!("changes to [cache], upload.slots and upload.timeout have no effect until a restart");
    }
    Ok(())
}
