//! `coldlog gc`.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use clap::Args;
use coldlog_common::{
    error::{Context, Error, Result, bail},
    units,
};
use coldlog_core::{
    cluster::holders::Holders,
    config::Config,
    index::{ArchivedTopic, View},
    maintenance,
    maintenance::{gc, gc::Garbage},
    node::Node,
};
use coldlog_format::{
    kafka::{PartitionId, Topic, Uuid},
    segment::{StoreId, layout},
};
use futures::future::join_all;
use indicatif::ProgressBar;
use serde::Serialize;

use super::{Common, Verdict, as_misconfiguration, open_with_overrides, output};

const PARALLEL_PARTITIONS: usize = 8;

#[derive(Args)]
pub struct Gc {
    /// Spare anything younger than this
    #[arg(long, value_name = "TIME", default_value = "24h", value_parser = units::duration)]
    grace: Duration,
    /// Delete what is found
    #[arg(long)]
    apply: bool,
    /// Delete all of the topic with this id instead
    #[arg(long, value_name = "ID", value_parser = Uuid::parse, allow_hyphen_values = true)]
    topic_id: Option<Uuid>,
}

#[derive(Default, Serialize)]
struct Report {
    applied: bool,
    garbage: Vec<Item>,
    unindexed: Vec<Item>,
    suspects: Vec<Suspect>,
    failed: u64,
}

#[derive(Serialize)]
struct Item {
    store: String,
    key: String,
    reason: &'static str,
}

#[derive(Serialize)]
struct Suspect {
    topic: String,
    topic_id: String,
    segments: usize,
    reason: &'static str,
}

struct Run<'a> {
    node: &'a Node,
    gc: gc::Gc<'a>,
    json: bool,
    bar: ProgressBar,
    report: Report,
}

impl Gc {
    pub async fn run(self, common: &Common, config: &Config) -> Result<Verdict> {
        let node = &open_with_overrides(config).await?;
        if self.grace < gc::MINIMUM_AGE && self.topic_id.is_none() {
            output::note(format_args!(
                "Unindexed uploads, replaced copies and tombstones stay for {} hours whatever the grace period, because \
                 work under way may rely on them",
                gc::MINIMUM_AGE.as_secs() / 3600
            ));
        }
        if self.apply {
            node.archive.admit_writer(None).await.map_err(as_misconfiguration)?;
        }
        let partitions = node.archive.all_partitions(None).await?;
        let bar = output::progress_bar(partitions.len() as u64, "{wide_bar} {pos}/{len} partitions");
        let gc = gc::Gc { index: &node.index, grace: self.grace, is_unattended: false };
        let report = Report { applied: self.apply, ..Report::default() };
        let mut run = Run { node, gc, json: common.json, bar, report };
        match self.topic_id {
            Some(topic_id) => {
                run.purge(partitions.iter().filter(|partition| partition.topic_id == topic_id).collect()).await?
            }
            None => run.collect(&partitions).await?,
        }
        run.bar.finish_and_clear();
        let Report { garbage, unindexed, failed, .. } = &run.report;
        if common.json {
            output::print(serde_json::json!(run.report))?;
        } else if self.apply {
            output::print(format_args!("Deleted: {}, failed: {failed}", garbage.len()))?;
        } else {
            output::print(format_args!("To delete: {}. Nothing was changed; --apply deletes.", garbage.len()))?;
        }
        Ok(if *failed == 0 && unindexed.is_empty() { Verdict::Clean } else { Verdict::Findings })
    }
}

