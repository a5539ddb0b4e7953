//! Groups Debezium's topics into one plan for each database.

use std::collections::{BTreeMap, BTreeSet};

use coldlog_format::kafka::Topic;

use super::TablePlan;
use crate::{
    cdc::names::{CapturedTable, Database, HEARTBEAT_PREFIX, MESSAGES, TRANSACTIONS, split_topic, table_name},
    iceberg::catalog::TableName,
    rows::Value,
    settings::{MirrorOptions, OnError, TableRule},
};

fn unsupported_setting(options: &MirrorOptions, rule: &TableRule) -> Option<String> {
    let unsupported = [
        ("--share", !options.share.is_whole()),
        ("--on-error table", options.on_error == Some(OnError::Table)),
        ("filter", rule.filter.is_some()),
        ("event_time", rule.event_time.is_some()),
        ("partition_by", rule.partition_by.is_some()),
        ("a path inside a column", rule.declared.iter().any(|it| it.path.contains('.'))),
        (
            "a unit for timestamptz",
            rule.declared.iter().any(|it| it.unit.is_some() && matches!(it.sample, Value::Timestamptz(_))),
        ),
        ("the type json", rule.declared.iter().any(|it| it.sample == Value::JsonText)),
    ];
    unsupported
        .into_iter()
        .find(|(_, is_used)| *is_used)
        .map(|(setting, _)| format!("{setting} cannot be used with the format debezium"))
}

/// Returns the plans for Debezium's topics.
///
/// Heartbeat, transaction and message topics get no table. Any other topic that is not named `PREFIX.SCHEMA.TABLE` gets
/// a plan with an error if `is_named` accepts it, and is ignored if only a glob matched it.
pub fn plans(
    options: &MirrorOptions,
    topics: &[(Topic, TableRule)],
    is_named: impl Fn(&Topic) -> bool,
) -> Vec<TablePlan> {
    let prefixes: BTreeSet<&str> = topics.iter().filter_map(|(topic, _)| Some(split_topic(topic)?[0])).collect();
    let is_companion = |topic: &Topic| match topic.as_str().rsplit_once('.') {
        Some((prefix, TRANSACTIONS | MESSAGES)) => prefixes.contains(prefix),
        _ => topic.as_str().starts_with(HEARTBEAT_PREFIX),
    };
    let mut databases = BTreeMap::<_, Database>::new();
    let mut plans = Vec::new();
    for (topic, rule) in topics.iter().filter(|(topic, _)| !is_companion(topic)) {
        let Some([prefix, schema, table]) = split_topic(topic) else {
            let clash = Some(format!("{topic} is not PREFIX.SCHEMA.TABLE, as Debezium names a table's topic"));
            let plan = TablePlan {
                name: TableName::of(topic),
                topics: vec![topic.clone()],
                rule: rule.clone(),
                database: None,
                config_error: clash,
            };
            plans.extend(is_named(topic).then_some(plan));
            continue;
        };
        let table = if schema == "public" { table.into() } else { format!("{schema}_{table}") };
        let database = databases.entry((prefix, options.per_table.then_some(topic))).or_insert_with(|| Database {
            prefix: prefix.into(),
            tables: Vec::new(),
            meta: (!options.per_table).then(|| table_name(prefix, "meta_log")),
        });
        let name = rule.name.clone().unwrap_or_else(|| table_name(prefix, &table));
        database.tables.push(CapturedTable { topic: topic.clone(), name, rule: rule.clone() });
    }
    plans.extend(databases.into_values().map(|database| TablePlan {
        name: database.meta.clone().unwrap_or_else(|| database.tables[0].name.clone()),
        topics: database.tables.iter().map(|table| table.topic.clone()).collect(),
        rule: TableRule {
            allows_plaintext: database.tables.iter().any(|table| table.rule.allows_plaintext),
            ..TableRule::default()
        },
        config_error: database.tables.iter().find_map(|table| unsupported_setting(options, &table.rule)),
        database: Some(database),
    }));
    plans
}
