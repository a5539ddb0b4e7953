//! Maintenance: every operation that checks, changes, deletes or restores segments after they are archived.
//!
//! Any number of processes may run these operations at the same time, without locks. Each step is safe to repeat, so
//! an operation that fails or is cancelled can be run again. A crash between steps may leak objects, which garbage
//! collection removes, but never loses a segment or makes a deleted segment reappear.

mod delete;
mod delete_range;
pub mod gc;
pub mod periodic;
mod progress;
mod rekey;
mod relocate;
mod repair;
pub mod restore;
mod retention;
mod rewrite;
mod trim_plan;
pub mod verify;

pub use delete::delete_segment;
pub(crate) use delete::{delete_all, remove_copy};
pub use delete_range::{delete_plugin_segments, trim_for_leader};
pub use progress::{ReplicaState, tiering_progress};
pub use repair::repair;
pub(crate) use retention::enforce_limits;
pub use rewrite::{RewriteEvent, RewriteSummary, TopicRewriter};
pub use trim_plan::TrimPlan;
