//! Plans and runs `coldlog restore-cluster`. Planning changes nothing, and finds what would make the restore fail.

mod clusters;
mod execute;
mod placement;
mod plan;
mod point;
mod source;
mod topic_plan;
mod transactions;

pub use execute::{Progress, execute};
pub use plan::{Plan, RestoreOptions, plan};

/// The number of partitions that are examined at the same time.
const PARALLEL_PARTITIONS: usize = 32;

fn format_time(ms: i64) -> String {
    jiff::Timestamp::from_millisecond(ms).map_or_else(|_| ms.to_string(), |time| time.to_string())
}
