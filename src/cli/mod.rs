//! The command line. Results go to standard output; progress and errors go to standard error.

mod backup;
mod bound;
mod cat;
#[cfg(feature = "mirror")]
mod compare;
mod data_dir;
mod doctor;
mod embedded;
mod flush;
mod gc;
mod generate;
mod index;
mod init;
mod logs;
mod ls;
#[cfg(feature = "mirror")]
mod mirror;
mod operator;
mod output;
mod pause;
mod policy;
mod print_records;
mod record_decoder;
#[cfg(test)]
mod reference;
mod reload;
mod replay;
#[cfg(feature = "mirror")]
mod reprocess;
mod restore;
mod restore_cluster;
mod rewrite;
mod select;
mod serve;
mod shared;
mod signals;
mod status;
mod tier;
mod topic;
mod trim;
mod usage;
mod verify;

use std::{process::ExitCode, time::Duration};

use clap::{Parser, Subcommand, parser::ValueSource};
use coldlog_common::error::{Kind, Result};

use self::shared::{CommandOutcome, GlobalOptions, as_misconfiguration, open_existing, open_with_overrides};

/// Tiered storage for Kafka-compatible brokers.
#[derive(Parser)]
#[command(
    version,
    after_help = "Exit status: 0 for success, 1 if the command failed or found a problem, \
                  2 for invalid usage or configuration."
)]
struct Cli {
    #[command(flatten)]
    common: GlobalOptions,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Create the archive, and print the settings to add to the broker's server.properties
    #[command(after_help = "Example:\n  coldlog init --store s3://logs/prod")]
    Init(init::Init),
    /// Run the sidecar, which uploads a broker's closed segments and serves reads of old offsets
    #[command(after_help = "Example:\n  coldlog serve --store s3://logs/prod --log-dir /var/lib/kafka")]
    Serve(serve::Serve),
    /// Serve the archive to Kafka consumers as a read-only endpoint, without a broker
    #[command(after_help = "Example:\n  coldlog replay --store s3://logs/prod --listen 127.0.0.1:9192")]
    Replay(replay::Replay),
    /// Keep the archive within seconds of a cluster: its records, topic settings, group offsets, ACLs and quotas
    #[command(after_help = "Example:\n  coldlog backup --brokers kafka-1:9092 --store s3://logs/prod")]
    Backup(backup::Backup),
    /// Restore topics, group offsets, settings, ACLs and quotas into a running cluster, at the same offsets
    #[command(after_help = "Example:\n  coldlog restore-cluster --brokers new-1:9092 --store s3://logs/prod --yes")]
    RestoreCluster(restore_cluster::RestoreCluster),
    /// Copy topics into Iceberg tables, writing each record exactly once
    #[cfg(feature = "mirror")]
    #[command(
        after_help = "Example:\n  coldlog mirror orders --store s3://logs/prod --catalog sqlite:///lake.db --format json --once"
    )]
    Mirror(mirror::Mirror),
    /// Reprocess the records in a mirrored table's dead-letter table
    #[cfg(feature = "mirror")]
    #[command(after_help = "Example:\n  coldlog retry orders --config coldlog.toml")]
    Retry(reprocess::Reprocess),
    /// Rebuild a mirrored table from the archive, with its current settings
    ///
    /// Rows whose records are no longer archived are kept. The command refuses to run if another engine has updated or
    /// deleted rows. To undo a rebuild, roll the table back to the previous snapshot.
    #[cfg(feature = "mirror")]
    #[command(after_help = "Example:\n  coldlog rebuild orders --config coldlog.toml")]
    Rebuild(reprocess::Reprocess),
    /// Print a SQL view of a Debezium table that includes the changes that are not applied yet
    #[cfg(feature = "mirror")]
    #[command(after_help = "Example:\n  coldlog view bank.accounts --catalog sqlite:///lake.db --dialect duckdb")]
    View(mirror::View),
    /// Compare a Debezium table with its source database, and list the rows that differ
    #[cfg(feature = "mirror")]
    #[command(after_help = "Example:\n  coldlog compare bank.accounts --config coldlog.toml")]
    Compare(compare::Compare),
    /// List the files that no snapshot of a mirrored table uses, and delete them with --apply
    #[cfg(feature = "mirror")]
    #[command(after_help = "Example:\n  coldlog orphans kafka.orders --catalog sqlite:///lake.db --apply")]
    Orphans(mirror::Orphans),
    /// Upload the closed segments in log directories or partition directories, and exit
    #[command(after_help = "Example:\n  coldlog tier /var/lib/kafka --store s3://logs/prod")]
    Tier(tier::Tier),
    /// List the archived topics, or the segments of one topic
    #[command(after_help = "Example:\n  coldlog ls orders")]
    Ls(ls::Ls),
    /// Print a topic's archived records, or find those with a key or a header
    #[command(after_help = "Examples:\n  coldlog cat orders --partition 0 --from '2h ago' --format value\n  \
                            coldlog cat orders --key customer-17 --tail 10")]
    Cat(cat::Cat),
    /// Build the key filters that a topic's policy asks for and its archived segments lack, and merge them
    #[command(after_help = "Example:\n  coldlog index orders --config coldlog.toml")]
    Index(index::Index),
    /// Show the health and upload lag of sidecars, stores and topics, and list any problems
    #[command(after_help = "Example:\n  coldlog status orders")]
    Status(status::Status),
    /// Pause the uploads of one topic or of all topics on every sidecar; with --mirror, pause mirroring instead
    #[command(after_help = "Example:\n  coldlog pause orders --for 2h --comment 'the bucket is being moved'")]
    Pause(pause::Pause),
    /// Resume paused uploads or mirroring
    #[command(after_help = "Example:\n  coldlog resume orders")]
    Resume(pause::Resume),
    /// Lift the rate limits for segments that are already closed, and print a job id to track their upload
    #[command(after_help = "Example:\n  coldlog flush --wait")]
    Flush(flush::Flush),
    /// Show the progress of a flush; the exit status is 0 once the flush is complete
    #[command(after_help = "Example:\n  coldlog job 0000000012-9f3a01bc --wait")]
    Job(flush::Job),
    /// Remove a retired sidecar, mirror or backup from `status`, so that flushes no longer wait for it
    #[command(after_help = "Example:\n  coldlog forget kafka-3")]
    Forget(status::Forget),
    /// Show the policy that applies to each topic and why, or override it at run time
    #[command(after_help = "Example:\n  coldlog policy payments.eu --config coldlog.toml")]
    Policy(policy::Policy),
    /// Move a topic's archived segments to another store, without interrupting reads
    #[command(after_help = "Example:\n  coldlog move orders --to vault --config coldlog.toml")]
    Move(rewrite::Move),
    /// Change the encryption key of a topic's archived segments, without rewriting their records
    #[command(after_help = "Example:\n  coldlog rekey orders --to next --config coldlog.toml")]
    Rekey(rewrite::Rekey),
    /// Test each store, key, directory and mirror connection, and suggest a fix for each failure
    #[command(after_help = "Example:\n  coldlog doctor --config coldlog.toml --log-dir /var/lib/kafka")]
    Doctor(doctor::Doctor),
    /// Check the archive against its index, and list missing, truncated or corrupt objects
    #[command(after_help = "Example:\n  coldlog verify orders --deep")]
    Verify(verify::Verify),
    /// List the objects that crashes and failed deletes left behind, and delete them with --apply
    #[command(after_help = "Example:\n  coldlog gc --grace 48h --apply")]
    Gc(gc::Gc),
    /// Delete old records from the segments that `backup`, `tier` or the Tiering API uploaded
    #[command(after_help = "Example:\n  coldlog trim orders --before 2026-01-01T00:00:00Z --yes")]
    Trim(trim::Trim),
    /// Download a topic into partition directories that a broker can start from
    ///
    /// It writes whole batches, so the result may include records before --from or after --to.
    #[command(
        after_help = "Example:\n  coldlog restore orders --into /var/lib/kafka --new-topic-id 3Xo0Ab9_RkSKvPZ1lEXAMQ"
    )]
    Restore(restore::Restore),
    #[command(hide = true)]
    Generate(generate::Generate),
}

