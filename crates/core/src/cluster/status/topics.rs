//! The status of each topic and partition.

use std::collections::{BTreeMap, BTreeSet};

use coldlog_api::v1;
use coldlog_format::kafka::Topic;

use super::{
    Gathered,
    archived::total,
    figures::{figures, total_lag},
};
use crate::cluster::{
    heartbeat::{PartitionName, PartitionReport, TopicReport},
    words,
};

const GRAVEST_FIRST: [&str; 6] = ["gap", "failing", "unknown", "behind", "ok", "off"];

/// What the live sidecars say of one partition.
#[derive(Default)]
struct Heard<'a> {
    replicas: Vec<&'a PartitionReport>,
    failure: Option<&'a String>,
}

type Partitions<'a> = BTreeMap<&'a PartitionName, Heard<'a>>;

impl Gathered<'_> {
    pub(super) fn topics(&self, pauses: &[v1::Pause], problems: &mut Vec<String>) -> Vec<v1::TopicStatus> {
        let mut topics: BTreeMap<&String, Partitions> =
            self.archived.topic_names().map(|name| (name, Partitions::new())).collect();
        for beat in &self.beats {
            let is_live = beat.is_live(self.now_ms);
            // A partition that only a silent sidecar has is unknown, not absent.
            for found in beat.partitions.iter().flatten() {
                let heard = topics.entry(&found.name.topic).or_default().entry(&found.name).or_default();
                heard.replicas.extend(is_live.then_some(found));
            }
            for (name, why) in beat.failing.iter().filter(|_| is_live) {
                topics.entry(&name.topic).or_default().entry(name).or_default().failure = Some(why);
            }
        }
        let is_paused = |name: &String| {
            pauses.iter().any(|pause| pause.topic.as_ref().map_or(!pause.except.contains(name), |topic| topic == name))
        };
        let mut described = Vec::new();
        for (name, partitions) in topics {
            let mut topic = self.topic(name, partitions, problems);
            if is_paused(name) && !["gap", "failing", "off"].contains(&topic.state.as_str()) {
                topic.state = "paused".into();
            }
            described.push(topic);
        }
        described
    }

    fn topic<'a>(&'a self, name: &str, mut heard: Partitions<'a>, problems: &mut Vec<String>) -> v1::TopicStatus {
        let reports: Vec<&TopicReport> = self.live().filter_map(|beat| beat.topics.get(name)).collect();
        // The sidecars' word comes first, since a command may have been given no file.
        let policy = Topic::new(name).map(|topic| self.node.archive.policy(&topic)).unwrap_or_default();
        let (is_enabled, quota) = match reports.is_empty() {
            true => (policy.enabled, policy.quota),
            false => {
                (reports.iter().any(|report| report.is_enabled), reports.iter().filter_map(|report| report.quota).min())
            }
        };
        // Earlier topics of the name count for bytes alone.
        let listed = self.archived.of(name);
        let mut ids: BTreeSet<&String> = heard.keys().map(|name| &name.topic_id).collect();
        if ids.is_empty() {
            let newest =
                listed.into_iter().flatten().max_by_key(|(_, brief)| brief.as_ref().map(|brief| brief.since_ms));
            ids.extend(newest.map(|(name, _)| &name.topic_id));
        }
        for name in listed.into_iter().flat_map(BTreeMap::keys).filter(|name| ids.contains(&name.topic_id)) {
            heard.entry(name).or_default();
        }
        let partitions: Vec<_> = heard.iter().map(|(name, heard)| self.partition(name, heard, is_enabled)).collect();

        let archived = listed.and_then(|listed| total(listed.values().map(Option::as_ref), |_| true));
        if let Some((used, quota)) = archived.map(|total| total.bytes).zip(quota).filter(|(used, quota)| used > quota) {
            problems.push(format!(
                "{name} has {}, which is over its quota of {}",
                words::bytes(used),
                words::bytes(quota)
            ));
        }
        if let Some((first, gap)) =
            partitions.iter().find_map(|partition| Some((partition.partition, partition.gaps.first()?)))
        {
            let start = gap.start;
            let last = gap.end - 1;
            problems
                .push(format!("{name}-{first} lacks offsets {start} to {last}; `coldlog ls {name}` shows every gap"));
        }
        problems
            .extend(heard.values().find_map(|heard| heard.failure).map(|why| format!("uploads of {name} fail: {why}")));
        let lag = total_lag(partitions.iter().map(|partition| partition.lag)).filter(|_| !partitions.is_empty());
        let gravest =
            GRAVEST_FIRST.into_iter().find(|state| partitions.iter().any(|partition| partition.state == *state));
        v1::TopicStatus {
            topic: name.into(),
            state: gravest.unwrap_or(words::UNKNOWN).into(),
            figures: Some(figures(archived, lag, reports.iter().map(|report| &report.tally))),
            quota_bytes: quota,
            partitions,
        }
    }

    fn partition(
        &self,
        name: &PartitionName,
        Heard { replicas, failure }: &Heard,
        is_enabled: bool,
    ) -> v1::PartitionStatus {
        let brief = self.archived.brief(name);
        // A sidecar goes by the index as it last listed it, and this listing is newer.
        let is_borne_out = |replica: &&&PartitionReport| {
            let claims_nothing = replica.unarchived_from <= replica.start;
            claims_nothing
                || brief.is_none_or(|brief| brief.offsets.is_some_and(|all| all.end >= replica.unarchived_from))
        };
        let lag = replicas.iter().filter(is_borne_out).filter_map(|replica| replica.lag).max_by_key(|lag| lag.offsets);
        let start = replicas.iter().map(|replica| replica.start).min();
        let end = replicas
            .iter()
            .map(|replica| replica.high_watermark.unwrap_or(replica.closed_until).max(replica.start))
            .max();
        let local = start.zip(end).map(|(start, end)| v1::OffsetRange { start, end });
        let (archived, mut gaps) = brief.map(|brief| (brief.offsets, brief.gaps.clone())).unwrap_or_default();
        // The broker has dropped what was never archived.
        if let Some((archived, local)) =
            archived.zip(local).filter(|(archived, local)| is_enabled && archived.end < local.start)
        {
            gaps.push(v1::OffsetRange { start: archived.end, end: local.start });
        }
        let state = match lag {
            _ if !gaps.is_empty() => "gap",
            _ if !is_enabled => "off",
            _ if failure.is_some() => "failing",
            Some(lag) if brief.is_some() && lag.offsets > 0 => "behind",
            Some(_) if brief.is_some() => "ok",
            _ => words::UNKNOWN,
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
