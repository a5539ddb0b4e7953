//! Builds the status of the whole cluster, by comparing the heartbeats with a fresh listing of the index.
//!
//! A value that could not be read is reported as unknown, and never as zero.

mod archive_summary;
mod backups;
mod collector;
mod elapsed;
mod figures;
mod mirrors;
mod partitions;
mod pauses;
mod sidecars;
mod stores;
mod topics;
mod traffic;
mod unknowns;

pub use self::{
    collector::StatusCollector,
    elapsed::{format_age, format_duration},
    figures::{total_at_risk, total_lag},
    partitions::is_archived,
};
