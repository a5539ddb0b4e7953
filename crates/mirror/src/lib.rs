//! Mirrors Kafka topics into Iceberg tables. docs/reference/mirror.md is its reference.
//!
//! Each commit stores the table's progress, and succeeds only if the table's snapshot is still the one it was based on.
//! This gives exactly-once delivery with no lock, leader or local state. Decoding, Parquet and catalog calls block, so
//! they run on a `BlockingPool`.
//!
//! # Modules
//!
//! - `config` parses the configuration into `settings`, and `plan` assigns topics to tables.
//! - `service` runs a worker for each plan. Start reading at [`Mirror`].
//! - `topic` runs the commit cycles of ordinary topics, and `cdc` those of Debezium databases. `commit_cycle` has the
//!   input and the outcome that both kinds share.
//! - `source` reads records and detects unclean leader elections. `decode` parses the records, and `rows` turns them
//!   into columns.
//! - `restored` drops the records of a restored topic that the table already has.
//! - `iceberg` reads and writes tables and catalogs, and `maintenance` compacts files and expires snapshots.
//! - `dead_letter` stores bad records, and `reprocess` mirrors records again.
//! - `fingerprint` compares a stored row with a record, for `restored` and `reprocess`.
//! - `record_memory` has the shared rules for large records.
//! - `status` keeps counts and metrics, and `diagnosis` checks a setup.

mod blocking_pool;
mod cdc;
mod commit_cycle;
pub mod config;
mod dead_letter;
mod decode;
pub mod diagnosis;
mod fingerprint;
mod http;
mod iceberg;
mod library_errors;
mod maintenance;
mod plan;
mod record_memory;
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
    decode::{JsonConverter, Part},
    iceberg::{catalog::TableName, lakehouse::Lakehouse, partitioning::Partitioning},
    maintenance::orphans,
    reprocess::{ReprocessReport, ReprocessScope},
    rows::{Declared, Filter},
    service::Mirror,
    settings::{Config, MirrorSettings},
    status::{CauseCount, StatusRegistry, TableTotals},
};
