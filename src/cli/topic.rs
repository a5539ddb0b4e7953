//! Finds the topic and partitions that a command's arguments name, and defines the flags that show earlier records.

use std::{collections::BTreeSet, sync::Arc};

use clap::{Args, builder::TypedValueParser};
use coldlog_common::error::{Result, bail};
use coldlog_core::index::{ArchivedTopic, Index, IndexView, Lineage, Partition, Visibility};
use coldlog_format::kafka::{LeaderEpoch, PartitionId, Topic, Uuid};

use super::output;

/// The number of partitions that a command works on at the same time.
pub const PARALLEL_PARTITIONS: usize = 16;

/// The flags that show deleted or replaced records, which are hidden by default.
#[derive(Args, Clone, Copy)]
pub struct HistoryFlags {
    /// Include deleted segments whose data the topic's keep_deleted setting still retains
    #[arg(long)]
    include_deleted: bool,
    /// Use an older backup of a compacted topic, one that a later `coldlog tier` replaced. `coldlog ls TOPIC` names the
    /// other versions, if there are any
    #[arg(long, value_name = "N", requires = "topic")]
    log_version: Option<u32>,
    /// Use the log as it was under this leader epoch, before an unclean leader election replaced records
    #[arg(long, value_name = "N", requires = "topic", value_parser = clap::value_parser!(i32).range(0..).map(LeaderEpoch))]
    leader_epoch: Option<LeaderEpoch>,
}

impl HistoryFlags {
    pub fn visibility(self) -> Visibility {
        Visibility {
            bundled: true,
            deleted: self.include_deleted,
            log_version: self.log_version,
            leader_epoch: self.leader_epoch,
        }
    }

    /// Prints a note if the requested log version does not exist, or if a flag could show replaced records.
    pub fn print_notes(self, id: &PartitionId, lineage: &Lineage) {
        let shown = lineage.version.number;
        if let Some(requested) = self.log_version.filter(|requested| *requested != shown) {
            output::print_note(format_args!("{id} has no log version {requested}, so version {shown} is shown"));
        }
        if lineage.cleaned_log.hides_older_copies {
            output::print_note(format_args!(
                "Kafka has tiered a compacted log of {id}, which replaces older copies; --log-version {shown} shows \
                 the older copies"
            ));
        }
        if let Some(epoch) = lineage.replaced_epoch.filter(|_| self.leader_epoch.is_none()) {
            output::print_note(format_args!(
                "an unclean leader election replaced archived records of {id}; --leader-epoch {epoch} shows them"
            ));
        }
    }
}

/// Returns the topic with this name and id, or the newest with this name. Fails if it has no segments.
pub async fn find(index: &Index, name: &Topic, id: Option<Uuid>) -> Result<ArchivedTopic> {
    let topics = index.topics_named(name).await?;
    let ids: Vec<String> = topics.iter().map(|topic| topic.id.to_string()).collect();
    match (topics.into_iter().rfind(|topic| id.is_none_or(|id| id == topic.id)), id) {
        (Some(topic), _) if !topic.is_empty() => Ok(topic),
        (Some(topic), _) if ids.len() == 1 => {
            bail!(
                NotFound,
                "topic {name} ({}) has no segments in the archive; --include-deleted shows deleted segments that are \
                 still retained",
                topic.id
            )
        }
        (Some(topic), _) => {
            bail!(NotFound, "topic {name} ({}) has no segments; --topic-id takes one of {}", topic.id, ids.join(", "))
        }
        (None, Some(id)) if !ids.is_empty() => {
            bail!(NotFound, "topic {name} has no id {id} in the archive; its ids are {}", ids.join(", "))
        }
        (None, _) => bail!(NotFound, "the archive has no topic {name}; run `coldlog ls` to list the archived topics"),
    }
}

/// Returns the partitions with these numbers, or all partitions if `numbers` is empty.
pub fn pick_partitions(topic: ArchivedTopic, numbers: &[u32]) -> Result<Vec<(Arc<Partition>, Arc<IndexView>)>> {
    let mut partitions = topic.partitions;
    let number = |partition: &Partition| partition.id.number.unsigned_abs();
    let archived: BTreeSet<u32> = partitions.iter().map(|(partition, _)| number(partition)).collect();
    if let Some(missing) = numbers.iter().find(|number| !archived.contains(number)) {
        bail!(NotFound, "the archive has no partition {missing} of {}", topic.name);
    }
    let wanted = BTreeSet::from_iter(numbers);
    partitions.retain(|(partition, _)| wanted.is_empty() || wanted.contains(&number(partition)));
    Ok(partitions)
}
