//! Measures the time, resource usage and store requests of one job.

use std::time::{Duration, Instant};

use crate::{
    requests::Requests,
    support::{MIB, node::Node, sidecar::Sidecar},
    usage::Usage,
    workload::Workload,
};

/// The measurements of one job.
pub struct Measured {
    pub bytes: usize,
    pub elapsed: Duration,
    /// The sidecar's resource usage, if the job used a sidecar.
    pub usage: Option<Usage>,
    pub requests: Requests,
}

impl Measured {
    /// Measures `work`, which returns the number of bytes that it transferred.
    pub async fn of(work: impl Future<Output = usize>) -> Self {
        // Earlier steps' dirty pages would otherwise be written out during this one.
        rustix::fs::sync();
        let before = Requests::so_far().await;
        let start = Instant::now();
        let bytes = work.await;
        let elapsed = start.elapsed();
        Self { bytes, elapsed, usage: None, requests: Requests::so_far().await - before }
    }

    /// Runs a job on a new sidecar, so its caches are empty and its peak memory is the job's.
    pub async fn on(node: Node, workload: &Workload, job: impl AsyncFnOnce(&Workload, &Sidecar)) -> Self {
        let sidecar = Sidecar::start(node, &["--log-dir", workload.log_dir().to_str().unwrap()]).await;
        let work = async {
            job(workload, &sidecar).await;
            workload.bytes()
        };
        let measured = Self::of(work).await;
        Self { usage: Some(Usage::of(sidecar.pid())), ..measured }
    }

    /// Returns the throughput in MiB per second.
    pub fn rate(&self) -> f64 {
        self.bytes as f64 / MIB as f64 / self.elapsed.as_secs_f64()
    }

    pub fn peak_memory(&self) -> Option<usize> {
        self.usage.as_ref().map(|usage| usage.peak_memory)
    }

    /// Returns the sidecar's CPU time in seconds per GiB.
    pub fn cpu(&self) -> Option<f64> {
        self.usage.as_ref().map(|usage| usage.cpu.as_secs_f64() * (1024 * MIB) as f64 / self.bytes as f64)
    }
}
