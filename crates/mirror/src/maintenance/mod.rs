//! Keeps a table and its errors table quick to read and small to store, beside the rounds that fill them.

mod compact;
mod expire;
mod orphans;
pub mod purge;

use coldlog_common::error::Result;
use tokio_util::sync::CancellationToken;

pub use self::{compact::SmallFiles, orphans::orphans};
use crate::iceberg::{replace, table::Table};

pub const MAINTENANCE_PERIOD_IN_INTERVALS: u32 = 12;
const MOST_PASSES: usize = 100;

pub fn compact_and_expire(table: &mut Table, small_files: &mut SmallFiles, stopping: &CancellationToken) -> Result<()> {
    // A merge would drop the old columns of such files, and expiry may remove the last snapshot that has them.
    if replace::has_outdated_files(table)? {
        return Ok(());
    }
    // One that fails must not keep the other from being done.
    let mut passes = (0..MOST_PASSES).map(|_| compact::pass(table, small_files, stopping));
    let compacted = passes.find(|did_work| !matches!(did_work, Ok(true))).transpose();
    expire::pass(table).and(compacted).map(drop)
}
