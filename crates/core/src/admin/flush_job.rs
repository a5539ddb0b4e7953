//! Works out how far a flush has got, from the reports of the sidecars or mirrors that take part in it.

use std::collections::{BTreeMap, BTreeSet};

use coldlog_api::v1;
use coldlog_common::{
    error::{Result, bail},
    runtime,
};

use crate::{
    cluster::{
        FailingUpload, FlushProgress, Heartbeat, MirrorReport, PartitionReport, StatusObject, UnflushedRange,
        brokers_without_heartbeat,
    },
    control::{Action, Control, ControlCommand, ControlState},
    index::Archive,
};

/// Returns the status of the flush with this job id.
///
/// Its state is `running`, `done`, `untiered`, `expired` or `blind`. A flush is `blind` if it waits only for brokers that
/// have no heartbeat, and for sidecars that can never report because they were forgotten or have no `--log-dir`.
pub async fn flush_job_status(archive: &Archive, control: &Control, id: &str) -> Result<v1::Job> {
    let state = control.refresh().await?;
    let now_ms = runtime::now_ms();
    let Some(command @ ControlCommand { action: Action::Flush { topic, sidecars }, .. }) = state.commands.get(id)
    else {
        bail!(NotFound, "there is no job {id:?}; `coldlog policy history` shows the id of each flush");
    };
    let mut job = v1::Job { id: id.into(), state: "expired".into(), mirror: command.mirror, ..Default::default() };
    if command.is_past_flush_lifetime(now_ms) {
        return Ok(job);
    }
    if command.mirror {
        return Ok(add_mirror_progress(job, sidecars, &MirrorReport::read_all_or_empty(archive).await?, now_ms));
    }
    let heartbeats = Heartbeat::read_all(archive).await?;
    let live: Vec<&Heartbeat> = heartbeats.values().flatten().filter(|heartbeat| heartbeat.is_live(now_ms)).collect();
    let facts = archive.admission.list_facts().await?;
    for id in brokers_without_heartbeat(heartbeats.values().flatten(), facts.owner()).unwrap_or_default() {
        job.unreported.insert(format!("broker {id}"), "it has replicas, and no sidecar is known to serve it".into());
    }
    let mut unable_to_report = job.unreported.len();
    // A sidecar whose first heartbeat is newer than the flush may serve a broker that had segments before it.
    let of_brokers = heartbeats.values().flatten().filter(|heartbeat| heartbeat.membership.is_some());
    for name in sidecars.iter().chain(of_brokers.map(|heartbeat| &heartbeat.name)).collect::<BTreeSet<_>>() {
        let reason = match heartbeats.get(name) {
            None => {
                unable_to_report += 1;
                "it was removed with `coldlog forget`, which deleted its report".into()
            }
            Some(Ok(heartbeat)) if heartbeat.has_name_conflict => {
                "two sidecars have this name; give each its own --name".into()
            }
            Some(Err(error)) => error.to_string(),
            Some(Ok(heartbeat)) => match (heartbeat.flushes.get(id), &heartbeat.log_dir_error) {
                (Some(progress), _) => {
                    for range in &progress.remaining {
                        let note = explain_delay(&state, &live, heartbeat, range, now_ms).unwrap_or_default();
                        job.left.push(range_to_proto(heartbeat, range, note));
                    }
                    job.tail.extend(uncovered_tail(heartbeat, progress, topic.as_deref()));
                    continue;
                }
                _ if !heartbeat.has_log_dirs => {
                    unable_to_report += 1;
                    "it has no --log-dir, so it cannot tell which segments its broker has".into()
                }
                _ if !heartbeat.is_live(now_ms) => format!("it is {}", heartbeat.state_name(now_ms)),
                (_, Some(error)) => error.clone(),
                _ => "it has not read its log dirs since the flush began".into(),
            },
        };
        job.unreported.insert(name.clone(), reason);
    }
    // A script that names a topic expects its segments in the archive once the job is done.
    let mut reports = heartbeats.values().flatten().filter_map(|heartbeat| heartbeat.flushes.get(id));
    let is_untiered = topic.is_some() && reports.any(|progress| progress.has_skipped_untiered);
    job.state = match job.unreported.len() {
        unreported if unreported > unable_to_report || !job.left.is_empty() => "running",
        0 if is_untiered => "untiered",
        0 => "done",
        _ => "blind",
    }
    .into();
    Ok(job)
}

