//! Control commands: the overrides, pauses and flushes that operators issue at run time.
//!
//! Each command is one immutable object in the default store. Every process lists those objects and applies them in
//! order, so all processes reach the same state without talking to each other.
//!
//! An override may be the only setting that encrypts a topic or retains its data. A process therefore forgets a command
//! only after a later one has superseded it. For the same reason, a process does not upload or delete if its state is
//! stale, or if it could not read a stored command.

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
