//! Reads and writes Kafka's file formats ([`kafka`]) and the objects in a coldlog archive ([`segment`]).
//!
//! Nothing in this crate does I/O.

pub mod kafka;
#[cfg(any(test, feature = "test-support"))]
pub mod parser_checks;
#[cfg(test)]
mod property_tests;
pub mod segment;
