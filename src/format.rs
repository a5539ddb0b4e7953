//! Formats values for people, in the same way for the commands and the status page.
//!
//! A value that is not known is shown as `unknown`, and never as 0.

use bytesize::ByteSize;
use coldlog_api::v1;
pub use coldlog_core::cluster::status::{format_age as age, format_duration as duration};

/// The text for a value that is not known.
pub const UNKNOWN: &str = "unknown";
/// The headings of the cells that [`figures`] returns.
pub const FIGURE_HEADINGS: [&str; 6] = ["Stored", "Lag", "Lag offsets", "Lag time", "Last upload", "Cache hits"];
/// The headings of the cells that [`at_risk`] returns.
pub const AT_RISK_HEADINGS: [&str; 3] = ["At risk", "Records at risk", "Oldest"];

/// Formats a value with `show`, or returns `unknown`.
pub fn or_unknown<T>(value: Option<T>, show: impl FnOnce(T) -> String) -> String {
    value.map_or(UNKNOWN.into(), show)
}

/// Formats a size, such as `1.5 GiB`.
pub fn bytes(bytes: u64) -> String {
    ByteSize(bytes).to_string()
}

/// Formats a rate limit in bytes per second. Zero is `none`.
pub fn rate_limit(rate: u64) -> String {
    if rate == 0 { "none".into() } else { format!("{}/s", ByteSize(rate)) }
}

/// Formats milliseconds since the Unix epoch as a UTC time. A negative or invalid time is `-`.
pub fn time(ms: i64) -> String {
    jiff::Timestamp::from_millisecond(ms).ok().filter(|_| ms >= 0).map_or("-".into(), |time| format!("{time:.0}"))
}

/// Formats the figures of a sidecar, store or topic, in the order of [`FIGURE_HEADINGS`].
pub fn figures(figures: Option<&v1::Figures>, now_ms: i64) -> [String; 6] {
    let v1::Figures { archived_bytes, lag, last_upload_ms, cache_hit_rate, .. } = figures.cloned().unwrap_or_default();
    [
        or_unknown(archived_bytes, bytes),
        or_unknown(lag, |lag| bytes(lag.bytes)),
        or_unknown(lag, |lag| lag.offsets.to_string()),
        or_unknown(lag, |lag| duration(lag.age_ms)),
        match last_upload_ms {
            None if archived_bytes == Some(0) => "none".into(),
            at_ms => or_unknown(at_ms, |at_ms| age(at_ms, now_ms)),
        },
        cache_hit_rate.map_or("no reads".into(), |rate| format!("{:.0}%", 100.0 * rate)),
    ]
}

/// Formats the records that exist only on the brokers, in the order of [`AT_RISK_HEADINGS`].
pub fn at_risk(at_risk: Option<v1::AtRisk>) -> [String; 3] {
    [
        or_unknown(at_risk, |at_risk| bytes(at_risk.bytes)),
        or_unknown(at_risk, |at_risk| at_risk.offsets.to_string()),
        match at_risk {
            Some(v1::AtRisk { bytes: 0, .. }) => "none".into(),
            _ => or_unknown(at_risk.and_then(|at_risk| at_risk.age_ms), duration),
        },
    ]
}

/// Says what would be lost with the brokers' disks.
pub fn cluster_at_risk(cluster: &v1::Cluster) -> String {
    let describe = |at_risk: v1::AtRisk| {
        let oldest =
            at_risk.age_ms.filter(|_| at_risk.bytes > 0).map(|ms| format!(", the oldest written {} ago", duration(ms)));
        format!("{} in {} records{}", bytes(at_risk.bytes), at_risk.offsets, oldest.unwrap_or_default())
    };
    let has_gap = cluster.topics.iter().any(|topic| topic.state == "gap");
    let gaps = if has_gap { " The archive also has gaps, whose records may be lost already." } else { "" };
    let Some(all) = cluster.at_risk else { return format!("What would be lost with the brokers is unknown.{gaps}") };
    // Only the plugin lists the cluster's brokers, so a reader who has no plugin must be able to notice a missing one.
    let brokers = match cluster.sidecars.len() {
        0 => "If the brokers were lost now".into(),
        1 => "If the one reporting broker were lost now".into(),
        count => format!("If the {count} reporting brokers were lost now"),
    };
    if all.bytes == 0 {
        return format!("{brokers}, you would lose no records.{gaps}");
    }
    let archived = cluster.at_risk_in_archived_topics.filter(|archived| *archived != all);
    let part = archived.map(|archived| match archived.bytes {
        0 => " All of that is in topics that are not archived.".into(),
        _ => format!(" Of that, the archived topics have {}.", describe(archived)),
    });
    format!("{brokers}, you would lose {}.{}{gaps}", describe(all), part.unwrap_or_default())
}

