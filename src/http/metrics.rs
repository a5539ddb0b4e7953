//! Computes a sidecar's gauges for `/metrics`. A value that is not known has no series.

use std::collections::BTreeMap;

use coldlog_api::v1;
use coldlog_common::runtime;
use coldlog_core::{
    cluster::{
        Heartbeat,
        status::{total_at_risk, total_lag},
    },
    control::{Control, QUOTA_EXCEEDED},
    gauges::{Gauges, Labels, labels},
    policy::TransferRates,
    rate_limit::LimitScope,
    sidecar::SidecarMonitor,
    upload::Uploader,
};
use coldlog_format::kafka::Topic;

/// The maximum number of series in one gauge. Those with the highest values are kept.
const MAX_SERIES: usize = 200;

struct QuotaSeries {
    labels: Labels,
    quota: f64,
    used: Option<u64>,
}

struct RateLimitSeries {
    labels: Labels,
    bytes_per_second: f64,
    used_ratio: f64,
}

/// Returns all metrics of a sidecar.
pub fn gauges(monitor: &SidecarMonitor) -> Gauges {
    let heartbeat = monitor.heartbeat();
    let mut gauges = Gauges::for_node(&monitor.node, &heartbeat.name);
    add_process(&mut gauges, &monitor.node.uploader, &heartbeat);
    add_lag(&mut gauges, &heartbeat);
    add_at_risk(&mut gauges, &heartbeat);
    add_pauses_and_quotas(&mut gauges, &monitor.node.control, &heartbeat);
    add_limits(&mut gauges, &monitor.node.control, &heartbeat);
    gauges
}

/// Returns the `MAX_SERIES` series with the highest values, and then all the others.
fn split_highest<T>(series: impl IntoIterator<Item = T>, value: impl Fn(&T) -> f64) -> (Vec<T>, Vec<T>) {
    let mut series: Vec<T> = series.into_iter().collect();
    series.sort_by(|a, b| value(b).total_cmp(&value(a)));
    let rest = series.split_off(series.len().min(MAX_SERIES));
    (series, rest)
}

fn add_process(gauges: &mut Gauges, uploader: &Uploader, heartbeat: &Heartbeat) {
    let oldest = uploader.activity.running().first().map_or(0.0, |upload| upload.age.as_secs_f64());
    gauges.add_unlabelled(
        "oldest_upload_age_seconds",
        "Age of the oldest upload, excluding time spent waiting for a rate limit; 0 if there is no upload",
        oldest,
    );
    let stores = heartbeat
        .stores
        .iter()
        .filter_map(|(name, store)| Some((labels([("store", name)]), u8::from(store.is_up?).into())));
    gauges.add("store_up", "1 if the latest probe could read the store's marker, otherwise 0", stores);
    let help = "1 if the disk cache cannot be opened or its latest write failed, otherwise 0";
    gauges.add_unlabelled("cache_failing", help, u8::from(heartbeat.cache_error.is_some()).into());
    let disks = || heartbeat.disks.iter().map(|disk| (labels([("log_dir", &disk.log_dir)]), disk));
    gauges.add(
        "disk_free_bytes",
        "Free space on the file system of the broker's log dir",
        disks().map(|(dir, disk)| (dir, disk.free_bytes as f64)),
    );
    let filling = disks().filter_map(|(dir, disk)| Some((dir, disk.full_in_ms? as f64 / 1000.0)));
    gauges.add(
        "disk_full_in_seconds",
        "Estimated time until the disk is full, at the growth rate of the last 10 minutes; absent if it is not growing",
        filling,
    );
}

fn add_lag(gauges: &mut Gauges, heartbeat: &Heartbeat) {
    let mut by_topic = BTreeMap::<&str, Vec<_>>::new();
    for replica in heartbeat.partitions.iter().flatten() {
        by_topic.entry(&replica.name.topic).or_default().push(replica.lag);
    }
    let known = by_topic.into_iter().filter_map(|(topic, lags)| Some((topic, total_lag(lags)?)));
    let (mut lags, rest) = split_highest(known, |(_, lag)| lag.bytes as f64);
    if !rest.is_empty() {
        lags.extend(total_lag(rest.into_iter().map(|(_, lag)| Some(lag))).map(|lag| ("(other)", lag)));
    }
    let lags = || lags.iter().map(|(topic, lag)| (labels([("topic", topic)]), lag));
    let help = "Size of the closed, committed segments on this broker that are not archived";
    gauges.add("lag_bytes", help, lags().map(|(topic, lag)| (topic, lag.bytes as f64)));
    let help = "Offsets in closed, committed segments on this broker that are not archived";
    gauges.add("lag_offsets", help, lags().map(|(topic, lag)| (topic, lag.offsets as f64)));
    let help = "Time since the last write to the oldest closed, committed segment on this broker that is not archived";
    gauges.add("lag_seconds", help, lags().map(|(topic, lag)| (topic, lag.age_ms as f64 / 1000.0)));
}

