//! Runs a command with a proxy in front of MinIO that simulates a cloud network: `cargo bench --bench far_store --
//! COMMAND…`.
//!
//! The command finds the proxy at `COLDLOG_BENCH_FAR_ENDPOINT`. While the file `COLDLOG_BENCH_SLOW_TAIL` exists, one
//! GET in 100 takes 2 s.

#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../tests/it/support/mod.rs"]
mod support;

use std::{
    env,
    process::ExitCode,
    sync::atomic::{AtomicUsize, Ordering},
    time::Duration,
};

use support::{
    archive::minio_endpoint,
    proxy::{Fault, Op, Proxy, Request},
};

// A single thread causes fewer wakeups, which leaves more CPU for the processes being measured.
#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let args: Vec<String> = env::args().skip(1).collect();
    // `cargo bench` appends `--bench`. A plain `cargo bench` or `cargo test` passes no command.
    let [program, args @ .., flag] = &args[..] else { return ExitCode::SUCCESS };
    if flag != "--bench" {
        return ExitCode::SUCCESS;
    }
    let proxy = Proxy::start(&minio_endpoint()).await;
    let dir = tempfile::tempdir().unwrap();
    let switch = dir.path().join("slow-tail");
    let gets = AtomicUsize::new(0);
    let mut command = tokio::process::Command::new(program);
    command.args(args).env("COLDLOG_BENCH_FAR_ENDPOINT", proxy.endpoint()).env("COLDLOG_BENCH_SLOW_TAIL", &switch);
    let is_slow = move |request: &Request| {
        if !switch.exists() {
            gets.store(0, Ordering::Relaxed);
            return false;
        }
        request.op == Op::Get && gets.fetch_add(1, Ordering::Relaxed) % 100 == 50
    };
    let _tail = proxy.always(is_slow, Fault::Delay(Duration::from_secs(2)));
    let _far = proxy.simulate_cloud_network();
    if command.status().await.unwrap().success() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
