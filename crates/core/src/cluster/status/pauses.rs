//! The status of each pause of uploads.

use std::collections::BTreeMap;

use coldlog_api::v1;

use super::collector::ClusterSnapshot;
use crate::control::{ControlState, QUOTA_EXCEEDED};

impl ClusterSnapshot<'_> {
    /// Returns the operators' pauses and then the quotas' pauses, each with the sidecars that have applied it.
    pub(super) fn pauses(&self, control_state: &ControlState) -> Vec<v1::Pause> {
        let applied_pauses = || {
            let running = self.heartbeats.iter().filter(|heartbeat| !heartbeat.has_stopped);
            running.map(|heartbeat| (&heartbeat.name, &heartbeat.pauses))
        };
        let by_operators =
            control_state.upload_pauses.active(self.now_ms).map(|pause| pause.to_proto(applied_pauses()));
        by_operators.chain(self.quota_pauses()).collect()
    }

    /// Returns one pause for each topic that its quota has paused on at least one live sidecar.
    fn quota_pauses(&self) -> Vec<v1::Pause> {
        let mut pauses = BTreeMap::new();
        for heartbeat in self.live_heartbeats() {
            for (name, topic) in &heartbeat.topics {
                let Some(since_ms) = topic.paused_by_quota_since_ms else { continue };
                let pause = pauses.entry(name).or_insert_with(|| v1::Pause {
                    topic: Some(name.clone()),
                    reason: QUOTA_EXCEEDED.into(),
                    by: "its quota".into(),
                    since_ms,
                    ..Default::default()
                });
                pause.since_ms = pause.since_ms.min(since_ms);
                pause.taken_up_by.push(heartbeat.name.clone());
            }
        }
        for (name, pause) in &mut pauses {
            let still_uploading = self.live_heartbeats().filter(|heartbeat| {
                heartbeat.topics.get(*name).is_some_and(|topic| topic.paused_by_quota_since_ms.is_none())
            });
            pause.waiting_for = still_uploading.map(|heartbeat| heartbeat.name.clone()).collect();
        }
        pauses.into_values().collect()
    }
}
