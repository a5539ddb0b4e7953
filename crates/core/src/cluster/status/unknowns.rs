//! Explains each value that the status shows as unknown.

use coldlog_api::v1;

use super::collector::ClusterSnapshot;
use crate::cluster::Heartbeat;

/// The most topics that one sentence names.
const MAX_NAMED_TOPICS: usize = 3;

impl ClusterSnapshot<'_> {
    pub(super) fn unknown_reasons(&self, cluster: &v1::Cluster) -> Vec<String> {
        let mut reasons: Vec<String> =
            self.current_heartbeats().filter_map(|heartbeat| self.sidecar_reason(heartbeat)).collect();
        if self.lacks_heartbeats {
            reasons.push("Some heartbeats cannot be read, so the lag and the records at risk are unknown.".into());
        } else if self.heartbeats.is_empty() && self.backs_up_all_topics() {
            reasons.push("No sidecar has reported, so the stores' states are unknown.".into());
        } else if self.heartbeats.is_empty() {
            reasons.push(
                "No sidecar has reported, so the lag, the records at risk and the stores' states are unknown.".into(),
            );
        }
        reasons.extend(self.missing_brokers.iter().flatten().map(|id| {
            format!("No sidecar is known to serve broker {id}, so that broker's lag and records at risk are unknown.")
        }));
        if self.archived.total(|_| true).is_none() {
            reasons.push("The archive cannot be listed in full, so stored sizes and costs are unknown.".into());
        }
        if self.knows_all_log_dirs() {
            let is_unknown = |topic: &&v1::TopicStatus| {
                topic.at_risk.is_none() || topic.figures.as_ref().is_none_or(|figures| figures.lag.is_none())
            };
            let topics: Vec<&str> = cluster.topics.iter().filter(is_unknown).map(|topic| &*topic.topic).collect();
            if !topics.is_empty() {
                let more = topics.len().saturating_sub(MAX_NAMED_TOPICS);
                let others = if more > 0 { format!(" and {more} more") } else { String::new() };
                reasons.push(format!(
                    "The lag and the records at risk of {}{others} are unknown. Either the sidecars have no current \
                     listing of the index, or a partition is on a broker whose sidecar has not reported it.",
                    topics[..topics.len() - more].join(", ")
                ));
            }
        }
        if cluster.topics.iter().any(|topic| topic.at_risk.is_some_and(|at_risk| at_risk.age_ms.is_none())) {
            reasons.push("A sidecar of release 0.1.0 does not report the age of the records at risk.".into());
        }
        if cluster.monthly_request_cost.is_none() && self.live_heartbeats().next().is_some() {
            reasons.push("The cost of requests is unknown until every sidecar has run for 30 minutes.".into());
        }
        reasons
    }

    fn sidecar_reason(&self, heartbeat: &Heartbeat) -> Option<String> {
        let unknown = "so its broker's lag, records at risk and disks are unknown";
        let cause = match () {
            () if !heartbeat.is_live(self.now_ms) => format!("is {}, {unknown}", heartbeat.state_name(self.now_ms)),
            () if !heartbeat.has_log_dirs => format!("has no --log-dir, {unknown}"),
            () if heartbeat.log_dir_error.is_some() => {
                "cannot read a log dir, so its broker's lag and records at risk are unknown".into()
            }
            () if heartbeat.partitions.is_none() => format!("has not read its log dirs yet, {unknown}"),
            () if heartbeat.disks.iter().any(|disk| disk.growth_bytes_per_second.is_none()) => {
                "has measured its disks only once, so their growth is unknown".into()
            }
            () => return None,
        };
        Some(format!("Sidecar {} {cause}.", heartbeat.name))
    }
}
