//! Parses the small tables of the configuration file.

use std::{path::Path, time::Duration};

use coldlog_common::{
    config::{Mistake, Section, Setting},
    error::{Result, bail},
    units,
};
use coldlog_format::segment::SecretKey;
use serde::Deserialize;

use super::Config;

/// The `[cache]` table.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct CacheSection {
    memory: Setting,
    disk: Setting,
}

impl CacheSection {
    /// Replaces the defaults in `config` with the table's values.
    pub fn apply(&self, config: &mut Config) -> Result<(), Mistake> {
        self.memory.parse_into(&mut config.cache.memory, cache_memory)?;
        self.disk.parse_into(&mut config.cache.disk, units::size)
    }
}

/// The `[upload]` table.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct UploadSection {
    slots: Setting,
    timeout: Setting,
    rate: Setting,
}

impl UploadSection {
    /// Replaces the defaults in `config` with the table's values.
    pub fn apply(&self, config: &mut Config) -> Result<(), Mistake> {
        self.slots.parse_into(&mut config.upload.slots, |text| units::count(text, 256))?;
        self.timeout.parse_into(&mut config.upload.timeout, units::timeout)?;
        self.rate.parse_into(&mut config.control.rates.upload, units::rate_limit)
    }
}

/// The `[download]` table.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DownloadSection {
    rate: Setting,
}

impl DownloadSection {
    /// Replaces the defaults in `config` with the table's values.
    pub fn apply(&self, config: &mut Config) -> Result<(), Mistake> {
        self.rate.parse_into(&mut config.control.rates.download, units::rate_limit)
    }
}

/// The `[control]` table.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ControlSection {
    interval: Setting,
    disk_floor: Setting,
}

impl ControlSection {
    /// Replaces the defaults in `config` with the table's values.
    pub fn apply(&self, config: &mut Config) -> Result<(), Mistake> {
        self.interval.parse_into(&mut config.control.interval, control_interval)?;
        self.disk_floor.parse_into(&mut config.control.disk_floor, units::percentage)
    }
}

/// The `[prices]` table.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PricesSection {
    gib_month: Setting,
    thousand_writes: Setting,
    thousand_reads: Setting,
}

impl PricesSection {
    /// Replaces the defaults in `config` with the table's values.
    pub fn apply(&self, config: &mut Config) -> Result<(), Mistake> {
        self.gib_month.parse_into(&mut config.prices.gib_month, units::price)?;
        self.thousand_writes.parse_into(&mut config.prices.thousand_writes, units::price)?;
        self.thousand_reads.parse_into(&mut config.prices.thousand_reads, units::price)
    }
}

/// The `[upkeep]` table.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct MaintenanceSection {
    interval: Setting,
    scrub_rate: Setting,
}

impl MaintenanceSection {
    /// Replaces the defaults in `config` with the table's values.
    pub fn apply(&self, config: &mut Config) -> Result<(), Mistake> {
        self.interval.parse_into(&mut config.maintenance_interval, units::timeout)?;
        self.scrub_rate.parse_into(&mut config.scrub_rate, units::rate)
    }
}

/// A `[keys.NAME]` table.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct KeySection {
    file: Setting,
}

/// Reads the encryption key that a `[keys.NAME]` table names, relative to `directory`.
pub fn encryption_key(table: &Section<KeySection>, directory: &Path) -> Result<SecretKey, Mistake> {
    let key = table.get_ref().file.parse_file(directory, SecretKey::from_base64)?;
    key.ok_or_else(|| Mistake::at(table, "the table needs a file"))
}

fn cache_memory(text: &str) -> Result<u64> {
    match units::size(text)? {
        bytes if bytes < 4 << 20 => bail!(Config, "{text:?} is {bytes} bytes, and the minimum is \"4MiB\""),
        bytes => Ok(bytes),
    }
}

fn control_interval(text: &str) -> Result<Duration> {
    match units::timeout(text)? {
        time if time < Duration::from_millis(100) => bail!(Config, "{text:?} is too short; the minimum is \"100ms\""),
        time => Ok(time),
    }
}
