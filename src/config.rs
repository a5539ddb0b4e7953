//! Loads the configuration file. Each crate parses its own tables, and docs/reference/settings.md lists them.

use std::{collections::BTreeMap, path::Path};

use coldlog_common::{
    config::{Document, Mistake, Section, Spanned, Table, named, read_text},
    error::{Context, Kind, Result},
};
use coldlog_core::{
    config::{
        Config,
        access::{ClientSection, TlsSection, access},
        sections::{
            CacheSection, ControlSection, DownloadSection, KeySection, MaintenanceSection, PricesSection,
            UploadSection, encryption_key,
        },
        topics::{TopicSection, topic_rule},
    },
    policy::DEFAULT_STORE,
};
use coldlog_format::segment::Keyring;
use coldlog_kafka_client::{
    BrokerSettings,
    config::{BrokerSection, brokers},
};
#[cfg(feature = "mirror")]
use coldlog_mirror::config as mirror_tables;
use coldlog_store::{
    StoreSettings,
    config::{StoreSection, store_settings},
};
use serde::Deserialize;

/// The contents of the configuration file and of the files that it names.
#[derive(Clone, Debug, PartialEq)]
pub struct ConfigFile {
    /// The settings that sidecars, replay endpoints, mirrors and commands share.
    pub node: Config,
    /// The settings for connecting to brokers.
    pub brokers: BrokerSettings,
    /// The mirror's settings.
    #[cfg(feature = "mirror")]
    pub mirror: coldlog_mirror::MirrorSettings,
}

type Named<Keys> = BTreeMap<Spanned<String>, Section<Keys>>;

/// The top-level tables of the file.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Tables {
    stores: Named<StoreSection>,
    keys: Named<KeySection>,
    topics: Vec<Spanned<TopicSection>>,
    cache: Table<CacheSection>,
    upload: Table<UploadSection>,
    upkeep: Table<MaintenanceSection>,
    download: Table<DownloadSection>,
    control: Table<ControlSection>,
    prices: Table<PricesSection>,
    tls: Option<Section<TlsSection>>,
    clients: Named<ClientSection>,
    catalog: Option<Section<mirror_tables::CatalogSection>>,
    warehouse: Option<Section<StoreSection>>,
    registry: Option<Section<mirror_tables::ServerSection>>,
    brokers: Option<Section<BrokerSection>>,
    sources: Vec<Section<mirror_tables::SourceSection>>,
    tables: Vec<Section<mirror_tables::TableSection>>,
}

/// Placeholders that accept and ignore the mirror's tables, so that a build without the mirror can read the same
/// configuration file.
#[cfg(not(feature = "mirror"))]
mod mirror_tables {
    pub use serde::de::{
        IgnoredAny as CatalogSection, IgnoredAny as ServerSection, IgnoredAny as SourceSection,
        IgnoredAny as TableSection,
    };
}

impl ConfigFile {
    /// Returns the default settings, with one store.
    pub fn with_store(store: StoreSettings) -> Self {
        Self {
            node: Config::with_store(store),
            brokers: BrokerSettings::default(),
            #[cfg(feature = "mirror")]
            mirror: Default::default(),
        }
    }

    /// Reads and checks the file at `path`. This call blocks.
    pub fn load(path: &Path) -> Result<Self> {
        let text = read_text(path).context(path.display()).map_err(|error| error.with_kind(Kind::Config))?;
        Self::parse(&Document { path, text: &text })
    }

    /// Returns the settings that a mirror needs: its own, and those of the default store.
    #[cfg(feature = "mirror")]
    pub fn mirror_config(&self) -> coldlog_mirror::Config {
        coldlog_mirror::Config { mirror: self.mirror.clone(), default_store: self.node.default_store.clone() }
    }

    fn parse(document: &Document) -> Result<Self> {
        document.parse(|tables: Tables| {
            let node = tables.node_settings(document)?;
            let brokers = tables.brokers.as_ref().map(|table| brokers(table, document.directory()));
            let brokers = brokers.transpose()?.unwrap_or_default();
            Ok(Self {
                node,
                #[cfg(feature = "mirror")]
                mirror: tables.mirror_settings(document.directory(), brokers.clone())?,
                brokers,
            })
        })
    }
}

