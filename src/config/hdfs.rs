//! The keys that only an `hdfs://` store has.

use std::{fs::File, io::Read, path::PathBuf};

use coldlog_common::error::{Context, Result, bail};
use coldlog_store::HdfsSettings;

use super::table::Table;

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
    File::open(&path).and_then(|file| file.take(2).read_to_end(&mut version)).context(path.display())?;
    if !matches!(version[..], [5, 1 | 2]) {
        bail!(Config, "{} is not a keytab; give the binary file that ktutil or kadmin writes", path.display());
    }
    Ok(path)
}

#[cfg(test)]
mod tests {
    use std::{fs, path::Path};

    use coldlog_common::error::Result;
    use coldlog_store::Location;

    use crate::config::{stores::store, table::Document};

    fn parse(folder: &Path, keys: &str) -> Result<Location> {
        let path = folder.join("c.toml");
        let text = format!("[s]\nurl = 'hdfs://prod/kafka'\n{keys}");
        let document = Document { path: &path, text: &text };
        Ok(store(document.root()?.table("s")?)?.location)
    }

    #[test]
    fn files_are_found_beside_the_configuration_and_mistakes_are_named() {
        let folder = tempfile::tempdir().unwrap();
        let folder = folder.path();
        fs::write(folder.join("hdfs-site.xml"), "<configuration/>").unwrap();
        fs::write(folder.join("열쇠.keytab"), [5, 2]).unwrap();
        let keys = "hadoop_conf_dir = '.'\nkerberos_principal = 'me@A'\nkerberos_keytab = '열쇠.keytab'";
        let Ok(Location::Hdfs(settings)) = parse(folder, keys) else { panic!("refused") };
        assert_eq!(settings.conf_dir.as_deref(), Some(folder));
        assert_eq!((settings.principal, settings.keytab), (Some("me@A".into()), Some(folder.join("열쇠.keytab"))));

        for (keys, words) in [
            ("hadoop_conf_dir = 'hdfs-site.xml'", ["line 3: s.hadoop_conf_dir", "should be a folder"]),
            ("user = ''", ["line 3: s.user", "empty"]),
            ("user = 'a'\nkerberos_principal = 'b'", ["line 4: s.kerberos_principal", "remove `user`"]),
            ("kerberos_keytab = 'nowhere'", ["line 3: s.kerberos_keytab", "No such file"]),
            ("kerberos_keytab = 'hdfs-site.xml'", ["line 3: s.kerberos_keytab", "not a keytab"]),
            ("kerberos_keytab = '열쇠.keytab'", ["line 1", "needs a `kerberos_principal`"]),
            ("kerberos_keytab = '열쇠.keytab'\nkerberos_principle = 'a'", ["line 4", "mean `kerberos_principal`"]),
        ] {
            let error = parse(folder, keys).unwrap_err().to_string();
            assert!(words.iter().all(|word| error.contains(word)), "{error}");
        }
    }
}
