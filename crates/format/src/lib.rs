//! Kafka's file formats and coldlog's stored form. Nothing in this crate does I/O.

pub mod kafka;
#[cfg(any(test, feature = "test-support"))]
pub mod parser_checks;
#[cfg(test)]
mod property_tests;
pub mod segment;
