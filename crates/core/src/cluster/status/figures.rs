//! Adds up what several sidecars or partitions say.

use coldlog_api::v1;

use super::archived::Total;
use crate::metrics::Tally;

/// Unknown if any part is.
pub fn total_lag(parts: impl IntoIterator<Item = Option<v1::Lag>>) -> Option<v1::Lag> {
    parts.into_iter().try_fold(v1::Lag::default(), |total, part| {
        let v1::Lag { offsets, bytes, age_ms } = part?;
        let offsets = total.offsets.saturating_add(offsets);
        let bytes = total.bytes.saturating_add(bytes);
        Some(v1::Lag { offsets, bytes, age_ms: total.age_ms.max(age_ms) })
    })
}

pub fn figures<'a>(
    archived: Option<Total>,
    lag: Option<v1::Lag>,
    tallies: impl Iterator<Item = &'a Tally>,
) -> v1::Figures {
    let mut hits = 0.0;
    let mut misses = 0.0;
    let mut errors = Vec::new();
    for tally in tallies {
        (hits, misses) = (hits + tally.cache_hits as f64, misses + tally.cache_misses as f64);
        errors.extend(&tally.last_error);
    }
    v1::Figures {
        archived_bytes: archived.map(|total| total.bytes),
        lag,
        last_upload_ms: archived.and_then(|total| total.last_upload_ms),
        last_error: errors.into_iter().max_by_key(|error| error.at_ms).cloned(),
        cache_hit_rate: (hits + misses > 0.0).then(|| hits / (hits + misses)),
    }
}
