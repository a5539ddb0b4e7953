//! The sidecar's parsers, compiled again for the fuzz targets, since they are no public API.

#![allow(dead_code, unused_imports, reason = "the sidecar uses the rest")]

#[path = "../../src/properties/checks.rs"]
pub mod checks;
#[path = "../../src/error.rs"]
mod error;
#[path = "../../src/kafka/mod.rs"]
mod kafka;
pub mod mirror;
#[path = "../../src/redact.rs"]
mod redact;
pub mod replay;
#[path = "../../src/segment/mod.rs"]
mod segment;
