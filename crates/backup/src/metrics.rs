//! The metrics of a backup process.

use std::collections::BTreeMap;

use coldlog_common::runtime::now_ms;
use coldlog_core::{
    cluster::BackedUpPartition,
    gauges::{Gauges, labels},
};

use crate::context::Context;

pub fn gauges(context: &Context, started_ms: i64) -> Gauges {
    let mut gauges = Gauges::for_node(&context.node, &context.options.name);
    let state = context.state.lock();
    let mut topics = BTreeMap::<&str, Vec<&BackedUpPartition>>::new();
    for partition in &state.partitions {
        topics.entry(&partition.name.topic).or_default().push(partition);
    }
    let by_topic = |value: fn(&[&BackedUpPartition]) -> Option<u64>| {
        topics.iter().filter_map(move |(topic, partitions)| Some((labels([("topic", topic)]), value(partitions)?)))
    };
    let offsets = by_topic(|all| all.iter().map(|it| Some(it.at_risk?.offsets)).sum());
    let help = "Offsets that are on the brokers and not in the archive yet";
    gauges.add("backup_lag_offsets", help, offsets.map(|(labels, offsets)| (labels, offsets as f64)));
    let ages = by_topic(|all| all.iter().filter_map(|it| it.at_risk?.age_ms).max());
    let help = "Seconds since the archive last had all of the topic's records, or 0 if it has them now";
    gauges.add("backup_lag_seconds", help, ages.map(|(labels, ms)| (labels, ms as f64 / 1000.0)));
    let failing = by_topic(|all| Some(all.iter().filter(|it| it.error.is_some()).count() as u64));
    let help = "Partitions whose backup has been failing for 15 s";
    gauges.add("backup_failing_partitions", help, failing.map(|(labels, count)| (labels, count as f64)));
    let help = "Offsets that Kafka deleted before they were backed up";
    gauges.add_counters("backup_missed_offsets", help, by_topic(|all| Some(all.iter().map(|it| it.missed).sum())));
    gauges.add_counters("backup_bytes", "Bytes of batches that were backed up", [(Vec::new(), state.bundled_bytes)]);
    let help = "Tasks that currently fail, such as following the cluster or folding";
    gauges.add_unlabelled("backup_failing_tasks", help, state.failures.len() as f64);
    let age = state
        .members
        .is_first()
        .then(|| (Vec::new(), (now_ms() - state.checkpoint_ms.unwrap_or(started_ms)) as f64 / 1000.0));
    gauges.add("backup_checkpoint_age_seconds", "Seconds since the newest checkpoint last matched the cluster", age);
    gauges
}
