//! The mirror's settings from the configuration file and the command line.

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

/// The table property for the target size of data files.
pub const TARGET_FILE_BYTES: &str = "write.target-file-size-bytes";
/// The table property for the age at which snapshots expire.
pub const HISTORY_AGE_MS: &str = "history.expire.max-snapshot-age-ms";
/// The table property for the minimum number of snapshots to keep.
pub const HISTORY_MIN_SNAPSHOTS: &str = "history.expire.min-snapshots-to-keep";
/// The table property that limits the size of the snapshot history.
pub const HISTORY_BYTES: &str = "coldlog.history.max-bytes";
/// The table properties that the mirror reads as numbers.
pub const NUMERIC_PROPERTIES: [&str; 4] = [TARGET_FILE_BYTES, HISTORY_AGE_MS, HISTORY_MIN_SNAPSHOTS, HISTORY_BYTES];

/// The parts of the configuration file that a mirror is opened with.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    /// The mirror's own sections.
    pub mirror: MirrorSettings,
    /// The archive's default store, whose endpoint and credentials a warehouse can share.
    pub default_store: coldlog_store::StoreSettings,
}

/// The mirror's sections of the configuration file.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct MirrorSettings {
    /// The `[catalog]` section.
    pub catalog: CatalogSettings,
    /// The `[warehouse]` section, which configures the store that holds the tables' files.
    pub warehouse: Option<StoreSettings>,
    /// The `[registry]` section.
    pub registry: RegistrySettings,
    /// The settings for connecting to brokers.
    pub brokers: BrokerSettings,
    /// The `[[sources]]` sections.
    pub sources: Vec<SourceSettings>,
    /// The `[[tables]]` sections. The first one that matches a topic applies.
    pub tables: Vec<TableRule>,
}

/// The command-line options, which override the configuration file.
#[derive(Clone)]
pub struct MirrorOptions {
    /// The name that `coldlog status` shows.
    pub name: String,
    /// The topics to mirror. If empty, the topics of all rules are mirrored.
    pub topics: Vec<Pattern>,
    /// The location of the tables.
    pub catalog: CatalogOptions,
    /// The format of record values, which overrides that of every rule.
    pub format: Option<Format>,
    /// The URL of the schema registry.
    pub registry: Option<Url>,
    /// The bootstrap brokers.
    pub brokers: Vec<HostPort>,
    /// True if the mirror exits when it has caught up.
    pub once: bool,
    /// The time between commits.
    pub interval: Option<Duration>,
    /// The handling of bad records, which overrides that of every rule.
    pub on_error: Option<OnError>,
    /// The partitions that this mirror reads.
    pub share: Share,
    /// True if encrypted topics may be written to unencrypted files.
    pub allows_plaintext: bool,
    /// True if a gap in the archive is recorded and skipped.
    pub skip_gaps: bool,
    /// True if a missing or invalid schema makes a record bad instead of stopping its partition.
    pub skips_bad_schemas: bool,
    /// The bytes of memory that one record may take while it is written.
    pub max_record_memory: usize,
    /// True if mirroring continues after an unclean leader election has replaced mirrored records.
    pub accepts_divergence: bool,
    /// The time between updates of Debezium's current-state tables.
    pub apply_interval: Option<Duration>,
    /// True if each Debezium table advances independently of the others.
    pub per_table: bool,
    /// True if the source database and its connector are not checked.
    pub unchecked_source: bool,
}

/// The command-line options that locate the tables.
#[derive(Clone)]
pub struct CatalogOptions {
    /// The location of the catalog.
    pub catalog: Option<CatalogUrl>,
    /// The location of new tables, or a REST catalog's name for its warehouse.
    pub warehouse: Option<String>,
    /// The data directory, which holds the default catalog.
    pub data_dir: PathBuf,
}

/// The settings for connecting to a schema registry.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RegistrySettings {
    /// The URL of the registry.
    pub url: Option<Url>,
    /// The credentials for basic authentication.
    pub login: Option<Login>,
    /// The CA certificates that verify the server.
    pub ca: Option<String>,
}

/// One `[[tables]]` section, which says how topics become a table.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TableRule {
    /// The topics that the rule applies to.
    pub topics: Vec<Pattern>,
    /// The name of the table. If None, each topic gets its own table.
    pub name: Option<TableName>,
    /// The format of record values.
    pub format: Format,
    /// The columns whose types are configured instead of inferred.
    pub declared: Vec<Declared>,
    /// The fields to rename.
    pub renames: Vec<Rename>,
    /// The paths of the fields to leave out.
    pub drops: Vec<String>,
    /// The condition that a row must meet.
    pub filter: Option<Filter>,
    /// The path of the field that holds the event time.
    pub event_time: Option<String>,
    /// The unit of the event time, if that is a number.
    pub event_time_unit: Option<TimeUnit>,
    /// The table's partition fields, or None for the default.
    pub partition_by: Option<Vec<Partitioning>>,
    /// The handling of bad records.
    pub on_error: OnError,
    /// True if encrypted topics may be written to unencrypted files.
    pub allows_plaintext: bool,
    /// The Iceberg table properties to set.
    pub properties: BTreeMap<String, String>,
}

