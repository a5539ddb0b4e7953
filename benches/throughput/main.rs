//! Measures the real binary on real servers, and holds it to its targets.
//!
//! ```sh
//! scripts/with-servers cargo bench --bench throughput -- [PART...]
//! ```
//!
//! The parts are `networks`, `stores` and `index`, and the default is all. `COLDLOG_BENCH_MIB` sets the size of the work, 2048 by
//! default. It needs Linux, for `/proc`, and free disk of about ten times that size. It exits 1 if a target is missed.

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
    assert!(!targets.is_empty(), "no part is named any of {parts:?}");
    for (holds, target) in &targets {
        println!("- {target}: **{}**", if *holds { "holds" } else { "missed" });
    }
    if targets.iter().all(|(holds, _)| *holds) { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