/// Parses the arguments, runs the command, and returns the exit status.
pub fn main() -> ExitCode {
    let command = <Cli as clap::CommandFactory>::command;
    let parse = |matches| Ok((<Cli as clap::FromArgMatches>::from_arg_matches(&matches)?, matches));
    let (mut cli, matches) = match command().try_get_matches().and_then(parse) {
        Ok(parsed) => parsed,
        Err(error) => return usage::report(&error, command()),
    };
    // --config overrides COLDLOG_STORE, and --store overrides COLDLOG_CONFIG.
    match ["config", "store"].map(|name| matches.value_source(name) == Some(ValueSource::CommandLine)) {
        [true, false] => cli.common.store = None,
        [false, true] => cli.common.config = None,
        _ => {}
    }
    let default_level = match &cli.command {
        Command::Serve(_) | Command::Replay(_) => "warn,coldlog=info",
        #[cfg(feature = "mirror")]
        Command::Mirror(mirror) if !mirror.once => "warn,coldlog=info",
        Command::Backup(backup) if !backup.once => "warn,coldlog=info",
        _ => "error,coldlog=warn",
    };
    logs::start(cli.common.log_format, default_level);
    match run(cli) {
        Ok(CommandOutcome::Success) => ExitCode::SUCCESS,
        Ok(CommandOutcome::ProblemsFound) => ExitCode::FAILURE,
        Err(error) => {
            output::print_error(&error);
            ExitCode::from(if error.kind == Kind::Config { 2 } else { 1 })
        }
    }
}

