//! Removes a retired sidecar, mirror or backup from the cluster's status.

use coldlog_common::{
    error::{Result, bail},
    runtime,
    units::suggestion,
};

use crate::{
    cluster::{BackupReport, Heartbeat, MirrorReport, StatusObject},
    index::Archive,
};

/// Deletes a mirror's or a backup's report, or a sidecar's heartbeat. Fails if that process is still running.
pub async fn forget_process(archive: &Archive, name: &str) -> Result<()> {
    match MirrorReport::read_all_or_empty(archive).await?.get(name) {
        Some(report) if report.is_live(runtime::now_ms()) => bail!(Refused, "mirror {name} is live; stop it first"),
        Some(_) => return MirrorReport::delete(archive, name).await,
        None => {}
    }
    match BackupReport::read_all_or_empty(archive).await?.iter().find(|report| report.name == name) {
        Some(report) if report.is_live(runtime::now_ms()) => bail!(Refused, "backup {name} is live; stop it first"),
        Some(_) => return BackupReport::delete(archive, name).await,
        None => {}
    }
    let heartbeats = Heartbeat::read_all(archive).await?;
    match heartbeats.get(name) {
        None => {
            let suggestion = suggestion(name, heartbeats.keys().map(String::as_str));
            bail!(NotFound, "no sidecar or mirror is named {name:?}; {suggestion}")
        }
        Some(Ok(heartbeat)) if heartbeat.is_live(runtime::now_ms()) => {
            bail!(Refused, "sidecar {name} is live; stop it first")
        }
        Some(_) => Heartbeat::delete(archive, name).await,
    }
}
