//! The `coldlog index` command, which builds key filters for archived segments and merges them.

use clap::Args;
use coldlog_common::error::{Context, Kind, Result, bail};
use coldlog_core::{
    config::Config,
    key_filter::{UnfilteredSegments, build_filter, merge_filters, unfiltered_segments},
};
use coldlog_format::kafka::{Topic, Uuid};
use futures::{StreamExt, stream};
use serde::Serialize;

use super::{CommandOutcome, GlobalOptions, as_misconfiguration, open_with_overrides, output};

const PARALLEL_SEGMENTS: usize = 4;

#[derive(Args)]
pub struct Index {
    /// Name of the topic to index
    #[arg(value_parser = Topic::new)]
    topic: Topic,
    /// Index only the topic with this id, if the name has been reused [default: every topic that has had the name]
    #[arg(long, value_name = "ID", value_parser = Uuid::parse, allow_hyphen_values = true)]
    topic_id: Option<Uuid>,
}

/// The counts of a run. The field names are part of the JSON output.
#[derive(Default, Serialize)]
struct IndexSummary {
    indexed: usize,
    skipped: usize,
    failed: usize,
    /// The number of filters after the merge.
    filters: usize,
}

impl Index {
    pub async fn run(self, common: &GlobalOptions, config: &Config) -> Result<CommandOutcome> {
        let node = open_with_overrides(config).await?;
        let topic = &self.topic;
        let mut partitions = node.index.partitions_named(topic).await?;
        partitions.retain(|partition| self.topic_id.is_none_or(|id| id == partition.id.topic_id));
        if partitions.is_empty() {
            bail!(NotFound, "the archive has no such topic as {topic}; run `coldlog ls` to list the topics");
        }
        let fields = &node.archive.setup.policy(topic).indexed;
        if fields.is_empty() {
            bail!(
                Config,
                "the policy of {topic} indexes nothing; add index_keys = true or index_headers to its rule, or run \
                 `coldlog policy set {topic} index_keys=true`"
            );
        }
        node.archive.admission.admit_writer(None).await.map_err(as_misconfiguration)?;
        let mut summary = IndexSummary::default();
        let bar = &output::bytes_bar(0);
        for partition in &partitions {
            let id = &partition.id;
            let UnfilteredSegments { entries, filtered } = unfiltered_segments(partition, fields).await.context(id)?;
            summary.skipped += filtered;
            bar.inc_length(entries.iter().map(|entry| entry.size).sum());
            let reader = &node.reader;
            let build = |entry| async move {
                let built = build_filter(reader, partition, entry, fields, |bytes| bar.inc(bytes)).await;
                built.context(format_args!("{id} from offset {}", entry.key.start))
            };
            let mut results = stream::iter(&entries).map(build).buffer_unordered(PARALLEL_SEGMENTS);
            while let Some(result) = results.next().await {
                match result {
                    Ok(()) => summary.indexed += 1,
                    // The segment was deleted since the listing.
                    Err(error) if error.kind == Kind::NotFound => {}
                    Err(error) => {
                        summary.failed += 1;
                        bar.suspend(|| output::print_error(&error));
                    }
                }
            }
            summary.filters += merge_filters(partition).await.context(id)?;
        }
        bar.finish_and_clear();
        output::print_result(common.json, &summary, |IndexSummary { indexed, skipped, failed, filters }| {
            format!(
                "Segments: {indexed} indexed, {skipped} already indexed, {failed} failed. Filters after merging: {filters}"
            )
        })?;
        Ok(if summary.failed == 0 { CommandOutcome::Success } else { CommandOutcome::ProblemsFound })
    }
}
