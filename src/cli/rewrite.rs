//! `coldlog move` and `coldlog rekey`, which both go through a topic's segments until none is left to change.

use std::{collections::HashSet, sync::Arc};

use clap::Args;
use coldlog_common::error::{Context, Kind, Result, bail};
use coldlog_core::{config::Config, index::Partition, maintenance, maintenance::Rewritten, node::Node};
use coldlog_format::{
    kafka::{PartitionId, Topic, Uuid},
    segment::{Entry, SegmentKey},
};
use coldlog_store::Buffers;
use futures::{StreamExt, stream};
use indicatif::ProgressBar;
use serde::Serialize;

use super::{Common, Verdict, as_misconfiguration, open_with_overrides, output};

/// Segments arrive, and others' moves land, while a pass runs.
const PASSES: usize = 5;
const PARALLEL_MOVES: usize = 3;
const PARALLEL_REKEYS: usize = 16;

#[derive(Args)]
struct Subject {
    #[arg(value_parser = Topic::new)]
    topic: Topic,
    /// Only this topic of that name [default: all that have had it]
    #[arg(long, value_name = "ID", value_parser = Uuid::parse, allow_hyphen_values = true)]
    topic_id: Option<Uuid>,
}

#[derive(Args)]
pub struct Move {
    #[command(flatten)]
    subject: Subject,
    /// A store's name in the configuration
    #[arg(long, value_name = "STORE")]
    to: String,
}

#[derive(Args)]
pub struct Rekey {
    #[command(flatten)]
    subject: Subject,
    /// A key's name in the configuration
    #[arg(long, value_name = "KEY")]
    to: String,
}

#[derive(Default, Serialize)]
struct Summary {
    changed: u64,
    skipped: u64,
    failed: u64,
    #[serde(skip_serializing_if = "is_zero")]
    not_encrypted: u64,
    /// Deleted, but held by `keep_deleted` in the old store or under the old key.
    #[serde(skip_serializing_if = "is_zero")]
    kept: u64,
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

impl Move {
    pub async fn run(self, common: &Common, config: &Config) -> Result<Verdict> {
        let node = open_with_overrides(config).await?;
        let target = node.archive.setup().site(&self.to)?.clone();
        let target_id = node.archive.check_site(&target).await.map_err(as_misconfiguration)?;
        node.archive.check_distinct(&node.archive.setup()).await?;
        let bar = output::bytes_bar(0);
        let buffers = Arc::new(Buffers::default());
        let weigh = |entry: &Entry| if entry.store == target_id { 0 } else { entry.stored_size };
        let carry = async |partition: &Arc<Partition>, key: &SegmentKey| {
            maintenance::move_segment(&node.archive, partition, key, &target, &buffers.share(), &|bytes| bar.inc(bytes))
                .await
        };
        let mut summary = self.subject.rewrite(&node, &bar, PARALLEL_MOVES, weigh, carry).await?;
        summary.kept = self.subject.count_kept(&node, async |_, copy| Ok(copy.store != target_id)).await?;
        let store = node.archive.policy(&self.subject.topic).store;
        if store != self.to {
            output::note(format_args!(
                "warning: the policy of {} still sends new segments to `{store}`",
                self.subject.topic
            ));
        }
        summary.report(common, &format!("moved to `{}`", self.to))
    }
}

impl Rekey {
    pub async fn run(self, common: &Common, config: &Config) -> Result<Verdict> {
        if !config.keys.0.contains_key(&self.to) {
            bail!(Config, "no key is named `{0}`; add it as [keys.{0}], on every sidecar", self.to);
        }
        let node = open_with_overrides(config).await?;
        let bar = output::progress_bar(0, "{wide_bar} {pos}/{len} segments");
        let rekey = async |partition: &Arc<Partition>, key: &SegmentKey| {
            maintenance::rekey_segment(&node.archive, partition, key, &self.to).await.inspect(|_| bar.inc(1))
        };
        let mut summary = self.subject.rewrite(&node, &bar, PARALLEL_REKEYS, |_| 1, rekey).await?;
        let has_other_key = async |id: &PartitionId, copy: &Entry| {
            let envelope = node.archive.sound_envelope(id, copy).await?;
            Ok(envelope.is_some_and(|envelope| !matches!(envelope.rekeyed(&config.keys, &self.to), Ok(None))))
        };
        summary.kept = self.subject.count_kept(&node, has_other_key).await?;
        if summary.not_encrypted > 0 {
            let count = summary.not_encrypted;
            output::note(format_args!(
                "error: {count} segments were stored without encryption, and rekey leaves them so"
            ));
        }
        if let Some(key) = node.archive.policy(&self.subject.topic).encryption_key.filter(|key| *key != self.to) {
            output::note(format_args!(
                "warning: the policy of {} still encrypts new segments under `{key}`",
                self.subject.topic
            ));
        }
        summary.report(common, &format!("put under `{}`", self.to))
    }
}

impl Subject {
    async fn rewrite(
        &self,
        node: &Node,
        bar: &ProgressBar,
        parallel: usize,
        weigh: impl Fn(&Entry) -> u64,
        rewrite: impl AsyncFn(&Arc<Partition>, &SegmentKey) -> Result<Rewritten>,
    ) -> Result<Summary> {
        let mut summary = Summary::default();
        let mut seen = HashSet::new();
        let copy_of = |entry: &Entry| (entry.key, entry.attempt, entry.revision);
        for _ in 0..PASSES {
            let mut work = self.segments(node).await?;
            work.retain(|(_, entry)| seen.insert(copy_of(entry)));
            if work.is_empty() {
                bar.finish_and_clear();
                return Ok(summary);
            }
            bar.inc_length(work.iter().map(|(_, entry)| weigh(entry)).sum());
            let rewrite = &rewrite;
            let each = |(partition, entry): (Arc<Partition>, Entry)| async move {
                let outcome = match rewrite(&partition, &entry.key).await {
                    // It was deleted, or another process changed it, and then the next pass finds it.
                    Err(error) if error.kind == Kind::NotFound => match partition.confirmed_view().await {
                        Ok(view) if view.get(&entry.key) != Some(&entry) => Ok(None),
                        _ => Err(error),
                    },
                    outcome => outcome.map(Some),
                };
                outcome.context(format_args!("{} from offset {}", partition.id, entry.key.start))
            };
            let mut outcomes = stream::iter(work).map(&each).buffer_unordered(parallel);
            while let Some(outcome) = outcomes.next().await {
                match outcome {
                    Ok(Some(Rewritten::As(new))) => {
                        seen.insert(copy_of(&new));
                        summary.changed += 1;
                    }
                    Ok(Some(Rewritten::Already)) => summary.skipped += 1,
                    Ok(Some(Rewritten::NotEncrypted)) => summary.not_encrypted += 1,
                    Ok(None) => {}
                    Err(error) => {
                        summary.failed += 1;
                        bar.suspend(|| output::complain(&error));
                    }
                }
            }
        }
        bar.finish_and_clear();
        output::note("warning: segments are still arriving, and the newest were not looked at");
        Ok(summary)
    }