impl Run<'_> {
    async fn collect(&mut self, partitions: &BTreeSet<PartitionId>) -> Result<()> {
        let gc = gc::Gc { ..self.gc };
        let survey = async |partition: &PartitionId| gc.survey(partition).await.context(partition);
        for group in partitions.iter().collect::<Vec<_>>().chunks(PARALLEL_PARTITIONS) {
            for survey in join_all(group.iter().map(|partition| survey(partition))).await {
                self.bar.inc(1);
                let Ok(survey) = survey.map_err(|error| self.fail(&error)) else { continue };
                self.remove(survey.garbage).await?;
                for (store, key) in survey.unindexed {
                    let item = self.item(
                        store,
                        key,
                        "not in the index, and perhaps the only copy; run `coldlog verify --repair`",
                    );
                    self.say(format_args!("kept {}:{}: {}", item.store, item.key, item.reason))?;
                    self.report.unindexed.push(item);
                }
            }
        }
        let leftovers = gc.leftovers().await.map_err(|error| self.fail(&error));
        self.remove(leftovers.unwrap_or_default()).await?;
        self.topics(partitions).await
    }

    async fn remove(&mut self, all: Vec<Garbage>) -> Result<()> {
        for garbage in all {
            match if self.report.applied { self.gc.remove(&garbage).await } else { Ok(()) } {
                Ok(()) => self.found(garbage.store, garbage.key, garbage.reason)?,
                Err(error) => self.fail(&error),
            }
        }
        Ok(())
    }

    /// Looks at the topics that no broker seems to have. Their records stay: they may be a lost cluster's only copy.
    async fn topics(&mut self, partitions: &BTreeSet<PartitionId>) -> Result<()> {
        let Ok(holders) = Holders::read(&self.node.archive).await.map_err(|error| self.fail(&error)) else {
            return Ok(());
        };
        for name in partitions.iter().map(|partition| &partition.topic).collect::<BTreeSet<&Topic>>() {
            // A topic that cannot be listed has been reported already.
            let Ok(topics) = self.node.index.topics_named(name).await else { continue };
            for (age, topic) in topics.iter().rev().enumerate() {
                let id = topic.id.to_string();
                let is_on_no_broker = holders.is_on_no_broker(&id, topic.since_ms);
                let is_kafkas =
                    |(_, view): &(_, Arc<View>)| view.kafkas().next().is_some() && !view.is_deleted_by_kafka();
                if topic.is_empty() {
                    if is_on_no_broker || topic.partitions.is_empty() {
                        self.mark_deleted(topic).await?;
                    }
                } else if age > 0 && !holders.has(&id) {
                    self.suspect(topic, "a newer topic has its name")?;
                } else if is_on_no_broker && topic.partitions.iter().any(is_kafkas) {
                    self.suspect(topic, "no broker has it")?;
                }
            }
        }
        Ok(())
    }

    /// Takes an empty topic out of listings. It comes back if a segment is ever added.
    async fn mark_deleted(&mut self, topic: &ArchivedTopic) -> Result<()> {
        let archive = &self.node.archive;
        let folder = layout::Tree::Index.topic_id(&topic.name, topic.id);
        if archive.default_store().status_if_any(&format!("{folder}{}", layout::TOPIC_DELETED)).await?.is_none() {
            if self.report.applied {
                archive.mark_topic_deleted(&topic.name, topic.id).await?;
            }
            self.found(StoreId::DEFAULT, folder, "empty topic that no broker has")?;
        }
        Ok(())
    }

    fn suspect(&mut self, topic: &ArchivedTopic, reason: &'static str) -> Result<()> {
        let name = &topic.name;
        let id = topic.id;
        let segments = topic.segments().count();
        self.say(format_args!("kept {name}: {reason}; `gc --topic-id {id}` lists its {segments} segments"))?;
        self.report.suspects.push(Suspect { topic: name.to_string(), topic_id: id.to_string(), segments, reason });
        Ok(())
    }

    async fn purge(&mut self, partitions: Vec<&PartitionId>) -> Result<()> {
        if partitions.first().is_some_and(|partition| partition.topic_id == Uuid::ZERO) {
            bail!(Config, "the zero id is that of every topic that has none, so it cannot be purged");
        }
        if partitions.is_empty() {
            bail!(NotFound, "no topic in the archive has that id");
        }
        let mut views = Vec::new();
        for id in partitions {
            let partition = self.node.index.partition(id);
            views.push((id, partition.clone(), partition.confirmed_view().await?));
        }
        let (PartitionId { topic, topic_id, .. }, ..) = views[0];
        let since_ms = views.iter().filter_map(|(.., view)| view.since_ms()).min();
        let holders = Holders::read(&self.node.archive).await?;
        holders
            .check_unheld(&topic_id.to_string(), since_ms)
            .context(format_args!("cannot purge {topic} ({topic_id})"))?;
        for (id, _, view) in &views {
            // A purged topic can never be tiered again.
            if view.live().any(|entry| !self.gc.is_old(entry.stored_at_ms)) {
                let remedy = "if the id is right and no broker has the topic, give a shorter --grace";
                bail!(Refused, "{id} was added to within the grace period, so it may be in use; {remedy}");
            }
        }
        for (id, partition, view) in views {
            let is_kept = self.node.archive.policy(&id.topic).keep_deleted.is_some_and(|time| !time.is_zero());
            let reason =
                if is_kept { "topic purged; its data stays until keep_deleted is over" } else { "topic purged" };
            if self.report.applied
                && let Err(error) = maintenance::purge(&self.node.archive, &partition).await.context(id)
            {
                self.fail(&error);
                continue;
            }
            for entry in view.live() {
                self.found(entry.store, layout::log(id, &entry.key, entry.attempt), reason)?;
            }
        }
        Ok(())
    }

    fn item(&self, store: StoreId, key: String, reason: &'static str) -> Item {
        let setup = self.node.archive.setup();
        let name = setup.sites().find(|site| site.known_id() == Some(store)).map(|site| site.name.clone());
        Item { store: name.unwrap_or_else(|| store.to_string()), key, reason }
    }

    fn found(&mut self, store: StoreId, key: String, reason: &'static str) -> Result<()> {
        let item = self.item(store, key, reason);
        let verb = if self.report.applied { "deleted" } else { "would delete" };
        self.say(format_args!("{verb} {}:{}: {reason}", item.store, item.key))?;
        self.report.garbage.push(item);
        Ok(())
    }

    fn say(&self, line: std::fmt::Arguments) -> Result<()> {
        if self.json { Ok(()) } else { self.bar.suspend(|| output::print(line)) }
    }

    fn fail(&mut self, error: &Error) {
        self.report.failed += 1;
        self.bar.suspend(|| output::complain(error));
    }
}
