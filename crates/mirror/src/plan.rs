//! Which topics go to which table.

use std::collections::{BTreeMap, BTreeSet};

use coldlog_common::error::{Error, Kind};
use coldlog_core::policy::Pattern;
use coldlog_format::kafka::Topic;

use super::{
    TableName,
    board::Counts,
    cdc::{self, Database},
    layout::Layout,
    rows::transform,
    rule_checks,
    settings::{Format, Options, TableRule},
    table::Table,
};

#[derive(Clone, PartialEq)]
pub struct Plan {
    pub name: TableName,
    pub topics: Vec<Topic>,
    /// With the flags laid over it.
    pub rule: TableRule,
    /// For Debezium's topics. It then has many tables, and goes by the name of its meta log.
    pub database: Option<Database>,
    /// Why it cannot be carried out.
    pub clash: Option<String>,
}

pub fn encrypted(topic: &Topic) -> Error {
    Error::new(
        Kind::Config,
        format!("{topic} is encrypted, and its table's files would not be; to allow that, give --allow-plaintext"),
    )
}

pub fn patterns<'a>(options: &'a Options, rules: &'a [TableRule]) -> Vec<&'a Pattern> {
    let of_rules = rules.iter().flat_map(|rule| &rule.topics).filter(|_| options.topics.is_empty());
    options.topics.iter().chain(of_rules).collect()
}

/// A topic goes by the first rule that matches it.
pub fn rule_of(options: &Options, rules: &[TableRule], topic: &Topic) -> TableRule {
    let matches = |rule: &&TableRule| rule.topics.iter().any(|pattern| pattern.matches(topic.as_str()));
    let mut rule = rules.iter().find(matches).cloned().unwrap_or_default();
    (rule.format, rule.on_error) = (options.format.unwrap_or(rule.format), options.on_error.unwrap_or(rule.on_error));
    rule.allows_plaintext |= options.allows_plaintext;
    rule
}

pub fn plans(options: &Options, rules: &[TableRule], topics: &BTreeSet<Topic>) -> BTreeMap<TableName, Plan> {
    let mut plans = BTreeMap::<TableName, Plan>::new();
    let ruled = topics.iter().map(|topic| (topic.clone(), rule_of(options, rules, topic)));
    let (captured, others): (Vec<_>, Vec<_>) = ruled.partition(|(_, rule)| rule.format == Format::Debezium);
    for (topic, rule) in others {
        let name = rule.name.clone().unwrap_or_else(|| TableName::of(&topic));
        let plan = plans.entry(name.clone()).or_insert_with(|| Plan {
            name: name.clone(),
            topics: Vec::new(),
            rule: rule.clone(),
            database: None,
            clash: rule_checks::refusal(&rule).map(|why| format!("[[tables]] for {topic}: {why}")),
        });
        if let Some(other) = plan.topics.first().filter(|_| rule.name.is_none() || plan.rule != rule) {
            plan.clash =
                Some(format!("{other} and {topic} would both be {name}; give one of them a name in [[tables]]"));
        }
        plan.topics.push(topic.clone());
    }
    for name in plans.keys().cloned().collect::<Vec<_>>() {
        if let Some(plan) = plans.get_mut(&name.errors()) {
            plan.clash = Some(format!(
                "{} is the errors table of {name}; give {} another name in [[tables]]",
                plan.name, plan.topics[0]
            ));
        }
    }
    let mut taken: BTreeSet<TableName> = plans.keys().flat_map(|name| [name.clone(), name.errors()]).collect();
    let is_named = |topic: &Topic| patterns(options, rules).iter().any(|pattern| pattern.as_str() == topic.as_str());
    for mut plan in cdc::plans(options, &captured, is_named) {
        if let Some(name) = plan.database.iter().flat_map(Database::names).find(|name| !taken.insert(name.clone())) {
            plan.clash = Some(format!("two topics would both have {name}; give one of them a name in [[tables]]"));
        }
        plans.insert(plan.name.clone(), plan);
    }
    plans
}

impl Plan {
    /// Signs of a misspelt field, in a table's first commit.
    pub fn doubts(&self, table: &Table, counts: &Counts) -> impl Iterator<Item = String> {
        let schema = table.metadata().current_schema();
        let has_rows = counts.rows > 0;
        let absent = self
            .rule
            .partition_by
            .iter()
            .flatten()
            .filter(move |part| has_rows && schema.field_by_name_case_insensitive(&part.column).is_none());
        let absent =
            absent.map(|part| format!("no record has had {} yet, so nothing is partitioned by it", part.column));
        absent.chain((!has_rows && counts.filtered > 0).then(|| "the filter has left out every record so far".into()))
    }

    pub fn layout(&self) -> Layout<'_> {
        let named_for = self.topics.first().filter(|_| self.rule.name.is_none()).map(Topic::as_str);
        Layout {
            name: self.name.clone(),
            rule: &self.rule,
            format: self.rule.format.name(),
            named_for,
            columns: transform::own_columns(self.rule.format),
        }
    }
}
