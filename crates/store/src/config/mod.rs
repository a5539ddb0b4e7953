//! Parses a `[stores.NAME]` table of the configuration file.

mod hdfs_files;

use std::path::Path;

use coldlog_common::{
    config::{Mistake, Section, Setting},
    error::{Result, bail},
    units,
};
use serde::Deserialize;

use crate::{Credentials, HdfsSettings, Location, S3Settings, StoreSettings, parse_ca, parse_endpoint};

/// The keys of a `[stores.NAME]` table. Most of them apply to only some kinds of store.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct StoreSection {
    url: Setting,
    request_timeout: Setting,
    endpoint: Setting,
    credentials_file: Setting,
    ca_file: Setting,
    region: Setting,
    path_style: Setting,
    checksums: Setting,
    storage_class: Setting,
    server_side_encryption: Setting,
    kms_key_id: Setting,
    hadoop_conf_dir: Setting,
    user: Setting,
    kerberos_principal: Setting,
    kerberos_keytab: Setting,
}

impl StoreSection {
    /// Returns true if the table has no keys.
    pub fn is_empty(&self) -> bool {
        let keys = [&[&self.url, &self.request_timeout][..], &self.cloud_keys(), &self.s3_keys(), &self.hdfs_keys()];
        Setting::require_absent(&keys.concat(), "").is_ok()
    }

    fn cloud_keys(&self) -> [&Setting; 3] {
        [&self.endpoint, &self.credentials_file, &self.ca_file]
    }

    fn s3_keys(&self) -> [&Setting; 6] {
        [
            &self.region,
            &self.path_style,
            &self.checksums,
            &self.storage_class,
            &self.server_side_encryption,
            &self.kms_key_id,
        ]
    }

    fn hdfs_keys(&self) -> [&Setting; 4] {
        [&self.hadoop_conf_dir, &self.user, &self.kerberos_principal, &self.kerberos_keytab]
    }
}

/// Converts a store's table, and reads the files that it names relative to `directory`. This call blocks.
pub fn store_settings(table: &Section<StoreSection>, directory: &Path) -> Result<StoreSettings, Mistake> {
    let section = table.get_ref();
    let mut settings = StoreSettings::at(match section.url.parse(Location::parse)? {
        Some(Location::Directory(path)) => Location::Directory(directory.join(path)),
        Some(location) => location,
        None => return Err(Mistake::at(table, "the table needs a url")),
    });
    section.request_timeout.parse_into(&mut settings.request_timeout, units::timeout)?;
    match settings.location {
        Location::S3 { .. } | Location::Azure(_) | Location::Gcs { .. } | Location::Opendal(_) => {
            parse_cloud_keys(section, directory, &mut settings)?
        }
        _ => Setting::require_absent(
            &section.cloud_keys(),
            "a directory or an hdfs:// store does not have this setting; remove it",
        )?,
    }
    match settings.location {
        Location::S3 { .. } => parse_s3_keys(section, &mut settings)?,
        _ => Setting::require_absent(&section.s3_keys(), "only an S3 store has this setting; remove it")?,
    }
    match &mut settings.location {
        Location::Hdfs(hdfs) => parse_hdfs_keys(table, directory, hdfs)?,
        Location::Opendal(location) if location.service.is_webhdfs() => {
            let unused =
                [&section.endpoint, &section.hadoop_conf_dir, &section.kerberos_principal, &section.kerberos_keytab];
            Setting::require_absent(&unused, "a WebHDFS store does not have this setting; remove it")?;
            location.user = section.user.text()?;
        }
        _ => Setting::require_absent(&section.hdfs_keys(), "only an HDFS store has this setting; remove it")?,
    }
    Ok(settings)
}

fn parse_cloud_keys(section: &StoreSection, directory: &Path, settings: &mut StoreSettings) -> Result<(), Mistake> {
    let endpoint = section.endpoint.parse(parse_endpoint)?;
    settings.endpoint = endpoint.as_ref().map(|url| url.as_str().trim_end_matches('/').into());
    settings.credentials =
        section.credentials_file.parse_file(directory, |text| Credentials::parse(&settings.location, text))?;
    settings.ca = section.ca_file.parse_file(directory, |pem| match &endpoint {
        Some(url) if url.scheme() == "http" => bail!(Config, "this has no effect unless endpoint begins with https://"),
        _ => parse_ca(pem),
    })?;
    Ok(())
}

