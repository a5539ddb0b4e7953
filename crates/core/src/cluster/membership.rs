//! Finds the brokers whose sidecars are missing from the heartbeats.

use std::collections::BTreeSet;

use coldlog_format::kafka::ClusterId;
use serde::{Deserialize, Serialize};

use super::Heartbeat;

/// The cluster's brokers, as one broker's plugin last reported them.
#[derive(Clone, Serialize, Deserialize)]
pub struct Membership {
    /// The time of the report.
    pub at_ms: i64,
    /// The id of the broker that reported.
    pub broker_id: i32,
    /// The ids of the brokers to which Kafka has assigned a replica, whether or not they are running.
    pub brokers_with_replicas: BTreeSet<i32>,
    /// True if the broker uses coldlog's metadata manager, and can therefore serve attached history.
    #[serde(default)]
    pub has_metadata_manager: bool,
}

/// Returns the ids of the brokers of the archive's owner that have replicas and no heartbeat, or `None` if no plugin
/// has listed the brokers.
///
/// A heartbeat that names no broker, such as that of an earlier release, may belong to any of them. The result is
/// therefore empty as long as there are enough such heartbeats.
pub fn brokers_without_heartbeat<'a>(
    heartbeats: impl IntoIterator<Item = &'a Heartbeat>,
    owner: Option<&ClusterId>,
) -> Option<Vec<i32>> {
    // Another cluster may use the same broker ids.
    let is_of_owner = |heartbeat: &&Heartbeat| {
        let cluster = heartbeat.reported_broker_topics.as_ref().and_then(|topics| topics.cluster.as_ref());
        cluster.zip(owner).is_none_or(|(cluster, owner)| *cluster == owner.to_string())
    };
    let reports: Vec<_> =
        heartbeats.into_iter().filter(is_of_owner).map(|heartbeat| heartbeat.membership.as_ref()).collect();
    let mut missing = reports.iter().flatten().max_by_key(|report| report.at_ms)?.brokers_with_replicas.clone();
    for report in reports.iter().flatten() {
        missing.remove(&report.broker_id);
    }
    let unidentified = reports.iter().filter(|report| report.is_none()).count();
    Some(if missing.len() > unidentified { missing.into_iter().collect() } else { Vec::new() })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn heartbeat(broker_id: i32, at_ms: i64, brokers: &[i32]) -> Heartbeat {
        let membership = Membership {
            at_ms,
            broker_id,
            brokers_with_replicas: brokers.iter().copied().collect(),
            has_metadata_manager: false,
        };
        Heartbeat { membership: Some(membership), ..Heartbeat::default() }
    }

    #[test]
    fn the_newest_list_of_brokers_counts_and_a_heartbeat_without_one_stands_for_any_broker() {
        let earlier_release = Heartbeat::default();
        let of_three = heartbeat(1, 10, &[1, 2, 3]);
        assert_eq!(brokers_without_heartbeat([&earlier_release], None), None);
        assert_eq!(brokers_without_heartbeat([&of_three, &heartbeat(2, 5, &[1, 2])], None), Some(vec![3]));
        assert_eq!(brokers_without_heartbeat([&of_three, &heartbeat(2, 20, &[1, 2])], None), Some(vec![]));
        assert_eq!(brokers_without_heartbeat([&of_three, &earlier_release], None), Some(vec![2, 3]));
        assert_eq!(brokers_without_heartbeat([&of_three, &earlier_release, &earlier_release], None), Some(vec![]));
    }

    #[test]
    fn a_heartbeat_of_another_cluster_neither_hides_nor_adds_a_broker() {
        let topics = crate::cluster::BrokerTopics { cluster: Some("old".into()), ..Default::default() };
        let other = Heartbeat { reported_broker_topics: Some(topics), ..heartbeat(2, 20, &[2, 7]) };
        let owner = ClusterId::new("new").unwrap();
        assert_eq!(brokers_without_heartbeat([&heartbeat(1, 10, &[1, 2]), &other], Some(&owner)), Some(vec![2]));
    }
}
