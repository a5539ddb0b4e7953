//! `coldlog restore`.

use std::path::PathBuf;

use bytesize::ByteSize;
use clap::Args;
use coldlog_common::error::{Context, Result, bail};
use coldlog_core::{
    config::Config,
    maintenance::restore::{Restored, restore},
    read::Selection,
};
use coldlog_format::kafka::{PartitionId, Topic, Uuid};
use serde_json::{Value, json};

use super::{
    Common, Verdict, output,
    select::{self, Select},
};

#[derive(Args)]
pub struct Restore {
    #[command(flatten)]
    select: Select,
    /// Where the partition directories go, such as a stopped broker's log dir
    #[arg(long, value_name = "DIR")]
    into: PathBuf,
    /// The id of the topic that has been created to take them, as `kafka-topics.sh --describe` shows it
    #[arg(long, value_name = "ID", value_parser = Uuid::parse, allow_hyphen_values = true)]
    new_topic_id: Option<Uuid>,
    /// That topic's name [default: the same]
    #[arg(long, value_name = "NAME", value_parser = Topic::new, requires = "new_topic_id")]
    new_name: Option<Topic>,
}

impl Restore {
    pub async fn run(self, common: &Common, config: &Config) -> Result<Verdict> {
        let (reader, selections) = self.select.open(config).await?;
        if selections.iter().all(|selection| selection.offsets.is_empty()) {
            bail!(NotFound, "the archive has nothing of the topic in that range");
        }
        for selection in &selections {
            self.check(selection)?;
        }
        let mut verdict = select::report_gaps(&selections);
        let bar = select::progress_bar(&selections);
        let mut described = Vec::new();
        for selection in &selections {
            let id = &selection.partition.id;
            let target = self.target(selection);
            let restored = restore(&reader, selection, &self.into, &target, &|offsets| bar.inc(offsets)).await;
            let restored = restored.context(id).inspect_err(|_| bar.finish_and_clear())?;
            bar.suspend(|| self.tell(common, selection, &restored))?;
            if restored.is_cut_short {
                verdict = Verdict::Findings;
            }
            described.push(self.describe(&target, &restored));
        }
        bar.finish_and_clear();
        if common.json {
            output::print(json!({ "partitions": described }))?;
        }
        if self.new_topic_id.is_none() {
            output::note("These keep the old topic id. A topic that has been created again needs --new-topic-id.");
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

    fn check(&self, selection: &Selection) -> Result<()> {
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
            let remedy = "move it away, or leave it out with --partition";
            bail!(Refused, "{} exists, and nothing is ever overwritten; {remedy}", directory.display());
        }
        Ok(())
    }

    fn tell(&self, common: &Common, selection: &Selection, restored: &Restored) -> Result<()> {
        let id = &selection.partition.id;
        let Restored { offsets, bytes, .. } = restored;
        if restored.is_cut_short {
            let why = "a transaction from there on does not end in the archive, or in the range";
            output::note(format_args!("{id} stops at offset {}: {why}; `cat --uncommitted` reads on", offsets.end));
        }
        if common.json {
            return Ok(());
        }
        let what = match offsets.is_empty() {
            true => "empty".to_owned(),
            false => format!("offsets {} to {}, {}", offsets.start, offsets.end - 1, ByteSize(*bytes)),
        };
        output::print(format_args!("{}: {what}", self.directory(&self.target(selection)).display()))
    }

    fn describe(&self, target: &PartitionId, restored: &Restored) -> Value {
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
