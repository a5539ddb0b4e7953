//! The background work of a sidecar, as opposed to the requests that it serves.
//!
//! A sidecar follows the control commands, measures its broker's lag, enforces quotas, tracks flushes, publishes a
//! heartbeat, records what its broker knows about each partition, and schedules maintenance.

mod broker;
mod config_digest;
mod disks;
mod facts;
mod failure_log;
mod flush;
mod heartbeat;
mod lag;
mod monitor;
mod quota;
mod replica;
mod scheduler;
mod startup;
mod tiering;

pub use self::{
    broker::Broker,
    monitor::SidecarMonitor,
    scheduler::spawn_background_tasks,
    startup::{ArchiveIdFile, Startup},
};
pub use tiering::TopicTiering;
