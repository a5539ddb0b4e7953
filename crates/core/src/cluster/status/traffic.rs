//! Computes the throughput and the cost of requests from the counter samples in the heartbeats.

use coldlog_api::v1;

use crate::{
    cluster::{Heartbeat, MAX_TRAFFIC_SAMPLES, TrafficSample},
    config::Prices,
};

/// The maximum number of points in the throughput series.
const MAX_STEPS: usize = 60;
/// The time that the samples must cover for an estimate of the cost. A sidecar lists every partition when it starts,
/// which would dominate a shorter time.
const MIN_SAMPLED_MS: i64 = 30 * 60_000;
const MONTH_MS: f64 = 30.0 * 24.0 * 3600.0 * 1000.0;

/// Returns the combined throughput of the sidecars, in equal steps of time.
pub fn throughput(heartbeats: &[&Heartbeat]) -> Vec<v1::Throughput> {
    let sampled = || heartbeats.iter().map(|heartbeat| &heartbeat.samples[..]).filter(|samples| samples.len() > 1);
    // The series ends at the last time for which every sidecar has a sample. Later steps would lack the traffic of some
    // sidecars.
    let start = sampled().filter_map(|samples| samples.first()).map(|first| first.at_ms).min();
    let end = sampled().filter_map(|samples| samples.last()).map(|last| last.at_ms).min();
    let Some((start, end)) = start.zip(end).filter(|(start, end)| start < end) else { return Vec::new() };
    let steps = sampled().map(|samples| samples.len() - 1).max().unwrap_or(1).min(MAX_STEPS);
    let step_ms = (end as f64 - start as f64) / steps as f64;
    let rate = |until: f64, total: fn(&TrafficSample) -> u64| {
        let increase = |samples| interpolate(samples, until, total) - interpolate(samples, until - step_ms, total);
        sampled().map(increase).sum::<f64>() * 1000.0 / step_ms
    };
    let step = |at: f64| v1::Throughput {
        at_ms: at as i64,
        upload_bytes_per_second: rate(at, |sample| sample.uploaded),
        download_bytes_per_second: rate(at, |sample| sample.downloaded),
    };
    (1..=steps).map(|number| step(start as f64 + number as f64 * step_ms)).collect()
}

/// Estimates a counter's value at a time, linearly between the two nearest samples.
fn interpolate(samples: &[TrafficSample], at_ms: f64, total: fn(&TrafficSample) -> u64) -> f64 {
    let (earlier, later) = samples.split_at(samples.partition_point(|sample| sample.at_ms as f64 <= at_ms));
    match (earlier.last(), later.first()) {
        (Some(before), Some(after)) if before.at_ms < after.at_ms => {
            let fraction = (at_ms - before.at_ms as f64) / (after.at_ms as f64 - before.at_ms as f64);
            total(before) as f64 + fraction * total(after).saturating_sub(total(before)) as f64
        }
        (before, after) => before.or(after).map_or(0.0, |only| total(only) as f64),
    }
}

/// Estimates the cost of 30 days of store requests, if each sidecar continues at its recent rate.
pub fn monthly_cost(heartbeats: &[&Heartbeat], prices: Prices) -> Option<f64> {
    let cost = |heartbeat: &&Heartbeat| {
        let (first, last) =
            heartbeat.samples.first().zip(heartbeat.samples.last()).filter(|(first, last)| first.at_ms < last.at_ms)?;
        if last.at_ms.saturating_sub(first.at_ms) < MIN_SAMPLED_MS && heartbeat.samples.len() < MAX_TRAFFIC_SAMPLES {
            return None;
        }
        let reads = last.reads.saturating_sub(first.reads);
        let writes = last.writes.saturating_sub(first.writes);
        let spent = (reads as f64 * prices.thousand_reads + writes as f64 * prices.thousand_writes) / 1000.0;
        Some(spent * MONTH_MS / last.at_ms.abs_diff(first.at_ms) as f64)
    };
    heartbeats.iter().map(cost).sum::<Option<f64>>().filter(|_| !heartbeats.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Builds a heartbeat from pairs of a time in seconds and a value for the upload and request counters.
    fn heartbeat(totals: &[(i64, u64)]) -> Heartbeat {
        let sample = |&(at, total): &(i64, u64)| TrafficSample {
            at_ms: at * 1000,
            uploaded: total,
            downloaded: 0,
            reads: total,
            writes: total,
        };
        Heartbeat { samples: totals.iter().map(sample).collect(), ..Heartbeat::default() }
    }

    #[test]
    fn sidecars_that_sample_at_different_times_add_up() {
        let a = heartbeat(&[(0, 0), (10, 100), (20, 100)]);
        let b = heartbeat(&[(5, 0), (25, 400)]);
        let rates: Vec<_> =
            throughput(&[&a, &b]).iter().map(|step| (step.at_ms, step.upload_bytes_per_second)).collect();
        assert_eq!(rates, [(10_000, 20.0), (20_000, 20.0)]);
    }

    #[test]
    fn the_monthly_cost_is_extrapolated_and_needs_half_an_hour_of_samples() {
        let prices = Prices { gib_month: 9.0, thousand_writes: 2.0, thousand_reads: 1.0 };
        let daily = heartbeat(&[(0, 500), (86_400, 1500)]);
        assert_eq!(monthly_cost(&[&daily], prices), Some(90.0));
        assert_eq!(
            [monthly_cost(&[&daily, &heartbeat(&[(0, 5), (1799, 9)])], prices), monthly_cost(&[], prices)],
            [None, None]
        );
    }
}
