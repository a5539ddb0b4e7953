//! Rates, from the running totals in the heartbeats.

use coldlog_api::v1;

use crate::{
    cluster::heartbeat::{Heartbeat, Sample},
    config::Prices,
};

const MOST_STEPS: usize = 60;
const MONTH_MS: f64 = 30.0 * 24.0 * 3600.0 * 1000.0;

pub fn throughput(beats: &[&Heartbeat]) -> Vec<v1::Throughput> {
    let sampled = || beats.iter().map(|beat| &beat.samples[..]).filter(|samples| samples.len() > 1);
    // Up to where every sidecar has reported, or the last step would sag.
    let start = sampled().filter_map(|samples| samples.first()).map(|first| first.at_ms).min();
    let end = sampled().filter_map(|samples| samples.last()).map(|last| last.at_ms).min();
    let Some((start, end)) = start.zip(end).filter(|(start, end)| start < end) else { return Vec::new() };
    let steps = sampled().map(|samples| samples.len() - 1).max().unwrap_or(1).min(MOST_STEPS);
    let step_ms = (end as f64 - start as f64) / steps as f64;
    let rate = |until: f64, total: fn(&Sample) -> u64| {
        let moved = |samples| total_at(samples, until, total) - total_at(samples, until - step_ms, total);
        sampled().map(moved).sum::<f64>() * 1000.0 / step_ms
    };
    let step = |at: f64| v1::Throughput {
        at_ms: at as i64,
        upload_bytes_per_second: rate(at, |sample| sample.uploaded),
        download_bytes_per_second: rate(at, |sample| sample.downloaded),
    };
    (1..=steps).map(|number| step(start as f64 + number as f64 * step_ms)).collect()
}

fn total_at(samples: &[Sample], at_ms: f64, total: fn(&Sample) -> u64) -> f64 {
    let (earlier, later) = samples.split_at(samples.partition_point(|sample| sample.at_ms as f64 <= at_ms));
    match (earlier.last(), later.first()) {
        (Some(before), Some(after)) if before.at_ms < after.at_ms => {
            let share = (at_ms - before.at_ms as f64) / (after.at_ms as f64 - before.at_ms as f64);
            total(before) as f64 + share * total(after).saturating_sub(total(before)) as f64
        }
        (before, after) => before.or(after).map_or(0.0, |only| total(only) as f64),
    }
}

/// As if each sidecar went on as it has lately.
pub fn monthly_cost(beats: &[&Heartbeat], prices: Prices) -> Option<f64> {
    let cost = |beat: &&Heartbeat| {
        let (first, last) =
            beat.samples.first().zip(beat.samples.last()).filter(|(first, last)| first.at_ms < last.at_ms)?;
        let reads = last.reads.saturating_sub(first.reads);
        let writes = last.writes.saturating_sub(first.writes);
        let spent = (reads as f64 * prices.thousand_reads + writes as f64 * prices.thousand_writes) / 1000.0;
        Some(spent * MONTH_MS / last.at_ms.abs_diff(first.at_ms) as f64)
    };
    beats.iter().map(cost).sum::<Option<f64>>().filter(|_| !beats.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each total is the same, given by the second.
    fn beat(totals: &[(i64, u64)]) -> Heartbeat {
        let sample = |&(at, total): &(i64, u64)| Sample {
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
        let a = beat(&[(0, 0), (10, 100), (20, 100)]);
        let b = beat(&[(5, 0), (25, 400)]);
        let rates: Vec<_> =
            throughput(&[&a, &b]).iter().map(|step| (step.at_ms, step.upload_bytes_per_second)).collect();
        assert_eq!(rates, [(10_000, 20.0), (20_000, 20.0)]);
    }

    #[test]
    fn a_month_s_requests_are_priced_and_one_sample_is_no_rate() {
        let prices = Prices { gib_month: 9.0, thousand_writes: 2.0, thousand_reads: 1.0 };
        let daily = beat(&[(0, 500), (86_400, 1500)]);
        assert_eq!(monthly_cost(&[&daily], prices), Some(90.0));
        assert_eq!([monthly_cost(&[&daily, &beat(&[(0, 5)])], prices), monthly_cost(&[], prices)], [None, None]);
    }
}
