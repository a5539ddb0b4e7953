//! Which of Debezium's topics make up a database, and what their tables are called.

use std::collections::{BTreeMap, BTreeSet};

use coldlog_format::kafka::Topic;

use crate::{
    TableName,
    plan::Plan,
    rows::Value,
    settings::{OnError, Options, TableRule},
};

const HEARTBEAT_PREFIX: &str = "__debezium-heartbeat.";
pub const TRANSACTIONS: &str = "transaction";
pub const MESSAGES: &str = "message";

/// Tables that advance together.
#[derive(Clone, PartialEq)]
pub struct Database {
    /// Debezium's `topic.prefix`.
    pub prefix: String,
    pub tables: Vec<Captured>,
    /// With none there is one table, and transactions are not followed.
    pub meta: Option<TableName>,
}

#[derive(Clone, PartialEq)]
pub struct Captured {
    pub topic: Topic,
    /// Of its current state.
    pub name: TableName,
    pub rule: TableRule,
}

pub fn log_of(state: &TableName) -> TableName {
    state.with_suffix("changes")
}

pub fn view_of(state: &TableName) -> TableName {
    state.with_suffix("live")
}

/// The prefix, the schema and the table.
pub fn parts(topic: &Topic) -> Option<[&str; 3]> {
    let (rest, table) = topic.as_str().rsplit_once('.').filter(|_| !topic.as_str().starts_with(HEARTBEAT_PREFIX))?;
    let (prefix, schema) = rest.rsplit_once('.')?;
    Some([prefix, schema, table]).filter(|parts| !parts.contains(&""))
}

fn name(prefix: &str, table: &str) -> TableName {
    let plain = |text: &str| text.replace(['.', '-'], "_");
    TableName { namespace: vec![plain(prefix)], table: plain(table) }
}

/// Debezium replaces each UTF-16 unit that a topic's name cannot have.
pub fn topic(prefix: &str, rest: &str) -> Option<Topic> {
    let legal = |unit: u16| u8::try_from(unit).ok().filter(|c| c.is_ascii_alphanumeric() || b"._-".contains(c));
    let rest: String = rest.encode_utf16().map(|unit| legal(unit).map_or('_', char::from)).collect();
    Topic::new(&format!("{prefix}.{rest}")).ok()
}

impl Database {
    pub fn topic(&self, rest: &str) -> Option<Topic> {
        topic(&self.prefix, rest)
    }

    pub fn heartbeats(&self) -> Option<Topic> {
        Topic::new(&format!("{HEARTBEAT_PREFIX}{}", self.prefix)).ok()
    }

    pub fn names(&self) -> impl Iterator<Item = TableName> {
        let of_tables =
            self.tables.iter().flat_map(|table| [table.name.clone(), log_of(&table.name), view_of(&table.name)]);
        of_tables.chain(self.meta.clone())
    }
}

fn refusal(options: &Options, rule: &TableRule) -> Option<String> {
    let unfit = [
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
    unfit
        .into_iter()
        .find(|(_, is_used)| *is_used)
        .map(|(what, _)| format!("{what} does not go with the format debezium"))
}

/// Of the topics that a glob matches, those that are no table's are left out.
pub fn plans(options: &Options, topics: &[(Topic, TableRule)], is_named: impl Fn(&Topic) -> bool) -> Vec<Plan> {
    let prefixes: BTreeSet<&str> = topics.iter().filter_map(|(topic, _)| Some(parts(topic)?[0])).collect();
    let is_companion = |topic: &Topic| match topic.as_str().rsplit_once('.') {
        Some((prefix, TRANSACTIONS | MESSAGES)) => prefixes.contains(prefix),
        _ => topic.as_str().starts_with(HEARTBEAT_PREFIX),
    };
    let mut databases = BTreeMap::<_, Database>::new();
    let mut plans = Vec::new();
    for (topic, rule) in topics.iter().filter(|(topic, _)| !is_companion(topic)) {
        let Some([prefix, schema, table]) = parts(topic) else {
            let clash = Some(format!("{topic} is not PREFIX.SCHEMA.TABLE, as Debezium names a table's topic"));
            let plan = Plan {
                name: TableName::of(topic),
                topics: vec![topic.clone()],
                rule: rule.clone(),
                database: None,
                clash,
            };
            plans.extend(is_named(topic).then_some(plan));
            continue;
        };
        let table = if schema == "public" { table.into() } else { format!("{schema}_{table}") };
        let database = databases.entry((prefix, options.per_table.then_some(topic))).or_insert_with(|| Database {
            prefix: prefix.into(),
            tables: Vec::new(),
            meta: (!options.per_table).then(|| name(prefix, "meta_log")),
        });
        let name = rule.name.clone().unwrap_or_else(|| name(prefix, &table));
        database.tables.push(Captured { topic: topic.clone(), name, rule: rule.clone() });
    }
    plans.extend(databases.into_values().map(|database| Plan {
        name: database.meta.clone().unwrap_or_else(|| database.tables[0].name.clone()),
        topics: database.tables.iter().map(|table| table.topic.clone()).collect(),
        rule: TableRule {
            allows_plaintext: database.tables.iter().any(|table| table.rule.allows_plaintext),
            ..TableRule::default()
        },
        clash: database.tables.iter().find_map(|table| refusal(options, &table.rule)),
        database: Some(database),
    }));
    plans
}
