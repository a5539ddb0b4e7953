//! What is left of a flush, by the reports of those who have to do it.

use std::collections::BTreeMap;

use coldlog_api::v1;
use coldlog_common::{
    error::{Result, bail},
    runtime,
};

use super::{
    flush::has_expired,
    heartbeat::{Heartbeat, Heartbeats, Left, PartitionReport, Progress},
    mirrors::{self, Report},
};
use crate::{
    control::{Action, Record, State},
    node::Node,
};

pub async fn job(node: &Node, id: &str) -> Result<v1::Job> {
    let state = node.control.refresh().await?;
    let now_ms = runtime::now_ms();
    let Some(record @ Record { action: Action::Flush { topic, sidecars }, .. }) = state.records.get(id) else {
        bail!(NotFound, "there is no job {id:?}; `coldlog policy history` has the id of each flush");
    };
    let mut job = v1::Job { id: id.into(), state: "expired".into(), mirror: record.mirror, ..Default::default() };
    if has_expired(record, now_ms) {
        return Ok(job);
    }
    if record.mirror {
        return Ok(mirrors::job(job, sidecars, &Report::read_all(&node.archive).await?, now_ms));
    }
    let beats = Heartbeat::read_all(&node.archive).await?;
    let mut blind = 0;
    for name in sidecars {
        let why = match beats.get(name) {
            None => {
                blind += 1;
                "it has been forgotten, and its report with it".into()
            }
            Some(Ok(beat)) if beat.has_namesake => "two sidecars have this name; give each its own --name".into(),
            Some(Err(error)) => error.to_string(),
            Some(Ok(beat)) => match (beat.jobs.get(id), &beat.log_dir_error) {
                (Some(progress), _) => {
                    let note = |left: &Left| obstacle(&state, &beats, beat, left, now_ms).unwrap_or_default();
                    job.left.extend(progress.left.iter().map(|left| unarchived(beat, left, note(left))));
                    job.tail.extend(tail(beat, progress, topic.as_deref()));
                    continue;
                }
                _ if !beat.has_log_dirs => {
                    blind += 1;
                    "it has no --log-dir, so it cannot tell what its broker holds".into()
                }
                _ if !beat.is_live(now_ms) => format!("it is {}", beat.state(now_ms)),
                (_, Some(error)) => error.clone(),
                _ => "it has yet to look at its disk".into(),
            },
        };
        job.unreported.insert(name.clone(), why);
    }
    job.state = match job.unreported.len() {
        unreported if unreported > blind || !job.left.is_empty() => "running",
        0 => "done",
        _ => "blind",
    }
    .into();
    Ok(job)
}

fn unarchived(beat: &Heartbeat, Left { name, from, until, bytes, .. }: &Left, note: String) -> v1::Unarchived {
    let sidecar = beat.name.clone();
    let topic = name.topic.clone();
    let partition = name.number;
    v1::Unarchived { sidecar, topic, partition, start_offset: *from, end_offset: Some(*until), bytes: *bytes, note }
}

fn tail(beat: &Heartbeat, progress: &Progress, topic: Option<&str>) -> Vec<v1::Unarchived> {
    let left: BTreeMap<_, _> = progress.left.iter().map(|left| (&left.name, left)).collect();
    let tail = |found: &PartitionReport| {
        let (from, awaited) = left.get(&found.name).map_or((found.unarchived_from, 0), |left| (left.until, left.bytes));
        let bytes = found.unarchived_bytes.checked_sub(awaited).filter(|bytes| *bytes > 0)?;
        let is_off = beat.topics.get(&found.name.topic).is_some_and(|topic| !topic.is_enabled);
        let note = if is_off { "its policy says enabled = false" } else { "" }.into();
        let end_offset = found.high_watermark.filter(|end| *end > from);
        Some(v1::Unarchived {
            end_offset,
            ..unarchived(beat, &Left { name: found.name.clone(), from, bytes, ..Left::default() }, note)
        })
    };
    beat.partitions
        .iter()
        .flatten()
        .filter(|found| topic.is_none_or(|topic| topic == found.name.topic))
        .filter_map(tail)
        .collect()
}

fn obstacle(state: &State, beats: &Heartbeats, own: &Heartbeat, left: &Left, now_ms: i64) -> Option<String> {
    let topic = &left.name.topic;
    let live = || beats.values().flatten().filter(|beat| beat.is_live(now_ms));
    let replica = |beat: &Heartbeat| {
        let partitions = beat.partitions.as_ref()?;
        partitions.iter().find(|found| found.name == left.name).map(|found| (found.start, found.closed_until))
    };
    if !own.is_live(now_ms) {
        return Some(format!("its sidecar is {}", own.state(now_ms)));
    }
    if state.uploads.of(topic, now_ms).is_some()
        || live().filter_map(|beat| beat.topics.get(topic)).any(|topic| topic.paused_by_quota_since_ms.is_some())
    {
        return Some("the topic is paused".into());
    }
    if let Some((_, why)) = live().flat_map(|beat| &beat.failing).find(|(name, _)| *name == left.name) {
        return Some(why.clone());
    }
    if own.partitions.is_some() && replica(own).is_none_or(|(start, _)| start > left.from) {
        return Some("it has left this disk, and is not archived".into());
    }
    let unrolled = live().find(|beat| replica(beat).is_some_and(|(_, closed_until)| closed_until <= left.from))?;
    Some(format!("it is still in the active segment on {}, which may be the leader", unrolled.name))
}
