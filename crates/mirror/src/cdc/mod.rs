//! Change data capture: mirrors a PostgreSQL database from Debezium's topics. docs/guides/debezium.md is its reference.
//!
//! Each source table has two Iceberg tables: a change log with a row for each event, and a current-state table with the
//! source's current rows. A Debezium snapshot is Debezium's read of a table's existing rows, and is unrelated to an
//! Iceberg snapshot.
//!
//! Each partition is read twice. `scan` locates transactions and Debezium snapshots. It then chooses a cut: an offset
//! in each partition, such that all tables are consistent. `changelog` reads up to the cut and writes each table's
//! change log. Rows therefore never wait in memory, however large their transaction is. `apply` later merges each
//! change log into its current-state table.
//!
//! The offsets are stored in each Iceberg commit, as for any mirrored table. An event that cannot be logged blocks its
//! partition. The mirror commits everything before that event's transaction, and continues only after a change of
//! settings or a later Debezium snapshot.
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
