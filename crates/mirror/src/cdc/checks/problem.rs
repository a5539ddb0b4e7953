//! Problems in a database or its connector, and the SQL statements that their remedies share.

use coldlog_common::error::{Error, Kind};

use super::{
    catalog::{SourceCatalog, SourceTable},
    connector::Connector,
    postgres::{identifier, literal},
};

/// A setting or definition that would make a mirrored table incorrect.
#[derive(Clone, Debug)]
pub struct Problem {
    /// A description of the problem. The text is also stored in the reason of a snapshot requirement.
    pub cause: String,
    pub remedy: String,
    pub affected: AffectedTables,
}

/// The tables for which Debezium may already have sent wrong events. They need a snapshot once the problem is fixed.
#[derive(Clone, Debug, PartialEq)]
pub enum AffectedTables {
    None,
    /// One table, and the column at fault if there is one. Leaving that column out also corrects the table.
    Table {
        oid: i64,
        column: Option<String>,
    },
    AllTables,
}

impl Problem {
    pub fn new(cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { cause: cause.into(), remedy: remedy.into(), affected: AffectedTables::None }
    }

    pub fn of_all_tables(cause: impl Into<String>, remedy: &str) -> Self {
        let remedy = format!("{remedy}; the mirror then asks for a snapshot of every table");
        Self { cause: cause.into(), remedy, affected: AffectedTables::AllTables }
    }

    pub fn of_table(table: &SourceTable, cause: &str, remedy: &str) -> Self {
        Self {
            cause: format!("{} {cause}", table.full_name()),
            remedy: format!("{remedy}; the mirror then asks for a snapshot"),
            affected: AffectedTables::Table { oid: table.oid, column: None },
        }
    }

    /// Creates a problem with one column. If `remedy` is `None`, the only fix is to leave the column out.
    pub fn of_column(table: &SourceTable, column: &str, cause: &str, remedy: Option<&str>) -> Self {
        let leave_out = format!("leave the column out with `drop = [{column:?}]` in [[tables]]");
        Self {
            cause: format!("column {column} of {} {cause}", table.full_name()),
            remedy: match remedy {
                Some(remedy) => format!("{remedy}, and the mirror then asks for a snapshot; or {leave_out}"),
                None => leave_out,
            },
            affected: AffectedTables::Table { oid: table.oid, column: Some(column.into()) },
        }
    }

    pub fn to_error(&self) -> Error {
        Error::new(Kind::Refused, &self.cause).with_advice(&self.remedy)
    }
}

/// Returns instructions for requesting a blocking snapshot of these tables from Debezium.
pub fn snapshot_remedy(connector: &Connector, catalog: &SourceCatalog, tables: &[&SourceTable]) -> String {
    let patterns: Vec<String> = tables.iter().map(|table| name_pattern(table)).collect();
    let data = serde_json::json!({ "type": "blocking", "data-collections": patterns }).to_string();
    let signals = connector.signal_tables().next().unwrap_or("public.signals");
    let table = catalog.tables.iter().find(|table| table.full_name() == signals);
    let mut steps = Vec::new();
    if table.is_none() {
        steps.push(format!(
            "run `CREATE TABLE IF NOT EXISTS {} (id text PRIMARY KEY, type text, data text)`",
            quoted(signals)
        ));
    }
    let publishes_all = catalog.publication.as_ref().is_some_and(|publication| publication.puballtables);
    if !publishes_all && table.is_none_or(|table| table.published.is_none()) {
        steps.push(format!(
            "run `ALTER PUBLICATION {} ADD TABLE {}`",
            identifier(connector.publication()),
            quoted(signals)
        ));
    }
    if connector.signal_tables().next().is_none() {
        steps.push(format!("set `signal.data.collection={signals}`"));
    }
    if let Some(channels) = connector.get("signal.enabled.channels").filter(|channels| !channels.contains("source")) {
        steps.push(format!("set `signal.enabled.channels=source,{channels}`"));
    }
    let values = format!("gen_random_uuid(), 'execute-snapshot', {}", literal(&data));
    steps.push(format!("take a blocking snapshot: `INSERT INTO {} VALUES ({values})`", quoted(signals)));
    steps.join(", then ")
}

/// Quotes `SCHEMA.TABLE` for SQL.
fn quoted(name: &str) -> String {
    name.splitn(2, '.').map(identifier).collect::<Vec<_>>().join(".")
}

/// Returns the SQL statement that sends a `coldlog.drop` message, which makes the mirror empty the current-state table.
pub fn drop_message(full_name: &str) -> String {
    format!("SELECT pg_logical_emit_message(true, 'coldlog.drop', {})", literal(full_name))
}

/// Returns a regular expression for the table's name, for use in Debezium's lists and signals.
pub fn name_pattern(table: &SourceTable) -> String {
    let plain = |character: char| if character.is_alphanumeric() || character == '_' { character } else { '.' };
    table.full_name().chars().map(plain).collect()
}
