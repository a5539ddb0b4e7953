//! Kafka's side of things: record batches, a partition's log, its segments, and the directories that hold them.

pub mod batch;
pub mod codec;
pub mod log;
pub mod log_dir;
pub mod segment;
