//! The status of each store.

use std::collections::{BTreeMap, BTreeSet};

use coldlog_api::v1;

use super::{
    collector::ClusterSnapshot,
    figures::{combine_figures, total_lag},
};
use crate::cluster::StoreReport;

impl ClusterSnapshot<'_> {
    pub(super) fn stores(&self, topics: &[v1::TopicStatus], problems: &mut Vec<String>) -> Vec<v1::StoreStatus> {
        let replicas = self.live_heartbeats().flat_map(|heartbeat| heartbeat.partitions.iter().flatten());
        let topics_on_brokers: BTreeSet<&String> = replicas.map(|replica| &replica.name.topic).collect();
        let to_status = |(name, store): (String, StoreReport)| {
            let topic_reports = || {
                let all = self.live_heartbeats().flat_map(|heartbeat| &heartbeat.topics);
                all.filter(|(_, topic)| topic.is_enabled && topic.store == name)
            };
            let uploading_here: BTreeSet<&String> =
                topic_reports().map(|(topic, _)| topic).filter(|topic| topics_on_brokers.contains(topic)).collect();
            let topics = topics.iter().filter(|topic| uploading_here.contains(&topic.topic));
            let lag = total_lag(topics.map(|topic| topic.figures.as_ref()?.lag)).filter(|_| self.knows_all_log_dirs());
            let archived = store.id.and_then(|id| self.archived.total(|store_id| store_id == id));
            let mut figures = combine_figures(archived, lag, topic_reports().map(|(_, topic)| &topic.activity));
            figures.last_error = store.error.or(figures.last_error);
            v1::StoreStatus { name, url: store.url, up: store.is_up, figures: Some(figures) }
        };
        self.merge_store_reports(problems).into_iter().map(to_status).collect()
    }

    /// Merges this process's stores with those of the live sidecars. A store is down if it is down for any sidecar.
    fn merge_store_reports(&self, problems: &mut Vec<String>) -> BTreeMap<String, StoreReport> {
        let mut stores = BTreeMap::new();
        for store in self.archive.setup.current().stores() {
            let url = store.store.to_string();
            let id = store.known_id().map(|id| id.0);
            stores.insert(store.name.clone(), StoreReport { url, id, ..StoreReport::default() });
        }
        for heartbeat in self.live_heartbeats() {
            for (name, report) in &heartbeat.stores {
                if let Some(error) = &report.error {
                    problems.push(format!("sidecar {} cannot use store `{name}`: {}", heartbeat.name, error.message));
                }
                let merged = stores.entry(name.clone()).or_insert_with(|| report.clone());
                merged.id = merged.id.or(report.id);
                merged.is_up = merged.is_up.into_iter().chain(report.is_up).min();
                merged.error = merged.error.take().or(report.error.clone());
            }
        }
        stores
    }
}
