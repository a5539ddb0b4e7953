//! The `cat` command, which prints archived records.

use std::{ffi::OsString, io::IsTerminal, os::unix::ffi::OsStringExt, pin::pin, sync::Arc};

use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use clap::Args;
use coldlog_common::{
    error::{Error, Kind, Result, bail},
    units,
};
use coldlog_core::{
    key_filter::{Candidates, find_candidates},
    read::{Cursor, Reader, RecordFilter, Selection},
};
use coldlog_format::segment::filter::RecordQuery;
use futures::{StreamExt, TryStreamExt, stream};
use indicatif::ProgressBar;

use super::{
    CommandOutcome, output,
    print_records::{Format, Printer},
    record_decoder::RegistryFlag,
    select::{self, Select},
    topic::PARALLEL_PARTITIONS,
};
use crate::config::ConfigFile;

/// The limit of `--tail`, which holds 8 bytes for each record.
const MAX_TAIL: usize = 10_000_000;
/// A search suggests `coldlog index` if it has to read more segments than this for lack of a filter.
const MAX_QUIETLY_SCANNED: usize = 10;

#[derive(Args)]
pub struct Cat {
    #[command(flatten)]
    select: Select,
    /// Print only the records with this key. Repeat the flag to accept any of several keys
    #[arg(long, value_name = "KEY", allow_negative_numbers = true)]
    key: Vec<OsString>,
    /// Like --key, for a binary key in base64, as the JSON output shows it
    #[arg(long, value_name = "KEY", value_parser = parse_base64)]
    key_base64: Vec<Bytes>,
    /// Print only the records that have this header. Repeat the flag to require several headers
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_header)]
    header: Vec<(String, Bytes)>,
    /// Print only the last N of the selected records in each partition
    #[arg(long, value_name = "N", value_parser = |text: &str| units::count(text, MAX_TAIL))]
    tail: Option<usize>,
    /// Also print the records of aborted transactions, and of transactions whose outcome is not archived
    #[arg(long)]
    uncommitted: bool,
    /// The output format
    #[arg(long, value_enum, default_value = "json", ignore_case = true)]
    format: Format,
    #[command(flatten)]
    registry: RegistryFlag,
}

fn parse_base64(text: &str) -> Result<Bytes> {
    STANDARD.decode(text).map(Bytes::from).map_err(|_| Error::new(Kind::Config, "expected base64, such as AAAAKg=="))
}

fn parse_header(text: &str) -> Result<(String, Bytes)> {
    let Some((name, value)) = text.split_once('=') else {
        bail!(Config, "expected a name and a value, such as region=eu")
    };
    Ok((name.into(), value.to_owned().into()))
}

impl Cat {
    pub async fn run(self, file: &ConfigFile) -> Result<CommandOutcome> {
        let keys = self.key.iter().map(|key| key.clone().into_vec().into()).chain(self.key_base64.clone());
        let query = RecordQuery { keys: keys.collect(), headers: self.header.clone() };
        let is_search = !query.is_empty() || self.tail.is_some();
        let decoder = self.registry.decoder(file, &self.select.topic)?;
        if self.format == Format::Raw && (is_search || decoder.is_some()) {
            bail!(
                Config,
                "--format raw prints whole batches, so it cannot select or decode records; use another format"
            );
        }
        let filter = RecordFilter { query, includes_uncommitted: self.uncommitted };
        let (reader, mut selections) = self.select.open(&file.node).await?;
        let mut parts = None;
        if is_search {
            parts = Some(self.narrow(&reader, &filter, &mut selections).await?);
        }
        let verdict = select::report_gaps(&selections);
        let selections = parts.unwrap_or(selections);
        let mut printer = Printer::new(self.format, decoder)?;
        // A progress bar would be redundant while the records themselves scroll by on the terminal.
        let bar =
            if std::io::stdout().is_terminal() { ProgressBar::hidden() } else { select::progress_bar(&selections) };
        let mut cursors = pin!(Cursor::for_each_of(&reader, &selections, !self.uncommitted && !is_search));
        while printer.is_open
            && let Some(cursor) = cursors.next().await
        {
            let printed = Self::print(cursor, &filter, &mut printer, &bar).await;
            printer.flush().and(printed).inspect_err(|_| bar.finish_and_clear())?;
        }
        bar.finish_and_clear();
        Ok(if printer.report_undecoded() { CommandOutcome::ProblemsFound } else { verdict })
    }

    /// Returns the parts of the selections that a search has to read. With `--tail`, each selection then starts at its
    /// first record to print.
    async fn narrow(
        &self,
        reader: &Arc<Reader>,
        filter: &RecordFilter,
        selections: &mut [Selection],
    ) -> Result<Vec<Selection>> {
        let narrow = async |selection: &mut Selection| {
            let Candidates { ranges, unfiltered_segments, errors } = find_candidates(selection, &filter.query).await;
            if let Some(error) = errors.first() {
                output::print_note(format_args!(
                    "warning: cannot use a key filter of {}, so its segments are read instead: {error}",
                    selection.partition.id
                ));
            }
            if let Some(count) = self.tail {
                selection.offsets.start = filter.start_of_last(reader, selection, &ranges, count).await?;
            }
            let start = selection.offsets.start;
            let ranges = ranges.into_iter().filter(|range| range.end > start);
            let parts: Vec<_> = ranges.map(|range| selection.part(range.start.max(start)..range.end)).collect();
            Result::<_>::Ok((parts, unfiltered_segments))
        };
        let narrowed: Vec<_> = stream::iter(selections).map(narrow).buffered(PARALLEL_PARTITIONS).try_collect().await?;
        let unfiltered: usize = narrowed.iter().map(|(_, unfiltered)| unfiltered).sum();
        if unfiltered > MAX_QUIETLY_SCANNED && self.tail.is_none() {
            output::print_note(format_args!(
                "{unfiltered} segments have no filter for this search, and are read in full. To build filters, set \
                 index_keys or index_headers in the topic's policy, and run `coldlog index {}`",
                self.select.topic
            ));
        }
        Ok(narrowed.into_iter().flat_map(|(parts, _)| parts).collect())
    }

    async fn print(
        mut cursor: Cursor<'_>,
        filter: &RecordFilter,
        printer: &mut Printer,
        bar: &ProgressBar,
    ) -> Result<()> {
        let id = &cursor.selection().partition.id;
        let mut left_out_at = None;
        while printer.is_open
            && let Some(range) = cursor.next().await?
        {
            left_out_at = left_out_at.or(printer.print(id, &range, filter)?);
            bar.inc(range.offsets.end.abs_diff(range.offsets.start));
        }
        let why = "the outcome of the transaction there is not archived; pass --uncommitted to read";
        if let Some(at) = cursor.undecided_at.filter(|_| printer.is_open) {
            bar.suspend(|| output::print_note(format_args!("{id} stops at offset {at}: {why} past it")));
        }
        if let Some(at) = left_out_at {
            bar.suspend(|| {
                output::print_note(format_args!("records of {id} from offset {at} are left out: {why} them"))
            });
        }
        Ok(())
    }
}
