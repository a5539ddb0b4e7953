//! Measures how the cost of each operation grows with the number of segments and partitions.
//!
//! ```sh
//! scripts/with-servers cargo bench --bench scaling -- [PART...]
//! ```
//!
//! All parts run by default, and only `far`, `mirror-far` and the two for `search` need a server. The benchmark exits
//! with 1 if ten times the work costs more than 12 times the CPU, and panics if a command fails.
//! `COLDLOG_BENCH_DIVISOR` divides every size, for a quick run.
//!
//! `COLDLOG_BIN` names the binary to measure. A benchmark that is built in the dev profile can thus measure a release
//! binary:
//!
//! ```sh
//! COLDLOG_BIN=target/release/coldlog cargo test --bench scaling -- --bench [PART...]
//! ```

mod commands;
mod endpoint;
mod growth;
mod measure;
mod mirror;
#[allow(dead_code, reason = "the throughput benchmark uses the rest")]
#[path = "../throughput/report.rs"]
mod report;
mod search;
#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../../tests/it/support/mod.rs"]
mod support;
mod workload;

use std::{env, process::ExitCode};

use futures::future::LocalBoxFuture;
use report::Target;

/// A part's name, and a function that prints its tables and returns its targets.
type Part = (&'static str, fn() -> LocalBoxFuture<'static, Vec<Target>>);

const PARTS: &[Part] = &[
    ("segments", || Box::pin(commands::segments())),
    ("transaction", || Box::pin(commands::transaction())),
    ("tier", || Box::pin(commands::tier())),
    ("partitions", || Box::pin(commands::partitions())),
    ("endpoint", || Box::pin(endpoint::growth())),
    ("endpoint-memory", || Box::pin(endpoint::memory())),
    ("far", || Box::pin(commands::far())),
    ("search", || Box::pin(search::far())),
    ("search-upload", || Box::pin(search::upload())),
    ("mirror", || Box::pin(mirror::growth())),
    ("mirror-far", || Box::pin(mirror::far())),
    ("mirror-memory", || Box::pin(mirror::memory())),
    ("mirror-rereading-memory", || Box::pin(mirror::rereading_memory())),
];

#[tokio::main]
async fn main() -> ExitCode {
    // `cargo test --all-targets` runs this too, but without the flag.
    if !env::args().any(|arg| arg == "--bench") {
        return ExitCode::SUCCESS;
    }
    let names: Vec<&str> = PARTS.iter().map(|(name, _)| *name).collect();
    let wanted: Vec<String> = env::args().skip(1).filter(|arg| !arg.starts_with('-')).collect();
    for part in &wanted {
        assert!(names.contains(&part.as_str()), "unknown part {part}: choose from {}", names.join(", "));
    }
    let mut targets = Vec::new();
    for (name, run) in PARTS {
        if wanted.is_empty() || wanted.iter().any(|part| part == name) {
            println!("## {name}\n");
            targets.extend(run().await);
        }
    }
    let missed: Vec<&String> = targets.iter().filter(|(is_met, _)| !is_met).map(|(_, target)| target).collect();
    println!("{} of {} targets are met.", targets.len() - missed.len(), targets.len());
    missed.iter().for_each(|target| println!("- **missed**: {target}"));
    if missed.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
