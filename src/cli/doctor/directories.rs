//! Checks the data directory and Kafka's log directories, with the permissions of the user who runs the command.

use std::{fs, path::Path};

use bytesize::ByteSize;
use coldlog_common::{
    error::{Context, Result},
    runtime,
};

use super::Finding;

/// Checks that the data directory is writable and has space for the disk cache.
pub fn check_data_dir(path: &Path, cache_bytes: u64) -> Vec<Finding> {
    let subject = &format!("data dir {}", path.display());
    // The cache can be a disk of its own. If it is missing, its nearest existing ancestor is tested. Creating it would
    // make this user its owner, and `serve` might then be unable to write to it.
    let cache = path.join("cache");
    let existing = cache.ancestors().find(|directory| directory.exists()).unwrap_or(Path::new("."));
    let probe = existing.join(format!(".coldlog-doctor-{:x}", runtime::random()));
    if let Err(error) = fs::write(&probe, "").and_then(|()| fs::remove_file(&probe)).context(existing.display()) {
        return vec![Finding::failed(
            subject,
            "write",
            &error,
            "give the sidecar's user write access to the directory, or pass another --data-dir",
        )];
    }
    let mut findings = vec![Finding::ok(subject, "write", existing.display())];
    if let Ok(space) = rustix::fs::statvfs(existing) {
        let files = fs::read_dir(&cache).into_iter().flatten().flatten();
        let cached: u64 = files.filter_map(|file| file.metadata().ok()).map(|status| status.len()).sum();
        let available = space.f_bavail.saturating_mul(space.f_frsize) + cached;
        let detail = format!("{} available for a cache of {}", ByteSize(available), ByteSize(cache_bytes));
        findings.push(match available >= cache_bytes {
            true => Finding::ok(subject, "space", detail),
            false => {
                Finding::warning(subject, "space", detail, "lower cache.disk, or pass a --data-dir on a larger disk")
            }
        });
    }
    findings
}

/// Checks that a broker's log directory has segments and that they can be opened.
pub fn check_log_dir(path: &Path) -> Finding {
    let subject = &format!("log dir {}", path.display());
    match open_one_segment_per_partition(path) {
        Ok(0) => {
            Finding::warning(subject, "read", "the directory has no segments", "pass one of the broker's log.dirs")
        }
        Ok(partitions) => Finding::ok(subject, "read", format!("{partitions} partitions")),
        Err(error) => Finding::failed(
            subject,
            "read",
            &error,
            "mount it at the same path as on the broker, and make it readable by the sidecar's user",
        ),
    }
}

/// Returns the number of partitions that have a segment.
fn open_one_segment_per_partition(path: &Path) -> Result<usize> {
    let mut partitions = 0;
    for directory in fs::read_dir(path).context(path.display())? {
        let directory = directory?.path();
        if !directory.is_dir() || directory.ends_with("lost+found") {
            continue;
        }
        let mut files = fs::read_dir(&directory).context(directory.display())?.flatten().map(|file| file.path());
        if let Some(log) = files.find(|file| file.extension().is_some_and(|suffix| suffix == "log")) {
            fs::File::open(&log).context(log.display())?;
            partitions += 1;
        }
    }
    Ok(partitions)
}
