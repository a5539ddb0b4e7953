//! Compacts tables and expires their snapshots, alongside the commit cycles that fill them.

mod compact;
mod expire;
mod orphans;
pub mod purge;

use coldlog_common::error::Result;
use tokio_util::sync::CancellationToken;

pub use self::{compact::SmallFiles, orphans::orphans};
use crate::iceberg::{catalog::version_hint, replace, table::Table};

/// The time between maintenance runs, as a number of commit intervals.
pub const MAINTENANCE_PERIOD_IN_INTERVALS: u32 = 12;
/// The most compaction passes in one maintenance run.
const MAX_PASSES: usize = 100;

/// Merges the table's small files, and then expires its old snapshots.
pub fn compact_and_expire(table: &mut Table, small_files: &mut SmallFiles, stopping: &CancellationToken) -> Result<()> {
    // Skip a table that may have files from before a column was replaced. A merge would drop the old column from those
    // files, and expiry may remove the last snapshot that has its data.
    if replace::has_outdated_files(table)? {
        return version_hint::repair(&*table.lakehouse.catalog, &table.name, &table.version);
    }
    // Expiry runs even if compaction fails.
    let mut passes = (0..MAX_PASSES).map(|_| compact::pass(table, small_files, stopping));
    let compacted = passes.find(|did_work| !matches!(did_work, Ok(true))).transpose();
    expire::pass(table).and(compacted).map(drop)
}