fn run(Cli { common, command }: Cli) -> Result<CommandOutcome> {
    if let Command::Generate(generate) = &command {
        return generate.run().map(|()| CommandOutcome::Success);
    }
    let file = common.load_config()?;
    let config = &file.node;
    let runtime = tokio::runtime::Runtime::new()?;
    // Commands run on this thread, which is not one of the runtime's workers. A command may therefore block while it
    // writes its output.
    let verdict = runtime.block_on(async {
        match command {
            Command::Init(init) => init.run(&common, config).await,
            Command::Serve(serve) => serve.run(&common, &file).await,
            Command::Replay(replay) => replay.run(&common, &file).await,
            #[cfg(feature = "mirror")]
            Command::Mirror(mirror) => mirror.run(&common, &file).await,
            #[cfg(feature = "mirror")]
            Command::Retry(retry) => retry.run(&common, &file, coldlog_mirror::ReprocessScope::BadRecords).await,
            #[cfg(feature = "mirror")]
            Command::Rebuild(rebuild) => rebuild.run(&common, &file, coldlog_mirror::ReprocessScope::AllRecords).await,
            #[cfg(feature = "mirror")]
            Command::View(view) => view.run(&common, &file).await,
            #[cfg(feature = "mirror")]
            Command::Compare(compare) => compare.run(&common, &file).await,
            #[cfg(feature = "mirror")]
            Command::Orphans(orphans) => orphans.run(&common, &file).await,
            Command::Backup(backup) => backup.run(&common, &file).await,
            Command::RestoreCluster(restore) => restore.run(&common, &file).await,
            Command::Tier(tier) => tier.run(&common, config).await,
            Command::Ls(ls) => ls.run(&common, config).await,
            Command::Cat(cat) => cat.run(&file).await,
            Command::Index(index) => index.run(&common, config).await,
            Command::Policy(policy) => policy.run(&common, config).await,
            Command::Status(status) => status.run(&common, config).await,
            Command::Pause(pause) => pause.run(&common, config).await,
            Command::Resume(resume) => resume.run(&common, config).await,
            Command::Flush(flush) => flush.run(&common, config).await,
            Command::Job(job) => job.run(&common, config).await,
            Command::Forget(forget) => forget.run(&common, config).await,
            Command::Generate(_) => Ok(CommandOutcome::Success),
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
