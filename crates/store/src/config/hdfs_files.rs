//! Checks the local files that an HDFS store's settings name.

use std::{fs::File, io::Read, path::PathBuf};

use coldlog_common::error::{Context, Result, bail};

/// Returns `path` if it is a Hadoop configuration directory.
pub fn check_conf_dir(path: PathBuf) -> Result<PathBuf> {
    if !["core-site.xml", "hdfs-site.xml"].iter().any(|file| path.join(file).is_file()) {
        bail!(Config, "{} must be a directory that holds core-site.xml or hdfs-site.xml", path.display());
    }
    Ok(path)
}

/// Returns `path` if it is a keytab. Kerberos reads the file at each login, so it may be replaced at any time.
pub fn check_keytab(path: PathBuf) -> Result<PathBuf> {
    let mut version = Vec::new();
    File::open(&path).and_then(|file| file.take(2).read_to_end(&mut version)).context(path.display())?;
    if !matches!(version[..], [5, 1 | 2]) {
        bail!(Config, "{} is not a keytab; give the binary file that ktutil or kadmin writes", path.display());
    }
    Ok(path)
}
