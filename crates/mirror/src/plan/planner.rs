//! Decides which topics are mirrored, and into which tables.

use std::collections::{BTreeMap, BTreeSet};

use coldlog_common::error::{Error, Result};
use coldlog_core::policy::Pattern;
use coldlog_format::kafka::Topic;

use super::{TablePlan, databases, rule_checks};
use crate::{
    cdc::names::Database,
    iceberg::catalog::TableName,
    settings::{Format, MirrorOptions, TableRule, matching_rule},
    source::RecordSource,
};

/// Applies the flags and the `[[tables]]` rules to topics.
pub struct Planner {
    options: MirrorOptions,
    rules: Vec<TableRule>,
}

impl Planner {
    pub fn new(options: MirrorOptions, rules: Vec<TableRule>) -> Self {
        Self { options, rules }
    }

    /// Returns the topic patterns of the command line, or those of the rules if the command line has none.
    fn patterns(&self) -> impl Iterator<Item = &Pattern> {
        let from_rules = self.rules.iter().flat_map(|rule| &rule.topics).filter(|_| self.options.topics.is_empty());
        self.options.topics.iter().chain(from_rules)
    }

    fn is_wanted(&self, topic: &Topic) -> bool {
        self.patterns().any(|pattern| pattern.matches(topic.as_str()))
    }

    /// Returns the topics that are named without a glob, and so need no listing.
    pub fn named_topics(&self) -> BTreeSet<Topic> {
        self.patterns().filter_map(|pattern| Topic::new(pattern.as_str()).ok()).collect()
    }

    /// Adds the topics that the globs match now. Returns the errors of the listings that failed.
    pub async fn find_topics(&self, source: &RecordSource, topics: &mut BTreeSet<Topic>) -> Vec<Error> {
        if self.patterns().all(|pattern| Topic::new(pattern.as_str()).is_ok()) {
            return Vec::new();
        }
        let listings = source.list_topics().await;
        topics.extend(listings.iter().flatten().flatten().filter(|topic| self.is_wanted(topic)).cloned());
        listings.into_iter().filter_map(Result::err).collect()
    }

    /// Returns true if the topic would be mirrored as a table of a database.
    pub fn captures(&self, topic: &Topic) -> bool {
        self.is_wanted(topic) && self.rule_of(topic).format == Format::Debezium
    }

    /// Returns the first rule that matches the topic, with the flags applied to it.
    pub fn rule_of(&self, topic: &Topic) -> TableRule {
        let mut rule = matching_rule(&self.rules, topic).cloned().unwrap_or_default();
        rule.format = self.options.format.unwrap_or(rule.format);
        rule.on_error = self.options.on_error.unwrap_or(rule.on_error);
        rule.allows_plaintext |= self.options.allows_plaintext;
        rule
    }

    /// Returns one plan for each table or database that the topics go to.
    pub fn plans(&self, topics: &BTreeSet<Topic>) -> BTreeMap<TableName, TablePlan> {
        let mut plans = BTreeMap::<TableName, TablePlan>::new();
        let with_rules = topics.iter().map(|topic| (topic.clone(), self.rule_of(topic)));
        let (captured, others): (Vec<_>, Vec<_>) = with_rules.partition(|(_, rule)| rule.format == Format::Debezium);
        for (topic, rule) in others {
            let name = rule.name.clone().unwrap_or_else(|| TableName::of(&topic));
            let plan = plans.entry(name.clone()).or_insert_with(|| TablePlan {
                name: name.clone(),
                topics: Vec::new(),
                rule: rule.clone(),
                database: None,
                config_error: rule_checks::validation_error(&rule)
                    .map(|reason| format!("[[tables]] for {topic}: {reason}")),
            });
            if let Some(other) = plan.topics.first().filter(|_| rule.name.is_none() || plan.rule != rule) {
                plan.config_error =
                    Some(format!("{other} and {topic} would both be {name}; give one of them a name in [[tables]]"));
            }
            plan.topics.push(topic.clone());
        }
        for name in plans.keys().cloned().collect::<Vec<_>>() {
            if let Some(plan) = plans.get_mut(&name.dead_letter_table()) {
                plan.config_error = Some(format!(
                    "{} is the dead-letter table of {name}; give {} another name in [[tables]]",
                    plan.name, plan.topics[0]
                ));
            }
        }
        let mut taken: BTreeSet<TableName> =
            plans.keys().flat_map(|name| [name.clone(), name.dead_letter_table()]).collect();
        let is_named = |topic: &Topic| self.patterns().any(|pattern| pattern.as_str() == topic.as_str());
        for mut plan in databases::plans(&self.options, &captured, is_named) {
            if let Some(name) = plan.database.iter().flat_map(Database::names).find(|name| !taken.insert(name.clone()))
            {
                plan.config_error =
                    Some(format!("two topics would both have {name}; give one of them a name in [[tables]]"));
            }
            plans.insert(plan.name.clone(), plan);
        }
        plans
    }
}
