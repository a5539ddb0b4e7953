//! The code that the other crates share: the error type, the configuration reader, redaction of secrets, units,
//! addresses, the memory budget, shared memory, and access to the clock.

pub mod config;
pub mod error;
pub mod host_port;
pub mod memory_budget;
pub mod redact;
pub mod runtime;
pub mod shared_memory;
pub mod slow_requests;
pub mod units;
