//! The `coldlog move` and `coldlog rekey` commands, which change a topic's store or encryption key.

use clap::Args;
use coldlog_common::error::{Result, bail};
use coldlog_core::{
    config::Config,
    index::Index,
    maintenance::{RewriteEvent, RewriteSummary, TopicRewriter},
};
use coldlog_format::kafka::{Topic, Uuid};
use indicatif::ProgressBar;

use super::{CommandOutcome, GlobalOptions, as_misconfiguration, open_with_overrides, output};

#[derive(Args)]
struct TopicArgs {
    /// Name of the topic whose archived segments are changed
    #[arg(value_parser = Topic::new)]
    topic: Topic,
    /// Change only the topic with this id, if the name has been reused [default: every topic that has had the name]
    #[arg(long, value_name = "ID", value_parser = Uuid::parse, allow_hyphen_values = true)]
    topic_id: Option<Uuid>,
}

#[derive(Args)]
pub struct Move {
    #[command(flatten)]
    selected: TopicArgs,
    /// Name of the destination store in the configuration file. New segments still go to the store that the topic's
    /// policy names
    #[arg(long, value_name = "STORE")]
    to: String,
}

#[derive(Args)]
pub struct Rekey {
    #[command(flatten)]
    selected: TopicArgs,
    /// Name of the new encryption key in the configuration file. New segments still use the key that the topic's
    /// policy names
    #[arg(long, value_name = "KEY")]
    to: String,
}

impl Move {
    pub async fn run(self, common: &GlobalOptions, config: &Config) -> Result<CommandOutcome> {
        let node = open_with_overrides(config).await?;
        let target = node.archive.setup.current().store_named(&self.to)?.clone();
        let target_id = node.archive.stores.check_marker_of(&target).await.map_err(as_misconfiguration)?;
        let bar = output::bytes_bar(0);
        let on_event = |event| show_event(&bar, event);
        let summary = self.selected.rewriter(&node.index, &on_event).move_to(&target, target_id).await;
        node.notifications.flush().await;
        let summary = summary?;
        let topic = &self.selected.topic;
        let store = node.archive.setup.policy(topic).store;
        if store != self.to {
            output::print_note(format_args!("warning: the policy of {topic} still sends new segments to `{store}`"));
        }
        print_summary(common, &summary, &format!("moved to `{}`", self.to), "already in that store")
    }
}

impl Rekey {
    pub async fn run(self, common: &GlobalOptions, config: &Config) -> Result<CommandOutcome> {
        if !config.keys.0.contains_key(&self.to) {
            bail!(Config, "no key is named `{0}`; add it as [keys.{0}] to the configuration of every sidecar", self.to);
        }
        let node = open_with_overrides(config).await?;
        let bar = output::progress_bar(0, "{wide_bar} {pos}/{len} segments");
        let on_event = |event| show_event(&bar, event);
        let summary = self.selected.rewriter(&node.index, &on_event).rekey_to(&self.to).await;
        node.notifications.flush().await;
        let summary = summary?;
        if summary.not_encrypted > 0 {
            let count = summary.not_encrypted;
            output::print_note(format_args!(
                "error: {count} segments were stored without encryption, and rekey cannot encrypt them"
            ));
        }
        let topic = &self.selected.topic;
        if let Some(key) = node.archive.setup.policy(topic).encryption_key.filter(|key| *key != self.to) {
            output::print_note(format_args!(
                "warning: the policy of {topic} still encrypts new segments under `{key}`"
            ));
        }
        print_summary(common, &summary, &format!("rekeyed to `{}`", self.to), "already using that key")
    }
}

impl TopicArgs {
    fn rewriter<'a>(&'a self, index: &'a Index, on_event: &'a (dyn Fn(RewriteEvent) + Sync)) -> TopicRewriter<'a> {
        TopicRewriter { index, topic: &self.topic, topic_id: self.topic_id, on_event }
    }
}

fn show_event(bar: &ProgressBar, event: RewriteEvent) {
    match event {
        RewriteEvent::WorkFound(work) => bar.inc_length(work),
        RewriteEvent::WorkDone(work) => bar.inc(work),
        RewriteEvent::Failed(error) => bar.suspend(|| output::print_error(&error)),
        RewriteEvent::Finished { is_complete } => {
            bar.finish_and_clear();
            if !is_complete {
                output::print_note(
                    "warning: segments are still arriving, and the newest were not checked; run this command again",
                );
            }
        }
    }
}

fn print_summary(
    common: &GlobalOptions,
    summary: &RewriteSummary,
    changed_text: &str,
    skipped_text: &str,
) -> Result<CommandOutcome> {
    let RewriteSummary { changed, skipped, failed, not_encrypted, kept, bundled } = *summary;
    if bundled > 0 {
        output::print_note(format_args!(
            "error: {bundled} segments are still in the backup's bundles, and were not {changed_text}; keep their old \
             store and key, and run this command again after the backup's next fold"
        ));
    }
    if kept > 0 {
        output::print_note(format_args!(
            "error: {kept} deleted segments are still kept, and were not {changed_text}; keep their old store and key \
             until keep_deleted expires and they are removed"
        ));
    }
    if common.json {
        output::print(serde_json::json!(summary))?;
    } else {
        output::print(format_args!("Segments: {changed} {changed_text}, {skipped} {skipped_text}, {failed} failed"))?;
    }
    Ok(if failed + not_encrypted + kept + bundled == 0 {
        CommandOutcome::Success
    } else {
        CommandOutcome::ProblemsFound
    })
}
