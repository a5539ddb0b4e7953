//! `coldlog mirror`, read back with the iceberg crate's own scan. tests/kafka has it with real brokers and catalogs.

mod catalogs;
mod connect;
mod controls;
mod debezium;
mod doctor;
mod drops;
mod elections;
mod folders;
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
mod signature;
mod upgrade;
mod upkeep;
mod values;
mod vendors;