fn add_at_risk(gauges: &mut Gauges, heartbeat: &Heartbeat) {
    let mut by_topic = BTreeMap::<(bool, &str), Vec<_>>::new();
    for replica in heartbeat.partitions.iter().flatten() {
        let is_enabled = heartbeat.topics.get(&replica.name.topic).is_none_or(|topic| topic.is_enabled);
        by_topic
            .entry((is_enabled && replica.is_untiered != Some(true), &replica.name.topic))
            .or_default()
            .push(replica.at_risk);
    }
    let known = by_topic.into_iter().filter_map(|(key, parts)| Some((key, total_at_risk(parts)?)));
    let (mut totals, rest) = split_highest(known, |(_, at_risk)| at_risk.bytes as f64);
    for is_archived in [false, true] {
        let parts: Vec<_> =
            rest.iter().filter(|((kind, _), _)| *kind == is_archived).map(|(_, part)| Some(*part)).collect();
        let total = (!parts.is_empty()).then(|| total_at_risk(parts)).flatten();
        totals.extend(total.map(|total| ((is_archived, "(other)"), total)));
    }
    let series = |value: fn(&v1::AtRisk) -> f64| {
        totals.iter().map(move |((is_archived, topic), at_risk)| {
            (labels([("topic", topic), ("archived", &is_archived.to_string())]), value(at_risk))
        })
    };
    let help = "Size of the segments on this broker, including active ones, whose records are not all archived";
    gauges.add("at_risk_bytes", help, series(|at_risk| at_risk.bytes as f64));
    let help = "Committed offsets on this broker that are not archived";
    gauges.add("at_risk_offsets", help, series(|at_risk| at_risk.offsets as f64));
    let help = "Age of the oldest record on this broker that is not archived";
    gauges.add("at_risk_seconds", help, series(|at_risk| at_risk.age_ms.unwrap_or(0) as f64 / 1000.0));
}

fn add_pauses_and_quotas(gauges: &mut Gauges, control: &Control, heartbeat: &Heartbeat) {
    let state = control.cached_state();
    let by_operator = state
        .upload_pauses
        .active(runtime::now_ms())
        .map(|pause| (pause.topic.as_deref().unwrap_or("*"), pause.reason.as_str()));
    let by_quota = heartbeat.topics.iter().filter(|(_, topic)| topic.paused_by_quota_since_ms.is_some());
    let pauses = by_operator.chain(by_quota.map(|(name, _)| (name.as_str(), QUOTA_EXCEEDED))).take(MAX_SERIES);
    let pauses = pauses.map(|(topic, reason)| (labels([("topic", topic), ("reason", reason)]), 1.0));
    gauges.add("paused", "1 for each active pause of uploads; the topic * means every topic", pauses);

    let quotas = heartbeat.topics.iter().filter_map(|(name, topic)| {
        Some(QuotaSeries { labels: labels([("topic", name)]), quota: topic.quota? as f64, used: topic.quota_used })
    });
    let (quotas, _) = split_highest(quotas, |series| series.used.unwrap_or(0) as f64 / series.quota);
    let sizes = quotas.iter().map(|series| (series.labels.clone(), series.quota));
    gauges.add("quota_bytes", "The storage quota of a topic", sizes);
    let used = quotas.into_iter().filter_map(|series| Some((series.labels, series.used? as f64)));
    gauges.add("quota_used_bytes", "Stored bytes that count towards the quota of a topic", used);
}

fn add_limits(gauges: &mut Gauges, control: &Control, heartbeat: &Heartbeat) {
    let mut limits = Vec::new();
    let upload: fn(TransferRates) -> u64 = |rates| rates.upload;
    let download: fn(TransferRates) -> u64 = |rates| rates.download;
    for (direction, limiter, rate) in
        [("upload", &control.upload_limiter, upload), ("download", &control.download_limiter, download)]
    {
        let usage = limiter.usage();
        let mut busiest = BTreeMap::<&Topic, f64>::new();
        for (scope, used) in &usage {
            if let LimitScope::Partition(id) = scope {
                busiest.entry(&id.topic).and_modify(|max| *max = max.max(*used)).or_insert(*used);
            }
        }
        let mut add = |scope, topic: &str, limit: u64, used: Option<&f64>| {
            let labels = labels([("direction", direction), ("scope", scope), ("topic", topic)]);
            limits.extend((limit > 0).then(|| RateLimitSeries {
                labels,
                bytes_per_second: limit as f64,
                used_ratio: used.copied().unwrap_or(0.0) / limit as f64,
            }));
        };
        add("sidecar", "*", rate(control.process_rates()), usage.get(&LimitScope::Sidecar));
        for topic in heartbeat.topics.keys().filter_map(|name| Topic::new(name).ok()) {
            let topic_limits = control.topic_limits(&topic, rate);
            add("topic", topic.as_str(), topic_limits.topic, usage.get(&LimitScope::Topic(topic.clone())));
            add("partition", topic.as_str(), topic_limits.partition, busiest.get(&topic));
        }
    }
    let (limits, _) = split_highest(limits, |series| series.used_ratio);
    let rates = limits.iter().map(|series| (series.labels.clone(), series.bytes_per_second));
    gauges.add("limit_bytes_per_second", "Each rate limit that is set", rates);
    let ratios = limits.into_iter().map(|series| (series.labels, series.used_ratio));
    let help =
        "Fraction of a rate limit used over about 30 s. For the scope partition, it is that of the busiest partition";
    gauges.add("limit_used_ratio", help, ratios);
}

#[cfg(test)]
mod tests {
    use coldlog_core::cluster::{PartitionName, PartitionReport};

    use super::*;

    #[test]
    fn lag_series_are_capped_with_the_same_sum_and_omit_unknown_lag() {
        let report = |bytes: u64| PartitionReport {
            name: PartitionName { topic: format!("t{bytes}"), ..PartitionName::default() },
            lag: (bytes > 0).then_some(v1::Lag { bytes, ..Default::default() }),
            ..PartitionReport::default()
        };
        let mut gauges = Gauges::default();
        add_lag(&mut gauges, &Heartbeat { partitions: Some((0..=1000).map(report).collect()), ..Heartbeat::default() });
        let text = gauges.text();
        let series = text.lines().filter(|line| line.starts_with("lag_bytes{"));
        let values: Vec<f64> = series.map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect();
        assert_eq!((values.len(), values.iter().sum()), (MAX_SERIES + 1, 500_500.0));
        assert!(text.contains("\"t1000\"") && !text.contains("\"t0\""));
    }
}
