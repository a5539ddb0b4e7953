//! The configuration file. docs/configuration.md is its reference.

mod access;
#[cfg(feature = "mirror")]
mod catalog;
mod hdfs;
#[cfg(feature = "mirror")]
mod mirror;
mod stores;
mod table;
mod topics;

use std::{collections::BTreeMap, path::Path, time::Duration};

use coldlog_common::{
    error::{Context, Kind, Result, bail},
    units,
};
use coldlog_core::{config::Config, policy::DEFAULT_STORE};
use coldlog_format::segment::{Keyring, SecretKey};
use coldlog_store::StoreSettings;

use self::table::{Document, Table};

/// The contents of the configuration file and of the files that it names.
#[derive(Clone, Debug, PartialEq)]
pub struct ConfigFile {
    pub node: Config,
    #[cfg(feature = "mirror")]
    pub mirror: coldlog_mirror::Settings,
}

impl ConfigFile {
    pub fn with_store(store: StoreSettings) -> Self {
        Self {
            node: Config::with_store(store),
            #[cfg(feature = "mirror")]
            mirror: Default::default(),
        }
    }

    #[cfg(feature = "mirror")]
    pub fn mirror_config(&self) -> coldlog_mirror::Config {
        coldlog_mirror::Config { mirror: self.mirror.clone(), default_store: self.node.default_store.clone() }
    }

    /// Blocks.
    pub fn load(path: &Path) -> Result<Self> {
        let text = table::read_text(path).context(path.display()).map_err(|error| error.with_kind(Kind::Config))?;
        Self::parse(&Document { path, text: &text })
    }

    fn parse(document: &Document) -> Result<Self> {
        let mut root = document.root()?;
        let stores = root.table("stores")?;
        let keys = root.table("keys")?;
        let rules = root.tables("topics")?;
        let mut cache = root.table("cache")?;
        let mut upload = root.table("upload")?;
        let mut upkeep = root.table("upkeep")?;
        let mut download = root.table("download")?;
        let mut control = root.table("control")?;
        let mut prices = root.table("prices")?;
        let tls = root.table("tls")?;
        let clients = root.table("clients")?;
        #[cfg(feature = "mirror")]
        let mirror = mirror::settings(&mut root)?;
        // One file can serve a build with the mirror and a build without.
        #[cfg(not(feature = "mirror"))]
        ["catalog", "warehouse", "registry", "brokers", "sources", "tables"]
            .into_iter()
            .for_each(|key| drop(root.take(key)));
        root.finish()?;

        let no_default = stores.error("add a [stores.default] table with a url");
        let mut other_stores = by_name(stores, stores::store)?;
        let default_store = other_stores.remove(DEFAULT_STORE).ok_or(no_default)?;
        let mut config =
            Config { other_stores, keys: Keyring(by_name(keys, key)?), ..Config::with_store(default_store) };
        config.policies.rules = rules.into_iter().map(|rule| topics::rule(rule, &config)).collect::<Result<_>>()?;
        config.access = access::access(tls, clients)?;

        set(&mut config.cache.memory, cache.value("memory", memory)?);
        set(&mut config.cache.disk, cache.value("disk", units::size)?);
        set(&mut config.upload.slots, upload.value("slots", |text| units::count(text, 256))?);
        set(&mut config.upload.timeout, upload.value("timeout", units::timeout)?);
        set(&mut config.control.rates.upload, upload.value("rate", units::limit)?);
        set(&mut config.control.rates.download, download.value("rate", units::limit)?);
        set(&mut config.control.interval, control.value("interval", interval)?);
        set(&mut config.control.disk_floor, control.value("disk_floor", units::percentage)?);
        set(&mut config.prices.gib_month, prices.value("gib_month", units::price)?);
        set(&mut config.prices.thousand_writes, prices.value("thousand_writes", units::price)?);
        set(&mut config.prices.thousand_reads, prices.value("thousand_reads", units::price)?);
        set(&mut config.upkeep_interval, upkeep.value("interval", units::timeout)?);
        set(&mut config.scrub_rate, upkeep.value("scrub_rate", units::rate)?);
        [cache, upload, download, control, prices, upkeep].iter().try_for_each(Table::finish)?;
        Ok(Self {
            node: config,
            #[cfg(feature = "mirror")]
            mirror,
        })
    }
}

fn by_name<T>(parent: Table, parse: fn(Table) -> Result<T>) -> Result<BTreeMap<String, T>> {
    parent.named_tables()?.into_iter().map(|(name, table)| Ok((name, parse(table)?))).collect()
}

fn set<T>(setting: &mut T, value: Option<T>) {
    if let Some(value) = value {
        *setting = value;
    }
}

fn key(mut table: Table) -> Result<SecretKey> {
    let key = table.file("file", SecretKey::from_base64)?;
    table.finish()?;
    key.ok_or_else(|| table.error("it needs a file"))
}

fn memory(text: &str) -> Result<u64> {
    match units::size(text)? {
        bytes if bytes < 4 << 20 => bail!(Config, "{text:?} is {bytes} bytes, and the least is \"4MiB\""),
        bytes => Ok(bytes),
    }
}

