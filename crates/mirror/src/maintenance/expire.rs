//! Expires old snapshots, and deletes the files that only they used.

use std::collections::HashSet;

use coldlog_common::{error::Result, runtime};
use iceberg::{
    TableRequirement, TableUpdate,
    spec::{ManifestStatus, Operation, Snapshot, SnapshotRetention},
};

use crate::{
    dead_letter,
    iceberg::{
        catalog::{CommitProposal, version_hint},
        progress::{PROGRESS, progress_in},
        table::Table,
    },
    settings::{HISTORY_AGE_MS, HISTORY_BYTES, HISTORY_LEAST},
};

const DEFAULT_AGE_MS: u64 = 7 * 24 * 3600 * 1000;
const DEFAULT_LEAST: u64 = 5;
/// The default limit on metadata size. A commit every 5 s for 7 days would make about 100 MB, which each commit would
/// read and rewrite.
const DEFAULT_BYTES: u64 = 2 << 20;
/// The size limit never expires a snapshot younger than this, so that running queries can finish.
const SAFE_FOR_MS: i64 = 3600 * 1000;
const MOST_AT_ONCE: usize = 500;

/// Expires the snapshots that are due, and repairs the version hint.
pub fn pass(table: &mut Table) -> Result<()> {
    let keep_from = dead_letter::oldest_needed(table)?;
    let mut expired = Vec::new();
    let mut unused = Vec::new();
    table.commit(|table| {
        if are_gone(table, &expired) {
            return Ok(None);
        }
        let mut old = due(table);
        old.retain(|snapshot| snapshot.sequence_number() < keep_from);
        (unused, expired) = (used_only_by(table, &old)?, old.iter().map(|snapshot| snapshot.snapshot_id()).collect());
        let refs = table.version.refs.iter().map(|(name, known)| TableRequirement::RefSnapshotIdMatch {
            r#ref: name.clone(),
            snapshot_id: Some(known.snapshot_id),
        });
        // Older catalogs take one id in each update.
        let updates: Vec<_> =
            expired.iter().map(|id| TableUpdate::RemoveSnapshots { snapshot_ids: vec![*id] }).collect();
        Ok((!updates.is_empty())
            .then(|| CommitProposal::new(table.fence().into_iter().take(1).chain(refs).collect(), updates)))
    })?;
    // Repair the hint first, so that it does not lead to deleted files. If that fails, an error is better than old
    // rows.
    let repaired = version_hint::repair(&*table.lakehouse.catalog, &table.name, &table.version);
    if are_gone(table, &expired) {
        table.files().discard(unused);
    }
    repaired
}

fn are_gone(table: &Table, ids: &[i64]) -> bool {
    !ids.is_empty() && ids.iter().all(|id| table.metadata().snapshot_by_id(*id).is_none())
}

/// Returns the snapshots to expire, oldest first.
fn due(table: &Table) -> Vec<&Snapshot> {
    let now_ms = runtime::now_ms();
    let mut all = table.metadata().snapshots().map(|snapshot| &**snapshot).collect::<Vec<_>>();
    all.sort_by_key(|snapshot| snapshot.sequence_number());
    let since = |age_ms: u64| now_ms.saturating_sub_unsigned(age_ms);
    let affordable = (all.len() as u64).saturating_mul(table.number(HISTORY_BYTES).unwrap_or(DEFAULT_BYTES))
        / table.version.metadata_bytes.max(1) as u64;
    let by_size =
        all.iter().rev().nth(affordable as usize).map(|snapshot| snapshot.timestamp_ms().min(now_ms - SAFE_FOR_MS));
    let cutoff = since(table.number(HISTORY_AGE_MS).unwrap_or(DEFAULT_AGE_MS)).max(by_size.unwrap_or(i64::MIN));
    let least = table.number(HISTORY_LEAST).unwrap_or(DEFAULT_LEAST);
    let mut kept: HashSet<i64> = table.metadata().current_snapshot_id().into_iter().collect();
    for known in table.version.refs.values() {
        let (least, cutoff) = match known.retention {
            SnapshotRetention::Branch { min_snapshots_to_keep: own_least, max_snapshot_age_ms: own_age, .. } => (
                own_least.map_or(least, |least| least.unsigned_abs().into()),
                own_age.map_or(cutoff, |age| since(age.unsigned_abs())),
            ),
            SnapshotRetention::Tag { .. } => (1, i64::MAX),
        };
        let line = table
            .ancestry_of(Some(known.snapshot_id))
            .zip(0..)
            .take_while(|(snapshot, at)| *at < least.max(1) || snapshot.timestamp_ms() >= cutoff);
        kept.extend(line.map(|(snapshot, _)| snapshot.snapshot_id()));
    }
    // A rollback to another engine's snapshot finds its progress in an ancestor. The latest is in the property too.
    for id in kept.clone() {
        let line: Vec<&Snapshot> =
            table.ancestry_of(Some(id)).take_while(|snapshot| progress_in(snapshot).is_none()).collect();
        let holder = table.ancestry_of(Some(id)).nth(line.len());
        if let Some(holder) = holder.filter(|holder| progress_in(holder) != table.property(PROGRESS)) {
            kept.extend(line.into_iter().chain([holder]).map(Snapshot::snapshot_id));
        }
    }
    let is_allowed = table.property("gc.enabled") != Some("false") && !table.version.is_in_nessie();
    all.into_iter()
        .filter(|snapshot| is_allowed && snapshot.timestamp_ms() < cutoff && !kept.contains(&snapshot.snapshot_id()))
        .take(MOST_AT_ONCE)
        .collect()
}

/// Returns the files that only the expired snapshots use. If the history is linear and they are its oldest snapshots, a
/// manifest that the next snapshot lacks is in no later one. The same holds for a file that the mirror has merged,
/// unless another engine has added files since. Any other history would have to be read in full, so its files are left
/// to `coldlog orphans`.
fn used_only_by(table: &Table, expired: &[&Snapshot]) -> Result<Vec<String>> {
    let mut unused: HashSet<String> = expired.iter().map(|snapshot| snapshot.manifest_list().into()).collect();
    let mut line: Vec<&Snapshot> = table.ancestry().collect();
    line.reverse();
    let is_simple =
        !expired.is_empty() && line.len() == table.metadata().snapshots().len() && line.starts_with(expired);
    let may_add_back = |snapshot: &&&Snapshot| {
        progress_in(snapshot).is_none()
            && !matches!(snapshot.summary().operation, Operation::Replace | Operation::Delete)
    };
    let safe_from = line.iter().rfind(may_add_back).map_or(0, |snapshot| snapshot.sequence_number());
    // The last snapshot in this loop is the oldest one that is kept.
    for snapshot in line.into_iter().take(expired.len() + 1).filter(|_| is_simple) {
        let id = snapshot.snapshot_id();
        let is_kept = !expired.contains(&snapshot);
        let is_own_merge = progress_in(snapshot).is_some() && snapshot.sequence_number() > safe_from;
        for listed in table.manifests_of(snapshot)? {
            if is_own_merge && listed.added_snapshot_id == id && listed.has_deleted_files() {
                let entries = table.manifest(&listed)?.entries.into_iter();
                let removed =
                    entries.filter(|entry| entry.status == ManifestStatus::Deleted && entry.snapshot_id == Some(id));
                unused.extend(removed.map(|entry| entry.file_path().to_owned()));
            }
            _ = if is_kept { unused.remove(&listed.manifest_path) } else { unused.insert(listed.manifest_path) };
        }
    }
    Ok(unused.into_iter().collect())
}
