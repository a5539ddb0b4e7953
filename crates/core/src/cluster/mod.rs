//! Defines what each sidecar and mirror publishes about itself, and builds the cluster's status from those reports.
//!
//! Processes never talk to each other. Each one keeps overwriting one object in the default store: a sidecar's
//! [`Heartbeat`] or a mirror's report. Any process with access to the store can read them all.

mod backup_report;
mod heartbeat;
pub mod holders;
mod membership;
mod mirror_report;
pub mod status;
mod status_object;

pub(crate) use self::heartbeat::{
    BrokerTopics, FailingUpload, FlushProgress, TrafficSample, UnflushedRange, all_sidecars_support_pruning,
};
pub use self::{
    backup_report::{BackedUpPartition, BackupReport},
    heartbeat::{Heartbeat, MAX_TRAFFIC_SAMPLES, PartitionName, PartitionReport, StoreReport, TopicReport},
    membership::{Membership, brokers_without_heartbeat},
    mirror_report::MirrorReport,
    status_object::{StatusObject, parse_process_name},
};
