//! `coldlog tier`.

use std::{collections::BTreeSet, path::PathBuf, pin::pin, sync::Arc};

use bytesize::ByteSize;
use clap::Args;
use coldlog_common::error::Result;
use coldlog_core::{
    config::Config,
    node::Node,
    policy::DEFAULT_STORE,
    upload::{
        tier,
        tier::{Outcome, Tiered},
    },
};
use futures::StreamExt;
use serde::Serialize;

use super::{Common, Verdict, as_misconfiguration, output};

#[derive(Args)]
pub struct Tier {
    /// Log dirs or partition directories
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Take each partition's newest segment too, up to the high watermark
    #[arg(long)]
    include_active: bool,
    /// Upload each compacted partition as a new log version, even if it could continue the earlier copies
    #[arg(long)]
    new_log_version: bool,
}

#[derive(Default, Serialize)]
struct Summary {
    uploaded: u64,
    uploaded_bytes: u64,
    skipped: u64,
    above_high_watermark: u64,
    failed: u64,
}

impl Tier {
    pub async fn run(self, common: &Common, config: &Config) -> Result<Verdict> {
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
        plan.errors.iter().for_each(output::complain);
        let mut summary = Summary { failed: plan.errors.len() as u64, ..Summary::default() };
        // A run with nothing but mistyped paths makes no archive.
        if plan.errors.is_empty() || !plan.is_empty() {
            node.archive.create().await.map_err(as_misconfiguration)?;
            node.control.refresh().await?;
            for cluster in plan.clusters().into_iter().map(Some).chain([None]) {
                node.archive.admit_writer(cluster).await.map_err(as_misconfiguration)?;
            }
        }
        let disabled = plan.leave_out_disabled(&node.archive);
        let setup = node.archive.setup();
        node.archive.check_distinct(&setup).await?;
        for name in plan
            .topics()
            .into_iter()
            .map(|topic| node.archive.policy(topic).store)
            .filter(|name| name != DEFAULT_STORE)
            .collect::<BTreeSet<_>>()
        {
            // Its topics fail one by one, and the others go on.
            if let Err(error) = node.archive.create_site(setup.site(&name)?).await {
                output::complain(&error);
            }
        }
        for topic in &disabled {
            output::note(format_args!("{topic} is left out: its policy says enabled = false"));
        }
        for id in plan.uncommitted() {
            output::note(format_args!(
                "nothing of {id} is archived, because replication-offset-checkpoint shows no committed record of it"
            ));
        }
        let hint = plan.is_empty() && disabled.is_empty() && !self.include_active && plan.errors.is_empty();
        bar.set_length(plan.bytes());
        let mut results = pin!(tier.run(plan));
        while let Some(result) = results.next().await {
            if let Ok(Outcome { new_version: Some((id, number)), .. }) = &result {
                let note = format!(
                    "{id} now has log version {number}, which is this replica's cleaned log. `cat --log-version {}` reads the earlier copies",
                    number - 1
                );
                bar.suspend(|| output::note(note));
            }
            match result.map(|outcome| outcome.tiered) {
                Ok(Tiered::Uploaded { bytes }) => {
                    summary.uploaded += 1;
                    summary.uploaded_bytes += bytes;
                }
                Ok(Tiered::AlreadyThere) => summary.skipped += 1,
                Ok(Tiered::AboveHighWatermark) => summary.above_high_watermark += 1,
                Ok(Tiered::Empty) => {}
                Err(error) => {
                    summary.failed += 1;
                    bar.suspend(|| output::complain(&error));
                }
            }
        }
        bar.finish_and_clear();
        if hint {
            output::note("No segment is closed yet; --include-active takes the newest one too.");
        }
        if common.json {
            output::print(serde_json::json!(summary))?;
        } else {
            let Summary { uploaded, uploaded_bytes, skipped, above_high_watermark, failed } = summary;
            output::print(format_args!(
                "Segments: {uploaded} uploaded ({}), {skipped} already archived or trimmed, \
                 {above_high_watermark} above the high watermark, {failed} failed",
                ByteSize(uploaded_bytes)
            ))?;
        }
        Ok(if summary.failed == 0 { Verdict::Clean } else { Verdict::Findings })
    }
}
