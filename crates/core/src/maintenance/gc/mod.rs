//! Garbage collection: finds and deletes the objects that the archive no longer needs.
//!
//! An object is garbage only if the index shows that it was deleted or replaced, or if it can never become part of a
//! segment. An object that is missing from the index does not count as deleted, and neither does a topic that no broker
//! has.
//!
//! Nothing younger than the grace period is deleted. Objects that a running operation could still rely on are kept for
//! [`MINIMUM_AGE`], however short the grace period is. Each deletion can be repeated, so a run that fails or is killed
//! only leaves garbage for the next run.

mod collect;
mod filters;
mod scan;
mod topics;

pub use collect::GcEvent;
pub(super) use scan::Garbage;
pub use scan::{GarbageCollector, MINIMUM_AGE};
