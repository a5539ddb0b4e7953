//! How much room the broker has, and for how long.

use std::{
    collections::{BTreeMap, VecDeque},
    fs,
    os::unix::fs::MetadataExt,
    path::PathBuf,
    time::Duration,
};

use coldlog_api::v1;
use coldlog_common::runtime::blocking;
use tokio::time::Instant;

const GROWTH_OVER: Duration = Duration::from_secs(600);

/// One file system.
pub struct Space {
    log_dirs: Vec<PathBuf>,
    total_bytes: u64,
    free_bytes: u64,
}

/// The size of the segments on each, lately. Free space would do worse: the cache gives way as it shrinks.
#[derive(Default)]
pub struct Disks(BTreeMap<PathBuf, VecDeque<(Instant, u64)>>);

impl Space {
    pub fn free_percent(&self) -> f64 {
        100.0 * self.free_bytes as f64 / self.total_bytes.max(1) as f64
    }
}

/// It leaves out what it cannot look at.
pub async fn spaces(log_dirs: &[PathBuf]) -> Vec<Space> {
    let log_dirs = log_dirs.to_vec();
    blocking(move || Ok(look_at(&log_dirs))).await.unwrap_or_default()
}

fn look_at(log_dirs: &[PathBuf]) -> Vec<Space> {
    let mut by_device = BTreeMap::new();
    for log_dir in log_dirs {
        let (Ok(status), Ok(system)) = (fs::metadata(log_dir), rustix::fs::statvfs(log_dir)) else { continue };
        let [total_bytes, free_bytes] =
            [system.f_blocks, system.f_bavail].map(|blocks| blocks.saturating_mul(system.f_frsize));
        let space = by_device.entry(status.dev()).or_insert(Space { log_dirs: Vec::new(), total_bytes, free_bytes });
        space.log_dirs.push(log_dir.clone());
    }
    by_device.into_values().collect()
}

impl Disks {
    pub fn measure(&mut self, spaces: Vec<Space>, bytes_by_log_dir: &BTreeMap<PathBuf, u64>) -> Vec<v1::Disk> {
        let now = Instant::now();
        let measure = |Space { log_dirs, total_bytes, free_bytes }| {
            let bytes: u64 = log_dirs.iter().filter_map(|log_dir| bytes_by_log_dir.get(log_dir)).sum();
            let log_dir = log_dirs.first()?.display().to_string();
            let sizes = self.0.entry(log_dirs.first()?.clone()).or_default();
            sizes.retain(|(at, _)| now - *at <= GROWTH_OVER);
            let earliest = sizes.front().filter(|(at, _)| *at < now);
            let growth = earliest.map(|(at, before)| (bytes as f64 - *before as f64) / (now - *at).as_secs_f64());
            sizes.push_back((now, bytes));
            let full_in_ms =
                growth.filter(|growth| *growth > 0.0).map(|growth| (1000.0 * free_bytes as f64 / growth) as u64);
            Some(v1::Disk { log_dir, total_bytes, free_bytes, growth_bytes_per_second: growth, full_in_ms })
        };
        spaces.into_iter().filter_map(measure).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_time_left_follows_the_last_ten_minutes() {
        let mut disks = Disks::default();
        let mut found = Vec::new();
        for bytes in [0, 3000, 6000, 6000, 6000] {
            let space = Space { log_dirs: vec!["/a".into(), "/b".into()], total_bytes: 9000, free_bytes: 1000 };
            let disk = disks.measure(vec![space], &[("/a".into(), 7), ("/b".into(), bytes)].into()).remove(0);
            found.push((disk.growth_bytes_per_second, disk.full_in_ms));
            tokio::time::sleep(GROWTH_OVER / 2).await;
        }
        let steady = (Some(10.0), Some(100_000));
        assert_eq!(found, [(None, None), steady, steady, (Some(5.0), Some(200_000)), (Some(0.0), None)]);
    }
}
