//! The flags by which `cat` and `restore` pick a topic's offsets.

use std::{ops::Range, sync::Arc};

use clap::Args;
use indicatif::ProgressBar;

use super::{Verdict, open_existing, output, topic};
use crate::{
    config::Config,
    error::{Result, bail},
    index::{Index, Partition},
    kafka::{Topic, Uuid, epochs::Epochs},
    read::{Reader, Selection},
};

#[derive(Args)]
pub struct Select {
    #[arg(value_parser = Topic::new)]
    topic: Topic,
    /// An earlier topic of that name [default: the newest]
    #[arg(long, value_name = "ID", value_parser = Uuid::parse, allow_hyphen_values = true)]
    topic_id: Option<Uuid>,
    /// Only these partitions [default: each in turn]
    #[arg(long, value_name = "N", value_delimiter = ',')]
    partition: Vec<u32>,
    /// Start at this offset or RFC 3339 time
    #[arg(long, value_name = "X", value_parser = Bound::parse)]
    from: Option<Bound>,
    /// Stop before this offset or RFC 3339 time
    #[arg(long, value_name = "X", value_parser = Bound::parse)]
    to: Option<Bound>,
    /// Read deleted segments too, for as long as keep_deleted holds them
    #[arg(long)]
    include_deleted: bool,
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

impl Select {
    /// A partition that has nothing in the range gets an empty one, at its start or its end.
    pub async fn open(&self, config: &Config) -> Result<(Arc<Reader>, Vec<Selection>)> {
        let node = open_existing(config).await?;
        let index = if self.include_deleted { Index::showing_deleted(node.archive) } else { node.index };
        let mut partitions = topic::find(&index, &self.topic, self.topic_id).await?.partitions;
        let number = |partition: &Partition| partition.id.number.unsigned_abs();
        for wanted in &self.partition {
            if partitions.iter().all(|(partition, _)| number(partition) != *wanted) {
                bail!(NotFound, "the archive has no partition {wanted} of {}", self.topic);
            }
        }
        partitions.retain(|(partition, _)| self.partition.is_empty() || self.partition.contains(&number(partition)));
        let mut selections = Vec::new();
        for (partition, view) in partitions {
            let lineage = node.reader.lineage(&partition, view, &Epochs::default()).await?;
            let Some(all) = lineage.offsets() else {
                output::note(format_args!("{} has no segments in the archive", partition.id));
                continue;
            };
            let mut offsets = all.clone();
            if let Some(from) = self.from {
                let from = from.offsets(&node.reader, &partition).await?.start;
                if from < offsets.start {
                    output::note(format_args!("{} starts at offset {}", partition.id, offsets.start));
                }
                offsets.start = from.max(all.start).min(all.end);
            }
            if let Some(to) = self.to {
                offsets.end = all.end.min(to.offsets(&node.reader, &partition).await?.end).max(offsets.start);
            }
            selections.push(Selection { partition, lineage, offsets });
        }
        Ok((node.reader, selections))
    }
}

pub fn progress_bar(selections: &[Selection]) -> ProgressBar {
    let lengths = selections.iter().map(|selection| selection.offsets.end.abs_diff(selection.offsets.start));
    output::progress_bar(lengths.fold(0, u64::saturating_add), "{wide_bar} {human_pos}/{human_len} offsets  {eta} left")
}

pub fn report_gaps(selections: &[Selection]) -> Verdict {
    let mut verdict = Verdict::Clean;
    for (id, gap) in selections.iter().flat_map(|one| one.gaps().map(|gap| (&one.partition.id, gap))) {
        output::note(format_args!("error: {id} has a gap: offsets {} to {} are not archived", gap.start, gap.end - 1));
        verdict = Verdict::Findings;
    }
    verdict
}
