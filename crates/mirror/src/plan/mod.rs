//! Which topics go to which table.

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

#[derive(Clone, PartialEq)]
pub struct TablePlan {
    pub name: TableName,
    pub topics: Vec<Topic>,
    /// With the flags laid over it.
    pub rule: TableRule,
    /// For Debezium's topics. It then has many tables, and goes by the name of its meta log.
    pub database: Option<Database>,
    /// Why it cannot be carried out.
    pub clash: Option<String>,
}

impl TablePlan {
    /// Signs of a misspelt field, in a table's first commit.
    pub fn doubts(&self, table: &Table, counts: &RecordCounts) -> impl Iterator<Item = String> {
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

    pub fn layout(&self) -> TableLayout<'_> {
        let named_for = self.topics.first().filter(|_| self.rule.name.is_none()).map(Topic::as_str);
        TableLayout {
            name: self.name.clone(),
            rule: &self.rule,
            format: self.rule.format.name(),
            named_for,
            columns: transform::own_columns(self.rule.format),
        }
    }
}
