//! Benchmarks the `coldlog` binary against real servers, and compares the results with their targets.
//!
//! ```sh
//! scripts/with-servers cargo bench --bench throughput -- [PART...]
//! ```
//!
//! The parts are `networks`, `stores` and `index`, and all run by default. `COLDLOG_BENCH_MIB` sets the size of the
//! workload, which is 2048 by default. The benchmark needs Linux's `/proc`, and free disk space of about ten times the
//! workload. It exits with 1 if a target is missed.

mod index;
mod measure;
mod networks;
mod report;
mod requests;
mod stores;
#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../../tests/it/support/mod.rs"]
mod support;
mod usage;
mod workload;

use std::{env, process::ExitCode};

use support::MIB;

#[tokio::main]
async fn main() -> ExitCode {
    // `cargo test --all-targets` runs this too, but without the flag.
    if !env::args().any(|arg| arg == "--bench") {
        return ExitCode::SUCCESS;
    }
    let mebibytes = env::var("COLDLOG_BENCH_MIB").map_or(Ok(2048), |size| size.parse::<usize>());
    let bytes = mebibytes.ok().filter(|&size| size > 1).expect("COLDLOG_BENCH_MIB must be a number above 1") * MIB;
    let parts: Vec<String> = env::args().skip(1).filter(|arg| !arg.starts_with('-')).collect();
    let is_wanted = |part: &str| parts.is_empty() || parts.iter().any(|wanted| wanted == part);

    let mut targets = Vec::new();
    if is_wanted("networks") {
        targets.extend(networks::run(bytes).await);
    }
    if is_wanted("stores") {
        targets.extend(stores::run(bytes / 2).await);
    }
    if is_wanted("index") {
        targets.extend(index::run().await);
    }
    assert!(!targets.is_empty(), "unknown parts {parts:?}: choose from networks, stores and index");
    for (is_met, target) in &targets {
        println!("- {target}: **{}**", if *is_met { "met" } else { "missed" });
    }
    if targets.iter().all(|(is_met, _)| *is_met) { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
