//! Figures as the commands and the status page show them. What is not known says so, and is never 0.

use bytesize::ByteSize;
use coldlog_api::v1;

pub const UNKNOWN: &str = "unknown";
pub const FIGURES: [&str; 6] = ["Archived", "Lag", "Lag offsets", "Lag time", "Last upload", "Cache hits"];

pub fn known<T>(value: Option<T>, show: impl FnOnce(T) -> String) -> String {
    value.map_or(UNKNOWN.into(), show)
}

pub fn bytes(bytes: u64) -> String {
    ByteSize(bytes).to_string()
}

pub fn limit(rate: u64) -> String {
    if rate == 0 { "none".into() } else { format!("{}/s", ByteSize(rate)) }
}

pub fn span(ms: u64) -> String {
    match ms / 1000 {
        seconds @ ..120 => format!("{seconds} s"),
        seconds @ ..7200 => format!("{} min", seconds / 60),
        seconds @ ..172_800 => format!("{} h", seconds / 3600),
        seconds => format!("{} days", seconds / 86_400),
    }
}

pub fn ago(at_ms: i64, now_ms: i64) -> String {
    format!("{} ago", span(now_ms.saturating_sub(at_ms).max(0) as u64))
}

pub fn time(ms: i64) -> String {
    jiff::Timestamp::from_millisecond(ms).ok().filter(|_| ms >= 0).map_or("-".into(), |time| format!("{time:.0}"))
}

/// In the order of `FIGURES`.
pub fn figures(figures: Option<&v1::Figures>, now_ms: i64) -> [String; 6] {
    let v1::Figures { archived_bytes, lag, last_upload_ms, cache_hit_rate, .. } = figures.cloned().unwrap_or_default();
    [
        known(archived_bytes, bytes),
        known(lag, |lag| bytes(lag.bytes)),
        known(lag, |lag| lag.offsets.to_string()),
        known(lag, |lag| span(lag.age_ms)),
        match last_upload_ms {
            None if archived_bytes == Some(0) => "none".into(),
            at_ms => known(at_ms, |at_ms| ago(at_ms, now_ms)),
        },
        known(cache_hit_rate, |rate| format!("{:.0}%", 100.0 * rate)),
    ]
}

pub fn last_error(figures: Option<&v1::Figures>, now_ms: i64) -> Option<String> {
    let v1::Failure { at_ms, stage, message } = figures?.last_error.as_ref()?;
    Some(format!("{}, in {stage}: {message}", ago(*at_ms, now_ms)))
}

/// The free space of the disk that fills first, and when.
pub fn disk(disks: &[v1::Disk]) -> [String; 2] {
    let first = disks.iter().min_by_key(|disk| (disk.full_in_ms.unwrap_or(u64::MAX), disk.free_bytes));
    let full_in = match first {
        Some(v1::Disk { full_in_ms: Some(ms), .. }) => span(*ms),
        Some(v1::Disk { growth_bytes_per_second: Some(_), .. }) => "not filling".into(),
        _ => UNKNOWN.into(),
    };
    [known(first, |disk| bytes(disk.free_bytes)), full_in]
}

pub fn sidecar_state(sidecar: &v1::SidecarStatus) -> String {
    let is_behind = sidecar.state == "live" && !sidecar.up_to_date;
    format!("{}{}", sidecar.state, if is_behind { ", taking up a change" } else { "" })
}

pub fn store_state(store: &v1::StoreStatus) -> String {
    known(store.up, |is_up| if is_up { "up" } else { "down" }.into())
}

/// Mirror, table, state, lag in offsets and in time, and last commit.
pub fn mirrored_tables(cluster: &v1::Cluster) -> impl Iterator<Item = [String; 6]> {
    cluster.mirrors.iter().flat_map(move |mirror| {
        mirror.tables.iter().map(move |table| {
            let is_live = mirror.state == "live";
            let heard =
                table.source_silence_ms.filter(|_| is_live).map(|ms| format!(", source heard {} ago", span(ms)));
            [
                mirror.name.clone(),
                table.table.clone(),
                if is_live { &table.state } else { &mirror.state }.clone(),
                known(table.lag_offsets.filter(|_| is_live), |lag| lag.to_string()),
                known(table.lag_ms.filter(|_| is_live), span),
                table.last_commit_ms.map_or("none".into(), |at_ms| ago(at_ms, cluster.at_ms))
                    + &heard.unwrap_or_default(),
            ]
        })
    })
}

pub fn pauses(cluster: &v1::Cluster) -> impl Iterator<Item = String> {
    let of_mirrors = cluster.mirror_pauses.iter().map(|paused| format!("Mirrors: {}", pause(paused)));
    cluster.pauses.iter().map(pause).chain(of_mirrors)
}

fn pause(pause: &v1::Pause) -> String {
    let v1::Pause { topic, except, reason, comment, by, since_ms, until_ms, taken_up_by, waiting_for } = pause;
    let list = |label: &str, names: &[String]| {
        if names.is_empty() { String::new() } else { format!("{label}{}", names.join(", ")) }
    };
    format!(
        "{}{} is paused ({reason}) by {by} since {}{}{}{}{}",
        topic.as_deref().unwrap_or("Every topic"),
        list(" but ", except),
        time(*since_ms),
        until_ms.map(|until| format!(", until {}", time(until))).unwrap_or_default(),
        if comment.is_empty() { String::new() } else { format!(": \"{comment}\"") },
        list(". Taken up by ", taken_up_by),
        list(". Not yet by ", waiting_for),
    )
}
