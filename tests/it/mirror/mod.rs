//! `coldlog mirror`, read back with the iceberg crate's own scan. tests/kafka has it with real brokers and catalogs.

mod connect;
mod controls;
mod debezium;
mod drops;
mod elections;
mod json;
mod lake;
mod log_start;
mod new_types;
mod protobuf;
mod rebuilt;
mod records;
mod registry;
mod reprocess;
mod rest;
mod scripted;
mod scripted_catalog;
mod upgrade;
mod upkeep;
mod values;
