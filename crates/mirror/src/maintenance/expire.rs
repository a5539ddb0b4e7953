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
    settings::{HISTORY_AGE_MS, HISTORY_BYTES, HISTORY_MIN_SNAPSHOTS},
};

const DEFAULT_AGE_MS: u64 = 7 * 24 * 3600 * 1000;
const DEFAULT_MIN_SNAPSHOTS: u64 = 5;
/// The default limit on metadata size. A commit every 5 s for 7 days would make about 100 MB, which each commit would
/// read and rewrite.
const DEFAULT_METADATA_BYTES: u64 = 2 << 20;
/// The size limit never expires a snapshot younger than this, so that running queries can finish.
const MIN_AGE_MS: i64 = 3600 * 1000;
const MAX_EXPIRED_PER_PASS: usize = 500;

/// Expires the snapshots that are due, and repairs the version hint.
pub fn pass(table: &mut Table) -> Result<()> {
    let keep_from = dead_letter::oldest_needed(table)?;
    let mut expired = Vec::new();
    let mut unused = Vec::new();
    table.commit(|table| {
        if are_gone(table, &expired) {
            return Ok(None);
        }
        let mut old = snapshots_to_expire(table);
        old.retain(|snapshot| snapshot.sequence_number() < keep_from);
        unused = used_only_by(table, &old)?;
        expired = old.iter().map(|snapshot| snapshot.snapshot_id()).collect();
        let refs = table.version.refs.iter().map(|(name, known)| TableRequirement::RefSnapshotIdMatch {
            r#ref: name.clone(),
            snapshot_id: Some(known.snapshot_id),
        });
        // Older catalogs take one id in each update.
        let updates: Vec<_> =
            expired.iter().map(|id| TableUpdate::RemoveSnapshots { snapshot_ids: vec![*id] }).collect();
        Ok((!updates.is_empty()).then(|| {
            CommitProposal::new(table.unchanged_requirements().into_iter().take(1).chain(refs).collect(), updates)
        }))
    })?;
    // Repair the version hint first, so that it does not point to deleted files. Delete the files even if the repair
    // fails, because a query that follows a stale hint should fail instead of returning old rows.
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
fn snapshots_to_expire(table: &Table) -> Vec<&Snapshot> {
    let now_ms = runtime::now_ms();
    let mut all = table.metadata().snapshots().map(|snapshot| &**snapshot).collect::<Vec<_>>();
    all.sort_by_key(|snapshot| snapshot.sequence_number());
    let since = |age_ms: u64| now_ms.saturating_sub_unsigned(age_ms);
    let max_snapshots = (all.len() as u64)
        .saturating_mul(table.numeric_property(HISTORY_BYTES).unwrap_or(DEFAULT_METADATA_BYTES))
        / table.version.metadata_bytes.max(1) as u64;
    let by_size =
        all.iter().rev().nth(max_snapshots as usize).map(|snapshot| snapshot.timestamp_ms().min(now_ms - MIN_AGE_MS));
    let cutoff =
        since(table.numeric_property(HISTORY_AGE_MS).unwrap_or(DEFAULT_AGE_MS)).max(by_size.unwrap_or(i64::MIN));
    let min_snapshots = table.numeric_property(HISTORY_MIN_SNAPSHOTS).unwrap_or(DEFAULT_MIN_SNAPSHOTS);
    let mut kept: HashSet<i64> = table.metadata().current_snapshot_id().into_iter().collect();
    for known in table.version.refs.values() {
        let (min_snapshots, cutoff) = match known.retention {
            SnapshotRetention::Branch {
                min_snapshots_to_keep: branch_min_snapshots,
                max_snapshot_age_ms: branch_age_ms,
                ..
            } => (
                branch_min_snapshots.map_or(min_snapshots, |min_snapshots| min_snapshots.unsigned_abs().into()),
                branch_age_ms.map_or(cutoff, |age| since(age.unsigned_abs())),
            ),
            SnapshotRetention::Tag { .. } => (1, i64::MAX),
        };
        let chain = table
            .ancestry_of(Some(known.snapshot_id))
            .zip(0..)
            .take_while(|(snapshot, at)| *at < min_snapshots.max(1) || snapshot.timestamp_ms() >= cutoff);
        kept.extend(chain.map(|(snapshot, _)| snapshot.snapshot_id()));
    }
    // Another engine's snapshot stores no progress, so after a rollback to it the mirror reads the progress from an
    // ancestor. Keep that ancestor and the snapshots in between, unless the table property has the same progress.
    for id in kept.clone() {
        let chain: Vec<&Snapshot> =
            table.ancestry_of(Some(id)).take_while(|snapshot| progress_in(snapshot).is_none()).collect();
        let holder = table.ancestry_of(Some(id)).nth(chain.len());
        if let Some(holder) = holder.filter(|holder| progress_in(holder) != table.property(PROGRESS)) {
            kept.extend(chain.into_iter().chain([holder]).map(Snapshot::snapshot_id));
        }
    }
    let is_allowed = table.property("gc.enabled") != Some("false") && !table.version.is_in_nessie();
    all.into_iter()
        .filter(|snapshot| is_allowed && snapshot.timestamp_ms() < cutoff && !kept.contains(&snapshot.snapshot_id()))
        .take(MAX_EXPIRED_PER_PASS)
        .collect()
}

/// Returns the files that only the expired snapshots use.
///
/// Their manifest lists are always included. More is found only if the history is linear and they are its oldest
/// snapshots. A manifest that the oldest kept snapshot lacks is then in no later snapshot either. The same holds for a
/// file that the mirror has merged into another, unless another engine has added files since.
///
/// Any other history would have to be read in full, so its remaining files are left to `coldlog orphans`.
fn used_only_by(table: &Table, expired: &[&Snapshot]) -> Result<Vec<String>> {
    let mut unused: HashSet<String> = expired.iter().map(|snapshot| snapshot.manifest_list().into()).collect();
    let mut chain: Vec<&Snapshot> = table.ancestry().collect();
    chain.reverse();
    let is_linear =
        !expired.is_empty() && chain.len() == table.metadata().snapshots().len() && chain.starts_with(expired);
    let may_add_back = |snapshot: &&&Snapshot| {
        progress_in(snapshot).is_none()
            && !matches!(snapshot.summary().operation, Operation::Replace | Operation::Delete)
    };
    let safe_from = chain.iter().rfind(may_add_back).map_or(0, |snapshot| snapshot.sequence_number());
    // The last snapshot in this loop is the oldest one that is kept.
    for snapshot in chain.into_iter().take(expired.len() + 1).filter(|_| is_linear) {
        let id = snapshot.snapshot_id();
        let is_kept = !expired.contains(&snapshot);
        let is_own_merge = progress_in(snapshot).is_some() && snapshot.sequence_number() > safe_from;
        for manifest_file in table.manifests_of(snapshot)? {
            if is_own_merge && manifest_file.added_snapshot_id == id && manifest_file.has_deleted_files() {
                let entries = table.manifest(&manifest_file)?.entries.into_iter();
                let removed =
                    entries.filter(|entry| entry.status == ManifestStatus::Deleted && entry.snapshot_id == Some(id));
                unused.extend(removed.map(|entry| entry.file_path().to_owned()));
            }
            _ = if is_kept {
                unused.remove(&manifest_file.manifest_path)
            } else {
                unused.insert(manifest_file.manifest_path)
            };
        }
    }
    Ok(unused.into_iter().collect())
}
