//! A sidecar's gauges. A value that is not known has no series.

use std::collections::BTreeMap;

use coldlog_common::runtime;
use coldlog_core::{
    cluster::{Watch, heartbeat::Heartbeat, status::figures::total_lag},
    control::{QUOTA_EXCEEDED, Scope},
    gauges::{Gauges, labels},
    policy::Rates,
};
use coldlog_format::kafka::Topic;

/// A gauge keeps its highest series.
const MAX_SERIES: usize = 200;

pub fn gauges(watch: &Watch) -> Gauges {
    let beat = watch.heartbeat();
    let mut gauges = Gauges::of_node(&watch.node, &beat.name);
    add_process(&mut gauges, watch, &beat);
    add_lag(&mut gauges, &beat);
    add_pauses(&mut gauges, watch, &beat);
    add_limits(&mut gauges, watch, &beat);
    gauges
}

fn highest<T>(series: impl IntoIterator<Item = T>, value: impl Fn(&T) -> f64) -> (Vec<T>, Vec<T>) {
    let mut series: Vec<T> = series.into_iter().collect();
    series.sort_by(|a, b| value(b).total_cmp(&value(a)));
    let rest = series.split_off(series.len().min(MAX_SERIES));
    (series, rest)
}

fn add_process(gauges: &mut Gauges, watch: &Watch, beat: &Heartbeat) {
    let oldest = watch.node.uploader.activity.running().first().map_or(0.0, |upload| upload.age.as_secs_f64());
    gauges.add_one("oldest_upload_age_seconds", "Of the oldest upload, less its time under a limit; 0 if none", oldest);
    let stores =
        beat.stores.iter().filter_map(|(name, store)| Some((labels([("store", name)]), u8::from(store.is_up?).into())));
    gauges.add("store_up", "Whether its marker could be read", stores);
    let disks = || beat.disks.iter().map(|disk| (labels([("log_dir", &disk.log_dir)]), disk));
    gauges.add("disk_free_bytes", "On the broker's disk", disks().map(|(dir, disk)| (dir, disk.free_bytes as f64)));
    let filling = disks().filter_map(|(dir, disk)| Some((dir, disk.full_in_ms? as f64 / 1000.0)));
    gauges.add("disk_full_in_seconds", "At the rate of the last 10 minutes, while its segments grow", filling);
}

fn add_lag(gauges: &mut Gauges, beat: &Heartbeat) {
    let mut by_topic = BTreeMap::<&str, Vec<_>>::new();
    for found in beat.partitions.iter().flatten() {
        by_topic.entry(&found.name.topic).or_default().push(found.lag);
    }
    let known = by_topic.into_iter().filter_map(|(topic, lags)| Some((topic, total_lag(lags)?)));
    let (mut lags, rest) = highest(known, |(_, lag)| lag.bytes as f64);
    if !rest.is_empty() {
        lags.extend(total_lag(rest.into_iter().map(|(_, lag)| Some(lag))).map(|lag| ("(other)", lag)));
    }
    let lags = || lags.iter().map(|(topic, lag)| (labels([("topic", topic)]), lag));
    let help = "Of closed, committed segments on this broker that are not archived";
    gauges.add("lag_bytes", help, lags().map(|(topic, lag)| (topic, lag.bytes as f64)));
    gauges.add("lag_offsets", help, lags().map(|(topic, lag)| (topic, lag.offsets as f64)));
    gauges.add("lag_seconds", help, lags().map(|(topic, lag)| (topic, lag.age_ms as f64 / 1000.0)));
}

fn add_pauses(gauges: &mut Gauges, watch: &Watch, beat: &Heartbeat) {
    let state = watch.node.control.known();
    let by_operator = state
        .uploads
        .all(runtime::now_ms())
        .map(|pause| (pause.topic.as_deref().unwrap_or("*"), pause.reason.as_str()));
    let by_quota = beat.topics.iter().filter(|(_, topic)| topic.paused_by_quota_since_ms.is_some());
    let pauses = by_operator.chain(by_quota.map(|(name, _)| (name.as_str(), QUOTA_EXCEEDED))).take(MAX_SERIES);
    let pauses = pauses.map(|(topic, reason)| (labels([("topic", topic), ("reason", reason)]), 1.0));
    gauges.add("paused", "1 for each pause in force; the topic * is all", pauses);

    let quotas = beat
        .topics
        .iter()
        .filter_map(|(name, topic)| Some((labels([("topic", name)]), topic.quota? as f64, topic.quota_used)));
    let (quotas, _) = highest(quotas, |(_, quota, used)| used.unwrap_or(0) as f64 / quota);
    gauges.add("quota_bytes", "A topic's quota", quotas.iter().map(|(topic, quota, _)| (topic.clone(), *quota)));
    let used = quotas.into_iter().filter_map(|(topic, _, used)| Some((topic, used? as f64)));
    gauges.add("quota_used_bytes", "What a topic with a quota has stored", used);
}

fn add_limits(gauges: &mut Gauges, watch: &Watch, beat: &Heartbeat) {
    let control = &watch.node.control;
    let mut limits = Vec::new();
    let upload: fn(Rates) -> u64 = |rates| rates.upload;
    let download: fn(Rates) -> u64 = |rates| rates.download;
    for (direction, limiter, rate) in [("upload", &control.uploads, upload), ("download", &control.downloads, download)]
    {
        let usage = limiter.usage();
        let mut busiest = BTreeMap::<&Topic, f64>::new();
        for (scope, used) in &usage {
            if let Scope::Partition(id) = scope {
                busiest.entry(&id.topic).and_modify(|most| *most = most.max(*used)).or_insert(*used);
            }
        }
        let mut add = |scope, topic: &str, limit: u64, used: Option<&f64>| {
            let labels = labels([("direction", direction), ("scope", scope), ("topic", topic)]);
            limits.extend((limit > 0).then(|| (labels, limit as f64, used.copied().unwrap_or(0.0) / limit as f64)));
        };
        add("sidecar", "*", rate(control.rates()), usage.get(&Scope::Sidecar));
        for topic in beat.topics.keys().filter_map(|name| Topic::new(name).ok()) {
            let own = control.limits(&topic, rate);
            add("topic", topic.as_str(), own.topic, usage.get(&Scope::Topic(topic.clone())));
            add("partition", topic.as_str(), own.partition, busiest.get(&topic));
        }
    }
    let (limits, _) = highest(limits, |(_, _, share)| *share);
    let rates = limits.iter().map(|(labels, limit, _)| (labels.clone(), *limit));
    gauges.add("limit_bytes_per_second", "Each limit in force", rates);
    let shares = limits.into_iter().map(|(labels, _, share)| (labels, share));
    gauges.add("limit_used_ratio", "Its use over about 30 s; for the scope partition, by the busiest", shares);
}

#[cfg(test)]
mod tests {
    use coldlog_api::v1;
    use coldlog_core::cluster::heartbeat::{PartitionName, PartitionReport};

    use super::*;

    #[test]
    fn many_topics_make_few_series_with_the_same_sum_and_an_unknown_lag_none() {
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
