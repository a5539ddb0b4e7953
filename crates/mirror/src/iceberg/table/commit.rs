//! Commits changes to one table or to several at once, and deletes the files of the changes that did not take effect.
//!
//! Every commit goes through `commit_tables`. After a failed attempt it reloads the tables, since a commit that got no
//! answer may have taken effect.

use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBuilder};
use coldlog_common::error::{Kind, Result};
use iceberg::spec::{ManifestFile, Snapshot};

use super::{SnapshotChange, Table};
use crate::iceberg::{
    catalog::{Commit, CommitProposal, files::UncommittedFiles},
    progress::Progress,
};

const MAX_RETRIES: usize = 20;
/// The limit on attempts that get no answer, which is lower than the limit on conflicts.
const MAX_UNANSWERED: usize = 3;
const MIN_BACKOFF: Duration = Duration::from_millis(20);
const MAX_BACKOFF: Duration = Duration::from_secs(1);

/// A new snapshot for one table, with the progress that the snapshot stores.
pub struct TableCommit<'a> {
    pub table: &'a mut Table,
    pub change: SnapshotChange,
    pub progress: Progress,
}

/// The result of adding snapshots to tables.
#[derive(Clone, Copy, PartialEq)]
pub enum CommitOutcome {
    /// The snapshots are the tables' current ones.
    Committed,
    /// The commit took effect, and another writer has committed since.
    Superseded,
    /// Another writer committed first.
    LostConflict,
}

/// Whether a failed commit is attempted again.
#[derive(Clone, Copy, PartialEq)]
enum Retry {
    WithBackoff,
    Never,
}

/// One attempt to add a snapshot to each of some tables.
struct Attempt {
    /// Each table's current snapshot when the attempt was made.
    parents: Vec<Option<i64>>,
    manifest_lists: Vec<UncommittedFiles>,
}

impl Table {
    /// Commits the proposal that `propose` makes, and retries after a conflict.
    ///
    /// `propose` sees the latest version of the table, in which an earlier proposal may have taken effect after all. It
    /// returns `None` if there is nothing more to do.
    pub fn commit(&mut self, mut propose: impl FnMut(&Self) -> Result<Option<CommitProposal>>) -> Result<()> {
        commit_tables(&mut [self], Retry::WithBackoff, |tables| Ok(propose(tables[0])?.map(|only| vec![only])))
    }

    /// Adds a snapshot, and rebases it after a conflict. Returns false if the change was abandoned.
    ///
    /// Before each attempt, `advance` updates the table's progress and returns whether the change is still wanted.
    /// `attached` holds files of another table that the new progress refers to. They are kept or deleted together with
    /// the change's files.
    pub fn publish(
        &mut self,
        mut change: SnapshotChange,
        attached: Option<UncommittedFiles>,
        mut advance: impl FnMut(&Self, &mut Progress) -> bool,
    ) -> Result<bool> {
        let uncommitted = std::mem::replace(&mut change.uncommitted, UncommittedFiles::new(self.files()));
        let files = [uncommitted].into_iter().chain(attached).collect();
        let outcome =
            add_snapshots(&mut [self], std::slice::from_ref(&change), files, Retry::WithBackoff, |table, manifests| {
                let mut progress = Progress::of(table)?;
                Ok((change.can_rebase_onto(manifests) && advance(table, &mut progress)).then_some(progress))
            });
        Ok(outcome? != CommitOutcome::LostConflict)
    }

    /// Returns a value that changes with every commit to the table.
    fn revision(&self) -> (Option<String>, i64) {
        (self.version.metadata_file.clone(), self.metadata().last_updated_ms())
    }

    /// Returns true if a rejected snapshot cannot be in the table: its parent is still current, or has another child.
    /// The snapshot's absence alone proves nothing, since it may have expired or may still be committed.
    fn proves_not_committed(&self, id: i64, parent: Option<i64>) -> bool {
        // Nessie omits every snapshot's parent, so only the sequence number shows that a snapshot was the first.
        let has_same_parent = |other: &Snapshot| {
            other.parent_snapshot_id() == parent && (parent.is_some() || other.sequence_number() == 1)
        };
        let is_sibling = |other: &Snapshot| has_same_parent(other) && other.snapshot_id() != id;
        self.metadata().current_snapshot_id() == parent || self.ancestry().any(is_sibling)
    }
}

/// Adds a snapshot to each table in one commit.
///
/// It makes a single attempt, based on the versions at which the tables were read. Such a change depends on the
/// contents of all of the tables, so it cannot be rebased.
pub fn publish_together(commits: Vec<TableCommit>) -> Result<CommitOutcome> {
    let mut tables = Vec::new();
    let mut changes = Vec::new();
    let mut files = Vec::new();
    let mut progresses = Vec::new();
    for TableCommit { table, mut change, progress } in commits {
        files.push(std::mem::replace(&mut change.uncommitted, UncommittedFiles::new(table.files())));
        tables.push(table);
        changes.push(change);
        progresses.push(progress);
    }
    // Only one attempt is made, so each table's progress is taken once.
    let mut progresses = progresses.into_iter();
    add_snapshots(&mut tables, &changes, files, Retry::Never, |_, _| Ok(progresses.next()))
}

