//! coldlog: tiered storage for Kafka-compatible brokers. docs/architecture.md is the map.

mod access;
mod ambient;
mod cache;
mod cli;
mod config;
mod control;
mod error;
mod grpc;
mod http;
mod index;
mod kafka;
mod log_dir;
mod metrics;
mod node;
mod policy;
#[cfg(test)]
mod properties;
mod read;
mod replay;
mod segment;
#[cfg(test)]
mod simulation;
mod store;
mod units;
mod upkeep;
mod upload;
mod watch;

fn main() -> std::process::ExitCode {
    cli::main()
}
