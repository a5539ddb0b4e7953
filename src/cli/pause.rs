//! `coldlog pause` and `coldlog resume`, which stop and restart uploads or mirrors.

use std::{collections::BTreeSet, time::Duration};

use clap::Args;
use coldlog_common::{error::Result, runtime, units};
use coldlog_core::{
    cluster::{Heartbeat, StatusObject},
    config::Config,
    control::{ADMINISTRATIVE, Seek},
};
use coldlog_format::kafka::Topic;

use super::{CommandOutcome, GlobalOptions, open_existing, operator::Comment, output};
use crate::format;

#[derive(Args)]
pub struct Pause {
    /// The topic to pause [default: every topic]
    #[arg(value_parser = Topic::new)]
    topic: Option<Topic>,
    #[command(flatten)]
    comment: Comment,
    /// A reason code for scripts and alerts, made of capital letters, digits and underscores
    #[arg(long, value_name = "CODE", default_value = ADMINISTRATIVE)]
    reason: String,
    /// Resume automatically after this long [default: stay paused until `coldlog resume`]
    #[arg(long = "for", value_name = "TIME", value_parser = units::duration)]
    duration: Option<Duration>,
    /// Pause the mirrors instead of the uploads
    #[arg(long)]
    mirror: bool,
}

#[derive(Args)]
pub struct Resume {
    /// The topic to resume [default: every topic]
    #[arg(value_parser = Topic::new)]
    topic: Option<Topic>,
    #[command(flatten)]
    comment: Comment,
    /// Resume the mirrors instead of the uploads
    #[arg(long)]
    mirror: bool,
    /// Where the mirrors resume: `latest` skips the backlog, and `earliest` goes back for skipped records [default:
    /// where they stopped]
    #[arg(long, value_name = "WHERE", value_parser = Seek::parse, requires = "mirror")]
    from: Option<Seek>,
}

impl Pause {
    pub async fn run(self, common: &GlobalOptions, config: &Config) -> Result<CommandOutcome> {
        let node = open_existing(config).await?;
        let operator = self.comment.operator(&node).for_mirrors(self.mirror);
        let change = operator.pause(self.topic.clone(), &self.reason, self.duration).await?;
        let until = change.until_ms.map(|until| format!(" until {}", format::time(until))).unwrap_or_default();
        let subject = self.topic.as_ref().map_or("every topic", Topic::as_str);
        let text = match self.mirror {
            true => format!("Paused the mirrors of {subject}{until}."),
            false => format!(
                "Paused the uploads of {subject}{until}. The brokers' disks fill during the pause; watch them with `coldlog status`."
            ),
        };
        output::print_result(common.json, &change, |_| text)?;
        if let Some(topic) = &self.topic
            && node.index.partitions_named(topic).await.is_ok_and(|partitions| partitions.is_empty())
        {
            output::print_note(format_args!("warning: the archive has no topic {topic} yet"));
        }
        Ok(CommandOutcome::Success)
    }
}

impl Resume {
    pub async fn run(self, common: &GlobalOptions, config: &Config) -> Result<CommandOutcome> {
        let node = open_existing(config).await?;
        let now_ms = runtime::now_ms();
        let before = node.control.refresh().await?;
        let name = self.topic.as_ref().map(Topic::as_str);
        let pauses = if self.mirror { &before.mirror_pauses } else { &before.upload_pauses };
        let work = if self.mirror { "mirrors" } else { "uploads" };
        let ended: Vec<&str> = match name {
            Some(name) => pauses.for_topic(name, now_ms).map(|_| name).into_iter().collect(),
            None => pauses.active(now_ms).map(|pause| pause.topic.as_deref().unwrap_or("every topic")).collect(),
        };
        let change =
            self.comment.operator(&node).for_mirrors(self.mirror).resume(self.topic.clone(), self.from).await?;
        output::print_result(common.json, &change, |_| match (&ended[..], self.from) {
            (_, Some(from)) => {
                format!("The mirrors of {} continue from the {} offset.", name.unwrap_or("every topic"), from.name())
            }
            ([], _) => "There was no pause to end.".into(),
            (ended, _) => format!("Resumed the {work} of {}.", ended.join(", ")),
        })?;
        if self.mirror {
            return Ok(CommandOutcome::Success);
        }
        let heartbeats = Heartbeat::read_all(&node.archive).await.unwrap_or_default();
        let topics = heartbeats
            .values()
            .flatten()
            .filter(|heartbeat| heartbeat.is_live(now_ms))
            .flat_map(|heartbeat| &heartbeat.topics);
        let paused_by_quota = topics.filter(|(topic, report)| {
            report.paused_by_quota_since_ms.is_some() && name.is_none_or(|name| name == *topic)
        });
        for topic in paused_by_quota.map(|(topic, _)| topic).collect::<BTreeSet<_>>() {
            output::print_note(format_args!(
                "warning: {topic} stays paused by its quota; raise the quota with `coldlog policy set`"
            ));
        }
        Ok(CommandOutcome::Success)
    }
}