/// Completes the status of a flush of mirrors. The flush is done once every mirror in `names` has reported it.
fn add_mirror_progress(
    mut job: v1::Job,
    names: &[String],
    reports: &BTreeMap<String, MirrorReport>,
    now_ms: i64,
) -> v1::Job {
    for name in names {
        let reason = match reports.get(name) {
            Some(report) if report.flushed.contains(&job.id) => continue,
            Some(report) if report.is_live(now_ms) => {
                match report.status.tables.iter().find(|table| table.state != "ok") {
                    Some(table) => format!("{} is {}", table.table, table.state),
                    None => "it has not committed yet".into(),
                }
            }
            _ => "it is not running".into(),
        };
        job.unreported.insert(name.clone(), reason);
    }
    job.state = if job.unreported.is_empty() { "done" } else { "running" }.into();
    job
}

fn range_to_proto(heartbeat: &Heartbeat, range: &UnflushedRange, note: String) -> v1::Unarchived {
    v1::Unarchived {
        sidecar: heartbeat.name.clone(),
        topic: range.partition.topic.clone(),
        partition: range.partition.number,
        start_offset: range.start.0,
        end_offset: Some(range.end.0),
        bytes: range.bytes,
        note,
    }
}

/// Returns the unarchived data on a sidecar's broker that the flush does not wait for: active, newer and held-back
/// segments, and topics that are not archived.
fn uncovered_tail(heartbeat: &Heartbeat, progress: &FlushProgress, topic: Option<&str>) -> Vec<v1::Unarchived> {
    let remaining: BTreeMap<_, _> = progress.remaining.iter().map(|range| (&range.partition, range)).collect();
    let tail = |replica: &PartitionReport| {
        let covered = remaining.get(&replica.name);
        let start_offset = covered.map_or(replica.unarchived_from, |range| range.end);
        let covered_bytes = covered.map_or(0, |range| range.bytes);
        let is_disabled = heartbeat.topics.get(&replica.name.topic).is_some_and(|topic| !topic.is_enabled);
        let note = match () {
            () if is_disabled => "its policy has enabled = false",
            () if replica.is_untiered == Some(true) => "Kafka does not tier it",
            () if replica.is_held_back => "Kafka holds it back; to upload it now, set remote.copy.lag.ms=0",
            () => "",
        };
        Some(v1::Unarchived {
            sidecar: heartbeat.name.clone(),
            topic: replica.name.topic.clone(),
            partition: replica.name.number,
            start_offset: start_offset.0,
            end_offset: replica.high_watermark.filter(|end| *end > start_offset).map(|end| end.0),
            bytes: replica.unarchived_bytes.checked_sub(covered_bytes).filter(|bytes| *bytes > 0)?,
            note: note.into(),
        })
    };
    let replicas = heartbeat.partitions.iter().flatten();
    replicas.filter(|replica| topic.is_none_or(|topic| topic == replica.name.topic)).filter_map(tail).collect()
}

/// Returns the reason why a range that `reporter` is waiting for has not been archived, if the heartbeats show one.
fn explain_delay(
    state: &ControlState,
    live: &[&Heartbeat],
    reporter: &Heartbeat,
    range: &UnflushedRange,
    now_ms: i64,
) -> Option<String> {
    let topic = &range.partition.topic;
    let has_replica = |heartbeat: &Heartbeat, condition: &dyn Fn(&PartitionReport) -> bool| {
        heartbeat.partitions.iter().flatten().find(|replica| replica.name == range.partition).is_some_and(condition)
    };
    if !reporter.is_live(now_ms) {
        return Some(format!("its sidecar is {}", reporter.state_name(now_ms)));
    }
    let mut topic_reports = live.iter().filter_map(|heartbeat| heartbeat.topics.get(topic));
    if state.upload_pauses.for_topic(topic, now_ms).is_some()
        || topic_reports.any(|topic| topic.paused_by_quota_since_ms.is_some())
    {
        return Some("the topic is paused".into());
    }
    let mut failing = live.iter().flat_map(|heartbeat| &heartbeat.failing_uploads);
    if let Some(FailingUpload(_, error)) = failing.find(|FailingUpload(partition, _)| *partition == range.partition) {
        return Some(error.clone());
    }
    if reporter.partitions.is_some() && !has_replica(reporter, &|replica| replica.start_offset <= range.start) {
        return Some("the data has left this disk, and is not archived".into());
    }
    let not_rolled =
        live.iter().find(|heartbeat| has_replica(heartbeat, &|replica| replica.active_segment_start <= range.start))?;
    Some(format!("the data is still in the active segment on {}, which may be the leader", not_rolled.name))
}
