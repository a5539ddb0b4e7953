//! The command line. Results go to standard output; progress and errors go to standard error.

mod bound;
mod cat;
#[cfg(feature = "mirror")]
mod compare;
mod data_dir;
mod doctor;
mod flush;
mod gc;
mod generate;
mod init;
mod logs;
mod ls;
mod maintenance;
#[cfg(feature = "mirror")]
mod mirror;
mod operator;
mod output;
mod pause;
mod policy;
mod print_records;
mod reload;
mod replay;
#[cfg(feature = "mirror")]
mod reprocess;
mod restore;
mod rewrite;
mod select;
mod serve;
mod status;
mod tier;
mod topic;
mod trim;
mod usage;
mod verify;

use std::{path::PathBuf, process::ExitCode, time::Duration};

use clap::{Args, Parser, Subcommand, parser::ValueSource};
use coldlog_common::error::{Kind, Result, bail};
use coldlog_core::{config::Config, node::Node};
use coldlog_store::{Location, StoreSettings};

use self::logs::LogFormat;
use crate::config::ConfigFile;

const DEFAULT_DATA_DIR: &str = "coldlog-data";

/// Tiered storage for Kafka-compatible brokers.
#[derive(Parser)]
#[command(
    version,
    after_help = "Exit status: 0 for success, 1 for a failure or a finding, 2 for bad usage or configuration."
)]
struct Cli {
    #[command(flatten)]
    common: Common,
    #[command(subcommand)]
    command: Command,
}

#[derive(Args)]
#[command(next_help_heading = "Options of every command")]
struct Common {
    /// The configuration file
    #[arg(long, global = true, env = "COLDLOG_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// The store, with default settings: a path, or an s3://, az://, abfss://, gs:// or hdfs:// URL
    #[arg(long, global = true, env = "COLDLOG_STORE", value_name = "URL", hide_env_values = true)]
    store: Option<String>,
    /// Caches and other local state. With no --config or --store it also holds the archive, and with no catalog named,
    /// a mirror's catalog and tables; do not delete it then
    #[arg(long, global = true, value_name = "DIR", default_value = DEFAULT_DATA_DIR)]
    data_dir: PathBuf,
    /// Print results as JSON
    #[arg(long, global = true)]
    json: bool,
    /// Of all that goes to standard error
    #[arg(long, global = true, env = "COLDLOG_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    log_format: LogFormat,
}

