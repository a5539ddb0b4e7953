//! Runs `coldlog retry` and `coldlog rebuild`, and prints their reports.

use clap::Args;
use coldlog_common::error::{Kind, Result, bail};
use coldlog_mirror::{Mirror, ReprocessReport, ReprocessScope, settings::MirrorOptions};
use serde_json::json;

use super::{
    CommandOutcome, GlobalOptions,
    mirror::{TableFlags, explain_bad_records, open_node},
    output,
    signals::ShutdownSignals,
};
use crate::config::ConfigFile;

#[derive(Args)]
pub struct Reprocess {
    #[command(flatten)]
    tables: TableFlags,
    /// Run even if that undoes another engine's updates and deletes
    #[arg(long)]
    discard_edits: bool,
}

impl Reprocess {
    /// Runs `coldlog retry` or `coldlog rebuild`, depending on `scope`.
    pub async fn run(
        self,
        common: &GlobalOptions,
        config: &ConfigFile,
        scope: ReprocessScope,
    ) -> Result<CommandOutcome> {
        let stopping = ShutdownSignals::install()?.into_token();
        // `retry` and `rebuild` refuse Debezium tables, so there is no source database to check.
        let options = MirrorOptions { unchecked_source: true, ..self.tables.options(common, config)? };
        let node = open_node(&config.node).await?;
        let mirror = Mirror::open(
            node,
            tokio::sync::watch::channel(config.mirror_config()).1,
            options,
            Default::default(),
            &stopping,
        )
        .await?;
        let (tables, failures) = mirror.reprocess(scope, self.discard_edits).await?;
        if common.json || !tables.is_empty() {
            output::print_result(common.json, &json!({ "tables": tables }), |_| describe(&tables))?;
        }
        failures.iter().for_each(output::print_error);
        for table in &tables {
            explain_bad_records(&table.table, &table.bad_record_causes);
            for path in &table.unresolved_drops {
                output::print_note(format_args!(
                    "{}: the dropped path {path} may match a field that kept rows still have. That field differs \
                     in case, is inside a union, or has a number that its schema lacks. To remove it too, spell it in \
                     `drop` and `rename` exactly as the table does, and rebuild again.",
                    table.table
                ));
            }
            if table.missing_records > 0 {
                output::print_note(format_args!(
                    "{0}: some rows of {0}_errors ({1}) could not be retried, since their records could not be read. If the \
                     brokers still have them, pass --brokers. If the mirror has not reached them yet, run it first.",
                    table.table, table.missing_records
                ));
            }
        }
        if failures.iter().any(|error| error.kind == Kind::Config) {
            bail!(Config, "fix the configuration error above, and run the command again");
        }
        let is_done = |table: &ReprocessReport| {
            table.bad_records + table.missing_records == 0 && table.unresolved_drops.is_empty()
        };
        let is_clean = failures.is_empty() && tables.iter().all(is_done);
        Ok(if is_clean { CommandOutcome::Success } else { CommandOutcome::ProblemsFound })
    }
}

fn describe(tables: &[ReprocessReport]) -> String {
    let row = |table: &ReprocessReport| {
        let counts = [table.rows, table.kept_rows, table.bad_records, table.filtered_rows];
        let [rows, kept, bad, filtered] = counts.map(|count| count.to_string());
        let previous = table.previous_snapshot.map_or("-".into(), |id| id.to_string());
        [table.table.clone(), rows, kept, bad, filtered, previous]
    };
    let columns = ["TABLE", ">NEW ROWS", ">KEPT ROWS", ">BAD RECORDS", ">FILTERED", "PREVIOUS SNAPSHOT"];
    output::table(columns, tables.iter().map(row))
}
