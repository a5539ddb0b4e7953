//! `coldlog policy`, and its subcommands that set, remove and list overrides.

mod explain;

use std::collections::BTreeMap;

use clap::{Args, Subcommand};
use coldlog_api::v1;
use coldlog_common::error::{Result, bail};
use coldlog_core::{
    admin::known_topics,
    cluster::{Heartbeat, StatusObject},
    config::Config,
    control::Target,
    policy::Pattern,
};
use coldlog_format::kafka::Topic;

use super::{CommandOutcome, GlobalOptions, open_existing, operator::Comment, output};
use crate::format;

#[derive(Args)]
pub struct Policy {
    /// The topic to explain, which need not exist yet [default: every topic in the archive]
    #[arg(value_parser = Topic::new)]
    topic: Option<Topic>,
    #[command(subcommand)]
    subcommand: Option<PolicyCommand>,
}

#[derive(Subcommand)]
enum PolicyCommand {
    /// Override settings of the configuration file on every sidecar, without a restart
    #[command(after_help = "Examples:\n  coldlog policy set 'payments.*' quota=10TiB over_quota=pause\n  \
        coldlog policy set --sidecars '*' upload_rate=50MiB/s --comment 'the network is busy'")]
    Set {
        #[command(flatten)]
        args: OverrideArgs,
        /// The settings to override: any key of a [[topics]] rule or, with --sidecars, upload_rate or download_rate
        #[arg(required = true, value_name = "KEY=VALUE", value_parser = parse_setting)]
        settings: Vec<(String, String)>,
    },
    /// Remove overrides, so that the configuration file applies again
    #[command(after_help = "Example:\n  coldlog policy unset 'payments.*' quota")]
    Unset {
        #[command(flatten)]
        args: OverrideArgs,
        /// The keys whose overrides to remove [default: every key that is set for MATCH]
        #[arg(value_name = "KEY")]
        keys: Vec<String>,
    },
    /// List every override, pause and flush, with its author and time
    #[command(after_help = "Example:\n  coldlog policy history")]
    History,
}

#[derive(Args)]
struct OverrideArgs {
    /// A topic name, or a glob in quotes
    #[arg(value_name = "MATCH", value_parser = Pattern::new)]
    pattern: Pattern,
    /// Match the names of sidecars instead of topics
    #[arg(long)]
    sidecars: bool,
    /// Confirm a change that can delete archived data or turn off its encryption
    #[arg(long)]
    yes: bool,
    #[command(flatten)]
    comment: Comment,
}

fn parse_setting(text: &str) -> Result<(String, String)> {
    let Some((key, value)) = text.split_once('=') else {
        bail!(Config, "write KEY=VALUE, such as upload_rate=50MiB/s, and put a glob in quotes");
    };
    Ok((key.trim().into(), value.trim().into()))
}

impl Policy {
    pub async fn run(self, common: &GlobalOptions, config: &Config) -> Result<CommandOutcome> {
        let Some(subcommand) = self.subcommand else { return explain::run(self.topic, common, config).await };
        if let Some(topic) = self.topic {
            bail!(Config, "the topic comes after the subcommand, as in `coldlog policy set {topic} KEY=VALUE`");
        }
        let node = open_existing(config).await?;
        let changed = match subcommand {
            PolicyCommand::Set { args: OverrideArgs { pattern, sidecars, yes, comment }, settings } => {
                let count = settings.len();
                let settings: BTreeMap<String, String> = settings.into_iter().collect();
                if settings.len() < count {
                    bail!(Config, "a key is given twice; give each key once");
                }
                let known = match sidecars {
                    true => Heartbeat::read_all(&node.archive).await?.into_keys().collect(),
                    false => known_topics(&node.archive, &node.index).await?,
                };
                if !known.iter().any(|name| pattern.matches(name)) {
                    output::print_note(format_args!(
                        "warning: {:?} matches no name in `coldlog status` yet",
                        pattern.as_str()
                    ));
                }
                comment
                    .operator(&node)
                    .set_overrides(Target::from_sidecars_flag(sidecars), pattern.as_str(), settings, yes)
                    .await?
            }
            PolicyCommand::Unset { args: OverrideArgs { pattern, sidecars, yes, comment }, keys } => {
                comment
                    .operator(&node)
                    .unset_overrides(Target::from_sidecars_flag(sidecars), pattern.as_str(), keys, yes)
                    .await?
            }
            PolicyCommand::History => {
                let changes = node.control.refresh().await?.history();
                return output::print_result(common.json, &changes, |changes| history(changes))
                    .map(|()| CommandOutcome::Success);
            }
        };
        output::print_result(common.json, &changed, |change| format!("Stored: {}", describe(change)))
            .map(|()| CommandOutcome::Success)
    }
}

fn history(changes: &[v1::Change]) -> String {
    let row = |change: &v1::Change| {
        [change.id.clone(), format::time(change.at_ms), change.by.clone(), describe(change), change.comment.clone()]
    };
    output::table(["ID", "TIME", "BY", "CHANGE", "COMMENT"], changes.iter().map(row))
}

/// Formats a control command roughly as it would be typed.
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
    parts.extend(change.until_ms.map(|until| format!("until {}", format::time(until))));
    parts.join(" ")
}
