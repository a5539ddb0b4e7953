//! What the configuration file and the flags say to a mirror.

use std::{collections::BTreeMap, fmt, path::PathBuf, time::Duration};

use coldlog_common::{
    error::{Result, bail},
    host_port::HostPort,
    units::advice,
};
use coldlog_core::{auth::scram::Hash, policy::Pattern};
use coldlog_store::StoreSettings;
use url::Url;
use zeroize::Zeroizing;

use super::{Declared, Filter, Partitioning, TableName};
pub use super::{
    catalog::settings::*,
    cdc::checks::{ConnectSettings, DatabaseAddress, DatabaseSettings, SourceSettings},
};

/// Table properties that the mirror goes by.
pub const TARGET_FILE_BYTES: &str = "write.target-file-size-bytes";
pub const HISTORY_AGE_MS: &str = "history.expire.max-snapshot-age-ms";
pub const HISTORY_LEAST: &str = "history.expire.min-snapshots-to-keep";
pub const HISTORY_BYTES: &str = "coldlog.history.max-bytes";
pub const NUMERIC_PROPERTIES: [&str; 4] = [TARGET_FILE_BYTES, HISTORY_AGE_MS, HISTORY_LEAST, HISTORY_BYTES];

/// The parts of the configuration file that a mirror is opened with.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    /// The mirror's own sections.
    pub mirror: Settings,
    /// The archive's default store, whose endpoint and credentials a warehouse can share.
    pub default_store: coldlog_store::StoreSettings,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings {
    pub catalog: CatalogSettings,
    pub warehouse: Option<StoreSettings>,
    pub registry: RegistrySettings,
    pub brokers: BrokerSettings,
    pub sources: Vec<SourceSettings>,
    pub tables: Vec<TableRule>,
}

/// The flags, which beat the file.
#[derive(Clone)]
pub struct Options {
    pub name: String,
    pub topics: Vec<Pattern>,
    pub place: Place,
    pub format: Option<Format>,
    pub registry: Option<Url>,
    pub brokers: Vec<HostPort>,
    pub once: bool,
    pub interval: Option<Duration>,
    pub on_error: Option<OnError>,
    pub share: Share,
    pub allows_plaintext: bool,
    pub skip_gaps: bool,
    pub skips_bad_schemas: bool,
    pub accepts_divergence: bool,
    pub apply_interval: Option<Duration>,
    pub per_table: bool,
    pub unchecked_source: bool,
}

