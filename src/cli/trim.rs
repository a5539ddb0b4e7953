//! The `coldlog trim` command, which erases old records or old log versions from the archive.

use std::{cell::Cell, future::ready, sync::Arc};

use bytesize::ByteSize;
use clap::{ArgGroup, Args};
use coldlog_common::error::{Context, Error, Result};
use coldlog_core::{
    config::Config,
    index::{IndexView, Partition},
    maintenance::TrimPlan,
    read::Reader,
};
use coldlog_format::kafka::{Offset, Topic, Uuid, epochs::Epochs};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::json;

use super::{CommandOutcome, GlobalOptions, as_misconfiguration, bound::Bound, open_with_overrides, output, topic};

#[derive(Args)]
#[command(group = ArgGroup::new("limit").required(true))]
pub struct Trim {
    /// Name of the topic to trim
    #[arg(value_parser = Topic::new)]
    topic: Topic,
    /// Id of an earlier topic that had the same name [default: the newest topic with the name]
    #[arg(long, value_name = "ID", value_parser = Uuid::parse, allow_hyphen_values = true)]
    topic_id: Option<Uuid>,
    /// Trim only these partitions, separated by commas [default: all partitions]
    #[arg(long, value_name = "N", value_delimiter = ',')]
    partition: Vec<u32>,
    /// Erase the records before this offset, or before this RFC 3339 time such as 2026-01-31T09:00:00Z
    #[arg(long, value_name = "X", value_parser = Bound::parse_exact, group = "limit")]
    before: Option<Bound>,
    /// Erase the log versions of a compacted topic that are numbered below N. The records that readers currently see
    /// are always kept
    #[arg(long, value_name = "N", group = "limit")]
    before_log_version: Option<u32>,
    /// Erase the data. Without this flag, the command only prints what it would erase
    #[arg(long)]
    yes: bool,
}

/// What a trim erases from one partition.
struct PlannedTrim {
    partition: Arc<Partition>,
    erasure: TrimPlan,
    /// The number of whole segments that are erased.
    segments: usize,
    /// The total size of those segments.
    bytes: u64,
}

impl Trim {
    pub async fn run(self, common: &GlobalOptions, config: &Config) -> Result<CommandOutcome> {
        let node = open_with_overrides(config).await?;
        let topic = topic::find(&node.index, &self.topic, self.topic_id).await?;
        // Every partition is checked before any is changed.
        let plan = async |(partition, view): (Arc<Partition>, Arc<IndexView>)| {
            let erasure = self.plan(&node.reader, &partition, &view).await.context(&partition.id)?;
            let sizes: Vec<u64> = view.live().filter(|entry| erasure.deletes(entry)).map(|entry| entry.size).collect();
            Result::<_>::Ok(PlannedTrim { partition, erasure, segments: sizes.len(), bytes: sizes.iter().sum() })
        };
        let partitions = stream::iter(topic::pick_partitions(topic, &self.partition)?);
        let plans: Vec<_> = partitions.map(plan).buffered(topic::PARALLEL_PARTITIONS).try_collect().await?;
        if self.yes {
            node.archive.admission.admit_writer(None).await.map_err(as_misconfiguration)?;
        }
        // After a failure no further partition is begun, but those that have begun are finished and reported.
        let has_failed = Cell::new(false);
        let apply = async |plan: PlannedTrim| {
            if self.yes {
                let applied = plan.erasure.apply(&node.archive, &plan.partition).await;
                applied.context(&plan.partition.id).inspect_err(|_| has_failed.set(true))?;
            }
            Result::<_>::Ok(plan)
        };
        let plans = stream::iter(plans).take_while(|_| ready(!has_failed.get()));
        let mut results = plans.map(apply).buffered(topic::PARALLEL_PARTITIONS);
        let mut first_error = None;
        let mut partitions_json = Vec::new();
        while let Some(result) = results.next().await {
            let PlannedTrim { partition, erasure, segments, bytes } = match result {
                Ok(applied) => applied,
                Err(error) => {
                    first_error.get_or_insert(error);
                    continue;
                }
            };
            let id = &partition.id;
            let (description, start_offset) = match erasure {
                TrimPlan::Records(start) => (format!("the records before offset {}", start.offset), Some(start.offset)),
                TrimPlan::LogVersions { number, replaced_until: Offset(1..) } => {
                    (format!("the log versions before {}", number + 1), None)
                }
                TrimPlan::LogVersions { number: 0, .. } => {
                    ("nothing, because it has no earlier log version".into(), None)
                }
                TrimPlan::LogVersions { number, .. } => (format!("the log versions before {number}"), None),
            };
            if !common.json {
                let verb = if self.yes { "erased" } else { "would erase" };
                output::print(format_args!(
                    "{id}: {verb} {description}; whole segments: {segments} ({})",
                    ByteSize(bytes)
                ))?;
            }
            partitions_json.push(
                json!({ "partition": id.number, "start_offset": start_offset, "segments": segments, "bytes": bytes }),
            );
        }
        node.notifications.flush().await;
        if let Some(error) = first_error {
            return Err(error);
        }
        if common.json {
            output::print(json!({ "applied": self.yes, "partitions": partitions_json }))?;
        } else if !self.yes {
            output::print("Nothing was changed; pass --yes to erase.")?;
        }
        Ok(CommandOutcome::Success)
    }

    async fn plan(&self, reader: &Arc<Reader>, partition: &Arc<Partition>, view: &Arc<IndexView>) -> Result<TrimPlan> {
        let lineage = reader.lineage(partition, view.clone(), &Epochs::default()).await?;
        let Some(before) = self.before else {
            return Ok(TrimPlan::before_log_version(&lineage, self.before_log_version.unwrap_or(0)));
        };
        let mut offset = before.offsets(reader, partition).await?.start;
        if let Bound::TimeMs(_) = before {
            offset = offset.min(lineage.offsets().map_or(Offset::ZERO, |all| all.end));
        }
        TrimPlan::before_offset(view, &lineage, offset)
            .map_err(|error| Error::new(error.kind, format!("{error}{}", before.hint())))
    }
}
