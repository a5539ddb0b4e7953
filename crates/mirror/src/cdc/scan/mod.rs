//! The first pass over Debezium's topics: finds the transactions and snapshots ahead, and chooses a consistent cut.

pub mod cut;
pub mod partition_scan;
pub mod probe;
pub mod scanner;
mod snapshot_start;
mod snapshots;
mod stall;
mod transactions;
