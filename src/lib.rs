//! The gRPC client of coldlog, tiered storage for Kafka-compatible brokers.
//!
//! The `coldlog-api` crate has the same client, and builds much faster.

pub use coldlog_api::v1;
