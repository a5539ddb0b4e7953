//! The status of each partition.

use std::cmp::Reverse;

use coldlog_api::v1;

use super::{archive_summary::PartitionSummary, collector::ClusterSnapshot, figures::NOTHING_AT_RISK};
use crate::cluster::{BackedUpPartition, PartitionName, PartitionReport};

/// A topic has the first of these states that any of its partitions has.
pub const STATES_WORST_FIRST: [&str; 10] =
    ["gap", "failing", "unknown", "behind", "ok", "backed-up", "untiered", "off", "archive-only", "deleted"];

/// The sidecars' reports on one partition.
#[derive(Default)]
pub struct ReportedPartition<'a> {
    /// The reports of the live sidecars.
    pub replicas: Vec<&'a PartitionReport>,
    /// True if any heartbeat has the partition, even an old one, or has another partition of its topic.
    pub is_on_a_broker: bool,
    pub upload_error: Option<&'a String>,
    /// The report of the running backup process that follows the partition.
    pub backup: Option<&'a BackedUpPartition>,
}

/// Returns true if the new records of a topic or partition in this state are meant to reach the archive.
pub fn is_archived(state: &str) -> bool {
    !["untiered", "off", "archive-only", "deleted"].contains(&state)
}

impl ClusterSnapshot<'_> {
    pub(super) fn partition(
        &self,
        name: &PartitionName,
        reported: &ReportedPartition,
        is_enabled: bool,
    ) -> v1::PartitionStatus {
        let replicas = &reported.replicas;
        let summary = self.archived.partition(name);
        let current = || replicas.iter().filter(|replica| agrees_with_listing(replica, summary));
        let lag = current().filter_map(|replica| replica.lag).max_by_key(|lag| lag.offsets);
        // Among replicas with the same offsets, the leader counts the fewest bytes, since its segments end where the
        // archived ones do.
        let at_risk = current()
            .filter_map(|replica| at_risk_on(replica, is_enabled))
            .max_by_key(|at_risk| (at_risk.offsets, Reverse(at_risk.bytes)));
        let start = replicas.iter().map(|replica| replica.start_offset).min();
        let end = replicas.iter().map(|replica| committed_end(replica)).max();
        let local = start.zip(end).map(|(start, end)| v1::OffsetRange { start: start.0, end });
        // One replica that says otherwise wins, because a broker that is down has outdated settings.
        let is_untiered = replicas.iter().filter_map(|replica| replica.is_untiered).min() == Some(true)
            && reported.upload_error.is_none();
        let backup = reported.backup.filter(|_| is_enabled);
        let backed_up = backup.filter(|backup| backup.error.is_none()).and_then(|backup| backup.at_risk);
        let archived = summary.and_then(|summary| summary.offsets);
        let is_only_backed_up = backup.is_some() && (is_untiered || replicas.is_empty());
        let mut gaps = summary.map(|summary| summary.gaps.clone()).unwrap_or_default();
        // If the brokers' logs start after the archive ends, the offsets in between were deleted without being
        // archived.
        if let Some((archived, local)) =
            archived.zip(local).filter(|(archived, local)| is_enabled && !is_untiered && archived.end < local.start)
        {
            gaps.push(v1::OffsetRange { start: archived.end, end: local.start });
        }
        let is_deleted = replicas.is_empty() && summary.is_some_and(|summary| summary.is_deleted);
        let is_on_no_broker = !reported.is_on_a_broker && self.knows_all_log_dirs();
        let state = match lag {
            _ if is_deleted => "deleted",
            _ if !gaps.is_empty() => "gap",
            _ if !is_enabled => "off",
            _ if backup.is_some_and(|backup| backup.error.is_some()) => "failing",
            _ if is_only_backed_up && backed_up.is_some() => "backed-up",
            _ if is_only_backed_up => "unknown",
            _ if is_untiered => "untiered",
            _ if reported.upload_error.is_some() => "failing",
            _ if is_on_no_broker && summary.is_some() => "archive-only",
            Some(lag) if summary.is_some() && lag.offsets > 0 => "behind",
            Some(_) if summary.is_some() => "ok",
            _ => "unknown",
        };
        let has_no_replica = is_deleted || is_on_no_broker;
        v1::PartitionStatus {
            partition: name.number,
            topic_id: name.topic_id.clone(),
            state: state.into(),
            archived,
            gaps,
            local: local.or(has_no_replica.then(v1::OffsetRange::default)),
            lag: if has_no_replica || !is_enabled || is_untiered || is_only_backed_up {
                Some(v1::Lag::default())
            } else {
                lag
            },
            at_risk: if has_no_replica { Some(NOTHING_AT_RISK) } else { backed_up.or(at_risk) },
        }
    }
}

/// A sidecar measures against its own last listing of the index, and `summary` comes from a newer listing. The sidecar's
/// figures are ignored if `summary` lacks offsets that the sidecar counted as archived.
fn agrees_with_listing(replica: &PartitionReport, summary: Option<&PartitionSummary>) -> bool {
    replica.unarchived_from <= replica.start_offset
        || summary.is_none_or(|summary| summary.offsets.is_some_and(|all| all.end >= replica.unarchived_from.0))
}

fn committed_end(replica: &PartitionReport) -> i64 {
    replica.high_watermark.unwrap_or(replica.active_segment_start).max(replica.start_offset).0
}

/// Returns a replica's unarchived records. Release 0.1.0 reports only where they begin, and their size.
fn at_risk_on(replica: &PartitionReport, is_enabled: bool) -> Option<v1::AtRisk> {
    let offsets = committed_end(replica).saturating_sub(replica.unarchived_from.0).max(0) as u64;
    let bytes = replica.unarchived_bytes;
    let estimate = v1::AtRisk { offsets, bytes, age_ms: (bytes == 0).then_some(0) };
    replica.at_risk.or((replica.lag.is_some() || !is_enabled).then_some(estimate))
}
