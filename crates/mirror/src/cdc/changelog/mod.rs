//! The second pass over Debezium's topics: writes the events up to a cut to each table's change log.

mod ambiguity;
mod event_converter;
pub mod ingest;
mod nested_arrays;
mod recent_keys;
pub mod toast;
pub mod writer;
