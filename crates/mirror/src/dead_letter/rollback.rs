//! Rolls a dead-letter table back with its main table.
//!
//! Otherwise the mirror would add the same bad records to it a second time. A record that an undone `coldlog retry` had
//! moved to the main table would be in neither table.

use std::collections::HashSet;

use coldlog_common::error::{Result, bail};
use iceberg::{
    TableUpdate,
    spec::{MAIN_BRANCH, Snapshot},
};

use crate::iceberg::{
    catalog::CommitProposal,
    progress::{Progress, progress_in},
    table::{SnapshotChange, Table},
};

/// The sequence numbers of the main table's current snapshot and its ancestors.
struct MainTableHistory {
    uuid: String,
    kept: HashSet<i64>,
    oldest: i64,
    last_assigned: i64,
}

impl MainTableHistory {
    fn of(main: &Table) -> Self {
        let kept: HashSet<i64> = main.ancestry().map(Snapshot::sequence_number).collect();
        Self {
            uuid: main.metadata().uuid().to_string(),
            oldest: kept.iter().copied().min().unwrap_or(1),
            last_assigned: main.metadata().last_sequence_number(),
            kept,
        }
    }

    /// Returns false if the main table was certainly never rolled back, which avoids loading its dead-letter table.
    fn may_be_rolled_back(&self, main: &Table) -> bool {
        let mut seen = HashSet::new();
        self.last_assigned - self.oldest >= self.kept.len() as i64
            || main.metadata().history().iter().any(|entry| !seen.insert(entry.snapshot_id))
    }

    /// Returns true if a rollback has undone the commit. A commit that is newer than this history does not count.
    fn has_undone(&self, commit: i64) -> bool {
        (self.oldest..=self.last_assigned).contains(&commit) && !self.kept.contains(&commit)
    }

    /// Returns the sequence number of the last main table commit whose staged rows are in this dead-letter snapshot.
    fn last_appended_by(&self, dead_letter_table: &Table, snapshot: &Snapshot) -> Option<i64> {
        let json = dead_letter_table.ancestry_of(Some(snapshot.snapshot_id())).find_map(progress_in)?;
        Some(serde_json::from_str::<Progress>(json).ok()?.last_appended_from(&self.uuid))
    }
}

/// Returns the sequence number of the oldest snapshot that must not expire. A dead-letter table keeps enough snapshots
/// to follow any rollback of its main table.
pub fn oldest_needed(table: &Table) -> Result<i64> {
    let Some(main) = super::main_table(table)? else { return Ok(i64::MAX) };
    let history = MainTableHistory::of(&main);
    let is_early =
        |snapshot: &&Snapshot| history.last_appended_by(table, snapshot).is_some_and(|it| it <= history.oldest);
    Ok(table.ancestry().find(is_early).map_or(0, Snapshot::sequence_number))
}

/// If the main table was rolled back, moves the dead-letter table to the matching snapshot.
pub fn follow(main: &Table) -> Result<()> {
    let history = MainTableHistory::of(main);
    if !history.may_be_rolled_back(main) {
        return Ok(());
    }
    let Some(mut dead_letter_table) = Table::load(&main.lakehouse, &main.name.dead_letter_table())? else {
        return Ok(());
    };
    let is_ahead = |progress: &Progress| history.has_undone(progress.last_appended_from(&history.uuid));
    dead_letter_table.commit(|dead_letter_table| {
        if Progress::of(dead_letter_table)?.last_appended_from(&history.uuid) > history.last_assigned {
            return Ok(None);
        }
        // Choose the snapshot that has the rows of the latest main table commit, and prefer an ancestor in a tie.
        // Another snapshot can be the best match when the main table's rollback has itself been undone.
        let ancestors: HashSet<i64> = dead_letter_table.ancestry().map(Snapshot::snapshot_id).collect();
        let candidates = dead_letter_table.metadata().snapshots().filter_map(|snapshot| {
            let taken = history.last_appended_by(dead_letter_table, snapshot)?;
            let is_ancestor = ancestors.contains(&snapshot.snapshot_id());
            let rank = (taken, is_ancestor, snapshot.sequence_number(), snapshot.snapshot_id());
            (history.kept.contains(&taken) || is_ancestor && taken < history.oldest).then_some(rank)
        });
        let current = dead_letter_table.metadata().current_snapshot_id();
        let is_own = dead_letter_table
            .metadata()
            .current_snapshot()
            .is_some_and(|it| history.last_appended_by(dead_letter_table, it).is_some());
        Ok(candidates.max().filter(|(.., id)| is_own && Some(*id) != current).map(|(.., snapshot_id)| {
            let reference = dead_letter_table.main_branch_at(snapshot_id);
            CommitProposal::new(
                dead_letter_table.unchanged_requirements(),
                vec![TableUpdate::SetSnapshotRef { ref_name: MAIN_BRANCH.into(), reference }],
            )
        }))
    })?;
    if !is_ahead(&Progress::of(&dead_letter_table)?) {
        return Ok(());
    }
    if dead_letter_table.metadata().snapshots().all(|snapshot| snapshot.sequence_number() > 1) {
        bail!(
            Refused,
            "the table was rolled back, and {0} no longer has its snapshot from that time; rename {0} to keep \
             its rows, and run `coldlog rebuild` to fill a new one with the bad records that the archive still has",
            dead_letter_table.name
        );
    }
    // The dead-letter table had no rows at the restored snapshot, so it is emptied.
    let mut change = SnapshotChange::new(&dead_letter_table);
    change.is_overwrite = true;
    change
        .replace(&dead_letter_table, &dead_letter_table.current_manifests()?.iter().collect::<Vec<_>>(), &|_| true)?;
    let parent = dead_letter_table.metadata().current_snapshot_id();
    let is_emptied = dead_letter_table.publish(change, None, |dead_letter_table, progress| {
        progress.last_appended = None;
        dead_letter_table.metadata().current_snapshot_id() == parent
    })?;
    if !is_emptied && is_ahead(&Progress::of(&dead_letter_table)?) {
        bail!(Conflict, "another writer changed {} while it was being rolled back", dead_letter_table.name);
    }
    Ok(())
}
