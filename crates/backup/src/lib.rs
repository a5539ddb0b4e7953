//! `coldlog backup`, which follows a cluster over the Kafka protocol, and `coldlog restore-cluster`, which brings one
//! back. The stored forms and their rules are in `coldlog_core::backup` and `coldlog_core::cluster_restore`.
//!
//! A backup process runs four loops:
//!
//! - `follow` fetches new batches, and writes them as bundles.
//! - `checkpointer` records the cluster's settings and offsets.
//! - `maintenance` folds bundles into segments, and applies retention.
//! - `service` publishes the process's report, and learns from the other reports which partitions are its own.

mod checkpointer;
mod context;
mod follow;
mod maintenance;
mod members;
mod metrics;
pub mod restore;
mod service;

pub use context::BackupOptions;
pub use service::Backup;
