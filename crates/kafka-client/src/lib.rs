//! A Kafka client that reads committed records, with TLS and SASL. It needs Kafka 3.1 or later.
//!
//! The client acts as a `read_committed` consumer with no group. It fetches by topic id, so it never mistakes a
//! recreated topic for the old one. It also tracks leader epochs, to detect that an unclean leader election has
//! replaced records that were already read.

mod client;
mod committed;
mod connection;
mod epochs;
mod settings;
mod tls;

pub use client::{FetchSize, Fetched, KafkaClient, LivePartition, LiveTopic};
pub use epochs::{EpochEnd, EpochRange, ReadEpochs};
pub use settings::{BrokerSettings, Login, Mechanism, Secret};
pub use tls::root_certificates;
