//! `coldlog cat`.

use std::{io::IsTerminal, ops::Range, sync::Arc};

use clap::Args;
use indicatif::ProgressBar;

use super::{
    Verdict, open_existing, output,
    print_records::{Format, Printer},
    topic,
};
use crate::{
    config::Config,
    error::{Kind, Result, bail},
    index::{Lineage, Partition},
    kafka::{Topic, Uuid, epochs::Epochs},
    read::{FetchQuery, Reader},
};

const FETCH_BYTES: usize = 4 << 20;

#[derive(Args)]
pub struct Cat {
    #[arg(value_parser = Topic::new)]
    topic: Topic,
    /// An earlier topic of that name [default: the newest]
    #[arg(long, value_name = "ID", value_parser = Uuid::parse, allow_hyphen_values = true)]
    topic_id: Option<Uuid>,
    /// Only this partition [default: each in turn]
    #[arg(long, value_name = "N")]
    partition: Option<u32>,
    /// Start at this offset or RFC 3339 time
    #[arg(long, value_name = "X", value_parser = Bound::parse)]
    from: Option<Bound>,
    /// Stop before this offset or RFC 3339 time
    #[arg(long, value_name = "X", value_parser = Bound::parse)]
    to: Option<Bound>,
    /// Show aborted and undecided records too
    #[arg(long)]
    uncommitted: bool,
    #[arg(long, value_enum, default_value = "json", ignore_case = true)]
    format: Format,
}

#[derive(Clone, Copy)]
enum Bound {
    Offset(i64),
    TimeMs(i64),
}

impl Bound {
    fn parse(text: &str) -> Result<Self> {
        match (text.parse(), text.parse::<jiff::Timestamp>()) {
            (Ok(offset @ 0..), _) => Ok(Self::Offset(offset)),
            (_, Ok(time)) => Ok(Self::TimeMs(time.as_millisecond().max(0))),
            _ => bail!(Config, "give an offset, or a time with its zone, such as 2026-01-31T09:00:00Z"),
        }
    }

    /// Where a time may lie in a gap, the range is that gap, so that it can be reported.
    async fn offsets(self, reader: &Arc<Reader>, partition: &Arc<Partition>) -> Result<Range<i64>> {
        Ok(match self {
            Self::Offset(offset) => offset..offset,
            Self::TimeMs(time) => match reader.offset_for_time(partition, &Epochs::default(), time).await? {
                Some(found) => found.after_gap.unwrap_or(found.offset..found.offset),
                None => i64::MAX..i64::MAX,
            },
        })
    }
}

/// What to print of one partition.
struct Selection {
    partition: Arc<Partition>,
    lineage: Arc<Lineage>,
    offsets: Range<i64>,
}

impl Cat {
    pub async fn run(self, config: &Config) -> Result<Verdict> {
        let node = open_existing(config).await?;
        let selections = self.select(&node).await?;
        let records = selections
            .iter()
            .map(|selection| selection.offsets.end.abs_diff(selection.offsets.start))
            .fold(0, u64::saturating_add);
        // Records on the terminal show progress themselves.
        let bar = match std::io::stdout().is_terminal() {
            true => ProgressBar::hidden(),
            false => output::progress_bar(records, "{wide_bar} {human_pos}/{human_len} offsets  {eta} left"),
        };
        let (mut printer, mut verdict) = (Printer::new(self.format, self.uncommitted)?, Verdict::Clean);
        for selection in &selections {
            for gap in selection
                .lineage
                .gaps()
                .filter(|gap| gap.start < selection.offsets.end && gap.end > selection.offsets.start)
            {
                let (id, last) = (&selection.partition.id, gap.end - 1);
                bar.suspend(|| {
                    output::note(format_args!(
                        "error: {id} has a gap: offsets {} to {last} are not archived",
                        gap.start
                    ))
                });
                verdict = Verdict::Findings;
            }
            let printed = self.print(&node.reader, selection, &mut printer, &bar).await;
            printer.flush().and(printed).inspect_err(|_| bar.finish_and_clear())?;
        }
        bar.finish_and_clear();
        Ok(verdict)
    }

    async fn select(&self, node: &crate::node::Node) -> Result<Vec<Selection>> {
        let mut partitions = topic::find(&node.index, &self.topic, self.topic_id).await?.partitions;
        if let Some(wanted) = self.partition {
            partitions.retain(|(partition, _)| partition.id.number.unsigned_abs() == wanted);
            if partitions.is_empty() {
                return Err(Kind::NotFound.because(format!("the archive has no partition {wanted} of {}", self.topic)));
            }
        }
        let mut selections = Vec::new();
        for (partition, view) in partitions {
            let lineage = node.reader.lineage(&partition, view, &Epochs::default()).await?;
            let Some(mut offsets) = lineage.offsets() else { continue };
            if let Some(from) = self.from {
                let from = from.offsets(&node.reader, &partition).await?.start;
                if from < offsets.start {
                    output::note(format_args!("{} starts at offset {}", partition.id, offsets.start));
                }
                offsets.start = offsets.start.max(from);
            }
            if let Some(to) = self.to {
                offsets.end = offsets.end.min(to.offsets(&node.reader, &partition).await?.end);
            }
            selections.extend((!offsets.is_empty()).then_some(Selection { partition, lineage, offsets }));
        }
        Ok(selections)
    }

    async fn print(
        &self,
        reader: &Arc<Reader>,
        selection: &Selection,
        printer: &mut Printer,
        bar: &ProgressBar,
    ) -> Result<()> {
        let Selection { partition, lineage, offsets } = selection;
        let (mut offset, history) = (offsets.start, Epochs::default());
        let mut gaps = lineage.gaps().skip_while(|gap| gap.end <= offsets.start).peekable();
        while offset < offsets.end && printer.is_open {
            if let Some(gap) = gaps.next_if(|gap| gap.start <= offset) {
                offset = offset.max(gap.end);
                continue;
            }
            let query = FetchQuery { offset, max_bytes: FETCH_BYTES, committed: !self.uncommitted, history: &history };
            let fetched = reader.fetch(partition, &query).await?;
            let mut next = offset;
            for (batch, aborted) in &fetched.batches {
                // A compressed message of magic 0 or 1 shows only its last offset.
                let first = if batch.header.magic < 2 { next } else { batch.header.base_offset };
                if first < offsets.end {
                    printer.print(&partition.id, batch, *aborted, &(next..offsets.end))?;
                }
                next = batch.header.last_offset + 1;
            }
            bar.inc((fetched.next_offset.min(offsets.end) - offset) as u64);
            if fetched.undecided && fetched.next_offset < offsets.end {
                let (id, at) = (&partition.id, fetched.next_offset);
                let why = "the outcome of its transaction is not archived; --uncommitted reads on";
                bar.suspend(|| output::note(format_args!("{id} stops at offset {at}: {why}")));
                break;
            }
            if fetched.next_offset == offset {
                bail!(NotFound, "offset {offset} of {} was deleted or replaced during the read", partition.id);
            }
            offset = fetched.next_offset;
        }
        Ok(())
    }
}
