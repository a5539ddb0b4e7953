//! `coldlog restore-cluster`, which brings topics, groups, settings and ACLs into a running cluster.

use bytesize::ByteSize;
use clap::Args;
use coldlog_backup::restore::{Plan, Progress, RestoreOptions, execute, plan};
use coldlog_common::error::{Result, bail};
use coldlog_core::{
    cluster_restore::{PartitionRestore, RestoreRequest, Restores, TopicRestore},
    policy::Pattern,
};
use coldlog_store::Location;
use serde_json::{Value, json};

use super::{CommandOutcome, GlobalOptions, backup::BrokerFlags, open_with_overrides, output};
use crate::{config::ConfigFile, format};

#[derive(Args)]
pub struct RestoreCluster {
    /// Topic names or globs. A deleted topic is restored only if it is named [default: all topics]
    #[arg(value_name = "TOPIC", value_parser = Pattern::new)]
    topics: Vec<Pattern>,
    #[command(flatten)]
    cluster: BrokerFlags,
    /// Clone from another cluster's archive, which is never changed [default: take this archive over]
    #[arg(long, value_name = "STORE", value_parser = parse_store)]
    from: Option<String>,
    /// Restore the state at this RFC 3339 time [default: the latest state]
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    until: Option<i64>,
    /// Go on even if the archive cannot prove that no transaction is split between its partitions
    #[arg(long)]
    allow_split_transactions: bool,
    /// Restore only the records after a partition's last gap, instead of failing
    #[arg(long)]
    skip_gaps: bool,
    /// Drop an unfinished restore. The topics that it has created stay, and may lack their history
    #[arg(long, conflicts_with_all = ["topics", "from", "until"])]
    abandon: bool,
    /// Carry out the plan. Without this flag, nothing is changed
    #[arg(long)]
    yes: bool,
}

/// Makes a directory's path absolute, because the sidecars read it too.
fn parse_store(text: &str) -> Result<String> {
    Ok(match Location::parse(text)? {
        Location::Directory(path) => std::path::absolute(path)?.display().to_string(),
        _ => text.into(),
    })
}

fn parse_time(text: &str) -> Result<i64> {
    match text.parse::<jiff::Timestamp>() {
        Ok(time) => Ok(time.as_millisecond()),
        Err(_) => bail!(Config, "expected a time with its zone, such as 2026-01-31T09:00:00Z"),
    }
}

impl RestoreCluster {
    pub async fn run(self, common: &GlobalOptions, file: &ConfigFile) -> Result<CommandOutcome> {
        let client = self.cluster.client(file, "coldlog-restore")?;
        let node = open_with_overrides(&file.node).await?;
        if self.abandon {
            let restores = Restores(&node.archive);
            let Some(request) = restores.open_for(&client.layout().await?.id).await? else {
                bail!(NotFound, "no restore into this cluster is unfinished");
            };
            if self.yes {
                restores.close(request.id).await?;
            }
            let text = if self.yes {
                "Dropped the unfinished restore."
            } else {
                "Nothing was changed; pass --yes to drop the restore."
            };
            output::print_result(common.json, &json!({ "abandoned": self.yes }), |_| text.into())?;
            return Ok(CommandOutcome::Success);
        }
        let options =
            RestoreOptions { patterns: self.topics, from: self.from, until_ms: self.until, skips_gaps: self.skip_gaps };
        let plan = plan(&node, &client, &options).await?;
        let request = &plan.request;
        let say = |text: String| if common.json { Ok(()) } else { output::print(text) };
        say(describe(&plan))?;
        if let Some(doubt) = plan.doubt.as_ref().filter(|_| self.yes && !self.allow_split_transactions) {
            bail!(
                Refused,
                "the restore may split a transaction, because {doubt}; to accept that, add --allow-split-transactions"
            );
        }
        let mut losses = losses(&plan);
        if self.yes {
            let partitions = request.topics.iter().flat_map(|topic| &topic.partitions);
            let bar = output::bytes_bar(partitions.map(|it| it.bytes * it.replicas.len() as u64).sum());
            let on_progress = |progress: Progress| match progress {
                Progress::Written(bytes) => bar.set_position(bytes),
                Progress::Retrying(error) => {
                    bar.suspend(|| output::print_note(format_args!("warning: a broker {error}; it is retrying")))
                }
                Progress::Serving(topic) => {
                    bar.suspend(|| output::print_note(format_args!("Restored {}.", topic.name)))
                }
            };
            let outcome = execute(&node, &client, &plan, &on_progress).await;
            bar.finish_and_clear();
            losses.extend(outcome?);
        }
        let bootstrap: Vec<String> = self.cluster.bootstrap(file).iter().map(ToString::to_string).collect();
        let commands: Vec<String> =
            request.topics.iter().filter_map(|topic| retention_command(&bootstrap.join(","), topic)).collect();
        if common.json {
            output::print(to_json(&plan, self.yes, &losses, &commands))?;
        }
        say(format!(
            "\n{}\n  {}",
            if self.yes {
                "The restore is complete, with these losses:"
            } else {
                "The restore would have these losses:"
            },
            losses.join("\n  ")
        ))?;
        if !commands.is_empty() {
            say(format!(
                "\nRetention is off where it would delete restored records at once. To turn it on:\n  {}",
                commands.join("\n  ")
            ))?;
        }
        if !self.yes {
            say("\nNothing was changed; pass --yes to restore.".into())?;
        }
        Ok(CommandOutcome::Success)
    }
}

