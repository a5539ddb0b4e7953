//! Rolls an errors table back with its table. Otherwise bad records would be in it twice, and retried ones in neither.

use std::collections::HashSet;

use iceberg::{
    TableUpdate,
    spec::{MAIN_BRANCH, Snapshot},
};

use crate::{
    error::{Result, bail},
    mirror::{
        catalog::Proposal,
        progress::{Progress, progress_in},
        table::{Change, Table},
    },
};

/// The sequence numbers of the commits in a table's history.
struct History {
    uuid: String,
    kept: HashSet<i64>,
    oldest: i64,
    last_assigned: i64,
}

impl History {
    fn of(main: &Table) -> Self {
        let kept: HashSet<i64> = main.ancestry().map(Snapshot::sequence_number).collect();
        Self {
            uuid: main.metadata().uuid().to_string(),
            oldest: kept.iter().copied().min().unwrap_or(1),
            last_assigned: main.metadata().last_sequence_number(),
            kept,
        }
    }

    fn has_gaps(&self) -> bool {
        self.last_assigned - self.oldest >= self.kept.len() as i64
    }

    /// A commit that is newer than what is known of the table does not count as undone.
    fn has_undone(&self, commit: i64) -> bool {
        (self.oldest..=self.last_assigned).contains(&commit) && !self.kept.contains(&commit)
    }

    /// The last of the table's commits that this snapshot of its errors table had taken.
    fn taken_by(&self, errors: &Table, snapshot: &Snapshot) -> Option<i64> {
        let json = errors.ancestry_of(Some(snapshot.snapshot_id())).find_map(progress_in)?;
        Some(serde_json::from_str::<Progress>(json).ok()?.taken_from(&self.uuid))
    }
}

/// The sequence number from which the errors table needs its snapshots, to follow any rollback of its table.
pub fn oldest_needed(main: &Table, errors: &Table) -> i64 {
    let history = History::of(main);
    let is_early = |snapshot: &&Snapshot| history.taken_by(errors, snapshot).is_some_and(|it| it <= history.oldest);
    errors.ancestry().find(is_early).map_or(0, Snapshot::sequence_number)
}

pub fn follow(main: &Table) -> Result<()> {
    let history = History::of(main);
    if !history.has_gaps() {
        return Ok(());
    }
    let Some(mut errors) = Table::load(&main.lake, &main.name.errors())? else { return Ok(()) };
    let is_ahead = |progress: &Progress| history.has_undone(progress.taken_from(&history.uuid));
    errors.commit(|errors| {
        if !is_ahead(&Progress::of(errors)?) {
            return Ok(None);
        }
        let candidates = errors.metadata().snapshots().filter_map(|snapshot| {
            let taken = history.taken_by(errors, snapshot).filter(|taken| !history.has_undone(*taken))?;
            Some((taken, snapshot.sequence_number(), snapshot.snapshot_id()))
        });
        Ok(candidates.max().map(|(.., snapshot_id)| {
            let reference = errors.main_branch_at(snapshot_id);
            Proposal::new(errors.fence(), vec![TableUpdate::SetSnapshotRef { ref_name: MAIN_BRANCH.into(), reference }])
        }))
    })?;
    if !is_ahead(&Progress::of(&errors)?) {
        return Ok(());
    }
    if errors.metadata().snapshots().all(|snapshot| snapshot.sequence_number() > 1) {
        bail!(
            Refused,
            "it was rolled back, and the snapshot of {} from that time has expired; drop that table, and run `coldlog \
             rebuild` to fill it again",
            errors.name
        );
    }
    // The errors table had no rows then.
    let mut change = Change::new(&errors);
    change.is_overwrite = true;
    change.replace(&errors, &errors.current_manifests()?.iter().collect::<Vec<_>>(), &|_| true)?;
    let parent = errors.metadata().current_snapshot_id();
    let is_emptied = errors.publish(change, None, |errors, progress| {
        progress.taken = None;
        errors.metadata().current_snapshot_id() == parent
    })?;
    if !is_emptied && is_ahead(&Progress::of(&errors)?) {
        bail!(Conflict, "another writer changed {} while it was being rolled back", errors.name);
    }
    Ok(())
}
