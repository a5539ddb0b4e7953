//! coldlog: tiered storage for Kafka-compatible brokers. docs/architecture.md is the map.

mod access;
mod ambient;
mod cache;
mod cli;
mod config;
mod error;
mod grpc;
mod http;
mod index;
mod kafka;
mod metrics;
mod node;
mod policy;
#[cfg(test)]
mod properties;
mod read;
mod segment;
#[cfg(test)]
mod simulation;
mod store;
mod upkeep;
mod upload;

fn main() -> std::process::ExitCode {
    cli::main()
}
