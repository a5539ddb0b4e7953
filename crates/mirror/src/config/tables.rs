//! Parses the `[[tables]]` sections of the configuration file, which say how topics become Iceberg tables.

use coldlog_common::{
    config::{Mistake, Section, Setting},
    error::{Result, bail},
    units,
};
use coldlog_core::policy::Pattern;
use serde::Deserialize;

use crate::{
    Declared, Filter, Partitioning, TableName,
    rows::{
        RESCUED,
        paths::below,
        transform::{TIMESTAMP, is_built_in},
    },
    settings::{Format, HISTORY_BYTES, NUMERIC_PROPERTIES, OnError, Rename, TableRule, TimeUnit},
};

/// One `[[tables]]` section.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TableSection {
    topics: Setting,
    name: Setting,
    format: Setting,
    schema: Setting,
    rename: Setting,
    drop: Setting,
    filter: Setting,
    event_time: Setting,
    event_time_unit: Setting,
    partition_by: Setting,
    on_error: Setting,
    allow_plaintext: Setting,
    properties: Setting,
}

/// Converts the `[[tables]]` sections to rules, in order.
pub fn table_rules(tables: &[Section<TableSection>]) -> Result<Vec<TableRule>, Mistake> {
    let mut rules: Vec<TableRule> = Vec::new();
    for table in tables {
        let rule = table_rule(table)?;
        if rule.name.is_some() && rules.iter().any(|earlier| earlier.name == rule.name) {
            return Err(Mistake::at(
                table,
                "an earlier [[tables]] entry has this name; list all the topics in one entry",
            ));
        }
        rules.push(rule);
    }
    Ok(rules)
}

fn table_rule(table: &Section<TableSection>) -> Result<TableRule, Mistake> {
    let section = table.get_ref();
    let mut rule = TableRule {
        topics: section.topics.parse_list(Pattern::new)?.unwrap_or_default(),
        name: section.name.parse(TableName::parse)?,
        format: section.format.parse(Format::parse)?.unwrap_or_default(),
        declared: section.schema.parse_pairs(declared)?,
        renames: section.rename.parse_pairs(rename)?,
        drops: section.drop.parse_list(droppable)?.unwrap_or_default(),
        filter: section.filter.parse(Filter::parse)?,
        event_time: section.event_time.parse(event_time)?,
        event_time_unit: section.event_time_unit.parse(TimeUnit::parse)?,
        partition_by: section.partition_by.parse_list(Partitioning::parse)?,
        on_error: section.on_error.parse(OnError::parse)?.unwrap_or_default(),
        allows_plaintext: section.allow_plaintext.parse(units::boolean)?.unwrap_or_default(),
        properties: section.properties.parse_pairs(property)?.into_iter().collect(),
    };
    if rule.topics.is_empty() {
        return Err(Mistake::at(table, "the table needs topics, such as [\"orders\", \"refunds.*\"]"));
    }
    let is_new_name = |path: &str| rule.renames.iter().any(|rename| rename.new_path().eq_ignore_ascii_case(path));
    if let Some(rename) = rule.renames.iter().find(|rename| is_new_name(&rename.path)) {
        return Err(Mistake::at(
            table,
            format_args!("rename has `{}` both as an old name and as a new one", rename.path),
        ));
    }
    // Inner fields are renamed first, so that every path refers to the record's original names.
    rule.renames.sort_by_key(|rename| std::cmp::Reverse(rename.path.len()));
    Ok(rule)
}

fn rename(path: &str, name: &str) -> Result<Rename> {
    if name.is_empty() || name.contains('.') || name.to_lowercase().starts_with("kafka_") {
        bail!(Config, "a new name must not contain a dot, or begin with kafka_ in any letter case");
    }
    Ok(Rename { path: path.into(), name: name.into() })
}

fn declared(path: &str, kind: &str) -> Result<Declared> {
    if is_built_in(path) {
        bail!(Config, "{path} is one of the mirror's own columns; to declare a field of this name, rename it");
    }
    Declared::parse(path, kind)
}

fn event_time(path: &str) -> Result<String> {
    if is_built_in(path) && below(path, TIMESTAMP) != Some("") {
        bail!(Config, "{path} is one of the mirror's own columns; name a field of the record, or {TIMESTAMP}");
    }
    Ok(path.into())
}

fn droppable(path: &str) -> Result<String> {
    let column = path.to_lowercase();
    if ["kafka_topic", "kafka_partition", "kafka_offset", TIMESTAMP].contains(&column.as_str()) {
        bail!(Config, "{path} identifies a row's record, so it cannot be dropped");
    }
    if column == RESCUED {
        bail!(
            Config,
            "{path} keeps the values that fit no other column, so it cannot be dropped; drop those fields by name"
        );
    }
    Ok(path.into())
}

fn property(name: &str, value: &str) -> Result<(String, String)> {
    if name == "format-version" || name.starts_with("coldlog.") && name != HISTORY_BYTES {
        bail!(Config, "the mirror manages this property itself; remove it");
    }
    let digits = value.replace('_', "");
    let is_number = digits.parse::<u64>().is_ok();
    if NUMERIC_PROPERTIES.contains(&name) && !is_number {
        bail!(Config, "{value:?} must be a whole number, with no unit");
    }
    // Engines cannot parse underscores in Iceberg's numeric properties. Any other value is kept as typed.
    let is_setting = ["read.", "write.", "commit.", "history.", "coldlog."].iter().any(|it| name.starts_with(it));
    Ok((name.into(), if is_number && is_setting { digits } else { value.into() }))
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use coldlog_common::config::Document;

    use super::*;

    #[derive(Deserialize)]
    struct File {
        tables: Vec<Section<TableSection>>,
    }

    fn parse(keys: &str) -> Result<TableRule> {
        let text = format!("[[tables]]\ntopics = [2024_01]\n{keys}");
        let rules = Document { path: Path::new("c.toml"), text: &text }.parse(|file: File| table_rules(&file.tables));
        Ok(rules?.remove(0))
    }

    #[test]
    fn the_mirrors_own_columns_are_reserved_in_any_letter_case() {
        for (keys, expected) in [
            ("rename.a = 'kafka_x'", "begin with kafka_"),
            ("rename.a = 'KAFKA_x'", "begin with kafka_"),
            ("rename.a = '\u{212a}afka_offset'", "begin with kafka_"),
            ("schema.kafka_offset = 'string'", "own columns"),
            ("schema.Kafka_Offset = 'string'", "own columns"),
            ("schema.KAFKA_HEADERS.key = 'long'", "own columns"),
            ("event_time = 'KAFKA_offset'", "own columns"),
            ("drop = 'KAFKA_offset'", "cannot be dropped"),
            ("drop = 'Kafka_Rescued'", "cannot be dropped"),
        ] {
            let error = parse(keys).unwrap_err().to_string();
            assert!(error.contains("line 3") && error.contains(expected), "{error}");
        }
        let rule = parse("rename.KAFKA_x = 'x'\nschema.Kafka_Lag = 'long'\nevent_time = 'KAFKA_TIMESTAMP'").unwrap();
        assert_eq!((&*rule.renames[0].name, &*rule.declared[0].path), ("x", "Kafka_Lag"));
    }

    #[test]
    fn only_a_numeric_setting_loses_its_underscores() {
        let rule = parse("properties = { write.parquet.page-size-bytes = 1_000, month = 2024_01 }").unwrap();
        assert_eq!(rule.topics[0].as_str(), "2024_01");
        assert_eq!([&rule.properties["write.parquet.page-size-bytes"], &rule.properties["month"]], ["1000", "2024_01"]);
    }
}