/// The flags that say where tables are.
#[derive(Clone)]
pub struct Place {
    pub catalog: Option<CatalogUrl>,
    pub warehouse: Option<String>,
    pub data_dir: PathBuf,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct RegistrySettings {
    pub url: Option<Url>,
    pub login: Option<Login>,
    pub ca: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct BrokerSettings {
    pub bootstrap: Vec<HostPort>,
    pub tls: bool,
    pub ca: Option<String>,
    /// A certificate chain and its key, in PEM.
    pub identity: Option<(String, Secret)>,
    pub sasl: Option<(Mechanism, Login)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mechanism {
    Plain,
    Scram(Hash),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct TableRule {
    pub topics: Vec<Pattern>,
    /// With none, each topic has a table of its own.
    pub name: Option<TableName>,
    pub format: Format,
    pub declared: Vec<Declared>,
    pub renames: Vec<Rename>,
    pub drops: Vec<String>,
    pub filter: Option<Filter>,
    pub event_time: Option<String>,
    pub event_time_unit: Option<TimeUnit>,
    pub partition_by: Option<Vec<Partitioning>>,
    pub on_error: OnError,
    pub allows_plaintext: bool,
    pub properties: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rename {
    pub path: String,
    pub name: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Format {
    #[default]
    Raw,
    Json,
    Avro,
    Protobuf,
    Debezium,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Dialect {
    Spark,
    Duckdb,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum OnError {
    #[default]
    Table,
    Stop,
}

/// As the digits after the point that a microsecond has in it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TimeUnit {
    Seconds = 6,
    Milliseconds = 3,
    Microseconds = 0,
    Nanoseconds = -3,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Share {
    /// From 0.
    index: i32,
    count: i32,
}

/// Never shown, and wiped when dropped.
#[derive(Clone, PartialEq)]
pub struct Secret(Zeroizing<String>);

#[derive(Clone, Debug, PartialEq)]
pub struct Login {
    pub user: String,
    pub password: Secret,
}

fn choose<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T> {
    match choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text)) {
        Some((_, choice)) => Ok(*choice),
        None => bail!(Config, "{text:?} is unknown; {}", advice(text, choices.iter().map(|(name, _)| *name))),
    }
}

impl Format {
    pub fn parse(text: &str) -> Result<Self> {
        choose(
            text,
            &[Self::Raw, Self::Json, Self::Avro, Self::Protobuf, Self::Debezium].map(|format| (format.name(), format)),
        )
    }

    pub fn name(self) -> &'static str {
        ["raw", "json", "avro", "protobuf", "debezium"][self as usize]
    }
}

impl Dialect {
    pub const ALL: [Self; 2] = [Self::Spark, Self::Duckdb];

    pub fn parse(text: &str) -> Result<Self> {
        choose(text, &Self::ALL.map(|dialect| (dialect.name(), dialect)))
    }

    pub fn name(self) -> &'static str {
        ["spark", "duckdb"][self as usize]
    }
}

impl OnError {
    pub fn parse(text: &str) -> Result<Self> {
        choose(text, &[("table", Self::Table), ("stop", Self::Stop)])
    }
}

impl TimeUnit {
    pub fn parse(text: &str) -> Result<Self> {
        choose(
            text,
            &[("s", Self::Seconds), ("ms", Self::Milliseconds), ("us", Self::Microseconds), ("ns", Self::Nanoseconds)],
        )
    }
}

impl Mechanism {
    pub fn parse(text: &str) -> Result<Self> {
        choose(text, &[Self::Plain, Self::Scram(Hash::Sha256), Self::Scram(Hash::Sha512)].map(|one| (one.name(), one)))
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Plain => "PLAIN",
            Self::Scram(Hash::Sha256) => "SCRAM-SHA-256",
            Self::Scram(Hash::Sha512) => "SCRAM-SHA-512",
        }
    }
}

impl Share {
    pub const WHOLE: Self = Self { index: 0, count: 1 };

    pub fn parse(text: &str) -> Result<Self> {
        match text.split_once('/').map(|(own, count)| (own.parse::<i32>(), count.parse())) {
            Some((Ok(own), Ok(count))) if (1..=count).contains(&own) => Ok(Self { index: own - 1, count }),
            _ => bail!(Config, "{text:?} should be K/N with K from 1 to N, such as 2/3"),
        }
    }

    pub fn is_whole(self) -> bool {
        self.count == 1
    }

    pub fn has(self, partition: i32) -> bool {
        partition % self.count == self.index
    }
}

impl Rename {
    pub fn new_path(&self) -> String {
        self.path.rsplit_once('.').map_or(self.name.clone(), |(parent, _)| format!("{parent}.{}", self.name))
    }
}

impl Secret {
    pub fn new(text: &str) -> Self {
        Self(Zeroizing::new(text.into()))
    }

    pub fn token(text: &str) -> Result<Self> {
        if text.is_empty() || !text.bytes().all(|byte| byte.is_ascii_graphic()) {
            bail!(Config, "it should hold one token, in ASCII with no spaces");
        }
        Ok(Self::new(text))
    }

    pub fn text(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret")
    }
}

impl Login {
    pub fn parse(text: &str) -> Result<Self> {
        match text.split_once(':').filter(|_| !text.contains(char::is_control)) {
            Some((user, password)) if !password.is_empty() => {
                Ok(Self { user: user.into(), password: Secret::new(password) })
            }
            _ => bail!(Config, "it should hold one line, NAME:SECRET"),
        }
    }
}

impl Place {
    pub fn catalog_url(&self, settings: &Settings) -> CatalogUrl {
        let trial = self.data_dir.join("catalog.db");
        let trial = || CatalogUrl::Sqlite(std::path::absolute(&trial).unwrap_or(trial.clone()));
        self.catalog.as_ref().or(settings.catalog.url.as_ref()).cloned().unwrap_or_else(trial)
    }
}
