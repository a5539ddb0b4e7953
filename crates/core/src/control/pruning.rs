//! Finds the control commands that later ones have superseded, and deletes the old ones among them.
//!
//! The last command for each setting, pause or quota is always kept, even if it only undoes an earlier one. The state
//! is therefore the same with or without any of the deleted commands. The order of the deletes does not matter, nor
//! which of the deleted commands a process has already read. A delayed command whose id sorts among the deleted ones
//! does no harm either.

use std::collections::{BTreeSet, HashSet};

use coldlog_common::{
    error::{Context, Result},
    runtime,
};
use coldlog_format::segment::layout::CONTROL_COMMANDS;
use futures::{StreamExt, TryStreamExt, stream};

use super::{Action, Control, ControlCommand, Target};

/// The number of newest commands that are never pruned.
const KEEP_NEWEST: usize = 100;
/// The minimum age of a pruned command. It is far longer than a flush stays open.
const KEEP_FOR_MS: i64 = 30 * 24 * 3600 * 1000;
const PARALLEL_DELETES: usize = 8;

/// The part of the state that a command overwrites. A `topic` of `None` means every topic.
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
    /// Deletes the commands that were superseded over 30 days ago, and returns how many it deleted. The newest 100
    /// commands are always kept.
    ///
    /// `is_allowed` is awaited only if there is something to delete. Any number of processes may prune at once.
    pub(crate) async fn prune(&self, is_allowed: impl Future<Output = Result<bool>>) -> Result<usize> {
        let state = self.refresh().await?;
        // This process may remember commands that are no longer in the store. Other processes may never see those, so
        // they must not count as superseding anything.
        let listed = self.list_command_ids().await?;
        let cutoff_ms = runtime::now_ms().saturating_sub(KEEP_FOR_MS);
        let stored = state.commands.iter().rev().filter(|(id, _)| listed.contains(*id));
        let old = stored.skip(KEEP_NEWEST).filter(|(_, command)| command.at_ms < cutoff_ms);
        let ids = superseded(old);
        if ids.is_empty() || !is_allowed.await? {
            return Ok(0);
        }
        self.archive.stores.check_marker().await?;
        let count = ids.len();
        let delete = |id: String| {
            let store = self.archive.stores.default_store();
            async move { store.delete(&format!("{CONTROL_COMMANDS}{id}")).await }
        };
        let deletes = stream::iter(ids).map(delete).buffer_unordered(PARALLEL_DELETES);
        deletes.try_collect::<()>().await.context("cannot prune the history of control commands")?;
        Ok(count)
    }
}

/// Returns the ids of the commands that later commands in the sequence have completely overwritten. A superseded flush
/// still runs until it expires.
pub fn superseded<'a>(newest_first: impl Iterator<Item = (&'a String, &'a ControlCommand)>) -> BTreeSet<String> {
    let mut written_later = HashSet::new();
    let mut ids = BTreeSet::new();
    for (id, command) in newest_first {
        let subjects = subjects(command);
        if subjects.iter().all(|subject| subject.is_overwritten_by(&written_later)) {
            ids.insert(id.clone());
        }
        written_later.extend(subjects);
    }
    ids
}

/// Returns the parts of the state that a command overwrites.
fn subjects(command: &ControlCommand) -> Vec<Subject<'_>> {
    let mirror = command.mirror;
    match &command.action {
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
                // A later resume of the same topic, or of all topics, overwrites a pause or a resume. A later pause
                // does not overwrite a resume, because that resume may also exempt its topic from a pause of all
                // topics.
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
