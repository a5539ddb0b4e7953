//! The status of each topic.

use std::collections::{BTreeMap, BTreeSet};

use bytesize::ByteSize;
use coldlog_api::v1;
use coldlog_format::kafka::Topic;

use super::{
    archive_summary::stored_total,
    collector::ClusterSnapshot,
    figures::{combine_figures, total_at_risk, total_lag},
    partitions::{ReportedPartition, STATES_WORST_FIRST},
};
use crate::cluster::{FailingUpload, PartitionName, TopicReport};

type ReportedPartitions<'a> = BTreeMap<&'a PartitionName, ReportedPartition<'a>>;

impl ClusterSnapshot<'_> {
    pub(super) fn topics(&self, pauses: &[v1::Pause], problems: &mut Vec<String>) -> Vec<v1::TopicStatus> {
        let mut topics: BTreeMap<&String, ReportedPartitions> =
            self.archived.topic_names().map(|name| (name, ReportedPartitions::new())).collect();
        for heartbeat in self.current_heartbeats() {
            let is_live = heartbeat.is_live(self.now_ms);
            // A partition that only a silent sidecar has is still listed, with an unknown state.
            for replica in heartbeat.partitions.iter().flatten() {
                let reported = topics.entry(&replica.name.topic).or_default().entry(&replica.name).or_default();
                reported.replicas.extend(is_live.then_some(replica));
                reported.is_on_a_broker = true;
            }
            for FailingUpload(name, error) in heartbeat.failing_uploads.iter().filter(|_| is_live) {
                topics.entry(&name.topic).or_default().entry(name).or_default().upload_error = Some(error);
            }
        }
        for backup in self.backed_up_partitions() {
            let reported = topics.entry(&backup.name.topic).or_default().entry(&backup.name).or_default();
            reported.is_on_a_broker = true;
            reported.backup = Some(backup);
        }
        let is_paused = |name: &String| {
            pauses.iter().any(|pause| pause.topic.as_ref().map_or(!pause.except.contains(name), |topic| topic == name))
        };
        let mut statuses = Vec::new();
        for (name, partitions) in topics {
            let mut topic = self.topic(name, partitions, problems);
            if is_paused(name) && ["unknown", "behind", "ok", "backed-up"].contains(&topic.state.as_str()) {
                topic.state = "paused".into();
            }
            statuses.push(topic);
        }
        statuses
    }

    fn topic<'a>(
        &'a self,
        name: &str,
        mut reported: ReportedPartitions<'a>,
        problems: &mut Vec<String>,
    ) -> v1::TopicStatus {
        let reports: Vec<&TopicReport> =
            self.live_heartbeats().filter_map(|heartbeat| heartbeat.topics.get(name)).collect();
        // The sidecars' policies take precedence, because this process may have no configuration file.
        let policy = Topic::new(name).map(|topic| self.archive.setup.policy(&topic)).unwrap_or_default();
        let is_enabled =
            if reports.is_empty() { policy.enabled } else { reports.iter().any(|report| report.is_enabled) };
        let quota =
            if reports.is_empty() { policy.quota } else { reports.iter().filter_map(|report| report.quota).min() };

        // Earlier topics with the same name count towards the bytes, but their partitions are not shown.
        let listed = self.archived.topic(name);
        let mut current_ids: BTreeSet<&String> = reported.keys().map(|name| &name.topic_id).collect();
        let is_on_a_broker = reported.values().any(|partition| partition.is_on_a_broker);
        if current_ids.is_empty() {
            let newest = listed
                .into_iter()
                .flatten()
                .max_by_key(|(_, summary)| summary.as_ref().map(|summary| summary.since_ms));
            current_ids.extend(newest.map(|(name, _)| &name.topic_id));
        }
        for name in listed.into_iter().flat_map(BTreeMap::keys).filter(|name| current_ids.contains(&name.topic_id)) {
            reported.entry(name).or_default().is_on_a_broker |= is_on_a_broker;
        }
        let partitions: Vec<_> =
            reported.iter().map(|(name, reported)| self.partition(name, reported, is_enabled)).collect();

        let archived = listed.and_then(|listed| stored_total(listed.values().map(Option::as_ref), |_| true));
        if let Some((used, quota)) = archived.map(|total| total.bytes).zip(quota).filter(|(used, quota)| used > quota) {
            problems.push(format!("{name} has {}, which is over its quota of {}", ByteSize(used), ByteSize(quota)));
        }
        let first_gap = partitions.iter().find_map(|partition| Some((partition.partition, partition.gaps.first()?)));
        if let Some((number, gap)) = first_gap {
            let first = gap.start;
            let last = gap.end - 1;
            problems
                .push(format!("{name}-{number} lacks offsets {first} to {last}; `coldlog ls {name}` shows every gap"));
        }
        if let Some(error) = reported.values().find_map(|partition| partition.upload_error) {
            problems.push(format!("uploads of {name} fail: {error}"));
        }
        if let Some(error) = reported.values().find_map(|partition| partition.backup?.error.as_ref()) {
            problems.push(format!("the backup of {name} fails: {error}"));
        }
        // A broker without a heartbeat may have further partitions of any topic.
        let is_complete = !partitions.is_empty() && self.missing_brokers.as_ref().is_none_or(Vec::is_empty);
        let lag = total_lag(partitions.iter().map(|partition| partition.lag)).filter(|_| is_complete);
        let at_risk = total_at_risk(partitions.iter().map(|partition| partition.at_risk)).filter(|_| is_complete);
        let worst_state =
            STATES_WORST_FIRST.into_iter().find(|state| partitions.iter().any(|partition| partition.state == *state));
        v1::TopicStatus {
            topic: name.into(),
            state: worst_state.filter(|state| is_complete || *state != "ok").unwrap_or("unknown").into(),
            figures: Some(combine_figures(archived, lag, reports.iter().map(|report| &report.activity))),
            quota_bytes: quota,
            at_risk,
            monthly_storage_cost: archived.map(|total| self.monthly_storage_cost(total.bytes)),
            partitions,
        }
    }
}
