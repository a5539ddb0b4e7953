//! The `coldlog` program: its command line, its gRPC and HTTP servers, and the loading of its configuration file.
//!
//! These modules translate requests and call the crates in `crates/`. CONTRIBUTING.md describes the layout.

mod cli;
mod config;
mod format;
mod grpc;
mod http;

fn main() -> std::process::ExitCode {
    cli::main()
}
