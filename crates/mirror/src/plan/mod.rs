//! Assigns topics to tables.

mod databases;
pub mod planner;
pub mod rule_checks;

use coldlog_format::kafka::Topic;

use crate::{
    cdc::names::Database,
    iceberg::{catalog::TableName, layout::TableLayout, table::Table},
    rows::transform,
    settings::TableRule,
    status::RecordCounts,
};

/// The topics and the rule of one table, or of one Debezium database.
#[derive(Clone, PartialEq)]
pub struct TablePlan {
    pub name: TableName,
    pub topics: Vec<Topic>,
    /// The table's rule, with the flags applied.
    pub rule: TableRule,
    /// The database, if the topics are Debezium's. `name` is then the name of the database's meta log table. With
    /// `--per-table`, the plan has only one captured table, and `name` is that table's name.
    pub database: Option<Database>,
    /// The reason why the plan cannot be run, if there is one.
    pub config_error: Option<String>,
}

impl TablePlan {
    /// Returns warnings that suggest a misspelled field, for a table's first commit.
    pub fn spelling_warnings(&self, table: &Table, counts: &RecordCounts) -> impl Iterator<Item = String> {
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

    /// Returns the description from which the table is opened or created.
    pub fn layout(&self) -> TableLayout<'_> {
        let named_for = self.topics.first().filter(|_| self.rule.name.is_none()).map(Topic::as_str);
        TableLayout {
            name: self.name.clone(),
            rule: &self.rule,
            format: self.rule.format.name(),
            named_for,
            columns: transform::built_in_columns(self.rule.format),
        }
    }
}
