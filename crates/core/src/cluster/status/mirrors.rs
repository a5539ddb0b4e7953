//! The status of each mirror.

use std::collections::BTreeMap;

use coldlog_api::v1;

use super::format_age;
use crate::{cluster::MirrorReport, control::ControlState};

/// Adds the mirrors, their pauses and their problems to the cluster's status.
pub fn add_to_status(reports: BTreeMap<String, MirrorReport>, control_state: &ControlState, cluster: &mut v1::Cluster) {
    let now_ms = cluster.at_ms;
    let pauses = &control_state.mirror_pauses;
    let applied_pauses = || reports.iter().map(|(name, report)| (name, &report.pauses));
    cluster.mirror_pauses = pauses.active(now_ms).map(|pause| pause.to_proto(applied_pauses())).collect();
    for (name, mut report) in reports {
        let is_live = report.is_live(now_ms);
        // A report may have been written before the current pause began. Its state `paused` then refers to an earlier
        // pause, which may have ended, so the table is shown as `behind`.
        let has_unapplied_pause =
            |topic: &String| pauses.for_topic(topic, now_ms).is_some_and(|pause| !report.pauses.contains(&pause.id));
        for table in &mut report.status.tables {
            if table.state == "paused" && table.topics.iter().any(has_unapplied_pause) {
                table.state = "behind".into();
            }
        }
        if !is_live {
            let seen = format_age(report.status.seen_ms, now_ms);
            let problem = format!("mirror {name} was last seen {seen}; if it is retired, run `coldlog forget {name}`");
            cluster.problems.push(problem);
        }
        for table in report.status.tables.iter().filter(|table| is_live && table.state == "failing") {
            let cause = table.last_error.as_ref().map_or("", |error| &error.message);
            cluster.problems.push(format!("mirror {name} cannot update {}: {cause}", table.table));
        }
        let state = if is_live { "live" } else { "silent" }.into();
        cluster.mirrors.push(v1::MirrorStatus { name, state, ..report.status });
    }
}
