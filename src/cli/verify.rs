//! The `coldlog verify` command, which checks the archive against its index and can repair the index.

use std::{
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use bytesize::ByteSize;
use clap::Args;
use coldlog_common::error::{Context, Result, bail};
use coldlog_core::{
    config::Config,
    maintenance::{
        repair,
        verify::{Problem, Verifier},
    },
};
use coldlog_format::kafka::{PartitionId, Topic, Uuid};
use futures::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::{CommandOutcome, GlobalOptions, open_existing, output, topic::PARALLEL_PARTITIONS};

#[derive(Args)]
pub struct Verify {
    /// Name of the topic to check [default: every topic]
    #[arg(value_parser = Topic::new)]
    topic: Option<Topic>,
    /// Check only the topic with this id, if the name has been reused [default: every topic that has had the name]
    #[arg(long, value_name = "ID", value_parser = Uuid::parse, requires = "topic", allow_hyphen_values = true)]
    topic_id: Option<Uuid>,
    /// Download and decrypt every segment, and validate every record batch. Without this flag, only the metadata and
    /// the size of each segment are checked
    #[arg(long)]
    deep: bool,
    /// Before checking, rebuild missing index entries from the stored segments. With --deep, also add the metadata that
    /// release 0.1.0 did not record
    #[arg(long)]
    repair: bool,
}

impl Verify {
    pub async fn run(self, common: &GlobalOptions, config: &Config) -> Result<CommandOutcome> {
        let node = open_existing(config).await?.with_bundles();
        // The overrides are needed because one of them may be the only setting that encrypts a topic. Without --repair,
        // the check continues even if they cannot be read.
        match node.control.refresh().await {
            Err(error) if self.repair => return Err(error),
            Err(error) => output::print_note(format_args!(
                "warning: checking without the policy overrides, which cannot be read: {error}"
            )),
            Ok(_) => {}
        }
        let mut partitions = node.archive.objects.all_partitions(self.topic.as_ref()).await?;
        partitions.retain(|partition| self.topic_id.is_none_or(|id| id == partition.topic_id));
        if let Some(topic) = self.topic.as_ref().filter(|_| partitions.is_empty()) {
            let id = self.topic_id.map(|id| format!(" with the id {id}")).unwrap_or_default();
            bail!(NotFound, "the archive has no topic {topic}{id}; run `coldlog ls` to list the topics");
        }
        let bar = output::progress_bar(partitions.len() as u64, "{wide_bar} {pos}/{len} partitions  {msg}");
        let bytes_read = AtomicU64::new(0);
        let pace = |bytes| {
            bar.set_message(format!("{} read", ByteSize(bytes_read.fetch_add(bytes, Ordering::Relaxed) + bytes)));
            Duration::ZERO
        };
        // A deep check buffers 24 MiB for each segment, so it checks fewer at a time.
        let segment_slots = Semaphore::new(if self.deep { 6 } else { 32 });
        let verifier =
            Verifier { index: &node.index, reader: &node.reader, deep: self.deep, segment_slots, pace: &pace };
        let check = async |partition: &PartitionId| {
            let repaired =
                if self.repair { Some(repair(&node.archive, partition).await.context(partition)) } else { None };
            let mut verified = verifier.partition(partition).await;
            let unpaired = repaired.iter().flatten().flat_map(|repaired| &repaired.unpaired);
            verified.problems.extend(unpaired.map(|object| Problem::unpaired_object(partition, object)));
            let added = match repaired {
                Some(Ok(repaired)) => {
                    verified.fix_problems(&node.index).await.context(partition).map(|fixed| repaired.added + fixed)
                }
                Some(Err(error)) => Err(error),
                None => Ok(0),
            };
            (added, verified)
        };
        let mut segments = 0;
        let mut repaired = 0;
        let mut problems = Vec::new();
        let bundles = node.archive.objects.bundles.list().await?;
        bundles.damaged.values().for_each(|error| bar.suspend(|| output::print_error(error)));
        let mut failed = !bundles.damaged.is_empty();
        let mut checks = stream::iter(&partitions).map(check).buffered(PARALLEL_PARTITIONS);
        while let Some((added, verified)) = checks.next().await {
            bar.inc(1);
            match added {
                Ok(added) => repaired += added,
                Err(error) => {
                    failed = true;
                    bar.suspend(|| output::print_error(&error.context("cannot repair")));
                }
            }
            segments += verified.segments;
            if !common.json {
                bar.suspend(|| verified.problems.iter().try_for_each(output::print))?;
            }
            problems.extend(verified.problems);
        }
        node.notifications.flush().await;
        bar.finish_and_clear();
        if common.json {
            let problems: Value = problems.iter().map(to_json).collect();
            output::print(
                json!({ "partitions": partitions.len(), "segments": segments, "repaired": repaired, "problems": problems }),
            )?;
        } else {
            let repaired = if self.repair { format!(", entries repaired: {repaired}") } else { String::new() };
            output::print(format_args!(
                "Partitions: {}, segments: {segments}{repaired}, problems: {}",
                partitions.len(),
                problems.len()
            ))?;
        }
        Ok(if problems.is_empty() && !failed { CommandOutcome::Success } else { CommandOutcome::ProblemsFound })
    }
}

fn to_json(problem: &Problem) -> Value {
    json!({
        "kind": problem.kind.name(),
        "topic": problem.partition.topic.as_str(),
        "topic_id": problem.partition.topic_id.to_string(),
        "partition": problem.partition.number,
        "start_offset": problem.offsets.as_ref().map(|offsets| offsets.start),
        "end_offset": problem.offsets.as_ref().map(|offsets| offsets.end),
        "detail": problem.detail,
    })
}