/// Adds one snapshot to each table, at most once. Deletes `files` if every attempt is known to have failed.
///
/// For each attempt, `next_progress` is called with each table and its current manifests. It returns the progress to
/// store, or `None` to abandon the changes.
fn add_snapshots(
    tables: &mut [&mut Table],
    changes: &[SnapshotChange],
    files: Vec<UncommittedFiles>,
    retry: Retry,
    mut next_progress: impl FnMut(&Table, &[ManifestFile]) -> Result<Option<Progress>>,
) -> Result<CommitOutcome> {
    let unanswered = |tables: &[&mut Table]| tables.iter().map(|table| table.unanswered).sum::<usize>();
    let unanswered_before = unanswered(tables);
    let mut attempts = Vec::new();
    let mut is_abandoned = false;
    let outcome = commit_tables(tables, retry, |tables| {
        let mut pairs = tables.iter().zip(changes);
        if pairs.all(|(table, change)| table.metadata().snapshot_by_id(change.snapshot_id).is_some()) {
            return Ok(None);
        }
        if retry == Retry::Never && !attempts.is_empty() {
            is_abandoned = true;
            return Ok(None);
        }
        let mut attempt = Attempt { parents: Vec::new(), manifest_lists: Vec::new() };
        let mut proposals = Vec::new();
        for (table, change) in tables.iter().zip(changes) {
            let manifests = table.current_manifests()?;
            let Some(progress) = next_progress(table, &manifests)? else {
                is_abandoned = true;
                return Ok(None);
            };
            let mut list = UncommittedFiles::new(table.files());
            proposals.push(table.proposal(change, manifests, progress, &mut list)?);
            attempt.parents.push(table.metadata().current_snapshot_id());
            attempt.manifest_lists.push(list);
        }
        attempts.push(attempt);
        Ok(Some(proposals))
    });

    let is_known = unanswered(tables) == unanswered_before && tables.iter().all(|table| !table.is_stale);
    let has_failed = |attempt: &Attempt| {
        let mut parts = tables.iter().zip(changes).zip(&attempt.parents);
        is_known && parts.all(|((table, change), parent)| table.proves_not_committed(change.snapshot_id, *parent))
    };
    let committed = attempts.pop_if(|_| outcome.is_ok() && !is_abandoned);
    attempts.retain(|attempt| !has_failed(attempt));
    attempts.extend(committed);
    if !attempts.is_empty() {
        attempts.into_iter().flat_map(|attempt| attempt.manifest_lists).chain(files).for_each(UncommittedFiles::keep);
    }

    outcome?;
    let mut pairs = tables.iter().zip(changes);
    Ok(if is_abandoned {
        CommitOutcome::LostConflict
    } else if pairs.all(|(table, change)| table.metadata().current_snapshot_id() == Some(change.snapshot_id)) {
        CommitOutcome::Committed
    } else {
        CommitOutcome::Superseded
    })
}

/// Sends one proposal for each table to the catalog, until they are committed or `propose` returns `None`.
///
/// After a failed attempt, `propose` is called again if a table has changed or the catalog reported a conflict. Metrics
/// and errors name only the last table.
fn commit_tables(
    tables: &mut [&mut Table],
    retry: Retry,
    mut propose: impl FnMut(&[&mut Table]) -> Result<Option<Vec<CommitProposal>>>,
) -> Result<()> {
    let Some(last) = tables.last() else { return Ok(()) };
    let lakehouse = last.lakehouse.clone();
    let name = last.name.clone();
    let backoff = ExponentialBuilder::new().with_min_delay(MIN_BACKOFF).with_max_delay(MAX_BACKOFF);
    let mut backoff = backoff.with_max_times(MAX_RETRIES).with_jitter().build();
    let mut unanswered = 0;
    let mut to_resend = None;
    loop {
        let Some(proposals) = to_resend.take().map_or_else(|| propose(tables), |same| Ok(Some(same)))? else {
            return Ok(());
        };
        let pairs = tables.iter().zip(&proposals);
        let commits: Vec<_> =
            pairs.map(|(table, proposal)| Commit { name: &table.name, base: &table.version, proposal }).collect();
        let began = Instant::now();
        let outcome = lakehouse.catalog.commit(&commits);
        lakehouse.status.note_commit(&name, began.elapsed(), outcome.as_ref().err());
        let error = match outcome {
            Ok(versions) => {
                for (table, version) in tables.iter_mut().zip(versions) {
                    lakehouse.status.note_metadata(&table.name, version.metadata_bytes);
                    table.version = version;
                }
                return Ok(());
            }
            Err(error) => error.context(format_args!("cannot commit to {name}")),
        };
        unanswered += usize::from(error.is_transient());
        for table in tables.iter_mut() {
            table.unanswered += usize::from(error.is_transient());
            table.is_stale = true;
        }
        if retry == Retry::WithBackoff {
            std::thread::sleep(backoff.next().ok_or_else(|| error.clone())?);
        }
        let revisions: Vec<_> = tables.iter().map(|table| table.revision()).collect();
        if let Err(reload_error) = tables.iter_mut().try_for_each(|table| table.reload()) {
            return Err(if retry == Retry::Never { error } else { reload_error });
        }
        // Some catalogs answer a stale commit with 400, so any refusal counts as a conflict if a table has changed.
        if tables.iter().map(|table| table.revision()).eq(revisions) {
            match error.kind {
                _ if retry == Retry::Never => return Err(error),
                Kind::Conflict => {}
                _ if error.is_transient() && unanswered < MAX_UNANSWERED => to_resend = Some(proposals),
                _ => return Err(error),
            }
        }
    }
}
