//! `coldlog doctor`, which checks that this machine and configuration can use the stores, keys and directories.
//!
//! Each check produces a finding. A failed check does not stop the others, except those that depend on it.

mod bucket;
mod conformance;
mod contents;
mod directories;
#[cfg(feature = "mirror")]
mod mirror;
mod remedy;
mod stores;

use std::path::PathBuf;

use clap::Args;
use coldlog_common::error::{Error, Result};
use coldlog_core::node::Node;
use serde::Serialize;

use super::{CommandOutcome, GlobalOptions, output};
use crate::config::ConfigFile;

/// The flags of `coldlog doctor`.
#[derive(Args)]
pub struct Doctor {
    /// Check that this Kafka log directory is readable, and that its cluster may write to the archive. Repeat the flag
    /// for each entry in the broker's log.dirs
    #[arg(long, value_name = "DIR")]
    log_dir: Vec<PathBuf>,
    /// Also check that each store behaves as coldlog requires. This writes about 1,050 objects and 100 MiB under a
    /// scratch prefix, and deletes them again
    #[arg(long)]
    conformance: bool,
    #[cfg(feature = "mirror")]
    #[command(flatten)]
    mirror: mirror::MirrorFlags,
}

/// The result of one check. The field names appear in the `--json` output.
#[derive(Serialize)]
struct Finding {
    /// The thing that was checked, such as a store. It is the heading in the text output.
    subject: String,
    /// The name of the check, such as "write".
    check: &'static str,
    status: CheckStatus,
    /// The measurement or the error.
    detail: String,
    /// The suggested fix for a warning or a failure.
    remedy: Option<String>,
    latency_ms: Option<f64>,
    bytes_per_second: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum CheckStatus {
    Ok,
    Warning,
    Failed,
}

impl Finding {
    fn ok(subject: &str, check: &'static str, detail: impl ToString) -> Self {
        let subject = subject.into();
        let detail = detail.to_string();
        Self { subject, check, status: CheckStatus::Ok, detail, remedy: None, latency_ms: None, bytes_per_second: None }
    }

    fn warning(subject: &str, check: &'static str, detail: impl ToString, remedy: impl ToString) -> Self {
        Self { status: CheckStatus::Warning, remedy: Some(remedy.to_string()), ..Self::ok(subject, check, detail) }
    }

    fn failed(subject: &str, check: &'static str, error: &Error, remedy: impl ToString) -> Self {
        Self { status: CheckStatus::Failed, ..Self::warning(subject, check, error, remedy) }
    }

    /// Formats the finding for the text output.
    fn to_text(&self) -> String {
        let status = match self.status {
            CheckStatus::Ok => "ok",
            CheckStatus::Warning => "warning",
            CheckStatus::Failed => "FAILED",
        };
        let remedy = self.remedy.as_ref().map(|remedy| format!("\n{:10}To fix it: {remedy}", "")).unwrap_or_default();
        format!("  {status:7} {:15} {}{remedy}", self.check, self.detail)
    }
}

impl Doctor {
    /// Runs every check and prints the findings.
    pub async fn run(self, common: &GlobalOptions, file: &ConfigFile) -> Result<CommandOutcome> {
        let config = &file.node;
        let node = Node::open(config, None).await?;
        let mut reported: Vec<Finding> = Vec::new();
        // Findings are printed as they arrive, because a store that is down takes a while to fail.
        let mut report = |findings: Vec<Finding>| {
            for finding in findings {
                if !common.json && reported.last().is_none_or(|last| last.subject != finding.subject) {
                    output::print(&finding.subject)?;
                }
                if !common.json {
                    output::print(finding.to_text())?;
                }
                reported.push(finding);
            }
            Result::<()>::Ok(())
        };
        let mut default_store_is_usable = true;
        for store in node.archive.setup.current().stores() {
            let settings = config.store(&store.name).unwrap_or(&config.default_store);
            let findings = if default_store_is_usable {
                stores::check(&node.archive, store, settings.location.has_consistent_listings()).await
            } else {
                stores::not_checked(store)
            };
            let is_usable = findings[0].status == CheckStatus::Ok;
            default_store_is_usable &= store.name != coldlog_core::policy::DEFAULT_STORE || is_usable;
            let subject = findings[0].subject.clone();
            report(findings)?;
            if is_usable {
                report(bucket::check(&subject, &*store.store).await)?;
            }
            if is_usable && self.conformance {
                conformance::check(&format!("store `{}`", store.name), settings, &mut report).await?;
            }
        }
        report(contents::check_keys_and_rules(config))?;
        if default_store_is_usable {
            report(vec![contents::check_writable(&node, &self.log_dir).await])?;
            report(contents::check_readable(&node).await)?;
        }
        report(directories::check_data_dir(&common.data_dir, config.cache.disk))?;
        report(self.log_dir.iter().map(|path| directories::check_log_dir(path)).collect())?;
        #[cfg(feature = "mirror")]
        self.mirror.check(&common.data_dir, file, &mut report).await?;
        let is_healthy = reported.iter().all(|finding| finding.status != CheckStatus::Failed);
        if common.json {
            output::print(serde_json::json!({ "ok": is_healthy, "checks": reported }))?;
        }
        Ok(if is_healthy { CommandOutcome::Success } else { CommandOutcome::ProblemsFound })
    }
}
