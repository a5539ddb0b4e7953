//! Keeps Iceberg tables of topics. docs/mirror.md is its reference.
//!
//! A table's progress is part of each commit, and each commit is fenced on the snapshot before it. That is the whole of
//! "exactly once": there is no lock, no leader and no local state. Decoding, Parquet and catalogs are blocking code,
//! which runs on a `BlockingPool`.

mod blocking_pool;
mod cdc;
mod commit_cycle;
pub mod config;
mod dead_letter;
mod decode;
pub mod diagnosis;
mod http;
mod iceberg;
mod library_errors;
mod maintenance;
mod plan;
mod reprocess;
mod restored;
mod rows;
mod service;
pub mod settings;
mod source;
mod status;
mod topic;

pub use self::{
    cdc::{Comparison, DifferenceKind, compare, live_view},
    iceberg::{catalog::TableName, lakehouse::Lakehouse, partitioning::Partitioning},
    maintenance::orphans,
    reprocess::{ReprocessReport, Scope},
    rows::{Declared, Filter},
    service::Mirror,
    settings::{Config, Settings},
    status::{CauseCount, StatusRegistry, TableTotals},
};
