//! The keys that only an `hdfs://` store has.

use std::{fs::File, io::Read, path::PathBuf};

use super::table::Table;
use crate::{
    error::{About, Result, bail},
    store::HdfsSettings,
};

pub fn read(table: &mut Table, settings: &mut HdfsSettings) -> Result<()> {
    let folder = table.path("");
    settings.conf_dir = table.value("hadoop_conf_dir", |text| conf_dir(folder.join(text)))?;
    settings.user = table.value("user", name)?;
    settings.principal = table.value("kerberos_principal", |text| match settings.user {
        Some(_) => bail!(Config, "the principal is the user; remove `user`"),
        None => name(text),
    })?;
    settings.keytab = table.value("kerberos_keytab", |text| keytab(folder.join(text)))?;
    if settings.keytab.is_some() && settings.principal.is_none() {
        // A misspelt key is the better complaint.
        table.finish()?;
        return Err(table.error("`kerberos_keytab` needs a `kerberos_principal`, such as \"coldlog@EXAMPLE.COM\""));
    }
    Ok(())
}

fn name(text: &str) -> Result<String> {
    if text.is_empty() {
        bail!(Config, "it is empty; give a name or remove the key");
    }
    Ok(text.into())
}

fn conf_dir(path: PathBuf) -> Result<PathBuf> {
    if !["core-site.xml", "hdfs-site.xml"].iter().any(|file| path.join(file).is_file()) {
        bail!(Config, "{} should be a folder that holds core-site.xml or hdfs-site.xml", path.display());
    }
    Ok(path)
}

/// Only the path is kept: Kerberos reads the file at each login, so it may be replaced at any time.
fn keytab(path: PathBuf) -> Result<PathBuf> {
    let mut version = Vec::new();
    File::open(&path).and_then(|file| file.take(2).read_to_end(&mut version)).about(path.display())?;
    if !matches!(version[..], [5, 1 | 2]) {
        bail!(Config, "{} is not a keytab; give the binary file that ktutil or kadmin writes", path.display());
    }
    Ok(path)
}
