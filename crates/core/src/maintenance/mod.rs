//! Changes to what is already archived. Each step is safe to repeat, and a crash between steps leaks objects but never
//! loses a segment or brings one back.

mod delete;
pub mod gc;
mod log_start;
mod progress;
mod rekey;
mod relocate;
mod repair;
pub mod restore;
mod retention;
pub mod rounds;
pub mod verify;

pub use delete::{delete_segment, remove_copy};
pub use log_start::{Erasure, delete_kafkas_segments, purge, trim};
pub use progress::{Replica, progress};
pub use rekey::rekey_segment;
pub use relocate::move_segment;
pub use repair::repair;

/// What `move` or `rekey` did with a segment.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rewritten {
    As(coldlog_format::segment::Entry),
    /// Or it was deleted meanwhile.
    Already,
    NotEncrypted,
}