fn parse_s3_keys(section: &StoreSection, settings: &mut StoreSettings) -> Result<(), Mistake> {
    settings.region = section.region.text()?;
    let s3 = &mut settings.s3;
    s3.path_style = section.path_style.parse(units::boolean)?;
    s3.storage_class = section.storage_class.parse(S3Settings::parse_storage_class)?;
    s3.encryption = section.server_side_encryption.parse(S3Settings::parse_encryption)?;
    section.checksums.parse_into(&mut s3.checksums, units::boolean)?;
    s3.kms_key_id = section.kms_key_id.parse(|id| match id {
        _ if !s3.uses_kms() => bail!(Config, "this setting needs server_side_encryption = \"sse-kms\""),
        "" => bail!(Config, "the value is empty; leave the setting out to use the store's default key"),
        id => Ok(id.into()),
    })?;
    Ok(())
}

fn parse_hdfs_keys(table: &Section<StoreSection>, directory: &Path, hdfs: &mut HdfsSettings) -> Result<(), Mistake> {
    let section = table.get_ref();
    let non_empty = |text: &str| match text {
        "" => bail!(Config, "the value is empty; give a name or remove the setting"),
        name => Ok(name.to_owned()),
    };
    hdfs.conf_dir = section.hadoop_conf_dir.parse(|path| hdfs_files::check_conf_dir(directory.join(path)))?;
    hdfs.user = section.user.parse(non_empty)?;
    hdfs.principal = section.kerberos_principal.parse(|text| match hdfs.user {
        Some(_) => bail!(Config, "with Kerberos, the principal names the user; remove `user`"),
        None => non_empty(text),
    })?;
    hdfs.keytab = section.kerberos_keytab.parse(|path| hdfs_files::check_keytab(directory.join(path)))?;
    if hdfs.keytab.is_some() && hdfs.principal.is_none() {
        return Err(Mistake::at(
            table,
            "`kerberos_keytab` needs a `kerberos_principal`, such as \"coldlog@EXAMPLE.COM\"",
        ));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::{collections::BTreeMap, fs};

    use coldlog_common::config::Document;

    use super::*;

    fn parse(directory: &Path, keys: &str) -> Result<Location> {
        let path = directory.join("c.toml");
        let text = format!("[s]\nurl = 'hdfs://prod/kafka'\n{keys}");
        let convert = |tables: BTreeMap<String, Section<StoreSection>>| store_settings(&tables["s"], directory);
        Ok(Document { path: &path, text: &text }.parse(convert)?.location)
    }

    #[test]
    fn files_are_found_beside_the_configuration_and_mistakes_are_named() {
        let directory = tempfile::tempdir().unwrap();
        let directory = directory.path();
        fs::write(directory.join("hdfs-site.xml"), "<configuration/>").unwrap();
        fs::write(directory.join("열쇠.keytab"), [5, 2]).unwrap();
        let keys = "hadoop_conf_dir = '.'\nkerberos_principal = 'me@A'\nkerberos_keytab = '열쇠.keytab'";
        let Ok(Location::Hdfs(settings)) = parse(directory, keys) else { panic!("refused") };
        assert_eq!(settings.conf_dir.as_deref(), Some(directory));
        assert_eq!((settings.principal, settings.keytab), (Some("me@A".into()), Some(directory.join("열쇠.keytab"))));

        for (keys, words) in [
            ("hadoop_conf_dir = 'hdfs-site.xml'", ["line 3: s.hadoop_conf_dir", "must be a directory"]),
            ("user = ''", ["line 3: s.user", "empty"]),
            ("user = 'a'\nkerberos_principal = 'b'", ["line 4: s.kerberos_principal", "remove `user`"]),
            ("kerberos_keytab = 'nowhere'", ["line 3: s.kerberos_keytab", "No such file"]),
            ("kerberos_keytab = 'hdfs-site.xml'", ["line 3: s.kerberos_keytab", "not a keytab"]),
            ("kerberos_keytab = '열쇠.keytab'", ["line 1", "needs a `kerberos_principal`"]),
            ("kerberos_keytab = '열쇠.keytab'\nkerberos_principle = 'a'", ["line 4", "mean `kerberos_principal`"]),
        ] {
            let error = parse(directory, keys).unwrap_err().to_string();
            assert!(words.iter().all(|word| error.contains(word)), "{error}");
        }
    }
}
