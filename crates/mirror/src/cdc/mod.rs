//! Change data capture: mirrors a PostgreSQL database from Debezium's topics. docs/guides/debezium.md is its reference.
//!
//! Each partition is read twice. `scan` locates transactions and snapshots, and chooses a cut at which all tables are
//! consistent. `changelog` then reads up to the cut and writes each table's change log. Rows therefore never wait in
//! memory, however large their transaction is. `apply` later merges each change log into its current-state table.
//!
//! Offsets are part of each commit, as for any mirrored table. An event that cannot be logged blocks its partition:
//! everything before its transaction is committed, and only new settings or a later snapshot unblock it.
//!
//! `checks` queries the database and Kafka Connect before each commit cycle, for problems that events do not reveal.

mod apply;
mod changelog;
mod checkpoint;
pub mod checks;
pub mod compare;
mod cycle;
pub mod database;
mod dedup;
mod event;
mod lsn;
mod meta_log;
pub mod names;
mod partition_checkpoint;
mod scan;
mod source_schema;
mod table_pair;
mod tables;
pub mod view;

pub use self::{
    compare::{Comparison, DifferenceKind, compare},
    view::live_view,
};
