//! The measurements, as a Markdown table.

use std::time::Duration;

use crate::{requests::Requests, support::MIB, usage::Usage};

pub struct Row {
    pub network: &'static str,
    pub job: String,
    pub bytes: usize,
    pub elapsed: Duration,
    pub usage: Option<Usage>,
    pub requests: Requests,
}

impl Row {
    /// In MiB a second.
    pub fn rate(&self) -> f64 {
        self.bytes as f64 / MIB as f64 / self.elapsed.as_secs_f64()
    }

    pub fn peak_memory(&self) -> usize {
        self.usage.as_ref().expect("a row that a sidecar ran").peak_memory
    }
}

pub fn print_table<'a>(rows: impl Iterator<Item = &'a Row>) {
    println!("| MinIO | Work | MiB/s | Peak memory, MiB | CPU, s a GiB | GET | PUT | Other requests |");
    println!("|---|---|--:|--:|--:|--:|--:|--:|");
    for row in rows {
        let gibibytes = row.bytes as f64 / (1024 * MIB) as f64;
        let usage = row.usage.as_ref().map_or("– | –".into(), |usage| {
            format!("{} | {:.2}", usage.peak_memory / MIB, usage.cpu.as_secs_f64() / gibibytes)
        });
        let Requests { gets, puts, others } = row.requests;
        println!("| {} | {} | {:.0} | {usage} | {gets} | {puts} | {others} |", row.network, row.job, row.rate());
    }
}
