//! Parses settings by key. The configuration file and the overrides share this code, so they accept the same values.

use std::time::Duration;

use coldlog_common::{
    error::{Error, Kind, Result, bail},
    units,
    units::suggestion,
};

use super::{NO_KEY, Policy};

/// A pair of rate limits in stored bytes per second. 0 means no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TransferRates {
    /// The rate limit for uploads.
    pub upload: u64,
    /// The rate limit for downloads.
    pub download: u64,
}

/// A group of settings that can be set one key at a time from text.
pub trait KeyedSettings: Default {
    /// The keys that [`Self::set`] accepts.
    const KEYS: &[&str];

    /// Parses `text` and assigns it to the setting `key`.
    fn set(&mut self, key: &str, text: &str) -> Result<()>;

    /// Returns the error for a key that is not in [`Self::KEYS`].
    fn unknown_key(key: &str) -> Error {
        Error::new(Kind::Config, format!("unknown key; {}", suggestion(key, Self::KEYS.iter().copied())))
    }
}

impl KeyedSettings for TransferRates {
    const KEYS: &[&str] = &["upload_rate", "download_rate"];

    fn set(&mut self, key: &str, text: &str) -> Result<()> {
        match key {
            "upload_rate" => self.upload = units::rate_limit(text)?,
            "download_rate" => self.download = units::rate_limit(text)?,
            _ => return Err(Self::unknown_key(key)),
        }
        Ok(())
    }
}

impl KeyedSettings for Policy {
    const KEYS: &[&str] = &[
        "enabled",
        "store",
        "compression",
        "encryption_key",
        "index_keys",
        "index_headers",
        "retention",
        "retention_size",
        "keep_local",
        "keep_local_size",
        "keep_deleted",
        "upload_rate",
        "download_rate",
        "partition_upload_rate",
        "partition_download_rate",
        "quota",
        "over_quota",
        "mirror_rate",
        "mirror_record_rate",
        "mirror_skip_after_offsets",
        "mirror_skip_after_time",
    ];

    /// Sets one key. The caller must check that a store or an encryption key with the given name exists.
    fn set(&mut self, key: &str, text: &str) -> Result<()> {
        const ZERO_DELETES: &str = "would delete everything at once";
        const ZERO_SKIPS: &str = "would skip every record";
        match key {
            _ if text.is_empty() => bail!(Config, "the value is empty"),
            "enabled" => self.enabled = units::boolean(text)?,
            "store" => self.store = text.into(),
            "compression" => self.zstd = is_zstd(text)?,
            "encryption_key" => self.encryption_key = (text != NO_KEY).then(|| text.into()),
            "index_keys" => self.indexed.keys = units::boolean(text)?,
            "index_headers" if text == "none" => self.indexed.headers.clear(),
            "index_headers" => self.indexed.headers = text.split(',').map(header_name).collect::<Result<_>>()?,
            "retention" => self.retention.age = optional_limit(text, unambiguous_duration, ZERO_DELETES, "forever")?,
            "retention_size" => self.retention.bytes = optional_limit(text, size_with_unit, ZERO_DELETES, "forever")?,
            "keep_local" => self.keep_local.age = Some(units::duration(text)?),
            "keep_local_size" => self.keep_local.bytes = Some(units::size(text)?),
            "keep_deleted" => self.keep_deleted = Some(unambiguous_duration(text)?),
            "upload_rate" | "download_rate" => self.rates.set(key, text)?,
            "partition_upload_rate" => self.partition_rates.upload = units::rate_limit(text)?,
            "partition_download_rate" => self.partition_rates.download = units::rate_limit(text)?,
            "quota" => self.quota = optional_limit(text, size_with_unit, "would allow nothing", "none")?,
            "over_quota" => self.pauses_over_quota = is_pause(text)?,
            "mirror_rate" => self.mirror.byte_rate = units::rate_limit(text)?,
            "mirror_record_rate" if ["none", "unlimited"].contains(&text) => self.mirror.record_rate = 0,
            "mirror_record_rate" => self.mirror.record_rate = number(text.trim_end_matches("/s"))?,
            "mirror_skip_after_offsets" => {
                self.mirror.skip_after_offsets = optional_limit(text, number, ZERO_SKIPS, "never")?
            }
            "mirror_skip_after_time" => {
                self.mirror.skip_after_time = optional_limit(text, unambiguous_duration, ZERO_SKIPS, "never")?
            }
            _ => return Err(Self::unknown_key(key)),
        }
        Ok(())
    }
}

/// Parses the name of a header to index.
pub(crate) fn header_name(text: &str) -> Result<String> {
    let name = text.trim();
    if !(1..=255).contains(&name.len()) || name.contains(['=', ',', '[', ']', '"', '*']) {
        bail!(
            Config,
            "{text:?} is not a header's name; give whole names, as [\"a\", \"b\"] in the file and as a,b in `policy set`"
        );
    }
    Ok(name.into())
}

fn number(text: &str) -> Result<u64> {
    text.replace('_', "").parse().map_err(|_| Error::new(Kind::Config, format!("{text:?} should be a whole number")))
}

fn is_zstd(text: &str) -> Result<bool> {
    match text.to_lowercase().as_str() {
        "zstd" | "zstandard" => Ok(true),
        "none" | "off" | "false" | "uncompressed" => Ok(false),
        _ => bail!(Config, "{text:?} should be \"zstd\" or \"none\""),
    }
}

fn is_pause(text: &str) -> Result<bool> {
    match text.to_lowercase().as_str() {
        "pause" => Ok(true),
        "alert" => Ok(false),
        _ => bail!(Config, "{text:?} should be \"alert\" or \"pause\""),
    }
}

/// Parses a limit, or returns `None` for a word that means no limit. Zero is rejected.
fn optional_limit<T: Default + PartialEq>(
    text: &str,
    parse: fn(&str) -> Result<T>,
    effect_of_zero: &str,
    no_limit: &str,
) -> Result<Option<T>> {
    if [no_limit, "unlimited", "infinite", "-1"].contains(&text.to_lowercase().as_str()) {
        return Ok(None);
    }
    match parse(text)? {
        // Other software often uses 0 for "no limit", so a zero is probably a mistake.
        limit if limit == T::default() => bail!(Config, "{text:?} {effect_of_zero}; for no limit, write {no_limit:?}"),
        limit => Ok(Some(limit)),
    }
}

/// Parses a duration but rejects the unit `m`, because writing `6m` for six months would delete the topic's data.
fn unambiguous_duration(text: &str) -> Result<Duration> {
    if text.ends_with('m') { Err(units::minutes_or_months(text)) } else { units::duration(text) }
}

/// Parses a size but rejects a small number with no unit, because writing `500` for 500 GB would delete the topic's
/// data.
fn size_with_unit(text: &str) -> Result<u64> {
    match units::size(text)? {
        1..1_000_000 if text.ends_with(|c: char| c.is_ascii_digit()) => {
            bail!(Config, "{text:?} needs a unit, such as \"{text}GB\"")
        }
        bytes => Ok(bytes),
    }
}
