//! Parses a `[[topics]]` table of the configuration file.

use std::collections::BTreeMap;

use coldlog_common::{
    config::{Document, Mistake, Setting, Spanned, unknown_key},
    error::{Result, bail},
    units::suggestion,
};

use super::Config;
use crate::policy::{DEFAULT_STORE, KeyedSettings, Pattern, Policy, Rule, header_name};

/// A `[[topics]]` table. It is a map and not a struct, so that the file and `coldlog policy set` can both parse each
/// key with `Policy::set`.
pub type TopicSection = BTreeMap<Spanned<String>, Setting>;

/// Converts a `[[topics]]` table, and checks that `config` has the store and the key that it names.
pub fn topic_rule(table: &Spanned<TopicSection>, config: &Config, document: &Document) -> Result<Rule, Mistake> {
    let stores: Vec<&str> = config.other_stores.keys().map(String::as_str).chain([DEFAULT_STORE]).collect();
    let keys: Vec<&str> = config.keys.0.keys().map(String::as_str).collect();
    let mut pattern = None;
    let mut policy = Policy::default();
    for (key, setting) in table.get_ref() {
        match key.get_ref().as_str() {
            "match" => pattern = setting.parse(Pattern::new)?,
            "store" => setting.parse_into(&mut policy.store, |name| existing_name("store", name, &stores))?,
            // This key bypasses `Policy::set`, where "none" turns encryption off. In the file, "none" is an ordinary
            // name of an encryption key.
            "encryption_key" => policy.encryption_key = setting.parse(|name| existing_name("key", name, &keys))?,
            "index_headers" => policy.indexed.headers.extend(setting.parse_list(header_name)?.unwrap_or_default()),
            name if Policy::KEYS.contains(&name) => drop(setting.parse(|text| policy.set(name, text))?),
            name => return Err(Mistake::at(key, unknown_key(name, ["match"].iter().chain(Policy::KEYS).copied()))),
        }
    }
    let pattern =
        pattern.ok_or_else(|| Mistake::at(table, "the table needs a match, such as \"*\" for every topic"))?;
    Ok(Rule { pattern, line: document.line_number(&table.span()), policy })
}

fn existing_name(kind: &str, name: &str, names: &[&str]) -> Result<String> {
    if !names.contains(&name) {
        bail!(Config, "no {kind} is named {name:?}; {}", suggestion(name, names.iter().copied()));
    }
    Ok(name.into())
}