#[derive(Subcommand)]
enum Command {
    /// Make the archive, and print the broker's properties
    #[command(after_help = "Example:\n  coldlog init --store s3://logs/prod")]
    Init(init::Init),
    /// Run the sidecar
    #[command(after_help = "Example:\n  coldlog serve --store s3://logs/prod --log-dir /var/lib/kafka")]
    Serve(serve::Serve),
    /// Serve the archive to any Kafka client, read-only, with no broker
    #[command(after_help = "Example:\n  coldlog replay --store s3://logs/prod --listen 127.0.0.1:9192")]
    Replay(replay::Replay),
    /// Keep Iceberg tables of topics, each record exactly once
    #[cfg(feature = "mirror")]
    #[command(
        after_help = "Example:\n  coldlog mirror orders --store s3://logs/prod --catalog sqlite:///lake.db --format json --once"
    )]
    Mirror(mirror::Mirror),
    /// Reprocess the records in a mirrored table's errors (dead-letter) table
    #[cfg(feature = "mirror")]
    #[command(after_help = "Example:\n  coldlog retry orders --config coldlog.toml")]
    Retry(reprocess::Reprocess),
    /// Rebuild a mirrored table from the archive, with its current settings
    ///
    /// Rows whose records are no longer archived are kept. Other engines' updates and deletes of the other rows are
    /// undone. To undo a rebuild, roll the table back to the previous snapshot.
    #[cfg(feature = "mirror")]
    #[command(after_help = "Example:\n  coldlog rebuild orders --config coldlog.toml")]
    Rebuild(reprocess::Reprocess),
    /// Print the SQL for a table that is mirrored from Debezium, with the changes that are not applied yet
    #[cfg(feature = "mirror")]
    #[command(after_help = "Example:\n  coldlog view bank.accounts --catalog sqlite:///lake.db --dialect duckdb")]
    View(mirror::View),
    /// Compare a table that is mirrored from Debezium with its source, and list the rows that differ
    #[cfg(feature = "mirror")]
    #[command(after_help = "Example:\n  coldlog compare bank.accounts --config coldlog.toml")]
    Compare(compare::Compare),
    /// List the files that no snapshot of a mirrored table uses, and delete them with --apply
    #[cfg(feature = "mirror")]
    #[command(after_help = "Example:\n  coldlog orphans kafka.orders --catalog sqlite:///lake.db --apply")]
    Orphans(mirror::Orphans),
    /// Archive the closed segments of log dirs or partition directories, once
    #[command(after_help = "Example:\n  coldlog tier /var/lib/kafka --store s3://logs/prod")]
    Tier(tier::Tier),
    /// List topics, or one topic's segments
    #[command(after_help = "Example:\n  coldlog ls orders")]
    Ls(ls::Ls),
    /// Print a topic's records
    #[command(after_help = "Example:\n  coldlog cat orders --partition 0 --from 2026-01-01T00:00:00Z --format value")]
    Cat(cat::Cat),
    /// Show each sidecar, store and topic, with its lag, and what needs an operator
    #[command(after_help = "Example:\n  coldlog status orders")]
    Status(status::Status),
    /// Stop the uploads of a topic, or of all, on every sidecar; or with --mirror, its mirrors
    #[command(after_help = "Example:\n  coldlog pause orders --for 2h --comment 'the bucket is being moved'")]
    Pause(pause::Pause),
    /// End a pause
    #[command(after_help = "Example:\n  coldlog resume orders")]
    Resume(pause::Resume),
    /// Lift the limits from the segments that are closed now, and print a job's id
    #[command(after_help = "Example:\n  coldlog flush --wait")]
    Flush(flush::Flush),
    /// Show what is left of a flush; the exit status is 0 once it is done
    #[command(after_help = "Example:\n  coldlog job 0000000012-9f3a01bc --wait")]
    Job(flush::Job),
    /// Take a retired sidecar or mirror out of `status`, and of later flushes
    #[command(after_help = "Example:\n  coldlog forget kafka-3")]
    Forget(status::Forget),
    /// Show which rule each topic gets and why, or override it
    #[command(after_help = "Example:\n  coldlog policy payments.eu --config coldlog.toml")]
    Policy(policy::Policy),
    /// Carry a topic's archive to another store, while it is being read
    #[command(after_help = "Example:\n  coldlog move orders --to vault --config coldlog.toml")]
    Move(rewrite::Move),
    /// Put a topic's archive under another key, without rewriting its records
    #[command(after_help = "Example:\n  coldlog rekey orders --to next --config coldlog.toml")]
    Rekey(rewrite::Rekey),
    /// Try each store, key and directory, and what a mirror connects to, and say how to mend what fails
    #[command(after_help = "Example:\n  coldlog doctor --config coldlog.toml --log-dir /var/lib/kafka")]
    Doctor(doctor::Doctor),
    /// Check the index against the objects, and name what is missing, short or corrupt
    #[command(after_help = "Example:\n  coldlog verify orders --deep")]
    Verify(verify::Verify),
    /// List what crashes and failed deletes left behind, and delete it with --apply
    #[command(after_help = "Example:\n  coldlog gc --grace 48h --apply")]
    Gc(gc::Gc),
    /// Erase old records from the copies that `tier` or the Tiering API made
    #[command(after_help = "Example:\n  coldlog trim orders --before 2026-01-01T00:00:00Z --yes")]
    Trim(trim::Trim),
    /// Write a topic as partition directories that a broker can start on
    #[command(
        after_help = "Example:\n  coldlog restore orders --into /var/lib/kafka --new-topic-id 3Xo0Ab9_RkSKvPZ1lEXAMQ"
    )]
    Restore(restore::Restore),
    #[command(hide = true)]
    Generate(generate::Generate),
}

/// How a command that ran to its end went. It has already said why.
#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    Clean,
    Findings,
}

pub fn main() -> ExitCode {
    let command = <Cli as clap::CommandFactory>::command;
    let parse = |matches| Ok((<Cli as clap::FromArgMatches>::from_arg_matches(&matches)?, matches));
    let (mut cli, matches) = match command().try_get_matches().and_then(parse) {
        Ok(parsed) => parsed,
        Err(error) => return usage::report(&error, command()),
    };
    // A flag beats the other's environment variable.
    match ["config", "store"].map(|name| matches.value_source(name) == Some(ValueSource::CommandLine)) {
        [true, false] => cli.common.store = None,
        [false, true] => cli.common.config = None,
        _ => {}
    }
    let default_level = match &cli.command {
        Command::Serve(_) | Command::Replay(_) => "warn,coldlog=info",
        #[cfg(feature = "mirror")]
        Command::Mirror(mirror) if !mirror.once => "warn,coldlog=info",
        _ => "error,coldlog=warn",
    };
    logs::start(cli.common.log_format, default_level);
    match run(cli) {
        Ok(Verdict::Clean) => ExitCode::SUCCESS,
        Ok(Verdict::Findings) => ExitCode::FAILURE,
        Err(error) => {
            output::complain(&error);
            ExitCode::from(if error.kind == Kind::Config { 2 } else { 1 })
        }
    }
}

