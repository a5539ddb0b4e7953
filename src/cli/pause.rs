//! `coldlog pause` and `coldlog resume`.

use std::time::Duration;

use clap::Args;

use super::{Common, Verdict, open_existing, operator::Comment, output};
use crate::{
    ambient,
    config::Config,
    control::ADMINISTRATIVE,
    error::Result,
    kafka::Topic,
    units,
    watch::{heartbeat::Heartbeat, words},
};

#[derive(Args)]
pub struct Pause {
    /// [default: every topic]
    #[arg(value_parser = Topic::new)]
    topic: Option<Topic>,
    #[command(flatten)]
    comment: Comment,
    /// A code for scripts and alerts, in capitals
    #[arg(long, value_name = "CODE", default_value = ADMINISTRATIVE)]
    reason: String,
    /// Resume by itself after this long
    #[arg(long = "for", value_name = "TIME", value_parser = units::duration)]
    duration: Option<Duration>,
}

#[derive(Args)]
pub struct Resume {
    /// [default: every topic]
    #[arg(value_parser = Topic::new)]
    topic: Option<Topic>,
    #[command(flatten)]
    comment: Comment,
}

impl Pause {
    pub async fn run(self, common: &Common, config: &Config) -> Result<Verdict> {
        let node = open_existing(config).await?;
        let change = self.comment.operator(&node).pause(self.topic.clone(), &self.reason, self.duration).await?;
        let until = change.until_ms.map(|until| format!(" until {}", words::time(until))).unwrap_or_default();
        let subject = self.topic.as_ref().map_or("every topic", Topic::as_str);
        let text =
            format!("Paused the uploads of {subject}{until}. Brokers' disks fill meanwhile; watch `coldlog status`.");
        output::show(common.json, &change, |_| text)?;
        if let Some(topic) = &self.topic
            && node.index.partitions_named(topic).await.is_ok_and(|partitions| partitions.is_empty())
        {
            output::note(format_args!("warning: the archive has no topic {topic} yet"));
        }
        Ok(Verdict::Clean)
    }
}

impl Resume {
    pub async fn run(self, common: &Common, config: &Config) -> Result<Verdict> {
        let (node, now_ms) = (open_existing(config).await?, ambient::now_ms());
        let (before, name) = (node.control.refresh().await?, self.topic.as_ref().map(Topic::as_str));
        let ended: Vec<&str> = match name {
            Some(name) => before.pause_of(name, now_ms).map(|_| name).into_iter().collect(),
            None => before.pauses(now_ms).map(|pause| pause.topic.as_deref().unwrap_or("every topic")).collect(),
        };
        let change = self.comment.operator(&node).resume(self.topic.clone()).await?;
        output::show(common.json, &change, |_| match &ended[..] {
            [] => "No operator had paused it.".into(),
            ended => format!("Resumed the uploads of {}.", ended.join(", ")),
        })?;
        let beats = Heartbeat::read_all(&node.archive).await.unwrap_or_default();
        let topics = beats.values().flatten().filter(|beat| beat.is_live(now_ms)).flat_map(|beat| &beat.topics);
        let held = topics.filter(|(topic, report)| {
            report.paused_by_quota_since_ms.is_some() && name.is_none_or(|name| name == *topic)
        });
        for topic in held.map(|(topic, _)| topic).collect::<std::collections::BTreeSet<_>>() {
            output::note(format_args!(
                "warning: {topic} stays paused by its quota; raise that with `coldlog policy set`"
            ));
        }
        Ok(Verdict::Clean)
    }
}
