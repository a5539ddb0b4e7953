//! Measures the free space on the broker's disks, and estimates when each will be full.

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

/// The period over which growth is averaged.
const GROWTH_WINDOW: Duration = Duration::from_secs(600);

/// A file system that holds one or more log dirs.
pub struct FileSystem {
    log_dirs: Vec<PathBuf>,
    total_bytes: u64,
    free_bytes: u64,
}

/// The recent total size of the segments on each file system, keyed by its first log dir.
///
/// Growth is measured from segment sizes and not from free space. The disk cache shrinks when free space gets low,
/// which would hide the growth.
#[derive(Default)]
pub struct DiskGrowth(BTreeMap<PathBuf, VecDeque<SizeSample>>);

struct SizeSample {
    at: Instant,
    bytes: u64,
}

impl FileSystem {
    pub fn free_percent(&self) -> f64 {
        100.0 * self.free_bytes as f64 / self.total_bytes.max(1) as f64
    }
}

/// Returns the file systems of these log dirs. A log dir that cannot be inspected is skipped.
pub async fn file_systems(log_dirs: &[PathBuf]) -> Vec<FileSystem> {
    let log_dirs = log_dirs.to_vec();
    blocking(move || Ok(group_by_device(&log_dirs))).await.unwrap_or_default()
}

fn group_by_device(log_dirs: &[PathBuf]) -> Vec<FileSystem> {
    let mut by_device = BTreeMap::new();
    for log_dir in log_dirs {
        let Ok(metadata) = fs::metadata(log_dir) else { continue };
        let Ok(stats) = rustix::fs::statvfs(log_dir) else { continue };
        let file_system = by_device.entry(metadata.dev()).or_insert(FileSystem {
            log_dirs: Vec::new(),
            total_bytes: stats.f_blocks.saturating_mul(stats.f_frsize),
            free_bytes: stats.f_bavail.saturating_mul(stats.f_frsize),
        });
        file_system.log_dirs.push(log_dir.clone());
    }
    by_device.into_values().collect()
}

impl DiskGrowth {
    /// Adds a sample for each file system, and returns its space, its growth and the time until it is full.
    pub fn measure(
        &mut self,
        file_systems: Vec<FileSystem>,
        bytes_by_log_dir: &BTreeMap<PathBuf, u64>,
    ) -> Vec<v1::Disk> {
        let now = Instant::now();
        let measure = |FileSystem { log_dirs, total_bytes, free_bytes }| {
            let bytes: u64 = log_dirs.iter().filter_map(|log_dir| bytes_by_log_dir.get(log_dir)).sum();
            let log_dir = log_dirs.first()?.display().to_string();
            let samples = self.0.entry(log_dirs.first()?.clone()).or_default();
            samples.retain(|sample| now - sample.at <= GROWTH_WINDOW);
            let oldest = samples.front().filter(|sample| sample.at < now);
            let growth = oldest.map(|oldest| (bytes as f64 - oldest.bytes as f64) / (now - oldest.at).as_secs_f64());
            samples.push_back(SizeSample { at: now, bytes });
            let full_in_ms =
                growth.filter(|growth| *growth > 0.0).map(|growth| (1000.0 * free_bytes as f64 / growth) as u64);
            Some(v1::Disk { log_dir, total_bytes, free_bytes, growth_bytes_per_second: growth, full_in_ms })
        };
        file_systems.into_iter().filter_map(measure).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_time_until_full_is_estimated_from_the_last_ten_minutes() {
        let mut disks = DiskGrowth::default();
        let mut estimates = Vec::new();
        for bytes in [0, 3000, 6000, 6000, 6000] {
            let file_system =
                FileSystem { log_dirs: vec!["/a".into(), "/b".into()], total_bytes: 9000, free_bytes: 1000 };
            let disk = disks.measure(vec![file_system], &[("/a".into(), 7), ("/b".into(), bytes)].into()).remove(0);
            estimates.push((disk.growth_bytes_per_second, disk.full_in_ms));
            tokio::time::sleep(GROWTH_WINDOW / 2).await;
        }
        let steady = (Some(10.0), Some(100_000));
        assert_eq!(estimates, [(None, None), steady, steady, (Some(5.0), Some(200_000)), (Some(0.0), None)]);
    }
}