fn run(Cli { common, command }: Cli) -> Result<Verdict> {
    if let Command::Generate(generate) = &command {
        return generate.run().map(|()| Verdict::Clean);
    }
    let file = common.config()?;
    let config = &file.node;
    let runtime = tokio::runtime::Runtime::new()?;
    // Commands run on this thread, which is not one of the runtime's, so they may block on their own output.
    let verdict = runtime.block_on(async {
        match command {
            Command::Init(init) => init.run(&common, config).await,
            Command::Serve(serve) => serve.run(&common, &file).await,
            Command::Replay(replay) => replay.run(&common, &file).await,
            #[cfg(feature = "mirror")]
            Command::Mirror(mirror) => mirror.run(&common, &file).await,
            #[cfg(feature = "mirror")]
            Command::Retry(retry) => retry.run(&common, &file, coldlog_mirror::Scope::BadRecords).await,
            #[cfg(feature = "mirror")]
            Command::Rebuild(rebuild) => rebuild.run(&common, &file, coldlog_mirror::Scope::AllRecords).await,
            #[cfg(feature = "mirror")]
            Command::View(view) => view.run(&common, &file).await,
            #[cfg(feature = "mirror")]
            Command::Compare(compare) => compare.run(&common, &file).await,
            #[cfg(feature = "mirror")]
            Command::Orphans(orphans) => orphans.run(&common, &file).await,
            Command::Tier(tier) => tier.run(&common, config).await,
            Command::Ls(ls) => ls.run(&common, config).await,
            Command::Cat(cat) => cat.run(config).await,
            Command::Policy(policy) => policy.run(&common, config).await,
            Command::Status(status) => status.run(&common, config).await,
            Command::Pause(pause) => pause.run(&common, config).await,
            Command::Resume(resume) => resume.run(&common, config).await,
            Command::Flush(flush) => flush.run(&common, config).await,
            Command::Job(job) => job.run(&common, config).await,
            Command::Forget(forget) => forget.run(&common, config).await,
            Command::Generate(_) => Ok(Verdict::Clean),
            Command::Move(moving) => moving.run(&common, config).await,
            Command::Rekey(rekey) => rekey.run(&common, config).await,
            Command::Verify(verify) => verify.run(&common, config).await,
            Command::Gc(gc) => gc.run(&common, config).await,
            Command::Trim(trim) => trim.run(&common, config).await,
            Command::Restore(restore) => restore.run(&common, config).await,
            Command::Doctor(doctor) => doctor.run(&common, &file).await,
        }
    });
    runtime.shutdown_timeout(Duration::from_secs(1));
    verdict
}

impl Common {
    fn is_trial(&self) -> bool {
        self.config.is_none() && self.store.is_none()
    }

    fn config(&self) -> Result<ConfigFile> {
        let location = match (&self.config, &self.store) {
            (Some(_), Some(_)) => bail!(Config, "give --config or --store, not both"),
            (Some(path), None) => return ConfigFile::load(path),
            (None, Some(url)) => Location::parse(url)?,
            (None, None) => {
                let path = self.data_dir.join("store");
                output::note(format_args!(
                    "warning: with no --config or --store, the archive is {}; this is for trying things out",
                    path.display()
                ));
                Location::Directory(path)
            }
        };
        Ok(ConfigFile::with_store(StoreSettings::at(location)))
    }
}

/// For a command that keeps no local state.
async fn open_existing(config: &Config) -> Result<Node> {
    let node = Node::open(config, None).await?;
    node.archive.check().await.map_err(as_misconfiguration)?;
    Ok(node)
}

/// For a command that goes by the policies.
async fn open_with_overrides(config: &Config) -> Result<Node> {
    let node = open_existing(config).await?;
    node.control.refresh().await?;
    Ok(node)
}

/// At start-up, a store that refuses us was named or set up wrongly.
fn as_misconfiguration(error: coldlog_common::error::Error) -> coldlog_common::error::Error {
    if error.is_transient() { error } else { error.with_kind(Kind::Config) }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn each_command_has_an_example_that_parses() {
        let cli = Cli::command();
        let commands = cli.get_subcommands().flat_map(|command| [command].into_iter().chain(command.get_subcommands()));
        for command in commands.filter(|command| !command.is_hide_set()) {
            let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            let examples: Vec<&str> = help.lines().filter(|line| line.starts_with("  coldlog ")).collect();
            assert!(!examples.is_empty(), "{command} has no example");
            for example in examples {
                let parts = example.split('\'').enumerate();
                let words = parts
                    .flat_map(|(at, part)| if at % 2 == 1 { vec![part] } else { part.split_whitespace().collect() });
                assert!(example.contains(command.get_name()) && Cli::try_parse_from(words).is_ok(), "{example}");
            }
        }
    }
}
