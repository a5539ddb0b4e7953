//! The `coldlog gc` command, which lists or deletes garbage, and purges topics.

use std::time::Duration;

use clap::Args;
use coldlog_common::{error::Result, units};
use coldlog_core::{
    config::Config,
    index::Archive,
    maintenance::gc::{GarbageCollector, GcEvent, MINIMUM_AGE},
};
use coldlog_format::{kafka::Uuid, segment::StoreId};
use indicatif::ProgressBar;
use serde::Serialize;

use super::{CommandOutcome, GlobalOptions, as_misconfiguration, open_with_overrides, output};

#[derive(Args)]
pub struct Gc {
    /// Keep everything that is newer than this, such as 48h or 7d
    #[arg(long, value_name = "TIME", default_value = "24h", value_parser = units::duration)]
    grace: Duration,
    /// Delete the listed objects. Without this flag, nothing is changed
    #[arg(long)]
    apply: bool,
    /// Instead of garbage, list every segment of the topic with this id, and with --apply delete them. This is refused
    /// if a broker may still have the topic, or if it received a segment within the grace period. A purged topic id can
    /// never be tiered again
    #[arg(long, value_name = "ID", value_parser = Uuid::parse, allow_hyphen_values = true)]
    topic_id: Option<Uuid>,
}

/// The command's JSON output.
#[derive(Default, Serialize)]
struct GcReport {
    applied: bool,
    garbage: Vec<ReportedObject>,
    unindexed: Vec<ReportedObject>,
    suspects: Vec<UnusedTopic>,
    failed: u64,
}

#[derive(Serialize)]
struct ReportedObject {
    store: String,
    key: String,
    reason: &'static str,
}

#[derive(Serialize)]
struct UnusedTopic {
    topic: String,
    topic_id: String,
    segments: usize,
    reason: &'static str,
}

/// Prints each event of a run, and adds it to the report.
struct EventPrinter<'a> {
    archive: &'a Archive,
    json: bool,
    bar: ProgressBar,
    report: GcReport,
}

impl Gc {
    pub async fn run(self, common: &GlobalOptions, config: &Config) -> Result<CommandOutcome> {
        let node = &open_with_overrides(config).await?;
        if self.grace < MINIMUM_AGE && self.topic_id.is_none() {
            output::print_note(format_args!(
                "Unindexed uploads, replaced copies and tombstones are kept for {} hours regardless of --grace, \
                 because running operations may rely on them",
                MINIMUM_AGE.as_secs() / 3600
            ));
        }
        if self.apply {
            node.archive.admission.admit_writer(None).await.map_err(as_misconfiguration)?;
        }
        let partitions = node.archive.objects.all_partitions(None).await?;
        let bar = output::progress_bar(partitions.len() as u64, "{wide_bar} {pos}/{len} partitions");
        let collector = GarbageCollector { index: &node.index, grace: self.grace, is_unattended: false };
        let report = GcReport { applied: self.apply, ..GcReport::default() };
        let mut printer = EventPrinter { archive: &node.archive, json: common.json, bar, report };
        let on_event = &mut |event: GcEvent<'_>| printer.handle(event);
        match self.topic_id {
            Some(topic_id) => collector.purge_topic(&partitions, topic_id, self.apply, on_event).await?,
            None => collector.collect(&partitions, self.apply, on_event).await?,
        }
        node.notifications.flush().await;
        printer.bar.finish_and_clear();
        let GcReport { garbage, unindexed, failed, .. } = &printer.report;
        if common.json {
            output::print(serde_json::json!(printer.report))?;
        } else if self.apply {
            output::print(format_args!("Deleted: {}, failed: {failed}", garbage.len()))?;
        } else {
            output::print(format_args!("To delete: {}. Nothing was changed; pass --apply to delete.", garbage.len()))?;
        }
        Ok(if *failed == 0 && unindexed.is_empty() { CommandOutcome::Success } else { CommandOutcome::ProblemsFound })
    }
}

impl EventPrinter<'_> {
    fn handle(&mut self, event: GcEvent<'_>) -> Result<()> {
        match event {
            GcEvent::PartitionScanned => self.bar.inc(1),
            GcEvent::Garbage { store, key, reason } => {
                let store = self.store_name(store);
                let verb = if self.report.applied { "deleted" } else { "would delete" };
                self.print(format_args!("{verb} {store}:{key}: {reason}"))?;
                self.report.garbage.push(ReportedObject { store, key, reason });
            }
            GcEvent::Unindexed { store, key } => {
                let store = self.store_name(store);
                let reason = "not in the index, and perhaps the only copy; run `coldlog verify --repair`";
                self.print(format_args!("kept {store}:{key}: {reason}"))?;
                self.report.unindexed.push(ReportedObject { store, key, reason });
            }
            GcEvent::UnusedTopic { topic, reason } => {
                let segments = topic.segments().count();
                let topic_id = topic.id.to_string();
                let topic = topic.name.to_string();
                self.print(format_args!(
                    "kept {topic}: {reason}; `gc --topic-id {topic_id}` lists its {segments} segments"
                ))?;
                self.report.suspects.push(UnusedTopic { topic, topic_id, segments, reason });
            }
            GcEvent::Failed(error) => {
                self.report.failed += 1;
                self.bar.suspend(|| output::print_error(&error));
            }
        }
        Ok(())
    }

    /// Returns the store's name in the configuration, or its id if no configured store has that id.
    fn store_name(&self, store: StoreId) -> String {
        let setup = self.archive.setup.current();
        let named = setup.stores().find(|named| named.known_id() == Some(store));
        named.map_or_else(|| store.to_string(), |named| named.name.clone())
    }

    fn print(&self, line: std::fmt::Arguments) -> Result<()> {
        if self.json { Ok(()) } else { self.bar.suspend(|| output::print(line)) }
    }
}