    async fn segments(&self, node: &Node) -> Result<Vec<(Arc<Partition>, Entry)>> {
        let mut segments = Vec::new();
        for partition in self.partitions(node).await? {
            segments.extend(partition.confirmed_view().await?.live().map(|entry| (partition.clone(), *entry)));
        }
        Ok(segments)
    }

    async fn count_kept(&self, node: &Node, counts: impl AsyncFn(&PartitionId, &Entry) -> Result<bool>) -> Result<u64> {
        let mut count = 0;
        for partition in self.partitions(node).await? {
            let view = partition.view().await?;
            for copy in view.copies().iter().filter(|copy| view.is_gone(&copy.key)) {
                count += u64::from(counts(&partition.id, copy).await?);
            }
        }
        Ok(count)
    }

    async fn partitions(&self, node: &Node) -> Result<Vec<Arc<Partition>>> {
        let mut partitions = node.index.partitions_named(&self.topic).await?;
        partitions.retain(|partition| self.topic_id.is_none_or(|id| id == partition.id.topic_id));
        if partitions.is_empty() {
            bail!(NotFound, "the archive has no such topic as {}; `coldlog ls` lists those that it has", self.topic);
        }
        Ok(partitions)
    }
}

impl Summary {
    fn report(&self, common: &Common, done: &str) -> Result<Verdict> {
        let Self { changed, skipped, failed, not_encrypted, kept } = *self;
        if kept > 0 {
            let until = "they need their old store and key until keep_deleted is over and they are removed";
            output::note(format_args!("error: {kept} deleted segments are still kept, and were not {done}; {until}"));
        }
        if common.json {
            output::print(serde_json::json!(self))?;
        } else {
            output::print(format_args!("Segments: {changed} {done}, {skipped} already so, {failed} failed"))?;
        }
        Ok(if failed + not_encrypted + kept == 0 { Verdict::Clean } else { Verdict::Findings })
    }
}
