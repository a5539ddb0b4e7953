//! The flags with which `cat` and `restore` select a topic's partitions and offsets.

use std::{ops::Range, sync::Arc};

use clap::Args;
use coldlog_common::error::{Result, bail};
use coldlog_core::{
    config::Config,
    index::{Index, IndexView, Lineage, Partition},
    read::{Reader, Selection},
};
use coldlog_format::kafka::{Offset, PartitionId, Topic, Uuid, epochs::Epochs};
use futures::{StreamExt, TryStreamExt, stream};
use indicatif::ProgressBar;

use super::{CommandOutcome, bound::Bound, open_existing, output, topic};

#[derive(Args)]
pub struct Select {
    /// The topic to read from the archive
    #[arg(value_parser = Topic::new)]
    pub topic: Topic,
    /// Select an earlier topic that had this name, by its topic id [default: the newest topic]
    #[arg(long, value_name = "ID", value_parser = Uuid::parse, allow_hyphen_values = true)]
    topic_id: Option<Uuid>,
    /// Read only these partitions, separated by commas [default: all partitions, one after another]
    #[arg(long, value_name = "N", value_delimiter = ',')]
    partition: Vec<u32>,
    /// Start at this offset or time, such as 2026-09-21, '2026-09-21 14:00' or '2h ago'. A time without a zone is
    /// local [default: the first archived record]
    #[arg(long, value_name = "X", value_parser = Bound::parse)]
    from: Option<Bound>,
    /// Stop before this offset or time [default: the end of the archive]
    #[arg(long, value_name = "X", value_parser = Bound::parse)]
    to: Option<Bound>,
    #[command(flatten)]
    history: topic::HistoryFlags,
}

/// A partition, with `--from` and `--to` resolved to offsets.
struct ResolvedPartition {
    partition: Arc<Partition>,
    lineage: Arc<Lineage>,
    from: Option<Offset>,
    to: Option<Offset>,
}

impl Select {
    /// Opens the archive, and returns a reader and the selected offsets of each partition.
    ///
    /// If a partition has no records in the range, its selection is an empty range at the start or the end of its
    /// archived offsets. A partition with no archived segments is left out.
    pub async fn open(&self, config: &Config) -> Result<(Arc<Reader>, Vec<Selection>)> {
        if let Some((from, to)) = self.from.zip(self.to).filter(|(from, to)| from.is_after(*to)) {
            bail!(Config, "--from {from} is after --to {to}, so the range is empty; swap them");
        }
        let node = open_existing(config).await?;
        let topic =
            topic::find(&Index::with_visibility(node.archive, self.history.visibility()), &self.topic, self.topic_id)
                .await?;
        let partitions = stream::iter(topic::pick_partitions(topic, &self.partition)?);
        let resolve = |(partition, view)| self.resolve(&node.reader, partition, view);
        let resolved: Vec<_> = partitions.map(resolve).buffered(topic::PARALLEL_PARTITIONS).try_collect().await?;
        let mut selections = Vec::new();
        for ResolvedPartition { partition, lineage, from, to } in resolved {
            self.history.print_notes(&partition.id, &lineage);
            let Some(archived) = lineage.offsets() else {
                output::print_note(format_args!("{} has no segments in the archive", partition.id));
                continue;
            };
            let offsets = self.narrow(&partition.id, archived, from, to);
            selections.push(Selection { partition, lineage, offsets });
        }
        Ok((node.reader, selections))
    }

    async fn resolve(
        &self,
        reader: &Arc<Reader>,
        partition: Arc<Partition>,
        view: Arc<IndexView>,
    ) -> Result<ResolvedPartition> {
        let lineage = reader.lineage(&partition, view, &Epochs::default()).await?;
        let offsets_of = async |bound: Option<Bound>| match bound {
            Some(bound) => bound.offsets(reader, &partition).await.map(Some),
            None => Ok(None),
        };
        let from = offsets_of(self.from).await?.map(|offsets| offsets.start);
        let to = offsets_of(self.to).await?.map(|offsets| offsets.end);
        Ok(ResolvedPartition { partition, lineage, from, to })
    }

    /// Narrows the archived offsets to `--from` and `--to`, and prints a note if they ask for more than is archived.
    fn narrow(
        &self,
        id: &PartitionId,
        archived: Range<Offset>,
        from: Option<Offset>,
        to: Option<Offset>,
    ) -> Range<Offset> {
        let mut offsets = archived.clone();
        let note_beyond_end = |flag: &str, bound: Bound| {
            let end = archived.end;
            let hint = bound.hint();
            output::print_note(format_args!(
                "{flag} {bound} is beyond the archive of {id}, which ends before offset {end}. Later records may be \
                 only on the brokers{hint}"
            ));
        };
        if let Some((bound, from)) = self.from.zip(from) {
            if from < archived.start {
                output::print_note(format_args!("{id} starts at offset {}", archived.start));
            } else if from > archived.end {
                note_beyond_end("--from", bound);
            }
            offsets.start = from.clamp(archived.start, archived.end);
        }
        if let Some((bound, to)) = self.to.zip(to) {
            if to > archived.end {
                note_beyond_end("--to", bound);
            } else if to < offsets.start {
                let start = offsets.start;
                output::print_note(format_args!(
                    "--to {bound} is before offset {start} of {id}, where the range starts"
                ));
            }
            offsets.end = to.clamp(offsets.start, archived.end);
        }
        offsets
    }
}

/// Returns a progress bar that counts the selected offsets.
pub fn progress_bar(selections: &[Selection]) -> ProgressBar {
    let lengths = selections.iter().map(|selection| selection.offsets.end.abs_diff(selection.offsets.start));
    output::progress_bar(lengths.fold(0, u64::saturating_add), "{wide_bar} {human_pos}/{human_len} offsets  {eta} left")
}

/// Prints an error for each gap in the selections, and returns `ProblemsFound` if there is any.
pub fn report_gaps(selections: &[Selection]) -> CommandOutcome {
    let mut verdict = CommandOutcome::Success;
    for (id, gap) in selections.iter().flat_map(|selection| selection.gaps().map(|gap| (&selection.partition.id, gap)))
    {
        output::print_note(format_args!(
            "error: {id} has a gap: offsets {} to {} are not archived",
            gap.start,
            gap.end - 1
        ));
        verdict = CommandOutcome::ProblemsFound;
    }
    verdict
}
