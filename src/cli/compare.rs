//! The `coldlog compare` command, which compares a mirrored table with its source database.

use std::time::Duration;

use clap::Args;
use coldlog_common::{error::Result, units};
use coldlog_mirror::{Comparison, DifferenceKind, TableName};

use super::{CommandOutcome, GlobalOptions, mirror::CatalogFlags, output};
use crate::config::ConfigFile;

#[derive(Args)]
pub struct Compare {
    /// Current-state table to compare with its PostgreSQL source table, such as bank.accounts
    #[arg(value_parser = TableName::parse)]
    table: TableName,
    #[command(flatten)]
    catalog: CatalogFlags,
    /// How long to wait for a running mirror to catch up before reporting rows as different
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = units::duration)]
    wait: Duration,
    /// Maximum number of differing rows to list
    #[arg(long, value_name = "ROWS", default_value = "100")]
    limit: usize,
}

impl Compare {
    /// Runs the comparison and prints the result.
    pub async fn run(self, common: &GlobalOptions, config: &ConfigFile) -> Result<CommandOutcome> {
        let Self { table, catalog, wait, limit } = self;
        let settings = config.mirror.clone();
        let work = move |lakehouse: &_| coldlog_mirror::compare(lakehouse, &settings, &table, wait, limit);
        let comparison = catalog.with_lakehouse(common, config, work).await?;
        output::print_result(common.json, &comparison, describe)?;
        Ok(if comparison.differing_rows == 0 { CommandOutcome::Success } else { CommandOutcome::ProblemsFound })
    }
}

fn describe(comparison: &Comparison) -> String {
    let Comparison { table, source, table_rows, source_rows, pending_rows, differing_rows, .. } = comparison;
    let mut lines = Vec::new();
    if !comparison.differences.is_empty() {
        let rows = comparison.differences.iter().map(|difference| {
            let what = match difference.kind {
                DifferenceKind::Missing => "only in the source".into(),
                DifferenceKind::Extra => "only in the table".into(),
                DifferenceKind::Changed => format!("differs in {}", difference.columns.join(", ")),
            };
            [difference.key.clone(), what]
        });
        lines.push(output::table(["ROW", "DIFFERENCE"], rows) + "\n");
    }
    lines.push(format!(
        "Rows: {table_rows} in {table}, and {source_rows} in {source}. Rows that differ: {differing_rows}."
    ));
    if *pending_rows > 0 {
        lines.push(format!("Rows that match in the change log but are not applied yet: {pending_rows}."));
    }
    if !comparison.partly_compared_columns.is_empty() {
        lines.push(format!(
            "These columns were compared only for null or not null: {}.",
            comparison.partly_compared_columns.join(", ")
        ));
    }
    if *differing_rows > 0 {
        lines.push("If the mirror is running and is not behind, take a blocking snapshot of the table.".into());
    }
    lines.join("\n")
}
