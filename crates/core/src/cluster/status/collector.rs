//! Reads everything that the status needs from the store, and assembles the status.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use coldlog_api::v1;
use coldlog_common::{error::Error, runtime, runtime::with_timeout};

use super::{archive_summary::ArchiveSummary, figures::total_at_risk, mirrors, partitions::is_archived, traffic};
use crate::{
    cluster::{BackupReport, Heartbeat, MirrorReport, StatusObject, brokers_without_heartbeat, holders::TopicHolders},
    config::Prices,
    control::{Control, ControlState},
    index::{Archive, ArchiveFacts},
    read::Reader,
};

const READ_TIMEOUT: Duration = Duration::from_secs(10);
const CONTROL_REFRESH_TIMEOUT: Duration = Duration::from_secs(30);
const GIB: f64 = (1u64 << 30) as f64;
const UNFINISHED_RESTORE: &str =
    "a restore is unfinished; if `coldlog restore-cluster` is not running, run it again, or pass it --abandon";

/// Collects the status of the cluster.
pub struct StatusCollector<'a> {
    pub(crate) archive: &'a Arc<Archive>,
    pub(crate) control: &'a Control,
    pub(crate) reader: &'a Arc<Reader>,
    pub(crate) prices: Prices,
}

/// The data from which each part of the status is computed.
pub(super) struct ClusterSnapshot<'a> {
    pub archive: &'a Archive,
    pub now_ms: i64,
    pub prices: Prices,
    pub heartbeats: Vec<Heartbeat>,
    /// True if the heartbeats could not be listed, or if one of them could not be read.
    pub lacks_heartbeats: bool,
    /// The brokers that have replicas and no heartbeat, or `None` if no plugin has listed the brokers.
    pub missing_brokers: Option<Vec<i32>>,
    pub backups: Vec<BackupReport>,
    /// The control state, or `None` if it could not be refreshed.
    pub control_state: Option<Arc<ControlState>>,
    pub facts: Option<Arc<ArchiveFacts>>,
    pub archived: ArchiveSummary,
}

impl StatusCollector<'_> {
    /// Returns the cluster's status. Whatever cannot be read is left unknown, and is listed as a problem.
    ///
    /// A sidecar passes its current heartbeat, so that it can describe itself while the store is down.
    pub async fn collect(&self, own_heartbeat: Option<Heartbeat>) -> v1::Cluster {
        let mut problems = Vec::new();
        let mut add_problem = |what: &str, error: Error| problems.push(format!("{what}: {error}"));
        // The heartbeats are read before the control commands. In the other order, a heartbeat could mention a command
        // that is newer than the commands that were read.
        let stored = with_timeout(READ_TIMEOUT, Heartbeat::read_all(self.archive)).await;
        let is_store_up = stored.is_ok();
        let stored = stored.map_err(|error| add_problem("cannot read the heartbeats", error)).unwrap_or_default();
        let mut heartbeats = BTreeMap::new();
        let mut lacks_heartbeats = !is_store_up;
        for (name, heartbeat) in stored {
            match heartbeat {
                Ok(heartbeat) => drop(heartbeats.insert(name, heartbeat)),
                Err(error) => {
                    lacks_heartbeats = true;
                    add_problem(&format!("sidecar {name}"), error);
                }
            }
        }
        heartbeats.extend(own_heartbeat.map(|heartbeat| (heartbeat.name.clone(), heartbeat)));

        let mut control_state = None;
        let mut archived = ArchiveSummary::default();
        let mut mirror_reports = BTreeMap::new();
        let mut backups = Vec::new();
        let mut facts = None;
        if is_store_up {
            let read = with_timeout(READ_TIMEOUT, self.archive.admission.list_facts()).await;
            facts = read.map_err(|error| add_problem("cannot read the archive's owner", error)).ok();
            let read = with_timeout(READ_TIMEOUT, MirrorReport::read_all_or_empty(self.archive)).await;
            mirror_reports =
                read.map_err(|error| add_problem("cannot read the mirrors' reports", error)).unwrap_or_default();
            let read = with_timeout(READ_TIMEOUT, BackupReport::read_all_or_empty(self.archive)).await;
            backups = read.map_err(|error| add_problem("cannot read the backups' reports", error)).unwrap_or_default();
            let read = with_timeout(CONTROL_REFRESH_TIMEOUT, self.control.refresh()).await;
            control_state = read.map_err(|error| add_problem("cannot read the control commands", error)).ok();
            let has_restore =
                control_state.is_some() && self.control.open_restores().await.is_ok_and(|it| !it.is_empty());
            problems.extend(has_restore.then(|| UNFINISHED_RESTORE.into()));
            archived = ArchiveSummary::list(self.archive, self.reader, &mut problems).await;
        }
        let snapshot = ClusterSnapshot {
            archive: self.archive,
            now_ms: runtime::now_ms(),
            prices: self.prices,
            missing_brokers: brokers_without_heartbeat(
                heartbeats.values(),
                facts.as_ref().and_then(|facts| facts.owner()),
            )
            .filter(|_| !lacks_heartbeats),
            heartbeats: heartbeats.into_values().collect(),
            lacks_heartbeats,
            backups,
            control_state,
            facts,
            archived,
        };
        let mut cluster = self.assemble(&snapshot, problems);
        cluster.unknown_reasons = snapshot.unknown_reasons(&cluster);
        mirrors::add_to_status(mirror_reports, &self.control.cached_state(), &mut cluster);
        cluster
    }

    fn assemble(&self, snapshot: &ClusterSnapshot, mut problems: Vec<String>) -> v1::Cluster {
        let sidecars = snapshot.sidecars(&mut problems);
        problems.extend(snapshot.missing_brokers.iter().flatten().map(|id| {
            format!(
                "no sidecar is known to serve broker {id}, which has replicas; check that broker's log or, if \
                 the broker is gone, reassign its partitions"
            )
        }));
        let pauses = snapshot.pauses(&snapshot.control_state.clone().unwrap_or_else(|| self.control.cached_state()));
        let topics = snapshot.topics(&pauses, &mut problems);
        problems.extend(snapshot.topics_on_no_broker());
        let live: Vec<_> = snapshot.live_heartbeats().collect();
        let stored = snapshot.archived.total(|_| true);
        let at_risk_in = |includes: fn(&str) -> bool| {
            let included = topics.iter().filter(|topic| includes(&topic.state));
            total_at_risk(included.map(|topic| topic.at_risk))
                .filter(|_| snapshot.knows_all_log_dirs() || snapshot.backs_up_all_topics())
        };
        v1::Cluster {
            at_risk: at_risk_in(|_| true),
            at_risk_in_archived_topics: at_risk_in(is_archived),
            at_ms: snapshot.now_ms,
            stores: snapshot.stores(&topics, &mut problems),
            throughput: traffic::throughput(&live),
            monthly_storage_cost: stored.map(|total| snapshot.monthly_storage_cost(total.bytes)),
            monthly_request_cost: traffic::monthly_cost(&live, self.prices).filter(|_| !snapshot.lacks_heartbeats),
            backups: snapshot.backup_statuses(&mut problems),
            sidecars,
            topics,
            pauses,
            problems,
            ..Default::default()
        }
    }
}

