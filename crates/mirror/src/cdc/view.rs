//! The live view: a current-state table merged with the changes that are not applied yet.
//!
//! The view reads the changes after the highest sequence number in the current-state table. If the last applied changes
//! were deletes, that number is lower than the checkpoint. The view then repeats those deletes, which has no effect.
//! Because the number comes from the current-state table itself, the view is correct even if the two tables are read at
//! different times.

use std::sync::Arc;

use coldlog_common::error::{Result, bail};
use iceberg::spec::Schema;

use super::{
    checkpoint::StateCheckpoint,
    names::log_of,
    source_schema::{OP, RANK, SEQUENCE},
    table_pair::STATE_FORMAT,
};
use crate::{
    iceberg::{
        catalog::{TableName, View},
        lakehouse::Lakehouse,
        layout::FORMAT,
        progress::Progress,
        table::Table,
    },
    library_errors::iceberg_error,
    settings::Dialect,
};

/// Returns the view's schema and its query in every dialect.
pub fn definition(state: &Table, key: &[String]) -> Result<View> {
    let columns = state.metadata().current_schema().as_struct().fields().iter().filter(|field| field.name != SEQUENCE);
    let schema = Schema::builder().with_fields(columns.cloned()).build().map_err(iceberg_error)?;
    let queries = Dialect::ALL.map(|dialect| (dialect.name(), query(&state.name, &schema, key, dialect))).into();
    Ok(View { schema, queries })
}

/// Returns the SQL query for the live view of a current-state table.
pub fn live_view(lakehouse: &Arc<Lakehouse>, name: &TableName, dialect: Dialect) -> Result<String> {
    let Some(state) = Table::load(lakehouse, name)? else { bail!(NotFound, "there is no table {name}") };
    if state.property(FORMAT) != Some(STATE_FORMAT) {
        bail!(Refused, "{name} is not the current state of a table that is mirrored with --format debezium");
    }
    let Some(applied) = Progress::extension_of::<StateCheckpoint>(&state)? else {
        bail!(Refused, "{name} has had no rows yet, so its columns are not known")
    };
    Ok(query(name, &definition(&state, &applied.key)?.schema, &applied.key, dialect))
}

fn query(name: &TableName, schema: &Schema, key: &[String], dialect: Dialect) -> String {
    let quote = |name: &str| match dialect {
        Dialect::Spark => format!("`{}`", name.replace('`', "``")),
        Dialect::Duckdb => format!("\"{}\"", name.replace('"', "\"\"")),
    };
    let [state, log] = [name, &log_of(name)].map(|name| {
        let namespace = if dialect == Dialect::Spark { name.namespace.clone() } else { vec![name.namespace.join(".")] };
        namespace.iter().chain([&name.table]).map(|part| quote(part)).collect::<Vec<_>>().join(".")
    });
    let columns = schema.as_struct().fields().iter().map(|field| quote(&field.name)).collect::<Vec<_>>().join(", ");
    let key: Vec<String> = key.iter().map(|name| quote(name)).collect();
    let mut changes = "SELECT * FROM cdc_pending".to_owned();
    let mut is_unchanged = String::new();
    let is_after_truncation = format!("{SEQUENCE} > (SELECT {SEQUENCE} FROM cdc_cleared)");
    if !key.is_empty() {
        let order = format!("PARTITION BY {} ORDER BY {SEQUENCE} DESC", key.join(", "));
        changes = format!(
            "SELECT * FROM (SELECT *, row_number() OVER ({order}) AS {RANK} FROM cdc_pending) ranked WHERE {RANK} = 1"
        );
        let same =
            key.iter().map(|name| format!("c.{name} IS NOT DISTINCT FROM s.{name}")).collect::<Vec<_>>().join(" AND ");
        is_unchanged = format!("\n  AND NOT EXISTS (SELECT 1 FROM cdc_latest c WHERE {same})");
    }
    format!(
        "WITH cdc_pending AS (
  SELECT * FROM {log} WHERE {SEQUENCE} > (SELECT coalesce(max({SEQUENCE}), 0) FROM {state})
), cdc_cleared AS (
  SELECT coalesce(max({SEQUENCE}), 0) AS {SEQUENCE} FROM cdc_pending WHERE {OP} = 't'
), cdc_latest AS (
  {changes}
)
SELECT {columns} FROM {state} s WHERE {is_after_truncation}{is_unchanged}
UNION ALL
SELECT {columns} FROM cdc_latest WHERE {OP} <> 'd' AND {is_after_truncation}"
    )
}