/// Formats each backup process as its name, state, partitions, missed offsets and last checkpoint.
pub fn backups(cluster: &v1::Cluster) -> impl Iterator<Item = [String; 5]> {
    cluster.backups.iter().map(|backup| {
        let checkpoint = backup.checkpoint_ms.map_or("-".into(), |at_ms| age(at_ms, cluster.at_ms));
        [
            backup.name.clone(),
            backup.state.clone(),
            backup.partitions.to_string(),
            backup.missed_offsets.to_string(),
            checkpoint,
        ]
    })
}

/// Formats a cost in dollars.
pub fn money(cost: Option<f64>) -> String {
    or_unknown(cost, |cost| format!("${cost:.2}"))
}

/// Formats the age, stage and message of the latest error, if there is one.
pub fn last_error(figures: Option<&v1::Figures>, now_ms: i64) -> Option<String> {
    let v1::Failure { at_ms, stage, message } = figures?.last_error.as_ref()?;
    Some(format!("{}, in {stage}: {message}", age(*at_ms, now_ms)))
}

/// The table cells that describe a sidecar's disk.
pub struct DiskCells {
    pub free: String,
    pub full_in: String,
}

/// Describes the disk that will be full first or, if none is filling, the disk with the least free space.
pub fn fullest_disk(disks: &[v1::Disk]) -> DiskCells {
    let first = disks.iter().min_by_key(|disk| (disk.full_in_ms.unwrap_or(u64::MAX), disk.free_bytes));
    let full_in = match first {
        Some(v1::Disk { full_in_ms: Some(ms), .. }) => duration(*ms),
        Some(v1::Disk { growth_bytes_per_second: Some(_), .. }) => "not filling".into(),
        _ => UNKNOWN.into(),
    };
    DiskCells { free: or_unknown(first, |disk| bytes(disk.free_bytes)), full_in }
}

/// Formats a sidecar's state, and adds whether it has control commands still to apply.
pub fn sidecar_state(sidecar: &v1::SidecarStatus) -> String {
    let is_behind = sidecar.state == "live" && !sidecar.up_to_date;
    format!("{}{}", sidecar.state, if is_behind { ", applying a control command" } else { "" })
}

/// Returns `up`, `down` or `unknown`.
pub fn store_state(store: &v1::StoreStatus) -> String {
    or_unknown(store.up, |is_up| if is_up { "up" } else { "down" }.into())
}

/// Returns a row for each mirrored table: mirror, table, state, lag in offsets, lag in time, and last commit.
pub fn mirrored_tables(cluster: &v1::Cluster) -> impl Iterator<Item = [String; 6]> {
    cluster.mirrors.iter().flat_map(move |mirror| {
        mirror.tables.iter().map(move |table| {
            let is_live = mirror.state == "live";
            let source_silence = table
                .source_silence_ms
                .filter(|_| is_live)
                .map(|ms| format!(", last event from the source {} ago", duration(ms)));
            [
                mirror.name.clone(),
                table.table.clone(),
                if is_live { &table.state } else { &mirror.state }.clone(),
                or_unknown(table.lag_offsets.filter(|_| is_live), |lag| lag.to_string()),
                or_unknown(table.lag_ms.filter(|_| is_live), duration),
                table.last_commit_ms.map_or("none".into(), |at_ms| age(at_ms, cluster.at_ms))
                    + &source_silence.unwrap_or_default(),
            ]
        })
    })
}

/// Returns a sentence for each pause of uploads or mirrors.
pub fn pauses(cluster: &v1::Cluster) -> impl Iterator<Item = String> {
    let mirror_pauses = cluster.mirror_pauses.iter().map(|paused| format!("Mirrors: {}", pause(paused)));
    cluster.pauses.iter().map(pause).chain(mirror_pauses)
}

fn pause(pause: &v1::Pause) -> String {
    let v1::Pause { topic, except, reason, comment, by, since_ms, until_ms, taken_up_by, waiting_for } = pause;
    let list = |label: &str, names: &[String]| {
        if names.is_empty() { String::new() } else { format!("{label}{}", names.join(", ")) }
    };
    format!(
        "{}{} is paused ({reason}) by {by} since {}{}{}{}{}",
        topic.as_deref().unwrap_or("Every topic"),
        list(" except ", except),
        time(*since_ms),
        until_ms.map(|until| format!(", until {}", time(until))).unwrap_or_default(),
        if comment.is_empty() { String::new() } else { format!(": \"{comment}\"") },
        list(". Applied by ", taken_up_by),
        list(". Not yet applied by ", waiting_for),
    )
}
