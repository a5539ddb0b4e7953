//! Checks from the reports in the archive that the new cluster can be restored into, and that the old one is gone.

use std::{collections::BTreeMap, time::Duration};

use coldlog_common::{
    error::{Result, bail},
    runtime::now_ms,
};
use coldlog_core::{
    cluster::{BackupReport, Heartbeat, StatusObject},
    index::Archive,
};
use coldlog_format::kafka::ClusterId;
use coldlog_kafka_client::ClusterLayout;
use tokio::time::sleep;

/// The longest time between two signs of a running broker. Its plugin reports every 10 s, and its sidecar every 15 s.
const SIGN_OF_LIFE_MS: i64 = 30_000;
const POLL_INTERVAL: Duration = Duration::from_secs(1);

fn is_of(heartbeat: &Heartbeat, cluster: &ClusterId) -> bool {
    heartbeat.broker_topics().cluster == Some(cluster.to_string())
}

/// Returns the heartbeat of each broker's sidecar. Fails if a broker has no plugin that reports to this archive.
pub async fn target_sidecars(archive: &Archive, target: &ClusterLayout) -> Result<BTreeMap<i32, Heartbeat>> {
    let began_ms = now_ms();
    loop {
        let mut found = BTreeMap::new();
        for heartbeat in Heartbeat::read_all(archive).await?.into_values().flatten() {
            let recent = heartbeat.membership.as_ref().filter(|it| now_ms() - it.at_ms < 2 * SIGN_OF_LIFE_MS);
            if let Some(id) = recent.map(|it| it.broker_id).filter(|_| is_of(&heartbeat, &target.id)) {
                found.insert(id, heartbeat);
            }
        }
        found.retain(|id, _| target.brokers.contains_key(id));
        let Some(missing) = target.brokers.keys().find(|id| !found.contains_key(id)) else { return Ok(found) };
        // A broker that has just started may not have reported yet.
        if now_ms() - began_ms > SIGN_OF_LIFE_MS {
            bail!(
                Refused,
                "broker {missing} of cluster {} has no coldlog plugin that reports to {}. Install this release's \
                 plugin on every broker, and point its sidecar at this archive",
                target.id,
                archive.stores.default_store()
            );
        }
        sleep(POLL_INTERVAL).await;
    }
}

/// Fails if a broker of the cluster is still running. If one was seen just now, this waits to see whether it is again.
pub async fn check_gone(archive: &Archive, cluster: &ClusterId) -> Result<()> {
    let mut first_seen_ms = None;
    let began_ms = now_ms();
    loop {
        let (heartbeats, backups) =
            tokio::try_join!(Heartbeat::read_all(archive), BackupReport::read_all_or_empty(archive))?;
        // A sidecar outlives its broker, so its heartbeat counts only if the plugin is too old to report.
        let sidecars = heartbeats.values().flatten().filter(|it| is_of(it, cluster) && !it.has_stopped);
        let sidecars =
            sidecars.map(|it| (it.membership.as_ref().map_or(it.at_ms, |it| it.at_ms), format!("sidecar {}", it.name)));
        let backups = backups.iter().filter(|it| it.cluster.as_ref() == Some(cluster));
        let backups = backups.map(|it| (it.contact_ms, format!("backup {}", it.name)));
        let Some((seen_ms, witness)) = sidecars.chain(backups).max() else { return Ok(()) };
        if seen_ms > began_ms.max(*first_seen_ms.get_or_insert(seen_ms)) {
            bail!(
                Refused,
                "cluster {cluster}, which owns the archive, is still running, according to {witness}. Stop its brokers \
                 and sidecars first. To copy a running cluster, give the new one its own archive, and use --from"
            );
        }
        if now_ms() - seen_ms.min(began_ms) > SIGN_OF_LIFE_MS {
            return Ok(());
        }
        sleep(POLL_INTERVAL).await;
    }
}
