//! The `cat` command, which prints archived records.

use std::{io::IsTerminal, pin::pin};

use clap::Args;
use coldlog_common::error::Result;
use coldlog_core::{config::Config, read::Cursor};
use futures::StreamExt;
use indicatif::ProgressBar;

use super::{
    CommandOutcome, output,
    print_records::{Format, Printer},
    select::{self, Select},
};

#[derive(Args)]
pub struct Cat {
    #[command(flatten)]
    select: Select,
    /// Also print the records of aborted transactions, and of transactions whose outcome is not archived
    #[arg(long)]
    uncommitted: bool,
    /// The output format
    #[arg(long, value_enum, default_value = "json", ignore_case = true)]
    format: Format,
}

impl Cat {
    pub async fn run(self, config: &Config) -> Result<CommandOutcome> {
        let (reader, selections) = self.select.open(config).await?;
        let verdict = select::report_gaps(&selections);
        let mut printer = Printer::new(self.format, self.uncommitted)?;
        // A progress bar would be redundant while the records themselves scroll by on the terminal.
        let bar =
            if std::io::stdout().is_terminal() { ProgressBar::hidden() } else { select::progress_bar(&selections) };
        let mut cursors = pin!(Cursor::for_each_of(&reader, &selections, !self.uncommitted));
        while printer.is_open
            && let Some(cursor) = cursors.next().await
        {
            let printed = Self::print(cursor, &mut printer, &bar).await;
            printer.flush().and(printed).inspect_err(|_| bar.finish_and_clear())?;
        }
        bar.finish_and_clear();
        Ok(verdict)
    }

    async fn print(mut cursor: Cursor<'_>, printer: &mut Printer, bar: &ProgressBar) -> Result<()> {
        let selection = cursor.selection();
        let id = &selection.partition.id;
        while printer.is_open
            && let Some(range) = cursor.next().await?
        {
            printer.print(id, &range, selection.offsets.end)?;
            bar.inc(range.offsets.end.abs_diff(range.offsets.start));
        }
        if let Some(at) = cursor.undecided_at.filter(|_| printer.is_open) {
            let why = "the outcome of the transaction there is not archived; pass --uncommitted to read past it";
            bar.suspend(|| output::print_note(format_args!("{id} stops at offset {at}: {why}")));
        }
        Ok(())
    }
}
