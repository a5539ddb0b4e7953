//! `coldlog doctor`. Each check ends in a finding, and none stops the others.

mod contents;
mod folders;
#[cfg(feature = "mirror")]
mod mirror;
mod remedy;
mod stores;

use std::path::PathBuf;

use clap::Args;
use coldlog_common::error::{Error, Result};
use coldlog_core::node::Node;
use serde::Serialize;

use super::{Common, Verdict, output};
use crate::config::ConfigFile;

#[derive(Args)]
pub struct Doctor {
    /// A broker's log dir, to check that it can be read
    #[arg(long, value_name = "DIR")]
    log_dir: Vec<PathBuf>,
    #[cfg(feature = "mirror")]
    #[command(flatten)]
    mirror: mirror::MirrorFlags,
}

#[derive(Serialize)]
struct Finding {
    subject: String,
    check: &'static str,
    status: Status,
    detail: String,
    remedy: Option<String>,
    latency_ms: Option<f64>,
    bytes_per_second: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    Warning,
    Failed,
}

impl Finding {
    fn ok(subject: &str, check: &'static str, detail: impl ToString) -> Self {
        let subject = subject.into();
        let detail = detail.to_string();
        Self { subject, check, status: Status::Ok, detail, remedy: None, latency_ms: None, bytes_per_second: None }
    }

    fn warning(subject: &str, check: &'static str, detail: impl ToString, remedy: impl ToString) -> Self {
        Self { status: Status::Warning, remedy: Some(remedy.to_string()), ..Self::ok(subject, check, detail) }
    }

    fn failed(subject: &str, check: &'static str, error: &Error, remedy: impl ToString) -> Self {
        Self { status: Status::Failed, ..Self::warning(subject, check, error, remedy) }
    }

    fn line(&self) -> String {
        let status = match self.status {
            Status::Ok => "ok",
            Status::Warning => "warning",
            Status::Failed => "FAILED",
        };
        let remedy = self.remedy.as_ref().map(|remedy| format!("\n{:10}To mend it: {remedy}", "")).unwrap_or_default();
        format!("  {status:7} {:14} {}{remedy}", self.check, self.detail)
    }
}

impl Doctor {
    pub async fn run(self, common: &Common, file: &ConfigFile) -> Result<Verdict> {
        let config = &file.node;
        let node = Node::open(config, None).await?;
        let mut all: Vec<Finding> = Vec::new();
        // Printed as they come, since a store that is down takes a while to say so.
        let mut report = |findings: Vec<Finding>| {
            for finding in findings {
                if !common.json && all.last().is_none_or(|last| last.subject != finding.subject) {
                    output::print(&finding.subject)?;
                }
                if !common.json {
                    output::print(finding.line())?;
                }
                all.push(finding);
            }
            Result::<()>::Ok(())
        };
        let mut has_index = true;
        for site in node.archive.setup().sites() {
            let findings = if has_index { stores::check(&node.archive, site).await } else { stores::not_checked(site) };
            has_index &= site.name != coldlog_core::policy::DEFAULT_STORE || findings[0].status == Status::Ok;
            report(findings)?;
        }
        report(contents::keys_and_rules(config))?;
        if has_index {
            report(vec![contents::admission(&node, &self.log_dir).await])?;
            report(contents::check(&node).await)?;
        }
        report(folders::data_dir(&common.data_dir, config.cache.disk))?;
        report(self.log_dir.iter().map(|folder| folders::log_dir(folder)).collect())?;
        #[cfg(feature = "mirror")]
        self.mirror.check(&common.data_dir, file, &mut report).await?;
        let is_healthy = all.iter().all(|finding| finding.status != Status::Failed);
        if common.json {
            output::print(serde_json::json!({ "ok": is_healthy, "checks": all }))?;
        }
        Ok(if is_healthy { Verdict::Clean } else { Verdict::Findings })
    }
}
