//! Changes to what is already archived. Each step is safe to repeat, and a crash between steps leaks objects but never
//! loses a segment or brings one back.

mod delete;
mod rekey;
mod relocate;
pub mod retention;

pub use delete::{delete_segment, remove_copy, trim};
pub use rekey::rekey_segment;
pub use relocate::move_segment;

/// What `move` or `rekey` did with a segment.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rewritten {
    As(crate::segment::Entry),
    /// Or it was deleted meanwhile.
    Already,
    NotEncrypted,
}
