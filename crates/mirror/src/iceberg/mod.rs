//! Reads and writes Iceberg tables: their catalogs, files, schemas and commits.

pub mod appender;
pub mod catalog;
pub mod edits;
pub mod identity;
pub mod lakehouse;
pub mod layout;
pub mod partitioning;
pub mod progress;
pub mod replace;
pub mod table;
