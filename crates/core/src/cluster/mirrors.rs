//! What each mirror tells the commands, in an object that it writes again and again.

use std::collections::BTreeMap;

use coldlog_api::v1;
use coldlog_common::error::{Error, Kind, Result};
use coldlog_format::segment::layout::MIRRORS;
use coldlog_store::Filter;
use serde::{Deserialize, Serialize};

use super::{heartbeat::sidecar_name, words};
use crate::{control::State, index::Archive};

const SUFFIX: &str = ".json";

/// Fields may be added, so that releases can read each other's.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    pub status: v1::MirrorStatus,
    pub silent_after_ms: i64,
    /// The ids of the pauses that it has taken up, and of the flushes that it has done.
    pub pauses: Vec<String>,
    pub flushed: Vec<String>,
}

pub type Reports = BTreeMap<String, Report>;

impl Report {
    pub fn is_live(&self, now_ms: i64) -> bool {
        now_ms.saturating_sub(self.status.seen_ms) <= self.silent_after_ms
    }

    pub fn mirrors(&self, topic: &str) -> bool {
        self.status.tables.iter().flat_map(|table| &table.topics).any(|own| own == topic)
    }

    pub async fn write(&self, archive: &Archive) -> Result<()> {
        let json = serde_json::to_vec(self).map_err(|error| Error::new(Kind::Invalid, error))?;
        archive.check().await?;
        archive.default_store().put(&key(&self.status.name), json.into()).await
    }

    /// One that is damaged counts as silent.
    pub async fn read_all(archive: &Archive) -> Result<Reports> {
        let store = archive.default_store();
        let mut reports = Reports::new();
        for object in store.list(MIRRORS, Filter::All).await? {
            let Some(Ok(name)) = object.strip_suffix(SUFFIX).map(sidecar_name) else { continue };
            match store.read(&key(&name)).await {
                Err(error) if error.kind == Kind::NotFound => {}
                json => drop(reports.insert(name, serde_json::from_slice(&json?).unwrap_or_default())),
            }
        }
        Ok(reports)
    }

    pub async fn delete(archive: &Archive, name: &str) -> Result<()> {
        archive.default_store().delete(&key(name)).await
    }
}

fn key(name: &str) -> String {
    format!("{MIRRORS}{name}{SUFFIX}")
}

pub(super) fn describe(reports: Reports, changes: &State, cluster: &mut v1::Cluster) {
    let now_ms = cluster.at_ms;
    let running = || reports.iter().map(|(name, report)| (name, &report.pauses));
    cluster.mirror_pauses = changes.mirrors.all(now_ms).map(|pause| pause.message(running())).collect();
    for (name, mut report) in reports {
        let is_live = report.is_live(now_ms);
        // A report from before the pause that is now in force describes an earlier one, which may have been lifted.
        let is_pending =
            |topic: &String| changes.mirrors.of(topic, now_ms).is_some_and(|it| !report.pauses.contains(&it.id));
        for table in report
            .status
            .tables
            .iter_mut()
            .filter(|table| table.state == "paused" && table.topics.iter().any(is_pending))
        {
            table.state = "behind".into();
        }
        if !is_live {
            let seen = words::ago(report.status.seen_ms, now_ms);
            cluster
                .problems
                .push(format!("mirror {name} was last seen {seen}; if it is retired, run `coldlog forget {name}`"));
        }
        for table in report.status.tables.iter().filter(|table| is_live && table.state == "failing") {
            let why = table.last_error.as_ref().map_or("", |error| &error.message);
            cluster.problems.push(format!("mirror {name} cannot go on with {}: {why}", table.table));
        }
        let state = if is_live { "live" } else { "silent" }.into();
        cluster.mirrors.push(v1::MirrorStatus { name, state, ..report.status });
    }
}

pub(super) fn job(mut job: v1::Job, names: &[String], reports: &Reports, now_ms: i64) -> v1::Job {
    for name in names {
        let why = match reports.get(name) {
            Some(report) if report.flushed.contains(&job.id) => continue,
            Some(report) if report.is_live(now_ms) => {
                let unfinished = report.status.tables.iter().find(|table| table.state != "ok");
                unfinished.map_or("it has yet to commit".into(), |table| format!("{} is {}", table.table, table.state))
            }
            _ => "it is not running".into(),
        };
        job.unreported.insert(name.clone(), why);
    }
    job.state = if job.unreported.is_empty() { "done" } else { "running" }.into();
    job
}
