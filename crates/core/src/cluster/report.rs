//! Puts this sidecar's heartbeat together, from memory alone.

use std::{collections::BTreeSet, fmt::Debug, time::Duration};

use coldlog_common::runtime;
use coldlog_format::kafka::{ClusterId, Topic};
use twox_hash::XxHash3_128;

use super::{
    INTERVALS_A_BEAT, Watch,
    heartbeat::{Heartbeat, StoreReport, TopicReport},
};
use crate::{config::Config, index::Site, metrics::Stage};

/// Beyond two beats: the steps of a slow one, and the difference between two clocks.
const SILENCE_ALLOWED: Duration = Duration::from_secs(60);
/// A broker tries a failed upload again sooner than this, unless another now leads the partition.
const FAILING_FOR_MS: i64 = 5 * 60_000;

impl Watch {
    pub fn heartbeat(&self) -> Heartbeat {
        let node = &self.node;
        let now_ms = runtime::now_ms();
        let config = node.config();
        let setup = node.archive.setup();
        let changes = node.control.known();
        let silent_after = config.control.interval * INTERVALS_A_BEAT * 2 + SILENCE_ALLOWED;
        let (tally, mut tallies) = node.metrics.tallies();
        let rates = node.control.rates();
        let mut failing = node.uploader.activity.failing();
        failing.retain(|_, failing| now_ms - failing.last_ms < FAILING_FOR_MS);

        let held = self.broker.held_topics();
        let cluster = held.cluster.as_deref().and_then(|id| ClusterId::new(id).ok());
        let refusal = node.archive.known_facts().and_then(|facts| facts.check(&setup, cluster.as_ref()).err());

        let seen = self.seen.lock();
        let partitions =
            seen.surveyed.as_ref().filter(|(at, _)| at.elapsed() < silent_after).map(|(_, found)| found.clone());
        let store = |site: &Site| {
            let probe = seen.stores.get(&site.name);
            let url = site.store.to_string();
            let id = site.known_id().map(|id| id.0);
            StoreReport { url, id, is_up: probe.map(Option::is_none), error: probe.cloned().flatten() }
        };
        let mut heartbeat = Heartbeat {
            name: self.name().into(),
            process: self.process,
            has_namesake: seen.namesake.is_some_and(|at| at.elapsed() < silent_after),
            at_ms: now_ms,
            silent_after_ms: silent_after.as_millis() as i64,
            has_stopped: false,
            setup: digests(&config).map(|(part, digest)| (part.into(), digest)).into(),
            config_error: node.config_error.lock().as_ref().map(|error| Stage::Control.failure(error).message),
            stores: setup.sites().map(|site| (site.name.clone(), store(site))).collect(),
            keys: config.keys.0.iter().map(|(name, key)| (name.clone(), key.fingerprint())).collect(),
            changes: changes.records.len(),
            changes_in_effect: Some(changes.in_effect.clone()),
            pauses: changes.uploads.all(now_ms).map(|pause| pause.id.clone()).collect(),
            upload_rate: rates.upload,
            download_rate: rates.download,
            running_uploads: node.uploader.activity.running().len() as u32,
            tally,
            topics: Default::default(),
            failing: failing
                .iter()
                .map(|(id, why)| (id.into(), Stage::Upload.failure(&why.last_error).message))
                .collect(),
            has_log_dirs: !self.log_dirs.is_empty(),
            log_dir_error: seen.log_dir_error.clone(),
            disks: if partitions.is_some() { seen.disks.clone() } else { Vec::new() },
            partitions,
            held: Some(held),
            write_refusal: refusal.map(|error| error.to_string()),
            jobs: seen.jobs.clone().unwrap_or_default(),
            samples: seen.samples.iter().copied().collect(),
        };
        drop(seen);

        let local = heartbeat.partitions.iter().flatten().filter_map(|found| Topic::new(&found.name.topic).ok());
        let served = node.index.known_partitions().into_iter().map(|partition| partition.id.topic.clone());
        for topic in local.chain(served).collect::<BTreeSet<_>>() {
            let policy = node.archive.policy(&topic);
            let standing = self.quotas.standing(&topic);
            let report = TopicReport {
                is_enabled: policy.enabled,
                store: policy.store,
                tally: tallies.remove(&topic).unwrap_or_default(),
                quota: policy.quota,
                quota_used: standing.used,
                paused_by_quota_since_ms: standing.paused_since_ms,
            };
            heartbeat.topics.insert(topic.to_string(), report);
        }
        heartbeat
    }
}

/// Of what the file means, so that comments, line numbers, paths and credentials may differ.
fn digests(config: &Config) -> [(&'static str, String); 5] {
    let digest = |part: &dyn Debug| format!("{:016x}", XxHash3_128::oneshot(format!("{part:?}").as_bytes()) as u64);
    let keys: Vec<_> = config.keys.0.iter().map(|(name, key)| (name, key.fingerprint())).collect();
    let rules: Vec<_> = config.policies.rules.iter().map(|rule| (rule.pattern.as_str(), &rule.policy)).collect();
    [
        ("version", env!("CARGO_PKG_VERSION").into()),
        ("stores", digest(&config.other_stores.keys())),
        ("keys", digest(&keys)),
        ("topics", digest(&rules)),
        ("settings", digest(&(&config.cache, &config.upload, config.control, config.upkeep_interval))),
    ]
}
