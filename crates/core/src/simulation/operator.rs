//! Runs an operator's commands through the same functions that the command line calls.
//!
//! Each function returns every error of its run, because the commands continue after a failure.

use std::{collections::BTreeSet, time::Duration};

use coldlog_common::error::{Error, Result};
use coldlog_format::kafka::PartitionId;
use parking_lot::Mutex;

use crate::{
    index::Index,
    maintenance::{
        RewriteEvent, RewriteSummary, TopicRewriter,
        gc::{GarbageCollector, GcEvent},
    },
};

/// Runs `coldlog move` on the partition's topic.
pub async fn move_topic(index: &Index, id: &PartitionId, store: &str) -> Vec<Error> {
    rewrite(index, id, async |rewriter| {
        let target = index.archive.setup.current().store_named(store)?.clone();
        rewriter.move_to(&target, index.archive.stores.check_marker_of(&target).await?).await
    })
    .await
}

/// Runs `coldlog rekey` on the partition's topic.
pub async fn rekey_topic(index: &Index, id: &PartitionId) -> Vec<Error> {
    rewrite(index, id, async |rewriter| rewriter.rekey_to("new").await).await
}

async fn rewrite(
    index: &Index,
    id: &PartitionId,
    run: impl AsyncFnOnce(&TopicRewriter<'_>) -> Result<RewriteSummary>,
) -> Vec<Error> {
    let errors = Mutex::new(Vec::new());
    let on_event = |event| {
        if let RewriteEvent::Failed(error) = event {
            errors.lock().push(error);
        }
    };
    let result = run(&TopicRewriter { index, topic: &id.topic, topic_id: None, on_event: &on_event }).await;
    errors.into_inner().into_iter().chain(result.err()).collect()
}

/// The result of `coldlog gc`.
#[derive(Default)]
pub struct GcResult {
    /// The number of objects that were deleted or need a repair.
    pub found: usize,
    pub errors: Vec<Error>,
}

impl GcResult {
    fn record(&mut self, event: GcEvent<'_>) -> Result<()> {
        match event {
            GcEvent::Garbage { .. } | GcEvent::Unindexed { .. } => self.found += 1,
            GcEvent::Failed(error) => self.errors.push(error),
            GcEvent::PartitionScanned | GcEvent::UnusedTopic { .. } => {}
        }
        Ok(())
    }
}

/// Runs `coldlog gc --apply` on one partition.
pub async fn collect_garbage(index: &Index, id: &PartitionId, grace: Duration) -> GcResult {
    let collector = GarbageCollector { index, grace, is_unattended: false };
    let mut result = GcResult::default();
    let run = collector.collect(&BTreeSet::from([id.clone()]), true, &mut |event| result.record(event)).await;
    result.errors.extend(run.err());
    result
}

/// Runs `coldlog gc --apply --topic-id` on one partition.
pub async fn purge(index: &Index, id: &PartitionId, grace: Duration) -> Vec<Error> {
    let collector = GarbageCollector { index, grace, is_unattended: false };
    let mut result = GcResult::default();
    let partitions = BTreeSet::from([id.clone()]);
    let run = collector.purge_topic(&partitions, id.topic_id, true, &mut |event| result.record(event)).await;
    result.errors.extend(run.err());
    result.errors
}
