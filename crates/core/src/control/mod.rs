//! Control commands: the overrides, pauses and flushes that operators issue at run time.
//!
//! Each command is one immutable object in the default store. Every process lists those objects and applies them in
//! order, so all processes reach the same state without talking to each other.
//!
//! An override may be the only setting that encrypts a topic or retains its data. A process therefore keeps applying a
//! command, even one that was deleted from the store, until a later command supersedes it. For the same reason, a
//! process does not upload or delete if it has not read the commands recently, or could not read one of them.

mod command;
mod limits;
mod log;
mod pruning;
mod state;

pub(crate) use self::command::{Action, ControlCommand};
pub use self::{
    command::{ADMINISTRATIVE, QUOTA_EXCEEDED, Seek, Target},
    log::{Control, ControlSettings},
    state::{ControlState, Pause, Pauses},
};
