//! The gRPC client of coldlog, tiered storage for Kafka-compatible brokers.
//!
//! Messages gain fields from release to release, so end each literal with `..Default::default()`.

/// Generated from `proto/coldlog/v1`.
#[allow(clippy::large_enum_variant)]
pub mod v1 {
    tonic::include_proto!("coldlog.v1");
}
