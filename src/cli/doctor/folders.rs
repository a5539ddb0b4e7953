//! Checks the local directories, as the user that runs the command.

use std::{fs, path::Path};

use bytesize::ByteSize;
use coldlog_common::{
    error::{Context, Result},
    runtime,
};

use super::Finding;

pub fn data_dir(path: &Path, cache_bytes: u64) -> Vec<Finding> {
    let subject = &format!("data dir {}", path.display());
    // `serve` would make it, and this must not leave one that only its own user can write.
    let existing = path.ancestors().find(|folder| folder.exists()).unwrap_or(Path::new("."));
    let probe = existing.join(format!(".coldlog-doctor-{:x}", runtime::random()));
    if let Err(error) = fs::write(&probe, "").and_then(|()| fs::remove_file(&probe)).context(existing.display()) {
        return vec![Finding::failed(
            subject,
            "write",
            &error,
            "let the sidecar's user write there, or give another --data-dir",
        )];
    }
    let mut findings = vec![Finding::ok(subject, "write", existing.display())];
    if let Ok(space) = rustix::fs::statvfs(existing) {
        let files = fs::read_dir(path.join("cache")).into_iter().flatten().flatten();
        let cached: u64 = files.filter_map(|file| file.metadata().ok()).map(|status| status.len()).sum();
        let room = space.f_bavail.saturating_mul(space.f_frsize) + cached;
        let detail = format!("{} for a cache of {}", ByteSize(room), ByteSize(cache_bytes));
        findings.push(match room >= cache_bytes {
            true => Finding::ok(subject, "space", detail),
            false => {
                Finding::warning(subject, "space", detail, "lower cache.disk, or give a --data-dir on a larger disk")
            }
        });
    }
    findings
}

pub fn log_dir(path: &Path) -> Finding {
    let subject = &format!("log dir {}", path.display());
    match open_a_segment_of_each(path) {
        Ok(0) => Finding::warning(subject, "read", "it has no segments", "give one of the broker's log.dirs"),
        Ok(partitions) => Finding::ok(subject, "read", format!("{partitions} partitions")),
        Err(error) => Finding::failed(
            subject,
            "read",
            &error,
            "mount it at the broker's own path, readable by the sidecar's user",
        ),
    }
}

fn open_a_segment_of_each(path: &Path) -> Result<usize> {
    let mut partitions = 0;
    for folder in fs::read_dir(path).context(path.display())? {
        let folder = folder?.path();
        if !folder.is_dir() || folder.ends_with("lost+found") {
            continue;
        }
        let mut files = fs::read_dir(&folder).context(folder.display())?.flatten().map(|file| file.path());
        if let Some(log) = files.find(|file| file.extension().is_some_and(|suffix| suffix == "log")) {
            fs::File::open(&log).context(log.display())?;
            partitions += 1;
        }
    }
    Ok(partitions)
}
