//! Combines the figures (archived bytes, lag, last upload, last error and cache hit rate) of several sidecars or
//! partitions.

use coldlog_api::v1;

use super::archive_summary::StoredTotal;
use crate::metrics::ActivityStats;

pub const NOTHING_AT_RISK: v1::AtRisk = v1::AtRisk { offsets: 0, bytes: 0, age_ms: Some(0) };

/// Adds up the offsets and bytes of several lags, and takes the greatest age. Returns `None` if any lag is unknown.
pub fn total_lag(parts: impl IntoIterator<Item = Option<v1::Lag>>) -> Option<v1::Lag> {
    parts.into_iter().try_fold(v1::Lag::default(), |total, part| {
        let v1::Lag { offsets, bytes, age_ms } = part?;
        let offsets = total.offsets.saturating_add(offsets);
        let bytes = total.bytes.saturating_add(bytes);
        Some(v1::Lag { offsets, bytes, age_ms: total.age_ms.max(age_ms) })
    })
}

/// Adds up the offsets and bytes that are at risk, and takes the greatest age. Returns `None` if any part is unknown.
pub fn total_at_risk(parts: impl IntoIterator<Item = Option<v1::AtRisk>>) -> Option<v1::AtRisk> {
    parts.into_iter().try_fold(NOTHING_AT_RISK, |total, part| {
        let v1::AtRisk { offsets, bytes, age_ms } = part?;
        let offsets = total.offsets.saturating_add(offsets);
        let bytes = total.bytes.saturating_add(bytes);
        Some(v1::AtRisk { offsets, bytes, age_ms: total.age_ms.zip(age_ms).map(|(total, part)| total.max(part)) })
    })
}

/// Builds the figures of one row of the status, with the overall cache hit rate and the newest error.
pub fn combine_figures<'a>(
    archived: Option<StoredTotal>,
    lag: Option<v1::Lag>,
    activities: impl Iterator<Item = &'a ActivityStats>,
) -> v1::Figures {
    let mut hits = 0.0;
    let mut misses = 0.0;
    let mut errors = Vec::new();
    for activity in activities {
        hits += activity.cache_hits as f64;
        misses += activity.cache_misses as f64;
        errors.extend(&activity.last_error);
    }
    v1::Figures {
        archived_bytes: archived.map(|total| total.bytes),
        lag,
        last_upload_ms: archived.and_then(|total| total.last_upload_ms),
        last_error: errors.into_iter().max_by_key(|error| error.at_ms).cloned(),
        cache_hit_rate: (hits + misses > 0.0).then(|| hits / (hits + misses)),
    }
}
