//! Handles an unclean leader election that has replaced records which a table already has.
//!
//! The table may hold the only copy of the lost records, so the mirror never removes them. It stops, and the operator
//! either rolls the table back or accepts that it has both the old records and the new.

use std::ops::Range;

use coldlog_common::error::{Result, bail};
use coldlog_format::kafka::{Offset, PartitionId};

use super::{PartitionExtent, RecordSource};
use crate::{
    blocking_pool::block_on,
    iceberg::{
        progress::{Position, Progress, progress_in},
        table::Table,
    },
};

/// If an election replaced records that the table has, moves `position` back to the first of them, or fails if
/// `accepts_divergence` is false.
///
/// Returns the offsets whose records were replaced. `remedy` takes the first of them and returns advice for the error.
pub fn rewind_or_stop(
    source: &RecordSource,
    accepts_divergence: bool,
    extent: &mut PartitionExtent,
    position: &mut Position,
    remedy: impl FnOnce(Offset) -> String,
) -> Result<Option<Range<Offset>>> {
    let Some(offset) = block_on(source.divergence(extent))? else { return Ok(None) };
    let replaced = Some(offset..position.next).filter(|offsets| !offsets.is_empty());
    if let Some(Range { end, .. }) = replaced {
        if !accepts_divergence {
            bail!(
                Refused,
                "an unclean leader election replaced offsets {offset} to {}, and the table has the records that were \
                 lost. To keep those and add the new ones, run the mirror with --accept-divergence. {}",
                end - 1,
                remedy(offset)
            );
        }
        tracing::warn!(
            "an unclean leader election replaced offsets {offset} to {} of {}. The table keeps the records that were \
             lost, and the mirror continues from offset {offset}.",
            end - 1,
            extent.id
        );
        position.rewind(offset);
    }
    extent.read_epochs = extent.read_epochs.before(offset);
    Ok(replaced)
}

/// Returns advice that names the newest snapshot without any record of the partition at or after `offset`.
pub fn rollback_advice(table: &Table, id: &PartitionId, offset: Offset) -> String {
    let is_unaffected = |json: &str| {
        serde_json::from_str::<Progress>(json)
            .is_ok_and(|then| then.get(id).is_none_or(|position| position.next <= offset))
    };
    let action = match table.ancestry().find(|snapshot| progress_in(snapshot).is_some_and(is_unaffected)) {
        Some(snapshot) => format!("roll {} back to snapshot {}", table.name, snapshot.snapshot_id()),
        None => format!("drop {}", table.name),
    };
    format!(
        "The table may be the only copy of the lost records. To erase them anyway, {action}. The mirror then \
         fills it again with what the archive and the brokers still have."
    )
}
