//! `coldlog policy`, and its subcommands.

mod explain;

use std::collections::BTreeMap;

use clap::{Args, Subcommand};
use coldlog_api::v1;
use coldlog_common::error::{Result, bail};
use coldlog_core::{
    cluster::{heartbeat::Heartbeat, operate::known_topics, words},
    config::Config,
    control::Target,
    policy::Pattern,
};
use coldlog_format::kafka::Topic;

use super::{Common, Verdict, open_existing, operator::Comment, output};

#[derive(Args)]
pub struct Policy {
    /// It need not exist yet [default: every topic in the archive]
    #[arg(value_parser = Topic::new)]
    topic: Option<Topic>,
    #[command(subcommand)]
    change: Option<Change>,
}

#[derive(Subcommand)]
enum Change {
    /// Override the file's settings on every sidecar, with no restart
    #[command(after_help = "Examples:\n  coldlog policy set 'payments.*' quota=10TiB over_quota=pause\n  \
        coldlog policy set --sidecars '*' upload_rate=50MiB/s --comment 'the network is busy'")]
    Set {
        #[command(flatten)]
        subject: Subject,
        /// Any key of a [[topics]] rule; with --sidecars, upload_rate or download_rate
        #[arg(required = true, value_name = "KEY=VALUE", value_parser = setting)]
        settings: Vec<(String, String)>,
    },
    /// Go back to the file's settings
    #[command(after_help = "Example:\n  coldlog policy unset 'payments.*' quota")]
    Unset {
        #[command(flatten)]
        subject: Subject,
        /// [default: all]
        #[arg(value_name = "KEY")]
        keys: Vec<String>,
    },
    /// Show who changed what and when, with pauses and flushes
    #[command(after_help = "Example:\n  coldlog policy history")]
    History,
}

#[derive(Args)]
struct Subject {
    /// A topic, or a glob in quotes
    #[arg(value_name = "MATCH", value_parser = Pattern::new)]
    pattern: Pattern,
    /// MATCH names sidecars, not topics
    #[arg(long)]
    sidecars: bool,
    /// Confirm a change that can delete archived data, or end its encryption
    #[arg(long)]
    yes: bool,
    #[command(flatten)]
    comment: Comment,
}

fn setting(text: &str) -> Result<(String, String)> {
    let Some((key, value)) = text.split_once('=') else {
        bail!(Config, "write KEY=VALUE, such as upload_rate=50MiB/s, and put a glob in quotes");
    };
    Ok((key.trim().into(), value.trim().into()))
}

impl Policy {
    pub async fn run(self, common: &Common, config: &Config) -> Result<Verdict> {
        let Some(change) = self.change else { return explain::run(self.topic, common, config).await };
        if let Some(topic) = self.topic {
            bail!(Config, "the topic comes after the subcommand, as in `coldlog policy set {topic} KEY=VALUE`");
        }
        let node = open_existing(config).await?;
        let changed = match change {
            Change::Set { subject: Subject { pattern, sidecars, yes, comment }, settings } => {
                let count = settings.len();
                let settings: BTreeMap<String, String> = settings.into_iter().collect();
                if settings.len() < count {
                    bail!(Config, "a key is given twice");
                }
                let known = match sidecars {
                    true => Heartbeat::read_all(&node.archive).await?.into_keys().collect(),
                    false => known_topics(&node).await?,
                };
                if !known.iter().any(|name| pattern.matches(name)) {
                    output::note(format_args!(
                        "warning: {:?} matches no name in `coldlog status` yet",
                        pattern.as_str()
                    ));
                }
                comment.operator(&node).set(Target::of(sidecars), pattern.as_str(), settings, yes).await?
            }
            Change::Unset { subject: Subject { pattern, sidecars, yes, comment }, keys } => {
                comment.operator(&node).unset(Target::of(sidecars), pattern.as_str(), keys, yes).await?
            }
            Change::History => {
                let state = node.control.refresh().await?;
                let changes: Vec<_> = state.records.iter().map(|(id, record)| record.message(id)).collect();
                return output::show(common.json, &changes, |changes| history(changes)).map(|()| Verdict::Clean);
            }
        };
        output::show(common.json, &changed, |change| format!("Stored: {}", describe(change))).map(|()| Verdict::Clean)
    }
}

fn history(changes: &[v1::Change]) -> String {
    let row = |change: &v1::Change| {
        [change.id.clone(), words::time(change.at_ms), change.by.clone(), describe(change), change.comment.clone()]
    };
    output::table(["ID", "TIME", "BY", "CHANGE", "COMMENT"], changes.iter().map(row))
}

fn describe(change: &v1::Change) -> String {
    let mut parts = vec![change.action.clone()];
    parts.extend(change.sidecars.then(|| "--sidecars".into()));
    parts.extend(change.mirror.then(|| "--mirror".into()));
    parts.push(change.r#match.clone());
    parts.extend((!change.from.is_empty()).then(|| format!("--from {}", change.from)));
    let is_set = change.action == "set";
    parts
        .extend(change.settings.iter().map(|(key, value)| if is_set { format!("{key}={value}") } else { key.clone() }));
    parts.extend((!change.reason.is_empty()).then(|| format!("({})", change.reason)));
    parts.extend(change.until_ms.map(|until| format!("until {}", words::time(until))));
    parts.join(" ")
}
