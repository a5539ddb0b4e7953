//! A `[[topics]]` table.

use std::time::Duration;

use super::{
    Config, set,
    table::{Table, advice},
    units,
};
use crate::{
    error::{Result, bail},
    policy::{DEFAULT_STORE, Keep, Pattern, Policy, Rule},
};

pub fn rule(mut table: Table, config: &Config) -> Result<Rule> {
    let stores: Vec<&str> = config.other_stores.keys().map(String::as_str).chain([DEFAULT_STORE]).collect();
    let keys: Vec<&str> = config.keys.0.keys().map(String::as_str).collect();
    let (pattern, mut policy) = (table.value("match", Pattern::new)?, Policy::default());
    set(&mut policy.enabled, table.value("enabled", units::boolean)?);
    set(&mut policy.store, table.value("store", |name| one_of("store", name, &stores))?);
    set(&mut policy.zstd, table.value("compression", compression)?);
    policy.encryption_key = table.value("encryption_key", |name| one_of("key", name, &keys))?;
    policy.retention = Keep {
        age: table.value("retention", |text| retention(text, plain_duration))?.flatten(),
        bytes: table.value("retention_size", |text| retention(text, size_with_unit))?.flatten(),
    };
    policy.keep_local =
        Keep { age: table.value("keep_local", units::duration)?, bytes: table.value("keep_local_size", units::size)? };
    policy.keep_deleted = table.value("keep_deleted", plain_duration)?;
    table.finish()?;
    let pattern = pattern.ok_or_else(|| table.error("it needs a match, such as \"*\" for every topic"))?;
    Ok(Rule { pattern, line: table.line(), policy })
}

fn one_of(what: &str, name: &str, names: &[&str]) -> Result<String> {
    if !names.contains(&name) {
        bail!(Config, "no {what} is named {name:?}; {}", advice(name, names.iter().copied()));
    }
    Ok(name.into())
}

fn compression(text: &str) -> Result<bool> {
    match text.to_lowercase().as_str() {
        "zstd" | "zstandard" => Ok(true),
        "none" | "off" | "false" | "uncompressed" => Ok(false),
        _ => bail!(Config, "{text:?} should be \"zstd\" or \"none\""),
    }
}

fn retention<T: Default + PartialEq>(text: &str, parse: fn(&str) -> Result<T>) -> Result<Option<T>> {
    if ["forever", "unlimited", "infinite", "-1"].contains(&text.to_lowercase().as_str()) {
        return Ok(None);
    }
    match parse(text)? {
        // Elsewhere 0 often means "no limit".
        limit if limit == T::default() => {
            bail!(Config, "{text:?} would delete everything at once; for no limit, write \"forever\"")
        }
        limit => Ok(Some(limit)),
    }
}

/// Someone who means six months and writes 6m would lose the topic.
fn plain_duration(text: &str) -> Result<Duration> {
    if text.ends_with('m') { Err(units::minutes_or_months(text)) } else { units::duration(text) }
}

/// Someone who means 500 GB and writes 500 would lose the topic.
fn size_with_unit(text: &str) -> Result<u64> {
    match units::size(text)? {
        1..1_000_000 if text.ends_with(|c: char| c.is_ascii_digit()) => {
            bail!(Config, "{text:?} needs a unit, such as \"{text}GB\"")
        }
        bytes => Ok(bytes),
    }
}
