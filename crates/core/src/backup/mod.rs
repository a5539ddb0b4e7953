//! What `coldlog backup` stores, and how. The `coldlog-backup` crate gets the data from the brokers.
//!
//! New batches of all partitions go into a bundle every few seconds. Bundles are later folded into ordinary segments.
//! A checkpoint holds the cluster's settings and offsets.
//!
//! # Contract
//!
//! - Every object has a name of its own or a derived one, so any number of processes may back up the same partition,
//!   and may be killed at any time. They only waste requests.
//! - A bundle is deleted only after every one of its segments is folded, archived by another writer, or deleted.
//! - Folded segments have the origin of `coldlog tier`, so the last release reads them too.

mod bundle_writer;
mod checkpoint;
mod checkpoint_store;
mod fold;
mod position;
mod retention;
mod spool;

pub use bundle_writer::{check_policy, delete_orphaned_data, mark_started, write_bundle};
pub use checkpoint::{
    Acl, Checkpoint, DeletedTopic, GroupOffset, GroupOffsets, PartitionOffsets, Probe, Quota, TopicSettings, TopicState,
};
pub use checkpoint_store::{CheckpointId, Checkpoints};
pub use fold::Folder;
pub use position::{Accepted, Position};
pub use retention::{apply_retention, keeps_longer_than_kafka};
