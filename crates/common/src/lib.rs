//! The parts that every other crate uses: the error type, redaction of secrets, units, addresses, and access to the clock.

pub mod config;
pub mod error;
pub mod host_port;
pub mod memory_budget;
pub mod redact;
pub mod runtime;
pub mod slow_requests;
pub mod units;