/// A field to rename.
#[derive(Clone, Debug, PartialEq)]
pub struct Rename {
    /// The dotted path of the field.
    pub path: String,
    /// The new name, without the parent's path.
    pub name: String,
}

/// The format of record values.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Format {
    /// Bytes that are stored without decoding.
    #[default]
    Raw,
    /// JSON, with or without Kafka Connect's envelope.
    Json,
    /// Avro with a schema registry.
    Avro,
    /// Protobuf with a schema registry.
    Protobuf,
    /// Debezium change events.
    Debezium,
}

/// The SQL dialect of a view.
#[derive(Clone, Copy, PartialEq)]
pub enum Dialect {
    /// Spark SQL.
    Spark,
    /// DuckDB's SQL.
    Duckdb,
}

/// The handling of a bad record.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum OnError {
    /// Write the record to the dead-letter table and continue.
    #[default]
    Table,
    /// Stop the partition at the record.
    Stop,
}

/// The subset of each topic's partitions that one of several mirrors reads.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Share {
    /// The number of the share, counted from 0.
    index: i32,
    count: i32,
}

impl Format {
    /// Parses a format's name.
    pub fn parse(text: &str) -> Result<Self> {
        choose(
            text,
            &[Self::Raw, Self::Json, Self::Avro, Self::Protobuf, Self::Debezium].map(|format| (format.name(), format)),
        )
    }

    /// Returns the name that flags and settings use.
    pub fn name(self) -> &'static str {
        ["raw", "json", "avro", "protobuf", "debezium"][self as usize]
    }
}

impl Dialect {
    /// Every dialect.
    pub const ALL: [Self; 2] = [Self::Spark, Self::Duckdb];

    /// Parses a dialect's name.
    pub fn parse(text: &str) -> Result<Self> {
        choose(text, &Self::ALL.map(|dialect| (dialect.name(), dialect)))
    }

    /// Returns the name that flags use.
    pub fn name(self) -> &'static str {
        ["spark", "duckdb"][self as usize]
    }
}

impl OnError {
    /// Parses `table` or `stop`.
    pub fn parse(text: &str) -> Result<Self> {
        choose(text, &[("table", Self::Table), ("stop", Self::Stop)])
    }
}

impl Share {
    /// The share that has every partition.
    pub const WHOLE: Self = Self { index: 0, count: 1 };

    /// Parses `K/N`, where K counts from 1.
    pub fn parse(text: &str) -> Result<Self> {
        match text.split_once('/').map(|(number, count)| (number.parse::<i32>(), count.parse())) {
            Some((Ok(number), Ok(count))) if (1..=count).contains(&number) => Ok(Self { index: number - 1, count }),
            _ => bail!(Config, "{text:?} should be K/N with K from 1 to N, such as 2/3"),
        }
    }

    /// Returns true if the share has every partition.
    pub fn is_whole(self) -> bool {
        self.count == 1
    }

    /// Returns true if the partition belongs to the share.
    pub fn has(self, partition: i32) -> bool {
        partition % self.count == self.index
    }
}

impl Rename {
    /// Returns the field's path after the rename.
    pub fn new_path(&self) -> String {
        self.path.rsplit_once('.').map_or(self.name.clone(), |(parent, _)| format!("{parent}.{}", self.name))
    }
}

impl CatalogOptions {
    /// Returns the catalog from the flag, else from the file, else `catalog.db` in the data directory.
    pub fn catalog_url(&self, settings: &MirrorSettings) -> CatalogUrl {
        let fallback = self.data_dir.join("catalog.db");
        let fallback = || CatalogUrl::Sqlite(std::path::absolute(&fallback).unwrap_or(fallback.clone()));
        self.catalog.as_ref().or(settings.catalog.url.as_ref()).cloned().unwrap_or_else(fallback)
    }
}

/// Returns the first rule that matches the topic.
pub fn matching_rule<'a>(rules: &'a [TableRule], topic: &Topic) -> Option<&'a TableRule> {
    rules.iter().find(|rule| rule.topics.iter().any(|pattern| pattern.matches(topic.as_str())))
}
