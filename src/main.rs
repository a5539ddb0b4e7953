//! The `coldlog` program: its command line, its gRPC and HTTP servers, and the loading of its configuration file.
//!
//! These modules translate requests and call the crates in `crates/`. CONTRIBUTING.md describes the layout.

mod cli;
mod config;
mod format;
mod grpc;
mod http;
#[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
mod static_glibc;

fn main() -> std::process::ExitCode {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    static_glibc::use_builtin_name_services();
    cli::main()
}
