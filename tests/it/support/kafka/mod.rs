//! Builds test data as Kafka would write it: record batches, partition logs, segments and log dirs.

pub mod batch;
pub mod codec;
pub mod log;
pub mod log_dir;
pub mod segment;
