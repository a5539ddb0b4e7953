//! Builds this sidecar's heartbeat from what is in memory, without contacting a store.

use std::{collections::BTreeSet, time::Duration};

use coldlog_common::runtime;
use coldlog_format::kafka::{ClusterId, Topic};

use super::{
    config_digest::config_digests,
    monitor::{INTERVALS_PER_HEARTBEAT, SidecarMonitor},
};
use crate::{
    cluster::{FailingUpload, Heartbeat, StoreReport, TopicReport},
    index::NamedStore,
    metrics::Stage,
};

/// A sidecar counts as `silent` once its heartbeat is older than two heartbeat periods plus this margin. The margin
/// allows for slow steps and clock skew.
const SILENCE_MARGIN: Duration = Duration::from_secs(60);
/// How long a failed upload stays in the heartbeat. A broker that still leads the partition retries within this time.
const FAILURE_REPORTED_FOR_MS: i64 = 5 * 60_000;

impl SidecarMonitor {
    /// Returns the sidecar's current heartbeat. It does not publish it.
    pub fn heartbeat(&self) -> Heartbeat {
        let node = &self.node;
        let now_ms = runtime::now_ms();
        let config = node.config();
        let setup = node.archive.setup.current();
        let control_state = node.control.cached_state();
        let silent_after = config.control.interval * INTERVALS_PER_HEARTBEAT * 2 + SILENCE_MARGIN;
        let mut activity = node.metrics.activity();
        let rates = node.control.process_rates();
        let mut failing = node.uploader.activity.failing();
        failing.retain(|_, failing| now_ms - failing.last_ms < FAILURE_REPORTED_FOR_MS);

        let broker_topics = self.broker.topics();
        let cluster = broker_topics.cluster.as_deref().and_then(|id| ClusterId::new(id).ok());
        let refusal =
            node.archive.admission.cached_facts().and_then(|facts| facts.check(&setup, cluster.as_ref()).err());

        let observed = self.observed.lock();
        let partitions = observed
            .replicas
            .as_ref()
            .filter(|replicas| replicas.at.elapsed() < silent_after)
            .map(|replicas| replicas.reports.clone());
        let store_report = |store: &NamedStore| {
            let probe = observed.store_probes.get(&store.name);
            let url = store.store.to_string();
            let id = store.known_id().map(|id| id.0);
            StoreReport { url, id, is_up: probe.map(Option::is_none), error: probe.cloned().flatten() }
        };
        let mut heartbeat = Heartbeat {
            name: self.name().into(),
            run_id: self.run_id,
            has_name_conflict: observed.name_conflict_at.is_some_and(|at| at.elapsed() < silent_after),
            at_ms: now_ms,
            silent_after_ms: silent_after.as_millis() as i64,
            has_stopped: false,
            config_digests: config_digests(&config),
            config_error: node.config_error().map(|error| Stage::Control.failure(&error).message),
            cache_error: node.cache.disk_error(),
            stores: setup.stores().map(|store| (store.name.clone(), store_report(store))).collect(),
            key_fingerprints: config.keys.0.iter().map(|(name, key)| (name.clone(), key.fingerprint())).collect(),
            command_count: control_state.commands.len(),
            commands_in_effect: Some(control_state.in_effect.clone()),
            pauses: control_state.upload_pauses.active(now_ms).map(|pause| pause.id.clone()).collect(),
            upload_rate: rates.upload,
            download_rate: rates.download,
            running_uploads: node.uploader.activity.running().len() as u32,
            activity: activity.process,
            topics: Default::default(),
            failing_uploads: failing
                .iter()
                .map(|(id, failure)| FailingUpload(id.into(), Stage::Upload.failure(&failure.last_error).message))
                .collect(),
            has_log_dirs: !self.log_dirs.is_empty(),
            log_dir_error: observed.log_dir_error.clone(),
            disks: if partitions.is_some() { observed.disks.clone() } else { Vec::new() },
            partitions,
            reported_broker_topics: Some(broker_topics),
            membership: self.broker.membership(),
            write_refusal: refusal.map(|error| error.to_string()),
            flushes: observed.flushes.clone().unwrap_or_default(),
            samples: observed.samples.iter().copied().collect(),
        };
        drop(observed);

        let local = heartbeat.partitions.iter().flatten().filter_map(|replica| Topic::new(&replica.name.topic).ok());
        let served = node.index.cached_partitions().into_iter().map(|partition| partition.id.topic.clone());
        for topic in local.chain(served).collect::<BTreeSet<_>>() {
            let policy = node.archive.setup.policy(&topic);
            let usage = self.quotas.usage(&topic);
            let report = TopicReport {
                is_enabled: policy.enabled,
                store: policy.store,
                activity: activity.topics.remove(&topic).unwrap_or_default(),
                quota: policy.quota,
                quota_used: usage.used,
                paused_by_quota_since_ms: usage.paused_since_ms,
            };
            heartbeat.topics.insert(topic.to_string(), report);
        }
        heartbeat
    }
}