fn interval(text: &str) -> Result<Duration> {
    match units::timeout(text)? {
        time if time < Duration::from_millis(100) => bail!(Config, "{text:?} is too short; the least is \"100ms\""),
        time => Ok(time),
    }
}

#[cfg(test)]
mod tests {
    use coldlog_core::cache::CacheSettings;
    use coldlog_store::Location;

    use super::*;

    fn parse(text: &str) -> Result<Config> {
        ConfigFile::parse(&Document { path: Path::new("/etc/c.toml"), text }).map(|file| file.node)
    }

    #[test]
    fn settings_replace_the_defaults() {
        let config =
            parse("[stores.default]\r\nurl = 'S3A://b/p/'\r\n[cache]\r\ndisk = 0\r\n[upload]\r\nslots = '2'").unwrap();
        assert_eq!(config.default_store.location, Location::S3 { bucket: "b".into(), prefix: "p/".into() });
        assert_eq!((config.cache, config.upload.slots), (CacheSettings { memory: 256 << 20, disk: 0 }, 2));
        let relative = parse("stores.default.url = '보관 함'").unwrap();
        assert_eq!(relative.default_store.location, Location::Directory("/etc/보관 함".into()));
    }

    #[test]
    fn a_character_that_only_looks_right_is_named() {
        for (line, code) in [("url =\u{a0}'/a'", "U+00A0"), ("url = “/a”", "U+201C")] {
            assert!(parse(&format!("[stores.default]\n{line}")).unwrap_err().to_string().contains(code));
        }
    }

    #[test]
    fn a_secret_in_the_wrong_place_is_not_shown() {
        for rest in [
            "hush7BwcH/wcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwc=",
            "[clients.a]\nrole = 'read'\ntoken_file = 'hush0123456789abcdef0123456789abcdef'",
            "[stores.b]\nurl = 'AccountName=a;AccountKey=hush;BlobEndpoint=http://a.example'",
        ] {
            let error = parse(&format!("[stores.default]\nurl = '/a'\n{rest}")).unwrap_err().to_string();
            assert!(error.contains(", line ") && !error.contains("hush"), "{error}");
        }
    }

    #[test]
    fn a_mistake_is_named_with_its_line_and_remedy() {
        for (rest, expected) in [
            ("[cache]\nmemroy = 1", "line 4: cache.memroy: unknown key; did you mean `memory`?"),
            ("[cache]\ndisk = 'big'", "line 4: cache.disk: \"big\" is not a size; write one like"),
            ("[topics]\nmatch = 'a'", "line 3: topics: each should begin with [[topics]]"),
            ("[[topics]]\nstore = 'default'", "line 3: topics: it needs a match"),
            (
                "[[topics]]\nmatch = 'a'\nstore = 'defualt'",
                "line 5: topics.store: no store is named \"defualt\"; did you mean `default`?",
            ),
            ("[[topics]]\nmatch = 'a'\nencryption_key = 'k'", "line 5: topics.encryption_key: no key is named \"k\""),
            ("[[topics]]\nmatch = 'a'\ncompression = 'gzip'", "line 5: topics.compression: \"gzip\" should be"),
            ("[[topics]]\nmatch = 'a'\nretention = 0", "line 5: topics.retention: \"0\" would delete"),
            (
                "[[topics]]\nmatch = 'a'\nretention = '6m'",
                "line 5: topics.retention: \"6m\" could be minutes or months",
            ),
            ("[[topics]]\nmatch = '.*'", "line 4: topics.match: \".*\" looks like a regular expression"),
            (
                "[[topics]]\nretention_bytes = 1",
                "line 4: topics.retention_bytes: unknown key; did you mean `retention_size`?",
            ),
            ("colour = 1", "line 3: stores.default.colour: unknown key; the choices are `url`, `request_timeout`"),
            ("[stores.b]\nurl = 's3:/logs'", "line 4: stores.b.url: a store's URL needs two slashes"),
            ("[stores.b]\nurl = '~/logs'", "line 4: stores.b.url: \"~/logs\" is not expanded"),
            ("[keys.k]\nfile = '/no/such.key'", "line 4: keys.k.file: /no/such.key: No such file"),
            ("[cahce]", "line 3: cahce: unknown key; did you mean `cache`?"),
            ("[cache]\ndisk = 10GB", "line 4: disk: "),
            ("[upload]\nrate = 50", "line 4: upload.rate: \"50\" is 50 bytes a second, and the least is"),
            ("[control]\ndisk_floor = 0.1", "line 4: control.disk_floor: \"0.1\" should be from \"0%\""),
            ("[prices]\ngib_month = 'nan'", "line 4: prices.gib_month: \"nan\" should be a plain number"),
            ("[[topics]]\nmatch = 'a'\nquota = 0", "line 5: topics.quota: \"0\" would allow nothing"),
            ("[upload]\nslots = 0", "line 4: upload.slots: \"0\" should be a whole number from 1 to 256"),
        ] {
            let error = parse(&format!("[stores.default]\nurl = '/a'\n{rest}")).unwrap_err();
            assert!(error.to_string().starts_with(&format!("/etc/c.toml, {expected}")), "{error}");
        }
    }
}
