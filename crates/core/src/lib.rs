//! The archive and everything that works on it: the index, uploads, reads, maintenance, and control of the cluster.
//!
//! Start with [`node::Node`], which builds the parts that every process has. Four modules cover operations:
//!
//! - [`control`] stores the commands that operators give at run time, and computes the state that results from them.
//! - [`cluster`] has what each sidecar and mirror publishes about itself, and builds the cluster's status from that.
//! - [`admin`] validates operators' requests against the cluster, and stores them as control commands.
//! - [`sidecar`] has the background tasks of `coldlog serve`.

pub mod admin;
pub mod auth;
pub mod backup;
pub mod cache;
pub mod cluster;
pub mod cluster_restore;
mod compressed_json;
pub mod config;
pub mod control;
pub mod gauges;
pub mod index;
pub mod key_filter;
pub mod log_dir;
pub mod maintenance;
pub mod metrics;
pub mod node;
pub mod policy;
pub mod rate_limit;
pub mod read;
pub mod sidecar;
#[cfg(test)]
mod simulation;
pub mod throttled_log;
pub mod upload;