impl Tables {
    fn node_settings(&self, document: &Document) -> Result<Config, Mistake> {
        let directory = document.directory();
        let mut other_stores = named(&self.stores, |table| store_settings(table, directory))?;
        let Some(default_store) = other_stores.remove(DEFAULT_STORE) else {
            return Err(Mistake::in_file("the file has no default store; add a [stores.default] table with a url"));
        };
        let mut config = Config {
            other_stores,
            keys: Keyring(named(&self.keys, |table| encryption_key(table, directory))?),
            access: access(self.tls.as_ref(), &self.clients, directory)?,
            ..Config::with_store(default_store)
        };
        config.policies.rules =
            self.topics.iter().map(|table| topic_rule(table, &config, document)).collect::<Result<_, _>>()?;
        self.cache.apply(&mut config)?;
        self.upload.apply(&mut config)?;
        self.upkeep.apply(&mut config)?;
        self.download.apply(&mut config)?;
        self.control.apply(&mut config)?;
        self.prices.apply(&mut config)?;
        Ok(config)
    }

    #[cfg(feature = "mirror")]
    fn mirror_settings(
        &self,
        directory: &Path,
        brokers: BrokerSettings,
    ) -> Result<coldlog_mirror::MirrorSettings, Mistake> {
        use mirror_tables::{catalog, registry, sources, table_rules};

        let warehouse = self.warehouse.as_ref().filter(|table| !table.get_ref().is_empty());
        Ok(coldlog_mirror::MirrorSettings {
            catalog: self.catalog.as_ref().map(|table| catalog(table, directory)).transpose()?.unwrap_or_default(),
            warehouse: warehouse.map(|table| store_settings(table, directory)).transpose()?,
            registry: self.registry.as_ref().map(|table| registry(table, directory)).transpose()?.unwrap_or_default(),
            brokers,
            sources: sources(&self.sources, directory)?,
            tables: table_rules(&self.tables)?,
        })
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
    fn an_unquoted_number_keeps_its_spelling() {
        for name in ["1.10", "2024_01", "1_0.0_1", "1E3", "0xA_b", "-0", "inf", "true"] {
            let config = parse(&format!("stores.default.url = '/a'\n[[topics]]\nmatch = {name} # é")).unwrap();
            assert_eq!(config.policies.rules[0].pattern.as_str(), name);
        }
    }

    #[test]
    fn a_number_may_have_underscores() {
        let config =
            parse("stores.default.url = '/a'\ncache.disk = 1_000\nupload.slots = 1_0\nprices.gib_month = 0.000_5");
        let config = config.unwrap();
        assert_eq!((config.cache.disk, config.upload.slots, config.prices.gib_month), (1000, 10, 0.0005));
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
            "[keys]\nk = 'hush'",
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
            ("[topics]\nmatch = 'a'", "line 3: topics: each entry must begin with [[topics]]"),
            ("[[topics]]\nstore = 'default'", "line 3: topics: the table needs a match"),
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
            ("[[cache]]\ndisk = 1", "line 3: cache: this must be a table"),
            ("[stores]\nb = ['/b']", "line 4: stores.b: this must be a table"),
            ("[cache]\ndisk = [1]", "line 4: cache.disk: this must be a single value"),
            ("[cache]\ndisk = 2026-01-01", "line 4: cache.disk: a date or a time must be in quotes"),
            ("[stores]\nb = 1", "line 4: stores.b: this must be a table"),
            ("[stores.'a b']\nurl = '/b'", "line 3: stores.a b: a name must have"),
            ("user = 'me'", "line 3: stores.default.user: only an HDFS store has this setting"),
            ("[[topics]]\nmatch = 'a'\n[[topics]]\nquota = '1GB'", "line 5: topics: the table needs a match"),
            ("[cahce]", "line 3: cahce: unknown key; did you mean `cache`?"),
            ("[cache]\ndisk = 10GB", "line 4: disk: "),
            ("[upload]\nrate = 50", "line 4: upload.rate: \"50\" is 50 bytes a second, and the minimum is"),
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
