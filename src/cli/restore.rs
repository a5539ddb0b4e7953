//! The `coldlog restore` command, which downloads a topic into partition directories that a broker can start from.

use std::{path::PathBuf, pin::pin, sync::Arc};

use bytesize::ByteSize;
use clap::Args;
use coldlog_common::error::{Context, Result, bail};
use coldlog_core::{
    config::Config,
    maintenance::restore::{Restored, cursors, restore},
    read::{Reader, Selection},
};
use coldlog_format::kafka::{PartitionId, Topic, Uuid};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use super::{
    CommandOutcome, GlobalOptions, output,
    select::{self, Select},
    topic::PARALLEL_PARTITIONS,
};

#[derive(Args)]
pub struct Restore {
    #[command(flatten)]
    select: Select,
    /// Directory in which to create the partition directories, such as the log directory of a stopped broker. Existing
    /// partition directories are never overwritten
    #[arg(long, value_name = "DIR")]
    into: PathBuf,
    /// Restore into a newly created topic that has this id, as shown by `kafka-topics.sh --describe` [default: keep the
    /// archived topic's id]
    #[arg(long, value_name = "ID", value_parser = Uuid::parse, allow_hyphen_values = true)]
    new_topic_id: Option<Uuid>,
    /// Name of the newly created topic; requires --new-topic-id [default: the archived topic's name]
    #[arg(long, value_name = "NAME", value_parser = Topic::new, requires = "new_topic_id")]
    new_name: Option<Topic>,
    /// Restore a topic that has transactions, although the partitions of a transaction may end on both sides of it
    #[arg(long)]
    allow_split_transactions: bool,
}

impl Restore {
    pub async fn run(self, common: &GlobalOptions, config: &Config) -> Result<CommandOutcome> {
        let (reader, selections) = self.select.open(config).await?;
        if selections.iter().all(|selection| selection.offsets.is_empty()) {
            bail!(NotFound, "the archive has no records of the topic in that range");
        }
        for selection in &selections {
            self.check_target(selection)?;
        }
        if !self.allow_split_transactions {
            let checks = stream::iter(&selections).map(|selection| check_splits_no_transaction(&reader, selection));
            checks.buffered(PARALLEL_PARTITIONS).try_collect::<()>().await?;
        }
        let mut verdict = select::report_gaps(&selections);
        let bar = select::progress_bar(&selections);
        let mut partitions_json = Vec::new();
        let mut cursors = pin!(cursors(&reader, &selections));
        while let Some(cursor) = cursors.next().await {
            let selection = cursor.selection();
            let id = &selection.partition.id;
            let target = self.target(selection);
            let restored = restore(cursor, &self.into, &target, &|offsets| bar.inc(offsets)).await;
            let restored = restored.context(id).inspect_err(|_| bar.finish_and_clear())?;
            bar.suspend(|| self.print_result(common, selection, &restored))?;
            if restored.is_cut_short {
                verdict = CommandOutcome::ProblemsFound;
            }
            partitions_json.push(self.to_json(&target, &restored));
        }
        bar.finish_and_clear();
        if common.json {
            output::print(json!({ "partitions": partitions_json }))?;
        }
        if self.new_topic_id.is_none() {
            output::print_note(
                "The restored partitions keep the old topic id. If the topic was created again, pass --new-topic-id.",
            );
        }
        Ok(verdict)
    }

    fn target(&self, selection: &Selection) -> PartitionId {
        let id = &selection.partition.id;
        let topic = self.new_name.as_ref().unwrap_or(&id.topic).clone();
        PartitionId { topic, topic_id: self.new_topic_id.unwrap_or(id.topic_id), number: id.number }
    }

    fn directory(&self, target: &PartitionId) -> PathBuf {
        self.into.join(target.to_string())
    }

    fn check_target(&self, selection: &Selection) -> Result<()> {
        let id = &selection.partition.id;
        let directory = self.directory(&self.target(selection));
        if self.new_topic_id.is_some_and(|new| new == id.topic_id || new == Uuid::ZERO) {
            bail!(
                Config,
                "--new-topic-id must be the id of a newly created topic; the archived one is {}",
                id.topic_id
            );
        }
        if directory.symlink_metadata().is_ok() {
            let advice = "move it away, or select other partitions with --partition";
            bail!(Refused, "{} exists, and nothing is ever overwritten; {advice}", directory.display());
        }
        Ok(())
    }

    fn print_result(&self, common: &GlobalOptions, selection: &Selection, restored: &Restored) -> Result<()> {
        let id = &selection.partition.id;
        let Restored { offsets, bytes, .. } = restored;
        if restored.is_cut_short {
            output::print_note(format_args!(
                "{id} stops at offset {}: a later transaction does not end in the archive or in the selected range; \
                 run `cat --uncommitted` to read the remaining records",
                offsets.end
            ));
        }
        if common.json {
            return Ok(());
        }
        let contents = match offsets.is_empty() {
            true => "empty".to_owned(),
            false => format!("offsets {} to {}, {}", offsets.start, offsets.end - 1, ByteSize(*bytes)),
        };
        output::print(format_args!("{}: {contents}", self.directory(&self.target(selection)).display()))
    }

    fn to_json(&self, target: &PartitionId, restored: &Restored) -> Value {
        json!({
            "partition": target.number,
            "directory": self.directory(target).to_string_lossy(),
            "start_offset": restored.offsets.start,
            "end_offset": restored.offsets.end,
            "size": restored.bytes,
            "cut_short": restored.is_cut_short,
        })
    }
}

/// Fails if the selection ends among transactions, since each partition ends at a moment of its own.
async fn check_splits_no_transaction(reader: &Arc<Reader>, selection: &Selection) -> Result<()> {
    let Selection { partition, lineage, offsets } = selection;
    if reader.ends_with_transactions(partition, &lineage.until(offsets.end)).await.context(&partition.id)? {
        bail!(
            Refused,
            "{} has transactions, and this command may restore one on some of its partitions only. To accept that, add \
             --allow-split-transactions. If `coldlog backup` ran, `coldlog restore-cluster` splits none",
            partition.id
        );
    }
    Ok(())
}
