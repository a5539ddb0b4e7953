//! What the configuration file and the flags say to a mirror.

mod catalog;
mod choice;
mod sources;
mod time_unit;

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use coldlog_common::{
    error::{Result, bail},
    host_port::HostPort,
};
use coldlog_core::policy::Pattern;
use coldlog_format::kafka::Topic;
pub use coldlog_kafka_client::{BrokerSettings, Login, Mechanism, Secret};
use coldlog_store::StoreSettings;
use url::Url;

use self::choice::choose;
pub use self::{
    catalog::{CatalogSettings, CatalogUrl},
    sources::{ConnectSettings, DatabaseAddress, DatabaseSettings, SourceSettings},
    time_unit::TimeUnit,
};
use crate::{
    iceberg::{catalog::TableName, partitioning::Partitioning},
    rows::{Declared, Filter},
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
// RENAME MirrorSettings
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
pub struct MirrorOptions {
    pub name: String,
    pub topics: Vec<Pattern>,
    pub catalog: CatalogOptions,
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
pub struct CatalogOptions {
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

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Share {
    /// From 0.
    index: i32,
    count: i32,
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

impl CatalogOptions {
    pub fn catalog_url(&self, settings: &Settings) -> CatalogUrl {
        let trial = self.data_dir.join("catalog.db");
        let trial = || CatalogUrl::Sqlite(std::path::absolute(&trial).unwrap_or(trial.clone()));
        self.catalog.as_ref().or(settings.catalog.url.as_ref()).cloned().unwrap_or_else(trial)
    }
}

/// Returns the first rule that matches the topic.
pub fn matching_rule<'a>(rules: &'a [TableRule], topic: &Topic) -> Option<&'a TableRule> {
    rules.iter().find(|rule| rule.topics.iter().any(|pattern| pattern.matches(topic.as_str())))
}