fn attached_offsets(partition: &PartitionRestore) -> u64 {
    partition.downloaded().start.abs_diff(partition.offsets.start)
}

fn describe(plan: &Plan) -> String {
    let RestoreRequest { cluster, from, point_ms, topics, groups, acls, quotas, .. } = &plan.request;
    let verb = if plan.is_resumed { "Resuming the restore of" } else { "Plan: restore" };
    let state = point_ms.map_or("what the archive has".into(), |ms| format!("the state of {}", format::time(ms)));
    let mut lines = vec![format!("{verb} {state} into cluster {cluster}.")];
    lines.extend(from.iter().map(|url| format!("The records come from {url}, which is not changed.")));
    lines.extend(
        plan.former_owner
            .iter()
            .map(|owner| format!("The cluster takes the archive over, and cluster {owner} can no longer write to it.")),
    );
    if plan.downloads_history {
        lines.push(
            "Tiered history is downloaded and not attached, because a broker uses Kafka's own metadata manager.".into(),
        );
    }
    let row = |topic: &TopicRestore| {
        let sum = |value: fn(&PartitionRestore) -> u64| topic.partitions.iter().map(value).sum::<u64>();
        [
            topic.name.to_string(),
            topic.partitions.len().to_string(),
            topic.partitions.first().map_or(0, |first| first.replicas.len()).to_string(),
            sum(|it| it.offsets.end.abs_diff(it.offsets.start)).to_string(),
            sum(attached_offsets).to_string(),
            ByteSize(sum(|it| it.bytes)).to_string(),
        ]
    };
    let columns = ["TOPIC", ">PARTITIONS", ">REPLICAS", ">OFFSETS", ">ATTACHED", ">DOWNLOAD PER REPLICA"];
    lines.push(format!("\n{}\n", output::table(columns, topics.iter().map(row))));
    lines.push(format!("Consumer groups: {}, ACLs: {}, quotas: {}", groups.len(), acls.len(), quotas.len()));
    lines.join("\n")
}

fn losses(plan: &Plan) -> Vec<String> {
    let mut losses = plan.request.losses.clone();
    losses.extend(plan.doubt.iter().map(|doubt| format!("A transaction may be split, because {doubt}.")));
    let end = plan
        .request
        .point_ms
        .map_or("with their last archived segments".into(), |ms| format!("at {}", format::time(ms)));
    losses.push(format!("The restored topics end {end}. Transactions that were open then are aborted."));
    losses.push("No backup has producer sessions, SCRAM credentials or broker settings.".into());
    losses
}

fn retention_command(bootstrap: &str, topic: &TopicRestore) -> Option<String> {
    let settings: Vec<String> =
        topic.postponed_settings.iter().map(|(name, value)| format!("{name}={value}")).collect();
    let name = &topic.name;
    (!settings.is_empty()).then(|| {
        format!(
            "kafka-configs.sh --bootstrap-server {bootstrap} --alter --topic {name} --add-config {}",
            settings.join(",")
        )
    })
}

fn to_json(plan: &Plan, is_done: bool, losses: &[String], commands: &[String]) -> Value {
    let request = &plan.request;
    let partition = |(number, it): (usize, &PartitionRestore)| {
        json!({
            "partition": number,
            "replicas": it.replicas,
            "start_offset": it.offsets.start,
            "attached_until": it.downloaded().start,
            "end_offset": it.offsets.end,
            "download_bytes": it.bytes,
        })
    };
    let topic = |topic: &TopicRestore| {
        json!({
            "topic": topic.name,
            "source_topic_id": topic.source_id,
            "settings": topic.settings,
            "partitions": topic.partitions.iter().enumerate().map(partition).collect::<Value>(),
        })
    };
    json!({
        "restored": is_done,
        "resumed": plan.is_resumed,
        "point_ms": request.point_ms,
        "former_owner": plan.former_owner,
        "may_split_transactions": plan.doubt.is_some(),
        "topics": request.topics.iter().map(topic).collect::<Value>(),
        "groups": request.groups,
        "acls": request.acls.len(),
        "quotas": request.quotas.len(),
        "losses": losses,
        "retention_commands": commands,
    })
}
