//! The status of each backup process.

use coldlog_api::v1;

use super::{collector::ClusterSnapshot, format_age};
use crate::cluster::{BackedUpPartition, BackupReport};

impl ClusterSnapshot<'_> {
    fn live_backups(&self) -> impl Iterator<Item = &BackupReport> {
        self.backups.iter().filter(|report| report.is_live(self.now_ms))
    }

    pub(super) fn backed_up_partitions(&self) -> impl Iterator<Item = &BackedUpPartition> {
        self.live_backups().flat_map(|report| &report.partitions)
    }

    /// Returns true if running backup processes follow every topic, so that their reports list all partitions.
    pub(super) fn backs_up_all_topics(&self) -> bool {
        let is_known =
            |report: &BackupReport| report.has_stopped || report.is_live(self.now_ms) && report.problems.is_empty();
        self.live_backups().any(|report| report.patterns.is_empty()) && self.backups.iter().all(is_known)
    }

    pub(super) fn backup_statuses(&self, problems: &mut Vec<String>) -> Vec<v1::BackupStatus> {
        let mut statuses = Vec::new();
        for report in &self.backups {
            let name = &report.name;
            let state = match report.is_live(self.now_ms) {
                true => "live",
                false if report.has_stopped => "stopped",
                false => "silent",
            };
            if state == "live" {
                problems.extend(report.problems.iter().map(|problem| format!("backup {name}: {problem}")));
            } else {
                let seen = format_age(report.at_ms, self.now_ms);
                problems.push(format!(
                    "backup {name} is {state}, last seen {seen}; if it is retired, run `coldlog forget {name}`"
                ));
            }
            statuses.push(v1::BackupStatus {
                name: name.clone(),
                state: state.into(),
                version: report.version.clone(),
                seen_ms: report.at_ms,
                partitions: report.partitions.len() as u32,
                missed_offsets: report.partitions.iter().map(|partition| partition.missed).sum(),
                checkpoint_ms: report.checkpoint_ms,
            });
        }
        statuses
    }
}
