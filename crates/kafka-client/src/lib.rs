//! A Kafka client for the mirror and for backups, with TLS and SASL. It needs Kafka 3.1 or later.
//!
//! For the mirror, the client acts as a `read_committed` consumer with no group. It fetches by topic id, so it never
//! mistakes a recreated topic for the old one. It also tracks leader epochs, to detect that an unclean leader election
//! has replaced records that were already read.

mod admin;
mod client;
mod cluster;
mod committed;
pub mod config;
mod connection;
mod coordinators;
mod epochs;
mod settings;
mod tls;

pub use admin::NewTopic;
pub use client::{FetchSize, Fetched, KafkaClient, LivePartition, LiveTopic};
pub use cluster::{BrokerLayout, ClusterLayout, OffsetKind, PartitionLayout, RawFetch, RawFetched, TopicLayout};
pub use epochs::{EpochEnd, EpochRange, ReadEpochs};
pub use settings::{BrokerSettings, Login, Mechanism, Secret};
pub use tls::root_certificates;
