//! `coldlog flush`, which starts a flush, and `coldlog job`, which shows its progress.

use std::time::Duration;

use clap::Args;
use coldlog_api::v1;
use coldlog_common::{error::Result, units};
use coldlog_core::{admin::flush_job_status, config::Config, control::Control, index::Archive};
use coldlog_format::kafka::Topic;
use tokio::time::{Instant, sleep};

use super::{CommandOutcome, GlobalOptions, open_existing, operator::Comment, output};
use crate::format;

const POLL_INTERVAL: Duration = Duration::from_secs(2);
/// The maximum number of rows in each table of the text output.
const MAX_ROWS: usize = 50;

#[derive(Args)]
pub struct Flush {
    /// The topic to flush [default: every topic]
    #[arg(value_parser = Topic::new)]
    topic: Option<Topic>,
    /// Make the mirrors commit now, instead of flushing the uploads
    #[arg(long)]
    mirror: bool,
    #[command(flatten)]
    comment: Comment,
    #[command(flatten)]
    wait: Wait,
}

#[derive(Args)]
pub struct Job {
    /// The job id that `coldlog flush` printed
    id: String,
    #[command(flatten)]
    wait: Wait,
}

#[derive(Args)]
struct Wait {
    /// Wait until the job is done, and print its progress
    #[arg(long)]
    wait: bool,
    /// Stop waiting after this long. The job keeps running
    #[arg(long, value_name = "TIME", default_value = "6h", value_parser = units::duration, requires = "wait")]
    timeout: Duration,
}

impl Flush {
    pub async fn run(self, common: &GlobalOptions, config: &Config) -> Result<CommandOutcome> {
        let node = open_existing(config).await?;
        let change = self.comment.operator(&node).for_mirrors(self.mirror).flush(self.topic).await?;
        output::print_note(format_args!("Started job {0}; `coldlog job {0}` shows its progress.", change.id));
        if self.wait.wait {
            return self.wait.show_job(common, &node.archive, &node.control, &change.id).await;
        }
        output::print_result(common.json, &change, |change| change.id.clone()).map(|()| CommandOutcome::Success)
    }
}

impl Job {
    pub async fn run(self, common: &GlobalOptions, config: &Config) -> Result<CommandOutcome> {
        let node = open_existing(config).await?;
        self.wait.show_job(common, &node.archive, &node.control, &self.id).await
    }
}

impl Wait {
    /// Prints a job's status. With `--wait`, it first polls until the job ends or the timeout passes.
    async fn show_job(
        &self,
        common: &GlobalOptions,
        archive: &Archive,
        control: &Control,
        id: &str,
    ) -> Result<CommandOutcome> {
        let began = Instant::now();
        let mut last_printed = String::new();
        let mut job = flush_job_status(archive, control, id).await?;
        while self.wait && job.state == "running" && began.elapsed() < self.timeout {
            let mut line = progress(&job);
            sleep(POLL_INTERVAL.min(control.settings().interval)).await;
            match flush_job_status(archive, control, id).await {
                Err(error) if error.is_transient() => line = format!("cannot read the job's progress: {error}"),
                status => job = status?,
            }
            if line != last_printed {
                output::print_note(&line);
                last_printed = line;
            }
        }
        output::print_result(common.json, &job, describe)?;
        Ok(if job.state == "done" { CommandOutcome::Success } else { CommandOutcome::ProblemsFound })
    }
}

/// Summarizes a running job in one line.
fn progress(job: &v1::Job) -> String {
    let bytes = format::bytes(job.left.iter().map(|left| left.bytes).sum());
    let left = (!job.left.is_empty()).then(|| format!("{bytes} left; replicas behind: {}", job.left.len()));
    let explained = job.left.iter().find(|left| !left.note.is_empty());
    let note = explained.map(|left| format!("{}-{}: {}", left.topic, left.partition, left.note));
    let unreported = job.unreported.iter().next().map(|(name, reason)| format!("waiting for {name}: {reason}"));
    [left, note, unreported].into_iter().flatten().collect::<Vec<_>>().join("; ")
}

fn describe(job: &v1::Job) -> String {
    let outcome = match job.state.as_str() {
        "done" if job.mirror => "is done: every record that was readable when the flush began is in its table",
        "done" => {
            "is done: every segment that was closed, committed and due for upload when the flush began is archived"
        }
        "untiered" => {
            "left segments unarchived, because Kafka does not tier the topic; set remote.storage.enable=true and \
             remote.log.copy.disable=false on it, and flush it again. Kafka cannot tier a compacted topic, so \
             archive that with `coldlog tier`"
        }
        "expired" => "began over a day ago, and its progress is no longer tracked; run `coldlog flush` again",
        "blind" => "cannot be finished: some brokers have no sidecar that can report",
        _ => "is not done",
    };
    let mut lines = vec![format!("Job {} {outcome}.", job.id)];
    lines.extend(job.unreported.iter().map(|(name, reason)| format!("No report from {name}: {reason}.")));
    for (heading, rows) in [
        ("Not archived yet", &job.left),
        ("The tail, which is only on the brokers and is not part of this job", &job.tail),
    ] {
        let row = |row: &v1::Unarchived| {
            let offsets =
                format!("{} to {}", row.start_offset, format::or_unknown(row.end_offset, |end| (end - 1).to_string()));
            [
                row.sidecar.clone(),
                format!("{}-{}", row.topic, row.partition),
                offsets,
                format::bytes(row.bytes),
                row.note.clone(),
            ]
        };
        if !rows.is_empty() {
            lines.push(format!("\n{heading}: {}", format::bytes(rows.iter().map(|row| row.bytes).sum())));
            lines.push(output::table(
                ["SIDECAR", "PARTITION", "OFFSETS", ">SIZE", ""],
                rows.iter().take(MAX_ROWS).map(row),
            ));
            lines.extend(
                (rows.len() > MAX_ROWS).then(|| format!("and {} more; pass --json to see all", rows.len() - MAX_ROWS)),
            );
        }
    }
    lines.join("\n")
}
