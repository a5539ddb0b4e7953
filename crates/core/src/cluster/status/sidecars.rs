//! The status of each sidecar.

use coldlog_api::v1;

use super::{
    archive_summary::stored_total,
    collector::ClusterSnapshot,
    figures::{combine_figures, total_lag},
    format_age,
};
use crate::cluster::Heartbeat;

impl ClusterSnapshot<'_> {
    pub(super) fn sidecars(&self, problems: &mut Vec<String>) -> Vec<v1::SidecarStatus> {
        self.heartbeats.iter().map(|heartbeat| self.sidecar(heartbeat, problems)).collect()
    }

    fn sidecar(&self, heartbeat: &Heartbeat, problems: &mut Vec<String>) -> v1::SidecarStatus {
        let name = &heartbeat.name;
        let state = heartbeat.state_name(self.now_ms);
        let is_live = heartbeat.is_live(self.now_ms);
        let differs_in = if is_live { self.config_differences(heartbeat) } else { Vec::new() };
        let mut add_problem = |text: String| problems.push(format!("sidecar {name} {text}"));
        if is_live {
            self.live_sidecar_problems(heartbeat).into_iter().for_each(&mut add_problem);
        } else {
            let seen = format_age(heartbeat.at_ms, self.now_ms);
            add_problem(format!("is {state}, last seen {seen}; if it is retired, run `coldlog forget {name}`"));
        }
        if !differs_in.is_empty() {
            add_problem(format!("differs from the others in its {}", differs_in.join(", ")));
        }
        let replicas = heartbeat.partitions.as_ref().filter(|_| is_live && heartbeat.log_dir_error.is_none());
        let archived = replicas.and_then(|replicas| {
            stored_total(replicas.iter().map(|replica| self.archived.partition(&replica.name)), |_| true)
        });
        let is_enabled = |topic| heartbeat.topics.get(topic).is_none_or(|topic| topic.is_enabled);
        let lag = replicas.and_then(|replicas| {
            total_lag(
                replicas
                    .iter()
                    .filter(|replica| is_enabled(&replica.name.topic) && replica.is_untiered != Some(true))
                    .map(|replica| replica.lag),
            )
        });
        let figures = combine_figures(archived, lag, [&heartbeat.activity].into_iter());
        v1::SidecarStatus {
            name: name.clone(),
            state: state.into(),
            version: heartbeat.config_digests.get("version").cloned().unwrap_or_default(),
            seen_ms: heartbeat.at_ms,
            up_to_date: self.control_state.as_ref().is_none_or(|state| heartbeat.has_applied(state)),
            differs_in,
            figures: Some(v1::Figures { last_upload_ms: heartbeat.activity.last_upload_ms, ..figures }),
            running_uploads: is_live.then_some(heartbeat.running_uploads),
            upload_rate: heartbeat.upload_rate,
            download_rate: heartbeat.download_rate,
            disks: if is_live { heartbeat.disks.clone() } else { Vec::new() },
        }
    }

    /// Returns a running sidecar's problems. Each text continues a sentence that starts with the sidecar's name.
    fn live_sidecar_problems(&self, heartbeat: &Heartbeat) -> Vec<String> {
        let mut problems = Vec::new();
        problems.extend(heartbeat.config_error.iter().map(|error| format!("rejected its configuration: {error}")));
        problems.extend(heartbeat.write_refusal.iter().map(|error| format!("cannot upload or delete: {error}")));
        problems.extend(heartbeat.log_dir_error.iter().map(|error| format!("cannot read a log dir: {error}")));
        if let Some(error) = &heartbeat.cache_error {
            problems.push(format!(
                "cannot write to its disk cache, so it downloads blocks again: {error}; free space in its data dir, or \
                 set cache.disk = 0"
            ));
        }
        if heartbeat.has_name_conflict {
            problems.push(
                "is the name of two sidecars, which overwrite each other's heartbeats; give each its own --name".into(),
            );
        }
        for setting in self.control_state.iter().flat_map(|state| state.topic_overrides.iter()) {
            if setting.store().is_some_and(|name| !heartbeat.stores.contains_key(name))
                || setting.key_name().is_some_and(|name| !heartbeat.key_fingerprints.contains_key(name))
            {
                let pattern = setting.pattern.as_str();
                problems.push(format!("lacks `{}`, the {} that is set for {pattern:?}", setting.value, setting.key));
            }
        }
        problems
    }

    /// Returns the parts of the configuration in which a sidecar differs from the majority of the live sidecars. If no
    /// digest of a part has a majority, every sidecar differs in that part. The result includes `history` if the
    /// sidecar still acts on a control command that was deleted from the store.
    fn config_differences(&self, heartbeat: &Heartbeat) -> Vec<String> {
        // Only sidecars of the same version are compared, because another release may compute different digests from
        // the same file.
        let is_comparable = |other: &Heartbeat, part: &str| {
            part == "version" || other.config_digests.get("version") == heartbeat.config_digests.get("version")
        };
        let is_in_minority = |(part, digest): &(&String, &String)| {
            let peers = self.live_heartbeats().filter(|other| is_comparable(other, part));
            let agreeing = peers.clone().filter(|other| other.config_digests.get(*part) == Some(digest));
            2 * agreeing.count() <= peers.count()
        };
        let mut parts: Vec<String> =
            heartbeat.config_digests.iter().filter(is_in_minority).map(|(part, _)| part.clone()).collect();
        if self.control_state.as_ref().is_some_and(|state| heartbeat.applies_deleted_command(state)) {
            parts.push("history".into());
        }
        parts
    }
}