impl ClusterSnapshot<'_> {
    pub fn live_heartbeats(&self) -> impl Iterator<Item = &Heartbeat> + Clone {
        self.heartbeats.iter().filter(|heartbeat| heartbeat.is_live(self.now_ms))
    }

    /// Returns the heartbeats, except the last ones of a cluster that another one has since replaced.
    pub fn current_heartbeats(&self) -> impl Iterator<Item = &Heartbeat> + Clone {
        let is_replaced = |heartbeat: &Heartbeat| {
            self.facts.as_ref().is_some_and(|facts| {
                let clusters = heartbeat.broker_topics().cluster.zip(facts.owner());
                Some(heartbeat.at_ms) < facts.taken_over_ms()
                    && clusters.is_some_and(|(own, owner)| own != owner.to_string())
            })
        };
        self.heartbeats.iter().filter(move |heartbeat| !is_replaced(heartbeat))
    }

    /// Returns true if there are sidecars, none is missing, and every one is live and has read its broker's log dirs.
    pub fn knows_all_log_dirs(&self) -> bool {
        let has_read = |heartbeat: &Heartbeat| {
            heartbeat.is_live(self.now_ms) && heartbeat.partitions.is_some() && heartbeat.log_dir_error.is_none()
        };
        let has_all = !self.lacks_heartbeats && self.missing_brokers.as_ref().is_none_or(Vec::is_empty);
        has_all && self.current_heartbeats().next().is_some() && self.current_heartbeats().all(has_read)
    }

    pub fn monthly_storage_cost(&self, bytes: u64) -> f64 {
        bytes as f64 / GIB * self.prices.gib_month
    }

    /// Returns a problem for each topic that Kafka tiered and that no broker has.
    ///
    /// If another cluster has taken the archive over, topics with no upload since then are left out. They belong to the
    /// former cluster, and are kept on purpose.
    fn topics_on_no_broker(&self) -> Vec<String> {
        let Some(facts) = self.facts.as_deref().filter(|_| !self.lacks_heartbeats) else { return Vec::new() };
        let holders = TopicHolders::from_heartbeats(&self.heartbeats, facts);
        let partitions: Vec<_> = self.archived.listed_partitions().collect();
        let mut problems = Vec::new();
        for topic in partitions.chunk_by(|(a, _), (b, _)| a.topic == b.topic && a.topic_id == b.topic_id) {
            let (first_partition, _) = topic[0];
            let name = &first_partition.topic;
            let id = &first_partition.topic_id;
            let since_ms = topic.iter().filter_map(|(_, summary)| summary.since_ms).min();
            let is_tiered_since_takeover =
                topic.iter().any(|(_, summary)| summary.last_plugin_upload_ms > facts.taken_over_ms());
            if is_tiered_since_takeover && holders.is_on_no_broker(id, since_ms) {
                problems.push(format!(
                    "no broker has topic {name} ({id}), but its records are still readable. If the cluster lost it, \
                     run `coldlog restore-cluster`; if it was deleted, `coldlog gc --topic-id {id}` lists what to erase"
                ));
            }
        }
        problems
    }
}
