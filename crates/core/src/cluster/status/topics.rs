//! The status of each topic and partition.

use std::collections::{BTreeMap, BTreeSet};

use bytesize::ByteSize;
use coldlog_api::v1;
use coldlog_format::kafka::Topic;

use super::{
    archive_summary::stored_total,
    collector::ClusterSnapshot,
    figures::{combine_figures, total_lag},
};
use crate::cluster::{FailingUpload, PartitionName, PartitionReport, TopicReport};

/// A topic has the first of these states that any of its partitions has.
const STATES_WORST_FIRST: [&str; 6] = ["gap", "failing", "unknown", "behind", "ok", "off"];

/// The live sidecars' reports on one partition.
#[derive(Default)]
struct ReportedPartition<'a> {
    replicas: Vec<&'a PartitionReport>,
    upload_error: Option<&'a String>,
}

type ReportedPartitions<'a> = BTreeMap<&'a PartitionName, ReportedPartition<'a>>;

impl ClusterSnapshot<'_> {
    pub(super) fn topics(&self, pauses: &[v1::Pause], problems: &mut Vec<String>) -> Vec<v1::TopicStatus> {
        let mut topics: BTreeMap<&String, ReportedPartitions> =
            self.archived.topic_names().map(|name| (name, ReportedPartitions::new())).collect();
        for heartbeat in &self.heartbeats {
            let is_live = heartbeat.is_live(self.now_ms);
            // A partition that only a silent sidecar has is still listed, with an unknown state.
            for replica in heartbeat.partitions.iter().flatten() {
                let reported = topics.entry(&replica.name.topic).or_default().entry(&replica.name).or_default();
                reported.replicas.extend(is_live.then_some(replica));
            }
            for FailingUpload(name, error) in heartbeat.failing_uploads.iter().filter(|_| is_live) {
                topics.entry(&name.topic).or_default().entry(name).or_default().upload_error = Some(error);
            }
        }
        let is_paused = |name: &String| {
            pauses.iter().any(|pause| pause.topic.as_ref().map_or(!pause.except.contains(name), |topic| topic == name))
        };
        let mut statuses = Vec::new();
        for (name, partitions) in topics {
            let mut topic = self.topic(name, partitions, problems);
            if is_paused(name) && !["gap", "failing", "off"].contains(&topic.state.as_str()) {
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
        if current_ids.is_empty() {
            let newest = listed
                .into_iter()
                .flatten()
                .max_by_key(|(_, summary)| summary.as_ref().map(|summary| summary.since_ms));
            current_ids.extend(newest.map(|(name, _)| &name.topic_id));
        }
        for name in listed.into_iter().flat_map(BTreeMap::keys).filter(|name| current_ids.contains(&name.topic_id)) {
            reported.entry(name).or_default();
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
        let lag = total_lag(partitions.iter().map(|partition| partition.lag)).filter(|_| !partitions.is_empty());
        let worst_state =
            STATES_WORST_FIRST.into_iter().find(|state| partitions.iter().any(|partition| partition.state == *state));
        v1::TopicStatus {
            topic: name.into(),
            state: worst_state.unwrap_or("unknown").into(),
            figures: Some(combine_figures(archived, lag, reports.iter().map(|report| &report.activity))),
            quota_bytes: quota,
            partitions,
        }
    }

    fn partition(
        &self,
        name: &PartitionName,
        ReportedPartition { replicas, upload_error }: &ReportedPartition,
        is_enabled: bool,
    ) -> v1::PartitionStatus {
        let summary = self.archived.partition(name);
        // A sidecar measures lag against its own last listing of the index, and `summary` comes from a newer listing.
        // The sidecar's lag is ignored if `summary` lacks offsets that the sidecar counted as archived.
        let agrees_with_listing = |replica: &&&PartitionReport| {
            let has_nothing_archived = replica.unarchived_from <= replica.start_offset;
            has_nothing_archived
                || summary.is_none_or(|summary| summary.offsets.is_some_and(|all| all.end >= replica.unarchived_from.0))
        };
        let lags = replicas.iter().filter(agrees_with_listing).filter_map(|replica| replica.lag);
        let lag = lags.max_by_key(|lag| lag.offsets);
        let start = replicas.iter().map(|replica| replica.start_offset).min();
        let end = replicas
            .iter()
            .map(|replica| replica.high_watermark.unwrap_or(replica.active_segment_start).max(replica.start_offset))
            .max();
        let local = start.zip(end).map(|(start, end)| v1::OffsetRange { start: start.0, end: end.0 });
        let archived = summary.and_then(|summary| summary.offsets);
        let mut gaps = summary.map(|summary| summary.gaps.clone()).unwrap_or_default();
        // If the brokers' logs start after the archive ends, the offsets in between were deleted without being
        // archived.
        if let Some((archived, local)) =
            archived.zip(local).filter(|(archived, local)| is_enabled && archived.end < local.start)
        {
            gaps.push(v1::OffsetRange { start: archived.end, end: local.start });
        }
        let state = match lag {
            _ if !gaps.is_empty() => "gap",
            _ if !is_enabled => "off",
            _ if upload_error.is_some() => "failing",
            Some(lag) if summary.is_some() && lag.offsets > 0 => "behind",
            Some(_) if summary.is_some() => "ok",
            _ => "unknown",
        };
        v1::PartitionStatus {
            partition: name.number,
            topic_id: name.topic_id.clone(),
            state: state.into(),
            archived,
            gaps,
            local,
            lag,
        }
    }
}
