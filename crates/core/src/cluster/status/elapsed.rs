//! Formats elapsed times, for the status's problem messages and for the tables that are shown next to them.

/// Formats a duration in one coarse unit, such as `90 s`, `5 min` or `3 days`.
pub fn format_duration(ms: u64) -> String {
    match ms / 1000 {
        seconds @ ..120 => format!("{seconds} s"),
        seconds @ ..7200 => format!("{} min", seconds / 60),
        seconds @ ..172_800 => format!("{} h", seconds / 3600),
        seconds => format!("{} days", seconds / 86_400),
    }
}

/// Formats a past time relative to now, such as `5 min ago`.
pub fn format_age(at_ms: i64, now_ms: i64) -> String {
    format!("{} ago", format_duration(now_ms.saturating_sub(at_ms).max(0) as u64))
}
