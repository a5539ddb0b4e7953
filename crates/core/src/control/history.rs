//! Finds the changes that later ones have superseded, and deletes those that are old.
//!
//! The last change to each setting, pause or quota is always kept, even if it only undoes an earlier one. So the state
//! is the same with any subset of the deleted changes: it does not matter in which order they go, which of them a
//! process has already read, or whether a change lands late among them.

use std::collections::{BTreeSet, HashSet};

use coldlog_common::{
    error::{Context, Result},
    runtime,
};
use coldlog_format::segment::layout::RECORDS;
use futures::{StreamExt, TryStreamExt, stream};

use super::{Action, Control, Record, Target};
use crate::cluster::heartbeat::Heartbeat;

const KEEP_NEWEST: usize = 100;
/// Far longer than a flush stays open.
const KEEP_FOR_MS: i64 = 30 * 24 * 3600 * 1000;
const PARALLEL_DELETES: usize = 8;

/// A part of the state that a change overwrites. No topic means all topics.
#[derive(PartialEq, Eq, Hash)]
enum Subject<'a> {
    Override { target: Target, pattern: &'a str, key: &'a str },
    Pause { mirror: bool, topic: Option<&'a str> },
    Resume { mirror: bool, topic: Option<&'a str> },
    Seek { topic: Option<&'a str> },
    Flush { mirror: bool, topic: Option<&'a str> },
    Quota { topic: &'a str },
}

impl Control {
    /// Deletes the changes that were superseded over 30 days ago, apart from the newest 100. Returns how many.
    /// Any number of processes may do this at once.
    pub async fn prune(&self) -> Result<usize> {
        let state = self.refresh().await?;
        // A change that only this process remembers supersedes nothing for the others.
        let listed = self.list_changes().await?;
        let cutoff_ms = runtime::now_ms().saturating_sub(KEEP_FOR_MS);
        let stored = state.records.iter().rev().filter(|(id, _)| listed.contains(*id));
        let old = stored.skip(KEEP_NEWEST).filter(|(_, record)| record.at_ms < cutoff_ms);
        let ids = superseded(old);
        if ids.is_empty() || self.has_sidecar_that_counts_changes().await? {
            return Ok(0);
        }
        self.archive.check().await?;
        let count = ids.len();
        let delete = |id: String| {
            let store = self.archive.default_store();
            async move { store.delete(&format!("{RECORDS}{id}")).await }
        };
        let deletes = stream::iter(ids).map(delete).buffer_unordered(PARALLEL_DELETES);
        deletes.try_collect::<()>().await.context("cannot prune the history of run-time changes")?;
        Ok(count)
    }

    /// An earlier release reports only how many changes it has ever read. After a prune, `status` could no longer
    /// tell from that number whether it is up to date.
    async fn has_sidecar_that_counts_changes(&self) -> Result<bool> {
        let heartbeats = Heartbeat::read_all(&self.archive).await?;
        let is_upgraded_or_stopped = |beat: &Heartbeat| beat.has_stopped || beat.changes_in_effect.is_some();
        let found = heartbeats.iter().find(|(_, beat)| !beat.as_ref().is_ok_and(is_upgraded_or_stopped));
        if let Some((name, _)) = found {
            tracing::info!("not pruning the history of run-time changes until sidecar {name} is upgraded or forgotten");
        }
        Ok(found.is_some())
    }
}

/// The ids of the changes that later ones among them have wholly overwritten. A flush that a later one has superseded
/// still runs until it expires.
pub fn superseded<'a>(newest_first: impl Iterator<Item = (&'a String, &'a Record)>) -> BTreeSet<String> {
    let mut written_later = HashSet::new();
    let mut ids = BTreeSet::new();
    for (id, record) in newest_first {
        let subjects = subjects(record);
        if subjects.iter().all(|subject| subject.is_overwritten_by(&written_later)) {
            ids.insert(id.clone());
        }
        written_later.extend(subjects);
    }
    ids
}

fn subjects(record: &Record) -> Vec<Subject<'_>> {
    let mirror = record.mirror;
    match &record.action {
        Action::Set { target, r#match, settings } => {
            settings.keys().map(|key| Subject::Override { target: *target, pattern: r#match, key }).collect()
        }
        Action::Unset { target, r#match, keys } => {
            keys.iter().map(|key| Subject::Override { target: *target, pattern: r#match, key }).collect()
        }
        Action::Pause { topic, .. } => vec![Subject::Pause { mirror, topic: topic.as_deref() }],
        Action::Resume { topic, from } => {
            let topic = topic.as_deref();
            [Subject::Resume { mirror, topic }].into_iter().chain(from.map(|_| Subject::Seek { topic })).collect()
        }
        Action::Flush { topic, .. } => vec![Subject::Flush { mirror, topic: topic.as_deref() }],
        Action::Quota { topic, .. } => vec![Subject::Quota { topic }],
    }
}

impl Subject<'_> {
    fn is_overwritten_by(&self, later: &HashSet<Self>) -> bool {
        later.contains(self)
            || match *self {
                // A pause does not overwrite a resume, which also exempts its topic from a pause of all topics.
                Self::Pause { mirror, topic } | Self::Resume { mirror, topic } => {
                    [topic, None].into_iter().any(|topic| later.contains(&Self::Resume { mirror, topic }))
                }
                Self::Seek { .. } => later.contains(&Self::Seek { topic: None }),
                Self::Override { .. } | Self::Flush { .. } | Self::Quota { .. } => false,
            }
    }
}

#[cfg(test)]
mod tests;
