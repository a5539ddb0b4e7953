//! Upload and cold-read throughput of the real binary on MinIO, directly and through a slow network.
//!
//! ```sh
//! scripts/with-servers cargo bench
//! ```
//!
//! `COLDLOG_BENCH_MIB` sets the size of the work, 2048 by default. It needs Linux, for `/proc`, and free disk of
//! about five times that size. The exit code is 1 if a target is missed.

mod report;
mod requests;
#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../../tests/it/support/mod.rs"]
mod support;
mod usage;
mod workload;

use std::{
    env,
    process::ExitCode,
    time::{Duration, Instant},
};

use report::Row;
use requests::Requests;
use support::{
    MIB,
    archive::{Archive, s3_client},
    proxy::{Fault, any},
    sidecar::Sidecar,
    wait::bounded,
};
use usage::Usage;
use workload::Workload;

const LATENCY: Duration = Duration::from_millis(30);
const CONNECTION_BYTES_PER_SECOND: f64 = 90e6;
const SEGMENT_BYTES: usize = 128 * MIB;

const LEAST_SPEED_UP: f64 = 3.0;
const MOST_UPLOAD_MEMORY: usize = 256 * MIB;

#[tokio::main]
async fn main() -> ExitCode {
    // `cargo test --all-targets` runs this too, but without the flag.
    if !env::args().any(|arg| arg == "--bench") {
        return ExitCode::SUCCESS;
    }
    let mebibytes = env::var("COLDLOG_BENCH_MIB").map_or(Ok(2048), |size| size.parse::<usize>());
    let bytes = mebibytes.ok().filter(|&size| size > 0).expect("COLDLOG_BENCH_MIB must be a positive number") * MIB;
    eprintln!("writing the segments");
    let (many, one) = (Workload::write(bytes, SEGMENT_BYTES), Workload::write(bytes, bytes));

    let near = Network { name: "direct", archive: Archive::minio().await }.run(&many, &one).await;
    let (archive, proxy) = Archive::behind_proxy().await;
    proxy.cap_bandwidth(CONNECTION_BYTES_PER_SECOND);
    let _latency = proxy.always(any(""), Fault::Delay(LATENCY));
    let far = Network { name: "proxy", archive }.run(&many, &one).await;

    report::print_table([&near, &far].into_iter().flat_map(Results::rows));
    let megabytes = CONNECTION_BYTES_PER_SECOND / 1e6;
    println!("\nThe proxy adds {LATENCY:?} a request and caps each connection at {megabytes} MB/s.\n");

    let speed_up = far.cold_read.rate() / far.one_connection.rate();
    let memory = near.large_upload.peak_memory().max(far.large_upload.peak_memory());
    let targets = [
        (
            speed_up >= LEAST_SPEED_UP,
            format!(
                "Behind the proxy one reader gets {speed_up:.2} times what one connection gives; the target is at least {LEAST_SPEED_UP}"
            ),
        ),
        (
            memory < MOST_UPLOAD_MEMORY,
            format!(
                "A segment of {} MiB uploads in {} MiB of memory; the target is under {}",
                bytes / MIB,
                memory / MIB,
                MOST_UPLOAD_MEMORY / MIB
            ),
        ),
    ];
    for (holds, target) in &targets {
        println!("- {target}: **{}**", if *holds { "holds" } else { "missed" });
    }
    if targets.iter().all(|(holds, _)| *holds) { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

struct Results {
    upload: Row,
    cold_read: Row,
    one_connection: Row,
    large_upload: Row,
}

impl Results {
    fn rows(&self) -> [&Row; 4] {
        [&self.upload, &self.large_upload, &self.cold_read, &self.one_connection]
    }
}

/// One way of reaching MinIO.
struct Network {
    name: &'static str,
    archive: Archive,
}

impl Network {
    async fn run(self, many: &Workload, one: &Workload) -> Results {
        let upload = self.measure("upload", many, Workload::upload).await;
        let cold_read = self.measure("cold read", many, Workload::read).await;
        let one_connection = self.one_connection().await;
        self.archive.remove(".log").await;
        let large_upload = self.measure("upload", one, Workload::upload).await;
        self.archive.remove(".log").await;
        Results { upload, cold_read, one_connection, large_upload }
    }

    /// Runs a job on a new sidecar with default settings, so its caches are empty and its peak memory is the job's.
    async fn measure(&self, job: &str, workload: &Workload, run: impl AsyncFnOnce(&Workload, &Sidecar)) -> Row {
        let job = format!("{job}, {workload}");
        eprintln!("{}: {job}", self.name);
        let sidecar = Sidecar::start(self.archive.node(), &["--log-dir", workload.log_dir().to_str().unwrap()]).await;
        // Earlier steps' dirty pages would otherwise be written out during this one.
        rustix::fs::sync();
        let work = async {
            run(workload, &sidecar).await;
            workload.bytes()
        };
        let row = self.time(job, work).await;
        Row { usage: Some(Usage::of(sidecar.pid())), ..row }
    }

    /// The best that one connection gives: whole segments, each in one GET, with no sidecar in the way.
    async fn one_connection(&self) -> Row {
        let bucket = self.archive.bucket();
        let (client, keys) = (s3_client(&bucket.endpoint), self.archive.keys(".log").await);
        let work = async {
            let mut bytes = 0;
            for key in keys.iter().take(4) {
                let request = client.get_object().bucket(&bucket.name).key(format!("{}{key}", bucket.prefix));
                let mut body = bounded(key, request.send()).await.unwrap().body;
                while let Some(piece) = bounded(key, body.try_next()).await.unwrap() {
                    bytes += piece.len();
                }
            }
            bytes
        };
        self.time("one connection, no sidecar".into(), work).await
    }

    /// `work` returns the number of bytes that it moved.
    async fn time(&self, job: String, work: impl Future<Output = usize>) -> Row {
        let (before, start) = (Requests::so_far().await, Instant::now());
        let (bytes, elapsed) = (work.await, start.elapsed());
        Row { network: self.name, job, bytes, elapsed, usage: None, requests: Requests::so_far().await - before }
    }
}
