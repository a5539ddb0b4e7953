//! Runs a workload at two sizes that are ten times apart, and compares the CPU times.

use std::{env, time::Duration};

use crate::report::{Target, print_table};

/// The most times the CPU that ten times the work may cost.
const MAX_RATIO: f64 = 12.0;

/// The name and the CPU time of each operation in a workload.
pub type CpuTimes = Vec<(&'static str, Duration)>;

/// Runs `workload` with `small` and with ten times as many `units`, such as "segments". Prints a table, and returns one
/// target for each operation.
pub async fn compare(units: &str, small: usize, workload: impl AsyncFn(usize) -> CpuTimes) -> Vec<Target> {
    let small = scaled(small);
    let large = 10 * small;
    let at_small = workload(small).await;
    let at_large = workload(large).await;
    let mut rows = Vec::new();
    let mut targets = Vec::new();
    for ((name, small_cpu), (_, large_cpu)) in at_small.into_iter().zip(at_large) {
        let ratio = large_cpu.div_duration_f64(small_cpu);
        let seconds = |cpu: Duration| format!("{:.3}", cpu.as_secs_f64());
        rows.push([format!("`{name}`"), seconds(small_cpu), seconds(large_cpu), format!("{ratio:.1}")]);
        let target = format!("`{name}` costs at most {MAX_RATIO} times the CPU for ten times the {units}: {ratio:.1}");
        targets.push((ratio <= MAX_RATIO, target));
    }
    let [small_heading, large_heading] = [small, large].map(|size| format!("CPU seconds, {size} {units}"));
    print_table(["Operation", &small_heading, &large_heading, "Ratio"], 1, rows);
    targets
}

/// Divides a size by `COLDLOG_BENCH_DIVISOR`.
pub fn scaled(size: usize) -> usize {
    let divisor = env::var("COLDLOG_BENCH_DIVISOR").map_or(Ok(1), |divisor| divisor.parse::<usize>());
    size.div_ceil(divisor.ok().filter(|divisor| *divisor > 0).expect("COLDLOG_BENCH_DIVISOR must be a number above 0"))
}
