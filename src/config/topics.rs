//! A `[[topics]]` table.

use coldlog_common::{
    error::{Result, bail},
    units::advice,
};
use coldlog_core::policy::{DEFAULT_STORE, Pattern, Policy, Rule, Settings};

use super::{Config, table::Table};

pub fn rule(mut table: Table, config: &Config) -> Result<Rule> {
    let stores: Vec<&str> = config.other_stores.keys().map(String::as_str).chain([DEFAULT_STORE]).collect();
    let keys: Vec<&str> = config.keys.0.keys().map(String::as_str).collect();
    let pattern = table.value("match", Pattern::new)?;
    let mut policy = Policy::default();
    for &key in Policy::KEYS {
        table.value(key, |text| {
            match key {
                "store" => check_is_one_of("store", text, &stores)?,
                // Here even a key that is named "none" is a key.
                "encryption_key" => {
                    return check_is_one_of("key", text, &keys).map(|()| policy.encryption_key = Some(text.into()));
                }
                _ => {}
            }
            policy.set(key, text)
        })?;
    }
    table.finish()?;
    let pattern = pattern.ok_or_else(|| table.error("it needs a match, such as \"*\" for every topic"))?;
    Ok(Rule { pattern, line: table.line(), policy })
}

fn check_is_one_of(what: &str, name: &str, names: &[&str]) -> Result<()> {
    if !names.contains(&name) {
        bail!(Config, "no {what} is named {name:?}; {}", advice(name, names.iter().copied()));
    }
    Ok(())
}
