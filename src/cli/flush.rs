//! `coldlog flush` and `coldlog job`.

use std::time::Duration;

use clap::Args;
use coldlog_api::v1;
use coldlog_common::{error::Result, units};
use coldlog_core::{
    cluster::{job, words},
    config::Config,
    node::Node,
};
use coldlog_format::kafka::Topic;
use tokio::time::{Instant, sleep};

use super::{Common, Verdict, open_existing, operator::Comment, output};

const LOOK_EVERY: Duration = Duration::from_secs(2);
const MAX_ROWS: usize = 50;

#[derive(Args)]
pub struct Flush {
    /// [default: every topic]
    #[arg(value_parser = Topic::new)]
    topic: Option<Topic>,
    /// Have the mirrors commit now, and leave the uploads alone
    #[arg(long)]
    mirror: bool,
    #[command(flatten)]
    comment: Comment,
    #[command(flatten)]
    wait: Wait,
}

#[derive(Args)]
pub struct Job {
    /// As `flush` printed it
    id: String,
    #[command(flatten)]
    wait: Wait,
}

#[derive(Args)]
struct Wait {
    /// Follow the job until it is done
    #[arg(long)]
    wait: bool,
    /// Stop following after this long; the job goes on
    #[arg(long, value_name = "TIME", default_value = "6h", value_parser = units::duration, requires = "wait")]
    timeout: Duration,
}

impl Flush {
    pub async fn run(self, common: &Common, config: &Config) -> Result<Verdict> {
        let node = open_existing(config).await?;
        let change = self.comment.operator(&node).of_mirrors(self.mirror).flush(self.topic).await?;
        output::note(format_args!("Began job {0}; `coldlog job {0}` shows what is left.", change.id));
        if self.wait.wait {
            return self.wait.follow(common, &node, &change.id).await;
        }
        output::show(common.json, &change, |change| change.id.clone()).map(|()| Verdict::Clean)
    }
}

impl Job {
    pub async fn run(self, common: &Common, config: &Config) -> Result<Verdict> {
        self.wait.follow(common, &open_existing(config).await?, &self.id).await
    }
}

impl Wait {
    async fn follow(&self, common: &Common, node: &Node, id: &str) -> Result<Verdict> {
        let began = Instant::now();
        let mut said = String::new();
        let mut job = job::job(node, id).await?;
        while self.wait && job.state == "running" && began.elapsed() < self.timeout {
            let mut news = progress(&job);
            sleep(LOOK_EVERY.min(node.control.settings().interval)).await;
            match job::job(node, id).await {
                Err(error) if error.is_transient() => news = format!("cannot look at the job: {error}"),
                looked => job = looked?,
            }
            if news != said {
                output::note(&news);
                said = news;
            }
        }
        output::show(common.json, &job, describe)?;
        Ok(if job.state == "done" { Verdict::Clean } else { Verdict::Findings })
    }
}

fn progress(job: &v1::Job) -> String {
    let bytes = words::bytes(job.left.iter().map(|left| left.bytes).sum());
    let left = (!job.left.is_empty()).then(|| format!("{bytes} left; replicas behind: {}", job.left.len()));
    let noted = job.left.iter().find(|left| !left.note.is_empty());
    let note = noted.map(|left| format!("{}-{}: {}", left.topic, left.partition, left.note));
    let unreported = job.unreported.iter().next().map(|(name, why)| format!("no report from {name}: {why}"));
    [left, note, unreported].into_iter().flatten().collect::<Vec<_>>().join("; ")
}

fn describe(job: &v1::Job) -> String {
    let verdict = match job.state.as_str() {
        "done" if job.mirror => "is done: every record that could be read at its call is in its table",
        "done" => {
            "is done: every segment that was closed and committed at its call is archived, in each topic that is enabled"
        }
        "expired" => "began over a day ago, and its reports are gone; run `coldlog flush` again",
        "blind" => "cannot be finished: some sidecars will never report",
        _ => "is not done",
    };
    let mut lines = vec![format!("Job {} {verdict}.", job.id)];
    lines.extend(job.unreported.iter().map(|(name, why)| format!("No report from {name}: {why}.")));
    for (heading, rows) in
        [("Left", &job.left), ("The tail, which is on the brokers alone and which the job leaves", &job.tail)]
    {
        let row = |row: &v1::Unarchived| {
            let offsets =
                format!("{} to {}", row.start_offset, words::known(row.end_offset, |end| (end - 1).to_string()));
            [
                row.sidecar.clone(),
                format!("{}-{}", row.topic, row.partition),
                offsets,
                words::bytes(row.bytes),
                row.note.clone(),
            ]
        };
        if !rows.is_empty() {
            lines.push(format!("\n{heading}: {}", words::bytes(rows.iter().map(|row| row.bytes).sum())));
            lines.push(output::table(
                ["SIDECAR", "PARTITION", "OFFSETS", ">SIZE", ""],
                rows.iter().take(MAX_ROWS).map(row),
            ));
            lines.extend(
                (rows.len() > MAX_ROWS).then(|| format!("and {} more, which --json has", rows.len() - MAX_ROWS)),
            );
        }
    }
    lines.join("\n")
}
