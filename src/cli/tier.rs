//! The `coldlog tier` command, which uploads the segments in a broker's log directories and exits.

use std::{collections::BTreeSet, path::PathBuf, pin::pin, sync::Arc};

use bytesize::ByteSize;
use clap::Args;
use coldlog_common::error::Result;
use coldlog_core::{
    config::Config,
    key_filter::merge_indexed_topics,
    node::Node,
    policy::DEFAULT_STORE,
    upload::{
        tier,
        tier::{NewLogVersion, SegmentOutcome, SegmentResult},
    },
};
use futures::StreamExt;
use serde::Serialize;

use super::{CommandOutcome, GlobalOptions, as_misconfiguration, output};

#[derive(Args)]
pub struct Tier {
    /// Kafka log directories (log.dirs), or single partition directories such as /var/lib/kafka/orders-0
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Also upload each partition's active (newest) segment, up to the high watermark
    #[arg(long)]
    include_active: bool,
    /// Upload each compacted partition as a new log version, which replaces the earlier copies for readers, even if the
    /// new segments could continue those copies
    #[arg(long)]
    new_log_version: bool,
}

/// The segment counts of a run. The field names are part of the JSON output.
#[derive(Default, Serialize)]
struct TierSummary {
    uploaded: u64,
    uploaded_bytes: u64,
    skipped: u64,
    above_high_watermark: u64,
    failed: u64,
}

impl Tier {
    pub async fn run(self, common: &GlobalOptions, config: &Config) -> Result<CommandOutcome> {
        let node = Node::open(config, None).await?;
        let bar = output::bytes_bar(0);
        let progress = bar.clone();
        let tier = tier::Tier {
            index: &node.index,
            reader: &node.reader,
            uploader: &node.uploader,
            include_active: self.include_active,
            new_log_version: self.new_log_version,
            progress: Arc::new(move |bytes| progress.inc(bytes)),
        };
        let mut plan = tier.plan(self.paths).await?;
        plan.errors.iter().for_each(output::print_error);
        let mut summary = TierSummary { failed: plan.errors.len() as u64, ..TierSummary::default() };
        // Do not create an archive if every path is wrong.
        if plan.errors.is_empty() || !plan.is_empty() {
            node.archive.stores.create_archive().await.map_err(as_misconfiguration)?;
            node.control.refresh().await?;
            for cluster in plan.clusters().into_iter().map(Some).chain([None]) {
                node.archive.admission.admit_writer(cluster).await.map_err(as_misconfiguration)?;
            }
        }
        let disabled = plan.remove_disabled_topics(&node.archive);
        let setup = node.archive.setup.current();
        node.archive.stores.check_distinct(&setup).await?;
        for name in plan
            .topics()
            .into_iter()
            .map(|topic| node.archive.setup.policy(topic).store)
            .filter(|name| name != DEFAULT_STORE)
            .collect::<BTreeSet<_>>()
        {
            // Only the segments that go to this store will fail, so the run continues.
            if let Err(error) = node.archive.stores.add_store(setup.store_named(&name)?).await {
                output::print_error(&error);
            }
        }
        for topic in &disabled {
            output::print_note(format_args!("{topic} is skipped: its policy has enabled = false"));
        }
        for id in plan.uncommitted() {
            output::print_note(format_args!(
                "{id} is skipped: replication-offset-checkpoint shows no committed records in it"
            ));
        }
        let has_no_closed_segments =
            plan.is_empty() && disabled.is_empty() && !self.include_active && plan.errors.is_empty();
        bar.set_length(plan.bytes());
        let topics: BTreeSet<_> = plan.topics().into_iter().cloned().collect();
        let mut results = pin!(tier.run(plan));
        while let Some(result) = results.next().await {
            if let Ok(SegmentOutcome { new_version: Some(NewLogVersion { partition, number }), .. }) = &result {
                let note = format!(
                    "{partition} now has log version {number}, which is this replica's compacted log. To read the \
                     earlier copies, run `cat --log-version {}`",
                    number - 1
                );
                bar.suspend(|| output::print_note(note));
            }
            match result.map(|outcome| outcome.result) {
                Ok(SegmentResult::Uploaded { bytes }) => {
                    summary.uploaded += 1;
                    summary.uploaded_bytes += bytes;
                }
                Ok(SegmentResult::AlreadyArchived) => summary.skipped += 1,
                Ok(SegmentResult::AboveHighWatermark) => summary.above_high_watermark += 1,
                Ok(SegmentResult::Empty) => {}
                Err(error) => {
                    summary.failed += 1;
                    bar.suspend(|| output::print_error(&error));
                }
            }
        }
        for error in merge_indexed_topics(&node.index, |id| topics.contains(&id.topic)).await {
            bar.suspend(|| output::print_note(format_args!("warning: cannot merge key filters: {error}")));
        }
        node.notifications.flush().await;
        bar.finish_and_clear();
        if has_no_closed_segments {
            output::print_note("No segment is closed yet; pass --include-active to upload the active segments.");
        }
        if common.json {
            output::print(serde_json::json!(summary))?;
        } else {
            let TierSummary { uploaded, uploaded_bytes, skipped, above_high_watermark, failed } = summary;
            output::print(format_args!(
                "Segments: {uploaded} uploaded ({}), {skipped} already archived or trimmed, \
                 {above_high_watermark} above the high watermark, {failed} failed",
                ByteSize(uploaded_bytes)
            ))?;
        }
        Ok(if summary.failed == 0 { CommandOutcome::Success } else { CommandOutcome::ProblemsFound })
    }
}
