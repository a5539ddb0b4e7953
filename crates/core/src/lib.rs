//! The archive and everything that works on it: the index, uploads, reads, maintenance, and control of the cluster.

pub mod auth;
pub mod cache;
pub mod cluster;
pub mod config;
pub mod control;
pub mod gauges;
pub mod index;
pub mod log_dir;
pub mod maintenance;
pub mod metrics;
pub mod node;
pub mod policy;
pub mod read;
#[cfg(test)]
mod simulation;
pub mod upload;
