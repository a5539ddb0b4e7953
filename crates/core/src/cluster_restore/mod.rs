//! The part of `coldlog restore-cluster` that runs beside the brokers. The `coldlog-backup` crate has the command.
//!
//! # Order of steps
//!
//! 1. The command stores a [`RestoreRequest`].
//! 2. Each broker's plugin gets its replicas' logs from its sidecar, writes them to a log dir, and reports that.
//! 3. The command creates each topic whose replicas are all written. The brokers adopt the directories.
//! 4. The command attaches the tiered history to the new topic id. Until then, the sidecars make Kafka's lookups wait,
//!    because an empty answer would move the log start to the end of that history for good.
//! 5. The command restores group offsets, quotas and ACLs, and deletes the request.
//!
//! Every step can be repeated, so a command that was killed resumes from the stored request.

mod log_stream;
mod pending;
mod request;

pub use log_stream::{LogChunk, restored_log};
pub use pending::PendingRestores;
pub(crate) use request::marked_id;
pub use request::{BrokerProgress, PartitionRestore, RestoreRequest, Restores, TopicRestore};
